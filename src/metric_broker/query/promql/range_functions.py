"""PromQL's functions of range vectors, on samples that are in memory."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.numbers import MAX
from metric_broker.model.times import SECOND
from metric_broker.query.promql import reductions
from metric_broker.query.promql.budget import SampleBudget
from metric_broker.query.promql.reductions import Slices, locate_windows, reduce_slices
from metric_broker.query.promql.vector import Mask

MILLISECOND = SECOND // 1000

_EXTRAPOLATION_THRESHOLD = 1.1


def convert_to_ns(times_ms: Ints) -> Ints:
    """Clamp to the years 1823 to 2262, which hold every point and leave room for the difference of two times."""
    clamped: Ints = np.minimum(np.maximum(times_ms, -(2**62) // MILLISECOND), MAX // MILLISECOND)
    return clamped * MILLISECOND


class Windows(NamedTuple):
    """The window of each step, in nanoseconds. It holds the samples after its start, up to and including its end."""

    starts: Ints
    ends: Ints
    range_seconds: float
    parameters: Floats
    """The function's scalar argument at each step; empty if it has none."""

    def slice_steps(self, steps: slice) -> Windows:
        return Windows(self.starts[steps], self.ends[steps], self.range_seconds, self.parameters[steps])


class Samples(NamedTuple):
    """Series `i` has the samples `offsets[i]:offsets[i + 1]`, in ascending order of `x`."""

    offsets: Ints
    x: Ints
    y: Floats


def apply_range_function(name: str, samples: Samples, windows: Windows, budget: SampleBudget) -> tuple[Floats, Mask]:
    """Return the function's value for each series and step, and where it has one."""
    function, min_sample_count = RANGE_FUNCTIONS[name]
    slices = locate_windows(*samples, windows.starts, windows.ends)
    is_present = slices.count_samples() >= min_sample_count
    return function(slices, windows, budget) if len(samples.x) else np.zeros(is_present.shape), is_present


def _gather[Array: (Ints, Floats)](column: Array, indexes: Ints) -> Array:
    """An empty window's indexes may be out of bounds; its result is never used."""
    return column.take(indexes, mode="clip")


def _reduce_windows(reduction: int, slices: Slices, windows: Windows, budget: SampleBudget) -> Floats:
    return reduce_slices(reduction, slices, budget, windows.parameters)


def _extrapolate_change(
    slices: Slices, windows: Windows, budget: SampleBudget, *, is_counter: bool, is_rate: bool = False
) -> Floats:
    """Prometheus's `rate`, `increase` and `delta`, with its order of operations, so that the last digits agree."""
    lasts = slices.highs - 1
    first_x, last_x = _gather(slices.x, slices.lows), _gather(slices.x, lasts)
    first_y = _gather(slices.y, slices.lows)
    change = _gather(slices.y, lasts) - first_y
    sampled_seconds = (last_x - first_x) / SECOND
    mean_interval = sampled_seconds / (lasts - slices.lows)
    # A series that stops short of an end of the window is extended by half an interval only.
    to_start, to_end = (
        np.where((seconds >= mean_interval * _EXTRAPOLATION_THRESHOLD) | (seconds < 0), mean_interval / 2, seconds)
        for seconds in ((first_x - windows.starts) / SECOND, (windows.ends - last_x) / SECOND)
    )
    if is_counter:
        change += reduce_slices(reductions.RESET_TOTAL, slices, budget)
        # A counter is not extended to below zero.
        to_zero = sampled_seconds * (first_y / change)
        to_start = np.where((change > 0) & (first_y >= 0) & (to_zero < to_start), to_zero, to_start)
    factor = (sampled_seconds + to_start + to_end) / sampled_seconds
    results: Floats = change * (factor / windows.range_seconds if is_rate else factor)
    return results


def _compute_last_change(slices: Slices, _: Windows, __: SampleBudget, *, is_rate: bool) -> Floats:
    last_y, previous_y = _gather(slices.y, slices.highs - 1), _gather(slices.y, slices.highs - 2)
    if not is_rate:
        return last_y - previous_y
    seconds = (_gather(slices.x, slices.highs - 1) - _gather(slices.x, slices.highs - 2)) / SECOND
    return np.where(last_y < previous_y, last_y, last_y - previous_y) / seconds


def _predict_linear(slices: Slices, windows: Windows, budget: SampleBudget) -> Floats:
    """`windows.parameters` is in seconds after the window's end."""
    seconds = windows.parameters + (windows.ends - _gather(slices.x, slices.lows)) / SECOND
    return reduce_slices(reductions.PREDICTION, slices, budget, seconds)


RANGE_FUNCTIONS: dict[str, tuple[Callable[[Slices, Windows, SampleBudget], Floats], int]] = {
    "sum_over_time": (partial(_reduce_windows, reductions.SUM), 1),
    "avg_over_time": (partial(_reduce_windows, reductions.MEAN), 1),
    "min_over_time": (partial(_reduce_windows, reductions.MIN), 1),
    "max_over_time": (partial(_reduce_windows, reductions.MAX), 1),
    "stdvar_over_time": (partial(_reduce_windows, reductions.VARIANCE), 1),
    "stddev_over_time": (lambda *arguments: np.sqrt(_reduce_windows(reductions.VARIANCE, *arguments)), 1),
    "quantile_over_time": (partial(_reduce_windows, reductions.QUANTILE), 1),
    "count_over_time": (lambda slices, *_: slices.count_samples().astype(np.float64), 1),
    "present_over_time": (lambda slices, *_: np.ones(slices.lows.shape), 1),
    "first_over_time": (lambda slices, *_: _gather(slices.y, slices.lows), 1),
    "last_over_time": (lambda slices, *_: _gather(slices.y, slices.highs - 1), 1),
    "changes": (partial(_reduce_windows, reductions.CHANGES), 1),
    "resets": (partial(_reduce_windows, reductions.RESETS), 1),
    "rate": (partial(_extrapolate_change, is_counter=True, is_rate=True), 2),
    "increase": (partial(_extrapolate_change, is_counter=True), 2),
    "delta": (partial(_extrapolate_change, is_counter=False), 2),
    "irate": (partial(_compute_last_change, is_rate=True), 2),
    "idelta": (partial(_compute_last_change, is_rate=False), 2),
    "deriv": (partial(_reduce_windows, reductions.SLOPE), 2),
    "predict_linear": (_predict_linear, 2),
}
"""Each function's implementation, and the fewest samples that a window needs for a result."""
