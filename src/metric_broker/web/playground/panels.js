// Layout and input helpers shared by the tools.

import { h } from '../shared/dom.js';

/** @import { Child } from '../shared/dom.js' */
/** @import { Notice } from '../shared/components.js' */

/**
 * @param {string} title
 * @param {Child} actions shown to the right of the title
 * @param {Child[]} content
 */
export function createCard(title, actions, ...content) {
  return h(
    'div',
    { class: 'card', role: 'group', 'aria-label': title },
    h('header', {}, h('h2', {}, title), h('div', { class: 'row push' }, actions)),
    h('div', { class: 'stack padded' }, ...content),
  );
}

/**
 * Creates one entry of a `dl` of class `facts`.
 * @param {string} term
 * @param {Child} value
 * @param {Child} [note]
 */
export function createFact(term, value, note) {
  const detail = h('dd', {}, h('span', { class: 'mono' }, value), note ? h('small', {}, note) : null);
  return h('div', {}, h('dt', {}, term), detail);
}

/**
 * Calls `read` at each keystroke. If it throws, the control is marked invalid and `notice` shows the error.
 * @param {HTMLInputElement | HTMLTextAreaElement} control
 * @param {Notice} notice
 * @param {(text: string) => void} read
 */
export function parseOnInput(control, notice, read) {
  control.addEventListener('input', () => {
    notice.clear();
    control.ariaInvalid = null;
    try {
      read(control.value.trim());
    } catch (error) {
      control.ariaInvalid = 'true';
      notice.showError(error);
    }
  });
}

/**
 * Sets a control's value, unless that control is being edited.
 * @param {HTMLInputElement | HTMLTextAreaElement} control
 * @param {string} text
 * @param {unknown} source the control that caused the result, if any
 */
export function syncControl(control, text, source) {
  if (control === source) return;
  control.value = text;
  control.ariaInvalid = null;
}
