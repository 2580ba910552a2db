"""The functions of a bucket that cannot be computed from summaries: standard deviation and percentiles."""

import random
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints, inline_kernel, kernel
from metric_broker.model import limits
from metric_broker.model.dtypes import get_y_kind
from metric_broker.model.errors import LimitError
from metric_broker.query.operators.buckets import BucketSummarizer, convert_to_floats, count_cells
from metric_broker.store.batch import PointBatch


class _Runs(NamedTuple):
    """A batch's values by cell: `cells[i]` has the values `offsets[i]:offsets[i + 1]`, at least one."""

    cells: Ints
    offsets: Ints
    values: Floats

    @classmethod
    def from_batch(cls, batch: PointBatch, edges: Ints) -> _Runs:
        summarizer = BucketSummarizer(edges, min(len(batch.x), count_cells(len(batch.addresses), edges)))
        summarizer.add_batch(batch)
        kinds = get_y_kind(batch.addresses).astype(np.int8).repeat(np.diff(batch.offsets))
        offsets = np.append(0, summarizer.summaries["count"].cumsum())
        return cls(summarizer.cells, offsets, convert_to_floats(batch.y, kinds))


class StandardDeviation:
    """Computes the population standard deviation of each cell into `values`."""

    def __init__(self, series_count: int, edges: Ints) -> None:
        self._edges = edges
        self.values = np.full(count_cells(series_count, edges), np.nan)
        self._last_cell, self._last_count, self._last_mean = -1, 0, 0.0

    def add_batch(self, batch: PointBatch) -> None:
        cells, offsets, values = _Runs.from_batch(batch, self._edges)
        if not len(cells):
            return
        starts, counts = offsets[:-1], np.diff(offsets)
        # Scaled by a power of two, so that squares stay finite; shifted, so that a constant gives exactly 0.
        scales = np.ldexp(1.0, -np.frexp(np.maximum.reduceat(np.abs(values), starts))[1].clip(-1000, 1000))
        values *= scales.repeat(counts)
        origins = values[starts]
        values -= origins.repeat(counts)
        shifts = np.add.reduceat(values, starts) / counts
        values -= shifts.repeat(counts)
        deviations = np.sqrt(np.add.reduceat(values * values, starts) / counts) / scales
        means = (origins + shifts) / scales
        if cells[0] == self._last_cell:
            # Chan's formula for two parts, on standard deviations instead of variances, which could overflow.
            weight = counts[0] / (counts[0] + self._last_count)
            half_difference = means[0] / 2 - self._last_mean / 2
            within = np.hypot(deviations[0] * weight**0.5, self.values[cells[0]] * (1 - weight) ** 0.5)
            deviations[0] = np.hypot(within, half_difference * (2 * (weight * (1 - weight)) ** 0.5))
            means[0] = self._last_mean + half_difference * weight + half_difference * weight
            counts[0] += self._last_count
        self.values[cells] = deviations
        self._last_cell, self._last_count, self._last_mean = cells[-1], counts[-1], means[-1]


class Percentiles:
    """Computes percentiles of each cell into `values`, by NumPy's default method."""

    def __init__(
        self, series_count: int, edges: Ints, percents: Iterable[int], check_cancelled: Callable[[], None]
    ) -> None:
        self._edges, self._check_cancelled = edges, check_cancelled
        self.values = {percent: np.full(count_cells(series_count, edges), np.nan) for percent in percents}
        self._open_cell = -1
        self._open_parts: list[Floats] = []
        """The values so far of `_open_cell`, which the next batch may continue."""

    def add_batch(self, batch: PointBatch) -> None:
        cells, offsets, values = _Runs.from_batch(batch, self._edges)
        if len(cells) and cells[0] == self._open_cell:
            self._open_parts.append(values[: offsets[1]])
            cells, offsets = cells[1:], offsets[1:]
            if sum(map(len, self._open_parts)) > limits.PERCENTILE_POINTS:
                raise LimitError(
                    f"A bucket has too many points for a percentile (percentile_points={limits.PERCENTILE_POINTS}): "
                    "shorten every, or narrow the range"
                )
        if self._open_parts and (len(cells) or not batch.is_partial):
            joined, self._open_parts = np.concatenate(self._open_parts), []
            self._compute(_Runs(np.array([self._open_cell]), np.array([0, len(joined)]), joined))
        if batch.is_partial and len(cells):
            self._open_cell, self._open_parts = cells[-1], [values[offsets[-2] :]]
            cells = cells[:-1]
        self._compute(_Runs(cells, offsets, values))

    def _compute(self, runs: _Runs) -> None:
        for percent, output in self.values.items():
            self._check_cancelled()
            _select_quantiles(*runs, percent / 100, random.getrandbits(63), output)


@inline_kernel
def _partition(values: Floats, low: int, high: int, target: int, seed: int) -> None:
    """Quickselect: put at `target` the value that sorting `low` to `high` would, with no smaller one after it."""
    while low < high:
        seed = seed * 6364136223846793005 + 1442695040888963407
        pivot, left, right = values[low + ((seed >> 32 & 0x7FFFFFFF) * (high - low + 1) >> 31)], low, high
        while left <= right:
            while values[np.uint64(left)] < pivot:
                left += 1
            while values[np.uint64(right)] > pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        if right < target:
            low = left
        if target < left:
            high = right


@kernel
def _select_quantiles(cells: Ints, offsets: Ints, values: Floats, quantile: float, seed: int, output: Floats) -> None:
    """Reorders `values` within each run."""
    for run, cell in enumerate(cells):
        first, last = offsets[run], offsets[run + 1] - 1
        position = (last - first) * quantile
        row, fraction = first + int(position), position - int(position)
        _partition(values, first, last, row, seed)
        lower = output[cell] = values[row]
        if fraction:
            upper = values[last]
            for later_row in range(row + 1, last):
                upper = min(upper, values[np.uint64(later_row)])
            difference = upper - lower
            if difference == np.inf:
                output[cell] = lower * (1 - fraction) + upper * fraction
            else:
                output[cell] = lower + difference * fraction if fraction < 0.5 else upper - difference * (1 - fraction)
