// Adds the Data page's series or expression to a dashboard.

import { createField, createInput, createSelect } from '../../shared/components.js';
import { openDialog } from '../dialogs.js';
import { copyDefinition, createDashboard } from './document.js';
import { DEFAULT_SIZES, TILE_TYPES } from './tile-dialog.js';

/** @import { DashboardInfo, MetricApi, Tile } from '../../client/index.js' */

/**
 * @param {MetricApi} api
 * @param {Pick<Tile, 'select' | 'expr' | 'addresses' | 'title'>} fields
 * @param {string} range for a new dashboard
 * @returns {Promise<DashboardInfo | undefined>} undefined if cancelled
 */
export async function addToDashboard(api, fields, range) {
  const editable = (await api.dashboards.list()).dashboards.filter(({ can_edit }) => can_edit);
  /** @type {[string, string][]} */
  const choices = editable.map(({ name, title }) => [name, title || name]);
  const dashboardSelect = createSelect([...choices, ['', 'A new dashboard']], editable[0]?.name ?? '', {
    onchange: updateFields,
  });
  const dashboardTitleInput = createInput({ required: true });
  const dashboardTitleField = createField('Title of the new dashboard', dashboardTitleInput);
  const titleInput = createInput({ value: fields.title });
  const typeSelect = createSelect(
    TILE_TYPES.filter(([type]) => type !== 'alerts'),
    'chart',
  );
  /** @type {DashboardInfo | undefined} */
  let saved;

  function updateFields() {
    dashboardTitleField.hidden = dashboardTitleInput.disabled = dashboardSelect.value !== '';
  }

  async function submit() {
    const type = /** @type {Tile['type']} */ (typeSelect.value);
    const [width, height] = DEFAULT_SIZES[type];
    const tile = { ...fields, type, title: titleInput.value, width, height };
    const name = dashboardSelect.value;
    if (!name)
      return void (saved = await createDashboard(api, {
        title: dashboardTitleInput.value,
        range,
        variables: [],
        tiles: [tile],
      }));
    const current = await api.dashboards.get(name);
    saved = await api.dashboards.set(
      name,
      { ...copyDefinition(current), tiles: [...current.tiles, tile] },
      { etag: current.etag },
    );
  }

  updateFields();
  await openDialog(
    { title: 'Add to dashboard', action: 'Add', submit },
    createField('Dashboard', dashboardSelect),
    dashboardTitleField,
    createField('Title of the tile', titleInput),
    createField('Type', typeSelect),
  );
  return saved;
}
