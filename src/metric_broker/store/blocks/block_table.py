"""The SQL for one Domain's blocks. A block never changes, and its id is never reused."""

from collections.abc import Sequence
from itertools import batched
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import make_array_type
from metric_broker.store.blocks.block_codec import Block
from metric_broker.store.database.interface import Row, Transaction, build_placeholders
from metric_broker.store.integrity.corrupt_ranges import Extent

META_COLUMNS = ("id", "sequence", "level", *Block._fields[:-1])
BLOCK_META = np.dtype([(name, "i8") for name in META_COLUMNS])
"""Of two blocks' points with one address and x, the greater `sequence` wins. `level` counts compactions."""
BlockMetas = Annotated[NDArray[np.void], make_array_type(BLOCK_META)]

_IDS_PER_STATEMENT = 1000


def get_extent(block: np.void) -> Extent:
    return Extent(*(int(block[name]) for name in Extent._fields))


def sort_by_sequence(blocks: BlockMetas) -> BlockMetas:
    """Return `blocks` oldest first; within a sequence in x order, so that a series' runs need no merge."""
    return blocks.take(np.lexsort((blocks["first_x"], blocks["sequence"])))


class BlockTable:
    def __init__(self, domain_id: int) -> None:
        self._domain_id = domain_id

    def list_blocks(self, source: Transaction) -> BlockMetas:
        sql = f"SELECT {', '.join(META_COLUMNS)} FROM blocks WHERE domain = ? ORDER BY id"
        return np.array(source.query(sql, self._domain_id), BLOCK_META)

    def _query_by_id(self, source: Transaction, statement: str, ids: Sequence[int]) -> list[Row]:
        rows = []
        for batch in batched(ids, _IDS_PER_STATEMENT, strict=False):
            sql = f"{statement} FROM blocks WHERE domain = ? AND id IN {build_placeholders(len(batch))}"
            rows += source.query(sql, self._domain_id, *batch)
        return rows

    def fetch_data(self, source: Transaction, blocks: BlockMetas) -> list[bytes] | None:
        """Return the blobs in the order of `blocks`, or None if one of them has been deleted.

        An empty blob is that of a corrupt block whose loss the operator has accepted.
        """
        ids = blocks["id"].tolist()
        blobs: dict[int, bytes] = dict(self._query_by_id(source, "SELECT id, data", ids))
        return [blobs[block_id] for block_id in ids] if len(blobs) == len(ids) else None

    def delete_blocks(self, transaction: Transaction, ids: Sequence[int]) -> None:
        self._query_by_id(transaction, "DELETE", ids)
