"""Points in each encoding, cut into messages of `size` points. Every `ack_every`-th op asks for an ack; 0 is none."""

import itertools
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from benchmarks.points import MILLISECOND, Points
from metric_broker.model.addresses import format_address
from metric_broker.model.dtypes import DTYPES, Y_SIZE

PUB, ACKED_PUB = 0x01, 0x02
WIDEST_PUB = np.dtype([("op", "u1"), ("group", "<u2"), ("tag", "<u2"), ("x", "<i8"), ("y", "u1", 8)])
BYTES_BEFORE_Y = 13


def as_bytes(points: Points, size: int, ack_every: int) -> list[bytes]:
    ops = np.zeros(len(points), WIDEST_PUB)
    ops["op"] = np.where(_build_ack_mask(points, ack_every), ACKED_PUB, PUB)
    ops["group"], ops["tag"], ops["x"] = points.address >> 16, points.address & 0xFFFF, points.x
    codes = points.address >> 8 & 0xFF
    for code in np.unique(codes):
        values = points.y[codes == code].astype(DTYPES[code].y.numpy)
        ops["y"][codes == code, : values.itemsize] = values.view(np.uint8).reshape(len(values), -1)
    lengths = BYTES_BEFORE_Y + np.array(Y_SIZE)[codes]
    is_used = np.arange(WIDEST_PUB.itemsize) < lengths[:, None]
    bodies = _split_messages(ops.view(np.uint8)[is_used.ravel()].tobytes(), lengths, size)
    counts = [min(size, len(points) - start) for start in range(0, len(points), size)]
    return [struct.pack("<H", count) + body for count, body in zip(counts, bodies, strict=True)]


def as_json_ops(points: Points, size: int, ack_every: int) -> list[bytes]:
    ends = pc.if_else(_build_ack_mask(points, ack_every), ',"ack":true},', "},")
    return [b"[%b]" % ops[:-1] for ops in _join_texts(size, '{"op":"pub",', *_build_json_fields(points), ends)]


def as_rest_bodies(points: Points, size: int) -> list[bytes]:
    return [
        b'{"measurements":[%b]}' % items[:-1] for items in _join_texts(size, "{", *_build_json_fields(points), "},")
    ]


def as_lines(points: Points, size: int) -> list[bytes]:
    """Line protocol with short names and times in milliseconds, which is the least for a server to parse."""
    return _join_texts(
        size,
        "m,a=",
        _format_addresses(points),
        " y=",
        _cast_to_text(points.y),
        " ",
        _cast_to_text(points.x // MILLISECOND),
        "\n",
    )


def _build_ack_mask(points: Points, ack_every: int) -> NDArray[np.bool_]:
    mask = np.zeros(len(points), dtype=np.bool_)
    if ack_every:
        mask[ack_every - 1 :: ack_every] = True
    return mask


def _build_json_fields(points: Points) -> list[str | pa.Array]:
    times = pc.replace_substring(_cast_to_text(points.x.astype("datetime64[ns]").astype("datetime64[ms]")), " ", "T")
    quoted_codes = [code for code, dtype in DTYPES.items() if dtype.y.is_string_in_json]
    quotes = pc.if_else(np.isin(points.address >> 8 & 0xFF, quoted_codes), '"', "")
    return [
        '"address":"',
        _format_addresses(points),
        '","x":"',
        times,
        'Z","y":',
        quotes,
        _cast_to_text(points.y),
        quotes,
    ]


def _format_addresses(points: Points) -> pa.Array:
    coded = pa.array(points.address).dictionary_encode()
    return pa.array([format_address(address) for address in coded.dictionary.to_pylist()]).take(coded.indices)


def _cast_to_text(column: NDArray[np.generic]) -> pa.Array:
    return pa.array(column).cast(pa.string())


def _join_texts(size: int, *parts: str | pa.Array) -> list[bytes]:
    """Join the parts of each point, and then `size` points."""
    texts = pc.binary_join_element_wise(*parts, "")
    return _split_messages(texts.buffers()[2].to_pybytes(), pc.binary_length(texts).to_numpy(), size)


def _split_messages(data: bytes, lengths: NDArray[np.integer], size: int) -> list[bytes]:
    message_lengths = np.add.reduceat(lengths, np.arange(0, len(lengths), size))
    return [data[start:end] for start, end in itertools.pairwise([0, *np.cumsum(message_lengths).tolist()])]
