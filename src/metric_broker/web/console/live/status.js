// Shows the state of a feed's connection, and the rate of its points.

import { createButton } from '../../shared/components.js';
import { h, setChildren, setText } from '../../shared/dom.js';
import { reloadPage } from '../navigation.js';
import { formatZonedSecond } from '../time.js';
import { formatCount } from '../values.js';

/** @import { LiveFeed } from './feed.js' */

const BADGES = {
  connecting: ['Connecting', 'info'],
  connected: ['Connected', 'ok'],
  reconnecting: ['Reconnecting', 'warning'],
  unresponsive: ['No response', 'warning'],
  closed: ['Closed', 'error'],
};
const RATE_INTERVAL_MS = 3000;

export class ConnectionStatus {
  #badge = h('span', { class: 'badge', role: 'status' });
  #detail = h('span', { class: 'muted' });
  #reconnectButton = createButton('Connect again', reloadPage, { class: 'small', hidden: true });
  #sample = { timeMs: performance.now(), count: 0 };
  #rateText = '';
  element = h('div', { class: 'row status' }, this.#badge, this.#detail, this.#reconnectButton);

  /** @param {LiveFeed} feed */
  show({ state, receivedCount: count, confirmedTime }) {
    const timeMs = performance.now();
    if (state !== 'connected') {
      this.#sample = { timeMs, count };
      this.#rateText = '';
    } else if (timeMs - this.#sample.timeMs >= RATE_INTERVAL_MS) {
      const rate = ((count - this.#sample.count) * 1000) / (timeMs - this.#sample.timeMs);
      this.#rateText = `${formatCount(Number(rate.toPrecision(rate < 100 ? 2 : 3)))} points/s`;
      this.#sample = { timeMs, count };
    }
    const [label, severity] = BADGES[state];
    if (this.#badge.textContent !== label) setChildren(this.#badge, label).className = `badge ${severity}`;
    const isOutage = state !== 'connected' && state !== 'connecting';
    setText(this.#detail, isOutage ? `Not updated since ${formatZonedSecond(confirmedTime)}` : this.#rateText);
    this.#reconnectButton.hidden = state !== 'closed';
  }
}
