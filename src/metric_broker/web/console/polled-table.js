// A table whose content is polled. Only changed cells are replaced, so a refresh never interrupts a click or the focus.

import { createTable } from '../shared/components.js';
import { h, setChildren } from '../shared/dom.js';
import { saveFocus } from './focus.js';
import { pollWhileVisible, withTimeout } from './navigation.js';

/** @import { Notice } from '../shared/components.js' */
/** @import { PageContext } from './navigation.js' */

const REQUEST_TIMEOUT_MS = 10_000;

/**
 * Calls `load` now and then periodically. While it fails, `notice` says so and the page's tables are greyed.
 * @param {PageContext} context
 * @param {Notice} notice
 * @param {number} intervalMs
 * @param {(signal: AbortSignal) => Promise<unknown>} load
 * @returns {() => Promise<void>} refreshes at once
 */
export function startPolling({ root, signal }, notice, intervalMs, load) {
  let request = new AbortController();
  async function refresh() {
    // An older response must not overwrite a newer one.
    request.abort();
    request = new AbortController();
    const requestSignal = AbortSignal.any([signal, request.signal]);
    try {
      await load(withTimeout(requestSignal, REQUEST_TIMEOUT_MS));
      notice.clear();
      root.classList.remove('outdated');
    } catch (error) {
      if (requestSignal.aborted) return;
      notice.showError(error);
      root.classList.add('outdated');
    }
  }
  refresh();
  pollWhileVisible(intervalMs, signal, refresh);
  return refresh;
}

export class PolledTable {
  #body = h('tbody');
  #table;
  #emptyState;
  #footer = h('p', { class: 'muted padded', hidden: true });

  /**
   * @param {string} title
   * @param {(string | HTMLTableCellElement)[]} headings
   * @param {HTMLElement} emptyState
   * @param {import('../shared/dom.js').Child} [controls] shown beside the title
   */
  constructor(title, headings, emptyState, controls) {
    this.#table = createTable(title, headings, this.#body);
    this.#emptyState = emptyState;
    this.#table.hidden = emptyState.hidden = true;
    const header = h('header', {}, h('h2', {}, title), controls);
    this.element = h(
      'section',
      { class: 'card polled', 'aria-label': title },
      header,
      this.#table,
      emptyState,
      this.#footer,
    );
  }

  /**
   * An unchanged cell keeps its listeners, so they must depend only on the row's key.
   * @param {[key: string, cells: HTMLTableCellElement[]][]} rows
   * @param {string | false} [footerText]
   */
  show(rows, footerText) {
    const restoreFocus = saveFocus();
    const oldRows = new Map([...this.#body.rows].map((row) => [row.dataset.key, row]));
    const elements = rows.map(([key, cells]) => {
      const row = oldRows.get(key);
      if (!row) return h('tr', { 'data-key': key }, cells);
      for (const [index, cell] of cells.entries()) {
        if (!row.cells[index].isEqualNode(cell)) row.cells[index].replaceWith(cell);
      }
      return row;
    });
    if (elements.length !== oldRows.size || elements.some((row, index) => row !== this.#body.rows[index])) {
      setChildren(this.#body, elements);
    }
    restoreFocus();
    this.#table.hidden = !rows.length;
    this.#emptyState.hidden = rows.length > 0;
    this.#footer.hidden = !footerText;
    this.#footer.textContent = footerText || '';
  }
}
