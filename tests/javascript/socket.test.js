import assert from 'node:assert/strict';
import { test } from 'node:test';

import * as client from '../../src/metric_broker/web/client/index.js';
import {
  admin,
  baseUrl,
  createClientWithClaims,
  connect,
  domain,
  ENCODINGS,
  key,
  allocateGroup,
  waitUntil,
} from './broker.js';

const { DTYPES, formatBytes, MetricBrokerSocket, MetricBrokerSocketError, MetricCodecError } = client;

function listExtremes({ kind, size }) {
  const floats = { 2: [65504, 2 ** -24, -0], 4: [2 ** 127, 2 ** -149, -0], 8: [1.7e308, 5e-324, -0] };
  if (kind === 'float') return floats[size];
  const count = 2n ** BigInt(size * 8);
  const ends = kind === 'signed' ? [-count / 2n, count / 2n - 1n] : [0n, count - 1n];
  return size === 8 ? ends : ends.map(Number);
}

for (const encoding of ENCODINGS) {
  test(`${encoding}: the extremes of every dtype reach both encodings unchanged`, async (t) => {
    const group = allocateGroup();
    const listeners = await Promise.all(ENCODINGS.map((variant) => connect(t, { encoding: variant })));
    for (const { socket } of listeners) await socket.subGroup(group, { ack: true });
    const pubs = DTYPES.flatMap(({ code, x, y }) => {
      const clientX = x.kind === 'time' ? client.MAX_TIME : -1.5;
      const pub = { op: 'pub', group, tag: code << 8, x: x.serverTime ? undefined : clientX, ack: true };
      return listExtremes(y).map((value) => ({ ...pub, y: value }));
    });

    const stored = (await (await connect(t, { encoding })).socket.send(pubs)).map(({ reply }) => reply);
    const toTriples = (ops) => ops.map(({ tag, x, y }) => [tag, x, y]);
    assert.deepEqual(toTriples(stored), toTriples(pubs.map((pub, index) => ({ ...pub, x: pub.x ?? stored[index].x }))));
    for (const { meas } of listeners) {
      await waitUntil(() => meas.length === pubs.length);
      assert.deepEqual(toTriples(meas), toTriples(stored));
    }
  });

  test(`${encoding}: pubArrays stores every point, or rejects`, async (t) => {
    const address = `${allocateGroup()}:4A01`;
    const x = BigInt64Array.from({ length: 2500 }, (_, index) => BigInt(index));
    const y = Int32Array.from(x, (time) => 1000 - Number(time));
    const { socket } = await connect(t, { encoding });
    await socket.pubArrays({ address, x, y });
    const { series } = await admin.metricBroker.raw({ groups: [address.slice(0, 4)] });
    assert.deepEqual(series[0].y, [...y]);

    await assert.rejects(socket.pubArrays({ address, x, y: [1] }), /x must have the length of y \(1\), not 2500/);
    await assert.rejects(socket.pubArrays({ address, x: [1n], y: [2 ** 31] }), MetricCodecError);
    const reader = await connect(
      t,
      { encoding },
      (await createClientWithClaims({ groups: ['000C'], flags: 'S' })).client,
    );
    await assert.rejects(reader.socket.pubArrays({ address, x, y }), { code: 'forbidden' });
  });

  test(`${encoding}: each reply settles its own op, among errors that nobody waits for`, async (t) => {
    const [ownGroup, otherGroup] = [allocateGroup(), allocateGroup()];
    const limited = await createClientWithClaims({ groups: [ownGroup], flags: 'PS' });
    const { socket, errors } = await connect(t, { encoding }, limited.client);
    const outcomes = await Promise.allSettled([
      socket.pub({ address: `${otherGroup}:3401`, y: 1 }),
      socket.pub({ address: `${ownGroup}:3401`, y: 2 }, { ack: true }),
      socket.subGroup(otherGroup, { ack: true }),
      socket.send([
        { op: 'pub', address: `${ownGroup}:3401`, y: 3 },
        { op: 'sub', address: `${otherGroup}:3401` },
        { op: 'sub', address: `${ownGroup}:3C01`, ack: true },
        { op: 'pub', address: `${ownGroup}:3401`, y: 3, ack: true },
      ]),
    ]);
    assert.deepEqual(outcomes[0], { status: 'fulfilled', value: undefined });
    assert.equal(outcomes[1].value.y, 2);
    assert.ok(outcomes[2].reason instanceof MetricBrokerSocketError);
    assert.match(outcomes[2].reason.message, new RegExp(otherGroup));
    assert.deepEqual(
      outcomes[3].value.map(({ status }) => status),
      ['sent', 'error', 'error', 'ok'],
    );
    await socket.unsubGroup(ownGroup, { ack: true });
    assert.deepEqual(
      errors.map(({ code }) => code),
      ['forbidden', 'forbidden', 'forbidden', 'bad_request'],
    );
  });

  test(`${encoding}: a raw frame of the other type closes with 1003`, async (t) => {
    const { socket, errors } = await connect(t, { encoding, reconnect: false });
    socket.sendFrame(encoding === 'bytes' ? '[]' : Uint8Array.of(1, 0, 5, 12, 0));
    await assert.rejects(socket.subGroup('000C', { ack: true }), { code: 'closed', closeCode: 1003 });
    assert.deepEqual([socket.state, errors.length], ['closed', 1]);
  });
}

