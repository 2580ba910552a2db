"""The points that every server receives. They are seeded, so all servers and all runs get the same."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.times import SECOND, parse_time

MILLISECOND = 10**6
START = parse_time("2022-01-01T00:00:00Z")
FIRST_GROUP = 0x0100
TAGS_PER_DTYPE = 256


@dataclass(frozen=True)
class Points:
    """Columns in the order of sending. Times are whole milliseconds, the finest that VictoriaMetrics keeps."""

    address: NDArray[np.uint32]
    x: NDArray[np.int64]
    y: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Points:
        return Points(self.address[rows], self.x[rows], self.y[rows])

    def split(self, size: int) -> list[Points]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def list_addresses(self) -> list[int]:
        return [int(address) for address in np.unique(self.address)]

    def deduplicate(self) -> Points:
        """Return what a store keeps when the last write wins, sorted by address and x."""
        ordered = self[np.lexsort((self.x, self.address))]
        is_last = np.append((np.diff(ordered.x) != 0) | (np.diff(ordered.address) != 0), True)
        return ordered[is_last]


def concatenate_points(parts: list[Points]) -> Points:
    return Points(
        np.concatenate([part.address for part in parts]),
        np.concatenate([part.x for part in parts]),
        np.concatenate([part.y for part in parts]),
    )


def make_series_addresses(count: int, first_group: int = FIRST_GROUP) -> NDArray[np.uint32]:
    """Return addresses of `cts_f64` Tags, filling one Group after another."""
    group, tag_id = np.divmod(np.arange(count), TAGS_PER_DTYPE)
    return np.array((first_group + group) << 16 | parse_dtype("cts_f64").code << 8 | tag_id, dtype=np.uint32)


def generate_random_walk(series: int, rounds: int, step: int = SECOND, first_group: int = FIRST_GROUP) -> Points:
    """Return the points of sensors that report round-robin, once each `step`, with two decimals."""
    random = np.random.default_rng([series, first_group])
    y = random.normal(0, 0.05, (rounds, series))
    y[0] = random.uniform(10, 90, series)
    np.cumsum(y, axis=0, out=y)
    x = START + np.arange(rounds, dtype=np.int64) * step
    return Points(np.tile(make_series_addresses(series, first_group), rounds), np.repeat(x, series), y.round(2).ravel())


def with_noise(points: Points) -> Points:
    """Return values that use all 52 bits of their fraction."""
    return replace(points, y=points.y + np.random.default_rng(1).normal(0, 0.01, len(points)))


def with_irregular_times(points: Points) -> Points:
    """Move each point to some millisecond of its second."""
    return replace(points, x=points.x + np.random.default_rng(2).integers(0, 1000, len(points)) * MILLISECOND)


def with_mixed_dtypes(points: Points) -> Points:
    """Give neighbouring series different dtypes, and integer values that every dtype holds."""
    names = ("cts_f64", "cts_f32", "cts_i64", "cts_i32", "cts_u16", "cts_d8")
    codes = np.array([parse_dtype(name).code for name in names], dtype=np.uint32)
    address = points.address & np.uint32(0xFFFF00FF) | codes[points.address % len(codes)] << 8
    return Points(address.astype(np.uint32), points.x, np.round(points.y * 10) % 256)


def shuffle_points(points: Points) -> Points:
    return points[np.random.default_rng(3).permutation(len(points))]
