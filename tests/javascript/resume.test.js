import assert from 'node:assert/strict';
import { test } from 'node:test';

import { DomainClient } from '../../src/metric_broker/web/client/index.js';
import {
  admin,
  baseUrl,
  createClientWithClaims,
  connect,
  domain,
  ENCODINGS,
  allocateGroup,
  waitUntil,
} from './broker.js';
import { createSeededRandom } from './random.js';

const getYValues = (meas) => meas.map(({ y }) => y);
const listIndexes = (count) => Array.from({ length: count }, (_, index) => index);
const publish = (address, ...values) => admin.metricBroker.publish(values.map((y) => ({ address, y })));

/** Opens a socket that stays disconnected until the work passed to `runWhileDisconnected` ends. */
async function connectGated(t, encoding, client = admin) {
  let gate;
  const token = async () => {
    await gate;
    return (await client.createToken()).token;
  };
  const observed = await connect(t, { encoding }, new DomainClient({ baseUrl, domain, token }));
  const runWhileDisconnected = (work) => {
    observed.socket.reconnect();
    return (gate = work());
  };
  return { ...observed, runWhileDisconnected };
}

/** Publishes y = 0, 1, 2 … to random addresses while the subscriber reconnects at random. Returns the pubs. */
async function publishWhileDropping(t, { socket, meas }, addresses) {
  const random = createSeededRandom(addresses.length);
  socket.onMeas(() => random(300) === 0 && socket.reconnect());
  socket.onReplayDone(() => random(4) === 0 && socket.reconnect());
  const publisher = await connect(t, { encoding: 'bytes' });
  const stored = [];
  for (let round = 0; round < 60; round++) {
    const pub = (index) => ({ op: 'pub', address: addresses[random(addresses.length)], y: stored.length + index });
    const pubs = listIndexes(100).map(pub);
    await publisher.socket.send(pubs.map((op) => ({ ...op, ack: true })));
    stored.push(...pubs);
  }
  await waitUntil(() => new Set(getYValues(meas)).size === stored.length);
  return stored;
}

function groupByAddress(points) {
  const series = new Map(points.map(({ address }) => [address, []]));
  for (const { address, y } of points) series.get(address).push(y);
  return series;
}

for (const encoding of ENCODINGS) {
  test(`${encoding}: random drops under load give every measurement once, in seq order`, async (t) => {
    const groups = listIndexes(3).map(allocateGroup);
    const observed = await connect(t, { encoding });
    for (const group of groups) await observed.socket.subGroup(group);
    await waitUntil(() => observed.done.length === 3);

    const stored = await publishWhileDropping(
      t,
      observed,
      groups.map((group) => `${group}:3601`),
    );
    assert.deepEqual(groupByAddress(observed.meas), groupByAddress(stored));
    assert.ok(observed.meas.every(({ seq }, index) => index === 0 || seq > observed.meas[index - 1].seq));
    assert.ok(observed.states.length > 10);
    assert.deepEqual(observed.lost, []);
  });

  test(`${encoding}: so do 2500 subscriptions, some overlapping, which resume in several messages`, async (t) => {
    const groups = listIndexes(10).map(allocateGroup);
    const addresses = listIndexes(250).flatMap((id) => groups.map((group) => `${group}:${(0x3600 + id).toString(16)}`));
    const observed = await connect(t, { encoding });
    const subs = addresses.map((address) => ({ op: 'sub', address }));
    subs.splice(1500, 0, { op: 'sub-group', group: groups[0] });
    while (subs.length) await observed.socket.send(subs.splice(0, 1000));
    await waitUntil(() => observed.done.length === 3);

    const stored = await publishWhileDropping(
      t,
      observed,
      addresses.map((address) => address.toUpperCase()),
    );
    assert.deepEqual(groupByAddress(observed.meas), groupByAddress(stored));
    assert.deepEqual(observed.lost, []);
  });

  test(`${encoding}: a subscriber that has received nothing resumes with no gap`, async (t) => {
    const [alone, besidePub, dropped] = listIndexes(3).map(() => `${allocateGroup()}:3401`);
    await publish(alone, 99);
    const { socket, meas, done, runWhileDisconnected } = await connectGated(t, encoding);
    await socket.send([
      { op: 'pub', address: dropped, y: 99 },
      { op: 'sub', address: besidePub },
    ]);
    await socket.sub(alone);
    await socket.sub(dropped);
    await socket.unsub(dropped, { ack: true });
    await waitUntil(() => done.length === 3);

    await runWhileDisconnected(async () => {
      for (const [y, address] of [alone, dropped, besidePub].entries()) await publish(address, y);
    });
    await waitUntil(() => done.length === 4);
    assert.deepEqual(getYValues(meas), [0, 2]);
  });

  test(`${encoding}: latest gives every initial measurement, though they share a seq`, async (t) => {
    const group = allocateGroup();
    await publish(`${group}:3401`, 1, 2);
    await publish(`${group}:3402`, 3);
    const { socket, meas, done, runWhileDisconnected } = await connectGated(t, encoding);
    await socket.subGroup(group, { since: 'latest' });
    await waitUntil(() => done.length === 1);
    await runWhileDisconnected(() => publish(`${group}:3401`, 4));
    await waitUntil(() => done.length === 2);
    assert.deepEqual(
      meas.map(({ y, kind }) => [y, kind]),
      [
        [2, 'initial'],
        [3, 'initial'],
        [4, 'change'],
      ],
    );
  });

  test(`${encoding}: a purge during the gap is reported, and the subscription goes on`, async (t) => {
    const group = allocateGroup();
    const { socket, meas, done, lost, runWhileDisconnected } = await connectGated(t, encoding);
    await socket.subGroup(group);
    await waitUntil(() => done.length === 1);
    await runWhileDisconnected(async () => {
      await publish(`${group}:3401`, 1);
      await admin.metricBroker.purge({ target: group });
    });
    await waitUntil(() => lost.length === 1);
    assert.equal(socket.cursor, lost[0].seq);
    await publish(`${group}:3401`, 2);
    await waitUntil(() => getYValues(meas).includes(2));
  });
}

