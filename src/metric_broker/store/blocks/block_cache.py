"""Keeps recently read blocks in memory, within one budget for all Domains.

A query on a few series of each block would otherwise spend most of its time on fetching and checking the others' bytes.
A block never changes and its id is never reused, so an entry needs no invalidation.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from itertools import count

from metric_broker.model.limits import MIB

_CAPACITY_BYTES = 32 * MIB
_ENTRY_OVERHEAD_BYTES = 256


class _SharedEntries:
    def __init__(self) -> None:
        self.blobs: OrderedDict[tuple[int, int], bytes] = OrderedDict()
        """By owner and block id, least recently used first."""
        self.size_bytes, self.owner_ids, self.lock = 0, count(), threading.Lock()


_entries = _SharedEntries()


class BlockCache:
    """One Domain's view of the cache. Any thread may use it."""

    def __init__(self) -> None:
        self._owner_id = next(_entries.owner_ids)

    def find_blobs(self, block_ids: Iterable[int]) -> dict[int, bytes]:
        matches, blobs = {}, _entries.blobs
        with _entries.lock:
            for block_id in block_ids:
                if blob := blobs.get(cache_key := (self._owner_id, block_id)):
                    matches[block_id] = blob
                    blobs.move_to_end(cache_key)
        return matches

    def add_blobs(self, blobs_by_id: dict[int, bytes]) -> None:
        """The blobs must have passed their checksums."""
        with _entries.lock:
            for block_id, blob in blobs_by_id.items():
                if (cache_key := (self._owner_id, block_id)) not in _entries.blobs:
                    _entries.blobs[cache_key] = blob
                    _entries.size_bytes += len(blob) + _ENTRY_OVERHEAD_BYTES
            while _entries.size_bytes > _CAPACITY_BYTES:
                _entries.size_bytes -= len(_entries.blobs.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES
