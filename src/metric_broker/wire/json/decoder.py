"""Reads ops from JSON. msgspec validates the syntax; a kernel then extracts the fields, with no object per op."""

import msgspec
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from metric_broker.kernels.buffers import allocate_buffer, load_word, mask_low_bytes, pad_bytes, peek_byte, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, Record, inline_kernel, kernel
from metric_broker.model import dtypes
from metric_broker.model.addresses import make_address
from metric_broker.model.batch import NO_X, Ops, allocate_ops
from metric_broker.model.limits import JSON_DEPTH, OPS_PER_MESSAGE
from metric_broker.model.numbers import cast_to_bits, get_float_digit, is_finite, narrow_y, toggle_sort_key, widen_y
from metric_broker.model.op_errors import OpError
from metric_broker.model.ops import SINCE_LATEST, SINCE_NOW, OpType
from metric_broker.wire.decoded import DecodedMessages, join_messages
from metric_broker.wire.scalar_parsing import (
    INVALID_FORMAT,
    OUT_OF_RANGE,
    VALID,
    is_digit,
    read_double,
    read_integer,
    read_time,
)

_validate = msgspec.json.Decoder(msgspec.Raw).decode


def _pack_word(text: str) -> int:
    return int.from_bytes(text.encode()[:8], "little")


_FIELDS = np.array([_pack_word(name) for name in ("op", "address", "x", "y", "ack", "group", "since")])
_OP, _ADDRESS, _X, _Y, _ACK, _GROUP, _SINCE, _OTHER = range(8)
_OPS, _MEASUREMENTS, _BACKFILL = range(3)
"""The modes of decoding."""
_OP_NAMES = np.array(
    [
        (_pack_word(f'{op_type.text}"'), _pack_word(f'{op_type.text}"'[8:]), len(op_type.text) + 2)
        for op_type in OpType
        if op_type < OpType.PURGE
    ]
)
_LATEST, _NOW = _pack_word('"latest"'), _pack_word('"now"')
_SINCE_LATEST, _SINCE_NOW = SINCE_LATEST - 2**64, SINCE_NOW - 2**64
_HEX = np.array([int(chr(c), 16) if chr(c) in "0123456789abcdefABCDEF" else -1 for c in range(256)])
_LOW_BIT_OF_BYTES = 0x0101010101010101
_QUOTE, _BACKSLASH = ord('"'), ord("\\")


@kernel
def _count_objects(text: Bytes) -> int:
    """Return an upper bound on the number of JSON objects."""
    count = 0
    for i in range(len(text)):
        count += peek_byte(text, i) == ord("{")
    return count


def estimate_cost(message: bytes) -> int:
    """Return a message's cost in a batch, in bytes. A rejected op costs more than its size suggests."""
    # Calling a kernel takes as long as `bytes.count` does over a kilobyte.
    objects = message.count(b"{") if len(message) < 1024 else _count_objects(np.frombuffer(message, np.uint8))
    return max(len(message), 64 * objects)


def decode(messages: list[bytes]) -> DecodedMessages:
    return _decode_valid_json([_validate_or_replace(message) for message in messages], _OPS)


def decode_measurements(array: bytes, *, is_backfill: bool = False) -> DecodedMessages:
    """Decode REST's measurements, which have no `op` and no unknown field. `array` must be valid JSON.

    With `is_backfill`, one on a server-time Tag may have an x.
    """
    return _decode_valid_json([array], _BACKFILL if is_backfill else _MEASUREMENTS)


def _decode_valid_json(messages: list[bytes], mode: int) -> DecodedMessages:
    source, ends = join_messages([_normalize_escapes(message) for message in messages])
    ops = allocate_ops(min(_count_objects(source), OPS_PER_MESSAGE * len(ends)) + len(ends))
    count = _decode(source, ends, mode, np.empty(2 * (_OTHER + 1), np.int64), ops)
    return DecodedMessages(ops[:count], source, {})


def _validate_or_replace(message: bytes) -> bytes:
    try:
        _validate(message)
    except msgspec.DecodeError, RecursionError:
        return b"null"
    return message


def _normalize_escapes(message: bytes) -> bytes:
    if b"\\" not in message:
        return message
    out = allocate_buffer(len(message))
    return out[: _unescape_ascii(pad_bytes(message), len(message), out)].tobytes()


@inline_kernel
def _skip_space(text: Bytes, offset: int) -> int:
    while peek_byte(text, offset) <= ord(" "):
        offset += 1
    return offset


@inline_kernel
def _match_bytes(word: int, character: int) -> int:
    """Compare eight bytes at once. The lowest bit set is in the first of them that is `character`."""
    zeroed = word ^ character * _LOW_BIT_OF_BYTES
    return (zeroed - _LOW_BIT_OF_BYTES) & ~zeroed & _LOW_BIT_OF_BYTES << 7


