"""How a batch's scan asks to be started again: for fewer points, or from a newer snapshot."""

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.store.batch import ReadRequest


class SnapshotOutdatedError(Exception):
    """A block of the snapshot has been compacted or deleted since."""


class TooLargeError(Exception):
    def __init__(self, smaller_request: ReadRequest) -> None:
        self.smaller_request = smaller_request


def limit_series(request: ReadRequest, count: int) -> ReadRequest:
    return request._replace(addresses=request.addresses[: max(count, 1)])


def truncate_range(request: ReadRequest, x: int) -> ReadRequest:
    """Return the request for the first part of one series' range: up to `x`, or from `x` on if it descends."""
    return request._replace(first_x=x) if request.descending else request._replace(last_x=x, after=0)


def check_series_size(request: ReadRequest, first_x: Ints, last_x: Ints, counts: Ints, budget: int) -> None:
    """Raise `TooLargeError` with a range that has about `budget` of the points of these spans, if there is one."""
    in_range = (last_x >= request.first_x) & (first_x <= request.last_x)
    # The complement reverses the order, so that one computation serves both directions.
    starts, range_start = (~last_x, ~request.last_x) if request.descending else (first_x, request.first_x)
    order = starts[in_range].argsort()
    starts, counts = starts[in_range][order], counts[in_range][order]
    excess_starts = starts[(np.cumsum(counts) - counts >= budget) & (starts > range_start)]
    if len(excess_starts):
        last_included = excess_starts.item(0) - 1
        raise TooLargeError(truncate_range(request, ~last_included if request.descending else last_included))
