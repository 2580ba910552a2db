"""Reads one batch. From oldest to newest its sources are chunks, blocks by sequence, and head blocks."""

from contextlib import nullcontext

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.batch import PointBatch, ReadRequest
from metric_broker.store.blocks import chunk_codec
from metric_broker.store.blocks.block_table import BlockMetas
from metric_broker.store.blocks.series_index import IS_STALE, IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.database.interface import Row, Transaction
from metric_broker.store.head.head_block import HeadView
from metric_broker.store.merge_buffer import MergeBuffer
from metric_broker.store.scan.block_scan import BlockScan
from metric_broker.store.scan.chunk_scan import ChunkScan, fetch_chunk_rows
from metric_broker.store.scan.limits import TooLargeError, check_series_size, limit_series
from metric_broker.store.search_bounds import create_bounds, record_points
from metric_broker.store.summary import SUMMARY

_NO_SUMMARIES = np.zeros(0, SUMMARY)
_HEAD_SAMPLES_PER_BUDGET = 64
_DECODED_SHARE_OF_MANY_SERIES = 0.25


class BatchScan:
    """`rows` and `heads` are aligned with the requested addresses. `rows` are overwritten."""

    def __init__(
        self,
        storage: Storage,
        blocks: BlockMetas,
        rows: IndexRows,
        heads: list[HeadView],
        request: ReadRequest,
        budget: int,
    ) -> None:
        self._storage, self._blocks, self._rows, self._heads = storage, blocks, rows, heads
        self._request, self._budget = request, budget
        self._indexed: Ints | None = None
        """The series whose only sealed point of interest is their last, which the index has."""
        self._chunk_scan: ChunkScan | None = None

    def read(self) -> PointBatch:
        """Raises `TooLargeError` or `SnapshotOutdatedError` to be run again, and `CorruptionError`."""
        request, rows = self._request, self._rows
        if request.before == 1 and request.trusts_last_y:
            is_indexed = (rows["last_x"] < request.first_x) & (rows["count"] > 0) & (rows["flags"] & IS_STALE == 0)
            self._indexed = is_indexed.nonzero()[0]
            rows["block_count"][self._indexed], rows["chunk_last_x"][self._indexed] = 0, MIN
        has_chunks = rows["chunk_last_x"].max() > MIN
        # Blocks never change, so only chunks need one snapshot of the database across statements.
        database = self._storage.database
        with database.read() if has_chunks else nullcontext(database) as source:
            self._plan(source, has_chunks)
            return self._decode(source)

    def _fetch_chunk_rows(self, source: Transaction, lower_bounds: Ints | int) -> list[Row]:
        last_x = self._rows["chunk_last_x"]
        addresses = self._request.addresses[(last_x > MIN) & (last_x >= lower_bounds)]
        if not len(addresses):
            return []
        share = self._estimate_decoded_share()
        rows, self._request = fetch_chunk_rows(self._storage, source, self._request, addresses, self._budget, share)
        return rows

    def _estimate_decoded_share(self) -> float:
        """Return the share of pages in the range that an edge cuts, if the points are evenly spaced."""
        request = self._request
        if request.edges is None or len(self._rows) > 1:
            return 1.0 if request.edges is None else _DECODED_SHARE_OF_MANY_SERIES
        count, first_x, last_x = (int(self._rows[0][name]) for name in ("count", "first_x", "last_x"))
        low, high = max(first_x, request.first_x), min(last_x, request.last_x)
        page_count = count * max(high - low, 0) / (abs(last_x - first_x) + 1) / chunk_codec.PAGE_POINTS
        edge_count = max(int(request.edges.searchsorted(high, "right") - request.edges.searchsorted(low)), 0)
        return min(edge_count * (3 if request.edge_neighbors else 1) / max(page_count, 1), 1.0)

    def _plan(self, source: Transaction, has_chunks: bool) -> None:
        # One series' chunks come first, as they may cut the range. Those of several come later, as newer neighbors
        # may make them unnecessary.
        is_single, chunk_rows = len(self._rows) == 1, []
        if has_chunks and is_single:
            chunk_rows = self._fetch_chunk_rows(source, MIN if self._request.before else self._request.first_x)
        request = self._request
        self._bounds = bounds = create_bounds(len(self._rows), *request.neighbor_search)
        has_neighbors = request.before or request.after
        if self._indexed is not None and len(self._indexed):
            record_points(bounds, self._indexed, self._rows["last_x"][self._indexed], *request.neighbor_search)
        for head in self._heads if has_neighbors else ():
            head.tighten_bounds(bounds, *request.neighbor_search)
        self._block_scan = BlockScan(self._storage, self._blocks, self._rows, bounds)
        self._block_scan.load_range(source, request, self._budget)
        if has_chunks and not is_single:
            chunk_rows = self._fetch_chunk_rows(source, bounds[:, 0])
        if chunk_rows:
            self._chunk_scan = ChunkScan(self._storage, chunk_rows, request, bounds)
        if has_neighbors:
            self._block_scan.load_neighbors(source, request)

    def _decode(self, source: Transaction) -> PointBatch:
        request, chunk_scan = self._request, self._chunk_scan
        counts = np.zeros(len(self._rows), np.int64)
        counts += self._block_scan.select_runs(request)
        for head in self._heads:
            counts += head.count_points(self._bounds)
        chunk_counts = chunk_scan.select_pages() if chunk_scan else 0
        self._check_size(counts + chunk_counts)
        offsets, x, y = self._merge_newer_points(counts)
        summary_offsets, summaries = np.zeros(len(offsets), np.int64), _NO_SUMMARIES
        if chunk_scan:
            if len(x) and request.edges is not None:
                chunk_counts = chunk_scan.add_overlapped_pages(offsets, x)
                self._check_size(counts + chunk_counts)
            buffer = chunk_scan.decode_pages(source, offsets[1:] - offsets[:-1] + chunk_counts)
            buffer.append(offsets, x, y)
            offsets, x, y = buffer.merge(*request.neighbor_search)
            summary_offsets, summaries = chunk_scan.get_summaries()
        if not request.skips_corrupt:
            self._check_corruption(offsets, x)
        return PointBatch(
            request.addresses.copy(),
            0,
            offsets,
            x,
            y,
            summary_offsets,
            summaries,
            request.first_x,
            request.last_x,
            False,
        )

    def _merge_newer_points(self, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """Merge all sources but chunks."""
        request, indexed = self._request, self._indexed
        if indexed is not None and len(indexed):
            counts[indexed] += 1
            buffer = MergeBuffer(counts)
            slots = buffer.cursors[indexed]
            buffer.x[slots], buffer.y[slots] = self._rows["last_x"][indexed], self._rows["last_y"][indexed]
            buffer.cursors[indexed] += 1
        else:
            buffer = MergeBuffer(counts)
        self._block_scan.decode_runs(request, buffer)
        for head in self._heads:
            head.copy_points(self._bounds, buffer, days_as_y=request.days_as_y)
        return buffer.merge(*request.neighbor_search)

    def _check_size(self, counts: Ints) -> None:
        request, budget = self._request, self._budget
        if counts.sum() <= 2 * budget:
            return
        if len(counts) > 1:
            raise TooLargeError(limit_series(request, int(counts.cumsum().searchsorted(budget, "right"))))
        spans = [self._block_scan.runs]
        if self._chunk_scan:
            spans.append(self._chunk_scan.pages[self._chunk_scan.is_decoded])
        parts = [(span["first_x"], span["last_x"], span["count"]) for span in spans]
        stride = budget // _HEAD_SAMPLES_PER_BUDGET + 2
        for head in self._heads:
            sample = MergeBuffer(head.rows["count"] // stride)
            head.copy_points(self._bounds, sample, stride)
            x = sample.x[: sample.cursors[0]]
            parts.append((x, x, np.full(len(x), stride)))
        first_x, last_x, span_counts = map(np.concatenate, zip(*parts, strict=True))
        check_series_size(request, first_x, last_x, span_counts, budget)

    def _check_corruption(self, offsets: Ints, x: Ints) -> None:
        """Raise if a corrupt range touches the requested one, or may have a nearer neighbor than those found."""
        request, chunk_extents = self._request, self._chunk_scan.corrupt_extents if self._chunk_scan else []
        for extent in (*self._storage.corrupt_ranges.list_extents(), *self._block_scan.corrupt_extents, *chunk_extents):
            for series in extent.covers(request.addresses).nonzero()[0].tolist():
                series_x, low, high = x[offsets[series] : offsets[series + 1]], request.first_x, request.last_x
                if request.before:
                    low = series_x[0] if series_x.searchsorted(low) == request.before else MIN
                if request.after:
                    high = (
                        series_x[-1] if len(series_x) - series_x.searchsorted(high, "right") == request.after else MAX
                    )
                if max(low, extent.first_x) <= min(high, extent.last_x):
                    raise extent.build_corruption_error(is_purgeable=extent in chunk_extents)
