// The form with the fields of each kind of query. Leaving a changed field applies it.

import { createCheckField, createField, createForm, createInput, createSelect } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { splitList } from '../group-ranges.js';
import { PromqlInput } from '../promql-input.js';
import { INTERPOLATIONS } from '../series.js';
import { formatX, parseX } from '../values.js';
import { DEFAULT_FUNCTIONS, DEFAULT_POINTS } from './query.js';
import { formatUrlX } from './view.js';

/** @import { MetricApi } from '../../client/index.js' */
/** @import { Notice } from '../../shared/components.js' */
/** @import { View } from './view.js' */

const FUNCTIONS =
  'mean min max median stddev count sum first last increase delta integral time_weighted_mean durations'.split(' ');

/**
 * @param {MetricApi} api
 * @param {View} view
 * @param {() => void} onChange
 * @param {Notice} notice
 * @returns {HTMLFormElement | undefined} undefined for a kind that has no fields
 */
export function createOptionsForm(api, view, onChange, notice) {
  const fields = createKindFields(api, view);
  if (!fields) return undefined;
  const interpolation = createSelect([['', "The Tag's own"], ...INTERPOLATIONS], view.interpolation ?? '', {
    name: 'interpolation',
  });
  const maxGap = createInput({ name: 'max_gap', value: view.max_gap, placeholder: "The Tag's own", size: 11 });
  return createForm(
    { class: 'row fields options', onchange: onChange, novalidate: true },
    notice,
    onChange,
    fields,
    view.kind !== 'expr' && [createField('Interpolation', interpolation), createField('Max gap', maxGap)],
    h('button', {}, 'Run'),
    view.kind === 'aggregate' && createFunctionCheckboxes(view),
  );
}

/**
 * @param {MetricApi} api
 * @param {View} view
 */
function createKindFields(api, { kind, points = DEFAULT_POINTS, x, every, step, expr, functions = '' }) {
  if (kind === 'resample')
    return [createField('Points', createInput({ name: 'points', type: 'number', min: 1, value: points }))];
  if (kind === 'aggregate') {
    const percentiles = functions.split(',').flatMap((name) => /^p(\d.*)/.exec(name)?.[1] ?? []);
    return [
      createField(
        'Every',
        createInput({ name: 'every', value: every, placeholder: 'auto, or 15m, 1d, 1mo', size: 18 }),
      ),
      createField(
        'Percentiles',
        createInput({ name: 'percentiles', value: percentiles.join(', '), placeholder: '5, 95', size: 9 }),
      ),
    ];
  }
  if (kind === 'expr') {
    const attributes = { name: 'expr', 'aria-label': 'Expression', placeholder: 'avg by (site) (boiler_temp)' };
    return [
      new PromqlInput(api, attributes, expr).element,
      createField('Step', createInput({ name: 'step', value: step, placeholder: 'auto', size: 5 })),
    ];
  }
  if (kind !== 'at') return undefined;
  const placeholder = 'The middle of the range, or a list with commas';
  return [
    createField(
      'At',
      createInput({ name: 'x', value: x?.split(',').map(formatUrlXAsZoned).join(', '), size: 48, placeholder }),
    ),
  ];
}

/** @param {string} text left as it is if invalid, so that the query reports it */
function formatUrlXAsZoned(text) {
  try {
    return formatX(parseX(text, 'At'));
  } catch {
    return text;
  }
}

/** @param {View} view */
function createFunctionCheckboxes({ functions = DEFAULT_FUNCTIONS }) {
  const checkboxes = FUNCTIONS.map((value) =>
    createCheckField(
      value,
      createInput({ type: 'checkbox', name: 'functions', value, checked: functions.split(',').includes(value) }),
    ),
  );
  return h('div', { class: 'row functions', role: 'group', 'aria-label': 'Functions' }, checkboxes);
}

/**
 * Returns the form's values as view fields. Invalid ones are kept, so that the query fails and no older result stays.
 * @param {HTMLFormElement} form
 * @returns {View}
 */
export function readOptionsForm(form) {
  const data = new FormData(form);
  const { percentiles = '', ...values } = Object.fromEntries(
    [...data.keys()].map((name) => [name, data.getAll(name).join(',').trim() || undefined]),
  );
  if (data.has('percentiles')) {
    values.functions = [
      ...splitList(values.functions ?? ''),
      ...splitList(percentiles).map((rank) => `p${rank.replace(/^p|%$/g, '')}`),
    ].join(',');
  }
  values.x &&= values.x.split(',').map(formatZonedXAsUrl).join(',');
  return values;
}

/** @param {string} text left as it is if invalid, so that the query reports it */
function formatZonedXAsUrl(text) {
  try {
    return formatUrlX(parseX(text, 'At'));
  } catch {
    return text.trim();
  }
}
