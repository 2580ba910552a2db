// Describes an audit entry's `detail`: what a purge deleted, or which settings changed.

import { formatRanges } from '../group-ranges.js';
import { formatCount, formatQuantity, formatX } from '../values.js';

/** @import { Claim } from '../../client/index.js' */

const MAX_LINE_CHARACTERS = 500;

/**
 * @param {unknown} value
 * @returns {string}
 */
function formatValue(value) {
  if (value === null || value === undefined) return 'unset';
  if (Array.isArray(value))
    return value.some(isRecord) ? formatQuantity(value.length, 'item') : formatRanges(value) || 'none';
  return isRecord(value) ? describeChanges(undefined, value).join(', ') : String(value);
}

/**
 * @param {unknown} value
 * @returns {value is Record<string, any>}
 */
function isRecord(value) {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** @param {string} field */
const formatFieldName = (field) => field.replaceAll('_', ' ');

/**
 * Lists the fields that differ, those of nested objects included. If one side is missing, it lists the other's fields.
 * @param {Record<string, any> | null | undefined} oldValues
 * @param {Record<string, any> | null | undefined} newValues
 * @returns {string[]}
 */
function describeChanges(oldValues, newValues) {
  return Object.keys({ ...oldValues, ...newValues }).flatMap((field) => {
    const [oldValue, newValue] = [oldValues?.[field] ?? null, newValues?.[field] ?? null];
    const name = formatFieldName(field);
    if (JSON.stringify(oldValue) === JSON.stringify(newValue)) return [];
    if (isRecord(oldValue) && isRecord(newValue))
      return describeChanges(oldValue, newValue).map((line) => `${name} ${line}`);
    const [oldText, newText] = [oldValue, newValue].map((value) =>
      field === 'claims' && Array.isArray(value) ? value.map(formatClaim).join('; ') || 'none' : formatValue(value),
    );
    if (oldValue === null || !newValues) return `${name}: ${newValues ? newText : oldText}`;
    return `${name}: ${oldText === newText ? 'changed' : `${oldText} → ${newText}`}`;
  });
}

/** @param {Claim} claim */
function formatClaim({ groups = [], topics = [], flags, audit_flags }) {
  return [formatRanges([...groups, ...topics]), flags, audit_flags && `audit ${audit_flags}`].filter(Boolean).join(' ');
}

/**
 * @param {Record<string, any>} detail
 * @returns {string[]} lines of text
 */
export function describeDetail({
  old: oldValues,
  new: newValues,
  deleted,
  max_deleted,
  matched,
  message,
  from = null,
  until = null,
  ...otherFields
}) {
  const range = [from !== null && `from ${formatX(from)}`, until !== null && `until ${formatX(until)}`];
  const purge = [
    typeof deleted === 'number' && `deleted ${formatQuantity(deleted, 'point')}`,
    typeof matched === 'number' && `allowed ${formatQuantity(max_deleted, 'point')}, but found ${formatCount(matched)}`,
    ...range,
  ];
  const context = Object.entries(otherFields)
    .filter(([, value]) => value !== null)
    .map(([field, value]) => `${formatFieldName(field)} ${formatValue(value)}`);
  const lines = [
    purge.filter(Boolean).join(' '),
    context.join(', '),
    ...describeChanges(oldValues, newValues),
    message,
  ];
  return lines
    .filter(Boolean)
    .map((line) => (line.length > MAX_LINE_CHARACTERS ? `${line.slice(0, MAX_LINE_CHARACTERS)}…` : line));
}
