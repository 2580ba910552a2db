// Modal forms, and the checks that keep a form from overwriting another client's changes.

import { MetricBrokerHttpError } from '../client/index.js';
import { createButton, createForm, Notice } from '../shared/components.js';
import { h } from '../shared/dom.js';

/** @import { Child } from '../shared/dom.js' */

/**
 * @typedef {object} DialogOptions
 * @property {string} title
 * @property {string} action the label of the submit button
 * @property {() => unknown} [submit] the dialog stays open if this throws or returns `false`
 * @property {boolean} [destructive] the submit button is red, and Cancel has the focus
 * @property {boolean} [cancellable] with `false`, only the submit button closes the dialog
 * @property {boolean} [wide]
 */

/**
 * Opens a modal form. It cannot be dismissed while `submit` runs, since the request would take effect unseen.
 * @param {DialogOptions} options
 * @param {Child[]} content
 * @returns {Promise<boolean>} once closed, whether it was submitted
 */
export function openDialog({ title, action, submit, destructive = false, cancellable = true, wide }, ...content) {
  const notice = new Notice();
  const dialog = h('dialog', { 'aria-label': title, class: wide && 'wide' });
  const cancelButton = createButton('Cancel', () => dialog.close(), { autofocus: destructive });
  const buttons = h(
    'div',
    { class: 'row dialog-buttons' },
    h('small', { class: 'busy-hint' }, 'Waiting for the broker…'),
    cancellable && cancelButton,
    h('button', { class: destructive ? 'primary danger' : 'primary' }, action),
  );

  /** @param {boolean} isLocked */
  function setLocked(isLocked) {
    cancelButton.disabled = isLocked;
    dialog.setAttribute('closedby', isLocked ? 'none' : 'closerequest');
  }

  async function submitAndClose() {
    setLocked(true);
    try {
      if ((await submit?.()) !== false) dialog.close('submitted');
    } finally {
      setLocked(!cancellable);
    }
  }

  setLocked(!cancellable);
  // For browsers without `closedby`.
  dialog.addEventListener('cancel', (event) => isLocked(dialog) && event.preventDefault());
  dialog.append(
    createForm({ class: 'stack' }, notice, submitAndClose, h('h2', {}, title), ...content, notice.element, buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener('close', () => {
      dialog.remove();
      resolve(dialog.returnValue === 'submitted');
    });
  });
}

/** @param {HTMLDialogElement} dialog */
function isLocked(dialog) {
  return dialog.getAttribute('closedby') === 'none';
}

/** @param {{ force?: boolean }} [options] with `force`, also closes dialogs that await a response or show a secret */
export function closeDialogs({ force = false } = {}) {
  for (const dialog of document.querySelectorAll('dialog')) {
    if (force || !isLocked(dialog)) dialog.close();
  }
}

/**
 * Returns the fields that differ, so that saving a form keeps another client's changes to the other fields.
 * @template {object} Settings
 * @param {object} before
 * @param {Settings} after
 * @returns {Partial<Settings>}
 */
export function getChangedFields(before, after) {
  const oldValues = new Map(Object.entries(before));
  const changes = Object.entries(after).filter(
    ([name, value]) => JSON.stringify(value) !== JSON.stringify(oldValues.get(name)),
  );
  return /** @type {Partial<Settings>} */ (Object.fromEntries(changes));
}

/**
 * Saves a form, unless another client has changed any of `fields` since it was filled, or has created what it creates.
 * @template Result
 * @param {string} subject
 * @param {object | undefined} loaded the settings that filled the form, if it edits any
 * @param {string[]} fields those that saving would overwrite
 * @param {(expected: object | null) => Promise<Result>} save sends `expected` with the change
 */
export async function saveIfUnchanged(subject, loaded, fields, save) {
  const entries = Object.entries(loaded ?? {}).filter(([field]) => fields.includes(field));
  try {
    return await save(loaded ? Object.fromEntries(entries) : null);
  } catch (cause) {
    if (!(cause instanceof MetricBrokerHttpError && cause.code === 'conflict' && /^expected\b/.test(cause.message))) {
      throw cause;
    }
    const message = loaded
      ? `Someone else has changed ${subject}, so nothing was saved. Cancel, and edit it again.`
      : 'That name exists already: choose another, or edit what has it.';
    throw new Error(message, { cause });
  }
}
