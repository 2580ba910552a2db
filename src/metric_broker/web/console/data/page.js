// The Data page: the history of some series, or of a PromQL expression, as a chart or a table.

import {
  createButton,
  createEmptyState,
  createSegmentedControl,
  describeError,
  Notice,
} from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { Chart } from '../chart/chart.js';
import { getEnclosingRange, getSubrange } from '../chart/range.js';
import { intersectsRange } from '../chart/trace.js';
import { enableZoom } from '../chart/zoom.js';
import { addToDashboard } from '../dashboards/add-dialog.js';
import { buildPageUrl, getPageQuery, pollWhileVisible, withTimeout } from '../navigation.js';
import { createDemoHint, formatSelector, hasTimeAxis } from '../series.js';
import { getTimeZone } from '../time.js';
import { formatCount, formatX } from '../values.js';
import { createOptionsForm, readOptionsForm } from './options.js';
import { Picker } from './picker.js';
import { buildQuery } from './query.js';
import { RangeBar } from './range-bar.js';
import { downloadCsv, MAX_RAW_POINTS, runQuery } from './results.js';
import { ValueTable } from './table.js';
import { FULL_RANGE, getDefaultView, parseViewAddresses, resolveRange, toRangeView } from './view.js';

/** @import { SeriesSummary } from '../../client/index.js' */
/** @import { Choice } from '../../shared/components.js' */
/** @import { XRange } from '../chart/range.js' */
/** @import { ZoomHandler } from '../chart/zoom.js' */
/** @import { PageContext } from '../navigation.js' */
/** @import { Query } from './query.js' */
/** @import { QueryResult } from './results.js' */
/** @import { View } from './view.js' */

/** @typedef {{ series: SeriesSummary[], query: Query }} ExecutedQuery */

/** @type {Choice[]} */
const QUERY_KINDS = [
  ['plot', 'Plot'],
  ['raw', 'Raw'],
  ['resample', 'Resample'],
  ['at', 'At'],
  ['aggregate', 'Aggregate'],
  ['expr', 'PromQL'],
];
/** @type {Choice[]} */
const DISPLAY_MODES = [
  ['chart', 'Chart'],
  ['table', 'Table'],
];
const REFRESH_INTERVAL_MS = 5000;
const REFRESH_TIMEOUT_MS = 60_000;

/** @param {PageContext} context */
export function showDataPage(context) {
  return new DataPage(context).start();
}

class DataPage {
  #context;
  /** @type {View} */
  #view = { ...getPageQuery(), tz: getTimeZone() };
  /** Errors of inputs and downloads, which a refresh must not clear. */
  #inputNotice = new Notice();
  #resultNotice = new Notice();
  #kindControl = h('div');
  #options = h('div');
  #result = h('div', { class: 'result' });
  #table = new ValueTable();
  #request = new AbortController();
  /** @type {Promise<ExecutedQuery | undefined>} settles with the query of the current view */
  #execution = Promise.resolve(undefined);
  /** @type {XRange | undefined} */
  #range;
  /** @type {SeriesSummary[]} */
  #shownSeries = [];
  #shouldRetry = false;
  #chart;
  #picker;
  #rangeBar;

  /** @param {PageContext} context */
  constructor(context) {
    this.#context = context;
    this.#chart = new Chart(context.signal);
    this.#picker = new Picker(
      context.session.api,
      (address) => this.#toggleSeries(address),
      (addresses) => this.#selectSeries(addresses),
    );
    this.#rangeBar = new RangeBar(this.#updateView, this.#zoom, this.#inputNotice);
    enableZoom(this.#chart, this.#zoom);
  }

