// Edits retention. Before a reduction it shows what the next sweep would delete, and asks for confirmation.

import { createField, createInput } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { getChangedFields, openDialog, saveIfUnchanged } from '../dialogs.js';

import { formatQuantity, formatCount } from '../values.js';

/** @import { GroupInfo, MetricApi, Retention } from '../../client/index.js' */

const MAX_RETENTION_DAYS = 1_000_000;
const DAY_MS = 86_400_000;
const MAX_LISTED_GROUPS = 12;

/** @param {Retention} retention */
export function formatDays({ retention_days: days }) {
  return days === MAX_RETENTION_DAYS ? 'for ever' : formatQuantity(days ?? 0, 'day');
}

/** @param {Retention} retention */
export function formatCap({ max_points: cap }) {
  return cap ? formatQuantity(cap, 'point') : 'no cap';
}

/** @param {Retention} retention */
export function formatRetention(retention) {
  const days = retention.retention_days === MAX_RETENTION_DAYS ? 'for ever' : `for ${formatDays(retention)}`;
  return `${days}, ${retention.max_points ? 'at most' : 'with'} ${formatCap(retention)}`;
}

/**
 * @param {Retention} retention
 * @param {Retention} [defaults] what an empty field falls back on
 */
function createRetentionFields(retention, defaults) {
  const days = createInput({
    type: 'number',
    min: 1,
    max: MAX_RETENTION_DAYS,
    value: retention.retention_days,
    required: !defaults,
  });
  const cap = createInput({ type: 'number', min: 1, value: retention.max_points, placeholder: 'no cap' });
  const daysHint = defaults ? `Empty follows the defaults: ${formatRetention(defaults)}.` : '1000000 is for ever.';
  return {
    fields: [
      createField('Retention in days', days, `Counted from when a point was stored. ${daysHint}`),
      createField('Max points', cap, 'A Group keeps only this many of its newest points.'),
    ],
    read: () => ({
      retention_days: days.value ? days.valueAsNumber : null,
      max_points: cap.value ? cap.valueAsNumber : null,
    }),
  };
}

/**
 * @param {MetricApi} api
 * @param {string} group
 */
export async function editGroup(api, group) {
  const [before, defaults] = await Promise.all([api.getGroup(group), api.getDefaults()]);
  const name = createInput({ value: before.name });
  const { fields, read } = createRetentionFields(before, defaults);

  async function submit() {
    const own = read();
    const isInvalid = own.max_points && !own.retention_days;
    if (!isInvalid && !(await confirmReduction(api, [before], before.effective, own.retention_days ? own : defaults)))
      return false;
    const changes = getChangedFields(before, { name: name.value || null, ...own });
    const changesRetention = 'retention_days' in changes || 'max_points' in changes;
    const checkedFields = [...Object.keys(changes), ...(changesRetention ? ['effective'] : [])];
    return saveIfUnchanged(`Group ${group}`, before, checkedFields, (expected) =>
      api.setGroup(group, { ...changes, expected }),
    );
  }
  return openDialog({ title: `Group ${group}`, action: 'Save', submit }, createField('Name', name), fields);
}

/** @param {MetricApi} api */
export async function editDefaults(api) {
  const before = await api.getDefaults();
  const { fields, read } = createRetentionFields(before);

  async function submit() {
    const affectedGroups = (await api.listGroups()).groups.filter((group) => !group.retention_days);
    if (!(await confirmReduction(api, affectedGroups, before, read()))) return false;
    return saveIfUnchanged('the defaults', before, ['retention_days', 'max_points'], (expected) =>
      api.setDefaults({ ...read(), expected }),
    );
  }
  const description = h('p', { class: 'muted' }, 'For every Group that has no retention of its own.');
  return openDialog({ title: 'Defaults', action: 'Save', submit }, description, fields);
}

/**
 * @param {MetricApi} api
 * @param {GroupInfo[]} groups those that the change applies to
 * @param {Retention} before
 * @param {Retention} after
 */
async function confirmReduction(api, groups, before, after) {
  const [days, cap] = [after.retention_days ?? MAX_RETENTION_DAYS, after.max_points ?? Infinity];
  const isShorter = days < (before.retention_days ?? MAX_RETENTION_DAYS);
  const isSmaller = cap < (before.max_points ?? Infinity);
  if (!isShorter && !isSmaller) return true;

  const lastDay = new Date(Date.now() - days * DAY_MS).toISOString().split('T')[0];
  const request = { groups: groups.map(({ group }) => group), retention_days: days, max_points: after.max_points };
  const previews = groups.length ? (await api.previewRetention(request)).groups : [];
  const deletedCount = previews.reduce((sum, { deleted }) => sum + deleted, 0);
  const items = previews
    .toSorted((a, b) => b.deleted - a.deleted)
    .slice(0, MAX_LISTED_GROUPS)
    .map(({ group, count, deleted }) => {
      const { name } = groups.find((info) => info.group === group) ?? {};
      return h(
        'li',
        {},
        h('span', { class: 'mono' }, group),
        name && ` ${name}`,
        `: ${formatCount(deleted)} of ${formatQuantity(count, 'point')}`,
      );
    });
  return openDialog(
    { title: 'Keep less?', action: 'Keep less', destructive: true },
    h('p', {}, 'From the next daily sweep on, at midnight UTC, this permanently deletes:'),
    h(
      'ul',
      {},
      days < MAX_RETENTION_DAYS &&
        h(
          'li',
          {},
          `every point and audit entry stored over ${formatQuantity(days, 'day')} ago, at first those up to ${lastDay}`,
        ),
      cap < Infinity && h('li', {}, `all but the newest ${formatQuantity(cap, 'point')} of a Group`),
    ),
    groups.length
      ? h(
          'p',
          {},
          'The next sweep deletes ',
          h('b', {}, formatQuantity(deletedCount, 'point')),
          ' of those stored now:',
        )
      : h('p', {}, 'No Group follows the defaults yet.'),
    items.length > 0 &&
      h(
        'ul',
        {},
        items,
        previews.length > items.length && h('li', {}, `and ${previews.length - items.length} more Groups`),
      ),
  );
}
