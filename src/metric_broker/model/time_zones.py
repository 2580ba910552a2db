"""Parses the name or the fixed offset of a time zone."""

import re
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from metric_broker.model.errors import BadRequestError

_OFFSET = re.compile(r"([-+])(\d\d?)(?::?([0-5]\d))?")


def parse_time_zone(name: str, field: str) -> tzinfo:
    try:
        if match := _OFFSET.fullmatch(name):
            offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
            return timezone(-offset if match[1] == "-" else offset)
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise BadRequestError(f"{field} must be like Europe/Berlin, UTC or +05:30, not {name!r}") from None
