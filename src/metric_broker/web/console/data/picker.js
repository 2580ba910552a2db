// Searches series by words, labels or a selector, and lists them with a checkbox each. The broker does the matching.

import { createButton, createInput, Notice } from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { getSeriesColor } from '../chart/trace.js';
import { createNameLabel, formatSelector } from '../series.js';
import { formatQuantity } from '../values.js';
import { LabelFilter } from './label-filter.js';
import { MAX_CHARTED_SERIES } from './results.js';

/** @import { MetricApi, SeriesSummary } from '../../client/index.js' */

const MAX_LISTED_SERIES = 300;
const DEBOUNCE_MS = 150;

export class Picker {
  #api;
  #onToggle;
  #notice = new Notice();
  #searchInput = createInput({ type: 'search', placeholder: 'Words, or {site="A"}', 'aria-label': 'Find series' });
  #list = h('div', { class: 'picker-list' });
  #search = new AbortController();
  #labelFilter;
  #selectAllButton;
  /** @type {Map<string, string | null | undefined>} */
  #groupNames = new Map();
  /** @type {string[]} */
  #selected = [];
  /** @type {SeriesSummary[]} */
  #listed = [];

  /**
   * @param {MetricApi} api
   * @param {(address: string) => void} onToggle
   * @param {(addresses: string[]) => void} onSelect replaces the selection
   */
  constructor(api, onToggle, onSelect) {
    this.#api = api;
    this.#onToggle = onToggle;
    const search = () => this.#notice.run(() => this.#findSeries());
    let timer = 0;
    this.#searchInput.addEventListener('input', () => {
      clearTimeout(timer);
      timer = setTimeout(search, DEBOUNCE_MS);
    });
    this.#labelFilter = new LabelFilter(api, this.#notice, search);
    this.#selectAllButton = createButton('All', () => onSelect(this.#listed.map(({ address }) => address)), {
      class: 'quiet small',
      'aria-label': 'Chart the listed series',
    });
    const header = h(
      'header',
      {},
      this.#searchInput,
      this.#selectAllButton,
      createButton('Clear', () => onSelect([]), { class: 'quiet small' }),
    );
    this.element = h(
      'aside',
      { class: 'card picker', 'aria-label': 'Series' },
      header,
      this.#labelFilter.element,
      this.#notice.element,
      this.#list,
    );
  }

  /** @returns {Promise<SeriesSummary[]>} the listed series */
  async load() {
    const [{ groups }, response] = await Promise.all([
      this.#api.listGroups(),
      this.#api.series({ limit: MAX_LISTED_SERIES }),
    ]);
    this.#groupNames = new Map(groups.map(({ group, name }) => [group, name]));
    this.#render(response);
    return response.series;
  }

  /** @param {string[]} addresses in the order of their colours */
  setSelected(addresses) {
    this.#selected = addresses;
    for (const checkbox of this.#list.querySelectorAll('input')) {
      checkbox.checked = addresses.includes(checkbox.value);
      checkbox.style.color = checkbox.checked ? getSeriesColor(addresses.indexOf(checkbox.value)) : '';
    }
  }

  async #findSeries() {
    this.#search.abort();
    const { signal } = (this.#search = new AbortController());
    const text = this.#searchInput.value.trim();
    if (text.includes('{') && !text.endsWith('}')) return; // the selector is still being typed
    const { selector } = this.#labelFilter;
    const filter = text.endsWith('}')
      ? {
          select: selector
            ? text.replace(/,?\s*\}$/, (end, offset) => (text[offset - 1] === '{' ? '' : ', ') + selector.slice(1))
            : text,
        }
      : { select: selector, search: text || undefined };
    this.#render(await this.#api.series({ ...filter, limit: MAX_LISTED_SERIES }, { signal }));
  }

  /** @param {{ series: SeriesSummary[], next: string | null }} response */
  #render({ series, next }) {
    this.#listed = series;
    this.#selectAllButton.hidden = !series.length || series.length > MAX_CHARTED_SERIES;
    const sections = [...Map.groupBy(series, ({ address }) => address.slice(0, 4))].map(([group, members]) =>
      h(
        'section',
        {},
        h('h3', {}, h('span', { class: 'mono' }, group), ' ', this.#groupNames.get(group)),
        members.map((summary) => this.#createRow(summary)),
      ),
    );
    const hint = next ? 'There are more: search or filter to narrow the list.' : !series.length && 'No series found.';
    setChildren(this.#list, sections, hint && h('p', { class: 'muted padded' }, hint));
    this.setSelected(this.#selected);
  }

  /** @param {SeriesSummary} summary */
  #createRow({ address, name, unit, dtype, count, metric, labels }) {
    const details = [
      name,
      metric && formatSelector(labels, metric),
      `${address}, ${dtype}, ${formatQuantity(count, 'point')}`,
    ];
    const nameLabel = createNameLabel(name || address);
    nameLabel.title = details.filter(Boolean).join('\n');
    const checkbox = h('input', {
      type: 'checkbox',
      class: 'tinted',
      value: address,
      onchange: () => this.#onToggle(address),
    });
    return h('label', {}, checkbox, nameLabel, h('small', {}, unit));
  }
}
