import { MetricBrokerHttpError, MetricCodecError } from './errors.js';
import { createValueError } from './validation.js';

/** @typedef {string | (() => string | Promise<string>)} TokenSource a credential, or a function returning one */

/**
 * @typedef {object} Endpoint
 * @property {string} baseUrl such as `http://127.0.0.1:8750`
 * @property {string} [domain] defaults to `default`
 * @property {TokenSource} token
 */

/** @typedef {{ signal?: AbortSignal }} CallOptions */
/**
 * @typedef {CallOptions & { params?: Record<string, string | number | boolean | undefined>, body?: string,
 *   headers?: Record<string, string> }} RequestOptions
 */

/** A proxy sends these when the broker's response did not reach it, whether or not the request did. */
const GATEWAY_STATUSES = [502, 504];

/** Sends authenticated requests under `/api/{domain}`. */
export class HttpClient {
  #token;

  /** @param {Endpoint} endpoint */
  constructor({ baseUrl, domain = 'default', token }) {
    if (!/^https?:\/\//.test(baseUrl)) throw new TypeError('baseUrl must start with http:// or https://');
    if (!token) throw new TypeError('A credential is missing: pass a token, or a key to a DomainClient');
    this.url = `${baseUrl.replace(/\/+$/, '')}/api/${encodePathSegment(domain, 'domain')}`;
    this.#token = token;
  }

  async getCredential() {
    const token = typeof this.#token === 'function' ? await this.#token() : this.#token;
    // Checked here because fetch would quote an invalid header, and so the secret, in its error.
    if (typeof token === 'string' && /^\s*[!-~]+\s*$/.test(token)) return token.trim();
    throw new MetricBrokerHttpError(401, 'unauthorized', 'The key or token must be one word of ASCII text');
  }

  /**
   * @param {string} method
   * @param {string} path
   * @param {RequestOptions} [options]
   * @returns {Promise<Response>} a successful response, with its body unread
   */
  async request(method, path, { params = {}, body, headers: extraHeaders, signal } = {}) {
    const url = new URL(this.url + path);
    for (const [name, value] of Object.entries(params)) {
      if (value !== undefined) url.searchParams.set(name, String(value));
    }
    /** @type {Record<string, string>} */
    const headers = { ...extraHeaders, authorization: `Bearer ${await this.getCredential()}` };
    if (body !== undefined) headers['content-type'] = 'application/json';

    const response = await fetch(url, { method, headers, body, signal }).catch((cause) => {
      if (signal?.aborted) throw cause;
      throw createUnreachableError(0, `No response from the broker at ${url.origin}`, isWrite(method, path), cause);
    });
    if (GATEWAY_STATUSES.includes(response.status)) {
      await response.body?.cancel();
      const reason = `The proxy at ${url.origin} got no response from the broker (HTTP ${response.status})`;
      throw createUnreachableError(response.status, reason, isWrite(method, path));
    }
    if (!response.ok) throw await readError(response);
    return response;
  }

  /**
   * @param {string} method
   * @param {string} path
   * @param {RequestOptions} [options]
   * @returns {Promise<any>} the parsed response body
   */
  async requestJson(method, path, options) {
    const response = await this.request(method, path, options);
    if (response.status === 204) return undefined;
    return response.json().catch((cause) => {
      if (options?.signal?.aborted) throw cause;
      const reason = `The response from ${response.url} is incomplete or not JSON`;
      throw createUnreachableError(0, reason, isWrite(method, path), cause);
    });
  }
}

/**
 * Queries, previews and token requests use POST but change nothing.
 * @param {string} method
 * @param {string} path
 */
function isWrite(method, path) {
  return method !== 'GET' && !/^\/(tokens$|metric\/(query|prometheus)\/|metric\/retention\/preview$)/.test(path);
}

/**
 * @param {number} status
 * @param {string} reason
 * @param {boolean} outcomeUnknown
 * @param {unknown} [cause]
 */
function createUnreachableError(status, reason, outcomeUnknown, cause) {
  const message = outcomeUnknown ? `The change may or may not be stored. ${reason}` : reason;
  return new MetricBrokerHttpError(status, 'unreachable', message, { cause, outcomeUnknown });
}

/**
 * Converts an error response, which from a proxy may not have the broker's JSON body.
 * @param {Response} response
 */
async function readError(response) {
  const { status, statusText, url } = response;
  const error = await response.json().catch(() => undefined);
  // The Prometheus API names the same two fields `error` and `errorType`.
  const message = error?.message ?? error?.error ?? `${url} responded with ${status} ${statusText}`.trim();
  return new MetricBrokerHttpError(status, error?.code ?? error?.errorType ?? 'unexpected', message);
}

/**
 * @param {string} text
 * @param {string} field
 */
export function encodePathSegment(text, field) {
  // URL parsing removes empty and dot segments, so the request would reach another route.
  if (/^\.{0,2}$/.test(text ?? '')) throw createValueError(field, 'be a name', text);
  return encodeURIComponent(text);
}

/**
 * Like JSON.stringify, but throws on NaN and infinities: serialized as null, they would clear a setting.
 * @param {object} fields
 */
export function encodeJsonBody(fields) {
  return JSON.stringify(fields, function (field, value) {
    const original = this[field];
    const number = original instanceof Date ? original.getTime() : original;
    if (typeof number === 'number' && !Number.isFinite(number)) {
      throw new MetricCodecError(`${field} is ${original}, which JSON cannot carry`);
    }
    return value;
  });
}