test('a value that does not fit is rejected before anything is sent', async (t) => {
  const { socket } = await connect(t);
  const frames = [];
  socket.onFrame((frame) => frames.push(frame));
  const validOp = { op: 'pub', address: '000C:3401', y: 1 };
  const invalidFields = [
    { y: 256 },
    { x: 1n },
    { address: '000C:4401' },
    { address: '000C:3C01' },
    { op: 'meas', x: 1n },
  ];
  for (const fields of invalidFields)
    await assert.rejects(socket.send([validOp, { ...validOp, ...fields }]), MetricCodecError);
  await assert.rejects(socket.send(Array(1001).fill(validOp)), /1 to 1000 ops/);
  await assert.rejects(socket.send([]), /1 to 1000 ops/);
  assert.deepEqual(frames, []);
});

test('without reconnect, ops go out exactly as given', async (t) => {
  const { socket } = await connect(t, { encoding: 'bytes', reconnect: false });
  const frames = [];
  socket.onFrame(({ direction, data }) => frames.push(`${direction} ${formatBytes(data)}`));
  await socket.subGroup('000C', { ack: true });
  assert.deepEqual(frames, ['sent 01 00 06 0C 00', 'received 01 00 15 0C 00']);
});

test('errors about a raw JSON frame reach onError', async (t) => {
  const { socket, errors } = await connect(t);
  socket.sendFrame('{');
  socket.sendFrame('[{"op":"publish"},{"op":"sub","address":"12:3E01"},{"op":"pub","address":"000C:3701","y":42}]');
  await socket.unsubGroup('000C', { ack: true });
  assert.deepEqual(
    errors.map(({ code }) => code),
    ['bad_request', 'unknown_op', 'bad_request', 'bad_request'],
  );
});

test('ops may be sent before the socket is ready, and close lets them leave', async (t) => {
  const group = allocateGroup();
  const listener = await connect(t);
  await listener.socket.subGroup(group, { ack: true });
  const socket = admin.metricBroker.connect();
  await socket.pub({ address: `${group}:3401`, y: 7 });
  await socket.close();
  await waitUntil(() => listener.meas.length === 1);
  await assert.rejects(socket.pub({ address: `${group}:3401`, y: 8 }), { code: 'closed' });
});

test('ready names why the first attempt failed', async () => {
  const waitForReady = (options) => new MetricBrokerSocket({ baseUrl, domain, token: key, ...options }).ready;
  await assert.rejects(waitForReady({ token: 'wrong' }), { code: 'unauthorized' });
  await assert.rejects(waitForReady({ token: async () => undefined }), { code: 'unauthorized' });
  await assert.rejects(waitForReady({ baseUrl: `${baseUrl}/elsewhere` }), { code: 'closed', message: /elsewhere/ });
  await assert.rejects((await createClientWithClaims()).client.metricBroker.connect().ready, { code: 'forbidden' });
});

test('every connection gets a fresh token, and the key is in no URL', async (t) => {
  const urls = [];
  class Recording extends WebSocket {
    constructor(url) {
      super(url);
      urls.push(url);
    }
  }
  t.mock.property(globalThis, 'WebSocket', Recording);
  let count = 0;
  const token = async () => (await admin.createToken({ ttl_seconds: 100 * ++count })).token;
  for (const variant of [admin, new client.DomainClient({ baseUrl, domain, token })]) {
    const { socket } = await connect(t, {}, variant);
    socket.reconnect();
    await waitUntil(() => socket.state === 'open');
  }
  assert.deepEqual([urls.length, count], [4, 2]);
  assert.notEqual(urls[2], urls[3]);
  assert.ok(urls.every((url) => !url.includes(key)));
});

test('a revoked key closes the socket permanently', async (t) => {
  const limited = await createClientWithClaims({ groups: ['000C'], flags: 'S' });
  const { socket, states, errors } = await connect(t, {}, limited.client);
  await admin.revokeKey(limited.id);
  await waitUntil(() => socket.state === 'closed');
  assert.equal(states[1].error.closeCode, 1008);
  assert.deepEqual(
    errors.map(({ code }) => code),
    ['unauthorized'],
  );
});

test('a connection that stays silent where heads are due is replaced', async (t) => {
  t.mock.timers.enable({ apis: ['setInterval'] });
  const { socket, done } = await connect(t);
  t.mock.timers.tick(60_000);
  assert.equal(socket.state, 'open');
  await socket.subGroup(allocateGroup());
  await waitUntil(() => done.length === 1);
  t.mock.timers.tick(45_000);
  assert.equal(socket.state, 'reconnecting');
  await waitUntil(() => done.length === 2);
});
