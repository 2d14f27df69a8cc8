import pg from "pg";
import { type Db, type Job, PgBoss } from "pg-boss";

import { KEYS } from "../../src/protocol.ts";
import { type Open, type Work } from "./peer.ts";

const INSERT_ALL = "insert into effects select unnest($1::bigint[])";

export const open: Open = async ({ url, scenario, settings }, ran) => {
  const { notify, fetchLoops, ...options } = settings;
  const boss = new PgBoss({ connectionString: url, useListenNotify: Boolean(notify) });
  boss.on("error", console.error);
  await boss.start();
  const keyed = scenario === "keyed";
  await boss.createQueue("work", { notify: Boolean(notify), policy: keyed ? "key_strict_fifo" : "standard" });

  const handle = async (jobs: Job<Work>[], db?: Db): Promise<void> => {
    for (const job of jobs) await ran(job.data.n);
    await db?.executeSql(INSERT_ALL, [jobs.map((job) => job.data.n)]);
  };

  // Its workers rest after each fetch unless they take batches, so this is its quickest way to a transaction each.
  const fetchLoop = async (): Promise<void> => {
    const client = new pg.Client(url);
    await client.connect();
    const db: Db = { executeSql: (text, values) => client.query(text, values) };
    for (let jobs; (jobs = await boss.fetch<Work>("work", options)).length > 0; ) {
      for (const job of jobs) {
        await client.query("begin");
        await handle([job], db);
        await boss.complete("work", job.id, null, { db });
        await client.query("commit");
      }
    }
  };

  const singletonKey = ({ n }: Work): string | undefined => (keyed ? `${n % KEYS}` : undefined);
  return {
    fill: (works, startAfter) =>
      boss.insert("work", works.map((data) => ({ data, startAfter, singletonKey: singletonKey(data) }))),
    send: (work) => boss.send("work", work),
    work: async () => {
      if (fetchLoops) return Array.from({ length: Number(fetchLoops) }, fetchLoop);
      if (scenario === "transactional" || scenario === "batch") {
        return boss.work("work", { ...options, transactional: true }, handle);
      }
      return boss.work<Work>("work", options, (jobs) => handle(jobs));
    },
  };
};
