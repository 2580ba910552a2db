// The 105 dtypes. A Tag's first hex digit says what x is, and its second what y is.

import { formatTag, parseTag } from './addresses.js';
import { MetricCodecError } from './errors.js';
import { createValueError } from './validation.js';

/** @import { TagInput } from './addresses.js' */

/**
 * @typedef {object} ValueType
 * @property {string} name such as `cts` or `u16`
 * @property {'time' | 'discrete' | 'unsigned' | 'signed' | 'float'} kind
 * @property {number} size in bytes
 */

/** @typedef {ValueType & { digit: number, serverTime: boolean }} XType with `serverTime`, a pub carries no x */
/** @typedef {ValueType & { digit: number }} YType */

/**
 * @typedef {object} Dtype
 * @property {number} code a Tag's upper byte
 * @property {string} name such as `sns_f32`
 * @property {XType} x
 * @property {YType} y
 */

/** @type {readonly XType[]} */
export const X_TYPES = [
  { digit: 0, name: 'smin', kind: 'time', size: 8, serverTime: true },
  { digit: 1, name: 'ssec', kind: 'time', size: 8, serverTime: true },
  { digit: 2, name: 'sms', kind: 'time', size: 8, serverTime: true },
  { digit: 3, name: 'sns', kind: 'time', size: 8, serverTime: true },
  { digit: 4, name: 'cts', kind: 'time', size: 8, serverTime: false },
  { digit: 5, name: 'f16', kind: 'float', size: 2, serverTime: false },
  { digit: 6, name: 'f32', kind: 'float', size: 4, serverTime: false },
];

const Y_KINDS = /** @type {const} */ (['discrete', 'unsigned', 'signed', 'float']);

/**
 * A y digit is `kk ww` in bits: the kind, then the width. There is no f8, so the list skips digit C.
 * @type {readonly YType[]}
 */
export const Y_TYPES = Y_KINDS.flatMap((kind, kk) =>
  [0, 1, 2, 3].map((ww) => ({ digit: (kk << 2) | ww, name: `${'duif'[kk]}${8 << ww}`, kind, size: 1 << ww })),
).filter(({ name }) => name !== 'f8');

/** @type {readonly Dtype[]} */
export const DTYPES = X_TYPES.flatMap((x) =>
  Y_TYPES.map((y) => ({ code: (x.digit << 4) | y.digit, name: `${x.name}_${y.name}`, x, y })),
);

const DTYPES_BY_CODE = new Map(DTYPES.map((dtype) => [dtype.code, dtype]));
const VALUE_TYPES = new Map([...X_TYPES, ...Y_TYPES].map((type) => [type.name, type]));

/**
 * @param {TagInput} tag
 * @returns {Dtype | undefined} undefined if the Tag's dtype is invalid
 */
export function findDtype(tag) {
  return DTYPES_BY_CODE.get(parseTag(tag) >> 8);
}

/**
 * @param {TagInput} tag
 * @returns {Dtype}
 */
export function dtypeOf(tag) {
  const dtype = findDtype(tag);
  if (dtype) return dtype;
  const rule = 'its first digit must be 0 to 6, and its second not C';
  throw new MetricCodecError(`Tag ${formatTag(tag)} has an invalid dtype: ${rule}`);
}

/**
 * `makeTag('sns_f32', 1)` is `0x3e01`.
 * @param {string} dtypeName
 * @param {number} id
 */
export function makeTag(dtypeName, id) {
  const dtype = DTYPES.find(({ name }) => name === dtypeName);
  if (!dtype) throw createValueError('dtype', 'be a name such as "sns_f32" or "cts_i64"', dtypeName);
  if ((id & 0xff) !== id) throw createValueError('id', 'be an integer from 0 to 255', id);
  return (dtype.code << 8) | id;
}

/**
 * @param {ValueType | string} type a type, or the name of an x or y type
 * @returns {ValueType}
 */
export function resolveValueType(type) {
  const resolved = typeof type === 'string' ? VALUE_TYPES.get(type) : type;
  if (!resolved?.kind)
    throw createValueError('type', 'name the type of an x or a y, such as "cts", "u64" or "f32"', type);
  return resolved;
}
