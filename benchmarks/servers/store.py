"""A server that keeps points, and the check that it has them."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from benchmarks.points import Points
from benchmarks.servers.process import RunError, Server
from metric_broker.model.addresses import format_address

Columns = tuple[NDArray[np.int64], NDArray[np.float64]]

COMPARED_SERIES = 8
COMPARED_POINTS = 100_000


class Store(Server):
    keeps_replaced_points = False
    rounding = 0.0
    """How far a value may be off, as a share of the maximum of its series."""

    def seal(self) -> None:
        """Return once the points that were sent can be read, and are compressed if the server can be told to."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def read(self, address: int, first: int, last: int) -> Columns:
        """Return one series' points between two times, both included."""

    def check_count(self, expected: int) -> None:
        if (count := self.count()) != expected:
            raise RunError(f"{self.name} holds {count:,} points, not {expected:,}")

    def check(self, points: Points, compared_series: int = COMPARED_SERIES) -> None:
        """Count all points, and compare some series, spread over the addresses, point by point."""
        self.seal()
        self.check_count(len(points))
        addresses = points.list_addresses()
        for index in np.unique(np.linspace(0, len(addresses) - 1, compared_series).astype(int)):
            self.check_series(points[points.address == addresses[index]])

    def check_series(self, series: Points) -> None:
        """Compare the newest points, which are the likeliest to be missing."""
        expected = series[np.lexsort((series.y, series.x))]
        expected = expected[expected.x >= expected.x[-COMPARED_POINTS:][0]]
        address = int(expected.address[0])
        x, y = self.read(address, int(expected.x[0]), int(expected.x[-1]))
        order = np.lexsort((y, x))
        tolerance = self.rounding * np.abs(expected.y).max()
        if not (np.array_equal(x[order], expected.x) and np.allclose(y[order], expected.y, rtol=0, atol=tolerance)):
            raise RunError(f"{self.name} returned other points than it was sent for {format_address(address)}")
