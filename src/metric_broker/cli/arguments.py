"""Parses the selections, times, durations and numbers of command-line options."""

import re
import time
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Annotated

import typer

from metric_broker.model import times
from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import BadRequestError
from metric_broker.model.time_zones import parse_time_zone

_RELATIVE_TIME = re.compile(r"now|[-+]([0-9]+[a-z]+)+")
_BUCKET_SIZE = re.compile(r"([1-9][0-9]{0,11})(ms|mo|[smhdw])")
_DATE_AND_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(:\d\d)?(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d)?)?", re.ASCII
)
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")

X_FORMATS = "2026-11-02T10:00:00Z, 2026-11-02, now, -15m, or a number for float x"
SELECTION_HELP = """A selector ('boiler_temp{site="A"}'), Groups (000C,0064-00C7) or addresses (000C:3E01)."""
OptionalSelection = Annotated[str | None, typer.Argument(help=f"{SELECTION_HELP} By default, all.")]
Start = Annotated[str | None, typer.Option("--from", metavar="X", help=f"The first x: {X_FORMATS}.")]
Until = Annotated[str | None, typer.Option("--until", metavar="X", help="The end of the range, exclusive.")]
Tags = Annotated[str | None, typer.Option("--tags", help="Only these Tags of the Groups, such as 3E01,4F00-4FFF.")]
TimeZone = Annotated[
    str | None, typer.Option("--timezone", help="The zone of dates and times with no offset. UTC by default.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Don't prompt for confirmation.")]


def parse_duration_option(text: str, option: str) -> int:
    """Return the duration in nanoseconds."""
    return parse_duration(text, option, allow_zero=True)


def parse_duration_or_number(text: str | None) -> str | float | None:
    return float(text) if text is not None and _NUMBER.fullmatch(text) else text


def parse_x(text: str, option: str, timezone: str | None = None, now: int | None = None) -> str | float:
    """Return a time as ISO 8601 text, or a float x."""
    zone = _get_zone(timezone)
    if _NUMBER.fullmatch(text):
        return float(text)
    if _RELATIVE_TIME.fullmatch(text):
        offset = 0 if text == "now" else parse_duration_option(text[1:], option) * (-1 if text[0] == "-" else 1)
        instant = (now or time.time_ns()) + offset
    elif match := _DATE_AND_TIME.fullmatch(text):
        instant = _parse_absolute_time(match, zone, option)
    else:
        raise BadRequestError(f"{option} must be like {X_FORMATS}; not {text!r}")
    if not 0 <= instant <= times.MAX_TIME:
        raise BadRequestError(f"{option} ({text}) {times.TIME_RANGE}")
    return times.format_time(instant)


def parse_bounds(
    start: str | None,
    until: str | None,
    timezone: str | None = None,
    *,
    ends_now: bool = False,
    every: str | None = None,
) -> dict[str, str | float]:
    """Return the bounds that were passed, under the client's names. An empty string is an error, not an open end.

    With `every`, a relative `start` is rounded down to a bucket boundary in local time.
    """
    options = (("start", start, "--from"), ("until", until, "--until"))
    now = time.time_ns()  # Read once, so that -2h until now is exactly two hours.
    bounds = {name: parse_x(text, option, timezone, now) for name, text, option in options if text is not None}
    if start is not None and _RELATIVE_TIME.fullmatch(start) and every is not None:
        aligned = align_to_bucket(times.parse_time(bounds["start"]), every, _get_zone(timezone))
        bounds["start"] = times.format_time(max(aligned, 0))
    if ends_now and isinstance(bounds.get("start"), str):
        bounds.setdefault("until", times.format_time(now))
    return bounds


def align_to_bucket(instant: int, every: str, zone: tzinfo) -> int:
    """Round down to a multiple of `every` since local midnight; for days, weeks and months, to their local start."""
    if not (match := _BUCKET_SIZE.fullmatch(every)):
        return instant  # The server reports an invalid size.
    count, unit = int(match[1]), match[2]
    local = datetime.fromtimestamp(instant // times.SECOND, zone)
    midnight = local.replace(hour=0, minute=0, second=0, fold=0)
    if unit == "mo":
        months_into_period = (local.month - 1) % count if 12 % count == 0 else 0
        return _convert_datetime(midnight.replace(month=local.month - months_into_period, day=1))
    if unit in ("d", "w"):
        return _convert_datetime(midnight - timedelta(days=local.weekday() if unit == "w" else 0))
    step = count * times.NANOSECONDS_BY_UNIT[unit]
    # Datetimes in one zone subtract and add by their wall-clock values.
    since_midnight = (local - midnight) // timedelta(seconds=1) * times.SECOND + instant % times.SECOND
    if times.HOUR % step == 0:
        return instant - since_midnight % step
    seconds, nanoseconds = divmod(since_midnight - since_midnight % step, times.SECOND)
    return _convert_datetime(midnight + timedelta(seconds=seconds)) + nanoseconds


def _get_zone(timezone: str | None) -> tzinfo:
    return UTC if timezone is None else parse_time_zone(timezone, "--timezone")


def _parse_absolute_time(match: re.Match[str], zone: tzinfo, option: str) -> int:
    date, clock, seconds, decimals, offset = match.groups(default="")
    try:
        parsed = datetime.fromisoformat(f"{date}T{clock or '00:00'}{seconds}{offset}")
    except ValueError as error:
        raise BadRequestError(f"{option} ({match[0]}) is not a valid date and time: {error}") from None
    if not offset:
        parsed = parsed.replace(tzinfo=zone)
        # A bare date is the first instant of that day, even where the clocks change at midnight.
        if clock and parsed.utcoffset() != (other := parsed.replace(fold=1)).utcoffset():
            raise BadRequestError(
                f"{option} ({match[0]}) is skipped or repeated by a clock change in {zone}: "
                f"append the offset {parsed:%:z} or {other:%:z}"
            )
    return _convert_datetime(parsed) + int(decimals.ljust(9, "0"))


def _convert_datetime(value: datetime) -> int:
    return (value - times.EPOCH) // timedelta(seconds=1) * times.SECOND
