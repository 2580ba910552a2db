"""Orders purges and sweeps through the journal, and waits for maintenance to execute them."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from metric_broker.broker.futures import StartTask
from metric_broker.broker.maintenance.clock_monitor import ClockMonitor
from metric_broker.broker.write import audit_events
from metric_broker.broker.write.audit_writer import AuditWriter
from metric_broker.broker.write.committer import Committer
from metric_broker.model.addresses import make_address
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BrokerError, UnavailableError
from metric_broker.model.ops import OpType
from metric_broker.model.times import DAY, MINUTE
from metric_broker.query.axis import Bounds
from metric_broker.store.audit.details import attach_detail
from metric_broker.store.deletions import Purge, Sweep
from metric_broker.store.forwarding.purges import PurgeMarker
from metric_broker.store.jobs import SealJob
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.metadata.documents import Retention
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

_MISSED_SWEEP_DELAY = 10 * MINUTE


class DeletionService:
    def __init__(
        self, store: Store, committer: Committer, audit: AuditWriter, clock: ClockMonitor, start_task: StartTask
    ) -> None:
        self._store, self._committer, self._audit = store, committer, audit
        self._clock, self._start_task = clock, start_task
        self._sweeps: dict[str, asyncio.Task[None]] = {}

    async def purge(
        self,
        principal: Principal,
        group: int,
        tag: int | None,
        bounds: Bounds,
        max_deleted: int | None = None,
        audit_detail: Mapping[str, Any] | None = None,
        checksum: str | None = None,
    ) -> int:
        """Return the number of deleted points, once their deletion is durable."""
        principal.permissions.require("W", group)
        first_tag, last_tag = bounds.tags.spans[0]
        if tag is not None:
            first_tag, last_tag = max(first_tag, tag), min(last_tag, tag)
        first_address, last_address = make_address(group, first_tag), make_address(group, last_tag)
        purge = Purge(first_address, last_address, bounds.first_x, bounds.last_x, max_deleted, checksum)
        address = None if tag is None else make_address(group, tag)
        # The audit entry is part of the purge's record, so that no crash can separate them.
        events = audit_events.build_change_event(principal.key_id, OpType.PURGE, group, address)
        marker = PurgeMarker(self._store.get_domain_store(principal.domain), purge)
        record = JournalRecord(events=events, deletion=purge, before_append=marker.write_rows)
        detail = {**(audit_detail or {}), **({} if max_deleted is None else {"max_deleted": max_deleted})}
        attach_detail(record, detail)
        try:
            job = await self._append_deletion(principal.domain, record)
        except UnavailableError as error:
            await self._audit.log_entry(principal, OpType.PURGE, detail, group=group, address=address, error=error)
            raise
        match_count = await _wait_for_job(job)
        if marker.has_rows:
            with suppress(BrokerError):  # the purge's own outcome is what its caller needs
                await asyncio.to_thread(marker.finish, was_executed=purge.allows(match_count))
        return purge.check_match_count(match_count)

    async def sweep(self, domain_name: str) -> int:
        """Apply retention now, even while automatic sweeps are held, and return the number of deleted points."""
        return await self._run_sweep(domain_name, self._clock.read_time() // DAY, is_daily=False)

    def build_next_sweep(self, retention: Retention) -> Sweep:
        """Return the next daily sweep as it would be if every Group had `retention`."""
        return Sweep(self._clock.read_time() // DAY + 1, retention, {}, self._clock.list_shifts(), is_daily=True)

    async def _run_sweep(self, domain_name: str, today: int, *, is_daily: bool) -> int:
        sweep = self._store.registry.get_domain(domain_name).build_sweep(today)
        sweep = replace(sweep, shifts=self._clock.list_shifts(), is_daily=is_daily)
        return await _wait_for_job(await self._append_deletion(domain_name, JournalRecord(deletion=sweep)))

    async def _append_deletion(self, domain_name: str, record: JournalRecord) -> SealJob:
        job = (await self._committer.append(domain_name, record)).job
        assert job is not None
        return job

    async def wait_for_deletions(self, domain_name: str) -> None:
        """Return at a moment when every committed purge and sweep of the Domain has finished."""
        while jobs := self._store.get_domain_store(domain_name).get_pending_deletions():
            await _wait_for_job(jobs[-1])

    def get_sweep_day(self) -> int | None:
        """Return the day for which every Domain needs its automatic sweep, or None while those must wait."""
        now, uptime = self._clock.read_trusted_time(), self._clock.get_uptime()
        # The delay leaves time to stop a server whose clock is wrong, or to raise the retention of a restored backup.
        return None if now is None or uptime < _MISSED_SWEEP_DELAY else now // DAY

    def start_due_sweeps(self, started_at: int) -> None:
        """Start each maintained Domain's daily sweep. One that was missed before `started_at` waits a little."""
        if (now := self._clock.read_trusted_time()) is None:
            return
        today, is_starting = now // DAY, self._clock.get_uptime() < _MISSED_SWEEP_DELAY
        for name, domain_store in self._store.domain_stores.items():
            # Unequal, not less: a clock that once ran ahead must not suspend retention until that day.
            is_due = domain_store.swept_day != today and not (
                is_starting and domain_store.swept_day != started_at // DAY
            )
            if is_due and name not in self._sweeps and self._store.get_lease(name):
                self._sweeps[name] = self._start_task(self._run_daily_sweep(name, today))

    async def _run_daily_sweep(self, domain_name: str, today: int) -> None:
        try:
            if deleted_count := await self._run_sweep(domain_name, today, is_daily=True):
                log.info("Domain %s: retention deleted %d points", domain_name, deleted_count)
        except BrokerError as error:
            log.debug("Domain %s: the sweep will be retried: %s", domain_name, error)
        finally:
            del self._sweeps[domain_name]


async def _wait_for_job(job: SealJob) -> int:
    return await asyncio.shield(asyncio.wrap_future(job.deleted_count))
