"""The parser, and the evaluator behind it, fuzzed: each query has a result or a clear error."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.query.promql.functions import FUNCTIONS
from metric_broker.query.promql.parser import parse_expression, parse_selector
from metric_broker.query.promql.range_functions import RANGE_FUNCTIONS
from metric_broker.store.metadata.label_view import Matcher
from tests.query.promql.memory_source import MemoryContext

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)

NUMBERS = ["0", "1", "-1", "1.5", "1e18", "1e300", "-1e300", "1e-9", "NaN", "Inf", "0x1F", "9" * 30]
DURATIONS = ["5m", "1ms", "1h30m", "0s", "-5m", "300y", "9999999y", "99999999999y", "9" * 30 + "s", *NUMBERS]
TOKENS = [*"(){}[],:\"'`\\#@$+-*/^%<= \n", "=~", "!~", "x", " offset ", " or ", "avg_over_time(", '"a"', "é"]

texts = st.text(st.characters(codec="utf-8"), max_size=20)
token_lists = st.lists(st.sampled_from(TOKENS + DURATIONS) | texts, max_size=12).map("".join)
VECTOR_TEMPLATES = [
    *(f"{name}({{0}})" for name in FUNCTIONS),
    *(f"{name}(({{0}})[10m:1m] offset {{3}})" for name in RANGE_FUNCTIONS),
    *(f"{name}(x[{{3}}] @ {{2}})" for name in RANGE_FUNCTIONS),
    *("{0} / {1}", "{0} > {2}", "{0} or {1}", "{0} * on () group_left {1}", "{0} unless {1}", "-({0})"),
    *("topk({2}, {0})", "quantile by (le) ({2}, {0})", "stddev({0})", "count_values('le', {0})", "absent({0})"),
    *("round({0}, {2})", "clamp({0}, {2}, 1)", "histogram_quantile({2}, {0})", "histogram_fraction({2}, 1, {0})"),
    *("vector({2})", "x offset {3}", "quantile_over_time({2}, x[{3}])", "predict_linear(x[{3}], {2})"),
]
expressions = st.recursive(
    st.sampled_from(["x", "missing"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(VECTOR_TEMPLATES),
        inner,
        inner,
        st.sampled_from(NUMBERS),
        st.sampled_from(DURATIONS),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def context():
    context = MemoryContext()
    for index, bound in enumerate(["1", "+Inf"]):
        context.add_samples({"__name__": "x", "le": bound}, {0: index, 60_000: 5 + index})
    return context


@seeded
@given(token_lists)
def test_any_text_is_parsed_or_rejected(query):
    with suppress(BadRequestError, LimitError):
        assert repr(parse_expression(query)) == repr(parse_expression(f" {query}\n"))


@seeded
@given(query=expressions)
def test_any_expression_gives_distinct_series_or_an_error(context, query):
    with suppress(BadRequestError, LimitError):
        series = context.query_range(query, [0, 60_000, 600_000])
        assert len({json.dumps(labels) for labels, _ in series}) == len(series)
        assert all(samples for _, samples in series)


@seeded
@given(
    st.lists(st.tuples(texts.filter(bool), st.sampled_from(["=", "!=", "=~", "!~"]), texts | token_lists), max_size=4)
)
def test_matchers_keep_any_name_and_value(triples):
    def quote(text):
        return json.dumps(text, ensure_ascii=False)

    query = ",".join(f"{quote(name)}{operator}{quote(value)}" for name, operator, value in triples)
    expected = [Matcher(name, value, "~" in operator, "!" in operator) for name, operator, value in triples]
    assert parse_selector(f"x{{{query}}}") == [Matcher("__name__", "x"), *expected]


def test_escapes_are_those_of_go():
    assert parse_expression(r'"\xc2\xb0\u00b0\101\n\\\""').value == '°°A\n\\"'


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("x{", "parse error"),
        ("", "parse error"),
        ('x{a="b}', "unterminated"),
        (r'x{a="\d"}', "unknown escape"),
        ('{a=~".*"}', "at least one non-empty matcher"),
        ('x{a="1" or a="2"}', "`or` between matchers"),
        ('x{"__name__"="y"}', "parse error"),
        ("rate(x)", "expected type matrix"),
        ("x @ NaN", "@ must be followed by"),
        ("x offset 9999999y", "parse error"),
        ("histogram_count(x)", "native histograms"),
        ("mad_over_time(x[1m])", "mad_over_time is experimental"),
        ("limitk(1, x)", "limitk is experimental"),
        ("x + fill(0) y", "experimental"),
    ],
)
def test_invalid_queries_name_their_cause(query, cause):
    with pytest.raises(BadRequestError, match=cause):
        parse_expression(query)


def test_the_deepest_allowed_expression_is_evaluated(context):
    depth = limits.PROMQL_OPERATORS
    assert len(context.query_instant("abs(" * depth + "x" + ")" * depth, 0)) == 2
    assert context.query_instant("x" + "+x" * depth, 0)[1][1] == {0: depth + 1}
    with pytest.raises(LimitError, match=f"{depth + 1} operators"):
        parse_expression("x" + "+x" * (depth + 1))
