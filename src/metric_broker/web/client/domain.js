import { HttpClient, encodePathSegment, encodeJsonBody } from './http.js';
import { MetricApi } from './metric-api.js';
import { MetricBrokerSocket } from './socket.js';

/** @import { CallOptions, TokenSource } from './http.js' */
/** @import { Claim, Conditional, Identity, KeyInfo, KeySettings } from './rest-types.js' */

/**
 * @typedef {object} DomainOptions
 * @property {string} baseUrl such as `http://127.0.0.1:8750`
 * @property {string} [domain] defaults to `default`
 * @property {string} [key] a long-lived key. Each connection gets a fresh token, so the key is never in a URL
 * @property {TokenSource} [token] instead of a key. A function is called for every request and every connection
 */

/** A token only has to outlive the handshake: its expiry doesn't end a connection. */
const HANDSHAKE_TOKEN_SECONDS = 300;

/** A client for one Domain, authenticated with one credential. */
export class DomainClient {
  #http;

  /** @param {DomainOptions} options */
  constructor({ baseUrl, domain, key, token }) {
    if (key && token) throw new TypeError('Pass a key or a token, not both');
    this.#http = new HttpClient({ baseUrl, domain, token: key ?? token ?? '' });
    const socketToken = token || (async () => (await this.createToken({ ttl_seconds: HANDSHAKE_TOKEN_SECONDS })).token);
    /** @readonly */
    this.metricBroker = new MetricApi(
      this.#http,
      (options) => new MetricBrokerSocket({ ...options, baseUrl, domain, token: socketToken }),
    );
  }

  /** @returns {Promise<Identity & { id: string, token: boolean }>} */
  me() {
    return this.#http.requestJson('GET', '/me');
  }

  /**
   * Creates a token with the key's claims, or with the narrower `claims`. Requires a key.
   * @param {{ ttl_seconds?: number, claims?: Claim[] }} [request]
   * @returns {Promise<{ token: string, expires_at: string }>}
   */
  async createToken(request = {}) {
    return this.#http.requestJson('POST', '/tokens', { body: encodeJsonBody(request) });
  }

  /**
   * @param {CallOptions} [options]
   * @returns {Promise<{ keys: KeyInfo[] }>}
   */
  listKeys({ signal } = {}) {
    return this.#http.requestJson('GET', '/keys', { signal });
  }

  /**
   * @param {KeySettings & { name: string }} settings
   * @returns {Promise<KeyInfo & { key: string }>} with the secret, which is shown only here
   */
  async createKey(settings) {
    return this.#http.requestJson('POST', '/keys', { body: encodeJsonBody(settings) });
  }

  /**
   * @param {string} id
   * @param {KeySettings & Conditional} settings
   * @returns {Promise<KeyInfo>}
   */
  async setKey(id, settings) {
    return this.#http.requestJson('PUT', `/keys/${encodePathSegment(id, 'id')}`, { body: encodeJsonBody(settings) });
  }

  /** @param {string} id */
  async revokeKey(id) {
    await this.#http.requestJson('DELETE', `/keys/${encodePathSegment(id, 'id')}`);
  }
}
