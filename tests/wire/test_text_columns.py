"""The kernels that write and join columns of text, against Python's own formatting."""

import numpy as np
import orjson
import pytest

from metric_broker.model.addresses import format_address
from metric_broker.model.times import MAX_TIME, format_time
from metric_broker.wire.json import columns
from metric_broker.wire.text_columns import TextColumn, concatenate_columns


def list_rows(packed):
    return [bytes(packed.data[start:end]) for start, end in zip(*packed.column[1:], strict=True)]


def test_concatenation_matches_bytes_join():
    random = np.random.default_rng(1)
    for _ in range(200):
        row_count = int(random.integers(6))
        texts = [[random.bytes(int(random.integers(20))) for _ in range(row_count)] for _ in range(2)]
        prefix, suffix = random.bytes(int(random.integers(10))), random.bytes(int(random.integers(10)))
        order = random.permutation(row_count)
        first, second = TextColumn.from_texts(texts[0]), TextColumn.from_texts(texts[1]).take(order).trim_end(2)
        expected = [prefix + texts[0][row] + texts[1][order[row]][:-2] + suffix for row in range(row_count)]
        assert list_rows(concatenate_columns(prefix, first, second, suffix)) == expected


def generate_group(random, cell_format, has_long_doubles):
    """Return values, and their JSON forms."""
    count = int(random.integers(5))
    integers = random.integers(-(2**63), 2**63 - 1, count) >> random.integers(64, size=count)
    if cell_format == columns.DOUBLE:
        doubles = random.normal(0, 1000, count).round(int(random.integers(5)))
        specials = [np.nan, -np.inf, -0.0, *([5e-324, -1.7976931348623157e308, 1 / 3, 1e8] * has_long_doubles)]
        doubles = np.where(random.random(count) < 0.4, random.choice(specials, count), doubles)
        return doubles.view(np.int64), doubles.tolist()
    values, format_value = {
        columns.TIME: (integers & MAX_TIME, format_time),
        columns.ADDRESS: (integers & 0xFFFF_FFFF, format_address),
        columns.INTEGER: (integers >> 32, int),
        columns.QUOTED_SIGNED: (integers, str),
        columns.QUOTED_UNSIGNED: (integers, lambda value: str(value % 2**64)),
    }[cell_format]
    return values, list(map(format_value, values.tolist()))


@pytest.mark.parametrize("is_json", [True, False])
@pytest.mark.parametrize("has_long_doubles", [False, True])
def test_cells_of_mixed_formats_match_orjson(is_json, has_long_doubles):
    random = np.random.default_rng(2)
    for _ in range(200):
        formats = random.integers(6, size=8)
        groups = [generate_group(random, cell_format, has_long_doubles) for cell_format in formats]
        values, forms = np.concatenate([group[0] for group in groups]), [form for group in groups for form in group[1]]
        is_valid = random.random(len(values)) < 0.9
        expected = [orjson.dumps(form if valid else None) + b"," for form, valid in zip(forms, is_valid, strict=True)]
        if not is_json:
            expected = [cell.replace(b'"', b"").replace(b"null", b"") for cell in expected]
        offsets = np.cumsum([0, *(len(group[0]) for group in groups)])
        assert list_rows(columns.encode_cells(values, formats, offsets, is_valid, is_json=is_json)) == expected


def test_groups_without_a_validity_mask_match_orjson():
    random = np.random.default_rng(3)
    times = np.arange(24 * 60) * 61 * 10**9
    doubles = np.concatenate([random.normal(0, 1000, 200).round(decimals) for decimals in range(7)])
    for extra_doubles in ([0.9995, 999.999, 99_999_999.999, -0.0, np.nan], [1 / 3]):
        numbers = np.append(doubles, extra_doubles)
        values = np.concatenate((times, numbers.view(np.int64), times))
        offsets = np.cumsum([0, len(times), len(numbers), len(times)])
        cells = columns.encode_cells(values, np.array([columns.TIME, columns.DOUBLE, columns.TIME]), offsets)
        texts = list(map(format_time, times.tolist()))
        assert list_rows(cells) == [orjson.dumps(form) + b"," for form in (*texts, *numbers.tolist(), *texts)]
