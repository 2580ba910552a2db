// Matches replies to ops. The protocol has no ids: replies keep the order of messages and ops, and echo the op.

import { formatGroup } from './addresses.js';
import { MetricBrokerSocketError } from './errors.js';
import { ERROR_CODES } from './protocol.js';

/** @import { Op } from './ops.js' */

/** @param {Op} op */
export function isReply({ op }) {
  return op.endsWith(':ok') || isErrorReply({ op });
}

/** @param {Op} op */
export function isErrorReply({ op }) {
  return op.endsWith('error');
}

/**
 * Matches one message of replies to the ops of the oldest message that awaits an ack.
 *
 * A message without acks gets replies only on failure, so its errors may arrive first. They match this message only
 * if they echo every one of its acked ops, value for value.
 * @param {readonly Op[]} ops
 * @param {readonly Op[]} replies
 * @returns {(Op | undefined)[] | undefined} each op's reply, or undefined if the replies belong to another message
 */
export function matchReplies(ops, replies) {
  let replyIndex = 0;
  let unrequestedCount = replies.length - ops.filter((op) => op.ack).length;
  const matched = ops.map((op) => {
    const reply = replies[replyIndex];
    if (!reply || (!op.ack && unrequestedCount <= 0) || !isReplyTo(reply, op)) return undefined;
    if (!op.ack) unrequestedCount--;
    replyIndex++;
    return reply;
  });
  const isComplete = replyIndex === replies.length && ops.every((op, index) => matched[index] || !op.ack);
  return isComplete ? matched : undefined;
}

/**
 * @param {Op} reply
 * @param {Op} op
 */
function isReplyTo(reply, op) {
  const isExpected = reply.op === `${op.op}:error` || (op.ack && reply.op === `${op.op}:ok`);
  const isSamePoint = reply.y === op.y && (op.x === undefined || reply.x === op.x);
  return isExpected && reply.group === op.group && reply.tag === op.tag && isSamePoint;
}

/**
 * Converts an error reply. The bytes encoding has no error text, so it is generated from the code.
 * @param {Op} reply
 */
export function toError(reply) {
  const { op, address, group = 0, code = 'internal', message } = reply;
  const target = address ?? formatGroup(group);
  const meaning = ERROR_CODES.find(({ name }) => name === code)?.meaning ?? code;
  const explanation = message ?? `${op.replace(':error', '')} ${target} was rejected: ${meaning}`;
  return new MetricBrokerSocketError(code, explanation, { op: reply });
}
