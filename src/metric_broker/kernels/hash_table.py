"""An open-addressing hash table that maps 64-bit keys to dense indexes, in order of insertion.

Callers keep their values in arrays of their own, by index. Entries are never removed, and nothing is locked.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, inline_kernel, kernel, make_array_type

Int32s = Annotated[NDArray[np.int32], make_array_type(np.int32)]

NOT_FOUND = -1
HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def grow_array[Array: NDArray[Any]](array: Array, min_length: int) -> Array:
    """Return `array` if it has `min_length` elements, or else a zero-extended copy of at least twice its length."""
    if len(array) >= min_length:
        return array
    grown: Any = np.zeros(max(min_length, 2 * len(array)), array.dtype)
    grown[: len(array)] = array
    return grown  # type: ignore[no-any-return]


def find_distinct(values: Ints) -> Ints:
    """Return the distinct values, sorted. `np.unique` hashes integers, which takes several times as long."""
    ordered = np.sort(values)
    return ordered.compress(np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)])


class IntTable:
    """A kernel may insert by itself, through `find_slot`, while `count` is below `len(keys)`."""

    def __init__(self) -> None:
        self.count = 0
        self.keys: Ints = np.zeros(16, np.int64)
        self.slots: Int32s = np.zeros(2 * len(self.keys), np.int32)

    @property
    def size_bytes(self) -> int:
        return self.keys.nbytes + self.slots.nbytes

    def reserve(self, extra_count: int) -> None:
        """Make capacity for `extra_count` more keys."""
        if self.count + extra_count > len(self.keys):
            keys = grow_array(self.keys, 1 << (self.count + extra_count - 1).bit_length())
            slots = np.zeros(2 * len(keys), np.int32)
            _probe_keys(slots, keys, 0, keys[: self.count], np.empty(self.count, np.int64), True)
            self.keys, self.slots = keys, slots

    def insert(self, keys: Ints) -> Ints:
        """Return the index of each key, adding those that are new."""
        indexes, start = np.empty(len(keys), np.int64), 0
        while True:
            done_count, self.count = _probe_keys(self.slots, self.keys, self.count, keys[start:], indexes[start:], True)
            if (start := start + done_count) == len(keys):
                return indexes
            self.reserve(1)

    def find(self, keys: Ints) -> Ints:
        """Return the index of each key, or `NOT_FOUND`."""
        indexes = np.empty(len(keys), np.int64)
        _probe_keys(self.slots, self.keys, self.count, keys, indexes, False)
        return indexes


@inline_kernel
def mix_bits(value: int) -> int:
    value *= HASH_MULTIPLIER
    return (value ^ value >> 32 & 0xFFFFFFFF) * HASH_MULTIPLIER


@inline_kernel
def find_slot(slots: Int32s, keys: Ints, key: int) -> int:
    """Return the slot of `key`, or the empty slot where it belongs.

    A slot holds an index into `keys` plus one, or 0. `len(slots)` is a power of two, and exceeds the key count.
    """
    mask = len(slots) - 1
    slot = mix_bits(key) >> 32 & mask
    while slots[slot] and keys[slots[slot] - 1] != key:
        slot = slot + 1 & mask
    return slot


@inline_kernel
def find_index(slots: Int32s, keys: Ints, count: int, key: int, likely_index: int) -> int:
    """Senders repeat their series in the same order, so `likely_index` usually saves a cache miss in `slots`."""
    if likely_index < count and keys[likely_index] == key:
        return likely_index
    return int(slots[find_slot(slots, keys, key)]) - 1


@kernel
def _probe_keys(slots: Int32s, keys: Ints, count: int, requested: Ints, indexes: Ints, insert: bool) -> tuple[int, int]:
    """Return how many of `requested` were processed before the table filled up, and the new `count`."""
    index = -1
    for position in range(len(requested)):
        key = requested[position]
        index = find_index(slots, keys, count, key, index + 1)
        if insert and index == NOT_FOUND:
            if count == len(keys):
                return position, count
            keys[count], index, count = key, count, count + 1
            slots[find_slot(slots, keys, key)] = count
        indexes[position] = index
    return len(requested), count
