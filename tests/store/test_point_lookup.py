"""Reads of a single x, which may take the short path through one page, against the model."""

import random

from metric_broker.store.scan import batches
from tests.store.test_reader import ADDRESSES, publish_randomly


def test_every_x_is_read_with_its_neighbors_whatever_overlaps_its_page(modeled, small_sizes, monkeypatch):
    find_point, results = batches.find_point, []

    def record_lookup(*arguments):
        results.append(find_point(*arguments))
        return results[-1]

    monkeypatch.setattr(batches, "find_point", record_lookup)
    rng, cursors = random.Random(1), dict.fromkeys(ADDRESSES, 0)
    for _ in range(12):
        publish_randomly(modeled, rng, cursors)
    modeled.seal()
    modeled.domain_store.compact()
    for step in (list, modeled.seal, list):
        step()
        for address in ADDRESSES:
            for stored_x in rng.choices(list(modeled.model[address]) or [0], k=30):
                x, neighbors = (
                    stored_x + rng.choice([-1, 0, 1]),
                    {"before": rng.randrange(3), "after": rng.randrange(3)},
                )
                expected = {address: modeled.get_expected(address, x, x, **neighbors)}
                assert modeled.read([address], x, x, **neighbors) == expected
        publish_randomly(modeled, rng, cursors)
    assert 100 < sum(result is not None for result in results) < len(results) - 100
