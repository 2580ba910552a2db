"""Reads one x of one long series from a single page, in a third of the time that planning a `BatchScan` takes."""

import numpy as np

from metric_broker.model.numbers import MAX
from metric_broker.store.batch import PointBatch, ReadRequest
from metric_broker.store.blocks import chunk_codec
from metric_broker.store.blocks.block_table import BlockMetas
from metric_broker.store.blocks.series_index import IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.head.head_block import HeadView
from metric_broker.store.integrity import checksum
from metric_broker.store.summary import SUMMARY


def find_point(
    storage: Storage, blocks: BlockMetas, rows: IndexRows, heads: list[HeadView], request: ReadRequest
) -> PointBatch | None:
    """Return the batch for `request`, or None unless one intact page has all of it and no newer source overlaps that.

    The arguments are those of `BatchScan`.
    """
    x, row = request.first_x, rows[0]
    if len(rows) > 1 or x != request.last_x or not row["first_x"] <= x <= min(row["chunk_last_x"], MAX - 1):
        return None
    if request.days_as_y or storage.corrupt_ranges.list_extents():
        return None
    address = request.addresses.item()
    blobs = storage.chunk_table.fetch_first_blobs(storage.database, address, x)
    if not blobs or not checksum.are_all_valid(blobs):
        return None
    pages = chunk_codec.decode_summaries(blobs[:1])
    number = int(pages["last_x"].searchsorted(x))
    page_x, page_y = chunk_codec.decode_chunk_pages(address, blobs[1], number, pages[number : number + 1])
    start, stop = page_x.searchsorted((x, x + 1)).tolist()
    start, stop = start - request.before, stop + request.after
    if start < 0 or stop > len(page_x):
        return None
    low, high = page_x.item(start) if request.before else x, page_x.item(stop - 1) if request.after else x
    if any(head.rows[0]["first_x"] <= high and head.rows[0]["last_x"] >= low for head in heads):
        return None
    if row["block_count"]:
        has_address = (blocks["first_address"] <= address) & (blocks["last_address"] >= address)
        if (has_address & (blocks["first_x"] <= high) & (blocks["last_x"] >= low)).any():
            return None
    points = np.array([0, stop - start]), page_x[start:stop], page_y[start:stop]
    return PointBatch(request.addresses.copy(), 0, *points, np.zeros(2, np.int64), np.zeros(0, SUMMARY), x, x, False)
