"""The state machine: its work and memory for one record are bounded, and a restored copy equals the original."""

import random
from unittest.mock import Mock

import msgspec
import pytest

from metric_broker.model import limits
from metric_broker.model.times import SECOND
from metric_broker.server.mqtt.state import checkpoint, events, machine, retained, retained_scans
from metric_broker.server.mqtt.state.machine import MqttState
from metric_broker.server.mqtt.state.messages import Message, MessageBatch, MessageColumns
from metric_broker.wire.mqtt.codes import Reason
from metric_broker.wire.mqtt.decoder import Subscription, Will

TOPICS = ["a", "a/b", "b", "b/c", "$s"]
FILTERS = [*TOPICS, "#", "+", "a/#", "+/c", "$share/g/#", "$share/h/a/#"]
CLAIMS = [("#",), ("#",), ("a/#",), ("+/b", "b/#")]


def generate_message(generator):
    fields = generator.choice(TOPICS), generator.choice([b"", b"1", b"22"]), generator.randrange(3)
    return Will(*fields, generator.random() < 0.3, b"", generator.choice([None, 5]), generator.choice([0, 3]))


def generate_event(generator, state):
    choose, session = generator.choice, generator.choice([None, *state.sessions_by_connection.values()])
    if not session or generator.random() < 0.15:
        will = choose([None, generate_message(generator)])
        fields = choose("abcd"), 5, generator.random() < 0.2, choose([0, 9, 1000]), choose(CLAIMS), will
        return events.Connect(generator.getrandbits(60), choose([1, 2]), *fields)
    connection_id, numbers = session.data.connection_id, list(session.queue.deliveries)
    subscription = Subscription(choose(FILTERS), choose([0, 1, 2]), False, choose([False, True]), choose([0, 1, 2]), 7)
    candidates = {
        6: events.Subscribe(connection_id, 1, [subscription], generator.randrange(2)),
        2: events.Unsubscribe(connection_id, 1, [choose(FILTERS)]),
        3: events.Acknowledge(connection_id, numbers[3:4], numbers[:3]),
        1: events.Release(connection_id, [0]),
        1.5: events.Disconnect(connection_id, choose([False, True])),
        0.9: events.Expire(),
        0.1: events.DropNode(choose([1, 2])),
        0.2: events.RestrictKey(choose([1, 2]), choose([(), *CLAIMS]), choose([(), *CLAIMS])),
    }
    return generator.choices(list(candidates.values()), list(candidates))[0]


def generate_body(generator, state):
    batch = MessageBatch.from_wills([generate_message(generator) for _ in range(3)], 0, generator.randrange(20))
    columns = MessageColumns("\0".join(batch.topics), batch.payloads, batch.rows.tobytes(), {0: (b"", 4)})
    return events.encode_body(events.RecordBody(generator.choice([1, 2]), [generate_event(generator, state)], columns))


def describe_state(state):
    sessions = {
        session.id: (
            msgspec.structs.replace(session.data, next_number=session.queue.next_number),
            session.queue.deliveries,
        )
        for session in state.sessions.values()
    }
    sizes = state.durable_budget.size_bytes, state.retained.size_bytes, state.router.filter_count, state.will_bytes
    return sessions, state.retained.messages, state.router.share_counters, state.connection_counts, sizes


def set_page_topics(monkeypatch, count):
    for module in (retained, retained_scans):
        monkeypatch.setattr(module, "PAGE_TOPICS", count)


def apply_record(state, record_events=(), messages=()):
    """`messages` are tuples of a topic, a payload and the retain flag, all at QoS 1."""
    batch = MessageBatch.from_wills([Will(topic, data, 1, retain, b"", None, 0) for topic, data, retain in messages], 0)
    columns = MessageColumns("\0".join(batch.topics), batch.payloads, batch.rows.tobytes(), {})
    state.apply(events.RecordBody(1, list(record_events), columns if messages else None), 0)


def subscribe_session(state, connection_id, *filters, claims=("#",)):
    connect = events.Connect(connection_id, 1, str(connection_id), 5, True, 60, claims, None)
    subscriptions = [Subscription(topic_filter, 1, False, False, 0, 0) for topic_filter in filters]
    apply_record(state, [connect, events.Subscribe(connection_id, 1, subscriptions)])
    return state.sessions_by_connection[connection_id]


