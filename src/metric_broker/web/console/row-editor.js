// A form list whose rows can be added and removed.

import { createButton } from '../shared/components.js';
import { h } from '../shared/dom.js';

/** @import { Child } from '../shared/dom.js' */

/**
 * @template Item
 * @param {string} noun names a row in button labels
 * @param {Item[]} items
 * @param {(item: Item) => { controls: Child, read: () => Item }} makeRow
 * @param {(count: number) => Item} makeItem returns a new row's initial values
 * @returns {{ element: HTMLElement, read: () => Item[] }}
 */
export function createRowEditor(noun, items, makeRow, makeItem) {
  /** @type {Set<() => Item>} */
  const readers = new Set();
  const list = h('div', { class: 'rows' });
  const addButton = createButton(`Add ${noun}`, () => addRow(makeItem(readers.size)).querySelector('input')?.focus(), {
    class: 'small',
  });

  /** @param {Item} item */
  function addRow(item) {
    const { controls, read } = makeRow(item);
    function removeRow() {
      readers.delete(read);
      row.remove();
      addButton.focus();
    }
    const row = h(
      'div',
      { class: 'row' },
      controls,
      createButton('×', removeRow, { class: 'quiet', 'aria-label': `Remove ${noun}` }),
    );
    readers.add(read);
    return list.appendChild(row);
  }
  for (const item of items) addRow(item);
  return {
    element: h('div', { class: 'row-editor' }, list, addButton),
    read: () => [...readers].map((read) => read()),
  };
}
