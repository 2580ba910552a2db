"""Kernels that reduce slices of an array of samples: the windows of a series, or the groups of an aggregation."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints, inline_kernel, kernel
from metric_broker.query.promql.budget import SampleBudget

SUM, MEAN, MIN, MAX, VARIANCE, QUANTILE, ORDER_STATISTIC, CHANGES, RESETS, RESET_TOTAL, SLOPE, PREDICTION = range(12)

_SAMPLES_PER_CALL = 1 << 23
"""Cancellation is checked between kernel calls."""
_SEARCH_STRIDE = 16
_NO_TIMES = np.zeros(0, np.int64)
_NO_PARAMETERS = np.zeros(0)


class Slices(NamedTuple):
    """Slice (i, j) holds `y[lows[i, j]:highs[i, j]]`."""

    y: Floats
    lows: Ints
    highs: Ints
    x: Ints = _NO_TIMES
    """The time of each sample in nanoseconds, where the slices are windows."""

    def count_samples(self) -> Ints:
        return self.highs - self.lows


def locate_windows(offsets: Ints, x: Ints, y: Floats, starts: Ints, ends: Ints) -> Slices:
    """Return the slice of each series in each window (start, end]. `starts` and `ends` ascend."""
    return Slices(y, count_samples_until(offsets, x, starts), count_samples_until(offsets, x, ends), x)


def count_samples_until(offsets: Ints, x: Ints, bounds: Ints) -> Ints:
    """Return the index in `x` of each series' first sample after each of the ascending `bounds`."""
    indexes = np.empty((len(offsets) - 1, len(bounds)), np.int64)
    _count_samples_until(offsets, x, bounds, indexes.ravel())
    return indexes


def reduce_slices(reduction: int, slices: Slices, budget: SampleBudget, parameters: Floats = _NO_PARAMETERS) -> Floats:
    """Return one value for each slice: for an empty one NaN, or 0 as its sum. `parameters` broadcast to the slices.

    `RESET_TOTAL` adds up the values that precede a decrease. `PREDICTION` is the regression line's value at
    `parameters` seconds after the slice's first sample. `ORDER_STATISTIC` is the value of that rank, NaN being lowest.
    """
    lows, highs, results = slices.lows.ravel(), slices.highs.ravel(), np.empty(slices.lows.shape)
    parameters = np.broadcast_to(parameters, results.shape).flatten() if parameters.size else _NO_PARAMETERS
    sizes = highs - lows
    budget.add_touched(sample_count := int(sizes.sum()))
    scratch = np.empty(sizes.max(initial=0) if reduction in (QUANTILE, ORDER_STATISTIC) else 0)
    splits = []
    if sample_count > _SAMPLES_PER_CALL:
        splits = sizes.cumsum().searchsorted(np.arange(_SAMPLES_PER_CALL, sample_count, _SAMPLES_PER_CALL)).tolist()
    for first, stop in pairwise([0, *splits, len(lows)]):
        budget.check_cancelled()
        part = slice(first, stop)
        _reduce(
            reduction, slices.x, slices.y, lows[part], highs[part], parameters[part], scratch, results.ravel()[part]
        )
    return results


@kernel
def _count_samples_until(offsets: Ints, x: Ints, bounds: Ints, indexes: Ints) -> None:
    cell = 0
    for series in range(len(offsets) - 1):
        index, stop = offsets[series], offsets[series + 1]
        for bound in bounds:
            while index + _SEARCH_STRIDE < stop and x[index + _SEARCH_STRIDE] <= bound:
                index += _SEARCH_STRIDE
            while index < stop and x[index] <= bound:
                index += 1
            indexes[cell] = index
            cell += 1


@inline_kernel
def _compute_compensated_sum(values: Floats, scale: float) -> float:
    """Return the sum of `values` times `scale`, with the rounding error of each addition added back (TwoSum)."""
    total, error = 0.0, 0.0
    for value in values:
        term = value * scale
        new_total = total + term
        added = new_total - total
        error += (total - (new_total - added)) + (term - added)
        total = new_total
    return total + error if math.isfinite(total) else total


