"""Reads the points that a forward has yet to send. These calls block.

Recent points come from the journal. Before that is trimmed, the records that could not be sent are reduced to spans,
of which each Group has a bounded number, and their points are later read from storage.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from metric_broker.forwarding.codec import SeriesPoints
from metric_broker.kernels.decorators import Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model.addresses import MAX_TAG, Ranges, Selection, get_group, get_tag, make_address
from metric_broker.model.errors import CorruptionError
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import HOUR, MINUTE
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.forwarding.state import Held, Progress, Span, find_record_after

CORRUPT_PREFIX = "its points cannot be read: "
"""Starts the reason for which the site itself holds an address."""

_MAX_SPANS_PER_GROUP = 8
_MAX_SPANS_PER_READ = 500
_MIN_GAP = MINUTE
"""Points whose x are closer than this share a span."""
_MAX_JOURNAL_AGE = 6 * HOUR
_POINTS_PER_FOLD = 1_000_000

_Rows = tuple[Ints, Ints, Ints]
"""Addresses, x and y."""


class PendingPoints(NamedTuple):
    points: SeriesPoints
    seq: int
    spans: list[Span]
    """`seq` and `spans` are those of the progress once the points are stored."""
    is_history: bool
    corrupt: Held


class Backlog:
    def __init__(self, domain_store: DomainStore, groups: Ranges, replay_window_bytes: int) -> None:
        self._journal, self._reader, self._groups = domain_store.journal, domain_store.reader, groups
        self._database, self._domain_id = domain_store.database, domain_store.domain.id
        self._max_journal_bytes = replay_window_bytes // 4

    def restart(self, progress: Progress) -> Progress:
        """Return a progress from which all stored points are sent."""
        seq = self._journal.end.seq
        groups = self._reader.list_groups()
        return replace(
            progress, seq=seq, spans=[_build_group_span(group) for group in groups[self._groups.mask(groups)].tolist()]
        )

    def read_points(self, progress: Progress, max_count: int) -> PendingPoints | None:
        """Return the next points, history first; or None if the journal has lost some, and a restart is needed."""
        assert progress.seq is not None
        if progress.spans:
            return self._read_history(progress.seq, progress.spans, max_count)
        if (result := self._read_journal(progress.seq, max_count)) is None:
            return None
        return PendingPoints(SeriesPoints.from_rows(*result[0]), result[1], [], False, {})

    # The journal

    def _read_journal(self, seq: int, max_count: int) -> tuple[_Rows, int] | None:
        """Return the forwarded points among about `max_count` after `seq`, and the seq that they reach."""
        parts, end, count = [], self._journal.end, 0
        while seq < end.seq and count < max_count:
            try:
                result = self._journal.read_points_after(seq, end)
            except CorruptionError:
                result = None
            if result is None:
                return None
            points = result[0][result[0]["seq"].searchsorted(seq, "right") :]
            seq = result[1] if len(points) <= max_count - count else int(points["seq"][max_count - count - 1])
            points = points[: max_count - count]
            count += len(points)
            is_forwarded = self._groups.mask(get_group(points["address"]))
            parts.append(
                (points["address"][is_forwarded].astype(np.int64), *(points[name][is_forwarded] for name in "xy"))
            )
        return _concatenate_rows(parts), seq

    def must_fold(self, progress: Progress, now: int) -> bool:
        """Return whether the journal records after `progress.seq` are at risk of being trimmed."""
        end = self._journal.end
        if progress.seq is None or progress.seq >= end.seq:
            return False
        oldest = find_record_after(self._database, self._domain_id, progress.seq)
        return not oldest or end.position - oldest[0] > self._max_journal_bytes or now - oldest[1] > _MAX_JOURNAL_AGE

    def fold(self, progress: Progress) -> Progress:
        """Return a progress that has spans in place of the journal's records."""
        assert progress.seq is not None
        seq, spans, end_seq = progress.seq, progress.spans, self._journal.end.seq
        while seq < end_seq:
            if (result := self._read_journal(seq, _POINTS_PER_FOLD)) is None:
                return self.restart(progress)
            (addresses, x, _), seq = result
            spans = merge_spans([*spans, *build_covering_spans(addresses, x)])
        return replace(progress, seq=seq, spans=spans)

    # Stored history

    def _read_history(self, seq: int, spans: list[Span], max_count: int) -> PendingPoints:
        parts, corrupt, stack, count = [], Held(), spans[::-1], 0
        for _ in range(_MAX_SPANS_PER_READ):
            if not stack or count == max_count:
                break
            span = stack.pop()
            try:
                rows, remainder = self._read_span(span, max_count - count)
            except CorruptionError as error:
                if span.first_address == span.last_address:
                    corrupt[span.first_address] = f"{CORRUPT_PREFIX}{error}"
                else:  # find the series that are affected
                    addresses = self._reader.list_series(_build_selection(span))["address"].tolist()
                    stack += [Span(address, address, span.first_x, span.last_x) for address in reversed(addresses)]
                continue
            parts.append(rows)
            stack += remainder[::-1]
            count += len(rows[0])
        return PendingPoints(SeriesPoints.from_rows(*_concatenate_rows(parts)), seq, stack[::-1], True, corrupt)

    def _read_span(self, span: Span, max_count: int) -> tuple[_Rows, list[Span]]:
        """Return its first points, and the spans that hold the rest."""
        addresses = self._reader.find_addresses(_build_selection(span))
        parts, count = [], 0
        for batch in self._reader.select(addresses, span.first_x, span.last_x, limit=max_count):
            parts.append((batch.addresses.repeat(np.diff(batch.offsets)), batch.x, batch.y))
            if (count := count + len(batch.x)) >= max_count:
                point_addresses, x, y = (column[:max_count] for column in _concatenate_rows(parts))
                address = point_addresses.item(-1)
                remainder = (
                    Span(address, address, x.item(-1) + 1, span.last_x),
                    span._replace(first_address=address + 1),
                )
                return (point_addresses, x, y), [
                    part
                    for part in remainder
                    if part.first_address <= part.last_address and part.first_x <= part.last_x
                ]
        return _concatenate_rows(parts), []


