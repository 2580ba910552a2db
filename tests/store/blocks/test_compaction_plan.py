"""The planner, on metadata alone."""

import numpy as np
import pytest

from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.blocks.block_table import BLOCK_META
from metric_broker.store.blocks.compaction_plan import FAN_IN, TASK_POINTS, plan_compaction

BLOCK_POINTS = 16_000


def build_blocks(*blocks):
    """Each is a sequence, a level, a first and last address, and a first and last x."""
    return np.array([(index, *block, 0, 0, BLOCK_POINTS) for index, block in enumerate(blocks)], BLOCK_META)


def test_nothing_is_planned_until_enough_sequences_of_one_level_cover_an_address():
    overlapping = [(sequence, 0, 0, 99, sequence, sequence) for sequence in range(1, FAN_IN)]
    assert plan_compaction(build_blocks()) is None
    assert plan_compaction(build_blocks(*overlapping, (0, 1, 0, 99, 0, 0), (FAN_IN, 0, 100, 200, 0, 0))) is None
    assert plan_compaction(build_blocks(*[(1, 0, 5, 5, x, x) for x in range(2 * FAN_IN)])) is None
    task = plan_compaction(build_blocks(*overlapping, (FAN_IN, 0, 99, 200, 0, 0)))
    assert (task.inputs["sequence"].tolist(), task.sequence, task.level) == ([*range(1, FAN_IN + 1)], FAN_IN, 1)


def test_a_task_takes_every_block_between_its_sequences_whatever_its_level():
    peers = [(2 * number + 1, 0, 0, 99, 0, 9) for number in range(FAN_IN)]
    task = plan_compaction(build_blocks((0, 3, 0, 99, 0, 9), (4, 2, 0, 50, 0, 9), *peers))
    assert task.inputs["sequence"].tolist() == sorted([4, *(peer[0] for peer in peers)]) and task.level == 2


@pytest.mark.parametrize("is_one_series", [False, True])
def test_a_task_is_bounded_however_large_its_sequences_are(is_one_series):
    ranges = [(7, 7, 10 * n, 10 * n + 9) if is_one_series else (10 * n, 10 * n + 9, 0, 9) for n in range(500)]
    task = plan_compaction(build_blocks(*[(sequence, 0, *ends) for sequence in range(FAN_IN) for ends in ranges]))
    assert TASK_POINTS // 2 < task.inputs["point_count"].sum() <= TASK_POINTS
    assert (task.window[2:] == (MIN, MAX)) != is_one_series
