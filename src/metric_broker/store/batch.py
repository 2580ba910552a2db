"""What a read asks for, and what it returns: the points of many series, as columns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.store.points import Points
from metric_broker.store.summary import Summaries

SERIES_STATS = np.dtype([(name, "i8") for name in ("address", "count", "first_x", "last_x", "last_y")])
"""`count` is an upper bound: it may include replaced points. These are no substitute for a read, which checks for
corruption."""
SeriesStats = NDArray[np.void]


class ReadRequest(NamedTuple):
    addresses: Ints
    """Sorted and unique."""
    first_x: int
    last_x: int
    """Both ends are included. With a `last_x` just below `first_x`, only neighbors are read."""
    before: int = 0
    after: int = 0
    """How many of the nearest points outside the range to read as well, on each side."""
    edges: Ints | None = None
    """If given, a summary may stand for points in the range that no edge separates. An edge separates the x below it
    from those at or above it. Sorted."""
    edge_neighbors: bool = False
    """Whether the two points on each side of every edge must come as points."""
    descending: bool = False
    """Whether the batches of a split series come latest first. It excludes neighbors."""
    days_as_y: bool = False
    """Whether to read each point's stored day in place of its y. It excludes neighbors and edges."""
    skips_corrupt: bool = False
    """For maintenance and counting: whether to leave corrupt points out instead of raising."""
    trusts_last_y: bool = True
    """Whether the series index may supply a last point."""
    skips_between_edges: bool = False
    """Whether a point may be left out if it is not its series' first, nor among the two on each side of an edge."""

    @property
    def neighbor_search(self) -> tuple[int, int, int, int]:
        return self.first_x, self.last_x, self.before, self.after


class PointBatch(NamedTuple):
    """All arrays are contiguous, writable and owned by the caller.

    Within a series x is strictly ascending, and replaced points are absent. A summary stands for consecutive points
    that are not in `x` and `y`: no point and no other summary of its series lies between its first_x and last_x.
    """

    addresses: Ints
    """A contiguous slice of the requested addresses. A series may have no point and no summary."""
    start_index: int
    """The index of `addresses[0]` in the requested addresses."""
    offsets: Ints
    """Series `i` has the points `offsets[i]:offsets[i + 1]`."""
    x: Ints
    y: Ints
    summary_offsets: Ints
    """Series `i` has the summaries `summary_offsets[i]:summary_offsets[i + 1]`, in x order."""
    summaries: Summaries
    first_x: int
    last_x: int
    """The part of the requested range that this batch covers, both ends included. Neighbors lie outside it."""
    is_partial: bool
    """Whether the next batch continues this series. A series that is split has each of its batches to itself."""

    def get_points(self, index: int) -> Points:
        start, stop = self.offsets[index : index + 2].tolist()
        return Points(self.x[start:stop], self.y[start:stop])


class LatestPoints(NamedTuple):
    """The latest point of each series, in address order."""

    addresses: Ints
    x: Ints
    y: Ints
    seq: int
    """The Domain's seq at which these were the latest points."""
