// A trace is what a chart or a table shows of one series.

import { formatSelector, getDtype, hasTimeAxis } from '../series.js';
import { getCurrentTime, parseDuration } from '../time.js';
import { parseJsonX } from '../values.js';

/** @import { ComputedSeries, Interpolation, TagInfo, Value, ValueType } from '../../client/index.js' */
/** @import { Y } from '../values.js' */
/** @import { XRange } from './range.js' */

/**
 * @typedef {object} Trace
 * @property {string} [address] absent for a computed series
 * @property {string} label
 * @property {string} unit
 * @property {string} subplotKey traces with the same key share a y axis
 * @property {string} color
 * @property {boolean} isDiscrete
 * @property {Interpolation} interpolation
 * @property {ValueType} [xType]
 * @property {ValueType} [yType] of stored values; computed ones are doubles
 * @property {Value[]} x ascending
 * @property {Y[]} y
 * @property {Value} [holdsUntil] the last value is drawn up to this x
 * @property {number} [maxGap] points further apart than this are not connected
 * @property {Map<string, string>} [stateColors] overrides the colours of bands
 * @property {boolean} [isStale] the last value is not current
 */

/** Each has enough contrast on both the light and the dark surface. */
const COLORS = '#3b7ff0 #e8792b #1ba784 #a56ae6 #e0568c #1aa5c9 #b9931c #7f8ea3 #6fa82e #d9534a'.split(' ');

/** @param {number} index */
export function getSeriesColor(index) {
  return COLORS[index % COLORS.length];
}

/**
 * Creates the trace of a stored series.
 * @param {Pick<TagInfo, 'address'> & Partial<TagInfo>} tag
 * @param {string} color
 * @param {Value[]} x
 * @param {Y[]} y
 * @returns {Trace}
 */
export function createTrace({ address, name, unit, metric, interpolation, max_gap }, color, x, y) {
  const dtype = getDtype(address);
  const isDiscrete = dtype.y.kind === 'discrete';
  interpolation ??= isDiscrete ? 'previous' : 'linear';
  return {
    address,
    label: name || address,
    unit: unit ?? '',
    subplotKey: isDiscrete ? address : unit ? `in ${unit}` : metric ? `of ${metric}` : address,
    color,
    isDiscrete,
    interpolation,
    xType: dtype.x,
    yType: dtype.y,
    x,
    y: isDiscrete ? y : parseWideIntegers(y),
    holdsUntil: interpolation === 'previous' && hasTimeAxis(address) ? getCurrentTime() : undefined,
    maxGap: Number(typeof max_gap === 'string' ? parseDuration(max_gap) : max_gap) || undefined,
  };
}

/**
 * Creates the traces of a PromQL result, which omits the steps that have no value.
 * @param {ComputedSeries[]} series
 * @param {bigint} step
 * @returns {Trace[]}
 */
export function createExpressionTraces(series, step) {
  return series.map(({ name, metric, labels, x, y }, index) => ({
    label:
      metric || Object.keys(labels).length ? formatSelector(labels, metric) : name && name !== '{}' ? name : 'value',
    unit: '',
    subplotKey: 'expression',
    color: getSeriesColor(index),
    isDiscrete: false,
    interpolation: 'linear',
    x: x.map(parseJsonX),
    y,
    maxGap: Number(step),
  }));
}

/** @param {Y[]} values in which REST has written 64-bit integers as text */
export function parseWideIntegers(values) {
  return values.map((value) => (typeof value === 'string' ? BigInt(value) : value));
}

/**
 * Whether any part of the trace is in the range. A plot's neighbouring points on one side alone are not.
 * @param {Trace} trace
 * @param {XRange} range
 */
export function intersectsRange({ x, holdsUntil }, { from, until }) {
  const ends = [x[x.length - 1], holdsUntil];
  return x.length > 0 && x[0] <= until && ends.some((end) => end !== undefined && end >= from);
}

/**
 * @param {readonly Value[]} xs ascending
 * @param {Value} x
 * @returns {number} the index of the first element greater than `x`
 */
export function findUpperBound(xs, x) {
  let [low, high] = [0, xs.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] <= x) low = middle + 1;
    else high = middle;
  }
  return low;
}
