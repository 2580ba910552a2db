"""Parses cells as numbers: floats as Python's `float` does, 64-bit integers exactly, and a unit after either."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import (
    Ints,
    Mask,
    is_missing,
    match_cells,
    quote_cell,
    to_mask,
    to_trimmed_text,
    try_cast,
)
from metric_broker.tabular.detection.units import UNIT_PATTERN
from metric_broker.tabular.options import DecimalMark, ImportOptions
from metric_broker.tabular.tables import Table

_GROUP_SEPARATORS = " \xa0\u202f'’"
_SIGN = "[-+−]?"
_AMBIGUOUS_NUMBER = rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}"
_SAMPLE_ROWS = 1000
_COMMON_MISSING = ("", "NA")
_MAX_SAFE_INTEGER = 2**53 - 1


def _build_number_pattern(mark: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}{_GROUP_SEPARATORS}]\d{{3}})+(?:[{mark}]\d*)?"
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    return rf"{_SIGN}(?:{plain}|{grouped}|inf|infinity)"


_PATTERNS = {DecimalMark.POINT: _build_number_pattern(".", ","), DecimalMark.COMMA: _build_number_pattern(",", ".")}


@dataclass(frozen=True, slots=True)
class Numbers:
    floats: NDArray[np.float64]
    """NaN where a cell has no number."""
    is_text: Mask
    is_long: Mask
    """True where a cell has a 64-bit integer that its float has rounded."""
    bits: Ints
    """Those integers (a u64 wraps), and elsewhere the float's bits."""
    units: pa.Array | None
    """The unit after each number, or null; None if no cell has one."""

    @property
    def is_number(self) -> Mask:
        return ~np.isnan(self.floats)


def find_decimal_mark(table: Table, columns: Sequence[int], options: ImportOptions) -> DecimalMark:
    """Read until a number is unambiguous, which 1.234 and 1,234 are not."""
    if options.decimal:
        return options.decimal
    ambiguity = None
    for chunk in table.read_chunks():
        evidence: dict[DecimalMark, str] = {}
        for column in columns:
            if not pa.types.is_string(chunk.columns[column].type):
                continue
            data = chunk.columns[column].buffers()[2]
            characters = np.frombuffer(data or b"", np.uint8)
            has_commas = (characters == ord(",")).any()
            if not has_commas and (DecimalMark.POINT in evidence or not (characters == ord(".")).any()):
                continue
            # Few cells are enough where the point is the default and no cell contradicts it.
            row_count = _SAMPLE_ROWS if table.delimiter == "," and not has_commas else len(chunk.rows)
            texts = to_trimmed_text(chunk.columns[column][:row_count])
            has_mark = to_mask(pc.match_substring_regex(texts, "[.,]"))
            texts, rows = _split_units(texts.filter(has_mark))[0], chunk.rows[:row_count][has_mark]
            is_ambiguous = match_cells(texts, _AMBIGUOUS_NUMBER)
            for mark, pattern in _PATTERNS.items():
                for index in _find_first(match_cells(texts, pattern) & ~is_ambiguous):
                    evidence.setdefault(mark, f"{quote_cell(texts[index])} in row {rows[index]}")
            if table.delimiter in (",", None):  # Such files use the point unless they show otherwise.
                is_ambiguous &= to_mask(pc.match_substring(texts, ","))
            for index in _find_first(is_ambiguous):
                ambiguity = (
                    ambiguity or f"Row {rows[index]}, {table.describe_column(column)}: {quote_cell(texts[index])}"
                )
        if len(evidence) > 1:
            raise BadRequestError(
                f"The file has both decimal marks: {' and '.join(evidence.values())}. "
                "Correct it, or pass --decimal point or --decimal comma, and the others count as text"
            )
        if evidence or not any(pa.types.is_string(chunk.columns[column].type) for column in columns):
            return next(iter(evidence), DecimalMark.POINT)
    if ambiguity:
        raise BadRequestError(
            f"{ambiguity} could have decimals or thousands, and no other number shows which. "
            "Pass the decimal mark: --decimal point or --decimal comma"
        )
    return DecimalMark.POINT


def _find_first(mask: Mask) -> Iterable[int]:
    return [int(mask.argmax())] if mask.any() else []


