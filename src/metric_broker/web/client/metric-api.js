import { formatAddress, formatGroup } from './addresses.js';
import { AlertsApi, Collection, MqttApi } from './collections.js';
import { encodePathSegment, encodeJsonBody } from './http.js';
import { readJsonOp, writeJsonFrame } from './json.js';
import { prepareOps, toMeasurement } from './ops.js';
import { createValueError } from './validation.js';
import { expandSelection, listAllSeries, splitAddressFilter, toParams, toSelectionBody } from './requests.js';

/** @import { AddressInput, GroupInput } from './addresses.js' */
/** @import { ConnectOptions } from './connection.js' */
/** @import { CallOptions, HttpClient, RequestOptions } from './http.js' */
/** @import { Measurement, PointInput } from './ops.js' */
/** @import { MetricBrokerSocket } from './socket.js' */
/** @import * as Fleet from './fleet-types.js' */
/** @import * as Rest from './rest-types.js' */

/** Everything under `/api/{domain}/metric`. It is the `metricBroker` of a DomainClient. */
export class MetricApi {
  #http;
  #connect;

  /**
   * @param {HttpClient} http
   * @param {(options: ConnectOptions) => MetricBrokerSocket} connect
   */
  constructor(http, connect) {
    this.#http = http;
    this.#connect = connect;
    /** @type {Collection<Fleet.Dashboard, Fleet.DashboardInfo, { dashboards: Fleet.DashboardSummary[] }>} */
    this.dashboards = new Collection(http, '/metric/dashboards');
    /** @type {Collection<Fleet.Rule, Fleet.RuleInfo, { rules: Fleet.RuleInfo[] }>} */
    this.rules = new Collection(http, '/metric/rules');
    this.alerts = new AlertsApi(http);
    this.mqtt = new MqttApi(http);
  }

  /** @param {ConnectOptions} [options] */
  connect(options = {}) {
    return this.#connect(options);
  }

  /**
   * Stores 1 to 1000 points, all or none.
   * @param {readonly PointInput[]} points
   * @param {{ backfill?: boolean }} [options] with `backfill` (needs P and W), a server-time Tag accepts an x
   * @returns {Promise<Measurement[]>} the points as stored
   */
  async publish(points, { backfill = false } = {}) {
    // A pub:ok has the fields of a pub, plus an x on server-time Tags.
    const ops = points.map(({ address, group, tag, x, y }) => ({
      op: backfill && x !== undefined ? 'pub:ok' : 'pub',
      address,
      group,
      tag,
      x,
      y,
    }));
    const body = `{"measurements":${writeJsonFrame(prepareOps(ops).map(({ op, ...point }) => point))}}`;
    const { measurements } = await this.#call('POST', '/data', { body, params: { backfill: backfill || undefined } });
    return measurements.map(readJsonOp).map(toMeasurement);
  }

  /**
   * Fetches one page of stored points.
   * @param {Rest.Queries['raw'] | Rest.SelectionShorthand} query
   * @param {CallOptions} [options]
   * @returns {Promise<Rest.SeriesPage>}
   */
  raw(query, options) {
    return this.#query('raw', query, options);
  }

  /**
   * Iterates over all pages of stored points. A series may continue on the next page.
   * @param {Rest.Queries['raw'] | Rest.SelectionShorthand} query
   * @param {CallOptions} [options]
   * @returns {AsyncGenerator<Rest.SeriesPage, void, undefined>}
   */
  async *rawPages(query, options) {
    /** @type {Rest.Queries['raw']} */
    const fields = expandSelection(query);
    let { page } = fields;
    do {
      const response = await this.raw({ ...fields, page }, options);
      page = response.next ?? undefined;
      yield response;
    } while (page);
  }

  /**
   * Fetches an estimate at each x.
   * @param {Rest.Queries['at']} query
   * @param {CallOptions} [options]
   * @returns {Promise<Rest.SeriesPage>}
   */
  at(query, options) {
    return this.#query('at', query, options);
  }

  /**
   * Fetches estimates at evenly spaced x.
   * @param {Rest.Queries['resample']} query
   * @param {CallOptions} [options]
   * @returns {Promise<Rest.SeriesPage>}
   */
  resample(query, options) {
    return this.#query('resample', query, options);
  }

  /**
   * @param {Rest.Queries['aggregate']} query
   * @param {CallOptions} [options]
   * @returns {Promise<{ series: Rest.Buckets[] }>}
   */
  aggregate(query, options) {
    return this.#query('aggregate', query, options);
  }

  /**
   * Fetches the stored points that a chart of `width` pixels needs.
   * @param {Rest.Queries['plot']} query
   * @param {CallOptions} [options]
   * @returns {Promise<Rest.SeriesPage>}
   */
  plot(query, options) {
    return this.#query('plot', query, options);
  }

