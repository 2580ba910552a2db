"""MQTT topics and topic filters: validation, matching and set operations."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError

_WILDCARDS = ("+", "#")


def _validate_text(text: str, parameter: str) -> None:
    try:
        byte_count = len(text.encode())
    except UnicodeEncodeError:
        raise BadRequestError(f"{parameter} ({text[:100]!a}) must be valid UTF-8") from None
    if not text or "\0" in text:
        raise BadRequestError(f"{parameter} ({text[:100]!r}) must not be empty or contain U+0000")
    if byte_count > limits.MQTT_TOPIC_BYTES:
        raise LimitError(f"{parameter} has {byte_count} bytes: mqtt_topic_bytes={limits.MQTT_TOPIC_BYTES}")
    if (level_count := text.count("/") + 1) > limits.MQTT_TOPIC_LEVELS:
        raise LimitError(f"{parameter} has {level_count} levels: mqtt_topic_levels={limits.MQTT_TOPIC_LEVELS}")


def validate_topic(topic: str, parameter: str = "topic") -> None:
    """Raises `BadRequestError` or `LimitError` unless a message can be published to `topic`."""
    _validate_text(topic, parameter)
    if "+" in topic or "#" in topic:
        raise BadRequestError(f"{parameter} ({topic!r}) must not contain the wildcards + and #")


def validate_filter(topic_filter: str, parameter: str = "filter") -> None:
    """Raises `BadRequestError` or `LimitError` unless `topic_filter` is a valid filter."""
    _validate_text(topic_filter, parameter)
    levels = topic_filter.split("/")
    if "#" in levels[:-1] or any(len(level) > 1 and ("+" in level or "#" in level) for level in levels):
        raise BadRequestError(f"{parameter} ({topic_filter!r}): + must be a whole level, and # the whole last level")


def intersect_filters(first: str, second: str) -> str | None:
    """Return the filter that matches what both match, or None if no topic does. A leading `$` is not special."""
    first_levels, second_levels = first.split("/"), second.split("/")
    levels: list[str] = []
    for index, (left, right) in enumerate(zip(first_levels, second_levels, strict=False)):
        if "#" in (left, right):
            return "/".join(levels + (second_levels if left == "#" else first_levels)[index:]) or None
        if left != right and "+" not in (left, right):
            return None
        levels.append(right if left == "+" else left)
    remainder = first_levels[len(levels) :] + second_levels[len(levels) :]
    return ("/".join(levels) or None) if remainder in ([], ["#"]) else None


class _TrieNode[Value]:
    __slots__ = ("children", "value")

    def __init__(self) -> None:
        self.children: dict[str, _TrieNode[Value]] = {}
        self.value: Value | None = None


class FilterTrie[Value]:
    """Maps filters to values, and finds those that match a topic without visiting the others."""

    def __init__(self) -> None:
        self._root = _TrieNode[Value]()

    def insert(self, topic_filter: str, value: Value) -> None:
        node = self._root
        for level in topic_filter.split("/"):
            if level not in node.children:
                node.children[level] = _TrieNode()
            node = node.children[level]
        node.value = value

    def remove(self, topic_filter: str) -> None:
        levels, path = topic_filter.split("/"), [self._root]
        for level in levels:
            path.append(path[-1].children[level])
        path[-1].value = None
        while levels and path[-1].value is None and not path.pop().children:
            del path[-1].children[levels.pop()]

    def find_matches(self, topic: str, *, hide_dollar_topics: bool = True) -> list[Value]:
        """With `hide_dollar_topics`, as in a subscription, a leading wildcard doesn't match a leading `$`."""
        nodes, matched_nodes = [self._root], []
        allows_wildcard = not (hide_dollar_topics and topic.startswith("$"))
        for level in topic.split("/"):
            next_nodes = []
            for node in nodes:
                children = node.children
                if level in children:
                    next_nodes.append(children[level])
                if allows_wildcard and "+" in children:
                    next_nodes.append(children["+"])
                if allows_wildcard and "#" in children:
                    matched_nodes.append(children["#"])
            nodes, allows_wildcard = next_nodes, True
        matched_nodes += nodes + [node.children["#"] for node in nodes if "#" in node.children]
        return [node.value for node in matched_nodes if node.value is not None]


class TopicSet:
    """The topics on which a flag is held. Unlike in a subscription, `#` includes those that start with `$`."""

    def __init__(self, filters: Iterable[str] = ()) -> None:
        unique_filters = set(filters)
        self.filters = ("#",) if "#" in unique_filters else tuple(sorted(unique_filters))

    def __bool__(self) -> bool:
        return bool(self.filters)

    def __contains__(self, topic: str) -> bool:
        return self.filters == ("#",) or bool(self._trie.find_matches(topic, hide_dollar_topics=False))

    def __and__(self, other: TopicSet) -> TopicSet:
        return TopicSet(shared for topic_filter in other.filters for shared in self._intersect(topic_filter))

    def covers_filter(self, topic_filter: str) -> bool:
        """Return whether a single filter of this set matches all that `topic_filter` does."""
        return topic_filter in self.filters or topic_filter in self._intersect(topic_filter)

    def covers(self, other: TopicSet) -> bool:
        return self.filters == other.filters or all(map(self.covers_filter, other.filters))

    def intersect_subscription(self, topic_filter: str) -> tuple[str, ...]:
        """Return filters that together match what a subscription to `topic_filter` may receive."""
        if self.filters == ("#",):
            return (topic_filter,)
        filters = set(self._intersect(topic_filter))
        if topic_filter in filters:
            return (topic_filter,)
        hides_dollar_topics = topic_filter.startswith(_WILDCARDS)
        return tuple(sorted(shared for shared in filters if not (hides_dollar_topics and shared.startswith("$"))))

    def _intersect(self, topic_filter: str) -> Iterator[str]:
        return filter(None, (intersect_filters(own_filter, topic_filter) for own_filter in self.filters))

    @cached_property
    def _trie(self) -> FilterTrie[str]:
        trie = FilterTrie[str]()
        for topic_filter in self.filters:
            trie.insert(topic_filter, topic_filter)
        return trie
