// The WebSocket protocol as tables.

export const MAX_OPS = 1000;

/** @typedef {'group' | 'tag' | 'x' | 'y' | 'since' | 'seq' | 'oldestSeq' | 'kind' | 'code'} Field */

/**
 * @typedef {object} OpLayout
 * @property {number} code its first byte
 * @property {string} op its name in JSON
 * @property {'client' | 'server'} from
 * @property {boolean} ack whether it requests an `:ok` reply
 * @property {readonly Field[]} fields in wire order. With server time, `pub` and `pub:error` leave x out
 */

/**
 * Returns the layouts of a client op without and with an ack, and of its error reply.
 * @param {string} op
 * @param {number} code
 * @param {Field[]} fields
 * @returns {OpLayout[]}
 */
function defineClientOp(op, code, fields) {
  return [
    { code, op, from: 'client', ack: false, fields },
    { code: code + 1, op, from: 'client', ack: true, fields },
    defineServerOp(`${op}:error`, code + 0x11, [...fields, 'code']),
  ];
}

/**
 * @param {string} op
 * @param {number} code
 * @param {Field[]} fields
 * @returns {OpLayout}
 */
function defineServerOp(op, code, fields) {
  return { code, op, from: 'server', ack: false, fields };
}

/**
 * Every client and server op layout, sorted by code.
 * @type {readonly OpLayout[]}
 */
export const OP_LAYOUTS = [
  ...defineClientOp('pub', 0x01, ['group', 'tag', 'x', 'y']),
  ...defineClientOp('sub', 0x03, ['group', 'tag']),
  ...defineClientOp('sub-group', 0x05, ['group']),
  ...defineClientOp('unsub', 0x07, ['group', 'tag']),
  ...defineClientOp('unsub-group', 0x09, ['group']),
  ...defineClientOp('sub', 0x0b, ['group', 'tag', 'since']),
  ...defineClientOp('sub-group', 0x0d, ['group', 'since']),
  defineServerOp('pub:ok', 0x11, ['group', 'tag', 'x', 'y']),
  defineServerOp('sub:ok', 0x13, ['group', 'tag']),
  defineServerOp('sub-group:ok', 0x15, ['group']),
  defineServerOp('unsub:ok', 0x17, ['group', 'tag']),
  defineServerOp('unsub-group:ok', 0x19, ['group']),
  defineServerOp('meas', 0x21, ['group', 'tag', 'x', 'y']),
  defineServerOp('meas', 0x22, ['group', 'tag', 'x', 'y', 'seq', 'kind']),
  defineServerOp('replay_done', 0x23, ['seq']),
  defineServerOp('replay_lost', 0x24, ['oldestSeq', 'seq']),
  defineServerOp('head', 0x25, ['seq']),
].sort((a, b) => a.code - b.code);

/** A measurement's `kind`, by its number in bytes. */
export const MEAS_KINDS = /** @type {const} */ (['change', 'initial', 'refresh']);

/** The binary values of the two `since` keywords. */
export const SINCE_WORDS = { latest: 2n ** 64n - 2n, now: 2n ** 64n - 1n };

/** The error codes of ops: `code` is sent in bytes, and `name` in JSON. */
export const ERROR_CODES = [
  { code: 1, name: 'forbidden', meaning: 'the credential lacks the required flag on that Group' },
  { code: 2, name: 'bad_request', meaning: 'its dtype, a value or its since is invalid' },
  { code: 3, name: 'unknown_op', meaning: 'the broker knows no such op' },
  { code: 4, name: 'limit', meaning: 'it exceeds a limit of the broker' },
  { code: 5, name: 'internal', meaning: 'the point could not be stored, and may be sent again' },
];

/** @type {Readonly<Record<number, string>>} */
export const CLOSE_CODES = {
  1000: 'closed normally',
  1001: 'the broker is stopping',
  1002: 'a frame broke the WebSocket protocol',
  1003: 'a frame was of the other encoding',
  1006: 'the connection broke',
  1007: 'a message was malformed',
  1008: 'the key was revoked or has expired',
  1009: 'a message was too large',
  1011: 'the broker cannot tell whether a message was stored',
  1013: 'the key lost a right, or too much was waiting unread',
};
