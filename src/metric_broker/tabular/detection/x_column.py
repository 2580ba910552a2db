"""Detects which columns of a table hold x, its format, and the time zone that the header states."""

import re
from typing import NamedTuple

import pyarrow as pa

from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import (
    CellKind,
    classify_cell,
    find_majority_kind,
    is_time_name,
    quote_cell,
    split_words,
    to_trimmed_text,
)
from metric_broker.tabular.detection.time_formats import EPOCH_UNITS, TimeFormat, list_time_formats
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.tables import Chunk, Table
from metric_broker.tabular.x_parser import detect_time_format

_SAMPLE_ROWS = 100
_ZONE_ABBREVIATION = re.compile(r"(?<![A-Z])(A?[ECMP][SD]T|[CE]ES?T|[BIJ]ST|MES?Z)(?![A-Z])")
_ZONE = re.compile(
    r"(?:GMT|UTC) ?(?P<offset>[-+−] ?\d\d?(?::?[0-5]\d)?)(?![.,]?\d)"
    r"|\b(?P<name>(?:Africa|America|Antarctica|Asia|Atlantic|Australia|Europe|Indian|Pacific)/[\w/-]+)"
)
_ZONE_TITLE = re.compile(r"time[ _]?zone|zeitzone", re.IGNORECASE)
_ZONE_COLUMN = re.compile(r"\b(time ?zone|tz|(utc|gmt) ?offset)\b")
_MIN_DATE_LIKE_NUMBER = 20_000
"""A count of days or seconds that starts above this is more likely a date than a time since some start."""


class XColumns(NamedTuple):
    columns: list[int]
    is_time: bool
    time_format: TimeFormat | None = None


def detect_x_columns(table: Table, options: ImportOptions, excluded: set[int]) -> XColumns:
    """`excluded` are the columns that other options name."""
    formats = [] if options.time_format == "number" else list_time_formats(options.time_format)
    first = next((chunk for chunk in table.read_chunks() if len(chunk.rows)), None)
    if first is None:
        raise BadRequestError("The file has no rows of data")
    samples = [to_trimmed_text(cells[:_SAMPLE_ROWS]).to_pylist() for cells in first.columns]
    columns = [table.find_column(name, "--x") for name in options.x] or _find_time_columns(table, samples, excluded)
    if not formats:
        if len(columns) > 1:
            raise BadRequestError("An x that is a number comes from one column: pass --x once")
        return XColumns(columns, is_time=False)
    if len(columns) == 1 and pa.types.is_timestamp(first.columns[columns[0]].type):
        return XColumns(columns, is_time=True)
    if len(columns) == 1 and options.time_format is None and find_majority_kind(samples[columns[0]]) == CellKind.NUMBER:
        return _classify_numeric_x(table, columns[0], first, is_explicit=bool(options.x))
    return XColumns(
        columns, True, detect_time_format(table.read_chunks(), columns, formats) or _get_single_format(formats)
    )


def _get_single_format(formats: list[TimeFormat]) -> TimeFormat | None:
    return formats[0] if len(formats) == 1 else None


def _find_time_columns(table: Table, samples: list[list[str]], excluded: set[int]) -> list[int]:
    kinds = {column: find_majority_kind(cells) for column, cells in enumerate(samples) if column not in excluded}

    def select_columns(kind: CellKind) -> list[int]:
        return [column for column in kinds if kinds[column] == kind]

    named = [
        column
        for column in select_columns(CellKind.NUMBER) + select_columns(CellKind.TEXT)
        if _is_x_name(table.names[column])
    ]
    if full := select_columns(CellKind.DATE_AND_CLOCK):
        choices = [[column] for column in full]
    elif select_columns(CellKind.DATE) and select_columns(CellKind.CLOCK):
        choices = [[date, clock] for date in select_columns(CellKind.DATE) for clock in select_columns(CellKind.CLOCK)]
    elif select_columns(CellKind.DATE):
        choices = [[column] for column in select_columns(CellKind.DATE) + named]
    else:
        unnamed_first = [0] if not table.names[0] and kinds.get(0) == CellKind.NUMBER else []
        # A name such as TS_1 may be a soil temperature, so values that are valid times take precedence.
        times = [column for column in named if _are_times(samples[column], list_time_formats(None))]
        choices = [[column] for column in times or named or unnamed_first]
    if not choices:
        raise BadRequestError("No column holds dates and times. Pass --x, with the name or the number of x's column")
    if len(choices) > 1:
        labels = " or ".join(
            table.describe_column(column) for column in sorted({index for choice in choices for index in choice})
        )
        raise BadRequestError(f"The time could be in {labels}. Pass --x; twice, for a date and a time of day")
    halves = [
        index
        for index in select_columns(CellKind.TEXT)
        if {cell.upper() for cell in samples[index]} <= {"AM", "PM", ""}
    ]
    return choices[0] + halves[:1]


