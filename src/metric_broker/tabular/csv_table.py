"""Delimited text as a table."""

import csv
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from metric_broker.model.errors import BadRequestError
from metric_broker.model.plurals import format_count
from metric_broker.tabular.cells import classify_cell, quote_cell, to_mask, trim_cell
from metric_broker.tabular.detection.layout import find_layout
from metric_broker.tabular.export_columns import is_export
from metric_broker.tabular.inputs import InputFile, build_encoding_error
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.tables import SKIP_BAD_ROWS, Chunk, SkippedRows, Table

CSV_CHUNK_BYTES = 2 << 20
"""Small, as Arrow reads dozens of chunks ahead. Doubled for a wide table, where each column costs Python per chunk."""
_WIDE_TABLE_COLUMNS = 50
_UNEVEN = "too few or too many cells"


class CsvTable(Table):
    def __init__(self, file: InputFile, options: ImportOptions) -> None:
        self._file, self._options = file, options
        self._layout = find_layout(file.head_lines, options)
        super().__init__(self._layout.names, self._layout.delimiter)
        self.units, self.titles = self._layout.units, [" ".join(row.cells).strip() for row in self._layout.titles]
        self._uneven_rows = SkippedRows(_UNEVEN)
        self._chunk_bytes = CSV_CHUNK_BYTES * (2 if len(self.names) >= _WIDE_TABLE_COLUMNS else 1)
        self._first_chunks: list[Chunk] = []
        self._paused_parser: Iterator[Chunk] | None = None
        """The parser that produced `_first_chunks`, until a pass continues it."""

    def describe_skipped(self) -> list[str]:
        titles = SkippedRows("above the data", [row.line for row in self._layout.titles])
        return titles.describe() + self._uneven_rows.describe()

    def read_chunks(self) -> Iterator[Chunk]:
        """Detection makes several passes that end after the first chunk, so that one is parsed once for all of them."""
        if not self._first_chunks:
            self._paused_parser = self._parse_chunks()
            self._first_chunks = list(islice(self._paused_parser, 1))
        yield from self._first_chunks
        parser, self._paused_parser = self._paused_parser, None
        yield from parser or islice(self._parse_chunks(), 1, None)

    def _parse_chunks(self) -> Iterator[Chunk]:
        self._uneven_rows = SkippedRows(_UNEVEN)
        skipped_rows: list[int] = []
        repaired_rows: dict[int, list[str]] = {}
        rejected_rows: list[pyarrow.csv.InvalidRow] = []

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if trim_cell(row.text.replace(self._layout.delimiter, "")):
                if cells := self._repair_row(row.text):
                    repaired_rows[row.number] = cells
                elif self._options.skip_bad_rows and "\n" not in row.text:
                    self._uneven_rows.add([row.number])
                else:
                    rejected_rows.append(row)
                    return "error"
            skipped_rows.append(row.number)
            return "skip"

        line, fraction = self._layout.first_line, self._chunk_bytes / self._file.estimated_size
        try:
            for batch in self._read_batches(handle_invalid_row):
                # Arrow parses ahead, so some of the skipped rows may lie beyond this batch.
                skipped = list(skipped_rows)
                rows = np.arange(line, line + len(batch) + len(skipped))
                rows = np.setdiff1d(rows, skipped, True)[: len(batch)] if skipped else rows
                line = int(rows.max(initial=line - 1)) + 1
                del skipped_rows[: bisect_left(skipped, line)]
                repaired = {number: repaired_rows.pop(number) for number in list(repaired_rows) if number < line}
                yield self._reject_open_quote(_insert_rows(Chunk(batch.columns, rows, fraction), repaired))
        except pa.ArrowInvalid as error:
            if "UTF8" in str(error):
                raise build_encoding_error("utf-8") from None
            if rejected_rows:
                raise _build_uneven_row_error(rejected_rows[0]) from None
            if "straddl" in str(error):
                raise BadRequestError(f"The row after row {line - 1} never ends: is a quote left open?") from None
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise BadRequestError(f"The file is not valid CSV: {error}") from None
        if repaired_rows:
            empty = Chunk([pa.array([], pa.string())] * len(self.names), np.empty(0, np.int64), 0)
            yield self._reject_open_quote(_insert_rows(empty, repaired_rows))

    def _repair_row(self, text: str) -> list[str] | None:
        """Return the cells of a row that only lacks optional trailing cells, or has extra cells that are empty."""
        try:
            cells = next(csv.reader([text], delimiter=self._layout.delimiter, strict=True))
        except csv.Error:
            return None
        width = len(self.names)
        # Between commas, an extra cell may also come from an unquoted decimal comma that shifted the row.
        if len(cells) < self._layout.min_width or any(cells[width:]) or (len(cells) > width and self.delimiter == ","):
            return None
        return (cells + [""] * width)[:width]

    def _read_batches(self, handle_invalid_row: Callable[[pyarrow.csv.InvalidRow], str]) -> Iterator[pa.RecordBatch]:
        names = [str(column) for column in range(len(self.names))]
        read_options = pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=self._layout.first_line - 1,
            block_size=self._chunk_bytes,
            use_threads=False,  # With threads, Arrow doesn't know a row's number.
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        )
        # As text, since Arrow would infer each type from the first chunk alone.
        convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
        for batch in pyarrow.csv.open_csv(self._file.open(), read_options, parse_options, convert_options):
            for cells in batch.columns:
                if _get_bytes(cells).max(initial=0) >= 0x80:  # Validating each cell is slow, and ASCII needs none.
                    cells.validate(full=True)
            yield batch

    def _reject_open_quote(self, chunk: Chunk) -> Chunk:
        """Arrow reads all that follows an open quote as one cell, which would silently lose those rows."""
        if is_export(self.names):
            return chunk  # A name may hold anything, and a row that lost its y is rejected.
        for cells in chunk.columns:
            if _get_bytes(cells).min(initial=255) > ord("\r"):
                continue
            has_line_break = to_mask(pc.match_substring_regex(cells, r"[\r\n]"))
            for row, text in zip(chunk.rows[has_line_break], cells.filter(has_line_break).to_pylist(), strict=True):
                if any(map(self._is_data_row, text.splitlines()[1:])):
                    raise BadRequestError(f"Row {row} opens a quote that includes the next row: close it")
        return chunk

    def _is_data_row(self, line: str) -> bool:
        cells = line.split(self._layout.delimiter)
        return (
            len(cells) >= max(self._layout.min_width, self._layout.anchor + 1)
            and classify_cell(cells[self._layout.anchor]).is_data
        )


def _get_bytes(cells: pa.Array) -> NDArray[np.uint8]:
    return np.frombuffer(cells.buffers()[2] or b"", np.uint8)


def _insert_rows(chunk: Chunk, cells_by_row: dict[int, list[str]]) -> Chunk:
    if not cells_by_row:
        return chunk
    rows = np.append(chunk.rows, list(cells_by_row))
    order = np.argsort(rows)
    pairs = zip(chunk.columns, zip(*cells_by_row.values(), strict=True), strict=True)
    columns = [pa.concat_arrays([column, pa.array(cells, pa.string())]).take(order) for column, cells in pairs]
    return Chunk(columns, rows[order], chunk.fraction)


def _build_uneven_row_error(row: pyarrow.csv.InvalidRow) -> BadRequestError:
    hint = "Is a quote left open?" if "\n" in row.text else f"Correct it; or {SKIP_BAD_ROWS}"
    cell_count = format_count(row.actual_columns, "cell")
    return BadRequestError(
        f"Row {row.number} has {cell_count}, not {row.expected_columns}: {quote_cell(row.text)}. {hint}"
    )
