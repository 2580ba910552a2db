"""Summarizes the points of each series by bucket, for `aggregate` and `plot`.

A cell is one bucket of one series. Each series has `len(edges) + 1` cells: one for the points before the first edge,
one for each bucket, and one for the points from the last edge on.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, Record, inline_kernel, kernel
from metric_broker.kernels.search import search_right
from metric_broker.model import limits
from metric_broker.model.dtypes import FLOAT, SIGNED, get_y_kind
from metric_broker.model.numbers import MAX, compute_rank, convert_to_float
from metric_broker.query.context import QueryContext
from metric_broker.store.batch import PointBatch
from metric_broker.store.summary import SUMMARY, Summaries


class CapacityExceededError(Exception):
    """There are more cells with points, or more points to plot, than allowed."""


class BucketSummarizer:
    """Collects one summary for each cell that has points, in cell order."""

    def __init__(self, edges: Ints, capacity: int, sum_scale: float = 1.0) -> None:
        """`sum_scale` multiplies each point before it is added. It needs batches without summaries."""
        self._edges, self._sum_scale, self._count = edges, sum_scale, 0
        # The kernel builds each part in the element after the last.
        self._cells, self._summaries = np.empty(capacity + 1, np.int64), np.empty(capacity + 1, SUMMARY)

    @property
    def cells(self) -> Ints:
        return self._cells[: self._count]

    @property
    def summaries(self) -> Summaries:
        return self._summaries[: self._count]

    def add_batch(self, batch: PointBatch) -> None:
        self._count = _summarize_cells(
            batch.start_index,
            get_y_kind(batch.addresses),
            batch.offsets,
            batch.x,
            batch.y,
            batch.summary_offsets,
            batch.summaries,
            self._edges,
            self._sum_scale,
            self._cells,
            self._summaries,
            self._count,
        )
        if self._count == len(self._cells):
            raise CapacityExceededError


def count_cells(series_count: int, edges: Ints) -> int:
    return series_count * (len(edges) + 1)


def drop_outer_cells(values: NDArray[Any], edges: Ints) -> NDArray[Any]:
    """Turn one value for each cell into one for each bucket of each series."""
    return values.reshape(-1, len(edges) + 1)[:, 1:-1].ravel()


def convert_to_floats(y: Ints, kinds: NDArray[np.integer[Any]]) -> NDArray[np.float64]:
    """Return a new array of the values of `y`, each of which has the y kind at its index in `kinds`."""
    values = y.view(np.float64).copy()
    if (kinds != FLOAT).any():
        np.copyto(values, y.view(np.uint64), where=kinds < SIGNED)
        np.copyto(values, y, where=kinds == SIGNED)
    return values


def read_plot_points(context: QueryContext, addresses: Ints, edges: Ints) -> tuple[Ints, Ints, Ints]:
    """Return offsets, x and y of each cell's first, minimum, maximum and last point, in x order and without repeats.

    Raises:
        CapacityExceededError: those are more points than a result may have.
    """
    summarizer = BucketSummarizer(edges, min(count_cells(len(addresses), edges), limits.VALUES_PER_ANSWER))
    for batch in context.read(addresses, edges.item(0), edges.item(-1) - 1, edges=edges, before=1, after=1):
        summarizer.add_batch(batch)
    x, y = np.empty((2, 4 * len(summarizer.cells)), np.int64)
    offsets = np.zeros(len(addresses) + 1, np.int64)
    point_count = _extract_points(summarizer.cells, summarizer.summaries.view(np.int64), len(edges) + 1, offsets, x, y)
    if point_count > limits.VALUES_PER_ANSWER:
        raise CapacityExceededError
    return np.maximum.accumulate(offsets), x[:point_count], y[:point_count]


@inline_kernel
def _summarize_points(
    x: Ints, y: Ints, start: int, stop: int, last_x: int, kind: int, sum_scale: float, summary: Record
) -> int:
    """Summarize the points from `start` whose x is at most `last_x`. Return the row after them."""
    row = min_row = max_row = start
    min_rank = max_rank = compute_rank(y[start], kind)
    total = 0.0
    while row < stop and x[np.uint64(row)] <= last_x:
        value = y[np.uint64(row)]
        rank = compute_rank(value, kind)
        min_row, min_rank = row if rank < min_rank else min_row, min(rank, min_rank)
        max_row, max_rank = row if rank > max_rank else max_row, max(rank, max_rank)
        total += convert_to_float(value, kind) * sum_scale
        row += 1
    summary["first_x"], summary["first_y"] = x[start], y[start]
    summary["min_x"], summary["min_y"] = x[min_row], y[min_row]
    summary["max_x"], summary["max_y"] = x[max_row], y[max_row]
    summary["last_x"], summary["last_y"] = x[row - 1], y[row - 1]
    summary["sum"], summary["count"] = total, row - start
    return row


@inline_kernel
def _append_summary(earlier: Record, later: Record, kind: int) -> None:
    if compute_rank(later["min_y"], kind) < compute_rank(earlier["min_y"], kind):
        earlier["min_x"], earlier["min_y"] = later["min_x"], later["min_y"]
    if compute_rank(later["max_y"], kind) > compute_rank(earlier["max_y"], kind):
        earlier["max_x"], earlier["max_y"] = later["max_x"], later["max_y"]
    earlier["last_x"], earlier["last_y"] = later["last_x"], later["last_y"]
    earlier["sum"] += later["sum"]
    earlier["count"] += later["count"]


@kernel
def _summarize_cells(
    start_index: int,
    kinds: Ints,
    offsets: Ints,
    x: Ints,
    y: Ints,
    summary_offsets: Ints,
    summaries: Summaries,
    edges: Ints,
    sum_scale: float,
    cells: Ints,
    output: Summaries,
    count: int,
) -> int:
    """Extend the `count` elements of `cells` and `output`, and return their new count. Stop if they become full."""
    for series, kind in enumerate(kinds):
        row, stop, page, page_stop = (
            offsets[series],
            offsets[series + 1],
            summary_offsets[series],
            summary_offsets[series + 1],
        )
        edge = 0
        while (row < stop or page < page_stop) and count < len(cells):
            page_x = summaries[page]["first_x"] if page < page_stop else MAX
            edge = search_right(edges, min(x[row], page_x) if row < stop else page_x, edge, len(edges))
            if row < stop and x[row] <= page_x:
                last_x = min(edges[edge] - 1, page_x) if edge < len(edges) else page_x
                row = _summarize_points(x, y, row, stop, last_x, kind, sum_scale, output[count])
            else:
                output[count], page = summaries[page], page + 1
            cells[count] = (start_index + series) * (len(edges) + 1) + edge
            if count and cells[count] == cells[count - 1]:
                _append_summary(output[count - 1], output[count], kind)
            else:
                count += 1
    return count


@kernel
def _extract_points(cells: Ints, words: Ints, cells_per_series: int, offsets: Ints, x: Ints, y: Ints) -> int:
    """`words` are summaries as ten integers each, of which the first eight are four points."""
    count = series = 0
    for index, cell in enumerate(cells):
        while cell >= (series + 1) * cells_per_series:
            series += 1
        first = 10 * index
        second = first + (2 if words[first + 2] <= words[first + 4] else 4)
        previous_x = words[first] - 1
        for word in (first, second, 2 * first + 6 - second, first + 6):
            x[count], y[count] = words[word], words[word + 1]
            count += words[word] != previous_x
            previous_x = words[word]
        offsets[series + 1] = count
    return count
