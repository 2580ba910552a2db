"""Estimates the value of each series at given x, for `at`, `resample` and `delta`."""

from typing import NamedTuple, get_args

import numpy as np

from metric_broker.kernels.decorators import Bools, Ints, inline_kernel, kernel
from metric_broker.kernels.search import search_right
from metric_broker.model.dtypes import DISCRETE, get_y_kind
from metric_broker.model.numbers import MAX, cast_to_bits, cast_to_float, convert_to_float, toggle_sort_key
from metric_broker.query.context import QueryContext
from metric_broker.query.result import ValueColumn
from metric_broker.store.batch import PointBatch
from metric_broker.store.metadata.documents import Interpolation
from metric_broker.store.points import Points, concatenate_points
from metric_broker.store.summary import Summaries

METHODS: dict[str, int] = {name: code for code, name in enumerate(get_args(Interpolation))}
PREVIOUS, NEXT, NEAREST, LINEAR, SPLINE = (
    METHODS[name] for name in ("previous", "next", "nearest", "linear", "spline")
)


class InterpolationOptions(NamedTuple):
    """How the points of each selected series are joined."""

    methods: Ints
    max_gaps: Ints
    """As `measure_distance` returns them. `MAX` where there is none."""
    is_time: bool

    def slice_for(self, batch: PointBatch) -> InterpolationOptions:
        series = slice(batch.start_index, batch.start_index + len(batch.addresses))
        return InterpolationOptions(self.methods[series], self.max_gaps[series], self.is_time)


class Estimates(NamedTuple):
    column: ValueColumn
    """One value for each target of each series."""
    first_points: Points
    """The first point read of each series, which is its first if it lies after the first target. Else x is `MAX`."""


def estimate_values(context: QueryContext, addresses: Ints, targets: Ints, options: InterpolationOptions) -> Estimates:
    """Return estimates at `targets`, which may be in any order."""
    order = targets.argsort(kind="stable")
    targets, value_count = targets[order], len(addresses) * len(targets)
    values, is_valid = np.zeros(value_count, np.int64), np.zeros(value_count, np.bool_)
    first_points = Points(np.full(len(addresses), MAX), np.zeros(len(addresses), np.int64))
    has_spline = SPLINE in options.methods.tolist()
    hints = {
        "edge_neighbors": has_spline,
        "before": 1 + has_spline,
        "after": 1 + has_spline,
        "skips_between_edges": True,
    }
    parts: list[Points] = []
    # A summary that none of these edges cuts lies wholly on one side of each target.
    edges = np.minimum(targets, MAX - 1) + 1 if len(targets) > 1 else None
    for batch in context.read(addresses, targets.item(0), targets.item(-1), edges=edges, **hints):
        offsets, points = batch.offsets, Points(batch.x, batch.y)
        if batch.is_partial or parts or len(batch.summaries):
            offsets, points = _extract_neighbors(batch, targets)
        if batch.is_partial or parts:
            parts.append(points)
            if batch.is_partial:
                continue
            points, parts = concatenate_points(parts), []
            offsets = np.array([0, len(points.x)])
        series = (batch.start_index, get_y_kind(batch.addresses), offsets, *points)
        _interpolate(*series, *options.slice_for(batch), targets, order, values, is_valid, *first_points)
    return Estimates(ValueColumn(values, is_valid, is_estimate=True), first_points)


def _extract_neighbors(batch: PointBatch, targets: Ints) -> tuple[Ints, Points]:
    """Return a few points of each series, among them the two on each side of each target."""
    capacity = min(len(batch.x), 4 * (len(batch.addresses) * (len(targets) + 1) + len(batch.summaries)))
    x, y = np.empty((2, capacity + 2 * len(batch.summaries)), np.int64)
    offsets = np.zeros(len(batch.offsets), np.int64)
    _copy_neighbors(batch.offsets, batch.x, batch.y, batch.summary_offsets, batch.summaries, targets, offsets, x, y)
    return offsets, Points(x[: offsets[-1]].copy(), y[: offsets[-1]].copy())


@kernel
def _copy_neighbors(
    offsets: Ints,
    x: Ints,
    y: Ints,
    summary_offsets: Ints,
    summaries: Summaries,
    targets: Ints,
    output_offsets: Ints,
    output_x: Ints,
    output_y: Ints,
) -> None:
    """Copy the two points on each side of each target and at both ends, and the first and last of each summary."""
    count = 0
    for series in range(len(offsets) - 1):
        row, target, page_stop = offsets[series], 0, summary_offsets[series + 1]
        for page in range(summary_offsets[series], page_stop + 1):
            page_x = summaries[page]["first_x"] if page < page_stop else MAX
            center, stop = row, search_right(x, page_x, row, offsets[series + 1])
            while row < stop:
                for source in range(max(row, center - 2), min(center + 2, stop)):
                    output_x[count], output_y[count], count = x[source], y[source], count + 1
                row = min(center + 2, stop)
                if row < stop:
                    target = search_right(targets, x[center] - 1, target, len(targets))
                    center = search_right(x, targets[target], center, stop) if target < len(targets) else stop
            if page < page_stop:
                summary = summaries[page]
                output_x[count], output_y[count] = summary["first_x"], summary["first_y"]
                count += summary["count"] > 1
                output_x[count], output_y[count], count = summary["last_x"], summary["last_y"], count + 1
        output_offsets[series + 1] = count


