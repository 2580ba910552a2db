"""Encodes the packets that the server sends."""

from collections.abc import Iterable, Sequence

from metric_broker.model import limits
from metric_broker.wire.mqtt.codes import VERSION_5, PacketType, Reason
from metric_broker.wire.mqtt.fields import Property, encode_string, encode_varint

PINGRESP = bytes((PacketType.PINGRESP << 4, 0))
DUPLICATE_FLAG = 0x08

_CONNACK_CODES_3_1_1 = {
    Reason.SUCCESS: 0,
    Reason.UNSUPPORTED_PROTOCOL_VERSION: 1,
    Reason.CLIENT_IDENTIFIER_NOT_VALID: 2,
    Reason.SERVER_UNAVAILABLE: 3,
    Reason.QUOTA_EXCEEDED: 3,
    Reason.BAD_USER_NAME_OR_PASSWORD: 4,
    Reason.NOT_AUTHORIZED: 5,
}


def _encode_packet(first_byte: int, body: bytes) -> bytes:
    return first_byte.to_bytes() + encode_varint(len(body)) + body


def _encode_properties(properties: bytes) -> bytes:
    return encode_varint(len(properties)) + properties


def _encode_reason(reason: Reason, message: str) -> bytes:
    properties = Property.REASON_STRING.to_bytes() + encode_string(message) if message else b""
    return reason.to_bytes() + _encode_properties(properties)


def encode_connack(version: int, *, session_present: bool, assigned_client_id: str | None) -> bytes:
    body = bytes((session_present, Reason.SUCCESS))
    if version == VERSION_5:
        properties = Property.MAXIMUM_PACKET_SIZE.to_bytes() + limits.MQTT_PACKET_BYTES.to_bytes(4)
        properties += Property.TOPIC_ALIAS_MAXIMUM.to_bytes() + limits.MQTT_TOPIC_ALIASES.to_bytes(2)
        properties += Property.RECEIVE_MAXIMUM.to_bytes() + limits.MQTT_IN_FLIGHT_MESSAGES.to_bytes(2)
        if assigned_client_id:
            properties += Property.ASSIGNED_CLIENT_IDENTIFIER.to_bytes() + encode_string(assigned_client_id)
        body += _encode_properties(properties)
    return _encode_packet(PacketType.CONNACK << 4, body)


def encode_connect_error(version: int, reason: Reason, message: str) -> bytes:
    """Return a CONNACK, or nothing where MQTT 3.1.1 has no code for `reason`."""
    if version == VERSION_5:
        return _encode_packet(PacketType.CONNACK << 4, b"\0" + _encode_reason(reason, message))
    code = _CONNACK_CODES_3_1_1.get(reason)
    return b"" if code is None else _encode_packet(PacketType.CONNACK << 4, bytes((0, code)))


def encode_disconnect(version: int, reason: Reason, message: str) -> bytes:
    """Return a DISCONNECT, or nothing for MQTT 3.1.1, in which only clients send one."""
    return _encode_packet(PacketType.DISCONNECT << 4, _encode_reason(reason, message)) if version == VERSION_5 else b""


def encode_ack(version: int, packet_type: int, packet_id: int, reason: int = Reason.SUCCESS) -> bytes:
    """Return a PUBACK, PUBREC, PUBREL or PUBCOMP."""
    body = packet_id.to_bytes(2) + (reason.to_bytes() if reason and version == VERSION_5 else b"")
    return _encode_packet(packet_type << 4 | (2 if packet_type == PacketType.PUBREL else 0), body)


def encode_suback(version: int, packet_id: int, codes: Sequence[int]) -> bytes:
    """Each code is the granted QoS or a `Reason`."""
    body = b"\0" + bytes(codes) if version == VERSION_5 else bytes(min(code, 0x80) for code in codes)
    return _encode_packet(PacketType.SUBACK << 4, packet_id.to_bytes(2) + body)


def encode_unsuback(version: int, packet_id: int, codes: Sequence[int]) -> bytes:
    body = b"\0" + bytes(codes) if version == VERSION_5 else b""
    return _encode_packet(PacketType.UNSUBACK << 4, packet_id.to_bytes(2) + body)


def encode_delivery_properties(forwarded: bytes, expiry_seconds: int | None, identifiers: Iterable[int]) -> bytes:
    """Return the properties of an MQTT 5 PUBLISH, with their length."""
    if expiry_seconds is not None:
        forwarded += Property.MESSAGE_EXPIRY_INTERVAL.to_bytes() + expiry_seconds.to_bytes(4)
    for identifier in identifiers:
        forwarded += Property.SUBSCRIPTION_IDENTIFIER.to_bytes() + encode_varint(identifier)
    return _encode_properties(forwarded)


def encode_publish(flags: int, topic: str, packet_id: int, properties: bytes, payload: bytes) -> bytes:
    """`flags` are the low four bits of the first byte. `packet_id` is 0 at QoS 0, and `properties` empty in 3.1.1."""
    topic_bytes, id_bytes = topic.encode(), packet_id.to_bytes(2) if packet_id else b""
    size = 2 + len(topic_bytes) + len(id_bytes) + len(properties) + len(payload)
    header = (0x30 | flags).to_bytes() + encode_varint(size) + len(topic_bytes).to_bytes(2)
    return b"".join((header, topic_bytes, id_bytes, properties, payload))
