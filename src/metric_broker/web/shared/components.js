// Controls shared by all pages. Their styles are in theme.css.

import { setChildren, h } from './dom.js';

/** @import { Child } from './dom.js' */
/** @typedef {string | readonly [value: string, label: string]} Choice */

let lastId = 0;

/**
 * @param {string} label
 * @param {(event: MouseEvent) => unknown} onclick
 * @param {Record<string, unknown>} [attributes] `class` may be `primary`, `danger`, `quiet` or `small`
 */
export function createButton(label, onclick, attributes = {}) {
  return h('button', { type: 'button', onclick, ...attributes }, label);
}

/** @param {Record<string, unknown>} [attributes] */
export function createInput(attributes = {}) {
  return h('input', { autocomplete: 'off', spellcheck: 'false', autocapitalize: 'off', ...attributes });
}

/**
 * @param {readonly Choice[]} choices
 * @param {string} selected
 * @param {Record<string, unknown>} [attributes]
 */
export function createSelect(choices, selected, attributes = {}) {
  const options = choices
    .map(toValueAndLabel)
    .map(([value, label]) => h('option', { value, selected: value === selected }, label));
  return h('select', attributes, options);
}

/**
 * Wraps a control with its label and an optional hint.
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Child} [hint]
 */
export function createField(label, control, hint) {
  control.id ||= `field-${++lastId}`;
  const note = hint ? h('small', { id: `${control.id}-hint` }, hint) : undefined;
  if (note) control.setAttribute('aria-describedby', note.id);
  return h('div', { class: 'field' }, h('label', { for: control.id }, label), control, note);
}

/**
 * @param {Child} label
 * @param {HTMLInputElement} checkbox an input of type `checkbox`
 */
export function createCheckField(label, checkbox) {
  return h('label', { class: 'check' }, checkbox, label);
}

/**
 * Creates a row of mutually exclusive options. They are radio buttons, so the arrow keys work.
 * @param {string} label
 * @param {readonly Choice[]} choices
 * @param {string} selected
 * @param {(value: string) => unknown} onChange
 */
export function createSegmentedControl(label, choices, selected, onChange) {
  const name = `choice-${++lastId}`;
  const options = choices.map(toValueAndLabel).map(([value, text]) => {
    const radio = h('input', {
      type: 'radio',
      name,
      value,
      checked: value === selected,
      onchange: () => onChange(value),
    });
    return h('label', {}, radio, h('span', {}, text));
  });
  return h('div', { class: 'segmented', role: 'radiogroup', 'aria-label': label }, options);
}

/** @param {Choice} choice */
function toValueAndLabel(choice) {
  return typeof choice === 'string' ? [choice, choice] : choice;
}

/**
 * Creates a table in its own scroll container.
 * @param {string} label
 * @param {readonly (string | HTMLTableCellElement)[]} headings
 * @param {HTMLTableSectionElement | readonly HTMLTableRowElement[]} rows
 */
export function createTable(label, headings, rows) {
  const cells = headings.map((heading) => (typeof heading === 'string' ? h('th', {}, heading) : heading));
  const body = rows instanceof Node ? rows : h('tbody', {}, rows);
  const content = h('table', { 'aria-label': label }, h('thead', {}, h('tr', {}, cells)), body);
  // For layouts that stack a row's cells, and so must repeat their headings.
  cells.forEach((cell, index) => content.style.setProperty(`--heading-${index + 1}`, JSON.stringify(cell.textContent)));
  return h('div', { class: 'table-scroll' }, content);
}

/**
 * @param {string} title
 * @param {Child[]} hint
 */
export function createEmptyState(title, ...hint) {
  return h('div', { class: 'empty' }, h('h3', {}, title), h('p', {}, ...hint));
}

/**
 * Returns the message to show for an error. That of a built-in error is meant for programmers, so it is logged instead.
 * @param {unknown} error
 */
export function describeError(error) {
  if (error instanceof DOMException && error.name === 'TimeoutError') return 'The broker did not respond in time.';
  if (error instanceof Error && (error.name === 'Error' || error.name.startsWith('Metric'))) return error.message;
  console.error(error);
  return 'This page has run into a problem. Reload it, and try again.';
}

/** A live region for the outcome of an action. It takes no space while empty. */
export class Notice {
  element = h('div', { class: 'notice', role: 'status' });

  /**
   * @param {Child} message
   * @param {'ok' | 'warning' | 'error' | 'info'} [severity]
   */
  show(message, severity = 'ok') {
    this.element.className = `notice ${severity}`;
    this.element.role = severity === 'error' ? 'alert' : 'status';
    setChildren(this.element, message);
  }

  /**
   * Shows an error, and dispatches a bubbling `failure` event by which the page detects an invalid credential.
   * @param {unknown} error its message is shown
   */
  showError(error) {
    this.show(describeError(error), 'error');
    this.element.dispatchEvent(new CustomEvent('failure', { detail: error, bubbles: true }));
  }

  clear() {
    setChildren(this.element);
  }

  /**
   * Runs an action, and shows the error that it throws, unless that is an AbortError.
   * @param {() => unknown} action
   */
  async run(action) {
    this.clear();
    try {
      await action();
    } catch (error) {
      if (!(error instanceof DOMException && error.name === 'AbortError')) this.showError(error);
    }
  }
}

/**
 * Creates a form that runs `submit`, never concurrently, and shows its error in `notice`.
 * @param {Record<string, unknown>} attributes
 * @param {Notice} notice
 * @param {() => unknown} submit
 * @param {Child[]} children
 */
export function createForm(attributes, notice, submit, ...children) {
  const element = h('form', attributes, ...children);
  element.addEventListener('submit', async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = 'true';
    await notice.run(submit);
    element.ariaBusy = null;
  });
  return element;
}

/**
 * Creates the navigation bar.
 * @param {Child} links `a` elements; the current one has `aria-current="page"`
 * @param {Child[]} end the right-aligned content
 */
export function createTopBar(links, ...end) {
  const logo = h('img', { src: '/static/shared/icon.svg', alt: '', width: 22, height: 22 });
  return h(
    'header',
    { class: 'top-bar' },
    h('a', { class: 'brand', href: '/me/metric/' }, logo, 'Metric Broker'),
    h('nav', { 'aria-label': 'Pages' }, links),
    h('div', { class: 'top-bar-end' }, ...end),
  );
}
