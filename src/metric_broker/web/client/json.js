// Frames of the JSON encoding.

import { formatGroup, parseAddress, parseGroup } from './addresses.js';
import { dtypeOf } from './dtypes.js';
import { MetricCodecError } from './errors.js';
import { parseKind, parseSince, prepareOps } from './ops.js';
import { createValueError } from './validation.js';
import { fromJsonValue, toJsonValue } from './values.js';

/** @import { Op, OpInput } from './ops.js' */

/**
 * Validates client or server ops and encodes them as one text message.
 * @param {readonly OpInput[]} ops
 * @returns {string}
 */
export function encodeJsonFrame(ops) {
  return writeJsonFrame(prepareOps(ops));
}

/**
 * @param {readonly Partial<Op>[]} ops already validated
 * @returns {string}
 */
export function writeJsonFrame(ops) {
  // JSON.stringify writes -0 as 0, yet a y is stored bit for bit. No integer's decimal string is "-0.0".
  return JSON.stringify(ops.map(toJson)).replaceAll('"y":"-0.0"', '"y":-0.0');
}

/** @param {Partial<Op>} op */
function toJson({ op, address, group, tag = 0, x, y, since, oldestSeq, seq, kind, code, ack }) {
  const jsonY = y === undefined ? y : toJsonValue(dtypeOf(tag).y, y);
  return {
    op,
    address,
    group: address || group === undefined ? undefined : formatGroup(group),
    x: x === undefined ? x : toJsonValue(dtypeOf(tag).x, x),
    y: Object.is(jsonY, -0) ? '-0.0' : jsonY,
    since: since?.toString(),
    oldest_seq: oldestSeq?.toString(),
    seq: seq?.toString(),
    kind,
    code,
    ack,
  };
}

/**
 * Decodes a client or server message.
 * @param {string} frame
 * @returns {Op[]}
 */
export function decodeJsonFrame(frame) {
  let ops;
  try {
    ops = JSON.parse(frame);
  } catch (cause) {
    throw new MetricCodecError(`The frame is not JSON: ${/** @type {Error} */ (cause).message}`, { cause });
  }
  if (!Array.isArray(ops) || !ops.every((op) => typeof op?.op === 'string')) {
    throw new MetricCodecError('A message must be a JSON array of op objects');
  }
  return ops.map((json) => (json.op.endsWith(':error') ? readErrorOp(json) : readJsonOp(json)));
}

/**
 * An error reply echoes the fields as they were sent, so they may be invalid.
 * @param {Record<string, any>} json
 * @returns {Op}
 */
function readErrorOp(json) {
  try {
    return readJsonOp(json);
  } catch (error) {
    if (error instanceof MetricCodecError) return { op: json.op, code: json.code, message: json.message };
    throw error;
  }
}

/**
 * Rejects the JSON types that the broker rejects, although the client's own API accepts them.
 * @param {Record<string, any>} json
 */
function validateJsonTypes(json) {
  if ('ack' in json && typeof json.ack !== 'boolean') throw createValueError('ack', 'be true or false', json.ack);
  const targetField = json.op?.includes('-group') ? 'group' : 'address';
  for (const field of [targetField, 'since']) {
    if (field in json && typeof json[field] !== 'string')
      throw createValueError(field, 'be a JSON string', json[field]);
  }
}

/**
 * @param {Record<string, any>} json
 * @returns {Op}
 */
export function readJsonOp(json) {
  /** @type {Op} */
  const op = { op: json.op };
  validateJsonTypes(json);
  const isGroupOp = json.op?.includes('-group');
  if (!isGroupOp && 'address' in json) {
    const { group, tag } = parseAddress(json.address);
    Object.assign(op, { address: json.address.toUpperCase(), group, tag });
    if ('x' in json) op.x = fromJsonValue(dtypeOf(tag).x, json.x);
    if ('y' in json) op.y = fromJsonValue(dtypeOf(tag).y, json.y);
  } else if (isGroupOp && 'group' in json) {
    op.group = parseGroup(json.group);
  }
  if ('since' in json) op.since = parseSince(json.since);
  if ('oldest_seq' in json) op.oldestSeq = BigInt(fromJsonValue('u64', json.oldest_seq));
  if ('seq' in json) op.seq = BigInt(fromJsonValue('u64', json.seq));
  if ('seq' in json && json.op === 'meas') op.kind = parseKind(json.kind);
  if ('code' in json) op.code = json.code;
  if ('message' in json) op.message = json.message;
  if (json.ack) op.ack = true;
  return op;
}
