"""The order in which the valid pubs of a batch receive their seqs: by message, then Group, then op."""

import numpy as np

from metric_broker.kernels.decorators import Ints, kernel
from metric_broker.model.addresses import get_group
from metric_broker.model.batch import Ops, compute_frame_numbers
from metric_broker.model.ops import OpType

_ROW_BITS = 24
_ROW_MASK = (1 << _ROW_BITS) - 1


class PointOrder:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        sort_keys = np.empty(len(ops), np.int64)
        point_count, is_sorted = _compute_sort_keys(ops, sort_keys)
        self._sort_keys = sort_keys[:point_count] if is_sorted else np.sort(sort_keys[:point_count])
        self._rows = None if is_sorted and point_count == len(ops) else self._sort_keys & _ROW_MASK
        self.points: Ops = ops if self._rows is None else ops.take(self._rows)

    def count_points_before(self, rows: Ints) -> Ints:
        """Return how many points precede each op of `rows`. Within one Group, that follows op order exactly."""
        return np.asarray(self._sort_keys.searchsorted(compute_frame_numbers(self._ops.take(rows)) << _ROW_BITS | rows))

    def copy_times_back(self) -> None:
        """Copy the server times that the commit set in `points` to the batch's ops."""
        if self._rows is not None:
            self._ops["x"][self._rows] = self.points["x"]


@kernel
def _compute_sort_keys(ops: Ops, sort_keys: Ints) -> tuple[int, bool]:
    """Return the number of valid pubs, and whether they are already in order."""
    point_count, previous, is_sorted = 0, -1, True
    for row in range(len(ops)):
        op = ops[row]
        if op["op_type"] == OpType.PUB and not op["error"]:
            sort_key = (op["message"] << 16 | get_group(op["address"])) << _ROW_BITS | row
            is_sorted &= sort_key > previous
            sort_keys[point_count], previous, point_count = sort_key, sort_key, point_count + 1
    return point_count, is_sorted
