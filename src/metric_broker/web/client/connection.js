// The WebSocket lifecycle: connecting with a fresh token, detecting a dead peer, and reconnecting with backoff.

import { MetricBrokerHttpError, MetricBrokerSocketError } from './errors.js';
import { CLOSE_CODES } from './protocol.js';

/** @import { HttpClient } from './http.js' */

/** @typedef {'connecting' | 'open' | 'reconnecting' | 'closed'} SocketState */
/** @typedef {string | Uint8Array} Frame */
/** @typedef {{ minDelayMs?: number, maxDelayMs?: number }} Backoff */

/**
 * @typedef {object} StateChange
 * @property {SocketState} state
 * @property {MetricBrokerSocketError} [error] why the connection or the attempt ended, unless `close` ended it
 * @property {number} [retryInMs] while reconnecting, the delay before the next attempt
 */

/**
 * @typedef {object} ConnectOptions
 * @property {'json' | 'bytes'} [encoding] defaults to `json`
 * @property {boolean | Backoff} [reconnect] `false` disables reconnecting and sends ops unmodified
 */

const HANDSHAKE_TIMEOUT_MS = 20_000;
const HEAD_INTERVAL_MS = 15_000;
const MAX_MISSED_HEADS = 3;
const SEND_BUFFER_BYTES = 4 * 2 ** 20;
const DRAIN_POLL_MS = 10;

export class Connection {
  /** @type {SocketState} */
  state = 'connecting';
  /** Incremented whenever a WebSocket or connection attempt is discarded, so that its late events are ignored. */
  generation = 0;

  #http;
  #encoding;
  #backoff;
  #callbacks;
  /** @type {WebSocket | undefined} */
  #socket;
  #failureCount = 0;
  #silentIntervals = 0;
  #expectsHeads = false;
  /** @type {ReturnType<typeof setTimeout> | undefined} the retry delay, handshake timeout or silence check */
  #timer;

  /**
   * @param {HttpClient} http
   * @param {ConnectOptions} options
   * @param {{ onFrame: (frame: Frame) => void, onState: (change: StateChange) => void }} callbacks
   */
  constructor(http, { encoding = 'json', reconnect = true }, callbacks) {
    this.#http = http;
    this.#encoding = encoding;
    this.#backoff = reconnect === true ? {} : reconnect;
    this.#callbacks = callbacks;
    this.#connect();
  }

  /** @param {Frame} frame */
  send(frame) {
    this.#socket?.send(/** @type {string | Uint8Array<ArrayBuffer>} */ (frame));
  }

