"""A chunk: about 8192 points of one series, in x order, compressed losslessly by pcodec.

It consists of pages that decode independently. Each page has a summary, which replaces its points in a query that does
not need them one by one. docs/storage-format.md gives the bytes.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from pcodec import ChunkConfig, ModeSpec, PagingSpec, standalone, wrapped

from metric_broker.kernels.decorators import Ints, kernel
from metric_broker.model.dtypes import Y_TYPES, get_dtype, get_y_digit
from metric_broker.model.numbers import MAX
from metric_broker.store.integrity import checksum
from metric_broker.store.points import DatedPoints, take_points
from metric_broker.store.summary import SUMMARY, Summaries, summarize_runs

MAX_POINTS = 8192
PAGE_POINTS = 1024
_MAX_UNSPLIT_FACTOR = 4
_PCODEC_BATCH_POINTS = 256
"""pcodec can stop decoding a page after any multiple of this."""
_TRAILING_POINTS = 2

type PageRequest = tuple[int, int, bytes, int, int, int, int]
"""A series index, its address, a chunk's data blob, and a page's number, point count, first x and last needed x.

Decoding may stop `_TRAILING_POINTS` after the last needed x.
"""

_COMPRESSOR = wrapped.FileCompressor()
_PCODEC_HEADER = _COMPRESSOR.write_header()
_Y_TYPES = {
    digit: (y_type.name.replace("d", "u"), y_type.wide, None if y_type.numpy.itemsize == 8 else y_type.numpy)
    for digit, y_type in Y_TYPES.items()
}
"""By y digit: pcodec's name of the type, its 64-bit type, and the type itself if that is narrower."""


class Chunk(NamedTuple):
    """A row of the chunks table, without its Domain."""

    address: int
    first_x: int
    last_x: int
    last_y: int
    point_count: int
    first_day: int
    last_day: int
    summary: bytes
    data: bytes

    @property
    def is_intact(self) -> bool:
        return checksum.has_valid_checksum(self.summary) and checksum.has_valid_checksum(self.data)


class _Data(msgspec.Struct, array_like=True):
    """A column is pcodec's metadata, and then its pages."""

    pcodec_header: bytes
    x: int | list[bytes]
    """Just the step, where x is evenly spaced."""
    y: list[bytes]
    days: bytes
    """Empty where all points share a day."""


_decode_data = msgspec.msgpack.Decoder(_Data).decode


