// Routing: the URL's path selects the page, and its query holds that page's state.

/** @import { Session } from './session.js' */

/**
 * What a page receives when it is opened.
 * @typedef {object} PageContext
 * @property {HTMLElement} root the page's container
 * @property {Session} session
 * @property {AbortSignal} signal aborts when the page is left
 */

export const CONSOLE_ROOT = '/me/metric/';

/** Returns `['groups', '000C']` for `/me/metric/groups/000C`. */
export function getPagePath() {
  return location.pathname.slice(CONSOLE_ROOT.length).split('/');
}

/** @returns {Record<string, string | undefined>} */
export function getPageQuery() {
  return Object.fromEntries(new URLSearchParams(location.search));
}

/**
 * @param {string} path under the console's root
 * @param {Record<string, string | undefined>} [query]
 */
export function buildPageUrl(path, query = {}) {
  const definedEntries = /** @type {string[][]} */ (Object.entries(query).filter(([, value]) => value !== undefined));
  // Colons and commas are legal in a query, and keep addresses and times readable.
  const search = String(new URLSearchParams(definedEntries)).replace(/%3A|%2C/g, decodeURIComponent);
  return CONSOLE_ROOT + path + (search && `?${search}`);
}

/** @param {string} url */
export function navigate(url) {
  history.pushState(null, '', url);
  reloadPage();
}

/** Renders the current page again. */
export function reloadPage() {
  dispatchEvent(new PopStateEvent('popstate'));
}

/** Opens the console's own links without reloading the document. */
export function interceptLinks() {
  document.addEventListener('click', (event) => {
    const link = event.target instanceof Element ? event.target.closest('a') : null;
    const hasModifierKey = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
    if (hasModifierKey || !link?.href.startsWith(location.origin + CONSOLE_ROOT)) return;
    event.preventDefault();
    navigate(link.href);
  });
}

/**
 * Calls `action` `intervalMs` after each previous call ends, until `signal` aborts. It skips while the tab is hidden.
 * @param {number} intervalMs
 * @param {AbortSignal} signal
 * @param {() => unknown} action
 */
export async function pollWhileVisible(intervalMs, signal, action) {
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (signal.aborted) return;
    try {
      if (!document.hidden) await action();
    } catch (error) {
      reportError(error);
    }
  }
}

/**
 * Combines a signal with a timeout, so that a request to a hung broker does not stop the polling.
 * @param {AbortSignal} signal
 * @param {number} timeoutMs
 */
export function withTimeout(signal, timeoutMs) {
  const controller = new AbortController();
  setTimeout(() => controller.abort(new DOMException('Request timed out', 'TimeoutError')), timeoutMs);
  return AbortSignal.any([signal, controller.signal]);
}