  /**
   * Evaluates a PromQL expression at each step of `every`.
   * @param {Rest.Queries['expr']} query
   * @param {CallOptions} [options]
   * @returns {Promise<{ series: Rest.ComputedSeries[] }>}
   */
  expr(query, options) {
    return this.#query('expr', query, options);
  }

  /**
   * Fetches a query's result as flat rows. The body is unread, so it can be streamed.
   * @template {keyof Rest.Queries} Kind
   * @param {Kind} kind
   * @param {Rest.Queries[Kind]} query
   * @param {CallOptions & { format?: 'csv' | 'arrow' | 'rows' }} [options]
   * @returns {Promise<Response>}
   */
  async download(kind, query, { format = 'csv', signal } = {}) {
    const path = `/metric/query/${encodePathSegment(kind, 'kind')}`;
    return this.#http.request('POST', path, { body: toSelectionBody(query), params: { format }, signal });
  }

  /**
   * Fetches one page of series.
   * @param {Rest.SeriesFilter | Rest.SelectionShorthand} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<{ series: Rest.SeriesSummary[], next: string | null }>}
   */
  series(filter, options) {
    return this.#list('/series', filter, options);
  }

  /**
   * Fetches every page of series. An address list may have any length.
   * @param {Rest.SeriesFilter | Rest.SelectionShorthand} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<Rest.SeriesSummary[]>}
   */
  listAllSeries(filter = {}, options) {
    return listAllSeries(this.#http, filter, options);
  }

  /**
   * Fetches each series' latest point, and the `seq` from which to subscribe.
   * @param {Rest.SelectionFilter | Rest.SelectionShorthand} [selection]
   * @param {CallOptions} [options]
   * @returns {Promise<{ seq: string, series: Rest.Series[] }>}
   */
  async snapshot(selection = {}, options) {
    const snapshots = [];
    for (const filter of splitAddressFilter(/** @type {Rest.SelectionFilter} */ (expandSelection(selection)))) {
      snapshots.push(await this.#list('/snapshot', filter, options));
    }
    // The first `seq` is the oldest, so subscribing from it misses nothing.
    return { seq: (snapshots[0] ?? (await this.info())).seq, series: snapshots.flatMap(({ series }) => series) };
  }

  /**
   * Fetches the label names of all readable series, or of those that `select` matches.
   * @param {{ select?: string, limit?: number }} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<string[]>}
   */
  async listLabelNames({ select, limit } = {}, options) {
    return (await this.#list('/prometheus/api/v1/labels', { 'match[]': select, limit }, options)).data;
  }

  /**
   * Fetches the values of one label. Those of `__name__` are the metric names.
   * @param {string} label
   * @param {{ select?: string, limit?: number }} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<string[]>}
   */
  async listLabelValues(label, { select, limit } = {}, options) {
    const path = `/prometheus/api/v1/label/${escapeLabelName(label)}/values`;
    return (await this.#list(path, { 'match[]': select, limit }, options)).data;
  }

  /**
   * @param {Rest.AuditFilter} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<{ entries: Rest.AuditEntry[], next: string | null }>}
   */
  audit(filter, options) {
    return this.#list('/audit', filter, options);
  }

  /**
   * Lists the forwards to other brokers, with their lag. Requires an admin key.
   * @returns {Promise<{ forwards: Fleet.Forward[] }>}
   */
  listForwards() {
    return this.#call('GET', '/forwards');
  }

  /** @returns {Promise<Rest.BrokerInfo>} */
  info() {
    return this.#call('GET', '/info');
  }

  /**
   * Deletes the points of a Group (`'000C'`) or an address (`'000C:3E01'`), within the bounds given.
   * If more than `max_deleted` points match, or they have another `checksum`, it deletes none and rejects with `conflict`.
   * @param {{ target: string, max_deleted?: number, checksum?: string } & Partial<Rest.Bounds>} purge
   * @returns {Promise<{ deleted: number }>}
   */
  async purge(purge) {
    // JSON omits an undefined bound, which would make the range open on that side.
    const undefinedField = Object.entries(purge).find(([, value]) => value === undefined);
    if (undefinedField) throw createValueError(undefinedField[0], 'have a value or be left out', undefined);
    return this.#call('POST', '/purge', { body: toSelectionBody(purge) });
  }

  /**
   * Runs the daily retention sweep now.
   * @returns {Promise<{ deleted: number }>}
   */
  runRetention() {
    return this.#call('POST', '/retention/run');
  }

  /**
   * Counts what the next sweep would delete under the given retention, and changes nothing.
   * @param {Rest.Retention & { groups: Rest.Ranges }} request
   * @returns {Promise<{ groups: { group: string, count: number, deleted: number }[] }>}
   */
  async previewRetention(request) {
    return this.#call('POST', '/retention/preview', { body: toSelectionBody(request) });
  }

  /** @returns {Promise<Rest.Retention>} */
  getDefaults() {
    return this.#call('GET', '/defaults');
  }

  /**
   * @param {Rest.Retention & Rest.Conditional} defaults
   * @returns {Promise<Rest.Retention>}
   */
  async setDefaults(defaults) {
    return this.#call('PUT', '/defaults', { body: encodeJsonBody(defaults) });
  }

  /**
   * @param {CallOptions} [options]
   * @returns {Promise<{ groups: Rest.GroupInfo[] }>}
   */
  listGroups(options) {
    return this.#list('/groups', {}, options);
  }

  /**
   * @param {GroupInput} group
   * @returns {Promise<Rest.GroupInfo>}
   */
  async getGroup(group) {
    return this.#call('GET', `/groups/${formatGroup(group)}`);
  }

  /**
   * Sets the fields given, keeps the others, and clears those that are null, as every `set…` does.
   * @param {GroupInput} group
   * @param {Rest.GroupSettings & Rest.Conditional} settings
   * @returns {Promise<Rest.GroupInfo>}
   */
  async setGroup(group, settings) {
    return this.#call('PUT', `/groups/${formatGroup(group)}`, { body: encodeJsonBody(settings) });
  }

  /**
   * Removes a Group's settings, never its points.
   * @param {GroupInput} group
   */
  async deleteGroup(group) {
    await this.#call('DELETE', `/groups/${formatGroup(group)}`);
  }

  /**
   * @param {AddressInput} address
   * @returns {Promise<Rest.TagInfo>}
   */
  async getTag(address) {
    return this.#call('GET', `/tags/${formatAddress(address)}`);
  }

  /**
   * @param {AddressInput} address
   * @param {Rest.TagSettings & Rest.Conditional} settings
   * @returns {Promise<Rest.TagInfo>}
   */
  async setTag(address, settings) {
    return this.#call('PUT', `/tags/${formatAddress(address)}`, { body: encodeJsonBody(settings) });
  }

  /**
   * Changes the settings of up to 10,000 Tags, all or none.
   * @param {readonly (Rest.TagSettings & Rest.Conditional & { address: AddressInput })[]} changes
   * @returns {Promise<{ tags: Rest.TagInfo[] }>}
   */
  async setTags(changes) {
    const tags = changes.map((change) => ({ ...change, address: formatAddress(change.address) }));
    return this.#call('PUT', '/tags', { body: encodeJsonBody({ tags }) });
  }

  /**
   * Removes a Tag's settings, never its points.
   * @param {AddressInput} address
   */
  async deleteTag(address) {
    await this.#call('DELETE', `/tags/${formatAddress(address)}`);
  }

  /**
   * Returns the address of each source, allocating a free Tag for a new one.
   * @param {{ groups: Rest.Ranges, dtype: string, sources: readonly Rest.TagSource[] }} request
   * @returns {Promise<{ addresses: string[], texts?: (Record<string, number> | null)[] }>}
   */
  async allocateTags(request) {
    return this.#call('POST', '/tags/allocate', { body: toSelectionBody(request) });
  }

  /** @returns {Promise<{ discriminations: Rest.Discrimination[] }>} */
  listDiscriminations() {
    return this.#call('GET', '/discriminations');
  }

  /**
   * @param {string} name
   * @param {CallOptions} [options]
   * @returns {Promise<Rest.Discrimination>}
   */
  async getDiscrimination(name, options) {
    return this.#list(`/discriminations/${encodePathSegment(name, 'name')}`, {}, options);
  }

  /**
   * @param {string} name
   * @param {{ items: Record<string, string> } & Rest.Conditional} settings
   * @returns {Promise<Rest.Discrimination>}
   */
  async setDiscrimination(name, settings) {
    return this.#call('PUT', `/discriminations/${encodePathSegment(name, 'name')}`, { body: encodeJsonBody(settings) });
  }

  /** @param {string} name */
  async deleteDiscrimination(name) {
    await this.#call('DELETE', `/discriminations/${encodePathSegment(name, 'name')}`);
  }

  /** @type {(kind: string, query: object | string, options?: CallOptions) => Promise<any>} */
  #query = async (kind, query, options) =>
    this.#call('POST', `/query/${kind}`, { body: toSelectionBody(query), signal: options?.signal });

  /** @type {(path: string, filter?: object | string, options?: CallOptions) => Promise<any>} */
  #list = async (path, filter = {}, options) =>
    this.#call('GET', path, { params: toParams(filter), signal: options?.signal });

  /** @type {(method: string, path: string, options?: RequestOptions) => Promise<any>} */
  #call = (method, path, options) => this.#http.requestJson(method, `/metric${path}`, options);
}

/**
 * Applies Prometheus's value escaping, by which a URL path names a label with characters such as `/`.
 * @param {string} name
 */
function escapeLabelName(name) {
  if (/^(?!U__)[a-zA-Z_]\w*$/.test(name)) return name;
  return `U__${name.replace(/[^a-zA-Z0-9]|^\d/gu, (match) => (match === '_' ? '__' : `_${match.codePointAt(0)?.toString(16)}_`))}`;
}
