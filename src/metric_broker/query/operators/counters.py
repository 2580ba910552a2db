"""The `increase` of counters, through jitter, resets and dropouts."""

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints, inline_kernel, kernel
from metric_broker.kernels.search import search_right
from metric_broker.model.dtypes import FLOAT, get_y_kind
from metric_broker.model.numbers import MAX, MIN, cast_to_float, compute_rank, convert_to_float
from metric_broker.query.context import QueryContext
from metric_broker.query.operators.buckets import count_cells
from metric_broker.query.operators.linking import BatchLinker
from metric_broker.store.batch import PointBatch

# Both thresholds include exactly 10 %, also of decimals such as 1.0 and 0.9, which doubles only approximate.
_MIN_RESET_DROP = 0.1 - 1e-15
_MAX_RISE_AFTER_DROPOUT = 0.1 + 1e-15
_FIRST_LOOKBACK = 1 << 36
"""About a minute, for times."""


class Increase:
    """Computes each cell's increase into `values`. Batches must include the point before the range."""

    def __init__(self, context: QueryContext, series_count: int, edges: Ints) -> None:
        self._context, self._edges, self._linker = context, edges, BatchLinker()
        self.values = np.full(count_cells(series_count, edges), np.nan)
        self._baselines = np.zeros(series_count, np.int64)
        """Each series' latest nonzero y so far, or 0."""
        self._is_baseline_unread = np.zeros(series_count, np.bool_)
        """Whether the point before the range is a zero, and the reading before those zeros has not been read."""

    def add_batch(self, batch: PointBatch) -> None:
        batch = self._linker.prepend_last_point(batch)
        self._read_missing_baselines(batch)
        series = (batch.start_index, get_y_kind(batch.addresses), batch.offsets, batch.x, batch.y)
        _add_steps(*series, self._edges, self._baselines, self.values)

    def _read_missing_baselines(self, batch: PointBatch) -> None:
        """Look back for the start of a dropout that began before the range, where the batch has its end."""
        series = (batch.offsets[1:] > batch.offsets[:-1]).nonzero()[0]
        rows = batch.offsets[series]
        is_zero = batch.y[rows] & _build_magnitude_masks(batch.addresses[series]) == 0
        is_unread = self._is_baseline_unread[batch.start_index : batch.start_index + len(batch.addresses)]
        is_unread[series[is_zero & (batch.x[rows] < self._edges[0])]] = True
        if not is_unread.any():
            return
        series = np.intersect1d(is_unread.nonzero()[0], _find_last_nonzero(batch)[0])
        is_unread[series] = False
        last_x, width = self._edges.item(0) - 1, _FIRST_LOOKBACK
        # Growing windows serve all of these series with a few reads.
        while len(series) and last_x > MIN:
            first_x = max(last_x - width, MIN)
            for earlier in self._context.read(batch.addresses[series], first_x, last_x):
                indexes, y = _find_last_nonzero(earlier)
                self._baselines[batch.start_index + series[earlier.start_index + indexes]] = y
            series = series[self._baselines[batch.start_index + series] == 0]
            last_x, width = first_x - 1, 8 * width


def _build_magnitude_masks(addresses: Ints) -> Ints:
    """Return the bits of y that make a value nonzero: -0.0 is a zero."""
    return np.where(get_y_kind(addresses) == FLOAT, MAX, -1)


def _find_last_nonzero(batch: PointBatch) -> tuple[Ints, Ints]:
    """Return the indexes of the series that have a nonzero y, and the last such y of each."""
    rows = (batch.y & _build_magnitude_masks(batch.addresses).repeat(np.diff(batch.offsets))).nonzero()[0]
    counts_before = rows.searchsorted(batch.offsets)
    series = np.diff(counts_before).nonzero()[0]
    return series, batch.y[rows[counts_before[series + 1] - 1]]


@inline_kernel
def _compute_y_difference(later: int, earlier: int, kind: int) -> float:
    """Integers are subtracted as integers, so that a large counter's small step is exact."""
    if kind == FLOAT:
        return cast_to_float(later) - cast_to_float(earlier)
    if compute_rank(later, kind) >= compute_rank(earlier, kind):
        return float(np.uint64(later - earlier))
    return -float(np.uint64(earlier - later))


@kernel
def _add_steps(
    start_index: int, kinds: Ints, offsets: Ints, x: Ints, y: Ints, edges: Ints, baselines: Ints, increases: Floats
) -> None:
    for series, kind in enumerate(kinds):
        start, baseline, edge = offsets[series], baselines[start_index + series], 0
        for row in range(start, offsets[series + 1]):
            previous = y[max(row - 1, start)]
            step, magnitude = _compute_y_difference(y[row], previous, kind), abs(convert_to_float(previous, kind))
            if magnitude:
                baseline = previous
                if -step >= magnitude * _MIN_RESET_DROP:
                    step = convert_to_float(y[row], kind)
            elif step:
                rise = _compute_y_difference(y[row], baseline, kind)
                if 0 <= rise <= convert_to_float(baseline, kind) * _MAX_RISE_AFTER_DROPOUT:
                    step = rise
            edge = search_right(edges, x[row], edge, len(edges))
            cell = (start_index + series) * (len(edges) + 1) + edge
            increases[cell] = (0.0 if np.isnan(increases[cell]) else increases[cell]) + step
        baselines[start_index + series] = baseline
