"""Appends audit events to the journal. If their commit fails they are lost, which is the audit log's only gap."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from metric_broker.broker.write import audit_events
from metric_broker.broker.write.audit_events import ErrorEventLimiter
from metric_broker.broker.write.committer import Committer, PendingRecord
from metric_broker.broker.write.point_order import PointOrder
from metric_broker.model.batch import Ops
from metric_broker.model.claims import SANDBOX_DOMAIN, Principal
from metric_broker.model.errors import BrokerError, OutcomeUnknownError
from metric_broker.model.ops import OpType
from metric_broker.store.audit.details import attach_detail
from metric_broker.store.audit.entries import ERROR_CODES
from metric_broker.store.journal.record import NO_EVENTS, Events, JournalRecord
from metric_broker.store.store import Store


class AuditWriter:
    def __init__(self, store: Store, committer: Committer, get_write_block_reason: Callable[[], str | None]) -> None:
        self._store, self._committer, self._get_write_block_reason = store, committer, get_write_block_reason
        self._limiters: defaultdict[str, ErrorEventLimiter] = defaultdict(ErrorEventLimiter)

    def build_op_events(self, domain_name: str, ops: Ops, order: PointOrder) -> Events:
        return self._admit_events(domain_name, audit_events.build_op_events(ops, order))

    def _admit_events(self, domain_name: str, events: Events) -> Events:
        # No key can read the sandboxes' log, which visitors could otherwise grow without limit.
        return NO_EVENTS if domain_name == SANDBOX_DOMAIN else self._limiters[domain_name].admit(events)

    def enqueue_events(self, domain_name: str, events: Events) -> None:
        if len(events) and not self._get_write_block_reason():
            pending = PendingRecord(self._store.get_domain_store(domain_name), JournalRecord(events=events))
            self._committer.enqueue(None, lambda: pending)

    def flush_overflow(self) -> None:
        """Call every second, to log the errors that exceeded the limit and reset it."""
        limiters, self._limiters = self._limiters, defaultdict(ErrorEventLimiter)
        for domain_name, limiter in limiters.items():
            self.enqueue_events(domain_name, limiter.build_overflow_events())

    @asynccontextmanager
    async def log_change(
        self, principal: Principal, op_type: OpType, *, group: int | None = None, address: int | None = None
    ) -> AsyncIterator[dict[str, Any]]:
        """Log the block as `:ok`, or as `:error` if it raises a `BrokerError`.

        The block fills the yielded dict with the entry's `detail`: values that msgspec can encode, and no secret.
        Only admins see an entry with neither `group` nor `address`.
        """
        detail: dict[str, Any] = {}
        try:
            yield detail
        except BrokerError as error:
            await self.log_entry(principal, op_type, detail, group=group, address=address, error=error)
            raise
        await self.log_entry(principal, op_type, detail, group=group, address=address)

    async def log_entry(
        self,
        principal: Principal,
        op_type: OpType,
        detail: Mapping[str, Any],
        *,
        group: int | None = None,
        address: int | None = None,
        error: BrokerError | None = None,
    ) -> None:
        """Log one change, and return once the entry is durable or has failed to commit."""
        if isinstance(error, OutcomeUnknownError):
            detail = {**detail, "outcome_unknown": True}
        code = ERROR_CODES.index(error.code) if error else 0
        events = audit_events.build_change_event(principal.key_id, op_type, group, address, code)
        record = JournalRecord(events=self._admit_events(principal.domain, events))
        if len(record.events) and not self._get_write_block_reason():
            attach_detail(record, {**detail, "message": str(error)} if error else detail, is_error=bool(error))
            with suppress(BrokerError):
                await self._committer.append(principal.domain, record)