@pytest.mark.parametrize("claims", [("#",), ("+/1", "a/#", "b/+")])
def test_a_scan_delivers_each_topics_snapshot_once_and_before_its_live_messages(claims, monkeypatch):
    set_page_topics(monkeypatch, 2)
    generator, state = random.Random(1), MqttState()
    topics = [f"{prefix}/{index}" for index in range(30) for prefix in "ab"]
    apply_record(state, messages=[(topic, b"old", True) for topic in topics[:50]])
    expected = {topic: [(b"old", True)] * (topic in topics[:50]) for topic in topics}
    deliveries = subscribe_session(state, 1, "#", claims=claims).queue.deliveries
    assert len(deliveries) <= 6
    while state.scanner.sessions:
        messages = [(generator.choice(topics), generator.choice([b"", b"new"]), retain) for retain in (True, False)]
        apply_record(state, messages=messages)
        for topic, payload, _ in messages:
            expected[topic].append((payload, False))
    assert expected == {
        topic: [(d.message.payload, d.retain) for d in deliveries.values() if d.message.topic == topic]
        for topic in topics
    }


def test_a_scan_delays_no_other_and_obeys_an_unsubscribe_and_a_lost_claim(monkeypatch):
    set_page_topics(monkeypatch, 2)
    state = MqttState()
    apply_record(state, messages=[(f"{prefix}/{index}", b"1", True) for prefix in "ab" for index in range(20)])
    unsubscribed, restricted, small = (subscribe_session(state, *pair) for pair in ((1, "#"), (2, "#"), (3, "a/7")))
    assert len(small.queue.deliveries) == 1
    apply_record(state, [events.Unsubscribe(1, 1, ["#"]), events.RestrictKey(1, ("a/#",), ())])
    while state.scanner.sessions:
        apply_record(state)
    assert len(unsubscribed.queue.deliveries) < 20
    assert [d.message.topic for d in restricted.queue.deliveries.values()] == sorted(f"a/{i}" for i in range(20))


def test_the_topics_that_scans_must_skip_are_limited(monkeypatch):
    set_page_topics(monkeypatch, 1)
    monkeypatch.setattr(limits, "MQTT_QUEUE_BYTES_IN_TOTAL", 5000)
    state = MqttState()
    apply_record(state, messages=[(f"a/{index}", b"1", True) for index in range(100)])
    session = subscribe_session(state, 1, "#")
    for index in range(20):
        assert state.sessions
        apply_record(state, [events.Acknowledge(1, [], list(session.queue.deliveries))], [(f"b/{index}", b"", True)])
    assert (state.overflowed_client_ids, state.scanner.sessions) == (["1"], {})


def test_one_record_cannot_fill_the_queues_far_past_their_limit(monkeypatch):
    monkeypatch.setattr(machine, "_DELIVERIES_PER_SLICE", 100)
    monkeypatch.setattr(limits, "MQTT_QUEUE_BYTES_IN_TOTAL", 100 * 258)
    state = MqttState()
    sessions = [subscribe_session(state, index, "a") for index in range(20)]
    apply_record(state, messages=[("a", b"1", False)] * 1000)
    assert not state.sessions
    assert sum(session.queue.next_number for session in sessions) < 1000


def test_expired_messages_that_were_never_sent_do_not_fill_an_offline_queue(monkeypatch):
    monkeypatch.setattr(limits, "MQTT_QUEUE_BYTES", 3000)
    state = MqttState()
    session = subscribe_session(state, 1, "a")
    for second, expiry_seconds in enumerate([2, None, *[2] * 30]):
        batch = MessageBatch.from_wills([Will("a", b"1", 1, False, b"", None, 0)], 0)
        columns = MessageColumns("a", batch.payloads, batch.rows.tobytes(), {0: (b"", expiry_seconds)})
        disconnects = [] if second else [events.Disconnect(1, False, first_unsent_number=1)]
        state.apply(events.RecordBody(1, disconnects, columns), second * SECOND)
    assert list(session.queue.deliveries) == [0, 1, 30, 31]


