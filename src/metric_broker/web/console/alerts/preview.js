// Previews a rule: evaluates its expression over the past, and simulates when it would have fired.

import { createButton, createSegmentedControl, Notice } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { Chart } from '../chart/chart.js';
import { createExpressionTraces } from '../chart/trace.js';
import { buildExpressionSteps } from '../expression.js';
import { describeAlertLabels, isPlainSelector } from '../series.js';
import { formatDuration, getCurrentTime, parseDuration, SECOND } from '../time.js';
import { formatQuantity, parseJsonX } from '../values.js';

/** @import { ComputedSeries, MetricApi, Rule } from '../../client/index.js' */
/** @import { Trace } from '../chart/trace.js' */

/** @typedef {'inactive' | 'pending' | 'firing'} AlertState */

const SPANS = ['1h', '24h', '7d'];
const DEFAULT_EVERY = 10n * SECOND;
const MAX_STEP_COUNT = 8640n;
const MAX_CHARTED_SERIES = 20;
const MAX_TIMELINES = 3;
const STATE_COLORS = new Map(Object.entries({ inactive: '#8994a5', pending: '#e3a72b', firing: '#e0483e' }));
const COMPARISON = /^(.+?)\s*([<>]=?)\s*([+-]?[\d.]+(?:e[+-]?\d+)?)$/is;

/**
 * @param {string | null | undefined} text
 * @param {string} label
 */
function parseRuleDuration(text, label) {
  const parts = text?.match(/\d+[a-z]+|.+/g)?.map(parseDuration) ?? [];
  if (parts.includes(undefined)) throw new Error(`${label} must be a duration such as 30s, 5m or 1h, not "${text}"`);
  return parts.reduce((/** @type {bigint} */ sum, part) => sum + (part ?? 0n), 0n);
}

/**
 * Applies `for` and `keep_firing_for` as Prometheus does.
 * @param {bigint[]} times of the evaluations
 * @param {(time: bigint) => boolean} isActive
 * @param {bigint} pendingDuration
 * @param {bigint} keepFiringDuration
 * @returns {AlertState[]}
 */
function simulateStates(times, isActive, pendingDuration, keepFiringDuration) {
  /** @type {AlertState} */
  let state = 'inactive';
  let activeSince = 0n;
  /** @type {bigint | undefined} */
  let inactiveSince;
  return times.map((time) => {
    if (isActive(time)) {
      if (state === 'inactive') activeSince = time;
      inactiveSince = undefined;
      state = state === 'firing' || time - activeSince >= pendingDuration ? 'firing' : 'pending';
    } else {
      inactiveSince ??= time;
      state = state === 'firing' && time - inactiveSince < keepFiringDuration ? 'firing' : 'inactive';
    }
    return state;
  });
}

/**
 * Returns the expression that has a value at each step where the rule's condition holds, or for silence does not.
 * @param {Rule} rule
 * @param {string} step
 */
function buildConditionExpression({ expr = '', for: pendingText, silent_for }, step) {
  if (silent_for) return `count_over_time(${expr}[${silent_for}])`;
  const [, selector = '', operator, threshold] = COMPARISON.exec(expr) ?? [];
  if (pendingText || !isPlainSelector(selector)) return expr;
  // The broker checks such a rule on every point, so a spike between two steps counts.
  return `${operator.startsWith('>') ? 'max' : 'min'}_over_time(${selector}[${step}]) ${operator} ${threshold} or ${expr}`;
}

/**
 * @param {MetricApi} api
 * @param {Rule} rule
 * @param {{ from: bigint, until: bigint }} range
 * @param {AbortSignal} signal
 */
async function simulateRule(api, rule, range, signal) {
  const every = parseRuleDuration(rule.every, 'Every') || DEFAULT_EVERY;
  const [pendingDuration, keepFiringDuration] = [
    parseRuleDuration(rule.for, 'For'),
    parseRuleDuration(rule.keep_firing_for, 'Keep firing for'),
  ];
  const step = every * ((range.until - range.from - 1n) / (every * MAX_STEP_COUNT) + 1n);
  const steps = buildExpressionSteps(range, formatDuration(step));
  const { series } = await api.expr({ expr: buildConditionExpression(rule, steps.every), ...steps }, { signal });
  const times = Array.from(
    { length: Number((steps.until - steps.from - 1n) / step) + 1 },
    (_, index) => steps.from + BigInt(index) * step,
  );
  const timelines = [...Map.groupBy(series, ({ labels }) => describeAlertLabels(labels))].map(([label, members]) => {
    const presentTimes = new Set(members.flatMap(({ x }) => x.map(parseJsonX)));
    const firstTime = parseJsonX(members[0].x[0]);
    /** @type {(time: bigint) => boolean} */
    const isActive = (time) => (rule.silent_for ? time > firstTime && !presentTimes.has(time) : presentTimes.has(time));
    const states = simulateStates(times, isActive, pendingDuration, keepFiringDuration);
    const firingCount = states.filter((state, index) => state === 'firing' && states[index - 1] !== 'firing').length;
    return { label, states, firingCount };
  });
  return { times, step: steps.every, timelines: timelines.sort((a, b) => b.firingCount - a.firingCount) };
}

