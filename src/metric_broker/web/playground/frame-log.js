// The frames of a connection, newest first. Each entry expands to its decoded fields.

import { decodeJsonFrame, explainFrame, findDtype, formatBytes, formatGroup } from '../client/index.js';
import { MetricCodecError } from '../client/index.js';
import { createButton, createEmptyState } from '../shared/components.js';
import { h } from '../shared/dom.js';
import { createByteView } from './frame-view.js';
import { formatQuantity, formatValueText } from './notation.js';
import { toFrameTool } from './shared-state.js';

/** @import { FrameEvent, Op } from '../client/index.js' */
/** @import { Frame } from './shared-state.js' */

const MAX_ENTRIES = 200;
const PREVIEW_LENGTH = 120;
const MAX_CHARACTERS = 4000;

export class FrameLog {
  #list = h('div', { class: 'traffic', role: 'log', 'aria-label': 'Frames' });
  #empty = createEmptyState('Nothing has been sent yet', 'Each frame shows here, and opens to explain its bytes.');
  element = h('div', {}, this.#empty, this.#list);

  /** @param {FrameEvent} event */
  addFrame({ direction, data }) {
    const ops = tryDecodeOps(data);
    const hasError = ops?.some(({ op }) => op.endsWith('error'));
    const start = data.slice(0, PREVIEW_LENGTH);
    const preview = typeof start === 'string' ? start : formatBytes(start);
    const arrow = direction === 'sent' ? '→' : '←';
    const summary = h(
      'summary',
      {},
      h('span', { class: `arrow ${direction}`, role: 'img', 'aria-label': direction }, arrow),
      h('span', { class: hasError && 'rejected' }, ops ? summarizeOps(ops) : 'an invalid message'),
      h('small', {}, formatQuantity(new Blob([/** @type {BlobPart} */ (data)]).size, 'byte')),
      h('span', { class: 'mono muted preview' }, preview),
    );
    const entry = h('details', {}, summary);
    // Built only when it is opened: a frame may have thousands of fields.
    entry.addEventListener('toggle', () => entry.append(createFrameDetails(data)), { once: true });
    this.#add(entry);
  }

  /**
   * @param {string} text
   * @param {'info' | 'error'} tone
   */
  addNote(text, tone) {
    this.#add(h('div', { class: `notice ${tone}` }, text));
  }

  clear() {
    this.#list.replaceChildren();
    this.#empty.hidden = false;
  }

  /** @param {HTMLElement} entry */
  #add(entry) {
    this.#empty.hidden = true;
    this.#list.prepend(entry);
    this.#list.children[MAX_ENTRIES]?.remove();
  }
}

/**
 * @param {Frame} frame
 * @returns {Op[] | undefined} undefined if the frame is malformed
 */
function tryDecodeOps(frame) {
  if (typeof frame !== 'string') {
    const { ops, error } = explainFrame(frame);
    return error ? undefined : ops;
  }
  try {
    const ops = decodeJsonFrame(frame);
    return ops.length ? ops : undefined;
  } catch (error) {
    if (error instanceof MetricCodecError) return undefined;
    throw error;
  }
}

/** @param {readonly Op[]} ops */
function summarizeOps(ops) {
  const [{ op, address, group, tag, y, code, message }] = ops;
  const dtype = tag === undefined ? undefined : findDtype(tag);
  const words = [
    op,
    address ?? (group !== undefined && formatGroup(group)),
    dtype && y !== undefined && `= ${formatValueText(dtype.y, y)}`,
    code && `· ${code}${message ? `: ${message}` : ''}`,
    ops.length > 1 && `and ${formatQuantity(ops.length - 1, 'more op')}`,
  ];
  return words.filter(Boolean).join(' ');
}

/** @param {Frame} frame */
function createFrameDetails(frame) {
  const isLong = frame.length > MAX_CHARACTERS;
  const content =
    typeof frame === 'string' ? h('pre', {}, frame.slice(0, MAX_CHARACTERS), isLong && ' …') : createByteView(frame);
  const open = createButton('Open in Frame', () => toFrameTool.open(frame), { class: 'small', hidden: isLong });
  return h('div', { class: 'stack' }, content, h('div', {}, open));
}
