"""Instant and range queries: an expression's result as series, in the order in which responses list them."""

from typing import Literal, NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.query.context import QueryContext
from metric_broker.query.promql import syntax
from metric_broker.query.promql.evaluator import Evaluator
from metric_broker.query.promql.label_table import LabelTable
from metric_broker.query.promql.range_functions import MILLISECOND
from metric_broker.query.promql.source import SeriesSource
from metric_broker.query.promql.syntax import Expression
from metric_broker.query.promql.vector import Vector


class SeriesResult(NamedTuple):
    """Series `i` has the samples `offsets[i]:offsets[i + 1]`, and at least one."""

    result_type: Literal["scalar", "vector", "matrix"]
    labels: LabelTable
    offsets: Ints
    times_ms: Ints
    time_indexes: Ints
    """The index of each sample's time in `times_ms`."""
    values: Floats

    def take_series(self, rows: Ints) -> SeriesResult:
        counts = np.diff(self.offsets)[rows]
        offsets = np.append(0, counts.cumsum())
        samples = np.arange(offsets[-1]) + (self.offsets[rows] - offsets[:-1]).repeat(counts)
        return self._replace(
            labels=self.labels.take(rows),
            offsets=offsets,
            time_indexes=self.time_indexes[samples],
            values=self.values[samples],
        )


def get_current_time_ms(context: QueryContext) -> int:
    """Round up, so that a point that was just acknowledged is not in the future."""
    return -(-context.now // MILLISECOND)


def run_instant_query(context: QueryContext, node: Expression, time_ms: int) -> SeriesResult:
    evaluator, times = Evaluator(SeriesSource(context), time_ms, time_ms), np.array([time_ms])
    if isinstance(node, syntax.RangeSelector | syntax.Subquery):
        labels, (offsets, x, y) = evaluator.evaluate_range_vector(node, time_ms)
        result = SeriesResult("matrix", labels, offsets, x // MILLISECOND, np.arange(len(x)), y)
        rows = np.diff(offsets).nonzero()[0]
        return result.take_series(rows[labels.take(rows).sort_rows()])
    is_scalar = syntax.infer_type(node) == "scalar"
    return _flatten_result("scalar" if is_scalar else "vector", evaluator.evaluate_steps(node, times), times)


def run_range_query(context: QueryContext, node: Expression, times_ms: Ints, end_ms: int) -> SeriesResult:
    """`end_ms` is the value of `@ end()`, which need not be a step."""
    vector = Evaluator(SeriesSource(context), int(times_ms[0]), end_ms).evaluate_steps(node, times_ms)
    return _flatten_result("matrix", vector.take(vector.labels.sort_rows()), times_ms)


def _flatten_result(result_type: Literal["scalar", "vector", "matrix"], vector: Vector, times_ms: Ints) -> SeriesResult:
    row_count, step_count = vector.values.shape
    if vector.is_present.all():
        offsets, time_indexes = np.arange(row_count + 1) * step_count, np.tile(np.arange(step_count), row_count)
        return SeriesResult(result_type, vector.labels, offsets, times_ms, time_indexes, vector.values.flatten())
    offsets = np.append(0, vector.is_present.sum(axis=1).cumsum())
    time_indexes = np.broadcast_to(np.arange(step_count), vector.values.shape)[vector.is_present]
    return SeriesResult(result_type, vector.labels, offsets, times_ms, time_indexes, vector.values[vector.is_present])
