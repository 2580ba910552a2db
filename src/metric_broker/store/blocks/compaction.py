"""Runs compaction tasks: merges blocks, and moves long series into chunks."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import MAX_ADDRESS
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.blocks import block_codec, chunk_codec, seal
from metric_broker.store.blocks.chunk_table import ChunkMeta
from metric_broker.store.blocks.compaction_plan import CompactionTask, Window, plan_consolidation
from metric_broker.store.blocks.rewrite import Rewrite, Steps
from metric_broker.store.blocks.series_index import MAY_HAVE_DUPLICATES, IndexRows
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.points import DatedPoints, SeriesPoints, concatenate_points, sort_and_deduplicate, take_points

_MAX_REWRITE_RATIO = 4
"""Late points stay in blocks until they are this fraction of the chunks that merging them would rewrite."""
_MIN_REPACKED_POINTS = 256
_REPACKED_CHUNKS_PER_SLICE = 16
_CHUNK_ROW_BYTES = 48

ChunkSelector = Callable[[SeriesPoints, IndexRows], NDArray[np.bool_]]
"""Returns which of the merged series to move into chunks."""


def _select_long_series(points: SeriesPoints, rows: IndexRows) -> NDArray[np.bool_]:
    return points.counts >= seal.MIN_CHUNK_POINTS


def _select_smaller_as_chunks(points: SeriesPoints, rows: IndexRows) -> NDArray[np.bool_]:
    is_selected: NDArray[np.bool_] = _select_long_series(points, rows) | (rows["chunk_last_x"] > MIN)
    for index in (~is_selected & (points.counts >= _MIN_REPACKED_POINTS)).nonzero()[0].tolist():
        chunks = chunk_codec.encode_chunks(points.addresses.item(index), points.get_series(index))
        chunk_bytes = sum(len(chunk.summary) + len(chunk.data) + _CHUNK_ROW_BYTES for chunk in chunks)
        blocks = block_codec.encode_blocks(points.slice_series(index, index + 1))
        is_selected[index] = chunk_bytes < sum(len(block.data) for block in blocks)
    return is_selected


def run_task(storage: Storage, task: CompactionTask) -> Steps:
    if (blobs := _fetch_inputs(storage, task)) is not None:
        yield from _merge_inputs(storage, task, blobs, _select_long_series, is_forced=False)


def consolidate_series(storage: Storage, addresses: Ints, select_chunked: ChunkSelector = _select_long_series) -> Steps:
    """Remove every replaced point of the sorted `addresses`, by merging all their blocks and overlapped chunks."""
    index, first_x = 0, MIN
    while index < len(addresses):
        task = plan_consolidation(storage.snapshot.blocks, addresses.item(index), first_x, addresses.item(-1))
        if (blobs := _fetch_inputs(storage, task)) is None:
            continue
        if blobs:
            yield from _merge_inputs(storage, task, blobs, select_chunked, is_forced=True)
        if task.window.last_x < MAX:
            first_x = task.window.last_x + 1
        else:
            index, first_x = int(addresses.searchsorted(task.window.last_address, "right")), MIN
    flagged = addresses[storage.snapshot.series_index.get_rows(addresses)["flags"] & MAY_HAVE_DUPLICATES != 0]
    if len(flagged):
        rewrite = Rewrite(storage)
        rewrite.set_flag(flagged, MAY_HAVE_DUPLICATES, False)
        rewrite.commit()


def repack_storage(storage: Storage) -> Steps:
    """Merge all blocks, and rewrite each series into full, tightly compressed chunks where that saves space."""
    addresses = storage.snapshot.series_index.list_addresses(0, MAX_ADDRESS)
    yield from consolidate_series(storage, addresses, _select_smaller_as_chunks)
    rewrite = Rewrite(storage, smallest=True)
    for address in addresses[storage.snapshot.series_index.get_rows(addresses)["chunk_last_x"] > MIN].tolist():
        parts: list[DatedPoints] = []
        chunks = storage.chunk_table.list_overlapping(storage.database, address)
        for chunk in chunks:
            parts += rewrite.extract_chunk(chunk)
            point_count = sum(len(part.x) for part in parts)
            if parts and (chunk is chunks[-1] or point_count >= _REPACKED_CHUNKS_PER_SLICE * chunk_codec.MAX_POINTS):
                rewrite.add_chunks(address, concatenate_points(parts))
                parts = []
                if rewrite.is_full:
                    rewrite.commit()
    rewrite.commit()


def _fetch_inputs(storage: Storage, task: CompactionTask) -> list[bytes] | None:
    """Return the blobs, or None if corrupt ones were quarantined, which outdates the task."""
    rewrite, blobs = Rewrite(storage), storage.fetch_blocks(storage.database, task.inputs)
    if not sum(map(rewrite.quarantine_if_corrupt, task.inputs, blobs, strict=True)):
        return blobs
    rewrite.commit()
    return None


def _merge_inputs(
    storage: Storage, task: CompactionTask, blobs: list[bytes], select_chunked: ChunkSelector, *, is_forced: bool
) -> Steps:
    """With `is_forced`, the task has all sequences, and points that may replace a chunk's always merge into it."""
    points, stored_counts = block_codec.decode_blocks(blobs)
    input_addresses, rewrite = points.addresses, Rewrite(storage)
    points = _slice_window(points, task.window)
    rows = storage.snapshot.series_index.get_rows(points.addresses)
    has_duplicates = rows["flags"] & MAY_HAVE_DUPLICATES != 0
    overlaps_chunks = points.x[points.offsets[:-1]] <= rows["chunk_last_x"]
    is_chunked = select_chunked(points, rows) | (is_forced & overlaps_chunks & has_duplicates)

    for index in is_chunked.nonzero()[0].tolist():
        address, series = points.addresses.item(index), points.get_series(index)
        window = Window(address, address, series.x.item(0), series.x.item(-1))
        chunks = storage.chunk_table.list_overlapping(storage.database, *window[1:]) if overlaps_chunks[index] else []
        placements = _assign_to_chunks(series, chunks)
        if not is_forced:
            rewritten_count = sum(chunk.point_count for chunk, _ in placements if chunk)
            is_too_costly = rewritten_count > _MAX_REWRITE_RATIO * len(series.x)
            if is_too_costly or (has_duplicates[index] and _has_older_block(storage, task, window)):
                is_chunked[index] = False
                continue
        for chunk, part in placements:
            rewrite.add_chunks(address, sort_and_deduplicate([*(rewrite.extract_chunk(chunk) if chunk else ()), part]))
            if rewrite.is_full:
                # Until the inputs are removed, they repeat what has moved.
                rewrite.set_flag(points.addresses[: index + 1][is_chunked[: index + 1]], MAY_HAVE_DUPLICATES)
                rewrite.commit()
                yield

    rewrite.remove_blocks(task.inputs, input_addresses, stored_counts)
    rewrite.add_blocks(points.filter_series(~is_chunked), task.sequence, task.level)
    for block, blob in zip(task.inputs, blobs, strict=True):
        _write_remainder(rewrite, block, blob, task.window)
    is_complete = _find_complete_series(
        task.window, rows, stored_counts[input_addresses.searchsorted(points.addresses)]
    )
    is_unique = ~has_duplicates | (is_complete & (is_chunked | ~overlaps_chunks))
    rewrite.set_flag(points.addresses[is_unique & (has_duplicates | is_chunked)], MAY_HAVE_DUPLICATES, False)
    rewrite.commit()
    yield


