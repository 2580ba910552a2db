"""What seals, compactions and deletions read and write follows what they touch."""

import random
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from metric_broker.model.errors import CorruptionError
from metric_broker.model.times import DAY
from metric_broker.store.blocks import block_codec, chunk_codec, compaction_plan, retention
from metric_broker.store.deletions import Purge, Sweep
from metric_broker.store.integrity.verification import find_corruption
from metric_broker.store.metadata.documents import Retention
from tests.store.modeled_store import START_TIME

FLEET = [group << 16 | 0x4B00 | number for group in range(1, 9) for number in range(4)]


def publish_rounds(modeled, xs):
    modeled.publish(np.tile(FLEET, len(xs)), np.repeat(xs, len(FLEET)), np.repeat(xs, len(FLEET)))


def list_changed_pages(before, after):
    return [
        start for start, page in after.series_index.pages.items() if before.series_index.pages.get(start) is not page
    ]


@pytest.fixture
def encoded_points(monkeypatch):
    """Counts the points written to blocks and to chunks."""
    counts, encode_block, encode_chunk = Counter(), block_codec._encode_block, chunk_codec._encode_chunk

    def count_points(name, encoded):
        counts[name] += encoded.point_count
        return encoded

    monkeypatch.setattr(
        block_codec, "_encode_block", lambda *arguments: count_points("blocks", encode_block(*arguments))
    )
    monkeypatch.setattr(
        chunk_codec, "_encode_chunk", lambda *arguments: count_points("chunks", encode_chunk(*arguments))
    )
    return counts


def test_a_seal_reads_no_points_and_stores_only_the_index_pages_that_change(modeled, small_sizes):
    publish_rounds(modeled, range(20))
    modeled.seal()
    before, statements = modeled.snapshot, []
    modeled.publish(FLEET[5], [3, 100], [-1, -2])
    query = modeled.database.query
    with patch.object(modeled.database, "query", lambda sql, *values: statements.append(sql) or query(sql, *values)):
        modeled.seal()
    assert statements and not [sql for sql in statements if "chunks" in sql or "blocks" in sql]
    assert len(list_changed_pages(before, modeled.snapshot)) == 1 < len(before.series_index.pages)
    modeled.assert_matches_model()


def test_compaction_brings_slow_series_together_and_moves_long_ones_into_chunks(modeled, small_sizes):
    for x in range(8):
        publish_rounds(modeled, [x])
        modeled.seal()
        modeled.finish_maintenance()
    blocks = modeled.snapshot.blocks
    assert (
        max(((blocks["first_address"] <= address) & (blocks["last_address"] >= address)).sum() for address in FLEET)
        <= 3
    )
    for x in range(8, 32):
        publish_rounds(modeled, [x])
        modeled.seal()
        modeled.finish_maintenance()
    rows = modeled.snapshot.series_index.get_rows(np.array(FLEET))
    assert (rows["block_count"] <= rows["count"] // 2).all()
    modeled.assert_matches_model()


def test_a_shuffled_backfill_is_rewritten_a_logarithmic_number_of_times(modeled, small_sizes, encoded_points):
    xs, seal_count = random.Random(0).sample(range(4096), 4096), 64
    with patch.multiple(compaction_plan, FAN_IN=4, TASK_POINTS=600):
        for part in np.split(np.array(xs), seal_count):
            modeled.publish(FLEET[0], part, part)
            modeled.seal()
            modeled.finish_maintenance()
    # Merging each seal into the chunks would write each point 32 times.
    assert encoded_points.total() <= 10 * len(xs)
    modeled.assert_matches_model()


def test_a_purge_seals_and_rewrites_only_what_it_touches(modeled, small_sizes, encoded_points):
    publish_rounds(modeled, range(10))
    modeled.seal()
    publish_rounds(modeled, [10])
    before, head_count = modeled.snapshot, modeled.domain_store.get_head_size()[0]
    encoded_points.clear()
    assert modeled.delete(Purge(0x00F04B00, 0x00F04B00)) == 0
    assert modeled.snapshot is before and not encoded_points

    assert modeled.delete(Purge(FLEET[9], FLEET[9], 9, 10)) == 2
    del modeled.model[FLEET[9]][9], modeled.model[FLEET[9]][10]
    assert modeled.domain_store.get_head_size()[0] == head_count - 1
    assert len(np.setdiff1d(before.blocks["id"], modeled.snapshot.blocks["id"])) == 1 < len(before.blocks)
    modeled.assert_matches_model()
    modeled.restart()
    assert not modeled.domain_store.jobs
    modeled.assert_matches_model()


def test_a_sweep_rewrites_only_the_blocks_with_expired_points(modeled, small_sizes):
    publish_rounds(modeled, range(10))
    modeled.seal()
    modeled.now += 5 * DAY
    publish_rounds(modeled, range(10, 20))
    modeled.seal()
    before = modeled.snapshot.blocks
    assert modeled.delete(Sweep(modeled.now // DAY, Retention(), {2: Retention(1)})) == 40
    removed = before[~np.isin(before["id"], modeled.snapshot.blocks["id"])]
    assert 0 < len(removed) <= 4 and set(removed["last_day"]) == {START_TIME // DAY}


def test_a_max_points_sweep_sorts_a_bounded_number_of_points(modeled, small_sizes):
    xs = random.Random(0).sample(range(10**6), 600)
    modeled.publish(np.resize(FLEET[:4], len(xs)), xs, xs)
    with patch.object(retention.np, "lexsort", wraps=np.lexsort) as lexsort:
        assert modeled.delete(Sweep(modeled.now // DAY, Retention(1000, 250), {})) == 350
    assert max(len(call.args[0][0]) for call in lexsort.call_args_list) < 100
    assert sorted(x for points in modeled.read(FLEET[:4]).values() for x, _ in points) == sorted(xs)[350:]


def test_a_corrupt_index_page_is_rebuilt_from_the_points(modeled, small_sizes):
    publish_rounds(modeled, range(20))
    modeled.seal()
    publish_rounds(modeled, [19, 20])
    modeled.seal()
    with modeled.database.write() as transaction:
        transaction.query("UPDATE series_pages SET data = ? WHERE first_address > ?", bytes(20), FLEET[10])
    assert "index page" in next(find_corruption(modeled.database))
    modeled.restart()
    modeled.assert_matches_model()
    assert modeled.reader.read_latest(np.array(FLEET)).y.tolist() == [20] * len(FLEET)
    modeled.finish_maintenance()
    assert modeled.reader.count_points(np.array(FLEET)).tolist() == [21] * len(FLEET)
    assert list(find_corruption(modeled.database)) == []


def test_compaction_quarantines_a_corrupt_block_and_goes_on(modeled, small_sizes):
    for x, y in ((0, 1), (0, 2), (1, 3), (2, 4)):
        modeled.publish(FLEET[:2], [x, x], [y, y])
        modeled.seal()
    with modeled.database.write() as transaction:
        transaction.query("UPDATE blocks SET data = ? WHERE id = ?", bytes(30), int(modeled.snapshot.blocks["id"][1]))
    modeled.finish_maintenance()
    assert len(modeled.snapshot.blocks) < 3
    assert modeled.read(FLEET[:1], 1) == {FLEET[0]: [(1, 3), (2, 4)]}
    with pytest.raises(CorruptionError, match="0001:4B00 to 0001:4B01"):
        modeled.read(FLEET[:1], 1, before=1)
    (message,) = find_corruption(modeled.database)
    assert "0001:4B00 to 0001:4B01" in message
