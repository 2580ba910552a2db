// A socket's subscriptions and latest points, for the Live page and dashboards. It renders nothing itself.

import { MAX_OPS, pointsOf } from '../../client/index.js';
import { Listeners } from '../../client/listeners.js';
import { withTimeout } from '../navigation.js';
import { DAY, getCurrentTime, SECOND } from '../time.js';

/** @import { FrameEvent, Measurement, MetricApi, MetricBrokerSocket } from '../../client/index.js' */
/** @import { MetricBrokerSocketError, OpInput } from '../../client/index.js' */

/** @typedef {{ point: Measurement, time?: bigint }} LatestPoint `time` is its x, or for a float x when it was published */
/** @typedef {FrameEvent & { time: bigint }} LoggedFrame */
/** @typedef {'connecting' | 'connected' | 'reconnecting' | 'unresponsive' | 'closed'} FeedState */

const MAX_LOGGED_FRAMES = 40;
const RETRY_DELAY_MS = 2000;
export const REQUEST_TIMEOUT_MS = 10_000;
/** With polls a few seconds apart, this long without any response means that the broker hangs. */
const MAX_SILENCE = 12n * SECOND;

export class LiveFeed {
  /** @type {Map<string, LatestPoint>} */
  latest = new Map();
  /** @type {LoggedFrame[]} oldest first */
  frames = [];
  /** The number of measurements published while subscribed. */
  receivedCount = 0;
  /** @type {Listeners<Measurement>} */
  pointListeners = new Listeners();
  /** @type {Listeners<MetricBrokerSocketError>} */
  errorListeners = new Listeners();
  /** @type {Listeners<void>} called when measurements may have been missed */
  gapListeners = new Listeners();
  /** @type {Set<string>} */
  #targets = new Set();
  #lastContactTime = getCurrentTime();
  /** @type {bigint | undefined} when the oldest poll without a response started */
  #pendingPollTime;
  #isReplaying = false;
  #isRetrying = false;
  #api;
  #signal;

  /**
   * @param {MetricApi} api
   * @param {'json' | 'bytes'} encoding
   * @param {AbortSignal} signal closes the socket
   */
  constructor(api, encoding, signal) {
    this.#api = api;
    this.#signal = signal;
    this.socket = this.#connect(encoding);
    signal.addEventListener('abort', () => this.socket.close());
  }

  /** @returns {FeedState} */
  get state() {
    const { state } = this.socket;
    if (state === 'open') return this.#isUnresponsive ? 'unresponsive' : 'connected';
    return this.#isRetrying ? 'reconnecting' : state;
  }

