// The stored sign-in, which the console and the Playground share. It lasts as long as the tab, unless it is remembered.

import { DomainClient } from '../client/index.js';

/** @typedef {{ domain: string, credential: string }} SignIn the credential is a key or a token */

const SIGN_IN_ITEM = 'metric-broker.sign-in';

/** Counts sign-outs. A tab that was suspended during one finds that its own copy is out of date. */
const GENERATION_ITEM = 'metric-broker.sign-out-count';

/** @returns {SignIn | null} */
export function loadSignIn() {
  const generation = localStorage.getItem(GENERATION_ITEM);
  if (sessionStorage.getItem(GENERATION_ITEM) !== generation) sessionStorage.removeItem(SIGN_IN_ITEM);
  return JSON.parse(sessionStorage.getItem(SIGN_IN_ITEM) ?? localStorage.getItem(SIGN_IN_ITEM) ?? 'null');
}

/**
 * @param {SignIn} signIn
 * @param {{ remember?: boolean }} [options] with `remember`, other tabs and later visits have it too
 */
export function storeSignIn(signIn, { remember = false } = {}) {
  const generation = localStorage.getItem(GENERATION_ITEM);
  if (generation === null) sessionStorage.removeItem(GENERATION_ITEM);
  else sessionStorage.setItem(GENERATION_ITEM, generation);
  sessionStorage.setItem(SIGN_IN_ITEM, JSON.stringify(signIn));
  if (remember) localStorage.setItem(SIGN_IN_ITEM, JSON.stringify(signIn));
}

/** @param {SignIn} signIn removed from storage; a different remembered sign-in stays */
export function removeSignIn(signIn) {
  for (const storage of [sessionStorage, localStorage]) {
    if (storage.getItem(SIGN_IN_ITEM) === JSON.stringify(signIn)) storage.removeItem(SIGN_IN_ITEM);
  }
}

/** Ends the sign-in of every tab of this browser. */
export function signOutAllTabs() {
  sessionStorage.removeItem(SIGN_IN_ITEM);
  localStorage.removeItem(SIGN_IN_ITEM);
  localStorage.setItem(GENERATION_ITEM, String(Number(localStorage.getItem(GENERATION_ITEM)) + 1));
}

/** @param {() => void} listener called when another tab signs out, and when this page returns from the page cache */
export function onRemoteSignOut(listener) {
  addEventListener('storage', ({ key }) => key === GENERATION_ITEM && listener());
  addEventListener('pageshow', ({ persisted }) => persisted && listener());
}

/**
 * Stores the sign-in of a link that ends in `#domain=NAME&token=TOKEN`, and takes it out of the address bar.
 * @returns {boolean} whether there was one
 */
export function consumeSignInLink() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  const credential = fragment.get('token');
  if (!credential) return false;
  history.replaceState(null, '', location.pathname + location.search);
  storeSignIn({ domain: fragment.get('domain') ?? 'default', credential });
  return true;
}

/** @param {SignIn} signIn */
export function createClient({ domain, credential }) {
  const secret = credential.startsWith('mbt_') ? { token: credential } : { key: credential };
  return new DomainClient({ baseUrl: location.origin, domain, ...secret });
}
