"""Packs a column of integers. docs/storage-format.md gives the bytes.

Each value is stored as its residual against a prediction: the previous value, which suits a random walk, or a straight
line, which saves a bit on times with jitter and on values with noise. Residuals are packed in groups.

All arithmetic on values is unsigned, because it must wrap, and LLVM treats signed overflow as undefined.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from metric_broker.kernels.buffers import load_word, peek_byte, store_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, inline_kernel, kernel, subroutine
from metric_broker.model.numbers import MAX, MIN

MAX_BYTES_PER_VALUE = 9
MAX_HEADER_BYTES = 40
"""A packed column takes at most this, plus MAX_BYTES_PER_VALUE for each value."""

_GROUP_SIZE = 64
_MAX_SHIFTED_WIDTH = 56
"""The widest field that one unaligned load returns whole. Wider ones take 64 bits."""
_MAX_RADIX = 193
_RADIX_CODE_OFFSET = 62
"""A group's code is its width in bits up to 64, and above that this plus its radix."""
_MIN_LINEAR_COUNT = 12
_FIVE_POWERS = np.array([5**exponent for exponent in range(10)])
# A multiple of an odd number, times that number's inverse modulo 2^64, is the quotient; any other product is larger.
_INVERSES = np.array([pow(power, -1, 2**64) for power in _FIVE_POWERS.tolist()], np.uint64).view(np.int64)
_MAX_QUOTIENTS = MAX // _FIVE_POWERS


@inline_kernel
def subtract_wrapping(left: int, right: int) -> int:
    return np.int64(np.uint64(left) - np.uint64(right))  # type: ignore[return-value]


@inline_kernel
def add_wrapping(left: int, right: int) -> int:
    return np.int64(np.uint64(left) + np.uint64(right))  # type: ignore[return-value]


@inline_kernel
def _multiply_wrapping(left: int, right: int) -> int:
    return np.int64(np.uint64(left) * np.uint64(right))  # type: ignore[return-value]


@inline_kernel
def _shift_right_unsigned(value: int, count: int) -> int:
    return np.int64(np.uint64(value) >> np.uint64(count))  # type: ignore[return-value]


@inline_kernel
def _write_varint(out: BytesOut, offset: int, value: int) -> int:
    zigzag = value << 1 ^ value >> 63
    while zigzag & ~0x7F:
        out[offset], offset, zigzag = zigzag & 0x7F | 0x80, offset + 1, _shift_right_unsigned(zigzag, 7)
    out[offset] = zigzag
    return offset + 1


@inline_kernel
def _read_varint(data: Bytes, offset: int) -> tuple[int, int]:
    zigzag, shift, byte = 0, 0, 0x80
    while byte & 0x80:
        byte = np.int64(peek_byte(data, offset))  # type: ignore[assignment]
        zigzag, shift, offset = zigzag | (byte & 0x7F) << shift, shift + 7, offset + 1
    return _shift_right_unsigned(zigzag, 1) ^ -(zigzag & 1), offset


