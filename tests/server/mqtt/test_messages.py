"""Publishing and subscribing: QoS, filters, retained messages and MQTT 5's options."""

import struct

import pytest

from tests.support import mqtt
from tests.support.mqtt import encode_ack, encode_connect, encode_publish, encode_subscribe, encode_text
from tests.support.server import wait_until

BOTH_VERSIONS = pytest.mark.parametrize("version", [4, 5])


@BOTH_VERSIONS
def test_a_message_arrives_at_the_lower_of_the_two_qos_levels(connect, version):
    subscribers = [connect(version=version) for _ in range(3)]
    assert [client.subscribe("a/+", options=qos) for qos, client in enumerate(subscribers)] == [[0], [1], [2]]
    publisher = connect(version=9 - version)
    for qos in range(3):
        publisher.publish("a/é", bytes([qos, 0, 255]), qos)
    for granted_qos, client in enumerate(subscribers):
        expected = [("a/é", bytes([qos, 0, 255]), min(qos, granted_qos), False, False) for qos in range(3)]
        assert [message[:5] for message in client.drain()] == expected


def test_overlapping_filters_deliver_one_copy_with_every_identifier(connect):
    client = connect()
    client.subscribe("a/#", options=0, properties=b"\x0b\x07")
    client.subscribe("+/b", options=1, properties=b"\x0b\x09")
    client.publish("a/b", qos=2)
    assert [(message.qos, message.properties) for message in client.drain()] == [(1, b"\x0b\x07\x0b\x09")]
    assert (client.unsubscribe("+/b"), client.unsubscribe("+/b")) == ([0], [0x11])
    client.publish("a/b", qos=2)
    assert [(message.qos, message.properties) for message in client.drain()] == [(0, b"\x0b\x07")]


def test_messages_keep_their_order_across_filters(connect):
    subscriber, publisher = connect(), connect()
    subscriber.subscribe("a", "b", "$c", "+/d")
    topics = ["a", "b", "$c", "$c/d", "x/d"] * 600
    publisher.send(*(encode_publish(topic, str(index), 1, index + 1) for index, topic in enumerate(topics)))
    assert [publisher.expect(mqtt.PUBACK).body for _ in topics] == [(i + 1).to_bytes(2) for i in range(len(topics))]
    assert subscriber.drain_payloads() == [str(index) for index, topic in enumerate(topics) if topic != "$c/d"]


def test_pipelined_packets_take_effect_in_order(connect):
    client = connect()
    client.send(encode_publish("a", "1"), encode_subscribe("a"), encode_publish("a", "2"), encode_subscribe("b"))
    client.expect(mqtt.SUBACK)
    client.expect(mqtt.SUBACK)
    assert client.drain_payloads() == ["2"]


def test_a_batch_applies_a_subscription_before_the_messages_that_followed_it(connect):
    client = connect()
    client.send(*(encode_publish(topic, topic) + encode_subscribe(topic) + encode_publish(topic) for topic in "ab"))
    assert [client.receive().type for _ in range(4)] == [mqtt.SUBACK, mqtt.PUBLISH] * 2


def test_a_device_may_send_everything_and_close_without_reading(domain, connect):
    subscriber = connect()
    subscriber.subscribe("#")
    hello = encode_connect(domain.key, will=("will", "offline", 0, False, b""))
    with mqtt.socket.create_connection(("127.0.0.1", domain.server.mqtt_port)) as device:
        device.sendall(hello + encode_publish("a", "1") + b"\xe0\0")
    assert subscriber.receive_message().payload == b"1"
    wait_until(lambda: domain.call("GET", "/metric/mqtt/clients")["total"] == 1)
    assert subscriber.drain() == []


def test_a_packet_may_arrive_in_any_number_of_segments(connect):
    client, large_payload = connect(), bytes(range(256)) * 8000
    client.subscribe("a")
    for byte in encode_publish("a", "x" * 200):
        client.send(bytes([byte]))
    client.publish("a", large_payload)
    assert [message.payload for message in client.drain()] == [b"x" * 200, large_payload]


