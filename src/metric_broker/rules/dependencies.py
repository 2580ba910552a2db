"""Which points a recording rule's steps depend on, and which rules read each other's output."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, format_group
from metric_broker.model.claims import Permissions
from metric_broker.model.errors import LimitError
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.query.promql import syntax
from metric_broker.query.promql.syntax import Expression, Selector
from metric_broker.rules.definitions import Rule, parse_rule_expression
from metric_broker.store.metadata.label_view import Matcher, is_generic_selector
from metric_broker.store.metadata.patterns import Pattern


class Dependency(NamedTuple):
    """Step t reads the selector's points with `min_age_ms <= t - x < max_age_ms`, plus their lookback if it applies."""

    matchers: tuple[Matcher, ...]
    min_age_ms: int
    max_age_ms: int
    uses_lookback: bool


def list_dependencies(node: Expression, min_age_ms: int = 0, max_age_ms: int = 0) -> Iterator[Dependency]:
    match node:
        case Selector(matchers, offset_ms):
            yield Dependency(matchers, min_age_ms + offset_ms, max_age_ms + offset_ms, uses_lookback=True)
        case syntax.RangeSelector(Selector(matchers, offset_ms), range_ms):
            yield Dependency(matchers, min_age_ms + offset_ms, max_age_ms + offset_ms + range_ms, uses_lookback=False)
        case syntax.Subquery(operand, range_ms, _, offset_ms):
            yield from list_dependencies(operand, min_age_ms + offset_ms, max_age_ms + offset_ms + range_ms)
        case _:
            for operand in syntax.list_operands(node):
                yield from list_dependencies(operand, min_age_ms, max_age_ms)


def reads_own_output(name: str, rule: Rule, readable_groups: Ranges, rules: Mapping[str, Rule]) -> bool:
    """Return whether the recording rule could read its own output, directly or through the others of `rules`.

    Raises `LimitError` after `MATCHING_SECONDS`.
    """
    deadline = time.monotonic() + limits.MATCHING_SECONDS
    unvisited = {other_name: other for other_name, other in rules.items() if other.kind == "record"} | {name: rule}
    outputs = {other_name: Ranges.from_json(other.groups or [], "groups") for other_name, other in unvisited.items()}
    pending = [(rule, readable_groups)]
    while pending:
        consumer, groups = pending.pop()
        selectors = [
            _OutputFilter(selector, deadline)
            for selector in syntax.list_selectors(parse_rule_expression(consumer.expr))
        ]
        for producer_name, producer in list(unvisited.items()):
            output_groups = groups & outputs[producer_name]
            if any(selector.can_select_output(producer, output_groups) for selector in selectors):
                if producer_name == name:
                    return True
                pending.append((producer, Permissions.from_json(producer.owner.claims).groups["S"]))
                del unvisited[producer_name]
    return False


class _OutputFilter:
    """Decides from a selector's metric, `group`, `address` and `name` whether it could match a rule's output."""

    def __init__(self, selector: Selector, deadline: float) -> None:
        self._is_generic, self._deadline = is_generic_selector(selector.matchers), deadline
        self._check_deadline()
        self._matchers = [
            (matcher, Pattern(matcher.value, deadline) if matcher.is_regex else None) for matcher in selector.matchers
        ]

    def can_select_output(self, producer: Rule, output_groups: Ranges) -> bool:
        metric = producer.metric or ""
        if not self._is_generic:
            return bool(output_groups) and self._matches_value(METRIC_LABEL, metric)
        for (label, value, is_regex, is_negated), _ in self._matchers:
            if is_regex or is_negated:
                continue
            if label == "name" and not value.startswith((metric, '{"')):
                return False
            if label in ("group", "address"):
                return any(format_group(group) == value[:4] for group in output_groups)
        return any(self._matches_value("group", format_group(group)) for group in output_groups)

    def _matches_value(self, label: str, value: str) -> bool:
        self._check_deadline()
        return all(
            (pattern.match_string(value) if pattern else value == matcher.value) != matcher.is_negated
            for matcher, pattern in self._matchers
            if matcher.label == label
        )

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise LimitError(
                f"Checking whether the rule feeds itself took over {limits.MATCHING_SECONDS} s: name a metric in each "
                "selector of expr, or give fewer groups"
            )
