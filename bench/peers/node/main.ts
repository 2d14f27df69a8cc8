// A peer from npm, driven through standard input.

import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { KEYS, type Order, type Setup, type Tally } from "../../src/protocol.ts";
import type { Open, Work } from "./peer.ts";

const setup: Setup = JSON.parse(process.argv[2] ?? "");
const tally: Tally = { sent: 0, handled: 0, wrong: 0, latencies: [] };
const runs = new Uint8Array(1 << 27);
const sends: number[] = [];

function ran(n: number): Promise<void> | undefined {
  const sent = sends[n];
  if (sent !== undefined) tally.latencies.push(performance.now() - sent);
  const overtakes = setup.scenario === "keyed" && n >= KEYS && runs[n - KEYS] === 0;
  tally.wrong += Number(runs[n] !== 0 || overtakes);
  tally.handled += 1;
  runs[n] = 1;
  return setup.hangs ? new Promise(() => {}) : undefined;
}

const pad = "x".repeat(100);
const work = (n: number): Work => ({ n, pad });
const { open }: { open: Open } = await import(`./${setup.peer}.ts`);
const peer = await open(setup, ran);

async function obey(order: Order): Promise<unknown> {
  const began = performance.now();
  switch (order.do) {
    case "fill": {
      const works = Array.from({ length: order.to - order.from }, (_, n) => work(order.from + n));
      return peer.fill(works, order.due ? new Date(order.due) : undefined);
    }
    case "send": {
      const sender = async (): Promise<void> => {
        while (performance.now() - began < order.ms) await peer.send(work(tally.sent++));
      };
      return Promise.all(Array.from({ length: order.senders }, sender));
    }
    case "trickle":
      for (let n = 0; n < order.count; n++) {
        await sleep(Math.max(0, began + (n + 1) * order.ms - performance.now()));
        sends.push(performance.now());
        await peer.send(work(tally.sent++));
      }
      return;
    case "work":
      return peer.work();
    case "count":
    case "tally":
      return;
  }
}

const answer = (): boolean => process.stdout.write(`${JSON.stringify(tally)}\n`);
answer();
for await (const line of createInterface({ input: process.stdin })) {
  await obey(JSON.parse(line));
  answer();
}
process.exit();
