"""`raw` and `plot` against a dict."""

from itertools import groupby

import numpy as np
import pytest

from metric_broker.model.numbers import MAX
from metric_broker.query.axis import Bounds
from metric_broker.query.edges import generate_spaced_xs
from metric_broker.query.operators import raw
from metric_broker.query.operators.buckets import read_plot_points


def choose_bounds(sample, random):
    first_x, until = sample.encode_x(sorted(sample.choose_xs(random, 4)[2:4])).tolist()
    return Bounds(first_x, until - 1, sample.is_time)


def list_expected_points(sample, bounds, descending):
    """Return address, x and the bits of y, for all series that are selected with `sample`."""
    points = []
    for address in sample.selected_addresses.tolist():
        x, y = sample.store.samples_by_address[address].encode_points()
        is_inside = (bounds.first_x <= x) & (x <= bounds.last_x)
        series_points = zip(x[is_inside].tolist(), y[is_inside].tolist(), strict=True)
        points += [(address, *point) for point in series_points][:: -1 if descending else 1]
    return points


def list_points(batches):
    points = []
    for batch in batches:
        assert batch.row_counts.all()
        addresses = batch.addresses.repeat(batch.row_counts)
        points += zip(addresses.tolist(), batch.x.tolist(), batch.columns["y"].y.tolist(), strict=True)
    return points


def test_a_stream_has_the_last_write_of_each_x_bit_for_bit(samples):
    for sample, random in samples(extreme=True):
        context, addresses, bounds = (
            sample.store.create_context(),
            sample.selected_addresses,
            choose_bounds(sample, random),
        )
        for case_bounds, descending, limit in (
            (Bounds(), False, None),
            (bounds, True, None),
            (bounds, False, int(random.integers(1, 60))),
        ):
            batches = raw.stream_points(context, addresses, case_bounds, descending=descending, limit=limit)
            assert list_points(batches) == list_expected_points(sample, case_bounds, descending)[:limit]


def test_replaced_points_are_counted_once(store):
    for seed in range(12):
        sample, _ = store.generate_sample(seed, 150)
        assert store.domain_store.reader.count_points(np.array([sample.address])).tolist() == [len(sample.model)]


@pytest.mark.parametrize("descending", [False, True])
def test_pages_are_full_and_add_up_to_the_range(samples, descending):
    for sample, random in samples():
        context, addresses, bounds = (
            sample.store.create_context(),
            sample.selected_addresses,
            choose_bounds(sample, random),
        )
        expected = list_expected_points(sample, bounds, descending)
        limit, token = len(expected) // int(random.integers(1, 6)) or 1, None
        for offset in range(0, len(expected) or 1, limit):
            batches, token = raw.read_page(context, addresses, bounds, descending=descending, limit=limit, token=token)
            assert list_points(batches) == expected[offset : offset + limit]
            assert (token is None) == (offset + limit >= len(expected))
            listed_addresses = [address for batch in batches for address in batch.addresses.tolist()]
            assert listed_addresses == sorted(set(listed_addresses))


def test_a_plot_keeps_four_points_of_each_column_and_both_neighbors(samples):
    for sample, random in samples(extreme=True):
        columns = generate_spaced_xs(choose_bounds(sample, random), int(random.choice([1, 3, 40, 500])), round_up=True)
        edges, points = sample.decode_x(columns), sample.points
        expected = [point for point in points if point[0] < edges[0]][-1:]
        expected += [point for point in points if point[0] >= edges[-1]][:1]
        inside = [point for point in points if edges[0] <= point[0] < edges[-1]]
        indexes = iter(columns.searchsorted(sample.encode_x([x for x, _ in inside]), "right").tolist())
        for _, run in groupby(inside, lambda _, indexes=indexes: next(indexes)):
            run = list(run)
            expected += [run[0], run[-1], min(run, key=build_sort_key), max(run, key=build_sort_key)]
        offsets, x, y = read_plot_points(sample.store.create_context(), sample.selected_addresses, columns)
        assert sample.decode_points(x[offsets[-2] :], y[offsets[-2] :]) == sorted(set(expected))


def build_sort_key(point):
    return point[1], not repr(point[1]).startswith("-")


def test_the_first_and_the_last_nanosecond_can_be_read(store):
    address = store.create_sample("cts_u8").publish([0, MAX], [1, 2]).address
    for _ in range(2):
        arguments = (store.create_context(), np.array([address]), Bounds())
        first_page, token = raw.read_page(*arguments, descending=False, limit=1, token=None)
        second_page, last_token = raw.read_page(*arguments, descending=False, limit=1, token=token)
        assert (list_points(first_page + second_page), last_token) == ([(address, 0, 1), (address, MAX, 2)], None)
        store.seal()
