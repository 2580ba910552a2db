// Encodes one x or y, and shows what the broker would store.

import { resolveValueType } from '../client/dtypes.js';
import { decodeValue, encodeValue, formatBytes, parseBytes } from '../client/index.js';
import { createButton, createField, createInput, Notice } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { BitEditor } from './bit-editor.js';
import { Keypad } from './keypad.js';
import { isAccepted, parseValueText, getSampleText, formatValueText } from './notation.js';
import { createCard, parseOnInput, syncControl } from './panels.js';
import { getValueRange, SERVER_TIMES } from './type-descriptions.js';
import { getBitFields, toLittleEndianBytes, listValueFacts, toBitPattern } from './value-details.js';
import { toValueTool } from './shared-state.js';

/** @import { Value, ValueType } from '../client/index.js' */

export function createValueTool() {
  let type = resolveValueType('f32');
  let isX = false;
  const notice = new Notice();
  const display = h('output', { class: 'display', 'aria-label': 'Stored value' });
  const facts = h('dl', { class: 'facts' });
  const examples = h('div', { class: 'row' });
  const [valueInput, bytesInput] = [createInput({ class: 'mono', value: '0.1' }), createInput({ class: 'mono' })];
  const bits = new BitEditor((pattern) => show(toLittleEndianBytes(pattern, type.size)));
  const xKeys = new Keypad('x', (selectedType) => selectType(selectedType, 'x'));
  const yKeys = new Keypad('y', (selectedType) => selectType(selectedType, 'y'));

  /**
   * @param {Uint8Array} bytes
   * @param {HTMLElement} [source]
   * @param {Value} [typed] the value before any rounding
   */
  function show(bytes, source, typed) {
    const value = decodeValue(type, bytes);
    const isValid = isAccepted(type, value);
    const stored = isValid ? encodeAsStored(value) : bytes;
    notice.clear();
    showResult(formatValueText(type, decodeValue(type, stored)), isValid);
    setChildren(facts, listValueFacts(type, stored, typed));
    bits.show(toBitPattern(bytes));
    syncControl(valueInput, formatValueText(type, value), source);
    syncControl(bytesInput, formatBytes(bytes), source);
  }

  /**
   * An x is also rounded down to its unit of server time, and has no negative zero.
   * @param {Value} value
   */
  function encodeAsStored(value) {
    const step = SERVER_TIMES[type.name]?.nanoseconds;
    const bytes = encodeValue(type, step ? BigInt(value) - (BigInt(value) % step) : value);
    return isX && decodeValue(type, bytes) === 0 ? encodeValue(type, 0) : bytes;
  }

  /**
   * @param {string} text
   * @param {boolean} isValid
   */
  function showResult(text, isValid) {
    const caption = h('small', { class: !isValid && 'rejected' }, `${isValid ? 'stored' : 'rejected'} as ${type.name}`);
    display.style.setProperty('--characters', String(text.length));
    setChildren(display, caption, h('strong', {}, text));
  }

  /** @param {string} text */
  function encode(text) {
    try {
      const typed = parseValueText(type, text, 'The value');
      show(encodeAsStored(typed), valueInput, typed);
    } catch (error) {
      // The previous result belongs to another value or type, so it is cleared.
      showResult('—', false);
      setChildren(facts, listValueFacts(type));
      bits.show(0n);
      bytesInput.value = '';
      throw error;
    }
  }

  /** @param {string} text */
  function setInputText(text) {
    valueInput.value = text;
    valueInput.dispatchEvent(new Event('input'));
  }

  /**
   * Keeps the input text within one kind of type, to show how each width rounds it.
   * @param {ValueType} selectedType
   * @param {'x' | 'y'} axis
   */
  function selectType(selectedType, axis) {
    const text = selectedType.kind === type.kind ? valueInput.value : getSampleText(selectedType);
    type = selectedType;
    isX = axis === 'x';
    xKeys.show(isX ? type.name : undefined);
    yKeys.show(isX ? undefined : type.name);
    bits.setFields(getBitFields(type));
    const buttons = listExamples(type).map(([label, value]) =>
      createButton(label, () => setInputText(value), { class: 'small' }),
    );
    setChildren(examples, h('small', {}, 'Try'), buttons);
    setInputText(text);
  }

  parseOnInput(valueInput, notice, encode);
  parseOnInput(bytesInput, notice, (text) => show(parseBytes(text), bytesInput));
  toValueTool.receive = (name) => selectType(resolveValueType(name), 'y');
  selectType(type, 'y');

  const entry = h(
    'div',
    { class: 'pair' },
    createField('Value', valueInput),
    createField('Bytes, in wire order', bytesInput),
  );
  const keypads = h(
    'div',
    { class: 'keypads' },
    h('div', {}, h('h3', {}, 'As an x'), xKeys.element),
    h('div', {}, h('h3', {}, 'As a y'), yKeys.element),
  );
  return h(
    'div',
    { class: 'columns' },
    h('div', { class: 'card stack padded' }, display, entry, examples, notice.element, keypads, bits.element),
    createCard('What is stored', null, facts),
  );
}

/**
 * @param {ValueType} type
 * @returns {string[][]} labels, each with its value
 */
function listExamples(type) {
  const [minimum, maximum] = getValueRange(type);
  const examplesByKind = {
    time: ['now'],
    float: ['0.1', '23.5', '-0.0', '1e-7'],
    signed: ['-1'],
    unsigned: [],
    discrete: [],
  };
  return [...examplesByKind[type.kind].map((text) => [text, text]), ['min', minimum], ['max', maximum]];
}
