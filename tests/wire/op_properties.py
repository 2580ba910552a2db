"""Run by test_ops.py. Set EXAMPLES for a longer search."""

import json
import math
import os
import re
import struct

import numpy as np
import orjson
from hypothesis import example, given, settings
from hypothesis import strategies as st

from metric_broker.broker.write import validation
from metric_broker.client import codec
from metric_broker.model.batch import allocate_ops
from metric_broker.model.claims import ALL_CLAIMS, Permissions, Principal
from metric_broker.model.dtypes import DTYPES, FLOAT, SNS, X_SIZE_IN_PUB, Y_SIZE, get_x_digit
from metric_broker.model.errors import BadRequestError
from metric_broker.model.numbers import decode_float_x
from metric_broker.model.ops import MeasKind, OpType
from metric_broker.model.times import MAX_TIME, format_time, parse_time
from metric_broker.store.journal.record import JournalRecord, read_points
from metric_broker.wire.binary import codec as binary
from metric_broker.wire.frames import pack_frames
from metric_broker.wire.json import columns, decoder, encoder

seeded = settings(max_examples=int(os.environ.get("EXAMPLES", 300)), derandomize=True, deadline=None, database=None)
ADMIN = Principal("default", 1, "admin", True, False, Permissions(ALL_CLAIMS))
dtypes = st.sampled_from(list(DTYPES.values()))


def validate_messages(decoded, messages=1):
    """Return the ops as a commit leaves them, with server time at 7."""
    ops = decoded.ops
    validation.validate_ops(ops, [ADMIN], np.zeros(messages, np.int64))
    ops["x"][(ops["op_type"] == OpType.PUB) & (get_x_digit(ops["address"]) <= SNS)] = 7
    return ops


def pack_message(encoded_ops, *, is_json):
    rows = np.arange(len(encoded_ops.starts))
    (frame,) = pack_frames(encoded_ops, rows * 0, rows, np.array([0, len(rows)]), is_json=is_json).split_rows()
    return frame[{126: 4, 127: 10}.get(frame[1], 2) :]


def exchange_json(text):
    decoded = decoder.decode([text.encode()])
    return json.loads(pack_message(encoder.encode_replies(validate_messages(decoded), decoded.source), is_json=True))


@st.composite
def draw_binary_pub(draw):
    code = draw(st.one_of(dtypes.map(lambda dtype: dtype.code), st.integers(0, 255)))
    size = X_SIZE_IN_PUB[code] + Y_SIZE[code]
    address = struct.pack("<HBB", draw(st.sampled_from([0, 1, 65535])), draw(st.sampled_from([0, 1, 255])), code)
    return b"\2" + address + draw(st.binary(min_size=size, max_size=size))


binary_messages = st.lists(draw_binary_pub(), min_size=1, max_size=20)


@st.composite
def draw_corrupted(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(0, 3))):
        offset = draw(st.integers(0, len(data)))
        data[offset : offset + draw(st.integers(0, 3))] = draw(
            st.binary(max_size=2) | st.sampled_from([*map(str.encode, '"\\{}[],: -0')])
        )
    return bytes(data)


def prefix_count(pubs):
    return struct.pack("<H", len(pubs)) + b"".join(pubs)


@seeded
@given(binary_messages)
def test_any_bit_pattern_is_stored_exactly_or_echoed_with_an_error(pubs):
    decoded = binary.decode([prefix_count(pubs)])
    ops = validate_messages(decoded)
    expected = []
    for pub in pubs:
        dtype = DTYPES.get(pub[4])
        x_size = X_SIZE_IN_PUB[pub[4]]
        x = np.frombuffer(pub[5 : 5 + x_size], dtype.x.numpy)[0] if dtype and x_size else np.int64(7)
        y = np.frombuffer(pub[5 + x_size :], dtype.y.numpy)[0] if dtype else np.nan
        if np.isfinite(y) and np.isfinite(x) and not (dtype.x.is_time and x < 0):
            expected.append(b"\x11" + pub[1:5] + (x + x.dtype.type(0)).tobytes() + y.tobytes())
        else:
            expected.append(b"\x12" + pub[1:] + b"\2\0")
    assert pack_message(binary.encode_replies(ops, decoded.source), is_json=False) == prefix_count(expected)

    if len(points := ops[ops["error"] == 0]):
        restored = read_points([JournalRecord(points).encode(5, 0)]).points
        assert (
            restored[["address", "x", "y", "key", "ack"]].tolist()
            == points[["address", "x", "y", "key", "ack"]].tolist()
        )
        as_bytes = codec.decode_message(
            pack_message(binary.encode_measurements(restored, MeasKind.CHANGE, with_seq=True), is_json=False)
        )
        as_json = json.loads(pack_message(encoder.encode_measurements(restored, MeasKind.CHANGE), is_json=True))
        for meas, other in zip(as_bytes, as_json, strict=True):
            dtype = DTYPES[meas.tag >> 8]
            x, y = (
                format_time(meas.x) if dtype.x.is_time else meas.x,
                str(meas.y) if dtype.y.is_string_in_json else meas.y,
            )
            assert repr(other) == repr(
                {"op": "meas", "address": meas.address, "x": x, "y": y, "seq": str(meas.seq), "kind": "change"}
            )


