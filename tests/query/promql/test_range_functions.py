"""Range functions, selectors and subqueries against a plain model, however the reader splits and summarizes."""

import itertools
import math
import random
import statistics
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest

from metric_broker.model import limits
from metric_broker.model.errors import LimitError
from metric_broker.query.cancellation import CancellationToken, QueryCancelledError
from metric_broker.query.promql import evaluator, reductions
from tests.query.promql.memory_source import MemoryContext


def compute_increase(samples, start, end, is_counter=True):
    (first_time, first), (last_time, last) = samples[0], samples[-1]
    change = last - first + is_counter * sum(a for (_, a), (_, b) in pairwise(samples) if b < a)
    span = last_time - first_time
    interval = span / (len(samples) - 1)
    to_start, to_end = (gap if gap < 1.1 * interval else interval / 2 for gap in (first_time - start, end - last_time))
    if is_counter and change > 0 and first >= 0:
        to_start = min(to_start, span * first / change)
    return change * (span + to_start + to_end) / span


def compute_regression(samples, end):
    return statistics.linear_regression([(time - end) / 1000 for time, _ in samples], [value for _, value in samples])


VALUE_MODELS = {
    "sum_over_time({})": math.fsum,
    "avg_over_time({})": statistics.fmean,
    "min_over_time({})": min,
    "max_over_time({})": max,
    "count_over_time({})": len,
    "present_over_time({})": lambda values: 1,
    "first_over_time({})": lambda values: values[0],
    "last_over_time({})": lambda values: values[-1],
    "stddev_over_time({})": np.std,
    "quantile_over_time(0.3, {})": lambda values: np.quantile(values, 0.3),
    "quantile_over_time(1, {})": max,
    "changes({})": lambda values: sum(a != b for a, b in pairwise(values)),
    "resets({})": lambda values: sum(b < a for a, b in pairwise(values)),
}
SAMPLE_MODELS = {
    "increase({})": compute_increase,
    "rate({})": lambda samples, start, end: compute_increase(samples, start, end) / (end - start) * 1000,
    "delta({})": lambda samples, start, end: compute_increase(samples, start, end, is_counter=False),
    "idelta({})": lambda samples, start, end: samples[-1][1] - samples[-2][1],
    "deriv({})": lambda samples, start, end: compute_regression(samples, end).slope,
}


def evaluate_model(template, samples, start, end):
    window = [(time, value) for time, value in sorted(samples.items()) if start < time <= end]
    if template in VALUE_MODELS:
        return VALUE_MODELS[template]([value for _, value in window]) if window else None
    return SAMPLE_MODELS[template](window, start, end) if len(window) > 1 else None


def create_fleet(rng):
    context, fleet = MemoryContext(rng), {}
    for sensor, count in enumerate([150, 1, 12, 150]):
        draw_value = rng.choice([lambda: rng.uniform(-5, 50), lambda: rng.randrange(3)])
        fleet[str(sensor)] = {time * 500: draw_value() for time in rng.sample(range(400), count)}
        context.add_samples({"__name__": "x", "sensor": str(sensor)}, fleet[str(sensor)])
    return context, fleet


def assert_results_match(actual, expected, query):
    expected = {
        sensor: pytest.approx(present, rel=1e-9, abs=1e-9)
        for sensor, samples in expected.items()
        if (present := {time: value for time, value in samples.items() if value is not None})
    }
    assert {labels["sensor"]: samples for labels, samples in actual} == expected, query


