// Aligns a range to whole buckets of the selected time zone.

import { MAX_TIME } from '../../client/index.js';
import {
  DAY,
  floorModulo,
  formatDuration,
  getUtcOffset,
  HOUR,
  parseDuration,
  resolveFirstWallTime,
  resolveWallTime,
} from '../time.js';
import { floorWallTime, MONTH } from './ticks.js';

const WEEK = 7n * DAY;
/** 1970-01-05 was a Monday. */
const FIRST_MONDAY = 4n * DAY;

/** @param {bigint} step multiples of 30 days stand for months */
export function formatStep(step) {
  return step % MONTH ? formatDuration(step) : `${step / MONTH}mo`;
}

/**
 * Widens a range to start on a round local time (a midnight, a Monday, the first of a month), and end on a bucket's end.
 * @param {{ from: bigint, until: bigint }} range
 * @param {string} every such as `15m`, `1d` or `3mo`
 */
export function alignRange({ from, until }, every) {
  const [, monthCount] = /^(\d+)mo$/.exec(every) ?? [];
  const step = monthCount ? BigInt(monthCount) * MONTH : parseDuration(every);
  if (!step) return { from, until };
  const wallFrom = from + getUtcOffset(from);
  /** @type {(time: bigint) => bigint} */
  const clamp = (time) => (time < 0n ? from : time > MAX_TIME ? until : time);

  // The broker steps these by the local calendar, and all others by elapsed time.
  const isCalendarStep =
    Boolean(monthCount) ||
    /[dw]$/.test(every) ||
    (step > HOUR && step < DAY && step % HOUR === 0n && DAY % step === 0n);
  if (!isCalendarStep) {
    const start = from - floorModulo(wallFrom, step < DAY ? step : DAY);
    return { from: clamp(start), until: clamp(until + floorModulo(start - until, step)) };
  }
  const wallUntil = until + getUtcOffset(until);
  if (monthCount) {
    const [start, end] = [floorWallTime(wallFrom, step), floorWallTime(wallUntil - 1n, step, 1)];
    return { from: clamp(resolveFirstWallTime(start)), until: clamp(resolveFirstWallTime(end)) };
  }
  const unit = every.endsWith('w') ? WEEK : step < DAY ? step : DAY;
  let start = wallFrom - floorModulo(wallFrom - FIRST_MONDAY, unit);
  // A start that DST skips would shift every later bucket by an hour.
  if (!resolveWallTime(start).length) start -= unit;
  const end = wallUntil + floorModulo(start - wallUntil, step);
  return { from: clamp(resolveFirstWallTime(start)), until: clamp(resolveFirstWallTime(end)) };
}
