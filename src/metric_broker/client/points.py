"""Validates the input of a publish, and converts it to batches of one dtype each."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.client.columns import Column, read_addresses, read_column
from metric_broker.client.values import Array, X, cast_numbers, cast_x
from metric_broker.model.addresses import format_address, parse_address
from metric_broker.model.dtypes import CTS, X_TYPES, Dtype, get_dtype, get_dtype_code
from metric_broker.model.errors import BadRequestError


@dataclass(frozen=True, slots=True)
class PointBatch:
    dtype: Dtype
    addresses: NDArray[np.uint32]
    x: Array | None
    """None with server time."""
    y: Array
    rows: NDArray[np.int64]
    """Each point's row index in the caller's input."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, part: slice) -> PointBatch:
        x = None if self.x is None else self.x[part]
        return PointBatch(self.dtype, self.addresses[part], x, self.y[part], self.rows[part])


def build_single_point(address: str, y: float, x: X | None) -> PointBatch:
    address_value = parse_address(address)
    if x is None and get_dtype(address_value).x == X_TYPES[CTS]:
        x = time.time_ns()
    xs = None if x is None else np.fromiter([x], object)
    return _cast_batch(np.array([address_value], np.uint32), xs, np.fromiter([y], object), rows=None)


def build_batches_from_arrays(address: Any, y: Any, x: Any, *, skip_missing: bool = False) -> list[PointBatch]:
    xs = None if x is None else read_column(x, "x")
    return _build_batches(address, read_column(y, "y"), xs, skip_missing=skip_missing)


def build_batches_from_parts(parts: Iterable[tuple[Any, Any, Any]]) -> Iterator[list[PointBatch]]:
    """Yield the batches of each `(address, y, x)`, with row indexes that continue from one part to the next."""
    first_row = 0
    for address, y, x in parts:
        batches = build_batches_from_arrays(address, y, x)
        yield [replace(batch, rows=batch.rows + first_row) for batch in batches] if first_row else batches
        first_row += len(y)


def build_batches_from_frame(frame: Any, columns: Mapping[Any, str] | None, x: str | None) -> list[PointBatch]:
    times = _find_x_column(frame, x)
    if columns is None:
        return build_batches_from_arrays(
            _get_column(frame, "address"), _get_column(frame, "y"), times, skip_missing=True
        )
    if len(set(map(parse_address, columns.values()))) < len(columns):
        raise BadRequestError(f"columns maps two columns to the same address: {dict(columns)}")
    xs = None if times is None else read_column(times, "x")
    batches = []
    for name, address in columns.items():
        ys = read_column(_get_column(frame, name), f"Column {name!r}")
        batches += _build_batches(address, ys, xs, skip_missing=True)
    return batches


def _list_column_names(frame: Any) -> list[Any]:
    return list(getattr(frame, "column_names", None) or getattr(frame, "columns", frame))


def _get_column(frame: Any, name: Any) -> Any:
    if name not in _list_column_names(frame):
        raise BadRequestError(
            f"The frame has no column {name!r}; it has {', '.join(map(repr, _list_column_names(frame)))}"
        )
    return frame[name]


def _find_x_column(frame: Any, name: str | None) -> Any:
    index = getattr(frame, "index", None)
    if name is not None:
        return index if getattr(index, "name", None) == name else _get_column(frame, name)
    if "x" in _list_column_names(frame):
        return frame["x"]
    return index if index is not None and index.dtype.kind == "M" else None


def _build_batches(address: Any, y: Column, x: Column | None, *, skip_missing: bool) -> list[PointBatch]:
    count = len(y.values)
    if isinstance(address, str):
        addresses = np.broadcast_to(np.uint32(parse_address(address)), count)
    else:
        addresses = read_addresses(address)
    for field, length in (("address", len(addresses)), ("x", count if x is None else len(x.values))):
        if length != count:
            raise BadRequestError(f"{field} has {length} values, and y has {count}")
    if not skip_missing:
        _reject_missing(y.missing, "y")
    if x is not None:
        _reject_missing(x.missing & ~y.missing, "x")

    codes = get_dtype_code(addresses).astype(np.uint8)
    batches = []
    for code in codes[:1] if (codes == codes[:1]).all() else np.flatnonzero(np.bincount(codes)):
        rows = np.flatnonzero((codes == code) & ~y.missing)
        if len(rows):
            part = slice(None) if len(rows) == count else rows  # A slice copies nothing.
            batches.append(_cast_batch(addresses[part], None if x is None else x.values[part], y.values[part], rows))
    return batches


def _reject_missing(missing: NDArray[np.bool_], field: str) -> None:
    if missing.any():
        raise BadRequestError(f"{field} is missing or NaN in row {missing.argmax()}: omit such points")


def _cast_batch(addresses: NDArray[np.uint32], x: Array | None, y: Array, rows: NDArray[np.int64] | None) -> PointBatch:
    first_address = int(addresses[0])
    dtype = get_dtype(first_address)
    if dtype.x.is_server_time and x is not None:
        raise BadRequestError(
            f"{format_address(first_address)} is {dtype.name}: the server sets its x. Omit x, or use cts"
        )
    if not dtype.x.is_server_time and x is None:
        raise BadRequestError(f"{format_address(first_address)} is {dtype.name}, so it needs an x")
    x = None if x is None else cast_x(x, dtype.x, f"x of {dtype.name}", rows)
    y = cast_numbers(y, dtype.y.numpy, f"y of {dtype.name}", rows)
    return PointBatch(dtype, addresses, x, y, np.zeros(1, np.int64) if rows is None else rows)
