"""Classifies cells, and holds the operations on Arrow string columns that the readers share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]

MISSING = ("", "na", "nan", "-nan", "n/a", "#n/a", "null", "none", "-", "--", "---", "unavailable", "unknown")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_NAME = rf"(?:{'|'.join(MONTHS)})[a-z]*"
WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"

# A quote is still there if a space stood before it.
_PADDING = ' \t\xa0"'
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,' \xa0\u202f’]*(e[-+]?\d+)?", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d?:\d\d|(?<=\d)T\d\d")
_DATE = re.compile(
    rf"({WEEKDAY},? )?(\d{{1,4}}[-/.] ?\d\d?[-/.] ?\d{{2,4}}|\d{{4}}[-/.]\d\d?[-/.]\d|\d{{8}}(?=T\d| \d\d?:)"
    rf"|\d{{1,4}}[-/. ]+{MONTH_NAME}[-/., ]+\d|{MONTH_NAME}[-/. ]+\d\d?[-/., ]+\d)",
    re.IGNORECASE,
)
_TIME_WORDS = re.compile(r"(date|unix|epoch)?(time|date)(stamp)?|ts|t|epoch|unix|utc|zeit(stempel)?|datum")
_COMMENT_WORDS = re.compile(r"(comment|note|remark|message|description|annotation)s?|msg|kommentar|bemerkung")


class CellKind(Enum):
    EMPTY = auto()
    TEXT = auto()
    NUMBER = auto()
    DATE = auto()
    CLOCK = auto()
    DATE_AND_CLOCK = auto()

    @property
    def is_time(self) -> bool:
        return self in (CellKind.DATE, CellKind.CLOCK, CellKind.DATE_AND_CLOCK)

    @property
    def is_data(self) -> bool:
        return self not in (CellKind.EMPTY, CellKind.TEXT)


def trim_cell(cell: str) -> str:
    return cell.strip(_PADDING)


def classify_cell(cell: str) -> CellKind:
    """Classify a cell leniently, for layout detection. Parsing a value is strict."""
    cell = trim_cell(cell)
    if cell.lower() in MISSING:
        return CellKind.EMPTY
    if _DATE.match(cell):
        return CellKind.DATE_AND_CLOCK if _CLOCK.search(cell) else CellKind.DATE
    if _CLOCK.match(cell):
        return CellKind.CLOCK
    return CellKind.NUMBER if _NUMBER.fullmatch(cell) else CellKind.TEXT


def find_majority_kind(cells: Iterable[str]) -> CellKind:
    kinds = Counter(kind for kind in map(classify_cell, cells) if kind != CellKind.EMPTY)
    return max(kinds, key=lambda kind: (kinds[kind], kind.is_data), default=CellKind.EMPTY)


def split_words(name: str) -> list[str]:
    """Split a column name: `sampleTime_ms` has the words sample, time and ms."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_time_name(name: str) -> bool:
    return any(_TIME_WORDS.fullmatch(word) for word in split_words(name))


def to_trimmed_text(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), _PADDING)


def to_mask(flags: pa.Array) -> Mask:
    return np.array(flags.fill_null(False).to_numpy(zero_copy_only=False))


def match_cells(texts: pa.Array, pattern: str) -> Mask:
    return to_mask(pc.match_substring_regex(texts, f"(?i)^(?:{pattern})$"))


def is_missing(texts: pa.Array, extra_markers: Sequence[str] = ()) -> Mask:
    return to_mask(pc.is_in(pc.utf8_lower(texts), pa.array([*MISSING, *(text.lower() for text in extra_markers)])))


def try_cast(cells: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        cells[:8].cast(target)  # Arrow continues after a failure, which is slow if every cell fails.
        return cells.cast(target)
    except pa.ArrowInvalid:
        return None


def quote_cell(cell: object) -> str:
    text = "" if cell is None else str(cell)
    return f'"{text[:60]}…"' if len(text) > 60 else f'"{text}"'


def normalize_name(text: str) -> str:
    """Normalize Unicode and white space, so that names that look the same are equal."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_comment_name(name: str) -> bool:
    return any(_COMMENT_WORDS.fullmatch(word) for word in split_words(name))