def test_a_repeated_qos_2_message_is_delivered_once_until_its_release(connect):
    client = connect()
    client.subscribe("a", options=0)
    client.send(encode_publish("a", "1", 2, 7), encode_publish("a", "1", 2, 7, duplicate=True))
    assert client.expect(mqtt.PUBREC).body == client.expect(mqtt.PUBREC).body == b"\0\7"
    client.send(encode_publish("a", "1", 2, 7, duplicate=True))
    assert client.expect(mqtt.PUBREC).body == b"\0\7"
    for expected in (b"\0\7", b"\0\7\x92"):
        client.send(encode_ack(mqtt.PUBREL, 7))
        assert client.expect(mqtt.PUBCOMP).body == expected
    client.send(encode_publish("a", "2", 2, 7))
    client.expect(mqtt.PUBREC)
    assert client.drain_payloads() == ["1", "2"]


@BOTH_VERSIONS
def test_a_new_subscription_gets_the_last_retained_message_of_each_topic(connect, version):
    publisher = connect(version=version)
    for topic, payload in (("a/1", "old"), ("a/1", "new"), ("a/2", "x"), ("a/2", ""), ("a", "parent"), ("b", "other")):
        publisher.publish(topic, payload, retain=True)
    publisher.publish("a/1", "not retained")
    subscriber = connect(version=version)
    subscriber.subscribe("a/#")
    assert [message[:4] for message in subscriber.drain()] == [("a", b"parent", 1, True), ("a/1", b"new", 1, True)]
    publisher.publish("a/1", "live", retain=True)
    assert [message[:4] for message in subscriber.drain()] == [("a/1", b"live", 1, False)]


def test_retained_messages_beyond_a_send_buffer_are_paced_and_precede_live_ones(connect):
    publisher, subscriber = connect(), connect()
    for index in range(24):
        publisher.publish(f"a/{index:02}", bytes(2**20), retain=True)
    subscriber.subscribe("a/#", options=0)
    publisher.publish("a/23", "live")
    sizes = [len(subscriber.receive_message().payload) for _ in range(25)]
    assert sizes == [2**20] * 24 + [4]


@pytest.mark.parametrize("qos", [0, 1])
def test_many_retained_messages_arrive_in_pages_and_each_before_its_replacement(domain, connect, qos):
    client, topics = connect("c", expiry=60), [f"a/{index:04}" for index in range(5000)]
    client.send(*(encode_publish(topic, "old", qos, retain=True) for topic in topics))
    for _ in topics * qos:
        client.expect(mqtt.PUBACK)
    client.send(encode_subscribe("#", options=qos), encode_publish(topics[-1], "new", qos, retain=True))
    for packet_type in (mqtt.PUBACK, mqtt.SUBACK)[1 - qos :]:
        client.expect(packet_type)
    messages = [client.receive_message()[:2] for _ in range(len(topics) + 1)]
    assert messages.index((topics[-1], b"old")) < messages.index((topics[-1], b"new")) < len(topics) - 1
    assert sorted(messages) == sorted([(topics[-1], b"new"), *((topic, b"old") for topic in topics)])
    listing = domain.call("GET", "/metric/mqtt/topics", limit=2)
    assert ([topic["topic"] for topic in listing["topics"]], listing["total"]) == (topics[:2], len(topics))


def test_a_long_run_of_skipped_messages_does_not_stop_the_delivery_of_later_ones(connect):
    subscriber, publisher = connect("s", expiry=60), connect()
    subscriber.subscribe("a")
    subscriber.disconnect()
    publisher.send(encode_publish("a", bytes(64), 1) * 5000, encode_publish("a", "small", 1))
    for _ in range(5001):
        publisher.expect(mqtt.PUBACK)
    assert connect("s", expiry=60, properties=b"\x27\0\0\0\x40").receive_message().payload == b"small"


