"""Points as columns: of one series, or of many."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints


class Points(NamedTuple):
    x: Ints
    """Sort keys; see `model.numbers`."""
    y: Ints
    """Widened to 64 bits."""


class DatedPoints(NamedTuple):
    x: Ints
    y: Ints
    day: Ints
    """The UTC day on which each point was last published."""


class SeriesPoints(NamedTuple):
    """Many series, none of them empty, sorted by address and x. Series `i` is `offsets[i]:offsets[i + 1]`."""

    addresses: Ints
    offsets: Ints
    x: Ints
    y: Ints
    day: Ints

    @property
    def counts(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def get_series(self, index: int) -> DatedPoints:
        points = slice(self.offsets[index], self.offsets[index + 1])
        return DatedPoints(self.x[points], self.y[points], self.day[points])

    def slice_series(self, start: int, stop: int) -> SeriesPoints:
        offsets = self.offsets[start : stop + 1]
        points = slice(offsets[0], offsets[-1])
        return SeriesPoints(
            self.addresses[start:stop], offsets - offsets[0], self.x[points], self.y[points], self.day[points]
        )

    def filter_series(self, is_kept: NDArray[np.bool_]) -> SeriesPoints:
        return self if is_kept.all() else self.filter_points(is_kept.repeat(self.counts))

    def filter_points(self, is_kept: NDArray[np.bool_]) -> SeriesPoints:
        indexes = is_kept.nonzero()[0]
        offsets = indexes.searchsorted(self.offsets)
        has_points = offsets[1:] > offsets[:-1]
        offsets = np.append(offsets[:-1][has_points], len(indexes))
        return SeriesPoints(self.addresses[has_points], offsets, self.x[indexes], self.y[indexes], self.day[indexes])


NO_POINTS = Points(np.zeros(0, np.int64), np.zeros(0, np.int64))


def take_points[Columns: (Points, DatedPoints)](points: Columns, indexes: Any) -> Columns:
    return type(points)(*[column[indexes] for column in points])


def slice_by_x[Columns: (Points, DatedPoints)](points: Columns, first_x: int, last_x: int) -> Columns:
    """Return the points from `first_x` to `last_x`, both included."""
    return take_points(points, slice(points.x.searchsorted(first_x), points.x.searchsorted(last_x, "right")))


def concatenate_points[Columns: (Points, DatedPoints)](parts: Sequence[Columns]) -> Columns:
    filled = [part for part in parts if len(part.x)] or [parts[0]]
    return filled[0] if len(filled) == 1 else type(filled[0])(*map(np.concatenate, zip(*filled, strict=True)))


def sort_and_deduplicate[Columns: (Points, DatedPoints)](parts: Sequence[Columns]) -> Columns:
    """Return the points in x order. Of several with one x, the last is kept."""
    points = concatenate_points(parts)
    if (points.x[1:] > points.x[:-1]).all():
        return points
    order = points.x.argsort(kind="stable")
    x = points.x[order]
    return take_points(points, order[np.append(x[1:] != x[:-1], True)])
