// One message in three forms: ops, bytes and JSON. Editing any of them rewrites the other two.

import { decodeFrame, decodeJsonFrame, encodeFrame, encodeJsonFrame, explainFrame } from '../client/index.js';
import { formatBytes, parseBytes } from '../client/index.js';
import { createButton, createField, Notice } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { createByteView } from './frame-view.js';
import { formatQuantity } from './notation.js';
import { OpEditor } from './op-editor.js';
import { createCard, parseOnInput, syncControl } from './panels.js';
import { getCurrentGroup, groupChanges, toFrameTool, toLiveTool } from './shared-state.js';

/** @import { OpInput } from '../client/index.js' */

const X = '2026-11-02T10:00:00.5Z';

/** @type {Record<string, (group: string) => OpInput[]>} */
const EXAMPLES = {
  'Two ops': (group) => [
    { op: 'sub-group', group, ack: true },
    { op: 'pub', group, tag: '3E01', y: 23.5 },
  ],
  'Own time': (group) => [{ op: 'pub', group, tag: '4F01', x: X, y: 23.5, ack: true }],
  Resume: (group) => [{ op: 'sub-group', group, since: 'latest' }],
  Delivery: (group) => [{ op: 'meas', group, tag: '3E01', x: X, y: 23.5 }],
  Error: (group) => [{ op: 'pub:error', group, tag: '3E01', y: 23.5, code: 'forbidden' }],
};

export function createFrameTool() {
  /** @type {Uint8Array | undefined} */
  let frame;
  const [opsNotice, textNotice] = [new Notice(), new Notice()];
  const [bytesInput, jsonInput] = [2, 4].map((rows) => h('textarea', { class: 'mono', rows, spellcheck: 'false' }));
  const explanation = h('div');
  const size = h('span', { class: 'badge' });
  const toLive = createButton('Take to Live', () => frame && toLiveTool.open(frame), { class: 'small' });
  const editor = new OpEditor(() => opsNotice.run(() => showFrame(() => encodeFrame(editor.read()), editor)));

  /**
   * @param {() => Uint8Array} buildFrame if it throws, the other forms are cleared
   * @param {unknown} [source] the form being edited
   */
  function showFrame(buildFrame, source) {
    frame = undefined;
    opsNotice.clear();
    textNotice.clear();
    try {
      frame = buildFrame();
    } finally {
      const { ops, error } = explainFrame(frame ?? new Uint8Array());
      setChildren(explanation, frame ? createByteView(frame) : h('p', { class: 'muted' }, 'There is no message yet.'));
      setChildren(size, formatQuantity(frame?.length ?? 0, 'byte'));
      toLive.disabled = !frame;
      syncControl(bytesInput, frame ? formatBytes(frame) : '', source);
      syncControl(jsonInput, frame && !error ? convertToJson(frame, textNotice) : '', source);
      if (source !== editor) editor.show(ops);
    }
  }

  parseOnInput(bytesInput, textNotice, (text) => showFrame(() => parseBytes(text), bytesInput));
  parseOnInput(jsonInput, textNotice, (text) => showFrame(() => convertToBytes(text), jsonInput));
  groupChanges.add(({ from, to }) => from !== to && editor.moveGroup(from, to));
  toFrameTool.receive = (received) => {
    if (typeof received !== 'string') return showFrame(() => received);
    jsonInput.value = received;
    jsonInput.dispatchEvent(new Event('input'));
  };

  const examples = Object.entries(EXAMPLES).map(([label, buildOps]) =>
    createButton(label, () => showFrame(() => encodeFrame(buildOps(getCurrentGroup()))), { class: 'small' }),
  );
  examples[0].click();

  const exampleRow = h('div', { class: 'row' }, h('small', {}, 'Try'), examples);
  return h(
    'div',
    { class: 'columns even' },
    h(
      'div',
      { class: 'stack' },
      createCard('Compose', editor.addButton, exampleRow, editor.element, opsNotice.element),
      createCard('Decode', null, createField('Bytes', bytesInput), createField('JSON', jsonInput), textNotice.element),
    ),
    createCard('Byte by byte', [size, toLive], explanation),
  );
}

/**
 * Converts a JSON message. If it is invalid, the error starts with the code that the broker would reply with.
 * @param {string} text
 */
function convertToBytes(text) {
  try {
    return encodeFrame(decodeJsonFrame(text));
  } catch (error) {
    const { message } = /** @type {Error} */ (error);
    const code = message.startsWith('op must')
      ? 'unknown_op'
      : /ops, not \d{4}/.test(message)
        ? 'limit'
        : 'bad_request';
    throw new Error(`${code}: ${message}`);
  }
}

/**
 * @param {Uint8Array} frame a well-formed frame
 * @param {Notice} notice shows the reason if the frame has no JSON form
 */
function convertToJson(frame, notice) {
  try {
    return encodeJsonFrame(decodeFrame(frame)).replaceAll('},{', '},\n {');
  } catch (error) {
    notice.show(`These bytes have no JSON form: ${/** @type {Error} */ (error).message}`, 'warning');
    return '';
  }
}
