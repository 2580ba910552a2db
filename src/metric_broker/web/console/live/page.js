// The Live page: subscribes, publishes, and shows the latest values, their trend and the frames.

import { formatAddress, formatGroup } from '../../client/index.js';
import {
  createButton,
  createEmptyState,
  createForm,
  createInput,
  createSegmentedControl,
  Notice,
} from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { Chart } from '../chart/chart.js';
import { getSeriesColor } from '../chart/trace.js';
import { parseRanges, splitList } from '../group-ranges.js';
import { buildPageUrl, getPageQuery, navigate, pollWhileVisible, withTimeout } from '../navigation.js';
import { hasTimeAxis } from '../series.js';
import { getCurrentTime, MINUTE, parseDuration } from '../time.js';
import { isOutageError, LiveFeed, REQUEST_TIMEOUT_MS } from './feed.js';
import { FrameLog } from './frame-log.js';
import { LatestTable } from './latest-table.js';
import { MetadataCache } from './metadata-cache.js';
import { createPublisherCard } from './publisher.js';
import { ConnectionStatus } from './status.js';
import { Trend } from './trend.js';

/** @import { Choice } from '../../shared/components.js' */
/** @import { PageContext } from '../navigation.js' */
/** @import { LatestPoint } from './feed.js' */

const RENDER_INTERVAL_MS = 250;
const DRAW_INTERVAL_MS = 500;
const POLL_INTERVAL_MS = 3000;
const DEFAULT_CHARTED_COUNT = 5;
const SPANS = ['1m', '5m', '15m', '1h'];
/** @type {Choice[]} */
const ENCODINGS = [
  ['bytes', 'Bytes'],
  ['json', 'JSON'],
];

/** @param {PageContext} context */
export function showLivePage(context) {
  return new LivePage(context).start();
}

/**
 * @param {string} text such as `000C, 0064-00C7, 00DE:4F01`
 * @returns {string[]} Groups and addresses
 */
function parseTargets(text) {
  return splitList(text).flatMap((item) => {
    if (item.includes(':')) return formatAddress(item);
    const [first, last = first] = parseRanges(item)
      .flat()
      .map((group) => parseInt(group, 16));
    if (last < first) throw new Error(`The range ${item} must start with its lower Group`);
    return Array.from({ length: last - first + 1 }, (_, index) => formatGroup(first + index));
  });
}

/** @param {string} text */
const isSelector = (text) => text.includes('{') || /^(?![0-9a-f]{1,5}$)[a-z_]\w*$/i.test(text.trim());

class LivePage {
  #context;
  /** `sub` is a selector or lists Groups and addresses, by default all. `chart` lists addresses. */
  #query = getPageQuery();
  #notice = new Notice();
  #status = new ConnectionStatus();
  #frameLog = new FrameLog();
  #emptyChart = createEmptyState('Nothing is charted', 'Tick a series under Latest values.');
  /** @type {Map<string, LatestPoint> | undefined} the values shown while paused */
  #pausedLatest;
  #isLoaded = false;
  #feed;
  #metadata;
  #table;
  #trend;
  #chart;

  /** @param {PageContext} context */
  constructor(context) {
    const { api } = context.session;
    this.#context = context;
    this.#feed = new LiveFeed(api, this.#query.encoding === 'json' ? 'json' : 'bytes', context.signal);
    this.#metadata = new MetadataCache(api);
    this.#table = new LatestTable(this.#metadata, (address) => this.#toggleCharted(address));
    this.#trend = new Trend(api, 15n * MINUTE);
    this.#chart = new Chart(context.signal);
  }

