"""A rule as it is stored, and its parsed form."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal, NamedTuple

from msgspec import field

from metric_broker.broker.owned_documents import OwnedCollection, OwnedDocument
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges
from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.model.times import SECOND, parse_time
from metric_broker.query.promql import syntax
from metric_broker.query.promql.binary import COMPARISONS
from metric_broker.query.promql.parser import parse_expression
from metric_broker.query.promql.range_functions import MILLISECOND
from metric_broker.query.promql.syntax import Expression, Selector
from metric_broker.store.metadata.documents import DocumentKind, TagSettings, validate_tag
from metric_broker.store.metadata.label_view import GENERIC_METRIC
from metric_broker.store.metadata.patterns import Pattern

DEFAULT_EVERY = "10s"

_MIRRORED_OPERATORS = {">": "<", "<": ">", ">=": "<=", "<=": ">=", "==": "==", "!=": "!="}
_FIELDS_BY_KIND = {
    "alert": ("for_", "keep_firing_for", "silent_for", "summary"),
    "record": ("metric", "groups", "from_"),
}


class Rule(OwnedDocument, frozen=True, kw_only=True, omit_defaults=True):
    """Field names are stored JSON keys. Durations and times are kept as they were given."""

    UNAUDITED_FIELDS: ClassVar[tuple[str, ...]] = ("is_checked_per_point", "saved_at", "saved_position")

    kind: Literal["alert", "record"] = "alert"
    expr: str = ""
    every: str = DEFAULT_EVERY
    labels: dict[str, str] = field(default_factory=dict)
    notify: list[str] = field(default_factory=list)
    muted_until: str | None = None
    for_: str | None = field(default=None, name="for")
    keep_firing_for: str | None = None
    silent_for: str | None = None
    summary: str | None = None
    metric: str | None = None
    groups: list[str | list[str]] | None = None
    from_: str | None = field(default=None, name="from")
    is_checked_per_point: bool = False
    """Derived when it is saved, so that the event loop need not parse `expr`."""
    saved_at: int = 0
    saved_position: tuple[int, int] = (0, 0)
    """The end of the journal when it was saved. A new rule checks every point after it."""


RULES = OwnedCollection(DocumentKind("rule", Rule), limits.RULES)


class Threshold(NamedTuple):
    """`selector operator value`."""

    selector: Selector
    operator: str
    value: float


@dataclass(frozen=True, slots=True, eq=False)
class RulePlan:
    """Durations and times are nanoseconds, and 0 where they are unset."""

    rule: Rule
    node: Expression
    every: int
    for_duration: int
    keep_firing_for: int
    silent_for: int
    muted_until: int
    start: int
    """When a recording rule starts."""
    output_groups: Ranges
    threshold: Threshold | None
    selects_many_metrics: bool


@lru_cache(maxsize=2 * limits.RULES)
def parse_rule_expression(text: str) -> Expression:
    """Cached, because saving a recording rule needs the expressions of all others."""
    return parse_expression(text)


def build_plan(rule: Rule) -> RulePlan:
    """Raise `BadRequestError` or `LimitError` if `rule` is invalid in itself."""
    _check_fields(rule)
    node, every = parse_rule_expression(rule.expr), parse_duration(rule.every, "every")
    if every < SECOND or every % MILLISECOND:
        raise BadRequestError(f"every ({rule.every}) must be at least 1s, and a multiple of 1ms")
    _check_expression(rule, node)
    for_duration = 0 if rule.for_ is None else parse_duration(rule.for_, "for", allow_zero=True)
    keep_firing_for = parse_duration(rule.keep_firing_for or "0s", "keep_firing_for", allow_zero=True)
    matchers = [matcher for selector in syntax.list_selectors(node) for matcher in selector.matchers]
    return RulePlan(
        rule,
        node,
        every,
        for_duration,
        keep_firing_for,
        silent_for=0 if rule.silent_for is None else parse_duration(rule.silent_for, "silent_for"),
        muted_until=0 if rule.muted_until is None else parse_time(rule.muted_until, "muted_until"),
        start=rule.saved_at if rule.from_ is None else parse_time(rule.from_, "from"),
        output_groups=Ranges.from_json(rule.groups or [], "groups"),
        threshold=_find_threshold(node) if rule.kind == "alert" else None,
        selects_many_metrics=any(m.label == METRIC_LABEL and (m.is_regex or m.is_negated) for m in matchers),
    )


def list_foreign_fields(kind: str) -> tuple[str, ...]:
    """Return the attributes that only the other kind of rule has."""
    return _FIELDS_BY_KIND["record" if kind == "alert" else "alert"]


def _check_fields(rule: Rule) -> None:
    for name in list_foreign_fields(rule.kind):
        if getattr(rule, name) is not None:
            raise BadRequestError(f'{name.rstrip("_")} is not a field of a rule whose kind is "{rule.kind}"')
    for name in ("expr", "metric", "groups") if rule.kind == "record" else ("expr",):
        if not getattr(rule, name):
            raise BadRequestError(f'{name} is required in a rule whose kind is "{rule.kind}"')
    if rule.metric == GENERIC_METRIC:
        raise BadRequestError(f'metric must not be "{GENERIC_METRIC}", which selects every series')
    validate_tag(TagSettings(metric=rule.metric, labels=rule.labels))


def _check_expression(rule: Rule, node: Expression) -> None:
    result_type = syntax.infer_type(node)
    if result_type != "instant vector" and (rule.kind, result_type) != ("record", "scalar"):
        raise BadRequestError(f"expr ({quote_value(rule.expr)}) is a {result_type}, and must be an instant vector")
    if rule.silent_for is not None and not _is_plain_selector(node):
        raise BadRequestError(f"With silent_for, expr ({quote_value(rule.expr)}) must be a plain selector")
    for descendant in syntax.walk_nodes(node):
        if rule.kind == "record" and getattr(descendant, "at", None) is not None:
            raise BadRequestError("expr of a recording rule must not use @, with which one point affects every step")
        if (
            rule.kind == "record"
            and isinstance(descendant, syntax.Aggregation)
            and descendant.operator == "count_values"
        ):
            raise BadRequestError(
                "expr of a recording rule must not use count_values, whose series would keep the count of a corrected "
                "value: record `count(x == 1)` for each value, with its own labels"
            )
        for matcher in descendant.matchers if isinstance(descendant, Selector) else ():
            if matcher.is_regex:
                Pattern(matcher.value, math.inf)


def _is_plain_selector(node: Expression) -> bool:
    return isinstance(node, Selector) and node == Selector(node.matchers)


def _find_threshold(node: Expression) -> Threshold | None:
    if not isinstance(node, syntax.Binary) or node.operator not in COMPARISONS or node.returns_bool:
        return None
    match node.left, node.right:
        case Selector() as selector, syntax.Number(value) if _is_plain_selector(selector):
            return Threshold(selector, node.operator, value)
        case syntax.Number(value), Selector() as selector if _is_plain_selector(selector):
            return Threshold(selector, _MIRRORED_OPERATORS[node.operator], value)
    return None
