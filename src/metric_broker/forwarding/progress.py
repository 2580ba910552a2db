"""Holds a running forward's progress, saves it, and tells retention what it must keep."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import Ranges, get_group
from metric_broker.model.errors import BrokerError
from metric_broker.model.times import DAY, SECOND
from metric_broker.store.database.interface import Database
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.forwarding import state
from metric_broker.store.forwarding.documents import FORWARDS
from metric_broker.store.forwarding.state import Held, Progress
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

_SAVE_INTERVAL_SECONDS = 1
_MAX_SYNCED_LAG = 5 * SECOND


class ProgressTracker:
    """A saved progress may be older than the centre's cursor, which only causes something to be sent again."""

    def __init__(
        self, store: Store, domain_store: DomainStore, fenced_database: Database, name: str, forward_id: str
    ) -> None:
        """This blocks."""
        self._store, self._journal, self._domain = store, domain_store.journal, domain_store.domain
        self._database, self.name, self.forward_id = fenced_database, name, forward_id
        self.progress, held = state.read_progress(store.database, self._domain.id, self.forward_id)
        self.held_addresses: Ints = np.empty(0, np.int64)
        """Sorted."""
        self._held_by_group: dict[int, Held] = {}
        self._apply_held_changes(self._build_held_changes(held, ()))
        self._saved_progress, self._lock, self._has_urgent_change = self.progress, asyncio.Lock(), asyncio.Event()

    def list_held(self) -> Iterator[tuple[int, str]]:
        """Yield each held address with its reason."""
        return chain.from_iterable(held.items() for held in self._held_by_group.values())

    def _build_held_changes(self, held: Held, released: Iterable[int]) -> dict[int, Held]:
        """Return all held addresses of each Group in which `held` or `released` changes any."""
        changes: dict[int, Held] = {}
        for address in chain(held, released):
            if (group := get_group(address)) not in changes:
                changes[group] = dict(self._held_by_group.get(group, {}))
            if address in held:
                changes[group][address] = held[address]
            else:
                changes[group].pop(address, None)
        return changes

    def _apply_held_changes(self, changes: dict[int, Held]) -> None:
        self._held_by_group |= changes
        unchanged = self.held_addresses[~np.isin(get_group(self.held_addresses), list(changes))]
        changed = np.fromiter(chain.from_iterable(changes.values()), np.int64)
        self.held_addresses = np.sort(np.append(unchanged, changed), kind="stable")
        self._held_groups = Ranges.from_spans((group, group) for group, held in self._held_by_group.items() if held)

    def update(self, **changes: Any) -> None:
        """Change the progress in memory. It is saved within a second."""
        self.progress = replace(self.progress, **changes)

    async def save(
        self, progress: Progress | None = None, held: Held | None = None, released: Iterable[int] = ()
    ) -> None:
        """Store a change before it takes effect. After a crash, the next batch's seq would otherwise skip points.

        `held` is added to the held addresses, and `released` is removed from them.
        """
        async with self._lock:
            saved, changes = progress or self.progress, self._build_held_changes(held or {}, released)
            await asyncio.to_thread(
                state.save_progress, self._database, self._domain.id, self.forward_id, saved, changes
            )
            self._saved_progress = saved
            if progress:
                self.progress = replace(progress, behind_since=self.progress.behind_since)
            if changes:
                old_count = len(self.held_addresses)
                self._apply_held_changes(changes)
                self._has_urgent_change.set()
                if (count := len(self.held_addresses)) > old_count:
                    log.warning("Domain %s: forward %s holds back %d addresses", self._domain.name, self.name, count)

    def set_error(self, message: str | None) -> None:
        if message != self.progress.last_error:
            if message is None:
                log.info("Domain %s: forward %s works again", self._domain.name, self.name)
            elif self.progress.last_error is None:
                log.warning("Domain %s: forward %s has failed: %r", self._domain.name, self.name, message)
            self.update(last_error=message)
            self._has_urgent_change.set()

    def mark_synced(self, time: int) -> None:
        """Record that all that was committed before `time` has been sent."""
        behind_since = None if self.progress.seq == self._journal.end.seq else time
        if behind_since != self.progress.behind_since:
            self.update(behind_since=behind_since)

    async def run(self) -> None:
        while True:
            self._has_urgent_change.clear()
            if self.progress.behind_since is None and (
                self.progress.spans or self.progress.seq != self._journal.end.seq
            ):
                self.update(behind_since=self._store.clock())
            with suppress(BrokerError):  # the committer reports an unavailable database
                await self._update_retention_hold()
                if self.progress != self._saved_progress:
                    await self.save()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_urgent_change.wait(), _SAVE_INTERVAL_SECONDS)

    async def _update_retention_hold(self) -> None:
        progress, now = self.progress, self._store.clock()
        is_behind = progress.behind_since is not None and now - progress.behind_since > _MAX_SYNCED_LAG
        is_synced = progress.seq is not None and not (progress.spans or progress.last_error or is_behind)
        changes = {"synced_day": now // DAY if is_synced else None, "held_groups": self._held_groups}

        def write_changes() -> None:
            with self._store.registry.edit_domain(self._domain.name) as edit:
                if (current := edit.domain.get_documents(FORWARDS).get(self.name)) and current.id == self.forward_id:
                    edit.put_document(FORWARDS, self.name, replace(current, **changes))

        if (forward := self._domain.get_documents(FORWARDS).get(self.name)) and replace(forward, **changes) != forward:
            await asyncio.to_thread(write_changes)


def get_lag_seconds(progress: Progress, now: int) -> float:
    """Return for how long the forward has had points that the centre lacks, held addresses aside."""
    return 0.0 if progress.behind_since is None else max(now - progress.behind_since, 0) / SECOND
