"""Decodes the packets that clients send. `scanner` splits the stream into packets, and decodes PUBLISH in bulk."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from metric_broker.model import limits
from metric_broker.wire.mqtt.codes import VERSION_3_1_1, VERSION_5, PacketError, PacketType, Reason
from metric_broker.wire.mqtt.fields import FORWARDED_PROPERTIES, FieldReader, Property

NEVER_EXPIRES = 0xFFFFFFFF
_BRIDGE_FLAG = 0x80
"""In the protocol level, it announces a Mosquitto bridge, which must not get its own messages back."""
_MAX_CACHED_PROPERTY_BYTES = 256

_MESSAGE_PROPERTIES = FORWARDED_PROPERTIES | {Property.MESSAGE_EXPIRY_INTERVAL}
_ACK_PROPERTIES = {Property.REASON_STRING, Property.USER_PROPERTY}
_DISCONNECT_PROPERTIES = _ACK_PROPERTIES | {Property.SESSION_EXPIRY_INTERVAL, Property.SERVER_REFERENCE}
_CONNECT_PROPERTIES = {
    Property.SESSION_EXPIRY_INTERVAL,
    Property.RECEIVE_MAXIMUM,
    Property.MAXIMUM_PACKET_SIZE,
    Property.TOPIC_ALIAS_MAXIMUM,
    Property.REQUEST_RESPONSE_INFORMATION,
    Property.REQUEST_PROBLEM_INFORMATION,
    Property.USER_PROPERTY,
    Property.AUTHENTICATION_METHOD,
    Property.AUTHENTICATION_DATA,
}
_TYPES_WITH_FLAG_2 = (PacketType.PUBREL, PacketType.SUBSCRIBE, PacketType.UNSUBSCRIBE)


class Will(Struct, array_like=True, frozen=True):
    topic: str
    payload: bytes
    qos: int
    retain: bool
    properties: bytes = b""
    expiry_seconds: int | None = None
    delay_seconds: int = 0


class Subscription(Struct, array_like=True, frozen=True):
    filter: str
    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    retain_handling: int = 0
    """0 sends the retained messages, 1 sends them only for a new subscription, and 2 never does."""
    identifier: int = 0


@dataclass(frozen=True, slots=True)
class ConnectPacket:
    version: int
    is_bridge: bool
    client_id: str
    clean_start: bool
    keep_alive_seconds: int
    session_expiry_seconds: int
    receive_maximum: int
    max_packet_bytes: int | None
    will: Will | None
    password: str = field(repr=False)


class PublishProperties(NamedTuple):
    forwarded: bytes
    expiry_seconds: int | None
    topic_alias: int | None


class AckPacket(NamedTuple):
    """PUBACK, PUBREC, PUBREL or PUBCOMP."""

    type: int
    packet_id: int
    reason: int


class SubscribePacket(NamedTuple):
    packet_id: int
    subscriptions: list[Subscription]


class UnsubscribePacket(NamedTuple):
    packet_id: int
    filters: list[str]


class DisconnectPacket(NamedTuple):
    reason: int
    session_expiry_seconds: int | None


class PingPacket(NamedTuple):
    pass


type ControlPacket = AckPacket | SubscribePacket | UnsubscribePacket | DisconnectPacket | PingPacket


def find_connect_body(data: bytes | bytearray) -> slice | None:
    """Return where the body of a connection's first packet lies, or None if `data` doesn't hold all of it yet."""
    if data[0] != PacketType.CONNECT << 4:
        raise PacketError(f"The first packet must be CONNECT, not 0x{data[0]:02X}", Reason.PROTOCOL_ERROR)
    length_field = bytes(data[1:5])
    if len(length_field) < 4 and all(byte >= 0x80 for byte in length_field):
        return None
    reader = FieldReader(length_field)
    size = reader.read_varint()
    start = 1 + len(length_field) - reader.remaining_bytes
    if start + size > limits.MQTT_CONNECT_BYTES:
        message = f"CONNECT has {start + size} bytes: mqtt_connect_bytes={limits.MQTT_CONNECT_BYTES}"
        raise PacketError(message, Reason.PACKET_TOO_LARGE)
    return slice(start, start + size) if start + size <= len(data) else None


def decode_version(connect_body: bytes) -> int:
    """Return the protocol level, which determines the format of the CONNACK even if the rest is malformed."""
    reader = FieldReader(connect_body)
    name, version = reader.read_binary(), reader.read_u8() & ~_BRIDGE_FLAG
    if name not in (b"MQTT", b"MQIsdp"):
        raise PacketError(f"The protocol name ({name[:20]!r}) must be MQTT")
    if name != b"MQTT" or version not in (VERSION_3_1_1, VERSION_5):
        raise PacketError(f"The protocol level ({version}) must be 4 or 5", Reason.UNSUPPORTED_PROTOCOL_VERSION)
    return version


def decode_connect(body: bytes) -> ConnectPacket:
    version, reader = decode_version(body), FieldReader(body)
    reader.read_binary()
    is_bridge, flags, keep_alive_seconds = bool(reader.read_u8() & _BRIDGE_FLAG), reader.read_u8(), reader.read_u16()
    clean_start, has_will, has_password, has_user_name = (bool(flags & bit) for bit in (0x02, 0x04, 0x40, 0x80))
    will_qos = flags >> 3 & 3
    if flags & 1 or will_qos == 3 or (flags & 0x38 and not has_will):
        raise PacketError(f"The connect flags (0x{flags:02X}) are invalid")
    properties, _ = _read_properties(reader, version, _CONNECT_PROPERTIES)
    client_id, will = reader.read_string(), None
    if has_will:
        values, forwarded = _read_properties(reader, version, _MESSAGE_PROPERTIES | {Property.WILL_DELAY_INTERVAL})
        timing = values.get(Property.MESSAGE_EXPIRY_INTERVAL), values.get(Property.WILL_DELAY_INTERVAL, 0)
        will = Will(reader.read_string(), reader.read_binary(), will_qos, bool(flags & 0x20), forwarded, *timing)
    if has_user_name:
        reader.read_string()
    password = reader.read_binary().decode(errors="replace") if has_password else ""
    reader.require_end()
    if Property.AUTHENTICATION_METHOD in properties:
        message = "Enhanced authentication is not supported: send a key or a token as the password"
        raise PacketError(message, Reason.BAD_AUTHENTICATION_METHOD)
    if Property.AUTHENTICATION_DATA in properties:
        raise PacketError("AUTHENTICATION_DATA needs an AUTHENTICATION_METHOD", Reason.PROTOCOL_ERROR)
    default_expiry_seconds = 0 if clean_start or version == VERSION_5 else NEVER_EXPIRES
    return ConnectPacket(
        version=version,
        is_bridge=is_bridge,
        client_id=client_id,
        clean_start=clean_start,
        keep_alive_seconds=keep_alive_seconds,
        session_expiry_seconds=properties.get(Property.SESSION_EXPIRY_INTERVAL, default_expiry_seconds),
        receive_maximum=properties.get(Property.RECEIVE_MAXIMUM, 0xFFFF),
        max_packet_bytes=properties.get(Property.MAXIMUM_PACKET_SIZE),
        will=will,
        password=password,
    )


def decode_publish_properties(data: bytes) -> PublishProperties:
    """`data` starts with the length of the properties."""
    # A device repeats its properties in every message.
    is_small = len(data) <= _MAX_CACHED_PROPERTY_BYTES
    return _decode_publish_properties(data) if is_small else _decode_publish_properties.__wrapped__(data)


@lru_cache(maxsize=4096)
def _decode_publish_properties(data: bytes) -> PublishProperties:
    allowed = _MESSAGE_PROPERTIES | {Property.TOPIC_ALIAS, Property.SUBSCRIPTION_IDENTIFIER}
    values, forwarded = FieldReader(data).read_properties(allowed)
    if Property.SUBSCRIPTION_IDENTIFIER in values:
        raise PacketError("A client must not publish with a SUBSCRIPTION_IDENTIFIER", Reason.PROTOCOL_ERROR)
    alias = values.get(Property.TOPIC_ALIAS)
    if alias is not None and not 1 <= alias <= limits.MQTT_TOPIC_ALIASES:
        message = f"TOPIC_ALIAS ({alias}) must be from 1 to {limits.MQTT_TOPIC_ALIASES}"
        raise PacketError(message, Reason.TOPIC_ALIAS_INVALID)
    return PublishProperties(forwarded, values.get(Property.MESSAGE_EXPIRY_INTERVAL), alias)


def decode_control_packet(first_byte: int, body: bytes, version: int) -> ControlPacket:
    """Decode any packet but PUBLISH that follows a connection's CONNECT."""
    packet_type, reader = first_byte >> 4, FieldReader(body)
    if not packet_type or first_byte & 0xF != (2 if packet_type in _TYPES_WITH_FLAG_2 else 0):
        raise PacketError(f"The first byte of a packet (0x{first_byte:02X}) is invalid")
    packet: ControlPacket
    if PacketType.PUBACK <= packet_type <= PacketType.PUBCOMP:
        packet = AckPacket(packet_type, reader.read_packet_id(), _read_reason(reader, version, _ACK_PROPERTIES)[0])
    elif packet_type == PacketType.PINGREQ:
        packet = PingPacket()
    elif packet_type == PacketType.SUBSCRIBE:
        packet = _read_subscribe(reader, version)
    elif packet_type == PacketType.UNSUBSCRIBE:
        packet = UnsubscribePacket(reader.read_packet_id(), [])
        _read_properties(reader, version, {Property.USER_PROPERTY})
        while _has_next_filter(reader, len(packet.filters)):
            packet.filters.append(reader.read_string())
    elif packet_type == PacketType.DISCONNECT:
        reason, properties = _read_reason(reader, version, _DISCONNECT_PROPERTIES)
        packet = DisconnectPacket(reason, properties.get(Property.SESSION_EXPIRY_INTERVAL))
    else:
        raise PacketError(f"A connected client must not send {PacketType(packet_type).name}", Reason.PROTOCOL_ERROR)
    reader.require_end()
    return packet


