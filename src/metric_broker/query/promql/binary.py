"""PromQL's binary operators, and vector matching."""

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.query.promql.budget import EvaluationError, SampleBudget
from metric_broker.query.promql.label_table import LabelTable, RowGroups
from metric_broker.query.promql.syntax import Binary
from metric_broker.query.promql.vector import Mask, Vector, count_by_group, find_conflicting_row

ARITHMETIC: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.fmod,
    "^": np.power,
    "atan2": np.arctan2,
}
COMPARISONS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    ">": np.greater,
    "<": np.less,
    ">=": np.greater_equal,
    "<=": np.less_equal,
}


def apply_operator(
    node: Binary, left: Vector | Floats, right: Vector | Floats, budget: SampleBudget
) -> Vector | Floats:
    """Apply `node`'s operator to its evaluated operands. A scalar is an array with one value a step."""
    if isinstance(left, Vector) and isinstance(right, Vector):
        groups = _match_signatures(node, left, right)
        if node.operator in ("and", "or", "unless"):
            return _apply_set_operator(node.operator, left, right, groups)
        return _apply_to_vectors(node, left, right, groups, budget)
    results = _compute_values(node, *(side.values if isinstance(side, Vector) else side for side in (left, right)))
    vector = left if isinstance(left, Vector) else right
    if not isinstance(vector, Vector):
        return results
    if _is_filter(node):
        return vector.filter_samples(results != 0)
    return vector.replace_values(results).drop_metric_name()


def _is_filter(node: Binary) -> bool:
    return node.operator in COMPARISONS and not node.returns_bool


def _compute_values(node: Binary, left: Floats, right: Floats) -> Floats:
    """Return the operator's results; a comparison's are 1 and 0."""
    results: Floats = (ARITHMETIC.get(node.operator) or COMPARISONS[node.operator])(left, right)
    return results.astype(np.float64, copy=False)


def _match_signatures(node: Binary, left: Vector, right: Vector) -> RowGroups:
    """Group the rows of `left` followed by those of `right` by the labels that are matched."""
    return LabelTable.concatenate([side.labels.project_columns(node.matching) for side in (left, right)]).group_rows()


def _apply_set_operator(operator: str, left: Vector, right: Vector, groups: RowGroups) -> Vector:
    left_ids, right_ids = np.split(groups.ids, [left.labels.row_count])
    if operator == "or":
        is_in_left = count_by_group(left.is_present, left_ids, len(groups.first_rows)) > 0
        return Vector.concatenate([left, right.filter_samples(~is_in_left[right_ids])]).merge_duplicates()
    is_in_right = count_by_group(right.is_present, right_ids, len(groups.first_rows)) > 0
    return left.filter_samples(is_in_right[left_ids] == (operator == "and"))


def _apply_to_vectors(node: Binary, left: Vector, right: Vector, groups: RowGroups, budget: SampleBudget) -> Vector:
    many, one = left, right
    many_ids, one_ids = np.split(groups.ids, [left.labels.row_count])
    if is_swapped := node.many_side == "right":
        many, one, many_ids, one_ids = one, many, one_ids, many_ids
    match_counts = np.bincount(one_ids, minlength=len(groups.first_rows))
    if match_counts.max(initial=0) > 1:
        _check_one_side(node, one, one_ids, len(match_counts), many.is_present.any(axis=0))
    budget.check_held(int(match_counts[many_ids].sum()) * many.values.shape[1])
    many_rows, one_rows = _join_rows(many_ids, one_ids, match_counts)
    many, pair_ids = many.take(many_rows), many_ids[many_rows]
    is_matched = many.is_present & one.is_present.take(one_rows, 0)

    has_repeats = bool(np.bincount(pair_ids).max(initial=0) > 1)
    if has_repeats and node.many_side is None and (count_by_group(is_matched, pair_ids, len(match_counts)) > 1).any():
        raise EvaluationError(
            "multiple matches for labels: many-to-one matching must be explicit (group_left/group_right)"
        )
    left_values, right_values = many.values, one.values.take(one_rows, 0)
    if is_swapped:
        left_values, right_values = right_values, left_values
    values = _compute_values(node, left_values, right_values)
    if _is_filter(node):
        values, is_matched = left_values, is_matched & (values != 0)
    result = Vector(_build_result_labels(node, many.labels, one.labels, one_rows), values, is_matched)
    result = result.drop_empty_rows()
    # Rows with different signatures can only collide where the signature includes a label that the result loses.
    if has_repeats or node.included_labels or METRIC_LABEL in node.matching.labels:
        return result.merge_duplicates("multiple matches for labels: grouping labels must ensure unique matches")
    return result


def _check_one_side(node: Binary, one: Vector, one_ids: Ints, group_count: int, is_step_matched: Mask) -> None:
    """Raise `EvaluationError` if two series of the "one" side have the same signature at one step."""
    is_conflict = (count_by_group(one.is_present, one_ids, group_count) > 1) & is_step_matched
    first_rows = np.zeros(group_count, np.int64)
    first_rows[one_ids] = np.arange(len(one_ids))
    if (row := find_conflicting_row(is_conflict, RowGroups(one_ids, first_rows))) is not None:
        signature = one.labels.project_columns(node.matching).format_row(row)
        examples = ", ".join(map(one.labels.format_row, (one_ids == one_ids[row]).nonzero()[0][:2].tolist()))
        side = "left" if node.many_side == "right" else "right"
        raise EvaluationError(
            f"found duplicate series for the match group {signature} on the {side} hand-side of the operation: "
            f"[{examples}];many-to-many matching not allowed: matching labels must be unique on one side"
        )


def _join_rows(many_ids: Ints, one_ids: Ints, match_counts: Ints) -> tuple[Ints, Ints]:
    """Return both rows of every pair with the same signature. `match_counts` counts `one_ids` by signature."""
    pair_counts = match_counts[many_ids]
    many_rows = np.arange(len(many_ids)).repeat(pair_counts)
    first_matches = (match_counts.cumsum() - match_counts)[many_ids] - (pair_counts.cumsum() - pair_counts)
    return many_rows, one_ids.argsort(kind="stable")[first_matches[many_rows] + np.arange(len(many_rows))]


def _build_result_labels(node: Binary, labels: LabelTable, one_labels: LabelTable, one_rows: Ints) -> LabelTable:
    if node.many_side is None and node.matching.is_excluding:
        labels = labels.drop_columns(*node.matching.labels)
    elif node.many_side is None:
        labels = labels.project_columns(node.matching)
    if not _is_filter(node):
        labels = labels.drop_columns(METRIC_LABEL)
    return labels.replace_columns({name: one_labels.get_column(name)[one_rows] for name in node.included_labels})
