"""Blocks return every value bit for bit, in the format that docs/storage-format.md gives."""

import struct
import zlib
from itertools import accumulate, pairwise

import numpy as np
import pytest

from metric_broker.kernels.buffers import allocate_buffer, pad_bytes
from metric_broker.model.dtypes import DTYPES, FLOAT
from metric_broker.model.numbers import MAX, MIN, encode_float_x
from metric_broker.model.times import SECOND
from metric_broker.store.blocks import block_codec, packing
from metric_broker.store.points import SeriesPoints


def wrap(value):
    return (value - MIN) % 2**64 + MIN


class ReferenceDecoder:
    """Written from the manual."""

    def __init__(self, data, offset=0):
        self.data, self.offset = data, offset

    def read_byte(self):
        self.offset += 1
        return self.data[self.offset - 1]

    def read_varint(self):
        zigzag, shift, byte = 0, 0, 0x80
        while byte & 0x80:
            byte = self.read_byte()
            zigzag, shift = zigzag | (byte & 0x7F) << shift, shift + 7
        return zigzag >> 1 ^ -(zigzag & 1)

    def read_group(self, size):
        low, code = self.read_varint(), self.read_byte()
        radix = code - 62 if code > 64 else 2**code
        field_count = size // 4 if code > 64 else 0
        field_width, width = (radix**4 - 1).bit_length(), (radix - 1).bit_length()
        byte_count = (field_count * field_width + (size - 4 * field_count) * width + 7) // 8
        bits, digits = int.from_bytes(self.data[self.offset : self.offset + byte_count], "little"), []
        self.offset += byte_count
        for _ in range(field_count):
            bits, field = divmod(bits, 2**field_width)
            digits += [(field * radix**4 >> field_width) // radix**power % radix for power in (3, 2, 1, 0)]
        digits += [(bits >> index * width) % 2**width for index in range(size - len(digits))]
        return [low + digit for digit in digits]

    def read_column(self, count, base=0):
        first, residuals = base + self.read_varint(), []
        code = self.read_varint() if count > 1 else 0
        slope = self.read_varint() if code < 0 else None
        twos, fives = divmod(~code if code < 0 else code, 10)
        while size := min(count - 1 - len(residuals), 64):
            residuals += self.read_group(size)
        steps = (
            accumulate(residuals)
            if slope is None
            else (slope * n + residual for n, residual in enumerate(residuals, 1))
        )
        return [wrap(first + step * 2**twos * 5**fives) for step in (0, *steps)]


def decode_block_reference(blob):
    """Return the (address, x, y, day) of each point."""
    assert zlib.crc32(blob[:-4]).to_bytes(4, "little") == blob[-4:]
    run_count, directory_offset, day = struct.unpack_from("<IIq", blob)
    directory, points, offset = ReferenceDecoder(blob, directory_offset), [], 16
    for address, count, first_x, span, size in zip(*(directory.read_column(run_count) for _ in range(5)), strict=True):
        run = ReferenceDecoder(blob, offset)
        decimals, x, y = run.read_byte(), run.read_column(count, first_x), run.read_column(count)
        days = run.read_column(count) if day == -1 else [day] * count
        if decimals < 16:
            floats = np.array([-(~value / 10**decimals) if value < 0 else value / 10**decimals for value in y])
            y = floats.astype(np.float32 if address >> 8 & 0xF == 0xE else float).astype(float).view(np.int64).tolist()
        offset += size
        assert (run.offset, x[-1]) == (offset, wrap(first_x + span))
        points += zip([address] * count, x, y, days, strict=True)
    return points


def list_points(points):
    columns = (points.addresses.repeat(points.counts), points.x, points.y, points.day)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def build_points(series):
    """`series` has an address, x, y and days for each."""
    addresses, *columns = zip(*series, strict=True)
    offsets = np.cumsum([0, *map(len, columns[0])])
    return SeriesPoints(np.array(addresses), offsets, *(np.concatenate(column).astype(np.int64) for column in columns))


@pytest.mark.parametrize("seed", range(12))
def test_a_packed_column_returns_any_integers_within_its_size_bound(seed):
    random = np.random.default_rng(seed)
    for bit_count in range(64):
        count = int(random.choice([1, 2, 3, 64, 65, 66, 130]))
        factor = int(random.choice([1, 1, 7, 1000, 2**29, 10**9, 5**9, -3]))
        values = random.integers(-(2**bit_count), 2**bit_count, count) * factor
        if seed % 2:
            values = random.integers(3 * bit_count + 2, size=count) * factor
        values = [values, values.cumsum(), values + np.arange(count) * 12_345 * factor][seed % 3]
        if bit_count % 7 == 0:
            values[random.integers(count, size=2)] = MIN, MAX
        out, base = allocate_buffer(10_000), int(random.choice([0, MIN, MAX]))
        size = packing.pack_columns(values, count, base, out)
        assert size <= packing.MAX_HEADER_BYTES + packing.MAX_BYTES_PER_VALUE * count
        data, unpacked = out[:size].tobytes(), np.empty(count, np.int64)
        assert packing.unpack_columns(pad_bytes(data), 0, count, base, unpacked) == size
        assert unpacked.tolist() == ReferenceDecoder(data).read_column(count, base) == values.tolist()


def generate_y(random, y_type, count, style):
    values = np.frombuffer(random.bytes(count * y_type.numpy.itemsize), y_type.numpy).copy()
    if y_type.kind == FLOAT:
        limits = np.finfo(y_type.numpy)
        extremes = [0.0, -0.0, limits.max, limits.min, limits.smallest_subnormal, -limits.smallest_subnormal]
        decimals = random.normal(0, 3, count).round(random.integers(6))
        values = [np.where(np.isfinite(values), values, 1), decimals, random.choice(extremes, count)][style]
    elif style:
        limits = np.iinfo(y_type.numpy)
        values = random.choice(np.array([limits.min, limits.max, 0, 1], y_type.numpy), count)
    return values.astype(y_type.numpy).astype(y_type.wide).view(np.int64)


@pytest.mark.parametrize("style", range(3))
def test_every_dtype_returns_bit_for_bit(style):
    random, series = np.random.default_rng(style), []
    for code, dtype in sorted(DTYPES.items()):
        count = int(random.choice([1, 2, 70, 300]))
        if dtype.x.is_time:
            x = [random.integers(0, MAX, count, endpoint=True), np.arange(count) * SECOND, [0, 1, MAX]][style]
        else:
            x = encode_float_x(random.normal(0, 1000, count).astype(dtype.x.numpy))
        x = np.unique(x)
        days = random.integers(20_000, 20_001 + style, len(x))
        series.append((0xFFFF << 16 | code << 8, x, generate_y(random, dtype.y, len(x), style), days))
    assert len(series) == 105
    points = build_points(series)
    blobs = [block.data for block in block_codec.encode_blocks(points)]
    assert list_points(block_codec.decode_blocks(blobs)[0]) == list_points(points)
    assert [point for blob in blobs for point in decode_block_reference(blob)] == list_points(points)


def test_a_block_has_whole_series_or_a_part_of_one(small_sizes):
    counts = [3, 9, 70, 1, 1, 25, 24, 24, 2, 60]
    points = build_points([(0x4B00 + n, np.arange(size), np.arange(size), [7] * size) for n, size in enumerate(counts)])
    blocks = list(block_codec.encode_blocks(points))
    assert sum(block.point_count for block in blocks) == sum(counts) and len(blocks) > 8
    for earlier, later in pairwise(blocks):
        is_split = earlier.first_address == later.last_address and earlier.last_x < later.first_x
        assert earlier.last_address < later.first_address or is_split


def test_sensor_values_around_zero_with_jittered_times_take_under_one_and_a_half_bytes_a_point():
    random, count = np.random.default_rng(0), 1000
    x = 1_800_000_000 * SECOND + np.arange(count) * 10 * SECOND + random.integers(20, size=count) * 10**6
    y = random.normal(0, 0.2, count).round(1)
    assert np.signbit(y[y == 0]).any()
    for address, values in ((0x4F00, y), (0x4E00, y.astype(np.float32).astype(float))):
        (block,) = block_codec.encode_blocks(build_points([(address, x, values.view(np.int64), [7] * count)]))
        assert len(block.data) < 1.5 * count
