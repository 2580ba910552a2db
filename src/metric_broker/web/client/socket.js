import { formatAddress } from './addresses.js';
import { decodeFrame, writeFrame } from './bytes.js';
import { Connection } from './connection.js';
import { MetricBrokerSocketError } from './errors.js';
import { PendingRequests } from './pending-requests.js';
import { HttpClient } from './http.js';
import { decodeJsonFrame, writeJsonFrame } from './json.js';
import { Listeners } from './listeners.js';
import { MAX_OPS } from './protocol.js';
import { listAllSeries } from './requests.js';
import { getLayout, prepareOps, preparePubs, toMeasurement } from './ops.js';
import { createValueError } from './validation.js';
import { isReply } from './replies.js';
import { Subscriptions } from './subscriptions.js';

/** @import { AddressInput, GroupInput } from './addresses.js' */
/** @import { ConnectOptions, Frame, SocketState, StateChange } from './connection.js' */
/** @import { OpResult } from './pending-requests.js' */
/** @import { Endpoint } from './http.js' */
/** @import { Measurement, Op, OpInput, PointColumns, PointInput } from './ops.js' */
/** @import { SelectionFilter, SelectionShorthand, SeriesSummary } from './rest-types.js' */
/** @import { ReplayEnd } from './subscriptions.js' */

/** @typedef {{ ack?: boolean }} AckOption with `ack` the call resolves on the broker's `:ok`, else once it is sent */
/** @typedef {AckOption & { since?: bigint | string }} SubOptions `since` is a `seq`, `'latest'` or `'now'` */
/** @typedef {{ direction: 'sent' | 'received', data: Frame }} FrameEvent */

const MAX_MESSAGES_IN_FLIGHT = 256;

/** Publishes and subscribes over one WebSocket. After a disconnect it reconnects and resumes its subscriptions. */
export class MetricBrokerSocket {
  /** @type {Listeners<Measurement>} */
  #measListeners = new Listeners();
  /** @type {Listeners<MetricBrokerSocketError>} */
  #errorListeners = new Listeners();
  /** @type {Listeners<StateChange>} */
  #stateListeners = new Listeners();
  /** @type {Listeners<FrameEvent>} */
  #frameListeners = new Listeners();
  /** @type {Listeners<ReplayEnd>} */
  #replayDoneListeners = new Listeners();
  /** @type {Listeners<ReplayEnd>} */
  #replayLostListeners = new Listeners();
  #subscriptions = new Subscriptions();
  #encode;
  #requests;
  #http;
  #connection;

