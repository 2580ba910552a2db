// One row of a chart: traces that share a y axis, below a legend with their last visible values.

import { h, setChildren } from '../../shared/dom.js';
import { createNameLabel } from '../series.js';
import { formatExact, formatRounded, formatX } from '../values.js';
import { Bands, createSwatch } from './bands.js';
import { LinePlot } from './line-plot.js';
import { findUpperBound } from './trace.js';

/** @import { ProjectedTrace } from './geometry.js' */

export class Subplot {
  #legend = h('div', { class: 'legend' });
  /** @type {ProjectedTrace[]} */
  projectedTraces = [];

  /** @param {boolean} isDiscrete */
  constructor(isDiscrete) {
    this.plot = isDiscrete ? new Bands() : new LinePlot();
    this.element = h('section', { class: isDiscrete ? 'subplot' : 'subplot tall' }, this.#legend, this.plot.element);
  }

  /** @param {ProjectedTrace[]} projectedTraces */
  setTraces(projectedTraces) {
    this.projectedTraces = projectedTraces;
    setChildren(
      this.#legend,
      projectedTraces.map(createLegendEntry),
      this.plot instanceof Bands && this.plot.stateLegend,
    );
  }
}

/** @param {ProjectedTrace} projected */
function createLegendEntry({ trace, fractions }) {
  const index = findUpperBound(fractions, 1) - 1;
  const y = trace.y[index] ?? null;
  const title = y !== null && `${formatExact(y, trace.yType)} at ${formatX(trace.x[index], trace.xType)}`;
  const value = h(
    'b',
    { title, class: trace.isStale && 'stale' },
    formatRounded(y),
    trace.unit && h('small', {}, ` ${trace.unit}`),
  );
  return h('span', {}, !trace.isDiscrete && createSwatch(trace.color), createNameLabel(trace.label), value);
}
