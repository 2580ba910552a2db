"""The life cycle of one batch: validation, commit and replies."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from metric_broker.broker.delivery.service import DeliveryService
from metric_broker.broker.write import validation
from metric_broker.broker.write.audit_writer import AuditWriter
from metric_broker.broker.write.batch import Batch
from metric_broker.broker.write.committer import PendingRecord
from metric_broker.broker.write.point_order import PointOrder
from metric_broker.model.batch import NO_X, Ops
from metric_broker.model.dtypes import SNS, get_x_digit
from metric_broker.model.errors import BrokerError, ErrorCode, OutcomeUnknownError
from metric_broker.model.op_errors import CODE_BY_OP_ERROR, OpError
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.store import Store

AdmissionCheck = Callable[[Ops], bool]
"""A final check of validated ops, which may reject more of them. It returns whether it did."""
ExtendRecord = Callable[[JournalRecord], object]
"""Called with a batch's record after validation, to set such fields as `attachments` and `before_append`."""


@dataclass
class PublishStats:
    point_count: int = 0
    error_counts: Counter[ErrorCode] = field(default_factory=Counter)


class WriteServices(NamedTuple):
    store: Store
    delivery: DeliveryService
    audit: AuditWriter
    stats: PublishStats


def reject_pubs(ops: Ops) -> bool:
    ops["error"][validation.is_valid_pub(ops)] = OpError.NOT_STORED
    return True


class BatchPublication:
    def __init__(self, services: WriteServices, domain_name: str, batch: Batch) -> None:
        self._services, self._domain_name, self._batch = services, domain_name, batch
        self._has_only_valid_pubs = False
        self._order: PointOrder

    def prepare(self, checks: Iterable[AdmissionCheck], extend_record: ExtendRecord | None) -> PendingRecord | None:
        batch, store = self._batch, self._services.store
        principals = [sender.principal for sender in batch.senders]
        self._has_only_valid_pubs = not validation.validate_ops(batch.ops, principals, batch.sender_of_message)
        if not self._has_only_valid_pubs:
            validation.validate_subscriptions(batch)
        for check in checks:
            self._has_only_valid_pubs &= not check(batch.ops)
        self._order = PointOrder(batch.ops)
        record = JournalRecord(self._order.points)
        if not self._has_only_valid_pubs:
            record.events = self._services.audit.build_op_events(self._domain_name, batch.ops, self._order)
        if extend_record:
            extend_record(record)
        domain_store = store.get_domain_store(self._domain_name)
        # Only a commit orders a subscription after what other nodes have acked, and makes their cursors known here.
        if record.has_payload or not store.is_up_to_date(self._domain_name):
            return PendingRecord(domain_store, record, self._on_commit, self._on_failure)
        # With nothing to store, the replies need not wait for the audit entries.
        self._send_replies()
        return PendingRecord(domain_store, record) if len(record.events) else None

    def _send_replies(self) -> None:
        self._batch.send_replies()
        if not self._has_only_valid_pubs:
            counts = np.bincount(CODE_BY_OP_ERROR[self._batch.ops["error"]], minlength=len(ErrorCode) + 1)
            self._services.stats.error_counts.update({code: int(counts[code]) for code in ErrorCode})
            self._services.delivery.get_registry(self._domain_name).apply_subscription_ops(self._batch, self._order)

    def _on_commit(self, _: JournalEntry) -> None:
        self._order.copy_times_back()
        self._send_replies()
        self._services.stats.point_count += len(self._order.points)

    def _on_failure(self, error: BrokerError) -> None:
        ops, audit = self._batch.ops, self._services.audit
        if isinstance(error, OutcomeUnknownError):
            self._batch.abandon()
            return
        if not self._services.store.is_up_to_date(self._domain_name):
            self._evict_resuming_senders()
        ops["x"][validation.is_valid_pub(ops) & (get_x_digit(ops["address"]) <= SNS)] = NO_X
        reject_pubs(ops)
        self._has_only_valid_pubs, self._order = False, PointOrder(ops)
        self._send_replies()
        audit.enqueue_events(self._domain_name, audit.build_op_events(self._domain_name, ops, self._order))

    def _evict_resuming_senders(self) -> None:
        """A cursor may come from a node that is ahead of this one, so it must not be reported as lost."""
        batch = self._batch
        for index in np.unique(batch.sender_of_message[batch.ops["message"][batch.ops["has_since"]]]).tolist():
            if subscriber := batch.senders[index].subscriber:
                subscriber.sink.evict("The database is unavailable")
