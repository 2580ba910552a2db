// Ranges on the x axis. Times stay bigints, so zooming is exact down to the nanosecond.

import { MAX_TIME } from '../../client/index.js';

/** @import { Value } from '../../client/index.js' */

/** @typedef {{ from: Value, until: Value }} XRange both times or both numbers; `until` is not included */

/** @param {XRange} range */
export function getSpan({ from, until }) {
  return computeDistance(from, until);
}

/**
 * @param {Value} start
 * @param {Value} end
 */
function computeDistance(start, end) {
  return typeof start === 'bigint' ? Number(BigInt(end) - start) : Number(end) - start;
}

/**
 * Maps `range` to [0, 1].
 * @param {XRange} range
 * @param {Value} x
 */
export function toFraction(range, x) {
  return computeDistance(range.from, x) / getSpan(range);
}

/**
 * Returns the range between two fractions of `range`, which may lie outside [0, 1], rounded by about a pixel.
 * @param {XRange} range
 * @param {number} left
 * @param {number} right
 * @returns {XRange} `range` itself, if it cannot be narrowed or widened further
 */
export function getSubrange(range, left, right) {
  const span = getSpan(range);
  const exponent = Math.floor(Math.log10((span * (right - left)) / 500));
  const [from, until] = [left, right].map((fraction) => roundX(range.from, fraction * span, exponent));
  return from < until && Number.isFinite(computeDistance(from, until)) ? { from, until } : range;
}

/**
 * @param {Value} start
 * @param {number} offset
 * @param {number} exponent rounds to a multiple of ten to this power
 */
function roundX(start, offset, exponent) {
  if (typeof start === 'number') return Number(`${Math.round((start + offset) / 10 ** exponent)}e${exponent}`);
  const step = exponent > 10 ? 60_000_000_000n : 10n ** BigInt(Math.max(exponent, 0));
  const time = ((start + BigInt(Math.round(offset)) + step / 2n) / step) * step;
  if (time < 0n) return 0n;
  return time > MAX_TIME ? MAX_TIME : time;
}

/**
 * Returns the range that contains all of `xs`, with a small margin on each side.
 * @param {readonly Value[]} xs
 */
export function getEnclosingRange(xs) {
  const from = xs.reduce((minimum, x) => (x < minimum ? x : minimum));
  const until = xs.reduce((maximum, x) => (x > maximum ? x : maximum));
  // Floats that differ only in their last digits would round to an empty range.
  const isWide = typeof from === 'bigint' ? until > from : computeDistance(from, until) > Math.abs(from) * 1e-9;
  if (typeof from === 'bigint' && isWide && computeDistance(from, until) < 1000) {
    return getSubrange({ from, until: from + 1n }, -1, computeDistance(from, until) + 1);
  }
  if (isWide) return getSubrange({ from, until }, -0.005, 1.005);
  const next = typeof from === 'bigint' ? from + 60_000_000_000n : from + (Math.abs(from) || 1);
  return getSubrange({ from, until: next }, -1, 1);
}
