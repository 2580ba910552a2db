"""Splits the bytes of many connections into packets, and decodes every PUBLISH, in one kernel call."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import allocate_buffer, copy_bytes, pad_bytes, peek_byte, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, Record, inline_kernel, kernel, make_array_type
from metric_broker.model import limits
from metric_broker.wire.mqtt.codes import VERSION_5, PacketError, PacketType, Reason
from metric_broker.wire.text_columns import PackedText

PACKET = np.dtype(
    [
        ("sender", "i4"),  # an index into the scanned connections
        ("start", "i4"),  # of the body, which in a PUBLISH starts with the length of the topic
        ("topic_end", "i4"),
        ("properties_start", "i4"),  # equal to `payload_start` where there are none
        ("payload_start", "i4"),
        ("end", "i4"),
        ("packet_id", "u2"),
        ("first_byte", "u1"),
        ("error", "u1"),
    ]
)
Packets = Annotated[NDArray[np.void], make_array_type(PACKET)]

_MAX_PACKET_BYTES = limits.MQTT_PACKET_BYTES
_CONTROL_BYTES_PER_SCAN = 16 * 1024
"""Control packets take Python each, so a connection's further ones wait for the next batch."""
_CONTROL_PACKET_OVERHEAD = 4
_ALIASES_PER_SCAN = 4096
"""A topic alias expands to as much as 1 KiB. Past this many, a connection that has had its share waits too."""


class _ScanError(IntEnum):
    LENGTH = 1
    SIZE = 2
    FLAGS = 3
    TRUNCATED = 4
    PACKET_ID = 5
    NULL_CHARACTER = 6


_ERRORS: dict[int, tuple[str, Reason]] = {
    _ScanError.LENGTH: ("The remaining length must have at most 4 bytes", Reason.MALFORMED_PACKET),
    _ScanError.SIZE: (f"The packet is too large: mqtt_packet_bytes={_MAX_PACKET_BYTES}", Reason.PACKET_TOO_LARGE),
    _ScanError.FLAGS: ("PUBLISH must have a QoS from 0 to 2, and no DUP flag at QoS 0", Reason.MALFORMED_PACKET),
    _ScanError.TRUNCATED: ("PUBLISH ends inside its topic, packet identifier or properties", Reason.MALFORMED_PACKET),
    _ScanError.PACKET_ID: ("A packet identifier must not be 0", Reason.PROTOCOL_ERROR),
    _ScanError.NULL_CHARACTER: ("A topic must not contain U+0000", Reason.MALFORMED_PACKET),
}


class ScannedPackets(NamedTuple):
    data: Bytes
    packets: Packets
    """A packet with an `error` is its sender's last."""
    remainders: list[tuple[int, bytes, int]]
    """The sender, its unscanned bytes, and how many more it must receive before they can be scanned."""


