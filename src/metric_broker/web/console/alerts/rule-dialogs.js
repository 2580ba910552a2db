// The dialogs that edit, mute and delete a rule.

import { formatTime } from '../../client/index.js';
import { createCheckField, createField, createInput, createSelect } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { getChangedFields, openDialog, saveIfUnchanged } from '../dialogs.js';
import { formatRanges, parseRanges } from '../group-ranges.js';
import { createLabelEditor } from '../label-editor.js';
import { PromqlInput } from '../promql-input.js';
import { formatZonedTime, getCurrentTime, parseDuration, parseZonedTime } from '../time.js';
import { RulePreview } from './preview.js';

/** @import { MetricApi, Rule } from '../../client/index.js' */
/** @import { Choice } from '../../shared/components.js' */

/** @type {Choice[]} */
const RULE_TYPES = [
  ['condition', 'Alert on a condition'],
  ['silence', 'Alert on silence'],
  ['record', 'Record an expression'],
];
/** @type {Record<string, string>} */
const EXAMPLES = {
  condition: 'boiler_temp{site="A"} > 80',
  silence: 'boiler_temp',
  record: 'avg_over_time(boiler_temp[1h])',
};

/**
 * @param {MetricApi} api
 * @param {string} [name] omitted to create a rule
 */
