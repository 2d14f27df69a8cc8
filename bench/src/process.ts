// A peer's process, from the harness's side.

import { type ChildProcessByStdio, spawn } from "node:child_process";
import { join } from "node:path";
import { createInterface } from "node:readline";
import type { Readable, Writable } from "node:stream";

import type { Library } from "./entries.ts";
import type { Order, Setup, Tally } from "./protocol.ts";

const PATIENCE_MS = 120_000;

export const ROOT = join(import.meta.dirname, "../..");

/** Where `bench/run` has had a program built. */
export const built = (name: string): string => join(process.env.POSTROAD_BENCH_PROGRAMS ?? "", name);

export class Process {
  readonly #child: ChildProcessByStdio<Writable, Readable, null>;
  readonly #lines: AsyncIterator<string>;

  constructor(from: Library["from"], setup: Setup) {
    const [program, ...script] = from === "npm" ? [process.execPath, "--no-deprecation", join(ROOT, "bench/peers/node/main.ts")] : [built("peers")];
    // The pool of duroxide has no other setting.
    const env = { ...process.env, DUROXIDE_PG_POOL_MAX: `${setup.settings.connections ?? 10}` };
    this.#child = spawn(program, [...script, JSON.stringify(setup)], { env, stdio: ["pipe", "pipe", "inherit"] });
    // `answer` says that it has ended.
    this.#child.stdin.on("error", () => {});
    this.#lines = createInterface({ input: this.#child.stdout })[Symbol.asyncIterator]();
  }

  async answer(): Promise<Tally> {
    const timer = setTimeout(() => this.kill(), PATIENCE_MS);
    return this.#read().finally(() => clearTimeout(timer));
  }

  async #read(): Promise<Tally> {
    for (let line; !(line = await this.#lines.next()).done; ) {
      // Some libraries log to standard output.
      if (!line.value.startsWith('{"sent"')) continue;
      const tally: Tally = JSON.parse(line.value);
      if (tally.wrong > 0) throw new Error(`${tally.wrong} ran twice or out of order`);
      return tally;
    }
    throw new Error("its process ended, or gave no answer");
  }

  ask(order: Order): Promise<Tally> {
    this.#child.stdin.write(`${JSON.stringify(order)}\n`);
    return this.answer();
  }

  kill(): void {
    this.#child.kill("SIGKILL");
  }
}
