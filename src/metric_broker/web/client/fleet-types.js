// Types of the REST routes for dashboards, rules, MQTT and forwarding.

/** @import { Labels } from './rest-types.js' */

/** @typedef {{ above?: number | null, below?: number | null, color: 'green' | 'amber' | 'red' | 'blue' }} Threshold */

/**
 * @typedef {object} Tile
 * @property {'chart' | 'value' | 'timeline' | 'table' | 'alerts'} type
 * @property {string | null} [title]
 * @property {string | null} [select] a tile has one of `select`, `expr` and `addresses`, unless it shows alerts
 * @property {string | null} [expr]
 * @property {string[] | null} [addresses]
 * @property {number} width in columns, from 1 to 12
 * @property {number} height in rows, from 1 to 12
 * @property {string | null} [unit]
 * @property {string | null} [stale_after]
 * @property {Threshold[]} [thresholds]
 */

/** @typedef {{ label: string, value?: string | null }} DashboardVariable */
/** @typedef {{ title: string, range: string, variables: DashboardVariable[], tiles: Tile[] }} Dashboard */
/** @typedef {{ name: string, title: string, can_edit: boolean }} DashboardSummary */
/** @typedef {Dashboard & DashboardSummary & { etag: string, groups: string[], hidden_tile_count: number }} DashboardInfo */

/**
 * A `set` changes the fields given, keeps the others, and clears those that are null.
 * @typedef {object} Rule
 * @property {'alert' | 'record'} [kind]
 * @property {string} [expr]
 * @property {string | null} [every]
 * @property {string | null} [for]
 * @property {string | null} [keep_firing_for]
 * @property {string | null} [silent_for]
 * @property {string | null} [summary]
 * @property {Labels | null} [labels]
 * @property {string[] | null} [notify]
 * @property {string | Date | null} [muted_until]
 * @property {string | null} [metric]
 * @property {HexRanges | null} [groups]
 * @property {string | Date | null} [from]
 */

/** @typedef {(string | string[])[]} HexRanges */
/** @typedef {{ health: string, last_error: string | null }} Health */
/** @typedef {Required<Rule> & Health & { name: string, last_evaluation: string | null, can_modify: boolean }} RuleInfo */
/** @typedef {{ rule: string, labels: Labels, value: number | null }} AlertIdentity */
/** @typedef {AlertIdentity & { state: 'pending' | 'firing', since: string, summary: string | null, muted: boolean }} Alert */
/** @typedef {AlertIdentity & { state: 'pending' | 'firing' | 'resolved' | 'inactive', at: string }} AlertTransition */
/** @typedef {Health & { name: string, last_success: string | null, pending: number }} Channel */

/**
 * @typedef {object} Mapping
 * @property {string} topic
 * @property {HexRanges} groups
 * @property {string | null} [metric]
 * @property {string[] | null} [fields]
 * @property {string | null} [time_field]
 * @property {string | null} [timezone]
 */

/** @typedef {{ points: number, errors: number, time_fallbacks: number, skipped_texts: number }} MappingCounts */
/** @typedef {Required<Mapping> & Health & MappingCounts & { name: string, last_error_at: string | null }} MappingInfo */
/** @typedef {{ topic: string, payload: string, bytes: number, at: string | null, retained: boolean }} TopicInfo */

/**
 * @typedef {object} MqttClientInfo
 * @property {string} client_id
 * @property {string} key the key's id
 * @property {boolean} connected
 * @property {string} since
 * @property {string} version
 * @property {string[]} subscriptions
 * @property {number} queued_messages
 */

/**
 * @typedef {object} Forward
 * @property {string} name
 * @property {string} id its label in `/metrics`
 * @property {string} url
 * @property {HexRanges} groups
 * @property {number} lag_seconds
 * @property {string | null} last_error
 * @property {number} held_count the addresses that the other broker does not accept
 * @property {{ address: string, reason: string }[]} held the first of them
 */

export {};
