"""Durations such as "15m", as nanoseconds and as text."""

import re

from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.model.times import MAX_TIME, NANOSECONDS_BY_UNIT

_COMPONENT = re.compile(rf"([0-9]{{1,19}})({'|'.join(NANOSECONDS_BY_UNIT)})")
_DURATION = re.compile(rf"(?:{_COMPONENT.pattern}){{1,{len(NANOSECONDS_BY_UNIT)}}}")


def parse_duration(text: object, field: str = "duration", *, allow_zero: bool = False) -> int:
    """Return the nanoseconds in "15m" or "1h30m". A day is 24 hours.

    Raises:
        BadRequestError: `text` is malformed, zero without `allow_zero`, or longer than the range of times.
    """
    if not (isinstance(text, str) and _DURATION.fullmatch(text)):
        raise BadRequestError(
            f'{field} must be a duration such as "15m": an integer and one of the units '
            f"{', '.join(NANOSECONDS_BY_UNIT)}; received {quote_value(text)}"
        )
    duration = sum(int(count) * NANOSECONDS_BY_UNIT[unit] for count, unit in _COMPONENT.findall(text))
    if duration > MAX_TIME:
        raise BadRequestError(f"{field} ({text}) must be shorter than 292 years")
    if not (duration or allow_zero):
        raise BadRequestError(f"{field} ({text}) must be longer than zero")
    return duration


def format_duration(duration: int) -> str:
    """Return nanoseconds in the largest unit that divides them, as `parse_duration` reads it."""
    unit = next(unit for unit, size in reversed(NANOSECONDS_BY_UNIT.items()) if duration % size == 0)
    return f"{duration // NANOSECONDS_BY_UNIT[unit]}{unit}" if duration else "0s"
