// Renders one tile: a chart, large values, a state timeline, a table or the active alerts.

import { createTable, describeError } from '../../shared/components.js';
import { h, setChildren, setText } from '../../shared/dom.js';
import { Chart } from '../chart/chart.js';
import { isOutageError } from '../live/feed.js';
import { createNameLabel, describeAlertLabels } from '../series.js';
import { formatAge } from '../time.js';
import { formatExact, formatQuantity, formatRounded } from '../values.js';
import { findCrossedThreshold, formatThreshold, THRESHOLD_COLORS } from './document.js';
import { TileSource } from './tile-source.js';

/** @import { Threshold, Tile } from '../../client/index.js' */
/** @import { Trace } from '../chart/trace.js' */
/** @import { DashboardContext, Reading } from './tile-source.js' */

const MAX_LISTED_ALERTS = 100;

export class TileView {
  #badge = h('span', { class: 'badge warning', hidden: true });
  #body = h('div', { class: 'tile-body' });
  /** @type {string | undefined} */
  #errorMessage;
  #renderedMarkup = '';
  #hasScrolled = false;
  #lifetime = new AbortController();
  #chart;

  /**
   * @param {Tile} tile with its variables substituted
   * @param {DashboardContext} context
   */
  constructor(tile, context) {
    this.source = new TileSource(tile, context);
    this.#chart = this.source.hasHistory ? new Chart(this.#lifetime.signal) : undefined;
    const title = tile.title || tile.select || tile.expr || (tile.type === 'alerts' ? 'Alerts' : 'Series');
    this.header = h('header', {}, h('h2', { title }, title), this.#badge);
    this.element = h('section', { class: `card tile ${tile.type}-tile`, 'aria-label': title }, this.header, this.#body);
    this.setSize(tile);
    this.#body.addEventListener('scroll', () => (this.#hasScrolled = true));
  }

  /** @param {Pick<Tile, 'width' | 'height'>} size */
  setSize({ width, height }) {
    this.element.style.setProperty('--width', String(width));
    this.element.style.setProperty('--height', String(height));
    this.element.classList.toggle('narrow', width <= 3);
  }

  dispose() {
    this.#lifetime.abort();
    this.element.remove();
  }

  /** @param {AbortSignal} signal */
  async load(signal) {
    try {
      await this.source.load(signal);
      this.#errorMessage = undefined;
    } catch (error) {
      // In an outage the last result stays, marked as stale.
      if (!isOutageError(error)) this.#errorMessage = describeError(error);
    }
  }

  render() {
    const { source } = this;
    let [staleCount, seriesCount] = [0, 0];
    if (this.#errorMessage) this.#setContent(h('p', { class: 'notice error', role: 'alert' }, this.#errorMessage));
    else if (source.loadTime === undefined) this.#setContent(createMessage('Loading…'));
    else if (source.tile.type === 'alerts') this.#setContent(createAlertList(source));
    else {
      const items = this.#chart ? this.#renderChart(this.#chart) : this.#renderReadings();
      [staleCount, seriesCount] = [items.filter(({ isStale }) => isStale).length, items.length];
      if (!seriesCount) this.#setContent(createMessage('No data'));
    }
    const isAllStale =
      source.loadTime !== undefined && (!source.isCurrent || (staleCount > 0 && staleCount === seriesCount));
    const badgeText = isAllStale ? 'stale' : staleCount ? `${staleCount} stale` : '';
    setText(this.#badge, [badgeText, source.isTruncated && `first ${seriesCount} only`].filter(Boolean).join(', '));
    this.#badge.hidden = !this.#badge.textContent;
    this.element.classList.toggle('is-stale', isAllStale);
  }

  /**
   * Replaces the body only if it differs, which keeps its scroll position and tooltips.
   * @param {HTMLElement} content
   */
  #setContent(content) {
    if (content.outerHTML === this.#renderedMarkup) return;
    // Reading or setting scrollTop forces a layout.
    const scrollTop = this.#hasScrolled && this.#body.scrollTop;
    this.#renderedMarkup = content.outerHTML;
    setChildren(this.#body, content);
    if (scrollTop) this.#body.scrollTop = scrollTop;
  }

  /** @param {Chart} chart */
  #renderChart(chart) {
    const { tile, trend } = this.source;
    const thresholds = tile.thresholds ?? [];
    const traces = this.source.getTraces().map((trace, index) => {
      if (tile.type === 'timeline') return toStateTrace(trace, index, thresholds);
      return trace.isDiscrete ? trace : { ...trace, subplotKey: trace.unit };
    });
    if (!traces.length) return traces;
    if (!chart.element.isConnected) setChildren(this.#body, chart.element);
    this.#renderedMarkup = '';
    const guides = thresholds.flatMap(({ above, below, color }) =>
      [above, below].flatMap((y) => (typeof y === 'number' ? { y, color: THRESHOLD_COLORS[color] } : [])),
    );
    chart.show(traces, trend.getRange(), guides);
    return traces;
  }

  #renderReadings() {
    const { type, thresholds = [] } = this.source.tile;
    const readings = this.source.getReadings();
    if (!readings.length) return readings;
    if (type === 'table') {
      const rows = readings.map((reading) =>
        h(
          'tr',
          {},
          h('td', {}, createNameLabel(reading.label)),
          h('td', { class: 'number' }, createValue(reading, thresholds)),
          h('td', { class: 'number muted' }, formatReadingAge(reading)),
        ),
      );
      this.#setContent(
        createTable(
          'Values',
          ['Series', h('th', { class: 'number' }, 'Value'), h('th', { class: 'number' }, 'Age')],
          rows,
        ),
      );
    } else {
      const figures = readings.map((reading) =>
        h(
          'div',
          {},
          createValue(reading, thresholds),
          readings.length > 1 && createNameLabel(reading.label),
          reading.isStale && h('small', {}, formatReadingAge(reading)),
        ),
      );
      this.#setContent(h('div', { class: readings.length > 1 ? 'large-values' : 'large-values single' }, figures));
    }
    return readings;
  }
}

/** @param {string} text */
function createMessage(text) {
  return h('p', { class: 'muted tile-message' }, text);
}

/** @param {Reading} reading */
function formatReadingAge({ time }) {
  return time === undefined ? 'age unknown' : formatAge(time);
}

/**
 * A stale value gets no threshold's colour, since that would describe the present.
 * @param {Reading} reading
 * @param {Threshold[]} thresholds
 */
function createValue({ value, unit, yType, isStale }, thresholds) {
  const threshold = isStale ? undefined : findCrossedThreshold(thresholds, value);
  const title = `${formatExact(value, yType)}${threshold ? `, ${formatThreshold(threshold)}` : ''}`;
  return h(
    'b',
    { class: isStale ? 'stale' : threshold?.color, title },
    formatRounded(value),
    unit && h('small', {}, ` ${unit}`),
  );
}

/**
 * Converts a numeric trace to states: the thresholds that it crosses, or without thresholds its values.
 * @param {Trace} trace
 * @param {number} index
 * @param {Threshold[]} thresholds
 * @returns {Trace}
 */
function toStateTrace(trace, index, thresholds) {
  if (trace.isDiscrete) return trace;
  const y = trace.y.map((value) => {
    if (value === null || !thresholds.length) return value;
    const threshold = findCrossedThreshold(thresholds, value);
    return threshold ? formatThreshold(threshold) : 'normal';
  });
  const stateColors = new Map(
    thresholds.map((threshold) => [formatThreshold(threshold), THRESHOLD_COLORS[threshold.color]]),
  );
  stateColors.set('normal', '#8994a5');
  return { ...trace, y, unit: '', isDiscrete: true, interpolation: 'previous', subplotKey: String(index), stateColors };
}

/** @param {TileSource} source */
function createAlertList({ alerts, alertRuleCount, alertWarning }) {
  if (alertWarning && !alerts.length) {
    return h('p', { class: 'notice warning', role: 'status' }, h('b', {}, 'Alert status unknown.'), ` ${alertWarning}`);
  }
  if (!alertRuleCount) return createMessage('There are no alert rules.');
  if (!alerts.length) return createMessage(`Nothing is firing in ${formatQuantity(alertRuleCount, 'rule')}.`);
  const firingFirst = alerts.toSorted((a, b) => a.state.localeCompare(b.state));
  const items = firingFirst
    .slice(0, MAX_LISTED_ALERTS)
    .map(({ rule, labels, state, since }) =>
      h(
        'li',
        {},
        h('span', { class: `badge ${state === 'firing' ? 'error' : 'warning'}` }, state),
        h('b', {}, rule),
        createNameLabel(describeAlertLabels(labels)),
        h('small', {}, formatAge(since)),
      ),
    );
  return h(
    'ul',
    { class: 'alert-list' },
    alertWarning && h('li', { class: 'notice warning' }, alertWarning),
    items,
    alerts.length > items.length && h('li', {}, `and ${alerts.length - items.length} more`),
  );
}
