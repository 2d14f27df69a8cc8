// A proxy that puts the database further away.

import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

/** Lends the URL of the same database, with each request arriving `ms` later. */
export async function distant<T>(url: string, ms: number, use: (url: string) => Promise<T>): Promise<T> {
  const [near, far, open] = [new URL(url), new URL(url), new Set<Socket>()];
  const proxy = createServer({ noDelay: true }, (client) => {
    const server = connect({ host: near.hostname, port: Number(near.port), noDelay: true });
    // Timers of one length fire in the order that they were set.
    const later = (act: () => void): void => (ms > 0 ? void setTimeout(act, ms) : act());
    client.on("data", (chunk) => later(() => server.write(chunk)));
    client.on("close", () => later(() => server.end()));
    server.on("close", () => client.end()).pipe(client);
    for (const socket of [client, server]) {
      // The close that follows ends the other side.
      open.add(socket.on("error", () => {}).on("close", () => open.delete(socket)));
    }
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  far.port = `${(proxy.address() as AddressInfo).port}`;
  try {
    return await use(far.href);
  } finally {
    proxy.close();
    for (const socket of open) socket.destroy();
  }
}
