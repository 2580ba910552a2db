"""The only way to read points: from the head and from disk, checked for corruption, in bounded batches."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import (
    FULL_RANGE,
    MAX_ADDRESS,
    MAX_TAG,
    Ranges,
    Selection,
    get_group,
    get_tag,
    make_address,
)
from metric_broker.model.batch import Ops
from metric_broker.model.dtypes import CTS, get_x_digit
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import DAY, Clock
from metric_broker.store.batch import SERIES_STATS, LatestPoints, PointBatch, ReadRequest, SeriesStats
from metric_broker.store.blocks.retention import count_swept_points
from metric_broker.store.blocks.series_index import IS_STALE, IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.deletions import Sweep
from metric_broker.store.head.head import Head
from metric_broker.store.head.head_block import HeadBlock, HeadView
from metric_broker.store.scan import batches

_LATEST_HORIZON = DAY
"""A time further ahead of the clock is the latest point only where its series has no other."""
_MAX_SEPARATE_RANGES = 16


class Reader:
    """Reads one Domain, from any thread. Address arrays are sorted and unique.

    A read shows every point that was acknowledged before it began, and perhaps later ones.
    """

    def __init__(self, head: Head, storage: Storage, clock: Clock) -> None:
        self._head, self._storage, self._clock = head, storage, clock

    # Points

    def select(
        self,
        addresses: Ints,
        first_x: int,
        last_x: int,
        *,
        edges: Ints | None = None,
        edge_neighbors: bool = False,
        skips_between_edges: bool = False,
        before: int = 0,
        after: int = 0,
        descending: bool = False,
        limit: int | None = None,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> Iterator[PointBatch]:
        """Yield the points of every address from `first_x` to `last_x`, both included; see `ReadRequest`.

        `limit` is a hint: the caller stops after about that many points. `check_cancelled` is called before each batch.
        No lock, transaction or head memory is held between batches.

        Raises `CorruptionError` where a corrupt range could change the result.
        """
        x_range = batches.clamp_range(int(first_x), int(last_x))
        addresses = np.ascontiguousarray(addresses, np.int64)
        request = ReadRequest(
            addresses,
            *x_range,
            before,
            after,
            edges,
            edge_neighbors,
            descending,
            skips_between_edges=skips_between_edges,
        )
        return batches.read_batches(self._storage, self._head.get_views, request, limit, check_cancelled)

    def estimate_point_count(self, addresses: Ints, first_x: int, last_x: int) -> int:
        """Return about how many points a `select` would decode. It reads only memory."""
        request = ReadRequest(addresses, *batches.clamp_range(int(first_x), int(last_x)))
        heads, rows = self._head.get_views(addresses), self._storage.snapshot.series_index.get_rows(addresses)
        # A series that was published out of order is scanned whole, though faster than points are decoded.
        scanned = sum(int(head.rows["count"].dot(1 - head.rows["is_sorted"])) for head in heads)
        return int(batches.estimate_costs(request, rows, heads).sum()) + scanned // 4

    def read_latest(self, series: Selection | Ints, newer: Ops | None = None) -> LatestPoints:
        """Return each series' latest point as of one seq, with the points of `newer`, not yet applied, on top.

        Raises `CorruptionError` where a corrupt range may hide a latest point, or a whole series.
        """
        latest = None
        while latest is None:
            latest = self._try_read_latest(series, newer)
        for extent in self._storage.corrupt_ranges.list_extents():
            later_count = int((extent.covers(latest.addresses) & (latest.x > extent.last_x)).sum())
            if later_count < _count_selected(series, extent.first_address, extent.last_address):
                raise extent.build_corruption_error()
        return latest

    def _try_read_latest(self, series: Selection | Ints, newer: Ops | None) -> LatestPoints | None:
        """Return None if points after the seq were sealed during the read."""
        extra = HeadBlock(0)
        if newer is not None:
            extra.append(newer)
        with self._head.lock:
            addresses = self._list_addresses(series, 0, MAX, extra)
            heads, seq, active = self._head.get_views(addresses), self._head.seq, self._head.active
            rows = self._storage.snapshot.series_index.get_rows(addresses)
        if extra.point_count:
            heads.append(extra.get_view(addresses))
        stats = _merge_stats(rows, heads)[0]
        x, y = stats["last_x"].copy(), stats["last_y"].copy()
        horizon = min(self._clock() + _LATEST_HORIZON, MAX)
        is_ahead = (x > horizon) & (stats["first_x"] <= horizon) & (get_x_digit(addresses) <= CTS)
        is_stale = rows["flags"] & IS_STALE != 0

        def get_views(requested: Ints) -> list[HeadView]:
            indexes = addresses.searchsorted(requested)
            return [head._replace(addresses=requested, rows=head.rows.take(indexes)) for head in heads]

        for indexes, bound in ((is_stale.nonzero()[0], MAX), (is_ahead.nonzero()[0], horizon)):
            request = ReadRequest(addresses[indexes], bound, bound, before=1)
            for batch in batches.read_batches(self._storage, get_views, request):
                found = (batch.offsets[1:] > batch.offsets[:-1]).nonzero()[0]
                targets, last = indexes[batch.start_index + found], batch.offsets[found + 1] - 1
                x[targets], y[targets] = batch.x[last], batch.y[last]
            if len(indexes) and active is not self._head.active:
                return None
        return LatestPoints(addresses, x, y, seq)

    def preview_sweep(self, sweep: Sweep, group: int, check_cancelled: Callable[[], None]) -> tuple[int, int]:
        """Return a Group's count of points, and how many of them `sweep` would delete."""
        addresses = self._list_addresses(Selection(Ranges(((group, group),))), 0, MAX)
        request = ReadRequest(addresses, MIN, MAX, days_as_y=True, skips_corrupt=True)
        days = batches.read_batches(self._storage, self._head.get_views, request, None, check_cancelled)
        count = int(self.count_points(addresses).sum())
        return count, count_swept_points(days, sweep, group, count)

    # Series

    def find_addresses(self, series: Selection | Ints) -> Ints:
        """Return the series that have points, and those known to have only corrupt ones: reading them says so."""
        addresses = self._list_addresses(series, 0, MAX)
        for extent in self._storage.corrupt_ranges.list_extents():
            if _count_selected(series, extent.first_address, extent.last_address):
                ends = np.array(extent[:2])
                is_selected = series.mask(ends) if isinstance(series, Selection) else np.isin(ends, series)
                addresses = np.union1d(addresses, ends[is_selected])
                if not extent.covers(addresses).any():
                    raise extent.build_corruption_error()
        return addresses

    def list_series(self, series: Selection | Ints, start_address: int = 0, limit: int | None = None) -> SeriesStats:
        """Return the statistics of the series that have points, in address order. It reads only memory."""
        stats = self._get_stats(self._list_addresses(series, start_address, MAX if limit is None else limit))[0]
        return stats[stats["count"] > 0]

    def count_points(self, addresses: Ints) -> Ints:
        """Return exact counts, without corrupt points. Only series that may have replaced points are read."""
        stats, is_exact = self._get_stats(addresses)
        counts, request = stats["count"].copy(), ReadRequest(addresses[~is_exact], MIN, MAX, skips_corrupt=True)
        counts[~is_exact] = batches.count_points(self._storage, self._head.get_views, request)
        return counts

    def has_points(self, addresses: Ints) -> NDArray[np.bool_]:
        heads = self._head.get_views(addresses)
        has_points: NDArray[np.bool_] = self._storage.snapshot.series_index.get_rows(addresses)["count"] > 0
        for head in heads:
            has_points |= head.rows["count"] > 0
        return has_points

    def list_groups(self, groups: Ranges = FULL_RANGE) -> Ints:
        """Return those of `groups` that have points."""
        numbers = get_group(self._list_addresses(Selection(groups), 0, MAX))
        return numbers[np.diff(numbers, prepend=-1) > 0]

    def _get_stats(self, addresses: Ints) -> tuple[SeriesStats, NDArray[np.bool_]]:
        heads = self._head.get_views(addresses)
        return _merge_stats(self._storage.snapshot.series_index.get_rows(addresses), heads)

    def _list_addresses(
        self, series: Selection | Ints, start_address: int, limit: int, extra: HeadBlock | None = None
    ) -> Ints:
        """Return the first `limit` selected addresses from `start_address` on that have points."""
        if not isinstance(series, Selection):
            series = series[series.searchsorted(start_address) :]
            has_points = self.has_points(series)
            return series[has_points | (extra.get_view(series).rows["count"] > 0) if extra else has_points][:limit]
        spans = series.groups.spans if series.tags else ()
        if len(spans) > _MAX_SEPARATE_RANGES:
            spans = ((spans[0][0], spans[-1][1]),)
        parts, count, page_size = [np.zeros(0, np.int64)], 0, limit
        for first_group, last_group in spans:
            first = max(make_address(first_group, series.tags.spans[0][0]), start_address)
            last = make_address(last_group, series.tags.spans[-1][1])
            while first <= last and count < limit:
                listed = self._list_range(first, last, page_size, extra)
                parts.append(listed[series.mask(listed)])
                count += len(parts[-1])
                first = listed.item(-1) + 1 if len(listed) == page_size else MAX_ADDRESS + 1
                page_size = min(4 * page_size, MAX)
        return np.concatenate(parts)[:limit]

    def _list_range(self, first_address: int, last_address: int, limit: int, extra: HeadBlock | None) -> Ints:
        parts = self._head.list_addresses(first_address, last_address, limit)
        parts.append(self._storage.snapshot.series_index.list_addresses(first_address, last_address, limit))
        if extra:
            parts.append(extra.list_addresses(first_address, last_address, limit))
        parts = [part for part in parts if len(part)] or parts
        if all(np.array_equal(part, parts[0]) for part in parts[1:]):
            return parts[0]
        addresses = np.sort(np.concatenate(parts), kind="stable")
        return addresses.compress(np.append(True, addresses[1:] != addresses[:-1]))[:limit]


