"""Packs encoded ops into messages, and messages into WebSocket frames, for many receivers in one pass."""

from typing import NamedTuple

import numpy as np

from metric_broker.kernels.buffers import allocate_buffer, copy_bytes, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, inline_kernel, kernel
from metric_broker.model.limits import OPS_PER_MESSAGE
from metric_broker.wire.text_columns import PackedText

_TEXT_FRAME, _BINARY_FRAME = 0x81, 0x82
_MAX_OVERHEAD_BYTES = 13
"""Bytes around an op that is alone in its message: a frame header of 10, and a count or brackets."""


class EncodedOps(NamedTuple):
    """Op number i is `text[starts[i]:ends[i]]`."""

    text: Bytes
    starts: Ints
    ends: Ints

    @classmethod
    def from_offsets(cls, text: Bytes, offsets: Ints) -> EncodedOps:
        return cls(text, offsets[:-1], offsets[1:])


def pack_frames(encoded: EncodedOps, messages: Ints, rows: Ints, bounds: Ints, *, is_json: bool) -> PackedText:
    """Return a row for each receiver, with the bytes to write to it.

    Receiver r gets the ops `rows[bounds[r]:bounds[r + 1]]`. Neighbours with one number in `messages` share a
    message, up to the limit on ops.
    """
    out = allocate_buffer(_compute_total_size(encoded.starts, encoded.ends, rows) + _MAX_OVERHEAD_BYTES * len(rows))
    offsets = np.zeros(len(bounds), np.int64)
    _pack(*encoded, messages, rows, bounds, is_json, out, offsets)
    return PackedText(out, offsets)


@kernel
def _compute_total_size(starts: Ints, ends: Ints, rows: Ints) -> int:
    size = 0
    for row in rows:
        size += ends[row] - starts[row]
    return size


@inline_kernel
def _put_header(out: BytesOut, offset: int, size: int, is_json: bool) -> int:
    out[offset] = _TEXT_FRAME if is_json else _BINARY_FRAME
    if size < 126:
        return put_word(out, offset + 1, size, 1)
    width = 2 if size < 65536 else 8
    out[offset + 1] = 126 if width == 2 else 127
    for i in range(width):
        out[offset + 2 + i] = size >> 8 * (width - 1 - i) & 0xFF
    return offset + 2 + width


@kernel
def _pack(
    text: Bytes,
    starts: Ints,
    ends: Ints,
    messages: Ints,
    rows: Ints,
    bounds: Ints,
    is_json: bool,
    out: BytesOut,
    offsets: Ints,
) -> None:
    offset = 0
    for receiver in range(len(bounds) - 1):
        first = bounds[receiver]
        while first < bounds[receiver + 1]:
            stop, size = first, 0
            limit = min(bounds[receiver + 1], first + OPS_PER_MESSAGE)
            while stop < limit and messages[rows[stop]] == messages[rows[first]]:
                size += ends[rows[stop]] - starts[rows[stop]]
                stop += 1
            offset = _put_header(out, offset, size + (stop - first + 1 if is_json else 2), is_json)
            offset = put_word(out, offset, ord("["), 1) if is_json else put_word(out, offset, stop - first, 2)
            for i in range(first, stop):
                offset = copy_bytes(out, offset, text, starts[rows[i]], ends[rows[i]])
                if is_json:
                    offset = put_word(out, offset, ord(",") if i + 1 < stop else ord("]"), 1)
            first = stop
        offsets[receiver + 1] = offset
