"""Times, which are nanoseconds since the Unix epoch, and their ISO 8601 text."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from metric_broker.model.errors import BadRequestError, quote_value

Clock = Callable[[], int]

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NANOSECONDS_BY_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
MAX_TIME = 2**63 - 1
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

TIME_FORMAT = 'must be a real date and time, with up to 9 decimals and Z or an offset, e.g. "2026-11-02T10:00:00.5Z"'
TIME_RANGE = "must lie between 1970-01-01T00:00:00Z and 2262-04-11T23:47:16.854775807Z"
_TIME = re.compile(r"(\d{4}-\d\d-\d\dT(?:[01]\d|2[0-3]):\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:[0-5]\d)", re.ASCII)


def parse_time(text: object, field: str = "time") -> int:
    match = _TIME.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise BadRequestError(f"{field} {TIME_FORMAT}; received {quote_value(text)}")
    try:
        date_time = datetime.fromisoformat(match[1] + match[3])
    except ValueError:
        raise BadRequestError(f"{field} {TIME_FORMAT}; received {quote_value(text)}") from None
    time = (date_time - EPOCH) // timedelta(seconds=1) * SECOND + int((match[2] or "").ljust(9, "0"))
    if not 0 <= time <= MAX_TIME:
        raise BadRequestError(f"{field} {TIME_RANGE}; received {quote_value(text)}")
    return time


def format_time(time: int) -> str:
    seconds, fraction = divmod(time, SECOND)
    decimals = f".{fraction:09d}".rstrip("0") if fraction else ""
    return f"{EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}{decimals}Z"
