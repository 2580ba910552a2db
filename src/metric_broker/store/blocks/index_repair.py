"""Rebuilds rows of the series index from the points themselves: after a deletion, and after corruption."""

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import MAX_ADDRESS, make_address
from metric_broker.model.numbers import MAX
from metric_broker.store.batch import ReadRequest
from metric_broker.store.blocks.rewrite import Rewrite, Steps
from metric_broker.store.blocks.series_index import IS_STALE, IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.scan.batches import read_batches

_SERIES_PER_SLICE = 8192
_ADDRESS_SPAN_PER_SLICE = make_address(32, 0)


def rebuild_index_rows(storage: Storage) -> Steps:
    """Remove discarded blocks, and rebuild the stale rows."""
    if discarded_ids := list(storage.discarded_block_ids):
        rewrite, blocks = Rewrite(storage), storage.snapshot.blocks
        for block in blocks[np.isin(blocks["id"], discarded_ids)]:
            rewrite.quarantine_if_corrupt(block, b"")
        rewrite.commit()
        storage.discarded_block_ids.difference_update(discarded_ids)
    while len(stale := storage.snapshot.series_index.list_addresses(0, MAX_ADDRESS, _SERIES_PER_SLICE, IS_STALE)):
        _rebuild_rows(storage, stale[stale < stale[0] + _ADDRESS_SPAN_PER_SLICE])
        yield


def read_last_y(storage: Storage, rows: IndexRows) -> None:
    """Set `last_y` in `rows` from blocks and chunks."""
    request = ReadRequest(rows["address"].copy(), MAX, MAX, before=1, skips_corrupt=True, trusts_last_y=False)
    for batch in read_batches(storage, None, request):
        found = (batch.offsets[1:] > batch.offsets[:-1]).nonzero()[0]
        rows["last_y"][batch.start_index + found] = batch.y[batch.offsets[found + 1] - 1]


def _rebuild_rows(storage: Storage, addresses: Ints) -> None:
    measured = storage.measure_series(storage.database, storage.snapshot.blocks, addresses.item(0), addresses.item(-1))
    measured = measured[np.isin(measured["address"], addresses)]
    read_last_y(storage, measured)

    def replace_rows(rows: IndexRows) -> None:
        indexes = addresses.searchsorted(measured["address"])
        measured["flags"] = rows["flags"][indexes] & ~IS_STALE
        rows["count"] = 0
        rows[indexes] = measured

    rewrite = Rewrite(storage)
    rewrite.update_rows(addresses, replace_rows)
    rewrite.commit()