@inline_kernel
def compute_x_difference(end: int, start: int, is_time: bool) -> float:
    """Times are subtracted as integers: as doubles, they would lose their nanoseconds."""
    return (
        float(end - start) if is_time else cast_to_float(toggle_sort_key(end)) - cast_to_float(toggle_sort_key(start))
    )


@inline_kernel
def measure_distance(start: int, end: int, is_time: bool) -> int:
    """Return an exact integer that is ordered like the distance: nanoseconds, or the bits of a double."""
    return end - start if is_time else cast_to_bits(compute_x_difference(end, start, False))


@inline_kernel
def _compute_slope(
    rise: float, gap: float, near_rise: float, near_gap: float, far_rise: float, far_gap: float
) -> float:
    """Return Fritsch and Butland's slope at one end of a segment, as a multiple from 0 to 3 of the segment's own.

    `near` is the segment beyond that end, and `far` the one beyond the other end. A gap of 0 means that there is none.
    """
    if near_gap > 0:
        ratio, weight = near_rise / rise * (gap / near_gap), (2 * gap + near_gap) / (3 * (gap + near_gap))
        return 1 / (weight / ratio + 1 - weight) if ratio > 0 else 0.0
    if far_gap > 0:
        slope = (2 * gap + far_gap - gap * (far_rise / rise * (gap / far_gap))) / (gap + far_gap)
        return min(slope, 3.0) if slope > 0 else 0.0
    return 1.0


@inline_kernel
def _interpolate_segment(
    x: Ints, y: Ints, left: int, outer_left: int, outer_right: int, kind: int, is_time: bool, target: int
) -> float:
    """Return the monotone cubic between the points `left` and `left + 1`. With no outer points it is their line."""
    y0, y1 = convert_to_float(y[outer_left], kind), convert_to_float(y[left], kind)
    y2, y3 = convert_to_float(y[left + 1], kind), convert_to_float(y[outer_right], kind)
    gap = compute_x_difference(x[left + 1], x[left], is_time)
    fraction = compute_x_difference(target, x[left], is_time) / gap
    # Near the largest double, differences could overflow.
    scale = 1 / 16 if max(abs(y0), abs(y1), abs(y2), abs(y3)) > 2.0**1000 else 1.0
    rise = y2 * scale - y1 * scale
    if outer_right - outer_left > 1 and rise:
        left_rise, left_gap = y1 * scale - y0 * scale, compute_x_difference(x[left], x[outer_left], is_time)
        right_rise, right_gap = y3 * scale - y2 * scale, compute_x_difference(x[outer_right], x[left + 1], is_time)
        start_slope = _compute_slope(rise, gap, left_rise, left_gap, right_rise, right_gap)
        end_slope = _compute_slope(rise, gap, right_rise, right_gap, left_rise, left_gap)
        rest = 1 - fraction
        fraction *= fraction * (3 - 2 * fraction) + rest * (rest * start_slope - fraction * end_slope)
    return min(max((y1 * scale + rise * fraction) / scale, min(y1, y2)), max(y1, y2))


@kernel
def _interpolate(
    start_index: int,
    kinds: Ints,
    offsets: Ints,
    x: Ints,
    y: Ints,
    methods: Ints,
    max_gaps: Ints,
    is_time: bool,
    targets: Ints,
    order: Ints,
    values: Ints,
    is_valid: Bools,
    first_x: Ints,
    first_y: Ints,
) -> None:
    for series, kind in enumerate(kinds):
        start, stop, method = offsets[series], offsets[series + 1], methods[series]
        if start < stop:
            first_x[start_index + series], first_y[start_index + series] = x[start], y[start]
        row = start
        for index, target in enumerate(targets):
            row = search_right(x, target, row, stop)
            if row == start:
                continue
            left, output = row - 1, (start_index + series) * len(targets) + order[index]
            is_between = x[left] < target and row < stop
            is_valid[output] = measure_distance(x[left], x[row] if is_between else target, is_time) <= max_gaps[series]
            if is_between and method >= LINEAR:
                reach = int(method == SPLINE)
                outer_left, outer_right = max(left - reach, start), min(row + reach, stop - 1)
                estimate = _interpolate_segment(x, y, left, outer_left, outer_right, kind, is_time, target)
                values[output] = cast_to_bits(estimate)
                continue
            takes_next = is_between and method == NEXT
            if is_between and method == NEAREST:
                takes_next = measure_distance(target, x[row], is_time) < measure_distance(x[left], target, is_time)
            chosen = y[left + takes_next]
            values[output] = chosen if kind == DISCRETE else cast_to_bits(convert_to_float(chosen, kind))
