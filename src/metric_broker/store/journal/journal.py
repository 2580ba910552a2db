"""One Domain's journal: the ordered records from which all other stored state is derived."""

import secrets
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from metric_broker.kernels.decorators import kernel
from metric_broker.model.batch import Ops
from metric_broker.model.errors import CorruptionError
from metric_broker.model.limits import MIB
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import DAY, Clock, format_time
from metric_broker.store.database.interface import Database, Transaction
from metric_broker.store.deletions import Purge
from metric_broker.store.integrity import checksum
from metric_broker.store.integrity.corrupt_ranges import Extent
from metric_broker.store.journal import sequencer
from metric_broker.store.journal.record import JournalRecord, RecordKind, read_attachments, read_deletion, read_points
from metric_broker.store.rule_tables import list_threshold_cursors

_BATCH_RECORDS = 2000
_BATCH_BYTES = MIB // 2
_TRIM_BYTES = 4 * MIB
_BETWEEN = "domain = ? AND (seq, position) > (?, ?) AND (seq, position) <= (?, ?)"


class JournalPosition(NamedTuple):
    """The position after a record. A record without points takes no seq, so `seq` alone is ambiguous."""

    seq: int
    position: int
    """The total size in bytes of all records up to here, including trimmed ones."""


class JournalEntry(NamedTuple):
    """A row of the journal table, without its Domain."""

    seq: int
    position: int
    previous_seq: int
    time: int
    """The last server time that the record used."""
    kind: int
    audited: int
    """How many audit entries the record yields."""
    first_address: int
    last_address: int
    first_x: int
    last_x: int
    data: bytes

    @property
    def start_position(self) -> JournalPosition:
        return JournalPosition(self.previous_seq, self.position - len(self.data))

    @property
    def end_position(self) -> JournalPosition:
        return JournalPosition(self.seq, self.position)

    @property
    def extent(self) -> Extent | None:
        """The bounds of its points, if any. They are stored outside `data`, to identify what corruption has lost."""
        extent = Extent(self.first_address, self.last_address, self.first_x, self.last_x)
        return extent if self.first_address <= self.last_address else None

    @property
    def is_intact(self) -> bool:
        return checksum.has_valid_checksum(self.data)

    def decode_points(self) -> Ops:
        """Return no points if the record is corrupt."""
        return read_points([self.data] if self.is_intact else []).points

    def read_attachment(self, name: str) -> bytes | None:
        """Return the record's attachment `name`, if it has one. The record must be intact."""
        return read_attachments(self.data).get(name)

    def describe_corruption(self) -> str:
        return (
            f"The journal record of {format_time(self.time)} is corrupt, "
            f"with the measurements after seq {self.previous_seq} up to seq {self.seq}"
        )


