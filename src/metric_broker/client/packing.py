"""Vectorized encoding of pubs, and decoding of the errors in their reply."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.client.codec import get_request_code
from metric_broker.client.points import PointBatch
from metric_broker.model.addresses import get_group, get_tag
from metric_broker.model.dtypes import DTYPES
from metric_broker.model.ops import OpType

_PUB, _PUB_WITH_ACK = get_request_code(OpType.PUB, ack=False), get_request_code(OpType.PUB, ack=True)
_COUNT_BYTES = 2


@cache
def _get_pub_layout(dtype_code: int) -> np.dtype[Any]:
    dtype = DTYPES[dtype_code]
    x = [] if dtype.x.is_server_time else [("x", dtype.x.numpy)]
    return np.dtype([("op", "u1"), ("group", "<u2"), ("tag", "<u2"), *x, ("y", dtype.y.numpy)])


def pack_points(points: PointBatch) -> bytes:
    """Encode one message, in which only the last pub requests an ack.

    The message then gets exactly one reply, which covers every pub: they are stored together, and errors are always
    sent.
    """
    pubs = np.empty(len(points), _get_pub_layout(points.dtype.code))
    pubs["op"] = _PUB
    pubs["op"][-1] = _PUB_WITH_ACK
    pubs["group"] = get_group(points.addresses)
    pubs["tag"] = get_tag(points.addresses)
    if points.x is not None:
        pubs["x"] = points.x
    pubs["y"] = points.y
    return len(points).to_bytes(_COUNT_BYTES, "little") + pubs.tobytes()


def find_rejected_points(points: PointBatch, reply: bytes) -> dict[int, NDArray[np.intp]]:
    """Return the indexes of the rejected points by error code, from the reply to `pack_points(points)`."""
    fields = ("fields", f"V{_get_pub_layout(points.dtype.code).itemsize - 1}")
    error_layout = np.dtype([("op", "u1"), fields, ("error", "<u2")])
    count = int.from_bytes(reply[:_COUNT_BYTES], "little")
    # A `pub:ok` can only come last, and never has the size of a `pub:error`.
    if len(reply) != _COUNT_BYTES + count * error_layout.itemsize:
        count -= 1
    if count == 0:
        return {}
    errors = np.frombuffer(reply, error_layout, count, _COUNT_BYTES)
    sent = np.frombuffer(pack_points(points), [("op", "u1"), fields], offset=_COUNT_BYTES)
    return {
        int(code): np.flatnonzero(np.isin(sent["fields"], errors["fields"][errors["error"] == code]))
        for code in np.unique(errors["error"])
    }
