"""Lossless conversion of lists and of pandas, Polars and Arrow columns to NumPy arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.client.values import Array
from metric_broker.model.addresses import parse_address
from metric_broker.model.errors import BadRequestError


class Column(NamedTuple):
    values: Array
    missing: NDArray[np.bool_]
    """True where the input has a null, None, NaN, NaT or masked value."""


def read_column(source: Any, field: str) -> Column:
    if isinstance(source, str | bytes) or not hasattr(source, "__len__") or getattr(source, "ndim", 1) != 1:
        raise BadRequestError(f"{field} must be a one-dimensional list, array or column, not {type(source).__name__}")
    if isinstance(source, np.ndarray):
        values = np.asarray(source)
    elif isinstance(source, Sequence) or str(getattr(source, "dtype", "")).lower() == "object":
        # Type inference would convert [2**63, 1] to floats.
        values = np.fromiter(source, object, len(source))
    else:
        return _read_arrow(_to_arrow(source), field)
    if hasattr(source, "isna"):  # Only pandas can compare its own NA.
        return Column(values, np.asarray(source.isna()))
    missing = np.equal(values, np.array(None)) if values.dtype == object else getattr(source, "mask", False)
    return Column(values, missing | (values != values))


def read_addresses(source: Any) -> NDArray[np.uint32]:
    """Convert a column of address strings, or of integers (`group << 16 | tag`)."""
    if isinstance(source, np.ndarray) and source.dtype.kind in "iu":
        if source.ndim != 1 or not np.array_equal(numbers := source.astype(np.uint32, copy=False), source):
            raise BadRequestError("Integer addresses must be a one-dimensional array of group << 16 | tag, below 2**32")
        return numbers
    column = _to_arrow(source)
    if column.null_count:
        raise BadRequestError(f"address is null in {column.null_count:,} rows: every point needs one")
    if str(column.type).startswith(("int", "uint")):
        return read_addresses(column.to_numpy())
    encoded = column.dictionary_encode().combine_chunks()
    distinct_addresses = np.array([parse_address(text) for text in encoded.dictionary.to_pylist()], np.uint32)
    addresses: NDArray[np.uint32] = distinct_addresses[encoded.indices.to_numpy()]
    return addresses


def merge_union(column: Any) -> Column:
    """Merge a dense union into float64 where that is exact for every value, else into Python numbers."""
    parts = []
    start = 0
    for chunk in column.chunks:
        window = slice(chunk.offset, chunk.offset + len(chunk))
        codes = np.frombuffer(chunk.buffers()[1], np.int8, window.stop)[window]
        offsets = np.frombuffer(chunk.buffers()[2], np.int32, window.stop)[window]
        for child, code in enumerate(column.type.type_codes):
            if len(rows := np.flatnonzero(codes == code)):
                parts.append((start + rows, _read_arrow(chunk.field(child).take(offsets[rows]), "y")))
        start += len(chunk)
    is_exact = all(part.values.dtype.kind == "f" or _are_exact_as_float64(part.values) for _, part in parts)
    merged = Column(np.empty(start, np.float64 if is_exact else object), np.empty(start, bool))
    for rows, part in parts:
        merged.values[rows], merged.missing[rows] = part
    merged.values[merged.missing] = np.nan if is_exact else None
    return merged


def _are_exact_as_float64(integers: Array) -> bool:
    return bool(integers.min() >= -(2**53) and integers.max() <= 2**53)


def _to_arrow(source: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.chunked_array(source if hasattr(source, "__arrow_c_stream__") else [pa.array(source)])
    except (pa.ArrowException, TypeError) as error:
        raise BadRequestError(f"The column cannot be converted to Arrow: {error}") from None


def _read_arrow(column: Any, field: str) -> Column:
    import pyarrow as pa

    if pa.types.is_union(column.type):
        return merge_union(column)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_timestamp(column.type) and column.type.tz is None:
        raise BadRequestError(
            f'{field} has no time zone: set one, as with tz_localize("UTC") in pandas or '
            'dt.replace_time_zone("UTC") in Polars'
        )
    missing = column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        # With nulls in them, integers would arrive as floats.
        column = column.fill_null(pa.scalar(0).cast(column.type))
    return Column(column.to_numpy(zero_copy_only=False), missing)
