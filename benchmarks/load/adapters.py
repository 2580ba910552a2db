"""Each protocol behind one interface, so that a scenario is written once for the broker and for its peer."""

import re
import struct
from abc import ABC, abstractmethod

import orjson

from benchmarks.load import payloads
from benchmarks.load.connections import Connection, ConnectionGroup
from benchmarks.load.framing import BINARY, TEXT, build_frame, build_http_request, open_websocket
from benchmarks.load.patterns import run_closed_loop, send_without_waiting
from benchmarks.points import Points
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.nats import CONNECT, PAYLOAD, Nats
from benchmarks.servers.store import Store
from metric_broker.model.addresses import format_address, format_group
from metric_broker.model.limits import OPS_PER_MESSAGE

POINTS_ENCODED_AT_ONCE = 1_000_000


class ProtocolAdapter(ABC):
    server: Store
    bulk_size = OPS_PER_MESSAGE

    def encode_messages(self, points: Points, size: int | None = None, ack_every: int = 0) -> list[bytes]:
        """Return messages of `size` points each. Over HTTP every message is acked."""
        batches = points.split(POINTS_ENCODED_AT_ONCE)
        return [message for batch in batches for message in self._encode(batch, size or self.bulk_size, ack_every)]

    @abstractmethod
    def _encode(self, points: Points, size: int, ack_every: int) -> list[bytes]: ...

    @abstractmethod
    def connect_publisher(self, address: int = 0) -> Connection:
        """Return a connection that counts the acks of one-point messages; only NATS needs their `address`."""

    def send_all(self, messages: list[bytes]) -> None:
        """Return once the server has accepted all of them."""
        with ConnectionGroup(self.connect_publisher() for _ in range(4)) as connections:
            run_closed_loop(connections, messages)

    def write(self, points: Points) -> None:
        """Fill a server, outside any timing."""
        for batch in points.split(POINTS_ENCODED_AT_ONCE):
            self.send_all(self.encode_messages(batch))


class LiveAdapter(ProtocolAdapter):
    @abstractmethod
    def connect_subscriber(self, address: int, is_group: bool) -> Connection:
        """Return a connection that counts the deliveries of one-point messages."""

    @abstractmethod
    def parse_delivered_values(self, transcript: bytes) -> list[float]: ...


class LineProtocolAdapter(ProtocolAdapter):
    """InfluxDB's line protocol over HTTP, in batches large enough that a request's own cost vanishes."""

    bulk_size = 10_000

    def __init__(self, server: Store, database: str = "bench") -> None:
        self.server = server
        self._path = f"/write?db={database}&precision=ms"

    def _encode(self, points: Points, size: int, ack_every: int) -> list[bytes]:
        return [
            build_http_request("POST", self._path, self.server.headers, body)
            for body in payloads.as_lines(points, size)
        ]

    def connect_publisher(self, address: int = 0) -> Connection:
        return Connection(self.server.port, b"HTTP/1.1 204")


class RestAdapter(ProtocolAdapter):
    server: MetricBrokerServer

    def __init__(self, server: MetricBrokerServer) -> None:
        self.server = server

    def _encode(self, points: Points, size: int, ack_every: int) -> list[bytes]:
        path = f"{self.server.api}/data"
        return [
            build_http_request("POST", path, self.server.headers, body)
            for body in payloads.as_rest_bodies(points, size)
        ]

    def connect_publisher(self, address: int = 0) -> Connection:
        return Connection(self.server.port, b"HTTP/1.1 201")


class WebSocketAdapter(LiveAdapter):
    """One of our two WebSockets."""

    server: MetricBrokerServer
    encoding: str
    ack: bytes
    barrier: tuple[bytes, bytes]
    """An op that changes nothing, and its reply. Replies keep their order, so all that came before is then stored."""

    def __init__(self, server: MetricBrokerServer) -> None:
        self.server = server

    def connect_publisher(self, address: int = 0) -> Connection:
        path = f"{self.server.api}/connect/{self.encoding}"
        return open_websocket(self.server.port, path, self.server.headers).expect(self.ack)

    def send_all(self, messages: list[bytes]) -> None:
        with ConnectionGroup([self.connect_publisher()]) as connections:
            send_without_waiting(connections, messages)
            connections.members[0].request(*self.barrier)


