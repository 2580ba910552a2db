// Loads what one tile shows. Stored series then follow the dashboard's socket; an expression is polled.

import { describeMissingAlerts } from '../alerts/coverage.js';
import { createExpressionTraces } from '../chart/trace.js';
import { buildExpressionSteps } from '../expression.js';
import { Trend } from '../live/trend.js';
import { getDtype, hasTimeAxis } from '../series.js';
import { getCurrentTime, MINUTE, parseDuration } from '../time.js';

/** @import { Alert, Tile, ValueType } from '../../client/index.js' */
/** @import { Trace } from '../chart/trace.js' */
/** @import { LiveFeed } from '../live/feed.js' */
/** @import { MetadataCache } from '../live/metadata-cache.js' */
/** @import { Session } from '../session.js' */
/** @import { Y } from '../values.js' */

/** @typedef {{ session: Session, feed: LiveFeed, metadata: MetadataCache, span: bigint }} DashboardContext */
/** @typedef {{ label: string, unit: string, value: Y, yType?: ValueType, time?: bigint, isStale: boolean }} Reading */

const MAX_SERIES = { chart: 50, timeline: 20, value: 24, table: 200, alerts: 0 };
/** A polled result counts as stale once it has missed several polls. */
const MAX_RESULT_AGE = MINUTE;

export class TileSource {
  /** @type {string[]} */
  addresses = [];
  /** @type {Alert[]} */
  alerts = [];
  alertRuleCount = 0;
  /** Why `alerts` may be incomplete, if it may. */
  alertWarning = '';
  /** Whether more series match than are shown. */
  isTruncated = false;
  /** @type {bigint | undefined} when the last successful load started */
  loadTime;
  /** @type {Trace[]} */
  #expressionTraces = [];
  #context;

  /**
   * @param {Tile} tile with its variables substituted
   * @param {DashboardContext} context
   */
  constructor(tile, context) {
    this.tile = tile;
    this.#context = context;
    this.trend = new Trend(context.session.api, context.span);
    this.hasHistory = tile.type === 'chart' || tile.type === 'timeline';
  }

  /** @param {AbortSignal} signal */
  async load(signal) {
    const startTime = getCurrentTime();
    if (this.tile.type === 'alerts') await this.#loadAlerts(signal);
    else if (this.tile.expr) await this.#loadExpression(this.tile.expr, signal);
    else await this.#loadSeries(signal);
    this.loadTime = startTime;
  }

  /** @param {AbortSignal} signal */
  async #loadAlerts(signal) {
    const { api } = this.#context.session;
    const [page, { rules }] = await Promise.all([api.alerts.list({}, { signal }), api.rules.list({ signal })]);
    this.alerts = page.alerts;
    this.alertWarning = describeMissingAlerts(page, rules);
    this.alertRuleCount = rules.filter(({ kind }) => kind === 'alert').length;
  }

  /**
   * @param {string} expr
   * @param {AbortSignal} signal
   */
  async #loadExpression(expr, signal) {
    const range = { from: this.trend.getRange().from, until: getCurrentTime() };
    const steps = this.hasHistory ? buildExpressionSteps(range) : undefined;
    const { series } = await this.#context.session.api.expr({ expr, ...steps }, { signal });
    const limit = MAX_SERIES[this.tile.type];
    this.isTruncated = series.length > limit;
    this.#expressionTraces = createExpressionTraces(series.slice(0, limit), parseDuration(steps?.every ?? '') ?? 0n);
  }

  /** @param {AbortSignal} signal */
  async #loadSeries(signal) {
    const { session, feed, metadata } = this.#context;
    const limit = MAX_SERIES[this.tile.type];
    const listed = this.tile.addresses?.filter((address) => session.hasFlag('S', address));
    const addresses = listed?.slice(0, limit);
    const selection = addresses ? { addresses } : { select: this.tile.select ?? '' };
    const { series, next } =
      addresses?.length === 0
        ? { series: [], next: null }
        : await session.api.series({ ...selection, limit }, { signal });
    metadata.add(series);
    const matches = series.map(({ address }) => address);
    this.isTruncated = Boolean(next) || (listed?.length ?? 0) > limit;
    this.addresses = addresses?.filter((address) => matches.includes(address)) ?? matches;
    feed.subscribe(this.addresses);
    if (!this.hasHistory) return;
    this.trend.setAddresses(this.addresses.filter(hasTimeAxis));
    await this.trend.reload(signal);
  }

  /** Whether the broker has confirmed what the tile shows recently. */
  get isCurrent() {
    const isPolled = this.tile.type === 'alerts' || this.tile.expr;
    const isOutdated = isPolled && getCurrentTime() - (this.loadTime ?? 0n) > MAX_RESULT_AGE;
    return !isOutdated && ['connected', 'connecting'].includes(this.#context.feed.state);
  }

  /** @returns {Trace[]} */
  getTraces() {
    const { feed, metadata } = this.#context;
    const { expr, unit, stale_after } = this.tile;
    const traces = expr ? this.#expressionTraces : this.trend.buildTraces(metadata, feed.confirmedTime);
    return traces.map((trace) => {
      const lastTime = BigInt(trace.x.at(-1) ?? 0n);
      const hasEnded = trace.address
        ? metadata.isStale(trace.address, lastTime, stale_after)
        : (this.loadTime ?? 0n) - lastTime > (trace.maxGap ?? 0);
      return { ...trace, unit: trace.isDiscrete ? '' : unit || trace.unit, isStale: hasEnded || !this.isCurrent };
    });
  }

  /** @returns {Reading[]} */
  getReadings() {
    const { feed, metadata } = this.#context;
    const { expr, unit, stale_after } = this.tile;
    if (expr) {
      return this.#expressionTraces.map(({ label, y }) => ({
        label,
        unit: unit ?? '',
        value: y.at(-1) ?? null,
        time: this.loadTime,
        isStale: !this.isCurrent,
      }));
    }
    return this.addresses.flatMap((address) => {
      const latest = feed.latest.get(address);
      const tag = metadata.tags.get(address);
      if (!latest) return [];
      return {
        label: tag?.name || address,
        unit: unit || tag?.unit || '',
        value: metadata.getDisplayValue(address, latest.point.y),
        yType: getDtype(address).y,
        time: latest.time,
        isStale: !this.isCurrent || metadata.isStale(address, latest.time, stale_after),
      };
    });
  }
}
