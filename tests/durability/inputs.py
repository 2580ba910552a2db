"""The random input of a simulation."""

import struct

from metric_broker.model.batch import NO_X, allocate_ops
from metric_broker.model.dtypes import CTS, get_dtype
from metric_broker.model.numbers import MAX, MIN, encode_float_x
from metric_broker.model.ops import OpType
from metric_broker.model.times import DAY, HOUR, MINUTE, SECOND
from metric_broker.query.axis import Bounds
from tests.durability.model import FORBIDDEN_GROUP, Pub

GROUPS = (1, 2)
_TAGS = (0x4B00, 0x4B00, 0x4F01, 0x6B00, 0x3400, 0x1F00)
"""Twice cts_i64, then cts_f64, f32_i64, sns_u8 and ssec_f64."""
_X_COUNT = 90
"""So few x, that late points and overwrites are common."""
_CLOCK_STEPS = (SECOND, HOUR, DAY, DAY, 3 * DAY, -MINUTE // 2, -HOUR, -2 * DAY)


def _get_x(index, is_time):
    return index * SECOND if is_time else int(encode_float_x([(index - _X_COUNT // 2) / 4])[0])


def _generate_y(rng, tag):
    if tag >> 8 & 0xF == 0xF:
        return struct.unpack("<q", struct.pack("<d", rng.choice([-0.0, 5e-324, rng.gauss(20, 5), rng.random()])))[0]
    return (
        rng.randrange(256) if tag >> 8 & 0xF == 4 else rng.choice([MIN, MAX, rng.randint(MIN, MAX), rng.randrange(99)])
    )


def _generate_run(rng):
    tag, start, step = rng.choice(_TAGS), rng.randrange(_X_COUNT), rng.choice([1, 1, 2, 5, -1, 0])
    address = rng.choice(GROUPS) << 16 | tag
    for number in range(rng.choice([1, 2, 4, 9, 20])):
        x = _get_x(abs(start + number * step), get_dtype(tag).x.is_time) if tag >> 12 >= CTS else NO_X
        yield Pub(address, x, _generate_y(rng, tag), rng.random() < 0.5)


def generate_message(rng):
    pubs = [pub for _ in range(rng.randint(1, 3)) for pub in _generate_run(rng)]
    if rng.random() < 0.2:
        pubs.append(Pub(FORBIDDEN_GROUP << 16 | _TAGS[0], SECOND, 1, False))
    if rng.random() < 0.3:
        rng.shuffle(pubs)
    return pubs


def build_ops(pubs):
    ops = allocate_ops(len(pubs))
    ops["address"], ops["x"], ops["y"], ops["ack"] = zip(*pubs, strict=True)
    ops["op_type"] = OpType.PUB
    return ops


def generate_purge(rng):
    """Return a Group, a Tag or None, bounds, and a max_deleted or None."""
    is_time = rng.choice([None, True, True, True, False])
    low, high = sorted(_get_x(rng.randrange(_X_COUNT), is_time) for _ in range(2))
    bounds = (
        Bounds() if is_time is None else Bounds(rng.choice([low, low, MIN]), rng.choice([high, high, MAX]), is_time)
    )
    return rng.choice(GROUPS), rng.choice([None, rng.choice(_TAGS)]), bounds, rng.choice([None, None, 3, 20])


def generate_retention(rng):
    """Return a Group, or None for the defaults; days; and a cap."""
    return rng.choice([*GROUPS, None]), rng.choice([1, 2, 4, 1000]), rng.choice([None, rng.randint(1, 80)])


def generate_clock_step(rng):
    return rng.choice(_CLOCK_STEPS) + rng.randrange(SECOND)
