// A form for the ops of one message. Each op shows the fields of its layout.

import { dtypeOf, ERROR_CODES, findDtype, formatGroup, formatTag, MEAS_KINDS, OP_LAYOUTS } from '../client/index.js';
import { hasXField, getLayout } from '../client/ops.js';
import { createButton, createField, createInput, createSelect } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { formatLayoutName } from './frame-view.js';
import { formatHex, parseValueText, getSampleText, formatValueText } from './notation.js';
import { getCurrentGroup } from './shared-state.js';

/** @import { Op, OpInput } from '../client/index.js' */
/** @import { Field, OpLayout } from '../client/protocol.js' */

const LABELS = { group: 'Group', tag: 'Tag', oldestSeq: 'oldest_seq' };
const SAMPLE_SEQ = '1793613600500000123';
const ERROR_NAMES = ERROR_CODES.map(({ name }) => name);

/**
 * @param {OpLayout} layout
 * @returns {[string, string]}
 */
function toChoice(layout) {
  return [String(layout.code), `${formatHex(layout.code, 2)} ${formatLayoutName(layout)}`];
}

/** The controls of one op. Every edit makes an `input` event bubble from `element`. */
export class OpFields {
  #layouts;
  #choice;
  /** @type {Record<Field, HTMLInputElement | HTMLSelectElement>} */
  #controls = {
    group: createInput({ class: 'mono short', value: getCurrentGroup() }),
    tag: createInput({ class: 'mono short', value: '3E01' }),
    x: createInput({ class: 'mono long' }),
    y: createInput({ class: 'mono medium', value: '23.5' }),
    since: createInput({ class: 'mono long', value: 'latest' }),
    oldestSeq: createInput({ class: 'mono long', value: SAMPLE_SEQ }),
    seq: createInput({ class: 'mono long', value: SAMPLE_SEQ }),
    kind: createSelect(MEAS_KINDS, 'change'),
    code: createSelect(ERROR_NAMES, 'forbidden'),
  };
  /** @type {Map<Field, HTMLElement>} */
  #fields = new Map();
  #dtype = dtypeOf('3E01');

  /** @param {readonly OpLayout[]} layouts the selectable ops */
  constructor(layouts = OP_LAYOUTS) {
    this.#layouts = layouts;
    this.#choice = createSelect(layouts.map(toChoice), '2', { class: 'op-choice' });
    for (const [name, control] of Object.entries(this.#controls)) {
      const label = /** @type {Record<string, string>} */ (LABELS)[name] ?? name;
      this.#fields.set(/** @type {Field} */ (name), createField(label, control));
    }
    const onInput = () => this.#updateFields();
    const fields = [createField('Op', this.#choice), ...this.#fields.values()];
    this.element = h('div', { class: 'row fields grow', oninput: onInput }, fields);
    this.#controls.x.value = getSampleText(this.#dtype.x);
    this.#updateFields();
  }

  get #layout() {
    return this.#layouts[this.#choice.selectedIndex];
  }

  /** The layout's fields, except an x that the broker sets. */
  get #visibleFields() {
    const { op, fields } = this.#layout;
    return fields.filter((name) => name !== 'x' || hasXField(op, this.#dtype.x));
  }

  /** Shows the fields of the selected op and Tag, and resets a value whose type changed kind. */
  #updateFields() {
    const tag = this.#controls.tag.value.trim();
    const dtype = (/^[0-9a-f]{4}$/i.test(tag) && findDtype(tag)) || this.#dtype;
    for (const axis of /** @type {const} */ (['x', 'y'])) {
      if (dtype[axis].kind !== this.#dtype[axis].kind) this.#controls[axis].value = getSampleText(dtype[axis]);
      setChildren(/** @type {Element} */ (this.#fields.get(axis)?.firstChild), `${axis} (${dtype[axis].name})`);
    }
    this.#dtype = dtype;
    for (const [name, element] of this.#fields) element.hidden = !this.#visibleFields.includes(name);
  }

  get group() {
    return this.#controls.group.value.trim().toUpperCase();
  }

  set group(group) {
    this.#controls.group.value = group;
  }

  /** @param {Op} op */
  show(op) {
    this.#choice.value = String(getLayout(op).code);
    if (op.group !== undefined) this.group = formatGroup(op.group);
    if (op.tag !== undefined) this.#controls.tag.value = formatTag(op.tag);
    this.#updateFields();
    for (const name of this.#visibleFields) {
      const value = op[name];
      if (name === 'group' || name === 'tag' || value === undefined) continue;
      const isValue = (name === 'x' || name === 'y') && findDtype(op.tag ?? 0);
      this.#controls[name].value = isValue ? formatValueText(this.#dtype[name], op[name] ?? 0) : String(value);
    }
  }

  /** @returns {OpInput} not yet validated */
  read() {
    const entries = this.#visibleFields.map((name) => {
      const text = this.#controls[name].value.trim();
      const isValue = name === 'x' || name === 'y';
      return [name, isValue ? parseValueText(dtypeOf(this.#controls.tag.value.trim())[name], text, name) : text];
    });
    return { op: this.#layout.op, ack: this.#layout.ack, ...Object.fromEntries(entries) };
  }
}

export class OpEditor {
  element = h('div', { class: 'ops' });
  /** @type {Set<OpFields>} */
  #ops = new Set();
  #onChange;

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.#onChange = onChange;
    this.element.addEventListener('input', onChange);
    this.addButton = createButton('Add an op', () => this.#addAndFocus(), { class: 'small' });
  }

  /** @param {readonly Op[]} ops */
  show(ops) {
    this.#ops.clear();
    setChildren(this.element);
    for (const op of ops) this.#add().show(op);
  }

  /**
   * @param {string} from
   * @param {string} to
   */
  moveGroup(from, to) {
    const moved = [...this.#ops].filter(({ group }) => group === from);
    for (const fields of moved) fields.group = to;
    if (moved.length) this.#onChange();
  }

  read() {
    return [...this.#ops].map((fields) => fields.read());
  }

  #add() {
    const fields = new OpFields();
    const remove = () => {
      this.#ops.delete(fields);
      row.remove();
      this.addButton.focus();
      this.#onChange();
    };
    const removeButton = createButton('×', remove, { class: 'quiet', 'aria-label': 'Remove this op' });
    const row = h('div', { class: 'op' }, fields.element, removeButton);
    this.#ops.add(fields);
    this.element.append(row);
    return fields;
  }

  #addAndFocus() {
    this.#add().element.querySelector('select')?.focus();
    this.#onChange();
  }
}
