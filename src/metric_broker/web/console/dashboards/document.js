// Operations on a dashboard's document: variables, thresholds and saving.

import { escapeRegex } from '../series.js';

/** @import { Dashboard, MetricApi, Threshold, Tile } from '../../client/index.js' */
/** @import { Y } from '../values.js' */

export const MAX_TILE_SIZE = 12;
export const THRESHOLD_COLORS = { red: '#e0483e', amber: '#d9951a', green: '#2fae72', blue: '#3b7ff0' };

/**
 * Replaces each `$label` with that variable's value, escaped for the string or regular expression that contains it.
 * @param {Tile} tile
 * @param {Map<string, string>} values
 * @returns {Tile}
 */
export function expandVariables(tile, values) {
  /** @type {(text: string, escape: (value: string) => string) => string} */
  const replaceAll = (text, escape) =>
    text.replace(/\$(\w+)/g, (match, label) => (values.has(label) ? escape(values.get(label) ?? '') : match));
  /** @type {(query: string | null | undefined) => string | undefined} */
  const replaceInQuery = (query) =>
    query?.replace(/(~\s*)?(["'])(?:\\.|(?!\2)[^\\])*\2/g, (literal, regexOperator, quote) =>
      replaceAll(literal, (value) =>
        (regexOperator ? escapeRegex(value) : value)
          .replaceAll('\\', '\\\\')
          .replaceAll(quote, `\\${quote}`)
          .replaceAll('\n', '\\n'),
      ),
    );
  return {
    ...tile,
    title: replaceAll(tile.title ?? '', String),
    select: replaceInQuery(tile.select),
    expr: replaceInQuery(tile.expr),
  };
}

/**
 * Returns the threshold that applies to a value. Of several, that is the one whose bound is closest.
 * @param {Threshold[]} thresholds
 * @param {Y} value
 */
export function findCrossedThreshold(thresholds, value) {
  if (typeof value !== 'number' && typeof value !== 'bigint') return undefined;
  /** @type {(threshold: Threshold) => number} */
  const getExcess = ({ above, below }) =>
    Math.min(Number(value) - (above ?? -Infinity), (below ?? Infinity) - Number(value));
  return thresholds
    .filter((threshold) => getExcess(threshold) > 0)
    .sort((a, b) => getExcess(a) - getExcess(b))
    .at(0);
}

/** @param {Threshold} threshold */
export function formatThreshold({ above, below }) {
  if (typeof above !== 'number') return `below ${below}`;
  return typeof below === 'number' ? `${above} to ${below}` : `above ${above}`;
}

/**
 * Returns a deep copy with only the fields that can be saved.
 * @param {Dashboard} dashboard
 * @returns {Dashboard}
 */
export function copyDefinition({ title, range, variables, tiles }) {
  return structuredClone({ title, range, variables, tiles });
}

/**
 * Saves a new dashboard under an unused name derived from its title.
 * @param {MetricApi} api
 * @param {Dashboard} definition
 */
export async function createDashboard(api, definition) {
  const usedNames = new Set((await api.dashboards.list()).dashboards.map(({ name }) => name));
  const slug =
    definition.title
      .normalize('NFKD')
      .toLowerCase()
      .replace(/\p{M}/gu, '')
      .match(/[a-z0-9]+/g)
      ?.join('-')
      .slice(0, 40) ?? 'dashboard';
  let name = slug;
  for (let suffix = 2; usedNames.has(name); suffix++) name = `${slug}-${suffix}`;
  return api.dashboards.set(name, definition, { ifAbsent: true });
}
