"""The only way to change sealed points: blocks, chunks and the index change in one transaction."""

import logging
from collections.abc import Callable, Iterator

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.errors import UnavailableError
from metric_broker.model.limits import MIB
from metric_broker.store.blocks import block_codec, chunk_codec
from metric_broker.store.blocks.block_codec import Block
from metric_broker.store.blocks.block_table import BLOCK_META, BlockMetas, get_extent
from metric_broker.store.blocks.chunk_codec import Chunk
from metric_broker.store.blocks.chunk_table import ChunkMeta
from metric_broker.store.blocks.series_index import IS_STALE, IndexRows, SeriesIndex
from metric_broker.store.blocks.storage import Snapshot, Storage
from metric_broker.store.database.interface import Transaction, insert_rows
from metric_broker.store.integrity import checksum
from metric_broker.store.integrity.corrupt_ranges import Extent
from metric_broker.store.points import DatedPoints, SeriesPoints

log = logging.getLogger(__name__)

Steps = Iterator[None]
"""Maintenance work that yields after each commit, so that Domains can take turns."""
RowUpdate = Callable[[IndexRows], None]

_SLICE_BYTES = MIB
_SLICE_ROWS = 500
_VERSION_SHIFT = 20
"""A block's id is the version that added it, shifted by this, plus its number in that commit."""