@inline_kernel
def _compute_regression(reduction: int, x: Ints, values: Floats, seconds: float) -> float:
    """Least squares in two passes. Values are relative to the first, so that a constant series gives exactly 0."""
    mean_time, mean_value, covariance, time_variance = 0.0, 0.0, 0.0, 0.0
    for index in range(len(values)):
        mean_value += values[index] - values[0]
        if reduction != VARIANCE:
            mean_time += (x[index] - x[0]) / 1e9
    mean_time, mean_value = mean_time / len(values), mean_value / len(values)
    for index in range(len(values)):
        value_deviation = values[index] - values[0] - mean_value
        # The variance is the covariance of the values with themselves.
        time_deviation = value_deviation if reduction == VARIANCE else (x[index] - x[0]) / 1e9 - mean_time
        covariance += time_deviation * value_deviation
        time_variance += time_deviation * time_deviation
    if reduction == VARIANCE:
        return covariance / len(values)
    slope = covariance / time_variance
    return slope if reduction == SLOPE else float(values[0] + mean_value + slope * (seconds - mean_time))


@inline_kernel
def _select_rank(values: Floats, count: int, rank: int) -> tuple[float, float]:
    """Return the values at `rank` and `rank + 1` in the sorted `values[:count]`, which are overwritten and not NaN.

    The highest rank is its own successor. This quickselect counts with SIMD, and then keeps only the side that has
    `rank`. Neither loop branches: on noisy data a mispredicted comparison costs more than a store.
    """
    # The first pivot is the result if the values ascend, as a counter's do. The others are pseudorandom.
    pivot, successor, is_highest, seed = values[rank], math.inf, rank == count - 1, 1
    while True:
        less_count = greater_count = kept_count = 0
        for index in range(np.uint64(count)):
            less_count += values[index] < pivot
            greater_count += values[index] > pivot
        first_greater_rank = count - greater_count
        if rank < less_count:
            for index in range(np.uint64(count)):
                values[np.uint64(kept_count)] = value = values[index]
                kept_count += value < pivot
            successor = pivot
        elif rank >= first_greater_rank:
            for index in range(np.uint64(count)):
                values[np.uint64(kept_count)] = value = values[index]
                kept_count += value > pivot
            rank -= first_greater_rank
        elif is_highest or rank + 1 < first_greater_rank:
            return pivot, pivot
        else:
            for index in range(np.uint64(count)):
                candidate = values[index] if values[index] > pivot else math.inf
                successor = candidate if candidate < successor else successor
            return pivot, successor
        count, seed = kept_count, (seed * 48271) & 0x7FFFFFFF
        pivot = values[seed * count >> 31]


@inline_kernel
def _compute_quantile(reduction: int, values: Floats, parameter: float, scratch: Floats) -> float:
    if reduction == QUANTILE and not 0 <= parameter <= 1:
        return parameter * math.inf
    position = parameter * (len(values) - 1) if reduction == QUANTILE else parameter
    count = 0
    for value in values:
        scratch[count] = value
        count += value == value
    rank = int(position) - (len(values) - count)
    if rank < 0:
        return math.nan
    lower, upper = _select_rank(scratch, count, rank)
    if reduction == ORDER_STATISTIC:
        return lower
    weight = position - int(position)
    return float(lower * (1 - weight) + upper * weight)


@kernel
def _reduce(
    reduction: int, x: Ints, y: Floats, lows: Ints, highs: Ints, parameters: Floats, scratch: Floats, results: Floats
) -> None:
    for cell in range(len(lows)):
        values, result = y[lows[cell] : highs[cell]], 0.0
        parameter = parameters[cell] if len(parameters) else 0.0
        if not len(values):
            result = 0.0 if reduction == SUM else math.nan
        elif reduction <= MEAN:
            # A mean whose sum overflows is computed again on scaled values.
            for scale in (1.0, 2.0**-64):
                result = _compute_compensated_sum(values, scale) / (len(values) if reduction == MEAN else 1) / scale
                if reduction == SUM or math.isfinite(result):
                    break
        elif reduction <= MAX:
            sign, result = 1.0 if reduction == MAX else -1.0, math.nan
            for value in values:
                result = value * sign if value * sign > result or result != result else result
            result *= sign
        elif QUANTILE <= reduction <= ORDER_STATISTIC:
            result = _compute_quantile(reduction, values, parameter, scratch)
        elif CHANGES <= reduction <= RESET_TOTAL:
            previous = values[0]
            for value in values:
                if reduction == CHANGES:
                    result += value != previous and (value == value or previous == previous)
                else:
                    result += (1.0 if reduction == RESETS else previous) if value < previous else 0.0
                previous = value
        else:
            result = _compute_regression(reduction, x[lows[cell] : highs[cell]], values, parameter)
        results[cell] = result
