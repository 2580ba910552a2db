"""The audit log. Its entries are read from journal records at first, and later sealed into rows by Group and day."""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise

import msgspec
import numpy as np
from numpy.typing import NDArray

from metric_broker.model.addresses import format_group
from metric_broker.model.errors import ConflictError, CorruptionError
from metric_broker.model.numbers import MAX
from metric_broker.model.ops import OpType
from metric_broker.model.times import DAY, format_time
from metric_broker.store.audit.entries import (
    ATTRIBUTES,
    DETAIL,
    GROUP,
    NO_DETAIL,
    ORDINAL,
    TIME,
    WITHOUT_GROUP,
    AuditEntries,
    Detail,
    EntryAttributes,
    add_ordinals,
    compress_entries,
    decompress_entries,
    extract_entries,
    set_error_code,
)
from metric_broker.store.database.interface import Database, Row, Transaction, insert_rows
from metric_broker.store.deletion_outcomes import read_outcome
from metric_broker.store.deletions import CHECKSUM_MISMATCH, Sweep
from metric_broker.store.integrity import checksum
from metric_broker.store.journal.journal import Journal, JournalEntry, JournalPosition

_ENTRIES_PER_SLICE = 1 << 17
_ROWS_PER_READ = 64

AuditCursor = tuple[int, int, int]
"""An entry's time, Group and `ORDINAL`, by which the log is ordered."""


