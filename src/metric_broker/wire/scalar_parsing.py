"""Inline kernels that read numbers and times from a span of text."""

import numba
import numpy as np

from metric_broker.kernels.buffers import peek_byte
from metric_broker.kernels.decorators import Bytes, inline_kernel
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import SECOND

VALID, INVALID_FORMAT, OUT_OF_RANGE = range(3)

_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])
_DAYS_IN_MONTH = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_TIME_PATTERN = np.frombuffer(b"0000-00-00T00:00:00", np.uint8)
_U64_TENTH = (2**64 - 1) // 10
_strtod = numba.types.ExternalFunction("strtod", numba.float64(numba.uintp, numba.uintp))


@inline_kernel
def is_digit(character: int) -> bool:
    return ord("0") <= character <= ord("9")


@inline_kernel
def read_double(text: Bytes, start: int, end: int) -> float:
    """Return the double nearest to a well-formed decimal number, which some other character must follow."""
    negative = peek_byte(text, start) == ord("-")
    digits, decimals, offset = 0, -1, start + negative
    while offset < end and digits < 2**53:
        if is_digit(peek_byte(text, offset)):
            digits = digits * 10 + peek_byte(text, offset) - ord("0")
            decimals += decimals >= 0
        elif peek_byte(text, offset) == ord("."):
            decimals = 0
        else:
            break
        offset += 1
    if offset < end or digits >= 2**53 or decimals >= len(_POWERS_OF_TEN):
        return float(_strtod(text[start:].ctypes.data, 0))
    # Both are exact as doubles, so the one division rounds correctly.
    value = float(digits / _POWERS_OF_TEN[max(decimals, 0)])
    return -value if negative else value


@inline_kernel
def read_integer(text: Bytes, start: int, end: int, signed: bool) -> tuple[int, int]:
    """Read digits with an optional minus, as an i64 or a u64 that wraps. Return the value and a status."""
    negative = start < end and peek_byte(text, start) == ord("-")
    if start + negative == end:
        return 0, INVALID_FORMAT
    magnitude, overflows = 0, False
    for offset in range(start + negative, end):
        if not is_digit(peek_byte(text, offset)):
            return 0, INVALID_FORMAT
        digit = peek_byte(text, offset) - ord("0")
        overflows |= magnitude < 0 or magnitude > _U64_TENTH or (magnitude == _U64_TENTH and digit > 5)
        magnitude = magnitude * 10 + digit
    if signed:
        overflows |= magnitude < 0 and not (negative and magnitude == MIN)
    else:
        overflows |= negative and magnitude != 0
    return -magnitude if negative else magnitude, OUT_OF_RANGE if overflows else VALID


@inline_kernel
def _read_two_digits(text: Bytes, offset: int) -> int:
    """Return their value, or 100, which is out of range for every field, if they aren't digits."""
    if is_digit(peek_byte(text, offset)) and is_digit(peek_byte(text, offset + 1)):
        return int((peek_byte(text, offset) - ord("0")) * 10 + peek_byte(text, offset + 1) - ord("0"))
    return 100


@inline_kernel
def _count_days_since_epoch(year: int, month: int, day: int) -> int:
    # Counted from March, the leap day ends the year.
    year -= month <= 2
    day_of_year = (153 * ((month + 9) % 12) + 2) // 5 + day - 1
    return year * 365 + year // 4 - year // 100 + year // 400 + day_of_year - 719_468


@inline_kernel
def _read_zone_offset(text: Bytes, offset: int, end: int) -> tuple[int, bool]:
    """Return `Z` or `±HH:MM` in seconds, and whether the span holds one of them."""
    if end - offset != 6:
        return 0, end - offset == 1 and peek_byte(text, offset) == ord("Z")
    hours, minutes = _read_two_digits(text, offset + 1), _read_two_digits(text, offset + 4)
    sign = 1 if peek_byte(text, offset) == ord("+") else -1 if peek_byte(text, offset) == ord("-") else 0
    is_valid = sign != 0 and peek_byte(text, offset + 3) == ord(":") and hours < 24 and minutes < 60
    return sign * (hours * 3600 + minutes * 60), is_valid


@inline_kernel
def read_time(text: Bytes, start: int, end: int) -> tuple[int, int]:
    """Read ISO 8601 as `model.times.parse_time` does. Return the time and a status."""
    offset = start + len(_TIME_PATTERN)
    if offset >= end:
        return 0, INVALID_FORMAT
    for i in (4, 7, 10, 13, 16):
        if peek_byte(text, start + i) != _TIME_PATTERN[i]:
            return 0, INVALID_FORMAT
    century, year = _read_two_digits(text, start), _read_two_digits(text, start + 2)
    month, day = _read_two_digits(text, start + 5), _read_two_digits(text, start + 8)
    hour, minute, second = (
        _read_two_digits(text, start + 11),
        _read_two_digits(text, start + 14),
        _read_two_digits(text, start + 17),
    )
    if max(century, year) > 99 or not 1 <= month <= 12 or hour > 23 or max(minute, second) > 59:
        return 0, INVALID_FORMAT
    is_leap = (year if year else century) % 4 == 0
    if not 1 <= day <= _DAYS_IN_MONTH[month] + (month == 2 and is_leap):
        return 0, INVALID_FORMAT

    fraction, unit = 0, SECOND
    if peek_byte(text, offset) == ord(".") and is_digit(peek_byte(text, offset + 1)):
        offset += 1
        while unit > 1 and is_digit(peek_byte(text, offset)):
            unit //= 10
            fraction += unit * (peek_byte(text, offset) - ord("0"))
            offset += 1
    zone_offset, has_zone = _read_zone_offset(text, offset, end)
    if not has_zone:
        return 0, INVALID_FORMAT
    seconds = (
        _count_days_since_epoch(century * 100 + year, month, day) * 86_400
        + hour * 3600
        + minute * 60
        + second
        - zone_offset
    )
    if not 0 <= seconds <= (MAX - fraction) // SECOND:
        return 0, OUT_OF_RANGE
    return seconds * SECOND + fraction, VALID