class Journal:
    def __init__(self, database: Database, domain_id: int, clock: Clock, window_bytes: int) -> None:
        self._database, self._domain_id, self._clock, self._window_bytes = database, domain_id, clock, window_bytes
        sql = "SELECT checkpoint_seq, checkpoint_position, checkpoint_time FROM domains WHERE id = ?"
        seq, position, self.time = database.query(sql, domain_id)[0]
        self.sealed = self.end = JournalPosition(seq, position)
        """Records up to `sealed`, the checkpoint, are no longer needed for recovery. Those up to `end` are applied."""
        self._window_start = JournalPosition(0, 0)
        self._seq_gap = 0
        sql = "SELECT seq, data FROM journal WHERE domain = ? AND kind = ? AND seq <= ? ORDER BY seq"
        rows = database.query(sql, domain_id, int(RecordKind.PURGE), seq)
        self._purges = [(purge_seq, _read_purged_group(data)) for purge_seq, data in rows]

    # Appending

    def build_entry(self, record: JournalRecord, previous: JournalEntry | None) -> JournalEntry:
        """Stamp and encode `record` to follow `previous`, or else `end`. The journal changes only in `advance`."""
        seq, position, last_time = (*previous.end_position, previous.time) if previous else (*self.end, self.time)
        wall_time = self._clock()
        # Seqs follow the clock, so that none is issued again after a backup is restored.
        first_seq = max(seq + 1 + self._seq_gap, wall_time)
        time = sequencer.compute_server_time(wall_time, last_time)
        time = sequencer.assign_seqs_and_times(record.points, first_seq, time, record.keeps_server_times)
        data = record.encode(first_seq, time)
        last_seq = first_seq + seq_count - 1 if (seq_count := record.seq_count) else seq
        summary = _summarize_points(record.points)
        kind, audited, extent = int(record.kind), len(record.events) + summary[0], summary[1:]
        return JournalEntry(last_seq, position + len(data), seq, time, kind, audited, *extent, data)

    def advance(self, entry: JournalEntry) -> None:
        if entry.seq > self.end.seq:
            self._seq_gap = 0
        if entry.kind == RecordKind.PURGE:
            self._purges.append((entry.seq, _read_purged_group(entry.data)))
        self.end, self.time = entry.end_position, entry.time

    def prevent_seq_reuse(self) -> None:
        """Call after recovery. If the clock is behind `end`, records lost to a restore may have taken the next seqs."""
        if self._clock() <= self.end.seq:
            self._seq_gap = secrets.randbelow(2**44)

    # Reading

    def read_batches(
        self,
        after: JournalPosition,
        until: JournalPosition,
        *,
        newest_first: bool = False,
        only_audited: bool = False,
        transaction: Transaction | None = None,
    ) -> Iterator[list[JournalEntry]]:
        """Yield the records between two positions in batches of bounded size. Each batch is ordered oldest first."""
        source = transaction or self._database
        condition = _BETWEEN + (" AND audited > 0" if only_audited else "")
        order = "seq DESC, position DESC" if newest_first else "seq, position"
        while positions := source.query(
            f"SELECT seq, position FROM journal WHERE {condition} ORDER BY {order} LIMIT {_BATCH_RECORDS}",
            *(self._domain_id, *after, *until),
        ):
            boundary = _find_batch_boundary(positions, _BATCH_BYTES)
            before_boundary = JournalPosition(boundary.seq, boundary.position - 1)
            span = (*before_boundary, *until) if newest_first else (*after, *boundary)
            sql = f"SELECT {', '.join(JournalEntry._fields)} FROM journal WHERE {condition} ORDER BY seq, position"
            if rows := source.query(sql, self._domain_id, *span):
                yield list(map(JournalEntry._make, rows))
            after, until = (after, before_boundary) if newest_first else (boundary, until)

    def read_points_after(self, seq: int, until: JournalPosition) -> tuple[Ops, int] | None:
        """Return the next batch of points after `seq` and the seq that it reaches, or None if it has been trimmed."""
        entries = next(self.read_batches(JournalPosition(seq, MAX), until), None)
        if not entries or entries[0].previous_seq > seq:
            return None
        for entry in entries:
            if not entry.is_intact:
                raise CorruptionError(entry.describe_corruption())
        return read_points([entry.data for entry in entries]).points, entries[-1].seq

    # The replay window

    def find_window_start(self) -> JournalPosition:
        """Return the position before the oldest record that is within the window's limits on bytes and age."""
        end = self.end
        rows = self._database.query(
            f"SELECT previous_seq, position - length(data) FROM journal WHERE {_BETWEEN}"
            " AND position - length(data) >= ? AND time >= ? ORDER BY seq, position LIMIT 1",
            *(self._domain_id, *self._window_start, *end, end.position - self._window_bytes, self._clock() - DAY),
        )
        self._window_start = max(self._window_start, JournalPosition(*rows[0]) if rows else end)
        return self._window_start

    def can_resume_from(self, cursor: int) -> bool:
        """Return whether this journal issued `cursor`, and the window holds all records after it."""
        oldest_seq = self.find_window_start().seq
        if cursor <= oldest_seq or cursor > self.end.seq:
            return cursor == oldest_seq
        sql = "SELECT substr(data, 1, 8) FROM journal WHERE domain = ? AND seq >= ? ORDER BY seq, position LIMIT 1"
        rows = self._database.query(sql, self._domain_id, cursor)
        return bool(rows) and int.from_bytes(rows[0][0], "little") <= cursor

    def list_purges_after(self, seq: int) -> list[tuple[int, int | None]]:
        """Return each purge's seq and Group. The Group is None if the record is corrupt."""
        purges = self._purges
        return purges[bisect_right(purges, seq, key=lambda purge: purge[0]) :]

    def trim(self, *, keep_window: bool = True) -> None:
        """Delete the records that are sealed and, with `keep_window`, outside the replay window.

        `keep_window` also keeps those that a threshold alert has yet to check, which it can read nowhere else.
        """
        bounds = [self.sealed]
        if keep_window:
            cursors = list_threshold_cursors(self._database, self._domain_id)
            bounds += [self.find_window_start(), *map(JournalPosition._make, cursors)]
        self.trim_until(min(bounds))

    def trim_until(self, until: JournalPosition) -> None:
        """Delete the records up to `until`, which must be sealed, in transactions short enough not to delay commits.

        Those after the MQTT checkpoint stay, because sessions and retained messages are recovered from them.
        """
        rows = self._database.query("SELECT seq, position FROM mqtt_checkpoints WHERE domain = ?", self._domain_id)
        until = min([until, *map(JournalPosition._make, rows)])
        self._window_start = max(self._window_start, until)
        sql = f"SELECT seq, position FROM journal WHERE {_BETWEEN} ORDER BY seq, position LIMIT {_BATCH_RECORDS}"
        while positions := self._database.query(sql, self._domain_id, 0, 0, *until):
            boundary = _find_batch_boundary(positions, _TRIM_BYTES)
            with self._database.write() as transaction:
                transaction.query(f"DELETE FROM journal WHERE {_BETWEEN}", self._domain_id, 0, 0, *boundary)
        del self._purges[: bisect_right(self._purges, until.seq, key=lambda purge: purge[0])]

    def move_checkpoint(self, transaction: Transaction, position: JournalPosition, time: int) -> None:
        sql = "UPDATE domains SET checkpoint_seq = ?, checkpoint_position = ?, checkpoint_time = ? WHERE id = ?"
        transaction.query(sql, *position, time, self._domain_id)


def _find_batch_boundary(positions: list[tuple[int, int]], max_bytes: int) -> JournalPosition:
    """Return the last of `positions` that lies within `max_bytes` of the first."""
    origin = positions[0][1]
    return JournalPosition(*positions[bisect_right(positions, max_bytes, key=lambda row: abs(row[1] - origin)) - 1])


def _read_purged_group(data: bytes) -> int | None:
    purge = read_deletion(RecordKind.PURGE, data) if checksum.has_valid_checksum(data) else None
    return purge.group if isinstance(purge, Purge) else None


@kernel
def _summarize_points(points: Ops) -> tuple[int, int, int, int, int]:
    """Return how many requested an ack, and then their `Extent`."""
    if not len(points):
        return 0, 1, 0, 0, 0
    ack_count, first_address, last_address, first_x, last_x = 0, MAX, MIN, MAX, MIN
    for point in points:
        ack_count += point["ack"]
        first_address, last_address = min(first_address, point["address"]), max(last_address, point["address"])
        first_x, last_x = min(first_x, point["x"]), max(last_x, point["x"])
    return ack_count, first_address, last_address, first_x, last_x
