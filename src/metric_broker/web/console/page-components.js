// Components shared by the settings pages.

import { createButton } from '../shared/components.js';
import { h } from '../shared/dom.js';

/** @import { Child } from '../shared/dom.js' */

/**
 * @param {Child} title
 * @param {Child} description
 * @param {Child[]} actions
 */
export function createPageHeading(title, description, ...actions) {
  const text = h('div', { class: 'grow' }, h('h1', {}, title), h('p', { class: 'muted' }, description));
  return h('div', { class: 'row page-heading' }, text, ...actions);
}

/**
 * Creates a button for a table row.
 * @param {string} label
 * @param {string} subject names the row for screen readers
 * @param {() => unknown} action
 * @param {{ destructive?: boolean }} [options]
 */
export function createRowButton(label, subject, action, { destructive = false } = {}) {
  return createButton(label, action, {
    class: `quiet small${destructive ? ' danger' : ''}`,
    'aria-label': `${label} ${subject}`,
  });
}

/** @param {Child[]} buttons */
export function createActionsCell(...buttons) {
  return h('td', { class: 'actions' }, ...buttons);
}

export function createActionsHeading() {
  return h('th', { class: 'actions' }, h('span', { class: 'visually-hidden' }, 'Actions'));
}

/** @param {string} heading */
export function createNumberHeading(heading) {
  return h('th', { class: 'number' }, heading);
}

/** @param {string} [text] */
export function createPlaceholder(text = '–') {
  return h('span', { class: 'muted' }, text);
}
