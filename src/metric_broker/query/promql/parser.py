"""Parses PromQL with promql-parser, and converts its tree to that of `syntax.py`."""

import math
from datetime import timedelta
from typing import Any

import promql_parser

from metric_broker.model.errors import BadRequestError, BrokerError
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.query.promql import syntax
from metric_broker.query.promql.lexer import MAX_TIME_MS, MaskedQuery, mask_literals
from metric_broker.query.promql.syntax import Expression, Grouping, Selector
from metric_broker.store.metadata.label_view import Matcher
from metric_broker.store.metadata.patterns import Pattern, parse_alternatives

DEFAULT_SUBQUERY_STEP_MS = 60_000
"""Prometheus's default evaluation interval."""

_NATIVE_HISTOGRAM_FUNCTIONS = {f"histogram_{statistic}" for statistic in ("avg", "count", "sum", "stddev", "stdvar")}
_EXPERIMENTAL_AGGREGATIONS = {"limitk", "limit_ratio"}


def parse_expression(query: str) -> Expression:
    """Return the tree of `query`.

    Raises `BadRequestError` if it is invalid or unsupported, and `LimitError` if it is too large.
    """
    masked = mask_literals(query)
    try:
        return _TreeConverter(masked).convert_node(promql_parser.parse(masked.text))
    except BrokerError:
        raise
    except BaseException as error:
        # On a duration such as `[1e300]` the library panics, with an exception whose class cannot be imported.
        if isinstance(error, ValueError | OverflowError) or type(error).__name__ == "PanicException":
            cause = masked.restore_strings(str(error)[:300])
            raise BadRequestError(f"parse error in {query[:200]!r}: {cause}") from None
        raise


def parse_selector(text: str, parameter: str = "select") -> list[Matcher]:
    """Return the matchers of a plain selector. `parameter` names the text in errors."""
    node = parse_expression(text)
    if not isinstance(node, Selector) or node != Selector(node.matchers):
        raise BadRequestError(f'{parameter} ({text[:200]!r}) must be a plain selector, such as boiler_temp{{site="A"}}')
    return list(node.matchers)


