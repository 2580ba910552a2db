"""Finds the pages that one batch needs from chunks, and decodes those whose summaries do not suffice."""

from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, kernel
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.batch import ReadRequest
from metric_broker.store.blocks import chunk_codec
from metric_broker.store.blocks.block_codec import count_by_series
from metric_broker.store.blocks.chunk_table import ChunkMeta
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.database.interface import Row, Transaction
from metric_broker.store.integrity import checksum
from metric_broker.store.integrity.corrupt_ranges import Extent
from metric_broker.store.merge_buffer import MergeBuffer
from metric_broker.store.scan.limits import TooLargeError, limit_series, truncate_range
from metric_broker.store.search_bounds import SearchBounds, bisect_left, find_intersecting, record_points
from metric_broker.store.summary import SUMMARY, Summaries

_MAX_SUMMARIZED_FACTOR = 64
"""A batch covers up to this many times its budget where summaries can stand for most pages."""
_MIN_SHARE_TO_PREFETCH = 1 / 12
"""From this share of decoded pages on, most chunks have one, so fetching data with summaries saves a second look-up."""
_SUMMARY_COLUMN, _DATA_COLUMN = len(ChunkMeta._fields), len(ChunkMeta._fields) + 1


def fetch_chunk_rows(
    storage: Storage, source: Transaction, request: ReadRequest, addresses: Ints, budget: int, decoded_share: float
) -> tuple[list[Row], ReadRequest]:
    """Return the rows for `ChunkScan`, and the request, whose range is cut if one series has too many chunks.

    `decoded_share` estimates the share of pages that will be decoded.
    """
    budget = int(budget / max(decoded_share, 1 / _MAX_SUMMARIZED_FACTOR))
    neighbors = (request.before, request.after)
    limit = -(-budget // chunk_codec.MAX_POINTS) + len(addresses) * (sum(neighbors) + 1)
    if len(request.addresses) > 1:
        limit *= 4
    with_data = len(request.addresses) == 1 and decoded_share >= _MIN_SHARE_TO_PREFETCH
    rows = storage.chunk_table.fetch_summaries(
        source, addresses.tolist(), request.first_x, request.last_x, neighbors, limit, request.descending, with_data
    )
    if len(rows) == limit:
        if len(request.addresses) > 1:
            raise TooLargeError(limit_series(request, len(request.addresses) // 2))
        # Another chunk that is no neighbor follows the last one kept, so the cut lies inside the range.
        rows = rows[: limit - request.after - 1]
        request = truncate_range(request, rows[-1][1 if request.descending else 2])
    return sorted(rows, key=itemgetter(0, 2)), request


class ChunkScan:
    def __init__(self, storage: Storage, rows: list[Row], request: ReadRequest, bounds: SearchBounds) -> None:
        self._storage, self._request, self._bounds = storage, request, bounds
        self._rows, blobs = rows, list(map(itemgetter(_SUMMARY_COLUMN), rows))
        self.corrupt_extents: list[Extent] = []
        if not checksum.are_all_valid(blobs):
            self._rows = [row for row in rows if checksum.has_valid_checksum(row[_SUMMARY_COLUMN])]
            self.corrupt_extents = [ChunkMeta(*row[:_SUMMARY_COLUMN]).extent for row in rows if row not in self._rows]
            blobs = [row[_SUMMARY_COLUMN] for row in self._rows]
        self.pages = chunk_codec.decode_summaries(blobs)
        page_counts = np.fromiter(map(len, blobs), np.int64, len(blobs)) // SUMMARY.itemsize
        self._first_pages = page_counts.cumsum() - page_counts
        self._page_rows = np.arange(len(self._rows)).repeat(page_counts)
        addresses = np.fromiter(map(itemgetter(0), self._rows), np.int64, len(blobs))
        self._series = request.addresses.searchsorted(addresses).repeat(page_counts)
        self._first_x, self._last_x = self.pages["first_x"].copy(), self.pages["last_x"].copy()
        if request.before or request.after:
            for x in (self._first_x, self._last_x):
                record_points(bounds, self._series, x, *request.neighbor_search)

    def select_pages(self) -> Ints:
        """Choose the pages within the final bounds, and return each series' count of points to decode so far."""
        request, first_x, last_x = self._request, self._first_x, self._last_x
        self._is_needed = self.is_decoded = find_intersecting(self._bounds, self._series, first_x, last_x)
        if request.edges is not None:
            is_cut = (first_x < request.first_x) | (last_x > request.last_x)
            if request.edge_neighbors:
                first_x, last_x = self._widen_by_two_points()
            is_cut |= request.edges.searchsorted(first_x, "right") < request.edges.searchsorted(last_x, "right")
            self.is_decoded = self._is_needed & is_cut
        return self._count_decoded_points()

    def _widen_by_two_points(self) -> tuple[Ints, Ints]:
        """Return, for each page, an x range that includes at least two more points on each side."""
        is_same_series, has_two = self._series[1:] == self._series[:-1], self.pages["count"] >= 2
        first_x = np.append(MIN, np.where(is_same_series & has_two[:-1], self._first_x[:-1], MIN))
        last_x = np.append(np.where(is_same_series & has_two[1:], self._last_x[1:], MAX), MAX)
        return first_x[: len(self.pages)], last_x[: len(self.pages)]

    def _count_decoded_points(self) -> Ints:
        return count_by_series(self._series, self.pages["count"] * self.is_decoded, len(self._request.addresses))

    def add_overlapped_pages(self, newer_offsets: Ints, newer_x: Ints) -> Ints:
        """Choose the pages that newer points overlap too, and return each series' count of points to decode."""
        is_overlapped = find_overlapped_pages(self._series, self._first_x, self._last_x, newer_offsets, newer_x)
        self.is_decoded = self.is_decoded | (self._is_needed & is_overlapped)
        return self._count_decoded_points()

    def decode_pages(self, source: Transaction, capacities: Ints) -> MergeBuffer:
        """Return a buffer of `capacities` with the chosen pages."""
        buffer, indexes = MergeBuffer(capacities), self.is_decoded.nonzero()[0]
        row_indexes = self._page_rows[indexes]
        blobs = self._fetch_intact_blobs(source, list(dict.fromkeys(row_indexes.tolist())))
        if self.corrupt_extents:
            indexes = indexes[np.isin(row_indexes, list(blobs))]
            row_indexes = self._page_rows[indexes]
        series, numbers = self._series[indexes], indexes - self._first_pages[row_indexes]
        counts, cursors = self.pages["count"][indexes].tolist(), buffer.cursors.tolist()
        pages = zip(
            series.tolist(),
            self._request.addresses[series].tolist(),
            map(blobs.__getitem__, row_indexes.tolist()),
            numbers.tolist(),
            counts,
            self._first_x[indexes].tolist(),
            self._find_last_needed_x(indexes).tolist(),
            strict=True,
        )
        chunk_codec.decode_pages(pages, buffer.x, buffer.y, cursors)
        if self._request.days_as_y:
            starts, days_row_index = buffer.cursors.tolist(), -1
            columns = series.tolist(), row_indexes.tolist(), numbers.tolist(), counts
            for index, row_index, number, count in zip(*columns, strict=True):
                if row_index != days_row_index:
                    chunk, days_row_index = ChunkMeta(*self._rows[row_index][:_SUMMARY_COLUMN]), row_index
                    days = chunk_codec.decode_days(blobs[row_index], chunk.first_day, chunk.point_count)
                buffer.y[starts[index] :][:count] = days[number * chunk_codec.PAGE_POINTS :][:count]
                starts[index] += count
        buffer.cursors[:] = cursors
        return buffer

    def _fetch_intact_blobs(self, source: Transaction, row_indexes: list[int]) -> dict[int, bytes]:
        """Return data blobs by row index, and record the chunks that are corrupt."""
        rows = list(map(self._rows.__getitem__, row_indexes))
        if rows and rows[0][_DATA_COLUMN] is not None:
            blobs = list(map(itemgetter(_DATA_COLUMN), rows))
        else:
            fetched = self._storage.chunk_table.fetch_data(source, rows)
            blobs = [fetched.get((row[0], row[2]), b"") for row in rows]
        blobs_by_row = dict(zip(row_indexes, blobs, strict=True))
        if not checksum.are_all_valid(blobs):
            for row_index, row in zip(row_indexes, rows, strict=True):
                if not checksum.has_valid_checksum(blobs_by_row[row_index]):
                    self.corrupt_extents.append(ChunkMeta(*row[:_SUMMARY_COLUMN]).extent)
                    del blobs_by_row[row_index]
        return blobs_by_row

    def _find_last_needed_x(self, indexes: Ints) -> Ints:
        """Return, for each page of `indexes`, the last edge that may have one of its points as a neighbor, or `MAX`."""
        edges = self._request.edges
        if edges is None or not self._request.skips_between_edges:
            return np.full(len(indexes), MAX)
        edge_indexes = edges.searchsorted(self._widen_by_two_points()[1][indexes], "right")
        return edges[np.maximum(edge_indexes - 1, 0)]

    def get_summaries(self) -> tuple[Ints, Summaries]:
        """Return the offsets of each series, and the summaries of the pages that were needed but not decoded."""
        indexes = (self._is_needed & ~self.is_decoded).nonzero()[0]
        return self._series[indexes].searchsorted(np.arange(len(self._request.addresses) + 1)), self.pages.take(indexes)


def find_overlapped_pages(series: Ints, first_x: Ints, last_x: Ints, offsets: Ints, x: Ints) -> NDArray[np.bool_]:
    """Return which pages have a point of their series from `x` within their range."""
    flags = np.empty(len(series), np.int64)
    _mark_overlapped_pages(series, first_x, last_x, offsets, x, flags)
    return flags.astype(np.bool_)


@kernel
def _mark_overlapped_pages(series: Ints, first_x: Ints, last_x: Ints, offsets: Ints, x: Ints, flags: Ints) -> None:
    for page in range(len(series)):
        stop = offsets[series[page] + 1]
        index = bisect_left(x, first_x[page], offsets[series[page]], stop)
        flags[page] = index < stop and x[index] <= last_x[page]
