"""Computes the functions of `aggregate` for all selected series, in one pass over their batches."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.dtypes import DISCRETE, get_y_kind
from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.query.context import QueryContext
from metric_broker.query.operators.buckets import BucketSummarizer, convert_to_floats, count_cells, drop_outer_cells
from metric_broker.query.operators.counters import Increase
from metric_broker.query.operators.curves import Durations, Integral
from metric_broker.query.operators.distribution import Percentiles, StandardDeviation
from metric_broker.query.operators.interpolation import InterpolationOptions, estimate_values
from metric_broker.query.result import Column, ValueColumn
from metric_broker.store.batch import PointBatch

STORED_VALUE_FUNCTIONS = ("min", "max", "first", "last")
"""Their values have the series' own y type."""
_SUMMARY_FUNCTIONS = ("count", "sum", "mean", *STORED_VALUE_FUNCTIONS)
_INTEGRAL_FUNCTIONS = ("integral", "time_weighted_mean")
CURVE_FUNCTIONS = ("delta", *_INTEGRAL_FUNCTIONS, "durations")
"""They depend on `interpolation` and `max_gap`."""
NAMED_FUNCTIONS = (*_SUMMARY_FUNCTIONS, "stddev", "median", "increase", *CURVE_FUNCTIONS)
_PERCENT_BY_FUNCTION = {f"p{percent}": percent for percent in range(101)} | {"median": 50}

_OVERFLOW_SCALE = 2.0**-64


class _Operator(Protocol):
    def add_batch(self, batch: PointBatch) -> None: ...


def validate_functions(functions: Sequence[str]) -> None:
    for function in functions:
        if function not in NAMED_FUNCTIONS and function not in _PERCENT_BY_FUNCTION:
            raise BadRequestError(
                f"functions has the unknown function {quote_value(function)}: "
                f"use {', '.join(NAMED_FUNCTIONS)}, or p0 to p100"
            )


def compute_aggregates(
    context: QueryContext, addresses: Ints, edges: Ints, functions: Sequence[str], options: InterpolationOptions
) -> dict[str, Column]:
    """Return each function's column, with one row for each bucket of each series."""
    # A result that no double can hold becomes null.
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        return _Aggregation(context, addresses, edges, options).compute_columns(functions)


