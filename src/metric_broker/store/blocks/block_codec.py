"""A block: the points of a range of addresses, as short runs that decode independently, behind a directory.

A block has either several whole series or a part of one. docs/storage-format.md gives the bytes.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import PADDING, allocate_buffer, copy_bytes, load_word, store_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, inline_kernel, kernel, make_array_type
from metric_broker.model.dtypes import get_y_digit
from metric_broker.model.numbers import F16, F32, MAX, MIN, cast_to_bits, cast_to_float
from metric_broker.store.blocks import packing
from metric_broker.store.blocks.packing import add_wrapping, pack_column, subtract_wrapping, unpack_column
from metric_broker.store.integrity import checksum
from metric_broker.store.merge_buffer import MergeBuffer
from metric_broker.store.points import SeriesPoints
from metric_broker.store.search_bounds import SearchBounds, bisect_left, create_bounds

BLOCK_POINTS = 24_576
BLOCK_BYTES = 3 * 8188 + 2000
"""Three of SQLite's overflow pages, and a rest that packs well into a leaf. Arbitrary sizes leave 8 % unused."""
RUN_POINTS = 256
"""The least that a read decodes of a series. A run costs about 15 bytes beyond its points."""
_RUN_WEIGHT = 4
"""A run counts as this many points towards BLOCK_POINTS, which bounds the directory that a read must decode."""

RUN = np.dtype([(name, "i8") for name in ("series", "first_x", "last_x", "count", "offset", "day")])
"""`series` is an index into the requested addresses. `day` is _MIXED_DAYS where the run has a column of days."""
Runs = Annotated[NDArray[np.void], make_array_type(RUN)]

_HEADER_BYTES = 16
_RUN_COUNT = struct.Struct("<I")
_MIXED_DAYS = -1
_DIRECTORY_COLUMNS = 5
_TYPICAL_DIRECTORY_BYTES_PER_RUN = 5
_ADDRESS, _COUNT, _FIRST_X, _X_SPAN, _BYTE_COUNT = range(_DIRECTORY_COLUMNS)
_POWERS_OF_TEN = 10.0 ** np.arange(16)
_UNSCALED = len(_POWERS_OF_TEN)
_ALL_SERIES = np.zeros(0, np.int64)


class Block(NamedTuple):
    """The columns of the blocks table that follow from its points."""

    first_address: int
    last_address: int
    first_x: int
    last_x: int
    first_day: int
    last_day: int
    point_count: int
    data: bytes