def _find_complete_series(window: Window, rows: IndexRows, input_counts: Ints) -> NDArray[np.bool_]:
    """Return which series have all their blocks' points merged by the task."""
    is_complete: NDArray[np.bool_] = (input_counts == rows["block_count"]) & (window[2:] == (MIN, MAX))
    return is_complete


def _has_older_block(storage: Storage, task: CompactionTask, window: Window) -> bool:
    """Return whether a block outside the task may have points that these replace. It would win over a chunk."""
    blocks = storage.snapshot.blocks
    covers_address = (blocks["first_address"] <= window.first_address) & (blocks["last_address"] >= window.last_address)
    overlaps = (blocks["first_x"] <= window.last_x) & (blocks["last_x"] >= window.first_x)
    return bool((covers_address & overlaps & (blocks["sequence"] < task.inputs["sequence"][0])).any())


def _assign_to_chunks(points: DatedPoints, chunks: list[ChunkMeta]) -> list[tuple[ChunkMeta | None, DatedPoints]]:
    """Give each point to the last chunk that starts at or before it, or else to None."""
    cuts = [0, *points.x.searchsorted([chunk.first_x for chunk in chunks]).tolist(), len(points.x)]
    return [
        (chunk, take_points(points, slice(start, stop)))
        for chunk, start, stop in zip([None, *chunks], cuts, cuts[1:], strict=False)
        if stop > start
    ]


def _slice_window(points: SeriesPoints, window: Window) -> SeriesPoints:
    points = points.slice_series(*points.addresses.searchsorted((window.first_address, window.last_address + 1)))
    if window[2:] == (MIN, MAX):
        return points
    return points.filter_points((points.x >= window.first_x) & (points.x <= window.last_x))


def _write_remainder(rewrite: Rewrite, block: np.void, blob: bytes, window: Window) -> None:
    """Write back the points of an input that lie outside `window`, in blocks that do not intersect it."""
    outside = []
    if block["first_address"] < window.first_address:
        outside.append(Window(0, window.first_address - 1))
    if block["last_address"] > window.last_address:
        outside.append(Window(window.last_address + 1, MAX_ADDRESS))
    if block["first_x"] < window.first_x:
        outside.append(window._replace(first_x=MIN, last_x=window.first_x - 1))
    if block["last_x"] > window.last_x:
        outside.append(window._replace(first_x=window.last_x + 1, last_x=MAX))
    if outside:
        points = block_codec.decode_blocks([blob])[0]
        for part in outside:
            rewrite.add_blocks(_slice_window(points, part), int(block["sequence"]), int(block["level"]))
