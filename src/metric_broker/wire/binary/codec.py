"""The bytes encoding."""

import struct

import numpy as np

from metric_broker.kernels.buffers import allocate_buffer, copy_bytes, load_word, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, Record, inline_kernel, kernel
from metric_broker.model import dtypes
from metric_broker.model.batch import NO_X, OP, Ops
from metric_broker.model.errors import CloseCode
from metric_broker.model.limits import OPS_PER_MESSAGE
from metric_broker.model.numbers import narrow_x, narrow_y, widen_x, widen_y
from metric_broker.model.op_errors import CODE_BY_OP_ERROR
from metric_broker.model.ops import CLIENT_OPS, MeasKind, OpType, ServerOp
from metric_broker.wire.decoded import DecodedMessages, join_messages
from metric_broker.wire.frames import EncodedOps

_MAX_OP_BYTES = 30
_X_SIZE_IN = np.array(dtypes.X_SIZE_IN_PUB)
_X_SIZE_OUT = np.array(dtypes.X_SIZE_FROM_SERVER)
_Y_SIZE = np.array(dtypes.Y_SIZE)
_PUB = int(OpType.PUB)

# By client op code. An unknown code has the op type 0.
_OP_TYPE, _ADDRESS_SIZE, _HAS_SINCE, _OK, _ERROR = np.zeros((5, 256), np.int64)
for _op in CLIENT_OPS:
    _codes = [_op.code, _op.code + 1]
    _OP_TYPE[_codes], _HAS_SINCE[_codes], _OK[_codes], _ERROR[_codes] = _op.op_type, _op.has_since, _op.ok, _op.error
    _ADDRESS_SIZE[_codes] = 4 if _op.op_type.has_tag else 2

_NO_OPS, _TOO_MANY, _UNKNOWN_CODE, _TOO_SHORT, _TOO_LONG = range(1, 6)
_CLOSE_BY_ERROR = {
    _NO_OPS: (CloseCode.MALFORMED, "The count of ops is 0"),
    _TOO_MANY: (CloseCode.TOO_BIG, f"A message holds at most {OPS_PER_MESSAGE} ops"),
    _UNKNOWN_CODE: (CloseCode.MALFORMED, "Unknown op code"),
    _TOO_SHORT: (CloseCode.MALFORMED, "The message ends before its last op does"),
    _TOO_LONG: (CloseCode.MALFORMED, "Bytes follow the last op"),
}


def decode(messages: list[bytes]) -> DecodedMessages:
    source, ends = join_messages(messages)
    ops = np.empty(min(len(source) // 3, OPS_PER_MESSAGE * len(messages)), OP)
    errors = np.zeros(len(messages), np.int64)
    count = _decode(source, ends, ops, errors)
    closes = {message: _CLOSE_BY_ERROR[errors[message]] for message in errors.nonzero()[0].tolist()}
    return DecodedMessages(ops[:count], source, closes)


def encode_replies(ops: Ops, source: Bytes) -> EncodedOps:
    out, offsets = allocate_buffer(_MAX_OP_BYTES * len(ops)), np.zeros(len(ops) + 1, np.int64)
    _write_replies(ops, source, out, offsets)
    return EncodedOps.from_offsets(out, offsets)


def encode_measurements(points: Ops, kind: MeasKind, *, with_seq: bool) -> EncodedOps:
    out, offsets = allocate_buffer(_MAX_OP_BYTES * len(points)), np.zeros(len(points) + 1, np.int64)
    _write_measurements(points, int(kind), with_seq, out, offsets)
    return EncodedOps.from_offsets(out, offsets)


def encode_cursor_op(op: ServerOp, seqs: dict[str, int]) -> bytes:
    """Encode a message with one of the ops that carry only cursors."""
    return struct.pack(f"<HB{len(seqs)}Q", 1, op, *seqs.values())


@inline_kernel
def _swap_halves(word: int) -> int:
    """On the wire the Group comes first, so it is the lower half."""
    return (word & 0xFFFF) << 16 | word >> 16 & 0xFFFF


@kernel
def _decode(source: Bytes, ends: Ints, ops: Ops, errors: Ints) -> int:
    count, start = 0, 0
    for message in range(len(ends)):
        end = ends[message]
        op_count = load_word(source, start) & 0xFFFF
        error = 0
        if end - start < 2:
            error = _TOO_SHORT
        elif op_count == 0:
            error = _NO_OPS
        elif op_count > OPS_PER_MESSAGE:
            error = _TOO_MANY
        offset, row = start + 2, count
        while not error and row < count + op_count:
            word = load_word(source, offset)
            code, dtype = word & 0xFF, word >> 32 & 0xFF
            op_type, values_start = _OP_TYPE[code], offset + 1 + _ADDRESS_SIZE[code]
            x_size = _X_SIZE_IN[dtype] if op_type == _PUB else 8 * _HAS_SINCE[code]
            op_end = values_start + x_size + (_Y_SIZE[dtype] if op_type == _PUB else 0)
            if offset < end and not op_type:
                error = _UNKNOWN_CODE
            elif op_end > end:
                error = _TOO_SHORT
            else:
                op = ops[row]
                op["address"] = _swap_halves(word >> 8 if _ADDRESS_SIZE[code] == 4 else word >> 8 & 0xFFFF)
                op["x"] = (
                    widen_x(load_word(source, values_start), dtype >> 4 if op_type == _PUB else 0) if x_size else NO_X
                )
                op["y"] = widen_y(load_word(source, values_start + x_size), dtype & 0xF)
                op["message"], op["start"], op["end"] = message, offset, op_end
                op["op_type"], op["ack"], op["has_since"], op["error"] = (
                    op_type,
                    code & 1 == 0,
                    _HAS_SINCE[code] == 1,
                    0,
                )
                offset, row = op_end, row + 1
        if not error and offset != end:
            error = _TOO_LONG
        errors[message] = error
        count, start = count if error else row, end
    return count


@inline_kernel
def _put_point(out: BytesOut, offset: int, code: int, point: Record) -> int:
    address = int(np.int64(point["address"]))
    dtype = dtypes.get_dtype_code(address)
    offset = put_word(out, offset, code | _swap_halves(address) << 8, 5)
    offset = put_word(out, offset, narrow_x(point["x"], dtype >> 4), _X_SIZE_OUT[dtype])
    return put_word(out, offset, narrow_y(point["y"], dtype & 0xF), _Y_SIZE[dtype])


@kernel
def _write_replies(ops: Ops, source: Bytes, out: BytesOut, offsets: Ints) -> None:
    offset = 0
    for row in range(len(ops)):
        op = ops[row]
        start = op["start"] + 1
        code = source[start - 1]
        if op["error"]:
            offset = copy_bytes(out, put_word(out, offset, _ERROR[code], 1), source, start, op["end"])
            offset = put_word(out, offset, CODE_BY_OP_ERROR[op["error"]], 2)
        elif op["op_type"] == _PUB:
            offset = _put_point(out, offset, _OK[code], op)
        else:
            offset = copy_bytes(out, put_word(out, offset, _OK[code], 1), source, start, start + _ADDRESS_SIZE[code])
        offsets[row + 1] = offset


@kernel
def _write_measurements(points: Ops, kind: int, with_seq: bool, out: BytesOut, offsets: Ints) -> None:
    offset = 0
    for row in range(len(points)):
        offset = _put_point(out, offset, ServerOp.MEAS_WITH_SEQ.value if with_seq else ServerOp.MEAS.value, points[row])
        if with_seq:
            offset = put_word(out, put_word(out, offset, points[row]["seq"], 8), kind, 1)
        offsets[row + 1] = offset
