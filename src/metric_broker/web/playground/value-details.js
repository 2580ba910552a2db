// Describes a stored value: its bits, its JSON form, and its rounding error.

import { decodeValue, formatBytes, toJsonValue } from '../client/index.js';
import { formatHex, isAccepted, formatValueText } from './notation.js';
import { createFact } from './panels.js';
import { describeType, FLOATS, getValueRange, SERVER_TIMES } from './type-descriptions.js';

/** @import { Value, ValueType } from '../client/index.js' */
/** @import { BitField } from './bit-editor.js' */

/** @param {Uint8Array} bytes little-endian */
export function toBitPattern(bytes) {
  return bytes.reduceRight((pattern, byte) => (pattern << 8n) | BigInt(byte), 0n);
}

/**
 * @param {bigint} pattern
 * @param {number} size
 */
export function toLittleEndianBytes(pattern, size) {
  return Uint8Array.from({ length: size }, (_, index) => Number((pattern >> BigInt(8 * index)) & 0xffn));
}

/**
 * @param {ValueType} type
 * @returns {BitField[]}
 */
export function getBitFields({ name, kind, size }) {
  const sign = { name: 'sign', size: 1, tone: 'tone-code' };
  const width = size * 8;
  if (kind === 'time') return [{ name: 'nanoseconds since 1970', size: width, tone: 'tone-x' }];
  if (kind === 'signed') return [sign, { name: 'two’s complement', size: width - 1, tone: 'tone-y' }];
  if (kind !== 'float') return [{ name: kind === 'discrete' ? 'key' : 'value', size: width, tone: 'tone-y' }];
  const { exponentBits } = FLOATS[name];
  return [
    sign,
    { name: 'exponent', size: exponentBits, tone: 'tone-x' },
    { name: 'fraction', size: width - 1 - exponentBits, tone: 'tone-y' },
  ];
}

/**
 * @param {ValueType} type
 * @param {Uint8Array} [bytes] omitted if the input is invalid
 * @param {Value} [typed]
 */
export function listValueFacts(type, bytes, typed) {
  const [minimum, maximum] = getValueRange(type);
  const typeFacts = [
    createFact('Type', type.name, describeType(type)),
    createFact('From', minimum),
    createFact('To', maximum),
  ];
  if (!bytes) return typeFacts;
  const value = decodeValue(type, bytes);
  const inBytes = createFact(
    'In bytes',
    formatBytes(bytes),
    `0x${formatHex(toBitPattern(bytes), type.size * 2)}, low byte first`,
  );
  if (!isAccepted(type, value)) return [inBytes, ...typeFacts];
  return [
    inBytes,
    createJsonFact(type, value),
    typed !== undefined && createRoundingFact(type, value, typed),
    ...(type.kind === 'float' ? listFloatFacts(type, toBitPattern(bytes)) : []),
    type.kind === 'time' && createFact('Nanoseconds', String(value), 'since 1970-01-01T00:00:00Z'),
    ...typeFacts,
  ];
}

/**
 * @param {ValueType} type
 * @param {Value} value
 */
function createJsonFact(type, value) {
  const json = toJsonValue(type, value);
  if (typeof json === 'number') return createFact('In JSON', formatValueText(type, json), 'a number');
  const note = type.kind === 'time' ? 'a string, in UTC' : 'a string: many parsers round numbers beyond 2^53';
  return createFact('In JSON', `"${json}"`, note);
}

/**
 * @param {ValueType} type
 * @param {Value} stored
 * @param {Value} typed
 */
function createRoundingFact({ name, kind }, stored, typed) {
  if (kind === 'time' && stored !== typed) {
    return createFact('Rounding', `${BigInt(stored) - BigInt(typed)} ns`, `down to the ${SERVER_TIMES[name].unit}`);
  }
  if (kind !== 'float') return createFact('Rounding', 'none');
  const error = Number(stored) - Number(typed);
  if (!error) return createFact('Rounding', 'none', 'beyond reading the text as a double');
  return createFact(
    'Rounding',
    `${error > 0 ? '+' : ''}${error.toPrecision(3)}`,
    `to the nearest ${name}, ties to even`,
  );
}

/**
 * @param {ValueType} type
 * @param {bigint} pattern of a finite float
 */
function listFloatFacts({ name, size }, pattern) {
  const { exponentBits } = FLOATS[name];
  const fractionBits = size * 8 - 1 - exponentBits;
  const biased = Number(BigInt.asUintN(exponentBits, pattern >> BigInt(fractionBits)));
  const exponent = Math.max(biased, 1) - (2 ** (exponentBits - 1) - 1);
  const significand = Math.sign(biased) + Number(BigInt.asUintN(fractionBits, pattern)) / 2 ** fractionBits;
  const sign = pattern >> BigInt(size * 8 - 1) ? '-' : '+';
  const note = biased ? `the exponent bits hold ${biased}, less a bias of ${biased - exponent}` : 'no leading 1';
  return [
    createFact('As a float', `${sign}${significand} × 2^${exponent}`, note),
    createFact('Step', (2 ** (exponent - fractionBits)).toPrecision(3), `to the next ${name} away from zero`),
  ];
}
