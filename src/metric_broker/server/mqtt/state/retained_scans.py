"""Delivers the retained messages of new subscriptions page by page, with a bounded amount of work for each record.

A scan delivers the messages that were retained when its subscription was made. A publish to a topic that it has not
reached first delivers that topic's retained message, so no subscriber gets an older value after a newer one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from sortedcontainers import SortedDict

from metric_broker.model import limits
from metric_broker.model.topics import FilterTrie
from metric_broker.server.mqtt.state.messages import MESSAGE_OVERHEAD_BYTES, RETAIN_FLAG, Delivery, MessageBatch
from metric_broker.server.mqtt.state.queue import DeliveryGroup
from metric_broker.server.mqtt.state.retained import PAGE_TOPICS, RetainedStore
from metric_broker.server.mqtt.state.session import RetainedScan, Session

type _ScanKey = tuple[int, str]
"""The session id and the subscription's filter."""


class RetainedScanner:
    def __init__(self, retained: RetainedStore, deliver: Callable[[Session, DeliveryGroup], None]) -> None:
        """`deliver` is called after every step of a scan, even with an empty group."""
        self._retained, self._deliver = retained, deliver
        self.sessions: SortedDict = SortedDict()
        """By id, those that have a scan."""
        self.last_session_id = 0
        """Sessions are served round robin, starting after this one."""
        self._trie = FilterTrie[str]()
        self._scan_keys_by_filter: dict[str, set[_ScanKey]] = {}
        self._handled_topic_count = 0
        self._remaining_cost = PAGE_TOPICS

    def start_scan(self, session: Session, subscription_filter: str) -> None:
        """Replace any scan of this subscription. A small one completes in this call."""
        self.remove_scan(session, subscription_filter)
        if self._retained.messages:
            scan = RetainedScan(list(session.routed_filters[subscription_filter]))
            self.add_scan(session, subscription_filter, scan)
            self._advance_scan(session, subscription_filter)

    def add_scan(self, session: Session, subscription_filter: str, scan: RetainedScan) -> None:
        session.data.retained_scans[subscription_filter], self.sessions[session.id] = scan, session
        self._handled_topic_count += len(scan.handled_topics)
        for topic_filter in scan.filters:
            self._scan_keys_by_filter.setdefault(topic_filter, set()).add((session.id, subscription_filter))
            self._trie.insert(topic_filter, topic_filter)

    def remove_scan(self, session: Session, subscription_filter: str) -> None:
        if scan := session.data.retained_scans.pop(subscription_filter, None):
            self._handled_topic_count -= len(scan.handled_topics)
            for topic_filter in scan.filters:
                self._unindex_filter(topic_filter, (session.id, subscription_filter))
            if not session.data.retained_scans:
                del self.sessions[session.id]

    def advance_scans(self) -> None:
        """Call at the end of each record. It has a budget of its own, so new subscriptions can't starve older scans."""
        self._remaining_cost = PAGE_TOPICS
        while self.sessions and self._remaining_cost > 0:
            index = self.sessions.bisect_right(self.last_session_id) % len(self.sessions)
            self.last_session_id, session = self.sessions.peekitem(index)
            self._advance_scan(session, next(iter(session.data.retained_scans)))
        self._remaining_cost = PAGE_TOPICS

    def deliver_before_publish(self, batch: MessageBatch, start: int, stop: int) -> None:
        """Call before the messages from `start` to `stop` are retained or routed."""
        topics = self._retained.messages.keys() & batch.topics[start:stop]
        retaining_indexes = (batch.rows["flags"][start:stop] & RETAIN_FLAG).nonzero()[0] + start
        topics.update(map(batch.topics.__getitem__, retaining_indexes.tolist()))
        topics_by_filter, topics_by_scan = defaultdict[str, list[str]](list), defaultdict[_ScanKey, set[str]](set)
        for topic in topics:
            for topic_filter in self._trie.find_matches(topic):
                topics_by_filter[topic_filter].append(topic)
        for topic_filter, matches in topics_by_filter.items():
            for key in self._scan_keys_by_filter[topic_filter]:
                scan = self.sessions[key[0]].data.retained_scans[key[1]]
                cursor = scan.cursor if topic_filter == scan.filters[0] else ""
                topics_by_scan[key].update(filter(cursor.__lt__, matches))
        for (session_id, subscription_filter), unreached_topics in sorted(topics_by_scan.items()):
            session = self.sessions[session_id]
            handled_topics = session.data.retained_scans[subscription_filter].handled_topics
            if new_topics := unreached_topics - handled_topics:
                handled_topics |= new_topics
                self._handled_topic_count += len(new_topics)
                self._deliver_topics(session, subscription_filter, sorted(new_topics))

    def find_overflowing_session(self) -> Session | None:
        """Return the session with the most `handled_topics`, if those of all scans exceed the limit of the queues."""
        if self._handled_topic_count * MESSAGE_OVERHEAD_BYTES <= limits.MQTT_QUEUE_BYTES_IN_TOTAL:
            return None
        sessions: Iterable[Session] = self.sessions.values()
        return max(sessions, key=lambda s: sum(len(scan.handled_topics) for scan in s.data.retained_scans.values()))

    def _advance_scan(self, session: Session, subscription_filter: str) -> None:
        scan = session.data.retained_scans[subscription_filter]
        while scan.filters and self._remaining_cost > 0:
            page = self._retained.read_page(scan.filters[0], scan.cursor)
            self._remaining_cost -= page.cost
            topics = [topic for topic in page.topics if topic not in scan.handled_topics]
            if later_filters := set(scan.filters[1:]):
                # A topic is delivered by the last filter that matches it.
                topics = [topic for topic in topics if later_filters.isdisjoint(self._trie.find_matches(topic))]
            scan.cursor = page.next_cursor or ""
            if page.next_cursor is None:
                self._unindex_filter(scan.filters.pop(0), (session.id, subscription_filter))
            self._deliver_topics(session, subscription_filter, topics)
        if not scan.filters:
            self.remove_scan(session, subscription_filter)

    def _unindex_filter(self, topic_filter: str, key: _ScanKey) -> None:
        self._scan_keys_by_filter[topic_filter].remove(key)
        if not self._scan_keys_by_filter[topic_filter]:
            del self._scan_keys_by_filter[topic_filter]
            self._trie.remove(topic_filter)

    def _deliver_topics(self, session: Session, subscription_filter: str, topics: list[str]) -> None:
        subscription, deliveries = session.data.subscriptions[subscription_filter], []
        if session.link or (session.data.is_durable and subscription.qos):
            identifiers = (subscription.identifier,) if subscription.identifier else ()
            # The session may have lost a claim since the scan started.
            messages = map(self._retained.messages.get, filter(session.readable_topics.__contains__, topics))
            deliveries = [
                Delivery(message, min(message.qos, subscription.qos), True, identifiers)
                for message in messages
                if message
            ]
        self._deliver(session, DeliveryGroup(deliveries, is_paced=True))
