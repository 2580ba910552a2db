"""An MQTT client with nothing between the test and the packets. It shares no code with the server."""

import socket
import struct
from typing import NamedTuple

from tests.support.server import Server, find_free_port

CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = range(2, 8)
SUBACK, UNSUBACK, PINGRESP, DISCONNECT = 9, 11, 13, 14
FOREVER = 0xFFFFFFFF


class MqttServer(Server):
    def __init__(self, data, *options, **settings):
        self.mqtt_port = find_free_port()
        super().__init__(data, "--mqtt-port", str(self.mqtt_port), *options, **settings)


def encode_length(size):
    return bytes([size]) if size < 128 else bytes([size % 128 + 128]) + encode_length(size // 128)


def encode_text(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack(">H", len(data)) + data


def encode_packet(first_byte, body=b""):
    return bytes([first_byte]) + encode_length(len(body)) + body


def encode_properties(version, properties=b""):
    return encode_length(len(properties)) + properties if version == 5 else b""


def encode_connect(password, client_id="", version=5, clean=True, keep_alive=0, properties=b"", will=None):
    """`will` is a topic, a payload, a QoS, the retain flag and properties."""
    flags, will_fields = 0xC0 | clean << 1, b""
    if will:
        flags |= 4 | will[2] << 3 | will[3] << 5
        will_fields = encode_properties(version, will[4]) + encode_text(will[0]) + encode_text(will[1])
    header = encode_text("MQTT") + struct.pack(">BBH", version, flags, keep_alive)
    fields = encode_text(client_id) + will_fields + encode_text("ignored") + encode_text(password)
    return encode_packet(0x10, header + encode_properties(version, properties) + fields)


def encode_publish(topic, payload=b"", qos=0, packet_id=1, retain=False, version=5, properties=b"", duplicate=False):
    body = encode_text(topic) + (struct.pack(">H", packet_id) if qos else b"") + encode_properties(version, properties)
    payload = payload.encode() if isinstance(payload, str) else payload
    return encode_packet(0x30 | duplicate << 3 | qos << 1 | retain, body + payload)


def encode_ack(packet_type, packet_id):
    return encode_packet(packet_type << 4 | 2 * (packet_type == PUBREL), struct.pack(">H", packet_id))


def encode_subscribe(*filters, options=0, version=5, properties=b""):
    entries = b"".join(encode_text(topic_filter) + bytes([options]) for topic_filter in filters)
    return encode_packet(0x82, b"\0\1" + encode_properties(version, properties) + entries)


class Packet(NamedTuple):
    type: int
    flags: int
    body: bytes


class Message(NamedTuple):
    topic: str
    payload: bytes
    qos: int
    retain: bool
    duplicate: bool
    packet_id: int
    properties: bytes


class MqttTestClient:
    """With `expiry`, the session is persistent. `receive` and its callers raise `EOFError` after a close."""

    def __init__(self, domain, client_id="", version=5, expiry=None, clean=None, properties=b"", port=None, **fields):
        self.version, self._packet_id = version, 0
        self.socket = socket.create_connection(("127.0.0.1", port or domain.server.mqtt_port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self.socket.makefile("rb")
        self._early_messages = []
        properties += b"" if expiry is None else b"\x11" + struct.pack(">I", expiry)
        clean = expiry is None if clean is None else clean
        self.send(encode_connect(domain.key, client_id, version, clean, properties=properties, **fields))
        self.connack = self.receive()
        assert self.connack.type == CONNACK
        self.session_present, self.connect_code = bool(self.connack.body[0]), self.connack.body[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._reader.close()
        self.socket.close()

    def send(self, *packets):
        self.socket.sendall(b"".join(packets))

    def _read(self, size):
        try:
            data = self._reader.read(size)
        except ConnectionResetError:
            data = b""
        if len(data) < size:
            raise EOFError
        return data

    def receive(self):
        first_byte, size, shift = self._read(1)[0], 0, 0
        while (byte := self._read(1)[0]) >= 128:
            size, shift = size + (byte - 128 << shift), shift + 7
        return Packet(first_byte >> 4, first_byte & 15, self._read(size + (byte << shift)))

    def expect(self, packet_type):
        """Return the next packet other than PUBLISH. Those are kept for `receive_message`."""
        while (packet := self.receive()).type == PUBLISH:
            self._early_messages.append(packet)
        assert packet.type == packet_type, packet
        return packet

    def decode_message(self, packet):
        assert packet.type == PUBLISH, packet
        body, qos, properties = packet.body, packet.flags >> 1 & 3, b""
        offset = 2 + int.from_bytes(body[:2])
        topic, packet_id = body[2:offset].decode(), int.from_bytes(body[offset : offset + 2]) if qos else 0
        offset += 2 * bool(qos)
        if self.version == 5:
            assert body[offset] < 128
            properties, offset = body[offset + 1 : offset + 1 + body[offset]], offset + 1 + body[offset]
        return Message(topic, body[offset:], qos, bool(packet.flags & 1), bool(packet.flags & 8), packet_id, properties)

    def receive_message(self, *, ack=True):
        message = self.decode_message(self._early_messages.pop(0) if self._early_messages else self.receive())
        if ack and message.qos == 1:
            self.send(encode_ack(PUBACK, message.packet_id))
        elif ack and message.qos == 2:
            self.send(encode_ack(PUBREC, message.packet_id))
            self.expect(PUBREL)
            self.send(encode_ack(PUBCOMP, message.packet_id))
        return message

    def drain(self, *, ack=True):
        """Return the messages before a marker's reply, which follows all that was committed earlier."""
        messages = []
        while True:
            self.unsubscribe("marker")
            if not self._early_messages:
                return messages
            while self._early_messages:
                messages.append(self.receive_message(ack=ack))

    def drain_payloads(self):
        return [message.payload.decode() for message in self.drain()]

    def publish(self, topic, payload=b"", qos=1, **fields):
        """Return the reason code of the ack."""
        self._packet_id = packet_id = self._packet_id % 0xFFFF + 1
        self.send(encode_publish(topic, payload, qos, packet_id, version=self.version, **fields))
        if not qos:
            return None
        body = self.expect(PUBACK if qos == 1 else PUBREC).body
        assert int.from_bytes(body[:2]) == packet_id
        if qos == 2 and len(body) == 2:
            self.send(encode_ack(PUBREL, packet_id))
            assert self.expect(PUBCOMP).body == body
        return int.from_bytes(body[2:3])

    def subscribe(self, *filters, options=1, properties=b""):
        """Return the reason codes."""
        self.send(encode_subscribe(*filters, options=options, version=self.version, properties=properties))
        return list(self.expect(SUBACK).body[-len(filters) :])

    def unsubscribe(self, topic_filter):
        self.send(encode_packet(0xA2, b"\0\1" + encode_properties(self.version) + encode_text(topic_filter)))
        return list(self.expect(UNSUBACK).body[3:])

    def disconnect(self, body=b""):
        self.send(encode_packet(0xE0, body))
        self.wait_for_close()

    def wait_for_close(self):
        """Return the reason code of the server's DISCONNECT, or None. `last_packets` holds those before it."""
        self.last_packets = packets = []
        try:
            while True:
                packets.append(self.receive())
        except EOFError:
            self.close()
        return packets.pop().body[0] if packets and packets[-1].type == DISCONNECT else None


def create_mapping(domain, name, topic, **fields):
    return domain.call("PUT", f"/metric/mqtt/mappings/{name}", {"topic": topic, "groups": [["0100", "01FF"]], **fields})


def read_series(domain):
    """Return the points of each recorded series as (x, y) pairs, by its name, which is its selector."""
    response = domain.call("POST", "/metric/query/raw", {"groups": [["0100", "01FF"]], "limit": 1_000_000})
    return {series["name"]: list(zip(series["x"], series["y"], strict=True)) for series in response["series"]}


def read_values(domain):
    return {name: [y for _, y in points] for name, points in read_series(domain).items()}
