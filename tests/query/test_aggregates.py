"""Every function of `aggregate` against exact fractions."""

from bisect import bisect_left
from collections import Counter
from fractions import Fraction
from itertools import islice, pairwise

import numpy as np
import pytest

from metric_broker.model import limits
from metric_broker.model.errors import LimitError
from metric_broker.model.times import DAY, SECOND
from metric_broker.query.operators.aggregation import compute_aggregates
from tests.query import curve_model
from tests.query.samples import MAX_DOUBLE, NOW, NUMERIC_Y_NAMES, SimulatedStore

TENTH = Fraction(1, 10) - Fraction(1, 10**15), Fraction(1, 10) + Fraction(1, 10**15)
"""With the tolerance that makes decimals such as 1.0 and 0.9 differ by 10 %."""


def aggregate_sample(sample, edges, functions, interpolation="linear", max_gap=None):
    context, options = sample.store.create_context(), sample.build_options(interpolation, max_gap)
    columns = compute_aggregates(context, sample.selected_addresses, sample.encode_x(edges), functions, options)
    return list(zip(*(sample.decode_column(columns[name], len(edges) - 1) for name in functions), strict=True))


def split_rows(points, edges):
    return [slice(*ends) for ends in pairwise(bisect_left(points, (edge,)) for edge in edges)]


def compute_counter_steps(ys):
    """Follow the manual's wording: remove the dropouts, and then classify each drop."""
    steps, previous = [], ys[0]
    for index, y in enumerate(ys):
        if not y and previous > 0:
            next_nonzero = next((ys[later] for later in range(index, len(ys)) if ys[later]), 0)
            if 0 <= next_nonzero - previous <= previous * TENTH[1]:
                steps.append(0)
                continue
        steps.append(y if y < previous and previous - y >= abs(previous) * TENTH[0] else y - previous)
        previous = y
    return steps


def assert_close(actual, exact, size):
    """The tolerance is proportional to `size`, the magnitude of the terms. A result beyond a double is null."""
    error = Fraction(size) / 10**12 + Fraction(1e-290)
    if actual is None:
        assert abs(exact) + error > MAX_DOUBLE
    else:
        assert abs(Fraction(actual) - exact) <= error


@pytest.mark.parametrize("extreme", [False, True])
def test_functions_of_stored_points_match_a_dict(samples, extreme):
    for sample, random in samples(extreme=extreme):
        points, edges = sample.points, sample.choose_edges(random)
        actual = aggregate_sample(sample, edges, ["count", "min", "max", "first", "last", "sum", "mean"])
        for (*exact, total, mean), rows in zip(actual, split_rows(points, edges), strict=True):
            ys = [y for _, y in points[rows]]
            assert exact == ([len(ys), min(ys), max(ys), ys[0], ys[-1]] if ys else [0, None, None, None, None])
            if not ys or sample.dtype.y.is_discrete:
                assert (total, mean) == (None, None)
                continue
            expected, size = sum(map(Fraction, ys)), Fraction(max(map(abs, ys)))
            assert_close(total, expected, size * len(ys))
            assert_close(mean, expected / len(ys), size)
            assert float(min(ys)) <= mean <= float(max(ys))


@pytest.mark.parametrize("extreme", [False, True])
def test_each_step_of_a_counter_counts_where_its_later_point_lies(samples, extreme):
    for sample, random in samples(y_names=NUMERIC_Y_NAMES, extreme=extreme):
        points, edges = sample.points, sample.choose_edges(random)
        ys = [Fraction(y) for _, y in points]
        rises = compute_counter_steps(ys)
        for (actual,), rows in zip(
            aggregate_sample(sample, edges, ["increase"]), split_rows(points, edges), strict=True
        ):
            size = sum(map(abs, rises[rows]))
            if not rises[rows]:
                assert actual is None
            elif actual is not None or size < MAX_DOUBLE:
                assert_close(actual, sum(rises[rows]), size)


