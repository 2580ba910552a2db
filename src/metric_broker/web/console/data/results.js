// Runs a query on some series, and returns the result as traces or saves it as a CSV file.

import { h } from '../../shared/dom.js';
import { createExpressionTraces, createTrace, getSeriesColor, parseWideIntegers } from '../chart/trace.js';
import { isDiscrete, STEP_INTERPOLATIONS } from '../series.js';
import { parseDuration } from '../time.js';
import { formatCount, parseJsonX } from '../values.js';

/** @import { AggregateFunction, Buckets, MetricApi, Series, SeriesSummary, Value } from '../../client/index.js' */
/** @import { Trace } from '../chart/trace.js' */
/** @import { Y } from '../values.js' */
/** @import { Query } from './query.js' */

/** @typedef {{ traces: Trace[], warnings: string[], nextX?: Value }} QueryResult raw points from `nextX` are omitted */

export const MAX_RAW_POINTS = 10_000;
export const MAX_CHARTED_SERIES = 50;
/** These return a stored value, of the Tag's own type. */
const SELECTING_FUNCTIONS = ['min', 'max', 'first', 'last'];

/**
 * Splits a query where its interpolation suits only the numeric series. The discrete ones keep their own.
 * @param {string[]} addresses
 * @param {Query} query
 * @returns {any[]} request bodies
 */
function buildRequests(addresses, { kind, fields }) {
  if (kind === 'expr') return [fields];
  if (!fields.interpolation || STEP_INTERPOLATIONS.includes(fields.interpolation)) return [{ ...fields, addresses }];
  return [
    { ...fields, addresses: addresses.filter((address) => !isDiscrete(address)) },
    { ...fields, addresses: addresses.filter(isDiscrete), interpolation: undefined },
  ].filter((request) => request.addresses.length);
}

/**
 * @param {MetricApi} api
 * @param {SeriesSummary[]} series
 * @param {Query} query
 * @param {AbortSignal} signal
 * @returns {Promise<QueryResult>}
 */
export async function runQuery(api, series, query, signal) {
  const { kind, fields } = query;
  if (kind === 'expr') return runExpression(api, query, signal);
  const addresses = series.map(({ address }) => address);
  // Raw's limit counts all series of a request, so each gets its own. One more point tells whether others follow.
  const requests =
    kind === 'raw'
      ? addresses.map((address) => ({ ...fields, addresses: [address], limit: MAX_RAW_POINTS + 1 }))
      : buildRequests(addresses, query);
  const responses = await Promise.all(requests.map((request) => api[kind](request, { signal })));
  const results = responses.flatMap((response) => /** @type {(Series & Buckets)[]} */ (response.series));

  /** @type {string[]} */
  const warnings = [];
  const traces = series.flatMap((summary, index) => {
    const label = summary.name || summary.address;
    const result = results.find(({ address }) => address === summary.address);
    const { interpolation = summary.interpolation } = requests.find((request) =>
      request.addresses.includes(summary.address),
    );
    if (fields.interpolation && interpolation !== fields.interpolation) {
      warnings.push(`${label} has states, so it uses ${interpolation} and not ${fields.interpolation}.`);
    }
    const trace = createTrace(
      { ...summary, interpolation },
      getSeriesColor(index),
      result?.x.map(parseJsonX) ?? [],
      result?.y ?? [],
    );
    if (kind === 'plot') return trace;
    if (kind === 'raw') return { ...trace, holdsUntil: undefined };
    // The broker has applied max_gap to its estimates and buckets.
    if (kind !== 'aggregate') return { ...trace, holdsUntil: undefined, maxGap: undefined };
    return fields.functions.flatMap((/** @type {AggregateFunction} */ name) => {
      const functionTraces = createBucketTraces(
        { ...trace, holdsUntil: fields.until, maxGap: undefined },
        name,
        result?.[name],
      );
      if (!functionTraces.length) warnings.push(`${label} has no ${name}: ${describeMissingFunction(trace, name)}.`);
      return functionTraces;
    });
  });
  if (traces.length > series.length) traces.forEach((trace, index) => (trace.color = getSeriesColor(index)));
  return kind === 'raw' ? truncateEvenly(traces) : { traces, warnings };
}

/**
 * @param {MetricApi} api
 * @param {Query} query
 * @param {AbortSignal} signal
 * @returns {Promise<QueryResult>}
 */
