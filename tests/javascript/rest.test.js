import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { test } from 'node:test';
import {
  DomainClient,
  MetricBrokerHttpError,
  MetricCodecError,
  pointsOf,
} from '../../src/metric_broker/web/client/index.js';
import { admin, createClientWithClaims, allocateGroup, connect, waitUntil } from './broker.js';

const api = admin.metricBroker;
const SECOND = 1_000_000_000n;

/** Publishes a series that rises by 10 a second from 0 to 30, and returns its Group. */
async function publishRamp() {
  const group = allocateGroup();
  await api.publish(
    [0, 1, 2, 3].map((second) => ({ address: `${group}:4F01`, x: BigInt(second) * SECOND, y: second * 10 })),
  );
  return group;
}

test('points come back exactly as they were published', async () => {
  const group = allocateGroup();
  const stored = await api.publish([
    { address: `${group}:4701`, x: 1793613600500000001n, y: 2n ** 64n - 1n },
    { address: `${group}:6F01`, x: 0.1, y: -0 },
  ]);
  assert.deepEqual(
    stored.map(({ x, y }) => [x, y]),
    [
      [1793613600500000001n, 2n ** 64n - 1n],
      [Math.fround(0.1), -0],
    ],
  );
  assert.deepEqual([...pointsOf(await api.raw({ groups: [group] }))], stored);
  assert.deepEqual([...pointsOf(await api.snapshot({ groups: [[group, group]], tags: [0x4701] }))], [stored[0]]);
});

test('every kind of query takes bigints, Dates and text as times', async () => {
  const range = { groups: [await publishRamp()], from: 0n, until: new Date(4000) };
  const getFirstSeries = async (response) => (await response).series[0];
  assert.deepEqual(
    (await getFirstSeries(api.at({ groups: range.groups, x: ['1970-01-01T00:00:00.5Z', SECOND] }))).y,
    [5, 10],
  );
  assert.deepEqual((await getFirstSeries(api.resample({ ...range, points: 3 }))).y, [0, 20, 30]);
  assert.deepEqual((await getFirstSeries(api.aggregate({ ...range, every: '2s', functions: ['sum'] }))).sum, [10, 50]);
  assert.deepEqual((await getFirstSeries(api.plot({ ...range, width: 100 }))).y, [0, 10, 20, 30]);
  assert.match(await (await api.download('raw', range)).text(), /1970-01-01T00:00:03Z/);

  const pages = [];
  for await (const page of api.rawPages({ ...range, limit: 3 })) pages.push(page.series[0].y);
  assert.deepEqual(pages, [[0, 10, 20], [30]]);
  await assert.rejects(api.raw(range, { signal: AbortSignal.abort() }), { name: 'AbortError' });
});

test('selectors, address lists and search results select series everywhere', async (t) => {
  const [first, second] = [allocateGroup(), allocateGroup()];
  const allocate = async (group, site) => {
    const sources = [{ source: `boiler ${site}`, metric: 'boiler_temp', labels: { site, 'hall/°': '1' } }];
    return (await api.allocateTags({ groups: [group], dtype: 'cts_f64', sources })).addresses[0];
  };
  const addresses = [await allocate(first, 'A'), await allocate(second, 'B')];
  await api.publish(
    addresses.flatMap((address, index) => [1, 3].map((y) => ({ address, x: BigInt(y) * SECOND, y: y + index }))),
  );
  const getYs = async (response) => (await response).series.map(({ y }) => y);

  assert.deepEqual(await getYs(api.raw('boiler_temp{site="B"}')), [[2, 4]]);
  assert.deepEqual(await getYs(api.snapshot(addresses)), [[3], [4]]);
  assert.deepEqual(await getYs(api.raw((await api.series({ search: 'BOILER b', groups: [second] })).series)), [[2, 4]]);
  const range = { from: 0n, until: 4n * SECOND };
  const { series } = await api.aggregate({
    select: 'boiler_temp',
    groups: [first],
    ...range,
    functions: ['p25', 'stddev'],
  });
  assert.deepEqual([series[0].p25, series[0].stddev, series[0].labels.site], [[1.5], [1], 'A']);
  assert.deepEqual(await getYs(api.expr({ expr: 'sum(boiler_temp)', from: SECOND, until: 4n * SECOND, every: '2s' })), [
    [3, 7],
  ]);
  assert.deepEqual(await api.listLabelValues('hall/°'), ['1']);
  assert.ok((await api.listLabelNames({ select: 'boiler_temp' })).includes('site'));

  const unusedAddresses = Array.from({ length: 700 }, (_, id) => ({ group: 1 + (id >> 8), tag: 0x4f00 + (id & 0xff) }));
  assert.equal((await api.listAllSeries([...addresses, ...unusedAddresses])).length, 2);

  await api.setTags([{ address: addresses[0], labels: { site: 'B' } }]);
  const { socket, meas } = await connect(t);
  assert.equal((await socket.subSelection('boiler_temp{site="B"}', { since: 'latest' })).length, 2);
  await waitUntil(() => meas.length === 2);
  assert.deepEqual(
    meas.map(({ y }) => y),
    [3, 4],
  );
});

