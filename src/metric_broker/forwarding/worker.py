"""Runs the forwards of each Domain whose lease this node holds."""

import asyncio
import logging
from collections.abc import Collection

from metric_broker.forwarding.progress import ProgressTracker
from metric_broker.forwarding.sender import ForwardSender
from metric_broker.model.errors import BrokerError
from metric_broker.store.database.interface import Database
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.forwarding.documents import FORWARDS, Forward
from metric_broker.store.forwarding.state import find_forwarding_domains
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RESTART_SECONDS = 5


class ForwardWorker:
    """A `DomainWorker`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.trackers: set[ProgressTracker] = set()
        """Of the forwards that run on this node."""

    def find_domains(self) -> Collection[str]:
        return find_forwarding_domains(self._store.database)

    async def run(self, domain_store: DomainStore, fenced_database: Database, /) -> None:
        tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                forwards = domain_store.domain.get_documents(FORWARDS)
                # A forward whose key was replaced starts again.
                expected = {(forward.id, forward.key): (name, forward) for name, forward in forwards.items()}
                for id_and_key in tasks.keys() - expected.keys():
                    tasks.pop(id_and_key).cancel()
                for id_and_key, arguments in expected.items():
                    if id_and_key not in tasks or tasks[id_and_key].done():
                        tasks[id_and_key] = group.create_task(
                            self._run_forward(domain_store, fenced_database, *arguments)
                        )
                await asyncio.sleep(_POLL_SECONDS)

    async def _run_forward(self, domain_store: DomainStore, database: Database, name: str, forward: Forward) -> None:
        try:
            tracker = await asyncio.to_thread(ProgressTracker, self._store, domain_store, database, name, forward.id)
        except BrokerError:
            return  # the committer reports an unavailable database
        self.trackers.add(tracker)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(tracker.run())
                while True:
                    try:
                        await ForwardSender(self._store, domain_store, forward, tracker).run()
                    except Exception:
                        # Whatever another server or the network does must not stop this one.
                        log.exception("Domain %s: forward %s will be restarted", domain_store.domain.name, name)
                        tracker.set_error("An unexpected error, which the log shows")
                        await asyncio.sleep(_RESTART_SECONDS)
        finally:
            self.trackers.remove(tracker)