def test_delta_is_the_difference_of_the_estimates_at_the_edges(samples):
    for sample, random in samples(y_names=NUMERIC_Y_NAMES):
        points, edges, max_gap = sample.points, sample.choose_edges(random), sample.choose_max_gap(random)
        interpolation = str(random.choice(curve_model.list_interpolations(sample)))
        expected = []
        for start, until in pairwise(edges):
            start_y, end_y = (curve_model.estimate_value(points, x, interpolation, max_gap) for x in (start, until))
            start_y = points[0][1] if start < points[0][0] < until else start_y
            expected.append(None if None in (start_y, end_y) else float(end_y - start_y))
        actual = [delta for (delta,) in aggregate_sample(sample, edges, ["delta"], interpolation, max_gap)]
        assert actual == pytest.approx(expected, abs=1e-9)


def compute_actual_and_segments(sample, random, functions):
    points, edges, max_gap = sample.points, sample.choose_edges(random), sample.choose_max_gap(random)
    if len(points) > 1000:  # fractions are slow
        edges = [points[row][0] for row in range(7000, len(points), 700)[:4]] or edges[:2]
    interpolation, now = str(random.choice(curve_model.list_interpolations(sample))), NOW if sample.is_time else None
    effective = "previous" if functions == ["durations"] and interpolation == "linear" else interpolation
    expected = [list(curve_model.split_segments(points, *ends, effective, max_gap, now)) for ends in pairwise(edges)]
    return zip(aggregate_sample(sample, edges, functions, interpolation, max_gap), expected, strict=True)


@pytest.mark.parametrize("extreme", [False, True])
def test_integrals_match_the_area_under_the_curve(samples, extreme):
    for sample, random in samples(y_names=NUMERIC_Y_NAMES, extreme=extreme):
        size, unit = Fraction(max(map(abs, sample.model.values()))), SECOND if sample.is_time else 1
        for (integral, mean), segments in compute_actual_and_segments(
            sample, random, ["integral", "time_weighted_mean"]
        ):
            if not segments:
                assert (integral, mean) == (None, None)
                continue
            covered, area = sum(length for length, _ in segments), sum(length * Fraction(y) for length, y in segments)
            assert_close(integral, area / unit, size * covered / unit)
            assert mean is not None
            assert_close(mean, area / covered, size)


def test_durations_match_the_time_in_each_state(samples):
    for sample, random in samples(y_names=["d8", "d64", "i8", "u64"], extreme=True):
        for (actual,), segments in compute_actual_and_segments(sample, random, ["durations"]):
            expected = Counter()
            for length, state in segments:
                expected[state] += float(length / (SECOND if sample.is_time else 1))
            assert actual == (pytest.approx(expected, rel=1e-9, abs=0) if segments else None)


def test_an_integral_matches_numpy_trapezoid_for_a_line_and_for_a_spline(store):
    sample, _ = store.generate_sample(4, 3000, y_names=["f64"])
    x, y = np.array(sample.points).T
    for interpolation in ("linear", "spline"):
        assert aggregate_sample(sample, [-1e300, 1e300], ["integral"], interpolation) == [
            pytest.approx([np.trapezoid(y, x)])
        ]


@pytest.mark.parametrize("y", [0.1, 23.7, MAX_DOUBLE, -MAX_DOUBLE, 5e-324])
def test_the_mean_of_a_constant_is_that_constant(store, y):
    sample = store.create_sample("cts_f64").publish(np.arange(3000) ** 2 * 7, [y] * 3000)
    edges = [0, 30, 1000, 10**6, 10**9]
    assert aggregate_sample(sample, edges, ["mean", "time_weighted_mean", "p37", "stddev"]) == [(y, y, y, 0)] * 4


def test_a_small_step_of_a_large_counter_is_exact(store):
    sample = store.create_sample("cts_u64").publish([1, 2, 3], [2**64 - 4, 2**64 - 3, 2**64 - 1])
    assert aggregate_sample(sample, [0, 3, 9], ["increase"]) == [(1,), (2,)]


def test_previous_holds_until_now_or_for_max_gap(store):
    sample = store.create_sample("cts_d8").publish([NOW - 100 * SECOND], [7])
    edges = [0, NOW - 10 * SECOND, NOW + SECOND, NOW + DAY]
    assert aggregate_sample(sample, edges, ["durations"], "previous") == [({7: 90},), ({7: 10},), (None,)]
    assert aggregate_sample(sample, edges, ["durations"], "previous", 30 * SECOND) == [({7: 30},), (None,), (None,)]
    assert aggregate_sample(sample, edges, ["durations"], "next") == [(None,)] * 3