export async function editRule(api, name) {
  const [before, { channels }] = await Promise.all([name ? api.rules.get(name) : undefined, api.alerts.listChannels()]);
  const initialType = before?.kind === 'record' ? 'record' : before?.silent_for ? 'silence' : 'condition';
  const nameInput = createInput({ value: name, required: true, disabled: Boolean(before) });
  const typeSelect = createSelect(RULE_TYPES, initialType, {
    onchange: updateFields,
    disabled: before?.kind === 'record',
  });
  const expressionInput = new PromqlInput(api, { 'aria-label': 'Expression', required: true }, before?.expr);
  const inputs = {
    for: createInput({ value: before?.for, size: 8, placeholder: 'at once' }),
    silent_for: createInput({ value: before?.silent_for, size: 8, required: true, placeholder: '10m' }),
    keep_firing_for: createInput({ value: before?.keep_firing_for, size: 8, placeholder: '0s' }),
    every: createInput({ value: before?.every, size: 8, placeholder: '10s' }),
    summary: createInput({ value: before?.summary, placeholder: 'Boiler {{ $labels.site }} is at {{ $value }}' }),
    metric: createInput({ value: before?.metric, required: true, class: 'mono', placeholder: 'boiler_temp:1h' }),
    groups: createInput({
      value: formatRanges(before?.groups ?? []),
      required: true,
      class: 'mono',
      placeholder: '0F00-0FFF',
    }),
    from: createInput({ value: before?.from && formatZonedTime(before.from), placeholder: 'now' }),
  };
  const channelNames = [...new Set([...channels.map((channel) => channel.name), ...(before?.notify ?? [])])];
  const channelCheckboxes = channelNames.map((value) =>
    createInput({ type: 'checkbox', value, checked: before?.notify?.includes(value) }),
  );
  const labelEditor = createLabelEditor(before?.labels);
  const noChannelsHint = h(
    'small',
    {},
    'Nobody is notified until the operator runs ',
    h('code', {}, 'metric-broker channel add'),
    '.',
  );

  /** @type {[string[], HTMLFieldSetElement][]} each part of the form, with the rule types that have it */
  const parts = [];
  /** @type {(types: string[], ...content: HTMLElement[]) => HTMLElement} */
  const createPart = (types, ...content) => {
    const fieldset = h('fieldset', {}, content);
    parts.push([types, fieldset]);
    return fieldset;
  };

  function updateFields() {
    for (const [types, fieldset] of parts) fieldset.hidden = fieldset.disabled = !types.includes(typeSelect.value);
    expressionInput.control.placeholder = EXAMPLES[typeSelect.value];
  }

  /** @returns {Rule} */
  function readRule() {
    /** @type {(field: keyof typeof inputs) => string | null} */
    const readText = (field) => (inputs[field].matches(':disabled') ? null : inputs[field].value.trim() || null);
    const isAlert = typeSelect.value !== 'record';
    return {
      kind: isAlert ? 'alert' : 'record',
      expr: expressionInput.control.value.trim(),
      for: readText('for'),
      silent_for: readText('silent_for'),
      keep_firing_for: readText('keep_firing_for'),
      every: readText('every'),
      summary: readText('summary'),
      metric: readText('metric'),
      groups: isAlert ? null : parseRanges(inputs.groups.value),
      from: readText('from') && formatTime(parseZonedTime(inputs.from.value, 'From')),
      notify: isAlert ? channelCheckboxes.filter(({ checked }) => checked).map(({ value }) => value) : [],
      labels: labelEditor.read(),
    };
  }

  async function submit() {
    const changes = getChangedFields(before ?? {}, readRule());
    await saveIfUnchanged('this rule', before, Object.keys(changes), (expected) =>
      api.rules.set(nameInput.value, { ...changes, expected }),
    );
  }

  const lifetime = new AbortController();
  const preview = new RulePreview(api, readRule, lifetime.signal);
  const alertTypes = ['condition', 'silence'];
  const conditionFields = h(
    'div',
    { class: 'stack', oninput: () => preview.clear() },
    h('div', { class: 'row fields' }, createField('Name', nameInput), createField('Type', typeSelect)),
    h('div', { class: 'field' }, h('small', {}, 'Expression'), h('div', { class: 'row' }, expressionInput.element)),
    h(
      'div',
      { class: 'row fields' },
      createPart(['condition'], createField('For', inputs.for)),
      createPart(['silence'], createField('Silent for', inputs.silent_for)),
      createPart(alertTypes, createField('Keep firing for', inputs.keep_firing_for)),
      createField('Every', inputs.every),
      createPart(['record'], createField('Metric', inputs.metric)),
      createPart(['record'], createField('Groups', inputs.groups)),
      createPart(['record'], createField('From', inputs.from)),
    ),
  );
  const notifyFields = channelCheckboxes.length
    ? channelCheckboxes.map((checkbox) => createCheckField(checkbox.value, checkbox))
    : noChannelsHint;
  const alertFields = [
    createPart(alertTypes, createField('Summary', inputs.summary)),
    createPart(
      alertTypes,
      h('div', { class: 'row', role: 'group', 'aria-label': 'Notify' }, h('small', {}, 'Notify'), notifyFields),
    ),
  ];
  updateFields();
  await openDialog(
    { title: before ? 'Edit rule' : 'New rule', action: 'Save', submit, wide: true },
    conditionFields,
    preview.element,
    alertFields,
    labelEditor.element,
  );
  lifetime.abort();
}

/**
 * @param {MetricApi} api
 * @param {string} name
 */
export function muteRule(api, name) {
  const untilInput = createInput({ value: '1h', required: true });
  function submit() {
    const duration = parseDuration(untilInput.value.trim());
    const until = duration ? getCurrentTime() + duration : parseZonedTime(untilInput.value, 'The end');
    if (until <= getCurrentTime()) throw new Error('The end must be in the future');
    return api.rules.set(name, { muted_until: formatTime(until) });
  }
  return openDialog(
    { title: `Mute ${name}`, action: 'Mute', submit },
    createField(
      'For or until',
      untilInput,
      'A duration such as 8h, or a time. The rule still fires, but notifies nobody.',
    ),
  );
}

/**
 * @param {MetricApi} api
 * @param {string} name
 */
export function deleteRule(api, name) {
  return openDialog(
    { title: `Delete ${name}?`, action: 'Delete', submit: () => api.rules.delete(name), destructive: true },
    h('p', {}, 'It is no longer evaluated. Points that it has recorded stay.'),
  );
}
