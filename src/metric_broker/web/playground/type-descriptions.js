// Descriptions and value ranges of the x and y types.

import { formatTime, MAX_TIME } from '../client/index.js';

/** @import { ValueType } from '../client/index.js' */

/** @type {Record<string, { unit: string, nanoseconds: bigint }>} */
export const SERVER_TIMES = {
  smin: { unit: 'minute', nanoseconds: 60_000_000_000n },
  ssec: { unit: 'second', nanoseconds: 1_000_000_000n },
  sms: { unit: 'millisecond', nanoseconds: 1_000_000n },
  sns: { unit: 'nanosecond', nanoseconds: 1n },
};

/** @type {Record<string, { exponentBits: number, max: number, digits: number }>} */
export const FLOATS = {
  f16: { exponentBits: 5, max: 65504, digits: 3 },
  f32: { exponentBits: 8, max: 3.4028234663852886e38, digits: 7 },
  f64: { exponentBits: 11, max: Number.MAX_VALUE, digits: 15 },
};

/** @param {ValueType} type */
export function describeType({ name, kind, size }) {
  if (name in SERVER_TIMES) return `the broker’s time, to the ${SERVER_TIMES[name].unit}`;
  if (kind === 'time') return 'the client’s time, in nanoseconds since 1970';
  if (kind === 'float') return `a ${size * 8}-bit float, good for about ${FLOATS[name].digits} digits`;
  if (kind === 'discrete') return `a key of ${size * 8} bits for a state, as in 1 → HOT`;
  return `${kind === 'signed' ? 'a signed' : 'an unsigned'} ${size * 8}-bit integer`;
}

/**
 * Returns the minimum and maximum value, as input text.
 * @param {ValueType} type
 * @returns {[string, string]}
 */
export function getValueRange({ name, kind, size }) {
  if (kind === 'time') return [formatTime(0n), formatTime(MAX_TIME)];
  if (kind === 'float') return [String(-FLOATS[name].max), String(FLOATS[name].max)];
  const count = 1n << BigInt(size * 8);
  const minimum = kind === 'signed' ? -count / 2n : 0n;
  return [String(minimum), String(minimum + count - 1n)];
}
