"""Runs seals, purges, sweeps and compactions in one thread beside the commits. Domains take turns, a step each."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from metric_broker.model.errors import BrokerError
from metric_broker.model.limits import MIB
from metric_broker.store import seal_policy
from metric_broker.store.database.disk_space import DiskSpaceMonitor
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.journal.record import RecordKind
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_EVENT_BYTES = MIB // 4
_DOMAINS_PER_EVENT = 16
"""`schedule_work` visits every Domain, so it runs once for this many Domains' worth of events, and every second.

An event is a job, a step, or `_EVENT_BYTES` of records. So the cost of each does not grow with the number of Domains.
"""


class MaintenanceScheduler:
    def __init__(
        self, store: Store, disk_space: DiskSpaceMonitor | None, request_seal: Callable[[DomainStore], object]
    ) -> None:
        self._store, self._disk_space, self._request_seal = store, disk_space, request_seal
        self._has_work = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "maintenance")
        self._candidates: set[DomainStore] = set()
        """The stores that may have work."""
        self._event_count = 0.0
        self._failures: dict[str, BrokerError] = {}
        """By Domain, why its last step failed."""
        self._awaiting_retry: set[DomainStore] = set()
        self.throttled_domains: set[str] = set()
        """The Domains whose writes must wait until sealing has freed head memory."""
        self.on_unthrottle: Callable[[], None] = lambda: None
        self.write_block_reason: str | None = None
        """Set while the head is full and cannot be sealed. Pubs are then rejected, where otherwise they would wait."""

    def count_applied_entry(self, store: DomainStore, entry: JournalEntry) -> None:
        self._event_count += len(entry.data) / _EVENT_BYTES + (entry.kind != RecordKind.OPS)
        if store.jobs:
            self.add_candidate(store)

    def add_candidate(self, store: DomainStore) -> None:
        self._candidates.add(store)
        self._has_work.set()

    def schedule_work_if_due(self) -> None:
        is_blocking_writes = self.throttled_domains or self.write_block_reason
        if is_blocking_writes or self._event_count >= max(len(self._store.domain_stores) / _DOMAINS_PER_EVENT, 1):
            self.schedule_work()

    def _is_disk_full(self) -> bool:
        return bool(self._disk_space and self._disk_space.get_shortage_message())

    def schedule_work(self) -> None:
        self._event_count = 0
        stores = self._store.domain_stores
        maintained = [store for name, store in stores.items() if self._store.get_lease(name)]
        for store in seal_policy.find_domains_to_seal(maintained, self._store.clock(), self._is_disk_full):
            self._request_seal(store)
        self._candidates = {store for store in stores.values() if store.has_maintenance_work()}
        if self._candidates:
            self._has_work.set()
        over_budget = {store.domain.name for store in seal_policy.find_domains_to_throttle(stores.values())}
        failure = next((error for name, error in self._failures.items() if name in over_budget), None)
        self.write_block_reason = f"Sealing fails: {failure}" if failure else None
        was_throttled, self.throttled_domains = self.throttled_domains, set() if failure else over_budget
        if was_throttled - self.throttled_domains:
            self.on_unthrottle()

    async def run(self) -> None:
        with self._thread:
            while True:
                await self._has_work.wait()
                while store := self._store.find_next_domain_to_maintain(self._candidates - self._awaiting_retry):
                    await self._run_step(store)
                    self._event_count += 1
                    self.schedule_work_if_due()
                self._candidates.clear()
                self._has_work.clear()

    async def _run_step(self, store: DomainStore) -> None:
        name, loop = store.domain.name, asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self._thread, self._store.run_maintenance, store, not self._is_disk_full())
        except BrokerError as error:
            if name not in self._failures:
                log.error("Maintenance of Domain %s failed, and will be retried: %s", name, error)
            self._failures[name] = error
            self._awaiting_retry.add(store)
            loop.call_later(_RETRY_SECONDS, self._retry_store, store)
        else:
            self._failures.pop(name, None)

    def _retry_store(self, store: DomainStore) -> None:
        self._awaiting_retry.discard(store)
        if self._store.domain_stores.get(store.domain.name) is store:
            self.add_candidate(store)
