"""The `arrow` format: an IPC stream, exact for times and 64-bit values."""

import io
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from metric_broker.kernels.decorators import Ints
from metric_broker.model.arrow_runs import expand_runs
from metric_broker.model.dtypes import CTS, FLOAT, SIGNED, Y_TYPES, YType, get_x_digit
from metric_broker.model.errors import BadRequestError
from metric_broker.model.numbers import decode_float_x
from metric_broker.query.operators.aggregation import STORED_VALUE_FUNCTIONS
from metric_broker.query.operators.buckets import convert_to_floats
from metric_broker.query.result import Column, DurationColumn, QueryResult, ResultBatch, ValueColumn, get_value_digits
from metric_broker.server.http.formats.states import resolve_duration_texts
from metric_broker.store.metadata.registry import Domain
from metric_broker.wire.json.columns import ADDRESS, encode_cells
from metric_broker.wire.text_columns import Text, concatenate_columns

_DICTIONARY = pa.dictionary(pa.int32(), pa.string())
_RUNS = pa.run_end_encoded(pa.int32(), pa.string())
_UNION_MEMBERS = ["float64", "int64", "uint64"]
_UNION = pa.dense_union([pa.field(name, name) for name in _UNION_MEMBERS])
_UNION_CODE_BY_KIND = np.array([2, 2, 1, 0], np.int8)


def encode_arrow(domain: Domain, result: QueryResult, has_run_ends: bool) -> Iterator[Text]:
    schema, sink = _build_schema(result, _RUNS if has_run_ends else _DICTIONARY), _Sink()
    x_type = schema.field("x").type
    with pa.ipc.new_stream(sink, schema) as writer:
        for batch in result.batches:
            x = np.tile(batch.x, len(batch.addresses)) if batch.is_x_shared else batch.x
            arrays = [pa.array(decode_float_x(x) if x_type == pa.float64() else x, x_type)]
            arrays += (
                _repeat_for_rows(texts, batch.row_counts, has_run_ends) for texts in _describe_series(domain, batch)
            )
            arrays += (
                _build_array(domain, batch, column, schema.field(name).type) for name, column in batch.columns.items()
            )
            writer.write_batch(pa.record_batch(arrays, schema=schema))
            yield from sink.take_parts()
    yield from sink.take_parts()


def _build_schema(result: QueryResult, text_type: pa.DataType) -> pa.Schema:
    is_time = get_x_digit(result.addresses) <= CTS if len(result.addresses) else np.array([result.is_time])
    if is_time.any() != is_time.all():
        raise BadRequestError("format=arrow can't mix times and floats in x: give `from` or `until`, or narrow `tags`")
    digits = np.bincount(get_value_digits(result.addresses, is_estimate=result.is_estimate)).nonzero()[0]
    value_type = _choose_common_type([Y_TYPES[digit] for digit in digits.tolist()])
    types = {"count": pa.int64(), "durations": pa.map_(pa.string(), pa.float64())}
    types |= dict.fromkeys(("y", *STORED_VALUE_FUNCTIONS), value_type)
    x_type = pa.timestamp("ns", "UTC") if is_time.all() else pa.float64()
    columns = [(name, types.get(name, pa.float64())) for name in result.column_names]
    return pa.schema([("x", x_type), ("address", text_type), ("name", text_type), *columns])


def _choose_common_type(y_types: list[YType]) -> pa.DataType:
    """Return a type that holds every value of all `y_types` exactly."""
    kinds = {y_type.kind for y_type in y_types}
    wide_integers = {y_type.wide.name for y_type in y_types if y_type.is_string_in_json}
    if FLOAT in kinds or not kinds:
        return _UNION if wide_integers else pa.float64()
    if "uint64" in wide_integers:
        return _UNION if SIGNED in kinds else pa.uint64()
    return pa.int64()


class _Sink(io.RawIOBase):
    """Collects the writer's buffers without copying them."""

    def __init__(self) -> None:
        self._parts: list[memoryview] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._parts.append(memoryview(data).cast("B"))
        return len(self._parts[-1])

    def take_parts(self) -> list[memoryview]:
        parts, self._parts = self._parts, []
        return parts


def _describe_series(domain: Domain, batch: ResultBatch) -> tuple[pa.Array, pa.Array]:
    """Return each series' address and name."""
    if batch.descriptions is not None:
        addresses, names = (list(map(attrgetter(field), batch.descriptions)) for field in ("address", "name"))
        return pa.array(addresses, pa.string()), pa.array(names, pa.string())
    texts = concatenate_columns(encode_cells(batch.addresses, ADDRESS, is_json=False).column.trim_end(1))
    buffers = pa.py_buffer(texts.offsets.astype(np.int32)), pa.py_buffer(texts.data)
    names, indexes = domain.tags.get_distinct("name", batch.addresses)
    return pa.StringArray.from_buffers(len(batch.addresses), *buffers), pa.array(names, pa.string()).take(indexes)


def _repeat_for_rows(texts: pa.Array, row_counts: Ints, has_run_ends: bool) -> pa.Array:
    has_rows = row_counts > 0
    runs = pa.RunEndEncodedArray.from_arrays(row_counts[has_rows].cumsum(dtype=np.int32), texts.filter(has_rows), _RUNS)
    return runs if has_run_ends else expand_runs(pa.chunked_array([runs]))


def _build_array(domain: Domain, batch: ResultBatch, column: Column, arrow_type: pa.DataType) -> pa.Array:
    if isinstance(column, DurationColumn):
        offsets, (texts, indexes), seconds = resolve_duration_texts(domain, batch, column)
        names, is_null = pa.array(texts, pa.string()).take(indexes), pa.array(offsets[1:] == offsets[:-1])
        return pa.MapArray.from_arrays(offsets.astype(np.int32), names, pa.array(seconds), arrow_type, mask=is_null)
    if isinstance(column, ValueColumn):
        return _build_value_array(batch, column, arrow_type)
    return pa.array(column, mask=~np.isfinite(column))


def _build_value_array(batch: ResultBatch, column: ValueColumn, arrow_type: pa.DataType) -> pa.Array:
    is_null = None if column.is_valid is None else ~column.is_valid
    kinds = (get_value_digits(batch.addresses, is_estimate=column.is_estimate) >> 2).astype(np.int8)
    if arrow_type == _UNION:
        codes, positions, members = (
            _UNION_CODE_BY_KIND[kinds].repeat(batch.row_counts),
            np.empty(len(column.y), "i4"),
            [],
        )
        for code, name in enumerate(_UNION_MEMBERS):
            rows = (codes == code).nonzero()[0]
            positions[rows] = np.arange(len(rows))
            members.append(pa.array(column.y[rows].view(name), mask=None if is_null is None else is_null[rows]))
        return pa.UnionArray.from_dense(pa.array(codes), pa.array(positions), members, _UNION_MEMBERS)
    if arrow_type == pa.float64() and (kinds != FLOAT).any():
        return pa.array(convert_to_floats(column.y, kinds.repeat(batch.row_counts)), mask=is_null)
    return pa.array(column.y.view(str(arrow_type)), mask=is_null)
