// Frames of the bytes encoding. The two directions share no op code, so one codec serves both.

import { formatAddress } from './addresses.js';
import { resolveValueType, X_TYPES, Y_TYPES } from './dtypes.js';
import { MetricCodecError } from './errors.js';
import { hasXField, getLayout, parseKind, prepareOps } from './ops.js';
import { ERROR_CODES, MAX_OPS, MEAS_KINDS, OP_LAYOUTS, SINCE_WORDS } from './protocol.js';
import { readValue, writeValue } from './values.js';

/** @import { ValueType } from './dtypes.js' */
/** @import { Op, OpInput } from './ops.js' */
/** @import { Field } from './protocol.js' */
/** @import { Value } from './values.js' */

/**
 * The byte range and decoded value of one field of a frame.
 * @typedef {object} FrameSpan
 * @property {Field | 'count' | 'op'} field
 * @property {number} offset
 * @property {ValueType} type with the size
 * @property {Value} value the wire value: a number for an op code, an error code or a kind
 * @property {number} opIndex -1 for the count
 */

const [U8, U16, U64] = ['u8', 'u16', 'u64'].map(resolveValueType);
const FIXED_TYPES = { group: U16, tag: U16, since: U64, seq: U64, oldestSeq: U64, kind: U8, code: U16 };
const LAYOUTS_BY_CODE = new Map(OP_LAYOUTS.map((layout) => [layout.code, layout]));
const Y_TYPES_BY_DIGIT = Array.from({ length: 16 }, (_, digit) => Y_TYPES.find((type) => type.digit === digit) ?? U8);
const [PUB, PUB_WITH_ACK] = [false, true].map((ack) => getLayout({ op: 'pub', ack }).code);
const MAX_OP_BYTES = 30;

/** @param {number} tag */
function getYType(tag) {
  return Y_TYPES_BY_DIGIT[(tag >> 8) & 0xf];
}

/**
 * An invalid dtype still has a length: y digit C is one byte, and an x digit over 6 has no x.
 * @param {Field} field
 * @param {Op} op decoded up to this field
 * @returns {ValueType | undefined} undefined if the op omits the field
 */
function getFieldType(field, { op, tag = 0 }) {
  if (field === 'y') return getYType(tag);
  if (field !== 'x') return FIXED_TYPES[field];
  const xType = X_TYPES[tag >> 12];
  return xType && hasXField(op, xType) ? xType : undefined;
}

/**
 * @param {Field} field
 * @param {Op} op
 * @returns {Value}
 */
function toWire(field, op) {
  if (field === 'kind') return MEAS_KINDS.indexOf(parseKind(op.kind));
  if (field === 'code') return ERROR_CODES.find(({ name }) => name === op.code)?.code ?? 0;
  if (field === 'since' && typeof op.since === 'string') return SINCE_WORDS[op.since];
  return /** @type {Value} */ (op[field]);
}

/**
 * @param {Field} field
 * @param {Value} value
 */
function fromWire(field, value) {
  if (field === 'kind') return parseKind(MEAS_KINDS[Number(value)]);
  if (field === 'code') return ERROR_CODES.find(({ code }) => code === value)?.name ?? `error_${value}`;
  if (field === 'since') return Object.entries(SINCE_WORDS).find(([, number]) => number === value)?.[0] ?? value;
  return value;
}

/**
 * Validates client or server ops and encodes them as one binary message.
 * @param {readonly OpInput[]} ops
 * @returns {Uint8Array}
 */
export function encodeFrame(ops) {
  return writeFrame(prepareOps(ops));
}

/**
 * @param {readonly Op[]} ops already validated
 * @returns {Uint8Array}
 */
export function writeFrame(ops) {
  const view = new DataView(new ArrayBuffer(U16.size + ops.length * MAX_OP_BYTES));
  let offset = writeField(U16, view, 0, ops.length);
  for (const op of ops) {
    if (op.op === 'pub') {
      // Spelled out, because the generic loop's lookups by field name take most of a pub's time.
      const { group = 0, tag = 0, x, y = 0 } = op;
      view.setUint8(offset, op.ack ? PUB_WITH_ACK : PUB);
      view.setUint32(offset + 1, (tag << 16) | group, true);
      offset = x === undefined ? offset + 5 : writeField(X_TYPES[tag >> 12], view, offset + 5, x);
      offset = writeField(getYType(tag), view, offset, y);
      continue;
    }
    const layout = getLayout(op);
    offset = writeField(U8, view, offset, layout.code);
    for (const field of layout.fields) {
      const type = getFieldType(field, op);
      if (type) offset = writeField(type, view, offset, toWire(field, op));
    }
  }
  return new Uint8Array(view.buffer.slice(0, offset));
}

