// Shows and edits claims: flags on ranges of Groups.

import { createCheckField, createField, createInput } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { formatRanges, parseRanges } from '../group-ranges.js';
import { createRowEditor } from '../row-editor.js';

/** @import { Claim } from '../../client/index.js' */

const FLAGS = { P: 'Publish', S: 'Read', W: 'Change and purge' };
const AUDIT_FLAGS = { P: 'Pubs', S: 'Subscriptions', W: 'Changes' };

/** @param {Claim} claim */
export function createClaimChip({ groups = [], topics = [], flags, audit_flags }) {
  const audit = audit_flags && h('small', {}, ` audit ${audit_flags}`);
  return h(
    'span',
    { class: 'chip' },
    h('span', { class: 'mono' }, formatRanges([...groups, ...topics])),
    ' ',
    h('b', {}, flags),
    audit,
  );
}

/** @param {Claim[]} claims */
export function createClaimsEditor(claims) {
  return createRowEditor('claim', claims, createClaimRow, () => ({ groups: [], flags: 'S' }));
}

/** @param {Claim} claim */
function createClaimRow(claim) {
  const groups = createInput({
    class: 'mono',
    value: formatRanges(claim.groups ?? []),
    placeholder: '000C, 0064-00C7',
  });
  const topics = h(
    'textarea',
    { class: 'mono', rows: 1, placeholder: 'site-a/#, one filter a line', spellcheck: 'false' },
    claim.topics?.join('\n'),
  );
  const flags = createFlagCheckboxes('May', FLAGS, claim.flags);
  const auditFlags = createFlagCheckboxes('Audit', AUDIT_FLAGS, claim.audit_flags);
  return {
    controls: h(
      'div',
      { class: 'claim grow' },
      createField('Groups', groups),
      createField('MQTT topics', topics),
      flags.element,
      auditFlags.element,
    ),
    read() {
      const filters = topics.value.split('\n').filter((filter) => filter.trim());
      if (!groups.value.trim() && !filters.length) throw new Error('A claim needs Groups, or MQTT topics');
      const topicsField = filters.length ? { topics: filters } : {};
      return { groups: parseRanges(groups.value), flags: flags.read(), audit_flags: auditFlags.read(), ...topicsField };
    },
  };
}

/**
 * @param {string} label
 * @param {Record<string, string>} descriptions by flag
 * @param {string} [selectedFlags]
 */
function createFlagCheckboxes(label, descriptions, selectedFlags = '') {
  const checkboxes = Object.keys(descriptions).map((flag) =>
    createInput({ type: 'checkbox', value: flag, checked: selectedFlags.includes(flag) }),
  );
  const fields = checkboxes.map((checkbox) =>
    createCheckField(`${descriptions[checkbox.value]} (${checkbox.value})`, checkbox),
  );
  return {
    element: h('div', { class: 'flags', role: 'group', 'aria-label': label }, h('small', {}, label), fields),
    read: () => checkboxes.map((checkbox) => (checkbox.checked ? checkbox.value : '')).join(''),
  };
}
