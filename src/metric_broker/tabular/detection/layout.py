"""Detects a CSV file's delimiter, header, units and first row of data, from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, cast

from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import (
    CellKind,
    classify_cell,
    find_majority_kind,
    is_comment_name,
    is_time_name,
    quote_cell,
    trim_cell,
)
from metric_broker.tabular.detection.units import find_unit_row, is_unit_cell
from metric_broker.tabular.export_columns import is_export
from metric_broker.tabular.options import ImportOptions

# The comma comes last, as it also splits the numbers of `1,5;2,5`.
_DELIMITERS = "\t;|,"
_TYPICAL_ROWS = 25


class Row(NamedTuple):
    line: int
    """The number of its first line, from 1."""
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True, slots=True)
class Layout:
    delimiter: str
    names: list[str]
    """One for each column; empty where it has none."""
    first_line: int
    titles: list[Row]
    """The rows above the data, other than those of the names and the units."""
    units: dict[int, str]
    min_width: int
    """A row may omit the columns from this one on, which some loggers write only where they have something."""
    anchor: int
    """A column that holds a time or a number in every row of data."""


def find_layout(lines: list[str], options: ImportOptions) -> Layout:
    splits = {delimiter: _split_rows(lines, delimiter) for delimiter in _list_delimiters(options.delimiter)}
    for delimiter, rows in splits.items():
        if rows and is_export(rows[0].cells):
            return Layout(delimiter, rows[0].cells, rows[0].line + 1, [], {}, len(rows[0].cells), 0)
    delimiter = max(splits, key=lambda candidate: _count_even_rows(splits[candidate]))
    rows = splits[delimiter]
    if rows and not _count_even_rows(rows):
        raise BadRequestError("The file has only one column, and needs an x and a value: pass --delimiter")

    profile = _DataProfile(rows)
    header = profile.find_header() if options.header is None else _find_row(rows, options.header)
    below = [row for row in rows if header is None or row.line > header.line]
    # Whatever holds a value is data, so that an invalid first row is rejected and not skipped.
    first = next(filter(profile.has_value, below), None)
    if first is None:
        raise BadRequestError("The file has no rows of data below its header")
    names = profile.list_names(header)
    titles = [row for row in rows if row.line < first.line and row is not header]
    units = {}
    if header is not None:
        is_toa5 = rows[0].cells[0] == "TOA5"
        candidates = [(row.cells, row.line > header.line) for row in titles]
        index = 1 if is_toa5 and len(titles) > 2 else find_unit_row(candidates, profile.anchor)
        if index is not None:
            units = {column: cell for column, cell in enumerate(titles.pop(index).cells[: len(names)]) if cell}
    min_width = min(len(names), profile.width)
    while min_width > 2 and is_comment_name(names[min_width - 1]):
        min_width -= 1
    return Layout(delimiter, names, first.line, titles, units, min_width, profile.anchor)


def _list_delimiters(requested: str | None) -> str:
    if requested in ("tab", r"\t"):
        return "\t"
    if requested is not None and (len(requested) != 1 or not requested.isascii() or requested in '"\r\n'):
        raise BadRequestError(f'--delimiter must be one character, such as ";", or the word tab; not {requested!r}')
    return requested or _DELIMITERS


def _split_rows(lines: list[str], delimiter: str) -> list[Row]:
    """Return the rows that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(cells := [trim_cell(cell) for cell in cells]):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        pass  # An unterminated cell: the wrong delimiter, or an open quote, which the CSV reader reports later.
    return rows