@inline_kernel
def _skip_string(text: Bytes, offset: int) -> int:
    offset += 1
    while True:
        word = load_word(text, offset)
        matches = _match_bytes(word, _QUOTE) | _match_bytes(word, _BACKSLASH)
        if matches:
            offset += trailing_zeros(matches) >> 3
            if peek_byte(text, offset) == _QUOTE:
                return offset + 1
            offset += 2
        else:
            offset += 8


@inline_kernel
def _skip_value(text: Bytes, offset: int) -> int:
    """Return the end of a value inside an object, or 0 if it is nested too deeply."""
    if peek_byte(text, offset) == _QUOTE:
        return _skip_string(text, offset)
    while ord("-") <= peek_byte(text, offset) <= ord("9"):  # most of any number
        offset += 1
    depth, character = 0, peek_byte(text, offset)
    while depth or not (character == ord(",") or character == ord("}") or character <= ord(" ")):
        # Brackets and braces differ in one bit.
        depth += (character | 0x20 == ord("{")) - (character | 0x20 == ord("}"))
        if depth > JSON_DEPTH:
            return 0
        offset = _skip_string(text, offset) if character == _QUOTE else offset + 1
        character = peek_byte(text, offset)
    return offset


@inline_kernel
def _find_fields(text: Bytes, offset: int, spans: Ints) -> int:
    """Fill `spans` with each field's value in the object at `offset`, or an empty span. Return its end, or 0."""
    for i in range(len(spans)):
        spans[i] = 0
    offset = _skip_space(text, offset + 1)
    while peek_byte(text, offset) != ord("}"):
        after_name = _skip_string(text, offset)
        size = after_name - offset - 2
        name = mask_low_bytes(load_word(text, offset + 1), size) if size < 8 else 0
        field = 0
        while field < _OTHER and _FIELDS[field] != name:
            field += 1
        start = _skip_space(text, _skip_space(text, after_name) + 1)
        end = _skip_value(text, start)
        if not end:
            return 0
        spans[2 * field], spans[2 * field + 1] = start, end
        offset = _skip_space(text, end)
        if peek_byte(text, offset) == ord(","):
            offset = _skip_space(text, offset + 1)
    return offset + 1


@inline_kernel
def _read_op_type(text: Bytes, start: int, end: int) -> int:
    for op_type in range(1, len(_OP_NAMES)):
        size = _OP_NAMES[op_type, 2] - 1
        if (
            end - start == size + 1
            and mask_low_bytes(load_word(text, start + 1), min(size, 8)) == _OP_NAMES[op_type, 0]
            and (size <= 8 or mask_low_bytes(load_word(text, start + 9), size - 8) == _OP_NAMES[op_type, 1])
        ):
            return op_type
    return 0


@inline_kernel
def _read_hex(text: Bytes, offset: int) -> int:
    """Read four hex digits. The result is negative if one is invalid."""
    value = 0
    for i in range(4):
        value = value << 4 | _HEX[peek_byte(text, offset + i)]
    return value


@kernel
def _unescape_ascii(text: Bytes, size: int, out: BytesOut) -> int:
    """Some encoders escape the `+` of a time's offset. Fields are compared byte by byte, so they need one form."""
    offset, count = 0, 0
    while offset < size:
        code = (
            _read_hex(text, offset + 2)
            if peek_byte(text, offset) == _BACKSLASH and peek_byte(text, offset + 1) == ord("u")
            else -1
        )
        if ord("+") <= code <= ord("z") and code != _BACKSLASH:
            out[count], offset, count = code, offset + 6, count + 1
        else:
            length = 2 if peek_byte(text, offset) == _BACKSLASH else 1
            offset, count = offset + length, put_word(out, count, load_word(text, offset), length)
    return count


@inline_kernel
def _read_address(text: Bytes, start: int, end: int, has_tag: bool) -> int:
    if (
        end - start != (11 if has_tag else 6)
        or peek_byte(text, start) != _QUOTE
        or (has_tag and peek_byte(text, start + 5) != ord(":"))
    ):
        return -1
    return int(make_address(_read_hex(text, start + 1), _read_hex(text, start + 6) if has_tag else 0))


@inline_kernel
def _read_number(text: Bytes, start: int, end: int, y_digit: int) -> tuple[int, int]:
    """Return a wide value of the type `y_digit`, and a status."""
    kind, bits = y_digit >> 2, 8 << (y_digit & 3)
    if start == end:
        return 0, INVALID_FORMAT
    if kind != dtypes.FLOAT and bits == 64:
        return (
            read_integer(text, start + 1, end - 1, kind == dtypes.SIGNED)
            if peek_byte(text, start) == _QUOTE
            else (0, INVALID_FORMAT)
        )
    if not (is_digit(peek_byte(text, start)) or peek_byte(text, start) == ord("-")):
        return 0, INVALID_FORMAT
    value = read_double(text, start, end)
    if kind == dtypes.FLOAT:
        rounded = widen_y(narrow_y(cast_to_bits(value), y_digit), y_digit)
        return rounded, VALID if is_finite(rounded) else OUT_OF_RANGE
    if value != np.floor(value):
        return 0, INVALID_FORMAT
    minimum = -(1 << bits - 1) if kind == dtypes.SIGNED else 0
    return (int(value), VALID) if minimum <= value < minimum + (1 << bits) else (0, OUT_OF_RANGE)


