"""The field types of MQTT packets, and MQTT 5's properties."""

from collections.abc import Callable, Container
from enum import IntEnum
from typing import Any

from metric_broker.model import limits
from metric_broker.wire.mqtt.codes import PacketError, Reason


class Property(IntEnum):
    PAYLOAD_FORMAT_INDICATOR = 0x01
    MESSAGE_EXPIRY_INTERVAL = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_IDENTIFIER = 0x0B
    SESSION_EXPIRY_INTERVAL = 0x11
    ASSIGNED_CLIENT_IDENTIFIER = 0x12
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY_INTERVAL = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    SERVER_REFERENCE = 0x1C
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    TOPIC_ALIAS_MAXIMUM = 0x22
    TOPIC_ALIAS = 0x23
    USER_PROPERTY = 0x26
    MAXIMUM_PACKET_SIZE = 0x27


FORWARDED_PROPERTIES = frozenset(
    {
        Property.PAYLOAD_FORMAT_INDICATOR,
        Property.CONTENT_TYPE,
        Property.RESPONSE_TOPIC,
        Property.CORRELATION_DATA,
        Property.USER_PROPERTY,
    }
)
"""The properties of a message that reach its subscribers unchanged."""


class FieldReader:
    """Reads the fields of one packet in order. Every method raises `PacketError` for an invalid field."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    @property
    def remaining_bytes(self) -> int:
        return len(self._data) - self._offset

    def require_end(self) -> None:
        if self.remaining_bytes:
            raise PacketError(f"The packet has {self.remaining_bytes} bytes after its last field")

    def read_bytes(self, size: int) -> bytes:
        if size > self.remaining_bytes:
            raise PacketError(f"A field needs {size} bytes, but the packet has only {self.remaining_bytes} more")
        self._offset += size
        return self._data[self._offset - size : self._offset]

    def read_u8(self) -> int:
        return self.read_bytes(1)[0]

    def read_u16(self) -> int:
        return int.from_bytes(self.read_bytes(2))

    def read_u32(self) -> int:
        return int.from_bytes(self.read_bytes(4))

    def read_varint(self) -> int:
        value = 0
        for shift in range(0, 28, 7):
            byte = self.read_u8()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise PacketError("A variable byte integer must have at most 4 bytes")

    def read_binary(self) -> bytes:
        return self.read_bytes(self.read_u16())

    def read_string(self) -> str:
        try:
            text = self.read_binary().decode()
        except UnicodeDecodeError:
            raise PacketError("A string must be valid UTF-8") from None
        if "\0" in text:
            raise PacketError("A string must not contain U+0000")
        return text

    def read_string_pair(self) -> tuple[str, str]:
        return self.read_string(), self.read_string()

    def read_packet_id(self) -> int:
        if not (packet_id := self.read_u16()):
            raise PacketError("A packet identifier must not be 0", Reason.PROTOCOL_ERROR)
        return packet_id

    def read_properties(self, allowed: Container[Property]) -> tuple[dict[Property, Any], bytes]:
        """Return the values by property, and the encoding of those in `FORWARDED_PROPERTIES`."""
        data = self.read_bytes(self.read_varint())
        reader, values, forwarded = FieldReader(data), dict[Property, Any](), list[bytes]()
        for _ in range(limits.MQTT_PROPERTIES_PER_PACKET):
            if not reader.remaining_bytes:
                break
            start, identifier = reader._offset, reader.read_u8()
            if identifier not in allowed:
                raise PacketError(f"Property 0x{identifier:02X} is not allowed in this packet")
            name = Property(identifier)
            if name in values and name != Property.USER_PROPERTY:
                raise PacketError(f"{name.name} must not occur twice", Reason.PROTOCOL_ERROR)
            values[name] = value = _PROPERTY_READERS[name](reader)
            if name in _VALID_VALUES and not _VALID_VALUES[name](value):
                raise PacketError(f"{name.name} ({value!r:.100}) has an invalid value", Reason.PROTOCOL_ERROR)
            if name in FORWARDED_PROPERTIES:
                forwarded.append(data[start : reader._offset])
        if reader.remaining_bytes:
            raise PacketError(
                f"Too many properties: mqtt_properties_per_packet={limits.MQTT_PROPERTIES_PER_PACKET}",
                Reason.QUOTA_EXCEEDED,
            )
        return values, b"".join(forwarded)


_PROPERTY_READERS: dict[Property, Callable[[FieldReader], Any]] = {
    Property.PAYLOAD_FORMAT_INDICATOR: FieldReader.read_u8,
    Property.MESSAGE_EXPIRY_INTERVAL: FieldReader.read_u32,
    Property.CONTENT_TYPE: FieldReader.read_string,
    Property.RESPONSE_TOPIC: FieldReader.read_string,
    Property.CORRELATION_DATA: FieldReader.read_binary,
    Property.SUBSCRIPTION_IDENTIFIER: FieldReader.read_varint,
    Property.SESSION_EXPIRY_INTERVAL: FieldReader.read_u32,
    Property.AUTHENTICATION_METHOD: FieldReader.read_string,
    Property.AUTHENTICATION_DATA: FieldReader.read_binary,
    Property.REQUEST_PROBLEM_INFORMATION: FieldReader.read_u8,
    Property.WILL_DELAY_INTERVAL: FieldReader.read_u32,
    Property.REQUEST_RESPONSE_INFORMATION: FieldReader.read_u8,
    Property.SERVER_REFERENCE: FieldReader.read_string,
    Property.REASON_STRING: FieldReader.read_string,
    Property.RECEIVE_MAXIMUM: FieldReader.read_u16,
    Property.TOPIC_ALIAS_MAXIMUM: FieldReader.read_u16,
    Property.TOPIC_ALIAS: FieldReader.read_u16,
    Property.USER_PROPERTY: FieldReader.read_string_pair,
    Property.MAXIMUM_PACKET_SIZE: FieldReader.read_u32,
}
_VALID_VALUES: dict[Property, Callable[[Any], bool]] = {
    Property.PAYLOAD_FORMAT_INDICATOR: (0, 1).__contains__,
    Property.REQUEST_PROBLEM_INFORMATION: (0, 1).__contains__,
    Property.REQUEST_RESPONSE_INFORMATION: (0, 1).__contains__,
    Property.SUBSCRIPTION_IDENTIFIER: bool,
    Property.RECEIVE_MAXIMUM: bool,
    Property.MAXIMUM_PACKET_SIZE: bool,
    Property.RESPONSE_TOPIC: lambda topic: bool(topic) and "+" not in topic and "#" not in topic,
}


def encode_varint(value: int) -> bytes:
    if value < 0x80:
        return value.to_bytes()
    return (value & 0x7F | 0x80).to_bytes() + encode_varint(value >> 7)


def encode_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return len(data).to_bytes(2) + data
