// The recent points of some series: their stored history, extended by the points that arrive.

import { pointsOf } from '../../client/index.js';
import { createTrace, getSeriesColor } from '../chart/trace.js';
import { getCurrentTime } from '../time.js';
import { DownsampledBuffer } from './downsampled-buffer.js';

/** @import { Measurement, MetricApi } from '../../client/index.js' */
/** @import { MetadataCache } from './metadata-cache.js' */

const HISTORY_COLUMNS = 400;

export class Trend {
  /** @type {Map<string, DownsampledBuffer>} */
  #buffers = new Map();
  /** @type {Map<string, DownsampledBuffer> | undefined} being filled by `reload` */
  #nextBuffers;
  #api;

  /**
   * @param {MetricApi} api
   * @param {bigint} span takes effect on the buffers at the next `reload`
   */
  constructor(api, span) {
    this.#api = api;
    this.span = span;
  }

  get addresses() {
    return [...this.#buffers.keys()];
  }

  /** @param {string[]} addresses of series over time. New ones get their history at the next `reload` */
  setAddresses(addresses) {
    this.#buffers = new Map(addresses.map((address) => [address, this.#buffers.get(address) ?? this.#createBuffer()]));
  }

  #createBuffer() {
    return new DownsampledBuffer(getCurrentTime() - this.span, this.span);
  }

  /** @param {Pick<Measurement, 'address' | 'x' | 'y'>} point */
  add({ address, x, y }) {
    const point = { x: /** @type {bigint} */ (x), y };
    this.#buffers.get(address)?.add(point);
    this.#nextBuffers?.get(address)?.add(point);
  }

  /**
   * Rebuilds the buffers from the stored points, which drops those that were purged or replaced. On failure they stay.
   * @param {AbortSignal} signal
   */
  async reload(signal) {
    const { addresses } = this;
    if (!addresses.length) return;
    const buffers = (this.#nextBuffers = new Map(addresses.map((address) => [address, this.#createBuffer()])));
    try {
      const response = await this.#api.plot({ addresses, ...this.getRange(), width: HISTORY_COLUMNS }, { signal });
      if (this.#nextBuffers !== buffers) return;
      for (const { address, x, y } of pointsOf(response))
        buffers.get(address)?.add({ x: /** @type {bigint} */ (x), y });
      for (const [address, buffer] of this.#buffers) this.#buffers.set(address, buffers.get(address) ?? buffer);
    } finally {
      if (this.#nextBuffers === buffers) this.#nextBuffers = undefined;
    }
  }

  /** The range extends a little past now, for a publisher whose clock is ahead of the browser's. */
  getRange() {
    const now = getCurrentTime();
    return { from: now > this.span ? now - this.span : 0n, until: now + this.span / 100n };
  }

  /**
   * @param {MetadataCache} metadata
   * @param {bigint} confirmedTime a held value is drawn only up to here
   */
  buildTraces(metadata, confirmedTime) {
    const { from, until } = this.getRange();
    return [...this.#buffers].map(([address, buffer], index) => {
      const points = buffer.getPointsFrom(from).filter(({ x }) => x <= until);
      const ys = points.map(({ y }) => metadata.getDisplayValue(address, y));
      const trace = createTrace(
        metadata.tags.get(address) ?? { address },
        getSeriesColor(index),
        points.map(({ x }) => x),
        ys,
      );
      return {
        ...trace,
        holdsUntil: trace.holdsUntil && confirmedTime,
        isStale: metadata.isStale(address, points.at(-1)?.x),
      };
    });
  }
}