  async start() {
    const { session, signal } = this.#context;
    this.#renderLayout();
    // The publish form shows the error of its own pub.
    this.#feed.errorListeners.add((error) => error.op?.op.startsWith('pub') || this.#notice.showError(error));
    this.#feed.pointListeners.add((point) => this.#trend.add(point));
    this.#feed.gapListeners.add(() => this.#reloadStored());
    pollWhileVisible(RENDER_INTERVAL_MS, signal, () => this.#render());
    if (!session.hasFlag('S')) return;
    pollWhileVisible(DRAW_INTERVAL_MS, signal, () => this.#drawChart());
    pollWhileVisible(RENDER_INTERVAL_MS, signal, () => this.#feed.state === 'connected' && this.#refreshMetadata());
    pollWhileVisible(
      POLL_INTERVAL_MS,
      signal,
      () => this.#feed.socket.state === 'open' && Promise.all([this.#subscribe(), this.#reloadStored()]),
    );
    await this.#notice.run(() => {
      const addresses = splitList(this.#query.chart ?? '').map(formatAddress);
      this.#setCharted(addresses.filter((address) => hasTimeAxis(address) && session.hasFlag('S', address)));
    });
    await this.#subscribe();
  }

  #renderLayout() {
    const { session, root } = this.#context;
    const canRead = session.hasFlag('S');
    const placeholder = 'All, or 000C, 0064-00C7, or temp{site="A"}';
    const targetsInput = createInput({ value: this.#query.sub, placeholder, 'aria-label': 'Subscribe to' });
    const subscribe = () => {
      const text = targetsInput.value.trim();
      if (!isSelector(text)) parseTargets(text);
      const sub = isSelector(text) ? text : splitList(text).join(',');
      navigate(buildPageUrl('live', { ...this.#query, sub: sub || undefined, chart: undefined }));
    };
    const pauseButton = createButton(
      'Pause',
      () => {
        this.#pausedLatest = this.#pausedLatest ? undefined : new Map(this.#feed.latest);
        pauseButton.ariaPressed = String(Boolean(this.#pausedLatest));
      },
      { 'aria-pressed': 'false' },
    );
    const encodingControl = createSegmentedControl('Encoding', ENCODINGS, this.#feed.socket.encoding, (encoding) => {
      this.#updateQuery({ encoding });
      this.#feed.replaceSocket(encoding === 'json' ? 'json' : 'bytes');
    });
    const spanControl = createSegmentedControl('Span', SPANS, '15m', (span) => {
      this.#trend.span = parseDuration(span) ?? this.#trend.span;
      this.#setCharted(this.#trend.addresses);
    });
    const subscribeForm = createForm(
      { class: 'row subscription' },
      this.#notice,
      subscribe,
      targetsInput,
      h('button', {}, 'Subscribe'),
    );
    this.#emptyChart.hidden = true;
    const trendCard = h(
      'section',
      { class: 'card trend' },
      h('header', {}, h('h2', { class: 'grow' }, 'Trend'), spanControl),
      h('div', { class: 'result' }, this.#chart.element, this.#emptyChart),
    );
    setChildren(
      root,
      h('h1', { class: 'visually-hidden' }, 'Live'),
      h('div', { class: 'row' }, canRead && subscribeForm, encodingControl, pauseButton, this.#status.element),
      this.#notice.element,
      h(
        'div',
        { class: 'columns' },
        h(
          'div',
          { class: 'stack' },
          canRead && this.#table.element,
          session.hasFlag('P') && createPublisherCard(this.#feed),
        ),
        h('div', { class: 'stack' }, canRead && trendCard, this.#frameLog.element),
      ),
    );
  }

  /** @param {Record<string, string>} changes */
  #updateQuery(changes) {
    history.replaceState(null, '', buildPageUrl('live', Object.assign(this.#query, changes)));
  }

  /**
   * Runs a background request. The next poll repeats one that an outage has failed.
   * @param {(signal: AbortSignal) => Promise<unknown>} request
   */
  async #runInBackground(request) {
    try {
      await request(withTimeout(this.#context.signal, REQUEST_TIMEOUT_MS));
    } catch (error) {
      if (!isOutageError(error)) this.#notice.showError(error);
    }
  }

  /** Subscribes to what the page's `sub` matches now, so that new Groups and series appear by themselves. */
  #subscribe() {
    const { sub } = this.#query;
    const { api } = this.#context.session;
    return this.#runInBackground(async (signal) => {
      if (!sub) await this.#feed.subscribe((await api.listGroups({ signal })).groups.map(({ group }) => group));
      else if (!isSelector(sub)) await this.#feed.subscribe(parseTargets(sub));
      else
        await this.#feed.subscribe(
          (await api.series({ select: sub, limit: 1000 }, { signal })).series.map(({ address }) => address),
        );
      this.#isLoaded = true;
    });
  }

  #reloadStored() {
    return this.#runInBackground((signal) =>
      Promise.all([this.#feed.reconcile(this.#table.addresses), this.#trend.reload(signal)]),
    );
  }

  #refreshMetadata() {
    const addresses = [...new Set([...this.#table.addresses, ...this.#trend.addresses])];
    return this.#runInBackground((signal) => this.#metadata.refresh(addresses, signal));
  }

  /** @param {string} address */
  #toggleCharted(address) {
    const { addresses } = this.#trend;
    this.#setCharted(
      addresses.includes(address) ? addresses.filter((other) => other !== address) : [...addresses, address],
    );
    this.#updateQuery({ chart: this.#trend.addresses.join(',') });
  }

  /** @param {string[]} addresses */
  #setCharted(addresses) {
    this.#trend.setAddresses(addresses);
    this.#runInBackground((signal) => this.#trend.reload(signal));
  }

  #render() {
    const { latest, frames, state } = this.#feed;
    this.#status.show(this.#feed);
    if (this.#query.chart === undefined) this.#addActiveSeriesToChart();
    const colors = new Map(this.#trend.addresses.map((address, index) => [address, getSeriesColor(index)]));
    const isConnected = state === 'connected';
    this.#table.show(this.#pausedLatest ?? latest, {
      colors,
      isCurrent: isConnected && !this.#pausedLatest,
      isLoaded: isConnected && this.#isLoaded,
    });
    if (!this.#pausedLatest) this.#frameLog.show(frames);
  }

  #drawChart() {
    if (this.#pausedLatest) return;
    const isConnected = this.#feed.state === 'connected';
    const traces = this.#trend.buildTraces(this.#metadata, this.#feed.confirmedTime);
    this.#emptyChart.hidden = traces.length > 0;
    this.#chart.element.hidden = traces.length === 0;
    this.#chart.show(
      traces.map((trace) => (isConnected ? trace : { ...trace, isStale: true })),
      this.#trend.getRange(),
    );
  }

  #addActiveSeriesToChart() {
    const { addresses, span } = this.#trend;
    const now = getCurrentTime();
    const activeAddresses = this.#table.addresses.filter((address) => {
      const time = (hasTimeAxis(address) && this.#feed.latest.get(address)?.time) || 0n;
      return now - span < time && time < now + span;
    });
    const charted = [...new Set([...addresses, ...activeAddresses])].slice(0, DEFAULT_CHARTED_COUNT);
    if (charted.length > addresses.length) this.#setCharted(charted);
  }
}
