// One dashboard: viewing it, on a wall display too, and editing it.

import {
  createButton,
  createEmptyState,
  createField,
  createSegmentedControl,
  createSelect,
  Notice,
} from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { openDialog } from '../dialogs.js';
import { isOutageError, REQUEST_TIMEOUT_MS } from '../live/feed.js';
import { buildPageUrl, getPageQuery, navigate, pollWhileVisible, reloadPage, withTimeout } from '../navigation.js';
import { getTimeZone, HOUR, parseDuration } from '../time.js';
import { formatQuantity } from '../values.js';
import { copyDefinition, createDashboard } from './document.js';
import { TileGrid } from './grid.js';
import { LayoutEditor } from './layout-editor.js';
import { editSettings, editTile } from './tile-dialog.js';
import { createWallLink } from './wall-link.js';

/** @import { Dashboard, DashboardInfo, Tile } from '../../client/index.js' */
/** @import { PageContext } from '../navigation.js' */

/** @typedef {{ definition: Dashboard, etag: string }} Draft `etag` is that of the version it started from */

const RANGES = ['15m', '1h', '6h', '24h', '7d', '30d'];
const MAX_VARIABLE_VALUES = 1000;
const VERSION_POLL_INTERVAL_MS = 30_000;
const RETRY_INTERVAL_MS = 3000;

/** @type {Map<string, Draft>} unsaved edits by Domain, key and name, which survive a visit to another page */
const drafts = new Map();
addEventListener('beforeunload', (event) => drafts.size && event.preventDefault());

/** @type {(context: PageContext, name: string) => string} */
const getDraftKey = ({ session }, name) => `${session.signIn.domain}/${session.me.id}/${name}`;

/**
 * @param {PageContext} context
 * @param {DashboardInfo} dashboard
 */
export function startEditing(context, dashboard) {
  drafts.set(getDraftKey(context, dashboard.name), { definition: copyDefinition(dashboard), etag: dashboard.etag });
}

/**
 * @param {PageContext} context
 * @param {string} name
 */
export async function showDashboard(context, name) {
  const { root, session, signal } = context;
  root.classList.toggle('wall', 'wall' in getPageQuery());
  try {
    const requestSignal = withTimeout(signal, REQUEST_TIMEOUT_MS);
    const dashboard = await session.api.dashboards.get(name, { signal: requestSignal });
    const { variables } = drafts.get(getDraftKey(context, name))?.definition ?? dashboard;
    const valueLists = await Promise.all(
      variables.map(({ label }) =>
        session.api.listLabelValues(label, { limit: MAX_VARIABLE_VALUES }, { signal: requestSignal }),
      ),
    );
    if (!signal.aborted) new DashboardPage(context, dashboard, valueLists).render();
  } catch (error) {
    // Nobody is at a wall display to press Reload.
    if (isOutageError(error)) pollWhileVisible(RETRY_INTERVAL_MS, signal, reloadPage);
    throw error;
  }
}

class DashboardPage {
  #context;
  #dashboard;
  #draft;
  #definition;
  #query = getPageQuery();
  #notice = new Notice();
  #range;
  #variables;
  #grid;
  #layoutEditor;

