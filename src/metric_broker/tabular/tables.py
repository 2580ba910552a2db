"""A table as named columns, read a chunk of rows at a time; and Parquet as such a table."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import Ints, Mask, quote_cell

PARQUET_CHUNK_CELLS = 1 << 19
SKIP_BAD_ROWS = "--skip-bad-rows skips such rows"
_MAX_LISTED_ROWS = 5


@dataclass(frozen=True, slots=True)
class Chunk:
    columns: list[pa.Array]
    rows: Ints
    """Each row's number in the file, from 1."""
    fraction: float
    """The approximate share of the file, for the progress bar."""

    def filter(self, keep: Mask) -> Chunk:
        if keep.all():
            return self
        flags = pa.array(keep)
        return Chunk([column.filter(flags) for column in self.columns], self.rows[keep], self.fraction)


class Table(ABC):
    def __init__(self, names: list[str], delimiter: str | None = None) -> None:
        self.names, self.delimiter = names, delimiter
        self.units: dict[int, str] = {}
        """The cells of the row of units, by column."""
        self.titles: list[str] = []

    @abstractmethod
    def read_chunks(self) -> Iterator[Chunk]:
        """Read from the start. A column holds text, numbers or timestamps."""

    def describe_skipped(self) -> list[str]:
        """Describe the rows that the last pass did not yield."""
        return []

    def describe_column(self, column: int) -> str:
        return f"column {quote_cell(self.names[column]) if self.names[column] else column + 1}"

    def find_column(self, reference: str, option: str) -> int:
        """Return the index of the column with that name, or else with that number."""
        matches = [column for column, name in enumerate(self.names) if name == reference]
        matches = matches or [
            column for column, name in enumerate(self.names) if name.casefold() == reference.casefold()
        ]
        if len(matches) > 1:
            raise BadRequestError(f"{option}: {len(matches)} columns are named {quote_cell(reference)}; pass a number")
        if matches:
            return matches[0]
        if reference.isdecimal() and 1 <= int(reference) <= len(self.names):
            return int(reference) - 1
        names = "".join(f", {quote_cell(name)}" for name in self.names[:30] if name)
        raise BadRequestError(
            f"{option}: there is no column {quote_cell(reference)}. Pass 1 to {len(self.names)}{names}"
        )


class SkippedRows:
    """Counts the rows skipped for one reason, and keeps the first row numbers."""

    def __init__(self, reason: str, rows: Sequence[int] = ()) -> None:
        self._reason, self._first_rows, self._count = reason, list(rows[:_MAX_LISTED_ROWS]), len(rows)

    def add(self, rows: Sequence[int]) -> None:
        self._first_rows = sorted([*self._first_rows, *rows[:_MAX_LISTED_ROWS]])[:_MAX_LISTED_ROWS]
        self._count += len(rows)

    def describe(self) -> list[str]:
        more = f" and {self._count - _MAX_LISTED_ROWS:,} more" if self._count > _MAX_LISTED_ROWS else ""
        rows = f"row{'s' if self._count > 1 else ''} {', '.join(map(str, self._first_rows))}{more}"
        return [f"{rows}: {self._reason}"] if self._count else []


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        try:
            self._file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise _build_parquet_error(error) from None
        # That is how pandas stores an index without a name.
        super().__init__(["" if name.startswith("__index_level_") else name for name in self._file.schema_arrow.names])

    def read_chunks(self) -> Iterator[Chunk]:
        row = 1
        try:
            for batch in self._file.iter_batches(PARQUET_CHUNK_CELLS // (len(self.names) + 1) + 1):
                rows = np.arange(row, row := row + len(batch))
                yield Chunk(list(map(_normalize_type, batch.columns)), rows, len(batch) / self._file.metadata.num_rows)
        except (pa.ArrowException, OSError) as error:
            raise _build_parquet_error(error) from None


def _build_parquet_error(error: Exception) -> BadRequestError:
    return BadRequestError(f"The file is not valid Parquet: {error}")


def _normalize_type(cells: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_floating(cells.type):
        return cells.cast(pa.float64())
    if pa.types.is_integer(cells.type) or pa.types.is_timestamp(cells.type):
        return cells
    if not pa.types.is_duration(cells.type):  # As text it would be a number without its unit.
        with suppress(pa.ArrowException):
            return cells.cast(pa.string()).fill_null("")
    return pa.repeat("", len(cells))  # Lists and the like count as empty.
