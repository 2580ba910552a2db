"""One Domain's sealed points: its blocks, its chunks, and the index over both.

A chunk's point is older than any block's point with the same address and x.
"""

import logging
import threading
from itertools import batched
from typing import NamedTuple

import numpy as np

from metric_broker.model.addresses import MAX_ADDRESS, format_address
from metric_broker.model.errors import UnavailableError
from metric_broker.store.blocks import block_codec
from metric_broker.store.blocks.block_cache import BlockCache
from metric_broker.store.blocks.block_table import BLOCK_META, BlockMetas, BlockTable
from metric_broker.store.blocks.chunk_table import ChunkTable
from metric_broker.store.blocks.series_index import (
    IS_STALE,
    MAY_HAVE_DUPLICATES,
    IndexRows,
    Page,
    SeriesIndex,
    create_rows,
)
from metric_broker.store.database.interface import Database, Transaction
from metric_broker.store.integrity import checksum
from metric_broker.store.integrity.corrupt_ranges import CorruptRanges

log = logging.getLogger(__name__)

_BLOCKS_PER_READ = 128


class Snapshot(NamedTuple):
    """The metadata as of one commit."""

    version: int
    """Counts the commits that changed sealed points."""
    series_index: SeriesIndex
    blocks: BlockMetas


class Storage:
    def __init__(self, database: Database, domain_id: int) -> None:
        self.database, self.domain_id = database, domain_id
        self.block_table, self.chunk_table = BlockTable(domain_id), ChunkTable(domain_id)
        self.block_cache = BlockCache()
        self.corrupt_ranges = CorruptRanges(database, domain_id)
        self.snapshot = Snapshot(-1, SeriesIndex({}), np.zeros(0, BLOCK_META))
        self.commit_lock = threading.RLock()
        """Held from the start of a commit until `snapshot` shows it."""
        self.is_interrupted = False
        """Makes every further commit fail, so that maintenance stops."""
        self.discarded_block_ids: set[int] = set()
        """Of corrupt blocks whose loss was accepted. Maintenance removes them from the index."""
        self.reload()

    def reload(self, outdated: Snapshot | None = None) -> None:
        """Load what has changed in the database. With `outdated`, do so only if that is still the snapshot."""
        with self.commit_lock:
            if outdated is not None and outdated is not self.snapshot:
                return
            with self.database.read() as transaction:
                snapshot = self._load_snapshot(transaction)
            # First, because the new snapshot may lack a block that has become a corrupt range.
            self.corrupt_ranges.reload()
            self.snapshot = snapshot
            self.discarded_block_ids = set(snapshot.blocks["id"][snapshot.blocks["point_count"] == 0].tolist())

    def _load_snapshot(self, source: Transaction) -> Snapshot:
        blocks, pages = self.block_table.list_blocks(source), dict(self.snapshot.series_index.pages)
        sql = "SELECT first_address, version, data FROM series_pages WHERE domain = ? AND version > ?"
        rows = source.query(sql, self.domain_id, self.snapshot.version)
        starts = [*sorted({*pages, *(row[0] for row in rows)}), MAX_ADDRESS + 1]
        for start, _, blob in rows:
            if checksum.has_valid_checksum(blob):
                pages[start] = Page.decode(blob)
                continue
            log.error("The series index page at %s is corrupt, and is rebuilt", format_address(start))
            rebuilt = self.measure_series(source, blocks, start, starts[starts.index(start) + 1] - 1)
            rebuilt["flags"] = IS_STALE | MAY_HAVE_DUPLICATES
            pages[start] = Page.from_rows(rebuilt)
        return Snapshot(max([0, self.snapshot.version, *(row[1] for row in rows)]), SeriesIndex(pages), blocks)

    def fetch_blocks(self, source: Transaction, blocks: BlockMetas) -> list[bytes]:
        """For maintenance, which alone deletes blocks."""
        if (blobs := self.block_table.fetch_data(source, blocks)) is None:
            self.reload()
            raise UnavailableError("Another node has changed the Domain's blocks")
        return blobs

    def measure_series(
        self, source: Transaction, blocks: BlockMetas, first_address: int, last_address: int
    ) -> IndexRows:
        """Compute the index rows of a range, but for `last_y` and `flags`, from chunks and intact blocks."""
        chunk_series = np.array(self.chunk_table.measure_series(source, first_address, last_address), np.int64)
        parts = [chunk_series.reshape(-1, 4).T]
        blocks = blocks[(blocks["last_address"] >= first_address) & (blocks["first_address"] <= last_address)]
        for indexes in batched(range(len(blocks)), _BLOCKS_PER_READ, strict=False):
            blobs = self.fetch_blocks(source, blocks.take(indexes))
            _, runs, addresses = block_codec.list_runs(list(filter(checksum.has_valid_checksum, blobs)))
            columns = np.array([addresses[runs["series"]], runs["count"], runs["first_x"], runs["last_x"]])
            parts.append(columns[:, (columns[0] >= first_address) & (columns[0] <= last_address)])
        rows = create_rows(np.unique(np.concatenate([part[0] for part in parts])))
        for number, (addresses, counts, first_x, last_x) in enumerate(parts):
            series = rows["address"].searchsorted(addresses)
            np.add.at(rows["count"], series, counts)
            np.minimum.at(rows["first_x"], series, first_x)
            np.maximum.at(rows["last_x"], series, last_x)
            if number:
                np.add.at(rows["block_count"], series, counts)
            else:
                rows["chunk_last_x"][series] = last_x
        return rows
