"""Group commit: one commit is in flight, and the records that arrive meanwhile form the next.

The committer alone applies records, its own node's and those of other nodes, so they have one order everywhere.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from metric_broker.broker.futures import reject_future, resolve_future
from metric_broker.broker.maintenance.scheduler import MaintenanceScheduler
from metric_broker.broker.write.listeners import CommittedRecord, JournalListener
from metric_broker.model.batch import Ops
from metric_broker.model.errors import BrokerError
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

_POINTS_PER_COMMIT = 100_000
_RECORDS_PER_COMMIT = 500
_STALL_SECONDS = 5


def _discard_result(_: object) -> None:
    pass


class PendingRecord(NamedTuple):
    domain_store: DomainStore
    record: JournalRecord
    on_commit: Callable[[JournalEntry], object] = _discard_result
    """Called once the record is durable and before it is applied, so that acks precede deliveries."""
    on_failure: Callable[[BrokerError], object] = _discard_result
    """Called instead, with `OutcomeUnknownError` if the record may have been stored."""
    on_applied: Callable[[CommittedRecord], object] = _discard_result
    """Called after the listeners."""


PrepareRecord = Callable[[], PendingRecord | None]
"""Called while the next commit is being formed, when every earlier commit has been applied."""


class Committer:
    def __init__(self, store: Store, maintenance: MaintenanceScheduler) -> None:
        self._store, self._maintenance = store, maintenance
        self.listeners: list[JournalListener] = []
        self._queues: dict[str | None, deque[PrepareRecord]] = {}
        """By Domain name, in the order in which the Domains are served."""
        self._sync_requests: dict[str, asyncio.Future[BrokerError | None]] = {}
        self._has_work, self._is_idle = asyncio.Event(), asyncio.Event()
        self._executor = ThreadPoolExecutor(1, "commit")
        self._busy_since: float | None = None
        self.round_number = 0
        """Incremented before each commit is formed."""
        self.commit_count = 0
        self.last_error: BrokerError | None = None
        """Why the last commit failed, if it did."""
        maintenance.on_unthrottle = self._has_work.set

    def enqueue(self, domain_name: str | None, prepare: PrepareRecord) -> None:
        """Call `prepare` for the next commit, or later while `domain_name` is throttled. Its calls keep their order.

        Pass None for a record without points, which must not wait for head memory.
        """
        if domain_name in self._queues:
            self._queues[domain_name].append(prepare)
        else:
            self._queues[domain_name] = deque([prepare])
        self._is_idle.clear()
        self._has_work.set()

    async def append(self, domain_name: str, record: JournalRecord) -> CommittedRecord:
        """Commit `record` to a loaded Domain, and return once it has been applied. Raises `BrokerError`."""
        result: asyncio.Future[CommittedRecord] = asyncio.get_running_loop().create_future()
        pending = PendingRecord(
            self._store.get_domain_store(domain_name),
            record,
            on_failure=partial(reject_future, result),
            on_applied=partial(resolve_future, result),
        )
        self.enqueue(domain_name if len(record.points) else None, lambda: pending)
        return await result

    def request_sync(self, domain_name: str) -> asyncio.Future[BrokerError | None]:
        """Return a future that resolves once all that any node committed before this call has been applied.

        Its result is the error that prevented that, if any.
        """
        if domain_name not in self._sync_requests:
            self._sync_requests[domain_name] = asyncio.get_running_loop().create_future()
            self._has_work.set()
        return self._sync_requests[domain_name]

    def get_health_error(self) -> str | None:
        if self._busy_since is not None and time.monotonic() - self._busy_since > _STALL_SECONDS:
            return f"The database has not responded for over {_STALL_SECONDS} s"
        return str(self.last_error) if self.last_error else None

    async def drain(self) -> None:
        await self._is_idle.wait()

    async def run(self) -> None:
        with self._executor:
            while True:
                if not self._queues:
                    self._is_idle.set()
                if not self._sync_requests and self._queues.keys() <= self._maintenance.throttled_domains:
                    self._has_work.clear()
                    await self._has_work.wait()
                if self._sync_requests:
                    await self._sync_domains()
                if pending_records := self._prepare_records():
                    await self._commit(pending_records)
                # The sockets are read first, so that what the acked senders have sent meanwhile joins the next commit.
                await asyncio.sleep(0)
                await asyncio.sleep(0)

    def _prepare_records(self) -> list[PendingRecord]:
        self.round_number += 1
        pending_records: list[PendingRecord] = []
        point_count = 0
        for domain_name in list(self._queues):
            if domain_name in self._maintenance.throttled_domains:
                continue
            queue = self._queues[domain_name]
            # A source that enqueues again while being prepared waits for the next commit, to keep its replies in order.
            for _ in range(len(queue)):
                if pending := queue.popleft()():
                    pending_records.append(pending)
                    point_count += len(pending.record.points)
                if is_full := point_count >= _POINTS_PER_COMMIT or len(pending_records) >= _RECORDS_PER_COMMIT:
                    break
            # Round robin, so that a Domain with a backlog cannot starve the others.
            if self._queues.pop(domain_name):
                self._queues[domain_name] = queue
            if is_full:
                break
        return pending_records

    async def _commit(self, pending_records: list[PendingRecord]) -> None:
        records = [(pending.domain_store, pending.record) for pending in pending_records]
        try:
            appended = await self._run_in_thread(partial(self._store.append_records, records))
        except BrokerError as error:
            for pending in pending_records:
                pending.on_failure(error)
            return
        if self.last_error:
            log.info("Commits succeed again")
        self.last_error, self.commit_count = None, self.commit_count + 1
        for pending, (domain_store, entry) in zip(pending_records, appended, strict=True):
            pending.on_commit(entry)
            pending.on_applied(self._apply_record(domain_store, entry, pending.record.points, pending.record))
        self._maintenance.schedule_work_if_due()

    def _apply_record(
        self, domain_store: DomainStore, entry: JournalEntry, points: Ops, local_record: JournalRecord | None
    ) -> CommittedRecord:
        committed = CommittedRecord(domain_store, entry, points, local_record, domain_store.apply_entry(entry, points))
        for listener in self.listeners:
            listener.on_record(committed)
        self._maintenance.count_applied_entry(domain_store, entry)
        return committed

    async def _sync_domains(self) -> None:
        requests, self._sync_requests = self._sync_requests, {}
        failure = None
        try:
            await self._run_in_thread(partial(self._store.fetch_remote_changes, requests))
        except BrokerError as error:
            failure = error
        for future in requests.values():
            future.set_result(failure)

    async def _run_in_thread[Result](self, operation: Callable[[], Result]) -> Result:
        self._busy_since = time.monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, operation)
        except BrokerError as error:
            if not self.last_error:
                log.error("Nothing can be stored: %s", error)
            self.last_error = error
            raise
        finally:
            self._busy_since = None
            self._apply_remote_changes()

    def _apply_remote_changes(self) -> None:
        while self._store.remote_changes:
            changes = self._store.remote_changes.popleft()
            for entry in changes.entries:
                self._apply_record(changes.domain_store, entry, entry.decode_points(), None)
            if changes.is_replaced:
                self.notify_reset(changes.domain_store.domain.name)
                self._maintenance.schedule_work()
            elif changes.has_finished_jobs:
                self._maintenance.add_candidate(changes.domain_store)
            self._maintenance.schedule_work_if_due()

    def notify_reset(self, domain_name: str) -> None:
        for listener in self.listeners:
            listener.on_reset(domain_name)
