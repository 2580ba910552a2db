"""Estimates against exact fractions, NumPy and SciPy."""

from bisect import bisect_right

import numpy as np
import pytest
from scipy.interpolate import PchipInterpolator

from metric_broker.model.numbers import MAX
from metric_broker.query.operators.interpolation import estimate_values
from tests.query import curve_model
from tests.query.samples import MAX_DOUBLE, NOW, NUMERIC_Y_NAMES


def compute_estimates(sample, xs, interpolation, max_gap=None):
    context, options = sample.store.create_context(), sample.build_options(interpolation, max_gap)
    column = estimate_values(context, sample.selected_addresses, sample.encode_x(xs), options).column
    return sample.decode_column(column, len(xs))


def find_neighbors(points, x, count):
    row = bisect_right(points, x, key=lambda point: point[0])
    return points[max(row - count, 0) : row + count]


@pytest.mark.parametrize("extreme", [False, True])
def test_estimates_match_exact_fractions(samples, extreme):
    for sample, random in samples(extreme=extreme):
        points = sample.points
        for interpolation in curve_model.list_interpolations(sample):
            xs, max_gap = sample.choose_xs(random, 12)[int(random.integers(14)) :], sample.choose_max_gap(random)
            for x, actual in zip(xs, compute_estimates(sample, xs, interpolation, max_gap), strict=True):
                expected = curve_model.estimate_value(points, x, interpolation, max_gap)
                if expected is None or sample.dtype.y.is_discrete:
                    assert actual == expected
                elif interpolation != "linear" or x in sample.model:
                    assert repr(actual) == repr(float(expected))
                else:
                    size = max(abs(y) for _, y in find_neighbors(points, x, 1))
                    assert actual == pytest.approx(float(expected), abs=size * 1e-15 + 1e-323)


def test_linear_estimates_match_numpy(store):
    sample, random = store.generate_sample(4, 3000, y_names=["f64"])
    x, y = np.array(sample.points).T
    xs = random.uniform(x[0], x[-1] + 50, 2000)
    assert compute_estimates(sample, xs, "linear") == pytest.approx(np.interp(xs, x, y), abs=1e-12)


def test_a_spline_matches_scipy_through_two_points_on_each_side(samples):
    for sample, random in samples(y_names=NUMERIC_Y_NAMES):
        points, xs = sample.points, sample.choose_xs(random, 12)[int(random.integers(14)) :]
        for x, actual in zip(xs, compute_estimates(sample, xs, "spline"), strict=True):
            if not points[0][0] <= x < points[-1][0]:
                assert actual == curve_model.estimate_value(points, x, "previous")
                continue
            near, origin = find_neighbors(points, x, 2), find_neighbors(points, x, 1)[0][0]
            spline = PchipInterpolator([float(near_x - origin) for near_x, _ in near], [float(y) for _, y in near])
            assert actual == pytest.approx(float(spline(x - origin)), abs=1e-9)


def test_a_spline_never_overshoots_whatever_the_values(samples):
    for sample, random in samples(y_names=NUMERIC_Y_NAMES, extreme=True):
        points, xs, max_gap = sample.points, sample.choose_xs(random, 30), sample.choose_max_gap(random)
        for x, actual in zip(xs, compute_estimates(sample, xs, "spline", max_gap), strict=True):
            ends = [curve_model.estimate_value(points, x, side, max_gap) for side in ("previous", "next")]
            assert actual is None if None in ends else float(min(ends)) <= actual <= float(max(ends))


@pytest.mark.parametrize("scale", [1e-300, MAX_DOUBLE / 8])
def test_a_spline_keeps_its_shape_at_any_scale(store, scale):
    x, y, xs = [0, 3, 4, 9, 11], np.array([-8, -1, 7, 8, -8]), np.arange(12)
    sample = store.create_sample("cts_f64").publish(x, y * scale)
    assert np.array(compute_estimates(sample, xs, "spline")) / scale == pytest.approx(PchipInterpolator(x, y)(xs))


@pytest.mark.parametrize("interpolation", ["linear", "spline"])
def test_nanoseconds_count_in_2026(store, interpolation):
    sample = store.create_sample("cts_f64").publish([NOW + 1, NOW + 5], [0, 8])
    assert compute_estimates(sample, range(NOW, NOW + 7), interpolation) == [None, 0, 2, 4, 6, 8, 8]


def test_max_gap_counts_each_nanosecond_of_a_long_gap(store):
    sample = store.create_sample("cts_f64").publish([0, MAX], [1, 1])
    assert [compute_estimates(sample, [5], "linear", gap)[0] for gap in (MAX - 1, MAX, 10**30)] == [None, 1, 1]
