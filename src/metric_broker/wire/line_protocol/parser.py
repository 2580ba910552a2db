"""Parses InfluxDB's line protocol, `measurement,tag=value field=1.5,other=2i 1700000000`, a slice at a time."""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import PADDING, load_word, mask_low_bytes, pad_bytes, peek_byte
from metric_broker.kernels.decorators import Bytes, Ints, inline_kernel, kernel, make_array_type
from metric_broker.model import limits
from metric_broker.model.batch import NO_X
from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.errors import quote_value
from metric_broker.model.numbers import MAX, cast_to_bits, is_finite
from metric_broker.model.text_states import TEXT_STATE_DTYPE
from metric_broker.model.times import DAY, NANOSECONDS_BY_UNIT, TIME_RANGE
from metric_broker.wire.scalar_parsing import INVALID_FORMAT, VALID, is_digit, read_double, read_integer


class ParseError(IntEnum):
    NONE = 0
    # These two reject one field, whose value is well formed. The others reject the whole line.
    NOT_FINITE = auto()
    VALUE_RANGE = auto()
    VALUE = auto()
    STRING = auto()
    FIELD = auto()
    NO_FIELDS = auto()
    TIME = auto()
    TIME_RANGE = auto()
    TIME_IN_1970 = auto()
    LONG_SOURCE = auto()
    TOO_MANY_FIELDS = auto()


_MESSAGES: dict[int, str] = {
    ParseError.NOT_FINITE: "field {field} has the value {value}, and only finite numbers can be stored",
    ParseError.VALUE_RANGE: "field {field} has the value {value}, which is outside the range of its 64-bit type",
    ParseError.VALUE: 'field {field} has the value {value}: a value must be like 1.5, 2i, 3u, true or "text"',
    ParseError.STRING: "field {field}: a string must end with a quote, and any quote inside it needs a backslash",
    ParseError.FIELD: "field {field} must have the form name=value",
    ParseError.NO_FIELDS: "a line must be a measurement, a space, and fields",
    ParseError.TIME: "only a time, as an integer, may follow the fields; received {value}",
    ParseError.TIME_RANGE: f"the time {{value}} {TIME_RANGE}: check precision",
    ParseError.TIME_IN_1970: "the time {value} is in 1970 when read as nanoseconds: set precision to s, ms, us or ns",
    ParseError.LONG_SOURCE: f"the measurement, tags and field {{field}} total over {limits.NAME_CHARACTERS} bytes",
    ParseError.TOO_MANY_FIELDS: f"a line holds at most {limits.FIELDS_PER_LINE} fields: split it",
}

FIELD = np.dtype(
    [
        ("x", "i8"),  # or `NO_X`
        ("y", "i8"),  # wide; for a string or an error, a span of the text (see `unpack_spans`)
        ("line_start", "i4"),  # the measurement and its tags span from here to `tags_end`
        ("tags_end", "i4"),
        ("name_start", "i4"),
        ("name_end", "i4"),
        ("dtype", "u1"),
        ("error", "u1"),
    ],
    align=True,
)
Fields = Annotated[NDArray[np.void], make_array_type(FIELD)]

STRING_DTYPE_CODE = parse_dtype(TEXT_STATE_DTYPE).code
"""The `dtype` of a string field. Its span excludes the quotes, and is still escaped."""


class Slice(NamedTuple):
    text: Bytes
    """The whole body, to which the fields' offsets refer."""
    fields: Fields
    """A rejected line has one row."""
    skipped_string_count: int
    """The string fields that have no row, because their source is too long or their line has too many fields."""
    is_last: bool

    def describe_error(self, row: int) -> str:
        field = self.fields[row]
        spans = {"field": (field["name_start"], field["name_end"]), "value": unpack_spans(field["y"])}
        texts = {name: self.text[start:end][:200].tobytes() for name, (start, end) in spans.items()}
        quoted = {name: quote_value(text.decode(errors="replace")) for name, text in texts.items()}
        return _MESSAGES[field["error"]].format(**quoted)


_F64, _I64, _U64, _D8 = (parse_dtype(f"cts_{y}").code for y in ("f64", "i64", "u64", "d8"))
_KEYWORDS = np.array(
    [
        (int.from_bytes(word.encode(), "little"), len(word), word[0] in "tT", error)
        for error, words in (
            (ParseError.NONE, "t T true True TRUE f F false False FALSE"),
            (ParseError.NOT_FINITE, "nan NaN NAN inf Inf INF Infinity infinity"),
        )
        for word in words.split()
    ]
)
"""Each row is a word, its size, its y and its error."""
_NEWLINE, _QUOTE, _BACKSLASH = b'\n"\\'
_BOM = b"\xef\xbb\xbf"
_END_OF_1970 = 365 * DAY

