// The state of the Data page. All of it is in the URL, so a link or the Back button restores it.

import { findDtype, formatTime } from '../../client/index.js';
import { getEnclosingRange } from '../chart/range.js';
import { splitList } from '../group-ranges.js';
import { hasTimeAxis } from '../series.js';
import { getCurrentTime, HOUR, parseDuration, SECOND } from '../time.js';
import { parseJsonX, parseX } from '../values.js';

/** @import { SeriesSummary, Value } from '../../client/index.js' */
/** @import { XRange } from '../chart/range.js' */
/** @import { Session } from '../session.js' */

/**
 * The URL's query. Without `last`, or `from` and `until`, the range is all that is stored. `zoomed` marks a range that
 * was not typed, so that buckets start on round times and not on `from`.
 * @typedef {{ [name in 'series' | 'expr' | 'last' | 'from' | 'until' | 'zoomed' | 'tz' | 'kind' | 'show' | 'points' | 'x'
 *   | 'every' | 'step' | 'functions' | 'interpolation' | 'max_gap']?: string }} View
 */

/** @type {View} */
export const FULL_RANGE = { last: undefined, from: undefined, until: undefined, zoomed: undefined };
const DEFAULT_SERIES_COUNT = 7;

/**
 * Returns the view for a URL without series: the Group with the newest point, over the last hour if that has points.
 * @param {SeriesSummary[]} series at least one
 * @returns {View}
 */
export function getDefaultView(series) {
  /** @type {(summary: SeriesSummary) => Value} */
  const getLastTime = ({ address, last_x }) => (hasTimeAxis(address) ? parseJsonX(last_x) : 0n);
  const newest = series.reduce((best, summary) => (getLastTime(summary) > getLastTime(best) ? summary : best));
  const addresses = series
    .map(({ address }) => address)
    .filter(
      (address) =>
        address.startsWith(newest.address.slice(0, 4)) && hasTimeAxis(address) === hasTimeAxis(newest.address),
    );
  const isActive = getCurrentTime() - HOUR < getLastTime(newest) && getLastTime(newest) < getCurrentTime() + HOUR;
  return { series: addresses.slice(0, DEFAULT_SERIES_COUNT).join(','), last: isActive ? '1h' : undefined };
}

/**
 * Returns the view's series that can be shown, and a warning for each kind that cannot.
 * @param {View} view
 * @param {Session} session
 */
export function parseViewAddresses(view, session) {
  let addresses = [...new Set(splitList(view.series?.toUpperCase() ?? ''))];
  /** @type {string[]} */
  const warnings = [];
  /** @type {(isShown: (address: string) => unknown, reason: string) => void} */
  const filterAddresses = (isShown, reason) => {
    const omitted = addresses.filter((address) => !isShown(address));
    if (omitted.length) warnings.push(`${omitted.join(', ')}: not shown, as ${reason}.`);
    addresses = addresses.filter(isShown);
  };
  filterAddresses(
    (address) => /^[0-9A-F]{4}:[0-9A-F]{4}$/.test(address) && findDtype(address.slice(5)),
    'that is not a valid address',
  );
  filterAddresses((address) => session.hasFlag('S', address), 'this key may not read that Group');
  filterAddresses(
    (address) => hasTimeAxis(address) === hasTimeAxis(addresses[0]),
    'times and numbers cannot share an x axis',
  );
  return { addresses, warnings };
}

/**
 * @param {View} view
 * @param {SeriesSummary[]} series empty for an expression, whose default range is the last hour
 * @returns {XRange}
 */
export function resolveRange(view, series) {
  const isTime = !series.length || hasTimeAxis(series[0].address);
  if (view.from && view.until)
    return createRange(parseX(view.from, 'From', isTime), parseX(view.until, 'Until', isTime));
  const duration = (isTime && parseDuration(view.last ?? '')) || (series.length ? undefined : HOUR);
  if (duration) return getRelativeRange(duration);
  return getEnclosingRange(series.flatMap((summary) => [summary.first_x, summary.last_x].map(parseJsonX)));
}

/** @param {bigint} duration */
function getRelativeRange(duration) {
  const until = (getCurrentTime() / SECOND + 1n) * SECOND;
  return { from: until > duration ? until - duration : 0n, until };
}

/**
 * @param {Value} from
 * @param {Value} until
 * @returns {XRange}
 */
export function createRange(from, until) {
  if (from >= until) throw new Error('From must be before Until');
  return { from, until };
}

/**
 * Formats times in UTC, so that a link selects the same points in every zone.
 * @param {Value} x
 */
export function formatUrlX(x) {
  return typeof x === 'bigint' ? formatTime(x) : String(x);
}

/**
 * @param {XRange} range
 * @param {{ isZoomed: boolean }} options
 * @returns {View}
 */
export function toRangeView({ from, until }, { isZoomed }) {
  return { last: undefined, from: formatUrlX(from), until: formatUrlX(until), zoomed: isZoomed ? '1' : undefined };
}
