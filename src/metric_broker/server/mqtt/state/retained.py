"""The retained messages of a Domain."""

from itertools import islice
from typing import NamedTuple

from sortedcontainers import SortedList

from metric_broker.model import limits
from metric_broker.server.mqtt.state.messages import Message

PAGE_TOPICS = 1000
_CANDIDATES_PER_MATCH = 8
"""A page may test this many topics against its filter for each that it may return."""
_NO_TOPICS: frozenset[str] = frozenset()


class TopicPage(NamedTuple):
    topics: list[str]
    """Sorted, and at most `PAGE_TOPICS`. A page that is not the last may be empty."""
    next_cursor: str | None
    """None on the last page."""
    cost: int
    """From 1 to `PAGE_TOPICS`, in deliveries. It is the same on every node."""


class RetainedStore:
    """A filter visits the topics that have its rarest level, or if those are many, the ones with its prefix."""

    def __init__(self) -> None:
        self.messages: dict[str, Message] = {}
        self.size_bytes = 0
        self.expiry_times: dict[str, int] = {}
        self.changed_topics: set[str] = set()
        """Since the last checkpoint."""
        self._sorted_topics = SortedList()
        self._index: dict[tuple[int, str | None], set[str]] = {}
        """The topics by (index, level), and by (level count, None)."""

    def get_size(self, topic: str) -> int:
        return self.messages[topic].size_bytes if topic in self.messages else 0

    def has_capacity_for(self, will: Message) -> bool:
        """A will may exceed the limit by an eighth to replace a message, so that a full store keeps no stale status."""
        old_bytes, limit = self.get_size(will.topic), limits.MQTT_RETAINED_BYTES
        return will.size_bytes <= old_bytes or self.size_bytes < (limit + limit // 8 if old_bytes else limit)

    def put(self, message: Message) -> None:
        """An empty payload removes the topic's message."""
        topic = message.topic
        if not message.payload:
            self.remove(topic)
            return
        if topic not in self.messages:
            self._sorted_topics.add(topic)
            for term in _list_terms(topic):
                self._index.setdefault(term, set()).add(topic)
        self.size_bytes += message.size_bytes - self.get_size(topic)
        self.messages[topic] = message
        self.changed_topics.add(topic)
        if message.expires_at is None:
            self.expiry_times.pop(topic, None)
        else:
            self.expiry_times[topic] = message.expires_at

    def remove(self, topic: str) -> None:
        if message := self.messages.pop(topic, None):
            self.size_bytes -= message.size_bytes
            self._sorted_topics.remove(topic)
            self.expiry_times.pop(topic, None)
            self.changed_topics.add(topic)
            for term in _list_terms(topic):
                self._index[term].remove(topic)
                if not self._index[term]:
                    del self._index[term]

    def list_expired_topics(self, now: int) -> list[str]:
        return [topic for topic, expires_at in self.expiry_times.items() if expires_at <= now]

    def read_page(self, topic_filter: str, cursor: str = "") -> TopicPage:
        """Return the next topics after `cursor` that match, visiting a bounded number."""
        levels = topic_filter.split("/")
        wildcard_index = next((index for index, level in enumerate(levels) if level in ("+", "#")), None)
        if wildcard_index is None:
            return TopicPage([topic_filter] if topic_filter in self.messages else [], None, 1)
        terms: list[tuple[int, str | None]] = [term for term in enumerate(levels) if term[1] not in ("+", "#")]
        terms += [(len(levels), None)] if levels[-1] != "#" else []
        postings = sorted((self._index.get(term, _NO_TOPICS) for term in terms), key=len)
        max_candidates = PAGE_TOPICS * _CANDIDATES_PER_MATCH
        if postings and len(postings[0]) <= max_candidates:
            candidate_count, next_cursor = len(postings[0]), None
            topics = sorted(filter(cursor.__lt__, postings[0].intersection(*postings[1:])))
        else:
            topics = self._list_prefixed_topics("/".join(levels[:wildcard_index]), cursor, max_candidates)
            candidate_count, next_cursor = len(topics), topics[-1] if len(topics) == max_candidates else None
            for posting in postings:
                topics = list(filter(posting.__contains__, topics))
        if len(topics) > PAGE_TOPICS:
            topics, next_cursor = topics[:PAGE_TOPICS], topics[PAGE_TOPICS - 1]
        cost = max(len(topics), candidate_count // _CANDIDATES_PER_MATCH, 1)
        if levels[-2:] == ["+", "#"]:
            topics = [topic for topic in topics if topic.count("/") >= len(levels) - 2]
        return TopicPage([topic for topic in topics if wildcard_index or topic[0] != "$"], next_cursor, cost)

    def _list_prefixed_topics(self, prefix: str, cursor: str, limit: int) -> list[str]:
        """Return the first topics after `cursor` of a range that includes `prefix` and all below it."""
        end = f"{prefix}0" if prefix else None  # "0" follows "/"
        return list(islice(self._sorted_topics.irange(max(prefix, cursor), end, (cursor < prefix, False)), limit))


def _list_terms(topic: str) -> list[tuple[int, str | None]]:
    levels = topic.split("/")
    return [*enumerate(levels), (len(levels), None)]
