import assert from 'node:assert/strict';
import { test } from 'node:test';

import {
  decodeFrame,
  decodeJsonFrame,
  encodeFrame,
  encodeJsonFrame,
  explainFrame,
  formatAddress,
  formatBytes,
  formatTime,
  fromJsonValue,
  makeTag,
  MAX_TIME,
  MetricCodecError,
  nowTime,
  OP_LAYOUTS,
  parseAddress,
  parseBytes,
  parseTime,
  toJsonValue,
} from '../../src/metric_broker/web/client/index.js';

const TIME = 1793613600500000000n;
const TIME_BYTES = '00 A5 1C 12 11 32 E4 18';
const assertCodecError = (call, message = /./) =>
  assert.throws(call, (error) => error instanceof MetricCodecError && message.test(error.message));

test('frames of both directions have the documented bytes', () => {
  const address = '000C:3E01';
  const frames = [
    ['02 00 01 0C 00 01 3E 00 00 BC 41 05 0C 00', { op: 'pub', address, y: 23.5 }, { op: 'sub-group', group: 12 }],
    ['01 00 06 0C 00', { op: 'sub-group', group: '000c', ack: true }],
    ['01 00 01 0C 00 07 54 00 3C 03', { op: 'pub', group: 12, tag: 0x5407, x: 1, y: 3 }],
    [`01 00 11 0C 00 01 3E ${TIME_BYTES} 00 00 BC 41`, { op: 'pub:ok', address, x: TIME, y: 23.5 }],
    ['01 00 12 0C 00 01 3E 00 00 BC 41 01 00', { op: 'pub:error', address, y: 23.5, code: 'forbidden' }],
    ['01 00 0D 0C 00 FE FF FF FF FF FF FF FF', { op: 'sub-group', group: 12, since: 'latest' }],
    [`01 00 24 07 00 00 00 00 00 00 00 ${TIME_BYTES}`, { op: 'replay_lost', oldestSeq: 7n, seq: TIME }],
  ];
  for (const [hex, ...ops] of frames) assert.equal(formatBytes(encodeFrame(ops)), hex);
});

test('every op code survives both encodings', () => {
  const values = { group: 12, tag: 0x4b01, x: TIME, y: -(2n ** 63n), since: 'now', seq: 9n, oldestSeq: 3n };
  Object.assign(values, { kind: 'initial', code: 'limit' });
  for (const { code, op: name, ack, fields } of OP_LAYOUTS) {
    const op = { op: name, ...Object.fromEntries(fields.map((field) => [field, values[field]])) };
    Object.assign(op, ack && { ack }, op.tag && { address: '000C:4B01' });
    assert.equal(encodeFrame([op])[2], code);
    assert.deepEqual(decodeFrame(encodeFrame([op])), [op]);
    assert.deepEqual(decodeJsonFrame(encodeJsonFrame([op])), [op]);
  }
});

test('an error that repeats a NaN or an invalid dtype can be read', () => {
  const ops = decodeFrame(parseBytes('02 00 12 0C 00 01 3E 00 00 C0 7F 02 00 12 0C 00 01 7C 05 02 00'));
  assert.deepEqual(
    ops.map(({ y, code }) => [y, code]),
    [
      [NaN, 'bad_request'],
      [5, 'bad_request'],
    ],
  );
});

test('an unknown kind reads as change', () => {
  const frame = encodeFrame([{ op: 'meas', address: '000C:3E01', x: TIME, y: 1, seq: 1n }]);
  frame[frame.length - 1] = 9;
  assert.equal(decodeFrame(frame)[0].kind, 'change');
  assert.equal(decodeJsonFrame('[{"op":"meas","seq":"1","kind":"new"}]')[0].kind, 'change');
});

