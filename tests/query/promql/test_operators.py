"""Functions and operators of instant vectors, where Prometheus's scripts leave them out."""

import math
import random

import pytest

from metric_broker.query.promql.budget import EvaluationError
from tests.query.promql.memory_source import MemoryContext


def evaluate_value(query, context=None):
    ((_, samples),) = (context or MemoryContext()).query_instant(query, 0)
    return samples[0]


@pytest.mark.parametrize(
    "name", ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
)
def test_trigonometric_functions_match_the_math_module(name):
    for value in (-2, -0.5, 0, 0.25, 3):
        try:
            expected = getattr(math, name)(value)
        except ValueError:
            expected = math.nan
        assert evaluate_value(f"{name}(vector({value}))") == pytest.approx(expected, rel=1e-14, nan_ok=True)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("deg(vector(pi()))", 180),
        ("rad(vector(90))", math.pi / 2),
        ("-1 atan2 -1", -3 * math.pi / 4),
        ("-7 % 3", -1),
        ("-2 ^ 2", -4),
        ("atanh(vector(1))", math.inf),
        ("day_of_week(vector(-1))", 3),
        ("days_in_month(vector(951782400))", 29),
    ],
)
def test_constant_expressions(query, expected):
    assert evaluate_value(query) == pytest.approx(expected)


def create_histogram(counts_by_bound):
    context = MemoryContext()
    for bound, count in counts_by_bound.items():
        context.add_samples({"__name__": "h_bucket", "le": bound}, {0: count})
    return context


BUCKETS = {"10": 50, "1": 20, "+Inf": 100, "2.5": 40, "unknown": 7}


@pytest.mark.parametrize(
    ("call", "buckets", "expected"),
    [
        ("quantile(0.1", BUCKETS, 0.5),
        ("quantile(0.3", BUCKETS, 1.75),
        ("quantile(0.5", BUCKETS, 10),
        ("quantile(0.9", BUCKETS, 10),
        ("quantile(-1", BUCKETS, -math.inf),
        ("quantile(2", BUCKETS, math.inf),
        ("quantile(NaN", BUCKETS, math.nan),
        ("quantile(0.1", {"-2": 5, "0": 8, "+Inf": 10}, -2),
        ("quantile(0.5", {"1": 5, "2": 10}, math.nan),
        ("quantile(0.5", {"+Inf": 10}, math.nan),
        ("quantile(0.5", {"1": 0, "+Inf": 0}, math.nan),
        ("quantile(0.25", {"1": 2, "1.0": 3, "+Inf": 10}, 0.5),
        ("quantile(0.7", {"1": 6, "2": 4, "3": 8, "+Inf": 10}, 2.5),
        ("quantile(1", {"1": 10, "2": 10 + 1e-13, "+Inf": 10 + 2e-13}, 1),
        ("fraction(0.5, 1.75", BUCKETS, 0.2),
        ("fraction(-Inf, +Inf", BUCKETS, 1),
        ("fraction(10, 20", BUCKETS, 0),
        ("fraction(2, 1", BUCKETS, 0),
        ("fraction(-3, -1", {"-2": 5, "0": 8, "+Inf": 10}, 0.15),
        ("fraction(0, 1", {"1": 5}, math.nan),
    ],
)
def test_classic_histograms_interpolate_within_buckets(call, buckets, expected):
    actual = evaluate_value(f"histogram_{call}, h_bucket)", create_histogram(buckets))
    assert actual == pytest.approx(expected, nan_ok=True)


def test_histogram_quantile_uses_the_buckets_present_at_each_step():
    context = MemoryContext()
    for site, bound, counts in [
        ("A", "4", [10, 10]),
        ("A", "2", [None, 8]),
        ("A", "+Inf", [10, 10]),
        ("B", "+Inf", [1]),
    ]:
        samples = {index * 600_000: count for index, count in enumerate(counts) if count is not None}
        context.add_samples({"__name__": "h_bucket", "site": site, "le": bound}, samples)
    assert context.query_range("histogram_quantile(0.4, h_bucket)", [0, 600_000]) == [
        ({"site": "A"}, {0: 1.6, 600_000: 1}),
        ({"site": "B"}, {0: pytest.approx(math.nan, nan_ok=True)}),
    ]
    assert context.query_instant("histogram_quantile(0.4, missing)", 0) == []


TIMES = range(0, 6 * 600_000, 600_000)


@pytest.fixture(scope="module")
def sparse_fleet():
    """Series that come and go between steps, and whose label sets differ."""
    rng, context = random.Random(8), MemoryContext()
    for index in range(30):
        labels = {"__name__": rng.choice("ab"), "site": rng.choice(["", "A", "B"]), "unit": rng.choice(["", "1", "2"])}
        samples = {time: rng.choice([index, index + 0.5, math.nan]) for time in rng.sample(TIMES, 2)}
        context.add_samples({name: value for name, value in labels.items() if value}, samples)
    return context


@pytest.mark.parametrize(
    "query",
    [
        "sum by (site) (a)",
        "quantile without (site) (0.4, a)",
        "topk by (site) (2, a > -1)",
        "bottomk(time() / 1200, a > -1)",
        "count_values by (unit) ('value', a)",
        "a - b",
        "a >= bool on (site) group_left sum by (site) (b)",
        "max by (unit) (a) < ignoring (site) group_right b",
        "a or b",
        "a unless on (unit) b",
        "b and ignoring (unit) a",
        "label_replace(a, 'place', '${site}x$1$$', 'site', '(?P<site>A)')",
        "absent(a{site='A', unit='1'})",
        "scalar(b{site='B'})",
        "sum(missing) or topk(1, missing) or count_values('v', missing) or missing + missing or vector(1)",
    ],
)
def test_range_query_equals_its_instant_queries_in_label_order(sparse_fleet, query):
    expected = {}
    for time in TIMES:
        for labels, samples in sparse_fleet.query_instant(query, time):
            expected.setdefault(tuple(sorted(labels.items())), {}).update(samples)
    assert expected
    assert sparse_fleet.query_range(query, TIMES) == [
        (dict(labels), pytest.approx(samples, nan_ok=True)) for labels, samples in sorted(expected.items())
    ]


def test_duplicates_on_the_one_side_fail_only_where_they_coincide():
    context = MemoryContext()
    context.add_samples({"__name__": "flow", "site": "A"}, {0: 10, 600_000: 20, 1_200_000: 30})
    context.add_samples({"__name__": "info", "site": "A", "firmware": "1"}, {0: 1, 1_200_000: 1})
    context.add_samples({"__name__": "info", "site": "A", "firmware": "2"}, {600_000: 1, 1_200_000: 1})
    query = "flow * on (site) group_left (firmware) info"
    assert context.query_range(query, [0, 600_000]) == [
        ({"site": "A", "firmware": "1"}, {0: 10}),
        ({"site": "A", "firmware": "2"}, {600_000: 20}),
    ]
    with pytest.raises(EvaluationError, match=r'duplicate series for the match group \{site="A"\} on the right'):
        context.query_instant(query, 1_200_000)


def test_series_sort_by_the_bytes_of_their_labels():
    rng, context = random.Random(2), MemoryContext()
    values = {"".join(rng.choices("a\0é", k=rng.choice([1, 2, 8, 9, 17]))) for _ in range(80)} | {
        "a" * 16 + "b",
        "a" * 16,
    }
    for value in values:
        context.add_samples({"__name__": "x", "site": value}, {0: 1})
    assert [labels["site"] for labels, _ in context.query_range("x", [0, 1])] == sorted(values)
