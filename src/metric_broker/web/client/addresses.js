import { createValueError } from './validation.js';

/** @typedef {string | number} GroupInput `'000C'` or `12` */
/** @typedef {string | number} TagInput `'3E01'` or `0x3e01` */
/** @typedef {string | { group: GroupInput, tag: TagInput }} AddressInput `'000C:3E01'`, or its two parts */

const HEX = /^[0-9a-f]{4}$/i;
const ADDRESS = /^[0-9a-f]{4}:[0-9a-f]{4}$/i;

/**
 * @param {unknown} value
 * @param {string} field
 * @param {string} example
 * @returns {number}
 */
function parsePart(value, field, example) {
  if (typeof value === 'string' && HEX.test(value)) return parseInt(value, 16);
  if (typeof value === 'number' && (value & 0xffff) === value) return value;
  const alternative = typeof value === 'string' ? '' : ', or a number from 0 to 65535';
  throw createValueError(field, `be 4 hex digits, e.g. "${example}"${alternative}`, value);
}

/** @param {number} part */
function formatPart(part) {
  return part.toString(16).toUpperCase().padStart(4, '0');
}

/** @param {GroupInput | undefined} group */
export function parseGroup(group) {
  return parsePart(group, 'group', '000C');
}

/** @param {TagInput | undefined} tag */
export function parseTag(tag) {
  return parsePart(tag, 'tag', '3E01');
}

/**
 * @param {AddressInput} address
 * @returns {{ group: number, tag: number }}
 */
export function parseAddress(address) {
  if (typeof address === 'object' && address !== null) {
    return { group: parseGroup(address.group), tag: parseTag(address.tag) };
  }
  if (typeof address !== 'string' || !ADDRESS.test(address)) {
    throw createValueError('address', 'be an address: 4 + 4 hex digits, e.g. "000C:3E01"', address);
  }
  return { group: parseInt(address.slice(0, 4), 16), tag: parseInt(address.slice(5), 16) };
}

/** @param {GroupInput} group */
export function formatGroup(group) {
  return formatPart(parseGroup(group));
}

/** @param {TagInput} tag */
export function formatTag(tag) {
  return formatPart(parseTag(tag));
}

/** @param {AddressInput} address */
export function formatAddress(address) {
  const { group, tag } = parseAddress(address);
  return `${formatPart(group)}:${formatPart(tag)}`;
}