def encode_chunks(address: int, points: DatedPoints, *, smallest: bool = False) -> Iterator[Chunk]:
    """With `smallest`, try several compression settings, and keep a short series in one chunk."""
    if count := len(points.x):
        # Split evenly, in multiples of PAGE_POINTS, so that a backfill creates no undersized chunk.
        size = -(-count // (-(-count // MAX_POINTS) * PAGE_POINTS)) * PAGE_POINTS
        if smallest and count <= _MAX_UNSPLIT_FACTOR * MAX_POINTS:
            size = count
        for start in range(0, count, size):
            yield _encode_chunk(address, take_points(points, slice(start, start + size)), smallest)


def _encode_chunk(address: int, points: DatedPoints, smallest: bool) -> Chunk:
    x, y, day = points
    y_type = get_dtype(address).y
    pages = summarize_runs(x, y, np.arange(0, len(x), PAGE_POINTS), y_type.kind)
    steps, first_day, last_day = x[1:] - x[:-1], int(day.min()), int(day.max())
    step = 1 if len(x) == 1 else steps.item(0) if (steps == steps[0]).all() else 0
    configs = _build_configs(len(x), PAGE_POINTS, smallest)
    data = _Data(
        _PCODEC_HEADER,
        step or _compress_column(x, configs),
        # In its own type: pcodec finds the decimals of an f32 only there.
        _compress_column(y.view(y_type.wide).astype(y_type.numpy, copy=False), configs),
        b"" if first_day == last_day else standalone.simple_compress(day, ChunkConfig()),
    )
    summary, blob = checksum.append_checksum(pages.tobytes()), checksum.append_checksum(msgspec.msgpack.encode(data))
    return Chunk(address, x.item(0), x.item(-1), y.item(-1), len(x), first_day, last_day, summary, blob)


def decode_chunk(chunk: Chunk) -> DatedPoints:
    """`chunk` must be intact."""
    x, y = decode_chunk_pages(chunk.address, chunk.data, 0, decode_summaries([chunk.summary]))
    return DatedPoints(x, y, decode_days(chunk.data, chunk.first_day, len(x)))


def decode_days(blob: bytes, first_day: int, point_count: int) -> Ints:
    days = _decode_data(memoryview(blob)[: -checksum.SIZE]).days
    return standalone.simple_decompress(days) if days else np.full(point_count, first_day)


def decode_pages(pages: Iterable[PageRequest], x: Ints, y: Ints, cursors: list[int]) -> None:
    """Decode `pages` into `x` and `y` at the cursor of their series, and advance it.

    The pages of a chunk must be consecutive, and its blob must have passed its checksum.
    """
    current_blob, current_series = None, -1
    spaced_runs: list[int] = []
    for series, address, blob, number, page_count, first_x, last_needed_x in pages:
        if series != current_series:
            pcodec_type, wide_type, narrow_type = _Y_TYPES[get_y_digit(address)]
            wide_y, narrow_y = y.view(wide_type), None if narrow_type is None else np.empty(PAGE_POINTS, narrow_type)
            current_blob, current_series = None, series
        if blob is not current_blob:
            current_blob, data = blob, _decode_data(memoryview(blob)[: -checksum.SIZE])
            open_column, x_column, y_column = _get_decompressor(data.pcodec_header).chunk_decompressor, data.x, data.y
            y_pages = open_column(y_column[0], pcodec_type)[0]
            x_pages: Any = None if isinstance(x_column, int) else open_column(x_column[0], "i64")[0]
        start, count = cursors[series], page_count
        if isinstance(x_column, int):
            if last_needed_x < MAX and x_column > 0:
                needed_count = max(last_needed_x - first_x, 0) // x_column + 1 + _TRAILING_POINTS
                count = min(count, -(-needed_count // _PCODEC_BATCH_POINTS) * _PCODEC_BATCH_POINTS)
            spaced_runs += start, count, first_x, x_column
        else:
            x_pages.read_page_into(x_column[number + 1], count, x[start : start + count])
        cursors[series] = stop = start + count
        if narrow_y is None:
            y_pages.read_page_into(y_column[number + 1], page_count, wide_y[start:stop])
        else:
            y_pages.read_page_into(y_column[number + 1], page_count, narrow_y[:count])
            wide_y[start:stop] = narrow_y[:count]
    _fill_spaced_x(np.array(spaced_runs, np.int64), x)


def decode_chunk_pages(address: int, blob: bytes, first_number: int, pages: Summaries) -> tuple[Ints, Ints]:
    """Return the x and y of consecutive `pages` of one chunk, from page `first_number` on."""
    counts, first_xs = pages["count"].tolist(), pages["first_x"].tolist()
    x, y = np.empty(sum(counts), np.int64), np.empty(sum(counts), np.int64)
    numbered = enumerate(zip(counts, first_xs, strict=True), first_number)
    decode_pages([(0, address, blob, number, count, first_x, MAX) for number, (count, first_x) in numbered], x, y, [0])
    return x, y


@kernel
def _fill_spaced_x(runs: Ints, x: Ints) -> None:
    """`runs` has four integers for each run: its start in `x`, its count, its first x and its step."""
    for run in range(0, len(runs), 4):
        run_x, value, step = x[runs[run] :][: runs[run + 1]], np.uint64(runs[run + 2]), np.uint64(runs[run + 3])
        for index in range(len(run_x)):
            run_x[index] = value + np.uint64(index) * step


def decode_summaries(blobs: Sequence[bytes]) -> Summaries:
    """Return the pages of several chunks, whose summary blobs must have passed their checksums."""
    return np.frombuffer(bytearray().join(map(itemgetter(slice(-checksum.SIZE)), blobs)), SUMMARY)


@cache
def _get_decompressor(header: bytes) -> Any:
    return wrapped.FileDecompressor.new(header)[0]


@lru_cache(maxsize=64)
def _build_configs(point_count: int, page_points: int, smallest: bool) -> list[Any]:
    full_pages, rest = divmod(point_count, page_points)
    paging = PagingSpec.exact_page_sizes([page_points] * full_pages + [rest] * bool(rest))
    # Level 4 takes a third of level 8's time on noisy values, for 2 % more bytes.
    settings = (
        [(8, ModeSpec.auto()), (12, ModeSpec.auto()), (8, ModeSpec.try_dict())] if smallest else [(4, ModeSpec.auto())]
    )
    return [ChunkConfig(level, mode, paging_spec=paging, enable_8_bit=True) for level, mode in settings]


def _compress_column(values: NDArray[Any], configs: list[Any]) -> list[bytes]:
    candidates = []
    for config in configs:
        column = _COMPRESSOR.chunk_compressor(values, config)
        candidates.append([column.write_meta(), *map(column.write_page, range(len(column.n_per_page())))])
    return min(candidates, key=lambda parts: sum(map(len, parts)))
