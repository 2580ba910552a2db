"""An append-only inverted index, from 64-bit keys to lists of integers."""

import numpy as np

from metric_broker.kernels.decorators import Ints, kernel
from metric_broker.kernels.hash_table import NOT_FOUND, Int32s, IntTable, grow_array


class PostingIndex:
    """Each key's entries form a linked list, so an append costs the same at any size. The caller does the locking."""

    def __init__(self) -> None:
        self.table = IntTable()
        self._entry_count = 0
        self._last_entries, self._lengths = np.zeros(16, np.int32), np.zeros(16, np.int32)
        self._previous_entries, self._values = np.zeros(16, np.int32), np.zeros(16, np.int32)

    def add(self, keys: Ints, values: Ints) -> Ints:
        """Append each value to the list of its key. Return each key's index in `table`."""
        key_indexes = self.table.insert(keys)
        start, end = self._entry_count, self._entry_count + len(keys)
        self._last_entries = grow_array(self._last_entries, self.table.count)
        self._lengths = grow_array(self._lengths, self.table.count)
        self._previous_entries, self._values = grow_array(self._previous_entries, end), grow_array(self._values, end)
        self._values[start:end], self._entry_count = values, end
        _link_entries(key_indexes, start, self._last_entries, self._lengths, self._previous_entries)
        return key_indexes

    def _find_lists(self, keys: Ints) -> tuple[Ints, Ints]:
        key_indexes = self.table.find(keys)
        return key_indexes, np.where(key_indexes == NOT_FOUND, 0, self._lengths[key_indexes]).astype(np.int64)

    def count(self, keys: Ints) -> int:
        """Return the total length of the lists of `keys`."""
        return int(self._find_lists(keys)[1].sum())

    def find(self, keys: Ints) -> tuple[Ints, Ints]:
        """Return the lists of `keys`, concatenated, each in order of insertion; and the length of each."""
        key_indexes, lengths = self._find_lists(keys)
        values = np.empty(lengths.sum(), np.int64)
        _collect_values(key_indexes, lengths, self._last_entries, self._previous_entries, self._values, values)
        return values, lengths


@kernel
def _link_entries(key_indexes: Ints, entry: int, last_entries: Int32s, lengths: Int32s, previous: Int32s) -> None:
    for key_index in key_indexes:
        previous[entry], last_entries[key_index] = last_entries[key_index], entry
        lengths[key_index] += 1
        entry += 1


@kernel
def _collect_values(
    key_indexes: Ints, lengths: Ints, last_entries: Int32s, previous: Int32s, values: Int32s, output: Ints
) -> None:
    end = 0
    for position in range(len(key_indexes)):
        entry, end = last_entries[key_indexes[position]], end + lengths[position]
        for distance in range(lengths[position]):
            output[end - 1 - distance], entry = values[entry], previous[entry]
