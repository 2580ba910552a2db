"""Splits a read into batches of bounded size. Each batch is planned and read on its own, from a fresh snapshot."""

from collections.abc import Callable, Iterator

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.batch import PointBatch, ReadRequest
from metric_broker.store.blocks import block_codec, chunk_codec
from metric_broker.store.blocks.series_index import IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.head.head_block import HeadView
from metric_broker.store.scan.batch_scan import BatchScan
from metric_broker.store.scan.limits import SnapshotOutdatedError, TooLargeError
from metric_broker.store.scan.point_lookup import find_point

HeadSource = Callable[[Ints], list[HeadView]]
"""Returns a snapshot of these addresses in each head block that has any of them, oldest first."""

BATCH_POINTS = 1 << 18
BATCH_SERIES = 8192
_MIN_BATCH_POINTS = 1024
_MAX_UNSPLIT_FACTOR = 4
"""A page of one series is read as one batch up to this many times BATCH_POINTS, which saves concatenating it."""
_HEAD_SEARCH_COST = 512
"""What searching a series' segments in the head counts as. It keeps a batch's three passes over them in the cache."""
_NO_EDGES = np.zeros(0, np.int64)


def read_batches(
    storage: Storage,
    head_source: HeadSource | None,
    request: ReadRequest,
    limit: int | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> Iterator[PointBatch]:
    """Without a `head_source`, only sealed points are read."""
    budget = min(max(limit or MAX, _MIN_BATCH_POINTS), BATCH_POINTS)
    if limit and len(request.addresses) == 1 and limit <= _MAX_UNSPLIT_FACTOR * BATCH_POINTS:
        budget = max(budget, limit)
    start_index, rest_of_series, window_size = 0, None, BATCH_SERIES
    while start_index < len(request.addresses):
        check_cancelled()
        window = request.addresses[start_index : start_index + window_size]
        remaining = rest_of_series or request._replace(addresses=window)
        batch = _read_batch(storage, head_source, remaining, budget)
        is_partial = batch.first_x > remaining.first_x or batch.last_x < remaining.last_x
        yield batch._replace(start_index=start_index, is_partial=is_partial)
        if not is_partial:
            start_index, rest_of_series = start_index + len(batch.addresses), None
        elif request.descending:
            rest_of_series = remaining._replace(addresses=window[:1], last_x=batch.first_x - 1)
        else:
            rest_of_series = remaining._replace(addresses=window[:1], first_x=batch.last_x + 1, before=0)
        budget = min(2 * budget, BATCH_POINTS)
        # Every series of a window is looked up and estimated, also those that the batch then leaves to the next.
        window_size = min(2 * len(batch.addresses) + 16, BATCH_SERIES)


def _read_batch(storage: Storage, head_source: HeadSource | None, request: ReadRequest, budget: int) -> PointBatch:
    while True:
        # The head comes first, so a seal in between can only show a point twice, and never hide one.
        heads = head_source(request.addresses) if head_source else []
        snapshot = storage.snapshot
        rows = snapshot.series_index.get_rows(request.addresses)
        if len(rows) > 1:
            count = max(int(estimate_costs(request, rows, heads).cumsum().searchsorted(budget, "right")), 1)
            request, rows = request._replace(addresses=request.addresses[:count]), rows[:count]
            heads = [head.slice_series(0, count) for head in heads]
        try:
            scan_arguments = storage, snapshot.blocks, rows, heads, request
            return find_point(*scan_arguments) or BatchScan(*scan_arguments, budget).read()
        except TooLargeError as error:
            request = error.smaller_request
        except SnapshotOutdatedError:
            storage.reload(snapshot)


def estimate_costs(request: ReadRequest, rows: IndexRows, heads: list[HeadView]) -> Floats:
    """Return about how many points must be decoded for each series, if they are evenly spaced."""

    def estimate_share(first_x: Ints, last_x: Ints) -> Floats:
        covered = np.minimum(last_x, request.last_x) + 1.0 - np.maximum(first_x, request.first_x)
        shares: Floats = np.maximum(covered, 0) / (np.abs(last_x - first_x.astype(np.float64)) + 1)
        return shares

    share, block_counts = estimate_share(rows["first_x"], rows["last_x"]), rows["block_count"]
    costs: Floats = np.minimum(block_counts * share + block_codec.RUN_POINTS, block_counts)
    if (chunk_counts := rows["count"] - block_counts).any():
        chunk_costs = chunk_counts * share
        if request.edges is not None:
            page_points = chunk_codec.PAGE_POINTS
            chunk_costs = np.minimum(chunk_costs, len(request.edges) * page_points + chunk_costs * 16 / page_points)
        costs += np.minimum(chunk_costs + chunk_codec.PAGE_POINTS, chunk_counts)
    for head in heads:
        counts, shares = head.rows["count"], estimate_share(head.rows["first_x"], head.rows["last_x"])
        costs += np.maximum(counts * shares, np.minimum(counts, _HEAD_SEARCH_COST))
    return costs


def count_points(storage: Storage, head_source: HeadSource | None, request: ReadRequest) -> Ints:
    """Return each series' exact count of points in the requested range."""
    counts = np.zeros(len(request.addresses), np.int64)
    for batch in read_batches(storage, head_source, request._replace(edges=_NO_EDGES)):
        summarized = np.append(0, batch.summaries["count"].cumsum())[batch.summary_offsets]
        counts[batch.start_index :][: len(batch.addresses)] += np.diff(batch.offsets + summarized)
    return counts


def clamp_range(first_x: int, last_x: int) -> tuple[int, int]:
    """Return a range that kernels can represent. An empty one has a `last_x` just below its `first_x`."""
    first_x = min(max(first_x, MIN), MAX)
    return first_x, min(max(last_x, first_x - 1, MIN), MAX)
