// A time is a bigint of nanoseconds since the Unix epoch.

import { createValueError } from './validation.js';

/** @typedef {bigint | Date | string} TimeInput nanoseconds, a Date, or ISO 8601 text */

const MILLISECOND = 1_000_000n;
const HOUR = 3_600_000_000_000n;
export const MAX_TIME = 2n ** 63n - 1n;

const TIME_PATTERN = /^(\d{4}-\d\d-\d\dT\d\d):([0-5]\d):([0-5]\d)(?:\.(\d{1,9}))?(Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)$/;
const TWO_DIGITS = Array.from({ length: 60 }, (_, number) => String(number).padStart(2, '0'));
const FORMAT_RULE = 'be a real date and time, with up to 9 decimals and Z or an offset, e.g. "2026-11-02T10:00:00.5Z"';
const RANGE_RULE = 'lie between 1970-01-01T00:00:00Z and 2262-04-11T23:47:16.854775807Z';

/**
 * Parses a time exactly. A number is rejected: it could be seconds, milliseconds or rounded nanoseconds.
 * @param {TimeInput} time
 * @param {string} [field] the name used in error messages
 * @returns {bigint}
 */
export function parseTime(time, field = 'time') {
  const nanoseconds = toNanoseconds(time, field);
  if (nanoseconds < 0n || nanoseconds > MAX_TIME) throw createValueError(field, RANGE_RULE, time);
  return nanoseconds;
}

/**
 * @param {unknown} time
 * @param {string} field
 */
function toNanoseconds(time, field) {
  if (typeof time === 'bigint') return time;
  if (time instanceof Date && !Number.isNaN(time.getTime())) return BigInt(time.getTime()) * MILLISECOND;
  if (typeof time !== 'string')
    throw createValueError(field, 'be a bigint of nanoseconds, a Date or ISO 8601 text', time);

  const match = TIME_PATTERN.exec(time);
  const hourStart = match && parseHour(match[1], match[5]);
  if (!match || hourStart === null) throw createValueError(field, FORMAT_RULE, time);
  const seconds = Number(match[2]) * 60 + Number(match[3]);
  return hourStart + BigInt(seconds * 1e9 + (match[4] ? Number(match[4].padEnd(9, '0')) : 0));
}

/** Consecutive times mostly share their hour, and Date takes ten times as long as the rest of a conversion. */
let lastParsed = { hour: '1970-01-01T00', zone: 'Z', start: 0n };
let lastFormatted = { hour: '1970-01-01T00', start: 0n };

/**
 * @param {string} hour such as `2026-11-02T10`
 * @param {string} zone
 * @returns {bigint | null} the start of the hour, or null if the calendar has no such hour
 */
function parseHour(hour, zone) {
  if (hour !== lastParsed.hour || zone !== lastParsed.zone) {
    // Date rolls 30 February over into March, so a date is valid only if it round-trips.
    if (!new Date(`${hour}:00Z`).toJSON()?.startsWith(hour)) return null;
    lastParsed = { hour, zone, start: BigInt(Date.parse(`${hour}:00${zone}`)) * MILLISECOND };
  }
  return lastParsed.start;
}

/**
 * Formats a time as the broker does: in UTC, without trailing zeros.
 * @param {TimeInput} time
 * @returns {string}
 */
export function formatTime(time) {
  const nanoseconds = parseTime(time);
  const sinceHour = nanoseconds % HOUR;
  const start = nanoseconds - sinceHour;
  if (start !== lastFormatted.start) lastFormatted = { hour: timeToDate(start).toISOString().slice(0, 13), start };
  const fraction = Number(sinceHour) % 1e9;
  const seconds = (Number(sinceHour) - fraction) / 1e9;
  const clock = `${lastFormatted.hour}:${TWO_DIGITS[Math.floor(seconds / 60)]}:${TWO_DIGITS[seconds % 60]}`;
  return fraction ? `${clock}.${String(fraction).padStart(9, '0').replace(/0+$/, '')}Z` : `${clock}Z`;
}

/**
 * Rounds down to milliseconds.
 * @param {TimeInput} time
 */
export function timeToDate(time) {
  return new Date(Number(parseTime(time) / MILLISECOND));
}

let lastTime = 0n;

/**
 * Returns the wall clock. Calls within a millisecond differ by 1 ns, because a point replaces another at the same x.
 * @returns {bigint}
 */
export function nowTime() {
  const clock = BigInt(Date.now());
  lastTime = lastTime / MILLISECOND === clock ? lastTime + 1n : clock * MILLISECOND;
  return lastTime;
}
