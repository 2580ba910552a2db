"""All unsealed points of one Domain: the head block that takes new points, and those that wait to be sealed."""

import threading
from collections import deque
from typing import NamedTuple

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import MAX_ADDRESS
from metric_broker.model.batch import Ops
from metric_broker.store.head.head_block import HeadBlock, HeadView


class HeadSize(NamedTuple):
    point_count: int
    point_bytes: int
    total_bytes: int
    """With the memory for each series."""


class Head:
    """One thread appends, one seals, and any may read. No method copies or sorts points."""

    def __init__(self, day: int, seq: int) -> None:
        self.active = HeadBlock(day)
        self.seq = seq
        """The seq of the last applied record."""
        self.lock = threading.RLock()
        self._frozen: deque[HeadBlock] = deque()

    def append(self, points: Ops, seq: int) -> None:
        with self.lock:
            self.active.append(points)
            self.seq = seq

    def freeze_active(self) -> None:
        with self.lock:
            self._frozen.append(self.active)
            self.active = HeadBlock(self.active.day, self.active.point_bytes)

    def freeze_series(self, first_address: int, last_address: int) -> None:
        """Freeze only the series in a range of addresses."""
        with self.lock:
            self._frozen.append(self.active.extract(first_address, last_address))

    def drop_series(self, first_address: int, last_address: int) -> None:
        with self.lock:
            self.active.extract(first_address, last_address)

    def get_oldest_frozen(self) -> HeadView:
        """Return all series of the next block to seal, in address order."""
        # Without the lock: nothing appends to a frozen block, and a million series take a while.
        return self._frozen[0].get_view(self._frozen[0].list_addresses(0, MAX_ADDRESS))

    def drop_oldest_frozen(self) -> None:
        with self.lock:
            self._frozen.popleft()

    def measure_size(self) -> HeadSize:
        blocks = [*self._frozen.copy(), self.active]
        return HeadSize(
            sum(block.point_count for block in blocks),
            sum(block.point_bytes for block in blocks),
            sum(block.size_bytes for block in blocks),
        )

    def get_views(self, addresses: Ints) -> list[HeadView]:
        """Return a snapshot of `addresses` in each block that has any of them, oldest first."""
        with self.lock:
            views = [block.get_view(addresses) for block in (*self._frozen, self.active) if block.point_count]
        return [view for view in views if view.rows["count"].any()]

    def list_addresses(self, first_address: int, last_address: int, limit: int) -> list[Ints]:
        with self.lock:
            blocks = [block for block in (*self._frozen, self.active) if block.point_count]
            return [block.list_addresses(first_address, last_address, limit) for block in blocks]
