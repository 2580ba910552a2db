"""Freezes a Domain's head, directly or through a journal record, so that maintenance seals it."""

from metric_broker.broker.write.committer import Committer, PendingRecord
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.store import Store


class SealRequester:
    def __init__(self, store: Store, committer: Committer) -> None:
        self._store, self._committer = store, committer
        self._pending_names: set[str] = set()

    def request_seal(self, domain_store: DomainStore) -> None:
        name = domain_store.domain.name
        if name in self._pending_names or self._store.try_freeze_head(domain_store):
            return

        def on_outcome(_: object) -> None:
            self._pending_names.discard(name)

        self._pending_names.add(name)
        pending = PendingRecord(domain_store, JournalRecord(is_seal=True), on_outcome, on_outcome)
        self._committer.enqueue(None, lambda: pending)
