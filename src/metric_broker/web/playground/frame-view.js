// Renders a binary message field by field.

import { ERROR_CODES, explainFrame, findDtype, formatBytes, formatTag, MEAS_KINDS } from '../client/index.js';
import { OP_LAYOUTS, SINCE_WORDS } from '../client/index.js';
import { createTable } from '../shared/components.js';
import { h } from '../shared/dom.js';
import { formatQuantity, formatHex, isAccepted, formatValueText } from './notation.js';

/** @import { FrameSpan, Op } from '../client/index.js' */
/** @import { OpLayout } from '../client/protocol.js' */

const MAX_UNREAD_BYTES = 64;
/** @type {Record<string, string>} */
const TONES = { count: 'plain', op: 'op', group: 'group', tag: 'tag', x: 'x', y: 'y', code: 'code' };

/** @param {string} field the client's name for it */
export function formatFieldName(field) {
  return field === 'oldestSeq' ? 'oldest_seq' : field;
}

/** @param {OpLayout} layout */
export function formatLayoutName({ op, ack, fields }) {
  const extras = [fields.includes('since') && 'since', fields.includes('kind') && 'seq', ack && 'ack'].filter(Boolean);
  return extras.length ? `${op} (${extras.join(', ')})` : op;
}

/**
 * Creates a strip of the bytes, coloured by field, above a table with a row for each field.
 * @param {Uint8Array} frame
 */
export function createByteView(frame) {
  const { ops, spans, error } = explainFrame(frame);
  const parts = spans.map((span) => {
    const bytes = formatBytes(frame.subarray(span.offset, span.offset + span.type.size));
    return createFieldView(
      span.offset,
      bytes,
      span.field,
      TONES[span.field] ?? 'width',
      describeSpan(span, ops[span.opIndex]),
    );
  });
  const end = spans.reduce((size, { type }) => size + type.size, 0);
  if (end < frame.length) {
    const more = frame.length - end > MAX_UNREAD_BYTES ? ' …' : '';
    const bytes = formatBytes(frame.subarray(end, end + MAX_UNREAD_BYTES)) + more;
    parts.push(createFieldView(end, bytes, 'unread', 'code', formatQuantity(frame.length - end, 'byte')));
  }
  const chips = parts.map(({ chip }) => chip);
  const rows = parts.map(({ row }) => row);
  return h(
    'div',
    { class: 'stack explained' },
    h('div', { class: 'strip', 'aria-hidden': 'true' }, chips),
    error && h('div', { class: 'notice error' }, `${error.message}.`),
    rows.length > 0 && createTable('Bytes explained', ['At', 'Bytes', 'Field', 'Meaning'], rows),
  );
}

/**
 * Creates a field's chip and table row. Hovering over either highlights both.
 * @param {number} offset
 * @param {string} bytes
 * @param {string} field
 * @param {string} tone
 * @param {string} meaning
 */
function createFieldView(offset, bytes, field, tone, meaning) {
  const name = formatFieldName(field);
  const chip = h('span', { class: `chip tone-${tone}` }, h('b', {}, bytes), h('small', {}, name));
  const row = h(
    'tr',
    { class: field === 'op' && 'starts-op' },
    h('td', { class: 'muted mono' }, offset),
    h('td', { class: `mono bytes tone-${tone}` }, bytes),
    h('td', {}, name),
    h('td', { class: 'wrap' }, meaning),
  );
  for (const element of [chip, row]) {
    for (const event of ['pointerenter', 'pointerleave']) {
      element.addEventListener(event, () => {
        for (const candidate of [chip, row]) candidate.classList.toggle('marked', event === 'pointerenter');
      });
    }
  }
  return { chip, row };
}

/**
 * @param {FrameSpan} span
 * @param {Op | undefined} op undefined if the frame is truncated within the op
 */
function describeSpan(span, op) {
  const { field, value } = span;
  const number = Number(value);
  if (field === 'count') return `${formatQuantity(number, 'op')} ${number === 1 ? 'follows' : 'follow'}`;
  if (field === 'op') return describeOp(number);
  if (field === 'group') return `${formatHex(number, 4)} (${number})`;
  if (field === 'tag') return describeTag(number, op);
  if (field === 'x' || field === 'y') return describeValue(span, op);
  if (field === 'kind') return MEAS_KINDS[number] ?? `${number} is unknown, and reads as change`;
  if (field === 'since') return describeSince(value);
  if (field === 'oldestSeq') return `${value}: the oldest cursor that would still work`;
  if (field === 'seq') return `${value}: the cursor to resume from`;
  const error = ERROR_CODES.find(({ code }) => code === number);
  return error ? `${error.name}: ${error.meaning}` : `${number} is no error code`;
}

/** @param {number} code */
function describeOp(code) {
  const layout = OP_LAYOUTS.find((candidate) => candidate.code === code);
  return layout ? `${formatLayoutName(layout)}, from the ${layout.from === 'server' ? 'broker' : 'client'}` : 'unknown';
}

/**
 * @param {number} tag
 * @param {Op | undefined} op
 */
function describeTag(tag, op) {
  const dtype = findDtype(tag);
  if (!dtype) return `${formatTag(tag)}: its dtype is invalid`;
  const leavesOutX = op?.y !== undefined && op.x === undefined;
  return `${formatTag(tag)}: ${dtype.name}, id ${tag & 0xff}${leavesOutX ? '. No x follows: the broker sets it' : ''}`;
}

/**
 * @param {FrameSpan} span
 * @param {Op | undefined} op
 */
function describeValue({ type, value }, op) {
  if (op && !findDtype(op.tag ?? 0)) return 'no value, as the dtype is invalid';
  return `${formatValueText(type, value)} (${type.name})${isAccepted(type, value) ? '' : ', which the broker rejects'}`;
}

/** @param {number | bigint} since */
function describeSince(since) {
  if (since === SINCE_WORDS.latest) return 'latest: start with each series’ last point';
  if (since === SINCE_WORDS.now) return 'now: start with a cursor, and replay nothing';
  return `replay what follows seq ${since}`;
}
