"""The bytes encoding, one op at a time: encodes requests and decodes server messages.

It does not validate: an invalid dtype or a NaN is encoded as it is, and the server rejects it.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from metric_broker.model import dtypes
from metric_broker.model.addresses import format_address, make_address
from metric_broker.model.errors import ErrorCode
from metric_broker.model.ops import CLIENT_OPS, MeasKind, OpType, ServerOp

Number = int | float


class Request(NamedTuple):
    """An op that a client sends. Fields that the op type or the dtype doesn't carry are not written."""

    op_type: OpType
    group: int
    tag: int | None = None
    x: Number | None = None
    y: Number | None = None
    since: int | None = None
    ack: bool = False


class Reply(NamedTuple):
    """An `:ok`, or with `error` an `:error`, which repeats the request as it was sent."""

    op_type: OpType
    group: int
    tag: int | None = None
    x: Number | None = None
    y: Number | None = None
    since: int | None = None
    error: ErrorCode | None = None


class Measurement(NamedTuple):
    """A stored point. A time is in nanoseconds since the Unix epoch."""

    group: int
    tag: int
    x: Number
    y: Number
    seq: int | None = None
    kind: MeasKind = MeasKind.CHANGE

    @property
    def address(self) -> str:
        return format_address(make_address(self.group, self.tag))


class Position(NamedTuple):
    """A `replay_done`, `replay_lost` or `head`: the Domain's current position in its stream."""

    op: ServerOp
    seq: int
    oldest_seq: int | None = None


Received = Reply | Measurement | Position

_X_FORMAT_CODES = {0: "", 2: "e", 4: "f", 8: "q"}
# By y digit. The invalid digit C takes one byte.
_Y_FORMAT_CODES = "BHIQ" + "BHIQ" + "bhiq" + "Befd"


def _build_point_layouts(x_sizes: Sequence[int]) -> list[struct.Struct]:
    return [
        struct.Struct(f"<{_X_FORMAT_CODES[size]}{_Y_FORMAT_CODES[code & 0xF]}") for code, size in enumerate(x_sizes)
    ]


_POINT_IN_PUB = _build_point_layouts(dtypes.X_SIZE_IN_PUB)
_POINT_FROM_SERVER = _build_point_layouts(dtypes.X_SIZE_FROM_SERVER)
_U8, _U16, _U64 = struct.Struct("<B"), struct.Struct("<H"), struct.Struct("<Q")
_GROUP_AND_TAG = struct.Struct("<HH")
_SEQ_AND_KIND = struct.Struct("<QB")

_REQUEST_CODES = {(op.op_type, op.has_since): op.code for op in CLIENT_OPS}
_OK_OP_TYPES = {op.ok: op.op_type for op in CLIENT_OPS}
_ERROR_OPS = {op.error: op for op in CLIENT_OPS}
_KINDS = {kind.value: kind for kind in MeasKind}


def get_request_code(op_type: OpType, *, ack: bool, has_since: bool = False) -> int:
    return _REQUEST_CODES[op_type, has_since] + ack


def encode_message(requests: Sequence[Request]) -> bytes:
    return _U16.pack(len(requests)) + b"".join(map(encode_request, requests))


def encode_request(request: Request) -> bytes:
    code = get_request_code(request.op_type, ack=request.ack, has_since=request.since is not None)
    encoded = _U8.pack(code) + _U16.pack(request.group)
    if request.op_type.has_tag:
        encoded += _U16.pack(request.tag)
    if request.op_type == OpType.PUB:
        dtype = dtypes.get_dtype_code(request.tag or 0)
        values = (request.x, request.y) if dtypes.X_SIZE_IN_PUB[dtype] else (request.y,)
        encoded += _POINT_IN_PUB[dtype].pack(*values)
    if request.since is not None:
        encoded += _U64.pack(request.since)
    return encoded


def decode_message(message: bytes) -> list[Received]:
    """Decode a server message. Raises ValueError unless it holds exactly the declared number of ops."""
    reader = _MessageReader(message)
    try:
        ops = [_read_op(reader) for _ in range(reader.read_integer(_U16))]
    except struct.error:
        raise ValueError("the message ends inside an op") from None
    if reader.offset != len(message):
        raise ValueError(f"the message has {len(message) - reader.offset} bytes after its last op")
    return ops


class _MessageReader:
    def __init__(self, message: bytes) -> None:
        self.message, self.offset = message, 0

    def read_fields(self, layout: struct.Struct) -> tuple[Any, ...]:
        values = layout.unpack_from(self.message, self.offset)
        self.offset += layout.size
        return values

    def read_integer(self, layout: struct.Struct) -> int:
        value: int = self.read_fields(layout)[0]
        return value


def _read_op(reader: _MessageReader) -> Received:
    code = reader.read_integer(_U8)
    if code in (ServerOp.MEAS_WITH_SEQ, ServerOp.MEAS):
        return _read_measurement(reader, has_seq=code == ServerOp.MEAS_WITH_SEQ)
    if code in _OK_OP_TYPES:
        return _read_reply(reader, _OK_OP_TYPES[code], _POINT_FROM_SERVER)
    if code in _ERROR_OPS:
        op = _ERROR_OPS[code]
        echo = _read_reply(reader, op.op_type, _POINT_IN_PUB)
        since = reader.read_integer(_U64) if op.has_since else None
        return echo._replace(since=since, error=ErrorCode(reader.read_integer(_U16)))
    position = ServerOp(code)
    oldest_seq = reader.read_integer(_U64) if position == ServerOp.REPLAY_LOST else None
    return Position(position, reader.read_integer(_U64), oldest_seq)


def _read_measurement(reader: _MessageReader, *, has_seq: bool) -> Measurement:
    group, tag = reader.read_fields(_GROUP_AND_TAG)
    x, y = reader.read_fields(_POINT_FROM_SERVER[tag >> 8])
    if not has_seq:
        return Measurement(group, tag, x, y)
    seq, kind = reader.read_fields(_SEQ_AND_KIND)
    return Measurement(group, tag, x, y, seq, _KINDS.get(kind, MeasKind.CHANGE))


def _read_reply(reader: _MessageReader, op_type: OpType, point_layouts: Sequence[struct.Struct]) -> Reply:
    if not op_type.has_tag:
        return Reply(op_type, reader.read_integer(_U16))
    group, tag = reader.read_fields(_GROUP_AND_TAG)
    if op_type != OpType.PUB:
        return Reply(op_type, group, tag)
    *x, y = reader.read_fields(point_layouts[tag >> 8])
    return Reply(op_type, group, tag, x[0] if x else None, y)