  /**
   * @param {PageContext} context
   * @param {DashboardInfo} dashboard
   * @param {string[][]} valueLists for each variable
   */
  constructor(context, dashboard, valueLists) {
    this.#context = context;
    this.#dashboard = dashboard;
    this.#draft = drafts.get(getDraftKey(context, dashboard.name));
    this.#definition = this.#draft?.definition ?? dashboard;
    this.#range = [this.#query.last, this.#definition.range].find((text) => parseDuration(text ?? '')) ?? '1h';
    this.#variables = this.#definition.variables.map(({ label, value }, index) => {
      const selected = this.#query[`var-${label}`] ?? value ?? valueLists[index][0] ?? '';
      return { label, selected, values: [...new Set([...valueLists[index], selected])] };
    });
    const variableValues = new Map(this.#variables.map(({ label, selected }) => [label, selected]));
    this.#grid = new TileGrid(context, {
      span: parseDuration(this.#range) ?? HOUR,
      variableValues,
      notice: this.#notice,
    });
    this.#layoutEditor = new LayoutEditor(this.#definition.tiles, this.#grid.views);
  }

  render() {
    const { root, signal } = this.#context;
    const { name, hidden_tile_count: hiddenCount } = this.#dashboard;
    const title = this.#definition.title || name;
    document.title = `${title} · Metric Broker`;
    const variableFields = this.#variables.map(({ label, selected, values }) => {
      const select = createSelect(values, selected, { 'aria-label': label });
      select.addEventListener('change', () => this.#navigate({ [`var-${label}`]: select.value }));
      return createField(label, select);
    });
    const rangeControl = createSegmentedControl(
      'Range',
      [...new Set([...RANGES, this.#definition.range])],
      this.#range,
      (last) => this.#navigate({ last }),
    );
    const actions = h(
      'div',
      { class: 'row dashboard-actions' },
      rangeControl,
      this.#draft ? this.#createEditActions(this.#draft) : this.#createViewActions(),
    );
    const isEmpty = !this.#draft && !this.#definition.tiles.length && !hiddenCount;
    setChildren(
      root,
      h('div', { class: 'row dashboard-bar' }, h('h1', {}, title), variableFields, this.#grid.status.element, actions),
      this.#notice.element,
      this.#grid.element,
      isEmpty &&
        h(
          'div',
          { class: 'card' },
          createEmptyState('No tiles yet', 'Edit the dashboard, or add a chart from the Data page.'),
        ),
      hiddenCount > 0 &&
        h(
          'p',
          { class: 'muted' },
          `Not shown: ${formatQuantity(hiddenCount, 'tile')} whose series this key may not read.`,
        ),
      this.#layoutEditor.element,
    );
    for (const tile of this.#definition.tiles) this.#addTile(tile);
    if (!this.#draft) pollWhileVisible(VERSION_POLL_INTERVAL_MS, signal, () => this.#reloadIfChanged());
  }

  /** @param {Record<string, string>} changes */
  #navigate(changes) {
    navigate(buildPageUrl(`dashboards/${encodeURIComponent(this.#dashboard.name)}`, { ...this.#query, ...changes }));
  }

  async #reloadIfChanged() {
    const { session, signal } = this.#context;
    try {
      const { etag, hidden_tile_count } = await session.api.dashboards.get(this.#dashboard.name, {
        signal: withTimeout(signal, REQUEST_TIMEOUT_MS),
      });
      const isChanged = etag !== this.#dashboard.etag || hidden_tile_count !== this.#dashboard.hidden_tile_count;
      if (isChanged && !document.querySelector('dialog')) reloadPage();
      this.#notice.clear();
    } catch (error) {
      if (!isOutageError(error)) this.#notice.showError(error);
    }
  }

  #createViewActions() {
    const { session } = this.#context;
    const { name, can_edit } = this.#dashboard;
    const edit = () => {
      startEditing(this.#context, this.#dashboard);
      reloadPage();
    };
    const createLink = () =>
      this.#notice.run(() => createWallLink(session, name, { ...this.#query, tz: getTimeZone() }));
    return [
      createButton('Wall view', () => this.#navigate({ wall: '1' })),
      session.me.admin && createButton('Wall link', createLink),
      can_edit && createButton('Edit', edit),
    ];
  }

  /** @param {Draft} draft */
  #createEditActions({ definition, etag }) {
    const { api } = this.#context.session;
    const { name } = this.#dashboard;
    /** @type {(nextName?: string) => void} */
    const finishEditing = (nextName) => {
      drafts.delete(getDraftKey(this.#context, name));
      if (nextName === name) reloadPage();
      else navigate(buildPageUrl(nextName ? `dashboards/${encodeURIComponent(nextName)}` : 'dashboards'));
    };
    const saveCopy = async () =>
      finishEditing((await createDashboard(api, { ...definition, title: `${definition.title} (copy)` })).name);
    const save = async () => {
      try {
        finishEditing((await api.dashboards.set(name, definition, { etag })).name);
      } catch (error) {
        if (/** @type {{ code?: string }} */ (error).code !== 'conflict') throw error;
        const copyButton = createButton('Save as a copy', () => this.#notice.run(saveCopy), { class: 'small' });
        this.#notice.show(
          ['Someone else has changed this dashboard, so your edits were not saved. ', copyButton],
          'error',
        );
      }
    };
    const confirmDeletion = async () => {
      const options = {
        title: `Delete ${definition.title}?`,
        action: 'Delete',
        submit: () => api.dashboards.delete(name),
        destructive: true,
      };
      if (await openDialog(options, h('p', {}, 'Its tiles are deleted. The series and their points stay.')))
        finishEditing();
    };
    return [
      createButton('Add tile', () => this.#editTile(undefined)),
      createButton('Settings', async () => (await editSettings(definition)) && reloadPage()),
      createButton('Delete', confirmDeletion, { class: 'danger' }),
      createButton('Discard', () => finishEditing(name)),
      createButton('Save', () => this.#notice.run(save), { class: 'primary' }),
    ];
  }

  /** @param {Tile | undefined} tile */
  async #editTile(tile) {
    const { tiles } = this.#definition;
    const edited = await editTile(this.#context.session.api, tile, (candidate) => this.#grid.validateTile(candidate));
    if (!edited) return;
    tiles[tile ? tiles.indexOf(tile) : tiles.length] = edited;
    this.#addTile(edited, tile).header.querySelector('button')?.focus();
  }

  /**
   * @param {Tile} tile
   * @param {Tile} [replacedTile]
   */
  #addTile(tile, replacedTile) {
    const view = this.#grid.addTile(tile, replacedTile);
    if (!this.#draft) return view;
    const removeTile = () => {
      this.#definition.tiles.splice(this.#definition.tiles.indexOf(tile), 1);
      this.#grid.removeTile(tile);
      this.#context.root.focus();
    };
    const title = view.element.ariaLabel;
    this.#layoutEditor.attach(tile, view);
    view.header.append(
      createButton('Edit', () => this.#editTile(tile), { class: 'quiet small', 'aria-label': `Edit ${title}` }),
      createButton('×', removeTile, { class: 'quiet small', 'aria-label': `Remove ${title}` }),
    );
    return view;
  }
}