class Rewrite:
    """Collects changes. Commits stay small, so that journal commits get their turn in between."""

    def __init__(self, storage: Storage, *, smallest: bool = False) -> None:
        self.storage, self._smallest = storage, smallest
        self._clear()

    def _clear(self) -> None:
        self._added_blocks: list[tuple[int, int, Block]] = []
        self._removed_block_ids: list[int] = []
        self._added_chunks: list[Chunk] = []
        self._removed_chunks: list[ChunkMeta] = []
        self._quarantined: dict[Extent, bytes] = {}
        self._row_updates: list[tuple[Ints, RowUpdate]] = []
        self._byte_count = 0

    @property
    def is_full(self) -> bool:
        row_count = len(self._removed_block_ids) + len(self._added_chunks) + len(self._removed_chunks)
        return self._byte_count >= _SLICE_BYTES or row_count >= _SLICE_ROWS

    # The index

    def update_rows(self, addresses: Ints, update: RowUpdate) -> None:
        """At the commit, have `update` change the rows of the sorted `addresses`. Counts are maintained here."""
        self._row_updates.append((addresses, update))

    def set_flag(self, addresses: Ints, flag: int, is_set: bool = True) -> None:
        def update(rows: IndexRows) -> None:
            rows["flags"] = rows["flags"] | flag if is_set else rows["flags"] & ~flag

        self.update_rows(addresses, update)

    def _count_block_points(self, addresses: Ints, counts: Ints) -> None:
        def update(rows: IndexRows) -> None:
            rows["count"] += counts
            rows["block_count"] += counts

        self.update_rows(addresses, update)

    # Blocks

    def add_blocks(self, points: SeriesPoints, sequence: int, level: int) -> None:
        for block in block_codec.encode_blocks(points):
            self._added_blocks.append((sequence, level, block))
            self._byte_count += len(block.data)
        self._count_block_points(points.addresses.copy(), points.counts)

    def remove_blocks(self, blocks: BlockMetas, addresses: Ints, counts: Ints) -> None:
        """`counts` are the points that `blocks` have of each of `addresses`."""
        self._removed_block_ids += blocks["id"].tolist()
        self._count_block_points(addresses, -counts)

    def quarantine_if_corrupt(self, block: np.void, blob: bytes) -> bool:
        """Turn a corrupt block into a corrupt range, so that maintenance can go on. Return whether it was corrupt."""
        if checksum.has_valid_checksum(blob):
            return False
        extent = get_extent(block)
        if blob:
            log.error("%s", extent.build_corruption_error())
            self._quarantined[extent] = blob
        self._removed_block_ids.append(int(block["id"]))
        self.set_flag(self.storage.snapshot.series_index.list_addresses(*extent[:2]), IS_STALE)
        return True

    # Chunks

    def add_chunks(self, address: int, points: DatedPoints) -> None:
        for chunk in chunk_codec.encode_chunks(address, points, smallest=self._smallest):
            self._added_chunks.append(chunk)
            self._byte_count += len(chunk.data)

    def remove_chunk(self, chunk: ChunkMeta) -> None:
        self._removed_chunks.append(chunk)

    def extract_chunk(self, chunk: ChunkMeta) -> list[DatedPoints]:
        """Remove a chunk, and return its points. A corrupt one becomes a corrupt range, and returns none."""
        self.remove_chunk(chunk)
        stored = self.storage.chunk_table.fetch_chunk(self.storage.database, chunk)
        if stored.is_intact:
            return [chunk_codec.decode_chunk(stored)]
        log.error("%s", chunk.extent.build_corruption_error())
        self._quarantined[chunk.extent] = stored.data
        self.set_flag(np.array([chunk.address]), IS_STALE)
        return []

    # Committing

    def commit(self) -> None:
        """Call where the changes so far leave every series complete."""
        storage = self.storage
        if not (self._row_updates or self._added_chunks or self._removed_chunks):
            return
        if storage.is_interrupted:
            raise UnavailableError("The server is stopping")
        old = storage.snapshot
        version = old.version + 1
        # The pages also store the version, so at least one is written.
        pages = old.series_index.build_changed_pages(self._build_rows(old.series_index)) or {
            0: old.series_index.pages[0]
        }
        page_blobs = {start: page.encode() for start, page in pages.items()}
        block_rows = [
            (version << _VERSION_SHIFT | number, sequence, level, *block)
            for number, (sequence, level, block) in enumerate(self._added_blocks)
        ]
        kept = old.blocks.take(np.isin(old.blocks["id"], self._removed_block_ids, invert=True).nonzero()[0])
        added = np.array([row[:-1] for row in block_rows], BLOCK_META)
        blocks = np.concatenate((kept.view(np.int64), added.view(np.int64))).view(BLOCK_META)
        snapshot = Snapshot(version, SeriesIndex(old.series_index.pages | pages), blocks)
        with storage.commit_lock:
            with storage.database.write() as transaction:
                storage.block_table.delete_blocks(transaction, self._removed_block_ids)
                storage.chunk_table.delete_chunks(transaction, self._removed_chunks)
                insert_rows(transaction, "blocks", [(storage.domain_id, *row) for row in block_rows])
                insert_rows(transaction, "chunks", [(storage.domain_id, *chunk) for chunk in self._added_chunks])
                storage.corrupt_ranges.insert(transaction, self._quarantined)
                store_pages(transaction, storage.domain_id, version, page_blobs)
            # Nothing that can fail may come between the commit and these, or a retry would use an old snapshot.
            storage.corrupt_ranges.add_stored(self._quarantined)
            storage.snapshot = snapshot
        self._clear()

    def _build_rows(self, index: SeriesIndex) -> IndexRows:
        chunks = [(chunk.address, chunk.point_count, chunk.last_x) for chunk in self._added_chunks]
        chunks += [(chunk.address, -chunk.point_count, chunk.last_x) for chunk in self._removed_chunks]
        chunk_addresses, counts, last_x = np.array(chunks, np.int64).reshape(-1, 3).T
        addresses = np.concatenate([chunk_addresses, *(addresses for addresses, _ in self._row_updates)])
        addresses.sort(kind="stable")
        addresses = addresses[np.diff(addresses, prepend=-1) > 0]
        rows = index.get_rows(addresses)
        np.add.at(rows["count"], addresses.searchsorted(chunk_addresses), counts)
        np.maximum.at(rows["chunk_last_x"], addresses.searchsorted(chunk_addresses), last_x)
        for updated, update in self._row_updates:
            if len(updated) == len(addresses):
                update(rows)
            else:
                indexes = addresses.searchsorted(updated)
                update(part := rows.take(indexes))
                rows.put(indexes, part)
        return rows


def store_pages(transaction: Transaction, domain_id: int, version: int, blobs: dict[int, bytes]) -> None:
    on_conflict = "ON CONFLICT (domain, first_address) DO UPDATE SET version = excluded.version, data = excluded.data"
    insert_rows(
        transaction, "series_pages", [(domain_id, start, version, blobs[start]) for start in blobs], on_conflict
    )
