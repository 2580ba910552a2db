// Parses and formats values for the Playground's inputs.

import { formatTime, nowTime, parseTime } from '../client/index.js';
import { createValueError } from '../client/validation.js';

/** @import { Value, ValueType } from '../client/index.js' */

const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const INTEGER = /^([+-]?)(\d+|0x[0-9a-f]+|0b[01]+)$/i;

/**
 * @param {number | bigint} number
 * @param {number} digits
 */
export function formatHex(number, digits) {
  return number.toString(16).toUpperCase().padStart(digits, '0');
}

/**
 * Parses a value without rounding it to its type or checking its range.
 * @param {ValueType} type
 * @param {string} text
 * @param {string} field the name used in error messages
 * @returns {Value}
 */
export function parseValueText({ kind, name }, text, field) {
  if (kind === 'time') return text === 'now' ? nowTime() : parseTime(/^\d+$/.test(text) ? BigInt(text) : text, field);
  if (kind === 'float') {
    if (DECIMAL.test(text)) return Number(text);
    throw createValueError(field, `be a finite number such as 23.5 or 1e-3 (${name})`, text);
  }
  const [, sign, digits] = INTEGER.exec(text) ?? [];
  if (!digits) throw createValueError(field, `be an integer such as 42, 0x2A or 0b101010 (${name})`, text);
  return sign === '-' ? -BigInt(digits) : BigInt(digits);
}

/**
 * Formats a value so that `parseValueText` reads it back, if the value is valid.
 * @param {ValueType} type
 * @param {Value} value
 */
export function formatValueText({ kind }, value) {
  if (Object.is(value, -0)) return '-0.0';
  return kind === 'time' && isAccepted({ kind }, value) ? formatTime(BigInt(value)) : String(value);
}

/**
 * Whether the broker accepts the value. Bytes can also encode NaN, infinities, and times past 2262.
 * @param {Pick<ValueType, 'kind'>} type
 * @param {Value} value
 */
export function isAccepted({ kind }, value) {
  if (kind === 'time') return BigInt.asIntN(64, BigInt(value)) >= 0n;
  return kind !== 'float' || Number.isFinite(value);
}

/**
 * Returns an example value of a type, as input text.
 * @param {ValueType} type
 */
export function getSampleText({ kind }) {
  return { time: '2026-11-02T10:00:00.5Z', float: '23.5', signed: '-42', unsigned: '42', discrete: '1' }[kind];
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function formatQuantity(count, noun) {
  return `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`;
}
