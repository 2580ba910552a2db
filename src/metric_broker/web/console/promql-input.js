// A PromQL input that completes metric names, functions, label names and label values.

import { h, setChildren } from '../shared/dom.js';
import { escapeRegex, quoteName } from './series.js';

/** @import { MetricApi } from '../client/index.js' */

/** @typedef {{ text: string, insertion: string, kind: string }} Suggestion */
/** @typedef {{ prefix: string, start: number, suggestions: Suggestion[] }} Completion replaces `start` to the caret */

const MAX_SUGGESTIONS = 12;
const MAX_FETCHED_NAMES = 2000;
const DEBOUNCE_MS = 100;
const FUNCTIONS = `abs absent absent_over_time avg avg_over_time bottomk ceil changes clamp clamp_max clamp_min count
  count_over_time count_values day_of_week delta deriv exp floor histogram_quantile hour idelta increase irate label_join
  label_replace last_over_time ln log10 max max_over_time min min_over_time predict_linear present_over_time quantile
  quantile_over_time rate resets round scalar sort sort_desc sqrt stddev stddev_over_time sum sum_over_time time
  timestamp topk vector`.split(/\s+/);
const STRING = String.raw`"(?:[^"\\]|\\.)*"`;
const OPEN_SELECTOR = new RegExp(String.raw`([a-zA-Z_:][\w:]*)?\s*\{(?:[^{}"]|${STRING})*("(?:[^"\\]|\\.)*)?$`);
const OPEN_VALUE = new RegExp(String.raw`(\w+|${STRING})\s*(?:=|!=|=~|!~)\s*("(?:[^"\\]|\\.)*)?$`);

let lastId = 0;

export class PromqlInput {
  #api;
  #list = h('ul', { class: 'suggestions', role: 'listbox', id: `suggestions-${++lastId}`, hidden: true });
  /** @type {Completion | undefined} */
  #completion;
  #activeIndex = -1;
  #lookup = new AbortController();

