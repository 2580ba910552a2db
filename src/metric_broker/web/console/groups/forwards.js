// Shows how far each forward to another broker lags.

import { createTable } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { formatRanges } from '../group-ranges.js';
import { createNumberHeading } from '../page-components.js';
import { formatCount } from '../values.js';

/** @import { Forward } from '../../client/index.js' */

const MAX_LISTED_ADDRESSES = 5;

/** @param {Forward[]} forwards */
export function createForwardsCard(forwards) {
  const table = createTable(
    'Forwards',
    ['Name', 'To', 'Groups', createNumberHeading('Lag'), 'Health'],
    forwards.map(createRow),
  );
  return h('section', { class: 'card' }, h('header', {}, h('h2', {}, 'Forwards')), table);
}

/** @param {Forward} forward */
function createRow({ name, url, groups, lag_seconds, last_error, held_count, held }) {
  const [severity, text] = last_error
    ? ['error', 'error']
    : held_count
      ? ['warning', `${formatCount(held_count)} held back`]
      : ['ok', 'ok'];
  const problems = [
    last_error,
    ...held.slice(0, MAX_LISTED_ADDRESSES).map(({ address, reason }) => `${address}: ${reason}`),
  ];
  return h(
    'tr',
    {},
    h('td', { class: 'wrap' }, name),
    h('td', { class: 'wrap' }, url),
    h('td', { class: 'mono wrap' }, formatRanges(groups)),
    h('td', { class: 'number' }, `${formatCount(Math.round(lag_seconds))} s`),
    h(
      'td',
      { class: 'wrap' },
      h('span', { class: `badge ${severity}` }, text),
      problems.map((problem) => problem && h('div', { class: 'muted' }, problem)),
    ),
  );
}
