"""The x range to decode for each series of a read: the requested range, widened to include the neighbors asked for.

The bounds start out unlimited on each side that has neighbors, and tighten as stored points outside the range become
known. Column 0 is the lower bound and column 1 the complement (~) of the upper one. The further columns hold the other
known neighbors in the same way, farthest first.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, inline_kernel, kernel, make_array_type
from metric_broker.model.numbers import MIN

SearchBounds = Annotated[NDArray[np.int64], make_array_type(np.int64, dimensions=2)]


def create_bounds(series_count: int, first_x: int, last_x: int, before: int = 0, after: int = 0) -> SearchBounds:
    bounds = np.empty((series_count, 2 * max(before, after, 1)), np.int64)
    bounds[:] = (MIN if before else first_x, MIN if after else ~last_x) * max(before, after, 1)
    return bounds


def find_intersecting(bounds: SearchBounds, series: Ints, first_x: Ints, last_x: Ints) -> NDArray[np.bool_]:
    """Return which x ranges intersect the bounds of their series."""
    return (last_x >= bounds[:, 0][series]) & (first_x <= ~bounds[:, 1][series])


@inline_kernel
def record_point(bounds: SearchBounds, series: int, x: int, first_x: int, last_x: int, before: int, after: int) -> None:
    column, stop, sort_key = (0, 2 * before, x) if x < first_x else (1, 2 * after if x > last_x else 0, ~x)
    if stop and sort_key > bounds[series, column]:
        target = column
        while target + 2 < stop and bounds[series, target + 2] <= sort_key:
            target += 2
        if bounds[series, target] != sort_key:
            for index in range(column, target, 2):
                bounds[series, index] = bounds[series, index + 2]
            bounds[series, target] = sort_key


@kernel
def record_points(
    bounds: SearchBounds, series: Ints, x: Ints, first_x: int, last_x: int, before: int, after: int
) -> None:
    """Tighten `bounds` with stored points, each given as the index of its series and its x."""
    for i in range(len(x)):
        record_point(bounds, series[i], x[i], first_x, last_x, before, after)


@inline_kernel
def bisect_left(values: Ints, value: int, start: int, stop: int) -> int:
    while start < stop:
        middle = start + stop >> 1
        start, stop = (middle + 1, stop) if values[middle] < value else (start, middle)
    return start