def _define_count_bits(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(arguments[0].type(64), builder.ctlz(arguments[0], cgutils.false_bit))

    return numba.int64(numba.int64), generate


_count_bits: Callable[[int], int] = intrinsic(_define_count_bits)
"""Return the bit length of a value, taken as unsigned."""


@inline_kernel
def _divide_delta(values: Ints, index: int, twos: int, inverse: int) -> int:
    """Return `values[index + 1] - values[index]` over the common factor."""
    later, earlier = values[np.uint64(index + 1)], values[np.uint64(index)]
    return _multiply_wrapping(subtract_wrapping(later, earlier) >> twos, inverse)


@inline_kernel
def _choose_slope(values: Ints, twos: int, inverse: int, estimate: float) -> tuple[bool, int]:
    """Return whether the line with the slope `estimate` predicts `values` better, and that slope."""
    if len(values) < _MIN_LINEAR_COUNT or not abs(estimate) < 2.0**52:
        return False, 0
    slope, residual, saved_bits = int(np.rint(estimate)), 0, 0.0
    for start in range(0, len(values) - 1, _GROUP_SIZE):
        stop = min(start + _GROUP_SIZE, len(values) - 1)
        min_delta, max_delta, min_residual, max_residual = MAX, MIN, MAX, MIN
        for i in range(start, stop):
            delta = _divide_delta(values, i, twos, inverse)
            residual = add_wrapping(residual, subtract_wrapping(delta, slope))
            min_delta, max_delta = min(min_delta, delta), max(max_delta, delta)
            min_residual, max_residual = min(min_residual, residual), max(max_residual, residual)
        ratio = (float(max_delta) - float(min_delta) + 1) / (float(max_residual) - float(min_residual) + 1)
        saved_bits += (stop - start) * np.log2(ratio)
        if saved_bits <= 0:
            return False, 0
    return True, slope


@subroutine
def pack_column(values: Ints, base: int, out: BytesOut, offset: int) -> int:
    """Write `values`, of which there is at least one, and return the offset after them."""
    offset, delta_count = _write_varint(out, offset, subtract_wrapping(values[0], base)), len(values) - 1
    if not delta_count:
        return offset
    # The deltas' common factor 2^twos * 5^fives: 10^6 for millisecond times, 2^29 for the bits of widened f32.
    all_bits, fives, weighted_sum = 0, len(_FIVE_POWERS) - 1, 0.0
    for i in range(delta_count):
        delta = _divide_delta(values, i, 0, 1)
        all_bits, weighted_sum = all_bits | delta, weighted_sum + float(delta) * ((i + 1) * (delta_count - i))
        while fives:
            if -_MAX_QUOTIENTS[fives] <= _multiply_wrapping(delta, _INVERSES[fives]) <= _MAX_QUOTIENTS[fives]:
                break
            fives -= 1
    twos, inverse = max(_count_bits(all_bits & subtract_wrapping(0, all_bits)) - 1, 0), _INVERSES[fives]
    # The least-squares slope is this weighted mean of the deltas.
    weight = delta_count * (delta_count + 1) * (delta_count + 2) / 6 * _FIVE_POWERS[fives] * 2.0**twos
    is_linear, slope = _choose_slope(values, twos, inverse, weighted_sum / weight)
    factor_code = 10 * twos + fives
    offset = _write_varint(out, offset, ~factor_code if is_linear else factor_code)
    if is_linear:
        offset = _write_varint(out, offset, slope)

    residual, carry_mask = 0, -int(is_linear)
    for start in range(0, delta_count, _GROUP_SIZE):
        stop, low, high, scanned = min(start + _GROUP_SIZE, delta_count), MAX, MIN, residual
        for i in range(start, stop):
            scanned = add_wrapping(
                scanned & carry_mask, subtract_wrapping(_divide_delta(values, i, twos, inverse), slope)
            )
            low, high = min(low, scanned), max(high, scanned)
        spread = subtract_wrapping(high, low)
        code = width = 64 if _count_bits(spread) > _MAX_SHIFTED_WIDTH else _count_bits(spread)
        # Four digits of a radix that is no power of two share a field, which saves up to 3/4 of a bit each.
        radix, field_stop, field_width = (spread & 0xFF) + 1, start, 0
        if 0 < spread < _MAX_RADIX and _count_bits(radix**4 - 1) < 4 * width:
            code, field_stop, field_width = (
                _RADIX_CODE_OFFSET + radix,
                stop - (stop - start) % 4,
                _count_bits(radix**4 - 1),
            )
        offset = _write_varint(out, offset, low)
        out[offset], offset = code, offset + 1
        pending, pending_bits, i = 0, 0, start if width else stop
        while i < stop:
            field, digit_count = 0, 4 if i < field_stop else 1
            for _ in range(digit_count):
                delta = _divide_delta(values, i, twos, inverse)
                residual, i = add_wrapping(residual & carry_mask, subtract_wrapping(delta, slope)), i + 1
                field = field * radix + subtract_wrapping(residual, low)
            if digit_count > 1:
                # As a fraction, rounded up, so that decoding multiplies instead of dividing.
                field = np.int64(np.uint64((field << field_width) + radix**4 - 1) // np.uint64(radix**4))  # type: ignore[assignment]
            pending |= field << pending_bits
            store_word(out, offset, pending)
            pending_bits += field_width if digit_count > 1 else width
            offset += pending_bits >> 3
            pending = 0 if width == 64 else pending >> (pending_bits & 56)
            pending_bits &= 7
        offset, residual = offset + (pending_bits > 0), scanned
    return offset


@subroutine
def unpack_column(data: Bytes, offset: int, base: int, values: Ints, needed_count: int) -> int:
    """Fill at least `needed_count` of `values`, which has the packed length. Return the offset after the column."""
    value, offset = _read_varint(data, offset)
    values[0] = value = add_wrapping(value, base)
    if len(values) == 1:
        return offset
    factor_code, offset = _read_varint(data, offset)
    slope, is_linear = 0, factor_code < 0
    if is_linear:
        (slope, offset), factor_code = _read_varint(data, offset), ~factor_code
    for start in range(1, len(values), _GROUP_SIZE):
        group, factor = values[start : start + _GROUP_SIZE], _FIVE_POWERS[factor_code % 10] << factor_code // 10
        low, offset = _read_varint(data, offset)
        width, bit, field_stop = int(np.int64(peek_byte(data, offset))), 8 * (offset + 1), 0
        radix, field_width = width - _RADIX_CODE_OFFSET, 0
        if width > 64:
            field_width, width, field_stop = _count_bits(radix**4 - 1), _count_bits(radix - 1), len(group) & ~3
        offset = bit + field_width * (field_stop >> 2) + width * (len(group) - field_stop) + 7 >> 3
        if start >= needed_count:
            continue
        mask = (1 << field_width) - 1
        for i in range(field_stop >> 2):
            fraction, bit = load_word(data, bit >> 3) >> (bit & 7), bit + field_width
            for digit in range(4):
                fraction = (fraction & mask) * radix
                group[np.uint64(4 * i + digit)] = fraction >> field_width
        mask, rest = -1 if width == 64 else (1 << width) - 1, group[field_stop:]
        for i in range(len(rest)):
            rest[i], bit = load_word(data, bit >> 3) >> (bit & 7) & mask, bit + width
        if is_linear:
            line = add_wrapping(
                values[0], _multiply_wrapping(add_wrapping(_multiply_wrapping(start, slope), low), factor)
            )
            for i in range(len(group)):
                group[i] = add_wrapping(line, _multiply_wrapping(group[i], factor))
                line = add_wrapping(line, _multiply_wrapping(slope, factor))
        else:
            for i in range(len(group)):
                group[i] = value = add_wrapping(value, _multiply_wrapping(add_wrapping(group[i], low), factor))
    return offset


@kernel
def pack_columns(values: Ints, row_count: int, base: int, out: BytesOut) -> int:
    """Write `values` as consecutive columns of `row_count` values, and return their size."""
    offset = 0
    for start in range(0, len(values), max(row_count, 1)):
        offset = pack_column(values[start : start + row_count], base, out, offset)
    return offset


@kernel
def unpack_columns(data: Bytes, offset: int, row_count: int, base: int, values: Ints) -> int:
    for start in range(0, len(values), max(row_count, 1)):
        offset = unpack_column(data, offset, base, values[start : start + row_count], row_count)
    return offset
