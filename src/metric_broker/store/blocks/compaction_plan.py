"""Decides which blocks to merge next, from their metadata alone. It keeps no state, so a crash loses none.

A seal writes blocks of level 0. Where FAN_IN sequences of one level cover an address, they merge into the next level.
A point is thus rewritten a logarithmic number of times, and a read opens a logarithmic number of sequences.
"""

from typing import NamedTuple

import numpy as np

from metric_broker.model.addresses import MAX_ADDRESS
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.blocks.block_table import BlockMetas, sort_by_sequence

FAN_IN = 8
TASK_POINTS = 1 << 19
"""About the most that one task decodes."""


class Window(NamedTuple):
    """Both ends are included. A range of x is narrower than MIN to MAX only for a single address."""

    first_address: int
    last_address: int
    first_x: int = MIN
    last_x: int = MAX


class CompactionTask(NamedTuple):
    """Merge the points of `inputs` inside `window`, and write those outside back as they were.

    `inputs` are oldest first, and are all the blocks in the window from their first sequence to `sequence`. So the
    output can take that sequence, and no other block's points are overtaken.
    """

    inputs: BlockMetas
    window: Window
    sequence: int
    level: int


def plan_compaction(blocks: BlockMetas) -> CompactionTask | None:
    for level in np.unique(blocks["level"]).tolist():
        peers = blocks.take((blocks["level"] == level).nonzero()[0])
        if (address := _find_crowded_address(peers)) is None:
            continue
        peers = _select_window(peers, Window(address, address))
        sequences = np.unique(peers["sequence"])[:FAN_IN]
        peers = peers[peers["sequence"] <= sequences[-1]]
        candidates = blocks[(blocks["sequence"] >= sequences[0]) & (blocks["sequence"] <= sequences[-1])]
        merged_starts = candidates["first_address"][candidates["level"] > level]
        last_address = int(merged_starts[merged_starts > address].min(initial=MAX_ADDRESS + 1)) - 1
        window = _choose_address_window(candidates, int(peers["first_address"].min()), last_address)
        if window is None or window.last_address < address:
            window = _choose_address_window(candidates, address, last_address)
        window = window or _choose_x_window(candidates, address, int(peers["first_x"].min()))
        return _build_task(candidates, window, int(sequences[-1]), level + 1)
    return None


def plan_consolidation(blocks: BlockMetas, first_address: int, first_x: int, last_address: int) -> CompactionTask:
    """Return the task that merges all sequences, in a window from `first_address` and `first_x` on."""
    window = _choose_address_window(blocks, first_address, last_address) if first_x == MIN else None
    window = window or _choose_x_window(blocks, first_address, first_x)
    return _build_task(blocks, window, int(_select_window(blocks, window)["sequence"].max(initial=0)), 0)


def _build_task(candidates: BlockMetas, window: Window, sequence: int, level: int) -> CompactionTask:
    inputs = sort_by_sequence(_select_window(candidates, window))
    return CompactionTask(inputs, window, sequence, int(inputs["level"].max(initial=level)))


def _select_window(blocks: BlockMetas, window: Window) -> BlockMetas:
    in_addresses = (blocks["last_address"] >= window.first_address) & (blocks["first_address"] <= window.last_address)
    in_x = (blocks["last_x"] >= window.first_x) & (blocks["first_x"] <= window.last_x)
    return blocks.take((in_addresses & in_x).nonzero()[0])


def _find_crowded_address(blocks: BlockMetas) -> int | None:
    """Return the lowest address that FAN_IN sequences cover."""
    if len(blocks) < FAN_IN:
        return None
    # Each sequence gets an address space of its own, in which its overlapping blocks are joined.
    spaces = np.unique(blocks["sequence"], return_inverse=True)[1] * (MAX_ADDRESS + 1)
    order = (spaces + blocks["first_address"]).argsort()
    firsts = (spaces + blocks["first_address"])[order]
    lasts = np.maximum.accumulate((spaces + blocks["last_address"])[order])
    is_start = np.append(True, firsts[1:] > lasts[:-1])
    starts, ends = np.sort(firsts[is_start] & MAX_ADDRESS), np.sort(lasts[np.roll(is_start, -1)] & MAX_ADDRESS)
    depths = starts.searchsorted(starts, "right") - ends.searchsorted(starts)
    return next(iter(starts[depths >= FAN_IN].tolist()), None)


def _choose_address_window(blocks: BlockMetas, first_address: int, last_address: int) -> Window | None:
    """Return the widest window of complete series within TASK_POINTS, or None if the first series exceeds that."""
    blocks = _select_window(blocks, Window(first_address, last_address))
    order = blocks["first_address"].argsort()
    excess_starts = blocks["first_address"][order][blocks["point_count"][order].cumsum() > TASK_POINTS]
    last_address = int(excess_starts.min(initial=last_address + 1)) - 1
    return Window(first_address, last_address) if last_address >= first_address else None


def _choose_x_window(blocks: BlockMetas, address: int, first_x: int) -> Window:
    blocks = _select_window(blocks, Window(address, address, first_x))
    order = blocks["first_x"].argsort()
    starts = blocks["first_x"][order]
    excess_starts = starts[(blocks["point_count"][order].cumsum() > TASK_POINTS) & (starts > first_x)]
    return Window(address, address, first_x, excess_starts.item(0) - 1 if len(excess_starts) else MAX)
