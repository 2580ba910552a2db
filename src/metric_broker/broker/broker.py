"""Composes the broker's services, and is the entry point for the protocol servers. It runs on the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.broker.delivery.service import DeliveryService
from metric_broker.broker.delivery.subscription_registry import SubscriptionRegistry
from metric_broker.broker.futures import reject_future
from metric_broker.broker.maintenance.clock_monitor import ClockMonitor
from metric_broker.broker.maintenance.deletion import DeletionService
from metric_broker.broker.maintenance.loader import DomainLoader
from metric_broker.broker.maintenance.scheduler import MaintenanceScheduler
from metric_broker.broker.maintenance.seal_requests import SealRequester
from metric_broker.broker.maintenance.usage import DomainUsage
from metric_broker.broker.maintenance.workers import WorkerScheduler
from metric_broker.broker.write.audit_writer import AuditWriter
from metric_broker.broker.write.batch import Batch, SingleMessageBatch
from metric_broker.broker.write.committer import Committer, PendingRecord
from metric_broker.broker.write.listeners import CommittedRecord, JournalListener
from metric_broker.broker.write.publishing import (
    AdmissionCheck,
    BatchPublication,
    ExtendRecord,
    PublishStats,
    WriteServices,
    reject_pubs,
)
from metric_broker.model.batch import Ops
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BrokerError, UnavailableError
from metric_broker.model.times import Clock
from metric_broker.store.database.disk_space import DiskSpaceMonitor
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.store import Store


class _CredentialEvictor(NamedTuple):
    """The listener that discards a Domain's cached credentials, which a restore of the database may have removed."""

    credentials: Credentials

    def on_record(self, _: CommittedRecord) -> None:
        pass

    def on_reset(self, domain_name: str) -> None:
        self.credentials.evict_domain(domain_name)


