"""Everything stored for one Domain. Records apply to the head in journal order, and jobs move the head to disk."""

import logging
from itertools import count, groupby

from metric_broker.model.batch import Ops
from metric_broker.model.numbers import MAX
from metric_broker.model.times import DAY, Clock
from metric_broker.store.audit.audit_log import AuditLog
from metric_broker.store.blocks import compaction, index_repair
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.database.interface import Database
from metric_broker.store.deletion_outcomes import Outcome, read_outcomes
from metric_broker.store.deletions import Deletion, Purge, Sweep
from metric_broker.store.head.head import Head
from metric_broker.store.jobs import JobRunner, SealJob
from metric_broker.store.journal import record
from metric_broker.store.journal.journal import Journal, JournalEntry, JournalPosition
from metric_broker.store.journal.record import RecordKind
from metric_broker.store.metadata.registry import Domain
from metric_broker.store.reader import Reader

log = logging.getLogger(__name__)

_maintenance_turns = count(1)


class DomainStore:
    """One thread applies records, one does maintenance, and any may read."""

    def __init__(self, database: Database, domain: Domain, clock: Clock, window_bytes: int) -> None:
        self.database, self.domain = database, domain
        # In this order: another node may be sealing, and the storage must be at least as new as these two.
        self.journal = Journal(database, domain.id, clock, window_bytes)
        finished_purges = read_outcomes(database, domain.id, self.journal.sealed.position + 1)
        self.storage = Storage(database, domain.id)
        self.corrupt_ranges = self.storage.corrupt_ranges
        self.head = Head(clock() // DAY, self.journal.end.seq)
        self.reader = Reader(self.head, self.storage, clock)
        self.audit = AuditLog(database, domain.id, self.journal)
        self._runner = JobRunner(self.storage, self.head, self.journal, self.audit)
        self.jobs = self._runner.jobs
        self.swept_day: int = database.query("SELECT swept_day FROM domains WHERE id = ?", domain.id)[0][0]
        self.last_maintenance_turn = 0
        self.active_record_count = 0
        """The records applied since the whole head was last frozen."""
        self.active_start_position, self.active_start_time = self.journal.end.position, clock()
        for entries in self.journal.read_batches(self.journal.sealed, JournalPosition(MAX, MAX)):
            self._recover_entries(entries, finished_purges)
        self.journal.prevent_seq_reuse()

    @property
    def deletion_count(self) -> int:
        """Grows after each purge or sweep, which may have removed series."""
        return self._runner.deletion_count

    @property
    def has_unsealed_purge(self) -> bool:
        return self._runner.has_unsealed_purge

    # Applying records

    def _recover_entries(self, entries: list[JournalEntry], outcomes: dict[int, Outcome]) -> None:
        for (kind, is_intact, _), group in groupby(
            entries, lambda entry: (entry.kind, entry.is_intact, entry.time // DAY)
        ):
            similar = list(group)
            if kind == RecordKind.OPS and is_intact:
                self.apply_entry(similar[-1], record.read_points([entry.data for entry in similar]).points)
                self.active_record_count += len(similar) - 1
                continue
            for entry in similar:
                if not is_intact:
                    log.error("Domain %s: %s", self.domain.name, entry.describe_corruption())
                    if entry.extent:
                        self.corrupt_ranges.unsealed[entry.position] = entry.extent
                if kind == RecordKind.PURGE and entry.position in outcomes:
                    self._recover_finished_purge(entry, outcomes[entry.position])
                else:
                    self.apply_entry(entry, entry.decode_points())

    def _recover_finished_purge(self, entry: JournalEntry, outcome: Outcome) -> None:
        """The purge sealed what it left of its series, so their points in the head are obsolete."""
        self._append_entry(entry, entry.decode_points())
        self.head.drop_series(outcome.first_address, outcome.last_address)
        self._runner.has_unsealed_purge = True
        purge = record.read_deletion(entry.kind, entry.data) if entry.is_intact else None
        if isinstance(purge, Purge) and purge.allows(outcome.match_count):
            self.corrupt_ranges.drop_unsealed_covered(purge)

    def _append_entry(self, entry: JournalEntry, points: Ops) -> None:
        if entry.time // DAY != self.head.active.day:
            if self.head.active.point_count:
                self.freeze_head()
            self.head.active.day = entry.time // DAY
        if not self.active_record_count:
            self.active_start_position, self.active_start_time = self.journal.end.position, entry.time
        self.active_record_count += 1
        self.head.append(points, entry.seq)
        self.journal.advance(entry)

    def apply_entry(self, entry: JournalEntry, points: Ops) -> SealJob | None:
        """Apply a committed record. For a seal or a deletion, return the job that will carry it out."""
        if entry.kind == RecordKind.OPS or not entry.is_intact:
            self._append_entry(entry, points)
            return None
        deletion = None if entry.kind == RecordKind.SEAL else record.read_deletion(entry.kind, entry.data)
        if isinstance(deletion, Sweep):
            self.swept_day = deletion.today
        self._append_entry(entry, points)
        return self.freeze_head(deletion)

    def freeze_head(self, deletion: Deletion | None = None) -> SealJob:
        if isinstance(deletion, Purge):
            self.head.freeze_series(deletion.first_address, deletion.last_address)
        else:
            self.head.freeze_active()
            self.active_record_count = 0
        self.jobs.append(job := SealJob(self.journal.end, self.journal.time, deletion))
        return job

    def get_head_size(self) -> tuple[int, int]:
        """Return the count of unsealed points, and the bytes of memory that they take."""
        size = self.head.measure_size()
        return size.point_count, size.total_bytes

    # Maintenance

    def get_pending_deletions(self) -> list[SealJob]:
        return [job for job in list(self.jobs) if job.deletion]

    def has_maintenance_work(self) -> bool:
        return self._runner.has_work

    def run_maintenance_step(self, keep_replay_window: bool = True) -> None:
        """Do a bounded part of the oldest job, or else of compaction. After a failure, it may be called again.

        Without `keep_replay_window`, a deletion also frees all sealed journal records.
        """
        self.last_maintenance_turn = next(_maintenance_turns)
        self._runner.run_step(keep_replay_window)

    def run_next_job(self) -> None:
        job = self.jobs[0]
        while self.jobs and self.jobs[0] is job:
            self.run_maintenance_step()

    def follow_maintenance(self, checkpoint: JournalPosition, *, has_lease: bool = False) -> bool:
        """Take over the results of the jobs that another node has done. Return whether there were any."""
        self.last_maintenance_turn = next(_maintenance_turns)
        has_followed = self._runner.follow(checkpoint)
        if not has_lease:
            self._runner.stop_compacting()
        return has_followed

    def reload_storage(self) -> None:
        """Load what another node, or a commit with an unknown outcome, may have changed."""
        self._runner.restart()

    def interrupt_maintenance(self) -> None:
        """Make maintenance fail at its next commit. The next start continues it."""
        self.storage.is_interrupted = True

    def abandon_jobs(self) -> None:
        """For a store that a freshly loaded one replaces."""
        self._runner.abandon()

    def seal_all(self) -> None:
        """Move the whole head to disk. No other thread may use this store meanwhile."""
        self.freeze_head()
        while self.jobs:
            self.run_next_job()

    def compact(self) -> None:
        """Seal everything, and rewrite it at its smallest. No other thread may use this store meanwhile."""
        self.seal_all()
        for steps in (compaction.repack_storage(self.storage), index_repair.rebuild_index_rows(self.storage)):
            for _ in steps:
                pass
