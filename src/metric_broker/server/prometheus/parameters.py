"""Times, steps and limits, in the forms that Prometheus accepts."""

import math
import re
import sys
from datetime import datetime, timedelta

import numpy as np
import promql_parser
from starlette.datastructures import QueryParams

from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError, quote_value
from metric_broker.model.times import EPOCH
from metric_broker.query.promql.lexer import MAX_TIME_MS

_MILLISECOND = timedelta(milliseconds=1)
_DURATION = re.compile(r"(?:[0-9]{1,8}(?:ms|[smhdw])|[0-9]{1,4}y){1,7}")
# What Prometheus's Go client sends for an open end.
_OPEN_ENDS = {"-292273086-05-16T16:47:06Z": -MAX_TIME_MS, "292277025-08-18T07:12:54.999999999Z": MAX_TIME_MS}


def parse_time_ms(parameters: QueryParams, name: str, default: int | None = None) -> int:
    text = parameters.get(name, "")
    if not text and default is not None:
        return default
    if (time_ms := _OPEN_ENDS.get(text) or _parse_seconds(text)) is not None:
        return time_ms
    try:
        return (datetime.fromisoformat(text) - EPOCH) // _MILLISECOND
    except ValueError, TypeError:  # TypeError where the time has no offset
        raise BadRequestError(
            f"{name} ({quote_value(text)}) must be seconds since 1970, or a time such as 2026-11-02T10:00:00Z"
        ) from None


def parse_steps_ms(parameters: QueryParams) -> Ints:
    """Return the times from `start` to `end`, both included, that lie `step` apart."""
    start_ms, end_ms = parse_time_ms(parameters, "start"), parse_time_ms(parameters, "end")
    text = parameters.get("step", "")
    if (step_ms := _parse_duration_ms(text)) < 1:
        raise BadRequestError(f"step ({quote_value(text)}) must be at least 1ms, in seconds or as a duration: 1m30s")
    if end_ms < start_ms:
        raise BadRequestError(f"end ({end_ms / 1000}) must not be earlier than start ({start_ms / 1000})")
    if (step_count := (end_ms - start_ms) // step_ms) > limits.PROMQL_STEPS:
        raise LimitError(
            f"The range has {step_count:,} steps; the limit is {limits.PROMQL_STEPS:,}: widen step, or narrow the range"
        )
    return start_ms + np.arange(step_count + 1) * step_ms


def parse_limit(parameters: QueryParams) -> int:
    text = parameters.get("limit") or "0"
    if not re.fullmatch("[0-9]{1,18}", text):
        raise BadRequestError(f"limit ({quote_value(text)}) must be a non-negative integer; 0 means no limit")
    return int(text) or sys.maxsize


def _parse_duration_ms(text: str) -> int:
    """Return 0 if `text` is neither seconds nor a duration."""
    try:
        return (
            promql_parser.parse_duration(text) // _MILLISECOND
            if _DURATION.fullmatch(text)
            else _parse_seconds(text) or 0
        )
    except ValueError, OverflowError:
        return 0


def _parse_seconds(text: str) -> int | None:
    """Return milliseconds, or None if `text` is no finite number."""
    try:
        seconds = float(text)
    except ValueError:
        return None
    return round(max(-MAX_TIME_MS, min(seconds * 1000, MAX_TIME_MS))) if math.isfinite(seconds) else None
