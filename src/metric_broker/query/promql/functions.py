"""PromQL's functions of instant vectors. A scalar argument is an array with one value a step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from metric_broker.kernels.decorators import Floats
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.query.promql.histograms import compute_histogram_fraction, compute_histogram_quantile
from metric_broker.query.promql.label_table import LabelTable
from metric_broker.query.promql.syntax import Expression, RangeSelector, Selector
from metric_broker.query.promql.vector import Vector

_MAX_DATE_SECONDS = 2.0**55


def _round_to_multiple(values: Floats, multiple: Floats | float = 1.0) -> Floats:
    # Dividing by the inverse, as Prometheus does, makes round(0.3, 0.1) exactly 0.3.
    inverse = np.divide(1.0, multiple)
    rounded: Floats = np.floor(values * inverse + 0.5) / inverse
    return rounded


_ELEMENTWISE: dict[str, Callable[..., Floats]] = {
    name: getattr(np, name)
    for name in [
        "abs",
        "ceil",
        "floor",
        "exp",
        "sqrt",
        "log2",
        "log10",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    ]
} | {
    "ln": np.log,
    "deg": lambda values: values * 180 / math.pi,
    "rad": lambda values: values * math.pi / 180,
    "sgn": lambda values: np.where(values == 0, values, np.sign(values)),
    "round": _round_to_multiple,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
}


def _count_units(times: Any, unit: str, period: str) -> Any:
    """Return the number of complete `unit`s since the start of each time's `period`, both in NumPy's notation."""
    return (times.astype(f"M8[{unit}]") - times.astype(f"M8[{period}]")).astype(np.int64)


def _count_days_in_month(times: Any) -> Any:
    months = times.astype("M8[M]")
    return (months + np.timedelta64(1, "M")).astype("M8[D]") - months.astype("M8[D]")


DATE_FIELDS: dict[str, Callable[[Any], Any]] = {
    "minute": lambda times: _count_units(times, "m", "h"),
    "hour": lambda times: _count_units(times, "h", "D"),
    "day_of_week": lambda times: (times.astype("M8[D]").astype(np.int64) + 4) % 7,  # 1970-01-01 was a Thursday
    "day_of_month": lambda times: _count_units(times, "D", "M") + 1,
    "day_of_year": lambda times: _count_units(times, "D", "Y") + 1,
    "days_in_month": _count_days_in_month,
    "month": lambda times: _count_units(times, "M", "Y") + 1,
    "year": lambda times: times.astype("M8[Y]").astype(np.int64) + 1970,
}


def _map_values(function: Callable[..., Floats], vector: Vector, *scalars: Floats) -> Vector:
    return vector.replace_values(function(vector.values, *scalars)).drop_metric_name()


def _extract_date_field(field: Callable[[Any], Any], vector: Vector) -> Vector:
    is_date = abs(vector.values) < _MAX_DATE_SECONDS
    times = np.where(is_date, vector.values, 0).astype(np.int64).view("M8[s]")
    return vector.replace_values(np.where(is_date, field(times).astype(np.int64), math.nan)).drop_metric_name()


def _clamp_values(vector: Vector, minimum: Floats, maximum: Floats) -> Vector:
    clamped = vector.replace_values(np.maximum(minimum, np.minimum(maximum, vector.values)))
    return clamped.filter_samples(~(maximum < minimum)).drop_metric_name()


def _sort_by_value(sign: float, vector: Vector) -> Vector:
    """NaN sorts last in both directions. Only an instant query keeps the order."""
    return vector.take((vector.values[:, 0] * sign).argsort(kind="stable"))


def _convert_to_scalar(vector: Vector) -> Floats:
    only_values = np.add.reduce(vector.values, axis=0, where=vector.is_present, initial=-0.0)
    return np.where(vector.is_present.sum(axis=0) == 1, only_values, math.nan)


FUNCTIONS: dict[str, Callable[..., Vector | Floats]] = {
    **{name: partial(_map_values, function) for name, function in _ELEMENTWISE.items()},
    **{name: partial(_extract_date_field, field) for name, field in DATE_FIELDS.items()},
    "clamp": _clamp_values,
    "sort": partial(_sort_by_value, 1.0),
    "sort_desc": partial(_sort_by_value, -1.0),
    "scalar": _convert_to_scalar,
    "histogram_quantile": compute_histogram_quantile,
    "histogram_fraction": compute_histogram_fraction,
}
"""The functions whose result depends on their evaluated arguments alone."""


def detect_absence(argument: Expression, vector: Vector) -> Vector:
    """Return 1 at the steps where `vector` is empty, with the labels that `argument`'s equality matchers fix."""
    selector = argument.selector if isinstance(argument, RangeSelector) else argument
    labels: dict[str, str] = {}
    assigned_names = {METRIC_LABEL}
    for name, value, is_regex, is_negated in selector.matchers if isinstance(selector, Selector) else ():
        if is_regex or is_negated or name in assigned_names:
            labels.pop(name, None)
        else:
            labels[name] = value
            assigned_names.add(name)
    is_absent = ~vector.is_present.any(axis=0, keepdims=True)
    table = LabelTable.from_label_sets(vector.labels.dictionary, [labels])
    return Vector(table, np.ones(is_absent.shape), is_absent).drop_empty_rows()
