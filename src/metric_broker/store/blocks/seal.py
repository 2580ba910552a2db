"""Writes a head block to disk, and reads nothing. Doing so twice, as after a crash, gives the same points."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from metric_broker.model.addresses import MAX_ADDRESS
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.blocks.rewrite import Rewrite, Steps
from metric_broker.store.blocks.series_index import MAY_HAVE_DUPLICATES, IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.head.head_block import HeadView
from metric_broker.store.merge_buffer import MergeBuffer
from metric_broker.store.points import SeriesPoints
from metric_broker.store.search_bounds import create_bounds

MIN_CHUNK_POINTS = 4096
"""From this length on, pcodec's better compression outweighs its cost for each series."""
_SLICE_POINTS = 1 << 18
_SERIES_WEIGHT = 4
"""A series counts as this many points towards a slice, for its row in the index."""


def seal_head(storage: Storage, head: HeadView) -> Steps:
    """`head` has the non-empty series of a head block, in address order."""
    sequence = storage.snapshot.version + 1
    weights = head.rows["count"] + _SERIES_WEIGHT
    slice_numbers = (weights.cumsum() - weights) // _SLICE_POINTS
    for start, stop in pairwise(np.diff(slice_numbers, prepend=-1, append=MAX_ADDRESS).nonzero()[0].tolist()):
        yield from _seal_slice(storage, _gather_points(head.slice_series(start, stop)), sequence)


def _gather_points(head: HeadView) -> SeriesPoints:
    buffer = MergeBuffer(head.rows["count"])
    head.copy_points(create_bounds(len(head.rows), MIN, MAX), buffer)
    offsets, x, y = buffer.merge()
    return SeriesPoints(head.addresses, offsets, x, y, np.full(len(x), head.day))


def _seal_slice(storage: Storage, points: SeriesPoints, sequence: int) -> Steps:
    rewrite, rows = Rewrite(storage), storage.snapshot.series_index.get_rows(points.addresses)
    # A run that can replace nothing needs no order among the blocks, so a long one can become chunks at once.
    is_chunked = (points.counts >= MIN_CHUNK_POINTS) & ~_find_overlaps(points, rows)
    for index in is_chunked.nonzero()[0].tolist():
        rewrite.add_chunks(points.addresses.item(index), points.get_series(index))
    rewrite.add_blocks(points.filter_series(~is_chunked), sequence, 0)

    def extend_rows(rows: IndexRows) -> None:
        last = points.offsets[1:] - 1
        rows["flags"] |= _find_overlaps(points, rows) * MAY_HAVE_DUPLICATES
        rows["last_y"] = np.where(points.x[last] >= rows["last_x"], points.y[last], rows["last_y"])
        rows["first_x"] = np.minimum(rows["first_x"], points.x[points.offsets[:-1]])
        rows["last_x"] = np.maximum(rows["last_x"], points.x[last])

    rewrite.update_rows(points.addresses, extend_rows)
    rewrite.commit()
    yield


def _find_overlaps(points: SeriesPoints, rows: IndexRows) -> NDArray[np.bool_]:
    return (points.x[points.offsets[:-1]] <= rows["last_x"]) & (points.x[points.offsets[1:] - 1] >= rows["first_x"])
