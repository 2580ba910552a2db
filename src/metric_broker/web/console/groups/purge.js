// The purge dialog. It counts the points, asks for confirmation, and never deletes more than it counted.

import { MAX_TIME } from '../../client/index.js';
import { createField, createInput } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { openDialog } from '../dialogs.js';
import { countPoints, hasTimeAxis } from '../series.js';
import { formatZonedSecond, getCurrentTime, getTimeZone, MINUTE } from '../time.js';
import { formatQuantity, formatX, parseJsonX, parseX } from '../values.js';

/** @import { MetricApi, Value } from '../../client/index.js' */

/** @typedef {{ from?: Value, until?: Value }} OpenBounds */
/** @typedef {{ address: string, name: string | null, count: number }} SeriesCount */
/** @typedef {{ from: Value, until: Value, series: SeriesCount[] }} PurgeRequest a closed range, and its points */
/** @typedef {{ requests: PurgeRequest[], reviewTime: bigint, laterCount: number }} PurgePlan */

const MAX_LISTED_SERIES = 8;
const MAX_CLOCK_SKEW = 5n * MINUTE;
const ALL_NUMBERS = { from: -1e300, until: 1e300 };

/**
 * @param {MetricApi} api
 * @param {string} target a Group or an address
 * @returns {Promise<number | undefined>} the number of deleted points, or undefined if none were deleted
 */
export async function openPurgeDialog(api, target) {
  const fromInput = createInput({ placeholder: 'the first point' });
  const untilInput = createInput({ placeholder: 'now' });
  /** @type {number | undefined} */
  let deletedCount;

  /**
   * @param {PurgePlan} plan
   * @returns {Promise<boolean>} false if a range now has more points than were counted
   */
  async function executePlan({ requests }) {
    try {
      for (const { from, until, series } of requests) {
        const { deleted } = await api.purge({ target, from, until, max_deleted: countPoints(series) });
        deletedCount = (deletedCount ?? 0) + deleted;
      }
      return true;
    } catch (error) {
      if (/** @type {{ code?: string }} */ (error).code === 'conflict') return false;
      throw error;
    }
  }

  async function submit() {
    const bounds = { from: parseBound(fromInput.value, 'From'), until: parseBound(untilInput.value, 'Until') };
    for (let isRetry = false; ; isRetry = true) {
      const plan = await planPurge(api, target, bounds);
      if (!plan.requests.length) {
        throw new Error(`${target} has no points ${describeBounds(bounds)}. ${describeLaterPoints(plan)}`.trim());
      }
      let isComplete = false;
      const action = `Delete ${formatQuantity(countPoints(plan.requests.flatMap(({ series }) => series)), 'point')}`;
      const warning = `More points have arrived in this range, so ${deletedCount ? 'the purge stopped' : 'nothing was deleted'}. This is the new count.`;
      const isConfirmed = await openDialog(
        {
          title: `${action}?`,
          action,
          destructive: true,
          submit: async () => void (isComplete = await executePlan(plan)),
        },
        isRetry && h('p', { class: 'notice warning' }, warning),
        describePlan(target, bounds, plan),
      );
      if (!isConfirmed || isComplete) return isComplete;
    }
  }

  await openDialog(
    { title: `Purge ${target}`, action: 'Review', submit },
    h(
      'p',
      { class: 'muted' },
      `Times such as 2026-11-02 10:00 are in ${getTimeZone()}. Numbers select the series whose x is a number.`,
    ),
    createField('From', fromInput),
    createField('Until', untilInput, 'A point at exactly this x stays.'),
  );
  return deletedCount;
}

/**
 * @param {string} text
 * @param {string} label
 */
function parseBound(text, label) {
  const [year] = /^(19[7-9]\d|2[0-2]\d\d)$/.exec(text.trim()) ?? [];
  if (year)
    throw new Error(
      `${label}: is ${year} a year or a number? Write ${year}-01-01 for the year, or ${year}.0 for the number.`,
    );
  return text.trim() ? parseX(text, label) : undefined;
}

/**
 * Counts the points within `bounds`. An open time range ends now, so that live points don't change the count.
 * @param {MetricApi} api
 * @param {string} target
 * @param {OpenBounds} bounds
 * @returns {Promise<PurgePlan>}
 */
