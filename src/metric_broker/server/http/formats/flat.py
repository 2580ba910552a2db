"""The formats with one row of text for each x of each series: `rows` (JSON objects) and `csv`."""

from collections.abc import Iterator
from operator import attrgetter

import numpy as np
import orjson

from metric_broker.query.result import QueryResult, ResultBatch
from metric_broker.server.http.formats.cells import (
    choose_max_rows,
    encode_csv_text,
    encode_value_cells,
    encode_x_cells,
    split_by_rows,
    split_by_series,
)
from metric_broker.store.metadata.registry import Domain
from metric_broker.wire.json.columns import ADDRESS, encode_cells
from metric_broker.wire.text_columns import Text, TextColumn, concatenate_columns

_MAX_REPEATED_BYTES = 4 << 20
"""Bounds a slice in which every row repeats a long name."""


def encode_rows(domain: Domain, result: QueryResult) -> Iterator[Text]:
    yield b"["
    separator = b""
    for x, series, values in _iterate_slices(domain, result, is_json=True):
        parts: list[TextColumn | bytes] = [b'{"x":', x, series]
        for name, cells in zip(result.column_names, values, strict=True):
            parts += (b',"%b":' % name.encode(), cells)
        yield separator
        yield concatenate_columns(*parts, b"},").text[:-1]
        separator = b","
    yield b"]"


def encode_csv(domain: Domain, result: QueryResult) -> Iterator[Text]:
    yield f"x,address,name,{','.join(result.column_names)}\r\n".encode()
    for x, series, values in _iterate_slices(domain, result, is_json=False):
        parts = [part for cells in values for part in (b",", cells)]
        yield concatenate_columns(x, series, *parts, b"\r\n").text


def _iterate_slices(
    domain: Domain, result: QueryResult, *, is_json: bool
) -> Iterator[tuple[TextColumn, TextColumn, list[TextColumn]]]:
    """Yield columns of rows: x with its comma; address and name; and each column of values, without commas."""
    for batch in result.batches:
        for part, descriptions in _split_batch(domain, batch, is_json):
            x = encode_x_cells(part, is_json=is_json).column
            if part.is_x_shared:
                x = x.take(np.tile(np.arange(len(part.x)), len(part.addresses)))
            cells = [encode_value_cells(domain, part, column, is_json=is_json) for column in part.columns.values()]
            yield x, descriptions, [column_cells.column.trim_end(1) for column_cells in cells]


def _split_batch(domain: Domain, batch: ResultBatch, is_json: bool) -> Iterator[tuple[ResultBatch, TextColumn]]:
    """Yield slices that have rows, each with the address and name of every row."""
    max_rows = choose_max_rows(batch)
    for outer_slice in split_by_series(batch, max_rows):
        descriptions, start = _describe_series(domain, outer_slice, is_json), 0
        row_limit = max(min(max_rows, _MAX_REPEATED_BYTES // int((descriptions.ends - descriptions.starts).max())), 1)
        for inner_slice in split_by_series(outer_slice, row_limit):
            series = np.arange(start, start + len(inner_slice.addresses))
            for part in split_by_rows(inner_slice, row_limit):
                if part.row_count:
                    yield part, descriptions.take(series.repeat(part.row_counts))
            start += len(series)


def _describe_series(domain: Domain, batch: ResultBatch, is_json: bool) -> TextColumn:
    encode_text = orjson.dumps if is_json else encode_csv_text
    if batch.descriptions is None:
        addresses = encode_cells(batch.addresses, ADDRESS, is_json=is_json).column.trim_end(1)
        distinct_names, indexes = domain.tags.get_distinct("name", batch.addresses)
        names = TextColumn.from_texts(list(map(encode_text, distinct_names))).take(indexes)
    else:
        addresses, names = (
            TextColumn.from_texts(list(map(encode_text, map(attrgetter(field), batch.descriptions))))
            for field in ("address", "name")
        )
    if is_json:
        return concatenate_columns(b'"address":', addresses, b',"name":', names).column
    return concatenate_columns(addresses, b",", names).column
