"""Runs background work, such as rules and forwards, for each Domain on the one node that holds its lease."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, Protocol

from metric_broker.broker.futures import StartTask
from metric_broker.model.errors import BrokerError
from metric_broker.store.database.interface import Database
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.store import Store

log = logging.getLogger(__name__)


class DomainWorker(Protocol):
    def find_domains(self) -> Collection[str]:
        """Return the names of all Domains with work, loaded or not. It is called in a thread, every second."""

    async def run(self, domain_store: DomainStore, fenced_database: Database, /) -> None:
        """Work on one Domain until cancelled: when the lease is lost, or the Domain is reloaded or has no work.

        A write to `fenced_database` raises `UnavailableError` once another node has the lease. After a return or a
        `BrokerError`, it is called again a second later.
        """


class _RunningWorker(NamedTuple):
    task: asyncio.Task[None]
    arguments: tuple[DomainStore, Database]


class WorkerScheduler:
    def __init__(self, store: Store, start_task: StartTask, catch_up_domain: Callable[[str], Awaitable[None]]) -> None:
        self._store, self._start_task, self._catch_up_domain = store, start_task, catch_up_domain
        self._workers: list[DomainWorker] = []
        self._assignments: set[tuple[int, str]] = set()
        """A worker's index, and the name of a Domain in which it has work."""
        self._is_stopped = False
        self._running: dict[tuple[int, str], _RunningWorker] = {}

    def add(self, worker: DomainWorker) -> None:
        self._workers.append(worker)

    def find_domains(self) -> set[str]:
        """Poll the workers, which blocks, and return the names of the Domains that need one."""
        self._assignments = {
            (index, name) for index, worker in enumerate(self._workers) for name in worker.find_domains()
        }
        return {name for _, name in self._assignments}

    def update_tasks(self) -> None:
        """Start and cancel workers to match the leases that this node holds."""
        expected = {
            (index, name): (domain_store, database)
            for index, name in (() if self._is_stopped else self._assignments)
            if (domain_store := self._store.domain_stores.get(name)) and (database := self._store.get_lease(name))
        }
        for assignment, running in list(self._running.items()):
            if running.task.done():
                del self._running[assignment]
            elif expected.get(assignment) != running.arguments and not running.task.cancelling():
                running.task.cancel()
        for assignment, arguments in expected.items():
            if assignment not in self._running:
                task = self._start_task(self._run_worker(self._workers[assignment[0]], *arguments))
                self._running[assignment] = _RunningWorker(task, arguments)

    async def _run_worker(self, worker: DomainWorker, domain_store: DomainStore, database: Database) -> None:
        name = domain_store.domain.name
        try:
            # The state that the last lease holder stored may refer to records and settings that this node lacks.
            await self._catch_up_domain(name)
            if self._store.domain_stores.get(name) is domain_store:
                await worker.run(domain_store, database)
        except BrokerError as error:
            log.debug("Domain %s: %s will be restarted: %s", name, type(worker).__name__, error)

    async def stop(self) -> None:
        self._is_stopped = True
        self.update_tasks()
        if self._running:
            await asyncio.wait([running.task for running in self._running.values()])