test('a drop among initial measurements starts them again, and reports the gap', async (t) => {
  const group = allocateGroup();
  await admin.metricBroker.publish([1, 2].map((y) => ({ address: `${group}:340${y}`, y })));
  const { socket, meas, lost } = await connect(t);
  socket.onMeas(() => meas.length === 1 && socket.reconnect());
  await socket.subGroup(group, { since: 'latest' });
  await waitUntil(() => lost.length === 1);
  assert.deepEqual(getYValues(meas), [1, 1, 2]);
});

test('a lost replay goes to onError when nothing listens to onReplayLost', async (t) => {
  const socket = admin.metricBroker.connect();
  t.after(() => socket.close());
  const errors = [];
  socket.onError((error) => errors.push(error));
  await socket.subGroup(allocateGroup(), { since: 2n ** 63n });
  await waitUntil(() => errors.length === 1);
  assert.deepEqual([errors[0].code, socket.state], ['replay_lost', 'open']);
});

test('a later socket carries on from the cursor, even one taken in the middle of a frame', async (t) => {
  const address = `${allocateGroup()}:3401`;
  const first = await connect(t);
  first.socket.onMeas(({ y }) => y === 2 && first.socket.close());
  await first.socket.sub(address, { ack: true });
  await publish(address, 1, 2, 3);
  await waitUntil(() => first.socket.state === 'closed');

  const second = await connect(t);
  await second.socket.sub(address, { since: String(first.socket.cursor) });
  await waitUntil(() => second.done.length === 1);
  assert.deepEqual([getYValues(first.meas), getYValues(second.meas)], [[1, 2], [3]]);
});

test('a drop rejects unacknowledged pubs, keeps unacknowledged subs, and holds only points with their own x', async (t) => {
  const group = allocateGroup();
  const { socket, meas } = await connect(t);
  const unacknowledged = socket.pub({ address: `${allocateGroup()}:3401`, y: 1 }, { ack: true });
  const subscribed = socket.subGroup(group, { ack: true });
  socket.reconnect();
  const serverTime = socket.pub({ address: `${group}:3401`, y: 2 });
  const clientTime = socket.pub({ address: `${group}:4401`, x: 5n, y: 3 }, { ack: true });
  await Promise.all([
    assert.rejects(unacknowledged, { code: 'closed', outcomeUnknown: true, message: /may or may not be stored/ }),
    assert.rejects(serverTime, { code: 'closed', outcomeUnknown: false }),
  ]);
  await Promise.all([subscribed, clientTime, waitUntil(() => meas.length > 0)]);
  assert.deepEqual(getYValues(meas), [3]);
});

test('a subscription that the key has lost is reported once, and the others resume', async (t) => {
  const [retainedGroup, revokedGroup] = [allocateGroup(), allocateGroup()];
  const { id, client } = await createClientWithClaims({ groups: [retainedGroup, revokedGroup], flags: 'S' });
  const { socket, meas, done, errors, runWhileDisconnected } = await connectGated(t, 'bytes', client);
  await socket.send([retainedGroup, revokedGroup].map((group) => ({ op: 'sub-group', group })));
  await waitUntil(() => done.length === 1);
  for (const y of [1, 2]) {
    await runWhileDisconnected(async () => {
      await admin.setKey(id, { claims: [{ groups: [retainedGroup], flags: 'S' }] });
      await publish(`${retainedGroup}:3401`, y);
    });
    await waitUntil(() => done.length === 1 + y);
  }
  assert.deepEqual(getYValues(meas), [1, 2]);
  assert.deepEqual(
    errors.map(({ code, op }) => [code, op.group]),
    [['forbidden', parseInt(revokedGroup, 16)]],
  );
});
