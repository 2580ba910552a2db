"""The encoding of a journal record. docs/storage-format.md draws it."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import allocate_buffer, load_word, mask_low_bytes, pad_bytes, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, inline_kernel, kernel, make_array_type
from metric_broker.model.batch import OP, Ops, allocate_ops
from metric_broker.model.dtypes import get_y_digit
from metric_broker.model.numbers import MAX, narrow_y, widen_y
from metric_broker.model.ops import OpType
from metric_broker.store.database.interface import Transaction
from metric_broker.store.deletions import Deletion, Purge, Sweep
from metric_broker.store.integrity import checksum

EVENT = np.dtype(
    [
        ("x", "<i8"),
        ("address", "<u4"),
        ("key", "<u4"),
        ("points_before", "<u4"),
        ("count", "<u4"),
        ("op_type", "u1"),
        ("code", "u1"),
        ("scope", "u1"),
    ]
)
"""An entry for the audit log that is not a stored point."""
Events = Annotated[NDArray[np.void], make_array_type(EVENT)]
NO_EVENTS = np.zeros(0, EVENT)
NO_GROUP, GROUP, ADDRESS = range(3)
"""An event's scope: how much of its address is meaningful."""

_HEADER = np.dtype([("first_seq", "<i8"), ("time", "<i8"), ("points", "<u4"), ("events", "<u4")])
_HEADER_STRUCT, _SIZE_STRUCT = struct.Struct("<qqII"), struct.Struct("<I")
_HEADER_SIZE, _EVENT_SIZE = _HEADER.itemsize, EVENT.itemsize
_HAS_ATTACHMENTS = 1 << 31
"""A flag in the header's event count."""
_EVENT_COUNT_MASK = _HAS_ATTACHMENTS - 1
_MAX_POINT_BYTES = 25
# The flags in the first byte of each point. Its upper three bits give the size of the x residual.
_ACK, _NEW_MESSAGE, _NEW_KEY, _NEXT_ADDRESS, _NEW_ADDRESS = 1, 2, 4, 8, 16


class RecordKind(IntEnum):
    OPS = 0
    PURGE = 1
    SWEEP = 2
    SEAL = 3
    """Freezes the head at the same journal position on every node of a cluster."""


@dataclass(slots=True)
class JournalRecord:
    """What one commit adds to one Domain. Seqs and server times are assigned when it is appended."""

    points: Ops = field(default_factory=lambda: allocate_ops(0))
    events: Events = field(default_factory=lambda: NO_EVENTS)
    deletion: Deletion | None = None
    is_seal: bool = False
    attachments: dict[str, bytes] = field(default_factory=dict)
    """By name, data that is stored with the points and is opaque to the journal."""
    keeps_server_times: bool = False
    """Whether a server-time point with an x other than `NO_X` keeps it, rounded down to its dtype's precision."""
    before_append: Callable[[Transaction], object] | None = None
    """Called in the commit thread, in the record's transaction and under its Domain's lock, before it is encoded.

    It may write other tables and modify the record. A `BrokerError` from it fails the whole group commit.
    """

    @property
    def kind(self) -> RecordKind:
        if self.deletion is None:
            return RecordKind.SEAL if self.is_seal else RecordKind.OPS
        return RecordKind.PURGE if isinstance(self.deletion, Purge) else RecordKind.SWEEP

    @property
    def has_payload(self) -> bool:
        """Whether its sender may be acked only after the commit."""
        return bool(len(self.points) or self.attachments or self.before_append)

    @property
    def seq_count(self) -> int:
        return len(self.points) + isinstance(self.deletion, Purge)

    def encode(self, first_seq: int, time: int) -> bytes:
        flags = _HAS_ATTACHMENTS if self.attachments else 0
        header = _HEADER_STRUCT.pack(first_seq, time, len(self.points), len(self.events) | flags)
        buffer = allocate_buffer(_MAX_POINT_BYTES * len(self.points))
        body = (
            msgspec.json.encode(self.deletion) if self.deletion else buffer[: _write_points(self.points, buffer)].data
        )
        parts = [header, self.events.tobytes(), body]
        if self.attachments:
            attachments = msgspec.msgpack.encode(self.attachments)
            parts += (attachments, _SIZE_STRUCT.pack(len(attachments)))
        return checksum.append_checksum(b"".join(parts))


class DecodedRecords(NamedTuple):
    points: Ops
    headers: NDArray[np.void]


def read_points(blobs: Sequence[bytes]) -> DecodedRecords:
    """Decode several records, whose checksums must have been verified."""
    return _decode_records(blobs, only_acked=False)[0]


def read_acked_points(blobs: Sequence[bytes]) -> tuple[DecodedRecords, Ints]:
    """As `read_points`, for the points that requested an ack. Also return their indexes among all points."""
    return _decode_records(blobs, only_acked=True)


def _decode_records(blobs: Sequence[bytes], *, only_acked: bool) -> tuple[DecodedRecords, Ints]:
    headers = np.frombuffer(bytearray().join([blob[:_HEADER_SIZE] for blob in blobs]), _HEADER)
    headers["events"] &= _EVENT_COUNT_MASK
    points = np.empty(int(headers["points"].sum()), OP)
    indexes = np.empty(len(points) if only_acked else 0, np.int64)
    count = _read_points(pad_bytes(*blobs), np.fromiter(map(len, blobs), np.int64, len(blobs)), points, indexes)
    return DecodedRecords(points[:count], headers), indexes[:count]


