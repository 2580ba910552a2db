"""Hands a Domain's journal records from the event loop to a lane's thread, each exactly once."""

import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.batch import OP, Ops
from metric_broker.store.deletions import Purge
from metric_broker.store.journal.journal import Journal, JournalEntry, JournalPosition
from metric_broker.store.journal.record import RecordKind, read_deletion

_MAX_QUEUED_POINTS = 1_000_000
_MAX_QUEUED_RECORDS = 10_000
_LARGE_RECORD_POINTS = 4096


class RecordBatch(NamedTuple):
    entries: Sequence[JournalEntry]
    points: Ops
    end: JournalPosition
    follows_gap: bool = False
    """Whether records before these have been trimmed from the journal unread."""

    def get_commit_times(self, seqs: Ints) -> Ints:
        last_seqs, times = np.array([(entry.seq, entry.time) for entry in self.entries]).T
        commit_times: Ints = times[last_seqs.searchsorted(seqs)]
        return commit_times

    def list_purges(self) -> list[tuple[int, Purge]]:
        """Return each purge with its seq."""
        entries = (entry for entry in self.entries if entry.kind == RecordKind.PURGE and entry.is_intact)
        deletions = ((entry.seq, read_deletion(entry.kind, entry.data)) for entry in entries)
        return [(seq, deletion) for seq, deletion in deletions if isinstance(deletion, Purge)]


class JournalFeed:
    """Recent records come from a bounded queue. Older ones, and any that it has dropped, are read from the journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._lock = journal, threading.Lock()
        self._start = self.end = journal.end
        self._records: list[tuple[JournalEntry, Ops]] = []
        self._point_count = 0

    def append_record(self, entry: JournalEntry, points: Ops) -> None:
        if self._point_count > _MAX_QUEUED_POINTS or len(self._records) > _MAX_QUEUED_RECORDS:
            self.discard_records()
        with self._lock:
            self._records.append((entry, points))
            self._point_count, self.end = self._point_count + len(points), entry.end_position

    def discard_records(self) -> tuple[JournalPosition, list[tuple[JournalEntry, Ops]]]:
        """Empty the queue. Return its start and its records."""
        with self._lock:
            queued = self._start, self._records
            self._start, self._records, self._point_count = self.end, [], 0
        return queued

    def read_batches(self, after: JournalPosition) -> Iterator[RecordBatch]:
        """Yield all records after `after`, and perhaps some earlier ones."""
        start, records = self.discard_records()
        if after < start:
            for entries in self._journal.read_batches(after, start):
                points = _concatenate_ops([entry.decode_points() for entry in entries])
                yield RecordBatch(entries, points, entries[-1].end_position, entries[0].start_position > after)
                after = entries[-1].end_position
        if after < start:
            yield RecordBatch([], _concatenate_ops([]), start, follows_gap=True)
        # Small records share a batch. Copying a large one would cost more than checking it.
        for is_large, group in groupby(records, lambda record: len(record[1]) >= _LARGE_RECORD_POINTS):
            for part in ([record] for record in group) if is_large else [list(group)]:
                entries = [entry for entry, _ in part]
                yield RecordBatch(entries, _concatenate_ops([points for _, points in part]), entries[-1].end_position)


def _concatenate_ops(parts: Sequence[Ops]) -> Ops:
    # NumPy would copy a structured array one field at a time.
    return parts[0] if len(parts) == 1 else np.frombuffer(b"".join([part.tobytes() for part in parts]), OP)
