"""Merges the points of many series from several sources. This is where the last write wins."""

import numpy as np

from metric_broker.kernels.decorators import Ints, kernel, subroutine
from metric_broker.model.numbers import MAX, MIN


class MergeBuffer:
    """Has a slot for each series. Sources write at `cursors` and advance them, oldest source first."""

    def __init__(self, capacities: Ints) -> None:
        self._offsets = np.zeros(len(capacities) + 1, np.int64)
        capacities.cumsum(out=self._offsets[1:])
        self.cursors = self._offsets[:-1].copy()
        self.x, self.y = np.empty((2, self._offsets[-1]), np.int64)

    def append(self, offsets: Ints, x: Ints, y: Ints) -> None:
        """Add `offsets[i]:offsets[i + 1]` of `x` and `y` to series `i`."""
        if len(x):
            counts = offsets[1:] - offsets[:-1]
            targets = (self.cursors - offsets[:-1]).repeat(counts) + np.arange(len(x))
            self.x[targets], self.y[targets] = x, y
            self.cursors += counts

    def merge(self, first_x: int = MIN, last_x: int = MAX, before: int = 0, after: int = 0) -> tuple[Ints, Ints, Ints]:
        """Return offsets, x and y: sorted, deduplicated, and trimmed to the range and the neighbors. Call it once."""
        scratch = _NO_SCRATCH
        series = count = 0
        while series < len(self.cursors):
            series, count = _merge_series(
                self._offsets, self.cursors, self.x, self.y, scratch, series, count, first_x, last_x, before, after
            )
            if series < len(self.cursors):
                scratch = np.empty(2 * (self.cursors - self._offsets[:-1])[series:].max(), np.int64)
        self._offsets[-1] = count
        return self._offsets, self.x[:count], self.y[:count]


_NO_SCRATCH = np.zeros(0, np.int64)


@subroutine
def _sort_points(x: Ints, y: Ints, scratch: Ints) -> int:
    """A natural merge sort that keeps the last of equal x. Return the number of points left."""
    count, pair_count = len(x), 2
    while pair_count > 1:
        left = merged = pair_count = 0
        while left < count:
            middle = left + 1
            while middle < count and x[middle - 1] < x[middle]:
                middle += 1
            stop = min(middle + 1, count)
            while stop < count and x[stop - 1] < x[stop]:
                stop += 1
            right = middle
            while left < middle or right < stop:
                takes_left = right == stop or (left < middle and x[left] < x[right])
                source = left if takes_left else right
                scratch[merged], scratch[merged + 1] = x[source], y[source]
                left += left < middle and x[left] == x[source]
                right, merged = right + (not takes_left), merged + 2
            left, pair_count = stop, pair_count + 1
        count = merged >> 1
        for i in range(count):
            x[i], y[i] = scratch[2 * i], scratch[2 * i + 1]
    return count


@kernel
def _merge_series(
    offsets: Ints,
    stops: Ints,
    x: Ints,
    y: Ints,
    scratch: Ints,
    first_series: int,
    count: int,
    first_x: int,
    last_x: int,
    before: int,
    after: int,
) -> tuple[int, int]:
    """Compact the slots in place. Stop at a series that needs more `scratch`, and return it and the points so far."""
    for series in range(first_series, len(stops)):
        series_x, series_y = x[offsets[series] : stops[series]], y[offsets[series] : stops[series]]
        size, descents = len(series_x), 0
        later_x = series_x[1:]
        for i in range(len(later_x)):
            descents += later_x[i] <= series_x[i]
        if descents:
            if len(scratch) < 2 * size:
                return series, count
            size = _sort_points(series_x, series_y, scratch)
        start, stop = 0, size
        while start < size and series_x[start] < first_x:
            start += 1
        while stop > start and series_x[stop - 1] > last_x:
            stop -= 1
        start, stop = max(start - before, 0), min(stop + after, size)
        if offsets[series] + start != count:
            source_x, source_y, target_x, target_y = series_x[start:stop], series_y[start:], x[count:], y[count:]
            for i in range(len(source_x)):
                target_x[i], target_y[i] = source_x[i], source_y[i]
        offsets[series], count = count, count + stop - start
    return len(stops), count