def encode_blocks(points: SeriesPoints) -> Iterator[Block]:
    counts = points.counts
    run_counts = -(-counts // RUN_POINTS)
    run_series = np.arange(len(counts)).repeat(run_counts)
    first_runs = np.append(0, run_counts.cumsum())
    run_numbers = np.arange(len(run_series)) - first_runs[run_series]
    starts = points.offsets[run_series] + run_numbers * counts[run_series] // run_counts[run_series]
    starts, addresses = np.append(starts, len(points.x)), points.addresses[run_series]

    # A series is split only if it is too long for one block, and then shares none with another.
    is_long, is_first_run = (counts > BLOCK_POINTS)[run_series], run_numbers == 0
    may_cut = np.append(is_first_run | is_long, True)
    must_cut = np.append((is_first_run[1:] & (is_long[1:] | is_long[:-1])).nonzero()[0] + 1, len(run_series))
    cuts = may_cut.nonzero()[0]
    weights = (starts + _RUN_WEIGHT * np.arange(len(starts)))[cuts]
    first = 0
    while first < len(run_series):
        index = int(cuts.searchsorted(first))
        stop = cuts.item(max(int(weights.searchsorted(weights[index] + BLOCK_POINTS, "right")) - 1, index + 1))
        stop = min(stop, must_cut.item(must_cut.searchsorted(first, "right")))
        block = _encode_block(addresses[first:stop], starts[first : stop + 1], bool(is_long[first]), points)
        yield block
        first += _RUN_COUNT.unpack_from(block.data)[0]


def _encode_block(addresses: Ints, starts: Ints, is_one_series: bool, points: SeriesPoints) -> Block:
    """Encode as many of these runs as fit into BLOCK_BYTES."""
    start, stop = starts.item(0), starts.item(-1)
    first_day, last_day = int(points.day[start:stop].min()), int(points.day[start:stop].max())
    value_count, column_count = 3 * (stop - start) + _DIRECTORY_COLUMNS * len(addresses), 4 * len(addresses) + 8
    out = allocate_buffer(packing.MAX_BYTES_PER_VALUE * value_count + packing.MAX_HEADER_BYTES * column_count)
    scratch = np.empty(_DIRECTORY_COLUMNS * len(addresses) + RUN_POINTS, np.int64)
    day = first_day if first_day == last_day else _MIXED_DAYS
    size = _encode_runs(addresses, starts, *points[2:], day, is_one_series, BLOCK_BYTES, scratch, out)
    data = checksum.append_checksum(out[:size].tobytes() + bytes(PADDING - checksum.SIZE))
    (run_count,) = _RUN_COUNT.unpack_from(data)
    x, days = points.x[start : starts[run_count]], points.day[start : starts[run_count]]
    if day == _MIXED_DAYS:
        first_day, last_day = int(days.min()), int(days.max())
    last_address = addresses.item(run_count - 1)
    return Block(addresses.item(0), last_address, int(x.min()), int(x.max()), first_day, last_day, len(x), data)


def find_runs(blobs: Sequence[bytes], addresses: Ints, bounds: SearchBounds) -> tuple[Bytes, Runs, list[int]]:
    """Search the directories of blocks that have passed their checksums.

    Return the bytes of the runs of `addresses` that intersect `bounds`, those runs, and their count in each blob.
    """
    run_counts = [_RUN_COUNT.unpack_from(blob)[0] for blob in blobs]
    runs, data = np.empty(sum(run_counts), RUN), allocate_buffer(sum(map(len, blobs)))
    scratch = np.empty(_DIRECTORY_COLUMNS * max(run_counts, default=0), np.int64)
    ends, size = [0], 0
    for blob in blobs:
        count, size = _copy_runs(np.frombuffer(blob, np.uint8), addresses, bounds, scratch, runs, ends[-1], data, size)
        ends.append(count)
    return data[: size + PADDING], runs[: ends[-1]], [stop - start for start, stop in pairwise(ends)]


def list_runs(blobs: Sequence[bytes]) -> tuple[Bytes, Runs, Ints]:
    """Return the bytes of all runs, those runs, and the addresses that `series` indexes."""
    data, runs, _ = find_runs(blobs, _ALL_SERIES, create_bounds(0, MIN, MAX))
    addresses, runs["series"] = np.unique(runs["series"], return_inverse=True)
    return data, runs, addresses


def count_by_series(series: Ints, counts: Ints, series_count: int) -> Ints:
    return np.bincount(series, counts, series_count).astype(np.int64)


def decode_runs(data: Bytes, runs: Runs, addresses: Ints, buffer: MergeBuffer, *, days_as_y: bool = False) -> None:
    _decode_runs(data, runs, addresses, days_as_y, buffer.cursors, buffer.x, buffer.y)


def decode_blocks(blobs: Sequence[bytes]) -> tuple[SeriesPoints, Ints]:
    """Merge blocks, given oldest first. Also return each series' count of points, replaced ones included."""
    data, runs, addresses = list_runs(blobs)
    stored_counts = count_by_series(runs["series"], runs["count"], len(addresses))

    def decode_column(days_as_y: bool) -> tuple[Ints, Ints, Ints]:
        buffer = MergeBuffer(stored_counts)
        decode_runs(data, runs, addresses, buffer, days_as_y=days_as_y)
        return buffer.merge()

    offsets, x, y = decode_column(False)
    days = runs["day"]
    is_one_day = len(days) and days[0] != _MIXED_DAYS and (days == days[0]).all()
    day = np.full(len(x), days[0]) if is_one_day else decode_column(True)[2]
    return SeriesPoints(addresses, offsets, x, y, day), stored_counts


@inline_kernel
def _decode_scaled(scaled: int, power: float, is_f32: bool) -> int:
    """Return the bits of a float. A negative one is stored as the complement of its magnitude, which keeps -0.0."""
    magnitude = (scaled ^ scaled >> 63) / power
    return cast_to_bits(np.float64(np.float32(magnitude)) if is_f32 else magnitude) | scaled & MIN


@inline_kernel
def _scale_floats(y: Ints, is_f32: bool, scaled: Ints) -> int:
    """Return the least count of decimals with which every value returns bit for bit, or else _UNSCALED."""
    limit = 2.0**24 if is_f32 else 2.0**50
    for decimals in range(len(_POWERS_OF_TEN)):
        power, matched = _POWERS_OF_TEN[decimals], 0
        while matched < len(y):
            magnitude = cast_to_float(y[matched] & MAX) * power
            if not magnitude < limit:
                return _UNSCALED
            scaled[matched] = int(magnitude + 0.5) ^ y[matched] >> 63
            if _decode_scaled(scaled[matched], power, is_f32) != y[matched]:
                break
            matched += 1
        if matched == len(y):
            return decimals
    return _UNSCALED


@kernel
def _encode_runs(
    addresses: Ints,
    starts: Ints,
    x: Ints,
    y: Ints,
    days: Ints,
    day: int,
    may_split_series: bool,
    max_bytes: int,
    scratch: Ints,
    out: BytesOut,
) -> int:
    """Write the runs up to the last cut within `max_bytes`, or else up to the first cut. Return the size."""
    stride, offset, run_count, runs_end = len(addresses), _HEADER_BYTES, 0, 0
    for run in range(stride):
        start, stop, run_offset = starts[run], starts[run + 1], offset
        values, y_digit, decimals = y[start:stop], get_y_digit(addresses[run]), _UNSCALED
        if y_digit >= F16:
            scaled = scratch[_DIRECTORY_COLUMNS * stride :][: stop - start]
            decimals = _scale_floats(values, y_digit == F32, scaled)
            if decimals != _UNSCALED:
                values = scaled
        out[offset] = decimals
        offset = pack_column(x[start:stop], x[start], out, offset + 1)
        offset = pack_column(values, 0, out, offset)
        if day == _MIXED_DAYS:
            offset = pack_column(days[start:stop], 0, out, offset)
        if run_count and offset + _TYPICAL_DIRECTORY_BYTES_PER_RUN * run > max_bytes:
            break
        scratch[_ADDRESS * stride + run] = addresses[run]
        scratch[_COUNT * stride + run] = stop - start
        scratch[_FIRST_X * stride + run] = x[start]
        scratch[_X_SPAN * stride + run] = subtract_wrapping(x[stop - 1], x[start])
        scratch[_BYTE_COUNT * stride + run] = offset - run_offset
        if may_split_series or run + 1 == stride or addresses[run + 1] != addresses[run]:
            run_count, runs_end = run + 1, offset
    store_word(out, 0, runs_end << 32 | run_count)
    store_word(out, 8, day)
    for column in range(_DIRECTORY_COLUMNS):
        runs_end = pack_column(scratch[column * stride :][:run_count], 0, out, runs_end)
    return runs_end


@kernel
def _copy_runs(
    blob: Bytes, addresses: Ints, bounds: SearchBounds, scratch: Ints, runs: Runs, count: int, data: BytesOut, size: int
) -> tuple[int, int]:
    """Append a block's matching runs to `runs` and their bytes to `data`, and return the new `count` and `size`.

    Without `addresses`, every run matches, and its `series` is its address.
    """
    header = load_word(blob, 0)
    run_count, offset = header & 0xFFFFFFFF, header >> 32
    needed_count = run_count
    for column in range(_DIRECTORY_COLUMNS):
        offset = unpack_column(blob, offset, 0, scratch[column * run_count : (column + 1) * run_count], needed_count)
        if column == _ADDRESS and len(addresses):
            # The other columns are decoded only up to the last requested address that the block can have.
            stop_series = bisect_left(addresses, scratch[run_count - 1] + 1, 0, len(addresses))
            needed_count = bisect_left(scratch, addresses[stop_series - 1] + 1, 0, run_count) if stop_series else 0
    series, next_address, stop, byte_counts = 0, MIN, _HEADER_BYTES, scratch[_BYTE_COUNT * run_count :]
    for run in range(needed_count):
        address, stop = scratch[run], stop + byte_counts[run]
        if address < next_address:
            continue
        first_x = scratch[_FIRST_X * run_count + run]
        last_x = add_wrapping(first_x, scratch[_X_SPAN * run_count + run])
        if len(addresses):
            if address > next_address:
                series = bisect_left(addresses, address, series, len(addresses))
                next_address = addresses[series] if series < len(addresses) else MAX
            if address != next_address or last_x < bounds[series, 0] or first_x > ~bounds[series, 1]:
                continue
        match, count = runs[count], count + 1
        match["series"], match["count"] = series if len(addresses) else address, scratch[_COUNT * run_count + run]
        match["first_x"], match["last_x"], match["offset"], match["day"] = first_x, last_x, size, load_word(blob, 8)
        size = copy_bytes(data, size, blob, stop - byte_counts[run], stop)
    return count, size


@kernel
def _decode_runs(data: Bytes, runs: Runs, addresses: Ints, days_as_y: bool, cursors: Ints, x: Ints, y: Ints) -> None:
    for run in runs:
        start = cursors[run["series"]]
        cursors[run["series"]] = stop = start + run["count"]
        values, decimals = y[start:stop], data[run["offset"]]
        offset = unpack_column(data, run["offset"] + 1, run["first_x"], x[start:stop], MAX)
        offset = unpack_column(data, offset, 0, values, MAX)
        if days_as_y and run["day"] == _MIXED_DAYS:
            unpack_column(data, offset, 0, values, MAX)
        elif days_as_y:
            for i in range(len(values)):
                values[i] = run["day"]
        elif decimals != _UNSCALED:
            power, is_f32 = _POWERS_OF_TEN[decimals], get_y_digit(addresses[run["series"]]) == F32
            for i in range(len(values)):
                values[i] = _decode_scaled(values[i], power, is_f32)
