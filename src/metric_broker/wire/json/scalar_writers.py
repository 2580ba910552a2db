"""Inline kernels that write numbers, times and addresses as text. Each returns the position after its output."""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from metric_broker.kernels.buffers import put_word
from metric_broker.kernels.decorators import BytesOut, inline_kernel
from metric_broker.model.numbers import cast_to_bits
from metric_broker.model.times import SECOND

MAX_TIME_LENGTH, MAX_DECIMAL_LENGTH = 30, 16
_ZEROS = int.from_bytes(b"00000000", "little")
_PAIRS = np.array([int.from_bytes(b"%02d" % n, "little") for n in range(100)])
_DIGIT_TRIPLES = np.array([int.from_bytes(map(int, f"{n:03}"), "little") for n in range(1000)])
_HEX_PAIRS = np.array([int.from_bytes(b"%02X" % n, "little") for n in range(256)])
_DASHES = int.from_bytes(b"\0\0\0\0-\0\0-", "little")
_MINUTES_OF_DAY = np.array([int.from_bytes(b"%02d:%02d:" % divmod(n, 60), "little") for n in range(24 * 60)])


@inline_kernel
def put_integer(out: BytesOut, position: int, value: int, signed: bool) -> int:
    if signed and value < 0:
        position, value = put_word(out, position, ord("-"), 1), -value
    rest, ten = np.uint64(value), np.uint64(10)
    size, power = 1, ten
    while size < 20 and rest >= power:
        size, power = size + 1, power * ten
    for index in range(position + size - 1, position - 1, -1):
        out[index] = rest % ten + np.uint64(ord("0"))
        rest //= ten
    return position + size


@inline_kernel
def _split_six_digits(number: int) -> int:
    """Return one decimal digit in each byte, the most significant in the lowest."""
    thousands = np.uint64(number) // np.uint64(1000)
    return int(_DIGIT_TRIPLES[thousands] | _DIGIT_TRIPLES[np.uint64(number) - thousands * np.uint64(1000)] << 24)


@inline_kernel
def _put_fraction(out: BytesOut, position: int, digits: int) -> int:
    """Write up to eight `digits`, one in each byte, without trailing zeros but the first."""
    return put_word(out, position, digits | _ZEROS, 8 - (int(leading_zeros(digits | 1)) >> 3))


@inline_kernel
def put_decimal(out: BytesOut, position: int, value: float) -> int:
    """Write the shortest text of a double with up to 8 integer digits and 6 decimals. For any other, return 0.

    No two decimals of 15 digits or fewer share a double, so one that round-trips is the shortest.
    """
    size = abs(value)
    if not (size == 0 or 1e-5 <= size < 1e8):
        return 0
    thousandths, integer_part = int(size * 1e3 + 0.5), int(size)
    if thousandths / 1e3 == size:
        fraction_digits = int(_DIGIT_TRIPLES[np.uint64(thousandths - integer_part * 1000)])
    else:
        millionths = int(size * 1e6 + 0.5)
        if millionths / 1e6 != size:
            return 0
        fraction_digits = _split_six_digits(millionths - integer_part * 10**6)
    position = put_word(out, position, ord("-"), cast_to_bits(value) < 0)
    if integer_part < 1000:
        digits = int(_DIGIT_TRIPLES[np.uint64(integer_part)]) << 40
    else:
        millions, rest = divmod(integer_part, 10**6)
        digits = int(_DIGIT_TRIPLES[millions]) >> 8 | _split_six_digits(rest) << 16
    zeros = trailing_zeros(digits | 1 << 56) >> 3
    position = put_word(out, put_word(out, position, (digits | _ZEROS) >> 8 * zeros, 8 - zeros), ord("."), 1)
    return _put_fraction(out, position, fraction_digits)


@inline_kernel
def put_hex(out: BytesOut, position: int, group_or_tag: int) -> int:
    return put_word(out, position, _HEX_PAIRS[group_or_tag >> 8 & 0xFF] | _HEX_PAIRS[group_or_tag & 0xFF] << 16, 4)


@inline_kernel
def encode_date_words(days: int) -> tuple[int, int]:
    """Return `YYYY-MM-` and `DDT` for a day since the epoch."""
    era, day_of_era = divmod(days + 719_468, 146_097)
    year_of_era = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - (365 * year_of_era + year_of_era // 4 - year_of_era // 100)
    from_march = (5 * day_of_year + 2) // 153
    year = era * 400 + year_of_era + (from_march >= 10)
    month, day = (from_march + 2) % 12 + 1, day_of_year - (153 * from_march + 2) // 5 + 1
    return _PAIRS[year // 100] | _PAIRS[year % 100] << 16 | _PAIRS[month] << 40 | _DASHES, _PAIRS[day] | ord("T") << 16


@inline_kernel
def put_time(out: BytesOut, position: int, date: tuple[int, int], time_of_day: int) -> int:
    """`date` is passed encoded, because adjacent times in a column share it."""
    seconds = np.uint64(time_of_day) // np.uint64(SECOND)
    minutes = seconds // np.uint64(60)
    clock = _MINUTES_OF_DAY[minutes] | _PAIRS[seconds - minutes * np.uint64(60)] << 48
    position = put_word(out, put_word(out, put_word(out, position, date[0], 8), date[1], 3), clock, 8)
    fraction = time_of_day - int(seconds) * SECOND
    if fraction:
        microseconds = np.uint64(fraction) // np.uint64(1000)
        digits, nanoseconds = _split_six_digits(int(microseconds)), np.uint64(fraction) - microseconds * np.uint64(1000)
        position = put_word(out, position, ord("."), 1)
        if nanoseconds:
            position, digits = put_word(out, position, digits | _ZEROS, 6), int(_DIGIT_TRIPLES[nanoseconds])
        position = _put_fraction(out, position, digits)
    return put_word(out, position, ord("Z"), 1)
