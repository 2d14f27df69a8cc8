// How Postroad's cost grows with each dimension of its work, and with its distance from the database.

import { distant } from "./distance.ts";
import { markdown, median, ratio, round } from "./report.ts";
import { connect, type Server } from "./server.ts";
import { bench, type Figures } from "./trials.ts";

/** What grows, its usual size, and the arguments of `postroad bench` for a size. */
const DIMENSIONS: [string, number, (size: number) => string][] = [
  ["backlog", 200_000, (size) => `drain --messages ${size}`],
  ["bytes in a body", 120, (size) => `drain --messages 100000 --body ${size}`],
  ["bytes in a body", 1200, (size) => `drain --messages 30000 --body ${size}`],
  ["keys", 10_000, (size) => `keyed --messages 200000 --keys ${size}`],
  ["percent with one key", 1, (size) => `keyed --messages 50000 --hot ${size}`],
  ["queues", 10, (size) => `drain --messages 200000 --queues ${size}`],
  ["tenants", 100, (size) => `drain --messages 100000 --tenants ${size}`],
  ["nodes", 1, (size) => `drain --messages 200000 --nodes ${size}`],
  ["definitions", 10, (size) => `workflow --messages 10000 --definitions ${size}`],
  ["future timers", 50_000, (size) => `workflow --messages 10000 --timers ${size}`],
  ["finished instances", 50_000, (size) => `workflow --messages 10000 --finished ${size}`],
  ["calls in a journal", 10, (size) => `workflow --messages 1000 --calls ${size}`],
];

const DELAYS_MS = [0, 1, 5];
const AT_A_DISTANCE = [
  "drain --messages 200000",
  "keyed --messages 200000",
  "transactional --messages 5000",
  "batch --messages 200000",
  "send --messages 5000",
  "workflow --messages 10000",
  "latency --messages 300",
];

async function run(url: string, words: string): Promise<Figures> {
  const figures = await bench(url, words.split(" "));
  console.error(words, JSON.stringify(figures));
  return figures;
}

/** Measures each of the cases in turn, and again. Returns the figures of each case. */
async function interleaved<T>(cases: T[], rounds: number, measure: (one: T) => Promise<number>): Promise<number[][]> {
  const figures = cases.map((): number[] => []);
  for (let round = 0; round < rounds; round++) {
    for (const [n, one] of cases.entries()) figures[n]?.push(await measure(one));
  }
  return figures;
}

export async function growth(server: Server, rounds: number): Promise<string> {
  const rows: string[][] = [];
  for (const [name, usual, words] of DIMENSIONS) {
    const rate = async (size: number): Promise<number> => {
      const { per_second = NaN } = await server.with(({ url }) => run(url, words(size)));
      return words(size).includes("--calls") ? per_second * size : per_second;
    };
    const [small = [], large = []] = await interleaved([usual, 10 * usual], rounds, rate);
    const figures = [usual, median(small), median(large)].map(round);
    rows.push([name, `\`${words(usual)}\``, ...figures, `${round(100 * ratio(large, small))}%`]);
  }
  return markdown(["What grows", "`postroad bench`", "From", "A second", "At ten times that", "Share"], rows);
}

async function roundTripMs(url: string): Promise<number> {
  const [client, count] = [await connect(url), 200];
  const began = performance.now();
  for (let n = 0; n < count; n++) await client.query("select 1");
  const took = performance.now() - began;
  await client.end();
  return took / count;
}

export async function distance(server: Server, rounds: number): Promise<string> {
  const row = async (name: string, measure: (url: string) => Promise<number>): Promise<string[]> => {
    const figures = await interleaved(DELAYS_MS, rounds, (ms) => server.with(({ url }) => distant(url, ms, measure)));
    return [name, ...figures.map(median).map(round)];
  };
  const rows = [await row("a round trip as measured, ms", roundTripMs)];
  for (const words of AT_A_DISTANCE) {
    const [unit, figure] = words.startsWith("latency") ? ["p50 in ms", "p50_ms" as const] : ["a second", "per_second" as const];
    rows.push(await row(`\`${words}\`, ${unit}`, async (url) => (await run(url, words))[figure] ?? NaN));
  }
  return markdown(["Added to each round trip", ...DELAYS_MS.map((ms) => `${ms} ms`)], rows);
}
