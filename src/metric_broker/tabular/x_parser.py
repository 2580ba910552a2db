"""Parses each row's x: a time, or a float."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import TIME_RANGE
from metric_broker.tabular.cells import Ints, Mask, is_missing, quote_cell, to_trimmed_text
from metric_broker.tabular.detection.time_formats import ParsedTimes, TimeFormat, choose_time_format, convert_timestamps
from metric_broker.tabular.numbers import NumberParser
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.tables import SKIP_BAD_ROWS, Chunk, SkippedRows
from metric_broker.tabular.time_zones import LocalTimeConverter

_PROBE_ROWS = 1000


def join_x_texts(chunk: Chunk, columns: Sequence[int]) -> pa.Array:
    parts = [to_trimmed_text(chunk.columns[column]) for column in columns]
    if len(parts) == 1:
        return parts[0]
    # A row with a part missing has no time: a date alone would be read as midnight.
    is_incomplete = np.any([is_missing(part) for part in parts], axis=0)
    return pc.if_else(is_incomplete, "", pc.binary_join_element_wise(*parts, " "))


def detect_time_format(
    chunks: Iterable[Chunk], columns: Sequence[int], formats: Sequence[TimeFormat]
) -> TimeFormat | None:
    def split_cells() -> Iterator[tuple[pa.Array, Ints]]:
        """Every format parses every cell, and the first few usually decide."""
        for chunk in chunks:
            texts = join_x_texts(chunk, columns)
            yield texts[:_PROBE_ROWS], chunk.rows[:_PROBE_ROWS]
            yield texts[_PROBE_ROWS:], chunk.rows[_PROBE_ROWS:]

    return choose_time_format(formats, split_cells())


def parse_time_cells(chunk: Chunk, columns: Sequence[int], time_format: TimeFormat | None) -> ParsedTimes:
    cells = chunk.columns[columns[0]]
    if len(columns) == 1 and pa.types.is_timestamp(cells.type):
        return convert_timestamps(cells)
    if time_format is None:
        return ParsedTimes.create_invalid(len(cells))
    # A long table repeats each time for every sensor, so a run of equal cells is parsed once.
    runs = pc.run_end_encode(cells if len(columns) == 1 else join_x_texts(chunk, columns))
    run_lengths = np.diff(runs.run_ends.to_numpy(), prepend=0)
    ns, is_valid, is_local = time_format.parse(to_trimmed_text(runs.values))
    return ParsedTimes(ns.repeat(run_lengths), is_valid.repeat(run_lengths), is_local.repeat(run_lengths))


def encode_sort_keys(x: NDArray[Any]) -> Ints:
    """Return integers that sort as the floats do. Adding 0.0 turns -0.0 into 0.0."""
    return _reverse_negatives((x.astype(np.float64) + 0.0).view(np.int64))


def decode_sort_keys(keys: Ints) -> NDArray[np.float64]:
    return _reverse_negatives(keys).view(np.float64)


def _reverse_negatives(bits: Ints) -> Ints:
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


class XParser:
    """Both parse methods return x, and which rows have one. A row without x is an error, unless it is empty."""

    def __init__(self, options: ImportOptions, default_timezone: str | None = None) -> None:
        self._options = options
        self._converter = LocalTimeConverter(options.timezone or default_timezone, options.repeated_hour)
        self._bad_rows = SkippedRows("no valid x")
        self._has_local_times = False

    def parse_times(
        self, chunk: Chunk, columns: Sequence[int], time_format: TimeFormat | None, sensors: Ints
    ) -> tuple[Ints, Mask]:
        times = parse_time_cells(chunk, columns, time_format)
        is_guessed_epoch = time_format and time_format.name.startswith("epoch") and self._options.time_format is None
        years = "from 1990 to 2100" if is_guessed_epoch else "from 1970 to 2262"
        expected_format = f"in the format {time_format.name}, {years}" if time_format else f"in a known format, {years}"
        self._reject_rows(
            chunk, columns, ~times.is_valid, f"is not a time {expected_format}. Correct it, or pass --time-format"
        )

        x, is_skipped = times.ns, np.zeros(len(chunk.rows), bool)
        if (local := times.is_local & times.is_valid).any():
            self._has_local_times = True
            x[local], is_skipped[local] = self._converter.to_utc(x[local], chunk.rows[local], sensors[local])
        skipped = (
            f"doesn't exist in {self._converter.name}, as the clocks go forward. Pass another --timezone, like +01:00"
        )
        self._reject_rows(chunk, columns, is_skipped, skipped)
        self._reject_rows(chunk, columns, (x < 0) & ~is_skipped, TIME_RANGE)
        return x, times.is_valid & ~is_skipped & (x >= 0)

    def parse_floats(
        self, chunk: Chunk, column: int, numbers: NumberParser, x_type: np.dtype[Any]
    ) -> tuple[Ints, Mask]:
        with np.errstate(over="ignore"):
            x = numbers.parse(chunk.columns[column]).floats.astype(x_type)
        is_valid = np.isfinite(x)
        self._reject_rows(chunk, [column], ~is_valid, f"is not a finite f{8 * x_type.itemsize} number. Correct it")
        return encode_sort_keys(x), is_valid

    @property
    def applied_timezone(self) -> str | None:
        return self._converter.name if self._has_local_times else None

    def describe_skipped(self) -> list[str]:
        return self._bad_rows.describe()

    def _reject_rows(self, chunk: Chunk, columns: Sequence[int], is_bad: Mask, reason: str) -> None:
        if not is_bad.any():
            return
        bad = chunk.filter(is_bad)
        bad = bad.filter(
            np.any([~is_missing(to_trimmed_text(cells), self._options.missing) for cells in bad.columns], axis=0)
        )
        if len(bad.rows) and not self._options.skip_bad_rows:
            cell = " ".join(to_trimmed_text(bad.columns[column][:1])[0].as_py() for column in columns)
            raise BadRequestError(f"Row {bad.rows[0]}: the x {quote_cell(cell)} {reason}; or {SKIP_BAD_ROWS}")
        self._bad_rows.add(bad.rows.tolist())
