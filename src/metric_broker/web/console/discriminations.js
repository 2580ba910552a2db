// The Discriminations page: the dictionaries that give discrete values their texts.

import { createButton, createEmptyState, createField, createInput, Notice, createTable } from '../shared/components.js';
import { h } from '../shared/dom.js';
import { openDialog, saveIfUnchanged } from './dialogs.js';
import { setChildrenKeepingFocus } from './focus.js';
import { createActionsCell, createActionsHeading, createPageHeading, createRowButton } from './page-components.js';
import { createRowEditor } from './row-editor.js';

/** @import { Discrimination, MetricApi } from '../client/index.js' */
/** @import { PageContext } from './navigation.js' */

const DESCRIPTION = 'Texts for the keys of a discrete Tag, such as 1 for HOT. Link one to a Tag under Groups.';
const MAX_LISTED_ITEMS = 16;

/** @param {PageContext} visit */
export async function showDiscriminationsPage({ root, session }) {
  const { api } = session;
  const canWrite = session.hasFlag('W');
  const notice = new Notice();
  /** @type {(dialog: Promise<boolean>) => Promise<void>} */
  const refreshAfter = (dialog) => notice.run(() => dialog.then(renderPage));

  /** @param {Discrimination} discrimination */
  function createRow(discrimination) {
    const { name, items } = discrimination;
    const buttons = [
      createRowButton('Edit', name, () => refreshAfter(editDiscrimination(api, discrimination))),
      createRowButton('Delete', name, () => refreshAfter(deleteDiscrimination(api, name)), { destructive: true }),
    ];
    return h(
      'tr',
      {},
      h('td', { class: 'wrap' }, name),
      createItemsCell(items),
      createActionsCell(canWrite && buttons),
    );
  }

  async function renderPage() {
    const { discriminations } = await api.listDiscriminations();
    const create = createButton('New discrimination', () => refreshAfter(editDiscrimination(api)), {
      class: 'primary',
    });
    const content = discriminations.length
      ? createTable('Discriminations', ['Name', 'Items', createActionsHeading()], discriminations.map(createRow))
      : createEmptyState('No discriminations yet', 'Without one, a discrete Tag shows its bare numbers.');
    setChildrenKeepingFocus(
      root,
      createPageHeading('Discriminations', DESCRIPTION, canWrite && create),
      notice.element,
      h('section', { class: 'card' }, content),
    );
  }
  await renderPage();
}

/** @param {Record<string, string>} items */
function createItemsCell(items) {
  const entries = Object.entries(items);
  const chips = entries
    .slice(0, MAX_LISTED_ITEMS)
    .map(([key, text]) => h('span', { class: 'chip' }, h('small', {}, key), ` ${text}`));
  const more = entries.length > MAX_LISTED_ITEMS && h('small', {}, `and ${entries.length - MAX_LISTED_ITEMS} more`);
  return h('td', { class: 'wrap' }, h('div', { class: 'row' }, chips, more));
}

/** @param {string[]} item */
function createItemRow([key, text]) {
  const keyInput = createInput({
    value: key,
    required: true,
    pattern: '\\d+',
    inputmode: 'numeric',
    size: 6,
    'aria-label': 'Key',
  });
  const textInput = createInput({
    value: text,
    required: true,
    class: 'grow',
    placeholder: 'Text',
    'aria-label': 'Text',
  });
  return { controls: [keyInput, textInput], read: () => [String(BigInt(keyInput.value)), textInput.value] };
}

/**
 * @param {MetricApi} api
 * @param {Discrimination} [before]
 */
function editDiscrimination(api, before) {
  const name = createInput({ required: true, value: before?.name, disabled: Boolean(before) });
  const rows = createRowEditor('item', Object.entries(before?.items ?? { 0: '' }), createItemRow, (count) => [
    String(count),
    '',
  ]);

  async function submit() {
    const entries = rows.read();
    const items = Object.fromEntries(entries);
    const repeated = entries.find(([key, text]) => items[key] !== text);
    if (repeated) throw new Error(`The key ${repeated[0]} is given twice`);
    await saveIfUnchanged(`"${name.value}"`, before, ['items'], (expected) =>
      api.setDiscrimination(name.value, { items, expected }),
    );
  }
  const title = before ? 'Edit discrimination' : 'New discrimination';
  return openDialog({ title, action: 'Save', submit }, createField('Name', name), rows.element);
}

/**
 * @param {MetricApi} api
 * @param {string} name
 */
function deleteDiscrimination(api, name) {
  const submit = () => api.deleteDiscrimination(name);
  const description = h('p', {}, 'Its texts are deleted. One that a Tag links cannot be.');
  return openDialog({ title: `Delete ${name}?`, action: 'Delete', submit, destructive: true }, description);
}
