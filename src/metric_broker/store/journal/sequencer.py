"""Assigns seqs and server times to points."""

import logging

import numpy as np

from metric_broker.kernels.decorators import Ints, kernel
from metric_broker.kernels.hash_table import Int32s, find_slot
from metric_broker.model.batch import NO_X, Ops
from metric_broker.model.dtypes import SNS, X_TYPES, get_x_digit
from metric_broker.model.times import MINUTE, SECOND

log = logging.getLogger(__name__)

_PRECISION_NS = np.array([x_type.precision_ns for x_type in X_TYPES])


def compute_server_time(wall_time: int, last_time: int) -> int:
    """Follow the wall clock, but keep increasing through a backward step of under a minute."""
    if last_time - wall_time < MINUTE:
        return max(wall_time, last_time + 1)
    log.warning("The clock was set back by %d s, and server time follows it", (last_time - wall_time) // SECOND)
    return wall_time


def assign_seqs_and_times(points: Ops, first_seq: int, time: int, keeps_server_times: bool = False) -> int:
    """Set each point's seq and, on a server-time Tag, its x. Return the last time used."""
    sns_count = _assign_seqs_and_times(points, first_seq, time, keeps_server_times)
    if sns_count < 2:
        return time
    slots = np.zeros(2 << sns_count.bit_length(), np.int32)
    return time + _deduplicate_sns_times(
        points, time, slots, np.empty(sns_count, np.int64), np.zeros(sns_count, np.int64)
    )


@kernel
def _assign_seqs_and_times(points: Ops, first_seq: int, time: int, keeps_server_times: bool) -> int:
    """Return the number of `sns` points."""
    sns_count = 0
    for index in range(len(points)):
        point = points[index]
        point["seq"] = first_seq + index
        x_digit = get_x_digit(point["address"])
        if x_digit <= SNS:
            x = point["x"] if keeps_server_times and point["x"] != NO_X else time
            point["x"] = x if x_digit == SNS else x - x % _PRECISION_NS[x_digit]
            sns_count += x_digit == SNS
    return sns_count


@kernel
def _deduplicate_sns_times(points: Ops, time: int, slots: Int32s, addresses: Ints, point_counts: Ints) -> int:
    """Give each series' `sns` points at `time` consecutive nanoseconds. Return the largest offset added."""
    address_count, max_offset = 0, 0
    for point in points:
        if get_x_digit(point["address"]) == SNS and point["x"] == time:
            slot = find_slot(slots, addresses, point["address"])
            if not slots[slot]:
                addresses[address_count] = point["address"]
                address_count += 1
                slots[slot] = address_count
            offset = point_counts[slots[slot] - 1]
            point_counts[slots[slot] - 1] = offset + 1
            point["x"] += offset
            max_offset = max(max_offset, offset)
    return max_offset
