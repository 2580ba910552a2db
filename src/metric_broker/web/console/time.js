// Formats and parses times in the selected time zone. A wall time is a time plus the zone's UTC offset.

import { formatTime, parseTime } from '../client/index.js';

/** @import { TimeInput } from '../client/index.js' */

export const MILLISECOND = 1_000_000n;
export const SECOND = 1000n * MILLISECOND;
export const MINUTE = 60n * SECOND;
export const HOUR = 60n * MINUTE;
export const DAY = 24n * HOUR;
export const BROWSER_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

/** @type {Record<string, bigint>} */
const UNITS = { ns: 1n, us: 1000n, ms: MILLISECOND, s: SECOND, m: MINUTE, h: HOUR, d: DAY, w: 7n * DAY };
const TIME_PATTERN = /^(\d{4}-\d\d-\d\d)(?:[T ]+(\d\d?:\d\d)(:\d\d)?(?:\.(\d{1,9}))?)? *(Z|[+-]\d\d:\d\d)?$/;
const OFFSET_PATTERN = /GMT([+-])(\d\d):(\d\d)(?::(\d\d))?/;

let timeZone = 'UTC';
/** @type {Intl.DateTimeFormat | undefined} */
let offsetFormat;

export const getTimeZone = () => timeZone;
export const getCurrentTime = () => BigInt(Date.now()) * MILLISECOND;

/**
 * @param {string} name an IANA time zone
 * @returns {boolean} false, with the zone unchanged, if the browser does not know it
 */
export function setTimeZone(name) {
  try {
    const format = new Intl.DateTimeFormat('en-US', { timeZone: name, timeZoneName: 'longOffset' });
    const resolvedName = format.resolvedOptions().timeZone;
    // Browsers also accept an offset or the wrong letter case, which the broker does not.
    if (/^[+-]/.test(resolvedName)) return false;
    timeZone = resolvedName.toLowerCase() === name.toLowerCase() ? resolvedName : name;
    offsetFormat = format;
    return true;
  } catch {
    return false;
  }
}

/** @param {bigint} time */
export function getUtcOffset(time) {
  const match = timeZone !== 'UTC' && OFFSET_PATTERN.exec(offsetFormat?.format(toDate(time)) ?? '');
  if (!match) return 0n;
  const [, sign, hours, minutes, seconds = '0'] = match;
  return BigInt(`${sign}1`) * (BigInt(hours) * HOUR + BigInt(minutes) * MINUTE + BigInt(seconds) * SECOND);
}

/** @param {bigint} time may be negative, as a wall time can be */
export function toDate(time) {
  return new Date(Number((time - floorModulo(time, MILLISECOND)) / MILLISECOND));
}

/**
 * @param {bigint} time
 * @param {bigint} step
 * @returns {bigint} never negative
 */
export function floorModulo(time, step) {
  return ((time % step) + step) % step;
}

/**
 * Returns the times that have this wall time, ascending: none in an hour that DST skips, two in one that it repeats.
 * @param {bigint} wallTime
 */
export function resolveWallTime(wallTime) {
  const offsets = new Set([getUtcOffset(wallTime - DAY), getUtcOffset(wallTime + DAY)]);
  return [...offsets].filter((offset) => getUtcOffset(wallTime - offset) === offset).map((offset) => wallTime - offset);
}

/**
 * Returns the first time with this wall time, or for a skipped one the time just after the transition.
 * @param {bigint} wallTime
 */
export function resolveFirstWallTime(wallTime) {
  return resolveWallTime(wallTime)[0] ?? wallTime - getUtcOffset(wallTime - DAY);
}

/**
 * Formats as `2026-11-02 10:00:00.5`, exact to the nanosecond. A time in a repeated hour also gets its offset.
 * @param {TimeInput} input
 */
export function formatZonedTime(input) {
  const time = parseTime(input);
  const offset = getUtcOffset(time);
  const isoText = toDate(time + offset).toISOString();
  const text = `${isoText.slice(0, 10)} ${isoText.slice(11, 19)}${formatTime(time).slice(19, -1)}`;
  if (resolveWallTime(time + offset).length < 2) return text;
  const offsetText = toDate(offset < 0n ? -offset : offset).toISOString();
  return `${text} ${offset < 0n ? '-' : '+'}${offsetText.slice(11, 16)}`;
}

/** @param {TimeInput} input */
export function formatZonedSecond(input) {
  return formatZonedTime(input).replace(/\.\d+/, '');
}

/**
 * Parses a date, a date with a time, or ISO 8601. Text without an offset is in the selected zone.
 * @param {string} text
 * @param {string} label the name used in error messages
 */
export function parseZonedTime(text, label) {
  const [, date, minutes, seconds = ':00', decimals = '0', offset] = TIME_PATTERN.exec(text.trim()) ?? [];
  const isoText = `${date}T${(minutes ?? '0:00').padStart(5, '0')}${seconds}.${decimals}${offset ?? 'Z'}`;
  if (!date) throw new Error(`${label} must be a time such as 2026-11-02 10:00, not "${text}"`);
  let time;
  try {
    time = parseTime(isoText);
  } catch {
    throw new Error(`${label} must be a real date and time between 1970 and 2262, not "${text}"`);
  }
  if (offset) return time;
  const times = minutes ? resolveWallTime(time) : [resolveFirstWallTime(time)];
  if (times.length === 1) return times[0] < 0n ? 0n : times[0];
  const problem = times.length ? 'occurs twice' : 'does not occur';
  throw new Error(`${label}: ${text} ${problem} in ${timeZone}, as the clocks change. Add an offset, such as +01:00`);
}

/**
 * @param {string} text such as `15m`
 * @returns {bigint | undefined} undefined if the text is not a duration
 */
export function parseDuration(text) {
  const [, count, unit] = /^(\d+)(ns|us|ms|s|m|h|d|w)$/.exec(text) ?? [];
  return count ? BigInt(count) * UNITS[unit] : undefined;
}

/** @param {bigint} duration formatted in the largest unit that divides it */
export function formatDuration(duration) {
  const [unit, size] = Object.entries(UNITS).findLast(([, size]) => duration % size === 0n) ?? ['ns', 1n];
  return `${duration / size}${unit}`;
}

/** @param {TimeInput} time */
export function formatAge(time) {
  const age = getCurrentTime() - parseTime(time);
  const magnitude = age < 0n ? -age : age;
  if (magnitude < SECOND) return 'now';
  const units = Object.entries({ y: 365n * DAY, d: DAY, h: HOUR, min: MINUTE });
  const [name, unit] = units.find(([, unit]) => magnitude >= 2n * unit) ?? ['s', SECOND];
  return age < 0n ? `in ${magnitude / unit} ${name}` : `${magnitude / unit} ${name} ago`;
}
