// Tracks messages that are queued for a connection or awaiting their replies.

import { dtypeOf } from './dtypes.js';
import { MetricBrokerSocketError } from './errors.js';
import { isErrorReply, matchReplies, toError } from './replies.js';
import { isSub, getTarget } from './subscriptions.js';

/** @import { Frame, SocketState } from './connection.js' */
/** @import { Op } from './ops.js' */
/** @import { Subscriptions } from './subscriptions.js' */

/**
 * @typedef {{ status: 'sent' } | { status: 'ok', reply: Op }
 *   | { status: 'error', error: MetricBrokerSocketError }} OpResult
 */

/**
 * @typedef {object} Message
 * @property {Op[]} ops as passed by the caller
 * @property {Frame} [frame] already encoded pubs, of which `ops` has only the last: the one that requests an ack
 * @property {(results: OpResult[]) => void} resolve
 * @property {(error: MetricBrokerSocketError) => void} reject
 */

/**
 * @typedef {object} InFlightRequest
 * @property {Op[]} sent the ops as written to the socket
 * @property {'caller' | 'resume' | 'cursor'} purpose
 * @property {Message} [message] absent if the client generated the request
 */

const MAX_QUEUED_OPS = 100_000;
/** @type {OpResult} */
const SENT = Object.freeze({ status: 'sent' });

export class PendingRequests {
  /** @type {Message[]} */
  #queue = [];
  #queuedOpCount = 0;
  /** @type {InFlightRequest[]} */
  #inFlight = [];
  #write;
  #subscriptions;

  /**
   * @param {(ops: Op[], frame?: Frame) => void} write
   * @param {Subscriptions} [subscriptions] present if subscriptions are resumed after a reconnect
   */
  constructor(write, subscriptions) {
    this.#write = write;
    this.#subscriptions = subscriptions;
  }

  /**
   * @param {Op[]} ops
   * @param {SocketState} state
   * @param {Frame} [frame] see `Message`
   * @returns {Promise<OpResult[]>}
   */
  send(ops, state, frame) {
    return new Promise((resolve, reject) => {
      if (state === 'open') return this.#sendMessage({ ops, frame, resolve, reject });
      this.#checkCanQueue(ops, state);
      this.#queue.push({ ops, frame, resolve, reject });
      this.#queuedOpCount += ops.length;
    });
  }

