import math

import numpy as np
import pytest

from metric_broker.client.codec import Measurement, Position, Reply, Request, decode_message, encode_message
from metric_broker.model.dtypes import DTYPES
from metric_broker.model.errors import ErrorCode
from metric_broker.model.ops import SINCE_LATEST, MeasKind, OpType, ServerOp

TEN, HALF_PAST = 1793613600000000000, 1793613600500000000


@pytest.mark.parametrize(
    ("requests", "frame"),
    [
        (
            [Request(OpType.PUB, 12, 0x3E01, y=23.5), Request(OpType.SUB_GROUP, 12)],
            "0200 01 0C00 013E 0000BC41 05 0C00",
        ),
        ([Request(OpType.PUB, 12, 0x4F01, TEN, 23.5, ack=True)], "0100 02 0C00 014F 00404FF41032E418 0000000000803740"),
        ([Request(OpType.PUB, 12, 0x5407, 1.0, 3)], "0100 01 0C00 0754 003C 03"),
        ([Request(OpType.PUB, 12, 0x7C01, y=9)], "0100 01 0C00 017C 09"),
        ([Request(OpType.SUB, 12, 0x3E01, since=SINCE_LATEST, ack=True)], "0100 0C 0C00 013E FEFFFFFFFFFFFFFF"),
        (
            [Request(OpType.SUB_GROUP, 12, since=0), Request(OpType.UNSUB_GROUP, 1)],
            "0200 0D 0C00 0000000000000000 09 0100",
        ),
    ],
)
def test_requests_become_the_documented_bytes(requests, frame):
    assert encode_message(requests) == bytes.fromhex(frame)


@pytest.mark.parametrize(
    ("frame", "op"),
    [
        ("15 0C00", Reply(OpType.SUB_GROUP, 12)),
        ("11 0C00 013E 00A51C121132E418 0000BC41", Reply(OpType.PUB, 12, 0x3E01, HALF_PAST, 23.5)),
        ("12 0C00 013E 0000BC41 0100", Reply(OpType.PUB, 12, 0x3E01, None, 23.5, error=ErrorCode.FORBIDDEN)),
        ("1C 0C00 013E 0700000000000000 0200", Reply(OpType.SUB, 12, 0x3E01, since=7, error=ErrorCode.BAD_REQUEST)),
        ("21 0C00 013E 00A51C121132E418 0000BC41", Measurement(12, 0x3E01, HALF_PAST, 23.5)),
        ("22 0C00 0754 003C 03 0900000000000000 01", Measurement(12, 0x5407, 1.0, 3, 9, MeasKind.INITIAL)),
        ("22 0C00 0754 003C 03 0900000000000000 63", Measurement(12, 0x5407, 1.0, 3, 9, MeasKind.CHANGE)),
        ("24 0100000000000000 0200000000000000", Position(ServerOp.REPLAY_LOST, seq=2, oldest_seq=1)),
        ("25 0500000000000000", Position(ServerOp.HEAD, 5)),
    ],
)
def test_documented_bytes_become_ops(frame, op):
    assert decode_message(bytes.fromhex("0100" + frame)) == [op]


def test_an_echoed_nan_is_read():
    [reply] = decode_message(bytes.fromhex("0100 12 0C00 013E 0000C07F 0200"))
    assert math.isnan(reply.y)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=lambda dtype: dtype.name)
def test_every_dtype_is_read_as_numpy_writes_it(dtype):
    y = (np.finfo if dtype.y.numpy.kind == "f" else np.iinfo)(dtype.y.numpy).min or np.iinfo(dtype.y.numpy).max
    values = np.array(3, dtype.x.numpy).tobytes() + np.array(y, dtype.y.numpy).tobytes()
    assert decode_message(bytes([1, 0, 0x21, 1, 0, 0, dtype.code]) + values) == [Measurement(1, dtype.code << 8, 3, y)]


@pytest.mark.parametrize("frame", ["", "0100", "0100 15 0C", "0100 15 0C00 00", "0100 7F 0000000000000000"])
def test_a_malformed_message_is_rejected(frame):
    with pytest.raises(ValueError):
        decode_message(bytes.fromhex(frame))
