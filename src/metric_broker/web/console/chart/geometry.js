// Converts traces to the coordinates that are drawn. x is a fraction of the visible range, from 0 to 1.

import { getSpan, toFraction } from './range.js';
import { findUpperBound } from './trace.js';

/** @import { XRange } from './range.js' */
/** @import { Trace } from './trace.js' */

/**
 * @typedef {object} ProjectedTrace
 * @property {Trace} trace
 * @property {number[]} fractions of each point
 * @property {number} holdEnd where the last value ends, or -Infinity if it is not held
 * @property {number} maxGap as a fraction
 */

/** @typedef {[x: number, y: number]} Vertex */

/** Downsampling leaves gaps of up to this fraction between the points that it keeps. */
const MIN_VISIBLE_GAP = 1 / 200;

/** Where between two points a stepped value changes. */
const STEP_POSITIONS = { previous: 1, next: 0, nearest: 0.5, linear: undefined, spline: undefined };

/**
 * @param {Trace} trace
 * @param {XRange} range
 * @returns {ProjectedTrace}
 */
export function projectTrace(trace, range) {
  return {
    trace,
    fractions: trace.x.map((x) => toFraction(range, x)),
    holdEnd: trace.holdsUntil === undefined ? -Infinity : Math.min(toFraction(range, trace.holdsUntil), 1),
    // The margin absorbs the rounding of fractions, so that a gap of exactly max_gap stays connected.
    maxGap: Math.max(((trace.maxGap ?? Infinity) / getSpan(range)) * 1.0001, MIN_VISIBLE_GAP),
  };
}

/**
 * Whether the point at `index` is joined to the next one.
 * @param {ProjectedTrace} projected
 * @param {number} index
 */
function isConnected({ trace, fractions, maxGap }, index) {
  return (trace.y[index + 1] ?? null) !== null && fractions[index + 1] - fractions[index] <= maxGap;
}

/**
 * Returns where the stepped value of the point at `index` ends.
 * @param {ProjectedTrace} projected
 * @param {number} index
 */
export function getStepEnd(projected, index) {
  const { trace, fractions, holdEnd, maxGap } = projected;
  const start = fractions[index];
  if (isConnected(projected, index)) {
    return interpolate(start, fractions[index + 1], STEP_POSITIONS[trace.interpolation] ?? 1);
  }
  if (trace.holdsUntil === undefined) return start;
  return Math.max(start, Math.min(fractions[index + 1] ?? holdEnd, start + maxGap));
}

/**
 * Returns where the stepped value of the point at `index` starts.
 * @param {ProjectedTrace} projected
 * @param {number} index
 */
export function getStepStart(projected, index) {
  const followsValue = index > 0 && projected.trace.y[index - 1] !== null && isConnected(projected, index - 1);
  return followsValue ? getStepEnd(projected, index - 1) : projected.fractions[index];
}

/**
 * Builds the visible polylines of a numeric trace. A spline is drawn with straight lines, which never overshoot.
 * @param {ProjectedTrace} projected
 * @param {(number | null)[]} values the trace's y, scaled
 * @returns {Vertex[][]}
 */
export function buildPolylines(projected, values) {
  const isStepped = STEP_POSITIONS[projected.trace.interpolation] !== undefined;
  /** @type {Vertex[][]} */
  const polylines = [[]];
  for (const [index, y] of values.entries()) {
    if (y === null) continue;
    const vertices = polylines[polylines.length - 1];
    if (isStepped) vertices.push([getStepStart(projected, index), y], [getStepEnd(projected, index), y]);
    else vertices.push([projected.fractions[index], y]);
    if (!isConnected(projected, index)) polylines.push([]);
  }
  return polylines.map(clipPolyline).filter((vertices) => vertices.length);
}

/**
 * Clips to x from 0 to 1. A canvas cannot do that: after zooming in, a neighbour may be 10^17 pixels away.
 * @param {Vertex[]} vertices
 */
function clipPolyline(vertices) {
  /** @type {Vertex[]} */
  const visible = [];
  vertices.forEach((vertex, index) => {
    const previous = index ? vertices[index - 1] : vertex;
    for (let edge = 0; edge <= 1; edge++) {
      if (previous[0] < edge && edge < vertex[0])
        visible.push([edge, interpolate(previous[1], vertex[1], (edge - previous[0]) / (vertex[0] - previous[0]))]);
    }
    if (vertex[0] >= 0 && vertex[0] <= 1) visible.push(vertex);
  });
  return visible;
}

/**
 * @param {number} start
 * @param {number} end
 * @param {number} position from 0 to 1
 */
function interpolate(start, end, position) {
  return start === end ? start : start * (1 - position) + end * position;
}

/**
 * Returns the index of the point that represents a trace at `fraction`, or -1 where nothing is drawn.
 * @param {ProjectedTrace} projected
 * @param {number} fraction
 */
export function findPointAt(projected, fraction) {
  const { trace, fractions } = projected;
  const index = findUpperBound(fractions, fraction) - 1;
  if (index < 0 || fractions[index] === fraction) return index;
  if (!isConnected(projected, index)) return fraction <= getStepEnd(projected, index) ? index : -1;
  const boundary = interpolate(fractions[index], fractions[index + 1], STEP_POSITIONS[trace.interpolation] ?? 0.5);
  return fraction < boundary ? index : index + 1;
}

/**
 * Returns the visible point of any trace that is closest to `fraction`.
 * @param {ProjectedTrace[]} projectedTraces
 * @param {number} fraction
 */
export function findClosestPoint(projectedTraces, fraction) {
  const candidates = projectedTraces.flatMap(({ trace, fractions }) => {
    const nextIndex = findUpperBound(fractions, fraction);
    return [nextIndex - 1, nextIndex].map((index) => ({ fraction: fractions[index], x: trace.x[index], trace }));
  });
  const visible = candidates.filter((point) => point.fraction >= 0 && point.fraction <= 1);
  return visible.sort((a, b) => Math.abs(a.fraction - fraction) - Math.abs(b.fraction - fraction)).at(0);
}
