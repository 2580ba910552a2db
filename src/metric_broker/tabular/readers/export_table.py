"""Reads a file from `export`, or from a query with `format=csv`: a row for each point, with its address."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from metric_broker.client import Client
from metric_broker.client.history import read_texts
from metric_broker.model.addresses import format_address, parse_address
from metric_broker.model.dtypes import CTS, DTYPES, YType, get_dtype, get_dtype_code, get_x_digit
from metric_broker.model.errors import BadRequestError, ForbiddenError
from metric_broker.model.plurals import format_count
from metric_broker.model.spreadsheets import unescape_cell
from metric_broker.tabular import export_columns
from metric_broker.tabular.cells import Ints, Mask, is_missing, quote_cell, to_mask, to_trimmed_text, trim_cell
from metric_broker.tabular.detection.time_formats import TimeFormat, list_time_formats
from metric_broker.tabular.numbers import NumberParser, Numbers, find_decimal_mark
from metric_broker.tabular.options import DecimalMark
from metric_broker.tabular.readers.base import ImportContext, Reader
from metric_broker.tabular.series import Series
from metric_broker.tabular.spool import FLOAT, SIGNED
from metric_broker.tabular.tables import Chunk, Table
from metric_broker.tabular.x_parser import XParser, detect_time_format


class ExportReader(Reader):
    def __init__(self, context: ImportContext, table: Table, client: Client) -> None:
        super().__init__(context)
        options = context.options
        context.reject_options("an export, which keeps its addresses and names", "skip", "prefix", "value", "bucket")
        self._table, self._client, self._x_parser = table, client, XParser(options)
        self._columns = {name.lower(): column for column, name in enumerate(table.names)}
        self._series_by_address: dict[int, int] = {}
        self._codes_by_text: dict[int, dict[str, list[int]]] = {}
        self._empty_count = 0
        self._time_format: TimeFormat | None = None
        mark = options.decimal or DecimalMark.POINT
        if table.delimiter is not None:
            formats = list_time_formats(options.time_format)
            self._time_format = detect_time_format(self._read_time_rows(), [self._columns["x"]], formats)
        if table.delimiter not in (",", None):  # A spreadsheet has saved it again.
            mark = find_decimal_mark(table, [self._columns["x"], self._columns["y"]], options)
        self._float_x_parser, self._y_parser = NumberParser(mark), NumberParser(mark, options.missing)

    def read(self) -> Iterator[float]:
        for chunk in self._table.read_chunks():
            chunk, addresses = self._parse_addresses(chunk)
            distinct, first_indexes, inverse = np.unique(addresses, return_index=True, return_inverse=True)
            for address, first_index in zip(distinct.tolist(), first_indexes.tolist(), strict=True):
                if address not in self._series_by_address:
                    self._add_series(address, self._parse_name(chunk, first_index))
            series = np.array([self._series_by_address[address] for address in distinct.tolist()], np.int64)[inverse]
            self._parse_settings(chunk, series)
            for code in np.unique(get_dtype_code(distinct)).tolist():
                keep = get_dtype_code(addresses) == code
                self._read_points(code, chunk.filter(keep), addresses[keep], series[keep])
            yield chunk.fraction
        self._write_report()

    def _read_time_rows(self) -> Iterator[Chunk]:
        for chunk in self._table.read_chunks():
            chunk, addresses = self._parse_addresses(chunk)
            yield chunk.filter(get_x_digit(addresses) <= CTS)

    def _parse_addresses(self, chunk: Chunk) -> tuple[Chunk, Ints]:
        """Return the rows that are not empty, and their addresses."""
        if pc.any(pc.equal(to_trimmed_text(chunk.columns[self._columns["address"]]), "")).as_py():
            chunk = chunk.filter(~np.all([is_missing(to_trimmed_text(cells)) for cells in chunk.columns], axis=0))
        encoded = to_trimmed_text(chunk.columns[self._columns["address"]]).dictionary_encode()
        indexes, addresses = encoded.indices.to_numpy(), []
        for index, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                addresses.append(address := parse_address(text))
                get_dtype(address)
            except BadRequestError as error:
                raise BadRequestError(f"Row {chunk.rows[indexes == index][0]}: {error}") from None
        return chunk, np.array(addresses, np.int64)[indexes]

    def _add_series(self, address: int, name: str | None) -> None:
        text = format_address(address)
        series = Series(None, name, text[:4], text, get_dtype(address), address=text)
        self._series_by_address[address] = index = self._registry.add(address, series)
        if (earlier_name := self._registry.series[index].name) != name:
            raise BadRequestError(
                f"{text} is {quote_cell(name)} here, and {quote_cell(earlier_name)} in an earlier file"
            )

    def _parse_name(self, chunk: Chunk, index: int) -> str | None:
        if "name" not in self._columns:
            return None
        name = str(chunk.columns[self._columns["name"]][index].as_py() or "")
        if any(str(chunk.columns[self._columns[other]][index]).startswith(" ") for other in ("x", "address")):
            name = trim_cell(name)  # The file has a space after each delimiter.
        return (name if self._table.delimiter is None else unescape_cell(name)) or None

    def _parse_settings(self, chunk: Chunk, series_indexes: Ints) -> None:
        if export_columns.SETTINGS not in self._columns:
            return
        cells = chunk.columns[self._columns[export_columns.SETTINGS]].cast(pa.string())
        is_filled = to_mask(pc.not_equal(pc.utf8_trim_whitespace(cells), ""))
        rows = zip(cells.filter(is_filled).to_pylist(), series_indexes[is_filled], chunk.rows[is_filled], strict=True)
        for text, index, row in rows:
            try:
                settings = msgspec.json.decode(text, type=export_columns.ExportedSettings)
            except msgspec.DecodeError as error:
                raise BadRequestError(f"Row {row}: settings {quote_cell(text)} is not valid: {error}") from None
            series = self._registry.series[index]
            series.source, series.metric, series.unit = settings.source, settings.metric, settings.unit
            series.labels = settings.labels
            series.settings = {"max_gap": settings.max_gap, "interpolation": settings.interpolation}
            if settings.discrimination is None:
                series.texts |= {text: code for code, text in settings.texts.items()}
            else:
                series.settings |= {"discrimination": settings.discrimination, "items": settings.texts}

    def _read_points(self, dtype_code: int, chunk: Chunk, addresses: Ints, series: Ints) -> None:
        dtype, columns = DTYPES[dtype_code], self._columns
        if dtype.x.is_time:
            x, has_x = self._x_parser.parse_times(chunk, [columns["x"]], self._time_format, series)
        else:
            x_column = columns.get(export_columns.FLOAT_X, columns["x"])
            x, has_x = self._x_parser.parse_floats(chunk, x_column, self._float_x_parser, dtype.x.numpy)
        cells = chunk.columns[columns.get(export_columns.INTEGER_Y.get(dtype.y.numpy.kind, "y"), columns["y"])]
        if dtype.y.is_discrete and self._table.delimiter is not None and export_columns.SETTINGS not in columns:
            cells = self._replace_texts_with_codes(cells, addresses, chunk.rows)
        numbers = self._y_parser.parse(cells)
        y, fits = _cast_values(numbers, dtype.y)
        if (is_invalid := has_x & (numbers.is_text | (numbers.is_number & ~fits))).any():
            index = is_invalid.argmax()
            hint = ". For a state's text, first link the Tag's discrimination" if dtype.y.is_discrete else ""
            raise BadRequestError(
                f"Row {chunk.rows[index]}: {quote_cell(cells[index])} is not a valid y of "
                f"{format_address(int(addresses[index]))}, which is {dtype.name}{hint}"
            )
        keep = has_x & numbers.is_number
        self._empty_count += int((has_x & ~keep).sum())
        kind = FLOAT if y.dtype.kind == "f" else SIGNED
        self._context.add_points(series[keep], x[keep], y[keep].view(np.int64), kind, chunk.rows[keep])

    def _replace_texts_with_codes(self, cells: pa.Array, addresses: Ints, rows: Ints) -> pa.Array:
        """A query's CSV has a state's text where `export` has its code."""
        for address in np.unique(addresses).tolist():
            if not (states := self._fetch_states(address)):
                continue
            is_own = addresses == address
            encoded = cells.filter(is_own).dictionary_encode()
            codes = [_find_code(text, states, address, rows[is_own][0]) for text in encoded.dictionary.to_pylist()]
            cells = pc.replace_with_mask(cells, is_own, pa.array(codes).take(encoded.indices))
        return cells

    def _fetch_states(self, address: int) -> dict[str, list[int]]:
        if address not in self._codes_by_text:
            self._codes_by_text[address] = defaultdict(list)
            try:
                texts = read_texts(self._client, self._client.tag(format_address(address)))
            except ForbiddenError:
                texts = {}
            for code, text in texts.items():
                self._codes_by_text[address][text].append(code)
        return self._codes_by_text[address]

    def _write_report(self) -> None:
        unused = ", so --group is not used" if self._options.group else ""
        self.notes = [f"This is an export, which returns to its own addresses{unused}"]
        if self._x_parser.applied_timezone:
            self.notes.append(f"Times with no offset are read in {self._x_parser.applied_timezone}")
        self.skipped = self._table.describe_skipped() + self._x_parser.describe_skipped()
        for column, name in enumerate(self._table.names):
            if name and name.lower() not in export_columns.ALL_COLUMNS:
                self.skipped.append(f"{self._table.describe_column(column)}: not a column of an export")
        if self._empty_count:
            self.skipped.append(f"{format_count(self._empty_count, 'row')} with no y")


def _find_code(cell: str, states: dict[str, list[int]], address: int, row: int) -> str:
    codes = {str(code) for code in states.get(unescape_cell(cell), ())}
    if cell.isdecimal():
        codes.add(cell)
    if len(codes) > 1:
        raise BadRequestError(
            f"From row {row}: {quote_cell(cell)} could be key {' or '.join(sorted(codes))} of "
            f"{format_address(address)}, by its discrimination. Use `export`, which writes only keys"
        )
    return codes.pop() if codes else cell


def _cast_values(numbers: Numbers, y_type: YType) -> tuple[NDArray[Any], Mask]:
    """Return the values rounded to the type and widened to 64 bits, and which of them the type can hold."""
    floats = numbers.floats
    with np.errstate(over="ignore", invalid="ignore"):
        if y_type.numpy.kind == "f":
            y = floats.astype(y_type.numpy).astype(y_type.wide)
            return y, np.isfinite(y)
        limits = np.iinfo(y_type.numpy)
        y = np.where(numbers.is_long, numbers.bits.view(y_type.wide), floats.astype(y_type.wide))
        fits = (floats == np.floor(floats)) & (floats >= limits.min) & (floats < limits.max + 1)
    has_same_sign = (y < 0) == (floats < 0)
    return y, np.where(numbers.is_long, has_same_sign & (limits.bits == 64), fits)