/**
 * @param {{ label: string, states: AlertState[] }} timeline
 * @param {bigint[]} times
 * @param {bigint} until
 * @returns {Trace}
 */
function createStateTrace({ label, states }, times, until) {
  const changeIndexes = [...states.keys()].filter((index) => states[index] !== states[index - 1]);
  const [x, y] = [changeIndexes.map((index) => times[index]), changeIndexes.map((index) => states[index])];
  const style = { unit: '', color: '', isDiscrete: true, stateColors: STATE_COLORS };
  return { ...style, label: label || 'alert', subplotKey: label, interpolation: 'previous', x, y, holdsUntil: until };
}

export class RulePreview {
  #api;
  #readRule;
  #span = '24h';
  #notice = new Notice();
  #request = new AbortController();
  #chart;

  /**
   * @param {MetricApi} api
   * @param {() => Rule} readRule returns the form's current values
   * @param {AbortSignal} signal disposes of the preview
   */
  constructor(api, readRule, signal) {
    this.#api = api;
    this.#readRule = readRule;
    this.#chart = new Chart(signal);
    this.#chart.element.hidden = true;
    signal.addEventListener('abort', () => this.#request.abort());
    const run = () => this.#notice.run(() => this.#run());
    const spanControl = createSegmentedControl('Preview range', SPANS, this.#span, (span) => {
      this.#span = span;
      run();
    });
    this.element = h(
      'div',
      { class: 'stack rule-preview' },
      h('div', { class: 'row' }, createButton('Preview', run), spanControl),
      this.#notice.element,
      this.#chart.element,
    );
  }

  /** Removes the result, which no longer describes the form. */
  clear() {
    this.#request.abort();
    this.#notice.clear();
    this.#chart.element.hidden = true;
  }

  async #run() {
    this.clear();
    const { signal } = (this.#request = new AbortController());
    const rule = this.#readRule();
    if (!rule.expr) throw new Error('Enter an expression first');
    const until = getCurrentTime();
    const range = { from: until - (parseDuration(this.#span) ?? 0n), until };
    const [, operand = rule.expr, , threshold] = (rule.kind === 'alert' && COMPARISON.exec(rule.expr)) || [];
    const steps = buildExpressionSteps(range);
    const [simulation, { series }] = await Promise.all([
      rule.kind === 'alert' ? simulateRule(this.#api, rule, range, signal) : undefined,
      this.#api.expr({ expr: operand, ...steps }, { signal }),
    ]);
    const traces = createExpressionTraces(series.slice(0, MAX_CHARTED_SERIES), parseDuration(steps.every) ?? 0n);
    if (simulation) {
      const activeTimelines = simulation.timelines.filter(({ states }) => states.some((state) => state !== 'inactive'));
      traces.push(
        ...activeTimelines
          .slice(0, MAX_TIMELINES)
          .map((timeline) => createStateTrace(timeline, simulation.times, until)),
      );
    }
    this.#notice.show(this.#describeResult(rule, series, simulation), series.length ? 'info' : 'warning');
    this.#chart.element.hidden = !traces.length;
    this.#chart.show(traces, range, threshold ? [{ y: Number(threshold), color: '#e0483e' }] : []);
  }

  /**
   * @param {Rule} rule
   * @param {ComputedSeries[]} series
   * @param {Awaited<ReturnType<typeof simulateRule>> | undefined} simulation
   */
  #describeResult(rule, series, simulation) {
    if (!series.length && !simulation?.timelines.length)
      return `The expression has no value in the last ${this.#span}.`;
    if (!simulation) return `It would record ${formatQuantity(series.length, 'series')}.`;
    const fired = simulation.timelines.filter(({ firingCount }) => firingCount);
    const count = fired.reduce((sum, { firingCount }) => sum + firingCount, 0);
    const outcome = count
      ? `have fired ${formatQuantity(count, 'time')}, for ${formatQuantity(fired.length, 'series')}`
      : 'not have fired';
    const caveat = rule.silent_for ? ' Series with no point in this range are not counted.' : '';
    return `In the last ${this.#span}, checked every ${simulation.step}, it would ${outcome}.${caveat}`;
  }
}