def test_retain_handling_and_retain_as_published(connect):
    client = connect()
    client.publish("a", "1", retain=True)
    counts = []
    for options in (0x10, 0x10, 0x00, 0x28):
        client.subscribe("a", options=options)
        counts.append(len(client.drain()))
    assert counts == [1, 0, 1, 0]
    client.publish("a", "2", retain=True)
    assert client.receive_message().retain


def test_no_local_hides_only_a_clients_own_messages(connect):
    first, second = connect(), connect()
    first.subscribe("#", options=0x04)
    first.subscribe("echo", options=0)
    for client, topic in ((first, "own"), (second, "other"), (first, "echo")):
        client.publish(topic, topic)
    assert first.drain_payloads() == ["other", "echo"]


def test_properties_are_forwarded_but_a_topic_alias_is_not(connect):
    client, old_client = connect(), connect(version=4)
    for subscriber in (client, old_client):
        subscriber.subscribe("a")
    pair = b"\x26" + encode_text("k") + encode_text("v")
    forwarded = pair + b"\x01\x01\x03" + encode_text("text/plain") + b"\x08" + encode_text("reply") + pair
    client.publish("a", "1", properties=b"\x23\0\5" + forwarded)
    client.publish("", "2", properties=b"\x23\0\5")
    assert [(message.topic, message.properties) for message in client.drain()] == [("a", forwarded), ("a", b"")]
    assert old_client.drain_payloads() == ["1", "2"]


def test_an_expired_message_is_neither_queued_nor_retained(domain, connect):
    subscriber = connect("s", expiry=60)
    subscriber.subscribe("#")
    subscriber.disconnect()
    for seconds in (1, 1000):
        connect().publish(str(seconds), "x", retain=True, properties=b"\x02" + struct.pack(">I", seconds))
    wait_until(lambda: [topic["retained"] for topic in domain.call("GET", "/metric/mqtt/topics")["topics"]] == [0, 1])
    (message,) = connect("s", expiry=60).drain()
    assert message.topic == "1000"
    assert 900 < struct.unpack(">xI", message.properties)[0] < 1000


def test_receive_maximum_and_maximum_packet_size_are_respected(connect):
    subscriber, publisher = connect(properties=b"\x21\0\2\x27\0\0\0\x40"), connect()
    subscriber.subscribe("a")
    for payload in ("1", "x" * 64, "2", "3"):
        publisher.publish("a", payload)
    first, second = subscriber.drain(ack=False)
    subscriber.send(encode_ack(mqtt.PUBACK, second.packet_id))
    assert [message.payload for message in (first, second, *subscriber.drain())] == [b"1", b"2", b"3"]


def test_a_shared_subscription_takes_turns_among_its_connected_members(connect):
    members, other_group = [connect(name, expiry=60) for name in "abc"], connect()
    publisher = connect()
    publisher.publish("jobs/0", "retained", retain=True)
    for member in members:
        member.subscribe("$share/workers/jobs/+")
    other_group.subscribe("$share/auditors/jobs/#")
    members.pop().disconnect()
    for index in range(6):
        publisher.publish(f"jobs/{index}", str(index))
    assert [member.drain_payloads() for member in members] == [["0", "2", "4"], ["1", "3", "5"]]
    assert len(other_group.drain()) == 6


def test_domains_have_separate_topics(domain, connect):
    subscriber = connect("same-id")
    subscriber.subscribe("#")
    connect("same-id", to=domain.server.create_domain(f"{domain.name}-other")).publish("a", "1", retain=True)
    subscriber.subscribe("#")
    assert subscriber.drain() == []


def test_a_subscriber_that_never_reads_is_disconnected_and_delays_nobody(domain, connect):
    stalled, reader, publisher = connect("stalled"), connect(), connect()
    for client in (stalled, reader):
        client.subscribe("a", options=0)
    for _ in range(40):
        publisher.publish("a", bytes(2**20))
        assert len(reader.receive_message().payload) == 2**20
    assert domain.call("GET", "/metric/mqtt/clients", search="stalled")["total"] == 0
    assert stalled.wait_for_close() == 0x97