def _count_even_rows(rows: list[Row]) -> int:
    """Return the largest number of rows that have the same number of columns."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)


def _find_row(rows: list[Row], line: int) -> Row | None:
    match = next((row for row in rows if row.line == line), None)
    if line and match is None:
        raise BadRequestError(f"--header {line} is an empty row, or too far down")
    return match


def _find_data_block(rows: list[Row]) -> list[Row]:
    """Split the rows at those of text only, and return the block with the most values in rows that start alike.

    Rows count by the square of their values, or a long preamble of `key, value` rows would outweigh a short table.
    """
    blocks: list[list[Row]] = [[]]
    value_counts: Counter[tuple[object, ...]] = Counter()
    for row in rows:
        values = [(column, kind) for column, kind in enumerate(map(classify_cell, row.cells)) if kind.is_data]
        if not values:
            blocks.append([])
        elif len(row.cells) > 1:
            blocks[-1].append(row)
            value_counts[len(blocks) - 1, values[0]] += len(values) ** 2
    best = max(reversed(value_counts), key=value_counts.__getitem__, default=(0,))
    return blocks[cast(int, best[0])]


class _DataProfile:
    """The width and the column kinds of the data, taken from its last rows, which are least likely to be titles."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        with_data = _find_data_block(rows)
        if not with_data:
            raise BadRequestError("The file has no rows of data: nothing in its first lines is a time or a number")
        self._typical = with_data[(len(with_data) - 1) // 2 :][-_TYPICAL_ROWS:]
        widths = Counter(len(row.cells) for row in self._typical)
        self.width = max(widths, key=lambda width: (widths[width], width))
        self._kinds = [
            find_majority_kind(row.get_cell(column) for row in self._typical) for column in range(self.width)
        ]
        # The column that best tells data from titles: one of times, or else of numbers.
        ranks = [(kind.is_time, kind.is_data) for kind in self._kinds]
        self.anchor = ranks.index(max(ranks))

    def has_value(self, row: Row) -> bool:
        return any(
            kind.is_data and classify_cell(cell).is_data for kind, cell in zip(self._kinds, row.cells, strict=False)
        )

    def find_header(self) -> Row | None:
        if self._rows[0].cells[0] == "TOA5" and len(self._rows) > 1:  # Campbell Scientific's loggers
            return self._rows[1]
        first_typical = next(filter(self._is_typical, self._rows), self._typical[0])
        above = [row for row in self._rows if row.line < first_typical.line and self._can_be_header(row)]
        if not above:
            return None
        best = max(reversed(above), key=self._score_header)
        for row in above:
            if (
                row.line == best.line - 1
                and row.cells != best.cells
                and self._score_header(row) == self._score_header(best)
            ):
                raise BadRequestError(
                    f"The names could be in row {row.line} or in row {best.line}, {quote_cell(', '.join(best.cells))}. "
                    f"Pass --header {row.line} or --header {best.line}"
                )
        kinds = Counter(map(classify_cell, best.cells))
        if kinds[CellKind.NUMBER] >= kinds[CellKind.TEXT] and not is_time_name(best.get_cell(self.anchor)):
            raise BadRequestError(
                f"Row {best.line} has both text and numbers, so it could be the header or data: "
                f"{quote_cell(', '.join(best.cells))}. Pass --header {best.line}, or --header 0 if there is none"
            )
        return next(row for row in above if row.cells == best.cells)

    def list_names(self, header: Row | None) -> list[str]:
        if header is None:
            return [""] * self.width
        unnamed_values = any(any(row.cells[len(header.cells) :]) for row in self._typical)
        absent_names = header.cells[self.width :]
        has_full_row = any(len(row.cells) == len(header.cells) for row in self._rows if row.line > header.line)
        if unnamed_values or not (has_full_row or all(is_comment_name(name) for name in absent_names if name)):
            raise BadRequestError(
                f"The header in row {header.line} has {len(header.cells)} cells, and the data has {self.width}, so "
                "names can't be matched to columns. If the header is another row, pass --header (0 for none)"
            )
        return [header.get_cell(column) for column in range(self.width + sum(map(bool, absent_names)))]

    def _is_typical(self, row: Row) -> bool:
        kinds = [
            (expected, classify_cell(row.get_cell(column)))
            for column, expected in enumerate(self._kinds)
            if expected.is_data
        ]
        agreeing = sum(expected == kind for expected, kind in kinds)
        has_text = any(kind == CellKind.TEXT for _, kind in kinds)
        return len(row.cells) == self.width and agreeing >= min(2, len(kinds)) and not has_text

    def _can_be_header(self, row: Row) -> bool:
        kinds = [classify_cell(cell) for cell in row.cells]
        anchor = row.get_cell(self.anchor)
        has_words = any(re.search(r"[^\W\d]", cell) for cell in row.cells if classify_cell(cell) == CellKind.TEXT)
        # A data frame's index is written first, and without a name.
        has_anchor_name = classify_cell(anchor) == CellKind.TEXT or (self.anchor == 0 and not anchor)
        return has_words and has_anchor_name and any(row.cells[1:]) and not any(kind.is_time for kind in kinds)

    def _score_header(self, row: Row) -> tuple[int, ...]:
        named = [cell for cell in row.cells[: self.width] if classify_cell(cell) == CellKind.TEXT]
        units = sum(is_unit_cell(cell) for cell in named)
        is_full = 2 * sum(map(bool, row.cells)) > self.width
        is_wide_enough = len(row.cells) >= sum(kind != CellKind.EMPTY for kind in self._kinds)
        return is_wide_enough, is_full and is_time_name(row.get_cell(self.anchor)), len(named), -units, len(set(named))
