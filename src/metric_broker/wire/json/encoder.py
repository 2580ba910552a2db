"""Writes ops as JSON."""

import msgspec
import numpy as np
import orjson

from metric_broker.kernels.buffers import allocate_buffer, copy_bytes, pad_bytes, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, Record, inline_kernel, kernel
from metric_broker.model import dtypes
from metric_broker.model.addresses import get_group, get_tag
from metric_broker.model.batch import Ops
from metric_broker.model.errors import ErrorCode
from metric_broker.model.numbers import toggle_sort_key
from metric_broker.model.op_errors import CODE_BY_OP_ERROR, OpError, describe_op_error
from metric_broker.model.ops import MeasKind, OpType, ServerOp
from metric_broker.model.times import DAY
from metric_broker.wire.frames import EncodedOps
from metric_broker.wire.json.columns import DOUBLE, encode_cells
from metric_broker.wire.json.scalar_writers import encode_date_words, put_hex, put_integer, put_time

_MAX_OP_BYTES = 176
_QUOTE = ord('"')
_X_FIELD, _Y_FIELD = (int.from_bytes(b',"%c":' % name, "little") for name in b"xy")
_SEQ_FIELD = int.from_bytes(b',"seq":"', "little")
_CLIENT_OP_TYPES = [op_type for op_type in OpType if OpType.NONE < op_type < OpType.PURGE]
_ECHOED_FIELDS = {
    OpType.PUB: ("address", "x", "y"),
    OpType.SUB: ("address", "since"),
    OpType.SUB_GROUP: ("group", "since"),
    OpType.UNSUB: ("address",),
    OpType.UNSUB_GROUP: ("group",),
}
_EXPECTED = ", ".join(f'"{op_type.text}"' for op_type in _CLIENT_OP_TYPES)
# As `Raw`, a value is echoed as it was written, even one that no double holds.
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _build_prefixes(texts: list[str]) -> tuple[Bytes, Ints]:
    """Pack the text before an op's address, by op type."""
    return pad_bytes(*(text.encode() for text in texts)), np.cumsum([0, *map(len, texts)])


_OKS = _build_prefixes(
    [f'{{"op":"{op_type.text}:ok","{"address" if op_type.has_tag else "group"}":"' for op_type in OpType]
)
_MEAS = _build_prefixes(["", '{"op":"meas","address":"'])
_BARE = _build_prefixes(["", '{"address":"'])


def encode_replies(ops: Ops, source: Bytes) -> EncodedOps:
    encoded = _encode(ops, _OKS, b"}", with_seq=False)
    failed = ops["error"].nonzero()[0]
    if not len(failed):
        return encoded
    columns = (ops[name][failed].tolist() for name in ("error", "op_type", "address", "start", "end"))
    errors = [
        _encode_error(op_error, op_type, address, source[a:b])
        for op_error, op_type, address, a, b in zip(*columns, strict=True)
    ]
    offsets = np.cumsum([encoded.ends[-1], *map(len, errors)])
    starts, ends = encoded.starts.copy(), encoded.ends.copy()
    starts[failed], ends[failed] = offsets[:-1], offsets[1:]
    return EncodedOps(pad_bytes(encoded.text[: offsets[0]].tobytes(), *errors), starts, ends)


def encode_measurements(points: Ops, kind: MeasKind) -> EncodedOps:
    return _encode(points, _MEAS, f'","kind":"{kind.name.lower()}"}}'.encode(), with_seq=True)


def encode_stored_points(points: Ops) -> bytes:
    """Return the response to `POST /data`."""
    text, _, ends = _encode(points, _BARE, b"},", with_seq=False)
    return b"".join((b'{"measurements":[', text[: ends[-1] - 1].data, b"]}"))


def encode_cursor_op(op: ServerOp, seqs: dict[str, int]) -> bytes:
    """Encode a message with one of the ops that carry only cursors."""
    return orjson.dumps([{"op": op.name.lower(), **{name: str(seq) for name, seq in seqs.items()}}])


