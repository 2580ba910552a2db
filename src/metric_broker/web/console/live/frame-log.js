// The newest frames, as they were on the wire.

import { formatBytes } from '../../client/index.js';
import { setChildren, h } from '../../shared/dom.js';
import { formatZonedSecond } from '../time.js';
import { formatCount } from '../values.js';

/** @import { LoggedFrame } from './feed.js' */

const MAX_SHOWN_CHARACTERS = 2000;

export class FrameLog {
  /** @type {WeakMap<LoggedFrame, HTMLElement>} */
  #entries = new WeakMap();
  #list = h('div', { class: 'frame-list mono' });
  element = h(
    'section',
    { class: 'card frames', 'aria-label': 'Frames' },
    h('header', {}, h('h2', {}, 'Frames'), h('span', { class: 'muted' }, 'Newest first. Open one to hold the list.')),
    this.#list,
  );

  /** @param {LoggedFrame[]} frames oldest first */
  show(frames) {
    if (this.#list.querySelector('[open], :focus-visible')) return;
    const entries = frames.toReversed().map((frame) => {
      const entry = this.#entries.get(frame) ?? createEntry(frame);
      this.#entries.set(frame, entry);
      return entry;
    });
    if (entries[0] !== this.#list.firstChild) setChildren(this.#list, entries);
  }
}

/** @param {LoggedFrame} frame */
function createEntry({ time, direction, data }) {
  /** @type {(length: number) => string} */
  const formatPrefix = (length) =>
    typeof data === 'string' ? data.slice(0, length) : formatBytes(data.subarray(0, length / 3));
  const content = h('pre');
  const summary = h(
    'summary',
    {},
    h('span', { class: 'muted' }, formatZonedSecond(time).slice(11, 19)),
    h('span', { class: direction, role: 'img', 'aria-label': direction }, direction === 'sent' ? '↑' : '↓'),
    h('span', { class: 'muted number' }, `${formatCount(data.length)} B`),
    h('span', { class: 'start' }, formatPrefix(150)),
  );
  function renderContent() {
    const text = formatPrefix(MAX_SHOWN_CHARACTERS);
    setChildren(content, text, text !== formatPrefix(MAX_SHOWN_CHARACTERS + 3) && ' …');
  }
  return h('details', { ontoggle: renderContent }, summary, content);
}
