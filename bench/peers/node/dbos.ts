import { DBOS } from "@dbos-inc/dbos-sdk";

import { CALLS } from "../../src/protocol.ts";
import type { Open, Work } from "./peer.ts";

export const open: Open = async ({ url, scenario, settings }, ran) => {
  const { direct, ...queue } = settings;
  const flow = async ({ n }: Work): Promise<void> => {
    if (scenario !== "workflow") return ran(n);
    for (let call = 0; call < CALLS; call++) await DBOS.runStep(async () => ran(n * CALLS + call), { name: "task" });
  };
  const workflow = DBOS.registerWorkflow(flow, { name: "work" });
  const launch = async (listenQueues: string[]): Promise<void> => {
    DBOS.setConfig({ name: "bench", systemDatabaseUrl: url, logLevel: "error", runAdminServer: false, listenQueues });
    await DBOS.launch();
    await DBOS.registerQueue("work", queue);
  };
  await launch([]);

  const send = (work: Work): Promise<unknown> => DBOS.startWorkflow(workflow, direct ? {} : { queueName: "work" })(work);
  return {
    fill: (works) => Promise.all(works.map(send)),
    send,
    work: () => DBOS.shutdown().then(() => launch(["work"])),
  };
};
