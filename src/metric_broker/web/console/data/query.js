// Builds the broker's query from a view.

import { alignRange, formatStep } from '../chart/buckets.js';
import { chooseNumberStep, chooseTimeStep } from '../chart/ticks.js';
import { buildExpressionSteps } from '../expression.js';
import { getTimeZone } from '../time.js';
import { parseNumber, parseX } from '../values.js';

/** @import { Queries } from '../../client/index.js' */
/** @import { XRange } from '../chart/range.js' */
/** @import { View } from './view.js' */

/** @typedef {{ kind: keyof Queries, fields: Record<string, any> }} Query a query without its selection */

export const DEFAULT_POINTS = '101';
export const DEFAULT_FUNCTIONS = 'mean';
const DEFAULT_BUCKET_COUNT = 120;

/**
 * @param {View} view
 * @param {XRange} range
 * @param {number} width of the chart, in pixels
 * @returns {Query}
 */
export function buildQuery(view, range, width) {
  const { kind } = view;
  const isTime = typeof range.from === 'bigint';
  const maxGap = view.max_gap === undefined || isTime ? view.max_gap : parseNumber(view.max_gap, 'Max gap');
  const estimation = { interpolation: view.interpolation, max_gap: maxGap };
  if (kind === 'raw') return { kind, fields: { ...range } };
  if (kind === 'expr') return { kind, fields: { expr: view.expr, ...buildLocalSteps(range, view.step) } };
  if (kind === 'resample') {
    return { kind, fields: { ...range, ...estimation, points: parseNumber(view.points ?? DEFAULT_POINTS, 'Points') } };
  }
  if (kind === 'at') {
    const xs = view.x?.split(',').map((text) => parseX(text, 'At', isTime)) ?? [getMidpoint(range)];
    return { kind, fields: { ...estimation, x: [...new Set(xs)].sort((a, b) => (a < b ? -1 : 1)) } };
  }
  if (kind === 'aggregate') {
    const functions = (view.functions ?? DEFAULT_FUNCTIONS).split(',');
    return { kind, fields: { ...estimation, functions, ...buildBuckets(view, range) } };
  }
  return { kind: 'plot', fields: { ...range, width } };
}

/**
 * A step of days follows the selected zone's calendar, as a bucket does.
 * @param {XRange} range of times
 * @param {string} [stepText]
 */
function buildLocalSteps(range, stepText) {
  const steps = buildExpressionSteps(range, stepText);
  const { from } = alignRange({ from: BigInt(range.from), until: steps.until }, steps.every);
  return { ...steps, from, timezone: getTimeZone() };
}

/** @param {XRange} range */
function getMidpoint({ from, until }) {
  return typeof from === 'bigint' ? (from + BigInt(until)) / 2n : from / 2 + Number(until) / 2;
}

/**
 * Buckets step from a typed From. Any other range is widened to whole buckets, so that days are calendar days.
 * @param {View} view
 * @param {XRange} range
 */
function buildBuckets(view, range) {
  const { from, until } = range;
  const isTyped = view.from && !view.zoomed;
  if (typeof from === 'number') {
    const every = view.every ? parseNumber(view.every, 'Every') : chooseNumberStep(range, DEFAULT_BUCKET_COUNT);
    return { every, until, from: isTyped || !every ? from : Math.floor(from / every) * every };
  }
  const every = view.every ?? formatStep(chooseTimeStep(range, DEFAULT_BUCKET_COUNT));
  const aligned = isTyped ? range : alignRange({ from, until: BigInt(until) }, every);
  return { every, from: aligned.from, until: view.last ? until : aligned.until, timezone: getTimeZone() };
}
