"""What the text formats share: a result in slices of bounded size, and its columns as cells that end with a comma."""

import re
from collections.abc import Iterator

import numpy as np
import orjson

from metric_broker.model.dtypes import CTS, DISCRETE, get_x_digit, get_y_kind
from metric_broker.model.numbers import decode_float_x
from metric_broker.model.spreadsheets import escape_cell
from metric_broker.query.result import Column, DurationColumn, ResultBatch, get_value_digits
from metric_broker.server.http.formats.states import find_value_texts, resolve_duration_texts
from metric_broker.store.metadata.registry import Domain
from metric_broker.wire.json.columns import DOUBLE, FORMAT_BY_Y_DIGIT, INTEGER, TIME, encode_cells
from metric_broker.wire.text_columns import PackedText, TextColumn, concatenate_columns

_MAX_SERIES_PER_SLICE = 1024
_MAX_ROWS_PER_SLICE = 16_384
"""Few enough to stay in the processor's cache, and to be sent while the next slice is encoded."""
_MAX_ROWS_WITH_TEXTS = 2048
"""A discrete value's text may take kilobytes."""
_CSV_SPECIAL_CHARACTER = re.compile(r'[",;\t\r\n]')


def choose_max_rows(batch: ResultBatch) -> int:
    if batch.row_count <= _MAX_ROWS_WITH_TEXTS or (get_y_kind(batch.addresses) == DISCRETE).any():
        return _MAX_ROWS_WITH_TEXTS
    return _MAX_ROWS_PER_SLICE


def split_by_series(batch: ResultBatch, max_rows: int) -> Iterator[ResultBatch]:
    """Yield slices of complete series. One that exceeds `max_rows` has a slice of its own."""
    if len(batch.addresses) == 1:
        yield batch
        return
    start = 0
    while start < len(batch.addresses):
        stop = int(batch.offsets.searchsorted(batch.offsets[start] + max_rows, "right")) - 1
        stop = min(max(stop, start + 1), start + _MAX_SERIES_PER_SLICE)
        yield batch.slice_series(start, stop)
        start = stop


def split_by_rows(batch: ResultBatch, max_rows: int) -> list[ResultBatch]:
    """Split a slice that has a single series."""
    if batch.row_count <= max_rows:
        return [batch]
    return [batch.slice_rows(start, start + max_rows) for start in range(0, batch.row_count, max_rows)]


def encode_csv_text(text: str | None) -> bytes:
    text = escape_cell(text or "")
    return ('"' + text.replace('"', '""') + '"' if _CSV_SPECIAL_CHARACTER.search(text) else text).encode()


def encode_x_cells(batch: ResultBatch, *, is_json: bool = True) -> PackedText:
    """Return a cell for each element of `batch.x`."""
    is_time = get_x_digit(batch.addresses) <= CTS
    if is_time.all():
        return encode_cells(batch.x, TIME, is_json=is_json)
    float_bits = decode_float_x(batch.x).view(np.int64)
    if not is_time.any():
        return encode_cells(float_bits, DOUBLE, is_json=is_json)
    values = np.where(is_time.repeat(batch.row_counts), batch.x, float_bits)
    return encode_cells(values, np.where(is_time, TIME, DOUBLE), batch.offsets, is_json=is_json)


def encode_value_cells(domain: Domain, batch: ResultBatch, column: Column, *, is_json: bool = True) -> PackedText:
    if isinstance(column, np.ndarray):
        return encode_cells(column.view(np.int64), INTEGER if column.dtype.kind == "i" else DOUBLE, is_json=is_json)
    if isinstance(column, DurationColumn):
        return _encode_durations(domain, batch, column, is_json)
    formats = FORMAT_BY_Y_DIGIT[get_value_digits(batch.addresses, is_estimate=column.is_estimate)]
    cells = encode_cells(column.y, formats, batch.offsets, column.is_valid, is_json=is_json)
    if match := find_value_texts(domain, batch, column):
        rows, (texts, indexes) = match
        encode_text = orjson.dumps if is_json else encode_csv_text
        replacements = TextColumn.from_texts([encode_text(text) + b"," for text in texts]).take(indexes)
        return concatenate_columns(cells.column.replace_rows(rows, replacements))
    return cells


def _encode_durations(domain: Domain, batch: ResultBatch, column: DurationColumn, is_json: bool) -> PackedText:
    """Return a JSON object for each row, which CSV has in quotes."""
    offsets, (texts, indexes), seconds = resolve_duration_texts(domain, batch, column)
    quote, start, end, null = (b'"', b"{", b"},", b"null,") if is_json else (b'""', b'"{', b'}",', b",")
    names = TextColumn.from_texts([orjson.dumps(text).replace(b'"', quote) for text in texts]).take(indexes)
    entries = concatenate_columns(names, b":", encode_cells(seconds.view(np.int64), DOUBLE).column)
    objects = concatenate_columns(start, entries.join_groups(offsets).trim_end(1), end)
    empty_rows = (offsets[1:] == offsets[:-1]).nonzero()[0]
    nulls = TextColumn.from_texts([null]).take(np.zeros_like(empty_rows))
    return concatenate_columns(objects.column.replace_rows(empty_rows, nulls))
