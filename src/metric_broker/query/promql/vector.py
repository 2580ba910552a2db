"""An instant vector at every step of a query: a matrix of series by steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.query.promql.budget import EvaluationError
from metric_broker.query.promql.label_table import LabelTable, RowGroups
from metric_broker.store.metadata.label_view import LabelDictionary

type Mask = NDArray[np.bool_]

DUPLICATE_LABELS = "vector cannot contain metrics with the same labelset"


@dataclass(frozen=True, slots=True)
class Vector:
    """No two rows have the same label set, except before `merge_duplicates`. Operators never modify the arrays."""

    labels: LabelTable
    values: Floats
    """Of shape (series, steps), and undefined where `is_present` is false. NaN is a value like any other."""
    is_present: Mask

    @classmethod
    def from_scalar(cls, dictionary: LabelDictionary, values: Floats) -> Vector:
        return cls(LabelTable.from_label_sets(dictionary, [{}]), values[None, :], np.ones((1, len(values)), np.bool_))

    @classmethod
    def concatenate(cls, vectors: Sequence[Vector]) -> Vector:
        return cls(
            LabelTable.concatenate([vector.labels for vector in vectors]),
            np.concatenate([vector.values for vector in vectors]),
            np.concatenate([vector.is_present for vector in vectors]),
        )

    def take(self, rows: Ints) -> Vector:
        return Vector(self.labels.take(rows), self.values.take(rows, 0), self.is_present.take(rows, 0))

    def replace_values(self, values: Floats) -> Vector:
        return Vector(self.labels, values, self.is_present)

    def replace_labels(self, labels: LabelTable) -> Vector:
        return Vector(labels, self.values, self.is_present).merge_duplicates()

    def filter_samples(self, is_kept: Mask) -> Vector:
        return Vector(self.labels, self.values, self.is_present & is_kept).drop_empty_rows()

    def drop_empty_rows(self) -> Vector:
        if self.is_present.all():
            return self
        rows = self.is_present.any(axis=1).nonzero()[0]
        return self if len(rows) == self.labels.row_count else self.take(rows)

    def drop_metric_name(self) -> Vector:
        if METRIC_LABEL not in self.labels.names:
            return self
        names = self.labels.get_column(METRIC_LABEL)
        result = Vector(self.labels.drop_columns(METRIC_LABEL), self.values, self.is_present)
        return result if (names == names[:1]).all() else result.merge_duplicates()

    def merge_duplicates(self, message: str = DUPLICATE_LABELS) -> Vector:
        """Merge rows with the same label set. Raises `EvaluationError` if two of them have a value at one step."""
        groups = self.labels.group_rows()
        if len(groups.first_rows) == self.labels.row_count:
            return self
        counts = count_by_group(self.is_present, groups.ids, len(groups.first_rows))
        if (row := find_conflicting_row(counts > 1, groups)) is not None:
            raise EvaluationError(f"{message}: {self.labels.format_row(row)}")
        rows, steps = self.is_present.nonzero()
        values = np.zeros(counts.shape)
        values[groups.ids[rows], steps] = self.values[rows, steps]
        return Vector(self.labels.take(groups.first_rows), values, counts > 0)


def count_by_group(is_present: Mask, group_ids: Ints, group_count: int) -> Ints:
    """Return how many rows of each group have a value at each step, in the shape (groups, steps)."""
    step_count = is_present.shape[1]
    cells = (group_ids * step_count)[:, None] + np.arange(step_count)
    return np.bincount(cells[is_present], minlength=group_count * step_count).reshape(group_count, step_count)


def find_conflicting_row(is_conflict: Mask, groups: RowGroups) -> int | None:
    """Return the first row of the first group that has a conflict at any step."""
    conflicting_groups = is_conflict.nonzero()[0]
    return int(groups.first_rows[conflicting_groups[0]]) if len(conflicting_groups) else None
