"""One Domain's MQTT write path: input becomes a journal record, and its commit becomes acks and deliveries.

One record is in progress at a time, so each is prepared against a state that includes all earlier ones of this node.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

from metric_broker.broker.broker import Broker
from metric_broker.broker.write.committer import PendingRecord
from metric_broker.broker.write.listeners import CommittedRecord
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BrokerError, ErrorCode
from metric_broker.server.mqtt.connection import MqttConnection
from metric_broker.server.mqtt.inbound import InboundBatch, find_topic_error
from metric_broker.server.mqtt.memo import Memo
from metric_broker.server.mqtt.recent_topics import RecentTopics
from metric_broker.server.mqtt.recording.recorder import Recorder, Recording
from metric_broker.server.mqtt.replica import ATTACHMENT_NAME, Replica, list_connected_clients
from metric_broker.server.mqtt.state import events
from metric_broker.server.mqtt.state.machine import QUEUE_OVERFLOW
from metric_broker.server.mqtt.state.messages import MessageBatch
from metric_broker.server.mqtt.stats import MqttStats
from metric_broker.server.transport.batcher import MessageBatcher
from metric_broker.store.database.interface import Transaction
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.journal.journal import JournalEntry, JournalPosition
from metric_broker.store.journal.record import JournalRecord, RecordKind
from metric_broker.wire.mqtt.codes import PacketError, Reason
from metric_broker.wire.mqtt.decoder import Will

log = logging.getLogger(__name__)

_MAX_CACHED_TOPICS = 300_000
_NOT_STORED = "The server cannot store messages now: reconnect and send them again"


@dataclass(slots=True)
class _Commit:
    """What one record holds, and who waits for it."""

    base_position: JournalPosition
    inbound: InboundBatch | None = None
    recording: Recording | None = None
    retried_events: list[events.Event] = field(default_factory=list)
    """Those that no client would send again after a failure."""
    connecting: list[MqttConnection] = field(default_factory=list)
    closing: list[MqttConnection] = field(default_factory=list)
    body: events.RecordBody | None = None
    record: JournalRecord = field(default_factory=JournalRecord)
    is_cancelled: bool = False


class MqttDomain:
    def __init__(
        self, broker: Broker, domain_store: DomainStore, replica: Replica, resolver: SourceResolver, stats: MqttStats
    ) -> None:
        self._broker, self._domain_store, self._stats = broker, domain_store, stats
        self.name, self.clock = domain_store.domain.name, broker.store.clock
        self.node_id = secrets.randbits(63)
        self.replica, self.state = replica, replica.state
        self.state.on_local_overflow = self._evict_overflowing
        self.batcher = MessageBatcher[MqttConnection](self.request_commit)
        self.recorder = Recorder(domain_store.domain, resolver, self.clock)
        self.recent_topics = RecentTopics()
        self.connections: set[MqttConnection] = set()
        self.pending_events: list[events.Event] = []
        self.audit_counts = Counter[tuple[int, int | None, ErrorCode]]()
        """The `pub:error` entries that are not yet logged, by key id, Group and code."""
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        self._connecting: list[MqttConnection] = []
        self._closing: list[MqttConnection] = []
        self._unrecorded_wills: list[Will] = []
        self._unfinished_events: list[events.Event] = []
        self._topic_errors = WeakValueDictionary[tuple[str, ...], Memo[str, PacketError | None]]()
        self._commit: _Commit | None = None
        self._is_requested = self._is_discarded = False

    # Called by connections

    def add_connection(self, connection: MqttConnection) -> None:
        if self._is_discarded:
            connection.evict(Reason.SERVER_UNAVAILABLE, _NOT_STORED)
            return
        self.connections.add(connection)
        self._connecting.append(connection)
        self.request_commit()

    def schedule_disconnect(self, connection: MqttConnection) -> None:
        self._closing.append(connection)
        self.request_commit()

    def submit_event(self, event: events.Event) -> None:
        self.pending_events.append(event)
        self.request_commit()

    def get_topic_errors(self, principal: Principal) -> Memo[str, PacketError | None]:
        topics = principal.permissions.topics["P"]
        return self._topic_errors.setdefault(topics.filters, Memo(partial(find_topic_error, topics)))

    # Called by the service and the supervisor

    def request_commit(self) -> None:
        self._is_requested = True
        if self.is_idle.is_set() and not self._is_discarded:
            self.is_idle.clear()
            self._broker.committer.enqueue(self.name, self._prepare_record)

    def apply_record(self, committed: CommittedRecord) -> None:
        record, commit, state = committed.local_record, self._commit, self.state
        # A backup can drop the purged values only from records before the checkpoint.
        self.replica.is_checkpoint_due |= committed.entry.kind == RecordKind.PURGE
        if record and ATTACHMENT_NAME not in record.attachments:
            self.replica.skip_entry(committed.entry)
            return
        own_body = commit.body if commit and record is commit.record else None
        own_topics = commit.inbound.topics if own_body and commit and commit.inbound else None
        if batch := self.replica.apply_entry(committed.entry, own_body, own_topics):
            self.recent_topics.add(batch)
        self._unfinished_events += state.unfinished_events if own_body else []
        if state.published_wills:
            self.recent_topics.add(MessageBatch.from_wills(state.published_wills, committed.entry.time))
            self._unrecorded_wills += state.published_wills if own_body else []
        for client_id in state.overflowed_client_ids:
            log.warning("Domain %s: the MQTT session of %r is discarded. %s", self.name, client_id, QUEUE_OVERFLOW)
            self._stats.overflow_count += 1
        # Each record advances the scans. Without connections, as during a stop, only the supervisor requests one.
        if state.scanner.sessions and self.connections:
            self.request_commit()

    def trim_caches(self) -> None:
        self.recent_topics.merge_batches()
        caches = list(self._topic_errors.values())
        if sum(map(len, caches)) > _MAX_CACHED_TOPICS:
            for cache in caches:
                cache.clear()

    def discard(self) -> None:
        """This node has lost step with the journal. The other nodes, or its next replica, disconnect its sessions."""
        self._is_discarded = True
        for connection in list(self.connections):
            connection.evict(Reason.SERVER_BUSY if connection.session else Reason.SERVER_UNAVAILABLE, _NOT_STORED)

    def _evict_overflowing(self) -> None:
        queues = [(queue, connection) for connection in self.connections for queue in connection.list_local_queues()]
        for connection in self.state.local_budget.find_overflowing(queues):
            self._stats.overflow_count += 1
            connection.evict(Reason.QUOTA_EXCEEDED, QUEUE_OVERFLOW)

    # Preparing a record

    def _prepare_record(self) -> PendingRecord | None:
        if self._is_discarded:
            self.is_idle.set()
            return None
        commit = self._commit = self._commit or self._collect_commit()
        if commit.recording and commit.recording.unplanned:
            self._broker.start_task(self._plan_recording(commit, commit.recording))
            return None
        record = commit.record
        if commit.recording:
            record.points = commit.recording.build_points()
        if commit.body:
            record.attachments[ATTACHMENT_NAME] = events.encode_body(commit.body)
        if commit.inbound and commit.inbound.messages and self._broker.store.has_other_nodes:
            record.before_append = partial(self._cancel_after_takeover, commit, commit.inbound)
        if not record.has_payload:
            self._send_acks(commit)
            self._finish_commit(commit)
            return None
        return PendingRecord(
            self._domain_store,
            record,
            on_commit=lambda _: self._send_acks(commit),
            on_failure=lambda _: self._fail_commit(commit),
            on_applied=lambda _: self._fail_commit(commit) if commit.is_cancelled else self._finish_commit(commit),
        )

    def _collect_commit(self) -> _Commit:
        commit = _Commit(self.replica.position)
        if self._unrecorded_wills:
            # Ahead of further input, in which the same device may already report that it is back.
            wills, self._unrecorded_wills, self._is_requested = self._unrecorded_wills, [], True
            if not self._broker.get_round_block_reason():
                commit.recording = self.recorder.start(MessageBatch.from_wills(wills, 0))
            return commit
        if self._unfinished_events:
            # Also ahead of further input, which a shared subscription could route to a dropped node's session.
            commit.retried_events, self._unfinished_events, self._is_requested = self._unfinished_events, [], True
            commit.body = events.RecordBody(self.node_id, commit.retried_events)
            return commit
        self._is_requested, messages, record_events = False, None, []
        if (pending := self.batcher.take_batch()).connections:
            block_reason = self._broker.get_round_block_reason() and _NOT_STORED
            commit.inbound = inbound = InboundBatch(pending, self.state.retained, block_reason)
            messages, record_events = inbound.messages, inbound.events
            if messages:
                commit.recording = self.recorder.start(MessageBatch(messages, 0, inbound.topics))
        commit.closing = [connection for connection in self._closing if not connection.receive_buffer.pending_bytes]
        self._closing = [connection for connection in self._closing if connection.receive_buffer.pending_bytes]
        commit.retried_events = self.pending_events + list(map(self._build_disconnect_event, commit.closing))
        commit.connecting, self._connecting, self.pending_events = self._connecting, [], []
        self.state.pending_links.update((connection.id, connection) for connection in commit.connecting)
        record_events += commit.retried_events + list(map(self._build_connect_event, commit.connecting))
        if messages or record_events or self.state.scanner.sessions:
            commit.body = events.RecordBody(self.node_id, record_events, messages)
        return commit

    def _build_connect_event(self, connection: MqttConnection) -> events.Event:
        permissions = self._broker.credentials.get_key_permissions(self.name, connection.principal.key_id)
        return connection.build_connect_event(permissions.topics["S"].filters if permissions else ())

    def _build_disconnect_event(self, connection: MqttConnection) -> events.Event:
        will = connection.connect.will
        permissions = self._broker.credentials.get_key_permissions(self.name, connection.principal.key_id)
        may_publish_will = bool(will and permissions and will.topic in permissions.topics["P"])
        return connection.build_disconnect_event(may_publish_will=may_publish_will)

    async def _plan_recording(self, commit: _Commit, recording: Recording) -> None:
        try:
            await asyncio.to_thread(self.recorder.plan, recording)
        except BrokerError:
            self._fail_commit(commit)
        else:
            self._broker.committer.enqueue(self.name, self._prepare_record)

    def _cancel_after_takeover(self, commit: _Commit, inbound: InboundBatch, transaction: Transaction) -> None:
        """Runs under the Domain's lock, and cancels the record if a publisher has since moved to another node.

        It resends its QoS 1 and 2 messages there, and may already have replaced its retained ones.
        """
        assert inbound.messages
        if not (clients := list_connected_clients(self._read_entries_after(commit.base_position, transaction))):
            return
        rows = MessageBatch(inbound.messages, 0, inbound.topics).rows
        session_ids = set(rows["session_id"][rows["flags"] != 0].tolist())
        if any(
            connection.session_id in session_ids and (connection.principal.key_id, connection.client_id) in clients
            for connection in inbound.connections
        ):
            commit.is_cancelled, commit.record.points, commit.record.attachments = True, commit.record.points[:0], {}

    def _read_entries_after(self, position: JournalPosition, transaction: Transaction) -> Iterable[JournalEntry]:
        """Queries the journal only if the commit has not just read those entries itself."""
        changes = [change for change in self._broker.store.remote_changes if change.domain_store is self._domain_store]
        if position == self.replica.position and not self._is_discarded and not any(c.is_replaced for c in changes):
            return chain.from_iterable(change.entries for change in changes)
        return self.replica.read_entries_after(position, transaction)

    # Completing a record

    def _send_acks(self, commit: _Commit) -> None:
        if commit.is_cancelled:
            return
        stats, inbound = self._stats, commit.inbound
        if inbound:
            inbound.send_acks()
            stats.message_count += len(inbound.topics)
            if inbound.rejection_count:
                stats.rejection_count += inbound.rejection_count
                self.audit_counts.update((key_id, None, ErrorCode.FORBIDDEN) for key_id in inbound.forbidden_key_ids)
        if recording := commit.recording:
            recording.update_stats()
            self._broker.publish_stats.point_count += len(commit.record.points)
            stats.recording_error_count += len(recording.errors)
            for mapping, _, error in recording.errors:
                group, code = mapping.groups.spans[0][0], ErrorCode[error.code.upper()]
                self.audit_counts[mapping.principal.key_id, group, code] += 1

    def _fail_commit(self, commit: _Commit) -> None:
        """Nothing is acked. The record may have been stored all the same, and each event allows for that."""
        self.pending_events[:0] = commit.retried_events
        for connection in commit.inbound.connections if commit.inbound else ():
            connection.evict(Reason.SERVER_BUSY, _NOT_STORED)
        for connection in commit.connecting:
            self.state.pending_links.pop(connection.id, None)
            self.pending_events.append(events.Disconnect(connection.id, publishes_will=False))
            connection.evict(Reason.SERVER_UNAVAILABLE, _NOT_STORED)
        self._finish_commit(commit)

    def _finish_commit(self, commit: _Commit) -> None:
        for connection in commit.closing:
            connection.finish_closing()
        rejected = [connection for connection in commit.connecting if not connection.session]
        self.connections.difference_update(commit.closing, rejected)
        self._commit = None
        self.is_idle.set()
        if self._is_requested or self._unrecorded_wills or self._unfinished_events:
            self.request_commit()
