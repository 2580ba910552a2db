"""Finds the Tags that can be allocated: those with no settings and no points."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import MAX_GROUP, Ranges, make_address
from metric_broker.model.dtypes import TAGS_PER_DTYPE, Dtype, make_tag
from metric_broker.store.domain_store import DomainStore

_MAX_GROUPS_PER_SCAN = 64


class FreeAddressFinder:
    """Serves one Domain. It remembers which Groups are full, so a search costs the same however many there are."""

    def __init__(self) -> None:
        self._state: tuple[tuple[int, int], defaultdict[int, bytearray]] = ((-1, -1), defaultdict())
        """The Domain's deletion counts, and a flag for each Group known to be full since, by dtype code."""

    def find(self, domain_store: DomainStore, groups: Ranges, dtype: Dtype, max_count: int) -> Ints:
        """Return the lowest free addresses of `dtype` in `groups`."""
        tags, state = domain_store.domain.tags, self._state
        deletion_counts = domain_store.deletion_count, domain_store.domain.tag_deletion_count
        if state[0] != deletion_counts:
            state = self._state = deletion_counts, defaultdict(lambda: bytearray(MAX_GROUP + 1))
        is_full = state[1][dtype.code]
        candidates = _iterate_unflagged(groups, is_full)
        parts, free_count, scan_size = [np.empty(0, np.int64)], 0, 1
        while free_count < max_count and len(scanned := np.fromiter(islice(candidates, scan_size), np.int64)):
            addresses = make_address(scanned[:, None], make_tag(dtype.code) + np.arange(TAGS_PER_DTYPE)).ravel()
            is_free = tags.find_rows(addresses) == 0
            is_free[is_free] = ~domain_store.reader.has_points(addresses[is_free])
            np.frombuffer(is_full, np.bool_)[scanned] = ~is_free.reshape(-1, TAGS_PER_DTYPE).any(axis=1)
            parts.append(addresses[is_free])
            free_count, scan_size = free_count + len(parts[-1]), min(2 * scan_size, _MAX_GROUPS_PER_SCAN)
        return np.concatenate(parts)[:max_count]


def _iterate_unflagged(groups: Ranges, flags: bytearray) -> Iterator[int]:
    for first, last in groups.spans:
        group = first - 1
        while (group := flags.find(0, group + 1, last + 1)) >= 0:
            yield group