def _is_x_name(name: str) -> bool:
    # A lone T is more often a temperature.
    return split_words(name) in (["x"], ["x", "value"]) or (
        is_time_name(name) and (name == "t" or "t" not in split_words(name))
    )


def _list_zone_texts(table: Table, x_columns: list[int]) -> list[str]:
    texts = [f"{table.names[column]} {table.units.get(column, '')}".strip() for column in x_columns]
    return texts + [title for title in table.titles if _ZONE_TITLE.search(title)]


def find_stated_timezone(table: Table, x_columns: list[int]) -> str | None:
    """Return the offset or zone name in the header of x, or in a title such as `Time zone: UTC+2`."""
    for match in filter(None, map(_ZONE.search, _list_zone_texts(table, x_columns))):
        return match["name"] or match["offset"].replace(" ", "").replace("−", "-")
    return None


def is_timezone_column(name: str, cells: list[str]) -> bool:
    has_zones = bool(cells) and all(_ZONE_ABBREVIATION.fullmatch(cell) or _ZONE.fullmatch(cell) for cell in cells)
    return has_zones or _ZONE_COLUMN.search(" ".join(split_words(name))) is not None


def reject_unresolved_timezone(table: Table, x_columns: list[int]) -> None:
    """Raise if local times were read as UTC, although the file indicates another zone."""
    for text in _list_zone_texts(table, x_columns):
        is_other_zone = _ZONE_TITLE.search(text) and not re.search(r"\b(UTC|GMT)\b(?! ?[-+−])", text)
        if is_other_zone or _ZONE_ABBREVIATION.search(text):
            raise BadRequestError(
                f"{quote_cell(text)} indicates that the times are not in UTC, but not their offset: "
                "pass --timezone, such as -05:00 or America/New_York"
            )
    first_chunk = next(iter(table.read_chunks()))
    for column, name in enumerate(table.names):
        cells = to_trimmed_text(first_chunk.columns[column][:_SAMPLE_ROWS]).to_pylist()
        if is_timezone_column(name, cells) and not set(cells) <= {"UTC", "GMT", "Z"}:
            raise BadRequestError(
                f"The times have no zone, and {table.describe_column(column)} seems to state it. Pass --timezone; "
                "or, if it holds offsets such as +02:00, --x for the time and then --x for that column"
            )


def _are_times(cells: list[str], formats: list[TimeFormat]) -> bool:
    texts = pa.array(list(filter(None, cells)), pa.string())
    return any(2 * time_format.parse(texts).is_valid.sum() > len(texts) for time_format in formats)


def _classify_numeric_x(table: Table, column: int, first: Chunk, *, is_explicit: bool) -> XColumns:
    """Numbers are times if the column's name allows it and their size shows the unit."""
    name = table.names[column]
    units = {f"epoch-{word}" for word in split_words(name) if word in EPOCH_UNITS}
    formats = [
        candidate
        for candidate in list_time_formats(None)
        if not (units and candidate.name.startswith("epoch")) or candidate.name in units
    ]
    cells = to_trimmed_text(first.columns[column][:_SAMPLE_ROWS]).to_pylist()
    cells = [cell for cell in cells if classify_cell(cell).is_data]
    looks_like_times = _are_times(cells, formats)
    if looks_like_times and (is_time_name(name) or not name):
        return XColumns([column], True, detect_time_format(table.read_chunks(), [column], formats))
    if not name and not is_explicit:
        raise BadRequestError("No column holds dates and times. Pass --x, with the name or the number of x's column")
    leading_digits = re.match(r"\d{0,30}", cells[0])
    is_large = leading_digits is not None and int(leading_digits[0] or 0) > _MIN_DATE_LIKE_NUMBER
    if looks_like_times or (is_time_name(name) and (is_large or not is_explicit)):
        raise BadRequestError(
            f"In {table.describe_column(column)}, {quote_cell(cells[0])} could be a time or a plain number. "
            "Pass --time-format: epoch-s, epoch-ms, epoch-us, epoch-ns or excel for a time, or number for a float x"
        )
    return XColumns([column], is_time=False)
