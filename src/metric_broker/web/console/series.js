// Helpers for series addresses and metadata.

import { dtypeOf } from '../client/index.js';
import { createEmptyState } from '../shared/components.js';
import { h } from '../shared/dom.js';

/** @import { Labels } from '../client/index.js' */

/** A discrete Tag takes only the first three. */
export const INTERPOLATIONS = ['previous', 'next', 'nearest', 'linear', 'spline'];
export const STEP_INTERPOLATIONS = INTERPOLATIONS.slice(0, 3);

/** @param {string} address */
export function getDtype(address) {
  return dtypeOf(address.slice(5));
}

/** @param {string} address */
export function hasTimeAxis(address) {
  return getDtype(address).x.kind === 'time';
}

/** @param {string} address */
export function isDiscrete(address) {
  return getDtype(address).y.kind === 'discrete';
}

/** @param {readonly { count: number }[]} series */
export function countPoints(series) {
  return series.reduce((sum, { count }) => sum + count, 0);
}

/** @param {string} name a label or metric name, quoted if PromQL requires that */
export function quoteName(name) {
  return /^[a-zA-Z_]\w*$/.test(name) ? name : JSON.stringify(name);
}

/**
 * Formats a PromQL selector, such as `boiler_temp{site="A"}`.
 * @param {Labels} labels
 * @param {string | null} [metric]
 */
export function formatSelector(labels, metric) {
  const matchers = Object.entries(labels).map(([name, value]) => `${quoteName(name)}=${JSON.stringify(value)}`);
  if (metric && !/^[a-zA-Z_:][\w:]*$/.test(metric)) return `{${[JSON.stringify(metric), ...matchers].join(', ')}}`;
  return metric && !matchers.length ? metric : `${metric ?? ''}{${matchers.join(', ')}}`;
}

/** @param {string} text escaped for RE2, which lacks the `\u` escapes that RegExp.escape writes */
export function escapeRegex(text) {
  return text.replace(/[\\.+*?()|[\]{}^$]/g, '\\$&');
}

/** @param {string} text a PromQL expression */
export function isPlainSelector(text) {
  return /^(?=\S)([a-zA-Z_:][\w:]*)?\s*(\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\})?$/.test(text);
}

/**
 * Creates a one-line name that is truncated at its start, since generated names differ at their end.
 * @param {string} name
 */
export function createNameLabel(name) {
  return h('span', { class: 'name', title: name }, h('bdi', {}, name));
}

/** @param {Labels} labels of an alert, whose rule is shown elsewhere */
export function describeAlertLabels({ alertname, ...labels }) {
  return Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(', ');
}

/** @param {string} title */
export function createDemoHint(title) {
  return createEmptyState(
    title,
    'Run ',
    h('code', {}, 'metric-broker demo'),
    ' in a terminal to publish a simulated plant.',
  );
}
