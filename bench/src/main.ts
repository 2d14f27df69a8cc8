// Runs Postroad and its peers in turn, and prints or publishes the figures.

import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";

import { entries, LIBRARIES } from "./entries.ts";
import { ROOT } from "./process.ts";
import { type Scenario, SCENARIOS } from "./protocol.ts";
import { plot, type Row, table } from "./report.ts";
import { type Server, start } from "./server.ts";
import { postroad, Trial } from "./trials.ts";

const USAGE = `usage: bench/run [SCENARIO]... [--rounds N] [--peer NAME]... [--pinned-seconds N] [--write]
scenarios: ${SCENARIOS.join(" ")}
peers: ${LIBRARIES.map(({ name }) => name).join(" ")}
--write puts the figures into the manual, and takes none of the other options`;

interface Plan {
  scenarios: readonly Scenario[];
  rounds: number;
  peers?: string[];
  pinnedMs: number;
  write: boolean;
}

function parse(): Plan {
  const text = { type: "string" } as const;
  const options = { rounds: text, "pinned-seconds": text, peer: { ...text, multiple: true }, write: { type: "boolean" } } as const;
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  const known = (given: string[], all: readonly string[]): void => {
    const unknown = given.find((name) => !all.includes(name));
    if (unknown !== undefined) throw new Error(`${JSON.stringify(unknown)} is not known`);
  };
  const count = (given: string): number => {
    if (!/^[1-9]\d{0,3}$/.test(given)) throw new Error(`${JSON.stringify(given)} is no number from 1 to 9999`);
    return Number(given);
  };
  known(positionals, SCENARIOS);
  known(values.peer ?? [], LIBRARIES.map(({ name }) => name));
  if (values.write && Object.keys(values).length > 1) throw new Error("the manual has only figures by the usual method");
  return {
    scenarios: SCENARIOS.filter((name) => positionals.length === 0 || positionals.includes(name)),
    rounds: count(values.rounds ?? "3"),
    peers: values.peer,
    pinnedMs: 1000 * count(values["pinned-seconds"] ?? "300"),
    write: values.write ?? false,
  };
}

async function measure(server: Server, scenario: Scenario, { rounds, peers, pinnedMs }: Plan): Promise<Row[]> {
  const chosen = entries(scenario).filter(({ library }) => peers?.includes(library.name) ?? true);
  const rows: Row[] = [{ rounds: [] }, ...chosen.map((entry) => ({ entry, rounds: [] }))];
  const run = async ({ entry, rounds }: Row): Promise<void> => {
    const figures = await server.with((database) =>
      // A peer's failure is a result. Postroad's ends the run.
      entry ? new Trial(scenario, entry, database).run(pinnedMs).catch((error: Error) => error) : postroad(scenario, database, pinnedMs),
    );
    rounds.push(figures);
    console.error(scenario, entry?.library.name ?? "Postroad", figures instanceof Error ? figures.message : JSON.stringify(figures));
  };
  for (let round = 0; round < rounds; round++) {
    // These only wait, and for minutes.
    if (scenario === "recovery") await Promise.all(rows.map(run));
    else for (const row of rows) await run(row);
  }
  return rows;
}

/** Replaces the scenario's part of the manual, or adds it. */
function publish(scenario: Scenario, rows: Row[], machine: string): void {
  const [page, end] = [join(ROOT, "docs/performance.md"), "<!-- end of bench/run -->"];
  const [mark, text] = [`<!-- bench/run ${scenario} -->`, readFileSync(page, "utf8")];
  const from = text.indexOf(text.includes(mark) ? mark : end);
  if (from < 0) throw new Error(`${page} has no line ${end}`);
  const to = text.includes(mark) ? text.indexOf("<!--", from + mark.length) : from;
  const part = `${mark}\n\n![${scenario}, on ${machine}](peers/${scenario}.svg)\n\n${table(scenario, rows)}\nOn ${machine}.\n\n`;
  mkdirSync(join(ROOT, "docs/peers"), { recursive: true });
  writeFileSync(join(ROOT, `docs/peers/${scenario}.svg`), plot(scenario, rows));
  writeFileSync(page, text.slice(0, from) + part + text.slice(to));
}

let plan: Plan;
try {
  plan = parse();
} catch (error) {
  console.error(`${(error as Error).message}\n${USAGE}`);
  process.exit(2);
}
// `bench/run` has its arguments checked before it builds anything.
if (process.env.POSTROAD_BENCH_PROGRAMS === undefined) process.exit();

const server = await start(process.env.POSTROAD_TEST_POSTGRES ?? "");
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => server.stop().then(() => process.exit(130)));
try {
  const machine = `${cpus().length} cores of ${cpus()[0]?.model.trim()}, with PostgreSQL ${server.version}`;
  for (const scenario of plan.scenarios) {
    const rows = await measure(server, scenario, plan);
    console.log(table(scenario, rows));
    if (plan.write) publish(scenario, rows, machine);
  }
} finally {
  await server.stop();
}
