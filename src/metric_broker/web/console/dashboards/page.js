// The list of dashboards.

import { createButton, createEmptyState, createField, createInput } from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { openDialog } from '../dialogs.js';
import { buildPageUrl, getPagePath, navigate } from '../navigation.js';
import { createPageHeading } from '../page-components.js';
import { showDashboard, startEditing } from './dashboard-page.js';
import { createDashboard } from './document.js';

/** @import { PageContext } from '../navigation.js' */

const DESCRIPTION = 'Live charts, values and alerts, for a desk or a wall.';

/** @param {string} name */
const getDashboardUrl = (name) => buildPageUrl(`dashboards/${encodeURIComponent(name)}`);

/** @param {PageContext} context */
export async function showDashboardsPage(context) {
  const [, name] = getPagePath();
  if (name) return showDashboard(context, decodeURIComponent(name));
  const { root, session, signal } = context;

  async function openCreateDialog() {
    const titleInput = createInput({ required: true });
    let url = '';
    async function submit() {
      const dashboard = await createDashboard(session.api, {
        title: titleInput.value,
        range: '1h',
        variables: [],
        tiles: [],
      });
      startEditing(context, dashboard);
      url = getDashboardUrl(dashboard.name);
    }
    if (await openDialog({ title: 'New dashboard', action: 'Create', submit }, createField('Title', titleInput)))
      navigate(url);
  }

  const { dashboards } = await session.api.dashboards.list({ signal });
  const links = dashboards.map(({ name, title }) =>
    h('a', { class: 'card padded', href: getDashboardUrl(name) }, title || name),
  );
  setChildren(
    root,
    createPageHeading(
      'Dashboards',
      DESCRIPTION,
      session.hasFlag('W') && createButton('New dashboard', openCreateDialog, { class: 'primary' }),
    ),
    links.length
      ? h('div', { class: 'dashboard-list' }, links)
      : h(
          'div',
          { class: 'card' },
          createEmptyState(
            'No dashboards yet',
            'Create one, or run ',
            h('code', {}, 'metric-broker demo'),
            ' for an example.',
          ),
        ),
  );
}
