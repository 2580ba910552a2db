// The client's internal representation of ops, shared by both encodings.

import { formatAddress, parseAddress, parseGroup, parseTag } from './addresses.js';
import { dtypeOf } from './dtypes.js';
import { MetricCodecError } from './errors.js';
import { ERROR_CODES, MAX_OPS, MEAS_KINDS, OP_LAYOUTS } from './protocol.js';
import { createValueError } from './validation.js';
import { toStoredValue } from './values.js';

/** @import { AddressInput, GroupInput, TagInput } from './addresses.js' */
/** @import { Dtype } from './dtypes.js' */
/** @import { OpLayout } from './protocol.js' */
/** @import { Value, ValueInput } from './values.js' */

/** @typedef {bigint | 'latest' | 'now'} Since */
/** @typedef {'change' | 'initial' | 'refresh'} MeasKind */

/**
 * An op of either direction. It has the fields of its layout, and `address` beside a Tag.
 * @typedef {object} Op
 * @property {string} op
 * @property {string} [address]
 * @property {number} [group]
 * @property {number} [tag]
 * @property {Value} [x]
 * @property {Value} [y]
 * @property {boolean} [ack]
 * @property {Since} [since]
 * @property {bigint} [seq]
 * @property {bigint} [oldestSeq]
 * @property {MeasKind} [kind]
 * @property {string} [code] the name of an error
 * @property {string} [message] an error's explanation, in JSON only
 */

/**
 * An op as callers write it, with `address` or with `group` and `tag`.
 * @typedef {object} OpInput
 * @property {string} op
 * @property {AddressInput} [address]
 * @property {GroupInput} [group]
 * @property {TagInput} [tag]
 * @property {ValueInput} [x]
 * @property {ValueInput} [y]
 * @property {boolean} [ack]
 * @property {bigint | string} [since] a `seq`, `'latest'` or `'now'`
 * @property {bigint | string} [seq]
 * @property {bigint | string} [oldestSeq]
 * @property {MeasKind} [kind]
 * @property {string} [code]
 */

/** @typedef {Pick<OpInput, 'address' | 'group' | 'tag' | 'x'> & { y: ValueInput }} PointInput */
/** @typedef {{ address: AddressInput, x?: ArrayLike<ValueInput>, y: ArrayLike<ValueInput> }} PointColumns */

/**
 * @typedef {object} Measurement
 * @property {string} address
 * @property {number} group
 * @property {number} tag
 * @property {Value} x
 * @property {Value} y
 * @property {bigint} [seq] on deliveries, except over bytes before the first `since`
 * @property {MeasKind} [kind] beside `seq`
 */

/** @type {(ack: unknown, hasSince: boolean, hasSeq: boolean) => number} */
const getVariantIndex = (ack, hasSince, hasSeq) => (ack ? 1 : 0) + (hasSince ? 2 : 0) + (hasSeq ? 4 : 0);

/** @type {Map<string, OpLayout[]>} each op's layouts, by variant index */
const LAYOUTS_BY_OP = new Map(OP_LAYOUTS.map(({ op }) => [op, []]));
for (const layout of OP_LAYOUTS) {
  const variants = /** @type {OpLayout[]} */ (LAYOUTS_BY_OP.get(layout.op));
  variants[getVariantIndex(layout.ack, layout.fields.includes('since'), layout.fields.includes('seq'))] = layout;
}

/** @typedef {{ address: string, group: number, tag: number, dtype: Dtype }} PubTarget */

/** @type {Map<string | number, PubTarget>} parsing and formatting an address costs more than the rest of a pub */
const pubTargetCache = new Map();
const MAX_CACHED_TARGETS = 100_000;

/**
 * Returns the binary layout of an op.
 * @param {Pick<OpInput, 'op' | 'ack' | 'since' | 'seq'>} op
 * @returns {OpLayout}
 */
export function getLayout({ op, ack, since, seq }) {
  const variants = LAYOUTS_BY_OP.get(op);
  if (!variants) throw createValueError('op', 'be "pub", "sub", "sub-group", "unsub" or "unsub-group"', op);
  const layout = variants[getVariantIndex(ack, since !== undefined, seq !== undefined)];
  if (!layout) throw new MetricCodecError(`${op} has no form with these fields: check ack, since and seq`);
  return layout;
}

/**
 * Whether an op has an x, given that its layout lists one.
 * @param {string} op
 * @param {{ serverTime: boolean }} xType
 */
export function hasXField(op, xType) {
  return !xType.serverTime || op === 'pub:ok' || op === 'meas';
}

