// Filters the series list by label values.

import { createButton, createInput, createSelect } from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { buildContainsPattern } from '../promql-input.js';
import { formatSelector, quoteName } from '../series.js';

/** @import { Labels, MetricApi } from '../../client/index.js' */
/** @import { Notice } from '../../shared/components.js' */

const MAX_LISTED_VALUES = 100;
/** Every series has these, and the search box finds them. */
const BUILT_IN_LABELS = ['address', 'name'];

/** @param {string} label */
const getDisplayName = (label) => (label === '__name__' ? 'metric' : label);

export class LabelFilter {
  #api;
  #notice;
  #onChange;
  /** @type {Labels} */
  #labels = {};
  #chips = h('div', { class: 'row' });
  #editor = h('div', { class: 'label-editor' });
  #addButton = createButton('Filter by label', () => this.#notice.run(() => this.#openEditor()), { class: 'small' });
  #lookup = new AbortController();
  element = h('div', { class: 'label-filter' }, this.#chips, this.#editor);

  /**
   * @param {MetricApi} api
   * @param {Notice} notice
   * @param {() => void} onChange
   */
  constructor(api, notice, onChange) {
    this.#api = api;
    this.#notice = notice;
    this.#onChange = onChange;
    setChildren(this.#chips, this.#addButton);
  }

  get selector() {
    return Object.keys(this.#labels).length ? formatSelector(this.#labels) : undefined;
  }

  async #openEditor() {
    if (this.#editor.hasChildNodes()) return void setChildren(this.#editor);
    const names = await this.#api.listLabelNames({ select: this.selector });
    const labels = names.filter((name) => !BUILT_IN_LABELS.includes(name) && !Object.hasOwn(this.#labels, name));
    const labelSelect = createSelect(
      labels.map((name) => [name, getDisplayName(name)]),
      '',
      { 'aria-label': 'Label' },
    );
    const valueInput = createInput({ type: 'search', placeholder: 'Find a value', 'aria-label': 'Find a value' });
    const valueList = h('div', { class: 'row label-values', role: 'group', 'aria-label': 'Label values' });
    const listValues = () => this.#notice.run(() => this.#listValues(labelSelect.value, valueInput.value, valueList));
    setChildren(this.#editor, labelSelect, valueInput, valueList).oninput = listValues;
    labelSelect.focus();
    if (labels.length) await listValues();
  }

  /**
   * @param {string} label
   * @param {string} text
   * @param {HTMLElement} valueList
   */
  async #listValues(label, text, valueList) {
    this.#lookup.abort();
    const { signal } = (this.#lookup = new AbortController());
    const matchers = [this.selector?.slice(1, -1), `${quoteName(label)}=~${buildContainsPattern(text.trim())}`];
    const filter = { select: `{${matchers.filter(Boolean).join(', ')}}`, limit: MAX_LISTED_VALUES + 1 };
    const values = await this.#api.listLabelValues(label, filter, { signal });
    const buttons = values
      .slice(0, MAX_LISTED_VALUES)
      .map((value) =>
        createButton(value, () => this.#setLabels({ ...this.#labels, [label]: value }), { class: 'small' }),
      );
    const hint =
      values.length > buttons.length ? 'There are more: type to narrow them.' : !values.length && 'No value matches.';
    setChildren(valueList, buttons, hint && h('small', {}, hint));
  }

  /** @param {Labels} labels */
  #setLabels(labels) {
    this.#labels = labels;
    const chips = Object.entries(labels).map(([name, value]) => {
      const { [name]: removedValue, ...otherLabels } = labels;
      const text = `${getDisplayName(name)} = ${value}`;
      return createButton(`${text} ×`, () => this.#setLabels(otherLabels), {
        class: 'small active',
        'aria-label': `Remove ${text}`,
      });
    });
    setChildren(this.#chips, chips, this.#addButton);
    setChildren(this.#editor);
    this.#addButton.focus();
    this.#onChange();
  }
}