def _encode_error(op_error: int, op_type: int, address: int, sent: Bytes) -> bytes:
    code = ErrorCode(CODE_BY_OP_ERROR[op_error]).text
    if op_error < OpError.UNKNOWN_OP:
        return orjson.dumps({"op": "error", "code": code, "message": describe_op_error(op_error, op_type, address)})
    fields = _decode_fields(sent.data)
    if op_error == OpError.UNKNOWN_OP:
        received = fields.get("op", msgspec.Raw(b"null"))
        message = f"Unknown op {bytes(received).decode()[:100]}; expected one of {_EXPECTED}"
        return msgspec.json.encode({"op": "error", "code": code, "received_op": received, "message": message})
    echo = {name: fields[name] for name in _ECHOED_FIELDS[OpType(op_type)] if name in fields}
    message = describe_op_error(op_error, op_type, address)
    return msgspec.json.encode({"op": f"{OpType(op_type).text}:error", **echo, "code": code, "message": message})


def _encode(ops: Ops, prefixes: tuple[Bytes, Ints], suffix: bytes, *, with_seq: bool) -> EncodedOps:
    """A failed op gets an empty span. The floats are formatted first, in the order in which the kernel needs them."""
    floats = np.empty(2 * len(ops), np.int64)
    floats = floats[: _gather_floats(ops, floats)]
    float_texts = encode_cells(floats, DOUBLE)
    out, offsets = allocate_buffer(_MAX_OP_BYTES * len(ops)), np.zeros(len(ops) + 1, np.int64)
    _write(ops, *prefixes, pad_bytes(suffix), len(suffix), with_seq, *float_texts, out, offsets)
    return EncodedOps.from_offsets(out, offsets)


@kernel
def _gather_floats(ops: Ops, floats: Ints) -> int:
    count = 0
    for op in ops:
        if op["op_type"] == OpType.PUB and not op["error"]:
            if dtypes.get_x_digit(op["address"]) > dtypes.CTS:
                floats[count], count = toggle_sort_key(op["x"]), count + 1
            if dtypes.get_y_kind(op["address"]) == dtypes.FLOAT:
                floats[count], count = op["y"], count + 1
    return count


@inline_kernel
def _put_float(out: BytesOut, offset: int, float_texts: Bytes, float_offsets: Ints, index: int) -> tuple[int, int]:
    """Copy one float without its comma. Return the offset after it, and the next index."""
    return copy_bytes(out, offset, float_texts, float_offsets[index], float_offsets[index + 1] - 1), index + 1


@inline_kernel
def _put_values(
    out: BytesOut, offset: int, op: Record, float_texts: Bytes, float_offsets: Ints, next_float: int
) -> tuple[int, int]:
    offset = put_word(out, offset, _X_FIELD, 5)
    if dtypes.get_x_digit(op["address"]) > dtypes.CTS:
        offset, next_float = _put_float(out, offset, float_texts, float_offsets, next_float)
    else:
        offset = put_word(
            out,
            put_time(out, put_word(out, offset, _QUOTE, 1), encode_date_words(op["x"] // DAY), op["x"] % DAY),
            _QUOTE,
            1,
        )
    offset = put_word(out, offset, _Y_FIELD, 5)
    kind = dtypes.get_y_kind(op["address"])
    if kind == dtypes.FLOAT:
        return _put_float(out, offset, float_texts, float_offsets, next_float)
    quotes = 1 if dtypes.get_y_digit(op["address"]) & 3 == 3 else 0
    offset = put_integer(out, put_word(out, offset, _QUOTE, quotes), op["y"], kind == dtypes.SIGNED)
    return put_word(out, offset, _QUOTE, quotes), next_float


@kernel
def _write(
    ops: Ops,
    prefixes: Bytes,
    prefix_offsets: Ints,
    suffix: Bytes,
    suffix_size: int,
    with_seq: bool,
    float_texts: Bytes,
    float_offsets: Ints,
    out: BytesOut,
    offsets: Ints,
) -> None:
    offset, next_float = 0, 0
    for row in range(len(ops)):
        op = ops[row]
        op_type = op["op_type"]
        if not op["error"]:
            offset = copy_bytes(out, offset, prefixes, prefix_offsets[op_type], prefix_offsets[op_type + 1])
            offset = put_hex(out, offset, get_group(op["address"]))
            if op_type != OpType.SUB_GROUP and op_type != OpType.UNSUB_GROUP:
                offset = put_hex(out, put_word(out, offset, ord(":"), 1), get_tag(op["address"]))
            offset = put_word(out, offset, _QUOTE, 1)
            if op_type == OpType.PUB:
                offset, next_float = _put_values(out, offset, op, float_texts, float_offsets, next_float)
            if with_seq:
                offset = put_integer(out, put_word(out, offset, _SEQ_FIELD, 8), op["seq"], False)
            offset = copy_bytes(out, offset, suffix, 0, suffix_size)
        offsets[row + 1] = offset
