"""Recognizes units in a row of their own, in a column's name, and after a number."""

import re
from collections.abc import Sequence

from metric_broker.tabular.cells import split_words

_SYMBOL = (
    r"(?:[GMkKhdcmuµμn]?(?:W[hp]?|VA[rRh]?h?|varh?|V|Ah?|Hz|Pa|bar|J|Nm?|Ω|[Oo]hms?|g|m|[lL]|s|S|mol|Sv|i?B|bps|bit)"
    r"|[°º˚] ?[CFK]?|℃|℉|[Dd]eg(?:rees)? ?[CF]?|[CFK]|%(?: ?[rR][HhF])?|‰|pp[mbt]|lu?x|dB[mA]?|rpm|RPM|psi[ag]?|atm"
    r"|(?:in|mm)Hg|mph|kph|kmh|k[nt]|min|h|d|t|in|ft|mi|lbs?|gal|gpm|cfm|NTU|pH|[Vv]olts?|[Aa]mps?|[Ww]atts?)"
    r"(?:\^?-?[123]|[²³])?"
)
UNIT_PATTERN = rf"{_SYMBOL}(?:[/·* ]{_SYMBOL})*|1/{_SYMBOL}"
"""For both `re` and Arrow's RE2."""
_UNIT = re.compile(UNIT_PATTERN)
_BRACKETED = re.compile(r"[(\[]\s*(.*?)\s*[)\]]")
_AFTER_SEPARATOR = re.compile(r"(?:, ?| in | / )([^ ,(\[]+)| ([°%℃℉]\w?)$")
_PLACEHOLDERS = ("-", "utc", "unit", "units")
_UNIT_WORDS = {"unit", "units", "uom", "einheit", "unité", "unidad"}


def is_unit(text: str) -> bool:
    return _UNIT.fullmatch(text) is not None


def is_unit_cell(cell: str) -> bool:
    """Whether the cell is typical of a row of units."""
    return is_unit(cell) or cell.lower() in _PLACEHOLDERS or _BRACKETED.fullmatch(cell) is not None


def is_unit_name(name: str) -> bool:
    """Whether a column or row with this name holds units: `unit`, `temp_unit`, `unit_of_measurement`."""
    words = split_words(name)
    return not _UNIT_WORDS.isdisjoint(words) and words[-1] not in ("id", "no", "nr", "number", "name")


def find_unit_row(rows: Sequence[tuple[list[str], bool]], x_column: int) -> int | None:
    """Return the index of the row of units. Each row is its cells, and whether it lies below the header."""
    for index, (cells, is_below_header) in enumerate(rows):
        filled = [cell for column, cell in enumerate(cells) if cell and column != x_column]
        is_mostly_units = 2 * sum(map(is_unit_cell, filled)) >= len(filled)
        if filled and ((is_below_header and is_mostly_units) or (x_column == 0 and is_unit_name(cells[0]))):
            return index
    return None


def clean_unit(cell: str) -> str | None:
    unit = match[1] if (match := _BRACKETED.fullmatch(cell)) else cell
    return unit if unit and unit != "-" else None


def find_unit_in_name(name: str) -> str | None:
    """Return the unit in `Flow [m3/h]`, `Flow (m3/h)` or `Temp, °C`."""
    candidates = [*_BRACKETED.findall(name), *map("".join, _AFTER_SEPARATOR.findall(name))]
    return next(filter(is_unit, candidates), None)
