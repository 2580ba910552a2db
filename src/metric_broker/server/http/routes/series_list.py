"""Lists and searches the series that have points."""

from typing import Annotated

import numpy as np
from fastapi import Query, Request
from msgspec import Struct

from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import Selection, format_address, parse_address
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import LimitError
from metric_broker.query.axis import format_x
from metric_broker.query.context import QueryContext
from metric_broker.query.requests import X
from metric_broker.query.selection import SeriesSelection, resolve_selection
from metric_broker.server.http.context import Authorized
from metric_broker.server.http.query_responses import run_query
from metric_broker.server.http.routes.series import Addresses, Groups, Select, Tags
from metric_broker.server.http.routes.tags import TagInfo, list_tag_fields
from metric_broker.server.http.routing import Routes
from metric_broker.store.batch import SeriesStats
from metric_broker.store.metadata.search import match_name, match_words

routes = Routes("/api/{domain}/metric", "Series")

_SERIES_PER_SCAN = 10_000


class SeriesInfo(TagInfo):
    count: int
    first_x: X
    last_x: X


class SeriesList(Struct):
    series: list[SeriesInfo]
    next: str | None


def _scan_series(
    context: QueryContext, series: Selection | Ints, start_address: int, max_count: int, name: str, words: list[str]
) -> SeriesStats:
    """Return the first `max_count` series from `start_address` on that match `name` and `words`."""
    parts, match_count, scan_size = [], 0, _SERIES_PER_SCAN if name or words else max_count
    while True:
        context.check_cancelled()
        matches = scanned = context.domain_store.reader.list_series(series, start_address, scan_size)
        if name:
            matches = matches[match_name(context.domain, matches["address"], name)]
        if words:
            matches = matches[match_words(context.domain, matches["address"], words)]
        parts.append(matches)
        match_count += len(matches)
        if match_count >= max_count or len(scanned) < scan_size:
            return np.concatenate(parts)[:max_count]
        start_address = int(scanned["address"][-1]) + 1


def _describe_series(context: QueryContext, stats: SeriesStats) -> list[SeriesInfo]:
    addresses = stats["address"].copy()
    columns = addresses, context.domain_store.reader.count_points(addresses), stats["first_x"], stats["last_x"]
    rows = zip(list_tag_fields(context.domain, addresses), *(column.tolist() for column in columns), strict=True)
    return [
        SeriesInfo(*fields, count, format_x(first_x, x_type), format_x(last_x, x_type))  # type: ignore[call-arg]
        for fields, address, count, first_x, last_x in rows
        for x_type in [get_dtype(address).x]
    ]


@routes.add("GET", "/series")
async def list_series(
    caller: Authorized,
    request: Request,
    groups: Groups = None,
    tags: Tags = None,
    addresses: Addresses = None,
    select: Select = None,
    name: Annotated[str | None, Query(description="A part of the name, in any letter case")] = None,
    search: Annotated[
        str | None, Query(description="Words that must all be in the name, metric, labels, address or Group's name")
    ] = None,
    limit: Annotated[int, Query(ge=1, le=limits.ENTRIES_PER_PAGE)] = 10_000,
    page: str | None = None,
) -> SeriesList:
    """The series that have points, in address order."""
    selection = SeriesSelection.from_text(groups, tags, addresses, select)
    start_address, words = 0 if page is None else parse_address(page, "page"), (search or "").split()
    if len(words) > limits.SEARCH_WORDS:
        raise LimitError(f"search has {len(words)} words, and the max is {limits.SEARCH_WORDS}")

    def read_page(context: QueryContext) -> SeriesList:
        series = resolve_selection(context, selection)
        stats = _scan_series(context, series, start_address, limit + 1, name or "", words)
        next_page = format_address(int(stats["address"][limit])) if len(stats) > limit else None
        return SeriesList(_describe_series(context, stats[:limit]), next_page)

    return await run_query(caller, request, read_page)
