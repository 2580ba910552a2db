"""Evaluates a PromQL expression at many times at once."""

import math
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.errors import BadRequestError
from metric_broker.model.numbers import MAX
from metric_broker.query.promql import aggregations, syntax
from metric_broker.query.promql.binary import apply_operator
from metric_broker.query.promql.budget import SampleBudget
from metric_broker.query.promql.functions import DATE_FIELDS, FUNCTIONS, detect_absence
from metric_broker.query.promql.label_functions import join_labels, replace_label
from metric_broker.query.promql.label_table import LabelTable
from metric_broker.query.promql.range_functions import (
    MILLISECOND,
    RANGE_FUNCTIONS,
    Samples,
    Windows,
    apply_range_function,
    convert_to_ns,
)
from metric_broker.query.promql.scans import SeriesScanner
from metric_broker.query.promql.source import SeriesSource
from metric_broker.query.promql.syntax import Expression, RangeSelector, Selector, Subquery
from metric_broker.query.promql.vector import Vector

_CELLS_PER_SLICE = 1 << 21
"""Steps are evaluated in slices of about this many series times steps, which bounds intermediate results."""
_NO_PARAMETERS = np.zeros(0)


class RangeVector(NamedTuple):
    labels: LabelTable
    samples: Samples


class Evaluator:
    """Evaluates the expressions of one query, within one budget. Times are ascending milliseconds.

    Its methods raise `EvaluationError` if the expression has no result on these series, and `LimitError` past a limit.
    """

    def __init__(self, source: SeriesSource, start_ms: int, end_ms: int) -> None:
        """`start_ms` and `end_ms` are the values of `@ start()` and `@ end()`."""
        self._source, self._query_bounds = source, {"start": start_ms, "end": end_ms}
        self._budget = SampleBudget(source.context.check_cancelled)
        self._scanner = SeriesScanner(source.context, self._budget)

    def evaluate_steps(self, node: Expression, times: Ints) -> Vector:
        """Return the result at each of `times`, with no empty row. A scalar is one series without labels."""
        if (result_type := syntax.infer_type(node)) not in ("scalar", "instant vector"):
            raise BadRequestError(
                f'invalid expression type "{result_type}" for range query, must be Scalar or instant Vector'
            )
        selections = [self._source.select_series(selector.matchers) for selector in syntax.list_selectors(node)]
        self._budget.check_held(series_count := sum(len(selected.addresses) for selected in selections))
        slice_steps = max(_CELLS_PER_SLICE // max(series_count, 1), 1)
        parts, cell_count = [], 0
        with np.errstate(all="ignore"):
            for first in range(0, len(times), slice_steps):
                result = self._evaluate_node(node, times[first : first + slice_steps])
                if not isinstance(result, Vector):
                    result = Vector.from_scalar(self._source.dictionary, result)
                parts.append(result := result.drop_empty_rows())
                self._budget.check_held(result.labels.row_count * len(times))
                self._budget.check_held(cell_count := cell_count + result.values.size)
        return parts[0] if len(parts) == 1 else self._join_slices(parts, len(times))

    def evaluate_range_vector(self, node: RangeSelector | Subquery, time: int) -> RangeVector:
        """Return the samples in the window of `node` at `time`. A series may have none."""
        if isinstance(node, Subquery):
            return self._evaluate_subquery(node, self._shift_times(node, np.array([time])))
        end = self._shift_times(node.selector, np.array([time]))
        selected = self._source.select_series(node.selector.matchers)
        start_ns, end_ns = convert_to_ns(np.append(end - node.range_ms, end)).tolist()
        return RangeVector(selected.labels, self._scanner.read_samples(selected.addresses, start_ns, end_ns))

    def _join_slices(self, parts: list[Vector], step_count: int) -> Vector:
        labels = LabelTable.concatenate([part.labels for part in parts])
        groups = labels.group_rows()
        self._budget.check_held(math.prod(shape := (len(groups.first_rows), step_count)))
        values, is_present = np.zeros(shape), np.zeros(shape, np.bool_)
        first_row = first_step = 0
        for part in parts:
            stop_row, stop_step = first_row + part.values.shape[0], first_step + part.values.shape[1]
            cells = groups.ids[first_row:stop_row], slice(first_step, stop_step)
            values[cells], is_present[cells] = part.values, part.is_present
            first_row, first_step = stop_row, stop_step
        return Vector(labels.take(groups.first_rows), values, is_present)

    def _evaluate_node(self, node: Expression, times: Ints) -> Vector | Floats:
        result: Vector | Floats
        match node:
            case syntax.Number():
                result = np.full(len(times), node.value)
            case Selector():
                result = self._evaluate_selector(node, times)
            case syntax.Binary():
                left, right = self._evaluate_node(node.left, times), self._evaluate_node(node.right, times)
                result = apply_operator(node, left, right, self._budget)
            case syntax.Aggregation():
                result = self._evaluate_aggregation(node, times)
            case _:
                assert isinstance(node, syntax.Call)
                result = self._evaluate_call(node, times)
        self._budget.add_touched(result.values.size if isinstance(result, Vector) else result.size)
        return result

    def _evaluate_vector(self, node: Expression, times: Ints) -> Vector:
        result = self._evaluate_node(node, times)
        assert isinstance(result, Vector)
        return result

    def _evaluate_scalar(self, node: Expression | None, times: Ints) -> Floats:
        result = _NO_PARAMETERS if node is None else self._evaluate_node(node, times)
        assert not isinstance(result, Vector)
        return result

    def _shift_times(self, node: Selector | Subquery, times: Ints) -> Ints:
        """Apply `@` and `offset`. With `@` the result is one time, which holds for all steps."""
        if node.at is None:
            return times - node.offset_ms
        return np.array([(self._query_bounds[node.at] if isinstance(node.at, str) else node.at) - node.offset_ms])

    def _evaluate_selector(
        self, node: Selector, times: Ints, range_ms: int | None = None, *, as_timestamps: bool = False
    ) -> Vector:
        """Return each series' last sample within its lookback, or within `range_ms`."""
        selected = self._source.select_series(node.matchers)
        lookbacks = selected.lookbacks if range_ms is None else min(range_ms * MILLISECOND, MAX)
        ends = convert_to_ns(self._shift_times(node, times))
        x, y, is_present = self._scanner.find_last_samples(selected.addresses, ends, lookbacks)
        vector = Vector(selected.labels, x // MILLISECOND / 1000 if as_timestamps else y, is_present)
        return _repeat_steps(vector.drop_empty_rows(), len(times))

    def _evaluate_aggregation(self, node: syntax.Aggregation, times: Ints) -> Vector:
        vector = self._evaluate_vector(node.operand, times)
        if isinstance(node.parameter, syntax.String):
            return aggregations.count_values(vector, node.grouping, node.parameter.value, self._budget)
        parameters = self._evaluate_scalar(node.parameter, times)
        return aggregations.aggregate_vector(node.operator, vector, node.grouping, parameters, self._budget)

    def _evaluate_call(self, node: syntax.Call, times: Ints) -> Vector | Floats:
        name, arguments = node.function, node.arguments
        match name, arguments:
            case "time", _:
                return times / 1000
            case "pi", _:
                return np.full(len(times), math.pi)
            case "vector", [argument]:
                return Vector.from_scalar(self._source.dictionary, self._evaluate_scalar(argument, times))
            case "timestamp", [Selector() as selector]:
                return self._evaluate_selector(selector, times, as_timestamps=True).drop_metric_name()
            case "timestamp", [argument]:
                vector = self._evaluate_vector(argument, times)
                return vector.replace_values(np.broadcast_to(times / 1000, vector.values.shape)).drop_metric_name()
            case "absent", [argument]:
                return detect_absence(argument, self._evaluate_vector(argument, times))
            case "absent_over_time", [argument]:
                return detect_absence(argument, self._evaluate_range_function("last_over_time", arguments, times))
            case "label_replace" | "label_join", [argument, *string_nodes]:
                strings = [string.value for string in string_nodes if isinstance(string, syntax.String)]
                vector = self._evaluate_vector(argument, times)
                if name == "label_join":
                    return join_labels(vector, self._budget, *strings)
                return replace_label(vector, self._budget, *strings)
            case _, [] if name in DATE_FIELDS:
                return FUNCTIONS[name](Vector.from_scalar(self._source.dictionary, times / 1000))
        if name in RANGE_FUNCTIONS:
            vector = self._evaluate_range_function(name, arguments, times)
            return vector if name in ("first_over_time", "last_over_time") else vector.drop_metric_name()
        if name not in FUNCTIONS:
            raise BadRequestError(f"The function {name} is not supported")
        return FUNCTIONS[name](*(self._evaluate_node(argument, times) for argument in arguments))

    def _evaluate_range_function(self, name: str, arguments: tuple[Expression, ...], times: Ints) -> Vector:
        (node,) = (argument for argument in arguments if isinstance(argument, RangeSelector | Subquery))
        if name == "last_over_time" and isinstance(node, RangeSelector):
            return self._evaluate_selector(node.selector, times, node.range_ms)
        parameters = self._evaluate_scalar(next((other for other in arguments if other is not node), None), times)
        ends = self._shift_times(node.selector if isinstance(node, RangeSelector) else node, times)
        if len(parameters):
            ends = np.broadcast_to(ends, times.shape)
        if name == "predict_linear":
            # The prediction counts from the evaluation time, also where `offset` or `@` moves the window.
            parameters = parameters + (times - ends) / 1000
        windows = Windows(convert_to_ns(ends - node.range_ms), convert_to_ns(ends), node.range_ms / 1000, parameters)
        if isinstance(node, RangeSelector):
            selected = self._source.select_series(node.selector.matchers)
            vector = Vector(selected.labels, *self._scanner.apply_function(name, selected.addresses, windows))
        else:
            labels, samples = self._evaluate_subquery(node, ends)
            self._budget.check_held(labels.row_count * len(times))
            vector = Vector(labels, *apply_range_function(name, samples, windows, self._budget))
        return _repeat_steps(vector.drop_empty_rows(), len(times))

    def _evaluate_subquery(self, node: Subquery, ends: Ints) -> RangeVector:
        """Evaluate the operand at each multiple of the subquery's step that lies in a window."""
        # The windows' index ranges, each starting after the previous one's end, so that overlaps count once.
        stops = ends // node.step_ms + 1
        firsts = (ends - node.range_ms) // node.step_ms + 1
        firsts[1:] = np.maximum(firsts[1:], stops[:-1])
        counts = stops - firsts
        self._budget.check_held(step_count := int(counts.sum()))
        if not step_count:
            no_samples = Samples(np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0))
            return RangeVector(LabelTable.from_label_sets(self._source.dictionary, []), no_samples)
        times = (np.arange(step_count) + (stops - counts.cumsum()).repeat(counts)) * node.step_ms
        vector = self.evaluate_steps(node.operand, times)
        return RangeVector(vector.labels, flatten_vector(vector, times))


def flatten_vector(vector: Vector, times: Ints) -> Samples:
    """Return the samples of `vector`, whose steps are at `times`."""
    x = np.broadcast_to(convert_to_ns(times), vector.values.shape)[vector.is_present]
    return Samples(np.append(0, vector.is_present.sum(axis=1).cumsum()), x, vector.values[vector.is_present])


def _repeat_steps(vector: Vector, step_count: int) -> Vector:
    """Extend a result that `@` pins to one time over all steps."""
    if vector.values.shape[1] == step_count:
        return vector
    return Vector(vector.labels, vector.values.repeat(step_count, 1), vector.is_present.repeat(step_count, 1))
