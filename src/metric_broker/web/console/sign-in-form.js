// The sign-in form and dialog.

import { createButton, createCheckField, createField, createForm, createInput, Notice } from '../shared/components.js';
import { h } from '../shared/dom.js';
import { createClient, storeSignIn } from '../shared/sign-in.js';
import { openDialog } from './dialogs.js';
import { reloadPage } from './navigation.js';

/** @import { Session } from './session.js' */

/** @param {string} domainName */
function createSignInFields(domainName) {
  const key = createInput({ type: 'password', required: true, class: 'mono', autocomplete: 'current-password' });
  const domain = createInput({ value: domainName, required: true, autocomplete: 'username' });
  const remember = createInput({ type: 'checkbox' });
  const hint = ['The first one is in ', h('code', {}, 'admin.key'), ", in the server's data directory."];

  async function submit() {
    const signIn = { domain: domain.value.trim(), credential: key.value.trim() };
    // Rethrown without its code, since `unauthorized` would end the current, valid sign-in.
    await createClient(signIn)
      .me()
      .catch(({ message }) => Promise.reject(new Error(message)));
    storeSignIn(signIn, { remember: remember.checked });
    reloadPage();
  }
  return {
    submit,
    fields: [
      createField('Key', key, hint),
      createField('Domain', domain),
      createCheckField('Remember on this device', remember),
    ],
  };
}

/**
 * @param {string} domain
 * @param {unknown} [error] why the last sign-in ended
 */
export function createSignInForm(domain, error) {
  const notice = new Notice();
  if (error instanceof Error) notice.show(error.message, 'error');
  const { fields, submit } = createSignInFields(domain);
  const send = h('button', { class: 'primary' }, 'Sign in');
  return createForm(
    { class: 'card stack sign-in' },
    notice,
    submit,
    h('h1', {}, 'Sign in'),
    fields,
    notice.element,
    send,
  );
}

/**
 * Creates a button that replaces a token's sign-in with a key's.
 * @param {Session} session
 */
export function createKeySignInButton(session) {
  return createButton('Sign in with the key', () => {
    const { fields, submit } = createSignInFields(session.signIn.domain);
    openDialog({ title: 'Sign in with the key', action: 'Sign in', submit }, fields);
  });
}
