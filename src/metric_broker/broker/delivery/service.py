"""The journal listener that passes each record to the subscribers of its Domain."""

import asyncio

from metric_broker.broker.delivery.subscription_registry import SubscriptionRegistry
from metric_broker.broker.futures import StartTask
from metric_broker.broker.write.listeners import CommittedRecord
from metric_broker.store.store import Store

_CONCURRENT_JOURNAL_READS = 2


class DeliveryService:
    def __init__(self, store: Store, start_task: StartTask) -> None:
        self._store, self._start_task = store, start_task
        self._registries: dict[str, SubscriptionRegistry] = {}
        self._read_slots = asyncio.Semaphore(_CONCURRENT_JOURNAL_READS)

    def get_registry(self, domain_name: str) -> SubscriptionRegistry:
        """The Domain must be loaded."""
        if domain_name not in self._registries:
            domain_store = self._store.get_domain_store(domain_name)
            self._registries[domain_name] = SubscriptionRegistry(domain_store, self._read_slots, self._start_task)
        return self._registries[domain_name]

    def on_record(self, committed: CommittedRecord) -> None:
        if registry := self._registries.get(committed.domain_store.domain.name):
            registry.deliver(committed.entry, committed.points)

    def on_reset(self, domain_name: str) -> None:
        if registry := self._registries.get(domain_name):
            domain_store = self._store.domain_stores.get(domain_name)
            registry.reset(domain_store)
            if domain_store is None:
                del self._registries[domain_name]

    def send_idle_heads(self) -> None:
        for registry in list(self._registries.values()):
            registry.send_idle_heads()
