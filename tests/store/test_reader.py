"""The reader against a plain model, with points spread over head blocks, blocks and chunks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from metric_broker.model.addresses import Ranges, Selection
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import DAY, HOUR
from metric_broker.store.deletions import Purge
from metric_broker.store.integrity.verification import find_corruption
from tests.store.modeled_store import START_TIME, ModeledStore

ADDRESSES = [group << 16 | tag for group in (1, 2, 40) for tag in (0x4A00, 0x4B00, 0x4B01, 0x4B02)]
X_COUNT = 300


def publish_randomly(modeled, rng, cursors):
    """Most series grow in order. Some points are late, and some replace others."""
    points = []
    for address in rng.sample(ADDRESSES[:-1], rng.choice([1, 3, 8])):
        count, step = rng.choice([1, 2, 5, 20, 40]), rng.choice([1, 2, 2])
        if rng.random() < 0.7:
            start, cursors[address] = cursors[address], cursors[address] + count * step
            xs = range(start, cursors[address], step)
        else:
            xs = rng.choices(range(X_COUNT), k=count)
        points += [(address, x, rng.randrange(-1000, 1000)) for x in xs]
    modeled.publish(*zip(*points, strict=True))


def purge_randomly(modeled, rng):
    address, first_x = rng.choice(ADDRESSES), rng.randrange(X_COUNT)
    purge = Purge(address, address + rng.choice([0, 2]), rng.choice([first_x, MIN]), first_x + rng.choice([0, 30, 999]))
    matches = [
        (address, x)
        for address in range(purge.first_address, purge.last_address + 1)
        for x, _ in modeled.get_expected(address, purge.first_x, purge.last_x)
    ]
    assert modeled.delete(purge) == len(matches)
    for address, x in matches:
        del modeled.model[address][x]


def check_range(modeled, rng):
    addresses, first_x = sorted(rng.sample(ADDRESSES, rng.choice([1, 1, 4, 12]))), rng.randrange(-5, X_COUNT)
    last_x = first_x + rng.choice([-1, 0, 10, 100, 9999])
    neighbors = {"before": rng.choice([0, 1, 1, 2, 5]), "after": rng.choice([0, 1, 2])} if rng.random() < 0.7 else {}
    descending, limit = not neighbors and rng.random() < 0.6, rng.choice([None, 1])
    expected = {address: modeled.get_expected(address, first_x, last_x, **neighbors) for address in addresses}
    assert modeled.read(addresses, first_x, last_x, descending=descending, limit=limit, **neighbors) == expected


def check_summaries(modeled, rng):
    """Return how many summaries the read had."""
    addresses = np.array(sorted(rng.sample(ADDRESSES, rng.choice([1, 5]))))
    edges = np.array(sorted(rng.sample(range(2 * X_COUNT), rng.choice([2, 5]))))
    first_x, last_x, edge_neighbors, summary_count = edges[0], edges[-1] - 1, rng.random() < 0.3, 0
    remaining = {address: dict(modeled.get_expected(address, first_x, last_x)) for address in addresses.tolist()}
    next_x = first_x
    for batch in modeled.reader.select(addresses, first_x, last_x, edges=edges, edge_neighbors=edge_neighbors):
        assert batch.first_x == next_x and batch.is_partial == (batch.last_x < last_x)
        assert batch.addresses.tolist() == addresses[batch.start_index :][: len(batch.addresses)].tolist()
        next_x = batch.last_x + 1 if batch.is_partial else first_x
        for index, address in enumerate(batch.addresses.tolist()):
            stored_x = np.array(sorted(modeled.model[address]))
            for x, y in zip(*batch.get_points(index), strict=True):
                assert remaining[address].pop(x) == y
            for summary in batch.summaries[batch.summary_offsets[index] : batch.summary_offsets[index + 1]]:
                covered = modeled.get_expected(address, summary["first_x"], summary["last_x"])
                values = [remaining[address].pop(x) for x, _ in covered]
                assert summary[["count", "sum", "max_y"]].item() == (len(values), sum(values), max(values))
                assert len(set(edges.searchsorted([covered[0][0], covered[-1][0]], "right"))) == 1
                if edge_neighbors:
                    near = {x for row in stored_x.searchsorted(edges) for x in stored_x[max(row - 2, 0) : row + 2]}
                    assert near.isdisjoint(dict(covered))
                summary_count += 1
    assert not any(remaining.values())
    return summary_count


def check_series(modeled, rng):
    series = {address: points for address in ADDRESSES if (points := modeled.get_expected(address))}
    reader, addresses = modeled.reader, np.array(ADDRESSES)
    assert reader.count_points(addresses).tolist() == [len(series.get(address, ())) for address in ADDRESSES]
    assert reader.has_points(addresses).tolist() == [address in series for address in ADDRESSES]
    assert reader.list_groups().tolist() == sorted({address >> 16 for address in series})
    latest = reader.read_latest(Selection())
    assert list(zip(*latest[:3], strict=True)) == [(address, *points[-1]) for address, points in series.items()]
    selection = Selection(Ranges.from_spans([(1, 1), (3, 50)]), Ranges.from_spans([(0x4A00, 0x4A00), (0x4B01, 0x4BFF)]))
    start, limit = rng.choice(ADDRESSES), rng.randrange(1, 5)
    selected = [address for address in series if address >= start and selection.mask(np.array([address]))[0]]
    expected = [(address, series[address][0][0], *series[address][-1]) for address in selected[:limit]]
    for chosen in (selection, addresses[selection.mask(addresses)]):
        assert reader.list_series(chosen, start, limit)[["address", "first_x", "last_x", "last_y"]].tolist() == expected


def run_seed(database, seed):
    modeled, rng = ModeledStore(database, f"seed-{seed}"), random.Random(seed)
    cursors, summary_count = dict.fromkeys(ADDRESSES, 0), 0
    for _ in range(25):
        publish_randomly(modeled, rng, cursors)
        actions = [
            modeled.seal,
            modeled.domain_store.freeze_head,
            modeled.restart,
            lambda: purge_randomly(modeled, rng),
        ]
        rng.choices([*actions, modeled.domain_store.compact, list], [10, 2, 1, 2, 0.3, 4])[0]()
        for _ in range(rng.choice([0, 2, 20])):
            if modeled.domain_store.has_maintenance_work():
                modeled.domain_store.run_maintenance_step()
        for _ in range(3):
            check_range(modeled, rng)
        summary_count += check_summaries(modeled, rng)
        check_series(modeled, rng)
    modeled.finish_maintenance()
    modeled.assert_matches_model()
    assert summary_count and list(find_corruption(database)) == []


@pytest.mark.parametrize("seed", range(6))
def test_reads_match_the_model(sqlite_database, small_sizes, seed):
    run_seed(sqlite_database, seed)


def test_reads_match_the_model_on_postgres(postgres_database, small_sizes):
    run_seed(postgres_database, 100)


def test_a_read_continues_across_a_seal_and_a_compaction_between_its_batches(modeled, small_sizes):
    address, xs = ADDRESSES[1], random.Random(0).sample(range(400), 400)
    for start in range(0, 400, 80):
        modeled.seal()
        modeled.publish(address, xs[start : start + 80], xs[start : start + 80])
    found = []
    for batch in modeled.reader.select(np.array([address]), MIN, MAX):
        assert len(batch.x) <= 100
        found += batch.y.tolist()
        modeled.seal()
        modeled.domain_store.run_maintenance_step()
    assert found == list(range(400))


def test_a_read_notices_that_another_node_compacted_its_blocks(modeled, small_sizes):
    for x in range(20):
        modeled.publish(ADDRESSES[:2], [x, x], [x, -x])
        modeled.seal()
    maintainer = modeled.domain_store
    modeled.restart()
    while maintainer.has_maintenance_work():
        maintainer.run_maintenance_step()
    assert len(modeled.snapshot.blocks) == 20
    modeled.assert_matches_model()
    assert len(modeled.snapshot.blocks) < 5


def test_the_first_and_last_possible_times_are_read_with_their_neighbors(modeled):
    address = ADDRESSES[1]
    modeled.publish(address, [0, 5, MAX], [1, 2, 3])
    for _ in ("from the head", "once sealed"):
        assert modeled.read([address], MAX, MAX, before=1, after=1) == {address: [(5, 2), (MAX, 3)]}
        assert modeled.read([address], 0, -1, before=1, after=1) == {address: [(0, 1)]}
        assert modeled.read([address], 6, 5, after=2) == {address: [(MAX, 3)]}
        modeled.seal()


def test_a_time_over_a_day_ahead_is_the_latest_point_only_where_there_is_no_other(modeled):
    pinned, only_future, float_x = 0x14B00, 0x14B01, 0x16B00
    far, near = START_TIME + 70 * 365 * DAY, START_TIME + 23 * HOUR
    modeled.publish(pinned, [START_TIME, far, near, far + 1], [1, 2, 3, 4])
    modeled.publish(only_future, [far, far + 1], [5, 6])
    modeled.publish(float_x, np.array([1.0, 2.0]).view(np.int64), [7, 8])
    for _ in ("from the head", "once sealed"):
        assert modeled.reader.read_latest(Selection()).y.tolist() == [3, 6, 8]
        modeled.seal()
    modeled.now = far
    assert modeled.reader.read_latest(Selection()).y.tolist() == [4, 6, 8]


def test_cancellation_is_checked_before_each_batch(modeled, small_sizes):
    modeled.publish(ADDRESSES[1], range(500), range(500))
    check_cancelled = Mock(side_effect=[None, TimeoutError])
    batches = modeled.reader.select(np.array(ADDRESSES[1:2]), MIN, MAX, check_cancelled=check_cancelled)
    assert next(batches).is_partial
    with pytest.raises(TimeoutError):
        next(batches)


def test_reads_in_another_thread_see_each_round_while_it_is_sealed_and_compacted(modeled, small_sizes):
    """Round n appends the x n to every series, and replaces the y at x 0 with n."""
    addresses, acked_rounds, stop = ADDRESSES[1:4], [0], threading.Event()
    modeled.publish(addresses, [0] * 3, [0] * 3)

    def read_repeatedly():
        read_count = 0
        while not stop.is_set():
            acked_round, read_count = acked_rounds[-1], read_count + 1
            for points in modeled.read(addresses).values():
                assert points[0][1] >= acked_round
                assert points[1 : acked_round + 1] == [(x, x) for x in range(1, acked_round + 1)]
        return read_count

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_repeatedly)
        try:
            for number in range(1, 40):
                modeled.publish(addresses * 2, [number] * 3 + [0] * 3, [number] * 6)
                acked_rounds.append(number)
                modeled.seal()
                modeled.finish_maintenance()
        finally:
            stop.set()
        assert reading.result() > 0


@pytest.mark.parametrize("address", [0x1_4B00, 0x1_4A00], ids=["wide", "narrow"])
@pytest.mark.parametrize("edge_neighbors", [False, True])
def test_skipping_between_edges_keeps_two_points_on_each_side(modeled, address, edge_neighbors):
    x = np.arange(20_000) * 10
    modeled.publish(address, x, x % 997)
    modeled.domain_store.compact()
    modeled.publish(address, [2565, 30_000], [-1, -2])
    stored = modeled.get_expected(address)
    stored_x = np.array(stored)[:, 0]
    options = {"edge_neighbors": edge_neighbors, "before": 2, "after": 2}
    skipped_count = 0
    # The offsets lie around the end of a pcodec batch, and around the end of a page.
    for offset in (0, 2520, 2530, 2535, 2540, 2550, 2551, 2560, 2570, 10_220, 10_230, 10_235, 10_241, 10_251):
        edges = np.array([0, 20_480, 71_680, 153_600]) + offset
        x_range = edges[0] - 1, edges[-1] - 1
        unskipped = set(modeled.read([address], *x_range, edges=edges, **options)[address])
        points = set(modeled.read([address], *x_range, edges=edges, skips_between_edges=True, **options)[address])
        neighbors = {point for row in stored_x.searchsorted(edges) for point in stored[max(row - 2, 0) : row + 2]}
        assert neighbors & unskipped <= points <= unskipped <= set(stored)
        skipped_count += len(unskipped - points)
    assert skipped_count