  /** @param {Endpoint & ConnectOptions} options */
  constructor(options) {
    const { encoding = 'json', reconnect } = options;
    if (encoding !== 'json' && encoding !== 'bytes')
      throw createValueError('encoding', 'be "json" or "bytes"', encoding);
    /** @readonly */
    this.encoding = encoding;

    this.#encode = encoding === 'bytes' ? writeFrame : writeJsonFrame;
    const resumed = reconnect === false ? undefined : this.#subscriptions;
    this.#requests = new PendingRequests((ops, frame) => this.sendFrame(frame ?? this.#encode(ops)), resumed);
    this.#http = new HttpClient(options);
    this.#connection = new Connection(this.#http, options, {
      onFrame: (frame) => this.#receive(frame),
      onState: (change) => this.#changeState(change),
    });

    /**
     * Resolves when the first connection is open, and rejects if that attempt fails.
     * @readonly
     * @type {Promise<void>}
     */
    this.ready = new Promise((resolve, reject) => {
      const stop = this.onState(({ state, error }) => {
        stop();
        if (state === 'open') resolve();
        else reject(error ?? createClosedError());
      });
    });
    // Awaiting `ready` is optional: the same failure reaches onError and every waiting op.
    this.ready.catch(() => {});
  }

  /** @returns {SocketState} */
  get state() {
    return this.#connection.state;
  }

  /**
   * The `seq` up to which every subscription has been delivered. Pass it as `since` to resume on a new socket.
   * @returns {bigint | undefined}
   */
  get cursor() {
    return this.#subscriptions.cursor;
  }

  /**
   * Like every `on…` method, it returns a function that removes the listener.
   * @param {(measurement: Measurement) => void} listener
   */
  onMeas(listener) {
    return this.#measListeners.add(listener);
  }

  /**
   * Reports every rejected op, with or without an ack, and a failure that closes the socket permanently.
   * @param {(error: MetricBrokerSocketError) => void} listener
   */
  onError(listener) {
    return this.#errorListeners.add(listener);
  }

  /**
   * Reports every change of `state`, and every failed attempt to reconnect.
   * @param {(change: StateChange) => void} listener
   */
  onState(listener) {
    return this.#stateListeners.add(listener);
  }

  /**
   * Reports every sent and received frame, unmodified.
   * @param {(frame: FrameEvent) => void} listener
   */
  onFrame(listener) {
    return this.#frameListeners.add(listener);
  }

  /**
   * The subscriptions of one message have caught up, and are live.
   * @param {(end: ReplayEnd) => void} listener
   */
  onReplayDone(listener) {
    return this.#replayDoneListeners.add(listener);
  }

  /**
   * Measurements may have been missed. The subscriptions are live all the same: reload from `snapshot` or `raw`.
   * Without such a listener, `onError` receives an error with the code `replay_lost`.
   * @param {(end: ReplayEnd) => void} listener
   */
  onReplayLost(listener) {
    return this.#replayLostListeners.add(listener);
  }

  /**
   * Publishes one point. With `ack`, it resolves to the stored point.
   * @template {boolean} [Ack=false]
   * @param {PointInput} point
   * @param {{ ack?: Ack }} [options]
   * @returns {Promise<Ack extends true ? Measurement : undefined>}
   */
  async pub({ address, group, tag, x, y }, { ack } = {}) {
    const reply = await this.#sendOne({ op: 'pub', address, group, tag, x, y, ack });
    return /** @type {any} */ (reply && toMeasurement(reply));
  }

  /**
   * Publishes any number of points of one series, with several messages in flight. It resolves once all are stored.
   * On an error, some of the other points may be stored.
   * @param {PointColumns} columns
   */
  async pubArrays({ address, x, y }) {
    if (x && x.length !== y.length) throw createValueError('x', `have the length of y (${y.length})`, x.length);
    const columns = { address: formatAddress(address), x, y };
    /** @type {Promise<void>[]} */
    const inFlight = [];
    for (let start = 0; start < y.length; start += MAX_OPS) {
      const ops = preparePubs(columns, start, Math.min(start + MAX_OPS, y.length));
      // Keeping every op until its reply would cost more than encoding it.
      const sending = this.#sendAllOrThrow(ops.slice(-1), this.#encode(ops));
      // It is awaited later, and must not count as unhandled until then.
      sending.catch(() => {});
      if (inFlight.push(sending) >= MAX_MESSAGES_IN_FLIGHT) await inFlight.shift();
    }
    await Promise.all(inFlight);
  }

  /**
   * @param {Op[]} ops
   * @param {Frame} [frame]
   */
  async #sendAllOrThrow(ops, frame) {
    const failure = (await this.#requests.send(ops, this.state, frame)).find((result) => result.status === 'error');
    if (failure) throw failure.error;
  }

  /**
   * @param {AddressInput} address
   * @param {SubOptions} [options]
   */
  async sub(address, { ack, since } = {}) {
    await this.#sendOne({ op: 'sub', address, ack, since });
  }

  /**
   * @param {GroupInput} group
   * @param {SubOptions} [options]
   */
  async subGroup(group, { ack, since } = {}) {
    await this.#sendOne({ op: 'sub-group', group, ack, since });
  }

  /**
   * Subscribes to the series that a selection matches now, and waits for the acks. Later series are not added.
   * @param {SelectionFilter | SelectionShorthand} selection
   * @param {Pick<SubOptions, 'since'>} [options]
   * @returns {Promise<SeriesSummary[]>} the matched series
   */
  async subSelection(selection, { since } = {}) {
    const series = await listAllSeries(this.#http, selection);
    for (let start = 0; start < series.length; start += MAX_OPS) {
      const ops = series.slice(start, start + MAX_OPS).map(({ address }) => ({ op: 'sub', address, since, ack: true }));
      await this.#sendAllOrThrow(prepareOps(ops));
    }
    return series;
  }

  /**
   * @param {AddressInput} address
   * @param {AckOption} [options]
   */
  async unsub(address, { ack } = {}) {
    await this.#sendOne({ op: 'unsub', address, ack });
  }

  /**
   * @param {GroupInput} group
   * @param {AckOption} [options]
   */
  async unsubGroup(group, { ack } = {}) {
    await this.#sendOne({ op: 'unsub-group', group, ack });
  }

  /**
   * Sends 1 to 1000 ops as one message. If any requests an ack, it waits for the reply.
   * @param {readonly OpInput[]} ops
   * @returns {Promise<OpResult[]>} one for each op
   */
  async send(ops) {
    const prepared = prepareOps(ops);
    const fromServer = prepared.find((op) => op.op !== 'pub' && getLayout(op).from === 'server');
    if (fromServer) throw createValueError('op', 'be one that a client sends', fromServer.op);
    const results = await this.#requests.send(prepared, this.state);
    await this.#connection.waitForDrain();
    return results;
  }

  /**
   * Sends a raw frame without validation. Its subscriptions are not resumed, so this suits `reconnect: false`.
   * @param {Frame} data
   */
  sendFrame(data) {
    if (this.state !== 'open') throw new MetricBrokerSocketError('closed', `The socket is ${this.state}, not open`);
    this.#connection.send(data);
    // Deferred, so that a listener that ends the connection doesn't do so in the middle of a resume.
    queueMicrotask(() => this.#frameListeners.emit({ direction: 'sent', data }));
  }

  /** Replaces the open connection, for an application that knows that its network has changed. */
  reconnect() {
    if (this.state === 'open')
      this.#connection.handleFailure(new MetricBrokerSocketError('closed', 'The client replaced its connection'));
  }

  /** Closes permanently. No measurement is delivered after the call, and pending ops reject with `closed`. */
  close() {
    return this.#connection.close();
  }

  /** @param {OpInput} op */
  async #sendOne(op) {
    const [result] = await this.send([op]);
    if (result.status === 'error') throw result.error;
    return result.status === 'ok' ? result.reply : undefined;
  }

  /** @param {StateChange} change */
  #changeState(change) {
    const error = change.error ?? createClosedError();
    if (change.state === 'open') this.#requests.handleOpen();
    else if (change.state === 'reconnecting') this.#requests.handleInterruption(error);
    else this.#requests.handleClose(error);
    this.#stateListeners.emit(change);
    if (change.state === 'closed' && change.error) this.#errorListeners.emit(change.error);
  }

  /** @param {Frame} data */
  #receive(data) {
    const { generation } = this.#connection;
    // A listener may end the connection. The frame's remaining ops then arrive with the replay.
    const isCurrent = () => generation === this.#connection.generation;
    this.#frameListeners.emit({ direction: 'received', data });
    const ops = typeof data === 'string' ? decodeJsonFrame(data) : decodeFrame(data);

    const replies = ops.filter(isReply);
    if (replies.length && isCurrent()) {
      for (const error of this.#requests.handleReplies(replies)) this.#errorListeners.emit(error);
    }
    for (const op of ops) {
      if (isCurrent()) this.#deliver(op);
    }
  }

  /** @param {Op} op */
  #deliver(op) {
    if (op.op === 'meas') {
      if (this.#subscriptions.advance(op)) this.#measListeners.emit(toMeasurement(op));
    } else if (op.op === 'head') {
      this.#subscriptions.setLiveCursor(/** @type {bigint} */ (op.seq));
    } else if (op.op === 'replay_done' || op.op === 'replay_lost') {
      this.#connection.expectHeads();
      this.#emitReplayEnd(this.#subscriptions.endReplay(op));
    }
  }

  /** @param {ReplayEnd} end */
  #emitReplayEnd(end) {
    if (!end.lost) return this.#replayDoneListeners.emit(end);
    if (this.#replayLostListeners.count) return this.#replayLostListeners.emit(end);
    const message = `Measurements up to seq ${end.seq} may have been missed: reload them with snapshot or raw`;
    this.#errorListeners.emit(new MetricBrokerSocketError('replay_lost', message));
  }
}

function createClosedError() {
  return new MetricBrokerSocketError('closed', 'The socket was closed by the client');
}