def _read_properties(
    reader: FieldReader, version: int, allowed: set[Property] | frozenset[Property]
) -> tuple[dict[Property, Any], bytes]:
    return reader.read_properties(allowed) if version == VERSION_5 else ({}, b"")


def _read_reason(reader: FieldReader, version: int, allowed: set[Property]) -> tuple[int, dict[Property, Any]]:
    """Read the reason code and the properties, each of which MQTT 5 may omit from the end of a packet."""
    if version != VERSION_5 or not reader.remaining_bytes:
        return Reason.SUCCESS, {}
    return reader.read_u8(), reader.read_properties(allowed)[0] if reader.remaining_bytes else {}


def _has_next_filter(reader: FieldReader, filter_count: int) -> bool:
    if not reader.remaining_bytes and not filter_count:
        raise PacketError("SUBSCRIBE and UNSUBSCRIBE need at least one filter", Reason.PROTOCOL_ERROR)
    if reader.remaining_bytes and filter_count == limits.MQTT_FILTERS_PER_PACKET:
        message = f"Too many filters: mqtt_filters_per_packet={limits.MQTT_FILTERS_PER_PACKET}"
        raise PacketError(message, Reason.QUOTA_EXCEEDED)
    return bool(reader.remaining_bytes)


def _read_subscribe(reader: FieldReader, version: int) -> SubscribePacket:
    packet = SubscribePacket(reader.read_packet_id(), [])
    properties, _ = _read_properties(reader, version, {Property.SUBSCRIPTION_IDENTIFIER, Property.USER_PROPERTY})
    identifier = properties.get(Property.SUBSCRIPTION_IDENTIFIER, 0)
    while _has_next_filter(reader, len(packet.subscriptions)):
        topic_filter, options = reader.read_string(), reader.read_u8()
        qos, no_local, retain_handling = options & 3, bool(options & 4), options >> 4 & 3
        if options & (0xC0 if version == VERSION_5 else 0xFC):
            raise PacketError(f"The subscription options (0x{options:02X}) have a reserved bit set")
        if 3 in (qos, retain_handling) or (no_local and topic_filter.startswith("$share/")):
            raise PacketError(f"The subscription options (0x{options:02X}) are invalid", Reason.PROTOCOL_ERROR)
        subscription = Subscription(topic_filter, qos, no_local, bool(options & 8), retain_handling, identifier)
        packet.subscriptions.append(subscription)
    return packet
