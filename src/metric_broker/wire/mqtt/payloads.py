"""Splits JSON payloads into templates and values, in bulk.

A device sends the same JSON again and again, with other numbers and timestamps. A template is a payload with a
placeholder for each of those values, so what was derived from parsing it applies to every payload with that template.
"""

import re
from itertools import count
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.buffers import allocate_buffer, copy_bytes, peek_byte, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Floats, Ints, inline_kernel, kernel
from metric_broker.wire.scalar_parsing import read_double

NUMBER_PLACEHOLDER = b"\1"
_NUMBER_BYTE, _TIMESTAMP_BYTE = 1, 2
_PLACEHOLDER = re.compile(b"[\1\2]")
_TIMESTAMP_START = np.frombuffer(b'"0000-00-00T00:00', np.uint8)
_IS_TIMESTAMP_BYTE = np.isin(np.arange(256), list(b"0123456789:.+-Z"))
_MAX_TIMESTAMP_BYTES = 40
_MAX_PAYLOAD_BYTES = 4096
_MAX_NUMBER_BYTES = 32
"""With an exponent of at most two digits, no number of this length overflows a double."""
_QUOTE, _BACKSLASH, _COMMA, _MINUS, _PLUS, _POINT, _ZERO, _NINE, _LOWER_E = b'"\\,-+.09e'


class SplitPayloads(NamedTuple):
    templates: list[bytes]
    """Empty for a payload that is large, binary, or has a number that must be left to a JSON parser."""
    numbers: Floats
    """One for each placeholder; 0 for a timestamp."""
    value_starts: Ints
    """For each placeholder, the offset of its value in the data."""
    number_offsets: Ints
    """For each payload, the index of its first placeholder."""


def split_payloads(data: Bytes, starts: Ints, ends: Ints) -> SplitPayloads:
    templates, numbers = allocate_buffer(len(data) + len(starts)), np.empty(len(data))
    value_starts, number_offsets = np.empty(len(data), np.int64), np.empty(len(starts), np.int64)
    scratch = allocate_buffer(_MAX_NUMBER_BYTES + 1)
    template_bytes, number_count = _split_payloads(
        data, starts, ends, scratch, templates, numbers, value_starts, number_offsets
    )
    split_templates = templates[:template_bytes].tobytes().split(b"\0")[:-1]
    return SplitPayloads(split_templates, numbers[:number_count], value_starts, number_offsets)


def has_placeholders(template: bytes) -> bool:
    return bool(_PLACEHOLDER.search(template))


def replace_placeholders(template: bytes) -> bytes:
    """Return `template` as JSON in which placeholder i is the number i, or ~i if it stands for a timestamp."""
    indexes = count()
    return _PLACEHOLDER.sub(
        lambda match: b" %d " % (next(indexes) if match[0] == NUMBER_PLACEHOLDER else ~next(indexes)), template
    )


def read_timestamp(data: bytes, start: int) -> str:
    return data[start + 1 : data.index(b'"', start + 1)].decode()


@inline_kernel
def _find_timestamp_end(data: Bytes, start: int, end: int) -> int:
    """Return the end of the string at `start` if it has the form of an ISO 8601 date and time, or else -1."""
    for offset in range(start + 1, min(end, start + _MAX_TIMESTAMP_BYTES)):
        byte = peek_byte(data, offset)
        if offset - start < len(_TIMESTAMP_START):
            expected = _TIMESTAMP_START[offset - start]
            if not (_ZERO <= byte <= _NINE if expected == _ZERO else byte == expected):
                break
        elif not _IS_TIMESTAMP_BYTE[byte]:
            return offset + 1 if byte == _QUOTE else -1
    return -1


@inline_kernel
def _skip_digits(data: Bytes, offset: int, end: int) -> int:
    while offset < end and _ZERO <= peek_byte(data, offset) <= _NINE:
        offset += 1
    return offset


@inline_kernel
def _find_number_end(data: Bytes, start: int, end: int) -> int:
    """Return the end of the JSON number at `start`, or -1 if it is invalid or might overflow."""
    digits_start = start + (peek_byte(data, start) == _MINUS)
    offset = _skip_digits(data, digits_start, end)
    is_valid = offset == digits_start + 1 or (offset > digits_start and peek_byte(data, digits_start) != _ZERO)
    if offset < end and peek_byte(data, offset) == _POINT:
        digits_start = offset + 1
        offset = _skip_digits(data, digits_start, end)
        is_valid &= offset > digits_start
    if offset < end and peek_byte(data, offset) | 0x20 == _LOWER_E:
        sign = peek_byte(data, offset + 1)
        digits_start = offset + 1 + ((sign == _MINUS) | (sign == _PLUS))
        offset = _skip_digits(data, digits_start, end)
        is_valid &= 0 < offset - digits_start <= 2
    return offset if is_valid and offset - start <= _MAX_NUMBER_BYTES else -1


@kernel
def _split_payloads(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    scratch: BytesOut,
    templates: BytesOut,
    numbers: Floats,
    value_starts: Ints,
    number_offsets: Ints,
) -> tuple[int, int]:
    template_bytes, number_count = 0, 0
    for index in range(len(starts)):
        offset, end, template_start = starts[index], ends[index], template_bytes
        number_offsets[index] = number_count
        is_valid, is_in_string, is_escaped = end - offset <= _MAX_PAYLOAD_BYTES, False, False
        while is_valid and offset < end:
            byte, value_end = peek_byte(data, offset), -1
            if not is_in_string and byte == _QUOTE:
                value_end = _find_timestamp_end(data, offset, end)
            elif not is_in_string and (byte == _MINUS or _ZERO <= byte <= _NINE):
                value_end = _find_number_end(data, offset, end)
                is_valid = value_end >= 0
            if value_end < 0:
                is_in_string ^= byte == _QUOTE and not is_escaped
                is_escaped = byte == _BACKSLASH and not is_escaped
                is_valid, offset = is_valid and byte > _TIMESTAMP_BYTE, offset + 1
            else:
                numbers[number_count], value_starts[number_count] = 0.0, offset
                if byte != _QUOTE:
                    # A copy, because the next payload may continue with a digit.
                    put_word(scratch, copy_bytes(scratch, 0, data, offset, value_end), _COMMA, 1)
                    numbers[number_count] = read_double(scratch, 0, value_end - offset)
                number_count, offset, is_escaped = number_count + 1, value_end, False
                byte = _TIMESTAMP_BYTE if byte == _QUOTE else _NUMBER_BYTE
            templates[np.uint64(template_bytes)] = byte
            template_bytes += 1
        template_bytes = (template_bytes if is_valid else template_start) + 1
        templates[template_bytes - 1] = 0
    return template_bytes, number_count
