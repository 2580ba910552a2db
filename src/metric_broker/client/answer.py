"""A query's result, and its lossless conversion to data frames."""

# Annotations stay strings, so that `inspect.signature` does not need the lazily imported libraries.
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from metric_broker.client.columns import Column, merge_union

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow


class Answer:
    """Rows of `x`, `address`, `name` and `y`, or one column per function in place of `y`."""

    def __init__(self, table: pyarrow.Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"<Answer: {len(self):,} rows of {', '.join(self._table.column_names)}>"

    def to_arrow(self) -> pyarrow.Table:
        self._table = self._expand_runs()
        return self._table

    def to_pandas(self) -> pandas.DataFrame:
        import pandas
        import pyarrow

        table, unions = _split_off_unions(self._expand_runs(has_narrow_indices=True))
        # By default, integers with a null among them would become floats.
        nullable: dict[Any, Any] = {pyarrow.int64(): pandas.Int64Dtype(), pyarrow.uint64(): pandas.UInt64Dtype()}
        type_mapping = {column.type: nullable.get(column.type) for column in table.columns if column.null_count}
        frame = table.to_pandas(types_mapper=type_mapping.get, split_blocks=True)
        return frame.assign(**{name: union.values for name, union in unions.items()})[self._table.column_names]

    def to_polars(self) -> polars.DataFrame:
        import polars

        table, unions = _split_off_unions(self._expand_runs())
        merged = [
            polars.Series(name, union.values.tolist(), polars.Object)
            if union.values.dtype == object
            else polars.Series(name, union.values, nan_to_null=True)
            for name, union in unions.items()
        ]
        return polars.DataFrame(table).with_columns(merged).select(self._table.column_names)

    def _expand_runs(self, *, has_narrow_indices: bool = False) -> pyarrow.Table:
        import pyarrow

        from metric_broker.model.arrow_runs import expand_runs

        table = self._table
        for index, field in enumerate(table.schema):
            if pyarrow.types.is_run_end_encoded(field.type):
                table = table.set_column(
                    index, field.name, expand_runs(table[index], has_narrow_indices=has_narrow_indices)
                )
        return table


def _split_off_unions(table: pyarrow.Table) -> tuple[pyarrow.Table, dict[str, Column]]:
    """Separate the union columns, which neither pandas nor Polars supports, and merge each into one array."""
    import pyarrow

    names = [field.name for field in table.schema if pyarrow.types.is_union(field.type)]
    return table.drop_columns(names), {name: merge_union(table[name]) for name in names}
