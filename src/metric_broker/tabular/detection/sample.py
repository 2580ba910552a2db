"""A bounded sample of a table that shows every column that varies anywhere in the file."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metric_broker.tabular.cells import is_missing, to_trimmed_text
from metric_broker.tabular.tables import Chunk, Table

_HEAD_ROWS = 30_000
_HEAD_CELLS = 100_000
_WINDOW_ROWS = 100
_MAX_WINDOWS = 200


def read_sample(table: Table, columns: Iterable[int]) -> Chunk:
    """Return the first rows, and the rows around each later change of a column that was empty or constant until then.

    It stops reading once every one of `columns` has shown two values.
    """
    parts: list[Chunk] = []
    seen: dict[int, pa.Array] = {}
    watched = list(columns)
    for chunk in table.read_chunks():
        is_sampled = np.zeros(len(chunk.rows), bool)
        if not parts and len(chunk.rows):
            row_count = min(_HEAD_ROWS, _HEAD_CELLS // len(chunk.columns) + _WINDOW_ROWS)
            is_sampled[:row_count] = True
            seen = {column: pc.unique(chunk.columns[column][:row_count]) for column in watched}
        for column in seen:
            cells = chunk.columns[column]
            while (
                _count_values(seen[column]) < 2
                and (index := pc.index(pc.is_in(cells, seen[column]), False).as_py()) >= 0
            ):
                window = slice(max(index - _WINDOW_ROWS, 0), index + _WINDOW_ROWS)
                if len(parts) >= _MAX_WINDOWS:
                    window = slice(index, index + 1)
                is_sampled[window] = True
                seen[column] = pc.unique(pa.concat_arrays([seen[column], cells[window]]))
        if is_sampled.any():
            parts.append(chunk.filter(is_sampled))
        seen = {column: values for column, values in seen.items() if _count_values(values) < 2}
        if parts and not seen:
            break
    cells_by_column = zip(*(part.columns for part in parts), strict=True)
    return Chunk(list(map(pa.concat_arrays, cells_by_column)), np.concatenate([part.rows for part in parts]), 0)


def _count_values(distinct: pa.Array) -> int:
    return int((~is_missing(to_trimmed_text(distinct[:100]))).sum())
