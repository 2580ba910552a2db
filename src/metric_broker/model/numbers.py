"""The internal representation of x and y: one i64 each, so that one kernel serves all 105 dtypes.

- y is *wide*: an integer is itself (a u64 wraps), and a float is the bits of the double that equals it.
- x is a *sort key*: a time is itself, and a float is its double's magnitude bits, negated below zero.
  So -0.0 and 0.0 are equal, and a bound given as a double compares unrounded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import mask_low_bytes
from metric_broker.kernels.decorators import Ints, inline_kernel
from metric_broker.model.addresses import get_group, get_tag, make_address
from metric_broker.model.dtypes import CTS, FLOAT, SIGNED, X_F16, get_dtype_code, get_x_digit, get_y_digit, get_y_kind

MIN, MAX = -(2**63), 2**63 - 1
F16, F32, F64 = 0xD, 0xE, 0xF
"""The y digits of the floats."""
_INFINITY = 0x7FF << 52
_F16_INFINITY = 0x7C00
_F16_TO_F64_EXPONENT = 1008 << 10

# Registered here, because the client imports their modules and must not import Numba.
for _function in (get_group, get_tag, make_address, get_dtype_code, get_x_digit, get_y_digit, get_y_kind):
    inline_kernel(_function)


@inline_kernel
def cast_to_bits(value: float) -> int:
    return np.float64(value).view(np.int64)  # type: ignore[return-value]


@inline_kernel
def cast_to_float(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@inline_kernel
def is_finite(bits: int) -> bool:
    return bits & _INFINITY != _INFINITY


@inline_kernel
def _widen_f16(pattern: int) -> int:
    magnitude = pattern & 0x7FFF
    if magnitude >= _F16_INFINITY:
        bits = _INFINITY
    elif magnitude < 0x400:
        bits = cast_to_bits(magnitude * 2.0**-24)
    else:
        bits = (magnitude + _F16_TO_F64_EXPONENT) << 42
    return bits | pattern >> 15 << 63


@inline_kernel
def _narrow_f16(bits: int) -> int:
    """Round once, to nearest with ties to even. Going through f32 would round twice."""
    magnitude = bits & MAX
    value = cast_to_float(magnitude)
    if value >= 65520.0:
        pattern = _F16_INFINITY
    elif value < 2.0**-14:
        pattern = int(np.rint(value * 2.0**24))
    else:
        pattern = ((magnitude + (1 << 41) - 1 + (magnitude >> 42 & 1)) >> 42) - _F16_TO_F64_EXPONENT
    return pattern | bits >> 48 & 0x8000


@inline_kernel
def widen_y(word: int, y_digit: int) -> int:
    """Return the wide y whose own bytes are the lower ones of `word`."""
    size = 1 << (y_digit & 3)
    if size == 8:
        return word
    if y_digit == F32:
        return cast_to_bits(np.float64(np.uint32(word).view(np.float32)))
    if y_digit == F16:
        return _widen_f16(word & 0xFFFF)
    if y_digit >> 2 == SIGNED:
        return word << 64 - 8 * size >> 64 - 8 * size
    return mask_low_bytes(word, size)


@inline_kernel
def narrow_y(y: int, y_digit: int) -> int:
    """Return a word whose lower bytes are y in its own type."""
    if y_digit == F32:
        return np.int64(np.float32(cast_to_float(y)).view(np.uint32))  # type: ignore[return-value]
    if y_digit == F16:
        return _narrow_f16(y)
    return y


@inline_kernel
def toggle_sort_key(bits_or_sort_key: int) -> int:
    """Convert a double's bits to its sort key, or back."""
    return bits_or_sort_key if bits_or_sort_key >= 0 else MIN - bits_or_sort_key


@inline_kernel
def get_float_digit(x_digit: int) -> int:
    """Return the y digit of the same type as a float x."""
    return F16 if x_digit == X_F16 else F32


@inline_kernel
def widen_x(word: int, x_digit: int) -> int:
    return word if x_digit <= CTS else toggle_sort_key(widen_y(word, get_float_digit(x_digit)))


@inline_kernel
def narrow_x(x: int, x_digit: int) -> int:
    return x if x_digit <= CTS else narrow_y(toggle_sort_key(x), get_float_digit(x_digit))


@inline_kernel
def compute_rank(y: int, kind: int) -> int:
    """Return an i64 that sorts as y does."""
    if kind == FLOAT:
        return y ^ (y >> 63 & MAX)
    return y if kind == SIGNED else y ^ MIN


@inline_kernel
def convert_to_float(y: int, kind: int) -> float:
    if kind == FLOAT:
        return cast_to_float(y)
    return float(y) if kind == SIGNED else float(np.uint64(y))


def encode_float_x(values: NDArray[np.floating[Any]] | list[float]) -> Ints:
    """Return the sort keys of float x."""
    return _toggle_sort_keys(np.asarray(values, np.float64).view(np.int64))


def decode_float_x(sort_keys: Ints) -> NDArray[np.float64]:
    return _toggle_sort_keys(sort_keys).view(np.float64)


def _toggle_sort_keys(values: Ints) -> Ints:
    return np.where(values >= 0, values, MIN - values)
