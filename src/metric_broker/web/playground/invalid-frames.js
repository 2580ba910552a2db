// Example frames that the broker rejects, each with its expected close code or error.

import { encodeValue, formatBytes, parseBytes, parseGroup } from '../client/index.js';

/** @import { Frame } from './shared-state.js' */

/**
 * @typedef {object} InvalidFrame
 * @property {string} label
 * @property {string} outcome a close code, or the name of an error
 * @property {Frame} frame
 */

const OVERSIZED_FRAME_BYTES = 2 ** 20 + 1;

/**
 * @param {'bytes' | 'json'} encoding the connection's encoding
 * @param {string} group the sandbox's Group
 * @returns {InvalidFrame[]}
 */
export function listInvalidFrames(encoding, group) {
  return encoding === 'bytes' ? listInvalidByteFrames(group) : listInvalidJsonFrames(group);
}

/** @param {string} group */
function listInvalidByteFrames(group) {
  const groupBytes = formatBytes(encodeValue('u16', parseGroup(group)));
  return [
    { label: 'A text frame', outcome: '1003', frame: `[{"op":"sub-group","group":"${group}"}]` },
    { label: 'Count 0', outcome: '1007', frame: parseBytes('00 00') },
    { label: 'Unknown op code', outcome: '1007', frame: parseBytes(`01 00 7F ${groupBytes}`) },
    { label: 'Too short', outcome: '1007', frame: parseBytes(`01 00 02 ${groupBytes} 01 3E 00 00`) },
    { label: 'Too long', outcome: '1007', frame: parseBytes(`01 00 06 ${groupBytes} FF`) },
    { label: 'Count 1001', outcome: '1009', frame: parseBytes('E9 03') },
    { label: 'Over 1 MiB', outcome: '1009', frame: new Uint8Array(OVERSIZED_FRAME_BYTES) },
    { label: 'Another Group', outcome: 'forbidden', frame: parseBytes('01 00 06 FF FF') },
    { label: 'NaN', outcome: 'bad_request', frame: parseBytes(`01 00 02 ${groupBytes} 01 3E 00 00 C0 7F`) },
    { label: 'Invalid dtype', outcome: 'bad_request', frame: parseBytes(`01 00 02 ${groupBytes} 01 3C 2A`) },
  ];
}

/** @param {string} group */
function listInvalidJsonFrames(group) {
  const excessOps = Array.from({ length: 1001 }, () => ({ op: 'unsub-group', group }));
  return [
    { label: 'A binary frame', outcome: '1003', frame: parseBytes('01 00 06 0C 00') },
    { label: 'Over 1 MiB', outcome: '1009', frame: ' '.repeat(OVERSIZED_FRAME_BYTES) },
    { label: 'Another Group', outcome: 'forbidden', frame: '[{"op":"sub-group","group":"FFFF"}]' },
    { label: 'Not an array', outcome: 'bad_request', frame: `{"op":"sub-group","group":"${group}"}` },
    { label: 'A u64 as a number', outcome: 'bad_request', frame: `[{"op":"pub","address":"${group}:3701","y":42}]` },
    { label: 'Unknown op', outcome: 'unknown_op', frame: '[{"op":"publish"}]' },
    { label: '1001 ops', outcome: 'limit', frame: JSON.stringify(excessOps) },
  ];
}
