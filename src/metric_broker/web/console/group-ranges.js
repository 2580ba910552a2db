// Parses and formats lists of Groups and Group ranges: `000C, 0064-00C7`.

import { formatGroup } from '../client/index.js';

/** @typedef {(string | string[])[]} GroupRanges */

/** @param {string} text */
export function splitList(text) {
  return text
    .replace(/\s*-\s*/g, '-')
    .split(/[\s,]+/)
    .filter(Boolean);
}

/**
 * @param {string} text
 * @returns {GroupRanges}
 */
export function parseRanges(text) {
  return splitList(text).map((item) => (item.includes('-') ? item.split('-').map(formatGroup) : formatGroup(item)));
}

/** @param {GroupRanges} ranges */
export function formatRanges(ranges) {
  return ranges.map((item) => [item].flat().join('-')).join(', ');
}

/**
 * Compares as text, since four upper-case hex digits sort in numeric order.
 * @param {GroupRanges} ranges
 * @param {string} group
 */
export function containsGroup(ranges, group) {
  return ranges.some((item) => (typeof item === 'string' ? item === group : item[0] <= group && group <= item[1]));
}
