// How the harness drives a peer's process. It writes an order as one line of JSON, and reads one line in answer.

export const SCENARIOS = [
  "drain", "keyed", "transactional", "batch", "send", "workflow", "latency", "timers", "recovery", "pinned",
] as const;
export type Scenario = (typeof SCENARIOS)[number];

/** The only argument of a peer's process. It prepares its tables, and answers as if to an order. */
export interface Setup {
  peer: string;
  url: string;
  scenario: Scenario;
  settings: Record<string, unknown>;
  /** Its handler never returns. */
  hangs: boolean;
}

export type Order =
  /** Stores these messages, or starts these workflows, in the quickest way. `due` is in ms since 1970. */
  | { do: "fill"; from: number; to: number; due?: number }
  /** Sends one message a transaction from each of the senders, for so long. */
  | { do: "send"; senders: number; ms: number }
  /** Sends so many messages, one each `ms`, and notes when each send began. */
  | { do: "trickle"; count: number; ms: number }
  | { do: "work" }
  /** Has `left` counted by the library. */
  | { do: "count" }
  | { do: "tally" };

export interface Tally {
  sent: number;
  /** Runs of the handler. Each call of a workflow is one. */
  handled: number;
  /** Runs that came twice, or out of their key's order. */
  wrong: number;
  /** In ms, from the start of a send to the start of its handler. */
  latencies: number[];
  left?: number;
}

export const KEYS = 10_000;
export const CALLS = 3;
