"""Encodes columns of times, addresses and numbers as text, for many series in one kernel call."""

from typing import Any

import numpy as np
import orjson
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from metric_broker.kernels.buffers import allocate_buffer, load_word, pad_bytes, put_word
from metric_broker.kernels.decorators import Bools, Bytes, BytesOut, Ints, inline_kernel, kernel
from metric_broker.model.addresses import get_group, get_tag
from metric_broker.model.dtypes import FLOAT, SIGNED, Y_TYPES
from metric_broker.model.numbers import cast_to_float, is_finite
from metric_broker.model.times import DAY
from metric_broker.wire.json.scalar_writers import (
    MAX_TIME_LENGTH,
    encode_date_words,
    put_decimal,
    put_hex,
    put_integer,
    put_time,
)
from metric_broker.wire.text_columns import PackedText, Text

DOUBLE, TIME, ADDRESS, INTEGER, QUOTED_SIGNED, QUOTED_UNSIGNED = range(6)
"""Cell formats. JSON has all but `DOUBLE` and `INTEGER` in quotes."""


def _choose_y_format(y_digit: int) -> int:
    y_type = Y_TYPES.get(y_digit)
    if y_type is None or y_type.kind == FLOAT:
        return DOUBLE
    if not y_type.is_string_in_json:
        return INTEGER
    return QUOTED_SIGNED if y_type.kind == SIGNED else QUOTED_UNSIGNED


FORMAT_BY_Y_DIGIT = np.array([_choose_y_format(y_digit) for y_digit in range(16)])

_MAX_CELL_LENGTH = MAX_TIME_LENGTH + len('"",')
_NULL = int.from_bytes(b"null", "little")
_COMMAS, _ONES = (int.from_bytes(byte * 8, "little") for byte in (b",", b"\x01"))
_EPOCH_DATE = int(encode_date_words(0)[0]), int(encode_date_words(0)[1])
_ALL_VALID = np.zeros(0, np.bool_)
_NO_TEXT = np.frombuffer(b"", np.uint8)


def encode_cells(
    values: Ints,
    formats: Ints | int,
    offsets: Ints | None = None,
    is_valid: NDArray[np.bool_] | None = None,
    *,
    is_json: bool = True,
) -> PackedText:
    """Return each value's text, followed by a comma.

    Args:
        values: times, addresses, integers, or the bits of doubles. A double that is not finite is null.
        formats: one cell format, or one for each group of rows `offsets[i]:offsets[i + 1]`.
        is_valid: False where a value is null.
        is_json: if False, no cell is quoted and null is empty, as in CSV.
    """
    if isinstance(formats, int) or offsets is None:
        formats, offsets = np.array([formats]), np.array([0, len(values)])
    values = np.ascontiguousarray(values)
    cells = PackedText(allocate_buffer(_MAX_CELL_LENGTH * len(values)), np.empty(len(values) + 1, np.int64))
    arguments = (values, formats, offsets, _ALL_VALID if is_valid is None else is_valid, is_json)
    # The kernel writes doubles with few decimals in a third of orjson's time. Any other double needs orjson's text.
    if not _write_cells(*arguments, _NO_TEXT, *cells):
        doubles = orjson.dumps(values.view(np.float64), option=orjson.OPT_SERIALIZE_NUMPY)
        _write_cells(*arguments, pad_bytes(memoryview(doubles)[1:-1], b","), *cells)
    return cells


def encode_numbers(values: NDArray[Any]) -> Text:
    """Return a JSON array of doubles, with null for those that are not finite."""
    return b"".join((b"[", encode_cells(values.view(np.int64), DOUBLE).text[:-1], b"]"))


@inline_kernel
def _copy_element(out: BytesOut, position: int, elements: Bytes, start: int) -> int:
    """Copy the text from `start` up to the next comma, and return its length."""
    length = comma_bits = 0
    while not comma_bits:
        word = load_word(elements, start + length)
        length = put_word(out, position + length, word, 8) - position
        # The lowest set bit lies in the first byte that is zero in `difference`.
        difference = word ^ _COMMAS
        comma_bits = (difference - _ONES) & ~difference & _ONES << 7
    return length - 8 + int(trailing_zeros(comma_bits) >> 3)


@inline_kernel
def _write_rows(
    values: Ints,
    cell_format: int,
    start: int,
    stop: int,
    is_valid: Bools,
    is_json: bool,
    doubles: Bytes,
    double_start: int,
    out: BytesOut,
    cell_offsets: Ints,
) -> int:
    """Write rows `start` to `stop`. Return the next `double_start`, or -1 if `doubles` is empty but needed."""
    position, cell_ends, midnight, date = cell_offsets[start], cell_offsets[1:], 0, _EPOCH_DATE
    quote_length = int(is_json and cell_format != DOUBLE and cell_format != INTEGER)
    # Unsigned, so that indexing needs no test for a negative index.
    for row in range(np.uint64(start), np.uint64(stop)):
        value, double_length = values[row], 0
        if len(doubles):
            double_length = _copy_element(out, position, doubles, double_start)
            double_start += double_length + 1
        if (len(is_valid) and not is_valid[row]) or (cell_format == DOUBLE and not is_finite(value)):
            position = put_word(out, position, _NULL, 4 * is_json)
        elif cell_format == DOUBLE and double_length:
            position += double_length
        elif cell_format == DOUBLE:
            position = put_decimal(out, position, cast_to_float(value))
            if not position:
                return -1
        else:
            position = put_word(out, position, ord('"'), quote_length)
            if cell_format == TIME:
                if not 0 <= value - midnight < DAY:
                    midnight, date = value - value % DAY, encode_date_words(value // DAY)
                position = put_time(out, position, date, value - midnight)
            elif cell_format == ADDRESS:
                position = put_word(out, put_hex(out, position, get_group(value)), ord(":"), 1)
                position = put_hex(out, position, get_tag(value))
            else:
                position = put_integer(out, position, value, cell_format != QUOTED_UNSIGNED)
            position = put_word(out, position, ord('"'), quote_length)
        position = cell_ends[row] = put_word(out, position, ord(","), 1)
    return double_start


@kernel
def _write_cells(
    values: Ints,
    formats: Ints,
    offsets: Ints,
    is_valid: Bools,
    is_json: bool,
    doubles: Bytes,
    out: BytesOut,
    cell_offsets: Ints,
) -> bool:
    """Return False if `doubles`, each value's text as a double followed by a comma, is empty but needed."""
    double_start = cell_offsets[0] = 0
    is_plain = not len(doubles) and not len(is_valid)
    for group, cell_format in enumerate(formats):
        start, stop = offsets[group], offsets[group + 1]
        # Constant arguments make the compiler emit a loop without the other formats' branches for the common cases.
        if is_plain and cell_format == TIME:
            _write_rows(values, TIME, start, stop, is_valid[:0], is_json, doubles[:0], 0, out, cell_offsets)
        elif is_plain and cell_format == DOUBLE:
            double_start = _write_rows(
                values, DOUBLE, start, stop, is_valid[:0], is_json, doubles[:0], 0, out, cell_offsets
            )
        else:
            double_start = _write_rows(
                values, cell_format, start, stop, is_valid, is_json, doubles, double_start, out, cell_offsets
            )
        if double_start < 0:
            return False
    return True
