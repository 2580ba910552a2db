// The tiles of an open dashboard, which share one socket.

import { h } from '../../shared/dom.js';
import { isOutageError, LiveFeed, REQUEST_TIMEOUT_MS } from '../live/feed.js';
import { MetadataCache } from '../live/metadata-cache.js';
import { ConnectionStatus } from '../live/status.js';
import { pollWhileVisible, withTimeout } from '../navigation.js';
import { expandVariables } from './document.js';
import { TileView } from './tile-view.js';

/** @import { Tile } from '../../client/index.js' */
/** @import { Notice } from '../../shared/components.js' */
/** @import { PageContext } from '../navigation.js' */

const RENDER_INTERVAL_MS = 1000;
const RECONCILE_INTERVAL_MS = 5000;
const RELOAD_INTERVAL_MS = 15_000;
const TILE_TIMEOUT_MS = 40_000;

export class TileGrid {
  /** @type {Map<Tile, TileView>} */
  views = new Map();
  element = h('div', { class: 'tile-grid' });
  status = new ConnectionStatus();
  /** @type {Set<TileView>} those that the next frame renders */
  #outdatedViews = new Set();
  #context;
  #signal;
  #variableValues;

  /**
   * @param {PageContext} pageContext
   * @param {{ span: bigint, variableValues: Map<string, string>, notice: Notice }} options
   */
  constructor({ session, signal }, { span, variableValues, notice }) {
    const feed = new LiveFeed(session.api, 'bytes', signal);
    const metadata = new MetadataCache(session.api);
    this.#context = { session, feed, metadata, span };
    this.#signal = signal;
    this.#variableValues = variableValues;

    feed.errorListeners.add((error) => notice.showError(error));
    feed.gapListeners.add(() => this.#reloadTiles());
    feed.pointListeners.add((point) => {
      for (const view of this.views.values()) {
        const { trend, hasHistory, addresses } = view.source;
        trend.add(point);
        if (point.kind === 'initial' && !hasHistory && addresses.includes(point.address)) this.#requestRender(view);
      }
    });
    /** @type {(intervalMs: number, request: (signal: AbortSignal) => Promise<unknown>) => void} */
    const poll = (intervalMs, request) =>
      void pollWhileVisible(intervalMs, signal, async () => {
        if (feed.socket.state !== 'open') return;
        await request(withTimeout(signal, REQUEST_TIMEOUT_MS)).catch(
          (error) => isOutageError(error) || notice.showError(error),
        );
      });
    const listAddresses = () => [...this.views.values()].flatMap(({ source }) => source.addresses);
    poll(RECONCILE_INTERVAL_MS, () => feed.reconcile(listAddresses()));
    poll(RENDER_INTERVAL_MS / 4, (requestSignal) => metadata.refresh([], requestSignal));
    poll(RELOAD_INTERVAL_MS, () => this.#reloadTiles());
    pollWhileVisible(RENDER_INTERVAL_MS, signal, () => this.#render(this.views.values()));
    signal.addEventListener('abort', () => this.views.forEach((view) => view.dispose()));
    this.status.show(feed);
  }

  /**
   * Adds a tile at the end, or in place of another.
   * @param {Tile} tile
   * @param {Tile} [replacedTile]
   */
  addTile(tile, replacedTile) {
    const view = new TileView(expandVariables(tile, this.#variableValues), this.#context);
    const replacedView = replacedTile && this.views.get(replacedTile);
    this.element.insertBefore(view.element, replacedView?.element ?? null);
    if (replacedTile) this.removeTile(replacedTile);
    this.views.set(tile, view);
    view.render();
    this.#loadTile(view, withTimeout(this.#signal, TILE_TIMEOUT_MS));
    return view;
  }

  /** @param {Tile} tile */
  removeTile(tile) {
    this.views.get(tile)?.dispose();
    this.views.delete(tile);
  }

  /**
   * Throws if the broker rejects a tile's selector or expression.
   * @param {Tile} tile
   */
  async validateTile(tile) {
    const { select, expr } = expandVariables(tile, this.#variableValues);
    const { api } = this.#context.session;
    if (select) await api.series({ select, limit: 1 });
    if (expr) await api.expr({ expr });
  }

  #reloadTiles() {
    const signal = withTimeout(this.#signal, TILE_TIMEOUT_MS);
    return Promise.all([...this.views.values()].map((view) => this.#loadTile(view, signal)));
  }

  /**
   * @param {TileView} view
   * @param {AbortSignal} signal
   */
  async #loadTile(view, signal) {
    await view.load(signal);
    this.#requestRender(view);
  }

  /** @param {TileView} view */
  #requestRender(view) {
    if (!this.#outdatedViews.size) requestAnimationFrame(() => this.#render(this.#outdatedViews));
    this.#outdatedViews.add(view);
  }

  /** @param {Iterable<TileView>} views */
  #render(views) {
    const { feed } = this.#context;
    this.#outdatedViews = new Set();
    this.status.show(feed);
    this.status.element.classList.toggle('outage', !['connected', 'connecting'].includes(feed.state));
    for (const view of views) view.render();
  }
}