  get #isUnresponsive() {
    return (
      this.#pendingPollTime !== undefined &&
      getCurrentTime() - this.#lastContactTime > MAX_SILENCE &&
      getCurrentTime() - this.#pendingPollTime > 3n * SECOND
    );
  }

  /** The time up to which the latest points are known to be current. */
  get confirmedTime() {
    return this.state === 'connected' ? getCurrentTime() : this.#lastContactTime;
  }

  /**
   * Replaces the socket, and subscribes again. The latest points stay.
   * @param {'json' | 'bytes'} encoding
   */
  replaceSocket(encoding) {
    if (this.#signal.aborted) return;
    const previousSocket = this.socket;
    const targets = [...this.#targets];
    this.#isRetrying = previousSocket.state !== 'open';
    this.socket = this.#connect(encoding);
    previousSocket.close();
    this.#targets.clear();
    this.subscribe(targets);
  }

  /**
   * @param {'json' | 'bytes'} encoding
   * @returns {MetricBrokerSocket}
   */
  #connect(encoding) {
    const socket = this.#api.connect({ encoding, reconnect: { maxDelayMs: 5000 } });
    socket.onState(({ state, error }) => {
      if (socket !== this.socket) return;
      // The client gives up if its first attempt fails, but here the URL is known to be right.
      const shouldRetry = state === 'closed' && error?.code === 'closed';
      if (shouldRetry) setTimeout(() => socket === this.socket && this.replaceSocket(encoding), RETRY_DELAY_MS);
      if (state === 'open' && this.#isRetrying) this.gapListeners.emit();
      if (state === 'open') this.#lastContactTime = getCurrentTime();
      if (state === 'reconnecting') this.#isReplaying = true;
      this.#isRetrying = shouldRetry;
    });
    socket.onError((error) => error.code === 'closed' || this.errorListeners.emit(error));
    socket.onReplayDone(() => (this.#isReplaying = false));
    socket.onReplayLost(() => {
      this.#isReplaying = false;
      this.gapListeners.emit();
    });
    socket.onMeas((point) => {
      const isPublication = point.kind !== 'initial';
      if (isPublication) this.receivedCount++;
      this.#updateLatest(point, isPublication);
      this.pointListeners.emit(point);
    });
    socket.onFrame((frame) => {
      const time = getCurrentTime();
      if (frame.direction === 'received') this.#lastContactTime = time;
      if (this.frames.push({ ...frame, time }) > MAX_LOGGED_FRAMES) this.frames.shift();
    });
    return socket;
  }

  /**
   * Subscribes to the targets that are new. Failures go to `errorListeners`, and a lost connection is retried.
   * @param {string[]} targets Groups and addresses
   */
  async subscribe(targets) {
    const newTargets = [...new Set(targets)].filter((target) => !this.#targets.has(target));
    for (const target of newTargets) this.#targets.add(target);
    /** @type {OpInput[]} */
    const ops = newTargets.map((target) => ({
      ...(target.includes(':') ? { op: 'sub', address: target } : { op: 'sub-group', group: target }),
      since: 'latest',
      ack: true,
    }));
    const { socket } = this;
    try {
      for (let start = 0; start < ops.length; start += MAX_OPS) await socket.send(ops.slice(start, start + MAX_OPS));
    } catch (error) {
      if (socket.state !== 'closed') throw error;
    }
  }

  /**
   * Replaces latest points with the stored ones. The broker sends no notice of a purge, so this is polled.
   * @param {string[]} addresses
   */
  async reconcile(addresses) {
    const before = new Map(addresses.map((address) => [address, this.latest.get(address)]));
    const signal = withTimeout(this.#signal, REQUEST_TIMEOUT_MS);
    this.#pendingPollTime ??= getCurrentTime();
    const snapshot = await this.#api.snapshot({ addresses }, { signal });
    this.#pendingPollTime = undefined;
    if (this.socket.state === 'open') this.#lastContactTime = getCurrentTime();
    const storedPoints = new Map(pointsOf(snapshot).map((point) => [point.address, point]));
    for (const [address, previous] of before) {
      const stored = /** @type {Measurement | undefined} */ (storedPoints.get(address));
      // With a float x the snapshot has the greatest x, which need not be the last one published.
      if (stored && typeof previous?.point.x === 'number' && (await this.#isStored(previous.point, signal))) continue;
      if (this.latest.get(address) !== previous) continue;
      this.latest.delete(address);
      if (stored) this.#updateLatest(stored, false);
    }
  }

  /**
   * @param {Measurement} point
   * @param {AbortSignal} signal
   */
  async #isStored({ address, x }, signal) {
    const { series } = await this.#api.raw({ addresses: [address], from: x, limit: 1 }, { signal });
    return series[0]?.x[0] === x;
  }

  /**
   * @param {Measurement} point
   * @param {boolean} isPublication false for a stored point that starts a subscription
   */
  #updateLatest(point, isPublication) {
    const { address, x } = point;
    const previous = this.latest.get(address);
    if (typeof x === 'number') {
      // A replayed point was published at an unknown time during the outage.
      const time = isPublication && !this.#isReplaying ? this.#lastContactTime : undefined;
      if (isPublication || !previous) this.latest.set(address, { point, time });
      return;
    }
    // As on the broker, a point over a day ahead counts only if the series has no other.
    const horizon = this.#lastContactTime + DAY;
    const previousX = previous?.point.x ?? x;
    const isNewer = x > horizon === previousX > horizon ? x >= previousX : x <= horizon;
    if (isNewer) this.latest.set(address, { point, time: x });
  }
}

/**
 * Whether an error only says that the broker is unreachable, which the feed's state already shows.
 * @param {any} error
 */
export function isOutageError(error) {
  return error instanceof DOMException || error?.code === 'unreachable' || error?.status === 503;
}
