// A form list of label names and values.

import { createInput } from '../shared/components.js';
import { createRowEditor } from './row-editor.js';

/** @import { Labels } from '../client/index.js' */

/** @param {string[]} label */
function createLabelRow([name, value]) {
  const nameInput = createInput({ value: name, required: true, size: 12, placeholder: 'site', 'aria-label': 'Label' });
  const valueInput = createInput({
    value,
    required: true,
    class: 'grow',
    placeholder: 'A',
    'aria-label': 'Label value',
  });
  return { controls: [nameInput, valueInput], read: () => [nameInput.value.trim(), valueInput.value] };
}

/** @param {Labels | null | undefined} labels */
export function createLabelEditor(labels) {
  const rows = createRowEditor('label', Object.entries(labels ?? {}), createLabelRow, () => ['', '']);
  return {
    element: rows.element,
    /** @returns {Labels} */
    read() {
      const entries = rows.read();
      const duplicate = entries.find(([name], index) => entries.findIndex(([other]) => other === name) < index);
      if (duplicate) throw new Error(`The label ${duplicate[0]} is given twice`);
      return Object.fromEntries(entries);
    },
  };
}
