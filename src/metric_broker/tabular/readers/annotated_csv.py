"""Reads InfluxDB's annotated CSV: tables of different columns, each after its `#datatype` row."""

import csv
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metric_broker.model.dtypes import Dtype, parse_dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.line_sources import build_line_source
from metric_broker.tabular.cells import Ints, Mask, quote_cell, to_mask, try_cast
from metric_broker.tabular.detection.time_formats import list_time_formats
from metric_broker.tabular.inputs import InputFile, open_text
from metric_broker.tabular.readers.base import ImportContext
from metric_broker.tabular.readers.influx import InfluxReader
from metric_broker.tabular.series import NO_CODE
from metric_broker.tabular.spool import FLOAT, SIGNED, TEXT
from metric_broker.tabular.tables import Chunk, SkippedRows
from metric_broker.tabular.x_parser import XParser

CHUNK_ROWS = 50_000
_DTYPES = {"double": "cts_f64", "long": "cts_i64", "unsignedLong": "cts_u64", "boolean": "cts_d8", "string": "cts_d16"}
_ARROW_TYPES = {"double": pa.float64(), "long": pa.int64(), "unsignedLong": pa.uint64(), "boolean": pa.bool_()}
_RESERVED_COLUMNS = ("", "result", "table", "_start", "_stop", "_time", "_measurement", "_field")


class _Schema:
    """The roles of one table's columns."""

    def __init__(self, names: list[str], annotations: dict[str, list[str]], row: int) -> None:
        self.names = names
        self.types, groups, self.defaults = (
            (annotations.get(name, []) + [""] * len(names))[: len(names)]
            for name in ("#datatype", "#group", "#default")
        )
        self.time_column = self._require_column("_time", "dateTime", row)
        self.measurement_column = self._require_column("_measurement", "measurement", row)
        self.field_column = names.index("_field") if "_field" in names else None
        self.tag_columns, self.value_columns = [], []
        for index, (name, datatype) in enumerate(zip(names, self.types, strict=True)):
            if name in _RESERVED_COLUMNS or index in (self.time_column, self.measurement_column):
                continue
            # Without a pivot, `_value` is the only field, even where `group()` took the tags out of the group key.
            is_tag = name != "_value" and ("_value" in names or groups[index] == "true")
            if datatype == "tag" or (datatype == "string" and is_tag):
                self.tag_columns.append(index)
            elif datatype in _DTYPES:
                self.value_columns.append(index)
            elif not datatype.startswith(("ignore", "dateTime")):
                raise BadRequestError(
                    f"Row {row}: column {quote_cell(name)} has the #datatype {quote_cell(datatype)}, "
                    f"which must be one of tag, ignored, {', '.join(_DTYPES)}"
                )

    def _require_column(self, name: str, datatype: str, row: int) -> int:
        if name in self.names:
            return self.names.index(name)
        for index, candidate in enumerate(self.types):
            if candidate.startswith(datatype) and self.names[index] not in _RESERVED_COLUMNS:
                return index
        raise BadRequestError(f"Row {row}: the table has no column {name}. Keep it in the query that exports the file")


