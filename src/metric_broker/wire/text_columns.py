"""Columns of text, and their concatenation row by row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from metric_broker.kernels.buffers import allocate_buffer, load_word, pad_bytes, store_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, inline_kernel, kernel

Text = bytes | memoryview


class TextColumn(NamedTuple):
    """Row i is `data[starts[i]:ends[i]]`. `data` is padded, and rows may share or skip parts of it."""

    data: Bytes
    starts: Ints
    ends: Ints

    @classmethod
    def from_offsets(cls, data: Bytes, offsets: Ints) -> TextColumn:
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def from_texts(cls, texts: Sequence[bytes]) -> TextColumn:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        ends = lengths.cumsum()
        return cls(pad_bytes(b"".join(texts)), ends - lengths, ends)

    def take(self, rows: Any) -> TextColumn:
        return TextColumn(self.data, self.starts[rows], self.ends[rows])

    def trim_end(self, length: int) -> TextColumn:
        """Return the rows without their last `length` bytes."""
        return TextColumn(self.data, self.starts, np.maximum(self.ends - length, self.starts))

    def replace_rows(self, rows: Ints, replacements: TextColumn) -> TextColumn:
        starts, ends = self.starts.copy(), self.ends.copy()
        starts[rows], ends[rows] = replacements.starts + len(self.data), replacements.ends + len(self.data)
        return TextColumn(np.concatenate((self.data, replacements.data)), starts, ends)


class PackedText(NamedTuple):
    """Rows that are adjacent in `data`: row i is `data[offsets[i]:offsets[i + 1]]`."""

    data: Bytes
    offsets: Ints

    @property
    def column(self) -> TextColumn:
        return TextColumn.from_offsets(self.data, self.offsets)

    @property
    def text(self) -> memoryview:
        return self.data[: self.offsets[-1]].data

    def split_rows(self) -> list[bytes]:
        text = self.text.tobytes()
        return [text[start:end] for start, end in pairwise(self.offsets.tolist())]

    def join_groups(self, group_offsets: Ints) -> TextColumn:
        """Return one row for each group of rows `group_offsets[i]:group_offsets[i + 1]`, without copying text."""
        return TextColumn.from_offsets(self.data, self.offsets[group_offsets])


def concatenate_columns(*parts: TextColumn | bytes) -> PackedText:
    """Concatenate `parts` in each row. A `bytes` part is the same in every row; at least one part is a column."""
    columns = [part for part in parts if isinstance(part, TextColumn)]
    offsets = np.empty(len(columns[0].starts) + 1, np.int64)
    offsets[0], lengths = 0, offsets[1:]
    lengths[:] = sum(len(part) for part in parts if isinstance(part, bytes))
    for column in columns:
        lengths += column.ends - column.starts
    lengths.cumsum(out=lengths)
    out, positions = allocate_buffer(int(offsets[-1])), offsets[:-1].copy()
    prefix = b""
    for part in parts:
        if isinstance(part, bytes):
            prefix += part
        else:
            _append_to_rows(pad_bytes(prefix), len(prefix), *part, out, positions)
            prefix = b""
    if prefix:
        _append_to_rows(pad_bytes(prefix), len(prefix), out, positions, positions, out, positions)
    return PackedText(out, offsets)


@inline_kernel
def _copy_exactly(out: BytesOut, position: int, source: Bytes, start: int, length: int) -> int:
    """Copy `length` bytes and preserve the bytes after them, which may belong to the next row."""
    word_bytes = length & ~7
    for offset in range(0, word_bytes, 8):
        store_word(out, position + offset, load_word(source, start + offset))
    preserved_mask = -1 << 8 * (length & 7)
    tail = load_word(source, start + word_bytes) & ~preserved_mask
    store_word(out, position + word_bytes, load_word(out, position + word_bytes) & preserved_mask | tail)
    return position + length


@kernel
def _append_to_rows(
    prefix: Bytes, prefix_length: int, data: Bytes, starts: Ints, ends: Ints, out: BytesOut, positions: Ints
) -> None:
    for row in range(len(positions)):
        start, length = starts[row], ends[row] - starts[row]
        position = _copy_exactly(out, positions[row], prefix, 0, prefix_length)
        positions[row] = _copy_exactly(out, position, data, start, length)