/**
 * @param {ValueType} type
 * @param {DataView} view
 * @param {number} offset
 * @param {Value} value
 * @returns {number} the offset after the field
 */
function writeField(type, view, offset, value) {
  writeValue(type, view, offset, value);
  return offset + type.size;
}

class FrameReader {
  offset = 0;
  opIndex = -1;

  /**
   * @param {ArrayBuffer | Uint8Array} frame
   * @param {FrameSpan[]} [spans] collects every field read
   */
  constructor(frame, spans) {
    const bytes = ArrayBuffer.isView(frame) ? frame : new Uint8Array(frame);
    this.view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
    this.spans = spans;
  }

  /** @param {Op[]} ops receives each complete op */
  readOps(ops) {
    const count = Number(this.readField('count', U16));
    if (count < 1 || count > MAX_OPS) {
      throw new MetricCodecError(`The count is ${count}, but a message holds 1 to ${MAX_OPS} ops`);
    }
    for (this.opIndex = 0; this.opIndex < count; this.opIndex++) ops.push(this.readOp());
    const trailingBytes = this.view.byteLength - this.offset;
    if (trailingBytes) throw new MetricCodecError(`The frame is too long: ${trailingBytes} B follow its last op`);
    return ops;
  }

  readOp() {
    const code = Number(this.readField('op', U8));
    const layout = LAYOUTS_BY_CODE.get(code);
    if (!layout) {
      throw new MetricCodecError(
        `Byte ${this.offset - 1} is ${formatBytes(Uint8Array.of(code))}, which is not a valid op code`,
      );
    }
    /** @type {Op & Record<string, any>} */
    const op = { op: layout.op };
    for (const field of layout.fields) {
      const type = getFieldType(field, op);
      if (type) op[/** @type {string} */ (field)] = fromWire(field, this.readField(field, type));
    }
    if (op.group !== undefined && op.tag !== undefined) op.address = formatAddress({ group: op.group, tag: op.tag });
    if (layout.ack) op.ack = true;
    return op;
  }

  /**
   * @param {FrameSpan['field']} field
   * @param {ValueType} type
   */
  readField(field, type) {
    const { offset, opIndex, view } = this;
    if (offset + type.size > view.byteLength) {
      throw new MetricCodecError(`The frame is too short: ${field} needs ${type.size} B at byte ${offset}`);
    }
    const value = readValue(type, view, offset);
    this.spans?.push({ field, offset, type, value, opIndex });
    this.offset += type.size;
    return value;
  }
}

/**
 * Decodes a client or server message. It validates the structure, but not the values.
 * @param {ArrayBuffer | Uint8Array} frame
 * @returns {Op[]}
 */
export function decodeFrame(frame) {
  return new FrameReader(frame).readOps([]);
}

/**
 * Decodes a message with the span of each field. A malformed one returns the spans before the error, and the error.
 * @param {ArrayBuffer | Uint8Array} frame
 * @returns {{ ops: Op[], spans: FrameSpan[], error?: MetricCodecError }}
 */
export function explainFrame(frame) {
  /** @type {{ ops: Op[], spans: FrameSpan[] }} */
  const result = { ops: [], spans: [] };
  try {
    new FrameReader(frame, result.spans).readOps(result.ops);
    return result;
  } catch (error) {
    if (error instanceof MetricCodecError) return { ...result, error };
    throw error;
  }
}

/**
 * Writes bytes as in `01 00 06 0C 00`.
 * @param {Uint8Array} bytes
 */
export function formatBytes(bytes) {
  return Array.from(bytes, (byte) => byte.toString(16).toUpperCase().padStart(2, '0')).join(' ');
}

/**
 * Reads pairs of hex digits, with or without space between them.
 * @param {string} text
 * @returns {Uint8Array}
 */
export function parseBytes(text) {
  const pairs = text.match(/\S\S?/g) ?? [];
  const invalidPair = pairs.find((pair) => !/^[0-9a-f]{2}$/i.test(pair));
  if (invalidPair)
    throw new MetricCodecError(`"${invalidPair}" is not a byte: write pairs of hex digits, e.g. "01 00 06 0C 00"`);
  return Uint8Array.from(pairs, (pair) => parseInt(pair, 16));
}
