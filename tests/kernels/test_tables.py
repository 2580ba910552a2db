"""The hash table and the string table, against dicts."""

import random

import numpy as np

from metric_broker.kernels.hash_table import NOT_FOUND, IntTable
from metric_broker.kernels.string_table import StringTable


def test_int_table_numbers_keys_in_order_of_insertion():
    rng, table, model = random.Random(1), IntTable(), {}
    universe = [0, -1, 2**63 - 1, -(2**63), *(n << 32 for n in range(500)), *range(2000)]
    for size in (0, 1, 5, 100, 3000, 0, 3000):
        keys = rng.choices(universe, k=size)
        assert table.find(np.array(keys, np.int64)).tolist() == [model.get(key, NOT_FOUND) for key in keys]
        expected = [model.setdefault(key, len(model)) for key in keys]
        assert table.insert(np.array(keys, np.int64)).tolist() == expected
    table.reserve(100_000)
    assert table.find(np.array(list(model))).tolist() == list(range(len(model)))


def test_string_table_returns_each_string_by_its_code():
    rng, table, model = random.Random(2), StringTable(), {"": 0}
    for size in (0, 1, 7, 200, 3000, 3000):
        strings = [
            "".join(rng.choices(["a", "\0", "°", "eight_by", "\ud800"], k=rng.randrange(6))) for _ in range(size)
        ]
        strings += ["x" * 5000] * (size == 200)
        assert table.find_strings(strings).tolist() == [model.get(string, NOT_FOUND) for string in strings]
        codes = table.intern_strings(strings)
        assert codes.tolist() == [model.setdefault(string, len(model)) for string in strings]
        assert table.decode(codes) == strings
    assert table.intern_strings(list(model)).tolist() == list(range(len(model)))
    for prefix in ("", "a", "eight_by°"):
        matches = table.filter_by_prefix(np.arange(len(model)), prefix.encode())
        assert table.decode(matches) == [string for string in model if string.startswith(prefix)]