  /** Renders the page once the series list has loaded, which is retried while it fails or is empty. */
  async start() {
    const { root, signal } = this.#context;
    const placeholder = h('div', { class: 'card', hidden: true }, createDemoHint('No series yet'));
    setChildren(root, this.#resultNotice.element, placeholder);
    let isRendered = false;
    const tryRender = () =>
      this.#resultNotice.run(async () => {
        const listedSeries = await this.#picker.load();
        placeholder.hidden = listedSeries.length > 0;
        if (signal.aborted || !listedSeries.length) return;
        isRendered = true;
        if (this.#view.series === undefined && this.#view.kind !== 'expr')
          this.#view = { ...getDefaultView(listedSeries), ...this.#view };
        history.replaceState(null, '', buildPageUrl('data', this.#view));
        this.#renderLayout();
        await this.#load({ isRefresh: false });
      });
    await tryRender();
    pollWhileVisible(REFRESH_INTERVAL_MS, signal, () => (isRendered ? this.#refresh() : tryRender()));
  }

  #renderLayout() {
    const header = h(
      'header',
      {},
      this.#kindControl,
      h('span', { class: 'push' }),
      createSegmentedControl('Show as', DISPLAY_MODES, this.#view.show ?? 'chart', (show) =>
        this.#updateView({ show }),
      ),
      this.#context.session.hasFlag('W') &&
        createButton('Add to dashboard', () => this.#inputNotice.run(() => this.#addToDashboard())),
      createButton('Download CSV', (event) => this.#download(/** @type {HTMLButtonElement} */ (event.target))),
    );
    const card = h(
      'section',
      { class: 'card query-card' },
      header,
      this.#options,
      this.#inputNotice.element,
      this.#resultNotice.element,
      this.#result,
    );
    this.#renderKindControl();
    this.#renderOptions();
    setChildren(
      this.#context.root,
      h('h1', { class: 'visually-hidden' }, 'Data'),
      this.#picker.element,
      h('div', { class: 'stack' }, this.#rangeBar.element, card),
    );
  }

  #renderKindControl() {
    setChildren(
      this.#kindControl,
      createSegmentedControl('Query', QUERY_KINDS, this.#view.kind ?? 'plot', (kind) => this.#setKind(kind)),
    );
  }

  #renderOptions() {
    setChildren(
      this.#options,
      createOptionsForm(this.#context.session.api, this.#view, () => this.#updateView({}), this.#inputNotice),
    );
  }

  /** @param {string} kind */
  #setKind(kind) {
    /** @type {View} */
    const changes = { kind, interpolation: undefined, max_gap: undefined };
    if (kind === 'expr') {
      if (typeof this.#range?.from === 'number') Object.assign(changes, FULL_RANGE);
      else if (this.#range && !this.#view.last && !this.#view.from)
        Object.assign(changes, toRangeView(this.#range, { isZoomed: true }));
      const [summary] = this.#shownSeries;
      if (!this.#view.expr && summary && hasTimeAxis(summary.address)) {
        changes.expr = summary.metric
          ? formatSelector(summary.labels, summary.metric)
          : formatSelector({ address: summary.address }, 'metric');
      }
    }
    this.#updateView(changes);
  }

  /**
   * Applies `changes` together with whatever has been typed, so that the form and the result agree.
   * @param {View} changes
   */
  #updateView = (changes) => {
    this.#inputNotice.clear();
    const optionsForm = this.#options.querySelector('form');
    const view = { ...this.#view, ...(optionsForm && readOptionsForm(optionsForm)) };
    try {
      if (this.#rangeBar.isEdited && !('from' in changes)) Object.assign(view, this.#rangeBar.read());
      this.#rangeBar.discardEdits();
    } catch (error) {
      this.#inputNotice.showError(error);
    }
    this.#view = { ...view, ...changes };
    const url = buildPageUrl('data', this.#view);
    if (url !== location.pathname + location.search) history.pushState(null, '', url);
    if ('kind' in changes || 'every' in changes) this.#renderOptions();
    this.#load({ isRefresh: false });
  };

  /** @type {ZoomHandler} */
  #zoom = (left, right) => {
    if (!this.#range) return;
    // Updated at once, so that quick key presses add up while the response is pending.
    this.#range = getSubrange(this.#range, left, right);
    this.#updateView(toRangeView(this.#range, { isZoomed: true }));
  };

  /** @param {string} address */
  #toggleSeries(address) {
    const addresses = this.#view.kind === 'expr' ? [] : parseViewAddresses(this.#view, this.#context.session).addresses;
    if (addresses.includes(address)) return this.#selectSeries(addresses.filter((other) => other !== address));
    this.#selectSeries([...addresses.filter((other) => hasTimeAxis(other) === hasTimeAxis(address)), address]);
  }

  /** @param {string[]} addresses */
  #selectSeries(addresses) {
    const changesAxis =
      addresses.length && this.#range && hasTimeAxis(addresses[0]) !== (typeof this.#range.from === 'bigint');
    const leavesExpression = this.#view.kind === 'expr' && addresses.length;
    this.#updateView({
      series: addresses.join(','),
      ...(changesAxis && { ...FULL_RANGE, x: undefined, every: undefined, max_gap: undefined }),
      ...(leavesExpression && { kind: undefined }),
    });
    if (leavesExpression) this.#renderKindControl();
  }

  async #refresh() {
    const isRelative = !this.#view.from && (this.#view.last || this.#view.kind === 'expr');
    if ((isRelative || this.#shouldRetry) && !this.#result.ariaBusy) await this.#load({ isRefresh: true });
  }

  /** @param {{ isRefresh: boolean }} options */
  async #load(options) {
    this.#request.abort();
    this.#request = new AbortController();
    const signal = AbortSignal.any([this.#request.signal, this.#context.signal]);
    this.#result.ariaBusy = options.isRefresh ? null : 'true';
    this.#execution = this.#executeView(options.isRefresh ? withTimeout(signal, REFRESH_TIMEOUT_MS) : signal, options);
    try {
      await this.#execution;
      this.#shouldRetry = false;
    } catch (error) {
      if (signal.aborted) return;
      const { status } = /** @type {{ status?: number }} */ (error);
      this.#shouldRetry = status === 0 || Number(status) >= 500 || error instanceof DOMException;
      // The previous result would be mistaken for that of this view.
      setChildren(this.#result);
      this.#resultNotice.showError(error);
    }
    if (!signal.aborted) this.#result.ariaBusy = null;
  }

  /**
   * @param {AbortSignal} signal
   * @param {{ isRefresh: boolean }} options
   * @returns {Promise<ExecutedQuery | undefined>}
   */
  async #executeView(signal, options) {
    const { session } = this.#context;
    const view = this.#view;
    const isExpression = view.kind === 'expr';
    const { addresses, warnings } = parseViewAddresses(isExpression ? {} : view, session);
    const summaries = await session.api.listAllSeries({ addresses }, { signal });
    signal.throwIfAborted();
    const series = addresses.flatMap((address) => summaries.find((summary) => summary.address === address) ?? []);
    const emptyAddresses = addresses.filter((address) => !series.some((summary) => summary.address === address));
    if (emptyAddresses.length) warnings.push(`${emptyAddresses.join(', ')}: not shown, as there are no points.`);
    this.#shownSeries = series;
    this.#picker.setSelected(series.map(({ address }) => address));
    if (!isExpression && !series.length) {
      return this.#showEmpty(
        warnings,
        'Choose a series',
        'Tick one or more in the list. Series with the same unit share an axis.',
      );
    }

    const range = (this.#range = resolveRange(view, series));
    this.#rangeBar.show(view, range, options);
    if (isExpression && !view.expr)
      return this.#showEmpty([], 'Type an expression', 'Names and labels are completed as you type.');
    if (view.kind === 'aggregate' && view.functions === '') throw new Error('Choose at least one function');
    const query = buildQuery(view, range, Math.max(this.#result.clientWidth, 100));
    if (query.kind === 'aggregate') this.#rangeBar.show(view, /** @type {XRange} */ (query.fields), options);
    const result = await runQuery(session.api, series, query, signal);
    signal.throwIfAborted();
    this.#showResult({ ...result, warnings: [...warnings, ...result.warnings] }, query, range, options);
    return { series, query };
  }

  /**
   * @param {string[]} warnings
   * @param {string} title
   * @param {string | HTMLElement} hint
   */
  #showEmpty(warnings, title, hint) {
    this.#showMessages(warnings, 'warning');
    setChildren(this.#result, createEmptyState(title, hint));
    return undefined;
  }

  /**
   * @param {(string | HTMLElement)[]} messages
   * @param {'warning' | 'info'} severity
   */
  #showMessages(messages, severity) {
    this.#resultNotice.show(
      messages.map((message) => h('p', {}, message)),
      severity,
    );
  }

  /**
   * @param {QueryResult} result
   * @param {Query} query
   * @param {XRange} range
   * @param {{ isRefresh: boolean }} options
   */
  #showResult({ traces, warnings, nextX }, { kind, fields }, range, options) {
    if (kind !== 'at' && !traces.some((trace) => intersectsRange(trace, range))) {
      const showAllButton = createButton('Show all that is stored', () => this.#updateView(FULL_RANGE));
      return this.#showEmpty(
        warnings,
        'No values in this range',
        kind === 'expr' ? 'The expression matches no points here.' : showAllButton,
      );
    }
    const isTable = this.#view.show === 'table';
    const hints = [];
    if (isTable && kind === 'plot')
      hints.push('These are the points that the chart is drawn from. Raw lists them all.');
    if (nextX !== undefined) {
      const remainder = toRangeView({ from: nextX, until: range.until }, { isZoomed: true });
      const text = `Raw shows ${formatCount(MAX_RAW_POINTS)} points of a series at once. More follow from ${formatX(nextX)}. `;
      hints.push(
        h(
          'span',
          {},
          text,
          createButton('Continue from there', () => this.#updateView(remainder), { class: 'small' }),
        ),
      );
    }
    this.#showMessages([...warnings, ...hints], warnings.length ? 'warning' : 'info');

    const { element } = isTable ? this.#table : this.#chart;
    if (!element.isConnected) setChildren(this.#result, element);
    if (isTable) return this.#table.show(traces, options);
    const isOutside = fields.x && (fields.x[0] < range.from || fields.x.at(-1) > range.until);
    if (isOutside) this.#range = getEnclosingRange([range.from, range.until, ...fields.x]);
    this.#chart.show(traces, this.#range ?? range);
  }

  async #addToDashboard() {
    const executed = await this.#execution;
    if (!executed) return this.#inputNotice.show('Choose a series first.', 'info');
    const { series, query } = executed;
    const fields =
      query.kind === 'expr'
        ? { expr: query.fields.expr }
        : { addresses: series.map(({ address }) => address), title: series[0].name };

    const dashboard = await addToDashboard(this.#context.session.api, fields, this.#view.last ?? '1h');
    if (!dashboard) return;
    const link = h(
      'a',
      { href: buildPageUrl(`dashboards/${encodeURIComponent(dashboard.name)}`) },
      dashboard.title || dashboard.name,
    );
    this.#inputNotice.show(h('p', {}, 'Added to ', link, '.'));
  }

  /** @param {HTMLButtonElement} button */
  async #download(button) {
    button.disabled = true;
    await this.#inputNotice.run(async () => {
      const executed = await this.#execution.catch((error) => {
        throw error.name === 'AbortError'
          ? error
          : new Error(`There is nothing to download, as the query failed: ${describeError(error)}`);
      });
      if (!executed) return this.#inputNotice.show('Choose a series first.', 'info');
      await downloadCsv(
        this.#context.session.api,
        executed.series.map(({ address }) => address),
        executed.query,
      );
    });
    button.disabled = false;
  }
}
