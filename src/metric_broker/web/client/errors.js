/** @import { Op } from './ops.js' */

/** A value, address or frame that the protocol cannot carry. Nothing was sent. */
export class MetricCodecError extends Error {
  name = 'MetricCodecError';
}

/** The broker rejected an op, or the connection failed. */
export class MetricBrokerSocketError extends Error {
  name = 'MetricBrokerSocketError';

  /**
   * @param {string} code `forbidden`, `bad_request`, `unknown_op`, `limit`, `internal`, `unauthorized`,
   *   `closed` or `replay_lost`
   * @param {string} message
   * @param {{ op?: Op, closeCode?: number, outcomeUnknown?: boolean, cause?: unknown }} [details]
   */
  constructor(code, message, details = {}) {
    super(message, 'cause' in details ? { cause: details.cause } : {});
    this.code = code;
    /** The broker's error reply, which echoes the rejected op. */
    this.op = details.op;
    /** The WebSocket close code, if the connection was closed. */
    this.closeCode = details.closeCode;
    /** True if a pub was sent and its ack never arrived, so it may or may not be stored. */
    this.outcomeUnknown = details.outcomeUnknown ?? false;
  }
}

/** A REST call that failed. */
export class MetricBrokerHttpError extends Error {
  name = 'MetricBrokerHttpError';

  /**
   * @param {number} status the HTTP status, or 0 if there was no response
   * @param {string} code the broker's error code, `unreachable`, or `unexpected` for another server's response
   * @param {string} message
   * @param {{ cause?: unknown, outcomeUnknown?: boolean }} [options]
   */
  constructor(status, code, message, options) {
    super(message, options);
    this.status = status;
    /** True if the request was a write that may or may not have taken effect. */
    this.outcomeUnknown = options?.outcomeUnknown ?? false;
    this.code = code;
  }
}