def read_events(blobs: Sequence[bytes], headers: NDArray[np.void]) -> Events:
    ends = (_HEADER_SIZE + _EVENT_SIZE * headers["events"].astype(np.int64)).tolist()
    return np.frombuffer(b"".join([blob[_HEADER_SIZE:end] for blob, end in zip(blobs, ends, strict=True)]), EVENT)


def _locate_body(blob: bytes) -> tuple[int, int, int]:
    """Return the offsets of the body's start, of its end, and of the end of the attachments that follow it."""
    event_field, end = _HEADER_STRUCT.unpack_from(blob)[3], len(blob) - checksum.SIZE
    start = _HEADER_SIZE + _EVENT_SIZE * (event_field & _EVENT_COUNT_MASK)
    if not event_field & _HAS_ATTACHMENTS:
        return start, end, end
    end -= _SIZE_STRUCT.size
    return start, end - _SIZE_STRUCT.unpack_from(blob, end)[0], end


def read_deletion(kind: int, blob: bytes) -> Deletion:
    start, end, _ = _locate_body(blob)
    if kind == RecordKind.PURGE:
        return msgspec.json.decode(blob[start:end], type=Purge)
    return msgspec.json.decode(blob[start:end], type=Sweep)


def read_attachments(blob: bytes) -> dict[str, bytes]:
    _, start, end = _locate_body(blob)
    return msgspec.msgpack.decode(memoryview(blob)[start:end], type=dict[str, bytes]) if start < end else {}


@inline_kernel
def _compute_size_code(word: int) -> int:
    """Return how many bytes `word` needs, where 7 stands for 8."""
    code = 0
    while code < 7 and word >> 8 * code != 0:
        code += 1
    return code


@kernel
def _write_points(points: Ops, buffer: BytesOut) -> int:
    # SQLite writes each byte twice and checksums it once, which costs more than halving their number here does.
    offset, message, key_id, address, x, step = 0, -1, -1, -1, 0, 0
    for point in points:
        flags_offset, flags = offset, _ACK if point["ack"] else 0
        offset += 1
        if point["message"] != message:
            flags |= _NEW_MESSAGE
        if point["key"] != key_id:
            flags, offset = flags | _NEW_KEY, put_word(buffer, offset, point["key"], 4)
        if point["address"] == address + 1:
            flags |= _NEXT_ADDRESS
        elif point["address"] != address:
            flags, offset = flags | _NEW_ADDRESS, put_word(buffer, offset, point["address"], 4)
        residual = point["x"] - x - step
        zigzag = residual << 1 ^ residual >> 63
        size_code = _compute_size_code(zigzag)
        offset = put_word(buffer, offset, zigzag, size_code + (size_code == 7))
        message, key_id, address = point["message"], point["key"], point["address"]
        x, step, y_digit = point["x"], step + residual, get_y_digit(address)
        offset = put_word(buffer, offset, narrow_y(point["y"], y_digit), 1 << (y_digit & 3))
        buffer[flags_offset] = flags | size_code << 5
    return offset


@kernel
def _read_points(source: Bytes, sizes: Ints, points: Ops, acked_indexes: Ints) -> int:
    """Return the number of points written. Unless `acked_indexes` is empty, points without an ack are skipped."""
    start, row, message, first_index = 0, 0, -1, 0
    for size in sizes:
        first_seq, counts = load_word(source, start), load_word(source, start + 16)
        offset = start + _HEADER_SIZE + _EVENT_SIZE * (counts >> 32 & _EVENT_COUNT_MASK)
        key_id, address, x, step = -1, -1, 0, 0
        for index in range(mask_low_bytes(counts, 4)):
            flags = mask_low_bytes(load_word(source, offset), 1)
            offset += 1
            message += flags & _NEW_MESSAGE != 0
            if flags & _NEW_KEY:
                key_id, offset = mask_low_bytes(load_word(source, offset), 4), offset + 4
            address += flags & _NEXT_ADDRESS != 0
            if flags & _NEW_ADDRESS:
                address, offset = mask_low_bytes(load_word(source, offset), 4), offset + 4
            width, y_digit = (flags >> 5) + (flags >> 5 == 7), get_y_digit(address)
            zigzag = mask_low_bytes(load_word(source, offset), width)
            step += (zigzag >> 1 & MAX) ^ -(zigzag & 1)
            x += step
            y_offset, offset = offset + width, offset + width + (1 << (y_digit & 3))
            if len(acked_indexes):
                if not flags & _ACK:
                    continue
                acked_indexes[row] = first_index + index
            point = points[row]
            point["x"], point["y"] = x, widen_y(load_word(source, y_offset), y_digit)
            point["seq"], point["address"], point["message"], point["key"] = first_seq + index, address, message, key_id
            point["op_type"], point["ack"], point["error"] = OpType.PUB.value, flags & _ACK != 0, 0
            row += 1
        start, first_index = start + size, first_index + mask_low_bytes(counts, 4)
    return row
