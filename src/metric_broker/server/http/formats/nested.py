"""The `json` format: one list for each column of each series."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import orjson

from metric_broker.model.addresses import format_address
from metric_broker.model.dtypes import DTYPES, get_dtype, get_dtype_code
from metric_broker.query.result import QueryResult, ResultBatch, SeriesDescription
from metric_broker.server.http.formats.cells import (
    choose_max_rows,
    encode_value_cells,
    encode_x_cells,
    split_by_rows,
    split_by_series,
)
from metric_broker.store.metadata.registry import Domain
from metric_broker.wire.json.columns import ADDRESS, encode_cells
from metric_broker.wire.text_columns import PackedText, Text, TextColumn, concatenate_columns

_DTYPE_FIELDS = TextColumn.from_texts(
    [f'"dtype":"{DTYPES[code].name}",'.encode() if code in DTYPES else b"" for code in range(256)]
)


def encode_json(domain: Domain, result: QueryResult) -> Iterator[Text]:
    yield b'{"series":['
    separator = b""
    for batch in result.batches:
        max_rows = choose_max_rows(batch)
        for part in split_by_series(batch, max_rows):
            yield separator
            if len(part.addresses) == 1:
                yield from _encode_one_series(domain, part, max_rows)
            else:
                yield _encode_many_series(domain, part)
            separator = b","
    yield b"]," + orjson.dumps(result.fields)[1:]


def _describe_series(domain: Domain, batch: ResultBatch) -> list[TextColumn | bytes]:
    """Return the parts of each series' JSON object, up to its columns."""
    if batch.descriptions is not None:
        return [TextColumn.from_texts(list(map(msgspec.json.encode, batch.descriptions))).trim_end(1)]
    units, unit_indexes = domain.tags.get_distinct("unit", batch.addresses)
    return [
        b'{"address":',
        encode_cells(batch.addresses, ADDRESS).column,
        _DTYPE_FIELDS.take(get_dtype_code(batch.addresses)),
        TextColumn.from_offsets(*domain.tags.format_json(batch.addresses)),
        b',"unit":',
        TextColumn.from_texts(list(map(orjson.dumps, units))).take(unit_indexes),
    ]


def _describe_tag(domain: Domain, address: int) -> SeriesDescription:
    tag = domain.get_tag(address)
    return SeriesDescription(
        format_address(address), get_dtype(address).name, tag.name, tag.unit, tag.metric, tag.labels
    )


def _encode_many_series(domain: Domain, batch: ResultBatch) -> Text:
    x_cells = encode_x_cells(batch)
    if batch.is_x_shared:
        x_lists = x_cells.join_groups(batch.offsets[:2]).take(np.zeros(len(batch.addresses), np.int64))
    else:
        x_lists = x_cells.join_groups(batch.offsets)
    parts = [*_describe_series(domain, batch), b',"x":[', x_lists.trim_end(1)]
    for name, column in batch.columns.items():
        value_lists = encode_value_cells(domain, batch, column).join_groups(batch.offsets)
        parts += (b'],"%b":[' % name.encode(), value_lists.trim_end(1))
    return concatenate_columns(*parts, b"]},").text[:-1]


def _encode_one_series(domain: Domain, batch: ResultBatch, max_rows: int) -> Iterator[Text]:
    """A series of any length, `max_rows` cells at a time."""
    parts = split_by_rows(batch, max_rows)
    description = batch.descriptions[0] if batch.descriptions else _describe_tag(domain, batch.addresses.item())
    yield msgspec.json.encode(description)[:-1]
    yield b',"x":['
    yield from _join_cells(map(encode_x_cells, parts))
    for name in batch.columns:
        yield b'],"%b":[' % name.encode()
        yield from _join_cells(encode_value_cells(domain, part, part.columns[name]) for part in parts)
    yield b"]}"


def _join_cells(parts: Iterable[PackedText]) -> Iterator[Text]:
    for index, cells in enumerate(parts):
        if index:
            yield b","
        yield cells.text[:-1]