def test_wills_cannot_grow_the_retained_messages_without_limit(monkeypatch):
    monkeypatch.setattr(limits, "MQTT_RETAINED_BYTES", 8000)
    state, topics = MqttState(), [f"{index:02}" for index in range(31)]
    apply_record(state, messages=[(topic, b"1", True) for topic in topics])
    for topic in topics:
        connect = events.Connect(1, 1, "c", 5, True, 0, (), Will(topic, bytes(501), 0, True, b"", None, 0))
        apply_record(state, [connect, events.Disconnect(1, publishes_will=True)])
    assert [len(state.retained.messages[topic].payload) for topic in topics] == [501] * 2 + [1] * 29


def test_a_connect_whose_will_exceeds_the_total_is_rejected_and_takes_over_no_session(monkeypatch):
    monkeypatch.setattr(limits, "MQTT_WILL_BYTES", 200)
    state = MqttState()

    def connect_client(connection_id, client_id, payload_bytes):
        link = state.pending_links[connection_id] = Mock()
        will = Will("a", bytes(payload_bytes), 0, False)
        apply_record(state, [events.Connect(connection_id, 1, client_id, 5, True, 0, (), will)])
        return link

    connect_client(1, "a", 99)
    connect_client(2, "b", 99)
    for link in (connect_client(3, "c", 0), connect_client(4, "a", 100)):
        link.evict.assert_called_once_with(Reason.QUOTA_EXCEEDED, "Will limit reached: mqtt_will_bytes=200")
    assert list(state.sessions_by_connection) == [1, 2]
    connect_client(5, "a", 99)
    apply_record(state, [events.Disconnect(2, publishes_will=False)])
    connect_client(6, "c", 99)
    assert (list(state.sessions_by_connection), state.will_bytes) == ([5, 6], 200)


def test_dropping_a_node_and_expiry_proceed_in_bounded_steps(monkeypatch):
    monkeypatch.setattr(machine, "_ITEMS_PER_EVENT", 2)
    state = MqttState()
    for index in range(3):
        subscribe_session(state, index)
        state.retained.put(Message(str(index), b"1", 0, True, expires_at=SECOND))
    for event, second, expected_counts, is_unfinished in [
        (events.DropNode(1), 0, [1, 3, 3], True),
        (events.DropNode(1), 0, [0, 3, 3], False),
        (events.Expire(), 60, [0, 1, 1], True),
        (events.Expire(), 60, [0, 0, 0], False),
    ]:
        state.clear_outcomes()
        state.apply(events.RecordBody(2, [event]), second * SECOND)
        assert (
            list(map(len, (state.sessions_by_connection, state.sessions, state.retained.messages))) == expected_counts
        )
        assert state.unfinished_events == [event] * is_unfinished


@pytest.mark.parametrize("seed", range(4))
def test_a_restored_copy_agrees_with_the_original(seed, monkeypatch):
    set_page_topics(monkeypatch, 1 if seed % 2 else 1000)
    monkeypatch.setattr(machine, "_ITEMS_PER_EVENT", 1 if seed >= 2 else 1000)
    monkeypatch.setattr(limits, "MQTT_QUEUE_BYTES", 9000)
    monkeypatch.setattr(limits, "MQTT_QUEUE_BYTES_IN_TOTAL", 20_000)
    generator, original, copy, rows = random.Random(seed), MqttState(), MqttState(), {}
    for step in range(1500):
        body, time = generate_body(generator, original), step * SECOND
        for state in (original, copy):
            state.apply(events.decode_body(body), time)
        if generator.random() < 0.2:
            rows |= checkpoint.encode_rows(checkpoint.take_changed_rows(copy))
            rows = {key: data for key, data in rows.items() if data}
            copy = checkpoint.restore_state([(*key, data) for key, data in sorted(rows.items())], time)
        assert describe_state(copy) == describe_state(original), step
        assert copy.has_expired_items(time + SECOND) == original.has_expired_items(time + SECOND), step
    assert original.overflowed_client_ids and original.published_wills
    original.end_sessions(original.sessions.values(), "", 0)
    assert describe_state(original)[2:4] == ({}, {})
    assert (original.durable_budget.size_bytes, original.router.filter_count, original.will_bytes) == (0, 0, 0)
