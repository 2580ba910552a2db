// Types of REST requests and responses. Field names and JSON values are the broker's.

/** @import { AddressInput } from './addresses.js' */
/** @import { TimeInput } from './times.js' */

/** @typedef {readonly (string | number | readonly (string | number)[])[]} Ranges as in `['000C', ['0064', '00C7']]` */
/** @typedef {TimeInput | number} Bound a time, or a number for series whose x is a float */
/** @typedef {'previous' | 'next' | 'nearest' | 'linear' | 'spline'} Interpolation */

/** @typedef {readonly (AddressInput | { address: string })[]} AddressList addresses, or series from a response */
/** @typedef {{ groups?: Ranges, tags?: Ranges, select?: string, addresses?: AddressList }} SelectionFilter */
/** @typedef {SelectionFilter & ({ groups: Ranges } | { select: string } | { addresses: AddressList })} Selection */
/** @typedef {string | AddressList} SelectionShorthand a selector, or a list of addresses */
/** @typedef {SelectionFilter & Paging & { name?: string, search?: string }} SeriesFilter */
/** @typedef {{ from: Bound, until: Bound }} Bounds `from` is included, and `until` is not */
/** @typedef {{ interpolation?: Interpolation, max_gap?: string | number }} Estimating */
/** @typedef {{ limit?: number, page?: string }} Paging */

/**
 * @typedef {'count' | 'sum' | 'mean' | 'min' | 'max' | 'first' | 'last' | 'increase' | 'delta' | 'integral'
 *   | 'time_weighted_mean' | 'durations' | 'stddev' | 'median' | `p${number}`} AggregateFunction
 */

/**
 * @typedef {object} Queries
 * @property {Selection & Partial<Bounds> & Paging & { order?: 'asc' | 'desc' }} raw
 * @property {Selection & Estimating & { x: Bound | Bound[] }} at
 * @property {Selection & Bounds & Estimating & { points: number }} resample
 * @property {Selection & Bounds & Estimating & { every?: string | number, timezone?: string,
 *   functions: readonly AggregateFunction[] }} aggregate
 * @property {Selection & Bounds & { width: number }} plot
 * @property {{ expr: string, from?: TimeInput, until?: TimeInput, every?: string, timezone?: string }} expr without
 *   `from`, one evaluation
 */

/** @typedef {Record<string, string>} Labels */
/** @typedef {{ address: string, dtype: string, name: string | null, metric: string | null, labels: Labels }} SeriesName */
/** @typedef {Omit<Series, 'address'> & { address: string | null }} ComputedSeries */
/** @typedef {SeriesName & { x: (string | number)[], y: (string | number | null)[] }} Series */
/** @typedef {{ series: Series[], next: string | null }} SeriesPage */
/** @typedef {string | number | Record<string, number> | null} AggregateValue */
/** @typedef {SeriesName & { x: (string | number)[] } & { [name in AggregateFunction]?: AggregateValue[] }} Buckets */

/** @typedef {SeriesName & Required<TagSettings> & { source: string | null, text_states: boolean }} TagInfo */
/** @typedef {TagInfo & { count: number, first_x: string | number, last_x: string | number }} SeriesSummary */

/**
 * @typedef {object} Conditional
 * @property {object | null} [expected] reject with `conflict` unless these fields are stored; with null, unless nothing is
 */
/** @typedef {{ retention_days?: number | null, max_points?: number | null }} Retention */
/** @typedef {Retention & { name?: string | null }} GroupSettings */
/** @typedef {GroupSettings & { group: string, effective: Retention }} GroupInfo */

/**
 * @typedef {object} TagSettings
 * @property {string | null} [name]
 * @property {string | null} [unit]
 * @property {Interpolation | null} [interpolation]
 * @property {string | null} [discrimination]
 * @property {string | null} [metric]
 * @property {Labels | null} [labels] replaces all labels
 * @property {string | number | null} [max_gap] how long a reading stays valid
 */

/**
 * @typedef {string | { source: string, metric?: string, labels?: Labels, name?: string, unit?: string,
 *   texts?: readonly string[] }} TagSource
 */

/** @typedef {Partial<Bounds> & Paging & { groups?: Ranges, op?: string, code?: string, key?: string }} AuditFilter */

/** @typedef {{ name: string, items: Record<string, string> }} Discrimination */

/**
 * @typedef {object} AuditEntry
 * @property {string} at
 * @property {string} key the key's id
 * @property {string | null} [key_name]
 * @property {string} op
 * @property {string | null} group
 * @property {string} [address]
 * @property {string | number} [x]
 * @property {string} [code]
 * @property {number} [count]
 * @property {Record<string, any>} [detail] what a purge, a settings change or a key change did
 */

/**
 * @typedef {object} BrokerInfo
 * @property {string} version
 * @property {string} restarted_at
 * @property {string} seq
 * @property {string} oldest_seq
 * @property {Record<string, number>} limits
 */

/** @typedef {{ groups?: (string | string[])[], topics?: string[], flags?: string, audit_flags?: string }} Claim */
/** @typedef {{ name: string, admin: boolean, claims: Claim[] }} Identity */
/** @typedef {Partial<Identity> & { expires_at?: string | Date | null }} KeySettings */
/** @typedef {{ created_at: string, expires_at: string | null, last_used_at: string | null }} KeyTimes */
/** @typedef {Identity & KeyTimes & { id: string }} KeyInfo */

export {};