/**
 * Validates the ops of one message, and converts their values to the stored form.
 * @param {readonly OpInput[]} inputs
 * @returns {Op[]}
 */
export function prepareOps(inputs) {
  if (!(inputs.length >= 1 && inputs.length <= MAX_OPS)) {
    throw createValueError('A message', `be a list of 1 to ${MAX_OPS} ops`, inputs.length);
  }
  return inputs.map(prepareOp);
}

/**
 * @param {OpInput} input
 * @returns {Op}
 */
function prepareOp(input) {
  const { fields, ack } = getLayout(input);
  /** @type {Op} */
  const op = fields.includes('y') ? preparePoint(input.op, resolvePubTarget(input), input.x, input.y) : { op: input.op };
  if (ack) op.ack = true;
  if (input.op === 'pub') return op;
  if (fields.includes('tag')) Object.assign(op, prepareAddress(input));
  else if (fields.includes('group')) op.group = parseGroup(input.group);
  if (input.since !== undefined) op.since = parseSince(input.since);
  if (fields.includes('oldestSeq')) op.oldestSeq = parseSeq(input.oldestSeq, 'oldestSeq');
  if (fields.includes('seq')) op.seq = parseSeq(input.seq, 'seq');
  if (fields.includes('kind')) op.kind = parseKind(input.kind);
  if (fields.includes('code')) op.code = parseErrorName(input.code);
  return op;
}

/** @param {OpInput} input */
function prepareAddress({ address, group, tag }) {
  const parts = parseAddress(address ?? /** @type {AddressInput} */ ({ group, tag }));
  return { address: formatAddress(parts), ...parts };
}

/**
 * @param {OpInput} input
 * @returns {PubTarget}
 */
function resolvePubTarget(input) {
  const cacheKey = typeof input.address === 'string' ? input.address : computeAddressNumber(input);
  let target = pubTargetCache.get(cacheKey);
  if (!target) {
    const parts = prepareAddress(input);
    target = { ...parts, dtype: dtypeOf(parts.tag) };
    if (pubTargetCache.size >= MAX_CACHED_TARGETS) pubTargetCache.clear();
    pubTargetCache.set(cacheKey, target);
  }
  return target;
}

/** @param {OpInput} input */
function computeAddressNumber(input) {
  const { group, tag } = input.address === undefined ? input : parseAddress(input.address);
  return (parseGroup(group) << 16) | parseTag(tag);
}

/**
 * Validates the points from `start` up to `end` as one message, whose last pub requests an ack.
 * @param {PointColumns} columns
 * @param {number} start
 * @param {number} end
 * @returns {Op[]}
 */
export function preparePubs({ address, x, y }, start, end) {
  const target = resolvePubTarget({ op: 'pub', address });
  const ops = new Array(end - start);
  for (let index = start; index < end; index++) ops[index - start] = preparePoint('pub', target, x?.[index], y[index]);
  ops[ops.length - 1].ack = true;
  return ops;
}

/**
 * @param {string} op one that has a y
 * @param {PubTarget} target
 * @param {ValueInput | undefined} inputX
 * @param {ValueInput | undefined} inputY
 * @returns {Op}
 */
function preparePoint(op, { address, group, tag, dtype }, inputX, inputY) {
  const y = toStoredValue(dtype.y, inputY, 'y');
  if (hasXField(op, dtype.x)) return { op, address, group, tag, x: toStoredValue(dtype.x, inputX, 'x'), y };
  if (inputX === undefined) return { op, address, group, tag, y };
  throw new MetricCodecError(`The broker sets x for ${dtype.name}: leave x out, or publish to a cts Tag`);
}

/**
 * @param {bigint | string | undefined} seq
 * @param {string} field
 */
function parseSeq(seq, field) {
  return BigInt(toStoredValue('u64', seq, field));
}

/**
 * @param {bigint | string} since
 * @returns {Since}
 */
export function parseSince(since) {
  return since === 'latest' || since === 'now' ? since : parseSeq(since, 'since, unless "latest" or "now",');
}

/**
 * Parses a measurement kind. An unknown kind is `change`, for forward compatibility.
 * @param {unknown} kind
 * @returns {MeasKind}
 */
export function parseKind(kind) {
  return MEAS_KINDS.find((known) => known === kind) ?? 'change';
}

/** @param {string | undefined} code */
function parseErrorName(code) {
  if (ERROR_CODES.some(({ name }) => name === code)) return code;
  throw createValueError('code', 'name an error, such as "forbidden"', code);
}

/** @param {Op} op a `meas` or a `pub:ok` */
export function toMeasurement({ op, ...measurement }) {
  return /** @type {Measurement} */ (measurement);
}