class AnnotatedCsvReader(InfluxReader):
    def __init__(self, context: ImportContext, file: InputFile) -> None:
        super().__init__(context)
        self._file, self._x_parser = file, XParser(context.options)
        self._nonfinite_rows = SkippedRows("a value that is not finite")

    def read(self) -> Iterator[float]:
        for schema, chunk in self._read_chunks():
            is_number = schema.types[schema.time_column] == "dateTime:number"
            time_format = list_time_formats(self._options.time_format or ("epoch-ns" if is_number else "year-first"))[0]
            x, has_x = self._x_parser.parse_times(chunk, [schema.time_column], time_format, np.zeros_like(chunk.rows))
            for column in schema.value_columns:
                has_value = has_x & to_mask(pc.not_equal(chunk.columns[column], ""))
                if has_value.any():
                    self._read_values(schema, chunk.filter(has_value), column, x[has_value])
            yield chunk.fraction
        self.skipped = self._x_parser.describe_skipped() + self._nonfinite_rows.describe()

    def _read_chunks(self) -> Iterator[tuple[_Schema, Chunk]]:
        annotations: dict[str, list[str]] = {}
        pending: dict[int, list[str]] = {}
        schema = None
        for number, cells in self._read_rows():
            is_annotation = cells[0].startswith("#")
            if schema and pending and (is_annotation or len(pending) == CHUNK_ROWS):
                yield schema, self._build_chunk(schema, pending)
                pending = {}
            if is_annotation:
                if schema:
                    schema, annotations = None, {}
                name, _, first_value = cells[0].partition(" ")  # As in `#datatype measurement,tag,double`.
                annotations[name] = [first_value, *cells[1:]]
            elif not annotations:
                continue  # A title.
            elif schema is None:
                schema = _Schema(cells, annotations, number)
            elif len(cells) < len(schema.names) or any(cells[len(schema.names) :]):
                raise BadRequestError(f"Row {number} has {len(cells)} cells, and its table has {len(schema.names)}")
            elif cells != schema.names:
                pending[number] = cells[: len(schema.names)]
        if schema and pending:
            yield schema, self._build_chunk(schema, pending)

    def _read_rows(self) -> Iterator[tuple[int, list[str]]]:
        first_line = next(line for line in self._file.head_lines if "#datatype" in line)
        delimiter = match[0] if (match := re.search("[,;\t]", first_line)) else ","
        with open_text(self._file, "utf-8-sig") as text:
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
            try:
                yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
            except csv.Error as error:
                raise BadRequestError(f"Row {reader.line_num} is not valid CSV: {error}") from None

    def _build_chunk(self, schema: _Schema, cells_by_row: dict[int, list[str]]) -> Chunk:
        columns = [pa.array(cells, pa.string()) for cells in zip(*cells_by_row.values(), strict=True)]
        for index, default in enumerate(schema.defaults):
            if default:
                columns[index] = pc.if_else(pc.equal(columns[index], ""), default, columns[index])
        size = sum(column.nbytes for column in columns)
        return Chunk(columns, np.array(list(cells_by_row)), size / self._file.estimated_size)

    def _read_values(self, schema: _Schema, chunk: Chunk, column: int, x: Ints) -> None:
        datatype, cells = schema.types[column], chunk.columns[column]
        series = self._lookup_series(schema, chunk, column, parse_dtype(_DTYPES[datatype]))
        if datatype == "string":
            encoded = cells.dictionary_encode()
            y = self._registry.encode_texts(series, encoded.indices.to_numpy(), encoded.dictionary.to_pylist())
            keep: Mask = y != NO_CODE
        else:
            values = self._parse_values(cells, datatype, chunk.rows)
            y, keep = values.view(np.int64), np.isfinite(values)
            self._nonfinite_rows.add(chunk.rows[~keep].tolist())
        kind = {"double": FLOAT, "string": TEXT}.get(datatype, SIGNED)
        self._context.add_points(series[keep], x[keep], y[keep], kind, chunk.rows[keep])

    def _parse_values(self, cells: pa.Array, datatype: str, rows: Ints) -> np.ndarray:
        arrow_type = _ARROW_TYPES[datatype]
        if (values := try_cast(cells, arrow_type)) is None:
            index = next(index for index in range(len(cells)) if try_cast(cells[index : index + 1], arrow_type) is None)
            raise BadRequestError(f"Row {rows[index]}: {quote_cell(cells[index])} is not of its #datatype, {datatype}")
        return np.asarray(values.cast(pa.int64()) if datatype == "boolean" else values)

    def _lookup_series(self, schema: _Schema, chunk: Chunk, column: int, dtype: Dtype) -> Ints:
        has_field_column = schema.field_column is not None and schema.names[column] == "_value"
        fields = chunk.columns[schema.field_column] if has_field_column else schema.names[column]  # type: ignore[index]
        tags = [chunk.columns[index] for index in schema.tag_columns]
        keys = pc.binary_join_element_wise(
            chunk.columns[schema.measurement_column], fields, *tags, "\0"
        ).dictionary_encode()
        tag_names, indexes = [schema.names[index] for index in schema.tag_columns], []
        for key in keys.dictionary.to_pylist():
            measurement, field, *values = key.split("\0", len(tags) + 1)
            tags_by_name = dict(zip(tag_names, values, strict=True))
            indexes.append(self._add_series(partial(build_line_source, measurement, tags_by_name, field), dtype))
        return np.asarray(np.array(indexes, np.int64)[keys.indices.to_numpy()])
