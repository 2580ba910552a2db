// One Group: its settings and its series.

import { formatGroup } from '../../client/index.js';
import {
  createButton,
  createEmptyState,
  createForm,
  createInput,
  Notice,
  createTable,
} from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { formatZonedSecond } from '../time.js';
import { setChildrenKeepingFocus } from '../focus.js';
import { buildPageUrl, getPageQuery } from '../navigation.js';
import {
  createActionsCell,
  createActionsHeading,
  createNumberHeading,
  createPageHeading,
  createRowButton,
  createPlaceholder,
} from '../page-components.js';
import { formatQuantity, formatRounded, formatCount } from '../values.js';
import { formatSelector } from '../series.js';
import { openPurgeDialog } from './purge.js';
import { editGroup, formatRetention } from './retention.js';
import { editTag } from './tag-editor.js';

/** @import { SeriesSummary } from '../../client/index.js' */
/** @import { PageContext } from '../navigation.js' */

/** @typedef {{ edit: (address: string) => unknown, purge: (target: string) => unknown }} Actions */

const SERIES_PER_PAGE = 500;

/**
 * @param {PageContext} context
 * @param {string} name the Group, from the URL path
 */
export async function showGroup({ root, session }, name) {
  const { api } = session;
  const group = formatGroup(name);
  const canWrite = session.hasFlag('W', group);
  const notice = new Notice();

  /** @type {Actions} */
  const actions = {
    edit: (address) => notice.run(async () => (await editTag(api, address)) && renderPage()),
    purge: (target) =>
      notice.run(async () => {
        const deleted = await openPurgeDialog(api, target);
        if (deleted === undefined) return;
        await renderPage();
        notice.show(`Deleted ${formatQuantity(deleted, 'point')} of ${target}.`);
      }),
  };

  async function renderPage() {
    const listing = api.series({ groups: [group], limit: SERIES_PER_PAGE, page: getPageQuery().page });
    const [info, { series, next }] = await Promise.all([api.getGroup(group), listing]);
    const title = [h('a', { href: buildPageUrl('groups') }, 'Groups'), ` / ${group} `, info.name];
    const description = `Keeps points ${formatRetention(info.effective)}${info.retention_days ? '' : ', by the defaults'}.`;
    const buttons = [
      createButton('Edit Group', () => notice.run(async () => (await editGroup(api, group)) && renderPage())),
      createButton('Purge Group', () => actions.purge(group), { class: 'danger' }),
    ];
    const card = h(
      'section',
      { class: 'card' },
      h('header', {}, h('h2', { class: 'grow' }, 'Series'), canWrite && createTagForm(group, actions, notice)),
      series.length
        ? createSeriesTable(series, canWrite ? actions : undefined)
        : createEmptyState('No points in this Group', 'A Tag is listed from its first point on.'),
    );
    const nextPageLink = next && h('a', { href: buildPageUrl(`groups/${group}`, { page: next }) }, 'Next series');
    setChildrenKeepingFocus(
      root,
      createPageHeading(title, description, canWrite && buttons),
      notice.element,
      card,
      nextPageLink,
    );
  }
  await renderPage();
}

/**
 * Creates a form that edits any Tag, including one with no points yet.
 * @param {string} group
 * @param {Actions} actions
 * @param {Notice} notice
 */
function createTagForm(group, actions, notice) {
  const tag = createInput({ class: 'mono', size: 5, required: true, placeholder: '3E01', 'aria-label': 'Tag' });
  const submit = () => actions.edit(`${group}:${tag.value.trim().toUpperCase()}`);
  return createForm({ class: 'row' }, notice, submit, tag, h('button', {}, 'Set up a Tag'));
}

/**
 * @param {SeriesSummary[]} series
 * @param {Actions} [actions]
 */
function createSeriesTable(series, actions) {
  const headings = [
    'Tag',
    'Name',
    'Dtype',
    'Unit',
    'Interpolation',
    createNumberHeading('Points'),
    'First x',
    'Last x',
    createActionsHeading(),
  ];
  return createTable(
    'Series',
    headings,
    series.map((summary) => createSeriesRow(summary, actions)),
  );
}

/**
 * @param {SeriesSummary} series
 * @param {Actions} [actions]
 */
function createSeriesRow(
  { address, name, metric, labels, text_states, dtype, unit, interpolation, discrimination, count, first_x, last_x },
  actions,
) {
  return h(
    'tr',
    {},
    h('td', { class: 'mono' }, h('a', { href: buildPageUrl('data', { series: address }) }, address)),
    h(
      'td',
      { class: 'wrap' },
      name || createPlaceholder(),
      metric && h('div', { class: 'mono muted' }, formatSelector(labels, metric)),
    ),
    h('td', { class: 'mono muted' }, dtype),
    h(
      'td',
      { class: 'short' },
      unit,
      unit && ' ',
      discrimination && h('span', { class: 'badge' }, text_states ? 'text' : discrimination),
    ),
    h('td', { class: 'muted' }, interpolation),
    h('td', { class: 'number' }, formatCount(count)),
    [first_x, last_x].map((x) =>
      h('td', { class: 'muted' }, typeof x === 'string' ? formatZonedSecond(x) : formatRounded(x)),
    ),
    createActionsCell(
      actions && createRowButton('Edit', address, () => actions.edit(address)),
      actions && createRowButton('Purge', address, () => actions.purge(address), { destructive: true }),
    ),
  );
}
