// The dialogs that edit a tile, and a dashboard's own settings.

import { formatAddress } from '../../client/index.js';
import { createField, createInput, createSelect } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { openDialog } from '../dialogs.js';
import { splitList } from '../group-ranges.js';
import { PromqlInput } from '../promql-input.js';
import { createRowEditor } from '../row-editor.js';
import { isPlainSelector } from '../series.js';
import { parseDuration } from '../time.js';
import { parseNumber } from '../values.js';
import { MAX_TILE_SIZE, THRESHOLD_COLORS } from './document.js';

/** @import { Dashboard, DashboardVariable, MetricApi, Threshold, Tile } from '../../client/index.js' */
/** @import { Choice } from '../../shared/components.js' */

/** @type {Choice[]} */
export const TILE_TYPES = [
  ['chart', 'Chart'],
  ['value', 'Large value'],
  ['timeline', 'State timeline'],
  ['table', 'Table'],
  ['alerts', 'Active alerts'],
];
export const DEFAULT_SIZES = { chart: [6, 4], value: [3, 2], timeline: [6, 2], table: [6, 4], alerts: [6, 2] };

const ADDRESS_LIST = /^([0-9a-f]{4}:[0-9a-f]{4}[\s,]*)+$/i;

/**
 * A selector or an address list follows the socket. Any other expression has to be polled.
 * @param {string} text
 * @returns {Pick<Tile, 'select' | 'expr' | 'addresses'>}
 */
export function parseTileQuery(text) {
  if (!text) throw new Error('Enter a selector, an expression or some addresses');
  if (ADDRESS_LIST.test(text)) return { addresses: splitList(text).map(formatAddress) };
  return isPlainSelector(text) ? { select: text } : { expr: text };
}

/**
 * @param {string} text
 * @param {string} label
 */
function validateDuration(text, label) {
  if (!parseDuration(text)) throw new Error(`${label} must be a duration such as 5m, 1h or 7d, not "${text}"`);
  return text;
}

/** @param {Threshold} threshold */
function createThresholdRow({ above, below, color }) {
  const aboveInput = createInput({ value: above, size: 5, 'aria-label': 'Above' });
  const belowInput = createInput({ value: below, size: 5, 'aria-label': 'Below' });
  const colorSelect = createSelect(Object.keys(THRESHOLD_COLORS), color, { 'aria-label': 'Colour' });
  function read() {
    const [above, below] = [aboveInput, belowInput].map(({ value }) =>
      value.trim() ? parseNumber(value, 'A threshold') : undefined,
    );
    if ((above ?? below) === undefined) throw new Error('A threshold needs a number for Above, for Below, or for both');
    return /** @type {Threshold} */ ({ above, below, color: colorSelect.value });
  }
  return { controls: h('div', { class: 'row' }, colorSelect, 'above', aboveInput, 'below', belowInput), read };
}

/**
 * @param {MetricApi} api
 * @param {Tile | undefined} tile undefined to create one
 * @param {(tile: Tile) => Promise<unknown>} validate throws if the broker rejects the tile's query
 * @returns {Promise<Tile | undefined>} undefined if cancelled
 */
export async function editTile(api, tile, validate) {
  /** @type {(value: number) => HTMLInputElement} */
  const createSizeInput = (value) => createInput({ type: 'number', min: 1, max: MAX_TILE_SIZE, required: true, value });
  const typeSelect = createSelect(TILE_TYPES, tile?.type ?? 'chart', { onchange: updateFields });
  const titleInput = createInput({ value: tile?.title, class: 'grow' });
  const queryText = tile?.select ?? tile?.expr ?? tile?.addresses?.join(', ');
  const queryInput = new PromqlInput(
    api,
    { 'aria-label': 'Series', placeholder: 'boiler_temp{site="$site"}' },
    queryText,
  );
  const unitInput = createInput({ value: tile?.unit, size: 10, placeholder: "The Tag's own" });
  const staleInput = createInput({ value: tile?.stale_after, size: 12, placeholder: 'max gap, or 5m' });
  const [widthInput, heightInput] = (tile ? [tile.width, tile.height] : DEFAULT_SIZES.chart).map(createSizeInput);
  const thresholdEditor = createRowEditor(
    'threshold',
    tile?.thresholds ?? [],
    createThresholdRow,
    () => /** @type {Threshold} */ ({ color: 'red' }),
  );
  const dataFields = h(
    'fieldset',
    { class: 'stack' },
    h(
      'div',
      { class: 'field' },
      h('small', {}, 'Series: a selector, a PromQL expression, or addresses'),
      h('div', { class: 'row' }, queryInput.element),
    ),
    h('div', { class: 'row fields' }, createField('Unit', unitInput), createField('Stale after', staleInput)),
    thresholdEditor.element,
  );
  /** @type {Tile | undefined} */
  let result;

  function updateFields() {
    const type = /** @type {Tile['type']} */ (typeSelect.value);
    dataFields.hidden = dataFields.disabled = type === 'alerts';
    if (!tile) [widthInput.valueAsNumber, heightInput.valueAsNumber] = DEFAULT_SIZES[type];
  }

  async function submit() {
    const type = /** @type {Tile['type']} */ (typeSelect.value);
    const layout = {
      type,
      title: titleInput.value,
      width: widthInput.valueAsNumber,
      height: heightInput.valueAsNumber,
    };
    if (type === 'alerts') return void (result = layout);
    const staleAfter = staleInput.value.trim();
    const edited = {
      ...layout,
      ...parseTileQuery(queryInput.control.value.trim()),
      unit: unitInput.value || undefined,
      stale_after: staleAfter ? validateDuration(staleAfter, 'Stale after') : undefined,
      thresholds: thresholdEditor.read(),
    };
    await validate(edited);
    result = edited;
  }

  updateFields();
  await openDialog(
    { title: tile ? 'Edit tile' : 'New tile', action: 'Apply', submit },
    createField('Title', titleInput),
    h(
      'div',
      { class: 'row fields' },
      createField('Type', typeSelect),
      createField('Width', widthInput),
      createField('Height', heightInput),
    ),
    dataFields,
  );
  return result;
}

/** @param {DashboardVariable} variable */
function createVariableRow({ label, value }) {
  const labelInput = createInput({
    value: label,
    required: true,
    pattern: '\\w+',
    size: 12,
    placeholder: 'site',
    'aria-label': 'Variable label',
  });
  const valueInput = createInput({ value, class: 'grow', placeholder: 'Default value', 'aria-label': 'Default value' });
  return {
    controls: [labelInput, valueInput],
    read: () => ({ label: labelInput.value, value: valueInput.value || undefined }),
  };
}

/**
 * Changes a draft's title, range and variables.
 * @param {Dashboard} draft
 */
export function editSettings(draft) {
  const titleInput = createInput({ value: draft.title, required: true });
  const rangeInput = createInput({ value: draft.range, required: true });
  const variableEditor = createRowEditor('variable', draft.variables, createVariableRow, () => ({ label: '' }));
  const submit = () =>
    Object.assign(draft, {
      title: titleInput.value,
      range: validateDuration(rangeInput.value.trim(), 'Range'),
      variables: variableEditor.read(),
    });
  return openDialog(
    { title: 'Dashboard settings', action: 'Apply', submit },
    createField('Title', titleInput),
    createField('Range', rangeInput, 'How far back charts and timelines reach.'),
    h(
      'small',
      {},
      'A variable lets viewers pick a value of its label. Tiles use it as in ',
      h('code', {}, 'temp{site="$site"}'),
      '.',
    ),
    variableEditor.element,
  );
}
