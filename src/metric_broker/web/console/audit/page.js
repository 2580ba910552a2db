// The Audit page: acknowledged ops, errors, purges, and changes of settings and keys, newest first.

import { formatTime } from '../../client/index.js';
import {
  createButton,
  createEmptyState,
  createField,
  createForm,
  createInput,
  createSelect,
  createTable,
  Notice,
} from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { formatRanges, parseRanges } from '../group-ranges.js';
import { buildPageUrl, getPageQuery, navigate } from '../navigation.js';
import { createPageHeading, createPlaceholder } from '../page-components.js';
import { formatZonedSecond, formatZonedTime, parseZonedTime } from '../time.js';
import { formatCount, formatX } from '../values.js';
import { describeDetail } from './detail.js';

/** @import { AuditEntry } from '../../client/index.js' */
/** @import { Choice } from '../../shared/components.js' */
/** @import { PageContext } from '../navigation.js' */

const DESCRIPTION = 'Ops that asked for an ack, every error, purges, and changes of settings and keys.';
const ENTRIES_PER_PAGE = 100;
const OPS = ['pub', 'sub', 'sub-group', 'unsub', 'unsub-group', 'purge', 'settings', 'key'];
/** @type {Choice[]} */
const OUTCOMES = [
  ['', 'Any'],
  'ok',
  ['error', 'any error'],
  'forbidden',
  ['bad_request', 'bad request'],
  ['not_found', 'not found'],
  'conflict',
  'limit',
  'internal',
];

/** @param {PageContext} context */
export async function showAuditPage({ root, session, signal }) {
  const query = getPageQuery();
  const notice = new Notice();
  const body = h('tbody');
  const card = h(
    'section',
    { class: 'card', hidden: true },
    createTable('Audit log', ['Time', 'Op', 'Target', 'Detail', 'Key'], body),
  );
  const olderButton = createButton('Show older', () => notice.run(loadEntries), { hidden: true });
  /** @type {string | undefined} */
  let page;

  async function loadEntries() {
    const filter = { ...buildFilter(query), limit: ENTRIES_PER_PAGE, page };
    const { entries, next } = await session.api.audit(filter, { signal });
    if (filter.page !== page) return; // a second click has loaded this page already
    body.append(...entries.map(createRow));
    if (!body.rows.length && !next) {
      setChildren(card, createEmptyState('No entries', 'A successful pub without an ack leaves none.'));
    }
    page = next ?? undefined;
    card.hidden = false;
    olderButton.hidden = !next;
  }

  setChildren(
    root,
    createPageHeading('Audit', DESCRIPTION),
    createFilterForm(notice),
    notice.element,
    card,
    h('div', {}, olderButton),
  );
  await notice.run(loadEntries);
}

/** @param {Record<string, string | undefined>} query the page's */
function buildFilter({ groups, from, until, op, outcome, key }) {
  const isStatus = outcome === 'ok' || outcome === 'error';
  const opFilter = isStatus ? `${op ?? ''}:${outcome}` : op;
  return {
    groups: groups ? parseRanges(groups) : undefined,
    from,
    until,
    key,
    op: opFilter,
    code: isStatus ? undefined : outcome,
  };
}

/** @param {Notice} notice */
function createFilterForm(notice) {
  const query = getPageQuery();
  const groupsInput = createInput({ value: query.groups, placeholder: 'All, or 000C, 0064-00C7' });
  const fromInput = createInput({ value: query.from && formatZonedTime(query.from), placeholder: 'the beginning' });
  const untilInput = createInput({ value: query.until && formatZonedTime(query.until), placeholder: 'now' });
  const keyInput = createInput({ value: query.key, placeholder: 'Any id', size: 7 });
  const opSelect = createSelect([['', 'Any'], ...OPS], query.op ?? '', {
    'aria-label': 'Op',
    onchange: () => form.requestSubmit(),
  });
  const outcomeSelect = createSelect(OUTCOMES, query.outcome ?? '', {
    'aria-label': 'Outcome',
    onchange: () => form.requestSubmit(),
  });
  /** @type {(text: string, label: string) => string | undefined} */
  const parseBound = (text, label) => (text ? formatTime(parseZonedTime(text, label)) : undefined);

  function submit() {
    navigate(
      buildPageUrl('audit', {
        tz: query.tz,
        groups: formatRanges(parseRanges(groupsInput.value)).replaceAll(' ', '') || undefined,
        from: parseBound(fromInput.value, 'From'),
        until: parseBound(untilInput.value, 'Until'),
        op: opSelect.value || undefined,
        outcome: outcomeSelect.value || undefined,
        key: keyInput.value.trim() || undefined,
      }),
    );
  }
  const fields = Object.entries({
    Op: opSelect,
    Outcome: outcomeSelect,
    Key: keyInput,
    Groups: groupsInput,
    From: fromInput,
    Until: untilInput,
  });
  const form = createForm(
    { class: 'row fields' },
    notice,
    submit,
    fields.map(([label, control]) => createField(label, control)),
    h('button', {}, 'Show'),
  );
  return form;
}

/** @param {AuditEntry} entry */
function createRow({ at, key, key_name, op, group, address, x, code, count, detail }) {
  const outcome = h('span', { class: code ? 'badge error' : 'badge ok' }, code?.replace('_', ' ') ?? 'ok');
  const lines = [...(x === undefined ? [] : [`x = ${formatX(x)}`]), ...describeDetail(detail ?? {})];
  const keyLink = { href: buildPageUrl('audit', { ...getPageQuery(), key }), title: `Show only key ${key}` };
  return h(
    'tr',
    {},
    h('td', { title: formatZonedTime(at) }, formatZonedSecond(at)),
    h('td', {}, `${op.split(':')[0]} `, outcome, count && ` × ${formatCount(count)}`),
    h('td', { class: 'mono' }, address ?? group ?? createPlaceholder()),
    h(
      'td',
      { class: 'wrap muted detail' },
      lines.map((line) => h('div', {}, line)),
    ),
    h('td', { class: 'wrap' }, h('a', keyLink, key_name || `key ${key}`)),
  );
}
