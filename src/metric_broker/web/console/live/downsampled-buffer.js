// The recent points of one series, downsampled on arrival, so that drawing cost does not depend on their rate.

/** @import { Y } from '../values.js' */

/** @typedef {{ x: bigint, y: Y }} Point */
/** @typedef {{ first: Point, min: Point, max: Point, last: Point }} Column */

const COLUMNS = 400;

export class DownsampledBuffer {
  /** @type {Map<number, Column>} */
  #columns = new Map();
  /** @type {Point | undefined} the last point before the window */
  #predecessor;
  #step;
  #from;

  /**
   * @param {bigint} from
   * @param {bigint} span
   */
  constructor(from, span) {
    this.#from = from;
    this.#step = span / BigInt(COLUMNS);
  }

  /** @param {Point} point */
  add(point) {
    if (point.x < this.#from) return this.#updatePredecessor(point);
    const columnIndex = Number(point.x / this.#step);
    const column = this.#columns.get(columnIndex);
    if (!column) {
      this.#columns.set(columnIndex, { first: point, min: point, max: point, last: point });
      // A hidden tab does not draw, so its window does not advance: evict the oldest column.
      if (this.#columns.size > 4 * COLUMNS) this.#columns.delete(this.#columns.keys().next().value ?? columnIndex);
      return;
    }
    // A point at the same x replaces the stored one. The next reload finds the column's true extremes.
    if (point.x === column.min.x) column.min = point;
    if (point.x === column.max.x) column.max = point;
    if (point.x <= column.first.x) column.first = point;
    if (point.x >= column.last.x) column.last = point;
    // Stored states arrive as text, which has no order, so any different state is kept.
    if (typeof point.y === 'string' && point.y !== column.first.y) column.max = point;
    if (Number(point.y) < Number(column.min.y)) column.min = point;
    if (Number(point.y) > Number(column.max.y)) column.max = point;
  }

  /**
   * Evicts the columns before `from`, and returns the remaining points.
   * @param {bigint} from
   * @returns {Point[]} ascending
   */
  getPointsFrom(from) {
    this.#from = from;
    /** @type {Point[]} */
    const points = [];
    for (const [columnIndex, { first, min, max, last }] of [...this.#columns].sort(([a], [b]) => a - b)) {
      if (last.x < from) {
        this.#updatePredecessor(last);
        this.#columns.delete(columnIndex);
      } else {
        for (const point of min.x < max.x ? [first, min, max, last] : [first, max, min, last]) {
          if (point.x !== points.at(-1)?.x) points.push(point);
        }
      }
    }
    return this.#predecessor ? [this.#predecessor, ...points] : points;
  }

  /** @param {Point} point */
  #updatePredecessor(point) {
    if (!this.#predecessor || point.x >= this.#predecessor.x) this.#predecessor = point;
  }
}
