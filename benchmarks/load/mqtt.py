"""MQTT 3.1.1 packets and connections."""

import secrets

from benchmarks.load.connections import Connection, ConnectionGroup
from benchmarks.servers.mosquitto import MqttServer
from metric_broker.wire.mqtt.encoder import encode_publish
from metric_broker.wire.mqtt.fields import encode_string, encode_varint

PUBACK = b"\x40\x02"
"""No packet identifier up to `MAX_PACKET_ID` forms these bytes."""
MAX_PACKET_ID = 250
_CONNACK = b"\x20\x02\0\0"


def _encode_packet(first_byte: int, body: bytes) -> bytes:
    return first_byte.to_bytes() + encode_varint(len(body)) + body


def encode_message(topic: str, payload: bytes, number: int | None = None, *, retain: bool = False) -> bytes:
    """Return a PUBLISH: at QoS 1 if it has a `number` on its connection."""
    if number is None:
        return encode_publish(retain, topic, 0, b"", payload)
    return encode_publish(2 | retain, topic, number % MAX_PACKET_ID + 1, b"", payload)


def encode_subscribe(topic_filter: str) -> bytes:
    return _encode_packet(0x82, b"\0\1" + encode_string(topic_filter) + b"\0")


def open_connections(
    server: MqttServer, count: int, marker: bytes, filters: list[str] | None = None
) -> ConnectionGroup:
    """Return connections that count `marker`. With `filters`, each has subscribed to one of them."""

    def start_handshake(index: int) -> Connection:
        connection = Connection(server.mqtt_port, b"\x90\3\0\1\0" if filters else _CONNACK)
        fields = b"".join(map(encode_string, (secrets.token_hex(8), "bench", server.password)))
        connection.send(_encode_packet(0x10, encode_string("MQTT") + b"\4\xc2\0\0" + fields))
        if filters:
            connection.send(encode_subscribe(filters[index]))
        # Mosquitto's listen backlog is 100, and a connection beyond it waits a second for its retry.
        if index % 50 == 49:
            connection.receive()
        return connection

    group = ConnectionGroup(map(start_handshake, range(count)))
    group.receive(count - sum(connection.count for connection in group.members))
    for connection in group.members:
        connection.expect(marker)
    return group


def run_windows(connections: ConnectionGroup, streams: list[list[bytes]], window: int) -> None:
    """Send each connection's stream, with up to `window` messages awaiting their acks."""
    stream_by_connection = dict(zip(connections.members, streams, strict=True))
    for connection, stream in stream_by_connection.items():
        connection.expect(PUBACK).send(b"".join(stream[:window]))
    pending_count = sum(map(len, streams))
    while pending_count:
        for connection in connections.wait_for_readable():
            start = connection.count + window
            pending_count -= connection.receive()
            if data := b"".join(stream_by_connection[connection][start : connection.count + window]):
                connection.send(data)