@pytest.mark.parametrize("template", [*VALUE_MODELS, *SAMPLE_MODELS])
def test_range_functions_match_the_model(template, monkeypatch):
    rng = random.Random(template)
    context, fleet = create_fleet(rng)
    monkeypatch.setattr(reductions, "_SAMPLES_PER_CALL", 100)
    for _ in range(12):
        monkeypatch.setattr(evaluator, "_CELLS_PER_SLICE", rng.choice([20, 10**6]))
        range_ms, offset_ms = rng.choice([500, 7000, 30_000, 150_000]), rng.choice([0, 1500, -4000])
        start, step = rng.randrange(-20, 300) * 500, rng.choice([500, 7000, 20_000])
        times = range(start, start + rng.choice([1, 16]) * step, step)
        query = template.format(f"x[{range_ms}ms] offset {offset_ms}ms")
        expected = {
            sensor: {t: evaluate_model(template, samples, t - offset_ms - range_ms, t - offset_ms) for t in times}
            for sensor, samples in fleet.items()
        }
        assert_results_match(context.query_range(query, times), expected, query)


@pytest.mark.parametrize("template", ["sum_over_time({})", "rate({})", "last_over_time({})"])
def test_subqueries_evaluate_at_multiples_of_their_step(template):
    rng = random.Random(template)
    context, fleet = create_fleet(rng)
    for _ in range(15):
        range_ms, inner_step, offset_ms = rng.choice([2000, 30_000]), rng.choice([3000, 7000]), rng.choice([0, 2500])
        start, step = rng.randrange(0, 150_000), rng.choice([1000, 45_000])
        times = range(start, start + 5 * step, step)
        query = template.format(f"max_over_time(x[4s] offset 1s)[{range_ms}ms:{inner_step}ms] offset {offset_ms}ms")
        expected = {}
        for sensor, samples in fleet.items():
            inner_times = range(0, 210_000, inner_step)
            inner = {t: evaluate_model("max_over_time({})", samples, t - 5000, t - 1000) for t in inner_times}
            inner = {time: value for time, value in inner.items() if value is not None}
            ends = {time: time - offset_ms for time in times}
            expected[sensor] = {t: evaluate_model(template, inner, end - range_ms, end) for t, end in ends.items()}
        assert_results_match(context.query_range(query, times), expected, query)


@pytest.fixture(scope="module")
def ramp():
    """`x` equals the time in seconds, every 10 s from 0 to 1000."""
    context = MemoryContext()
    context.add_samples({"__name__": "x"}, {time * 1000: time for time in range(0, 1001, 10)})
    return context


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("x @ 55", [50, 50, 50]),
        ("x @ 1m40s + x @ 1e+1", [110, 110, 110]),
        ("x @ start()", [100, 100, 100]),
        ("x @ end() offset 25s", [270, 270, 270]),
        ("x offset -1m @ -5", [50, 50, 50]),
        ("x offset 0s", [100, 200, 300]),
        ("timestamp(x @ 55.5)", [50, 50, 50]),
        ("timestamp(x offset 5s)", [90, 190, 290]),
        ("timestamp(abs(x @ 55))", [100, 200, 300]),
        ("x - x @ start()", [0, 100, 200]),
        ("sum_over_time(x[30s] @ 100)", [270, 270, 270]),
        ("quantile_over_time(time() / 400, x[50s] @ 100)", [70, 80, 90]),
        ("predict_linear(x[1m] @ 500, 10)", [110, 210, 310]),
        ("predict_linear(x[1m] offset 20s, 1_000)", [1100, 1200, 1300]),
        ("sum_over_time(x[20s:5s] @ 100)", [360, 360, 360]),
        ("count_over_time((x @ 10)[3m:])", [3, 3, 3]),
        ("min_over_time(vector(time())[5m:1m])", [-180, -60, 60]),
        ("max_over_time(sum_over_time(x[20s:10s])[1m:30s] offset 30s)", [110, 290, 530]),
        ("max_over_time((x @ end())[1m:10s] @ start())", [300, 300, 300]),
    ],
)
def test_at_and_offset_move_the_evaluation_time(ramp, query, expected):
    ((_, samples),) = ramp.query_range(query, [100_000, 200_000, 300_000])
    assert list(samples.values()) == pytest.approx(expected)


def test_instant_subquery_returns_its_steps(ramp):
    assert ramp.query_instant("(x * 2)[1m:25s] offset 10s", 110_000) == [({}, {50_000: 100, 75_000: 140, 100_000: 200})]
    assert ramp.query_instant("x[1s:1m]", 110_000) == []