class BytesAdapter(WebSocketAdapter):
    encoding = "bytes"
    ack = bytes.fromhex("82 17 0100 11")
    barrier = build_frame(bytes.fromhex("0100 0A FFFF")), bytes.fromhex("82 05 0100 19 FFFF")
    delivery = bytes.fromhex("82 17 0100 21")

    def _encode(self, points: Points, size: int, ack_every: int) -> list[bytes]:
        return [build_frame(payload, BINARY) for payload in payloads.as_bytes(points, size, ack_every)]

    def connect_subscriber(self, address: int, is_group: bool) -> Connection:
        connection = self.connect_publisher()
        group, tag = divmod(address, 1 << 16)
        if is_group:
            connection.request(build_frame(struct.pack("<HBH", 1, 0x06, group)), struct.pack("<HBH", 1, 0x15, group))
        else:
            connection.request(
                build_frame(struct.pack("<HBHH", 1, 0x04, group, tag)), struct.pack("<HBHH", 1, 0x13, group, tag)
            )
        return connection.expect(self.delivery)

    def parse_delivered_values(self, transcript: bytes) -> list[float]:
        return parse_doubles_after(re.escape(self.delivery) + b".{12}", transcript)


class JsonAdapter(WebSocketAdapter):
    encoding = "json"
    ack = b'"pub:ok"'
    barrier = build_frame(b'[{"op":"unsub-group","group":"FFFF","ack":true}]', TEXT), b'"unsub-group:ok"'

    def _encode(self, points: Points, size: int, ack_every: int) -> list[bytes]:
        return [build_frame(payload, TEXT) for payload in payloads.as_json_ops(points, size, ack_every)]

    def connect_subscriber(self, address: int, is_group: bool) -> Connection:
        connection = self.connect_publisher()
        to_group = {"op": "sub-group", "group": format_group(address >> 16), "ack": True}
        to_address = {"op": "sub", "address": format_address(address), "ack": True}
        connection.request(build_frame(orjson.dumps([to_group if is_group else to_address]), TEXT), b':ok"')
        return connection.expect(b'"meas"')

    def parse_delivered_values(self, transcript: bytes) -> list[float]:
        return [float(text) for text in re.findall(rb'"y":([^,}]+)', transcript)]


class NatsAdapter(LiveAdapter):
    """NATS over WebSocket, a point in 16 bytes. An acked point goes through JetStream; others are only passed on."""

    server: Nats
    bulk_size = 1

    def __init__(self, server: Nats) -> None:
        self.server = server

    def _encode(self, points: Points, size: int, ack_every: int) -> list[bytes]:
        if size != 1:
            raise ValueError("a NATS message holds one point")
        messages = []
        for address, x, y in zip(points.address.tolist(), points.x.tolist(), points.y.tolist(), strict=True):
            subjects = b"stored.%08X ack.%08X" % (address, address) if ack_every else self._format_live_subject(address)
            messages.append(build_frame(b"PUB %b 16\r\n%b\r\n" % (subjects, PAYLOAD.pack(x, y))))
        return messages

    @staticmethod
    def _format_live_subject(address: int) -> bytes:
        return b"%04X.%04X" % divmod(address, 1 << 16)

    def _subscribe_to(self, subject: bytes) -> Connection:
        connection = open_websocket(self.server.websocket_port, "/", {})
        connection.request(build_frame(CONNECT + b"SUB %b 1\r\nPING\r\n" % subject), b"PONG")
        return connection

    def connect_publisher(self, address: int = 0) -> Connection:
        return self._subscribe_to(b"ack.%08X" % address).expect(b'"seq"')

    def connect_subscriber(self, address: int, is_group: bool) -> Connection:
        subject = b"%04X.*" % (address >> 16) if is_group else self._format_live_subject(address)
        return self._subscribe_to(subject).expect(b" 1 16\r\n")

    def parse_delivered_values(self, transcript: bytes) -> list[float]:
        return parse_doubles_after(b" 1 16\r\n.{8}", transcript)


def parse_doubles_after(pattern: bytes, transcript: bytes) -> list[float]:
    return [struct.unpack("<d", value)[0] for value in re.findall(pattern + b"(.{8})", transcript, re.DOTALL)]
