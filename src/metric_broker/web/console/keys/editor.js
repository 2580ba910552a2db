// Creates, changes and revokes a key.

import { formatTime } from '../../client/index.js';
import { createButton, createCheckField, createField, createInput, Notice } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { parseZonedTime, formatZonedTime, getTimeZone } from '../time.js';
import { getChangedFields, openDialog, saveIfUnchanged } from '../dialogs.js';
import { createClaimsEditor } from './claims.js';

/** @import { KeyInfo } from '../../client/index.js' */
/** @import { Session } from '../session.js' */

/**
 * @param {Session} session
 * @param {KeyInfo} [before] omitted to create a key
 */
export async function editKey({ client }, before) {
  const name = createInput({ required: true, value: before?.name });
  const expiry = createInput({ value: before?.expires_at && formatZonedTime(before.expires_at), placeholder: 'never' });
  const admin = createInput({ type: 'checkbox', checked: before?.admin, onchange: showClaims });
  const claims = createClaimsEditor(before?.claims ?? [{ groups: [], flags: 'PS' }]);
  const claimsPart = h('fieldset', {}, claims.element);
  let secret = '';

  function showClaims() {
    claimsPart.hidden = claimsPart.disabled = admin.checked;
  }

  async function submit() {
    const after = {
      name: name.value,
      admin: admin.checked,
      expires_at: expiry.value ? formatTime(parseZonedTime(expiry.value, 'Expires')) : null,
      claims: admin.checked ? (before?.claims ?? []) : claims.read(),
    };
    if (!before) return void (secret = (await client.createKey(after)).key);
    const changes = getChangedFields(before, after);
    await saveIfUnchanged('this key', before, Object.keys(changes), (expected) =>
      client.setKey(before.id, { ...changes, expected }),
    );
  }

  showClaims();
  const isSaved = await openDialog(
    { title: before ? `Key ${before.id}` : 'New key', action: before ? 'Save' : 'Create', submit },
    createField('Name', name),
    createField('Expires', expiry, `Such as 2030-01-31, in ${getTimeZone()}.`),
    createCheckField('Admin: every flag on every Group, and manages keys and defaults', admin),
    claimsPart,
  );
  if (secret) await showSecret('Copy the key now', secret);
  return isSaved;
}

/**
 * Shows a secret in a dialog that only its own button closes.
 * @param {string} title
 * @param {string} secret
 */
export async function showSecret(title, secret) {
  const notice = new Notice();
  const text = createInput({
    class: 'mono grow',
    readonly: true,
    value: secret,
    'aria-label': 'Secret',
    onfocus: () => text.select(),
  });
  const copySecret = () =>
    navigator.clipboard.writeText(secret).then(
      () => notice.show('Copied.'),
      () => notice.show('The browser does not allow copying here. Select the text, and copy it by hand.', 'warning'),
    );
  const unloadGuard = new AbortController();
  addEventListener('beforeunload', (event) => event.preventDefault(), { signal: unloadGuard.signal });
  await openDialog(
    { title, action: 'Done', cancellable: false },
    h('p', {}, 'The broker keeps only its hash, so it cannot be shown again.'),
    // Browsers offer the clipboard only on HTTPS and on localhost.
    h('div', { class: 'row' }, text, isSecureContext && createButton('Copy', copySecret)),
    notice.element,
  );
  unloadGuard.abort();
}

/**
 * @param {Session} session
 * @param {KeyInfo} key
 */
export function revokeKey({ client, me }, { id, name }) {
  return openDialog(
    {
      title: `Revoke ${name || `key ${id}`}?`,
      action: 'Revoke',
      submit: () => client.revokeKey(id),
      destructive: true,
    },
    h('p', {}, 'Its tokens stop working, and its connections are closed. This cannot be undone.'),
    id === me.id && h('p', { class: 'notice warning' }, 'You are signed in with this key.'),
  );
}
