"""The syntax tree of a PromQL expression. The parser has checked every operand's type."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from metric_broker.store.metadata.label_view import Matcher

type Expression = Number | String | Selector | RangeSelector | Subquery | Call | Aggregation | Binary
type EvaluationTime = int | Literal["start", "end"] | None
"""The operand of `@`."""


@dataclass(frozen=True, slots=True)
class Number:
    value: float


@dataclass(frozen=True, slots=True)
class String:
    value: str


@dataclass(frozen=True, slots=True)
class Selector:
    matchers: tuple[Matcher, ...]
    offset_ms: int = 0
    at: EvaluationTime = None


@dataclass(frozen=True, slots=True)
class RangeSelector:
    selector: Selector
    range_ms: int


@dataclass(frozen=True, slots=True)
class Subquery:
    operand: Expression
    range_ms: int
    step_ms: int
    offset_ms: int = 0
    at: EvaluationTime = None


@dataclass(frozen=True, slots=True)
class Call:
    function: str
    arguments: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Grouping:
    """`by` or `on` these labels; with `is_excluding`, `without` or `ignoring` them."""

    labels: tuple[str, ...] = ()
    is_excluding: bool = False


@dataclass(frozen=True, slots=True)
class Aggregation:
    operator: str
    operand: Expression
    grouping: Grouping
    parameter: Expression | None = None


@dataclass(frozen=True, slots=True)
class Binary:
    operator: str
    left: Expression
    right: Expression
    returns_bool: bool = False
    matching: Grouping = Grouping(is_excluding=True)
    many_side: Literal["left", "right"] | None = None
    """Set by `group_left` and `group_right`."""
    included_labels: tuple[str, ...] = ()


def list_operands(node: Expression) -> tuple[Expression, ...]:
    match node:
        case RangeSelector():
            return (node.selector,)
        case Subquery():
            return (node.operand,)
        case Call():
            return node.arguments
        case Aggregation():
            return (node.operand,) if node.parameter is None else (node.operand, node.parameter)
        case Binary():
            return node.left, node.right
    return ()


def walk_nodes(node: Expression) -> Iterator[Expression]:
    """Yield `node` and all of its descendants."""
    pending = [node]
    while pending:
        yield (current := pending.pop())
        pending += list_operands(current)


def list_selectors(node: Expression) -> list[Selector]:
    return [descendant for descendant in walk_nodes(node) if isinstance(descendant, Selector)]


def infer_type(node: Expression) -> Literal["scalar", "string", "instant vector", "range vector"]:
    match node:
        case Number() | Call(function="scalar" | "time" | "pi"):
            return "scalar"
        case String():
            return "string"
        case RangeSelector() | Subquery():
            return "range vector"
        case Binary() if infer_type(node.left) == infer_type(node.right) == "scalar":
            return "scalar"
    return "instant vector"
