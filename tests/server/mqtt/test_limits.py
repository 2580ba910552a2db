"""Malformed packets and every limit: each has its reason code, and costs other clients nothing."""

import json
import random
import socket
import struct

import pytest

from tests.support import mqtt
from tests.support.mqtt import MqttServer, encode_connect, encode_packet, encode_publish, encode_subscribe

MALFORMED_PACKETS = {
    "reserved type": (b"\0\0", 0x81),
    "five-byte length": (b"\x30\xff\xff\xff\xff\1", 0x81),
    "too large": (b"\x30\x81\x80\x80\1", 0x95),
    "QoS 3": (b"\x36\6\0\1a\0\1\0", 0x81),
    "truncated topic": (b"\x30\3\0\x09a", 0x81),
    "packet id 0": (encode_publish("a", qos=1, packet_id=0), 0x82),
    "invalid UTF-8": (encode_publish(b"\xc3\x28"), 0x81),
    "null in topic": (encode_publish("a\0b"), 0x81),
    "wildcard in topic": (encode_publish("a/+"), 0x90),
    "empty topic": (encode_publish(""), 0x82),
    "long topic": (encode_publish("a" * 1025), 0x90),
    "deep topic": (encode_publish("/" * 32), 0x90),
    "unknown alias": (encode_publish("", properties=b"\x23\0\1"), 0x82),
    "alias 0": (encode_publish("a", properties=b"\x23\0\0"), 0x94),
    "alias 65": (encode_publish("a", properties=b"\x23\0\x41"), 0x94),
    "unknown property": (encode_publish("a", properties=b"\x7f\0"), 0x81),
    "repeated property": (encode_publish("a", properties=b"\1\1\1\1"), 0x82),
    "many properties": (encode_publish("a", properties=b"\x26\0\0\0\0" * 257), 0x97),
    "subscribe flags": (b"\x80" + encode_subscribe("a")[1:], 0x81),
    "no filter": (encode_subscribe(), 0x82),
    "invalid filter": (encode_subscribe("a/#/b"), 0x81),
    "share without filter": (encode_subscribe("$share/g"), 0x81),
    "many filters": (encode_subscribe(*["a"] * 1001), 0x97),
    "ping with a body": (b"\xc0\1\0", 0x81),
    "second CONNECT": (encode_connect("x"), 0x82),
    "expiry after none": (b"\xe0\7\0\5\x11\0\0\0\1", 0x82),
}


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    limits = {"QUEUE_BYTES": 20_000, "QUEUE_BYTES_IN_TOTAL": 45_000, "RETAINED_BYTES": 3000, "SERIES_PER_MAPPING": 5}
    limits |= {"SESSIONS": 6, "SUBSCRIPTIONS": 7, "SUBSCRIPTIONS_PER_SESSION": 4}
    constants = {f"model.limits.MQTT_{name}": value for name, value in limits.items()}
    with MqttServer(tmp_path_factory.mktemp("small") / "data", constants=constants) as running:
        yield running


@pytest.fixture
def small_domain(small_server, request):
    return small_server.create_domain(f"d{abs(hash(request.node.name))}")


def send_first_packet(domain, data):
    with socket.create_connection(("127.0.0.1", domain.server.mqtt_port), timeout=30) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_a_malformed_packet_closes_only_its_connection_after_the_earlier_acks(connect):
    observer = connect()
    observer.subscribe("ok/#")
    for name, (packet, reason) in MALFORMED_PACKETS.items():
        client = connect()
        client.send(encode_publish("ok/before", name, 1), packet, encode_publish("ok/after", name, 1))
        assert (client.wait_for_close(), client.last_packets) == (reason, [(mqtt.PUBACK, 0, b"\0\1")]), name
    assert observer.drain_payloads() == list(MALFORMED_PACKETS)


def test_an_invalid_connect_gets_the_reason_that_its_version_has(domain):
    valid = encode_connect(domain.key)
    assert send_first_packet(domain, b"GET / HTTP/1.1\r\n\r\n") == b""
    assert send_first_packet(domain, valid.replace(b"MQTT", b"MQTX")) == b""
    assert send_first_packet(domain, b"\x10\xff\xff\x7f") == b""
    assert send_first_packet(domain, encode_connect(domain.key, version=3)) == b"\x20\2\0\1"
    for data, reason in (
        (valid.replace(b"MQTT\5\xc2", b"MQTT\5\xc3"), 0x81),
        (encode_connect(domain.key, "x" * 257), 0x85),
        (encode_connect(domain.key, properties=b"\x15" + mqtt.encode_text("SCRAM-SHA-1")), 0x8C),
        (encode_connect(domain.key, will=("a/#", "", 0, False, b"")), 0x90),
    ):
        assert send_first_packet(domain, data)[3] == reason


