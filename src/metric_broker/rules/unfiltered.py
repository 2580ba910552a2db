"""Rewrites an expression so that it has a sample wherever its inputs have points, whatever their values.

A recording rule uses it to tell a step that has lost its result from one that a purge has left with no points.
"""

import math
from dataclasses import replace

from metric_broker.query.promql import syntax
from metric_broker.query.promql.binary import COMPARISONS
from metric_broker.query.promql.syntax import Aggregation, Binary, Call, Expression, Number, RangeSelector, Selector

_TWO_POINT_FUNCTIONS = ("rate", "irate", "increase", "delta", "idelta", "deriv", "predict_linear")
_OFFSET_BEFORE_ALL_POINTS_MS = 2**53


def remove_filters(node: Expression) -> Expression:
    """Return an expression with the label sets of `node`. Its values have no meaning."""
    match node:
        case Binary():
            return _remove_binary_filters(node)
        case Aggregation(operator="topk" | "bottomk"):
            return remove_filters(node.operand)
        case Aggregation() | syntax.Subquery():
            return replace(node, operand=remove_filters(node.operand))
        case Call("absent" | "absent_over_time", [Selector() as selector] | [RangeSelector(selector)]):
            return Call("absent", (replace(selector, offset_ms=_OFFSET_BEFORE_ALL_POINTS_MS),))
        case Call("absent" | "absent_over_time"):
            return Call("vector", (Number(1),))
        case Call(function, [operand, *_]) if function in _TWO_POINT_FUNCTIONS:
            return Call("count_over_time", (remove_filters(operand),))
        case Call():
            return replace(node, arguments=tuple(map(remove_filters, node.arguments)))
    return node


def _remove_binary_filters(node: Binary) -> Expression:
    left, right = remove_filters(node.left), remove_filters(node.right)
    if node.operator == "unless":
        return left
    if node.operator == "or":
        return Binary("or", left, right)
    if node.operator not in COMPARISONS or node.returns_bool:
        return replace(node, left=left, right=right)
    if "scalar" in (syntax.infer_type(left), syntax.infer_type(right)):
        # This holds for every value. Unlike `bool` it keeps the metric name, without which series could collide.
        return Binary("!=", right if syntax.infer_type(left) == "scalar" else left, Number(math.nan))
    return replace(node, left=left, right=right, returns_bool=True)
