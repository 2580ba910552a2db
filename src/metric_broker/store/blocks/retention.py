"""Runs a sweep: deletes the oldest points of each Group, by `retention_days` and `max_points`.

Points are ordered by age: by stored day, then times before float x, then by x, then by address. Both settings delete a
prefix of that order, so each Group has one cutoff, and one pass over the blocks applies all of them.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import MAX_ADDRESS, MAX_GROUP, MAX_TAG, get_group, make_address
from metric_broker.model.dtypes import CTS, get_x_digit
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import DAY
from metric_broker.store.batch import PointBatch, ReadRequest
from metric_broker.store.blocks.block_table import BlockMetas
from metric_broker.store.blocks.chunk_table import ChunkMeta
from metric_broker.store.blocks.compaction import consolidate_series
from metric_broker.store.blocks.deletion import delete_points
from metric_broker.store.blocks.retention_horizons import HorizonWriter
from metric_broker.store.blocks.series_index import MAY_HAVE_DUPLICATES
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.deletions import Sweep
from metric_broker.store.scan.batches import read_batches

_MAX_SORTED_POINTS = 1 << 18
_HISTOGRAM_BINS = 1024


class _Cutoff(NamedTuple):
    """The newest point to delete."""

    epoch: int
    """Twice the stored day, plus 1 for a float x."""
    x: int = MAX
    address: int = MAX


def _compute_epochs(sweep: Sweep, addresses: Ints, days: Ints) -> Ints:
    epochs: Ints = 2 * sweep.adjust_days(days) + (get_x_digit(addresses) > CTS)
    return epochs


class _CutoffRule:
    x_range = (MIN, MAX)

    def __init__(self, sweep: Sweep, cutoffs: dict[int, _Cutoff], horizons: HorizonWriter) -> None:
        self._sweep, self._cutoffs, self._horizons = sweep, cutoffs, horizons
        self._table = np.full((len(_Cutoff._fields), MAX_GROUP + 1), MIN)
        self._table[:, list(cutoffs)] = np.array(list(cutoffs.values())).T

    def match_points(self, addresses: Ints, x: Ints, days: Ints) -> NDArray[np.bool_]:
        epochs = _compute_epochs(self._sweep, addresses, days)
        last_epoch, last_x, last_address = self._table[:, get_group(addresses)]
        is_within_epoch = (x < last_x) | ((x == last_x) & (addresses <= last_address))
        matches: NDArray[np.bool_] = (epochs < last_epoch) | ((epochs == last_epoch) & is_within_epoch)
        self._horizons.record_points(addresses[matches], x[matches])
        return matches

    def match_chunk(self, chunk: ChunkMeta) -> tuple[bool, bool]:
        first_day, last_day = self._sweep.adjust_day_range(chunk.first_day, chunk.last_day)
        is_float, cutoff = get_x_digit(chunk.address) > CTS, self._cutoffs[get_group(chunk.address)]
        # The horizon needs the last point up to `max_x`, which only decoding finds.
        spans_max_x = not is_float and chunk.first_x <= self._horizons.max_x < chunk.last_x
        if all_match := not spans_max_x and (2 * last_day + is_float, chunk.last_x, chunk.address) <= cutoff:
            self._horizons.record_points(np.array([chunk.address]), np.array([chunk.last_x]))
        return (2 * first_day + is_float, chunk.first_x, chunk.address) <= cutoff, all_match

    def select_blocks(self, blocks: BlockMetas) -> BlockMetas:
        def has_candidates(first_address: int, last_address: int, first_day: int, last_day: int) -> bool:
            last_epoch = self._table[0, get_group(first_address) : get_group(last_address) + 1].max()
            return bool(2 * self._sweep.adjust_day_range(first_day, last_day)[0] <= last_epoch)

        ranges = blocks[["first_address", "last_address", "first_day", "last_day"]].tolist()
        return blocks[np.array([has_candidates(*block) for block in ranges], np.bool_)]


def run_sweep(storage: Storage, sweep: Sweep) -> Iterator[int]:
    """Yield, after each step, how many points it deleted."""
    addresses = storage.snapshot.series_index.list_addresses(0, MAX_ADDRESS)
    cutoffs: dict[int, _Cutoff] = {}
    capped_groups: dict[int, int] = {}
    for group in np.unique(get_group(addresses)).tolist():
        if (first_day := sweep.get_first_retained_day(group)) > 0:
            cutoffs[group] = _Cutoff(2 * first_day - 1)
        if (cap := sweep.get_retention(group).max_points) is not None and _count_stored(storage, group) > cap:
            capped_groups[group] = cap
    if not (cutoffs or capped_groups):
        return
    addresses = addresses[np.isin(get_group(addresses), [*cutoffs, *capped_groups])]

    # A replaced point can have a later day than its replacement, if the clock was set back. It must not outlive it.
    flagged = storage.snapshot.series_index.list_addresses(0, MAX_ADDRESS, flag=MAY_HAVE_DUPLICATES)
    for _ in consolidate_series(storage, flagged[np.isin(flagged, addresses)]):
        yield 0
    for group, cap in capped_groups.items():
        if cutoff := (yield from _find_cutoff(storage, sweep, group, cap)):
            cutoffs[group] = max(cutoff, cutoffs.get(group, cutoff))
    if cutoffs:
        addresses = addresses[np.isin(get_group(addresses), list(cutoffs))]
        horizons = HorizonWriter(storage.database, storage.domain_id, (sweep.today + 1) * DAY)
        yield from delete_points(storage, addresses, _CutoffRule(sweep, cutoffs, horizons))


def _list_group(storage: Storage, group: int) -> Ints:
    return storage.snapshot.series_index.list_addresses(make_address(group, 0), make_address(group, MAX_TAG))


def _count_stored(storage: Storage, group: int) -> int:
    return int(storage.snapshot.series_index.get_rows(_list_group(storage, group))["count"].sum())


def _find_cutoff(storage: Storage, sweep: Sweep, group: int, cap: int) -> Generator[int, None, _Cutoff | None]:
    """Return the newest point beyond the `cap` newest. Each pass narrows the candidates, in bounded memory."""
    group_addresses = _list_group(storage, group)

    def read_points(first_x: int, last_x: int) -> Iterator[tuple[Ints, Ints, Ints]]:
        request = ReadRequest(group_addresses, first_x, last_x, days_as_y=True, skips_corrupt=True)
        for batch in read_batches(storage, None, request):
            addresses = batch.addresses.repeat(np.diff(batch.offsets))
            yield _compute_epochs(sweep, addresses, batch.y), batch.x, addresses

    by_epoch: dict[int, tuple[int, int, int]] = {}
    for epochs, x, _ in read_points(MIN, MAX):
        order = epochs.argsort(kind="stable")
        distinct, starts, counts = np.unique(epochs[order], return_index=True, return_counts=True)
        columns = (distinct, counts, np.minimum.reduceat(x[order], starts), np.maximum.reduceat(x[order], starts))
        for epoch, count, first_x, last_x in zip(*(column.tolist() for column in columns), strict=True):
            known = by_epoch.get(epoch, (0, MAX, MIN))
            by_epoch[epoch] = (known[0] + count, min(known[1], first_x), max(known[2], last_x))
        yield 0
    excess = sum(count for count, _, _ in by_epoch.values()) - cap
    if excess <= 0:
        return None
    for epoch in sorted(by_epoch):
        count, first_x, last_x = by_epoch[epoch]
        if excess <= count:
            break
        excess -= count

    while count > _MAX_SORTED_POINTS and first_x < last_x:
        width = (last_x - first_x) // _HISTOGRAM_BINS + 1
        bin_starts = np.array(range(first_x, last_x + 1, width))
        histogram = np.zeros(len(bin_starts), np.int64)
        for epochs, x, _ in read_points(first_x, last_x):
            bins = bin_starts.searchsorted(x[epochs == epoch], "right") - 1
            histogram += np.bincount(bins, minlength=len(histogram))
            yield 0
        index = int(histogram.cumsum().searchsorted(excess))
        excess, count = excess - int(histogram[:index].sum()), histogram.item(index)
        first_x, last_x = bin_starts.item(index), min(bin_starts.item(index) + width - 1, last_x)
    candidates = [(x[epochs == epoch], owners[epochs == epoch]) for epochs, x, owners in read_points(first_x, last_x)]
    x, addresses = map(np.concatenate, zip(*candidates, strict=True))
    chosen = np.lexsort((addresses, x))[excess - 1]
    return _Cutoff(epoch, int(x[chosen]), int(addresses[chosen]))


def count_swept_points(days: Iterator[PointBatch], sweep: Sweep, group: int, count: int) -> int:
    """Return how many of a Group's `count` points `sweep` would delete. `days` has their stored days as y."""
    first_day, cap = sweep.get_first_retained_day(group), sweep.get_retention(group).max_points
    expired = sum(int((sweep.adjust_days(batch.y) < first_day).sum()) for batch in days) if first_day > 0 else 0
    return expired if cap is None else max(expired, count - cap)
