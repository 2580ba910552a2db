// Draws numeric traces on a canvas. The labels are elements, so they follow the theme and stay text.

import { h, setChildren } from '../../shared/dom.js';
import { formatExact, formatQuantity } from '../values.js';
import { buildPolylines } from './geometry.js';
import { applyScale, chooseScale, computeYAxis } from './y-scale.js';

/** @import { ProjectedTrace } from './geometry.js' */

/** @typedef {{ y: number, color: string }} Guide a horizontal dashed line, such as a threshold */

/** Translucent, so that it suits both themes. */
const GRID_COLOR = '#8892a233';
/** The canvas extends this far past the plot area, so that markers on its edges are complete. chart.css has the same. */
const BLEED_PIXELS = 4;
const PIXELS_PER_TICK = 24;
const MIN_PIXELS_PER_MARKER = 9;

export class LinePlot {
  #canvas = h('canvas', { role: 'img' });
  #labels = h('div', { class: 'y-axis' });
  element = h('div', { class: 'line-plot' }, this.#canvas, this.#labels);

  /**
   * @param {ProjectedTrace[]} projectedTraces
   * @param {number[]} tickFractions
   * @param {Guide[]} guides
   */
  draw(projectedTraces, tickFractions, guides) {
    const { clientWidth: width, clientHeight: height } = this.element;
    const scale = chooseScale(projectedTraces.flatMap(({ trace }) => trace.y));
    const shapes = projectedTraces.map((projected) => {
      const values = projected.trace.y.map((y) => applyScale(y, scale));
      return { projected, values, polylines: buildPolylines(projected, values) };
    });
    const visibleValues = shapes.flatMap(({ polylines }) => polylines.flat().map(([, y]) => y));
    const tickCount = Math.max(4, Math.floor(height / PIXELS_PER_TICK));
    const { bottom, top, ticks } = computeYAxis(visibleValues.length ? visibleValues : [0], scale, tickCount);
    /** @type {(value: number) => number} */
    const toPixelY = (value) => ((top - value) / (top - bottom)) * height;

    const context = this.#resetCanvas(width, height);
    /** @type {(color: string, lineWidth: number, polylines: number[][][]) => void} */
    const drawPolylines = (color, lineWidth, polylines) => {
      Object.assign(context, { strokeStyle: color, fillStyle: color, lineWidth });
      context.beginPath();
      for (const vertices of polylines) {
        context.moveTo(vertices[0][0] * width, toPixelY(vertices[0][1]));
        for (const [x, y] of vertices) context.lineTo(x * width, toPixelY(y));
      }
      context.stroke();
    };

    drawPolylines(GRID_COLOR, 1, [
      ...tickFractions.map((x) => [
        [x, bottom],
        [x, top],
      ]),
      ...ticks.map(({ value }) => [
        [0, value],
        [1, value],
      ]),
    ]);
    context.setLineDash([5, 4]);
    for (const { y, color } of guides) {
      const value = Number(applyScale(y, scale));
      if (bottom <= value && value <= top)
        drawPolylines(color, 1, [
          [
            [0, value],
            [1, value],
          ],
        ]);
    }
    context.setLineDash([]);

    for (const { projected, values, polylines } of shapes) {
      const { trace, fractions } = projected;
      drawPolylines(trace.color, fractions.length > width ? 1 : 1.5, polylines);
      const isSparse = fractions.length < width / MIN_PIXELS_PER_MARKER;
      const isolatedPoints = polylines.filter((vertices) => vertices[0][0] === vertices.at(-1)?.[0]).flat();
      for (const [x, y] of isSparse ? fractions.map((x, index) => [x, values[index]]) : isolatedPoints) {
        if (x === null || y === null || x < 0 || x > 1) continue;
        context.beginPath();
        context.arc(x * width, toPixelY(y), isSparse ? 2.5 : 1.5, 0, 2 * Math.PI);
        context.fill();
      }
    }

    const labels = (visibleValues.length ? ticks : []).map(({ value, label }) => {
      const element = h('span', {}, label);
      element.style.top = `${toPixelY(value)}px`;
      return element;
    });
    setChildren(this.#labels, labels, Boolean(scale.base) && h('small', {}, `above ${scale.base}`));
    this.#canvas.ariaLabel = projectedTraces.map(describeTrace).join('; ');
  }

  /**
   * @param {number} width
   * @param {number} height
   */
  #resetCanvas(width, height) {
    this.#canvas.width = Math.round((width + 2 * BLEED_PIXELS) * devicePixelRatio);
    this.#canvas.height = Math.round((height + 2 * BLEED_PIXELS) * devicePixelRatio);
    const context = /** @type {CanvasRenderingContext2D} */ (this.#canvas.getContext('2d'));
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(BLEED_PIXELS, BLEED_PIXELS);
    context.lineJoin = 'bevel';
    return context;
  }
}

/**
 * Summarizes the visible points for screen readers.
 * @param {ProjectedTrace} projected
 */
function describeTrace({ trace, fractions }) {
  const values = trace.y.filter((y, index) => y !== null && fractions[index] >= 0 && fractions[index] <= 1);
  const count = `${trace.label}: ${formatQuantity(values.length, 'point')}`;
  if (!values.length) return count;
  const minimum = values.reduce((a, b) => ((b ?? 0) < (a ?? 0) ? b : a));
  const maximum = values.reduce((a, b) => ((b ?? 0) > (a ?? 0) ? b : a));
  return `${count} from ${formatExact(minimum, trace.yType)} to ${formatExact(maximum, trace.yType)}`;
}
