"""Keeps this node's copy of a Domain's MQTT state in step with the journal, and checkpoints it."""

import asyncio
import logging
from collections.abc import Iterable, Iterator

from metric_broker.model.numbers import MAX
from metric_broker.server.mqtt.state import checkpoint, events
from metric_broker.server.mqtt.state.messages import MessageBatch
from metric_broker.store.database.interface import Database, Transaction
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.journal.journal import JournalEntry, JournalPosition
from metric_broker.store.mqtt_checkpoint import MqttCheckpoint

log = logging.getLogger(__name__)

ATTACHMENT_NAME = "mqtt"
_JOURNAL_END = JournalPosition(MAX, MAX)


def _read_body(entry: JournalEntry) -> events.RecordBody | None:
    data = entry.read_attachment(ATTACHMENT_NAME)
    return events.decode_body(data) if data else None


def list_connected_clients(entries: Iterable[JournalEntry]) -> set[tuple[int, str]]:
    """Return the key id and client identifier of each `Connect` in `entries`."""
    return {
        (event.key_id, event.client_id)
        for entry in entries
        if entry.is_intact and (body := _read_body(entry))
        for event in body.events
        if isinstance(event, events.Connect)
    }


class Replica:
    def __init__(self, database: Database, domain_store: DomainStore) -> None:
        """Load the checkpoint and apply the records after it, which blocks."""
        self._domain_name, self._journal = domain_store.domain.name, domain_store.journal
        self._checkpoint = MqttCheckpoint(database, domain_store.domain.id)
        self._unwritten_rows: dict[checkpoint.RowKey, checkpoint.RowValue] = {}
        self._checkpoint_lock = asyncio.Lock()
        self.is_checkpoint_due = False
        self.silent_seconds: dict[int, int] = {}
        """By node id, since its last record. The supervisor counts them."""
        self._checkpoint.create()
        with database.read() as transaction:
            position = self._checkpoint.read_position(transaction)
            assert position
            self.position = self.checkpoint_position = position
            rows = list(self._checkpoint.read_rows(transaction))
            for kind, name, data in rows:
                if data is None:
                    log.error("Domain %s: the MQTT %s %r is corrupt, and is discarded", self._domain_name, kind, name)
            self.state = checkpoint.restore_state(rows, self._journal.time)
            for entry in self.read_entries_after(position, transaction):
                self.apply_entry(entry)

    def apply_entry(
        self, entry: JournalEntry, body: events.RecordBody | None = None, topics: list[str] | None = None
    ) -> MessageBatch | None:
        """Return the record's messages. Pass `body` and its `topics` where they are at hand."""
        self.state.clear_outcomes()
        if entry.position <= self.position.position:
            return None
        self.position = entry.end_position
        if not body and not entry.is_intact:
            log.error("Domain %s: %s. All MQTT sessions are discarded", self._domain_name, entry.describe_corruption())
            self.state.end_sessions(self.state.sessions.values(), "A journal record is corrupt", entry.time)
            return None
        if not (body := body or _read_body(entry)):
            return None
        self.silent_seconds.pop(body.node_id, None)
        return self.state.apply(body, entry.time, topics)

    def skip_entry(self, entry: JournalEntry) -> None:
        """For a record that is known to have no MQTT attachment."""
        self.position = max(self.position, entry.end_position)

    def read_entries_after(self, position: JournalPosition, transaction: Transaction) -> Iterator[JournalEntry]:
        for entries in self._journal.read_batches(position, _JOURNAL_END, transaction=transaction):
            yield from entries

    async def write_checkpoint(self) -> None:
        """Raises `BrokerError`, after which the next call writes the same changes."""
        async with self._checkpoint_lock:
            self.is_checkpoint_due = False
            if (position := self.position) == self.checkpoint_position:
                return
            self._unwritten_rows |= checkpoint.take_changed_rows(self.state)
            await asyncio.to_thread(self._write_rows, position, self._unwritten_rows)
            self._unwritten_rows, self.checkpoint_position = {}, position

    def _write_rows(self, position: JournalPosition, rows: dict[checkpoint.RowKey, checkpoint.RowValue]) -> None:
        self._checkpoint.write(position, checkpoint.encode_rows(rows))
