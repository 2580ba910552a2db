// Signs in, and renders the page that the URL names.

import { createButton, createEmptyState, createTopBar, Notice } from '../shared/components.js';
import { h, setChildren } from '../shared/dom.js';
import { consumeSignInLink, loadSignIn, onRemoteSignOut, removeSignIn, signOutAllTabs } from '../shared/sign-in.js';
import { showAlertsPage } from './alerts/page.js';
import { showAuditPage } from './audit/page.js';
import { showDashboardsPage } from './dashboards/page.js';
import { showDataPage } from './data/page.js';
import { closeDialogs } from './dialogs.js';
import { showDiscriminationsPage } from './discriminations.js';
import { saveFocus } from './focus.js';
import { showGroupsPage } from './groups/page.js';
import { showKeysPage } from './keys/page.js';
import { showLivePage } from './live/page.js';
import { showMqttPage } from './mqtt/page.js';
import { CONSOLE_ROOT, getPagePath, interceptLinks, navigate } from './navigation.js';
import { Session } from './session.js';
import { createSignInForm } from './sign-in-form.js';
import { applyPageTimeZone, createTimeZoneSelect } from './time-zone-select.js';

/** @import { PageContext } from './navigation.js' */

/**
 * @typedef {object} Page
 * @property {string} path
 * @property {string} title
 * @property {(session: Session) => boolean} isAllowed
 * @property {(context: PageContext) => unknown} show
 */

/** @type {(session: Session) => boolean} */
const canRead = (session) => session.hasFlag('S');

/** @type {Page[]} */
const PAGES = [
  { path: 'live', title: 'Live', show: showLivePage, isAllowed: (session) => canRead(session) || session.hasFlag('P') },
  { path: 'data', title: 'Data', show: showDataPage, isAllowed: canRead },
  { path: 'dashboards', title: 'Dashboards', show: showDashboardsPage, isAllowed: canRead },
  { path: 'alerts', title: 'Alerts', show: showAlertsPage, isAllowed: canRead },
  { path: 'mqtt', title: 'MQTT', show: showMqttPage, isAllowed: (session) => session.canReadTopics },
  { path: 'groups', title: 'Groups', show: showGroupsPage, isAllowed: canRead },
  {
    path: 'discriminations',
    title: 'Discriminations',
    show: showDiscriminationsPage,
    isAllowed: (session) => canRead(session) || session.hasFlag('W'),
  },
  {
    path: 'keys',
    title: 'Keys',
    show: showKeysPage,
    isAllowed: (session) => session.me.admin || session.isLikelyAdminToken,
  },
  { path: 'audit', title: 'Audit', show: showAuditPage, isAllowed: (session) => session.canAudit },
];

/** Dialogs are outside this element, so one that must stay open survives a change of page. */
const app = document.body.appendChild(h('div', { class: 'app' }));
/** @type {Session | undefined} */
let session;
let pageLifetime = new AbortController();

function leavePage() {
  pageLifetime.abort();
  pageLifetime = new AbortController();
}

async function renderRoute() {
  leavePage();
  closeDialogs();
  const { signal } = pageLifetime;
  consumeSignInLink();
  const signIn = loadSignIn();
  if (!signIn) return showSignIn();
  try {
    const isCurrent = session?.signIn.credential === signIn.credential;
    const openedSession = session && isCurrent ? session : await Session.open(signIn);
    if (!signal.aborted) await showSignedIn((session = openedSession), signal);
  } catch (error) {
    if (!signal.aborted) showSignIn(error);
  }
}

/** @param {unknown} [error] why the last sign-in ended */
function showSignIn(error) {
  leavePage();
  closeDialogs({ force: true });
  const signIn = loadSignIn();
  if (signIn && isUnauthorizedError(error)) removeSignIn(signIn);
  session = undefined;
  document.title = 'Sign in · Metric Broker';
  const form = createSignInForm(signIn?.domain ?? 'default', error);
  setChildren(app, createTopBar(createPlaygroundLink()), h('main', { class: 'page' }, form));
  form.querySelector('input')?.focus();
}

/**
 * @param {Session} session
 * @param {AbortSignal} signal
 */
async function showSignedIn(session, signal) {
  const zoneWarning = applyPageTimeZone();
  const pages = PAGES.filter((page) => page.isAllowed(session));
  const [name] = getPagePath();
  const page = name ? pages.find(({ path }) => path === name) : pages[0];
  const links = pages.map(({ path, title }) =>
    h('a', { href: CONSOLE_ROOT + path, 'aria-current': path === page?.path && 'page' }, title),
  );
  const root = h('main', { class: `page ${page?.path ?? ''}`, tabindex: -1 });
  document.title = `${page?.title ?? 'No such page'} · Metric Broker`;
  const restoreFocus = saveFocus();
  const topBar = createTopBar([...links, createPlaygroundLink()], createSessionControls(session));
  setChildren(app, topBar, zoneWarning && h('p', { class: 'notice warning banner' }, zoneWarning), root);

  root.focus({ preventScroll: true });

  if (!page) {
    const reason = 'There is no such page, or the claims of this key do not allow it.';
    return void setChildren(root, createEmptyState('Nothing to show here', reason));
  }
  const notice = new Notice();
  root.append(notice.element);
  const rendering = notice.run(() => page.show({ root, session, signal }));
  restoreFocus();
  await rendering;
}

function createPlaygroundLink() {
  return h('a', { href: '/playground/metric/' }, 'Playground');
}

/** @param {Session} session */
function createSessionControls({ signIn, me }) {
  const identity = h('span', { class: 'identity' }, h('b', {}, signIn.domain), ` · ${me.name || `key ${me.id}`}`);
  return [identity, createTimeZoneSelect(), createButton('Sign out', signOut, { class: 'quiet small' })];
}

function signOut() {
  signOutAllTabs();
  navigate(CONSOLE_ROOT);
}

/** @param {unknown} error */
function isUnauthorizedError(error) {
  return error instanceof Error && 'code' in error && error.code === 'unauthorized';
}

addEventListener('popstate', renderRoute);
addEventListener('failure', (event) => {
  const error = /** @type {CustomEvent} */ (event).detail;
  if (isUnauthorizedError(error)) showSignIn(error);
});
onRemoteSignOut(renderRoute);
interceptLinks();
renderRoute();