def test_max_gap_is_the_lookback_of_its_series():
    context = MemoryContext()
    for sensor, max_gap in [("default", None), ("hourly", "1d"), ("strict", "10s")]:
        context.add_samples({"__name__": "x", "sensor": sensor}, {0: 1}, max_gap)
    times = [9999, 10_000, 299_999, 300_000, 86_399_999, 86_400_000]
    visible_times = {labels["sensor"]: list(samples) for labels, samples in context.query_range("x", times)}
    assert visible_times == {"default": times[:3], "hourly": times[:5], "strict": times[:1]}


def test_mean_is_finite_where_summaries_overflow():
    context = MemoryContext(random.Random(1))
    context.add_samples({"__name__": "x"}, dict.fromkeys(range(1, 31), 1.7e308))
    assert context.query_instant("avg_over_time(x[1s])", 30) == [({}, {30: pytest.approx(1.7e308)})]


@pytest.mark.parametrize(
    ("limit", "query", "cause"),
    [
        ("PROMQL_SAMPLES_TOUCHED", "sum(stddev_over_time(x[1h]))", "touch over 90 samples"),
        ("PROMQL_SAMPLES_HELD", "x[1h]", "hold 101 samples"),
        ("PROMQL_SAMPLES_HELD", "max_over_time(x[100y:1ms])", "hold 3,153,600,000,000 samples"),
        ("PROMQL_LABEL_CHARACTERS", f'label_join(x, "a", "{"-" * 50}", "b", "b", "b")', "over 90 characters"),
    ],
)
def test_costly_queries_stop_at_a_limit(ramp, monkeypatch, limit, query, cause):
    monkeypatch.setattr(limits, limit, 90)
    with pytest.raises(LimitError, match=cause):
        ramp.query_instant(query, 1_000_000)


def test_aggregate_over_more_cells_than_may_be_held_is_evaluated_in_slices(monkeypatch):
    context, fleet = create_fleet(random.Random(3))
    monkeypatch.setattr(evaluator, "_CELLS_PER_SLICE", 40)
    monkeypatch.setattr(limits, "PROMQL_SAMPLES_HELD", 100)
    times = range(200_000, 260_000, 1000)
    total = sum(samples[max(samples)] for samples in fleet.values())
    assert context.query_range("sum(x)", times) == [({}, pytest.approx(dict.fromkeys(times, total)))]
    with pytest.raises(LimitError, match="hold 240 samples"):
        context.query_range("x", times)


def test_cancellation_is_checked_within_one_costly_reduction(monkeypatch):
    context, check_counts = MemoryContext(), itertools.count()
    context.add_samples({"__name__": "x"}, dict.fromkeys(range(1000), 1))
    monkeypatch.setattr(reductions, "_SAMPLES_PER_CALL", 1000)
    context.check_cancelled = CancellationToken(lambda: next(check_counts) == 50).check
    with pytest.raises(QueryCancelledError):
        context.query_range("quantile_over_time(0.5, x[1h])", range(1000, 1100))


@pytest.mark.parametrize("quantile", [0, 0.1, 0.5, 0.9, 1])
def test_quantiles_of_ordered_repeated_and_random_values_match_numpy(quantile):
    noise = np.random.default_rng(0).normal(size=61)
    series = [noise, np.sort(noise), np.sort(noise)[::-1], noise.round(), np.sort(noise.round()), np.ones(61)]
    lows = np.arange(len(series)).repeat(61).reshape(-1, 61) * 61
    slices = reductions.Slices(np.concatenate(series), lows, lows + np.arange(1, 62))
    expected = [[np.quantile(values[:count], quantile) for count in range(1, 62)] for values in series]
    actual = reductions.reduce_slices(reductions.QUANTILE, slices, Mock(), np.array([quantile], np.float64))
    np.testing.assert_allclose(actual, expected, atol=1e-12)
