from metric_broker.store.blocks import block_cache
from metric_broker.store.blocks.block_cache import BlockCache


def test_domains_with_equal_block_ids_share_no_blob():
    first, second = BlockCache(), BlockCache()
    first.add_blobs({1: b"first"})
    assert (first.find_blobs([1, 2]), second.find_blobs([1])) == ({1: b"first"}, {})


def test_the_least_recently_used_blobs_of_any_domain_are_evicted(monkeypatch):
    monkeypatch.setattr(block_cache, "_CAPACITY_BYTES", 35_000)
    first, second, blob = BlockCache(), BlockCache(), bytes(10_000)
    for _ in range(2):
        first.add_blobs(dict.fromkeys([1, 2, 3], blob))
    assert list(first.find_blobs([1])) == [1]
    second.add_blobs({1: blob})
    assert (list(first.find_blobs([1, 2, 3])), list(second.find_blobs([1]))) == ([1, 3], [1])