def _merge_stats(rows: IndexRows, heads: list[HeadView]) -> tuple[SeriesStats, NDArray[np.bool_]]:
    """Return the statistics of sealed and unsealed points together, and whose count is exact."""
    stats, is_exact = np.empty(len(rows), SERIES_STATS), rows["flags"] == 0
    for name in SERIES_STATS.names or ():
        stats[name] = rows[name]
    for newer in (head.rows for head in heads):
        overlaps = (newer["first_x"] <= stats["last_x"]) & (newer["last_x"] >= stats["first_x"])
        is_exact &= (newer["is_sorted"] != 0) & ~(overlaps & (newer["count"] > 0))
        is_later = (newer["last_x"] >= stats["last_x"]) & (newer["count"] > 0)
        stats["last_y"] = np.where(is_later, newer["last_y"], stats["last_y"])
        stats["count"] += newer["count"]
        stats["first_x"] = np.minimum(stats["first_x"], newer["first_x"])
        stats["last_x"] = np.maximum(stats["last_x"], newer["last_x"])
    return stats, is_exact


def _count_selected(series: Selection | Ints, first_address: int, last_address: int) -> int:
    """Return how many addresses of a range are selected, with or without points."""
    if not isinstance(series, Selection):
        return int(series.searchsorted(last_address, "right") - series.searchsorted(first_address))
    groups = np.arange(get_group(first_address), get_group(last_address) + 1)
    groups = groups[series.groups.mask(groups)]
    first_tags = np.where(groups == get_group(first_address), get_tag(first_address), 0)
    last_tags = np.where(groups == get_group(last_address), get_tag(last_address), MAX_TAG)
    return sum(
        int((np.minimum(last_tags, last) - np.maximum(first_tags, first) + 1).clip(0).sum())
        for first, last in series.tags.spans
    )
