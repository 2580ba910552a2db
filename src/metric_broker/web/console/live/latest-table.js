// The latest value of each series, with its age. Rows are updated in place, which keeps the keyboard's focus.

import { createButton, createEmptyState, createInput, createTable } from '../../shared/components.js';
import { h, setChildren, setText } from '../../shared/dom.js';
import { setChildrenKeepingFocus } from '../focus.js';
import { buildPageUrl } from '../navigation.js';
import { createDemoHint, getDtype, hasTimeAxis } from '../series.js';
import { formatAge } from '../time.js';
import { formatExact, formatQuantity, formatRounded, formatX } from '../values.js';

/** @import { LatestPoint } from './feed.js' */
/** @import { MetadataCache } from './metadata-cache.js' */

/** @typedef {{ colors: Map<string, string>, isCurrent: boolean, isLoaded: boolean }} TableState */

const MAX_ROWS = 200;

export class LatestTable {
  #metadata;
  #onToggle;
  /** @type {Map<string, Row>} */
  #rows = new Map();
  #seriesCount = 0;
  #body = h('tbody');
  #countLabel = h('span', { class: 'muted' });
  #emptyState = createDemoHint('Nothing has been published here yet');
  #loadingState = createEmptyState('Waiting for the broker');
  #table;

  /**
   * @param {MetadataCache} metadata
   * @param {(address: string) => void} onToggle
   */
  constructor(metadata, onToggle) {
    this.#metadata = metadata;
    this.#onToggle = onToggle;
    const chartHeading = h('th', {}, h('span', { class: 'visually-hidden' }, 'Chart'));
    const numberHeadings = ['Value', 'Age'].map((heading) => h('th', { class: 'number' }, heading));
    this.#table = createTable(
      'Latest values',
      [chartHeading, 'Series', h('th', { class: 'address' }, 'Address'), ...numberHeadings],
      this.#body,
    );
    this.#table.hidden = this.#emptyState.hidden = this.#loadingState.hidden = true;
    const header = h('header', {}, h('h2', {}, 'Latest values'), this.#countLabel);
    this.element = h('section', { class: 'card latest' }, header, this.#table, this.#emptyState, this.#loadingState);
  }

  get addresses() {
    return [...this.#rows.keys()];
  }

  /**
   * @param {Map<string, LatestPoint>} latest
   * @param {TableState} state
   */
  show(latest, state) {
    if (latest.size !== this.#seriesCount || this.addresses.some((address) => !latest.has(address)))
      this.#rebuildRows(latest);
    this.#table.hidden = latest.size === 0;
    this.#emptyState.hidden = latest.size > 0 || !state.isLoaded;
    this.#loadingState.hidden = latest.size > 0 || state.isLoaded;
    for (const [address, row] of this.#rows)
      row.show(/** @type {LatestPoint} */ (latest.get(address)), this.#metadata, state);
  }

  /** @param {Map<string, LatestPoint>} latest */
  #rebuildRows(latest) {
    this.#seriesCount = latest.size;
    const addresses = [...latest.keys()].sort().slice(0, MAX_ROWS);
    this.#rows = new Map(
      addresses.map((address) => [address, this.#rows.get(address) ?? new Row(address, this.#onToggle)]),
    );
    setChildrenKeepingFocus(
      this.#body,
      [...this.#rows.values()].map(({ element }) => element),
    );
    const hint = latest.size > MAX_ROWS && `; the first ${MAX_ROWS} are listed, so subscribe to fewer`;
    setChildren(this.#countLabel, formatQuantity(latest.size, 'series'), hint);
  }
}

class Row {
  #checkbox;
  #name = h('bdi');
  #value = createButton('', () => (this.#value.ariaPressed = String(this.#value.ariaPressed !== 'true')), {
    class: 'value',
  });
  #unit = h('small');
  #exactX = h('div', { class: 'muted' });
  #age = h('td', { class: 'number muted' });

  /**
   * @param {string} address
   * @param {(address: string) => void} onToggle
   */
  constructor(address, onToggle) {
    const attributes = { type: 'checkbox', class: 'tinted', 'aria-label': `Chart ${address}` };
    this.#checkbox = createInput({ ...attributes, onchange: () => onToggle(address) });
    this.element = h(
      'tr',
      {},
      h('td', {}, hasTimeAxis(address) && this.#checkbox),
      h('td', { class: 'name' }, h('a', { href: buildPageUrl('data', { series: address }) }, this.#name)),
      h('td', { class: 'mono muted address' }, address),
      h('td', { class: 'number' }, this.#value, ' ', this.#unit, this.#exactX),
      this.#age,
    );
  }

  /**
   * @param {LatestPoint} latest
   * @param {MetadataCache} metadata
   * @param {TableState} state
   */
  show({ point: { address, x, y }, time }, metadata, { colors, isCurrent }) {
    const tag = metadata.tags.get(address);
    const dtype = getDtype(address);
    const value = metadata.getDisplayValue(address, y);
    const isExpanded = this.#value.ariaPressed === 'true';
    setText(this.#name, tag?.name || address);
    setText(this.#value, isExpanded ? formatExact(value, dtype.y) : formatRounded(value));
    setText(this.#exactX, isExpanded ? `at ${formatX(x, dtype.x)}` : '');
    setText(this.#unit, tag?.unit ?? '');
    setText(this.#age, time === undefined ? 'unknown' : formatAge(time));
    this.#name.title = tag?.name ?? '';
    this.#value.title = 'Show all digits';
    this.#value.classList.toggle('stale', !isCurrent || metadata.isStale(address, time));
    this.#checkbox.checked = colors.has(address);
    this.#checkbox.style.color = colors.get(address) ?? '';
  }
}
