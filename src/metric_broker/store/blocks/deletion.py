"""Deletes sealed points, by rewriting the chunks and blocks that have any: there are no tombstones."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.numbers import MIN, decode_float_x
from metric_broker.model.point_checksum import compute_point_checksum
from metric_broker.store.batch import ReadRequest
from metric_broker.store.blocks import block_codec
from metric_broker.store.blocks.block_table import BlockMetas, sort_by_sequence
from metric_broker.store.blocks.chunk_table import ChunkMeta
from metric_broker.store.blocks.rewrite import Rewrite
from metric_broker.store.blocks.series_index import IS_STALE
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.deletions import CHECKSUM_MISMATCH, Purge
from metric_broker.store.points import take_points
from metric_broker.store.scan.batches import count_points, read_batches

_SLICE_POINTS = 1 << 19


class DeletionRule(Protocol):
    """Says which stored points to delete."""

    @property
    def x_range(self) -> tuple[int, int]:
        """No point outside it matches."""

    def match_points(self, addresses: Ints, x: Ints, days: Ints) -> NDArray[np.bool_]: ...

    def match_chunk(self, chunk: ChunkMeta) -> tuple[bool, bool]:
        """Return whether some points of `chunk` may match, and whether all do."""

    def select_blocks(self, blocks: BlockMetas) -> BlockMetas:
        """Return the blocks in which points may match."""


class PurgeRule:
    def __init__(self, purge: Purge) -> None:
        self._purge, self.x_range = purge, (purge.first_x, purge.last_x)

    def match_points(self, addresses: Ints, x: Ints, days: Ints) -> NDArray[np.bool_]:
        return self._intersects(addresses, addresses, x, x)

    def match_chunk(self, chunk: ChunkMeta) -> tuple[bool, bool]:
        return True, self._purge.first_x <= chunk.first_x and chunk.last_x <= self._purge.last_x

    def select_blocks(self, blocks: BlockMetas) -> BlockMetas:
        return blocks[
            self._intersects(*(blocks[name] for name in ("first_address", "last_address", "first_x", "last_x")))
        ]

    def _intersects(self, first_address: Ints, last_address: Ints, first_x: Ints, last_x: Ints) -> NDArray[np.bool_]:
        in_addresses = (last_address >= self._purge.first_address) & (first_address <= self._purge.last_address)
        return in_addresses & (last_x >= self._purge.first_x) & (first_x <= self._purge.last_x)


def count_purged_points(storage: Storage, purge: Purge) -> int:
    """Return the number of matching points, or `CHECKSUM_MISMATCH`."""
    addresses = storage.snapshot.series_index.list_addresses(purge.first_address, purge.last_address)
    request = ReadRequest(addresses, purge.first_x, purge.last_x, skips_corrupt=True)
    match_count = int(count_points(storage, None, request).sum())
    if purge.checksum is None or not purge.allows(match_count):
        return match_count
    columns = (
        (batch.x if get_dtype(purge.first_address).x.is_time else decode_float_x(batch.x), batch.y)
        for batch in read_batches(storage, None, request)
    )
    return match_count if compute_point_checksum(columns) == purge.checksum else CHECKSUM_MISMATCH


def delete_points(storage: Storage, addresses: Ints, rule: DeletionRule) -> Iterator[int]:
    """Delete the matching points, all of which have one of `addresses`. Yield how many each commit removed.

    Older points go first, so that a replaced point never shows again, between commits or after a crash.
    """
    if not len(addresses):
        return
    rewrite, deleted_count, decoded_count = Rewrite(storage), 0, 0
    rows = storage.snapshot.series_index.get_rows(addresses)
    for address in addresses[(rows["chunk_last_x"] > MIN) & (rows["chunk_last_x"] >= rule.x_range[0])].tolist():
        for chunk in storage.chunk_table.list_overlapping(storage.database, address, *rule.x_range):
            deleted_count += _delete_from_chunk(rewrite, chunk, rule)
            if rewrite.is_full:
                rewrite.commit()
                yield deleted_count
                deleted_count = 0
    blocks = sort_by_sequence(rule.select_blocks(storage.snapshot.blocks))
    for index in range(len(blocks)):
        deleted_count += _delete_from_block(rewrite, blocks[index : index + 1], rule)
        decoded_count += int(blocks["point_count"][index])
        if rewrite.is_full or decoded_count >= _SLICE_POINTS:
            rewrite.commit()
            yield deleted_count
            deleted_count = decoded_count = 0
    rewrite.commit()
    yield deleted_count


def _delete_from_chunk(rewrite: Rewrite, chunk: ChunkMeta, rule: DeletionRule) -> int:
    may_match, all_match = rule.match_chunk(chunk)
    if not may_match:
        return 0
    rewrite.set_flag(np.array([chunk.address]), IS_STALE)
    if all_match:
        rewrite.remove_chunk(chunk)
        return chunk.point_count
    deleted_count = 0
    for points in rewrite.extract_chunk(chunk):
        matches = rule.match_points(np.full(len(points.x), chunk.address), points.x, points.day)
        rewrite.add_chunks(chunk.address, take_points(points, ~matches))
        deleted_count = int(matches.sum())
    return deleted_count


def _delete_from_block(rewrite: Rewrite, block: BlockMetas, rule: DeletionRule) -> int:
    (blob,) = rewrite.storage.fetch_blocks(rewrite.storage.database, block)
    if rewrite.quarantine_if_corrupt(block[0], blob):
        return 0
    points, counts = block_codec.decode_blocks([blob])
    matches = rule.match_points(points.addresses.repeat(counts), points.x, points.day)
    if matches.any():
        rewrite.remove_blocks(block, points.addresses, counts)
        rewrite.add_blocks(points.filter_points(~matches), block["sequence"].item(), block["level"].item())
        rewrite.set_flag(points.addresses[np.logical_or.reduceat(matches, points.offsets[:-1])], IS_STALE)
    return int(matches.sum())
