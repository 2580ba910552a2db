import { MetricCodecError } from './errors.js';

/**
 * Creates the error for an invalid value, as in `y must be an integer (u8), not "hot"`.
 * @param {string} field
 * @param {string} rule
 * @param {unknown} value
 */
export function createValueError(field, rule, value) {
  const formattedValue = typeof value === 'string' ? JSON.stringify(value.slice(0, 60)) : String(value);
  return new MetricCodecError(`${field} must ${rule}, not ${formattedValue}`);
}
