// The Keys page, for admins.

import { parseTime } from '../../client/index.js';
import { createButton, createEmptyState, Notice, createTable } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { getCurrentTime, formatAge, formatZonedSecond } from '../time.js';
import { setChildrenKeepingFocus } from '../focus.js';
import {
  createActionsCell,
  createActionsHeading,
  createPageHeading,
  createRowButton,
  createPlaceholder,
} from '../page-components.js';
import { createKeySignInButton } from '../sign-in-form.js';
import { createClaimChip } from './claims.js';
import { editKey, revokeKey } from './editor.js';

/** @import { KeyInfo } from '../../client/index.js' */
/** @import { PageContext } from '../navigation.js' */

const DESCRIPTION = 'Give each device and app a key of its own, with claims on only the Groups that it needs.';

/** @param {PageContext} visit */
export async function showKeysPage({ root, session }) {
  if (!session.me.admin) {
    const empty = createEmptyState('Managing keys takes an admin key', 'You are signed in with a token, which cannot.');
    empty.append(createKeySignInButton(session));
    return void setChildrenKeepingFocus(
      root,
      createPageHeading('Keys', DESCRIPTION),
      h('section', { class: 'card' }, empty),
    );
  }
  const notice = new Notice();
  /** @type {(dialog: Promise<boolean>) => Promise<void>} */
  const refreshAfter = (dialog) => notice.run(() => dialog.then(renderPage));

  /** @param {KeyInfo} key */
  function createRow(key) {
    const subject = key.name || `key ${key.id}`;
    const claims = key.admin ? h('span', { class: 'badge info' }, 'admin') : key.claims.map(createClaimChip);
    return h(
      'tr',
      {},
      h('td', { class: 'muted' }, key.id),
      h('td', { class: 'wrap' }, key.name, key.id === session.me.id && [' ', h('span', { class: 'badge' }, 'you')]),
      h('td', { class: 'wrap' }, h('div', { class: 'row' }, claims)),
      h('td', { class: 'muted' }, formatZonedSecond(key.created_at)),
      h('td', {}, key.last_used_at ? formatAge(parseTime(key.last_used_at)) : createPlaceholder('never')),
      h('td', {}, formatExpiry(key)),
      createActionsCell(
        createRowButton('Edit', subject, () => refreshAfter(editKey(session, key))),
        createRowButton('Revoke', subject, () => refreshAfter(revokeKey(session, key)), { destructive: true }),
      ),
    );
  }

  async function renderPage() {
    const { keys } = await session.client.listKeys();
    const create = createButton('New key', () => refreshAfter(editKey(session)), { class: 'primary' });
    const headings = ['Id', 'Name', 'Claims', 'Created', 'Last used', 'Expires', createActionsHeading()];
    const card = h('section', { class: 'card' }, createTable('Keys', headings, keys.map(createRow)));
    setChildrenKeepingFocus(root, createPageHeading('Keys', DESCRIPTION, create), notice.element, card);
  }
  await renderPage();
}

/** @param {KeyInfo} key */
function formatExpiry({ expires_at }) {
  if (!expires_at) return createPlaceholder('never');
  return parseTime(expires_at) <= getCurrentTime()
    ? h('span', { class: 'badge error' }, 'expired')
    : formatZonedSecond(expires_at);
}
