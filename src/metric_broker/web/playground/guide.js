// A summary of the protocol. Its tables come from the client, so they cannot diverge from it.

import { CLOSE_CODES, ERROR_CODES, OP_LAYOUTS } from '../client/index.js';
import { createTable } from '../shared/components.js';
import { h } from '../shared/dom.js';
import { formatFieldName, formatLayoutName } from './frame-view.js';
import { formatHex } from './notation.js';
import { createCard } from './panels.js';

/** Each step's title, text and related tool. Text between backticks is code. */
const STEPS = [
  [
    'A series has an address',
    'A series is a set of points x → y. Its address is a Group and a Tag, in hex: `000C:3E01`. The Tag’s first ' +
      'digit says what x is, its second what y is, and the last two are an id. Nothing needs registering.',
    'Tag',
  ],
  [
    'A value has a type',
    'Floats round once, to their type, and integers must fit. In JSON, times and 64-bit integers are strings. ' +
      'With x digit 0 to 3 the broker sets the time. A second point at the same x replaces the first.',
    'Value',
  ],
  [
    'A message is a list of ops',
    'In bytes it is a count, then 1 to 1000 ops back to back, all little-endian. In JSON it is an array of objects. ' +
      'A connection speaks one of the two, and a point published in either reaches subscribers of both.',
    'Frame',
  ],
  [
    'Publish and subscribe',
    'Send `sub-group`, then a `pub`: it comes back as a `meas`. An op gets a reply only if it fails or asks for ' +
      'an ack, and `pub:ok` means that the point is on disk. After a reconnect, subscribe with the last `seq` as ' +
      '`since` to get what you missed.',
    'Live',
  ],
];

export function createGuide() {
  const steps = STEPS.map(([title, text, tool], index) => {
    const segments = text
      .split('`')
      .map((segment, segmentIndex) => (segmentIndex % 2 ? h('code', {}, segment) : segment));
    const link = h('a', { href: `#${tool.toLowerCase()}` }, `Open ${tool}`);
    return createCard(`${index + 1}. ${title}`, link, h('p', {}, segments));
  });
  const errors = ERROR_CODES.map(({ code, name, meaning }) => createRow(String(code), name, meaning));
  const closes = Object.entries(CLOSE_CODES).map(([code, meaning]) => createRow(code, meaning));
  return h(
    'div',
    { class: 'stack guide' },
    h('div', { class: 'columns even steps' }, steps),
    h(
      'div',
      { class: 'columns even' },
      h(
        'div',
        { class: 'stack' },
        createCard('Ops from the client', null, createOpTable('client')),
        createCard('Error codes', null, createTable('Error codes', ['Code', 'Name', 'When'], errors)),
      ),
      h(
        'div',
        { class: 'stack' },
        createCard('Ops from the broker', null, createOpTable('server')),
        createCard('Close codes', null, createTable('Close codes', ['Code', 'When'], closes)),
      ),
    ),
  );
}

/** @param {'client' | 'server'} sender */
function createOpTable(sender) {
  const rows = OP_LAYOUTS.filter(({ from }) => from === sender).map((layout) => {
    const mayLackX = layout.op === 'pub' || layout.op === 'pub:error';
    const fields = layout.fields.map((name) => (name === 'x' && mayLackX ? '[x]' : formatFieldName(name)));
    return createRow(formatHex(layout.code, 2), formatLayoutName(layout), fields.join(', '));
  });
  return createTable(`Ops from the ${sender}`, ['Code', 'Op', 'Fields'], rows);
}

/**
 * @param {string} code
 * @param {string[]} texts
 */
function createRow(code, ...texts) {
  const cells = texts.map((text) => h('td', { class: 'wrap' }, text));
  return h('tr', {}, h('td', { class: 'mono tone-op' }, code), cells);
}
