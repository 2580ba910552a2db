"""Stores a checked import: restores and allocates its Tags, and publishes its points."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np

from metric_broker.client import Client, PublishError
from metric_broker.client.history import publish_history, read_texts
from metric_broker.client.transport import Json, drop_none
from metric_broker.model.addresses import parse_address
from metric_broker.model.claims import Permissions
from metric_broker.model.errors import BrokerError, NotFoundError
from metric_broker.model.limits import TAGS_PER_CHANGE
from metric_broker.tabular.progress import Advance
from metric_broker.tabular.series import NO_CODE, Series
from metric_broker.tabular.spool import Points, Spool
from metric_broker.tabular.stored_series import StoredSeries

_MAX_REQUEST_CHARACTERS = 4_000_000


class SeriesWriter:
    def __init__(self, client: Client, all_series: list[Series], stored: StoredSeries) -> None:
        self._client, self._all_series, self._stored = client, all_series, stored
        self.notes: list[str] = []
        self.skipped_text_count = 0

    def write(self, members: list[Series], spool: Spool, writable: set[Series], advance: Advance) -> None:
        """`writable` are the `members` with an address on which the credential has W."""
        addressed = [series for series in members if series.address]
        others = [series for series in members if not series.address]
        self._restore_settings([series for series in addressed if series in writable])
        # Those with an address go first, or allocation would take their Tags for free ones.
        for part in filter(None, (addressed, others)):
            self._allocate([series for series in part if not series.address])
            self._publish(part, spool, advance)

    def _restore_settings(self, members: list[Series]) -> None:
        """Give each Tag the settings from the export that it lacks."""
        changes = []
        for series in members:
            entry = self._stored.entries.get(series, {})
            fields = _describe_source(series) | drop_none(series.settings)
            if (items := fields.pop("items", None)) is not None and not entry.get("discrimination"):
                fields["discrimination"] = self._restore_discrimination(fields["discrimination"], items, series)
            change = {name: value for name, value in fields.items() if not entry.get(name)}
            if series.texts and (texts := self._merge_texts(series, entry)):
                change["texts"] = texts
            if change:
                changes.append({"address": series.address, **change})
        for page in _paginate(changes):
            self._client.set_tags(page)

    def _restore_discrimination(self, name: str, items: dict[int, str], series: Series) -> str:
        """Return the name of a discrimination with these items, which it creates unless one has them."""
        expected = {str(code): text for code, text in items.items()}
        for candidate in (name, f"{name[:180]} ({series.address})"):
            try:
                if expected.items() <= self._client.discrimination(candidate)["items"].items():
                    break
            except NotFoundError:
                self._client.set_discrimination(candidate, expected)
                break
        return candidate

    def _merge_texts(self, series: Series, entry: Json) -> dict[str, str]:
        """Set `stored_codes`, and return the texts to add. A text keeps its code unless another text has it here."""
        stored = read_texts(self._client, entry)
        codes = {text: code for code, text in stored.items()}
        next_code, additions = max([*stored, *series.texts.values()]) + 1, {}
        for text, code in series.texts.items():
            if text not in codes:
                codes[text], next_code = (next_code, next_code + 1) if code in stored else (code, next_code)
                additions[str(codes[text])] = text
        series.stored_codes = {code: codes[text] for text, code in series.texts.items()} if stored else None
        return additions

    def _allocate(self, members: list[Series]) -> None:
        by_request: dict[tuple[str, str, bool], list[Series]] = defaultdict(list)
        for series in members:
            by_request[series.groups, series.dtype.name, bool(series.texts)].append(series)
        for (groups, dtype, has_texts), similar in by_request.items():
            sources = [
                _describe_source(series) | ({"texts": list(series.texts)} if has_texts else {}) for series in similar
            ]
            if not has_texts:
                addresses = [
                    address for page in _paginate(sources) for address in self._client.allocate(groups, dtype, page)
                ]
                for series, address in zip(similar, addresses, strict=True):
                    series.address = address
                continue
            results = [result for page in _paginate(sources) for result in self._client.allocate_states(groups, page)]
            for series, (series.address, codes) in zip(similar, results, strict=True):
                series.stored_codes = {code: codes.get(text, NO_CODE) for text, code in series.texts.items()}

    def _publish(self, members: list[Series], spool: Spool, advance: Advance) -> None:
        member_set = set(members)
        special = {series for series in members if _is_special(series)}
        addresses = np.array(
            [parse_address(series.address) if series in member_set else 0 for series in self._all_series], np.uint32
        )
        try:
            self._client.publish_stream(
                (addresses.take(points.series), series.decode_y(points), series.decode_x(points))
                for series, points in self._read_points(member_set - special, spool, advance)
            )
            for series, points in self._read_points(special, spool, advance):
                self._publish_special(series, points)
        except PublishError as error:
            raise BrokerError(
                f"The import stopped part-way; it is safe to run it again. {error.failures[0].cause}"
            ) from None

    def _read_points(self, members: set[Series], spool: Spool, advance: Advance) -> Iterator[tuple[Series, Points]]:
        """Yield the points of `members`. Series that decode alike come together, with the first of them."""
        routes = np.full(len(self._all_series), -1, np.int32)
        representatives: dict[object, tuple[int, Series]] = {}
        for index, series in enumerate(self._all_series):
            if series in members:
                route_key = series if _is_special(series) else (series.dtype.code, series.is_inferred)
                routes[index] = representatives.setdefault(route_key, (len(representatives), series))[0]
        series_by_route = [series for _, series in representatives.values()]
        for points in spool.iterate_batches() if members else ():
            for route, part in _split_by_route(points, routes):
                yield series_by_route[route], part
                advance(len(part))

    def _publish_special(self, series: Series, points: Points) -> None:
        x, y = series.decode_x(points), series.decode_y(points)
        if series.stored_codes is not None:
            x, y = x[y != NO_CODE], y[y != NO_CODE]
            series.point_count -= len(points) - len(x)
            self.skipped_text_count += len(points) - len(x)
        publish_history(self._client, str(series.address), x, y)


def _is_special(series: Series) -> bool:
    """Whether `series` needs calls of its own, to map its codes or to keep its server times."""
    return series.stored_codes is not None or series.dtype.x.is_server_time


def find_writable(members: Iterable[Series], permissions: Permissions) -> set[Series]:
    return {series for series in members if series.address and int(series.groups, 16) in permissions.groups["W"]}


def _describe_source(series: Series) -> Json:
    fields = {"source": series.source, "name": series.name, "metric": series.metric, "unit": series.unit}
    return drop_none(fields | {"labels": series.labels or None})


def _paginate(entries: list[Json]) -> Iterator[tuple[Json, ...]]:
    for page in batched(entries, TAGS_PER_CHANGE, strict=False):
        yield from batched(page, max(len(page) * _MAX_REQUEST_CHARACTERS // max(len(str(page)), 1), 1), strict=False)


def _split_by_route(points: Points, routes: np.ndarray) -> Iterator[tuple[int, Points]]:
    starts = points.find_series_starts()
    distinct = np.unique(routes[points.series[starts]])
    if len(distinct) > 1:
        points = points[np.argsort(routes[points.series], kind="stable")]
    bounds = (
        [0, len(points)] if len(distinct) == 1 else [*np.searchsorted(routes[points.series], distinct), len(points)]
    )
    for route, start, end in zip(distinct.tolist(), bounds, bounds[1:], strict=False):
        if route >= 0:
            yield route, points[start:end]