@inline_kernel
def _read_point(text: Bytes, spans: Ints, dtype: int, is_backfill: bool, op: Record) -> int:
    x_digit, start, end = dtype >> 4, spans[2 * _X], spans[2 * _X + 1]
    if x_digit > dtypes.SNS or (is_backfill and start < end):
        x, status = 0, INVALID_FORMAT
        if x_digit > dtypes.CTS:
            x, status = _read_number(text, start, end, get_float_digit(x_digit))
            x = toggle_sort_key(x)
        elif start < end and peek_byte(text, start) == _QUOTE:
            x, status = read_time(text, start + 1, end - 1)
        if status != VALID:
            return OpError.X_FORMAT.value if status == INVALID_FORMAT else OpError.X_RANGE.value
        op["x"] = x
    elif start < end:
        return OpError.X_UNEXPECTED.value
    op["y"], status = _read_number(text, spans[2 * _Y], spans[2 * _Y + 1], dtype & 0xF)
    return 0 if status == VALID else OpError.Y_FORMAT.value if status == INVALID_FORMAT else OpError.Y_RANGE.value


@inline_kernel
def _read_since(text: Bytes, start: int, end: int, op: Record) -> int:
    op["has_since"] = True
    word = mask_low_bytes(load_word(text, start), min(end - start, 8))
    if word in (_LATEST, _NOW):
        op["x"] = _SINCE_LATEST if word == _LATEST else _SINCE_NOW
        return 0
    if peek_byte(text, start) != _QUOTE or not is_digit(peek_byte(text, start + 1)):
        return OpError.SINCE_FORMAT.value
    op["x"], status = read_integer(text, start + 1, end - 1, False)
    return 0 if status == VALID else OpError.SINCE_FORMAT.value


@inline_kernel
def _read_op(text: Bytes, spans: Ints, mode: int, op: Record) -> int:
    """Fill `op` from its fields, and return its `OpError`."""
    only_pubs = mode != _OPS
    op_type = OpType.PUB.value if only_pubs else _read_op_type(text, spans[2 * _OP], spans[2 * _OP + 1])
    op["op_type"], op["x"], op["address"], op["ack"], op["has_since"] = op_type, NO_X, 0, only_pubs, False
    if not op_type:
        return OpError.UNKNOWN_OP.value
    if only_pubs and spans[2 * _OP] + spans[2 * _ACK] + spans[2 * _GROUP] + spans[2 * _SINCE] + spans[2 * _OTHER]:
        return OpError.UNKNOWN_FIELD.value
    has_tag = op_type != OpType.SUB_GROUP and op_type != OpType.UNSUB_GROUP
    field = _ADDRESS if has_tag else _GROUP
    address = _read_address(text, spans[2 * field], spans[2 * field + 1], has_tag)
    if address < 0:
        return OpError.ADDRESS.value if has_tag else OpError.GROUP.value
    op["address"] = address
    if spans[2 * _ACK]:
        op["ack"] = peek_byte(text, spans[2 * _ACK]) == ord("t")
        if not op["ack"] and peek_byte(text, spans[2 * _ACK]) != ord("f"):
            return OpError.ACK.value
    if op_type == OpType.PUB and dtypes.IS_VALID[dtypes.get_dtype_code(address)]:
        return _read_point(text, spans, dtypes.get_dtype_code(address), mode == _BACKFILL, op)
    if (op_type == OpType.SUB or op_type == OpType.SUB_GROUP) and spans[2 * _SINCE]:
        return _read_since(text, spans[2 * _SINCE], spans[2 * _SINCE + 1], op)
    return 0


@kernel
def _decode(text: Bytes, ends: Ints, mode: int, spans: Ints, ops: Ops) -> int:
    count = 0
    for message in range(len(ends)):
        first = count
        offset = _skip_space(text, ends[message - 1] if message else 0)
        error = 0 if peek_byte(text, offset) == ord("[") else OpError.NOT_OPS.value
        while not error and peek_byte(text, offset) != ord("]"):
            offset = _skip_space(text, offset + 1)
            end = _find_fields(text, offset, spans) if peek_byte(text, offset) == ord("{") else offset
            if end == offset:
                error = OpError.NOT_OPS.value
            elif count - first == OPS_PER_MESSAGE:
                error = OpError.TOO_MANY_OPS.value
            elif not end:
                error = OpError.TOO_DEEP.value
            else:
                op = ops[count]
                op["message"], op["start"], op["end"] = message, offset, end
                op["error"] = _read_op(text, spans, mode, op)
                offset, count = _skip_space(text, end), count + 1
        if error:
            # One op stands for the whole message, and nothing else in it takes effect.
            op, count = ops[first], first + 1
            op["message"], op["op_type"], op["ack"], op["has_since"], op["error"] = message, 0, False, False, error
    return count