async function planPurge(api, target, { from, until }) {
  if (from !== undefined && until !== undefined) {
    if (typeof from !== typeof until) throw new Error('From and Until must both be times, or both be numbers');
    if (from >= until) throw new Error('From must be before Until');
  }
  const [group, tag] = target.split(':');
  const selection = { groups: [group], tags: tag ? [tag] : undefined };

  /** @type {(range: { from: Value, until: Value }) => Promise<PurgeRequest>} */
  const countRange = async (range) => {
    const { series } = await api.aggregate({ ...selection, ...range, functions: ['count'] });
    const counts = series.map(({ address, name, count }) => ({ address, name, count: Number(count?.[0] ?? 0) }));
    return { ...range, series: counts.filter(({ count }) => count) };
  };

  const reviewTime = await findReviewTime(api, selection);
  const requests = [];
  let laterCount = 0;
  const boundType = typeof (from ?? until);
  if (boundType !== 'number') {
    const endsAtReview = until === undefined && (from ?? 0n) < reviewTime;
    requests.push(await countRange({ from: from ?? 0n, until: until ?? (endsAtReview ? reviewTime : MAX_TIME) }));
    if (endsAtReview) laterCount = countPoints((await countRange({ from: reviewTime, until: MAX_TIME })).series);
  }
  if (boundType !== 'bigint') {
    requests.push(await countRange({ from: from ?? ALL_NUMBERS.from, until: until ?? ALL_NUMBERS.until }));
  }
  return { requests: requests.filter(({ series }) => series.length), reviewTime, laterCount };
}

/**
 * Returns the current time, or just after the newest point if a clock that is slightly ahead has dated that later.
 * @param {MetricApi} api
 * @param {{ groups: string[], tags?: string[] }} selection
 */
async function findReviewTime(api, selection) {
  const series = await api.listAllSeries(selection);
  const now = getCurrentTime();
  return series
    .filter(({ address }) => hasTimeAxis(address))
    .map(({ last_x }) => BigInt(parseJsonX(last_x)) + 1n)
    .reduce((latest, time) => (time > latest && time < now + MAX_CLOCK_SKEW ? time : latest), now);
}

/** @param {OpenBounds} bounds */
function describeBounds({ from, until }) {
  if (typeof (from ?? until) === 'number') {
    const parts = [from !== undefined && `at least ${from}`, until !== undefined && `less than ${until}`];
    return `whose x is a number ${parts.filter(Boolean).join(' and ')}`;
  }
  const end = until === undefined ? 'up to this review' : `before ${formatX(until)}`;
  if (from !== undefined && until === undefined && from > getCurrentTime())
    return `from ${formatX(from)} on (${getTimeZone()})`;
  return `${from === undefined ? '' : `from ${formatX(from)} on and `}${end}${(from ?? until) === undefined ? '' : ` (${getTimeZone()})`}`;
}

/** @param {PurgePlan} plan */
function describeLaterPoints({ reviewTime, laterCount }) {
  if (!laterCount) return '';
  return `Not included: ${formatQuantity(laterCount, 'point')} dated after ${formatZonedSecond(reviewTime)}. Set Until to delete those too.`;
}

/**
 * @param {string} target
 * @param {OpenBounds} bounds
 * @param {PurgePlan} plan
 */
function describePlan(target, bounds, plan) {
  const series = plan.requests.flatMap((request) => request.series);
  const items = series
    .slice(0, MAX_LISTED_SERIES)
    .map(({ address, name, count }) =>
      h('li', {}, h('span', { class: 'mono' }, address), name && ` ${name}`, `: ${formatQuantity(count, 'point')}`),
    );
  const unlistedCount = series.length - items.length;
  return [
    h('p', {}, `Every point of ${target} ${describeBounds(bounds)} is deleted. This cannot be undone; settings stay.`),
    h('ul', {}, items, unlistedCount > 0 && h('li', {}, `and ${unlistedCount} more series`)),
    plan.laterCount > 0 && h('p', { class: 'muted' }, describeLaterPoints(plan)),
  ];
}
