"""Prometheus's own test scripts: every float case in memory, and those with finite inputs on a server too."""

import re
from collections import Counter

import pytest

from metric_broker.model.errors import BadRequestError
from metric_broker.query.promql import syntax
from metric_broker.query.promql.parser import parse_expression
from tests.query.promql.memory_source import MemoryContext
from tests.query.promql.scripts import Series, parse_script
from tests.support.prometheus import PrometheusClient
from tests.support.requirements import require_sample_data

EXPERIMENTAL_FUNCTIONS = re.compile(
    r"\b(limitk|limit_ratio|mad_over_time|ts_of_\w+|sort_by_label\w*|double_exponential_smoothing)\("
)
DIFFERENT_MESSAGES = {
    r'count_values("a\xc5z", version)': "not valid UTF-8",  # rejected while parsing, not while evaluating
}
CASES_THAT_DEPEND_ON_HISTOGRAM_INPUTS = {
    *(f"aggregators:{line}" for line in (573,)),
    *(f"functions:{line}" for line in (47, 52, 92, 97, 264, 300, 347, 551, 660, 663, 666, 1061, 1065)),
    *(f"functions:{line}" for line in (1625, 1726, 1728, 1821, 1823, 1996)),
    *(f"operators:{line}" for line in (568, 592)),
}
"""Their float results count or compare native histograms, or change where one is the latest sample."""
PASSED_COUNTS = {
    "aggregators": 157,
    "functions": 312,
    "literals": 25,
    "operators": 206,
    "range_queries": 12,
    "selectors": 31,
}


def read_script(name):
    """`metric`, and a selector with no metric name, show series with built-in labels; the scripts mean neither."""
    text = (require_sample_data() / "promql" / f"{name}.test").read_text()
    text = re.sub(r"\bmetric\b(?![=\"'])", "renamed", text)
    for item in parse_script(text, name):
        if hasattr(item, "query"):
            item.query = re.sub(r"(?<![\w$])\{(?![^}]*__name__)", '{__name__=~".+",', item.query)
        yield item


def matches_any(query, label_sets):
    def matches(matcher, labels):
        value = labels.get(matcher.label, "")
        is_match = bool(re.fullmatch(matcher.value, value)) if matcher.is_regex else value == matcher.value
        return is_match != matcher.is_negated

    selectors = syntax.list_selectors(parse_expression(query)) if label_sets else []
    return any(all(matches(m, labels) for m in selector.matchers) for selector in selectors for labels in label_sets)


def run_script(name, create_target, can_load):
    """Return the number of cases with each outcome. A target has `add_samples`, `query_instant` and `query_range`."""
    outcomes, target, unloaded = Counter(), None, []
    for item in read_script(name):
        if item is None:
            target, unloaded = None, []
            continue
        target = target or create_target()
        if not isinstance(item, Series):
            outcomes[run_case(item, target, unloaded)] += 1
        elif can_load(item):
            target.add_samples(item.labels, item.samples)
        else:
            unloaded.append(item.labels)
    return outcomes


def run_case(case, target, unloaded):
    def evaluate():
        if case.is_instant:
            return target.query_instant(case.query, case.times_ms[0])
        return target.query_range(case.query, case.times_ms)

    if EXPERIMENTAL_FUNCTIONS.search(case.query):
        with pytest.raises(BadRequestError, match="experimental"):
            evaluate()
        return "experimental function"
    if case.location in CASES_THAT_DEPEND_ON_HISTOGRAM_INPUTS or any(series.has_histograms for series in case.expected):
        return "native histogram"
    if case.expected_string is not None:
        assert parse_expression(case.query) == syntax.String(case.expected_string)
    elif case.query not in DIFFERENT_MESSAGES and matches_any(case.query, unloaded):
        return "NaN or infinite input"
    elif case.is_failure:
        with pytest.raises(BadRequestError) as error:
            evaluate()
        assert DIFFERENT_MESSAGES.get(case.query, case.error_message) in str(error.value), case.location
    else:
        case.check_result(evaluate())
    return "passed"


@pytest.mark.parametrize("name", PASSED_COUNTS)
def test_every_float_case_passes(name):
    assert run_script(name, MemoryContext, lambda series: True)["passed"] == PASSED_COUNTS[name]


@pytest.mark.parametrize(("name", "passed_count"), [("aggregators", 88), ("functions", 270), ("operators", 170)])
def test_cases_with_finite_inputs_pass_on_a_server(domain, name, passed_count):
    groups = iter(range(1, 1000))

    def create_client():
        group = f"{next(groups):04X}"
        return PrometheusClient(domain.with_claims({"groups": [group], "flags": "PSW"}), group)

    assert run_script(name, create_client, Series.is_finite)["passed"] == passed_count
