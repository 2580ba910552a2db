"""Divides a range of x: into evenly spaced x, or into buckets, which may follow a calendar."""

import calendar
import math
import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.model.numbers import MAX, decode_float_x, encode_float_x
from metric_broker.model.times import DAY, EPOCH, SECOND
from metric_broker.query.axis import Bounds, X, parse_distance

_MONTHS = re.compile(r"([0-9]{1,19})mo")
_SHORTEST_MONTH = 28 * DAY
_CALENDAR_HOURS = ("2h", "3h", "4h", "6h", "8h", "12h")


def generate_spaced_xs(bounds: Bounds, step_count: int, *, round_up: bool = False) -> Ints:
    """Return `step_count + 1` evenly spaced x, from `from` to `until`."""
    if not bounds.is_time:
        start, until = _decode_bounds(bounds)
        # Halved, so that the width of the widest range is finite.
        xs = encode_float_x(np.linspace(start / 2, until / 2, step_count + 1) * 2).clip(bounds.first_x, bounds.until)
        xs[-1], xs[0] = bounds.until, bounds.first_x
        return xs
    step, remainder = divmod(bounds.until - bounds.first_x, max(step_count, 1))
    indexes = np.arange(step_count + 1)
    return bounds.first_x + indexes * step + (indexes * remainder + (step_count - 1) * round_up) // max(step_count, 1)


class BucketLayout:
    """The buckets that step from `from` by `every`. Without `every` there is one."""

    def __init__(self, bounds: Bounds, every: X | None, timezone: str) -> None:
        self._bounds, self._every, self._zone = bounds, every, _load_zone(timezone)
        months = _MONTHS.fullmatch(every) if bounds.is_time and isinstance(every, str) else None
        self._is_monthly = months is not None
        if every is None:
            self._step: float = math.inf
        else:
            self._step = int(months[1]) * _SHORTEST_MONTH if months else parse_distance(every, "every", bounds.is_time)
        if not self._step:
            raise BadRequestError(f"every ({quote_value(every)}) must be greater than 0")

    def estimate_count(self) -> float:
        """Return the number of buckets, which a calendar may lower slightly, without building them."""
        if self._bounds.is_time:
            return (self._bounds.until - self._bounds.first_x) / self._step
        start, until = _decode_bounds(self._bounds)
        return (until / 2 - start / 2) / self._step * 2

    def build_edges(self) -> Ints:
        """Return each bucket's start, and then `until`."""
        bounds, step = self._bounds, self._step
        if self._every is None:
            return np.array([bounds.first_x, bounds.until])
        if not bounds.is_time:
            start, until = _decode_bounds(bounds)
            # 3 × 0.3 falls short of 0.9 by a rounding error, which must not become a fourth bucket.
            tolerance = min(4 * math.ulp(max(abs(start), abs(until))) / step, 0.5)
            indexes = np.arange(math.ceil(self.estimate_count() - tolerance))
            starts = encode_float_x((start / 2 + indexes * (step / 2)) * 2)
        elif self._is_monthly or (self._is_calendar_step() and self._zone.key != "UTC"):
            starts = self._build_calendar_starts(int(step))
        else:
            starts = bounds.first_x + np.arange((bounds.until - bounds.first_x) // int(step) + 1) * int(step)
        # A day that a time zone skipped would repeat a start, or go back.
        is_later = starts[1:] > np.maximum.accumulate(starts[:-1])
        return np.concatenate(([bounds.first_x], starts[1:][is_later & (starts[1:] < bounds.until)], [bounds.until]))

    def _is_calendar_step(self) -> bool:
        return self._every in _CALENDAR_HOURS or (str(self._every).endswith(("d", "w")) and self._step % DAY == 0)

    def _build_calendar_starts(self, step: int) -> Ints:
        """Step in local wall-clock time, so that a bucket with a clock change is longer or shorter."""
        bounds = self._bounds
        seconds, fraction = divmod(bounds.first_x, SECOND)
        first = (EPOCH + timedelta(seconds=seconds)).astimezone(self._zone).replace(fold=0)
        midnight = first.replace(hour=0, minute=0, second=0)
        if midnight.timestamp() == seconds:  # also where the clocks skipped it, and the day began at 01:00
            first = midnight
        starts = [bounds.first_x]
        for offset in range(step, bounds.until - bounds.first_x + 2 * DAY, step):
            if self._is_monthly:
                local = _add_months(first, offset // _SHORTEST_MONTH)
            else:
                local = first + timedelta(seconds=offset // SECOND)
            starts.append(min(int(local.timestamp()) * SECOND + fraction, MAX))
        return np.array(starts, np.int64)


def _decode_bounds(bounds: Bounds) -> list[float]:
    return list(decode_float_x(np.array([bounds.first_x, bounds.until])).tolist())


def _add_months(start: datetime, month_count: int) -> datetime:
    year, month = divmod(start.year * 12 + start.month - 1 + month_count, 12)
    return start.replace(year=year, month=month + 1, day=min(start.day, calendar.monthrange(year, month + 1)[1]))


def _load_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError, TypeError:
        raise BadRequestError(
            f'timezone ({quote_value(name)}) must be a name from the IANA database, such as "America/New_York"'
        ) from None
