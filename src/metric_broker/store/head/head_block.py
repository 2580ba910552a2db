"""Unsealed points in memory.

Each series appends to its own chain of segments in one arena. A segment is (x, y) pairs and then the offset of the next
segment; segments grow with the series, so that a million short series waste little. The arena is append-only, so a
copy of a series' row is a snapshot that any thread can read without a lock.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, inline_kernel, kernel, make_array_type
from metric_broker.kernels.hash_table import NOT_FOUND, Int32s, IntTable, find_index
from metric_broker.model.batch import Ops
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.merge_buffer import MergeBuffer
from metric_broker.store.search_bounds import SearchBounds, record_point

_FIELDS = ("count", "first_x", "last_x", "last_y", "is_sorted", "first_segment", "cursor", "free_points")
_SERIES = np.dtype([(name, "i8") for name in _FIELDS])
"""`count` includes replaced points, of which there are none if `is_sorted`: each x was greater than all before it."""
_EMPTY_ROW = np.array([(0, MAX, MIN, 0, 1, 0, 0, 0)], _SERIES)
HeadRows = Annotated[NDArray[np.void], make_array_type(_SERIES)]

_MAX_SEGMENT_POINTS = 128
_SMALL_ARENA_WORDS, _FULL_ARENA_WORDS = 1 << 18, 10 << 20
_MAX_UNSORTED_ADDRESSES = 4096
_NO_DAY = -1
_NO_OUTPUT = np.zeros(0, np.int64)


class HeadView(NamedTuple):
    """A snapshot of some series of one head block. A series without points has a row with a count of 0."""

    addresses: Ints
    rows: HeadRows
    arena: Ints
    day: int

    def slice_series(self, start: int, stop: int) -> HeadView:
        return HeadView(self.addresses[start:stop], self.rows[start:stop], self.arena, self.day)

    def tighten_bounds(self, bounds: SearchBounds, first_x: int, last_x: int, before: int, after: int) -> None:
        _record_neighbors(self.rows, self.arena, bounds, first_x, last_x, before, after)

    def count_points(self, bounds: SearchBounds) -> Ints:
        """Return, for each series, an upper bound on what `copy_points` writes."""
        counts = np.zeros(len(self.rows), np.int64)
        _copy_points(self.rows, self.arena, bounds, 1, _NO_DAY, counts, _NO_OUTPUT, _NO_OUTPUT)
        return counts

    def copy_points(self, bounds: SearchBounds, buffer: MergeBuffer, stride: int = 1, days_as_y: bool = False) -> None:
        """Append every `stride`th point within `bounds`, in the order of publication."""
        day = self.day if days_as_y else _NO_DAY
        _copy_points(self.rows, self.arena, bounds, stride, day, buffer.cursors, buffer.x, buffer.y)


def _allocate_arena(word_count: int) -> Ints:
    """Past a small size, allocate all that it is likely to need: untouched memory costs nothing, and copying does."""
    return np.empty(max(word_count, 1024 if word_count <= _SMALL_ARENA_WORDS else _FULL_ARENA_WORDS), np.int64)


class HeadBlock:
    """The points that are sealed together, all published on one day. The caller serializes calls to it."""

    def __init__(self, day: int, expected_bytes: int = 0) -> None:
        self.day = day
        self.point_count = 0
        self._arena, self._used_words = _allocate_arena(expected_bytes // 8), 0
        self._addresses = IntTable()
        self._rows = _EMPTY_ROW.copy()
        """Has at least one empty row after those of `_addresses`, so that NOT_FOUND indexes an empty one."""
        self._sorted_addresses = np.zeros(0, np.int64)
        """The first of `_addresses`, sorted."""
        self._has_empty_rows = False

    @property
    def series_count(self) -> int:
        return self._addresses.count

    @property
    def point_bytes(self) -> int:
        return 8 * self._used_words

    @property
    def size_bytes(self) -> int:
        return self.point_bytes + self._rows.nbytes + self._addresses.size_bytes

    def append(self, points: Ops) -> None:
        self.point_count += len(points)
        addresses = self._addresses
        while True:
            count, self._used_words = _append_points(
                points, addresses.slots, addresses.keys[: addresses.count], self._rows, self._arena, self._used_words
            )
            if count == len(points):
                return
            points, series_count = points[count:], self.series_count
            self._insert_addresses(points["address"].astype(np.int64))
            if self.series_count == series_count:
                used, self._arena = self._arena[: self._used_words], _allocate_arena(2 * len(self._arena))
                self._arena[: len(used)] = used

    def _insert_addresses(self, addresses: Ints) -> Ints:
        indexes = self._addresses.insert(addresses)
        if self.series_count >= len(self._rows):
            old_rows, self._rows = self._rows.view(np.int64), _EMPTY_ROW.repeat(self.series_count * 3 // 2 + 16)
            self._rows.view(np.int64)[: len(old_rows)] = old_rows
        return indexes

    def list_addresses(self, first_address: int, last_address: int, limit: int = MAX) -> Ints:
        """Return, in order, the first `limit` addresses in a range that have points."""
        addresses = self._sorted_addresses
        recent = self._addresses.keys[len(addresses) : self.series_count]
        if len(recent) > _MAX_UNSORTED_ADDRESSES or len(recent) >= len(addresses):
            addresses = self._sorted_addresses = _merge_sorted(addresses, np.sort(recent))
            recent = recent[:0]
        addresses = addresses[slice(*addresses.searchsorted((first_address, last_address + 1)).tolist())]
        if self._has_empty_rows:
            stop = min(len(addresses), limit)
            while stop < len(addresses) and (self.get_view(addresses[:stop]).rows["count"] > 0).sum() < limit:
                stop *= 2
            addresses = addresses[:stop]
        else:
            addresses = addresses[:limit]
        if len(recent):
            addresses = _merge_sorted(addresses, np.sort(recent[(recent >= first_address) & (recent <= last_address)]))
        if self._has_empty_rows:
            addresses = addresses[self.get_view(addresses).rows["count"] > 0]
        return addresses[:limit]

    def get_view(self, addresses: Ints) -> HeadView:
        return HeadView(addresses, self._rows.take(self._addresses.find(addresses)), self._arena, self.day)

    def extract(self, first_address: int, last_address: int) -> HeadBlock:
        """Move the series in a range of addresses to a new block, which shares the arena and takes no more points."""
        addresses, extracted = self.list_addresses(first_address, last_address), HeadBlock(self.day)
        if len(addresses):
            indexes, targets = self._addresses.find(addresses), extracted._insert_addresses(addresses)
            extracted._rows[targets], extracted._arena = self._rows.take(indexes), self._arena
            extracted.point_count = int(extracted._rows["count"].sum())
            self._rows[indexes], self._has_empty_rows = _EMPTY_ROW, True
            self.point_count -= extracted.point_count
        return extracted


def _merge_sorted(left: Ints, right: Ints) -> Ints:
    return np.sort(np.concatenate((left, right)), kind="stable") if len(left) else right


@inline_kernel
def _get_segment_capacity(points_before: int) -> int:
    return min(max(points_before >> 1, 2), _MAX_SEGMENT_POINTS)


@kernel
def _append_points(
    points: Ops, slots: Int32s, addresses: Ints, rows: HeadRows, arena: Ints, used_words: int
) -> tuple[int, int]:
    """Return how many points were appended before a new address or a full arena, and the new `used_words`."""
    index = NOT_FOUND
    for i in range(len(points)):
        point = points[i]
        index = find_index(slots, addresses, len(addresses), int(point["address"]), index + 1)
        if index == NOT_FOUND:
            return i, used_words
        series, x = rows[index], point["x"]
        if not series["free_points"]:
            segment, capacity = used_words, _get_segment_capacity(series["count"])
            if segment + 2 * capacity + 1 > len(arena):
                return i, used_words
            used_words += 2 * capacity + 1
            if series["count"]:
                arena[series["cursor"]] = segment
            else:
                series["first_segment"] = segment
            series["cursor"], series["free_points"] = segment, capacity
        arena[series["cursor"]], arena[series["cursor"] + 1] = x, point["y"]
        series["cursor"] += 2
        series["free_points"] -= 1
        series["count"] += 1
        if x <= series["last_x"]:
            series["is_sorted"] = 0
        if x >= series["last_x"]:
            series["last_x"], series["last_y"] = x, point["y"]
        series["first_x"] = min(series["first_x"], x)
    return len(points), used_words


@inline_kernel
def _find_range(arena: Ints, offset: int, size: int, low: int, high: int) -> tuple[int, int]:
    """Return the start and stop of the points from `low` to `high` in the sorted segment at `offset`."""
    start, stop = 0, size
    bound = size if arena[offset] < low else 0
    while start < bound:
        middle = start + bound >> 1
        start, bound = (middle + 1, bound) if arena[offset + 2 * middle] < low else (start, middle)
    bound = start if arena[offset + 2 * size - 2] > high else size
    while bound < stop:
        middle = bound + stop >> 1
        bound, stop = (middle + 1, stop) if arena[offset + 2 * middle] <= high else (bound, middle)
    return start, stop


@kernel
def _record_neighbors(
    rows: HeadRows, arena: Ints, bounds: SearchBounds, first_x: int, last_x: int, before: int, after: int
) -> None:
    """Of a sorted series, only the points next to the range and to the ends of earlier segments are read."""
    for series in range(len(rows)):
        row = rows[series]
        offset, visited = row["first_segment"], 0
        while visited < row["count"]:
            size = min(_get_segment_capacity(visited), row["count"] - visited)
            spans = (0, size), (0, 0)
            if row["is_sorted"]:
                is_earlier = arena[offset + 2 * size - 2] < first_x
                if not is_earlier and arena[offset] > ~bounds[series, 1]:
                    break
                start, stop = (size, size) if is_earlier else _find_range(arena, offset, size, first_x, last_x)
                spans = (max(start - before, 0), start), (stop, min(stop + after, size))
            for start, stop in spans:
                for i in range(start, stop):
                    record_point(bounds, series, arena[offset + 2 * i], first_x, last_x, before, after)
            visited += size
            offset = arena[offset + 2 * size]


@kernel
def _copy_points(
    rows: HeadRows, arena: Ints, bounds: SearchBounds, stride: int, day: int, cursors: Ints, x: Ints, y: Ints
) -> None:
    """With an empty `x`, only advance `cursors`. With a `day`, write that in place of each y."""
    for series in range(len(rows)):
        row, low, high, cursor = rows[series], bounds[series, 0], ~bounds[series, 1], cursors[series]
        if row["last_x"] < low or row["first_x"] > high:
            continue
        is_contained = row["first_x"] >= low and row["last_x"] <= high
        if is_contained and not len(x):
            cursors[series] += row["count"]
            continue
        offset, visited, skipped = row["first_segment"], 0, 0
        while visited < row["count"]:
            size = min(_get_segment_capacity(visited), row["count"] - visited)
            segment = arena[offset : offset + 2 * size]
            if row["is_sorted"] and segment[2 * size - 2] < low:
                pass  # Only the cache line that also has the next segment's offset was read.
            elif row["is_sorted"] and segment[0] > high:
                break
            elif stride == 1 and (is_contained or row["is_sorted"]):
                start, stop = (0, size) if is_contained else _find_range(arena, offset, size, low, high)
                pairs, target_x, target_y = segment[2 * start :], x[cursor : cursor + stop - start], y[cursor:]
                for i in range(len(target_x)):
                    target_x[i], target_y[i] = pairs[2 * i], pairs[2 * i + 1]
                cursor += stop - start
            else:
                for i in range(size):
                    if low <= segment[2 * i] <= high:
                        skipped += 1
                        if skipped == stride:
                            if len(x):
                                x[cursor], y[cursor] = segment[2 * i], segment[2 * i + 1]
                            cursor, skipped = cursor + 1, 0
            visited += size
            offset = arena[offset + 2 * size]
        if day != _NO_DAY:
            for i in range(cursors[series], cursor):
                y[i] = day
        cursors[series] = cursor
