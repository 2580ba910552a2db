"""A query's result as columns over many series, independent of the response format."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.dtypes import DISCRETE, get_y_digit, get_y_kind, make_tag, parse_dtype
from metric_broker.model.numbers import F64

_COMPUTED_SERIES_TAG = make_tag(parse_dtype("cts_f64").code)
_ESTIMATE_DIGITS = np.array([digit if get_y_kind(make_tag(digit)) == DISCRETE else F64 for digit in range(16)])
"""By y digit."""


class ValueColumn(NamedTuple):
    """Values in each series' own y type, widened to 64 bits (see `model.numbers`)."""

    y: Ints
    is_valid: NDArray[np.bool_] | None = None
    """False where the value is null. None if no value is."""
    is_estimate: bool = False
    """Whether the values of a series that is not discrete are doubles, whatever its y type."""


class DurationColumn(NamedTuple):
    """Time in each state. Row i has the entries `offsets[i]:offsets[i + 1]`, and is null if there are none."""

    offsets: Ints
    states: Ints
    seconds: Floats


type Column = ValueColumn | DurationColumn | Floats | Ints
"""A plain array holds counts or computed doubles. A double that is not finite is null."""


class SeriesDescription(Struct):
    """What a response says about a series, apart from its columns."""

    address: str | None
    dtype: str
    name: str | None
    unit: str | None
    metric: str | None
    labels: dict[str, str]


class ResultBatch(NamedTuple):
    """Consecutive series of a result. Series i has the rows `offsets[i]:offsets[i + 1]` of every column."""

    addresses: Ints
    offsets: Ints
    x: Ints
    columns: Mapping[str, Column]
    is_x_shared: bool = False
    """Whether `x` holds the x of one series, which every series has."""
    descriptions: Sequence[SeriesDescription] | None = None
    """Set for computed series, whose `addresses` only give the dtype."""

    @classmethod
    def from_shared_x(cls, addresses: Ints, x: Ints, columns: Mapping[str, Column]) -> ResultBatch:
        return cls(addresses, np.arange(len(addresses) + 1) * len(x), x, columns, is_x_shared=True)

    @property
    def row_count(self) -> int:
        return int(self.offsets[-1])

    @property
    def row_counts(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def slice_series(self, start: int, stop: int) -> ResultBatch:
        """Return the series from index `start` up to `stop`."""
        if stop - start == len(self.addresses):
            return self
        offsets = self.offsets[start : stop + 1]
        rows = slice(offsets[0], offsets[-1])
        return ResultBatch(
            self.addresses[start:stop],
            offsets - offsets[0],
            self.x if self.is_x_shared else self.x[rows],
            {name: _slice_column(column, rows) for name, column in self.columns.items()},
            self.is_x_shared,
            self.descriptions and self.descriptions[start:stop],
        )

    def slice_rows(self, start: int, stop: int) -> ResultBatch:
        """Return the rows from `start` up to `stop` of a batch that has one series."""
        rows = slice(start, min(stop, self.row_count))
        columns = {name: _slice_column(column, rows) for name, column in self.columns.items()}
        return self._replace(offsets=np.array([0, rows.stop - start]), x=self.x[rows], columns=columns)


class QueryResult(NamedTuple):
    batches: Iterable[ResultBatch]
    """In address order. Only in a streamed result may a series continue in the next batch."""
    addresses: Ints
    """All selected series. Their dtypes fix the column types before a streamed batch is read."""
    column_names: Sequence[str] = ("y",)
    is_time: bool = True
    """The kind of x where no series is selected."""
    is_estimate: bool = False
    fields: Mapping[str, str | None] = {"next": None}
    """The JSON response's fields beside `series`."""


def build_computed_result(descriptions: Sequence[SeriesDescription], offsets: Ints, x: Ints, y: Floats) -> QueryResult:
    """Return a result of `cts_f64` series that are not stored, such as those of an expression."""
    addresses = np.full(len(descriptions), _COMPUTED_SERIES_TAG)
    return QueryResult([ResultBatch(addresses, offsets, x, {"y": y}, descriptions=descriptions)], addresses)


def _slice_column(column: Column, rows: slice) -> Column:
    if isinstance(column, ValueColumn):
        is_valid = None if column.is_valid is None else column.is_valid[rows]
        return ValueColumn(column.y[rows], is_valid, column.is_estimate)
    if isinstance(column, DurationColumn):
        offsets = column.offsets[rows.start : rows.stop + 1]
        entries = slice(offsets[0], offsets[-1])
        return DurationColumn(offsets - offsets[0], column.states[entries], column.seconds[entries])
    return column[rows]


def get_value_digits(addresses: Ints, *, is_estimate: bool) -> Ints:
    """Return the y digit of each series' values in a `ValueColumn`."""
    digits = get_y_digit(addresses)
    return _ESTIMATE_DIGITS[digits] if is_estimate else digits
