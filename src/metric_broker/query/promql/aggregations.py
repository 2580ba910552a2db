"""PromQL's aggregation operators, over all groups and steps at once."""

import math

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.query.promql import reductions
from metric_broker.query.promql.budget import EvaluationError, SampleBudget
from metric_broker.query.promql.label_table import RowGroups, group_rows
from metric_broker.query.promql.reductions import Slices, reduce_slices
from metric_broker.query.promql.syntax import Grouping
from metric_broker.query.promql.vector import Mask, Vector, count_by_group

_REDUCTIONS = {
    "sum": reductions.SUM,
    "avg": reductions.MEAN,
    "min": reductions.MIN,
    "max": reductions.MAX,
    "stdvar": reductions.VARIANCE,
    "stddev": reductions.VARIANCE,
    "quantile": reductions.QUANTILE,
}


class GroupedSamples:
    """The samples of a vector, flattened in the order (step, group, row), so that each group at a step is a slice."""

    def __init__(self, vector: Vector, groups: RowGroups, row_order: Ints | None = None) -> None:
        """`row_order` must sort the rows by group. By default the rows of a group keep their order."""
        group_count, step_count = len(groups.first_rows), vector.values.shape[1]
        if row_order is None:
            # NumPy's stable sort of 16-bit keys is a radix sort.
            row_order = (groups.ids.astype(np.uint16) if group_count <= 1 << 16 else groups.ids).argsort(kind="stable")
        self._row_order = row_order
        self._is_present = None if vector.is_present.all() else vector.is_present.take(row_order, 0).T
        if self._is_present is None:
            counts = np.bincount(groups.ids, minlength=group_count)[None, :].repeat(step_count, 0)
        else:
            counts = count_by_group(vector.is_present, groups.ids, group_count).T
        highs = counts.cumsum().reshape(counts.shape)
        self.counts: Ints = counts
        """Of shape (steps, groups), like the slices."""
        self.slices = Slices(self.flatten_matrix(vector.values), highs - counts, highs)

    def flatten_matrix(self, matrix: Floats) -> Floats:
        """Return the elements of a (series, steps) matrix in the order of the samples."""
        transposed = matrix.take(self._row_order, 0).T
        return transposed.ravel() if self._is_present is None else transposed[self._is_present]

    def build_mask(self, sample_indexes: Ints) -> Mask:
        """Return a (series, steps) matrix that is true at these samples."""
        cells = sample_indexes if self._is_present is None else np.flatnonzero(self._is_present)[sample_indexes]
        steps, positions = np.divmod(cells, max(len(self._row_order), 1))
        mask = np.zeros((len(self._row_order), len(self.counts)), np.bool_)
        mask[self._row_order[positions], steps] = True
        return mask


def aggregate_vector(
    operator: str, vector: Vector, grouping: Grouping, parameters: Floats, budget: SampleBudget
) -> Vector:
    """Apply any aggregation but `count_values`. `parameters` has one value a step, or none."""
    labels = vector.labels.project_columns(grouping)
    groups = labels.group_rows()
    if operator in ("topk", "bottomk"):
        return _select_extremes(vector, groups, parameters, 1.0 if operator == "topk" else -1.0, budget)
    labels = labels.take(groups.first_rows)
    if operator in ("count", "group"):
        counts = count_by_group(vector.is_present, groups.ids, labels.row_count)
        return Vector(labels, counts.astype(np.float64) if operator == "count" else np.ones(counts.shape), counts > 0)
    samples = GroupedSamples(vector, groups)
    values = reduce_slices(_REDUCTIONS[operator], samples.slices, budget, parameters[:, None]).T.copy()
    return Vector(labels, np.sqrt(values) if operator == "stddev" else values, samples.counts.T > 0)


def _select_extremes(vector: Vector, groups: RowGroups, k: Floats, sign: float, budget: SampleBudget) -> Vector:
    """Keep the `k` samples of each group and step whose value times `sign` is greatest. NaN ranks last."""
    if np.isnan(k).any():
        raise EvaluationError("Parameter value is NaN")
    if (k >= 2.0**63).any():
        raise EvaluationError(f"Scalar value {k.max()} overflows int64")
    samples = GroupedSamples(vector, groups)
    slices = samples.slices._replace(y=samples.slices.y * sign)
    counts = samples.counts.ravel()
    kept_counts = np.minimum(k.clip(0).astype(np.int64)[:, None], samples.counts)
    ranks = (samples.counts - kept_counts.clip(1)).astype(np.float64)
    thresholds = reduce_slices(reductions.ORDER_STATISTIC, slices, budget, ranks).ravel().repeat(counts)
    candidates = ((slices.y >= thresholds) | np.isnan(thresholds)).nonzero()[0]
    slice_ids = slices.highs.ravel().searchsorted(candidates, "right")
    order = np.lexsort((-slices.y[candidates], slice_ids))
    positions = np.arange(len(order)) - slice_ids.searchsorted(slice_ids)
    kept = candidates[order][positions < kept_counts.ravel()[slice_ids]]
    is_kept = samples.build_mask(kept)
    rows = is_kept.any(axis=1).nonzero()[0]
    # An instant query lists each group's series together, from the most extreme.
    rows = rows[np.lexsort((-sign * vector.values[rows, 0], groups.ids[rows]))]
    return Vector(vector.labels.take(rows), vector.values[rows], is_kept[rows])


def count_values(vector: Vector, grouping: Grouping, label: str, budget: SampleBudget) -> Vector:
    if not label:
        raise EvaluationError('invalid label name "" in count_values')
    labels = vector.labels.drop_columns(label).project_columns(grouping)
    row_groups = labels.group_rows()
    rows, steps = vector.is_present.nonzero()
    values = vector.values[rows, steps]
    # Compared as bits, because -0 and 0 have different labels. All NaNs have the same one.
    patterns, value_ids = np.unique(np.where(np.isnan(values), np.nan, values).view(np.int64), return_inverse=True)
    groups = group_rows([row_groups.ids[rows], value_ids], len(rows))
    shape = len(groups.first_rows), vector.values.shape[1]
    budget.check_held(math.prod(shape))
    counts = np.bincount(groups.ids * shape[1] + steps, minlength=math.prod(shape)).reshape(shape)
    labels = labels.take(rows[groups.first_rows])
    value_codes = budget.encode_labels(
        labels.dictionary, ([format_value(value)] for value in patterns.view(np.float64))
    )
    labels = labels.replace_columns({label: value_codes[value_ids[groups.first_rows]]})
    return Vector(labels, counts.astype(np.float64), counts > 0)


def format_value(value: float) -> str:
    """Return a value as Prometheus writes it in a label: the shortest digits that round-trip, with no exponent."""
    if math.isfinite(value):
        return np.format_float_positional(value, trim="-")
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
