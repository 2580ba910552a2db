"""Numbers the sensors that share a table, by the cells of the columns that identify them."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import Ints, normalize_name, quote_cell, trim_cell
from metric_broker.tabular.tables import Chunk, Table

_SEPARATOR = "\x1f"
_MAX_SIMILAR_NAMES = 5


class SensorIndex:
    """Without any columns, all rows are one sensor."""

    def __init__(
        self, table: Table, columns: Sequence[int], name_column_count: int, *, allows_empty_cells: bool
    ) -> None:
        """The first `name_column_count` of `columns` name the sensor; the others describe it."""
        self._table, self._columns, self._name_column_count = table, columns, name_column_count
        self._allows_empty_cells = allows_empty_cells
        self._keys = pa.array([], pa.string())
        self._cells: list[list[str]] = [] if columns else [[]]

    def __len__(self) -> int:
        return len(self._cells)

    def lookup_rows(self, chunk: Chunk) -> Ints:
        if not self._columns:
            return np.zeros(len(chunk.rows), np.int64)
        parts = [chunk.columns[column].cast(pa.string()).fill_null("") for column in self._columns]
        keys = parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, _SEPARATOR)
        if (cyclic_indexes := self._match_cycle(keys)) is not None:
            return cyclic_indexes
        indexes = pc.index_in(keys, self._keys)
        if indexes.null_count:
            new_keys = pc.unique(keys.filter(indexes.is_null()))
            self._keys = pa.concat_arrays([self._keys, new_keys])
            for key in new_keys.to_pylist():
                self._cells.append([normalize_name(trim_cell(cell)) for cell in key.split(_SEPARATOR, len(parts) - 1)])
            indexes = pc.index_in(keys, self._keys)
        return np.asarray(indexes.to_numpy(), np.int64)

    def _match_cycle(self, keys: pa.Array) -> Ints | None:
        """Most tables repeat their sensors in one order. Confirming that costs far less than hashing every sensor."""
        if not len(keys) or (first := self._keys.index(keys[0]).as_py()) < 0:
            return None
        indexes = np.arange(first, first + len(keys)) % len(self._keys)
        is_cyclic = keys[-1] == self._keys[indexes.item(-1)] and keys.equals(self._keys.take(indexes))
        return indexes if is_cyclic else None

    def get_cells(self, sensor: int, row: int) -> dict[int, str]:
        """Return the sensor's cells by column. Raises if they are empty; `row` is for that message."""
        name_cells = self._cells[sensor][: self._name_column_count]
        if name_cells and not (any if self._allows_empty_cells else all)(name_cells):
            column = self._table.describe_column(self._columns[name_cells.index("")])
            raise BadRequestError(f"Row {row} has values, but nothing in {column}, which identifies the sensor")
        return dict(zip(self._columns, self._cells[sensor], strict=True))

    def describe_similar_names(self) -> Iterator[str]:
        """Such sensors stay separate, since `a` and `A` may be two channels."""
        first_names: dict[str, str] = {}
        count = 0
        for cells in self._cells:
            name = " ".join(cells[: self._name_column_count])
            first = first_names.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
            if first != name and (count := count + 1) <= _MAX_SIMILAR_NAMES:
                yield f"{quote_cell(first)} and {quote_cell(name)} are spelled differently, and so are two sensors"
