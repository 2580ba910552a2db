"""`POST /query/{kind}`."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

from fastapi import Query as QueryParameter
from fastapi import Request, Response
from msgspec import Meta, Struct

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.query import engine
from metric_broker.query.context import QueryContext
from metric_broker.query.requests import AggregateQuery, AtQuery, PlotQuery, Query, RawQuery, ResampleQuery, X
from metric_broker.query.result import QueryResult
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.formats import MEDIA_TYPES, Format, encode_result
from metric_broker.server.http.query_responses import stream_query
from metric_broker.server.http.routing import Routes
from metric_broker.wire.text_columns import Text

routes = Routes("/api/{domain}/metric/query", "Queries")


# The names of these structs, and of the route functions, are names in the OpenAPI document.
class SeriesAnswer(Struct):
    address: str
    dtype: str
    name: str | None
    unit: str | None
    metric: str | None
    labels: dict[str, str]
    x: list[X]
    y: Annotated[list[Any], Meta(description="`aggregate` has one list for each function instead")] = []


class QueryAnswer(Struct):
    series: list[SeriesAnswer]
    next: str | None


async def _build_response[Kind: Query](
    caller: RequestContext,
    request: Request,
    query: Kind,
    format: Format,
    execute: Callable[[QueryContext, Kind], QueryResult] = engine.execute_query,
    has_run_ends: bool = False,
) -> Response:
    def encode_response(context: QueryContext) -> Iterator[Text]:
        return encode_result(context.domain, execute(context, query), format, has_run_ends)

    # Arrow's first use imports PyArrow, which would block the event loop.
    return await stream_query(caller, request, encode_response, MEDIA_TYPES[format], try_event_loop=format != "arrow")


def _read_all_rows(context: QueryContext, query: RawQuery) -> QueryResult:
    result = engine.read_raw_page(context, query, limits.VALUES_PER_ANSWER)
    if result.fields["next"]:
        raise LimitError(
            f"format=rows has no pages, and the range has over {query.limit or limits.VALUES_PER_ANSWER:,} points: "
            "narrow the range, or use plot"
        )
    return result


def _stream_series_batches(context: QueryContext, query: RawQuery) -> QueryResult:
    """Put one series in each batch. The `export` command of 0.1.0 takes a batch's first address for all its rows."""
    result = engine.stream_raw_points(context, query)
    batches = (batch.slice_series(row, row + 1) for batch in result.batches for row in range(len(batch.addresses)))
    return result._replace(batches=batches)


@routes.add("POST", "/raw", response_type=QueryAnswer)
async def query_raw(
    caller: Authorized,
    request: Request,
    body: RawQuery,
    format: Format = "json",
    run_ends: Annotated[bool, QueryParameter(description="Run-end encode Arrow's address and name")] = False,
) -> Response:
    """Stored points. While `next` isn't null, send it as `page` for the rest. `csv` and `arrow` need no pages."""
    if format == "json":
        return await _build_response(caller, request, body, format)
    if body.page is not None:
        raise BadRequestError(f"page is not allowed with format={format}, which has no pages")
    if format == "rows":
        return await _build_response(caller, request, body, format, _read_all_rows)
    is_split = format == "arrow" and not run_ends
    return await _build_response(
        caller, request, body, format, _stream_series_batches if is_split else engine.stream_raw_points, run_ends
    )


@routes.add("POST", "/at", response_type=QueryAnswer)
async def query_at(caller: Authorized, request: Request, body: AtQuery, format: Format = "json") -> Response:
    """An estimate at each x."""
    return await _build_response(caller, request, body, format)


@routes.add("POST", "/resample", response_type=QueryAnswer)
async def query_resample(
    caller: Authorized, request: Request, body: ResampleQuery, format: Format = "json"
) -> Response:
    """Estimates at evenly spaced x, both ends included."""
    return await _build_response(caller, request, body, format)


@routes.add("POST", "/aggregate", response_type=QueryAnswer)
async def query_aggregate(
    caller: Authorized, request: Request, body: AggregateQuery, format: Format = "json"
) -> Response:
    """Functions of the points in each bucket. Buckets step from `from`; without `every` there is one."""
    return await _build_response(caller, request, body, format)


@routes.add("POST", "/plot", response_type=QueryAnswer)
async def query_plot(caller: Authorized, request: Request, body: PlotQuery, format: Format = "json") -> Response:
    """For each pixel column the first, minimum, maximum and last stored point, plus the neighbor on each side."""
    return await _build_response(caller, request, body, format)
