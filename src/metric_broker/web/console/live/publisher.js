// Publishes one point by hand, over the Live page's socket.

import { findDtype } from '../../client/index.js';
import { createField, createForm, createInput, Notice } from '../../shared/components.js';
import { setChildren, h } from '../../shared/dom.js';
import { getCurrentTime } from '../time.js';
import { getDtype } from '../series.js';
import { parseNumber, parseX, formatExact, formatX } from '../values.js';

/** @import { Dtype } from '../../client/index.js' */
/** @import { LiveFeed } from './feed.js' */

const ADDRESS = '[0-9A-Fa-f]{4}:[0-9A-Fa-f]{4}';

const ACK_WARNING_DELAY_MS = 3000;
const UNKNOWN_OUTCOME = 'The broker has not confirmed this point, so it may or may not be stored.';

/** @param {LiveFeed} feed */
export function createPublisherCard(feed) {
  const notice = new Notice();
  const address = createInput({ class: 'mono', size: 10, placeholder: '000C:3E01', required: true, pattern: ADDRESS });
  const x = createInput({ size: 10 });
  const y = createInput({ size: 8, required: true });
  const dtypeLabel = h('span', { class: 'muted' });

  function updateFields() {
    const dtype = address.validity.valid ? findDtype(address.value.slice(5)) : undefined;
    setChildren(dtypeLabel, dtype?.name);
    x.disabled = dtype?.x.serverTime ?? false;
    x.placeholder = x.disabled ? 'server time' : dtype?.x.kind === 'time' ? 'now' : '';
    if (x.disabled) x.value = '';
  }

  async function submit() {
    const dtype = getDtype(address.value);
    const point = { address: address.value, x: parseXInput(x.value, dtype), y: parseYInput(y.value.trim(), dtype) };
    await (feed.state === 'connecting' && feed.socket.ready.catch(() => {}));
    if (feed.socket.state !== 'open') throw new Error('Nothing was sent: the connection is down');
    const timer = setTimeout(() => notice.show(UNKNOWN_OUTCOME, 'warning'), ACK_WARNING_DELAY_MS);
    const stored = await feed.socket
      .pub(point, { ack: true })
      .catch((error) =>
        Promise.reject(error.outcomeUnknown ? new Error(`${UNKNOWN_OUTCOME} The connection was lost.`) : error),
      )
      .finally(() => clearTimeout(timer));
    notice.show(`Stored ${formatExact(stored.y, dtype.y)} at ${formatX(stored.x, dtype.x)}`);
  }

  address.addEventListener('input', updateFields);
  const fields = [
    createField('Address', address),
    createField('x', x),
    createField('y', y),
    h('button', { class: 'primary' }, 'Publish'),
  ];
  const body = createForm(
    { class: 'stack padded' },
    notice,
    submit,
    h('div', { class: 'row fields' }, fields),
    notice.element,
  );
  return h('section', { class: 'card publisher' }, h('header', {}, h('h2', {}, 'Publish'), dtypeLabel), body);
}

/**
 * @param {string} text
 * @param {Dtype} dtype
 */
function parseXInput(text, { x }) {
  if (x.serverTime) return undefined;
  return x.kind === 'time' && !text.trim() ? getCurrentTime() : parseX(text, 'x', x.kind === 'time');
}

/**
 * @param {string} text
 * @param {Dtype} dtype
 */
function parseYInput(text, { y }) {
  return y.kind !== 'float' && /^-?\d+$/.test(text) ? BigInt(text) : parseNumber(text, 'y');
}
