"""Reads and writes one series' stored points as NumPy arrays, for `move` and `import`."""

import math
from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np

from metric_broker.client.blocking import Client
from metric_broker.client.transport import Json
from metric_broker.client.values import Array
from metric_broker.model.addresses import parse_address
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.limits import OPS_PER_MESSAGE
from metric_broker.model.times import MAX_TIME


def extract_points(rows: Any) -> tuple[Array, Array]:
    """Return x and y of an Arrow table or record batch, with times as integers."""
    x = np.asarray(rows["x"])
    return x.view(np.int64) if x.dtype.kind == "M" else x, np.asarray(rows["y"])


def find_exclusive_end(x: Array) -> float | None:
    """Return the smallest `until` that includes the last of the sorted `x`, or None if there is no such time."""
    last = x[-1].item()
    if x.dtype.kind == "f":
        return math.nextafter(last, math.inf)
    return int(last) + 1 if last < MAX_TIME else None


def match_points(x: Array, rows: Any) -> tuple[Array, Array]:
    """Return the indexes of the sorted `x` that occur in the Arrow `rows`, and the y that `rows` has for each."""
    stored_x, stored_y = extract_points(rows)
    indexes = np.minimum(np.searchsorted(x, stored_x, side="right") - 1, len(x) - 1)
    is_shared = x[indexes] == stored_x
    return indexes[is_shared], stored_y[is_shared]


def find_stored_values(client: Client, address: str, x: Array) -> Iterator[tuple[Array, Array]]:
    """Yield `match_points` for the points that `address` has stored."""
    for rows in client.raw_batches(address, x[0].item(), find_exclusive_end(x)):
        yield match_points(x, rows)


def publish_history(client: Client, address: str, x: Array, y: Array) -> None:
    """Store points at their own x, also on a server-time Tag, which needs W."""
    if not get_dtype(parse_address(address)).x.is_server_time:
        client.publish_arrays(address, y, x)
        return
    for page in batched(zip(y.tolist(), x.tolist(), strict=True), OPS_PER_MESSAGE, strict=False):
        client.publish_together(((address, *point) for point in page), backfill=True)


def read_texts(client: Client, tag: Json) -> dict[int, str]:
    """Return the texts of a Tag's discrimination by state code."""
    if tag.get("discrimination") is None:
        return {}
    return {int(code): text for code, text in client.discrimination(tag["discrimination"])["items"].items()}
