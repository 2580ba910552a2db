"""Holds an import's points on disk, and returns them in bounded batches with each x of a series once."""

import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from metric_broker.tabular.cells import Ints

FLOAT, SIGNED, UNSIGNED, TEXT = range(4)
"""What `y` holds: a double's bits, an integer, or a text's code. A series' dtype is known only after its last point."""

RUN_POINTS = 1 << 20
BLOCK_POINTS = 1 << 12
_ALIGNMENT = 8
_SortKey = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Points:
    series: NDArray[np.signedinteger]
    """Like `rows`, in the narrowest type that holds the values."""
    x: Ints
    """A time, or a float's sort key."""
    y: Ints
    kinds: NDArray[np.uint8]
    rows: NDArray[np.signedinteger]
    """Each point's position in the input, for messages."""

    @property
    def columns(self) -> tuple[NDArray[Any], ...]:
        return self.series, self.x, self.y, self.kinds, self.rows

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, indexes: slice | NDArray[Any]) -> Points:
        if not isinstance(indexes, slice) and indexes.dtype != bool:
            return Points(*(column.take(indexes) for column in self.columns))  # Faster than indexing.
        return Points(*(column[indexes] for column in self.columns))

    def find_series_starts(self) -> Ints:
        """Return the index at which each series starts. The points must be grouped by series."""
        return np.flatnonzero(np.append(len(self) > 0, self.series[1:] != self.series[:-1]))

    def iterate_series(self) -> Iterator[tuple[int, slice]]:
        for start, end in pairwise([*self.find_series_starts().tolist(), len(self)]):
            yield self.series.item(start), slice(start, end)

    def to_floats(self) -> NDArray[np.float64]:
        """Return y, rounded where it is an integer and NaN where it is a text."""
        floats = self.y.view(np.float64)
        if not self.kinds.any():
            return floats
        return np.choose(self.kinds, [floats, self.y, self.y.view(np.uint64), np.nan])


class DuplicateXError(Exception):
    """A series has two different values at one x."""

    def __init__(self, pair: Points) -> None:
        self.pair = pair


class _Run(NamedTuple):
    """Sorted points in the temporary file, column after column."""

    offset: int
    length: int
    column_types: list[np.dtype[Any]]
    fences: list[_SortKey]
    """The series and x at the start of each block."""

    @property
    def byte_count(self) -> int:
        return sum(_align_size(self.length * column_type.itemsize) for column_type in self.column_types)


def _align_size(byte_count: int) -> int:
    return byte_count + -byte_count % _ALIGNMENT


def _narrow_indexes(indexes: NDArray[Any] | int) -> NDArray[np.signedinteger]:
    """Cast non-negative `indexes` to the narrowest signed type."""
    return np.asarray(indexes, np.min_scalar_type(~int(np.max(indexes))))


