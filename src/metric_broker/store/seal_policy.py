"""Decides, across all Domains, which head to seal and whose writes to hold back. They share one memory budget."""

from collections.abc import Callable, Collection

from metric_broker.model.limits import MIB
from metric_broker.model.times import HOUR
from metric_broker.store.blocks import chunk_codec
from metric_broker.store.domain_store import DomainStore

_SEAL_AT_BYTES = 48 * MIB
_HEAD_BUDGET_BYTES = 88 * MIB
# The memory for each series has its own bounds. Otherwise a million series would be sealed with one point each.
_SEAL_AT_SERIES = 1_500_000
_TOTAL_BUDGET_BYTES = 512 * MIB
# These two bound the work of a start after a crash.
_SEAL_AT_RECORDS = 300_000
_SEAL_AT_JOURNAL_BYTES = 96 * MIB
_SEAL_AT_AGE = 6 * HOUR


def find_domains_to_seal(
    stores: Collection[DomainStore], now: int, is_disk_full: Callable[[], bool]
) -> list[DomainStore]:
    """Waiting makes longer runs, so a head is sealed only at a bound, or when it fills its chunks anyway."""
    stores = [store for store in stores if store.active_record_count]
    bounds: list[tuple[Callable[[DomainStore], int], int]] = [
        (lambda store: store.head.active.point_bytes, _SEAL_AT_BYTES),
        (lambda store: store.head.active.series_count, _SEAL_AT_SERIES),
        (lambda store: store.active_record_count, _SEAL_AT_RECORDS),
        (lambda store: store.journal.end.position - store.active_start_position, _SEAL_AT_JOURNAL_BYTES),
    ]
    for measure, bound in bounds:
        if (total := sum(map(measure, stores))) >= bound:
            # With many Domains, sealing only the largest would free less than arrives before the next call.
            by_size, selected = sorted(stores, key=measure), []
            while by_size and total >= bound * 7 // 8:
                selected.append(by_size.pop())
                total -= measure(selected[-1])
            return selected
    return [
        store
        for store in stores
        if abs(now - store.active_start_time) >= _SEAL_AT_AGE or (not store.jobs and _is_due(store, is_disk_full))
    ]


def _is_due(store: DomainStore, is_disk_full: Callable[[], bool]) -> bool:
    active = store.head.active
    fills_chunks = active.point_count >= 4 * chunk_codec.MAX_POINTS * max(active.series_count, 8)
    # On a full disk, whoever purged points needs the space of their journal records too.
    return fills_chunks or bool(store.corrupt_ranges.unsealed) or (store.has_unsealed_purge and is_disk_full())


def find_domains_to_throttle(stores: Collection[DomainStore]) -> list[DomainStore]:
    """Over the budget, return the Domains that wait for a seal and have at least an average share of the memory."""
    if not any(store.jobs for store in stores):
        return []
    sizes = {store: store.head.measure_size() for store in stores}
    total_bytes = sum(size.total_bytes for size in sizes.values())
    if sum(size.point_bytes for size in sizes.values()) <= _HEAD_BUDGET_BYTES and total_bytes <= _TOTAL_BUDGET_BYTES:
        return []
    return [store for store, size in sizes.items() if store.jobs and size.total_bytes * len(sizes) >= total_bytes]
