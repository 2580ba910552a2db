"""The link's codec and the spans of a backlog."""

import random

import numpy as np
import pytest
from msgspec.structs import replace
from pcodec import ChunkConfig, standalone

from metric_broker.forwarding.backlog import build_covering_spans, merge_spans
from metric_broker.forwarding.codec import SeriesPoints, decode_points, encode_points
from metric_broker.model.addresses import make_address
from metric_broker.model.dtypes import DTYPES, FLOAT, make_tag
from metric_broker.model.errors import BadRequestError
from metric_broker.model.numbers import MAX, MIN, encode_float_x
from metric_broker.model.times import HOUR, SECOND


def generate_values(rng, numpy_type, count):
    """Return any finite values of a type, with its extremes."""
    values = np.frombuffer(rng.bytes(count * numpy_type.itemsize), numpy_type).copy()
    limits = np.finfo(numpy_type) if numpy_type.kind == "f" else np.iinfo(numpy_type)
    values[~np.isfinite(values)] = 0
    values[:3] = np.array([limits.max, limits.min, -0.0 if numpy_type.kind == "f" else 0], numpy_type)[:count]
    return values


def generate_rows(rng):
    parts = []
    for index, dtype in enumerate([*DTYPES.values()] * 2):
        count = int(rng.choice([1, 2, 100]))
        x, y = generate_values(rng, dtype.x.numpy, count), generate_values(rng, dtype.y.numpy, count)
        if dtype.y.kind == FLOAT and index >= len(DTYPES):
            y = rng.normal(0, 0.05, count).round(index % 4).astype(dtype.y.numpy)
        x = x & MAX if dtype.x.is_time else encode_float_x(x.astype(np.float64))
        address = make_address(0xFFFF * (index % 2), make_tag(dtype.code, index))
        parts.append((np.full(count, address), x, y.astype(dtype.y.wide).view(np.int64)))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


@pytest.mark.parametrize("seed", range(5))
def test_every_dtype_comes_back_bit_for_bit_and_the_last_write_wins(seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(len((rows := generate_rows(rng))[0]))
    rows = [column[order] for column in rows]
    points = SeriesPoints.from_rows(*rows)
    origin_indexes = rng.integers(3, size=len(points.addresses))
    decoded, decoded_origins = decode_points(encode_points(points, origin_indexes))
    keys = zip(decoded.addresses.repeat(decoded.counts).tolist(), decoded.x.tolist(), strict=True)
    expected = {(address, x): y for address, x, y in zip(*(column.tolist() for column in rows), strict=True)}
    assert list(zip(keys, decoded.y.tolist(), strict=True)) == sorted(expected.items())
    assert decoded_origins.tolist() == origin_indexes.tolist()


def encode_one_point(tag, x, y):
    return encode_points(SeriesPoints.from_rows(*np.array([[tag], [x], [y]])), np.zeros(1, np.int64))


def get_bits(value):
    return np.float64(value).view(np.int64)


@pytest.mark.parametrize(
    ("tag", "x", "y"),
    [
        (0x4000, 1, 256),
        (0x4400, 1, -1),
        (0x4E00, 1, get_bits(0.1)),
        (0x4F00, 1, get_bits(np.nan)),
        (0x4F00, 1, get_bits(np.inf)),
        (0x3F00, -1, 0),
        (0x4C00, 1, 0),
        (0x7F00, 1, 0),
        (0x5F00, encode_float_x([0.1])[0], 0),
        (0x6F00, MIN, 0),
    ],
)
def test_a_point_that_its_dtype_cannot_hold_is_rejected(tag, x, y):
    with pytest.raises(BadRequestError, match="dtype"):
        decode_points(encode_one_point(tag, x, y))


def test_a_corrupted_batch_is_rejected_or_decodes_to_valid_points():
    rng, numpy_rng = random.Random(1), np.random.default_rng(1)
    points = SeriesPoints.from_rows(*(column[:300] for column in generate_rows(numpy_rng)))
    encoded, rejected_count = encode_points(points, np.zeros(len(points.addresses), np.int64)), 0
    for _ in range(300):
        field = rng.choice(["series_columns", "point_columns", "series_count", "point_count"])
        if field.endswith("count"):
            value = rng.choice([-1, 0, 1, 299, 301, 2**63])
        else:
            value = list(getattr(encoded, field))
            data, offset = value[index := rng.randrange(len(value))], rng.randrange(len(value[index]) + 1)
            other_column = standalone.simple_compress(numpy_rng.integers(MIN, MAX, encoded.series_count), ChunkConfig())
            value[index] = rng.choice(
                [data[:offset], data[:offset] + rng.randbytes(1) + data[offset + 1 :], other_column]
            )
        try:
            assert len(decode_points(replace(encoded, **{field: value}))[0].x) == encoded.point_count
        except BadRequestError:
            rejected_count += 1
    assert rejected_count > 200


def test_spans_cover_every_point_and_stay_few_however_long_the_outage():
    rng, spans, points = np.random.default_rng(1), [], []
    for hour in range(100):
        addresses = make_address(rng.integers(3, size=20), 0x4F00)
        x = np.where(rng.random(20) < 0.1, rng.integers(MIN, MAX, 20), hour * HOUR + rng.integers(SECOND, size=20))
        spans = merge_spans([*spans, *build_covering_spans(addresses, x)])
        points += zip(addresses.tolist(), x.tolist(), strict=True)
    assert len(spans) <= 3 * 8
    assert all(
        any(span[0] <= address <= span[1] and span[2] <= x <= span[3] for span in spans) for address, x in points
    )


def test_one_correction_does_not_make_a_span_of_all_history():
    x = np.array([5, 1000 * HOUR, 1000 * HOUR + SECOND])
    assert [span[2:] for span in build_covering_spans(np.zeros(3, np.int64), x)] == [(5, 5), tuple(x[1:])]
