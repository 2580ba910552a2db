import { parseAddress } from './addresses.js';
import { dtypeOf } from './dtypes.js';
import { fromJsonValue } from './values.js';

/** @import { Measurement } from './ops.js' */
/** @import { Series } from './rest-types.js' */
/** @import { Value } from './values.js' */

/** @typedef {Omit<Measurement, 'y'> & { y: Value | string | null }} ResponsePoint */

/**
 * Yields the points of a query response in the socket's form, with bigints for times and 64-bit integers.
 * A discrete y is left unchanged, and is its item's text if it has one. A missing estimate is null.
 * @param {{ series: Series[] }} response of `raw`, `snapshot`, `plot`, `at` or `resample`
 * @returns {Generator<ResponsePoint, void, undefined>}
 */
export function* pointsOf(response) {
  for (const { address, x: xs, y: ys } of response.series) {
    const { group, tag } = parseAddress(address);
    const dtype = dtypeOf(tag);
    for (const [index, y] of ys.entries()) {
      // An estimate's float x is a double, which must not be rounded to the Tag's type.
      const x = typeof xs[index] === 'number' ? xs[index] : fromJsonValue(dtype.x, xs[index]);
      const isWideInteger = typeof y === 'string' && dtype.y.kind !== 'discrete';
      yield { address, group, tag, x, y: isWideInteger ? fromJsonValue(dtype.y, y) : y };
    }
  }
}