def test_the_curve_and_estimates_agree_on_a_gap_one_nanosecond_too_long(store):
    sample = store.create_sample("cts_f64").publish([0, 400 * DAY + 1], [1, 1])
    assert aggregate_sample(sample, [1, 2], ["delta", "time_weighted_mean"], "linear", 400 * DAY) == [(None, None)]


@pytest.mark.parametrize(
    ("ys", "expected"),
    [
        ([5200.4, 5200.6, 5200.5, 5200.9], 0.5),
        ([8100, 8101, 0, 8102, 8103], 3),
        ([100, 110, 5, 20], 30),
        ([100, 90], 90),
        ([100, 90.5], -9.5),
        ([1.0, 0.9], 0.9),
        ([100, 0, -0.0, 0, 110], 10),
        ([1.0, 0, 1.1], 1.1 - 1.0),
        ([100, 0, 100], 0),
        ([100, 0, 111], 111),
        ([100, 0, 3, 4], 4),
        ([0, 0, 7], 7),
    ],
)
def test_increase_separates_jitter_resets_and_dropouts(store, ys, expected):
    sample = store.create_sample("cts_f64").publish(range(len(ys)), ys)
    assert aggregate_sample(sample, [0, 9], ["increase"]) == [(expected,)]


def test_increase_finds_a_dropout_that_began_before_the_range():
    random, store = np.random.default_rng(3), SimulatedStore()
    for _ in range(60):
        is_zero = (random.random(12) < 0.5).repeat(5)
        ys = np.where(is_zero, 0, 1000 + random.integers(-1, 9, 60).cumsum())
        xs = random.integers(1, 10 ** int(random.integers(2, 16)), 60).cumsum().tolist()
        sample, start = store.create_sample("cts_u32").publish(xs, ys), int(random.integers(59))
        actual = aggregate_sample(sample, [*xs[start:], xs[-1] + 1], ["increase"])
        assert [step for (step,) in actual] == compute_counter_steps(ys.tolist())[start:]


@pytest.mark.parametrize("extreme", [False, True])
def test_stddev_and_percentiles_match_numpy(samples, extreme):
    for sample, random in samples(extreme=extreme):
        points, edges, percents = sample.points, sample.choose_edges(random), [0, int(random.integers(1, 100)), 100]
        actual = aggregate_sample(sample, edges, ["stddev", "median", *(f"p{percent}" for percent in percents)])
        for values, rows in zip(actual, split_rows(points, edges), strict=True):
            ys = np.array([float(y) for _, y in points[rows]])
            if not len(ys) or sample.dtype.y.is_discrete:
                assert values == (None,) * 5
                continue
            # NumPy's own intermediate results overflow near the largest double.
            scale = np.ldexp(1.0, np.clip(np.frexp(np.abs(ys).max())[1] - 1, -1000, 1000))
            expected = np.array([np.std(ys / scale), *np.percentile(ys / scale, [50, *percents])]) * scale
            assert values == pytest.approx(expected, rel=1e-12, abs=np.abs(ys).max() * 1e-15 + 1e-320)


def test_functions_give_the_same_values_together_as_alone(samples):
    functions = ["count", "mean", "last", "stddev", "p90", "increase", "delta", "integral", "durations"]
    for sample, random in islice(samples(), 12):
        edges = sample.choose_edges(random)
        together = zip(*aggregate_sample(sample, edges, functions, "previous"), strict=True)
        for function, values in zip(functions, together, strict=True):
            for value, (alone,) in zip(values, aggregate_sample(sample, edges, [function], "previous"), strict=True):
                assert value == (alone and pytest.approx(alone))


def test_a_percentile_of_too_many_points_is_rejected(store, monkeypatch):
    monkeypatch.setattr(limits, "PERCENTILE_POINTS", 400_000)
    sample = store.create_sample("cts_u32").publish(np.arange(600_001), np.arange(600_001))
    store.seal()
    assert aggregate_sample(sample, [0, 300_001, 600_001], ["median"]) == [(150_000,), (450_000.5,)]
    with pytest.raises(LimitError, match="percentile_points=400000"):
        aggregate_sample(sample, [0, 600_001], ["median"])
