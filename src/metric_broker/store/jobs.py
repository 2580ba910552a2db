"""The maintenance of one Domain, as steps of bounded cost: its jobs in journal order, and compaction in between.

Every job first seals the head block that was frozen for it. A purge freezes only the series that it names, and is done
once its outcome is stored. Any other job freezes the whole head, and is done once the checkpoint has moved. So a seal
cannot write purged points back, a purge cannot reach later points, and after a crash it is enough to run the
unfinished job again.
"""

from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from metric_broker.model.errors import OutcomeUnknownError
from metric_broker.store.audit.audit_log import AuditLog
from metric_broker.store.blocks import compaction, compaction_plan, deletion, index_repair, retention, seal
from metric_broker.store.blocks.rewrite import Steps
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.deletion_outcomes import insert_outcome, read_outcomes
from metric_broker.store.deletions import Deletion, Purge, Sweep
from metric_broker.store.head.head import Head
from metric_broker.store.journal.journal import Journal, JournalPosition


@dataclass(slots=True)
class SealJob:
    end: JournalPosition
    time: int
    deletion: Deletion | None
    deleted_count: Future[int] = field(default_factory=Future)
    """For a purge, the count of matching points, even if `max_deleted` rejects it; or `CHECKSUM_MISMATCH`."""
    is_sealed: bool = False
    known_count: int | None = None
    """Kept across retries, since a failed attempt may have deleted some of the points."""


class JobRunner:
    """One thread at a time runs steps or follows; the thread that applies records appends to `jobs`."""

    def __init__(self, storage: Storage, head: Head, journal: Journal, audit: AuditLog) -> None:
        self._storage, self._head, self._journal, self._audit = storage, head, journal, audit
        self._database, self._domain_id = storage.database, storage.domain_id
        self.jobs: deque[SealJob] = deque()
        self.deletion_count = 0
        self.has_unsealed_purge = False
        """Whether the journal has the records of purged points after its checkpoint, where trimming cannot reach."""
        self._steps: Steps | None = None
        self._keeps_replay_window = True
        self._may_need_compaction = bool(len(storage.snapshot.blocks) or storage.snapshot.version)
        self._has_compacted = False

    @property
    def has_work(self) -> bool:
        return bool(self.jobs or self._steps or self._may_need_compaction or self._storage.discarded_block_ids)

    def run_step(self, keep_replay_window: bool) -> None:
        """After a failure, the next call starts the job or the compaction again."""
        self._keeps_replay_window = keep_replay_window
        steps, self._steps = self._steps or (self._run_job(self.jobs[0]) if self.jobs else self._compact()), None
        if next(steps, StopIteration) is not StopIteration:
            self._steps = steps

    def restart(self) -> None:
        """Forget the work in progress, which another node may have continued."""
        self._steps, self._may_need_compaction = None, True
        self._storage.reload()

    def follow(self, checkpoint: JournalPosition) -> bool:
        """Take over the results of the jobs that another node has done. Return whether there were any."""
        jobs, finished = list(self.jobs), []
        has_deletions = any(job.deletion for job in jobs)
        outcomes = read_outcomes(self._database, self._domain_id, jobs[0].end.position) if has_deletions else {}
        for job in jobs:
            if job.end > checkpoint and not (isinstance(job.deletion, Purge) and job.end.position in outcomes):
                break
            finished.append(job)
        if finished:
            self.restart()
        for job in finished:
            self._drop_job()
            _resolve(
                job, outcomes[job.end.position].match_count if job.deletion and job.end.position in outcomes else 0
            )
        return bool(finished)

    def stop_compacting(self) -> None:
        """Leave compaction to the node that holds the lease."""
        self._steps, self._may_need_compaction = None, False
        self._storage.discarded_block_ids.clear()

    def abandon(self) -> None:
        self._storage.is_interrupted = True
        for job in list(self.jobs):
            with suppress(InvalidStateError):
                job.deleted_count.set_exception(OutcomeUnknownError("This node has missed records of the journal"))

    def _compact(self) -> Steps:
        yield from index_repair.rebuild_index_rows(self._storage)
        if task := compaction_plan.plan_compaction(self._storage.snapshot.blocks):
            self._has_compacted = True
            yield from compaction.run_task(self._storage, task)
            return
        if self._has_compacted:
            self._database.reclaim_space()
        self._may_need_compaction = self._has_compacted = False

    def _run_job(self, job: SealJob) -> Steps:
        storage = self._storage
        if not job.is_sealed:
            storage.corrupt_ranges.seal(job.end.position)
            yield from seal.seal_head(storage, self._head.get_oldest_frozen())
            job.is_sealed = True
        if isinstance(job.deletion, Purge):
            yield from self._run_purge(job, job.deletion)
        else:
            self._audit.seal(job.end)
        if isinstance(job.deletion, Sweep):
            for deleted_count in retention.run_sweep(storage, job.deletion):
                job.known_count = (job.known_count or 0) + deleted_count
                yield
            self._audit.expire(job.deletion)
        yield from index_repair.rebuild_index_rows(storage)
        self._finish_job(job)

    def _run_purge(self, job: SealJob, purge: Purge) -> Steps:
        storage = self._storage
        if job.known_count is None:
            job.known_count = deletion.count_purged_points(storage, purge)
        if purge.allows(job.known_count):
            addresses = storage.snapshot.series_index.list_addresses(purge.first_address, purge.last_address)
            for _ in deletion.delete_points(storage, addresses, deletion.PurgeRule(purge)):
                yield
            storage.corrupt_ranges.delete_covered(purge)

    def _finish_job(self, job: SealJob) -> None:
        is_purge, has_deleted = isinstance(job.deletion, Purge), bool(job.deletion) or self.has_unsealed_purge
        with self._database.write() as transaction:
            if not is_purge:
                self._journal.move_checkpoint(transaction, job.end, job.time)
            if isinstance(job.deletion, Sweep):
                transaction.query("UPDATE domains SET swept_day = ? WHERE id = ?", job.deletion.today, self._domain_id)
            if job.deletion:
                insert_outcome(transaction, self._domain_id, job.end.position, job.deletion, job.known_count or 0)
        self._drop_job()
        self._may_need_compaction = True
        try:
            trims_window = has_deleted and not self._keeps_replay_window
            if trims_window or not is_purge:
                self._journal.trim(keep_window=not trims_window)
            if trims_window or isinstance(job.deletion, Sweep) or job.known_count:
                self._database.reclaim_space()
        finally:
            _resolve(job, job.known_count or 0)

    def _drop_job(self) -> None:
        """Call once the storage snapshot has the result of the oldest job."""
        job = self.jobs[0]
        self._head.drop_oldest_frozen()
        self.has_unsealed_purge = isinstance(job.deletion, Purge)
        if not self.has_unsealed_purge:
            self._journal.sealed = job.end
        self._storage.corrupt_ranges.drop_unsealed(job.end.position)
        self.deletion_count += job.deletion is not None
        self.jobs.popleft()


def _resolve(job: SealJob, count: int) -> None:
    with suppress(InvalidStateError):  # abandoned meanwhile
        job.deleted_count.set_result(count)