def is_well_formed(message):
    offset = 2
    for _ in range(count := int.from_bytes(message[:2], "little")):
        code, dtype = message[offset : offset + 1], message[offset + 4 : offset + 5] or b"\0"
        if not b"\1" <= code <= b"\x0e":
            return False
        offset += [5 + X_SIZE_IN_PUB[dtype[0]] + Y_SIZE[dtype[0]], 5, 3, 5, 3, 13, 11][(code[0] - 1) // 2]
    return 0 < count <= 1000 and offset == len(message)


@seeded
@given(st.lists(draw_corrupted(binary_messages.map(prefix_count)) | st.binary(max_size=12), min_size=1, max_size=4))
def test_a_corrupted_bytes_message_closes_or_is_well_formed(messages):
    decoded = binary.decode(messages)
    valid_indexes = [number for number, message in enumerate(messages) if is_well_formed(message)]
    assert (
        sorted(set(decoded.ops["message"].tolist()))
        == valid_indexes
        == sorted(set(range(len(messages))) - set(decoded.closes))
    )
    binary.encode_replies(validate_messages(decoded, len(messages)), decoded.source)


numbers = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.floats(width=16, allow_nan=False, allow_infinity=False).map(lambda half: repr(half * (1 + 2**-11))),
    st.integers(0, 33)
    .flatmap(lambda bits: st.sampled_from([2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1]))
    .map(str),
    st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,25})?([eE][+-]?[0-9]{1,3})?", fullmatch=True),
)
integer_strings = st.one_of(
    st.sampled_from([2**63, 2**64, -(2**63), 0]).flatmap(lambda edge: st.integers(edge - 2, edge + 9)).map(str),
    st.from_regex(r"[-+ ]?[0-9]{0,22}(\.0)?", fullmatch=True),
).map(json.dumps)


def parse_y_reference(text, y_type):
    """Return None where the value is rejected."""
    value = json.loads(text, parse_int=float)
    if y_type.is_string_in_json:
        value = int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]+", value) else None
    elif not isinstance(value, float):
        return None
    elif y_type.kind == FLOAT:
        with np.errstate(over="ignore"):
            rounded = float(y_type.numpy.type(value))
        return rounded if math.isfinite(rounded) else None
    else:
        value = int(value) if value.is_integer() else None
    if value is None or not np.iinfo(y_type.numpy).min <= value <= np.iinfo(y_type.numpy).max:
        return None
    return str(value) if y_type.is_string_in_json else value


@seeded
@given(numbers | integer_strings | st.sampled_from(["null", "true", "[1]", '""']))
def test_a_json_value_rounds_once_or_is_rejected(text):
    sns = [dtype for dtype in DTYPES.values() if dtype.x.name == "sns"]
    ops = ",".join(f'{{"op":"pub","address":"0001:{dtype.code:02X}00","y":{text}}}' for dtype in sns)
    for dtype, reply in zip(sns, exchange_json(f"[{ops}]"), strict=True):
        assert repr(reply["y"] if reply["op"] == "pub:ok" else None) == repr(parse_y_reference(text, dtype.y)), (
            dtype.name
        )


times = st.one_of(
    st.integers(0, MAX_TIME).map(format_time),
    st.from_regex(
        r"(1969|1970|2000|2024|2100|2262|0000)-(00|01|02|04|12|13)-(00|01|11|12|28|29|30|31)T(00|23|24):(00|47|59|60)"
        r":(00|16|59|60)(\.[0-9]{0,10})?(Z|z|[+-](00|01|23|24):(00|59|60)|)",
        fullmatch=True,
    ),
)


@seeded
@given(times | draw_corrupted(times.map(str.encode)).map(lambda data: data.decode(errors="replace")))
def test_the_kernel_and_python_read_and_write_the_same_times(text):
    (reply,) = exchange_json(json.dumps([{"op": "pub", "address": "0001:4400", "x": text, "y": 0}]))
    try:
        time = parse_time(text)
    except BadRequestError:
        assert reply["op"] == "pub:error"
    else:
        assert (reply["op"], reply["x"]) == ("pub:ok", format_time(time))


