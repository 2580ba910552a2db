"""The interface through which fan-out, MQTT sessions, alerts and forwarding follow the journal."""

from typing import NamedTuple, Protocol

from metric_broker.model.batch import Ops
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.jobs import SealJob
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.journal.record import JournalRecord


class CommittedRecord(NamedTuple):
    """A durable record that has been applied to `domain_store`, so that a query already sees it."""

    domain_store: DomainStore
    entry: JournalEntry
    points: Ops
    """In seq order, and shared by all listeners: do not modify them."""
    local_record: JournalRecord | None
    """The record as it was submitted, or None if another node appended it."""
    job: SealJob | None
    """For a purge, sweep or seal, the maintenance job that executes it."""


class JournalListener(Protocol):
    """Called on the event loop, between commits. A listener must not block, and an exception stops the server."""

    def on_record(self, committed: CommittedRecord, /) -> None:
        """Receive each record once, in its Domain's journal order, on every node that has the Domain loaded.

        Records that were committed before the Domain was loaded are not passed: read them from its journal.
        """

    def on_reset(self, domain_name: str, /) -> None:
        """Discard all state derived from this Domain, which was unloaded, or reloaded into a new `DomainStore`.

        Records may have been skipped, and after a restore of the database, earlier ones may no longer exist.
        """
