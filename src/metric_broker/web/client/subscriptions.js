// Tracks a socket's subscriptions and their cursors, so that they resume with no gap and no duplicate.
//
// One cursor is not enough. Subscriptions that start in different messages replay one message after another, so a
// disconnect may leave some live, some partly replayed and some pending. Those that advance together share a stream.

import { MAX_OPS } from './protocol.js';

/** @import { Op, Since } from './ops.js' */

/** @typedef {{ cursor: Since }} Stream `cursor` is a keyword until the broker has sent a `seq` */
/** @typedef {Stream & { members: Subscription[], hasGap: boolean }} Replay */

/**
 * @typedef {object} Subscription
 * @property {Op} op the subscribing op, without `since` or `ack`
 * @property {Stream} stream
 * @property {bigint} [start] it has delivered every `seq` above this, up to its stream's cursor
 */

/**
 * @typedef {object} ReplayEnd
 * @property {bigint} seq the new cursor
 * @property {bigint} [oldestSeq] the oldest valid cursor, if the broker could not replay
 * @property {boolean} lost
 */

/** @param {Op} op */
export function isSub({ op }) {
  return op === 'sub' || op === 'sub-group';
}

/**
 * An address is text and a Group a number, so the two never collide.
 * @param {Op} op
 */
export function getTarget({ address, group }) {
  return address ?? group;
}

export class Subscriptions {
  /** @type {Map<string | number | undefined, Subscription>} */
  #byTarget = new Map();
  /** @type {Stream} */
  #live = { cursor: 'now' };
  /** @type {Replay[]} the replays that await their closing op, oldest first */
  #replays = [];

  /** @returns {bigint | undefined} the `seq` up to which every subscription has been delivered */
  get cursor() {
    let minCursor;
    for (const { stream } of this.#byTarget.values()) {
      if (typeof stream.cursor === 'bigint' && (minCursor === undefined || stream.cursor < minCursor))
        minCursor = stream.cursor;
    }
    return minCursor;
  }

  /**
   * Resets the state for a new connection. Each subscription keeps its previous stream and cursor.
   * @returns {Op[][]} the messages that resume everything
   */
  restart() {
    this.#live = { cursor: 'now' };
    this.#replays = [];
    /** @type {Map<Since, Op[][]>} */
    const messagesByCursor = new Map();
    for (const { op, stream } of this.#byTarget.values()) {
      const messages = messagesByCursor.get(stream.cursor) ?? [[]];
      messagesByCursor.set(stream.cursor, messages);
      if (messages[messages.length - 1].length === MAX_OPS) messages.push([]);
      messages[messages.length - 1].push({ ...op, since: stream.cursor, ack: true });
    }
    return [...messagesByCursor.values()].flat();
  }

  /**
   * Applies the reply to one message. Its ops take effect only now; until then the previous subscriptions deliver.
   * @param {readonly Op[]} ops
   * @param {readonly boolean[]} accepted for each op
   * @param {boolean} isResume whether `restart` made the message
   */
  applyReply(ops, accepted, isResume) {
    const since = ops.find((op, index) => accepted[index] && op.since !== undefined)?.since;
    /** @type {Replay} */
    const replay = { cursor: since ?? 'now', members: [], hasGap: isResume && typeof since !== 'bigint' };
    if (since !== undefined) this.#replays.push(replay);

    for (const [index, op] of ops.entries()) {
      if (accepted[index] && isSub(op)) this.#subscribe(op, replay, isResume);
      else if (accepted[index] ? op.op !== 'pub' : isResume) this.#byTarget.delete(getTarget(op));
    }
  }

  /**
   * @param {Op} op
   * @param {Replay} replay
   * @param {boolean} isResume
   */
  #subscribe({ since, ack, ...op }, replay, isResume) {
    const existing = this.#byTarget.get(getTarget(op));
    /** @type {Subscription} */
    const subscription = existing ?? { op, stream: this.#live };
    this.#byTarget.set(getTarget(op), subscription);
    if (since === undefined) return;

    replay.members.push(subscription);
    const rewinds = typeof since === 'bigint' && !isResume;
    if (rewinds) subscription.start = since;
    if (rewinds || isResume || !existing) subscription.stream = replay;
  }

  /**
   * Moves the cursors past a measurement.
   * @param {Op} meas
   * @returns {boolean} false if an overlapping subscription has already delivered it
   */
  advance({ address, group, seq, kind }) {
    // All `initial` measurements share one `seq`, which is a cursor only once the last of them has come.
    if (seq === undefined || kind === 'initial') return true;
    const covering = [this.#byTarget.get(group), this.#byTarget.get(address)];
    const [replay] = this.#replays;
    // The broker repeats nothing within one replay, so only a subscription outside it can have been first.
    const isNew = !covering.some(
      (subscription) => subscription && subscription.stream !== replay && hasDelivered(subscription, seq),
    );

    // A `seq` above the live cursor was delivered live, so it must not advance a replay's cursor.
    const isLive = covering.some((subscription) => subscription?.stream === this.#live) && !isAtOrPast(this.#live, seq);
    if (isLive) this.#live.cursor = seq;
    else if (replay && covering.some((subscription) => subscription?.stream === replay)) replay.cursor = seq;
    return isNew;
  }

  /** @param {bigint} seq of a `head` */
  setLiveCursor(seq) {
    this.#live.cursor = seq;
  }

  /**
   * Applies `replay_done` or `replay_lost`, which makes the oldest replay's subscriptions live.
   * @param {Op} endOp
   * @returns {ReplayEnd}
   */
  endReplay({ op, seq = 0n, oldestSeq }) {
    const replay = this.#replays.shift();
    const lost = op === 'replay_lost' || Boolean(replay?.hasGap);
    this.#live.cursor = seq;
    for (const subscription of replay?.members ?? []) {
      if (lost || subscription.start === undefined) subscription.start = seq;
      if (subscription.stream === replay) subscription.stream = this.#live;
    }
    return { seq, oldestSeq, lost };
  }
}

/**
 * @param {Stream} stream
 * @param {bigint} seq
 */
function isAtOrPast({ cursor }, seq) {
  return typeof cursor === 'bigint' && cursor >= seq;
}

/**
 * @param {Subscription} subscription
 * @param {bigint} seq
 */
function hasDelivered({ start, stream }, seq) {
  return start !== undefined && start < seq && isAtOrPast(stream, seq);
}
