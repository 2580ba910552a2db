"""A plan lists the points of a payload in terms of its template's placeholders. One kernel expands a batch of them."""

import struct
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, kernel, make_array_type
from metric_broker.model.addresses import get_group
from metric_broker.model.batch import NO_X, Ops
from metric_broker.model.ops import OpType

STEP = np.dtype([("kind", "<u4"), ("mapping", "<u4"), ("key", "<u4"), ("address", "<u4"), ("y", "<i8"), ("x", "<i8")])
"""A plan is the bytes of its steps."""
Steps = Annotated[NDArray[np.void], make_array_type(STEP, readonly=True)]
STEP_BYTES = STEP.itemsize

CONSTANT_POINT, NUMBER_POINT, SKIPPED_TEXT, DEVICE_TIME = range(4)
"""The kinds of step. In `NUMBER_POINT` and `DEVICE_TIME`, `y` is a placeholder as `replace_placeholders` numbers it."""
ARRIVAL_X, DEVICE_X = NO_X, NO_X + 1
"""As the `x` of a point: the time of arrival, or that of the last `DEVICE_TIME` step."""

pack_step, pack_float_step = struct.Struct("<IIIIqq").pack, struct.Struct("<IIIIdq").pack


@kernel
def expand_plans(
    steps: Steps,
    plan_sizes: Ints,
    numbers: Ints,
    number_offsets: Ints,
    device_times: Ints,
    arrival_time: int,
    points: Ops,
    step_counts: Ints,
) -> int:
    """Fill `points`, and return their number. `step_counts` gets each mapping's points and then its skipped texts.

    `device_times` has an element for each `DEVICE_TIME` step, which may be `ARRIVAL_X`.
    """
    step_index, point_count, time_count, frame = 0, 0, 0, -1
    for message in range(len(plan_sizes)):
        last_group = -1
        for _ in range(plan_sizes[message] // STEP_BYTES):
            step, step_index = steps[step_index], step_index + 1
            if step["kind"] == DEVICE_TIME:
                time_count += 1
                continue
            step_counts[2 * step["mapping"] + (step["kind"] == SKIPPED_TEXT)] += 1
            if step["kind"] == SKIPPED_TEXT:
                continue
            point, point_count = points[point_count], point_count + 1
            # A WebSocket subscriber gets a frame for each run of one message and one Group.
            group = int(np.int64(get_group(step["address"])))
            frame, last_group = frame + (group != last_group), group
            point["op_type"], point["address"], point["key"] = OpType.PUB.value, step["address"], step["key"]
            point["message"] = frame
            point["y"] = numbers[number_offsets[message] + step["y"]] if step["kind"] == NUMBER_POINT else step["y"]
            x = device_times[time_count - 1] if step["x"] == DEVICE_X else step["x"]
            # Each message arrives on a nanosecond of its own, so none replaces a point of another.
            point["x"] = arrival_time + message if x == ARRIVAL_X else x
    return point_count
