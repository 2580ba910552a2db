"""Writes stored points as CSV or Parquet, as they arrive."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from metric_broker.client import Client
from metric_broker.client.history import read_texts
from metric_broker.client.transport import Json
from metric_broker.model.dtypes import Dtype, parse_dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.spreadsheets import escape_cell
from metric_broker.tabular.export_columns import BASE_COLUMNS, FLOAT_X, INTEGER_Y, SETTINGS, ExportedSettings
from metric_broker.tabular.progress import Progress, discard_progress
from metric_broker.tabular.stored_series import ADDRESSES_PER_QUERY

_ROW_GROUP_POINTS = 1 << 20
_TIME = pa.timestamp("ns", "UTC")
_DICTIONARY = pa.dictionary(pa.int32(), pa.string())


class _Segment(NamedTuple):
    """Consecutive points of one series."""

    entry: Json
    x: pa.Array
    y: pa.Array
    settings: str | None
    """Only in a series' first segment."""


class Exporter:
    def __init__(
        self,
        client: Client,
        selection: str | None,
        tags: str | None,
        bounds: dict[str, Any],
        progress: Progress = discard_progress,
    ) -> None:
        self._client, self._bounds, self._progress = client, bounds, progress
        # Times select only the series whose x is a time, and numbers the others.
        x_kinds = {isinstance(bound, str) for bound in bounds.values()} or {True, False}
        entries = client.series(selection, tags=tags)
        self._entries = {
            entry["address"]: entry for entry in entries if parse_dtype(entry["dtype"]).x.is_time in x_kinds
        }
        self._texts_by_discrimination: dict[str | None, dict[int, str]] = {}
        self.addresses: set[str] = set()
        self.point_count = 0

    def write_csv(self, file: BinaryIO) -> None:
        file.write(f"{','.join([*BASE_COLUMNS, SETTINGS])}\r\n".encode())
        for segment in self._read_segments():
            middle = f",{segment.entry['address']},{_format_text_cell(segment.entry['name'])},"
            lines = pc.binary_join_element_wise(_format_x(segment.x), middle, segment.y.cast(pa.string()), ",\r\n", "")
            data = memoryview(lines.buffers()[2])[: pc.sum(pc.binary_length(lines)).as_py()]
            first_line_end = len(lines[0].as_buffer()) - len("\r\n")
            file.writelines(
                [data[:first_line_end], _format_text_cell(segment.settings).encode(), data[first_line_end:]]
            )

    def write_parquet(self, file: BinaryIO) -> None:
        schema = _build_schema({parse_dtype(entry["dtype"]) for entry in self._entries.values()})
        # Dictionaries suit only these columns. Without Arrow's schema in the file, they read back as plain text.
        options = {"compression": "zstd", "use_dictionary": ["address", "name"], "store_schema": False}
        with pyarrow.parquet.ParquetWriter(file, schema, **options) as writer:
            batches, count = [], 0
            for segment in self._read_segments():
                batches.append(_build_batch(segment, schema))
                if (count := count + len(segment.x)) >= _ROW_GROUP_POINTS:
                    writer.write_table(pa.Table.from_batches(batches), count)
                    batches, count = [], 0
            if batches:
                writer.write_table(pa.Table.from_batches(batches), count)

    def _read_segments(self) -> Iterator[_Segment]:
        total = None if self._bounds else sum(entry["count"] for entry in self._entries.values())
        with self._progress("Exporting", total) as advance:
            for batch in self._read_batches():
                entry = self._entries[batch["address"][0].as_py()]
                settings = None if entry["address"] in self.addresses else self._format_settings(entry)
                self.addresses.add(entry["address"])
                self.point_count += len(batch)
                yield _Segment(entry, batch["x"], batch["y"], settings)
                advance(len(batch))

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        """Each query has series of one pair of column types, so that no value is converted."""
        by_column_types: dict[tuple[bool, str], list[str]] = defaultdict(list)
        for address, entry in self._entries.items():
            dtype = parse_dtype(entry["dtype"])
            by_column_types[dtype.x.is_time, dtype.y.wide.kind].append(address)
        for addresses in by_column_types.values():
            for page in batched(addresses, ADDRESSES_PER_QUERY, strict=False):
                yield from self._client.raw_batches(page, **self._bounds)

    def _format_settings(self, entry: Json) -> str | None:
        settings = ExportedSettings(entry["source"], entry["unit"], entry["metric"], entry["labels"])
        settings.max_gap = entry["max_gap"]
        if entry["interpolation"] != ("previous" if parse_dtype(entry["dtype"]).y.is_discrete else "linear"):
            settings.interpolation = entry["interpolation"]
        if entry["text_states"]:
            # Read after the query began, so that every code in its points has a text.
            settings.texts = read_texts(self._client, entry)
        elif name := entry["discrimination"]:
            if name not in self._texts_by_discrimination:
                self._texts_by_discrimination[name] = read_texts(self._client, entry)
            settings.discrimination, settings.texts = name, self._texts_by_discrimination[name]
        return None if settings == ExportedSettings() else msgspec.json.encode(settings).decode()


@contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Write atomically: a failed export must neither look complete nor destroy the file that it was to replace."""
    if path is None:
        yield sys.stdout.buffer
        return
    if path.exists() and not path.is_file():  # A pipe or a device can't be renamed over.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise BadRequestError(f"--output: there is no directory {path.parent}")
    partial = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _format_text_cell(text: str | None) -> str:
    """Always in quotes, or a spreadsheet that is set to semicolons could split a formula off it."""
    return '"{}"'.format(escape_cell(text).replace('"', '""')) if text else ""


def _format_x(x: pa.Array) -> pa.Array:
    if x.type != _TIME:
        return x.cast(pa.string())
    with_nine_decimals = x.cast(pa.timestamp("ns")).cast(pa.string())
    short = pc.ascii_rtrim(pc.ascii_rtrim(with_nine_decimals, "0"), ".")
    return pc.binary_join_element_wise(pc.binary_replace_slice(short, 10, 11, "T"), "Z", "")


def _build_schema(dtypes: set[Dtype]) -> pa.Schema:
    has_times = {dtype.x.is_time for dtype in dtypes}
    fields = {"x": pa.float64() if has_times == {False} else _TIME, "address": _DICTIONARY, "name": _DICTIONARY}
    kinds = {dtype.y.wide.kind for dtype in dtypes}
    needs_integers = any(dtype.y.is_string_in_json for dtype in dtypes)
    fields["y"] = pa.from_numpy_dtype(np.dtype(f"{min(kinds)}8")) if len(kinds) == 1 else pa.float64()
    fields[SETTINGS] = pa.string()
    if len(has_times) > 1:
        fields[FLOAT_X] = pa.float64()
    if len(kinds) > 1 and needs_integers:
        fields |= {INTEGER_Y[kind]: pa.from_numpy_dtype(np.dtype(f"{kind}8")) for kind in sorted(kinds - {"f"})}
    return pa.schema(fields)


def _build_batch(segment: _Segment, schema: pa.Schema) -> pa.RecordBatch:
    count = len(segment.x)
    y_name = INTEGER_Y.get(parse_dtype(segment.entry["dtype"]).y.wide.kind, "y")
    columns = {
        "x" if segment.x.type == schema.field("x").type else FLOAT_X: segment.x,
        y_name if y_name in schema.names else "y": segment.y,
        SETTINGS: pa.concat_arrays([pa.array([segment.settings], pa.string()), pa.nulls(count - 1, pa.string())]),
    }
    for name in ("address", "name"):
        if segment.entry[name] is not None:
            columns[name] = pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [segment.entry[name]])
    arrays = [
        columns[field.name].cast(field.type) if field.name in columns else pa.nulls(count, field.type)
        for field in schema
    ]
    return pa.record_batch(arrays, schema=schema)
