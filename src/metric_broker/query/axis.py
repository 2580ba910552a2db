"""Positions and distances on the x axis, which holds either times or floats."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import UNSET, UnsetType

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import FULL_RANGE, Ranges
from metric_broker.model.dtypes import X_F16, XType, make_tag
from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.model.numbers import MAX, MIN, decode_float_x, encode_float_x
from metric_broker.model.times import format_time, parse_time

X = str | float

_TIME_TAGS = Ranges(((0, make_tag(X_F16 << 4) - 1),))
_TAGS_BY_X_KIND = {None: FULL_RANGE, True: _TIME_TAGS, False: ~_TIME_TAGS}


def get_tags_by_x_kind(is_time: bool | None) -> Ranges:
    return _TAGS_BY_X_KIND[is_time]


def parse_xs(values: Sequence[X], field: str) -> tuple[Ints, bool]:
    """Return the sort keys of `values` (see `model.numbers`), and whether they are times."""
    times = [parse_time(value, field) for value in values if isinstance(value, str)]
    if 0 < len(times) < len(values):
        raise BadRequestError(f"{field} mixes times and numbers: a query selects series with one kind of x")
    return (np.array(times, np.int64), True) if times else (encode_float_x([float(value) for value in values]), False)


def parse_distance(value: X, field: str, is_time: bool | None) -> float:
    """Return an integer of nanoseconds for times, and otherwise the number itself."""
    if is_time:
        return parse_duration(value, field, allow_zero=True)
    if isinstance(value, str) or value < 0:
        raise BadRequestError(f"{field} ({quote_value(value)}) must be a number of at least 0, because x is a number")
    return value


def format_x(x: int, x_type: XType) -> X:
    return format_time(x) if x_type.is_time else float(decode_float_x(np.array([x]))[0])


class Bounds(NamedTuple):
    """A range of x, as sort keys."""

    first_x: int = MIN
    last_x: int = MAX
    """Included: one less than `until`."""
    is_time: bool | None = None
    """None if both ends are open."""

    @classmethod
    def parse(cls, start: X | UnsetType | None, until: X | UnsetType | None) -> Self:
        sort_keys, x_kinds = {"from": MIN, "until": MAX + 1}, set()
        for field, value in (("from", start), ("until", until)):
            if value is not None and value is not UNSET:
                xs, is_time = parse_xs([value], field)
                sort_keys[field] = xs.item(0)
                x_kinds.add(is_time)
        if len(x_kinds) > 1:
            raise BadRequestError(
                f"from ({quote_value(start)}) and until ({quote_value(until)}) must both be times, or both be numbers"
            )
        if sort_keys["from"] > sort_keys["until"]:
            raise BadRequestError(f"from ({start}) must not be later than until ({until})")
        return cls(sort_keys["from"], sort_keys["until"] - 1, next(iter(x_kinds), None))

    @property
    def until(self) -> int:
        return self.last_x + 1

    @property
    def tags(self) -> Ranges:
        return get_tags_by_x_kind(self.is_time)
