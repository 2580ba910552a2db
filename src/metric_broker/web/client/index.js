export { formatAddress, formatGroup, formatTag, parseAddress, parseGroup, parseTag } from './addresses.js';
export { pointsOf } from './response-points.js';
export { decodeFrame, encodeFrame, explainFrame, formatBytes, parseBytes } from './bytes.js';
export { DomainClient } from './domain.js';
export { DTYPES, dtypeOf, findDtype, makeTag, X_TYPES, Y_TYPES } from './dtypes.js';
export { MetricBrokerHttpError, MetricBrokerSocketError, MetricCodecError } from './errors.js';
export { decodeJsonFrame, encodeJsonFrame } from './json.js';
export { CLOSE_CODES, ERROR_CODES, MAX_OPS, MEAS_KINDS, OP_LAYOUTS, SINCE_WORDS } from './protocol.js';
export * from './fleet-types.js';
export * from './rest-types.js';
export { MetricBrokerSocket } from './socket.js';
export { formatTime, MAX_TIME, nowTime, parseTime, timeToDate } from './times.js';
export { decodeValue, encodeValue, fromJsonValue, toJsonValue, toStoredValue } from './values.js';

/** @typedef {import('./addresses.js').AddressInput} AddressInput */
/** @typedef {import('./response-points.js').ResponsePoint} ResponsePoint */
/** @typedef {import('./bytes.js').FrameSpan} FrameSpan */
/** @typedef {import('./connection.js').ConnectOptions} ConnectOptions */
/** @typedef {import('./connection.js').SocketState} SocketState */
/** @typedef {import('./connection.js').StateChange} StateChange */
/** @typedef {import('./domain.js').DomainOptions} DomainOptions */
/** @typedef {import('./dtypes.js').Dtype} Dtype */
/** @typedef {import('./dtypes.js').ValueType} ValueType */
/** @typedef {import('./pending-requests.js').OpResult} OpResult */
/** @typedef {import('./metric-api.js').MetricApi} MetricApi */
/** @typedef {import('./ops.js').Measurement} Measurement */
/** @typedef {import('./ops.js').Op} Op */
/** @typedef {import('./ops.js').OpInput} OpInput */
/** @typedef {import('./ops.js').PointInput} PointInput */
/** @typedef {import('./socket.js').FrameEvent} FrameEvent */
/** @typedef {import('./subscriptions.js').ReplayEnd} ReplayEnd */
/** @typedef {import('./times.js').TimeInput} TimeInput */
/** @typedef {import('./values.js').Value} Value */
/** @typedef {import('./values.js').ValueInput} ValueInput */
