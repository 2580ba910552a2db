"""Filters, against a model that matches every pair of a small universe."""

import itertools
import random

import pytest

from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.model.topics import FilterTrie, TopicSet, intersect_filters, validate_filter, validate_topic
from metric_broker.server.mqtt.state.messages import Message
from metric_broker.server.mqtt.state.retained import RetainedStore


def list_paths(levels, max_depth):
    paths = ("/".join(path) for depth in range(1, max_depth + 1) for path in itertools.product(levels, repeat=depth))
    return list(filter(None, paths))


TOPICS = list_paths(["a", "", "$s", "other"], 4)
FILTERS = [pattern for pattern in list_paths(["a", "", "$s", "+", "#"], 3) if "#" not in pattern[:-1]]


def matches_reference(filter_levels, topic_levels):
    if filter_levels == ["#"] or not (filter_levels and topic_levels):
        return filter_levels in (["#"], topic_levels)
    return filter_levels[0] in ("+", topic_levels[0]) and matches_reference(filter_levels[1:], topic_levels[1:])


CLAIMED = {
    pattern: {topic for topic in TOPICS if matches_reference(pattern.split("/"), topic.split("/"))}
    for pattern in FILTERS
}
SUBSCRIBED = {
    pattern: {topic for topic in CLAIMED[pattern] if pattern[0] not in "+#" or topic[0] != "$"} for pattern in FILTERS
}


def test_the_trie_finds_exactly_the_matching_filters_that_remain():
    trie, remaining = FilterTrie(), set(random.Random(1).sample(FILTERS, len(FILTERS) // 2))
    for topic_filter in FILTERS:
        trie.insert(topic_filter, topic_filter)
    for topic_filter in set(FILTERS) - remaining:
        trie.remove(topic_filter)
    for topic in TOPICS:
        assert sorted(trie.find_matches(topic)) == sorted(
            pattern for pattern in remaining if topic in SUBSCRIBED[pattern]
        )
    for topic_filter in remaining:
        trie.remove(topic_filter)
    assert not trie._root.children


@pytest.mark.parametrize("page_topics", [2, 1000])
def test_the_retained_index_finds_exactly_the_matching_topics_that_remain(page_topics, monkeypatch):
    monkeypatch.setattr("metric_broker.server.mqtt.state.retained.PAGE_TOPICS", page_topics)
    store, remaining = RetainedStore(), set(random.Random(1).sample(TOPICS, len(TOPICS) // 2))
    for topic in TOPICS:
        store.put(Message(topic, b"1", 0, True))
    for topic in set(TOPICS) - remaining:
        store.put(Message(topic, b"", 0, True))
    for topic_filter in FILTERS:
        topics, cursor = [], ""
        while cursor is not None:
            page, cursor, cost = store.read_page(topic_filter, cursor)
            assert len(page) <= cost <= page_topics
            topics += page
        assert topics == sorted(SUBSCRIBED[topic_filter] & remaining), topic_filter


def test_an_intersection_matches_what_both_filters_match():
    for first, second in itertools.product(FILTERS, repeat=2):
        assert CLAIMED.get(intersect_filters(first, second), set()) == CLAIMED[first] & CLAIMED[second], (first, second)


def test_a_topic_set_restricts_a_subscription_to_what_it_covers():
    generator = random.Random(1)
    for _ in range(500):
        claims, topic_filter = generator.sample(FILTERS, generator.randrange(4)), generator.choice(FILTERS)
        topic_set, claimed = TopicSet(claims), set().union(*map(CLAIMED.get, claims))
        assert {topic for topic in TOPICS if topic in topic_set} == claimed
        restricted = topic_set.intersect_subscription(topic_filter)
        assert set().union(*map(SUBSCRIBED.get, restricted)) == SUBSCRIBED[topic_filter] & claimed
        assert not topic_set.covers_filter(topic_filter) or CLAIMED[topic_filter] <= claimed
        assert topic_set.covers(topic_set & TopicSet([topic_filter]))


@pytest.mark.parametrize("text", ["", "a\0", "a/#/b", "a#", "+a", "\udcff"])
def test_a_malformed_filter_is_rejected(text):
    with pytest.raises(BadRequestError, match="filter"):
        validate_filter(text)


def test_a_topic_has_no_wildcard_and_stays_within_its_limits():
    validate_topic("é" * 512)
    validate_topic("/" * 31)
    for topic, error in (("a/+", BadRequestError), ("é" * 513, LimitError), ("/" * 32, LimitError)):
        with pytest.raises(error, match="topic"):
            validate_topic(topic)
