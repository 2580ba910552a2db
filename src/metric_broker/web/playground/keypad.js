// Keys for the x and y types, each with its hex digit. They are radio buttons, so the arrow keys work.

import { X_TYPES, Y_TYPES } from '../client/index.js';
import { h } from '../shared/dom.js';
import { formatHex } from './notation.js';

/** @import { YType } from '../client/dtypes.js' */

let lastId = 0;

export class Keypad {
  /** @type {Map<string, HTMLInputElement>} */
  #radios = new Map();

  /**
   * @param {'x' | 'y'} axis
   * @param {(type: YType) => void} onSelect
   */
  constructor(axis, onSelect) {
    const name = `keypad-${++lastId}`;
    const keys = (axis === 'x' ? X_TYPES : Y_TYPES).map((type) => {
      const radio = h('input', { type: 'radio', name, 'aria-label': type.name, onchange: () => onSelect(type) });
      this.#radios.set(type.name, radio);
      // The y digits fall into a row for each kind and a column for each width, with a hole at C.
      const layoutClass = axis === 'y' && type.digit === 0xd ? 'after-hole' : undefined;
      return h(
        'label',
        { class: layoutClass },
        radio,
        h('span', {}, h('small', {}, formatHex(type.digit, 1)), type.name),
      );
    });
    this.element = h('div', { class: `keypad tone-${axis}`, role: 'radiogroup', 'aria-label': `${axis} type` }, keys);
  }

  /** @param {string | undefined} typeName */
  show(typeName) {
    for (const [name, radio] of this.#radios) radio.checked = name === typeName;
  }
}
