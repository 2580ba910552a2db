"""`POST /query/expr`: a PromQL expression, with the response of the other queries."""

import math
from typing import Annotated

from fastapi import Request, Response
from msgspec import Meta, field

from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.model.times import SECOND, format_time, parse_time
from metric_broker.query.axis import Bounds
from metric_broker.query.context import QueryContext
from metric_broker.query.edges import BucketLayout
from metric_broker.query.promql.label_table import format_label_set
from metric_broker.query.promql.parser import parse_expression
from metric_broker.query.promql.queries import SeriesResult, get_current_time_ms, run_instant_query, run_range_query
from metric_broker.query.promql.range_functions import MILLISECOND, convert_to_ns
from metric_broker.query.result import QueryResult, SeriesDescription, build_computed_result
from metric_broker.server.http.context import Authorized
from metric_broker.server.http.formats import MEDIA_TYPES, Format, encode_result
from metric_broker.server.http.query_responses import stream_query
from metric_broker.server.http.routes.queries import QueryAnswer
from metric_broker.server.http.routing import Body, Routes, Time

routes = Routes("/api/{domain}/metric", "Queries")

_DEFAULT_STEP_COUNT = 250


class ExpressionQuery(Body):
    expr: Annotated[str, Meta(examples=["avg by (site) (boiler_temp)"])]
    from_: Time | None = field(default=None, name="from")
    until: Time | None = None
    every: Annotated[str, Meta(examples=["1m"])] | None = None
    timezone: Annotated[str, Meta(description="Whose calendar `every` follows, as in `aggregate`")] = "UTC"


@routes.add("POST", "/query/expr", response_type=QueryAnswer)
async def query_expression(
    caller: Authorized, request: Request, body: ExpressionQuery, format: Format = "json"
) -> Response:
    """A PromQL expression at steps from `from`, before `until`. Without `from`, its value at `until` or now."""
    return await stream_query(
        caller,
        request,
        lambda context: encode_result(context.domain, _convert_result(_evaluate_query(context, body)), format),
        MEDIA_TYPES[format],
    )


def _evaluate_query(context: QueryContext, query: ExpressionQuery) -> SeriesResult:
    node = parse_expression(query.expr)
    until = get_current_time_ms(context) * MILLISECOND if query.until is None else parse_time(query.until, "until")
    if query.from_ is not None:
        times_ms = _list_steps(parse_time(query.from_, "from"), until, query.every, query.timezone)
        return run_range_query(context, node, times_ms, until // MILLISECOND)
    if query.every is not None:
        raise BadRequestError(f"every ({query.every[:100]}) needs from; leave both out to evaluate expr once")
    return run_instant_query(context, node, until // MILLISECOND)


def _list_steps(start: int, until: int, every: str | None, timezone: str) -> Ints:
    """Return the evaluation times in milliseconds."""
    start_ms, until_ms = -(-start // MILLISECOND), -(-until // MILLISECOND)
    if start_ms >= until_ms:
        raise BadRequestError(f"from ({format_time(start)}) must be at least 1ms before until ({format_time(until)})")
    if every is None:
        every = f"{-(-(until - start) // (_DEFAULT_STEP_COUNT * SECOND))}s"
    elif not every.endswith("mo") and parse_duration(every, "every") % MILLISECOND:
        raise BadRequestError(f"every ({every}) must be a multiple of 1ms")
    layout = BucketLayout(Bounds(start_ms * MILLISECOND, until - 1, is_time=True), every, timezone)
    _check_value_count(math.ceil(layout.estimate_count()))
    return layout.build_edges()[:-1] // MILLISECOND


def _check_value_count(value_count: int) -> None:
    if value_count > limits.VALUES_PER_ANSWER:
        raise LimitError(
            f"The response would have {value_count:,} values; the limit is {limits.VALUES_PER_ANSWER:,}: "
            "widen every, narrow the range, or select fewer series"
        )


def _convert_result(result: SeriesResult) -> QueryResult:
    _check_value_count(len(result.values))
    descriptions = []
    for labels in result.labels.list_label_sets():
        name, metric = format_label_set(labels), labels.pop(METRIC_LABEL, None)
        descriptions.append(SeriesDescription(labels.get("address"), "cts_f64", name, None, metric, labels))
    x = convert_to_ns(result.times_ms)[result.time_indexes]
    return build_computed_result(descriptions, result.offsets, x, result.values)
