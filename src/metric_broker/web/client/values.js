// Converts an x or y between its three representations: number or bigint, JSON, and bytes.

import { resolveValueType } from './dtypes.js';
import { createValueError } from './validation.js';
import { formatTime, parseTime } from './times.js';

/** @import { ValueType } from './dtypes.js' */
/** @import { TimeInput } from './times.js' */

/** @typedef {number | bigint} Value a bigint for times and 64-bit integers, else a number */
/** @typedef {number | bigint | string | Date} ValueInput a value, its JSON form, or a Date for a time */

/**
 * Returns the value as the broker would store it: floats round to their type, and integers must be in range.
 * @param {ValueType | string} type
 * @param {ValueInput | undefined} value
 * @param {string} [field] the name used in error messages
 * @returns {Value}
 */
export function toStoredValue(type, value, field = 'value') {
  const resolved = resolveValueType(type);
  if (resolved.kind === 'time') return parseTime(/** @type {TimeInput} */ (value), field);
  return resolved.kind === 'float' ? toFloat(resolved, value, field) : toInteger(resolved, value, field);
}

/**
 * @param {ValueType} type
 * @param {unknown} value
 * @param {string} field
 */
function toFloat({ name, size }, value, field) {
  if (typeof value !== 'number' || !Number.isFinite(value)) {
    throw createValueError(field, `be a finite number (${name})`, value);
  }
  if (size === 8) return value;
  const rounded = size === 4 ? Math.fround(value) : Math.f16round(value);
  if (Number.isFinite(rounded)) return rounded;
  throw createValueError(field, `lie within ±${size === 4 ? '3.4e38' : '65504'} (${name})`, value);
}

/**
 * @param {ValueType} type
 * @param {unknown} value
 * @param {string} field
 */
function toInteger({ name, kind, size }, value, field) {
  const isWide = size === 8;
  if (!isWide && Number.isInteger(value)) {
    // Avoids allocating bigints for a valid value. Adding zero turns -0 into 0.
    const number = /** @type {number} */ (value) + 0;
    const limit = 2 ** (size * 8 - (kind === 'signed' ? 1 : 0));
    if (number < limit && number >= (kind === 'signed' ? -limit : 0)) return number;
  }
  const isDecimal = isWide && typeof value === 'string' && /^-?\d+$/.test(value);
  // A number beyond 2^53 may have lost digits already, so it is no exact 64-bit value.
  if (typeof value !== 'bigint' && !Number.isSafeInteger(value) && !isDecimal) {
    const forms = isWide ? 'a bigint, a decimal string or a safe integer' : 'an integer';
    throw createValueError(field, `be ${forms} (${name})`, value);
  }
  const integer = BigInt(/** @type {bigint | number | string} */ (value));
  const count = 1n << BigInt(size * 8);
  const minimum = kind === 'signed' ? -count / 2n : 0n;
  if (integer < minimum || integer >= minimum + count) {
    throw createValueError(field, `lie between ${minimum} and ${minimum + count - 1n} (${name})`, value);
  }
  return isWide ? integer : Number(integer);
}

/**
 * `toJsonValue('u64', 42n)` is `'42'`; `toJsonValue('f32', 0.1)` is `0.10000000149011612`.
 * @param {ValueType | string} type
 * @param {ValueInput} value
 * @returns {number | string}
 */
export function toJsonValue(type, value) {
  const stored = toStoredValue(type, value);
  if (typeof stored === 'number') return stored;
  return resolveValueType(type).kind === 'time' ? formatTime(stored) : String(stored);
}

/**
 * `fromJsonValue('u64', '42')` is `42n`. As on the broker, a value of the wrong JSON type is rejected.
 * @param {ValueType | string} type
 * @param {unknown} json
 * @returns {Value}
 */
export function fromJsonValue(type, json) {
  const { name, kind, size } = resolveValueType(type);
  const expected = size === 8 && kind !== 'float' ? 'string' : 'number';
  if (typeof json !== expected) throw createValueError('value', `be a JSON ${expected} (${name})`, json);
  return toStoredValue(type, /** @type {string | number} */ (json));
}

/**
 * Reads little-endian bytes without validation, because an error reply echoes a rejected NaN.
 * @param {ValueType} type
 * @param {DataView} view
 * @param {number} offset
 * @returns {Value}
 */
export function readValue({ kind, size }, view, offset) {
  if (kind === 'float') {
    if (size === 2) return view.getFloat16(offset, true);
    return size === 4 ? view.getFloat32(offset, true) : view.getFloat64(offset, true);
  }
  const signed = kind === 'signed';
  if (size === 1) return signed ? view.getInt8(offset) : view.getUint8(offset);
  if (size === 2) return signed ? view.getInt16(offset, true) : view.getUint16(offset, true);
  if (size === 4) return signed ? view.getInt32(offset, true) : view.getUint32(offset, true);
  return signed ? view.getBigInt64(offset, true) : view.getBigUint64(offset, true);
}

/**
 * Writes a validated value. The unsigned setters wrap around, which yields a negative value's two's complement.
 * @param {ValueType} type
 * @param {DataView} view
 * @param {number} offset
 * @param {Value} value
 */
export function writeValue({ kind, size }, view, offset, value) {
  if (typeof value === 'bigint') view.setBigUint64(offset, value, true);
  else if (size === 8) view.setFloat64(offset, value, true);
  else if (size === 4 && kind === 'float') view.setFloat32(offset, value, true);
  else if (size === 4) view.setUint32(offset, value, true);
  else if (size === 2 && kind === 'float') view.setFloat16(offset, value, true);
  else if (size === 2) view.setUint16(offset, value, true);
  else view.setUint8(offset, value);
}

/**
 * Encodes a value as little-endian bytes.
 * @param {ValueType | string} type
 * @param {ValueInput} value
 * @returns {Uint8Array}
 */
export function encodeValue(type, value) {
  const resolved = resolveValueType(type);
  const bytes = new Uint8Array(resolved.size);
  writeValue(resolved, new DataView(bytes.buffer), 0, toStoredValue(resolved, value));
  return bytes;
}

/**
 * @param {ValueType | string} type
 * @param {Uint8Array} bytes
 * @returns {Value}
 */
export function decodeValue(type, bytes) {
  const resolved = resolveValueType(type);
  if (bytes.length !== resolved.size)
    throw createValueError(resolved.name, `have ${resolved.size} bytes`, bytes.length);
  return readValue(resolved, new DataView(bytes.buffer, bytes.byteOffset), 0);
}
