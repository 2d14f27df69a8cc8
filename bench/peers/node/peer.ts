// What the harness needs of a library.

import type { Setup } from "../../src/protocol.ts";

export interface Work {
  n: number;
  pad: string;
}

export interface Peer {
  fill(works: Work[], due?: Date): Promise<unknown>;
  send(work: Work): Promise<unknown>;
  work(): Promise<unknown>;
}

/** Each handler calls `ran` first. */
export type Open = (setup: Setup, ran: (n: number) => Promise<void> | undefined) => Promise<Peer>;

export const INSERT = "insert into effects values ($1)";
