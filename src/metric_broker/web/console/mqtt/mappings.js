// Creates, edits and deletes the mappings that record MQTT topics as series.

import { formatGroup } from '../../client/index.js';
import { createField, createInput } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { openDialog, saveIfUnchanged } from '../dialogs.js';
import { containsGroup, formatRanges, parseRanges } from '../group-ranges.js';
import { getTimeZone } from '../time.js';

/** @import { MappingInfo, MetricApi } from '../../client/index.js' */
/** @import { Session } from '../session.js' */

const FIRST_DEFAULT_GROUP = 0x0100;
const GROUP_COUNT = 0x10000;
const EDITED_FIELDS = ['topic', 'groups', 'metric', 'fields', 'time_field', 'timezone'];

/**
 * Returns a writable Group that has no series, settings or mapping, or else the first writable one.
 * @param {Session} session
 * @param {MappingInfo[]} mappings
 */
async function chooseDefaultGroup(session, mappings) {
  const usedGroups = new Set(
    session.hasFlag('S') ? (await session.api.listGroups()).groups.map(({ group }) => group) : [],
  );
  const mappedRanges = mappings.flatMap(({ groups }) => groups);
  let fallback;
  for (let offset = 0; offset < GROUP_COUNT; offset++) {
    const group = formatGroup((FIRST_DEFAULT_GROUP + offset) % GROUP_COUNT);
    if (!session.hasFlag('P', group) || !session.hasFlag('W', group)) continue;
    if (!usedGroups.has(group) && !containsGroup(mappedRanges, group)) return group;
    fallback ??= group;
  }
  if (!fallback) throw new Error('Recording needs a key that may both publish to and change a Group');
  return fallback;
}

/**
 * Returns an unused mapping name that is also a valid metric name.
 * @param {string} topic
 * @param {MappingInfo[]} mappings
 */
function chooseDefaultName(topic, mappings) {
  const stem = (topic.match(/[a-zA-Z0-9]+/g)?.join('_') ?? 'mqtt').slice(-50).replace(/^(?=[\d_])/, 'mqtt_');
  let name = stem;
  for (let suffix = 2; mappings.some((mapping) => mapping.name === name); suffix++) name = `${stem}_${suffix}`;
  return name;
}

/**
 * Records one topic with the default settings.
 * @param {Session} session
 * @param {string} topic
 */
export async function recordTopic(session, topic) {
  const { mappings } = await session.api.mqtt.mappings.list();
  const groups = [await chooseDefaultGroup(session, mappings)];
  return session.api.mqtt.mappings.set(chooseDefaultName(topic, mappings), { topic, groups, expected: null });
}

/**
 * @param {Session} session
 * @param {string} [name] omitted to create a mapping
 */
export async function editMapping(session, name) {
  const collection = session.api.mqtt.mappings;
  const { mappings } = await collection.list();
  const before = mappings.find((mapping) => mapping.name === name);
  const nameInput = createInput({ value: name, required: true, disabled: Boolean(before) });
  const topicInput = createInput({
    value: before?.topic,
    required: true,
    class: 'mono',
    placeholder: 'tele/{device}/SENSOR',
  });
  const groupsInput = createInput({
    value: before ? formatRanges(before.groups) : await chooseDefaultGroup(session, mappings),
    required: true,
    class: 'mono',
  });
  const metricInput = createInput({ value: before?.metric, class: 'mono', placeholder: 'The name' });
  const fieldsInput = h(
    'textarea',
    { class: 'mono', rows: 2, spellcheck: 'false', placeholder: 'All' },
    before?.fields?.join('\n'),
  );
  const timeFieldInput = createInput({ value: before?.time_field, placeholder: 'The time of arrival' });
  const zoneInput = createInput({ value: before?.timezone ?? getTimeZone() });

  async function submit() {
    const fields = fieldsInput.value
      .split('\n')
      .map((line) => line.trim())
      .filter(Boolean);
    const definition = {
      topic: topicInput.value,
      groups: parseRanges(groupsInput.value),
      metric: metricInput.value.trim() || null,
      fields: fields.length ? fields : null,
      time_field: timeFieldInput.value.trim() || null,
      timezone: zoneInput.value.trim() || null,
    };
    await saveIfUnchanged('this mapping', before, EDITED_FIELDS, (expected) =>
      collection.set(nameInput.value, { ...definition, expected }),
    );
  }
  return openDialog(
    { title: before ? 'Edit mapping' : 'New mapping', action: 'Save', submit },
    createField('Name', nameInput),
    createField('Topic', topicInput, '{device} matches one level and becomes a label. + and # work too.'),
    createField('Groups', groupsInput, 'Where its series are stored. A Group holds 256 numeric ones.'),
    createField('Metric', metricInput, 'The start of each metric name.'),
    createField('Fields', fieldsInput, 'Patterns such as ENERGY_*, one a line.'),
    h(
      'div',
      { class: 'row fields' },
      createField('Time field', timeFieldInput),
      createField('Zone of that time', zoneInput),
    ),
  );
}

/**
 * @param {MetricApi} api
 * @param {string} name
 */
export function deleteMapping(api, name) {
  return openDialog(
    {
      title: `Stop recording ${name}?`,
      action: 'Delete',
      submit: () => api.mqtt.mappings.delete(name),
      destructive: true,
    },
    h('p', {}, 'Its series and their points stay, and devices still get its messages.'),
  );
}