test('a malformed frame is explained up to its error', () => {
  const { spans, error } = explainFrame(parseBytes('01 00 01 0C 00 01 3E 00 00'));
  assert.deepEqual(
    spans.map(({ field, offset, value }) => [field, offset, value]),
    [
      ['count', 0, 1],
      ['op', 2, 1],
      ['group', 3, 12],
      ['tag', 5, 0x3e01],
    ],
  );
  assert.match(error.message, /y needs 4 B at byte 7/);
  assertCodecError(() => decodeFrame(parseBytes('00 00')), /count is 0/);
  assertCodecError(() => decodeFrame(parseBytes('01 00 7F')), /7F, which is not a valid op code/);
  assertCodecError(() => decodeFrame(parseBytes('01 00 05 0C 00 00')), /too long/);
  assertCodecError(() => parseBytes('01 0'), /"0" is not a byte/);
});

test('times keep every nanosecond, and impossible ones are rejected', () => {
  assert.equal(parseTime('2026-11-02T11:00:00.500+01:00'), TIME);
  assert.equal(formatTime(TIME), '2026-11-02T10:00:00.5Z');
  assert.equal(formatTime(0n), '1970-01-01T00:00:00Z');
  assert.equal(parseTime(formatTime(MAX_TIME)), MAX_TIME);
  assert.equal(parseTime(new Date('2026-11-02T10:00:00.5Z')), TIME);
  const impossible = ['2026-02-30T00:00:00Z', '2026-11-02T24:00:00Z', '2026-11-02T10:00:60Z', '2026-11-02T10:00:00'];
  const outside = ['1969-12-31T23:59:59.999999999Z', '2262-04-11T23:47:16.854775808Z', -1n];
  for (const time of [...impossible, ...outside, Date.now(), new Date(NaN), null])
    assertCodecError(() => parseTime(time));
});

test('consecutive times convert as Date converts them, across hours, zones and invalid dates', () => {
  for (let step = 0; step < 2000; step++) {
    const date = new Date(Date.UTC(2024, 1, 28) + step * 611_953);
    assert.equal(formatTime(date), date.toISOString().replace(/\.?0*Z$/, 'Z'));
    for (const zone of step % 5 ? ['Z'] : ['Z', '+05:45', '-23:59', 'Z']) {
      const text = date.toISOString().replace('Z', zone);
      assert.equal(parseTime(text), BigInt(Date.parse(text)) * 1_000_000n);
    }
    if (step % 7 === 0) assertCodecError(() => parseTime('2023-02-29T00:00:00Z'));
  }
});

test('nowTime follows the clock and never repeats', () => {
  const times = Array.from({ length: 1000 }, nowTime);
  assert.equal(new Set(times).size, 1000);
  assert.ok(Math.abs(Number(times[999] / 1_000_000n) - Date.now()) < 60_000);
});

test('floats round to their type, and integers never round', () => {
  assert.equal(toJsonValue('f32', 0.1), 0.10000000149011612);
  assert.deepEqual(
    [0.1, 65519, 1e-10].map((value) => toJsonValue('f16', value)),
    [0.0999755859375, 65504, 0],
  );
  assert.equal(toJsonValue('u64', 0), '0');
  assert.equal(fromJsonValue('u64', '18446744073709551615'), 2n ** 64n - 1n);
  const invalidValues = {
    f16: [65520],
    f32: [3.5e38, NaN, '1'],
    u8: [256, -1, '1', true],
    i32: [0.5],
    u64: [2 ** 53, '+1'],
  };
  for (const [type, values] of Object.entries(invalidValues)) {
    for (const value of values) assertCodecError(() => toJsonValue(type, value), new RegExp(type));
  }
  assertCodecError(() => fromJsonValue('u64', 42), /JSON string/);
});

test('addresses have one form', () => {
  assert.deepEqual(parseAddress('000c:3e01'), { group: 12, tag: makeTag('sns_f32', 1) });
  assert.equal(formatAddress({ group: 12, tag: 0x3e01 }), '000C:3E01');
  for (const address of ['12:3E01', '000C', 12, null, { group: 65536, tag: 1 }, { group: 1.5, tag: 1 }]) {
    assertCodecError(() => parseAddress(address));
  }
});
