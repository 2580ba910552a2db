"""The one internal form of ops: every encoding decodes to it, and every reply and delivery is encoded from it."""

from bisect import bisect_right
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, kernel, make_array_type
from metric_broker.model.addresses import get_group
from metric_broker.model.numbers import MIN

OP = np.dtype(
    [
        ("x", "i8"),  # a sort key (see `numbers`), `NO_X`, or a subscription's `since`
        ("y", "i8"),  # wide
        ("seq", "i8"),  # from the commit on
        ("address", "u4"),  # an op on a Group has Tag 0
        ("message", "u4"),  # numbered within the batch
        ("key", "u4"),  # the id of the sender's key
        ("start", "u4"),  # where the op lies in the text that it was decoded from, for echoes
        ("end", "u4"),
        ("op_type", "u1"),
        ("ack", "?"),
        ("has_since", "?"),
        ("error", "u1"),
    ],
    align=True,
)
Ops = Annotated[NDArray[np.void], make_array_type(OP)]
"""Also the form of *points*: the pubs that passed validation, in `seq` order."""

NO_X = MIN


def allocate_ops(count: int) -> Ops:
    return np.zeros(count, OP)


def compute_frame_numbers(points: Ops) -> Ints:
    """Return a non-decreasing number for each point, equal where a subscriber gets them in one message."""
    numbers = np.empty(len(points), np.int64)
    _write_frame_numbers(points, numbers)
    return numbers


@kernel
def _write_frame_numbers(points: Ops, numbers: Ints) -> None:
    for row in range(len(points)):
        numbers[row] = points[row]["message"] << 16 | get_group(points[row]["address"])


def count_up_to(points: Ops, seq: int) -> int:
    # Not `searchsorted`, which would first copy the whole column.
    return bisect_right(points["seq"], seq)
