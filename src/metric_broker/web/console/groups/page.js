// The Groups page: each Group's settings beside those in effect, and the defaults.

import { formatGroup } from '../../client/index.js';
import { createButton, createForm, createInput, Notice, createTable } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { setChildrenKeepingFocus } from '../focus.js';
import { buildPageUrl, getPagePath } from '../navigation.js';
import {
  createActionsCell,
  createActionsHeading,
  createPageHeading,
  createRowButton,
  createPlaceholder,
} from '../page-components.js';
import { createDemoHint } from '../series.js';
import { createKeySignInButton } from '../sign-in-form.js';
import { createForwardsCard } from './forwards.js';
import { showGroup } from './group-page.js';
import { editDefaults, editGroup, formatCap, formatDays, formatRetention } from './retention.js';

/** @import { GroupInfo } from '../../client/index.js' */
/** @import { PageContext } from '../navigation.js' */

const DESCRIPTION = 'A Group holds Tags, and is what claims and retention apply to.';

/** @param {PageContext} context */
export async function showGroupsPage(context) {
  const [, group] = getPagePath();
  if (group) return showGroup(context, group);

  const { root, session } = context;
  const { api } = session;
  const notice = new Notice();
  /** @type {(group: string) => Promise<void>} */
  const edit = (group) => notice.run(async () => (await editGroup(api, formatGroup(group))) && renderPage());

  async function renderPage() {
    const forwardListing = session.me.admin ? api.listForwards() : { forwards: [] };
    const [{ groups }, defaults, { forwards }] = await Promise.all([
      api.listGroups(),
      api.getDefaults(),
      forwardListing,
    ]);
    const groupInput = createInput({
      class: 'mono',
      size: 5,
      required: true,
      placeholder: '000C',
      'aria-label': 'Group',
    });
    const setupForm = createForm(
      { class: 'row' },
      notice,
      () => edit(groupInput.value.trim()),
      groupInput,
      h('button', {}, 'Set up a Group'),
    );
    const headings = ['Group', 'Name', 'Retention', 'Max points', 'In effect', createActionsHeading()];
    const rows = groups.map((info) => createGroupRow(info, session.hasFlag('W', info.group) ? edit : undefined));
    const defaultsCard = h(
      'section',
      { class: 'card padded row', 'aria-label': 'Defaults' },
      h(
        'div',
        { class: 'grow' },
        h('h2', {}, 'Defaults'),
        h('p', { class: 'muted' }, `A Group with no retention of its own keeps points ${formatRetention(defaults)}.`),
      ),
      session.me.admin &&
        createButton('Edit defaults', () => notice.run(async () => (await editDefaults(api)) && renderPage())),
      session.isLikelyAdminToken && [
        createPlaceholder('Changing them takes an admin key.'),
        createKeySignInButton(session),
      ],
    );
    setChildrenKeepingFocus(
      root,
      createPageHeading('Groups', DESCRIPTION, session.hasFlag('W') && setupForm),
      notice.element,
      h(
        'section',
        { class: 'card' },
        rows.length ? createTable('Groups', headings, rows) : createDemoHint('No Groups yet'),
      ),
      defaultsCard,
      forwards.length > 0 && createForwardsCard(forwards),
    );
  }
  await renderPage();
}

/**
 * @param {GroupInfo} info
 * @param {(group: string) => unknown} [edit]
 */
function createGroupRow(info, edit) {
  const { group, name, effective } = info;
  const href = buildPageUrl(`groups/${group}`);
  return h(
    'tr',
    {},
    h('td', { class: 'mono' }, h('a', { href }, group)),
    h('td', { class: 'wrap' }, name || createPlaceholder()),
    h('td', {}, info.retention_days ? formatDays(info) : createPlaceholder('default')),
    h('td', {}, info.retention_days ? formatCap(info) : createPlaceholder('default')),
    h('td', {}, formatRetention(effective)),
    createActionsCell(
      h('a', { href, 'aria-label': `Series of ${group}` }, 'Series'),
      edit && createRowButton('Edit', group, () => edit(group)),
    ),
  );
}
