// Builds a Tag bit by bit.

import { dtypeOf, encodeFrame, encodeValue, findDtype, formatBytes, formatTag } from '../client/index.js';
import { parseGroup, parseTag, X_TYPES, Y_TYPES } from '../client/index.js';
import { createButton, createField, createInput, Notice } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { BitEditor } from './bit-editor.js';
import { Keypad } from './keypad.js';
import { formatQuantity, formatHex, parseValueText, getSampleText } from './notation.js';
import { createCard, createFact, parseOnInput, syncControl } from './panels.js';
import { describeType } from './type-descriptions.js';
import { getCurrentGroup, groupChanges, setGroup, toFrameTool, toValueTool } from './shared-state.js';

/** @import { ValueType } from '../client/index.js' */

const FIELDS = [
  { name: 'x digit', size: 4, tone: 'tone-x' },
  { name: 'y kind', size: 2, tone: 'tone-y' },
  { name: 'y width', size: 2, tone: 'tone-width' },
  { name: 'id', size: 8, tone: 'tone-tag' },
];
/** @type {ValueType} */
const ID_TYPE = { name: 'u8', kind: 'unsigned', size: 1 };

export function createTagTool() {
  let tag = 0x3e01;
  const notice = new Notice();
  const display = h('output', { class: 'display', 'aria-label': 'Address' });
  const facts = h('dl', { class: 'facts' });
  const bits = new BitEditor((pattern) => show(Number(pattern)));
  const xKeys = new Keypad('x', ({ digit }) => show((tag & 0x0fff) | (digit << 12)));
  const yKeys = new Keypad('y', ({ digit }) => show((tag & 0xf0ff) | (digit << 8)));
  const [groupInput, tagInput, idInput] = [1, 2, 3].map(() => createInput({ class: 'mono short' }));
  const actions = [
    createButton('Encode a y', () => toValueTool.open(dtypeOf(tag).y.name), { class: 'small' }),
    createButton('Compose a pub', () => toFrameTool.open(encodeSamplePub(tag)), { class: 'small' }),
  ];

  /**
   * @param {number} selectedTag
   * @param {HTMLElement} [source]
   */
  function show(selectedTag, source) {
    tag = selectedTag;
    notice.clear();
    setChildren(display, createAddressDisplay(tag));
    setChildren(facts, listTagFacts(tag));
    bits.show(BigInt(tag));
    xKeys.show(findXType(tag)?.name);
    yKeys.show(findYType(tag)?.name);
    syncControl(groupInput, getCurrentGroup(), source);
    syncControl(tagInput, formatTag(tag), source);
    syncControl(idInput, String(tag & 0xff), source);
    for (const action of actions) action.disabled = !findDtype(tag);
  }

  parseOnInput(groupInput, notice, (text) => setGroup(parseGroup(text)));
  parseOnInput(tagInput, notice, (text) => show(parseTag(text), tagInput));
  parseOnInput(idInput, notice, (text) => show((tag & 0xff00) | readId(text), idInput));
  groupChanges.add(() => show(tag, document.activeElement === groupInput ? groupInput : undefined));
  bits.setFields(FIELDS);
  show(tag);

  const inputs = [
    createField('Group (hex)', groupInput),
    createField('Tag (hex)', tagInput),
    createField('id (0–255)', idInput),
  ];
  const keypads = h(
    'div',
    { class: 'keypads' },
    h('div', {}, h('h3', {}, 'x is'), xKeys.element),
    h('div', {}, h('h3', {}, 'y is'), yKeys.element),
  );
  const entry = h('div', { class: 'row' }, inputs);
  return h(
    'div',
    { class: 'columns' },
    h('div', { class: 'card stack padded' }, display, bits.element, keypads, entry, notice.element),
    createCard('What it means', actions, facts),
  );
}

/** @param {string} text */
function readId(text) {
  const id = parseValueText(ID_TYPE, text, 'id');
  if (id < 0 || id > 255) throw new Error(`id must lie between 0 and 255, not ${id}`);
  return Number(id);
}

/** @param {number} tag */
function findXType(tag) {
  return X_TYPES.find(({ digit }) => digit === tag >> 12);
}

/** @param {number} tag */
function findYType(tag) {
  return Y_TYPES.find(({ digit }) => digit === ((tag >> 8) & 0xf));
}

/** @param {number} tag */
function createAddressDisplay(tag) {
  const digits = formatTag(tag);
  const dtype = findDtype(tag);
  return [
    h('small', { class: dtype ? undefined : 'rejected' }, `${dtype?.name ?? 'invalid dtype'} · id ${tag & 0xff}`),
    h(
      'strong',
      {},
      h('span', { class: 'muted' }, `${getCurrentGroup()}:`),
      h('span', { class: 'tone-x' }, digits[0]),
      h('span', { class: 'tone-y' }, digits[1]),
      h('span', { class: 'tone-tag' }, digits.slice(2)),
    ),
  ];
}

/** @param {number} tag */
function listTagFacts(tag) {
  const [x, y, group] = [findXType(tag), findYType(tag), parseGroup(getCurrentGroup())];
  const wire = [group, tag].map((part) => formatBytes(encodeValue('u16', part))).join(' ');
  const invalid = h('span', { class: 'rejected' }, 'invalid');
  const common = [
    x
      ? createFact('x', x.name, describeType(x))
      : createFact('x', invalid, `the x digit is 0 to 6, not ${formatHex(tag >> 12, 1)}`),
    y
      ? createFact('y', y.name, describeType(y))
      : createFact('y', invalid, 'digit C would be an 8-bit float, and there is none'),
    createFact('In decimal', `Group ${group}, Tag ${tag}`),
    createFact('In JSON', `"${getCurrentGroup()}:${formatTag(tag)}"`),
    createFact('In bytes', wire, 'Group, then Tag, each with its low byte first'),
  ];
  if (!x || !y) return [...common, createFact('A pub gets', 'bad_request', 'and so does a sub')];
  const sentX = x.serverTime ? 0 : x.size;
  return [
    ...common,
    createFact(
      'A pub takes',
      formatQuantity(5 + sentX + y.size, 'byte'),
      `op 1 + address 4 + x ${sentX} + y ${y.size}`,
    ),
    createFact(
      'A meas takes',
      formatQuantity(5 + x.size + y.size, 'byte'),
      `op 1 + address 4 + x ${x.size} + y ${y.size}`,
    ),
  ];
}

/** @param {number} tag */
function encodeSamplePub(tag) {
  const dtype = dtypeOf(tag);
  const x = dtype.x.serverTime ? undefined : parseValueText(dtype.x, getSampleText(dtype.x), 'x');
  const y = parseValueText(dtype.y, getSampleText(dtype.y), 'y');
  return encodeFrame([{ op: 'pub', group: getCurrentGroup(), tag, x, y, ack: true }]);
}