@seeded
@given(st.lists(st.integers(0, MAX_TIME) | st.integers(0, 10**15)), st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_columns_are_written_as_python_writes_them(xs, ys):
    for values, cell_format, expected in (
        (xs, columns.TIME, map(format_time, xs)),
        (ys, columns.QUOTED_SIGNED, map(str, ys)),
        (ys, columns.QUOTED_UNSIGNED, (str(y % 2**64) for y in ys)),
    ):
        cells = columns.encode_cells(np.array(values, np.int64), cell_format)
        assert json.loads(b"[%b]" % cells.text[:-1]) == list(expected)


decimals = st.builds(
    lambda digits, decimal_count: digits / 10**decimal_count, st.integers(-(10**15), 10**15), st.integers(0, 8)
)
short_decimals = st.builds(
    lambda digits, decimal_count: digits / 10**decimal_count, st.integers(-(10**8), 10**8), st.integers(0, 6)
)


@seeded
@given(st.lists(short_decimals) | st.lists(decimals | st.floats(), max_size=2))
@example([0.0, -0.0, 1e-5, 99_999_999.999999, -10.000001])
@example([1e8])
@example([9e-6])
@example([0.1 + 0.2])
def test_a_number_is_formatted_alike_whatever_its_neighbours(values):
    assert bytes(columns.encode_numbers(np.array(values, np.float64))) == orjson.dumps(values)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)
plausible_values = {
    "op": ["pub", "sub", "sub-group", "unsub", "unsub-group"],
    "address": ["000C:3E01", "000c:4701", "FFFF:5d00"],
    "group": ["000C"],
    "ack": [True, False],
    "since": ["now", "latest", "5"],
    "x": [1.5, "2026-11-02T10:00:00Z"],
    "y": [1, "1"],
    "other": [0],
}
json_ops = st.fixed_dictionaries(
    {}, optional={name: st.sampled_from(values) | json_values for name, values in plausible_values.items()}
)
json_messages = st.builds(
    json.dumps, st.lists(json_ops, max_size=4), indent=st.sampled_from([None, 1]), ensure_ascii=st.booleans()
)


@seeded
@given(draw_corrupted(json_messages.map(str.encode)).map(lambda data: data.decode(errors="replace")))
def test_any_text_gets_one_reply_for_each_op_or_one_for_the_message(text):
    replies = exchange_json(text)
    try:
        ops = json.loads(text)
        json.dumps(ops, ensure_ascii=False).encode()  # a lone surrogate makes it invalid
    except ValueError:
        ops = None
    if not (isinstance(ops, list) and ops and all(isinstance(op, dict) for op in ops)):
        assert [(reply["op"], reply["code"]) for reply in replies] == [("error", "bad_request")]
        return
    for op, reply in zip(ops, replies, strict=True):
        assert reply["op"].partition(":")[0] == (op["op"] if op.get("op") in plausible_values["op"] else "error")
        if reply["op"].endswith(":error"):
            assert all(op[name] == value for name, value in reply.items() if name not in ("op", "code", "message"))


def test_every_f16_survives_widening_as_x_and_as_y():
    patterns = np.arange(65536, dtype=np.uint16)
    patterns = patterns[np.isfinite(patterns.view(np.float16))]
    messages = [b"\1\0\2\0\0\0\x5d" + struct.pack("<HH", pattern, pattern) for pattern in patterns.tolist()]
    ops, expected = binary.decode(messages).ops, patterns.view(np.float16).astype(np.float64)
    assert ops["y"].tobytes() == expected.tobytes() and (decode_float_x(ops["x"]) == expected).all()
    encoded = binary.encode_measurements(ops, MeasKind.CHANGE, with_seq=False)
    assert encoded.text[: 9 * len(ops)].reshape(-1, 9)[:, 7:].tobytes() == patterns.tobytes()


def test_the_longest_ops_fit_their_buffers():
    points = allocate_ops(1000)
    points["op_type"], points["x"], points["y"], points["seq"] = OpType.PUB, MAX_TIME, -(2**63), MAX_TIME
    for address in (0xFFFF4BFF, 0xFFFF6BFF):
        points["address"], points["x"] = address, MAX_TIME if address & 0xF000 == 0x4000 else -0x0010000000000001
        assert (
            len(json.loads(pack_message(encoder.encode_measurements(points, MeasKind.INITIAL), is_json=True))) == 1000
        )
        assert (
            len(
                codec.decode_message(
                    pack_message(binary.encode_measurements(points, MeasKind.INITIAL, with_seq=True), is_json=False)
                )
            )
            == 1000
        )
