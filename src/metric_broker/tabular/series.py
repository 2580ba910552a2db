"""The series that an import has found, in all of its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.model import limits
from metric_broker.model.addresses import Ranges
from metric_broker.model.dtypes import Dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.text_states import is_storable_text
from metric_broker.tabular.cells import Ints, quote_cell
from metric_broker.tabular.spool import FLOAT, Points
from metric_broker.tabular.x_parser import decode_sort_keys

NO_CODE = -1
_TAGS_PER_GROUP = 256
_MAX_INFERRED_DTYPES = 5


@dataclass(slots=True, eq=False)
class Series:
    source: str | None
    name: str | None
    groups: str
    origin: str
    """Where in its file it comes from, such as a column."""
    dtype: Dtype
    is_inferred: bool = False
    """Whether the y type in `dtype` is provisional, and follows from the values once all are read."""
    metric: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    unit: str | None = None
    texts: dict[str, int] = field(default_factory=dict)
    """The code in the spool of each text state."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Further Tag settings, from an export."""
    address: str | None = None
    """None until it is allocated."""
    stored_codes: dict[int, int] | None = None
    """The y of each code in the spool, where they differ. `NO_CODE` drops the points."""
    point_count: int = 0

    def describe(self) -> str:
        return quote_cell(self.name or self.origin)

    def decode_x(self, points: Points) -> NDArray[Any]:
        return points.x if self.dtype.x.is_time else decode_sort_keys(points.x)

    def decode_y(self, points: Points) -> NDArray[Any]:
        """Return y as f64, i64 or u64; as i64 with `NO_CODE` if `stored_codes` is set."""
        if self.stored_codes is not None:
            codes, inverse = np.unique(points.y, return_inverse=True)
            return np.array([self.stored_codes.get(code, code) for code in codes.tolist()], np.int64)[inverse]
        wide = self.dtype.y.wide
        if wide.kind == "f" or not self.is_inferred:
            return points.y.view(wide)
        is_float = points.kinds == FLOAT
        return np.where(is_float, np.where(is_float, points.y.view(np.float64), 0).astype(wide), points.y.view(wide))


class SeriesRegistry:
    """Numbers the series. Those with the same key, from one file or several, are one."""

    def __init__(self) -> None:
        self.series: list[Series] = []
        self._indexes: dict[object, int] = {}
        self.skipped_text_count = 0

    def add(self, key: object, series: Series) -> int:
        """Return the index of the series. Raises if one with that key has other labels or another unit."""
        index = self._indexes.setdefault(key, len(self.series))
        if index == len(self.series):
            self.series.append(series)
            return index
        existing = self.series[index]
        for name, value in series.labels.items():
            if existing.labels.setdefault(name, value) != value:
                raise BadRequestError(
                    f"The series {series.describe()} has both {quote_cell(existing.labels[name])} and "
                    f"{quote_cell(value)} in column {quote_cell(name)}. Pass that column to --by for separate series, "
                    "to --value if it is a state, or to --skip"
                )
        self.set_unit(index, series.unit)
        return index

    def set_unit(self, index: int, unit: str | None) -> None:
        series = self.series[index]
        if unit and series.unit and unit != series.unit:
            raise BadRequestError(
                f"The series {series.describe()} ({series.origin}) has the units {quote_cell(series.unit)} and "
                f"{quote_cell(unit)}. Convert its values to one; or, if those are different sensors, pass --by COLUMN"
            )
        series.unit = series.unit or unit

    def encode_texts(self, series_indexes: Ints, text_indexes: Ints, texts: Sequence[str]) -> Ints:
        """Return each point's code in its series, or `NO_CODE` for a text that cannot be a state."""
        pairs, inverse = np.unique(series_indexes.astype(np.int64) * len(texts) + text_indexes, return_inverse=True)
        codes = np.empty(len(pairs), np.int64)
        for position, pair in enumerate(pairs.tolist()):
            known, text = self.series[pair // len(texts)].texts, texts[pair % len(texts)]
            if text not in known and len(known) < limits.TEXT_STATES_PER_TAG and is_storable_text(text):
                known[text] = len(known)
            codes[position] = known.get(text, NO_CODE)
        self.skipped_text_count += int((codes[inverse] == NO_CODE).sum())
        return codes[inverse]

    def require_capacity(self, groups: Ranges) -> None:
        """Fail early, since --by on a column of readings would make a series of each row."""
        require_tag_count(-(-len(self.series) // _MAX_INFERRED_DTYPES), groups)


def require_tag_count(count: int, groups: Ranges) -> None:
    capacity = _TAGS_PER_GROUP * sum(last - first + 1 for first, last in groups.spans)
    if count > capacity:
        raise BadRequestError(
            f"The import needs at least {count:,} Tags of one dtype, and --group {groups.to_text()} has {capacity:,}: "
            "pass a range of Groups, such as 0064-00C7"
        )
