// Converts selections and bounds to their REST representation.

import { formatAddress, formatGroup, formatTag } from './addresses.js';
import { encodeJsonBody } from './http.js';
import { createValueError } from './validation.js';
import { formatTime, parseTime } from './times.js';

/** @import { CallOptions, HttpClient } from './http.js' */
/** @import { AddressList, Bound, Ranges, SelectionShorthand, SeriesFilter, SeriesSummary } from './rest-types.js' */

/** Keeps an `addresses` query parameter well within the URL length limits of proxies. */
const MAX_ADDRESSES_PER_URL = 300;

/**
 * Expands a selector to `{ select }`, and a list of addresses to `{ addresses }`.
 * @template {object} Fields
 * @param {Fields | SelectionShorthand} selection
 * @returns {Fields}
 */
export function expandSelection(selection) {
  if (typeof selection === 'string') return /** @type {Fields} */ ({ select: selection });
  return /** @type {Fields} */ (Array.isArray(selection) ? { addresses: selection } : selection);
}

/**
 * Splits a filter with a long address list into several that each fit a URL, in address order.
 * @template {{ addresses?: AddressList }} Filter
 * @param {Filter} filter
 * @returns {Filter[]}
 */
export function splitAddressFilter(filter) {
  if (!filter.addresses) return [filter];
  const addresses = [...new Set(formatAddresses(filter.addresses))].sort();
  return Array.from({ length: Math.ceil(addresses.length / MAX_ADDRESSES_PER_URL) }, (_, index) => ({
    ...filter,
    addresses: addresses.slice(index * MAX_ADDRESSES_PER_URL, (index + 1) * MAX_ADDRESSES_PER_URL),
  }));
}

/**
 * Fetches every page of `GET /series`.
 * @param {HttpClient} http
 * @param {SeriesFilter | SelectionShorthand} filter
 * @param {CallOptions} [options]
 * @returns {Promise<SeriesSummary[]>}
 */
export async function listAllSeries(http, filter, { signal } = {}) {
  const pages = [];
  for (const partialFilter of splitAddressFilter(/** @type {SeriesFilter} */ (expandSelection(filter)))) {
    let page;
    do {
      const params = toParams({ ...partialFilter, page });
      const { series, next } = await http.requestJson('GET', '/metric/series', { params, signal });
      pages.push(series);
      page = next ?? undefined;
    } while (page);
  }
  return pages.flat();
}

/** @param {AddressList} addresses */
function formatAddresses(addresses) {
  if (!Array.isArray(addresses)) throw createValueError('addresses', 'be a list, e.g. ["000C:3E01"]', addresses);
  return addresses.map((item) => formatAddress(item?.address ?? item));
}

/**
 * @param {Ranges} ranges
 * @param {string} field `groups` or `tags`
 */
function formatRanges(ranges, field) {
  if (!Array.isArray(ranges)) throw createValueError(field, 'be a list, e.g. ["000C", ["0064", "00C7"]]', ranges);
  const format = field === 'tags' ? formatTag : formatGroup;
  return ranges.map((item) => (Array.isArray(item) ? item.map(format) : format(item)));
}

/**
 * @param {Bound} bound
 * @param {string} field
 */
function formatBound(bound, field) {
  return typeof bound === 'number' ? bound : formatTime(parseTime(bound, field));
}

/**
 * @param {string} field
 * @param {any} value
 */
function formatField(field, value) {
  if (field === 'groups' || field === 'tags') return formatRanges(value, field);
  if (field === 'addresses') return formatAddresses(value);
  if (field !== 'from' && field !== 'until' && field !== 'x') return value;
  return Array.isArray(value) ? value.map((bound) => formatBound(bound, field)) : formatBound(value, field);
}

/**
 * Unknown fields pass through, so that the broker's error names a misspelled one.
 * @param {object | string} fields
 * @returns {[string, any][]}
 */
function formatFields(fields) {
  const definedFields = Object.entries(expandSelection(fields)).filter(([, value]) => value !== undefined);
  return definedFields.map(([field, value]) => [field, formatField(field, value)]);
}

/** @param {object | string} fields */
export function toSelectionBody(fields) {
  return encodeJsonBody(Object.fromEntries(formatFields(fields)));
}

/**
 * Builds query parameters, in which ranges are written `000C,0064-00C7`.
 * @param {object | string} fields
 * @returns {Record<string, string | number>}
 */
export function toParams(fields) {
  /** @type {(ranges: (string | string[])[]) => string} */
  const join = (ranges) => ranges.map((item) => [item].flat().join('-')).join(',');
  const entries = formatFields(fields).map(([field, value]) => [field, Array.isArray(value) ? join(value) : value]);
  return Object.fromEntries(entries);
}