test('dashboards, rules and mappings are saved, listed and deleted', async () => {
  const group = await publishRamp();
  const definitions = [
    [api.dashboards, 'dashboards', { title: 'Ramp', tiles: [{ type: 'chart', addresses: [`${group}:4F01`] }] }],
    [api.rules, 'rules', { expr: 'vector(1)', every: '1s', muted_until: new Date('2100-01-01') }],
    [api.mqtt.mappings, 'mappings', { topic: 'tele/{device}', groups: [group] }],
  ];
  for (const [collection, field, definition] of definitions) {
    assert.equal((await collection.set('first', definition)).name, 'first');
    assert.deepEqual(
      (await collection.list())[field].map(({ name }) => name),
      ['first'],
    );
  }

  const { etag } = await api.dashboards.get('first');
  await assert.rejects(api.dashboards.set('first', { tiles: [] }, { ifAbsent: true }), { code: 'conflict' });
  await api.dashboards.set('first', { tiles: [] }, { etag });
  await assert.rejects(api.dashboards.set('first', { tiles: [] }, { etag }), { code: 'conflict' });
  await waitUntil(async () => (await api.alerts.getHistory({ rule: 'first', from: 0n })).transitions.length);
  assert.deepEqual(
    (await api.alerts.list()).alerts.map(({ state, muted }) => [state, muted]),
    [['firing', true]],
  );
  assert.deepEqual((await api.alerts.listChannels()).channels, []);
  assert.deepEqual(
    [(await api.mqtt.listTopics({ filter: 'tele/#' })).total, (await api.mqtt.listClients()).total],
    [0, 0],
  );
  const preview = await api.previewRetention({ groups: [group], retention_days: 9, max_points: 1 });
  assert.deepEqual(preview.groups, [{ group, count: 4, deleted: 3 }]);

  for (const [collection] of definitions) {
    await collection.delete('first');
    await assert.rejects(collection.get('first'), { code: 'not_found' });
  }
});

test('a backfill keeps its x on a server-time Tag', async () => {
  const point = { address: `${allocateGroup()}:1E01`, x: '2026-01-01T00:00:00.7Z', y: 1 };
  await assert.rejects(api.publish([point]), MetricCodecError);
  assert.equal((await api.publish([point], { backfill: true }))[0].x, 1767225600n * SECOND);
});

test('max_deleted stops a purge, and the audit log is filtered by op and code', async () => {
  const target = await publishRamp();
  await assert.rejects(api.purge({ target, max_deleted: 3 }), { code: 'conflict', outcomeUnknown: false });
  assert.equal((await api.purge({ target, max_deleted: 4 })).deleted, 4);
  await assert.rejects(
    (await createClientWithClaims({ groups: [target], flags: 'S' })).client.metricBroker.purge({ target }),
  );
  let entries = [];
  await waitUntil(
    async () => ({ entries } = await api.audit({ groups: [target], op: 'purge', code: 'forbidden' })).entries.length,
  );
  assert.deepEqual(
    entries.map(({ op }) => op),
    ['purge:error'],
  );
});

test('an invalid bound never widens a purge', async () => {
  const target = await publishRamp();
  for (const until of [undefined, null, NaN, new Date('never')]) {
    await assert.rejects(api.purge({ target, until }), MetricCodecError);
  }
  await assert.rejects(api.purge({ target, to: '1970-01-01T00:00:01Z' }), { status: 422, code: 'bad_request' });
  assert.equal((await api.series({ groups: [target] })).series[0].count, 4);
  assert.equal((await api.purge({ target, until: SECOND })).deleted, 1);
});

