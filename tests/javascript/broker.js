// Helpers for the real broker that pytest starts for a test file.

import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';

import { DomainClient } from '../../src/metric_broker/web/client/index.js';

export const { BROKER_URL: baseUrl, BROKER_DOMAIN: domain, BROKER_KEY: key } = process.env;
export const admin = new DomainClient({ baseUrl, domain, key });
export const ENCODINGS = ['bytes', 'json'];

let lastGroup = 0x100;

/** Returns a Group that no other test of the file uses. */
export function allocateGroup() {
  return (++lastGroup).toString(16).toUpperCase().padStart(4, '0');
}

export async function createClientWithClaims(...claims) {
  const created = await admin.createKey({ name: 'limited', claims });
  return { id: created.id, client: new DomainClient({ baseUrl, domain, key: created.key }) };
}

/** Opens a socket that closes with the test, and records its events. */
export async function connect(t, options, client = admin) {
  const socket = client.metricBroker.connect({ reconnect: { minDelayMs: 5, maxDelayMs: 100 }, ...options });
  t.after(() => socket.close());
  const observed = { socket, meas: [], errors: [], states: [], done: [], lost: [] };
  socket.onMeas((meas) => observed.meas.push(meas));
  socket.onError((error) => observed.errors.push(error));
  socket.onState((change) => observed.states.push(change));
  socket.onReplayDone((end) => observed.done.push(end));
  socket.onReplayLost((end) => observed.lost.push(end));
  await socket.ready;
  return observed;
}

export async function waitUntil(condition) {
  const deadline = Date.now() + 30_000;
  while (!(await condition())) {
    if (Date.now() > deadline) throw new Error(`${condition} stayed false`);
    await sleep(5);
  }
}

/** Requests that pytest `kill`, `stop` or `start` the broker, and waits for completion. */
export async function sendBrokerCommand(action) {
  process.stdin.ref();
  console.log(`broker: ${action}`);
  await once(process.stdin, 'data');
  process.stdin.unref();
}
