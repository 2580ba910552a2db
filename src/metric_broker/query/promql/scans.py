"""Evaluates selectors and range functions on stored series, one batch of the reader at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.query.context import QueryContext
from metric_broker.query.promql import reductions
from metric_broker.query.promql.budget import SampleBudget
from metric_broker.query.promql.range_functions import Samples, Windows, apply_range_function
from metric_broker.query.promql.reductions import Slices, count_samples_until, locate_windows, reduce_slices
from metric_broker.query.promql.source import convert_series_to_floats
from metric_broker.query.promql.vector import Mask
from metric_broker.store.batch import PointBatch

_SUMMARIZED_FUNCTIONS: dict[str, tuple[int, np.ufunc, str] | None] = {
    "sum_over_time": (reductions.SUM, np.add, "sum"),
    "avg_over_time": (reductions.SUM, np.add, "sum"),
    "min_over_time": (reductions.MIN, np.fmin, "min_y"),
    "max_over_time": (reductions.MAX, np.fmax, "max_y"),
    "count_over_time": None,
    "present_over_time": None,
}
"""The reduction, how two partial results combine, and the summary's field; None where the count is enough."""

_MIN_POINTS_SKIPPED_PER_READ = 30_000
"""About the number of points that can be decoded in the fixed time of one more read."""
_POINTS_DECODED_PER_SERIES = 500
"""About what a read decodes of each series, however short its range."""
_MAX_WINDOW_OVERLAP = 8
"""Where each point lies in more windows than this, the points between two edges are reduced once, first."""