# Classes of characters that end a part of a line, one bit each.
_LINE_END, _TAGS_END, _NAME_END, _VALUE_END, _BLANK = (1 << bit for bit in range(5))
_MEMBERS = {_LINE_END: b"\n", _TAGS_END: b"\n ", _NAME_END: b"\n ,=", _VALUE_END: b"\n ,\r", _BLANK: b" \t\r"}
_CLASSES = np.array([sum(bit for bit, chars in _MEMBERS.items() if byte in chars) for byte in range(256)], np.uint8)

PRECISIONS = {unit: NANOSECONDS_BY_UNIT[unit] for unit in ("ns", "us", "ms", "s", "m", "h")} | {"n": 1, "u": 1000}
"""Nanoseconds by value of the `precision` parameter."""


def parse_slices(body: bytes, unit_ns: int | None, row_count: int) -> Iterator[Slice]:
    """Yield at least one slice. Each ends with the line that brings it to `row_count` rows.

    Without `unit_ns`, times are nanoseconds, and one in 1970 is an error: its sender meant another unit.
    """
    # The final newline stops every search, so only strings need to check for the end of the text.
    text, offset = pad_bytes(body, b"\n"), len(_BOM) if body.startswith(_BOM) else 0
    min_time = 0 if unit_ns else _END_OF_1970
    while offset <= len(body):
        fields = np.empty(min(row_count + limits.FIELDS_PER_LINE, (len(body) - offset) // 2 + 1), FIELD)
        offset, count, skipped_count = _parse_lines(text, offset, unit_ns or 1, min_time, row_count, fields)
        yield Slice(text, fields[:count], skipped_count, offset > len(body))


def unpack_spans(spans: Ints) -> tuple[Ints, Ints]:
    """Return the start and end offsets that the `y` of strings or errors hold."""
    return spans >> 32, spans & 0xFFFFFFFF


@inline_kernel
def _pack_span(start: int, end: int) -> int:
    return start << 32 | end


@inline_kernel
def _is_in_class(text: Bytes, offset: int, character_class: int) -> bool:
    return bool(peek_byte(_CLASSES, peek_byte(text, offset)) & character_class)


@inline_kernel
def _find_delimiter(text: Bytes, offset: int, delimiters: int) -> int:
    """As in InfluxDB, a backslash before a delimiter always escapes it, even if it follows another backslash."""
    while not _is_in_class(text, offset, delimiters) or (text[offset - 1] == _BACKSLASH and text[offset] != _NEWLINE):
        offset += 1
    return offset


@inline_kernel
def _skip_blanks(text: Bytes, offset: int) -> int:
    while _is_in_class(text, offset, _BLANK):
        offset += 1
    return offset


@inline_kernel
def _skip_digits(text: Bytes, offset: int) -> int:
    while is_digit(peek_byte(text, offset)):
        offset += 1
    return offset


@inline_kernel
def _find_string_end(text: Bytes, start: int) -> int:
    """Return the offset after the closing quote; or 0 if there is none, or it does not end the value."""
    end, offset = len(text) - PADDING, start + 1
    while offset < end and text[offset] != _QUOTE:
        offset += 2 if text[offset] == _BACKSLASH else 1
    return offset + 1 if offset < end and _is_in_class(text, offset + 1, _VALUE_END) else 0


@inline_kernel
def _find_float_end(text: Bytes, start: int) -> int:
    """Return the end of the longest float at `start`."""
    first_digit = start + (text[start] == ord("-"))
    offset = _skip_digits(text, first_digit)
    has_point = text[offset] == ord(".")
    if has_point:
        offset = _skip_digits(text, offset + 1)
    if offset - first_digit == has_point:
        return start
    if text[offset] == ord("e") or text[offset] == ord("E"):
        exponent = offset + 1 + (text[offset + 1] == ord("+") or text[offset + 1] == ord("-"))
        if is_digit(text[exponent]):
            return _skip_digits(text, exponent)
    return offset


@inline_kernel
def _parse_value(text: Bytes, start: int) -> tuple[int, int, int, int]:
    """Return its end, its dtype code, its y and a `ParseError`."""
    if text[start] == _QUOTE:
        end = _find_string_end(text, start)
        # Continuing from the opening quote keeps an unclosed string from consuming the valid lines after it.
        return end or start, STRING_DTYPE_CODE, _pack_span(start + 1, end - 1), 0 if end else ParseError.STRING.value
    end = _find_float_end(text, start)
    if end > start and _is_in_class(text, end, _VALUE_END):
        y = cast_to_bits(read_double(text, start, end))
        return end, _F64, y, 0 if is_finite(y) else ParseError.VALUE_RANGE.value
    end = _find_delimiter(text, end, _VALUE_END)
    is_signed = text[end - 1] == ord("i")
    if is_signed or text[end - 1] == ord("u"):
        y, status = read_integer(text, start, end - 1, is_signed)
        error = ParseError.VALUE.value if status == INVALID_FORMAT else ParseError.VALUE_RANGE.value
        return end, _I64 if is_signed else _U64, y, 0 if status == VALID else error
    has_sign = text[start] == ord("-") or text[start] == ord("+")
    for index in range(len(_KEYWORDS)):
        size, error = _KEYWORDS[index, 1], _KEYWORDS[index, 3]
        word_start = start + (has_sign and error != 0)
        if end - word_start == size and mask_low_bytes(load_word(text, word_start), size) == _KEYWORDS[index, 0]:
            return end, _D8, _KEYWORDS[index, 2], error
    return end, _D8, 0, ParseError.VALUE.value


@inline_kernel
def _parse_time(text: Bytes, offset: int, unit_ns: int, min_time: int, max_time: int) -> tuple[int, int, int]:
    """Parse what follows the fields. Return the line's end, its x (on an error, the time's span) and a `ParseError`."""
    start = _skip_blanks(text, offset)
    if text[start] == _NEWLINE:
        return start, NO_X, 0
    digits_end = _skip_digits(text, start + (text[start] == ord("-")))
    time, status = read_integer(text, start, digits_end, text[start] == ord("-"))
    end = _skip_blanks(text, digits_end)
    if status == INVALID_FORMAT or text[end] != _NEWLINE:
        end = _find_delimiter(text, end, _LINE_END)
        return end, _pack_span(start, end), ParseError.TIME.value
    if status == VALID and min_time <= time <= max_time:
        return end, time * unit_ns, 0
    error = ParseError.TIME_IN_1970.value if status == VALID and 0 <= time < min_time else ParseError.TIME_RANGE.value
    return end, _pack_span(start, digits_end), error


@inline_kernel
def _parse_fields(text: Bytes, start: int, fields: Fields, first_row: int) -> tuple[int, int, int, bool]:
    """Fill rows from `first_row` on.

    Return the end of the fields, the end of the rows, the count of skipped strings, and whether the line is rejected.
    """
    tags_end = _find_delimiter(text, start, _TAGS_END)
    offset, row, skipped_count, is_rejected = _skip_blanks(text, tags_end), first_row, 0, False
    has_fields = text[offset] != _NEWLINE
    # An error does not end the parsing: the rest of the line may be a string, whose text must not be taken for lines.
    while True:
        name_start, name_end = offset, _find_delimiter(text, offset, _NAME_END)
        offset, dtype, y, error = name_end, 0, 0, ParseError.FIELD.value
        if text[name_end] == ord("="):
            offset, dtype, y, error = _parse_value(text, name_end + 1)
        if name_start == name_end:
            error = ParseError.FIELD.value if has_fields else ParseError.NO_FIELDS.value
        if error:
            offset = _find_delimiter(text, offset, _VALUE_END)
            y = _pack_span(name_end + 1, offset)
        is_long = tags_end - start + 1 + name_end - name_start > limits.NAME_CHARACTERS
        if error <= ParseError.VALUE_RANGE.value and (is_long or row - first_row == limits.FIELDS_PER_LINE):
            error = ParseError.LONG_SOURCE.value if is_long else ParseError.TOO_MANY_FIELDS.value
        if error >= ParseError.LONG_SOURCE.value and dtype == STRING_DTYPE_CODE:
            skipped_count += 1
        elif not is_rejected:
            is_rejected = error > ParseError.VALUE_RANGE.value
            row = first_row if is_rejected else row
            field, row = fields[row], row + 1
            field["y"], field["dtype"], field["error"] = y, dtype, error
            field["tags_end"], field["name_start"], field["name_end"] = tags_end, name_start, name_end
        if text[offset] != ord(","):
            return offset, row, skipped_count, is_rejected
        offset += 1


@kernel
def _parse_lines(
    text: Bytes, offset: int, unit_ns: int, min_time: int, row_count: int, fields: Fields
) -> tuple[int, int, int]:
    """Return the offset of the next line, the count of rows, and the count of skipped strings."""
    count, skipped_total, max_time = 0, 0, MAX // unit_ns
    while offset < len(text) - PADDING and count < row_count:
        start = _skip_blanks(text, offset)
        if text[start] == _NEWLINE or text[start] == ord("#"):
            offset = _find_delimiter(text, start, _LINE_END) + 1
            continue
        offset, end_row, skipped_count, is_rejected = _parse_fields(text, start, fields, count)
        offset, x, time_error = _parse_time(text, offset, unit_ns, min_time, max_time)
        if time_error and not is_rejected:
            field, end_row = fields[count], count + 1
            field["y"], field["error"], field["name_start"], field["name_end"] = x, time_error, 0, 0
        for row in range(count, end_row):
            fields[row]["x"], fields[row]["line_start"] = x, start
        offset, count = offset + 1, end_row
        skipped_total += 0 if is_rejected or time_error else skipped_count
    return offset, count, skipped_total
