"""Keeps users' text from being run as a formula by the spreadsheet that opens a CSV file."""

import re

_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")


def escape_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
