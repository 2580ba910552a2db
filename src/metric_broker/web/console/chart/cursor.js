// The chart's cursor. It snaps to a point, and lists each trace's exact value, with its own x if that differs.

import { h, setChildren } from '../../shared/dom.js';
import { createNameLabel } from '../series.js';
import { formatExact, formatX } from '../values.js';
import { createSwatch } from './bands.js';
import { findClosestPoint, findPointAt } from './geometry.js';

/** @import { Value } from '../../client/index.js' */
/** @import { ProjectedTrace } from './geometry.js' */

const MAX_TOOLTIP_ROWS = 15;

export class Cursor {
  #tooltip = h('div', { class: 'tooltip', role: 'tooltip' });
  element = h('div', { class: 'cursor', hidden: true }, this.#tooltip);

  /**
   * @param {ProjectedTrace[]} projectedTraces
   * @param {number | undefined} pointerFraction
   */
  update(projectedTraces, pointerFraction) {
    const point = pointerFraction === undefined ? undefined : findClosestPoint(projectedTraces, pointerFraction);
    this.element.hidden = !point;
    if (!point) return;
    const rows = projectedTraces.slice(0, MAX_TOOLTIP_ROWS).map((projected) => createRow(projected, point));
    const unlistedCount = projectedTraces.length - rows.length;
    setChildren(
      this.#tooltip,
      h('header', {}, formatX(point.x, point.trace.xType)),
      rows,
      unlistedCount > 0 && h('small', {}, `and ${unlistedCount} more`),
    );
    this.element.style.left = `${point.fraction * 100}%`;
    this.#tooltip.style.translate = '';
    const { left, width } = this.#tooltip.getBoundingClientRect();
    const isOnRight = point.fraction <= 0.5 && left + width < innerWidth;
    this.#tooltip.style.translate = isOnRight ? '' : `${-Math.min(width + 20, left - 4)}px`;
  }
}

/**
 * @param {ProjectedTrace} projected
 * @param {{ fraction: number, x: Value }} cursorPoint
 */
function createRow(projected, cursorPoint) {
  const { trace } = projected;
  // Distinct nanoseconds can share a fraction, so an exact match is looked up by x.
  const exactIndex = trace.x.indexOf(cursorPoint.x);
  const index = exactIndex >= 0 ? exactIndex : findPointAt(projected, cursorPoint.fraction);
  const y = trace.y[index] ?? null;
  return h(
    'div',
    {},
    createSwatch(trace.isDiscrete ? 'transparent' : trace.color),
    createNameLabel(trace.label),
    h('b', {}, y === null ? '–' : `${formatExact(y, trace.yType)} ${trace.unit}`.trim()),
    y !== null && exactIndex < 0 && h('small', {}, `at ${formatX(trace.x[index], trace.xType)}`),
  );
}