class _Aggregation:
    def __init__(self, context: QueryContext, addresses: Ints, edges: Ints, options: InterpolationOptions) -> None:
        self._context, self._addresses, self._edges, self._options = context, addresses, edges, options
        self._kinds = get_y_kind(addresses).repeat(len(edges) - 1)
        self._cell_count = count_cells(len(addresses), edges)
        self._operators: list[_Operator] = []

    def compute_columns(self, functions: Sequence[str]) -> dict[str, Column]:
        builders = self._plan_columns(set(functions))
        needs_after = not {*_INTEGRAL_FUNCTIONS, "durations"}.isdisjoint(functions)
        hints: dict[str, Any] = {"before": int(needs_after or "increase" in functions), "after": int(needs_after)}
        if set(functions) <= {*_SUMMARY_FUNCTIONS, "delta"}:
            hints["edges"] = self._edges
        if self._operators:
            self._read_into(self._operators, self._addresses, **hints)
        columns = {function: builders[function]() for function in functions}
        if (is_discrete := self._kinds == DISCRETE).any():
            for function, column in columns.items():
                if isinstance(column, np.ndarray) and function != "count":
                    column[is_discrete] = np.nan
        return columns

    def _plan_columns(self, functions: set[str]) -> dict[str, Callable[[], Column]]:
        """Create the operators that `functions` need, and return the callables that build columns from them."""
        context, addresses, edges = self._context, self._addresses, self._edges
        builders: dict[str, Callable[[], Column]] = {"delta": self._compute_deltas}
        if functions.intersection(_SUMMARY_FUNCTIONS):
            self._summarizer = self._add_operator(BucketSummarizer(edges, self._cell_count))
            builders |= {"count": lambda: self._counts, "sum": lambda: self._sums_and_means[0]}
            builders |= {name: partial(self._build_stored_values, name) for name in STORED_VALUE_FUNCTIONS}
            builders["mean"] = self._compute_means
        if "stddev" in functions:
            deviation = self._add_operator(StandardDeviation(len(addresses), edges))
            builders["stddev"] = lambda: drop_outer_cells(deviation.values, edges)
        if percents := {name: _PERCENT_BY_FUNCTION[name] for name in functions if name in _PERCENT_BY_FUNCTION}:
            operator = self._add_operator(
                Percentiles(len(addresses), edges, percents.values(), context.check_cancelled)
            )
            builders |= {
                name: partial(drop_outer_cells, operator.values[percent], edges) for name, percent in percents.items()
            }
        if "increase" in functions:
            increase = self._add_operator(Increase(context, len(addresses), edges))
            builders["increase"] = lambda: drop_outer_cells(increase.values, edges)
        if functions.intersection(_INTEGRAL_FUNCTIONS):
            integral = self._add_operator(Integral(addresses, edges, self._options, context.now))
            builders |= {"integral": integral.compute_integrals, "time_weighted_mean": integral.compute_means}
        if "durations" in functions:
            builders["durations"] = self._add_operator(
                Durations(addresses, edges, self._options, context.now)
            ).build_column
        return builders

    def _add_operator[Operator: _Operator](self, operator: Operator) -> Operator:
        self._operators.append(operator)
        return operator

    def _read_into(self, operators: Sequence[_Operator], addresses: Ints, **hints: Any) -> None:
        for batch in self._context.read(addresses, self._edges.item(0), self._edges.item(-1) - 1, **hints):
            for operator in operators:
                operator.add_batch(batch)

    def _expand_field(self, summarizer: BucketSummarizer, field: str, series_count: int) -> NDArray[Any]:
        """Return a field of the summaries for each bucket of each series; 0 where the bucket is empty."""
        values = np.zeros(count_cells(series_count, self._edges), summarizer.summaries.dtype[field])
        values[summarizer.cells] = summarizer.summaries[field]
        return drop_outer_cells(values, self._edges)

    def _get_field(self, field: str) -> NDArray[Any]:
        return self._expand_field(self._summarizer, field, len(self._addresses))

    @cached_property
    def _counts(self) -> Ints:
        return self._get_field("count")

    def _build_stored_values(self, function: str) -> ValueColumn:
        return ValueColumn(self._get_field(f"{function}_y"), self._counts > 0)

    @cached_property
    def _sums_and_means(self) -> tuple[Floats, Floats]:
        sums = self._get_field("sum")
        means = sums / self._counts
        if not (is_finite := np.isfinite(sums)).all():
            # A partial sum overflowed. Add the points of those series again, scaled down.
            has_overflow = ~is_finite.reshape(len(self._addresses), -1).all(axis=1)
            addresses, rows = self._addresses[has_overflow], has_overflow.repeat(len(self._edges) - 1).nonzero()[0]
            summarizer = BucketSummarizer(self._edges, count_cells(len(addresses), self._edges), _OVERFLOW_SCALE)
            self._read_into([summarizer], addresses)
            scaled_sums, counts = (
                self._expand_field(summarizer, field, len(addresses))[~is_finite[rows]] for field in ("sum", "count")
            )
            sums[~is_finite], means[~is_finite] = scaled_sums / _OVERFLOW_SCALE, scaled_sums / counts / _OVERFLOW_SCALE
        sums[self._counts == 0] = np.nan
        return sums, means

    def _compute_means(self) -> Floats:
        """Clamped to the minimum and maximum, so that rounding doesn't change the mean of a constant."""
        minimums, maximums = (convert_to_floats(self._get_field(field), self._kinds) for field in ("min_y", "max_y"))
        return np.minimum(np.maximum(self._sums_and_means[1], minimums), maximums)

    def _compute_deltas(self) -> Floats:
        edges = self._edges
        column, first_points = estimate_values(self._context, self._addresses, edges, self._options)
        assert column.is_valid is not None
        estimates = np.where(column.is_valid, column.y.view(np.float64), np.nan).reshape(-1, len(edges))
        first_x, first_y = first_points.x[:, None], convert_to_floats(first_points.y, get_y_kind(self._addresses))
        has_first_point = (edges[:-1] < first_x) & (first_x < edges[1:])
        return (estimates[:, 1:] - np.where(has_first_point, first_y[:, None], estimates[:, :-1])).ravel()
