// Subplots above one x axis, with a shared cursor.

import { h, setChildren } from '../../shared/dom.js';
import { Cursor } from './cursor.js';
import { projectTrace } from './geometry.js';
import { toFraction } from './range.js';
import { Subplot } from './subplot.js';
import { computeTicks } from './ticks.js';

/** @import { Guide } from './line-plot.js' */
/** @import { XRange } from './range.js' */
/** @import { Trace } from './trace.js' */

const PIXELS_PER_TICK = 90;
/** A label closer than this to the right edge would be cut off. */
const MIN_LABEL_MARGIN_PIXELS = 14;

export class Chart {
  /** @type {Map<string, Subplot>} */
  #subplots = new Map();
  #subplotList = h('div', { class: 'subplots' });
  #xAxis = h('div', { class: 'x-axis' });
  #cursor = new Cursor();
  /** @type {number | undefined} */
  #pointerFraction;
  /** @type {XRange | undefined} */
  #range;
  /** @type {Guide[]} */
  #guides = [];
  #drawnSize = '';
  /** Covers the plot areas of all subplots, and receives the pointer's events. */
  area = h('div', { class: 'chart-area' }, this.#cursor.element);
  element = h(
    'div',
    { class: 'chart', role: 'group', 'aria-label': 'Chart' },
    this.#subplotList,
    this.#xAxis,
    this.area,
  );

  /** @param {AbortSignal} signal disposes of the chart */
  constructor(signal) {
    for (const type of /** @type {const} */ (['pointerdown', 'pointermove'])) {
      this.area.addEventListener(type, (event) => this.#moveCursor(this.getPointerFraction(event)));
    }
    // A finger leaves when it is lifted, so its cursor stays until the next touch elsewhere.
    this.area.addEventListener('pointerleave', (event) => event.pointerType !== 'touch' && this.#moveCursor(undefined));
    addEventListener('pointerdown', (event) => event.target !== this.area && this.#moveCursor(undefined), { signal });
    const observer = new ResizeObserver(() => this.#getSize() !== this.#drawnSize && this.#draw());
    observer.observe(this.element);
    signal.addEventListener('abort', () => observer.disconnect());
  }

  /**
   * @param {Trace[]} traces
   * @param {XRange} range
   * @param {Guide[]} [guides]
   */
  show(traces, range, guides = []) {
    const previousSubplots = this.#subplots;
    this.#range = range;
    this.#guides = guides;
    this.#subplots = new Map();
    for (const [key, members] of Map.groupBy(traces, (trace) => `${trace.isDiscrete} ${trace.subplotKey}`)) {
      const subplot = previousSubplots.get(key) ?? new Subplot(members[0].isDiscrete);
      subplot.setTraces(members.map((trace) => projectTrace(trace, range)));
      this.#subplots.set(key, subplot);
    }
    const elements = [...this.#subplots.values()].map(({ element }) => element);
    const { children } = this.#subplotList;
    if (elements.length !== children.length || elements.some((element, index) => element !== children[index])) {
      setChildren(this.#subplotList, elements);
    }
    this.#draw();
    this.#moveCursor(this.#pointerFraction);
  }

  /** @param {MouseEvent} event */
  getPointerFraction(event) {
    const { left, width } = this.area.getBoundingClientRect();
    return Math.min(Math.max((event.clientX - left) / width, 0), 1);
  }

  #getSize() {
    return `${this.element.clientWidth} ${this.element.clientHeight}`;
  }

  #draw() {
    const range = this.#range;
    const width = this.area.clientWidth;
    if (!range || !width) return;
    this.#drawnSize = this.#getSize();
    const ticks = computeTicks(range, Math.max(4, Math.floor(width / PIXELS_PER_TICK)));
    const fractions = ticks.map(({ x }) => toFraction(range, x));
    const labels = ticks.map(({ label }, index) => {
      const element = h('span', {}, label);
      element.style.left = `${fractions[index] * 100}%`;
      return (1 - fractions[index]) * width > MIN_LABEL_MARGIN_PIXELS && element;
    });
    for (const { plot, projectedTraces } of this.#subplots.values())
      plot.draw(projectedTraces, fractions, this.#guides);
    // Last, because each plot reads its size, which after a change would force another layout.
    setChildren(this.#xAxis, labels);
  }

  /** @param {number | undefined} fraction */
  #moveCursor(fraction) {
    this.#pointerFraction = fraction;
    this.#cursor.update(
      [...this.#subplots.values()].flatMap(({ projectedTraces }) => projectedTraces),
      fraction,
    );
  }
}
