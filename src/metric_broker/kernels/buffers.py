"""Byte buffers that kernels read and write a word at a time."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from metric_broker.kernels.decorators import Bytes, BytesOut, inline_kernel

PADDING = 8
"""`load_word` and `store_word` move 8 bytes, so every buffer has this many spare bytes after its last one in use."""


def pad_bytes(*parts: bytes | memoryview) -> Bytes:
    return np.frombuffer(b"".join((*parts, bytes(PADDING))), np.uint8)


def allocate_buffer(size: int) -> BytesOut:
    return np.empty(size + PADDING, np.uint8)


def _build_word_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = arguments[1]
    if context.enable_boundscheck:
        for index in (offset, builder.add(offset, offset.type(7))):
            cgutils.do_boundscheck(context, builder, index, array.nitems, 0)
    return builder.bitcast(builder.gep(array.data, [offset]), offset.type.as_pointer())


def _define_load(_: Any, buffer: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_build_word_pointer(context, builder, signature, arguments), align=1)

    return numba.int64(buffer, numba.int64), generate


def _define_store(_: Any, buffer: Any, offset: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _build_word_pointer(context, builder, signature, arguments), align=1)
        return context.get_dummy_value()

    return numba.void(buffer, numba.int64, numba.int64), generate


load_word: Callable[[Bytes, int], int] = intrinsic(_define_load)
"""Return the 8 bytes at an offset, as a little-endian i64."""
store_word: Callable[[BytesOut, int, int], None] = intrinsic(_define_store)


@inline_kernel
def peek_byte(text: Bytes, offset: int) -> int:
    """Return `text[offset]` without the test for a negative index, which takes a fifth of a parser's time."""
    return int(text[np.uint64(offset)])


@inline_kernel
def mask_low_bytes(word: int, size: int) -> int:
    return word if size == 8 else word & ((1 << 8 * size) - 1)


@inline_kernel
def put_word(out: BytesOut, offset: int, word: int, size: int) -> int:
    """Write the lower `size` bytes of `word`, and return the offset after them. Up to 8 more may be overwritten."""
    store_word(out, offset, word)
    return offset + size


@inline_kernel
def copy_bytes(out: BytesOut, offset: int, source: Bytes, start: int, end: int) -> int:
    """Like `put_word`, for `source[start:end]`."""
    for distance in range(0, end - start, 8):
        store_word(out, offset + distance, load_word(source, start + distance))
    return offset + end - start
