// A register of bits that can be flipped, most significant first.

import { setChildren, h } from '../shared/dom.js';

/** @typedef {{ name: string, size: number, tone: string }} BitField `tone` is a class that gives its colour */

/** @type {Record<string, number>} */
const STEPS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -8, ArrowDown: 8 };

export class BitEditor {
  #rows = h('div', { class: 'bits', role: 'toolbar', 'aria-label': 'Bits' });
  #legend = h('div', { class: 'legend' });
  element = h('div', { class: 'stack' }, this.#rows, this.#legend);
  /** @type {HTMLButtonElement[]} */
  #buttons = [];
  #pattern = 0n;
  #onChange;

  /** @param {(pattern: bigint) => void} onChange */
  constructor(onChange) {
    this.#onChange = onChange;
    this.#rows.addEventListener('keydown', (event) => this.#moveFocus(event));
  }

  /** @param {readonly BitField[]} fields most significant first */
  setFields(fields) {
    const bitFields = fields.flatMap((field) => Array.from({ length: field.size }, () => field));
    this.#buttons = bitFields.map((field, index) => this.#createBitButton(field, bitFields.length - 1 - index));
    this.#buttons[0].tabIndex = 0;
    const nibbles = [];
    for (let first = 0; first < bitFields.length; first += 4) {
      const top = bitFields.length - 1 - first;
      const indexLabels = [0, 1, 2, 3].map((step) => h('small', { 'aria-hidden': 'true' }, top - step));
      nibbles.push(h('div', { class: 'nibble' }, indexLabels, this.#buttons.slice(first, first + 4)));
    }
    setChildren(this.#rows, nibbles);
    setChildren(
      this.#legend,
      fields.map(({ name, tone }) => h('span', { class: tone }, name)),
    );
  }

  /** @param {bigint} pattern */
  show(pattern) {
    this.#pattern = pattern;
    const digits = pattern.toString(2).padStart(this.#buttons.length, '0');
    this.#buttons.forEach((bitButton, index) => {
      bitButton.textContent = digits[index];
      bitButton.ariaPressed = String(digits[index] === '1');
    });
  }

  /**
   * @param {BitField} field
   * @param {number} bitIndex
   */
  #createBitButton({ name, tone }, bitIndex) {
    const toggleBit = () => this.#onChange(this.#pattern ^ (1n << BigInt(bitIndex)));
    return h('button', {
      type: 'button',
      class: tone,
      tabindex: -1,
      'aria-label': `Bit ${bitIndex}, ${name}`,
      onclick: toggleBit,
    });
  }

  /**
   * The register is one stop for the Tab key, and the arrows move within it.
   * @param {KeyboardEvent} event
   */
  #moveFocus(event) {
    const next = this.#buttons[this.#buttons.findIndex((bitButton) => bitButton === event.target) + STEPS[event.key]];
    if (!next) return;
    event.preventDefault();
    for (const bitButton of this.#buttons) bitButton.tabIndex = bitButton === next ? 0 : -1;
    next.focus();
  }
}