test('Group settings and defaults are set, read and removed', async () => {
  const group = allocateGroup();
  await api.setDefaults({ retention_days: 400 });
  assert.equal((await api.getDefaults()).retention_days, 400);
  await api.setGroup(group, { name: 'Boiler', retention_days: 7 });
  await assert.rejects(api.setGroup(group, { retention_days: NaN }), MetricCodecError);
  assert.equal((await api.listGroups()).groups.find((entry) => entry.group === group).effective.retention_days, 7);
  await api.deleteGroup(group);
  assert.equal((await api.getGroup(parseInt(group, 16))).effective.retention_days, 400);
  assert.equal((await api.runRetention()).deleted, 0);
});

test('Tags are allocated, and linked to a discrimination of any name', async () => {
  const groups = [allocateGroup()];
  const name = 'hot & cold? #1 100%';
  const { addresses } = await api.allocateTags({ groups, dtype: 'sns_d8', sources: ['valve'] });
  const [address] = addresses;
  await api.setDiscrimination(name, { items: { 1: 'HOT' } });
  await api.setTag(address, { discrimination: name });
  await api.publish([{ address, y: 1 }]);
  assert.equal((await api.getTag(address)).name, 'valve');
  assert.deepEqual((await api.getDiscrimination(name)).items, { 1: 'HOT' });
  assert.deepEqual(
    (await api.listDiscriminations()).discriminations.map((entry) => entry.name),
    [name],
  );
  assert.deepEqual(
    [...pointsOf(await api.raw({ groups }))].map(({ y }) => y),
    ['HOT'],
  );
  await assert.rejects(api.deleteDiscrimination(name), { status: 409, code: 'conflict' });
  await api.deleteTag(address);
  await api.deleteDiscrimination(name);
  await assert.rejects(api.getDiscrimination(name), { code: 'not_found' });
});

test('keys are managed, and an error carries the message of the broker', async () => {
  const group = await publishRamp();
  const { id, client } = await createClientWithClaims({ groups: [group], flags: 'S' });
  await admin.setKey(id, { name: 'viewer' });
  assert.equal((await client.me()).name, 'viewer');
  assert.ok((await admin.listKeys()).keys.some((entry) => entry.id === id));
  const error = await client.metricBroker.purge({ target: group }).catch((caught) => caught);
  assert.ok(error instanceof MetricBrokerHttpError);
  assert.deepEqual([error.status, error.code, error.message], [403, 'forbidden', `Missing W claim on Group ${group}`]);
  await admin.revokeKey(id);
  await assert.rejects(client.me(), { status: 401, code: 'unauthorized' });
});

test('a write whose response is lost has an unknown outcome, and a read does not', async (t) => {
  let respond;
  const proxy = createServer((request, response) => respond(response)).listen(0, '127.0.0.1');
  t.after(() => proxy.close().closeAllConnections());
  await once(proxy, 'listening');
  const { metricBroker } = new DomainClient({ baseUrl: `http://127.0.0.1:${proxy.address().port}`, key: 'mbk_test' });
  const publish = () => metricBroker.publish([{ address: '000C:3E01', y: 1 }]);
  const failures = [
    [502, (response) => response.writeHead(502).end('Bad Gateway')],
    [504, (response) => response.writeHead(504).end('{"message": "upstream timed out"}')],
    [0, (response) => response.destroy()],
    [0, (response) => response.writeHead(200).end('{"measurements": [')],
  ];
  for (const [status, handler] of failures) {
    respond = handler;
    const unknown = { status, code: 'unreachable', outcomeUnknown: true, message: /may or may not be stored/ };
    await assert.rejects(publish(), unknown);
    await assert.rejects(metricBroker.purge({ target: '000C' }), unknown);
    await assert.rejects(metricBroker.raw({ groups: ['000C'] }), { status, outcomeUnknown: false });
  }
  respond = (response) => response.writeHead(503).end('{"code": "internal", "message": "The disk is full"}');
  await assert.rejects(publish(), { code: 'internal', outcomeUnknown: false });
});

test('the audit log and the broker info are read', async () => {
  const group = await publishRamp();
  await api.purge({ target: group });
  let entries = [];
  await waitUntil(async () => ({ entries } = await api.audit({ groups: [group], from: 0n, limit: 1 })).entries.length);
  assert.equal(entries[0].group, group);
  assert.ok(BigInt((await api.info()).seq) > 0n);
});
