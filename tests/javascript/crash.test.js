import assert from 'node:assert/strict';
import { test } from 'node:test';

import { admin, connect, ENCODINGS, allocateGroup, sendBrokerCommand, waitUntil } from './broker.js';

test('across kill -9 under load, subscribers get exactly what was stored, once and in order', async (t) => {
  const group = allocateGroup();
  const subscribers = await Promise.all(ENCODINGS.map((encoding) => connect(t, { encoding })));
  for (const { socket, done } of subscribers) {
    await socket.subGroup(group);
    await waitUntil(() => done.length === 1);
  }
  const publisher = await connect(t, { encoding: 'bytes' });
  const acked = [];
  let isPublishing = true;
  let count = 0;
  // No point is sent twice, so what is stored is exactly what must be delivered.
  const publishUntilStopped = async () => {
    while (isPublishing) {
      const point = { address: `${group}:4601`, x: BigInt(++count), y: count };
      await publisher.socket.pub(point, { ack: true }).then(
        ({ y }) => acked.push(y),
        (error) => assert.equal(error.code, 'closed'),
      );
    }
  };
  const publishLoops = Array.from({ length: 8 }, publishUntilStopped);
  const waitForMoreAcks = () => {
    const targetCount = acked.length + 300;
    return waitUntil(() => acked.length >= targetCount);
  };

  await waitForMoreAcks();
  await sendBrokerCommand('kill');
  await assert.rejects(admin.me(), { code: 'unreachable', status: 0 });
  await assert.rejects(admin.metricBroker.connect().ready, { code: 'closed', message: /No response/ });
  await sendBrokerCommand('start');
  await waitForMoreAcks();
  isPublishing = false;
  await Promise.all(publishLoops);

  const [{ y: stored }] = (await admin.metricBroker.raw({ groups: [group], limit: 1_000_000 })).series;
  const isStored = new Set(stored);
  assert.deepEqual(
    acked.filter((y) => !isStored.has(y)),
    [],
  );
  for (const { meas, lost, errors, states } of subscribers) {
    await waitUntil(() => meas.at(-1).y === count);
    assert.deepEqual(
      meas.map(({ y }) => y),
      stored,
    );
    assert.deepEqual([lost, errors], [[], []]);
    const delays = states.flatMap(({ retryInMs }) => retryInMs ?? []);
    assert.ok(delays[0] <= 5 && delays.at(-1) >= 50 && delays.at(-1) <= 100, `no back-off in ${delays}`);
  }
});