async function runExpression(api, { fields }, signal) {
  const { series } = await api.expr(/** @type {any} */ (fields), { signal });
  const traces = createExpressionTraces(series.slice(0, MAX_CHARTED_SERIES), parseDuration(fields.every) ?? 0n);
  const warning = `The first ${MAX_CHARTED_SERIES} of ${formatCount(series.length)} series are shown. Narrow the expression, or download them all.`;
  return { traces, warnings: series.length > traces.length ? [warning] : [] };
}

/**
 * @param {Trace} trace
 * @param {AggregateFunction} name
 */
function describeMissingFunction({ isDiscrete, yType }, name) {
  if (name === 'durations')
    return yType?.kind === 'float' ? 'that takes states or integers' : 'this range has no points';
  return isDiscrete && name !== 'first' && name !== 'last'
    ? 'its values are states, so try durations or last'
    : 'this range has too few points';
}

/**
 * Ends all traces where the first one reached its limit, so that no series seems to have a gap.
 * @param {Trace[]} traces
 * @returns {QueryResult}
 */
function truncateEvenly(traces) {
  const excessXs = traces.flatMap(({ x }) => x.slice(MAX_RAW_POINTS));
  if (!excessXs.length) return { traces, warnings: [] };
  const nextX = excessXs.reduce((minimum, x) => (x < minimum ? x : minimum));
  const truncated = traces.map((trace) => {
    const x = trace.x.filter((pointX) => pointX < nextX);
    return { ...trace, x, y: trace.y.slice(0, x.length) };
  });
  return { traces: truncated, warnings: [], nextX };
}

/**
 * Returns the trace of one function, or one for each state of `durations`, or none if it has no value.
 * @param {Trace} trace
 * @param {AggregateFunction} name
 * @param {Buckets[AggregateFunction]} values
 * @returns {Trace[]}
 */
function createBucketTraces(trace, name, values = []) {
  if (values.every((value) => value === null)) return [];
  if (name !== 'durations') return [createFunctionTrace(trace, name, name, /** @type {Y[]} */ (values))];
  const buckets = values.map((value) => value && new Map(Object.entries(value)));
  const states = new Set(buckets.flatMap((seconds) => (seconds ? [...seconds.keys()] : [])));
  return [...states].map((state) => {
    const y = buckets.map((seconds) => (seconds ? (seconds.get(state) ?? 0) : null));
    return createFunctionTrace(trace, name, state, y);
  });
}

/**
 * @param {Trace} trace
 * @param {AggregateFunction} name
 * @param {string} label
 * @param {Y[]} y
 * @returns {Trace}
 */
function createFunctionTrace(trace, name, label, y) {
  const isStoredValue = SELECTING_FUNCTIONS.includes(name);
  const isDiscrete = trace.isDiscrete && isStoredValue;
  const integralUnit = trace.xType?.kind === 'time' && trace.unit ? `${trace.unit}·s` : '';
  const unit = { count: '', durations: 's', integral: integralUnit }[/** @type {string} */ (name)] ?? trace.unit;
  const sharesAxis = !isDiscrete && (isStoredValue || /mean$|^median$|^p\d/.test(name));
  return {
    ...trace,
    label: `${trace.label} · ${label}`,
    subplotKey: sharesAxis ? trace.subplotKey : `${name === 'count' ? '' : trace.subplotKey} ${name}`,
    xType: undefined,
    yType: isStoredValue ? trace.yType : undefined,
    interpolation: 'previous',
    unit,
    isDiscrete,
    y: isDiscrete ? y : parseWideIntegers(y),
  };
}

/**
 * Saves the broker's own CSV. For a plot that is every stored point in the range, not only those drawn.
 * @param {MetricApi} api
 * @param {string[]} addresses
 * @param {Query} query
 */
export async function downloadCsv(api, addresses, query) {
  const kind = query.kind === 'plot' ? 'raw' : query.kind;
  /** @type {Blob[]} */
  const parts = [];
  for (const request of buildRequests(addresses, query)) {
    const response = await api.download(kind, { ...request, width: undefined });
    const file = await response
      .blob()
      .catch(() => Promise.reject(new Error('The download broke off, so no file was saved')));
    parts.push(parts.length ? await stripHeader(file) : file);
  }
  const href = URL.createObjectURL(new Blob(parts, { type: 'text/csv' }));
  h('a', { href, download: `metric-broker-${kind}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {Blob} file */
async function stripHeader(file) {
  const start = new Uint8Array(await file.slice(0, 4096).arrayBuffer());
  return file.slice(start.indexOf('\n'.charCodeAt(0)) + 1);
}