class Spool:
    def __init__(self, *, replace: bool) -> None:
        """Of two values at one x, the later wins if `replace` is set; otherwise they raise DuplicateXError."""
        self._replace = replace
        self.replaceable_series: set[int] = set()
        """The series in which the later value wins in any case."""
        self.added_count = 0
        self._pending: list[Points] = []
        self._pending_count = 0
        self._runs: list[_Run] = []
        self._last_x = np.empty(0, np.int64)
        self._runs_overlap = False

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, series: NDArray[Any] | int, x: Ints, y: Ints, kinds: NDArray[Any] | int, rows: Ints) -> None:
        """A series' points must be added in the order of the input."""
        if not len(x):
            return
        columns = (
            *(_narrow_indexes(series), np.asarray(x, np.int64), np.asarray(y, np.int64)),
            *(np.asarray(kinds, np.uint8), _narrow_indexes(rows)),
        )
        self._pending.append(Points(*(np.broadcast_to(column, len(x)) for column in columns)))
        self._pending_count += len(x)
        self.added_count += len(x)
        if self._pending_count >= RUN_POINTS:
            self._write_run()

    def iterate_batches(self) -> Iterator[Points]:
        """Yield batches that are sorted by series and x. A series' x also ascends from one batch to the next."""
        self._write_run()
        if not self._runs_overlap:
            yield from map(self._map_run, self._runs)
            return
        fences = sorted(fence for run in self._runs for fence in run.fences)
        boundaries = dict.fromkeys(fences[:: RUN_POINTS // BLOCK_POINTS])
        for first, end in pairwise([*boundaries, (np.iinfo(np.int32).max, 0)]):
            yield self._merge([self._read_key_range(run, first, end) for run in self._runs])

    def _write_run(self) -> None:
        pending, self._pending, pending_count, self._pending_count = self._pending, [], self._pending_count, 0
        if not pending_count:
            return
        points = self._merge(pending)
        self._track_overlap(points)
        fences = list(zip(points.series[::BLOCK_POINTS].tolist(), points.x[::BLOCK_POINTS].tolist(), strict=True))
        self._runs.append(_Run(self._file.seek(0, 2), len(points), [column.dtype for column in points.columns], fences))
        try:
            for column in points.columns:
                self._file.writelines((column.data, bytes(-column.nbytes % _ALIGNMENT)))
            self._file.flush()
        except OSError as error:
            point_bytes = sum(column.itemsize for column in points.columns)
            cause = f"The check needs {point_bytes} bytes a point in {tempfile.gettempdir()}: {error.strerror}"
            raise OSError(f"{cause}. Set TMPDIR to a directory with more free space") from None

    def _track_overlap(self, points: Points) -> None:
        """Most files ascend in x, so that their runs need no merging."""
        starts = points.find_series_starts()
        series = points.series[starts]
        if (growth := int(series[-1]) + 1 - len(self._last_x)) > 0:
            self._last_x = np.append(self._last_x, np.full(growth, np.iinfo(np.int64).min))
        self._runs_overlap |= bool((points.x[starts] <= self._last_x[series]).any())
        self._last_x[series] = points.x[np.append(starts[1:], len(points)) - 1]

    def _map_run(self, run: _Run) -> Points:
        """Memory-map a run, so that only the pages in use are read. They are unmapped with the last view."""
        data, columns = np.memmap(self._file, mode="r", offset=run.offset, shape=run.byte_count), []
        offset = 0
        for column_type in run.column_types:
            columns.append(np.frombuffer(data, column_type, run.length, offset))
            offset += _align_size(columns[-1].nbytes)
        return Points(*columns)

    def _read_key_range(self, run: _Run, first: _SortKey, end: _SortKey) -> Points:
        start = max(bisect_right(run.fences, first) - 1, 0) * BLOCK_POINTS
        points = self._map_run(run)[start : bisect_left(run.fences, end) * BLOCK_POINTS]

        def get_sort_key(index: int) -> _SortKey:
            return points.series.item(index), points.x.item(index)

        low, high = (bisect_left(range(len(points)), bound, key=get_sort_key) for bound in (first, end))
        return Points(*(column[low:high].copy() for column in points.columns))  # A view would keep the run mapped.

    def _merge(self, parts: list[Points]) -> Points:
        """Sort stably, and keep the last point at each x."""
        if all(len(part) and part.series.min() == part.series.max() for part in parts):  # The columns of a wide table.
            parts = sorted(parts, key=lambda part: part.series.item(0))
        points = Points(*map(np.concatenate, zip(*(part.columns for part in parts), strict=True)))
        if (points.series[1:] < points.series[:-1]).any():
            is_narrow = points.series.max() < 1 << 16  # NumPy uses a radix sort only up to 16 bits.
            points = points[np.argsort(points.series.astype(np.uint16) if is_narrow else points.series, kind="stable")]
        is_same_series = points.series[1:] == points.series[:-1]
        if not ((points.x[1:] <= points.x[:-1]) & is_same_series).any():
            return points
        points = points[np.lexsort((points.x, points.series))]
        is_duplicate = (points.x[1:] == points.x[:-1]) & is_same_series
        if not self._replace:
            differs = is_duplicate & ((points.y[1:] != points.y[:-1]) | (points.kinds[1:] != points.kinds[:-1]))
            if differs.any() and self.replaceable_series:
                differs &= ~np.isin(points.series[1:], list(self.replaceable_series))
            if differs.any():
                raise DuplicateXError(points[differs.argmax() :][:2])
        return points[np.append(~is_duplicate, True)]
