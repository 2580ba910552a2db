"""The functions of the curve through a series' points: `integral`, `time_weighted_mean` and `durations`.

Their batches must include the point on each side of the range.
"""

from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints, inline_kernel, kernel
from metric_broker.kernels.search import search_right
from metric_broker.model import limits
from metric_broker.model.dtypes import FLOAT, get_y_kind
from metric_broker.model.errors import LimitError
from metric_broker.model.numbers import (
    MIN,
    cast_to_bits,
    cast_to_float,
    convert_to_float,
    decode_float_x,
    toggle_sort_key,
)
from metric_broker.model.times import SECOND
from metric_broker.query.operators.interpolation import (
    LINEAR,
    NEAREST,
    PREVIOUS,
    InterpolationOptions,
    compute_x_difference,
    measure_distance,
)
from metric_broker.query.operators.linking import BatchLinker
from metric_broker.query.result import DurationColumn
from metric_broker.store.batch import PointBatch

_STATE_KIND = -1
"""In place of a y kind: values are states, and stay as they are."""
_NEVER_JOINED = -1
"""A `max_gap` with which a series has no curve."""


class _Segments(NamedTuple):
    """Straight or constant parts of curves, each within one bucket."""

    rows: Ints
    """Rows of the result: one for each bucket of each series."""
    values: Ints
    """States, or the bits of mean values."""
    lengths: Floats


class _CurveSplitter:
    def __init__(self, kinds: Ints, edges: Ints, options: InterpolationOptions, now: int) -> None:
        self._kinds, self._edges, self._options, self._now = kinds, edges, options, now
        self._linker = BatchLinker()

    def split_batch(self, batch: PointBatch) -> _Segments:
        batch, options = self._linker.prepend_last_point(batch), self._options.slice_for(batch)
        capacity = 2 * (len(batch.x) + len(batch.addresses) * len(self._edges))
        segments = _Segments(np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity))
        kinds = self._kinds[batch.start_index : batch.start_index + len(batch.addresses)]
        hold_until = self._now if options.is_time and not batch.is_partial else MIN
        series = (batch.start_index, kinds, batch.offsets, batch.x, batch.y)
        count = _split_segments(*series, *options, hold_until, self._edges, *segments)
        return _Segments(segments.rows[:count], segments.values[:count], segments.lengths[:count])


class Integral:
    def __init__(self, addresses: Ints, edges: Ints, options: InterpolationOptions, now: int) -> None:
        self._splitter = _CurveSplitter(get_y_kind(addresses), edges, options, now)
        self._unit = SECOND if options.is_time else 1
        widths = np.diff(edges) if options.is_time else np.diff(decode_float_x(edges).clip(-1e39, 1e39))
        # Areas are divided by a power of two near the bucket's width: that is exact, and keeps the mean finite.
        self._scales = np.tile(np.ldexp(1.0, -np.frexp(widths)[1].clip(-900, None)), len(addresses))
        self._areas, self._covered_lengths = np.zeros((2, len(self._scales)))
        self._minimums, self._maximums = np.full(len(self._scales), np.inf), np.full(len(self._scales), -np.inf)

    def add_batch(self, batch: PointBatch) -> None:
        totals = (self._areas, self._covered_lengths, self._minimums, self._maximums)
        _add_areas(*self._splitter.split_batch(batch), self._scales, *totals)

    def compute_integrals(self) -> Floats:
        return np.where(self._covered_lengths > 0, self._areas / self._unit / self._scales, np.nan)

    def compute_means(self) -> Floats:
        """Clamped, so that rounding doesn't change the mean of a constant."""
        means = (self._areas / (self._covered_lengths * self._scales)).clip(self._minimums, self._maximums)
        return np.where(self._covered_lengths > 0, means, np.nan)


