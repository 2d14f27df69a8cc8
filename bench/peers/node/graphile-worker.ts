import { Logger, makeWorkerUtils, run, type Task } from "graphile-worker";

import { KEYS } from "../../src/protocol.ts";
import { INSERT, type Open, type Work } from "./peer.ts";

export const open: Open = async ({ url, scenario, settings }, ran) => {
  const { runners = 1, ...worker } = settings;
  // It would write a line for each job.
  const logger = new Logger(() => (level, message) => level === "error" && console.error(message));
  const preset = { worker: { ...worker, connectionString: url, logger } };
  const utils = await makeWorkerUtils({ preset });
  await utils.migrate();

  const task: Task = async (payload, helpers) => {
    const { n } = payload as Work;
    await ran(n);
    if (scenario === "transactional") await helpers.query(INSERT, [n]);
  };
  const queueName = ({ n }: Work): string | undefined => (scenario === "keyed" ? `${n % KEYS}` : undefined);
  return {
    fill: (works, runAt) =>
      utils.addJobs(works.map((payload) => ({ identifier: "work", payload, runAt, queueName: queueName(payload) }))),
    send: (work) => utils.addJob("work", work),
    work: () => Promise.all(Array.from({ length: Number(runners) }, () => run({ preset, taskList: { work: task } }))),
  };
};