class SeriesScanner:
    """Results are matrices of series by steps: the values, and where there are any."""

    def __init__(self, context: QueryContext, budget: SampleBudget) -> None:
        self._context, self._budget = context, budget

    def read_samples(self, addresses: Ints, start: int, end: int) -> Samples:
        """Return all points after `start`, up to and including `end`."""
        counts = np.zeros(len(addresses), np.int64)
        x_parts, y_parts, point_count = [np.zeros(0, np.int64)], [np.zeros(0)], 0
        for batch, rows, samples in self._read_batches(addresses, start, end):
            self._budget.check_held(point_count := point_count + len(batch.x))
            counts[rows] += np.diff(batch.offsets)
            x_parts.append(samples.x)
            y_parts.append(samples.y)
        return Samples(np.append(0, counts.cumsum()), np.concatenate(x_parts), np.concatenate(y_parts))

    def find_last_samples(self, addresses: Ints, ends: Ints, lookbacks: Ints | int) -> tuple[Ints, Floats, Mask]:
        """Return each series' last x and y up to each of `ends`, and whether that is within the series' lookback."""
        last_x, last_y = np.full((len(addresses), len(ends)), -1), np.zeros((len(addresses), len(ends)))
        for steps in self._plan_reads(addresses, ends, ends):
            step_ends = ends[steps]
            hints: dict[str, Any] = {"edges": step_ends + 1} if len(step_ends) > 1 else {}
            for batch, rows, points in self._read_batches(addresses, step_ends[0], step_ends[-1], before=1, **hints):
                for samples in (points, _convert_summaries(batch, "last_y")):
                    if len(samples.x):
                        indexes = count_samples_until(samples.offsets, samples.x, step_ends) - 1
                        x = samples.x.take(indexes, mode="clip")
                        is_later = (indexes >= samples.offsets[:-1, None]) & (x > last_x[rows, steps])
                        np.copyto(last_x[rows, steps], x, where=is_later)
                        np.copyto(last_y[rows, steps], samples.y.take(indexes, mode="clip"), where=is_later)
        return last_x, last_y, (last_x >= 0) & (ends - last_x < np.reshape(lookbacks, (-1, 1)))

    def apply_function(self, name: str, addresses: Ints, windows: Windows) -> tuple[Floats, Mask]:
        shape = len(addresses), len(windows.ends)
        values, is_present = np.zeros(shape), np.zeros(shape, np.bool_)
        scan = self._scan_summaries if name in _SUMMARIZED_FUNCTIONS else self._scan_points
        for steps in self._plan_reads(addresses, windows.starts, windows.ends):
            scan(name, addresses, windows.slice_steps(steps), values[:, steps], is_present[:, steps])
        if name in ("sum_over_time", "avg_over_time") and not np.isfinite(values[is_present]).all():
            # A partial sum overflowed. The points themselves may still have a finite sum, and have a finite mean.
            rows = (is_present & ~np.isfinite(values)).any(axis=1).nonzero()[0]
            exact_values = values[rows]
            self._scan_points(name, addresses[rows], windows, exact_values, is_present[rows])
            values[rows] = exact_values
        return values, is_present

    def _plan_reads(self, addresses: Ints, starts: Ints, ends: Ints) -> list[slice]:
        """Return the steps of each read: one read for each step where the gaps between windows hold many points."""
        if len(ends) > 1 and starts[1] > ends[0]:
            first_x, last_x = int(starts[0]), int(ends[-1])
            point_count = self._context.domain_store.reader.estimate_point_count(addresses, first_x, last_x)
            skipped_count = point_count * (int(starts[1]) - int(ends[0])) / (last_x - first_x)
            if skipped_count > _MIN_POINTS_SKIPPED_PER_READ + _POINTS_DECODED_PER_SERIES * len(addresses):
                return [slice(step, step + 1) for step in range(len(ends))]
        return [slice(None)]

    def _read_batches(
        self, addresses: Ints, start: Any, end: Any, **hints: Any
    ) -> Iterator[tuple[PointBatch, slice, Samples]]:
        """Yield each batch of the range (start, end], with its rows among `addresses` and its points as doubles."""
        for batch in self._context.read(addresses, int(start) + 1, int(end), **hints):
            self._budget.add_touched(len(batch.x) + len(batch.summaries))
            rows = slice(batch.start_index, batch.start_index + len(batch.addresses))
            y = convert_series_to_floats(batch.addresses, batch.offsets, batch.y)
            yield batch, rows, Samples(batch.offsets, batch.x, y)

    def _scan_points(self, name: str, addresses: Ints, windows: Windows, values: Floats, is_present: Mask) -> None:
        """Fill `values` and `is_present`. Of a series that spans batches, only its unfinished windows are held."""
        held: list[Samples] = []
        first_step = 0
        for batch, rows, samples in self._read_batches(addresses, windows.starts[0], windows.ends[-1]):
            stop_step = len(windows.ends)
            if batch.is_partial:
                stop_step = int(windows.ends.searchsorted(batch.last_x, "right"))
            if batch.is_partial or held:
                held.append(samples)
                self._budget.check_held(sum(len(part.x) for part in held))
                if stop_step == first_step and batch.is_partial:
                    continue
                samples = _build_series(*map(np.concatenate, list(zip(*held, strict=True))[1:]))
            steps = slice(first_step, stop_step)
            results = apply_range_function(name, samples, windows.slice_steps(steps), self._budget)
            values[rows, steps], is_present[rows, steps] = results
            held, first_step = [], 0
            if batch.is_partial:
                first_step = stop_step
                first_needed = samples.x.searchsorted(windows.starts[min(stop_step, len(windows.ends) - 1)], "right")
                held = [_build_series(samples.x[first_needed:], samples.y[first_needed:])]

    def _scan_summaries(self, name: str, addresses: Ints, windows: Windows, values: Floats, is_present: Mask) -> None:
        """Fill `values` and `is_present` by combining partial results, from points and from summaries alike."""
        bounds = np.union1d(windows.starts, windows.ends)
        counts, statistic = np.zeros(values.shape), _SUMMARIZED_FUNCTIONS[name]
        if statistic and statistic[1] is not np.add:
            values[:] = np.nan
        for batch, rows, points in self._read_batches(addresses, bounds[0], bounds[-1], edges=bounds + 1):
            slices = locate_windows(*points, windows.starts, windows.ends)
            counts[rows] += slices.count_samples()
            parts = [(points, slices)]
            if len(batch.summaries):
                summaries = _convert_summaries(batch, statistic[2] if statistic else "sum")
                slices = locate_windows(*summaries, windows.starts, windows.ends)
                totals = np.append(0, batch.summaries["count"].cumsum())
                counts[rows] += totals[slices.highs] - totals[slices.lows]
                parts.append((summaries, slices))
            if statistic:
                for samples, slices in parts:
                    results = self._reduce_windows(statistic[0], samples, slices, windows, bounds)
                    statistic[1](values[rows], results, out=values[rows])
        is_present[:] = counts > 0
        if name == "avg_over_time":
            values /= counts
        elif not statistic:
            values[:] = counts if name == "count_over_time" else 1.0

    def _reduce_windows(
        self, reduction: int, samples: Samples, slices: Slices, windows: Windows, bounds: Ints
    ) -> Floats:
        """Reduce each window by a sum, minimum or maximum. `bounds` are the windows' starts and ends, sorted."""
        series_count = len(slices.lows)
        visit_count = slices.count_samples().sum()
        if visit_count > _MAX_WINDOW_OVERLAP * len(samples.x) and len(samples.x) > series_count * len(bounds):
            buckets = reduce_slices(reduction, locate_windows(*samples, bounds[:-1], bounds[1:]), self._budget)
            row_starts = np.arange(series_count)[:, None] * (len(bounds) - 1)
            lows, highs = (row_starts + bounds.searchsorted(times) for times in (windows.starts, windows.ends))
            slices = Slices(buckets.ravel(), lows, np.where(slices.count_samples() > 0, highs, lows))
        return reduce_slices(reduction, slices, self._budget)


def _build_series(x: Ints, y: Floats) -> Samples:
    return Samples(np.array([0, len(x)]), x, y)


def _convert_summaries(batch: PointBatch, field: str) -> Samples:
    """Return each summary as one sample at its last x. No edge cuts it, so no window holds only a part of it."""
    y: Any = batch.summaries[field].copy()
    if field != "sum" and len(y):
        y = convert_series_to_floats(batch.addresses, batch.summary_offsets, y)
    return Samples(batch.summary_offsets, batch.summaries["last_x"].copy(), y)
