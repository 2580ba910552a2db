// Opens a sandbox, and keeps it in local storage until it expires.

import { MetricBrokerHttpError } from '../client/index.js';

/** @typedef {{ domain: string, group: string, expires_at: string, points_left: number, token: string }} Sandbox */
/** @typedef {{ public: boolean, points: number, seconds: number }} Terms */

const SANDBOX_ITEM = 'metric-broker.sandbox';

/**
 * @param {string} method
 * @param {string} path
 * @param {string} [credential]
 */
async function sendRequest(method, path, credential) {
  const headers = credential ? { authorization: `Bearer ${credential}` } : undefined;
  const raiseUnreachable = () =>
    Promise.reject(new MetricBrokerHttpError(0, 'unreachable', 'No response from the broker'));
  const response = await fetch(`/playground/${path}`, { method, headers }).catch(raiseUnreachable);
  const body = await response.json().catch(raiseUnreachable);
  if (!response.ok) throw new MetricBrokerHttpError(response.status, body.code, body.message);
  return body;
}

/** @returns {Promise<Terms>} */
export function fetchTerms() {
  return sendRequest('GET', 'terms');
}

/**
 * @param {string | undefined} credential
 * @param {string | undefined} group the preferred Group
 * @returns {Promise<Sandbox>}
 */
export async function openSandbox(credential, group) {
  const sandbox = await sendRequest('POST', group ? `sandbox?group=${group}` : 'sandbox', credential);
  localStorage.setItem(SANDBOX_ITEM, JSON.stringify(sandbox));
  return sandbox;
}

/** @returns {Sandbox | undefined} */
export function loadSandbox() {
  const sandbox = JSON.parse(localStorage.getItem(SANDBOX_ITEM) ?? 'null');
  return sandbox && Date.parse(sandbox.expires_at) > Date.now() ? sandbox : undefined;
}

/**
 * @param {Sandbox} sandbox
 * @returns {Promise<Sandbox | undefined>} its current state, or undefined if it has expired
 */
export async function refreshSandbox(sandbox) {
  try {
    return { ...sandbox, ...(await sendRequest('GET', 'sandbox', sandbox.token)) };
  } catch (error) {
    if (!(error instanceof MetricBrokerHttpError && error.status === 401)) throw error;
    if (loadSandbox()?.token === sandbox.token) localStorage.removeItem(SANDBOX_ITEM);
    return undefined;
  }
}
