"""Users' values reach a message unchanged, or are rejected before anything is sent."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from metric_broker.client import BadRequestError
from metric_broker.client.codec import Request, encode_message
from metric_broker.client.packing import pack_points
from metric_broker.client.points import build_batches_from_arrays, build_batches_from_frame, build_single_point
from metric_broker.model.dtypes import DTYPES
from metric_broker.model.ops import OpType

TEN = 1793613600 * 10**9
TEXT = "2026-11-02T10:00:00.000000001Z"


def test_packed_arrays_equal_the_plain_codec_for_every_dtype():
    random = np.random.default_rng(1)
    for dtype in DTYPES.values():
        y = np.frombuffer(random.bytes(50 * dtype.y.numpy.itemsize), dtype.y.numpy)
        y = y[np.isfinite(y)]
        x = None if dtype.x.is_server_time else np.arange(len(y)).astype(dtype.x.numpy)
        tag = dtype.code << 8 | 7
        [points] = build_batches_from_arrays(f"01F2:{tag:04X}", y, x)
        requests = [
            Request(OpType.PUB, 0x1F2, tag, None if x is None else x[row].item(), y[row].item(), ack=row == len(y) - 1)
            for row in range(len(y))
        ]
        assert pack_points(points) == encode_message(requests), dtype.name


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([TEN + 1], TEN + 1),
        ([TEXT], TEN + 1),
        (np.array([TEXT]), TEN + 1),
        (np.array([TEN + 1], np.uint64), TEN + 1),
        (np.array(["2026-11-02T10:00"], "datetime64[m]"), TEN),
        ([np.datetime64(TEN + 1, "ns")], TEN + 1),
        ([datetime(2026, 11, 2, 11, 0, 0, 5, timezone(timedelta(hours=1)))], TEN + 5000),
        ([pd.Timestamp(TEXT)], TEN + 1),
        (pd.Series([pd.Timestamp(TEXT)]).dt.tz_convert("Asia/Tokyo"), TEN + 1),
        (pd.DatetimeIndex([TEXT]), TEN + 1),
        (pd.Series([TEXT]), TEN + 1),
        (pl.Series([datetime(2026, 11, 2, 10, tzinfo=UTC)]), TEN),
        (pa.array([TEN // 10**6], pa.timestamp("ms", "UTC")), TEN),
    ],
)
def test_every_form_of_time_is_exact(x, expected):
    assert build_batches_from_arrays("000C:4F01", [1.5], x)[0].x.tolist() == [expected]


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ([1793613600.5], "must be a time"),
        (np.array([1793613600.5]), "must be a time"),
        ([datetime(2026, 11, 2)], "no time zone"),
        (pd.to_datetime(["2026-11-02"]), "no time zone"),
        ([-1], "must lie between"),
        (np.array([2**63], np.uint64), "must lie between"),
        (np.array(["2600-01-01"], "datetime64[s]"), "must lie between"),
        (np.array(["1969-12-31"], "datetime64[D]"), "must lie between"),
        (np.array(["NaT"], "datetime64[ns]"), "missing"),
        ([1, 2], "x has 2 values, and y has 1"),
        (None, "needs an x"),
    ],
)
def test_an_ambiguous_time_is_rejected(x, cause):
    with pytest.raises(BadRequestError, match=cause):
        build_batches_from_arrays("000C:4F01", [1.5], x)


@pytest.mark.parametrize(
    ("tag", "y", "cause"),
    [
        ("3400", [1, 256], r"0 to 255, not 256 \(row 1\)"),
        ("3400", np.array([-1]), "0 to 255"),
        ("3A00", np.array([1.5]), "an integer"),
        ("3A00", [np.inf], "an integer"),
        ("3B00", np.array([2.0**63]), "an integer"),
        ("3B00", np.array([2**63], np.uint64), "an integer"),
        ("3700", [2**64], "an integer"),
        ("3D00", [65520], "within ±65504"),
        ("3E00", np.array([3.5e38]), "finite"),
        ("3F00", [10**400], "finite"),
        ("3F00", [1.0, np.nan], "NaN in row 1"),
        ("3F00", [1.0, None], "missing"),
        ("3F00", np.ma.array([1.0, 2.0], mask=[False, True]), "missing"),
        ("3F00", ["1.5"], "must be a number"),
        ("3F00", np.array([1j]), "must hold numbers"),
        ("3F00", np.zeros((2, 2)), "one-dimensional"),
        ("3F00", 1.5, "array or column, not float"),
        ("3C00", [1], "invalid dtype"),
    ],
)
def test_a_value_that_does_not_fit_is_rejected(tag, y, cause):
    with pytest.raises(BadRequestError, match=cause):
        build_batches_from_arrays(f"000C:{tag}", y, None)


@pytest.mark.parametrize(
    "column",
    [
        [2**64 - 1, None, 1],
        pd.Series([2**64 - 1, None, 1], dtype="UInt64"),
        pd.Series([2**64 - 1, None, 1.0], dtype=object),
        pd.Series([2**64 - 1, pd.NA, 1], dtype=object),
        pl.Series([2**64 - 1, None, 1], dtype=pl.UInt64),
    ],
)
def test_a_frame_skips_empty_cells_and_keeps_64_bits(column):
    [points] = build_batches_from_frame({"x": [5, None, 7], "count": column}, {"count": "000C:4701"}, None)
    assert (points.x.tolist(), points.y.tolist(), points.rows.tolist()) == ([5, 7], [2**64 - 1, 1], [0, 2])


def test_server_time_takes_no_x():
    with pytest.raises(BadRequestError, match="the server sets its x"):
        build_single_point("000C:3E01", 1, TEN)


def test_two_columns_cannot_share_an_address():
    with pytest.raises(BadRequestError, match="same address"):
        build_batches_from_frame({"x": [1], "a": [1], "b": [2]}, {"a": "000C:4F01", "b": "000c:4f01"}, None)


@pytest.mark.parametrize(
    "wrap", [list, np.array, pd.Series, pd.Categorical, pl.Series, lambda texts: pl.Series(texts, dtype=pl.Categorical)]
)
def test_addresses_come_in_any_column_type(wrap):
    blocks = build_batches_from_arrays(wrap(["000C:4F01", "000D:4401", "000E:4F02"]), [1.5, 2, 3.5], [1, 2, 3])
    assert [(block.addresses.tolist(), block.y.tolist()) for block in blocks] == [
        ([0xD4401], [2]),
        ([0xC4F01, 0xE4F02], [1.5, 3.5]),
    ]
