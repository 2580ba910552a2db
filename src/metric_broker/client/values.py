"""Casts times and numbers to a Tag's types. Floats are rounded; any other loss is an error."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.model.dtypes import XType, get_dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import EPOCH, MAX_TIME, TIME_RANGE, format_time, parse_time

Time = int | str | datetime | np.datetime64
"""Nanoseconds since the Unix epoch, ISO 8601 text, a datetime with a time zone, or a datetime64 in UTC."""
X = Time | float
Array = NDArray[Any]

TIME_TYPES = "must be a time: a datetime, a datetime64, ISO 8601 text, or an integer of nanoseconds"


def convert_to_nanoseconds(value: object, field: str) -> int:
    if isinstance(value, str):
        return parse_time(value, field)
    if isinstance(value, np.datetime64):
        return int(_from_datetime64(np.array([value]), field)[0])
    if isinstance(value, datetime):
        if value.tzinfo is None:
            raise BadRequestError(f"{field} ({value}) has no time zone: use datetime.now(UTC), or set its tzinfo")
        # A pandas Timestamp is a datetime with three more digits.
        value = (value - EPOCH) // timedelta(microseconds=1) * 1000 + getattr(value, "nanosecond", 0)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise BadRequestError(f"{field} {TIME_TYPES}, not {value!r}")
    if not 0 <= value <= MAX_TIME:
        raise BadRequestError(f"{field} {TIME_RANGE}, not {value}")
    return int(value)


def cast_x(values: Array, x_type: XType, field: str, rows: Array | None = None) -> Array:
    if not x_type.is_time:
        return cast_numbers(values, x_type.numpy, field, rows)
    if values.dtype.kind == "M":
        return _from_datetime64(values, field, rows)
    if values.dtype.kind in "iu":
        _require_all((values >= 0) & (values <= MAX_TIME), values, f"{field} {TIME_RANGE}", rows)
        return values.astype(x_type.numpy, copy=False)
    if values.dtype.kind in "OUT":
        return np.array([convert_to_nanoseconds(value, field) for value in values], x_type.numpy)
    raise BadRequestError(f"{field} {TIME_TYPES}, not {values.dtype}")


def cast_numbers(values: Array, target: np.dtype[Any], field: str, rows: Array | None = None) -> Array:
    """Cast to `target`. `rows` are the values' indexes in the caller's input, for error messages."""
    if values.dtype.kind == "O":
        is_number = [isinstance(value, int | float | np.integer | np.floating | np.bool_) for value in values]
        _require_all(np.array(is_number, bool), values, f"{field} must be a number", rows)
    elif values.dtype.kind not in "biuf":
        raise BadRequestError(f"{field} must hold numbers, not {values.dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        return (_to_floats if target.kind == "f" else _to_integers)(values, target, field, rows)


def _to_floats(values: Array, target: np.dtype[Any], field: str, rows: Array | None) -> Array:
    requirement = f"{field} must be finite and within ±{float(np.finfo(target).max):g}"
    try:
        floats = values.astype(target, copy=False)
    except OverflowError:
        raise BadRequestError(requirement) from None
    _require_all(np.isfinite(floats), values, requirement, rows)
    return floats


def _to_integers(values: Array, target: np.dtype[Any], field: str, rows: Array | None) -> Array:
    limits = np.iinfo(target)
    if values.dtype.kind in "bf":
        values = values.astype(np.float64, copy=False)
    # max + 1 is a power of two, which a float holds exactly; max itself may round up.
    fits = (values >= limits.min) & (values < limits.max + 1)
    if values.dtype.kind not in "iu":
        fits &= values % 1 == 0
    _require_all(fits, values, f"{field} must be an integer from {limits.min} to {limits.max}", rows)
    return values.astype(target, copy=False)


def _from_datetime64(values: Array, field: str, rows: Array | None = None) -> Array:
    unit = values.dtype
    last = np.datetime64(MAX_TIME, "ns").astype(unit)
    # Compared in their own unit, because distant times overflow as nanoseconds.
    _require_all((values >= np.zeros((), unit)) & (values <= last), values, f"{field} {TIME_RANGE}", rows)
    return values.astype("datetime64[ns]", copy=False).view(np.int64)


def _require_all(is_valid: NDArray[np.bool_], values: Array, requirement: str, rows: Array | None) -> None:
    if is_valid.all():
        return
    index = int(is_valid.argmin())
    location = "" if rows is None else f" (row {rows[index]})"
    received = repr(values[index]) if isinstance(values[index], str) else values[index]
    raise BadRequestError(f"{requirement}, not {received}{location}")


def encode_point(address: int, x: float | None, y: float) -> dict[str, Any]:
    """Return a point's JSON fields, with times and 64-bit integers as strings."""
    dtype = get_dtype(address)
    point: dict[str, Any] = {} if x is None else {"x": format_time(int(x)) if dtype.x.is_time else x}
    return point | {"y": str(y) if dtype.y.is_string_in_json else y}
