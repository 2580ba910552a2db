"""Loads the Domains that need maintenance and have no node, and unloads those that this node no longer needs."""

import asyncio
from functools import partial

from metric_broker.broker.maintenance.deletion import DeletionService
from metric_broker.broker.maintenance.seal_requests import SealRequester
from metric_broker.broker.maintenance.usage import DomainUsage
from metric_broker.broker.maintenance.workers import WorkerScheduler
from metric_broker.broker.write.committer import Committer
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.store import IdleAction, Store


class DomainLoader:
    def __init__(
        self,
        store: Store,
        committer: Committer,
        usage: DomainUsage,
        workers: WorkerScheduler,
        deletion: DeletionService,
        seals: SealRequester,
    ) -> None:
        self._store, self._committer, self._usage = store, committer, usage
        self._workers, self._deletion, self._seals = workers, deletion, seals

    async def update_loaded_domains(self) -> None:
        """Call every second."""
        required_names = await asyncio.to_thread(self._workers.find_domains)
        sweep_day = self._deletion.get_sweep_day()
        for name, domain_store in self._store.domain_stores.items():
            if not self._usage.is_active(name):
                is_required = name in required_names or sweep_day not in (None, domain_store.swept_day)
                match self._store.plan_idle_action(domain_store, is_required=is_required):
                    case IdleAction.SEAL:
                        self._seals.request_seal(domain_store)
                    case IdleAction.UNLOAD:
                        self._committer.enqueue(name, partial(self._unload_domain, domain_store))
        await asyncio.to_thread(self._store.adopt_domains, required_names, sweep_day)

    def _unload_domain(self, domain_store: DomainStore) -> None:
        """The committer calls this between commits, when none of the Domain's records is waiting to be applied."""
        name = domain_store.domain.name
        if self._store.domain_stores.get(name) is domain_store and not self._usage.is_active(name):
            self._store.unload_domain(domain_store)
            self._committer.notify_reset(name)
            self._workers.update_tasks()