class _TreeConverter:
    def __init__(self, masked: MaskedQuery) -> None:
        self._masked = masked

    def convert_node(self, node: Any) -> Expression:
        match node:
            case promql_parser.VectorSelector():
                return self._convert_selector(node)
            case promql_parser.MatrixSelector():
                return syntax.RangeSelector(self._convert_selector(node.vector_selector), _convert_range(node.range))
            case promql_parser.Call():
                return self._convert_call(node)
            case promql_parser.AggregateExpr():
                return self._convert_aggregation(node)
            case promql_parser.BinaryExpr():
                return self._convert_binary(node)
            case promql_parser.NumberLiteral():
                return syntax.Number(node.val)
            case promql_parser.StringLiteral():
                return syntax.String(self._restore_string(node.val))
            case promql_parser.ParenExpr():
                return self.convert_node(node.expr)
            case promql_parser.UnaryExpr():
                return syntax.Binary("*", self.convert_node(node.expr), syntax.Number(-1.0))
        step_ms = DEFAULT_SUBQUERY_STEP_MS if node.step is None else _convert_range(node.step)
        operand, range_ms = self.convert_node(node.expr), _convert_range(node.range)
        return syntax.Subquery(operand, range_ms, step_ms, _convert_duration(node.offset), self._convert_at(node.at))

    def _convert_selector(self, node: Any) -> Selector:
        if node.matchers.or_matchers:
            raise BadRequestError("parse error: `or` between matchers is not PromQL; put it between two selectors")
        operators = promql_parser.MatchOp
        matchers = [Matcher(METRIC_LABEL, node.name)] if node.name else []
        matchers += [
            Matcher(
                self._restore_string(matcher.name),
                self._restore_string(matcher.value),
                is_regex=matcher.op in (operators.Re, operators.NotRe),
                is_negated=matcher.op in (operators.NotEqual, operators.NotRe),
            )
            for matcher in node.matchers.matchers
        ]
        if node.name and any(matcher.label == METRIC_LABEL for matcher in matchers[1:]):
            raise BadRequestError(f"parse error: metric name must not be set twice: {node.name} and a matcher")
        if all(_matches_empty_value(matcher) for matcher in matchers):
            raise BadRequestError("parse error: vector selector must contain at least one non-empty matcher")
        return Selector(tuple(matchers), _convert_duration(node.offset), self._convert_at(node.at))

    def _convert_call(self, node: Any) -> syntax.Call:
        name = node.func.name
        if node.func.experimental:
            raise BadRequestError(f"The function {name} is experimental in Prometheus, and is not supported")
        if name in _NATIVE_HISTOGRAM_FUNCTIONS:
            raise BadRequestError(f"The function {name} needs native histograms, which are not supported")
        return syntax.Call(name, tuple(self.convert_node(argument) for argument in node.args))

    def _convert_aggregation(self, node: Any) -> syntax.Aggregation:
        if (operator := str(node.op)) in _EXPERIMENTAL_AGGREGATIONS:
            raise BadRequestError(f"The aggregation {operator} is experimental in Prometheus, and is not supported")
        grouping = Grouping()
        if (modifier := node.modifier) is not None:
            is_excluding = modifier.type == promql_parser.AggModifierType.Without
            grouping = Grouping(self._restore_labels(modifier.labels), is_excluding)
        parameter = None if node.param is None else self.convert_node(node.param)
        return syntax.Aggregation(operator, self.convert_node(node.expr), grouping, parameter)

    def _convert_binary(self, node: Any) -> syntax.Binary:
        operands = str(node.op), self.convert_node(node.lhs), self.convert_node(node.rhs)
        if (modifier := node.modifier) is None:
            return syntax.Binary(*operands)
        if modifier.fill_values.lhs is not None or modifier.fill_values.rhs is not None:
            raise BadRequestError("The fill modifiers are experimental in Prometheus, and are not supported")
        matching = Grouping(is_excluding=True)
        if modifier.matching is not None:
            is_excluding = modifier.matching.type == promql_parser.LabelModifierType.Exclude
            matching = Grouping(self._restore_labels(modifier.matching.labels), is_excluding)
        cardinalities = promql_parser.VectorMatchCardinality
        if modifier.card not in (cardinalities.ManyToOne, cardinalities.OneToMany):
            return syntax.Binary(*operands, modifier.return_bool, matching)
        is_left = modifier.card == cardinalities.ManyToOne
        included_labels = self._restore_labels(modifier.group_labels or [])
        return syntax.Binary(*operands, modifier.return_bool, matching, "left" if is_left else "right", included_labels)

    def _convert_at(self, modifier: Any) -> syntax.EvaluationTime:
        if modifier is None:
            return None
        if modifier.type == promql_parser.AtModifierType.At:
            return self._masked.times_ms[int(modifier.at.timestamp())]
        return "start" if modifier.type == promql_parser.AtModifierType.Start else "end"

    def _restore_string(self, text: str) -> str:
        return self._masked.strings.get(text, text)

    def _restore_labels(self, names: list[str]) -> tuple[str, ...]:
        return tuple(map(self._restore_string, names))


def _matches_empty_value(matcher: Matcher) -> bool:
    literals = parse_alternatives(matcher.value) if matcher.is_regex else [matcher.value]
    is_match = Pattern(matcher.value, math.inf).match_string("") if literals is None else "" in literals
    return is_match != matcher.is_negated


def _convert_duration(duration: timedelta | None) -> int:
    duration_ms = round((duration or timedelta()) / timedelta(milliseconds=1))
    if abs(duration_ms) > MAX_TIME_MS:
        raise BadRequestError(f"parse error: the duration {duration_ms // 1000}s exceeds {MAX_TIME_MS // 1000}s")
    return duration_ms


def _convert_range(duration: timedelta) -> int:
    if (duration_ms := _convert_duration(duration)) < 1:
        raise BadRequestError(f"parse error: a range or step ({duration.total_seconds()}s) must be at least 1ms")
    return duration_ms
