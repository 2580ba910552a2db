"""Tag settings as CSV: `series --csv` writes the file that `tag apply` reads."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from metric_broker.client.transport import Json
from metric_broker.model.addresses import format_address, parse_address
from metric_broker.model.errors import BadRequestError
from metric_broker.model.spreadsheets import escape_cell, unescape_cell
from metric_broker.tabular.inputs import open_input, open_text

_WRITTEN_SETTINGS = ("name", "unit", "metric", "max_gap")
_SETTINGS = (*_WRITTEN_SETTINGS, "interpolation", "discrimination")
_READ_ONLY_COLUMNS = ("address", "source", "dtype", "")
_LABEL_PREFIX = "label:"


def format_settings_csv(entries: Sequence[Json]) -> bytes:
    label_names = sorted({name for entry in entries for name in entry["labels"]})
    fields = ("address", "source", *_WRITTEN_SETTINGS)
    output = io.StringIO()
    # Quoted, or a spreadsheet that is set to semicolons could split a formula off a cell.
    writer = csv.writer(output, quoting=csv.QUOTE_NOTNULL)
    writer.writerow([*fields, *(_LABEL_PREFIX + name for name in label_names)])
    for entry in entries:
        values = [*map(entry.get, fields), *map(entry["labels"].get, label_names)]
        writer.writerow(None if value is None else escape_cell(str(value)) for value in values)
    return output.getvalue().encode()


def read_settings_csv(path: Path) -> dict[str, Json]:
    """Return the fields to set, by address. An empty cell clears its setting, and an absent column keeps it."""
    changes: dict[str, Json] = {}
    with open_input(path) as file, open_text(file, "utf-8-sig") as text:
        lines = list(text)
    header_index, delimiter = _find_header(lines)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = list(map(_normalize_column_name, next(reader)))
        for cells in filter(any, reader):
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise BadRequestError(f"it has {len(cells)} cells, and the header has {len(names)}")
            row = dict(zip(names, map(unescape_cell, cells), strict=False))
            address = format_address(parse_address(row["address"].strip()))
            if changes.setdefault(address, fields := _parse_row(row)) != fields:
                raise BadRequestError(f"{address} has other settings in an earlier row")
    except (BadRequestError, csv.Error) as error:
        raise BadRequestError(f"Row {header_index + reader.line_num}: {error}") from None
    return changes


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index of the first line with a cell `address`, and the delimiter beside that cell."""
    for index, line in enumerate(lines):
        if match := re.search(r'(?:^|([,;\t|])) *"?address"? *(?:([,;\t|])|\s*$)', line, re.IGNORECASE):
            return index, match[2] or match[1] or ","
    raise BadRequestError("The file has no header with a column address: start from the output of `series --csv`")


def _normalize_column_name(name: str) -> str:
    name = name.strip()
    if name.lower().startswith(_LABEL_PREFIX):
        return _LABEL_PREFIX + name[len(_LABEL_PREFIX) :]
    if name.lower() not in (*_SETTINGS, *_READ_ONLY_COLUMNS):
        raise BadRequestError(f"the column {name!r} must be one of address, {', '.join(_SETTINGS)}, or label:NAME")
    return name.lower()


def _parse_row(row: dict[str, str]) -> Json:
    fields: Json = {name: row[name] or None for name in _SETTINGS if name in row}
    if fields.get("max_gap") and re.fullmatch(r"\d+(\.\d+)?(e[-+]?\d+)?", row["max_gap"], re.IGNORECASE):
        fields["max_gap"] = float(row["max_gap"])
    labels = {name.removeprefix(_LABEL_PREFIX): value for name, value in row.items() if name.startswith(_LABEL_PREFIX)}
    return fields | {"labels": labels} if labels else fields