def scan_packets(chunks: Sequence[bytes], chunk_counts: Sequence[int], versions: Sequence[int]) -> ScannedPackets:
    """Scan `chunk_counts[i]` consecutive chunks for each sender i. What follows a DISCONNECT is discarded."""
    data = pad_bytes(*chunks)
    ends = np.array([0, *map(len, chunks)], np.int64).cumsum()[np.cumsum(chunk_counts, dtype=np.int64)]
    packets = np.empty(len(data) // 2 + len(ends), PACKET)
    stops, missing_sizes = np.empty_like(ends), np.zeros_like(ends)
    packet_count = _scan_packets(data, ends, np.array(versions, np.int64), packets, stops, missing_sizes)
    remainders = [
        (sender, data[stops[sender] : ends[sender]].tobytes(), missing_sizes.item(sender))
        for sender in (stops < ends).nonzero()[0].tolist()
    ]
    return ScannedPackets(data, packets[:packet_count], remainders)


def build_scan_error(code: int) -> PacketError:
    return PacketError(*_ERRORS[code])


def extract_topics(data: Bytes, publishes: Packets) -> list[str]:
    """Bytes that are not UTF-8 become surrogates, which `validate_topic` rejects."""
    joined = join_spans(data, publishes["start"] + 2, publishes["topic_end"], separator_bytes=1)
    return joined.decode(errors="surrogateescape").split("\0")[:-1]


def join_spans(data: Bytes, starts: NDArray[np.int32], ends: NDArray[np.int32], separator_bytes: int = 0) -> bytes:
    """Return the spans of `data`, each followed by `separator_bytes` zero bytes."""
    out = allocate_buffer(len(data) + separator_bytes * len(starts))
    return out[: _join_spans(data, starts.astype(np.int64), ends.astype(np.int64), separator_bytes, out)].tobytes()


def encode_acks(publishes: Packets, sender_count: int) -> PackedText:
    """Return each sender's PUBACK and PUBREC packets, all with the reason code for success."""
    qos = publishes["first_byte"] >> 1 & 3
    if not qos.all():
        publishes, qos = publishes[qos != 0], qos[qos != 0]
    first_bytes = (qos.astype(np.uint32) + PacketType.PUBLISH) << 28
    data = (first_bytes | 2 << 16 | publishes["packet_id"]).astype(">u4").view(np.uint8)
    offsets = 4 * publishes["sender"].searchsorted(np.arange(sender_count + 1, dtype=np.int32))
    return PackedText(data, offsets)


@inline_kernel
def _read_u8(data: Bytes, offset: int) -> int:
    """Signed, because Numba would turn a mix of signed and unsigned integers into floats."""
    return int(np.int64(peek_byte(data, offset)))


@inline_kernel
def _read_varint(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the value and the offset after it. The value is -1 if `end` comes first, and -2 if it is too long."""
    value = 0
    for index in range(4):
        if start + index >= end:
            return -1, end
        byte = _read_u8(data, start + index)
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    return -2, end


@inline_kernel
def _scan_publish(data: Bytes, start: int, end: int, has_properties: bool, packet: Record) -> int:
    flags = packet["first_byte"] & 0xE
    if flags & 6 == 6 or flags == 8:
        return _ScanError.FLAGS.value
    topic_end = start + 2 + (_read_u8(data, start) << 8 | _read_u8(data, start + 1))
    payload_start = properties_start = topic_end + (2 if flags else 0)
    if payload_start > end:
        return _ScanError.TRUNCATED.value
    if has_properties:
        size, offset = _read_varint(data, properties_start, end)
        payload_start = offset + size
        if size < 0 or payload_start > end:
            return _ScanError.TRUNCATED.value
        if not size:
            properties_start = payload_start
    packet_id = _read_u8(data, topic_end) << 8 | _read_u8(data, topic_end + 1) if flags else 0
    if flags and not packet_id:
        return _ScanError.PACKET_ID.value
    for offset in range(start + 2, topic_end):
        if not _read_u8(data, offset):
            return _ScanError.NULL_CHARACTER.value
    packet["topic_end"], packet["properties_start"] = topic_end, properties_start
    packet["payload_start"], packet["packet_id"] = payload_start, packet_id
    return 0


@kernel
def _scan_packets(data: Bytes, ends: Ints, versions: Ints, packets: Packets, stops: Ints, missing_sizes: Ints) -> int:
    packet_count, offset, total_alias_count = 0, 0, 0
    for sender in range(len(ends)):
        end, control_bytes, alias_count = ends[sender], 0, 0
        max_aliases = max(_ALIASES_PER_SCAN - total_alias_count, _ALIASES_PER_SCAN // len(ends) + 1)
        while offset < end and control_bytes < _CONTROL_BYTES_PER_SCAN and alias_count < max_aliases:
            packet_type = _read_u8(data, offset) >> 4
            size, start = _read_varint(data, offset + 1, end)
            error = _ScanError.LENGTH.value if size == -2 else 0
            if start + size - offset > _MAX_PACKET_BYTES and size >= 0:
                error = _ScanError.SIZE.value
            if not error and (size < 0 or start + size > end):
                missing_sizes[sender] = max(start + size - end, 1)
                break
            packet = packets[packet_count]
            packet["sender"], packet["first_byte"] = sender, data[offset]
            packet["start"], packet["end"] = start, start + size
            if packet_type != PacketType.PUBLISH.value:
                control_bytes += size + _CONTROL_PACKET_OVERHEAD
            elif not error:
                error = _scan_publish(data, start, start + size, versions[sender] == VERSION_5, packet)
                alias_count += not error and packet["topic_end"] == start + 2
            packet["error"], packet_count = error, packet_count + 1
            offset = end if error or packet_type == PacketType.DISCONNECT.value else start + size
        stops[sender], offset, total_alias_count = offset, end, total_alias_count + alias_count
    return packet_count


@kernel
def _join_spans(data: Bytes, starts: Ints, ends: Ints, separator_bytes: int, out: BytesOut) -> int:
    offset = 0
    for index in range(len(starts)):
        offset = put_word(out, copy_bytes(out, offset, data, starts[index], ends[index]), 0, separator_bytes)
    return offset
