"""Reads the values and the time of one payload."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import msgspec

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError, quote_value
from metric_broker.model.numbers import MAX
from metric_broker.model.times import DAY, SECOND

type Leaf = int | float | bool | str

_NUMBER = re.compile(r"\s*[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\s*", re.ASCII)
_NOT_A_NUMBER = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_SUB_MICROSECOND_DIGITS = re.compile(r"[.,][0-9]{6}([0-9]{1,3})")
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_END_OF_1970 = 365 * DAY
_MIN_EPOCH_MILLISECONDS = 10**11
"""March 1973 in milliseconds, and the year 5138 in seconds."""


def decode_payload(payload: bytes) -> Any:
    """Return the JSON value of `payload`, or else its text. Raises `BadRequestError`."""
    try:
        return msgspec.json.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if payload.lstrip().startswith(b"{"):
            raise BadRequestError(f"The payload is not valid JSON: {error}") from None
    try:
        return payload.decode().strip() or None
    except UnicodeDecodeError:
        raise BadRequestError("The payload is neither JSON nor UTF-8 text") from None


def iterate_leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Leaf]]:
    """Yield each leaf but null, with its keys and indexes joined by `_`. Raises `LimitError`."""
    if not isinstance(value, dict | list):
        if value is not None:
            yield path, value
        return
    if depth >= limits.JSON_DEPTH:
        raise LimitError(f"The payload is nested too deeply: json_depth={limits.JSON_DEPTH}")
    if len(path) > limits.NAME_CHARACTERS:
        raise LimitError(f"The path {quote_value(path)} is too long: name_characters={limits.NAME_CHARACTERS}")
    prefix = f"{path}_" if depth else ""
    for name, child in value.items() if isinstance(value, dict) else enumerate(value):
        if type(child) in (dict, list):
            yield from iterate_leaves(child, f"{prefix}{name}", depth + 1)
        elif child is not None:
            yield f"{prefix}{name}", child


def convert_leaf(leaf: Leaf) -> float | bool | str | None:
    """Return a number, also from quotes, as a float. `nan` is how ESPHome says "no reading", so it gives None."""
    if isinstance(leaf, bool):
        return leaf
    if isinstance(leaf, str) and not _NUMBER.fullmatch(leaf):
        return None if _NOT_A_NUMBER.fullmatch(leaf) else leaf
    number = float(str(leaf)) if isinstance(leaf, int) and abs(leaf) > MAX else float(leaf)
    if not math.isfinite(number):
        raise BadRequestError(f"The number {quote_value(leaf)} is outside the range of f64")
    return number


def parse_device_time(leaf: Leaf | None, timezone: tzinfo, arrival_time: int) -> int | None:
    """Return the time in nanoseconds, or None if it is missing, unreadable, or from a clock that was never set."""
    try:
        value = None if leaf is None else convert_leaf(leaf)
        if isinstance(value, float):
            time = round(value * (1000 if value >= _MIN_EPOCH_MILLISECONDS else 1_000_000)) * 1000
        elif isinstance(value, str):
            time = _parse_iso_time(value, timezone, arrival_time)
        else:
            return None
    except ValueError, OverflowError:
        return None
    return time if _END_OF_1970 <= time <= MAX else None


def _parse_iso_time(text: str, timezone: tzinfo, arrival_time: int) -> int:
    parsed = datetime.fromisoformat(text)
    instants = [parsed] if parsed.tzinfo else [parsed.replace(tzinfo=timezone, fold=fold) for fold in (0, 1)]
    times = [(instant - _EPOCH) // _MICROSECOND * (SECOND // 1_000_000) for instant in instants]
    digits = _SUB_MICROSECOND_DIGITS.search(text)
    return min(times, key=lambda time: abs(time - arrival_time)) + (int(digits[1].ljust(3, "0")) if digits else 0)
