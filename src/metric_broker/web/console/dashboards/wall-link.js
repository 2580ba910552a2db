// Creates a read-only link for a wall display: a key with S on the Groups that the dashboard reads.

import { h } from '../../shared/dom.js';
import { openDialog } from '../dialogs.js';
import { showSecret } from '../keys/editor.js';
import { buildPageUrl } from '../navigation.js';

/** @import { Session } from '../session.js' */

/**
 * @param {Session} session
 * @param {string} name the dashboard's
 * @param {Record<string, string | undefined>} query the range, variables and zone that the link opens with
 */
export async function createWallLink({ api, client, signIn }, name, query) {
  const [dashboard, { groups }] = await Promise.all([api.dashboards.get(name), api.listGroups()]);
  if (!dashboard.groups.length) throw new Error('This dashboard reads no series yet, so a link would show nothing');
  const keyName = `wall: ${name}`;
  let secret = '';
  async function submit() {
    secret = (await client.createKey({ name: keyName, claims: [{ groups: dashboard.groups, flags: 'S' }] })).key;
  }
  const groupNames = new Map(groups.map(({ group, name }) => [group, name]));
  const items = dashboard.groups.map((group) =>
    h('li', {}, h('span', { class: 'mono' }, group), ' ', groupNames.get(group)),
  );
  await openDialog(
    { title: 'Link for a wall display', action: 'Create link', submit },
    h('p', {}, 'Whoever has the link can read every series of these Groups, not only those on the dashboard:'),
    h('ul', {}, items),
    dashboard.tiles.some(({ type }) => type === 'alerts') &&
      h('p', { class: 'notice warning' }, 'Its alerts tile shows only the rules that were saved with no other Groups.'),
    h('p', { class: 'muted' }, `It can change nothing. To end it, revoke the key "${keyName}" under Keys.`),
  );
  if (!secret) return;
  const path = buildPageUrl(`dashboards/${encodeURIComponent(name)}`, { ...query, wall: '1' });
  await showSecret(
    'Copy the link now',
    `${location.origin}${path}#${new URLSearchParams({ domain: signIn.domain, token: secret })}`,
  );
}
