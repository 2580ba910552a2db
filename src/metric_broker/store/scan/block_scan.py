"""Finds and decodes the runs that one batch needs from blocks."""

import numpy as np

from metric_broker.kernels.decorators import Bytes, Ints, kernel
from metric_broker.store.batch import ReadRequest
from metric_broker.store.blocks import block_codec
from metric_broker.store.blocks.block_codec import RUN, Runs
from metric_broker.store.blocks.block_table import BlockMetas, get_extent, sort_by_sequence
from metric_broker.store.blocks.series_index import IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.database.interface import Transaction
from metric_broker.store.integrity import checksum
from metric_broker.store.integrity.corrupt_ranges import Extent
from metric_broker.store.merge_buffer import MergeBuffer
from metric_broker.store.scan.limits import SnapshotOutdatedError, TooLargeError, check_series_size, limit_series
from metric_broker.store.search_bounds import SearchBounds, bisect_left, find_intersecting, record_points

MAX_BLOCKS = 1024
"""Bounds the blobs in memory for a batch of several series."""


class BlockScan:
    def __init__(self, storage: Storage, blocks: BlockMetas, rows: IndexRows, bounds: SearchBounds) -> None:
        self._storage, self._blocks, self._rows, self._bounds = storage, blocks, rows, bounds
        self._is_loaded = np.zeros(len(blocks), np.int64)
        self._loads: list[tuple[Bytes, Runs, Ints]] = []
        self._loaded_count = 0
        self.corrupt_extents: list[Extent] = []
        self.runs: Runs = np.zeros(0, RUN)

    def _find_needed(self, request: ReadRequest) -> Ints:
        indexes = np.empty(len(self._blocks), np.int64)
        return indexes[
            : _find_blocks(self._blocks, self._is_loaded, request.addresses, self._rows, self._bounds, indexes)
        ]

    def load_range(self, source: Transaction, request: ReadRequest, budget: int) -> None:
        """Load the blocks that intersect the requested range."""
        indexes = self._find_needed(request)
        blocks = self._blocks.take(indexes)
        if request.before or request.after:
            in_range = (blocks["last_x"] >= request.first_x) & (blocks["first_x"] <= request.last_x)
            indexes, blocks = indexes[in_range], blocks[in_range]
        if len(request.addresses) == 1 and len(blocks) * block_codec.BLOCK_POINTS > 2 * budget:
            own = blocks[blocks["first_address"] == blocks["last_address"]]
            if own["point_count"].sum() > 2 * budget:
                check_series_size(request, own["first_x"], own["last_x"], own["point_count"], budget)
        self._load(source, request, indexes)

    def load_neighbors(self, source: Transaction, request: ReadRequest) -> None:
        """Load blocks outside the range, nearest first, until no other can have a nearer neighbor."""
        while len(indexes := self._find_needed(request)):
            blocks = self._blocks.take(indexes)
            below = request.first_x - blocks["last_x"].astype(np.float64)
            distances = np.maximum(below, blocks["first_x"].astype(np.float64) - request.last_x)
            self._load(source, request, indexes[distances.argsort()[: max(self._loaded_count, 2)]])

    def _load(self, source: Transaction, request: ReadRequest, indexes: Ints) -> None:
        if not len(indexes):
            return
        self._loaded_count += len(indexes)
        if self._loaded_count > MAX_BLOCKS and len(request.addresses) > 1:
            raise TooLargeError(limit_series(request, len(request.addresses) * MAX_BLOCKS // (2 * self._loaded_count)))
        self._is_loaded[indexes] = 1
        blocks = sort_by_sequence(self._blocks.take(indexes))
        ids = blocks["id"].tolist()
        blobs_by_id = self._storage.block_cache.find_blobs(ids)
        if len(blobs_by_id) < len(ids):
            blobs_by_id |= self._fetch_intact_blobs(
                source, blocks[[block_id not in blobs_by_id for block_id in ids]], request
            )
        if len(blobs_by_id) < len(ids):
            blocks = blocks[[block_id in blobs_by_id for block_id in ids]]
        blobs = list(map(blobs_by_id.__getitem__, blocks["id"].tolist()))
        data, runs, run_counts = block_codec.find_runs(blobs, request.addresses, self._bounds)
        self._loads.append((data, runs, blocks["sequence"].repeat(run_counts)))
        if request.before or request.after:
            series = runs["series"].copy()
            for column in ("first_x", "last_x"):
                record_points(self._bounds, series, runs[column].copy(), *request.neighbor_search)

    def _fetch_intact_blobs(self, source: Transaction, blocks: BlockMetas, request: ReadRequest) -> dict[int, bytes]:
        """Return blobs by id, and record the blocks that are corrupt."""
        if (blobs := self._storage.block_table.fetch_data(source, blocks)) is None:
            raise SnapshotOutdatedError
        blobs_by_id = dict(zip(blocks["id"].tolist(), blobs, strict=True))
        if not checksum.are_all_valid(blobs):
            for block, blob in zip(blocks, blobs, strict=True):
                if not blob:
                    self._storage.discarded_block_ids.add(int(block["id"]))
                elif not checksum.has_valid_checksum(blob):
                    self.corrupt_extents.append(get_extent(block))
            blobs_by_id = {
                block_id: blob for block_id, blob in blobs_by_id.items() if checksum.has_valid_checksum(blob)
            }
        if not request.skips_corrupt:  # Maintenance and counting would evict what queries need.
            self._storage.block_cache.add_blobs(blobs_by_id)
        return blobs_by_id

    def select_runs(self, request: ReadRequest) -> Ints | int:
        """Keep the runs within the final bounds, and return each series' count of points in them."""
        if not self._loads:
            return 0
        self._data, runs, _ = self._loads[0]
        if len(self._loads) > 1:
            offset = 0
            for data, runs, _ in self._loads:
                runs["offset"] += offset
                offset += len(data)
            self._data = np.concatenate([data for data, _, _ in self._loads])
            runs = np.concatenate([runs.view(np.int64) for _, runs, _ in self._loads]).view(RUN)
            sequences = np.concatenate([sequences for _, _, sequences in self._loads])
            runs = runs.take(np.lexsort((runs["first_x"], sequences)))
        if request.before or request.after:
            is_needed = find_intersecting(self._bounds, runs["series"], runs["first_x"], runs["last_x"])
            runs = runs.take(is_needed.nonzero()[0])
        self.runs = runs
        return block_codec.count_by_series(runs["series"], runs["count"], len(request.addresses))

    def decode_runs(self, request: ReadRequest, buffer: MergeBuffer) -> None:
        if len(self.runs):
            block_codec.decode_runs(self._data, self.runs, request.addresses, buffer, days_as_y=request.days_as_y)


@kernel
def _find_blocks(
    blocks: BlockMetas, is_loaded: Ints, addresses: Ints, rows: IndexRows, bounds: SearchBounds, indexes: Ints
) -> int:
    """List the blocks that are not loaded, and may have points of a requested series within its bounds."""
    count = 0
    for index in range(len(blocks)):
        block = blocks[index]
        if is_loaded[index] or block["last_address"] < addresses[0] or block["first_address"] > addresses[-1]:
            continue
        series = bisect_left(addresses, block["first_address"], 0, len(addresses))
        while series < len(addresses) and addresses[series] <= block["last_address"]:
            low = max(bounds[series, 0], rows[series]["first_x"], block["first_x"])
            if rows[series]["block_count"] and low <= min(~bounds[series, 1], rows[series]["last_x"], block["last_x"]):
                indexes[count], count = index, count + 1
                break
            series += 1
    return count
