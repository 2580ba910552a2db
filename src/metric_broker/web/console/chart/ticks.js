// Round x values, for a chart's ticks and an aggregate's default buckets.

import { DAY, HOUR, MILLISECOND, MINUTE, getUtcOffset, floorModulo, SECOND, resolveWallTime, toDate } from '../time.js';
import { getSpan } from './range.js';

/** @import { Value } from '../../client/index.js' */
/** @import { XRange } from './range.js' */

/** @typedef {{ x: Value, label: string }} Tick */

export const MONTH = 30n * DAY;
const TIME_STEPS = [
  ...[0n, 1n, 2n, 3n, 4n, 5n, 6n, 7n, 8n].flatMap((power) => listMultiples(10n ** power, [1, 2, 5])),
  ...listMultiples(SECOND, [1, 2, 5, 10, 15, 30]),
  ...listMultiples(MINUTE, [1, 2, 5, 10, 15, 30]),
  ...listMultiples(HOUR, [1, 2, 3, 6, 12]),
  ...listMultiples(DAY, [1, 2, 7, 14]),
  ...listMultiples(MONTH, [1, 2, 3, 6, 12, 24, 60, 120, 240, 600, 1200]),
];
const DAY_LABEL = new Intl.DateTimeFormat('en-US', { timeZone: 'UTC', month: 'short', day: 'numeric' });
const MONTH_LABEL = new Intl.DateTimeFormat('en-US', { timeZone: 'UTC', month: 'short', year: 'numeric' });

/**
 * @param {bigint} unit
 * @param {number[]} counts
 */
function listMultiples(unit, counts) {
  return counts.map((count) => BigInt(count) * unit);
}

/**
 * Returns the smallest round step that divides a time range into at most `count` parts.
 * @param {XRange} range
 * @param {number} count
 */
export function chooseTimeStep(range, count) {
  return TIME_STEPS.find((step) => step >= getSpan(range) / count) ?? TIME_STEPS[TIME_STEPS.length - 1];
}

/**
 * Returns the smallest round step that divides a numeric range into at most `count` parts.
 * @param {XRange} range
 * @param {number} count
 */
export function chooseNumberStep(range, count) {
  const minimumStep = getSpan(range) / count;
  const exponent = Math.floor(Math.log10(minimumStep));
  return (
    [1, 2, 5, 10].map((digit) => Number(`${digit}e${exponent}`)).find((step) => step >= minimumStep) ?? minimumStep
  );
}

/**
 * @param {XRange} range
 * @param {number} count the maximum number of ticks
 * @returns {Tick[]}
 */
export function computeTicks(range, count) {
  const { from, until } = range;
  const ticks =
    typeof from === 'bigint'
      ? computeTimeTicks(from, chooseTimeStep(range, count), count)
      : computeNumberTicks(range, count);
  return ticks.filter(({ x }) => from <= x && x <= until);
}

/**
 * @param {XRange} range
 * @param {number} count
 */
function computeNumberTicks(range, count) {
  const step = chooseNumberStep(range, count);
  const first = Math.ceil(Number(range.from) / step);
  const xs = Array.from({ length: count + 1 }, (_, index) => Number(((first + index) * step).toPrecision(14)));
  return xs.map((x) => ({ x, label: String(x) }));
}

/**
 * @param {bigint} from
 * @param {bigint} step
 * @param {number} count
 */
function computeTimeTicks(from, step, count) {
  const offset = getUtcOffset(from);
  const wallTimes = Array.from({ length: count + 2 }, (_, index) => floorWallTime(from + offset, step, index));
  // Steps up to an hour run evenly through a DST transition; longer ones stay on local hours and midnights.
  const times = wallTimes.flatMap((wallTime) =>
    step <= HOUR ? wallTime - offset : resolveWallTime(wallTime).slice(0, 1),
  );
  return times.map((x) => ({ x, label: formatTickLabel(x + getUtcOffset(x), step) }));
}

/**
 * Rounds `wallTime` down to a multiple of `step`, and adds `stepCount` steps.
 * @param {bigint} wallTime
 * @param {bigint} step multiples of 30 days stand for calendar months
 * @param {number} [stepCount]
 */
export function floorWallTime(wallTime, step, stepCount = 0) {
  if (step % MONTH) return wallTime - floorModulo(wallTime, step) + BigInt(stepCount) * step;
  const date = toDate(wallTime);
  const months = Number(step / MONTH);
  const month = (Math.floor((date.getUTCFullYear() * 12 + date.getUTCMonth()) / months) + stepCount) * months;
  return BigInt(Date.UTC(Math.floor(month / 12), month % 12)) * MILLISECOND;
}

/**
 * @param {bigint} wallTime
 * @param {bigint} step
 */
function formatTickLabel(wallTime, step) {
  const date = toDate(wallTime);
  const text = date.toISOString();
  if (step >= 12n * MONTH) return text.slice(0, 4);
  if (step >= MONTH) return MONTH_LABEL.format(date);
  if (step >= MINUTE) return floorModulo(wallTime, DAY) ? text.slice(11, 16) : DAY_LABEL.format(date);
  if (step >= SECOND) return text.slice(11, 19);
  const decimals = String(floorModulo(wallTime, SECOND))
    .padStart(9, '0')
    .slice(0, 10 - String(step).length);
  return `${text.slice(step >= MILLISECOND ? 11 : 16, 19)}.${decimals}`;
}
