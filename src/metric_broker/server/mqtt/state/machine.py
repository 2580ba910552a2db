"""Applies MQTT journal records. The result depends only on the records and their times, never on the node."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from heapq import nsmallest
from operator import attrgetter

from msgspec.structs import replace

from metric_broker.model import limits
from metric_broker.model.errors import BrokerError
from metric_broker.model.times import SECOND
from metric_broker.model.topics import TopicSet, validate_filter
from metric_broker.server.mqtt.state import events
from metric_broker.server.mqtt.state.messages import QOS_2_FLAG, RETAIN_FLAG, Message, MessageBatch
from metric_broker.server.mqtt.state.queue import DeliveryGroup, MessageQueue, QueueBudget
from metric_broker.server.mqtt.state.retained import RetainedStore
from metric_broker.server.mqtt.state.retained_scans import RetainedScanner
from metric_broker.server.mqtt.state.router import SHARE_PREFIX, Router, strip_share_prefix
from metric_broker.server.mqtt.state.session import ClientLink, Session, SessionData
from metric_broker.wire.mqtt.codes import Reason
from metric_broker.wire.mqtt.decoder import NEVER_EXPIRES, Subscription, Will

SEGMENT_MESSAGES = 256
"""A checkpoint stores a queue in segments of this many numbers."""
QUEUE_OVERFLOW = (
    f"Too many unacknowledged messages: mqtt_queue_bytes={limits.MQTT_QUEUE_BYTES}, "
    f"mqtt_queue_bytes_in_total={limits.MQTT_QUEUE_BYTES_IN_TOTAL}"
)
_DELIVERIES_PER_SLICE = 2_000_000
"""The limits of the queues are checked after about this many deliveries at most, as a record can cause far more."""
_ITEMS_PER_EVENT = 1000
"""The sessions, and the retained messages, that a `DropNode` or `Expire` affects. Part of the storage format."""

_get_topic_set = lru_cache(maxsize=1024)(TopicSet)


class MqttState:
    def __init__(self) -> None:
        self.sessions: dict[int, Session] = {}
        self.sessions_by_key: dict[int, dict[str, Session]] = {}
        """By key id and client identifier: two keys that use one client identifier have separate sessions."""
        self.sessions_by_connection: dict[int, Session] = {}
        self.connection_counts = Counter[int]()
        """By node id."""
        self.next_session_id = 1
        self.will_bytes = 0
        self.router, self.retained = Router(), RetainedStore()
        self.scanner = RetainedScanner(self.retained, self._deliver_retained)
        self.durable_budget, self.local_budget = QueueBudget(), QueueBudget()
        self.on_local_overflow: Callable[[], None] = lambda: None
        """Must evict connections of this node until `local_budget` is no longer exceeded."""
        self.pending_links: dict[int, ClientLink] = {}
        """This node's connections whose `Connect` is being committed."""
        self.changed_session_ids: set[int] = set()
        self.changed_segments: set[tuple[int, int]] = set()
        """Session ids and segment indexes. Like `changed_session_ids`, since the last checkpoint."""
        self.unfinished_events: list[events.Event] = []
        """Those that reached `_ITEMS_PER_EVENT` since `clear_outcomes`, and that their node must repeat."""
        self.published_wills: list[Will] = []
        self.overflowed_client_ids: list[str] = []
        """Like `published_wills`, since `clear_outcomes`."""
        self._deadlines: dict[Session, int] = {}
        self._now = 0

    def apply(self, body: events.RecordBody, time: int, topics: list[str] | None = None) -> MessageBatch | None:
        """Return the record's messages, if it has any. Pass their `topics` where they are at hand."""
        self._now = time
        batch = MessageBatch(body.messages, time, topics) if body.messages else None
        if batch and batch.combined_flags & QOS_2_FLAG:
            for session_id, _, packet_id, flags in batch.rows.tolist():
                if flags & QOS_2_FLAG and (session := self.sessions.get(session_id)):
                    session.data.unreleased_packet_ids.add(packet_id)
                    self.changed_session_ids.add(session.id)
        published_count, message_count = 0, len(batch.topics) if batch else 0
        for event in [*body.events, None]:
            stop = event.message_count if isinstance(event, events.Subscribe | events.Unsubscribe) else message_count
            while batch and stop > published_count:
                slice_stop = min(stop, published_count + max(_DELIVERIES_PER_SLICE // (len(self.sessions) + 1), 1))
                self._publish(batch, published_count, slice_stop)
                published_count = slice_stop
                self._end_overflowing_sessions()
            if event:
                self._apply_event(event, body.node_id)
            else:
                self.scanner.advance_scans()
            self._end_overflowing_sessions()
        return batch

    def clear_outcomes(self) -> None:
        self.published_wills, self.overflowed_client_ids, self.unfinished_events = [], [], []

    def has_expired_items(self, now: int) -> bool:
        times = (self._deadlines.values(), self.retained.expiry_times.values())
        return any(min(values, default=now + 1) <= now for values in times)

    def restore_session(self, session_id: int, data: SessionData) -> Session:
        queue = MessageQueue(self.durable_budget if data.is_durable else self.local_budget, data.next_number)
        session = self.sessions[session_id] = Session(session_id, data, queue, _get_topic_set(data.readable_filters))
        self.sessions_by_key.setdefault(data.key_id, {})[data.client_id] = session
        self.will_bytes += _get_will_size(data.will)
        self._route_subscriptions(session)
        for subscription_filter, scan in list(data.retained_scans.items()):
            self.scanner.add_scan(session, subscription_filter, scan)
        if data.connection_id is not None and data.node_id is not None:
            self._attach_connection(session, data.connection_id, data.node_id)
        self._update_deadline(session)
        return session

    def end_sessions(self, sessions: Iterable[Session], message: str, time: int) -> None:
        """For sessions that may have missed a message. Their clients get "no session present"."""
        self._now = time
        for session in list(sessions):
            self._end_session(session, Reason.UNSPECIFIED_ERROR, message)

    def _apply_event(self, event: events.Event, node_id: int) -> None:
        match event:
            case events.Connect():
                self._connect(event, node_id)
            case events.RestrictKey():
                self._restrict_key(event)
            case events.DropNode():
                sessions = (s for s in self.sessions.values() if s.data.node_id == event.node_id)
                for session in self._limit_items(event, sessions, attrgetter("id")):
                    self._disconnect(session, Reason.SERVER_BUSY, "This node stopped responding to the others")
            case events.Expire():
                for topic in self._limit_items(event, self.retained.list_expired_topics(self._now), str):
                    self.retained.remove(topic)
                sessions = (s for s, time in self._deadlines.items() if time <= self._now)
                for session in self._limit_items(event, sessions, attrgetter("id")):
                    self._expire_session(session)
            case _ if owner := self.sessions_by_connection.get(event.connection_id):
                self.changed_session_ids.add(owner.id)
                self._apply_client_event(owner, event)

    def _limit_items[T](self, event: events.Event, items: Iterable[T], key: Callable[[T], int | str]) -> list[T]:
        """Return the first `_ITEMS_PER_EVENT` of `items` by `key`, and mark `event` as unfinished if more remain."""
        first_items = nsmallest(_ITEMS_PER_EVENT + 1, items, key=key)
        if len(first_items) > _ITEMS_PER_EVENT and event not in self.unfinished_events:
            self.unfinished_events.append(event)
        return first_items[:_ITEMS_PER_EVENT]

    def _apply_client_event(self, session: Session, event: events.Event) -> None:
        data, link = session.data, session.link
        match event:
            case events.Subscribe():
                self._subscribe(session, event)
            case events.Unsubscribe():
                codes: list[int] = []
                for topic_filter in event.filters:
                    self.router.remove_subscription(session, topic_filter)
                    self.scanner.remove_scan(session, topic_filter)
                    existed = data.subscriptions.pop(topic_filter, None)
                    codes.append(Reason.SUCCESS if existed else Reason.NO_SUBSCRIPTION_EXISTED)
                if link:
                    link.send_unsuback(event.packet_id, codes)
            case events.Acknowledge():
                data.received_numbers.update(session.queue.deliveries.keys() & event.received_numbers)
                self._remove_queued(session, event.completed_numbers)
                if link and event.received_numbers:
                    link.send_pubrels(event.received_numbers)
            case events.Release():
                found, missing = Reason.SUCCESS, Reason.PACKET_IDENTIFIER_NOT_FOUND
                if link:
                    ids = data.unreleased_packet_ids
                    link.send_pubcomps([(i, found if i in ids else missing) for i in event.packet_ids])
                data.unreleased_packet_ids.difference_update(event.packet_ids)
            case events.Disconnect():
                self._set_will(session, data.will if event.publishes_will else None)
                data.expiry_seconds = data.expiry_seconds if event.expiry_seconds is None else event.expiry_seconds
                session.link = None
                self._disconnect(session, Reason.SUCCESS, "", event.first_unsent_number)

    # Connections

    def _connect(self, event: events.Connect, node_id: int) -> None:
        link = self.pending_links.pop(event.connection_id, None)
        previous = self.sessions_by_key.get(event.key_id, {}).get(event.client_id)
        added_will_bytes = _get_will_size(event.will) - _get_will_size(previous.data.will if previous else None)
        if added_will_bytes > 0 and self.will_bytes + added_will_bytes > limits.MQTT_WILL_BYTES:
            if link:
                link.evict(Reason.QUOTA_EXCEEDED, f"Will limit reached: mqtt_will_bytes={limits.MQTT_WILL_BYTES}")
            return
        if previous:
            if event.key_filters is not None and not _get_topic_set(event.readable_filters).covers(
                previous.readable_topics & _get_topic_set(event.key_filters)
            ):
                # Resuming it would drop the messages that the token can't read, and the key would never know.
                if link:
                    link.evict(Reason.NOT_AUTHORIZED, "This token has narrower claims than the session of this client")
                return
            self._disconnect(previous, Reason.SESSION_TAKEN_OVER, "Another connection uses this client identifier")
            if event.clean_start:
                self._end_session(previous)
        session = self.sessions.get(previous.id) if previous else None
        is_present = session is not None
        if session is None:
            if len(self.sessions) >= limits.MQTT_SESSIONS:
                if link:
                    link.evict(Reason.QUOTA_EXCEEDED, f"Session limit reached: mqtt_sessions={limits.MQTT_SESSIONS}")
                return
            data = SessionData(event.key_id, event.client_id, event.expiry_seconds > 0, event.readable_filters)
            session = self.restore_session(self.next_session_id, data)
            self.next_session_id += 1
        self._set_readable_topics(session, _get_topic_set(event.readable_filters))
        data, session.link = session.data, link
        data.version, data.expiry_seconds, data.changed_at = event.version, event.expiry_seconds, self._now
        self._set_will(session, event.will)
        self._attach_connection(session, event.connection_id, node_id)
        self._update_deadline(session)
        self.changed_session_ids.add(session.id)
        if link:
            link.send_connack(session, is_present=is_present)

    def _attach_connection(self, session: Session, connection_id: int, node_id: int) -> None:
        session.data.connection_id, session.data.node_id = connection_id, node_id
        self.sessions_by_connection[connection_id] = session
        self.connection_counts[node_id] += 1

    def _detach_connection(self, session: Session, reason: Reason, message: str) -> None:
        data, link = session.data, session.link
        if data.connection_id is None or data.node_id is None:
            return
        del self.sessions_by_connection[data.connection_id]
        self.connection_counts -= {data.node_id: 1}
        data.connection_id = data.node_id = session.link = None
        data.changed_at, data.first_unsent_number = self._now, session.queue.next_number
        if link:
            link.evict(reason, message)

    def _disconnect(self, session: Session, reason: Reason, message: str, first_unsent: int | None = None) -> None:
        self._detach_connection(session, reason, message)
        if first_unsent is not None:
            session.data.first_unsent_number = first_unsent
        self._expire_session(session)

    def _expire_session(self, session: Session) -> None:
        """Publish the will of an offline session, or end the session, if the time has come."""
        data = session.data
        offline_seconds = max(self._now - data.changed_at, 0) // SECOND
        if offline_seconds >= data.expiry_seconds:
            self._end_session(session)
            return
        if data.will and offline_seconds >= data.will.delay_seconds:
            self._publish_will(session)
        self._update_deadline(session)
        self.changed_session_ids.add(session.id)

    def _update_deadline(self, session: Session) -> None:
        data = session.data
        seconds = min(data.expiry_seconds, data.will.delay_seconds if data.will else NEVER_EXPIRES)
        if data.connection_id is None and seconds != NEVER_EXPIRES:
            self._deadlines[session] = data.changed_at + seconds * SECOND
        else:
            self._deadlines.pop(session, None)

    def _end_session(self, session: Session, reason: Reason = Reason.SUCCESS, message: str = "") -> None:
        if self.sessions.pop(session.id, None) is None:
            return
        data = session.data
        self._detach_connection(session, reason, message)
        del self.sessions_by_key[data.key_id][data.client_id]
        if not self.sessions_by_key[data.key_id]:
            del self.sessions_by_key[data.key_id]
        for topic_filter in data.subscriptions:
            self.router.remove_subscription(session, topic_filter)
            self.scanner.remove_scan(session, topic_filter)
        self._mark_segments(session, session.queue.deliveries)
        session.queue.clear()
        self._deadlines.pop(session, None)
        self.changed_session_ids.add(session.id)
        self._publish_will(session)

    # Claims

    def _restrict_key(self, event: events.RestrictKey) -> None:
        readable, writable = TopicSet(event.readable_filters), TopicSet(event.writable_filters)
        sessions = _sort_sessions(self.sessions_by_key.get(event.key_id, {}).values())
        restricted = [session for session in sessions if not readable.covers(session.readable_topics)]
        for session in restricted:
            self._set_readable_topics(session, _get_topic_set((session.readable_topics & readable).filters))
        for session in sessions:
            if session.data.will and session.data.will.topic not in writable:
                self._set_will(session, None)
                self._update_deadline(session)
            self.changed_session_ids.add(session.id)
            if not readable and not writable:
                self._end_session(session, Reason.NOT_AUTHORIZED, "The key has no topic claim left")
        for session in restricted:
            if session.data.connection_id is not None:
                self._disconnect(session, Reason.NOT_AUTHORIZED, "The key has lost a claim that this connection holds")

    def _set_readable_topics(self, session: Session, topics: TopicSet) -> None:
        if topics.filters != session.data.readable_filters:
            session.readable_topics, session.data.readable_filters = topics, topics.filters
            self._route_subscriptions(session)
            # Of a message that the client has received, only the PUBREL is left to send.
            deliveries, received = session.queue.deliveries.items(), session.data.received_numbers
            unreadable = [number for number, delivery in deliveries if delivery.message.topic not in topics]
            self._remove_queued(session, [number for number in unreadable if number not in received])

    # Subscriptions

    def _route_subscriptions(self, session: Session) -> None:
        for subscription in session.data.subscriptions.values():
            filters = session.readable_topics.intersect_subscription(strip_share_prefix(subscription.filter))
            self.router.add_subscription(session, subscription, filters)

    def _subscribe(self, session: Session, event: events.Subscribe) -> None:
        codes, retained_filters = [], []
        for subscription in event.subscriptions:
            is_new = subscription.filter not in session.data.subscriptions
            codes.append(self._add_subscription(session, subscription))
            wants_retained = subscription.retain_handling == 0 or (subscription.retain_handling == 1 and is_new)
            if codes[-1] <= 2 and wants_retained and not subscription.filter.startswith(SHARE_PREFIX):
                retained_filters.append(subscription.filter)
        if session.link:
            session.link.send_suback(event.packet_id, codes)
        for subscription_filter in dict.fromkeys(retained_filters):
            self.scanner.start_scan(session, subscription_filter)

    def _add_subscription(self, session: Session, subscription: Subscription) -> int:
        """Return the granted QoS, or the reason for a rejection."""
        try:
            validate_filter(subscription.filter)
        except BrokerError:
            return Reason.TOPIC_FILTER_INVALID
        if not (filters := session.readable_topics.intersect_subscription(strip_share_prefix(subscription.filter))):
            return Reason.NOT_AUTHORIZED
        if subscription.filter not in session.data.subscriptions and (
            session.routed_filter_count + len(filters) > limits.MQTT_SUBSCRIPTIONS_PER_SESSION
            or self.router.filter_count + len(filters) > limits.MQTT_SUBSCRIPTIONS
        ):
            return Reason.QUOTA_EXCEEDED
        session.data.subscriptions[subscription.filter] = subscription
        self.router.add_subscription(session, subscription, filters)
        return subscription.qos

    def _deliver_retained(self, session: Session, group: DeliveryGroup) -> None:
        self.changed_session_ids.add(session.id)
        self._deliver(session, group)

    # Messages

    def _publish(self, batch: MessageBatch, start: int, stop: int) -> None:
        if self.scanner.sessions:
            self.scanner.deliver_before_publish(batch, start, stop)
        if batch.combined_flags & RETAIN_FLAG:
            for index in (batch.rows["flags"][start:stop] & RETAIN_FLAG).nonzero()[0].tolist():
                self.retained.put(batch.get_message(start + index))
        for session, group in self.router.route_messages(batch, start, stop):
            self._deliver(session, group)

    def _set_will(self, session: Session, will: Will | None) -> None:
        self.will_bytes += _get_will_size(will) - _get_will_size(session.data.will)
        session.data.will = will

    def _publish_will(self, session: Session) -> None:
        if will := session.data.will:
            self._set_will(session, None)
            message = Message(will.topic, will.payload, will.qos, will.retain, will.properties)
            if will.retain and not self.retained.has_capacity_for(message):
                will = replace(will, retain=False)
            self.published_wills.append(will)
            self._publish(MessageBatch.from_wills([will], self._now, session.id), 0, 1)

    def _deliver(self, session: Session, group: DeliveryGroup) -> None:
        if group.queued:
            if session.data.connection_id is None and group.queued[-1].message.expires_at is not None:
                self._remove_queued(session, session.advance_expiry_cursor(self._now))
            first_number = session.queue.next_number
            session.queue.extend(group.queued, group.queued_bytes)
            if session.data.is_durable:
                last_number = session.queue.next_number - 1
                self._mark_segments(session, [*range(first_number, last_number, SEGMENT_MESSAGES), last_number])
                self.changed_session_ids.add(session.id)
        if session.link:
            session.link.send_deliveries(group)

    def _remove_queued(self, session: Session, numbers: list[int]) -> None:
        for number in numbers:
            session.queue.remove(number)
        session.data.received_numbers.difference_update(numbers)
        self._mark_segments(session, numbers)

    def _mark_segments(self, session: Session, numbers: Iterable[int]) -> None:
        if session.data.is_durable:
            self.changed_segments.update((session.id, index) for index in {n // SEGMENT_MESSAGES for n in numbers})

    def _end_overflowing_sessions(self) -> None:
        while sessions := self._find_overflowing_sessions():
            for session in sessions:
                self.overflowed_client_ids.append(session.data.client_id)
                self._end_session(session, Reason.QUOTA_EXCEEDED, QUEUE_OVERFLOW)
        if self.local_budget.is_exceeded:
            self.on_local_overflow()

    def _find_overflowing_sessions(self) -> list[Session]:
        if session := self.scanner.find_overflowing_session():
            return [session]
        if not self.durable_budget.is_exceeded:
            return []
        sessions = _sort_sessions(session for session in self.sessions.values() if session.data.is_durable)
        return self.durable_budget.find_overflowing((session.queue, session) for session in sessions)


def _get_will_size(will: Will | None) -> int:
    return len(will.topic) + len(will.payload) + len(will.properties) if will else 0


def _sort_sessions(sessions: Iterable[Session]) -> list[Session]:
    """The order of a dict depends on whether its node loaded a checkpoint."""
    return sorted(sessions, key=lambda session: session.id)
