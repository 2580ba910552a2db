// Maps any y values, from subnormals to ±1.7e308 and 64-bit integers, to a y axis with short labels.

import { floorModulo } from '../time.js';
import { chooseNumberStep } from './ticks.js';

/** @import { Value } from '../../client/index.js' */
/** @import { Y } from '../values.js' */

/** @typedef {{ base: Value, exponent: number }} YScale the axis shows `(y - base) / 10 ** exponent` */

const MIN_PLAIN_MAGNITUDE = 1e-4;
const MAX_PLAIN_MAGNITUDE = 1e14;
/** Values that differ by less than this ratio, such as a meter's, are labelled as offsets from a round base. */
const MIN_RELATIVE_SPREAD = 1e-4;
const LARGE_NUMBER_FORMAT = new Intl.NumberFormat('en-US', { notation: 'compact', maximumSignificantDigits: 7 });

/**
 * @param {Y[]} ys
 * @returns {YScale}
 */
export function chooseScale(ys) {
  const values = /** @type {Value[]} */ (ys.filter((y) => y !== null));
  const minimum = values.reduce((a, b) => (b < a ? b : a), values[0] ?? 0);
  const maximum = values.reduce((a, b) => (b > a ? b : a), minimum);
  const hasBase = maximum > minimum && subtract(maximum, minimum) < Math.abs(Number(minimum)) * MIN_RELATIVE_SPREAD;
  const base = hasBase ? roundDown(minimum, Math.ceil(Math.log10(subtract(maximum, minimum)))) : 0;
  const magnitude = Math.max(subtract(maximum, base), subtract(base, minimum));
  const isPlain = magnitude === 0 || (MIN_PLAIN_MAGNITUDE <= magnitude && magnitude < MAX_PLAIN_MAGNITUDE);
  return { base, exponent: isPlain ? 0 : Math.max(Math.floor(Math.log10(magnitude)), -323) };
}

/**
 * @param {Value} value
 * @param {number} exponent rounds to a multiple of ten to this power
 */
function roundDown(value, exponent) {
  if (typeof value === 'bigint') return value - floorModulo(value, 10n ** BigInt(exponent));
  const rounded = Number(`${Math.floor(value / 10 ** exponent)}e${exponent}`);
  return Number.isFinite(rounded) && rounded <= value ? rounded : value;
}

/**
 * @param {Value} a
 * @param {Value} b
 */
function subtract(a, b) {
  return typeof a === 'bigint' && typeof b === 'bigint' ? Number(a - b) : Number(a) - Number(b);
}

/**
 * @param {Y} y
 * @param {YScale} scale
 */
export function applyScale(y, { base, exponent }) {
  return y === null ? null : subtract(/** @type {Value} */ (y), base) / 10 ** exponent;
}

/**
 * Returns the axis range around scaled values, and its ticks.
 * @param {number[]} values at least one
 * @param {YScale} scale
 * @param {number} maxTickCount
 */
export function computeYAxis(values, { base, exponent }, maxTickCount) {
  const minimum = values.reduce((a, b) => Math.min(a, b));
  const maximum = values.reduce((a, b) => Math.max(a, b));
  const isFlat = maximum - minimum <= Math.abs(minimum) * 1e-9;
  const padding = isFlat ? Math.abs(minimum) / 10 || 1 : (maximum - minimum) * 0.06;
  const [bottom, top] = [minimum - padding, maximum + padding];
  const step = chooseNumberStep({ from: bottom, until: top }, maxTickCount);
  const firstIndex = Math.ceil(bottom / step);
  const ticks = Array.from({ length: Math.floor(top / step) - firstIndex + 1 }, (_, index) => {
    const value = Number(((firstIndex + index) * step).toPrecision(12));
    const text = step >= 10_000 || Math.abs(value) >= 1e6 ? LARGE_NUMBER_FORMAT.format(value) : String(value);
    return { value, label: `${base && value >= 0 ? '+' : ''}${text}${exponent && value ? `e${exponent}` : ''}` };
  });
  return { bottom, top, ticks };
}