  /** Resolves once at most SEND_BUFFER_BYTES are buffered, which applies back-pressure to the publisher. */
  async waitForDrain() {
    while ((this.#socket?.bufferedAmount ?? 0) > SEND_BUFFER_BYTES) {
      await new Promise((resolve) => setTimeout(resolve, DRAIN_POLL_MS));
    }
  }

  /** Enables the silence check: after a replay the broker sends `head` when idle, so silence means a dead peer. */
  expectHeads() {
    this.#expectsHeads = true;
  }

  /** @param {MetricBrokerSocketError} error */
  handleFailure(error) {
    const isFinal = error.code === 'unauthorized' || error.code === 'forbidden';
    this.#discardSocket();
    // A failed first attempt usually means a wrong URL, which retries would hide.
    if (!this.#backoff || isFinal || this.state === 'connecting') return this.#setState({ state: 'closed', error });

    const { minDelayMs = 250, maxDelayMs = 15_000 } = this.#backoff;
    const ceilingMs = Math.min(maxDelayMs, minDelayMs * 2 ** Math.min(this.#failureCount++, 30));
    // The jitter keeps the clients of a restarted broker from all coming back at once.
    const retryInMs = Math.round(ceilingMs * (0.5 + Math.random() / 2));
    this.#timer = setTimeout(() => this.#connect(), retryInMs);
    this.#setState({ state: 'reconnecting', error, retryInMs });
  }

  /** @returns {Promise<void>} resolves once the send buffer is flushed and the WebSocket is closed */
  async close() {
    if (this.state === 'closed') return;
    const open = this.state === 'open' ? this.#socket : undefined;
    const closed = open && waitForClose(open);
    this.#discardSocket();
    this.#setState({ state: 'closed' });
    await closed;
  }

  async #connect() {
    const { generation } = this;
    const onTimeout = () =>
      this.handleFailure(this.#createConnectError(`no response within ${HANDSHAKE_TIMEOUT_MS / 1000} s`));
    this.#timer = setTimeout(onTimeout, HANDSHAKE_TIMEOUT_MS);
    try {
      const token = await this.#http.getCredential();
      if (generation === this.generation) this.#open(token);
    } catch (cause) {
      if (generation === this.generation) this.handleFailure(this.#toSocketError(cause));
    }
  }

  /** @param {string} token */
  #open(token) {
    const path = `/metric/connect/${this.#encoding}?token=${encodeURIComponent(token)}`;
    const socket = new WebSocket(this.#http.url.replace(/^http/, 'ws') + path);
    socket.binaryType = 'arraybuffer';
    this.#socket = socket;

    /** @type {(type: string, handle: (event: any) => void) => void} */
    const on = (type, handle) => socket.addEventListener(type, (event) => this.#socket === socket && handle(event));
    on('open', () => this.#handleOpen());
    on('message', ({ data }) => {
      this.#silentIntervals = 0;
      this.#callbacks.onFrame(typeof data === 'string' ? data : new Uint8Array(data));
    });
    on('close', ({ code, reason }) =>
      this.state === 'open' ? this.#handleClose(code, reason) : this.#handleHandshakeFailure(),
    );
    // Node's own WebSocket reports a failed handshake by this event alone.
    on('error', () => this.state !== 'open' && this.#handleHandshakeFailure());
  }

  #handleOpen() {
    clearTimeout(this.#timer);
    this.#failureCount = 0;
    this.#silentIntervals = 0;
    this.#expectsHeads = false;
    this.#timer = setInterval(() => this.#checkSilence(), HEAD_INTERVAL_MS);
    this.#setState({ state: 'open' });
  }

  /** Counts intervals instead of elapsed time, so that a suspended process does not report a silent broker. */
  #checkSilence() {
    if (this.#expectsHeads && ++this.#silentIntervals >= MAX_MISSED_HEADS) {
      this.handleFailure(
        new MetricBrokerSocketError('closed', 'The connection was lost: the broker sent nothing for 45 s'),
      );
    }
  }

  /**
   * @param {number} closeCode
   * @param {string} reason
   */
  #handleClose(closeCode, reason) {
    const message = `The connection closed with ${closeCode}: ${reason || CLOSE_CODES[closeCode] || 'no reason given'}`;
    this.handleFailure(new MetricBrokerSocketError('closed', message, { closeCode }));
  }

  /** The WebSocket API hides a failed handshake's HTTP status, so `GET /me` checks the credential. */
  async #handleHandshakeFailure() {
    const { generation } = this;
    this.#socket = undefined;
    const error = await this.#http
      .requestJson('GET', '/me', { signal: AbortSignal.timeout(HANDSHAKE_TIMEOUT_MS) })
      .then(
        ({ admin, claims }) =>
          admin === false && claims?.length === 0
            ? new MetricBrokerSocketError('forbidden', 'The credential has no claim on any Group')
            : this.#createConnectError('the WebSocket handshake failed'),
        (cause) => this.#toSocketError(cause),
      );
    if (generation === this.generation) this.handleFailure(error);
  }

  /** @param {unknown} cause what a REST call or the token function threw */
  #toSocketError(cause) {
    if (cause instanceof MetricBrokerHttpError && (cause.code === 'unauthorized' || cause.code === 'forbidden')) {
      return new MetricBrokerSocketError(cause.code, cause.message, { cause });
    }
    return this.#createConnectError(cause instanceof Error ? cause.message : String(cause), { cause });
  }

  /**
   * @param {string} reason
   * @param {{ cause?: unknown }} [details]
   */
  #createConnectError(reason, details) {
    return new MetricBrokerSocketError('closed', `Cannot connect to ${this.#http.url}: ${reason}`, details);
  }

  #discardSocket() {
    const socket = this.#socket;
    this.generation++;
    this.#socket = undefined;
    clearTimeout(this.#timer);
    socket?.close(1000);
  }

  /** @param {StateChange} change */
  #setState(change) {
    this.state = change.state;
    this.#callbacks.onState(change);
  }
}

/**
 * Waits at most HANDSHAKE_TIMEOUT_MS, because a dead peer never completes the closing handshake.
 * @param {WebSocket} socket
 */
function waitForClose(socket) {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, HANDSHAKE_TIMEOUT_MS);
    socket.addEventListener('close', () => resolve(clearTimeout(timer)));
  });
}
