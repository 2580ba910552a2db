// Evaluates a PromQL expression over a range, for a chart.

import { chooseTimeStep } from './chart/ticks.js';
import { floorModulo, formatDuration, getUtcOffset, parseDuration, SECOND } from './time.js';

/** @import { XRange } from './chart/range.js' */

const DEFAULT_STEP_COUNT = 400;

/**
 * Returns the steps of an expression. They lie on round local times, so a refresh evaluates the same instants again.
 * @param {XRange} range of times
 * @param {string} [stepText] by default, chosen from the range
 */
export function buildExpressionSteps(range, stepText) {
  const defaultStep = chooseTimeStep(range, DEFAULT_STEP_COUNT);
  const step = stepText ? parseDuration(stepText) : defaultStep > SECOND ? defaultStep : SECOND;
  if (!step) throw new Error(`Step must be a duration such as 30s, 5m or 1h, not "${stepText}"`);
  const from = BigInt(range.from);
  const start = from - floorModulo(from + getUtcOffset(from), step);
  return { from: start < 0n ? from : start, until: BigInt(range.until), every: formatDuration(step) };
}
