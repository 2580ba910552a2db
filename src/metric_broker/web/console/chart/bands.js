// Draws a discrete trace as coloured bands, each labelled with its state if the text fits.

import { h, setChildren } from '../../shared/dom.js';
import { getStepEnd, getStepStart } from './geometry.js';
import { getSeriesColor } from './trace.js';

/** @import { ProjectedTrace } from './geometry.js' */

/** @typedef {{ state: string, left: number, right: number }} Run */

const PIXELS_PER_CHARACTER = 8;
const MAX_LEGEND_STATES = 8;

/** @type {[RegExp, string][]} */
const CONVENTIONAL_COLORS = [
  [/^(0|off|stop(ped)?|idle|closed|false)$/i, '#8994a5'],
  [/^(1|on|run(ning)?|ok|open|true)$/i, '#2fae72'],
  [/^warn(ing)?$/i, '#e3a72b'],
  [/^(fault|alarm|error|fail(ed|ure)?|trip(ped)?)$/i, '#e0483e'],
];

export class Bands {
  #canvas = h('canvas');
  #labels = h('div');
  /** @type {Map<string, string>} keeps each state's colour stable while the range moves */
  #colors = new Map();
  element = h('div', { class: 'bands' }, this.#canvas, this.#labels);
  stateLegend = h('span', { class: 'states' });

  /** @param {ProjectedTrace[]} projectedTraces exactly one */
  draw([projected]) {
    const runs = computeRuns(projected);
    for (const [state, color] of projected.trace.stateColors ?? []) this.#colors.set(state, color);
    const width = this.element.clientWidth;
    this.#drawRuns(runs, Math.round(width * devicePixelRatio));
    const wideRuns = runs.filter(
      (run) => (run.right - run.left) * width > (run.state.length + 1) * PIXELS_PER_CHARACTER,
    );
    setChildren(this.#labels, wideRuns.map(createRunLabel));

    const states = [...new Set(runs.map(({ state }) => state))].sort();
    const entries = states
      .slice(0, MAX_LEGEND_STATES)
      .map((state) => h('span', {}, createSwatch(this.#getColor(state)), state));
    setChildren(
      this.stateLegend,
      entries,
      states.length > entries.length && `and ${states.length - entries.length} more`,
    );
  }

  /**
   * @param {Run[]} runs
   * @param {number} width
   */
  #drawRuns(runs, width) {
    Object.assign(this.#canvas, { width, height: 1 });
    const context = /** @type {CanvasRenderingContext2D} */ (this.#canvas.getContext('2d'));
    // Each run gets at least a pixel, and the shortest are drawn last, so a brief fault in a long range stays visible.
    for (const { state, left, right } of runs.toSorted((a, b) => b.right - b.left - (a.right - a.left))) {
      const start = Math.min(Math.round(left * width), width - 1);
      context.fillStyle = this.#getColor(state);
      context.fillRect(start, 0, Math.max(1, Math.round(right * width) - start), 1);
    }
  }

  /** @param {string} state */
  #getColor(state) {
    const color =
      this.#colors.get(state) ??
      CONVENTIONAL_COLORS.find(([pattern]) => pattern.test(state))?.[1] ??
      getSeriesColor(this.#colors.size);
    this.#colors.set(state, color);
    return color;
  }
}

/** @param {string} color */
export function createSwatch(color) {
  const element = h('i', { class: 'swatch' });
  element.style.background = color;
  return element;
}

/** @param {Run} run */
function createRunLabel({ state, left, right }) {
  const label = h('span', {}, state);
  Object.assign(label.style, { left: `${left * 100}%`, width: `${(right - left) * 100}%` });
  return label;
}

/**
 * @param {ProjectedTrace} projected
 * @returns {Run[]} the visible runs of equal states, clipped to the range
 */
function computeRuns(projected) {
  /** @type {Run[]} */
  const runs = [];
  for (const [index, y] of projected.trace.y.entries()) {
    const [left, right] = [getStepStart(projected, index), getStepEnd(projected, index)];
    if (y === null || right < 0 || left >= 1) continue;
    const previous = runs.at(-1);
    if (previous?.state === String(y) && previous.right === left) previous.right = Math.min(right, 1);
    else runs.push({ state: String(y), left: Math.max(left, 0), right: Math.min(right, 1) });
  }
  return runs;
}
