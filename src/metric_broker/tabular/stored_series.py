"""Compares an import's series with those that the broker holds, and changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.client import Client
from metric_broker.client.history import find_exclusive_end, match_points, read_texts
from metric_broker.client.transport import Json
from metric_broker.model.addresses import Ranges
from metric_broker.model.dtypes import Dtype
from metric_broker.model.errors import ConflictError, ForbiddenError
from metric_broker.model.times import format_time, parse_time
from metric_broker.tabular.cells import quote_cell
from metric_broker.tabular.series import NO_CODE, Series
from metric_broker.tabular.spool import Points

ADDRESSES_PER_QUERY = 5000


def format_x(x: Any, dtype: Dtype) -> str:
    return format_time(int(x)) if dtype.x.is_time else str(dtype.x.numpy.type(x))


class StoredSeries:
    def __init__(self, client: Client, groups: Ranges, describe_row: Callable[[int], str], *, replace: bool) -> None:
        self._client, self._describe_row, self._replace = client, describe_row, replace
        entries = []
        try:
            entries = client.series(groups.to_text())
        except ForbiddenError as error:
            if not replace:
                raise ForbiddenError(f"{error}, so stored values can't be checked. --replace skips the check") from None
        self._by_address = {entry["address"]: entry for entry in entries}
        # The lowest address wins, as it does in allocation.
        self._by_source = {(entry["source"], entry["dtype"]): entry for entry in reversed(entries) if entry["source"]}
        self._by_labels = {
            (entry["metric"], frozenset(entry["labels"].items()), entry["dtype"]): entry
            for entry in reversed(entries)
            if entry["labels"] and entry["source"]
        }
        self.entries: dict[Series, Json] = {}
        """The stored series that each one continues."""
        self.equal_counts: Counter[Series] = Counter()
        """How many points of each series are already stored."""

    def match_series(self, series: Series) -> None:
        """Find the stored series that `series` continues. Raises if that one is evidently another sensor."""
        entry = self._by_source.get((series.source, series.dtype.name))
        if series.address:
            entry = self._match_export(series, entry)
        elif entry is None and series.is_inferred:
            # The same sensor has another source if its columns were in another order, or --by named fewer of them.
            entry = self._by_labels.get((series.metric, frozenset(series.labels.items()), series.dtype.name))
            series.source = entry["source"] if entry else series.source
        elif entry and series.is_inferred and not self._replace:
            _reject_other_settings(series, entry)
        if entry:
            self.entries[series] = entry
        if series.texts and entry:
            stored_codes = {text: code for code, text in read_texts(self._client, entry).items()}
            series.stored_codes = {code: stored_codes.get(text, NO_CODE) for text, code in series.texts.items()}

    def _match_export(self, series: Series, same_source: Json | None) -> Json | None:
        """An export's address may mean something else in this Domain."""
        if same_source and same_source["address"][:4] == series.groups:
            series.address = same_source["address"]  # Its sender already writes there.
            return same_source
        entry = self._by_address.get(series.address)
        if entry is None or self._replace:
            return entry
        field = "source" if entry["source"] and series.source else "name"
        if entry[field] not in (None, getattr(series, field)) and (series.name or entry["source"]):
            raise ConflictError(
                f"{series.address} is {quote_cell(entry[field])} here, and {quote_cell(getattr(series, field))} in the "
                "file. If they are the same sensor, pass --replace"
            )
        return entry

    def compare_points(self, all_series: list[Series], points: Points) -> None:
        """Raise at the first point whose x is stored with another y, unless it is to be replaced."""
        for series, shared, stored_y in self._find_shared_points(all_series, points):
            y = series.decode_y(shared)
            differs = y != stored_y
            self.equal_counts[series] += int((~differs).sum())
            if differs.any() and not self._replace:
                index = differs.argmax()
                texts = {code: repr(text) for text, code in series.texts.items()}
                value, stored = (
                    (texts.get(shared.y[index], y[index]), "another state") if texts else (y[index], stored_y[index])
                )
                hint = "; or, if this is another sensor, --prefix for separate names" if series.is_inferred else ""
                raise ConflictError(
                    f"{series.describe()} is {value} at {format_x(series.decode_x(shared)[index], series.dtype)} in "
                    f"{self._describe_row(shared.rows[index])}, but {self.entries[series]['address']} has {stored} "
                    f"stored there. Pass --replace to overwrite such points{hint}"
                )

    def _find_shared_points(
        self, all_series: list[Series], points: Points
    ) -> Iterator[tuple[Series, Points, NDArray[Any]]]:
        """Yield the points whose x is stored, with the stored y. One query serves many series of a dtype."""
        overlapping: dict[Dtype, dict[str, tuple[Series, Points, NDArray[Any]]]] = defaultdict(dict)
        for index, segment in points.iterate_series():
            series = all_series[index]
            if entry := self.entries.get(series):
                x = series.decode_x(points[segment])
                first_x, last_x = (
                    parse_time(end) if isinstance(end, str) else end for end in (entry["first_x"], entry["last_x"])
                )
                if x[0] <= last_x and x[-1] >= first_x:
                    overlapping[series.dtype][entry["address"]] = series, points[segment], x
        for members in overlapping.values():
            for addresses in batched(members, ADDRESSES_PER_QUERY, strict=False):
                ends = np.sort([members[address][2][end] for address in addresses for end in (0, -1)])
                for rows in self._client.raw_batches(addresses, ends[0].item(), find_exclusive_end(ends)):
                    series, own_points, x = members[rows["address"][0].as_py()]
                    indexes, stored_y = match_points(x, rows)
                    yield series, own_points[indexes], stored_y


def _reject_other_settings(series: Series, entry: Json) -> None:
    pairs = [(f"the label {name}", entry["labels"].get(name), value) for name, value in series.labels.items()]
    for setting, stored, value in [*pairs, ("the unit", entry["unit"], series.unit)]:
        if stored and value and stored != value:
            raise ConflictError(
                f"{series.describe()} has {setting} {quote_cell(stored)} at {entry['address']}, and "
                f"{quote_cell(value)} in the file. If this is another sensor, pass --by COLUMN or --prefix; "
                "if it is the same, --replace"
            )