  /**
   * @param {MetricApi} api
   * @param {Record<string, unknown>} attributes of the text area
   * @param {string} [value]
   */
  constructor(api, attributes, value = '') {
    this.#api = api;
    const aria = {
      role: 'combobox',
      'aria-autocomplete': 'list',
      'aria-controls': this.#list.id,
      'aria-expanded': 'false',
    };
    this.control = h(
      'textarea',
      { class: 'mono', rows: 1, spellcheck: 'false', autocapitalize: 'off', ...aria, ...attributes },
      value,
    );
    this.element = h('div', { class: 'promql' }, this.control, this.#list);
    this.control.addEventListener('input', () => this.#scheduleLookup());
    this.control.addEventListener('blur', () => this.#close());
    this.control.addEventListener('keydown', (event) => this.#handleKey(event));
  }

  #scheduleLookup() {
    this.#close();
    const { signal } = this.#lookup;
    setTimeout(async () => {
      const textBeforeCaret = this.control.value.slice(0, this.control.selectionStart);
      // Suggestions are optional, and running the query reports any real problem.
      const completion = await findCompletion(this.#api, textBeforeCaret, signal).catch(() => undefined);
      if (completion && !signal.aborted) this.#open(completion);
    }, DEBOUNCE_MS);
  }

  /** @param {Completion} completion */
  #open(completion) {
    const prefix = completion.prefix.toLowerCase();
    /** @type {(suggestion: Suggestion) => number} */
    const getRank = ({ text }) => Number(!text.toLowerCase().startsWith(prefix));
    const matches = completion.suggestions.filter(({ text }) => text.toLowerCase().includes(prefix));
    const suggestions = matches.sort((a, b) => getRank(a) - getRank(b)).slice(0, MAX_SUGGESTIONS);
    if (!suggestions.length) return;
    this.#completion = { ...completion, suggestions };
    const options = suggestions.map(({ text, kind }, index) => {
      const option = h('li', { role: 'option', id: `${this.#list.id}-${index}`, onclick: () => this.#accept(index) });
      return setChildren(option, h('span', { class: 'mono' }, text), h('small', {}, kind));
    });
    setChildren(this.#list, options).hidden = false;
    // Keeps the focus in the text area, whose blur would close the list before the click.
    this.#list.onmousedown = (event) => event.preventDefault();
    this.control.ariaExpanded = 'true';
  }

  #close() {
    this.#lookup.abort();
    this.#lookup = new AbortController();
    this.#completion = undefined;
    this.#activeIndex = -1;
    this.#list.hidden = true;
    this.control.ariaExpanded = 'false';
    this.control.removeAttribute('aria-activedescendant');
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    const count = this.#completion?.suggestions.length ?? 0;
    if (count && (event.key === 'ArrowDown' || event.key === 'ArrowUp')) {
      this.#activeIndex =
        event.key === 'ArrowDown'
          ? (this.#activeIndex + 1) % count
          : (Math.max(this.#activeIndex, 0) + count - 1) % count;
      [...this.#list.children].forEach((option, index) => (option.ariaSelected = String(index === this.#activeIndex)));
      this.control.setAttribute('aria-activedescendant', this.#list.children[this.#activeIndex].id);
    } else if (this.#activeIndex >= 0 && (event.key === 'Enter' || event.key === 'Tab')) {
      this.#accept(this.#activeIndex);
    } else if (count && event.key === 'Escape') {
      this.#close();
    } else if (event.key === 'Enter' && !event.shiftKey) {
      this.#close();
      this.control.form?.requestSubmit();
    } else {
      return;
    }
    event.preventDefault();
  }

  /** @param {number} index */
  #accept(index) {
    if (!this.#completion) return;
    const { start, suggestions } = this.#completion;
    const { insertion } = suggestions[index];
    const caret = this.control.selectionStart;
    const replacesQuote = insertion.endsWith('"') && this.control.value[caret] === '"';
    this.control.setRangeText(insertion, start, caret + Number(replacesQuote), 'end');
    this.control.dispatchEvent(new Event('input', { bubbles: true }));
  }
}

/**
 * @param {MetricApi} api
 * @param {string} text the expression up to the caret
 * @param {AbortSignal} signal
 * @returns {Promise<Completion | undefined>}
 */
async function findCompletion(api, text, signal) {
  const [word] = /[\w:]*$/.exec(text) ?? [''];
  const wordRange = { prefix: word, start: text.length - word.length };
  const [selector, metric, openString] = OPEN_SELECTOR.exec(text) ?? [];
  const [matcher, label, openValue = ''] = (selector && OPEN_VALUE.exec(selector)) || [];
  if (matcher) {
    const prefix = openValue.slice(1);
    const select = `${metric ?? ''}{${label}=~${buildContainsPattern(prefix)}}`;
    const values = await api.listLabelValues(
      label.startsWith('"') ? JSON.parse(label) : label,
      { select, limit: MAX_FETCHED_NAMES },
      { signal },
    );
    const suggestions = values.map((value) => ({ text: value, insertion: JSON.stringify(value), kind: 'value' }));
    return { prefix, start: text.length - openValue.length, suggestions };
  }
  const isLabelList = /\b(by|without|on|ignoring)\s*\([^()]*$/.test(text);
  if (openString || (selector && !/[{,]\s*\w*$/.test(selector))) return undefined;
  if (selector || isLabelList) {
    const names = await api.listLabelNames({ select: metric, limit: MAX_FETCHED_NAMES }, { signal });
    const suggestions = names
      .filter((name) => name !== '__name__')
      .map((name) => ({ text: name, insertion: quoteName(name) + (selector ? '=' : ''), kind: 'label' }));
    return { ...wordRange, suggestions };
  }
  if (!/^[a-zA-Z_]/.test(word)) return undefined;
  const select = `{__name__=~${buildContainsPattern(word)}}`;
  const metrics = await api.listLabelValues('__name__', { select, limit: MAX_FETCHED_NAMES }, { signal });
  const suggestions = [
    ...metrics.map((name) => ({
      text: name,
      insertion: /^[\w:]+$/.test(name) ? name : `{${JSON.stringify(name)}}`,
      kind: 'metric',
    })),
    ...FUNCTIONS.map((name) => ({ text: name, insertion: `${name}(`, kind: 'function' })),
  ];
  return { ...wordRange, suggestions: suggestions.filter((suggestion) => suggestion.insertion !== word) };
}

/**
 * Returns a quoted PromQL regular expression for the non-empty values that contain `text`, in any case.
 * @param {string} text
 */
export function buildContainsPattern(text) {
  return JSON.stringify(text ? `(?i).*${escapeRegex(text)}.*` : '.+');
}