def _concatenate_rows(parts: list[tuple[Ints, ...]] | list[_Rows]) -> _Rows:
    addresses, x, y = (np.concatenate([np.empty(0, np.int64), *(part[index] for part in parts)]) for index in range(3))
    return addresses, x, y


def _build_selection(span: Span) -> Selection:
    group, tags = get_group(span.first_address), (get_tag(span.first_address), get_tag(span.last_address))
    return Selection(Ranges(((group, group),)), Ranges((tags,)))


def _build_group_span(group: int, first_x: int = MIN, last_x: int = MAX) -> Span:
    return Span(make_address(group), make_address(group, MAX_TAG), first_x, last_x)


def build_covering_spans(addresses: Ints, x: Ints) -> list[Span]:
    """Return spans of whole Groups that contain these points."""
    groups = get_group(addresses)
    order = groups.astype(np.uint16).argsort(kind="stable")
    groups, x = groups[order], x[order]
    spans = []
    for start, end in pairwise([*np.diff(groups, prepend=-1).nonzero()[0].tolist(), len(groups)]):
        distinct = find_distinct(x[start:end])
        spans += [_build_group_span(groups.item(start), *bounds) for bounds in _join_ranges(distinct, distinct)]
    return spans


def merge_spans(spans: list[Span]) -> list[Span]:
    """Return spans that contain `spans`, with a bounded number for each range of addresses."""
    bounds_by_addresses: defaultdict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for span in spans:
        bounds_by_addresses[span.first_address, span.last_address].append((span.first_x, span.last_x))
    return [
        Span(*addresses, *joined)
        for addresses, bounds in bounds_by_addresses.items()
        for joined in (bounds if len(bounds) == 1 else _join_ranges(*np.array(sorted(bounds)).T))
    ]


def _join_ranges(starts: Ints, ends: Ints) -> list[tuple[int, int]]:
    """Join inclusive ranges that are sorted by start, leaving only the widest gaps open."""
    ends = np.maximum.accumulate(ends)
    gaps = starts[1:].astype(np.float64) - ends[:-1]
    open_gaps = (gaps > _MIN_GAP).nonzero()[0]
    splits = np.sort(open_gaps[(-gaps[open_gaps]).argsort()[: _MAX_SPANS_PER_GROUP - 1]])
    return list(zip(starts[np.append(0, splits + 1)].tolist(), ends[np.append(splits, -1)].tolist(), strict=True))
