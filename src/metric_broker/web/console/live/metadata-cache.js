// Names, units and state texts of live series, which the socket does not carry.

import { isDiscrete } from '../series.js';
import { getCurrentTime, MINUTE, parseDuration } from '../time.js';

/** @import { MetricApi, SeriesSummary } from '../../client/index.js' */
/** @import { Y } from '../values.js' */

/** Settings may change, and a first point may arrive before its Tag's name is set. */
const MAX_AGE_MS = 15_000;
const MISSING_TEXT_RETRY_MS = 2000;
const DEFAULT_STALE_AFTER = 5n * MINUTE;

export class MetadataCache {
  /** @type {Map<string, SeriesSummary>} */
  tags = new Map();
  /** @type {Map<string, number>} */
  #fetchTimes = new Map();
  /** @type {Map<string, { items: Record<string, string>, fetchTime: number }>} */
  #discriminations = new Map();
  /** @type {Set<string>} the discriminations to fetch at the next refresh */
  #outdatedNames = new Set();
  #api;

  /** @param {MetricApi} api */
  constructor(api) {
    this.#api = api;
  }

  /** @param {SeriesSummary[]} series */
  add(series) {
    for (const summary of series) {
      this.tags.set(summary.address, summary);
      this.#fetchTimes.set(summary.address, Date.now());
    }
  }

  /**
   * Fetches what is missing or outdated.
   * @param {string[]} addresses
   * @param {AbortSignal} signal
   */
  async refresh(addresses, signal) {
    const outdated = addresses.filter((address) => Date.now() - (this.#fetchTimes.get(address) ?? 0) > MAX_AGE_MS);
    this.add(await this.#api.listAllSeries({ addresses: outdated }, { signal }));
    for (const address of outdated) this.#fetchTimes.set(address, Date.now());
    for (const name of this.#outdatedNames) {
      const { items } = await this.#api
        .getDiscrimination(name, { signal })
        .catch(() => this.#discriminations.get(name) ?? { items: {} });
      this.#discriminations.set(name, { items, fetchTime: Date.now() });
      this.#outdatedNames.delete(name);
    }
  }

  /**
   * Returns a state's text, or else `y` itself.
   * @param {string} address
   * @param {Y} y
   */
  getDisplayValue(address, y) {
    const name = this.tags.get(address)?.discrimination;
    if (typeof y === 'string' || !name || !isDiscrete(address)) return y;
    const cached = this.#discriminations.get(name);
    const text = cached?.items[String(y)];
    if (Date.now() - (cached?.fetchTime ?? 0) > (text === undefined ? MISSING_TEXT_RETRY_MS : MAX_AGE_MS)) {
      this.#outdatedNames.add(name);
    }
    return text ?? y;
  }

  /**
   * Whether a point is too old, or too far ahead, to count as the present value.
   * @param {string} address
   * @param {bigint | undefined} time
   * @param {string | null} [staleAfter] defaults to the Tag's `max_gap`, or five minutes
   */
  isStale(address, time, staleAfter) {
    const maxAge = parseDuration(String(staleAfter ?? this.tags.get(address)?.max_gap)) ?? DEFAULT_STALE_AFTER;
    const now = getCurrentTime();
    return time === undefined || now - time > maxAge || time - now > DEFAULT_STALE_AFTER;
  }
}