class AuditLog:
    def __init__(self, database: Database, domain_id: int, journal: Journal) -> None:
        self._database, self._domain_id, self._journal = database, domain_id, journal

    def _read_checkpoint(self, source: Transaction) -> JournalPosition:
        sql = "SELECT audited_seq, audited_position FROM domains WHERE id = ?"
        return JournalPosition(*source.query(sql, self._domain_id)[0])

    def seal(self, until: JournalPosition) -> None:
        """Each slice commits with the log's own checkpoint, so that no entry is sealed twice."""
        records: list[JournalEntry] = []
        for batch in self._journal.read_batches(self._read_checkpoint(self._database), until, only_audited=True):
            records += batch
            if sum(entry.audited for entry in records) >= _ENTRIES_PER_SLICE or len(records) >= _ENTRIES_PER_SLICE // 4:
                self._seal_slice(records)
                records = []
        if records:
            self._seal_slice(records)

    def _seal_slice(self, records: list[JournalEntry]) -> None:
        end, rows, details = records[-1].end_position, [], list[Detail]()
        for _, day_records in groupby(records, lambda entry: entry.time // DAY):
            entries = extract_entries(list(day_records), details)
            starts = np.flatnonzero(np.diff(entries[GROUP], prepend=WITHOUT_GROUP - 1)).tolist()
            for start, stop in pairwise([*starts, entries.shape[1]]):
                part = entries[:, start:stop]
                first_time, last_time, group = int(part[TIME].min()), int(part[TIME].max()), int(part[GROUP, 0])
                data = compress_entries(part, details)
                rows.append((self._domain_id, last_time, group, end.position, first_time, data))
        with self._database.write() as transaction:
            insert_rows(transaction, "audit", rows)
            sql = "UPDATE domains SET audited_seq = ?, audited_position = ? WHERE id = ?"
            transaction.query(sql, *end, self._domain_id)

    def expire(self, sweep: Sweep) -> None:
        groups = list(sweep.groups)
        other_groups = f"group_number NOT IN ({','.join(map(str, [WITHOUT_GROUP - 1, *groups]))})"
        group_filters = {**{group: f"group_number = {group}" for group in groups}, WITHOUT_GROUP: other_groups}
        for group, group_filter in group_filters.items():
            first_day = max(sweep.get_first_retained_day(group), 0)
            expired, until = f"FROM audit WHERE domain = ? AND last_time < ? AND {group_filter}", first_day * DAY
            for shift in sweep.shifts:
                if (first_kept := max(shift.first_day, first_day - shift.day_count)) <= min(shift.last_day, first_day):
                    expired += f" AND last_time / {DAY} NOT BETWEEN {first_kept} AND {shift.last_day}"
            sql = f"SELECT last_time {expired} ORDER BY last_time LIMIT {_ROWS_PER_READ}"
            while rows := self._database.query(sql, self._domain_id, until):
                with self._database.write() as transaction:
                    transaction.query(f"DELETE {expired}", self._domain_id, rows[-1][0] + 1)

    def read_newest(
        self,
        limit: int,
        first_time: int,
        before: AuditCursor,
        contains_group: Callable[[int], bool],
        select_entries: Callable[[AuditEntries], NDArray[np.bool_]],
        details: list[Detail] | None = None,
    ) -> AuditEntries:
        """Return the newest entries before the cursor `before`, newest first. Their `DETAIL` indexes `details`."""
        matches = np.zeros((ORDINAL + 1, 0), np.int64)
        details = [] if details is None else details

        def is_too_old(time: int) -> bool:
            return time < first_time or (matches.shape[1] == limit and time < matches[TIME, -1])

        with self._database.read() as snapshot:
            for entries in self._read_candidates(snapshot, before[0], contains_group, is_too_old, details):
                self._add_purge_outcomes(snapshot, entries, details)
                time, group, ordinal = entries[TIME], entries[GROUP], entries[ORDINAL]
                wins_tie = (group < before[1]) | ((group == before[1]) & (ordinal < before[2]))
                in_range = (time >= first_time) & ((time < before[0]) | ((time == before[0]) & wins_tie))
                matches = np.hstack((matches, entries[:, in_range & select_entries(entries)]))
                matches = matches[:, np.lexsort((matches[ORDINAL], matches[GROUP], matches[TIME]))[: -limit - 1 : -1]]
                # Keep only the details of the matches, so that a long scan takes bounded memory.
                has_detail = matches[DETAIL] != NO_DETAIL
                details[:] = [details[index] for index in matches[DETAIL, has_detail].tolist()]
                matches[DETAIL, has_detail] = np.arange(len(details))
        return matches

    def _add_purge_outcomes(self, source: Transaction, entries: AuditEntries, details: list[Detail]) -> None:
        """A purge's entry is committed before the purge runs, so its count or its rejection is stored elsewhere."""
        indexes = np.flatnonzero(entries[DETAIL] != NO_DETAIL)
        attributes = EntryAttributes.unpack(entries[ATTRIBUTES, indexes])
        for index in indexes[(attributes.op_type == OpType.PURGE) & (attributes.code == 0)].tolist():
            detail = details[entries[DETAIL, index]]
            if (match_count := read_outcome(source, self._domain_id, detail.position)) is None:
                continue
            fields = msgspec.json.decode(detail.json)
            if match_count == CHECKSUM_MISMATCH:
                set_error_code(entries, index, ConflictError.code)
                fields["deleted"] = 0
            elif match_count > fields.get("max_deleted", match_count):
                set_error_code(entries, index, ConflictError.code)
                fields |= {"deleted": 0, "matched": match_count}
            else:
                fields["deleted"] = match_count
            details[entries[DETAIL, index]] = detail._replace(json=msgspec.json.encode(fields))

    def _read_unsealed_candidates(
        self, source: Transaction, last_time: int, is_too_old: Callable[[int], bool], details: list[Detail]
    ) -> Iterator[AuditEntries]:
        checkpoint, max_remaining_time = self._read_checkpoint(source), None
        for batch in self._journal.read_batches(
            checkpoint, JournalPosition(MAX, MAX), newest_first=True, only_audited=True, transaction=source
        ):
            if not is_too_old(max(entry.time for entry in batch)):
                yield add_ordinals(extract_entries([entry for entry in batch if entry.time <= last_time], details))
                continue
            # If the clock was set back, earlier records have later times.
            if max_remaining_time is None:
                between = "(seq, position) > (?, ?) AND (seq, position) <= (?, ?)"
                sql = f"SELECT coalesce(max(time), 0) FROM journal WHERE domain = ? AND {between}"
                max_remaining_time = source.query(sql, self._domain_id, *checkpoint, *batch[0].end_position)[0][0]
            if is_too_old(max_remaining_time):
                return

    def _read_candidates(
        self,
        source: Transaction,
        last_time: int,
        contains_group: Callable[[int], bool],
        is_too_old: Callable[[int], bool],
        details: list[Detail],
    ) -> Iterator[AuditEntries]:
        yield from self._read_unsealed_candidates(source, last_time, is_too_old, details)
        # A row lies within one day, which bounds the distance between its first and last entry.
        row_key: Row = (min(last_time + DAY, MAX), MAX >> 32, MAX)
        columns = "last_time, group_number, position"
        while row_keys := source.query(
            f"SELECT {columns} FROM audit WHERE domain = ? AND ({columns}) < (?, ?, ?) AND first_time <= ?"
            f" ORDER BY last_time DESC, group_number DESC, position DESC LIMIT {_ROWS_PER_READ}",
            *(self._domain_id, *row_key, last_time),
        ):
            for row_key in row_keys:
                row_last_time, group, _ = row_key
                if is_too_old(row_last_time):
                    return
                if contains_group(group):
                    sql = f"SELECT first_time, data FROM audit WHERE domain = ? AND ({columns}) = (?, ?, ?)"
                    row_first_time, data = source.query(sql, self._domain_id, *row_key)[0]
                    if not checksum.has_valid_checksum(data):
                        raise build_corruption_error(group, row_first_time, row_last_time)
                    yield decompress_entries(data, group, details)


def build_corruption_error(group: int, first_time: int, last_time: int) -> CorruptionError:
    owner = "without a Group" if group == WITHOUT_GROUP else f"of Group {format_group(group)}"
    return CorruptionError(
        f"The audit entries {owner} from {format_time(first_time)} to {format_time(last_time)} are corrupt"
    )