def _split_units(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the cells without the unit that follows a digit, and that unit or null."""
    parts = pc.extract_regex(
        texts, rf"^(?P<number>[^a-zA-Z]*\d(?:[eE][-+]?\d+)?)[ \x{{a0}}\x{{202f}}]?(?P<unit>{UNIT_PATTERN})$"
    )
    numbers, units = parts.flatten()
    return pc.coalesce(numbers, texts), units


class NumberParser:
    def __init__(self, mark: DecimalMark, missing: Sequence[str] = (), *, accepts_units: bool = False) -> None:
        self._mark, self._missing, self._accepts_units = mark, missing, accepts_units
        self._is_dense = True
        """Whether every cell so far was a number, so that looking for missing ones is likely wasted."""
        self._common_missing = pa.array([*_COMMON_MISSING, *missing])
        # So that --missing -9999 also covers -9999.0, and a Parquet column of numbers.
        self._missing_numbers = NumberParser(mark).parse(pa.array(missing)).floats if missing else np.empty(0)

    def parse(self, cells: pa.Array) -> Numbers:
        is_text, units = np.zeros(len(cells), bool), None
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            parsed = cells.cast(pa.float64(), safe=False)
        else:
            cells, parsed = self._parse_plain(cells.cast(pa.string()))
            if parsed is None:
                cells, is_text, units = self._normalize_cells(to_trimmed_text(cells))
                parsed = cells.cast(pa.float64())
        floats = parsed.to_numpy(zero_copy_only=False)
        if self._missing:
            floats = np.where(np.isin(floats, self._missing_numbers), np.nan, floats)
        is_long, bits = np.zeros(len(floats), bool), floats.view(np.int64)
        if pa.types.is_floating(cells.type) or not (is_large := np.abs(floats) > _MAX_SAFE_INTEGER).any():
            return Numbers(floats, is_text, is_long, bits, units)
        numbers = Numbers(floats, is_text, is_long, bits.copy(), units)
        _restore_integers(numbers, np.flatnonzero(is_large), cells.filter(is_large).cast(pa.string()))
        return numbers

    def _parse_plain(self, texts: pa.Array) -> tuple[pa.Array, pa.Array | None]:
        """Try Arrow's parser alone. Return the cells as it saw them, and the floats or None."""
        if self._mark != DecimalMark.POINT:
            return texts, None
        if self._is_dense and (parsed := try_cast(texts, pa.float64())) is not None:
            return texts, parsed
        self._is_dense = False
        is_absent = pc.is_in(texts, self._common_missing)
        if is_absent.true_count:
            texts = pc.if_else(is_absent, None, texts)
        return texts, try_cast(texts, pa.float64())

    def _normalize_cells(self, texts: pa.Array) -> tuple[pa.Array, Mask, pa.Array | None]:
        """Return the numbers in Arrow's syntax with null elsewhere, which cells are text, and the units."""
        is_filled, units = ~is_missing(texts, self._missing), None
        is_text = is_filled & ~match_cells(texts, _PATTERNS[self._mark])
        if self._accepts_units and is_text.any():
            without_units, units = _split_units(pc.if_else(is_text, texts, None))
            has_unit = match_cells(without_units, _PATTERNS[self._mark])
            texts, is_text = pc.if_else(has_unit, without_units, texts), is_text & ~has_unit
            units = pc.if_else(has_unit, units, None) if has_unit.any() else None
        numbers = pc.if_else(is_filled & ~is_text, texts, None)
        thousands = "," if self._mark == DecimalMark.POINT else "."
        if pc.any(pc.match_substring_regex(numbers, f"[{thousands}{_GROUP_SEPARATORS}−]")).as_py():
            numbers = pc.replace_substring_regex(numbers, f"[{thousands}{_GROUP_SEPARATORS}]", "")
            numbers = pc.replace_substring(numbers, "−", "-")
        return pc.replace_substring(numbers, ",", "."), is_text, units


def _restore_integers(numbers: Numbers, indexes: NDArray[np.intp], texts: pa.Array) -> None:
    """Restore the integers among `texts` that have 64 bits index most, and that a float can't hold."""
    is_integer = match_cells(texts, r"[-+]?0*\d{1,20}(\.0*)?")
    indexes = indexes[is_integer]
    exact = texts.filter(is_integer).cast(pa.decimal128(38, 0))
    low, high = np.frombuffer(exact.buffers()[1] or b"", np.int64, 2 * len(exact)).reshape(-1, 2).T
    fits = (high == 0) | ((high == -1) & (low < 0))
    magnitude = np.where(high < 0, -low, low).view(np.uint64)
    # A float holds 53 bits, from the highest that is set to the lowest.
    lowest_bit = np.maximum(magnitude & -magnitude, 1)
    is_long = fits & (magnitude // lowest_bit > _MAX_SAFE_INTEGER)
    numbers.is_long[indexes[is_long]] = True
    numbers.bits[indexes[is_long]] = low[is_long]