def test_a_client_that_keeps_sending_still_reads_why_it_was_disconnected(connect):
    client = connect()
    assert b"\x21\4\0" in client.connack.body
    client.send(*(encode_publish("a", qos=2, packet_id=index + 1) for index in range(1025)))
    client.send(encode_publish("a", bytes(2**20)) * 4)
    assert (client.wait_for_close(), len(client.last_packets)) == (0x93, 1024)


def test_random_packets_never_affect_another_client(domain, connect):
    generator, observer = random.Random(1), connect()
    mqtt.create_mapping(domain, "m", "#", time_field="t")
    observer.subscribe("observer")
    valid = [encode_subscribe("$share/g/+", "#", options=2), b"\xa2\6\0\1\0\0\1#", b"\x62\2\0\1", b"\x50\2\0\1"]
    valid += [encode_publish("a/b", '{"t":1e9,"v":[-1,"2"]}', qos, retain=True, properties=b"\1\1") for qos in range(3)]
    for index in range(100):
        data = bytearray(b"".join(generator.choices(valid, k=12)))
        for _ in range(3):
            data[generator.randrange(len(data))] = generator.randrange(256)
        client = connect(str(index % 5), expiry=9, will=("a/b", "0", 2, True, b""))
        client.send(data)
        client.socket.shutdown(socket.SHUT_WR)
        client.wait_for_close()
    observer.publish("observer", "alive")
    assert observer.drain_payloads() == ["alive"]


def test_a_full_queue_ends_its_session_and_no_other(small_domain, connect):
    for name in ("full", "quiet"):
        client = connect(name, to=small_domain, expiry=60)
        client.subscribe(name)
        client.disconnect()
    publisher = connect(to=small_domain)
    publisher.publish("quiet", "kept")
    for _ in range(20):
        assert publisher.publish("full", bytes(1000)) == 0
    assert not connect("full", to=small_domain, expiry=60).session_present
    assert connect("quiet", to=small_domain, expiry=60).drain_payloads() == ["kept"]
    assert "'full' is discarded" in small_domain.server.log.read_text()


@pytest.mark.parametrize("expiry", [None, 60])
def test_at_the_total_limit_the_largest_queue_ends(small_domain, connect, expiry):
    subscribers = [connect(name, to=small_domain, expiry=expiry) for name in "abc"]
    for client, filters in zip(subscribers, (["all"], ["all", "more"], ["all"]), strict=True):
        client.subscribe(*filters)
    publisher = connect(to=small_domain)
    publisher.publish("more", bytes(1000))
    publisher.publish("all", bytes(15_000))
    assert subscribers[1].wait_for_close() == 0x97
    assert len(subscribers[0].drain()) == len(subscribers[2].drain()) == 1


def test_a_retained_message_past_the_limit_is_rejected_until_one_is_cleared(small_domain, connect):
    client = connect(to=small_domain)
    steps = [("a", 1000), ("b", 1000), ("c", 1000), ("a", 1100), ("b", 0), ("c", 1000)]
    assert [client.publish(topic, bytes(size), retain=True) for topic, size in steps] == [0, 0, 0x97, 0, 0, 0]
    client.subscribe("#")
    assert [message.topic for message in client.drain()] == ["a", "c"]


def test_sessions_and_subscriptions_are_limited(small_domain, connect):
    clients = [connect(str(index), to=small_domain) for index in range(7)]
    assert [client.connect_code for client in clients] == [0] * 6 + [0x97]
    assert clients[0].subscribe(*"abcdea") == [1, 1, 1, 1, 0x97, 1]
    assert clients[1].subscribe(*"abcd", "x" * 1025) == [1, 1, 1, 0x97, 0x8F]
    assert connect("0", to=small_domain).subscribe(*"abcd") == [1] * 4


def test_a_mapping_allocates_no_more_series_than_its_limit_even_when_saved_again(small_domain, connect):
    client = connect(to=small_domain)
    for size in (4, 9):
        mqtt.create_mapping(small_domain, "m", "a")
        client.publish("a", json.dumps([size] * size))
    assert mqtt.read_values(small_domain) == {f"m_{index}": [4, 9][index // 4 :] for index in range(5)}
    assert "mqtt_series_per_mapping=5" in small_domain.call("GET", "/metric/mqtt/mappings/m")["last_error"]


def test_a_reason_string_is_dropped_to_fit_the_clients_maximum_packet_size(connect):
    client = connect("id", properties=b"\x27" + struct.pack(">I", 20))
    client.send(encode_packet(0))
    assert client.receive() == (mqtt.DISCONNECT, 0, b"\x81\0")