class Broker:
    def __init__(
        self, store: Store, disk_space: DiskSpaceMonitor | None = None, running_clock: Clock = time.monotonic_ns
    ) -> None:
        """`running_clock` is monotonic. Where `store.clock` advances differently, the wall clock has been set."""
        self.store, self.disk_space = store, disk_space
        self.credentials = Credentials(store.registry)
        self.started_at = store.clock()
        self.publish_stats = PublishStats()
        self.admission_checks: dict[str, AdmissionCheck] = {}
        """By Domain name, an additional limit on what it may publish."""
        self.periodic_tasks: list[Callable[[], None]] = []
        """Called every second."""
        self.crashed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Fails on an unexpected exception, after which memory may be inconsistent. The journal is not."""
        self.usage = DomainUsage()
        self.maintenance = MaintenanceScheduler(store, disk_space, lambda store: seals.request_seal(store))
        self.committer = Committer(store, self.maintenance)
        seals: SealRequester = SealRequester(store, self.committer)
        self.audit = AuditWriter(store, self.committer, self.get_write_block_reason)
        self._clock_monitor = ClockMonitor(store.database, store.clock, running_clock)
        self.deletion = DeletionService(store, self.committer, self.audit, self._clock_monitor, self.start_task)
        self.workers = WorkerScheduler(store, self.start_task, self.catch_up_domain)
        self._delivery = DeliveryService(store, self.start_task)
        self.add_listener(self._delivery)
        self.add_listener(_CredentialEvictor(self.credentials))
        self._write_services = WriteServices(store, self._delivery, self.audit, self.publish_stats)
        self._block_reason_by_round: tuple[int, str | None] = (-1, None)
        self._blocking_operations: list[Callable[[], Awaitable[None]]] = [
            # A thread of its own, because requests can occupy all of the default ones for longer than a lease lasts.
            partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1, "refresh"), store.refresh_state),
            DomainLoader(store, self.committer, self.usage, self.workers, self.deletion, seals).update_loaded_domains,
            partial(asyncio.to_thread, self._save_state_if_due),
        ]
        self._blocking_tasks: dict[object, asyncio.Task[None]] = {}
        self._change_stamp = 0

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """On exit, every accepted op has had its reply. Unsealed points stay in the journal."""
        tasks = [self.start_task(self.committer.run()), self.start_task(self.maintenance.run())]
        loop = asyncio.get_running_loop()

        def on_remote_change(domain_name: str) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self.committer.request_sync, domain_name)

        self.store.watch_remote_changes(on_remote_change)
        self.maintenance.schedule_work()
        try:
            yield
            await self.workers.stop()
            await self.committer.drain()
            with suppress(BrokerError):
                self._save_state()
        finally:
            self.store.interrupt_maintenance()
            tasks += self._blocking_tasks.values()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self.store.leave_cluster()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a background task whose unhandled exception stops the server."""
        task = asyncio.create_task(coroutine)
        task.add_done_callback(lambda _: reject_future(self.crashed, None if task.cancelled() else task.exception()))
        return task

    def add_listener(self, listener: JournalListener) -> None:
        self.committer.listeners.append(listener)

    def get_subscription_registry(self, domain_name: str) -> SubscriptionRegistry:
        return self._delivery.get_registry(domain_name)

    def get_write_block_reason(self) -> str | None:
        """Return why pubs are rejected without an attempt to store them, if they are."""
        shortage = self.disk_space.get_shortage_message() if self.disk_space else None
        return self.maintenance.write_block_reason or shortage

    def get_health_error(self) -> str | None:
        """Return why nothing can be stored now, if so."""
        return self.get_write_block_reason() or self.committer.get_health_error() or self.store.get_health_error()

    # Admitting requests

    async def authenticate(self, domain_name: str | None, secret: str) -> Principal:
        """Return the principal of `secret` once its Domain is loaded and up to date. Raises `UnauthorizedError`.

        Without `domain_name`, any Domain matches. On the embedded store, a known credential needs no thread or SQL.
        """
        if (change_stamp := self.store.database.read_change_stamp()) != self._change_stamp:
            await asyncio.to_thread(self.store.registry.refresh)
            self._change_stamp = change_stamp
        principal = await self._resolve_secret(domain_name, secret)
        if self.store.is_up_to_date(principal.domain):
            return principal
        await self.sync_domain(principal.domain)
        return await self._resolve_secret(domain_name, secret)  # another node may have changed the key

    async def _resolve_secret(self, domain_name: str | None, secret: str) -> Principal:
        principal = self.credentials.find_cached(domain_name, secret)
        return principal or await asyncio.to_thread(self.credentials.authenticate, domain_name, secret)

    async def sync_domain(self, domain_name: str) -> None:
        """Load the Domain, and return once this node shows all that any node had acknowledged before the call."""
        self.usage.record_use(domain_name)
        if domain_name not in self.store.domain_stores:
            await asyncio.to_thread(self.store.get_domain_store, domain_name)
        await self.catch_up_domain(domain_name)

    async def catch_up_domain(self, domain_name: str) -> None:
        """Like `sync_domain`, for background work: it does not load the Domain, or count as a use that keeps it."""
        if self.store.is_up_to_date(domain_name):
            return
        if error := await asyncio.shield(self.committer.request_sync(domain_name)):
            raise UnavailableError(str(error))
        if domain_name not in self.store.domain_stores:
            raise UnavailableError(f"The Domain {domain_name} was unloaded")
        for job in self.store.list_remotely_finished_deletions(domain_name):
            await asyncio.shield(asyncio.wrap_future(job.deleted_count))

    # Publishing

    def submit_batch(
        self,
        domain_name: str,
        take_batch: Callable[[], Batch],
        *checks: AdmissionCheck,
        extend_record: ExtendRecord | None = None,
    ) -> None:
        """`take_batch` is called while the next commit is being formed, so it can include all that came until then."""

        def prepare_record() -> PendingRecord | None:
            all_checks = list(checks)
            if domain_check := self.admission_checks.get(domain_name):
                all_checks.append(domain_check)
            if self.get_round_block_reason():
                all_checks.append(reject_pubs)
            return BatchPublication(self._write_services, domain_name, take_batch()).prepare(all_checks, extend_record)

        self.committer.enqueue(domain_name, prepare_record)

    def get_round_block_reason(self) -> str | None:
        """Return `get_write_block_reason()`, evaluated once for the commit being formed because it is a system call."""
        if self._block_reason_by_round[0] != self.committer.round_number:
            self._block_reason_by_round = self.committer.round_number, self.get_write_block_reason()
        return self._block_reason_by_round[1]

    async def publish(
        self, principal: Principal, ops: Ops, *checks: AdmissionCheck, extend_record: ExtendRecord | None = None
    ) -> None:
        """Store and deliver pubs as one message. Afterwards each op has either its x or its error."""
        batch = SingleMessageBatch(principal, ops, asyncio.get_running_loop().create_future())
        self.submit_batch(principal.domain, lambda: batch, *checks, extend_record=extend_record)
        await batch.completion

    # Periodic tasks

    async def run_periodic_tasks(self) -> None:
        """Call every second."""
        self._delivery.send_idle_heads()
        self.audit.flush_overflow()
        self.maintenance.schedule_work()
        self.deletion.start_due_sweeps(self.started_at)
        if self.committer.last_error:
            self._probe_commits()
        if self.disk_space:
            self.disk_space.maintain_ballast()
            self.disk_space.log_shortage_changes()
        for task in self.periodic_tasks:
            task()
        # Each has its own task, so that one which waits for a lock does not delay the renewal of the leases.
        for operation in self._blocking_operations:
            if operation not in self._blocking_tasks or self._blocking_tasks[operation].done():
                self._blocking_tasks[operation] = self.start_task(_run_ignoring_broker_errors(operation))
        # The other periodic tasks must continue while the database hangs.
        await asyncio.wait(self._blocking_tasks.values(), timeout=0.5)
        self.workers.update_tasks()

    def _probe_commits(self) -> None:
        """Only a commit can show that commits work again."""
        for name, domain_store in self.store.domain_stores.items():
            if name in self.store.registry.domains:
                self.committer.enqueue(None, partial(PendingRecord, domain_store, JournalRecord()))
                return
        self.committer.last_error = None

    def _save_state_if_due(self) -> None:
        if self._clock_monitor.is_save_due():
            self._save_state()

    def _save_state(self) -> None:
        self._clock_monitor.save()
        self.credentials.save_usage()
        if (now := self._clock_monitor.read_trusted_time()) is not None:
            self.credentials.delete_expired_tokens(now)


async def _run_ignoring_broker_errors(operation: Callable[[], Awaitable[None]]) -> None:
    with suppress(BrokerError):  # `get_health_error` reports an unavailable database
        await operation()
