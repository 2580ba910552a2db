"""Messages: in columns as a record holds them, and as objects once a subscriber needs them."""

from functools import cached_property
from typing import Self

import numpy as np
from msgspec import Struct

from metric_broker.model.times import SECOND
from metric_broker.wire.mqtt.decoder import Will

MESSAGE_OVERHEAD_BYTES = 256
"""What a queued or retained message counts for beyond its topic, payload and properties."""
RETAIN_FLAG, QOS_2_FLAG = 1, 4

MESSAGE_ROW = np.dtype([("session_id", "<i8"), ("payload_end", "<u4"), ("packet_id", "<u2"), ("flags", "u1")])
"""`session_id` is the publisher's, and `flags` are the low bits of the PUBLISH packet's first byte."""


class Message(Struct, array_like=True, frozen=True, gc=False):
    topic: str
    payload: bytes
    qos: int
    retain: bool
    properties: bytes = b""
    expires_at: int | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.topic) + len(self.payload) + len(self.properties) + MESSAGE_OVERHEAD_BYTES


class Delivery(Struct, array_like=True, frozen=True, gc=False):
    """A message as one subscriber gets it."""

    message: Message
    qos: int
    retain: bool
    identifiers: tuple[int, ...] = ()


class MessageColumns(Struct, array_like=True):
    topics: str
    """Separated by U+0000."""
    payloads: bytes
    rows: bytes
    properties: dict[int, tuple[bytes, int | None]]
    """By row, for those that have any: the forwarded properties, and the expiry interval in seconds."""


class MessageBatch:
    """The messages of one record."""

    def __init__(self, columns: MessageColumns, time: int, topics: list[str] | None = None) -> None:
        self.payloads, self._properties, self.time = columns.payloads, columns.properties, time
        self.topics = topics or columns.topics.split("\0")
        self.rows = np.frombuffer(columns.rows, MESSAGE_ROW)
        self._payload_ends = self.rows["payload_end"]
        self._messages: dict[int, Message] = {}

    @classmethod
    def from_wills(cls, wills: list[Will], time: int, session_id: int = 0) -> Self:
        rows = np.zeros(len(wills), MESSAGE_ROW)
        rows["session_id"], rows["flags"] = session_id, [will.qos << 1 | will.retain for will in wills]
        rows["payload_end"] = np.cumsum([len(will.payload) for will in wills])
        topics, payloads = "\0".join(will.topic for will in wills), b"".join(will.payload for will in wills)
        properties = {index: (will.properties, will.expiry_seconds) for index, will in enumerate(wills)}
        return cls(MessageColumns(topics, payloads, rows.tobytes(), properties), time)

    def get_payload(self, index: int) -> bytes:
        ends = self._payload_ends
        return self.payloads[ends.item(index - 1) if index else 0 : ends.item(index)]

    def get_message(self, index: int) -> Message:
        if (message := self._messages.get(index)) is None:
            flags = self._flags[index]
            properties, expiry_seconds = self._properties.get(index, (b"", None))
            expires_at = None if expiry_seconds is None else self.time + expiry_seconds * SECOND
            message = self._messages[index] = Message(
                self.topics[index], self.get_payload(index), flags >> 1, flags & 1 == 1, properties, expires_at
            )
        return message

    @cached_property
    def combined_flags(self) -> int:
        return int(np.bitwise_or.reduce(self.rows["flags"]))

    @cached_property
    def session_ids(self) -> list[int]:
        return list(self.rows["session_id"].tolist())

    @cached_property
    def _flags(self) -> bytes:
        return self.rows["flags"].tobytes()
