// The REST routes for dashboards, rules, alerts and MQTT.

import { encodeJsonBody, encodePathSegment } from './http.js';
import { toParams } from './requests.js';

/** @import { CallOptions, HttpClient } from './http.js' */
/** @import { Bounds, Conditional, Paging } from './rest-types.js' */
/** @import * as Fleet from './fleet-types.js' */

/**
 * @template {object} Definition what `set` takes
 * @template Info what the broker returns for one document
 * @template List the response of `list`
 */
export class Collection {
  #http;
  #path;

  /**
   * @param {HttpClient} http
   * @param {string} path
   */
  constructor(http, path) {
    this.#http = http;
    this.#path = path;
  }

  /**
   * @param {CallOptions} [options]
   * @returns {Promise<List>}
   */
  list({ signal } = {}) {
    return this.#http.requestJson('GET', this.#path, { signal });
  }

  /**
   * @param {string} name
   * @param {CallOptions} [options]
   * @returns {Promise<Info>}
   */
  async get(name, { signal } = {}) {
    return this.#http.requestJson('GET', this.#getPath(name), { signal });
  }

  /**
   * @param {string} name
   * @param {Definition & Conditional} definition `expected` is for a rule or a mapping
   * @param {{ etag?: string, ifAbsent?: boolean }} [options] for a dashboard: reject with `conflict` unless the stored
   *   version has this `etag`, or with `ifAbsent` unless none is stored
   * @returns {Promise<Info>}
   */
  async set(name, definition, { etag, ifAbsent } = {}) {
    const headers = { ...(etag && { 'if-match': etag }), ...(ifAbsent && { 'if-none-match': '*' }) };
    return this.#http.requestJson('PUT', this.#getPath(name), { body: encodeJsonBody(definition), headers });
  }

  /** @param {string} name */
  async delete(name) {
    await this.#http.requestJson('DELETE', this.#getPath(name));
  }

  /** @param {string} name */
  #getPath(name) {
    return `${this.#path}/${encodePathSegment(name, 'name')}`;
  }
}

/** The state of alert rules, and the channels that they notify. */
export class AlertsApi {
  #http;

  /** @param {HttpClient} http */
  constructor(http) {
    this.#http = http;
  }

  /**
   * Fetches one page of the pending and firing alerts.
   * @param {Paging & { rule?: string }} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<{ alerts: Fleet.Alert[], next: string | null, hidden_rule_count: number }>}
   */
  async list(filter = {}, { signal } = {}) {
    return this.#http.requestJson('GET', '/metric/alerts', { params: toParams(filter), signal });
  }

  /**
   * Fetches one page of transitions, newest first.
   * @param {Partial<Bounds> & Paging & { rule?: string }} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<{ transitions: Fleet.AlertTransition[], next: string | null }>}
   */
  async getHistory(filter = {}, { signal } = {}) {
    return this.#http.requestJson('GET', '/metric/alerts/history', { params: toParams(filter), signal });
  }

  /**
   * @param {CallOptions} [options]
   * @returns {Promise<{ channels: Fleet.Channel[] }>}
   */
  listChannels({ signal } = {}) {
    return this.#http.requestJson('GET', '/metric/channels', { signal });
  }
}

/** The routes under `/mqtt`. */
export class MqttApi {
  #http;

  /** @param {HttpClient} http */
  constructor(http) {
    this.#http = http;
    /** @type {Collection<Fleet.Mapping, Fleet.MappingInfo, { mappings: Fleet.MappingInfo[] }>} */
    this.mappings = new Collection(http, '/metric/mqtt/mappings');
  }

  /**
   * Lists recent topics, each with its last payload.
   * @param {{ filter?: string, limit?: number }} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<{ topics: Fleet.TopicInfo[], total: number }>}
   */
  listTopics(filter = {}, { signal } = {}) {
    return this.#http.requestJson('GET', '/metric/mqtt/topics', { params: toParams(filter), signal });
  }

  /**
   * Lists the sessions. Requires an admin key.
   * @param {{ search?: string, limit?: number }} [filter]
   * @param {CallOptions} [options]
   * @returns {Promise<{ clients: Fleet.MqttClientInfo[], total: number }>}
   */
  listClients(filter = {}, { signal } = {}) {
    return this.#http.requestJson('GET', '/metric/mqtt/clients', { params: toParams(filter), signal });
  }
}
