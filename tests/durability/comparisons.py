"""Compares what a Domain's store returns with its model. `rng` picks the ranges, the buckets and the page sizes."""

from collections import Counter

import numpy as np

from metric_broker.model.addresses import MAX_GROUP, Selection, make_address
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.audit import entries as audit_entries
from tests.durability.model import AuditEntry


def _read_points(store, addresses, first_x=MIN, last_x=MAX, **options):
    points = {address: [] for address in addresses}
    for batch in store.reader.select(np.array(addresses, np.int64), first_x, last_x, **options):
        for index, address in enumerate(batch.addresses.tolist()):
            part = list(zip(*(column.tolist() for column in batch.get_points(index)), strict=True))
            points[address] = part + points[address] if options.get("descending") else points[address] + part
    return points


def compare_points(store, model, rng):
    for address, actual in _read_points(store, sorted(model.points), descending=rng.random() < 0.3).items():
        expected = model.list_points(address)
        if store.get_pending_deletions():
            retained = set(expected)
            actual = [point for point in actual if point in retained or (address, *point) not in model.deleted]
        assert actual == expected, f"the points of {address:08X} differ"


def compare_range(store, model, address, rng):
    points = model.list_points(address)
    start, stop = sorted(rng.randrange(len(points)) for _ in range(2))
    before, after = rng.choice([(0, 0), (1, 1), (2, 1)])
    actual = _read_points(store, [address], points[start][0], points[stop][0], before=before, after=after)[address]
    assert actual == points[max(start - before, 0) : stop + 1 + after], f"a range of {address:08X} differs"


def compare_buckets(store, model, rng):
    """Compare each bucket's count and last point, with summaries where the reader gives them."""
    addresses = sorted(model.points)
    edges = np.array(sorted(x for address in addresses for x in model.points[address] if rng.random() < 0.02), np.int64)
    counts, last_points = Counter(), {}
    for batch in store.reader.select(np.array(addresses, np.int64), MIN, MAX, edges=edges):
        for index, address in enumerate(batch.addresses.tolist()):
            summaries = batch.summaries[batch.summary_offsets[index] : batch.summary_offsets[index + 1]]
            points = [(x, y, 1) for x, y in zip(*batch.get_points(index), strict=True)]
            for x, y, count in sorted(points + summaries[["last_x", "last_y", "count"]].tolist()):
                bucket = address, edges.searchsorted(x, "right")
                counts[bucket] += count
                last_points[bucket] = x, y
    expected = [
        ((address, edges.searchsorted(x, "right")), (x, y))
        for address in addresses
        for x, y in model.list_points(address)
    ]
    assert (counts, last_points) == (Counter(bucket for bucket, _ in expected), dict(expected)), "the buckets differ"


def compare_series_index(store, model):
    stats = store.reader.list_series(Selection())
    stats["count"] = store.reader.count_points(stats["address"].copy())
    series = {address: points for address in sorted(model.points) if (points := model.list_points(address))}
    expected = [(address, len(points), points[0][0], *points[-1]) for address, points in series.items()]
    seq = store.reader.read_latest(Selection()).seq
    assert (stats.tolist(), seq) == (expected, model.seq), "the series index differs"


def _read_audit_log(store, first_time, last_time, page_size):
    entries, before = [], (last_time, MAX_GROUP + 1, 0)
    while True:
        page = store.audit.read_newest(
            page_size, first_time, before, lambda _: True, lambda entries: np.ones(entries.shape[1], np.bool_)
        )
        attributes = audit_entries.EntryAttributes.unpack(page[audit_entries.ATTRIBUTES])
        addresses = make_address(page[audit_entries.GROUP], attributes.tag)
        columns = (page[audit_entries.TIME], addresses, attributes.op_type, attributes.code, page[audit_entries.X])
        entries += map(AuditEntry._make, zip(*(column.tolist() for column in columns), strict=True))
        if page.shape[1] < page_size:
            return entries
        before = tuple(page[[audit_entries.TIME, audit_entries.GROUP, audit_entries.ORDINAL], -1].tolist())


def compare_audit_log(store, model, rng):
    expected, first_time, last_time = model.list_audit_entries(), 0, MAX
    if expected and rng.random() < 0.4:
        first_time, last_time = sorted(rng.choice(expected).time for _ in range(2))
        expected = [entry for entry in expected if first_time <= entry.time <= last_time]
    page_size = rng.randint(len(expected) // 2, 2 * len(expected)) + 1
    assert _read_audit_log(store, first_time, last_time, page_size) == expected, "the audit log differs"


def compare_all(store, model, rng):
    compare_points(store, model, rng)
    if store.get_pending_deletions():
        return
    for address in [address for address, points in model.points.items() if points and rng.random() < 0.3]:
        compare_range(store, model, address, rng)
    compare_buckets(store, model, rng)
    compare_series_index(store, model)
    compare_audit_log(store, model, rng)
