// Shows traces as a table, with a row for each x and a column for each trace.

import { createButton, createTable } from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { findUpperBound } from '../chart/trace.js';
import { formatCount, formatExact, formatX } from '../values.js';

/** @import { Value } from '../../client/index.js' */
/** @import { Trace } from '../chart/trace.js' */

const ROWS_PER_PAGE = 200;

export class ValueTable {
  /** @type {Trace[]} */
  #traces = [];
  /** @type {Value[]} */
  #xs = [];
  #firstRow = 0;
  #body = h('tbody');
  #scroller = createTable('Values', [], this.#body);
  #position = h('span', { class: 'muted' });
  #previousButton = createButton('Previous', () => this.#showPage(this.#firstRow - ROWS_PER_PAGE), {
    class: 'small push',
  });
  #nextButton = createButton('Next', () => this.#showPage(this.#firstRow + ROWS_PER_PAGE), { class: 'small' });
  element = h(
    'div',
    { class: 'values' },
    this.#scroller,
    h('footer', { class: 'row' }, this.#position, this.#previousButton, this.#nextButton),
  );

  /**
   * @param {Trace[]} traces at least one
   * @param {{ isRefresh: boolean }} options a refresh keeps the page and the scroll position
   */
  show(traces, { isRefresh }) {
    this.#traces = traces;
    this.#xs = [...new Set(traces.flatMap(({ x }) => x))].sort((a, b) => (a < b ? -1 : 1));
    const headings = traces.map(({ label, unit, address }) =>
      h('th', { class: 'number', title: address }, unit ? `${label} (${unit})` : label),
    );
    const headingRow = /** @type {Element} */ (this.#scroller.querySelector('thead tr'));
    setChildren(headingRow, h('th', {}, typeof this.#xs[0] === 'bigint' ? 'Time' : 'x'), headings);
    if (isRefresh && this.#firstRow < this.#xs.length) this.#renderRows();
    else this.#showPage(0);
  }

  /** @param {number} firstRow */
  #showPage(firstRow) {
    this.#firstRow = firstRow;
    this.#renderRows();
    this.#scroller.scrollTop = 0;
  }

  #renderRows() {
    const xs = this.#xs.slice(this.#firstRow, this.#firstRow + ROWS_PER_PAGE);
    const rows = xs.map((x) =>
      h(
        'tr',
        {},
        h('td', {}, formatX(x, this.#traces[0].xType)),
        this.#traces.map((trace) => createCell(trace, x)),
      ),
    );
    const lastRow = this.#firstRow + xs.length;
    setChildren(this.#body, rows);
    setChildren(
      this.#position,
      `Rows ${formatCount(this.#firstRow + 1)} to ${formatCount(lastRow)} of ${formatCount(this.#xs.length)}`,
    );
    this.#previousButton.disabled = this.#firstRow === 0;
    this.#nextButton.disabled = lastRow >= this.#xs.length;
  }
}

/**
 * @param {Trace} trace
 * @param {Value} x
 */
function createCell(trace, x) {
  const index = findUpperBound(trace.x, x) - 1;
  return h('td', { class: 'number' }, trace.x[index] === x && formatExact(trace.y[index] ?? '–', trace.yType));
}
