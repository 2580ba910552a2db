import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { test } from 'node:test';

import * as client from '../../src/metric_broker/web/client/index.js';

const python = JSON.parse(readFileSync(process.argv[2], 'utf8'));

test('the dtypes are those of the server', () => {
  assert.deepEqual(
    client.DTYPES.map(({ code, name, x, y }) => [code, name, x.size, y.size]),
    python.dtypes,
  );
});

test('op, error and close codes are those of the server', () => {
  const getOpName = (code) => client.OP_LAYOUTS.find((layout) => layout.code === code).op;
  for (const [op, code, ok, error] of python.clientOps) {
    assert.deepEqual([code, code + 1, ok, error].map(getOpName), [op, op, `${op}:ok`, `${op}:error`]);
  }
  assert.deepEqual(
    client.ERROR_CODES.map(({ code, name }) => [code, name]),
    python.errors,
  );
  assert.deepEqual(
    python.closeCodes.filter((code) => !client.CLOSE_CODES[code]),
    [],
  );
});

test('every f16, every tie and the doubles beside them round as in NumPy', () => {
  const mismatches = python.doubles.filter(
    (value, index) => !Object.is(client.decodeValue('f16', client.encodeValue('f16', value)), python.halves[index]),
  );
  assert.deepEqual(mismatches, []);
});
