// Formats and parses values and counts.

import { fromJsonValue, toStoredValue } from '../client/index.js';
import { parseZonedTime, formatZonedTime } from './time.js';

/** @import { Value, ValueType } from '../client/index.js' */

/** @typedef {Value | string | null} Y a number, the text of a state, or no value */

const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const ROUNDED_DIGITS = 6;
const F32_DIGITS = 9;

/** @param {number | bigint} count */
export function formatCount(count) {
  return count.toLocaleString('en-US');
}

/**
 * `formatQuantity(2, 'point')` is `2 points`.
 * @param {number} count
 * @param {string} noun
 */
export function formatQuantity(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 || noun.endsWith('s') ? '' : 's'}`;
}

/**
 * Formats the shortest decimal that round-trips: an f32's 0.1 is not shown as 0.10000000149011612.
 * @param {Y} value
 * @param {ValueType} [type]
 */
export function formatExact(value, type) {
  if (Object.is(value, -0)) return '-0';
  if (typeof value !== 'number' || Number.isInteger(value) || type?.kind !== 'float' || type.size === 8) {
    return String(value ?? '');
  }
  const roundings = Array.from({ length: F32_DIGITS }, (_, index) => Number(value.toPrecision(index + 1)));
  return String(roundings.find((rounded) => toStoredValue(type, rounded) === value) ?? value);
}

/**
 * Formats ROUNDED_DIGITS significant digits, but keeps every digit of the integer part.
 * @param {Y} value
 */
export function formatRounded(value) {
  if (typeof value === 'bigint') return formatCount(value);
  if (typeof value !== 'number') return value ?? '–';
  const isLong = Math.abs(value) >= 10 ** (ROUNDED_DIGITS - 1) && Math.abs(value) <= Number.MAX_SAFE_INTEGER;
  return isLong ? formatCount(Math.round(value)) : String(Number(value.toPrecision(ROUNDED_DIGITS)));
}

/**
 * @param {string | number} json an x from a response
 * @returns {Value}
 */
export function parseJsonX(json) {
  return typeof json === 'string' ? fromJsonValue('cts', json) : json;
}

/**
 * @param {Value | string} x
 * @param {ValueType} [type]
 */
export function formatX(x, type) {
  return typeof x === 'number' ? formatExact(x, type) : formatZonedTime(x);
}

/**
 * @param {string} text
 * @param {string} label the name used in error messages
 */
export function parseNumber(text, label) {
  if (DECIMAL.test(text.trim()) && Number.isFinite(Number(text))) return Number(text);
  throw new Error(`${label} must be a number such as 23.5, not "${text}"`);
}

/**
 * @param {string} text
 * @param {string} label
 * @param {boolean} [isTime] by default, inferred from the text
 * @returns {Value}
 */
export function parseX(text, label, isTime = !DECIMAL.test(text.trim())) {
  return isTime ? parseZonedTime(text, label) : parseNumber(text, label);
}
