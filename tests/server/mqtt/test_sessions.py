"""Persistent sessions, takeovers, wills and keep-alive."""

import struct

import pytest

from tests.support import mqtt
from tests.support.mqtt import FOREVER, encode_ack
from tests.support.server import wait_until

WILL = ("status", "offline", 1, True, b"")


def list_clients(domain):
    return {client["client_id"]: client for client in domain.call("GET", "/metric/mqtt/clients")["clients"]}


def delay_will(seconds):
    return (*WILL[:4], b"\x18" + struct.pack(">I", seconds))


@pytest.fixture
def observer(connect):
    client = connect("observer")
    client.subscribe("status")
    return client


@pytest.mark.parametrize("version", [4, 5])
def test_an_offline_session_keeps_its_qos_1_and_2_messages(domain, connect, version):
    subscriber = connect("s", version=version, expiry=FOREVER)
    assert not subscriber.session_present
    subscriber.subscribe("a", options=2)
    subscriber.disconnect()
    publisher = connect()
    for qos in (0, 1, 2):
        publisher.publish("a", str(qos), qos)
    info = list_clients(domain)["s"]
    assert (info["connected"], info["queued_messages"], info["subscriptions"]) == (False, 2, ["a"])
    subscriber = connect("s", version=version, expiry=FOREVER)
    assert subscriber.session_present
    assert [(message.payload, message.duplicate) for message in subscriber.drain()] == [(b"1", False), (b"2", False)]
    subscriber.disconnect()
    assert connect("s", version=version, expiry=FOREVER).drain() == []
    subscriber = connect("s", version=version)
    publisher.publish("a")
    assert (subscriber.session_present, subscriber.drain()) == (False, [])


def test_unacknowledged_packets_are_sent_again_with_their_identifiers(connect):
    subscriber, publisher = connect("s", expiry=60), connect()
    subscriber.subscribe("a", options=2)
    for payload, qos in (("acked", 1), ("received", 2), ("unacked", 1), ("unreceived", 2)):
        publisher.publish("a", payload, qos)
    acked, received, *others = subscriber.drain(ack=False)
    subscriber.send(encode_ack(mqtt.PUBACK, acked.packet_id), encode_ack(mqtt.PUBREC, received.packet_id))
    subscriber.expect(mqtt.PUBREL)
    subscriber.close()
    subscriber = connect("s", expiry=60)
    assert subscriber.receive() == (mqtt.PUBREL, 2, received.packet_id.to_bytes(2))
    assert subscriber.drain() == [message._replace(duplicate=True) for message in others]


def test_a_message_that_was_sent_while_its_connection_closed_is_sent_again_as_a_duplicate(connect):
    client = connect("s", expiry=60)
    client.subscribe("a", options=2)
    client.send(mqtt.encode_publish("a", "1", 2) + b"\xe0\0")
    client.wait_for_close()
    was_sent = any(packet.type == mqtt.PUBLISH for packet in client.last_packets)
    assert [message.duplicate for message in connect("s", expiry=60).drain()] == [was_sent]


def test_a_session_ends_after_its_expiry_interval(domain, connect):
    connect("short", expiry=1).disconnect()
    connect("shortened", expiry=60).disconnect(b"\0\5\x11\0\0\0\0")
    connect("long", expiry=60).disconnect()
    wait_until(lambda: list(list_clients(domain)) == ["long"])
    assert [connect(name, expiry=1).session_present for name in ("short", "shortened", "long")] == [False, False, True]


def test_a_client_without_an_identifier_is_assigned_one(domain, connect):
    client = connect(expiry=60)
    (client_id,) = list_clients(domain)
    assert b"\x12" + mqtt.encode_text(client_id) in client.connack.body
    assert connect(client_id, expiry=60).session_present
    assert connect(version=4).connect_code == 0
    assert connect(version=4, clean=False).connect_code == 2


def test_the_will_of_a_replaced_connection_precedes_the_new_ones_messages(connect, observer):
    old = connect("device", will=WILL)
    connect("device", will=WILL).publish("status", "online", retain=True)
    assert old.wait_for_close() == 0x8E
    assert observer.drain_payloads() == ["offline", "online"]
    observer.subscribe("status")
    assert observer.drain_payloads() == ["online"]


@pytest.mark.parametrize("version", [4, 5])
def test_a_will_is_published_unless_the_client_disconnects_normally(connect, observer, version):
    connect(version=version, will=WILL).disconnect()
    assert observer.drain() == []
    connect(version=version, will=WILL).close()
    assert observer.receive_message()[:3] == ("status", b"offline", 1)
    broken = connect(version=version, will=WILL)
    broken.send(b"\0\0")
    assert observer.receive_message().payload == b"offline"


def test_a_client_may_ask_for_its_will_on_disconnect(connect, observer):
    connect(will=WILL).disconnect(b"\x04")
    assert observer.drain_payloads() == ["offline"]


def test_a_delayed_will_waits_for_its_delay_or_the_end_of_the_session(connect, observer):
    connect("returns", expiry=60, will=delay_will(30)).disconnect(b"\x04")
    connect("returns", expiry=60).disconnect()
    connect("returns").disconnect()
    assert observer.drain() == []
    connect("restarts", expiry=60, will=delay_will(30)).disconnect(b"\x04")
    connect("restarts")
    assert observer.drain_payloads() == ["offline"]
    connect("delayed", expiry=60, will=delay_will(1)).close()
    connect("expires", expiry=1, will=delay_will(600)).close()
    assert observer.receive_message().payload == observer.receive_message().payload == b"offline"


def test_a_silent_client_times_out_and_a_pinging_one_does_not(domain, connect, observer):
    pinging = connect("pinging", keep_alive=3)
    silent = connect("silent", keep_alive=3, will=WILL)

    def ping_and_list_clients():
        pinging.send(b"\xc0\0")
        pinging.expect(mqtt.PINGRESP)
        return list_clients(domain)

    wait_until(lambda: "silent" not in ping_and_list_clients())
    assert silent.wait_for_close() == 0x8D
    assert observer.drain_payloads() == ["offline"]
    assert "pinging" in ping_and_list_clients()