class Durations:
    def __init__(self, addresses: Ints, edges: Ints, options: InterpolationOptions, now: int) -> None:
        # No state lies between two integers, so an integer Tag's line becomes steps.
        methods = np.where(options.methods >= LINEAR, PREVIOUS, options.methods)
        max_gaps = np.where(get_y_kind(addresses) == FLOAT, _NEVER_JOINED, options.max_gaps)
        options = InterpolationOptions(methods, max_gaps, options.is_time)
        self._splitter = _CurveSplitter(np.full(len(addresses), _STATE_KIND), edges, options, now)
        self._row_count, self._unit = len(addresses) * (len(edges) - 1), SECOND if options.is_time else 1
        self._parts = [_Segments(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
        self._entry_count = self._merged_count = 0

    def add_batch(self, batch: PointBatch) -> None:
        self._parts.append(_Segments(*aggregate_by_state(*self._splitter.split_batch(batch))))
        self._entry_count += len(self._parts[-1].rows)
        # A state may recur in many batches, so the count is an upper bound until the parts are merged.
        if self._entry_count - self._merged_count > limits.VALUES_PER_ANSWER:
            self._merge_parts()

    def _merge_parts(self) -> _Segments:
        merged = _Segments(*aggregate_by_state(*map(np.concatenate, zip(*self._parts, strict=True))))
        self._parts, self._entry_count, self._merged_count = [merged], len(merged.rows), len(merged.rows)
        if len(merged.rows) > limits.VALUES_PER_ANSWER:
            raise LimitError(
                f"durations has over {limits.VALUES_PER_ANSWER:,} states: narrow the range, or select fewer series"
            )
        return merged

    def build_column(self) -> DurationColumn:
        rows, states, lengths = self._merge_parts()
        return DurationColumn(rows.searchsorted(np.arange(self._row_count + 1)), states, lengths / self._unit)


def aggregate_by_state(rows: Ints, states: Ints, lengths: Floats) -> tuple[Ints, Ints, Floats]:
    """Return the distinct pairs of row and state in sorted order, with the sum of each pair's lengths."""
    order = np.lexsort((states, rows))
    rows, states, is_first = rows[order], states[order], np.ones(len(rows), np.bool_)
    is_first[1:] = (rows[1:] != rows[:-1]) | (states[1:] != states[:-1])
    return rows[is_first], states[is_first], np.add.reduceat(lengths[order], is_first.nonzero()[0])


@inline_kernel
def _measure_to_midpoint(x: int, start: int, end: int, is_time: bool) -> float:
    """Return the signed distance from `x` to halfway between `start` and `end`."""
    if is_time:
        return ((end - x) - (x - start)) / 2
    midpoint = (cast_to_float(toggle_sort_key(start)) + cast_to_float(toggle_sort_key(end))) / 2
    return midpoint - cast_to_float(toggle_sort_key(x))


@inline_kernel
def _interpolate_line(start_y: float, end_y: float, elapsed: float, gap: float) -> float:
    # The first form keeps round numbers round; the second can't overflow.
    value = start_y + (end_y - start_y) * elapsed / gap
    return value if np.isfinite(value) else start_y * (1 - elapsed / gap) + end_y * (elapsed / gap)


@kernel
def _split_segments(
    start_index: int,
    kinds: Ints,
    offsets: Ints,
    x: Ints,
    y: Ints,
    methods: Ints,
    max_gaps: Ints,
    is_time: bool,
    hold_until: int,
    edges: Ints,
    rows: Ints,
    values: Ints,
    lengths: Floats,
) -> int:
    """Return the number of segments. With `PREVIOUS`, each series' last value holds until `hold_until`."""
    count, bucket_count = 0, len(edges) - 1
    for series, kind in enumerate(kinds):
        first, last, method, max_gap = offsets[series], offsets[series + 1] - 1, methods[series], max_gaps[series]
        bucket = 0
        for left in range(first, last + (method == PREVIOUS)):
            x0, y0, x1, y1 = x[left], y[left], x[min(left + 1, last)], y[min(left + 1, last)]
            if left == last and hold_until > x0:
                x1 = x0 + min(hold_until - x0, max_gap)
            if x1 <= x0 or measure_distance(x0, x1, is_time) > max_gap:
                continue
            bucket = search_right(edges, x0, bucket + 1, len(edges)) - 1
            while bucket < bucket_count and edges[bucket] < x1:
                start, end = max(x0, edges[bucket]), min(x1, edges[bucket + 1])
                length = compute_x_difference(end, start, is_time)
                value0 = y0 if kind == _STATE_KIND else cast_to_bits(convert_to_float(y0, kind))
                value1 = y1 if kind == _STATE_KIND else cast_to_bits(convert_to_float(y1, kind))
                length0, length1 = (length, 0.0) if method == PREVIOUS else (0.0, length)
                if method == NEAREST:
                    length0 = min(_measure_to_midpoint(start, x0, x1, is_time), length)
                    length1 = min(-_measure_to_midpoint(end, x0, x1, is_time), length)
                elif method >= LINEAR:
                    elapsed, gap = (
                        compute_x_difference(start, x0, is_time) + length / 2,
                        compute_x_difference(x1, x0, is_time),
                    )
                    value1 = cast_to_bits(_interpolate_line(cast_to_float(value0), cast_to_float(value1), elapsed, gap))
                row = (start_index + series) * bucket_count + bucket
                for value, part_length in ((value0, length0), (value1, length1)):
                    if part_length > 0 and count and rows[count - 1] == row and values[count - 1] == value:
                        lengths[count - 1] += part_length
                    elif part_length > 0:
                        rows[count], values[count], lengths[count], count = row, value, part_length, count + 1
                if edges[bucket + 1] > x1:
                    break
                bucket += 1
    return count


@kernel
def _add_areas(
    rows: Ints,
    values: Ints,
    lengths: Floats,
    scales: Floats,
    areas: Floats,
    covered_lengths: Floats,
    minimums: Floats,
    maximums: Floats,
) -> None:
    for segment, row in enumerate(rows):
        mean = cast_to_float(values[segment])
        areas[row] += mean * (lengths[segment] * scales[row])
        covered_lengths[row] += lengths[segment]
        minimums[row], maximums[row] = min(minimums[row], mean), max(maximums[row], mean)