  /**
   * @param {Op[]} ops
   * @param {SocketState} state
   */
  #checkCanQueue(ops, state) {
    if (state === 'closed') throw new MetricBrokerSocketError('closed', 'The socket is closed');
    if (state === 'reconnecting' && ops.some(({ op, tag = 0 }) => op === 'pub' && dtypeOf(tag).x.serverTime)) {
      const reason = 'sent later, a point with server time would get a wrong x. Points on a cts Tag can wait';
      throw new MetricBrokerSocketError('closed', `The socket is reconnecting: ${reason}`);
    }
    if (this.#queuedOpCount + ops.length > MAX_QUEUED_OPS) {
      throw new MetricBrokerSocketError(
        'limit',
        `Queue limit reached: at most ${MAX_QUEUED_OPS} ops can wait for the connection`,
      );
    }
  }

  /** Resumes the subscriptions on a new connection, then sends the queued messages. */
  handleOpen() {
    for (const sent of this.#subscriptions?.restart() ?? []) this.#writeRequest({ sent, purpose: 'resume' });
    this.#queuedOpCount = 0;
    for (const message of this.#queue.splice(0)) this.#sendMessage(message);
  }

  /**
   * Rejects unacknowledged pubs, whose outcome is unknown, and requeues subscription ops, which are idempotent.
   * @param {MetricBrokerSocketError} error
   */
  handleInterruption(error) {
    for (const { message } of this.#inFlight.splice(0)) {
      if (!message) continue;
      if (!message.ops.some(isPub)) {
        this.#queue.push(message);
        continue;
      }
      message.reject(createUnknownOutcomeError(error));
      const ops = message.ops.filter((op) => !isPub(op) && !op.ack);
      if (ops.length) this.#queue.push({ ...message, ops });
    }
  }

  /** @param {MetricBrokerSocketError} error */
  handleClose(error) {
    this.handleInterruption(error);
    for (const message of this.#queue.splice(0)) message.reject(error);
  }

  /**
   * @param {Op[]} replies the replies of one frame
   * @returns {MetricBrokerSocketError[]} the errors to report
   */
  handleReplies(replies) {
    const oldest = this.#inFlight[0];
    const isEncoded = Boolean(oldest?.message?.frame);
    const matched = oldest && matchReplies(oldest.sent, isEncoded ? replies.slice(-1) : replies);
    if (!matched) return replies.filter(isErrorReply).map(toError);

    this.#inFlight.shift();
    if (isEncoded) {
      const errors = replies.filter(isErrorReply).map(toError);
      oldest.message?.resolve(errors.map((error) => ({ status: 'error', error })));
      return errors;
    }
    const results = matched.map((reply, index) => toResult(reply, oldest.message?.ops[index].ack));
    if (!oldest.sent.every(isPub)) {
      const accepted = results.map(({ status }) => status !== 'error');
      this.#subscriptions?.applyReply(oldest.sent, accepted, oldest.purpose === 'resume');
    }
    oldest.message?.resolve(results);
    // A cursor request repeats subs whose errors have already been reported.
    if (oldest.purpose === 'cursor') return [];
    return results.filter((result) => result.status === 'error').map(({ error }) => error);
  }

  /** @param {Message} message */
  #sendMessage(message) {
    const { ops } = message;
    const [sent, cursorRequest] = this.#subscriptions && !ops.every(isPub) ? makeResumable(ops) : [ops, []];
    this.#writeRequest({ sent, purpose: 'caller', message });
    if (cursorRequest.length) this.#writeRequest({ sent: cursorRequest, purpose: 'cursor' });
    if (!ops.some((op) => op.ack)) message.resolve(ops.map(() => SENT));
  }

  /** @param {InFlightRequest} request */
  #writeRequest(request) {
    if (request.sent.some((op) => op.ack)) this.#inFlight.push(request);
    this.#write(request.sent, request.message?.frame);
  }
}

/** @param {MetricBrokerSocketError} cause why the connection ended before the ack */
function createUnknownOutcomeError(cause) {
  const details = { closeCode: cause.closeCode, outcomeUnknown: true, cause };
  return new MetricBrokerSocketError('closed', `The points may or may not be stored. ${cause.message}`, details);
}

/** @param {Op} op */
function isPub({ op }) {
  return op === 'pub';
}

/**
 * Resuming needs an ack for every subscription op, and for every sub the cursor that `since` brings. `since` cannot
 * share a message with a pub or with another `since`, so there the subs are repeated in a second message.
 * @param {Op[]} ops
 * @returns {[Op[], Op[]]}
 */
function makeResumable(ops) {
  /** @type {(op: Op) => Op} */
  const fromNow = (op) => (isSub(op) ? { ...op, since: 'now' } : op);
  const acked = ops.map((op) => (isPub(op) ? op : { ...op, ack: true }));
  if (!ops.some((op) => isPub(op) || op.since !== undefined)) return [acked.map(fromNow), []];

  const lastByTarget = new Map(acked.filter((op) => !isPub(op)).map((op) => [getTarget(op), op]));
  return [acked, [...lastByTarget.values()].filter((op) => isSub(op) && op.since === undefined).map(fromNow)];
}

/**
 * @param {Op | undefined} reply
 * @param {boolean | undefined} ackRequested
 * @returns {OpResult}
 */
function toResult(reply, ackRequested) {
  if (reply && isErrorReply(reply)) return { status: 'error', error: toError(reply) };
  return reply && ackRequested ? { status: 'ok', reply } : SENT;
}
