"""Executes a query for a principal, and returns its result as columns. It knows nothing of HTTP or of formats."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import format_address
from metric_broker.model.dtypes import DISCRETE, get_y_kind
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.model.numbers import MAX, encode_float_x
from metric_broker.query.axis import Bounds, X, parse_distance, parse_xs
from metric_broker.query.context import QueryContext
from metric_broker.query.edges import BucketLayout, generate_spaced_xs
from metric_broker.query.operators import raw
from metric_broker.query.operators.aggregation import CURVE_FUNCTIONS, compute_aggregates, validate_functions
from metric_broker.query.operators.buckets import CapacityExceededError, read_plot_points
from metric_broker.query.operators.interpolation import METHODS, InterpolationOptions, estimate_values
from metric_broker.query.requests import AggregateQuery, AtQuery, CurveQuery, PlotQuery, Query, RawQuery, ResampleQuery
from metric_broker.query.result import Column, DurationColumn, QueryResult, ResultBatch
from metric_broker.query.selection import SeriesSelection, charge_for_series, resolve_selection, select_addresses

DEFAULT_PAGE_SIZE = 100_000

_VALUE_COST = 8
_PARSED_ITEM_COST = 128
_FUNCTION_COST = 2048
"""What a value of the result, an x or a range to parse, and an aggregate count against a `QueryContext.budget`."""


class ConcurrentDeletionError(Exception):
    """A purge or sweep was in progress during a snapshot. Wait for it to finish, and retry."""


def execute_query(context: QueryContext, query: Query) -> QueryResult:
    """Return the result of any kind of query; for `raw`, one page.

    Raises:
        BadRequestError: a field is invalid.
        ForbiddenError: a selected Group lacks the S flag.
        LimitError: the result would be too large, or the deadline has passed.
        CorruptionError: a point that the result depends on is corrupt.
    """
    match query:
        case RawQuery():
            return read_raw_page(context, query, DEFAULT_PAGE_SIZE)
        case AtQuery():
            return _execute_at(context, query)
        case ResampleQuery():
            return _execute_resample(context, query)
        case AggregateQuery():
            return _execute_aggregate(context, query)
        case _:
            assert isinstance(query, PlotQuery)
            return _execute_plot(context, query)


def read_raw_page(context: QueryContext, query: RawQuery, default_limit: int) -> QueryResult:
    bounds, limit = Bounds.parse(query.from_, query.until), query.limit or default_limit
    addresses = _select_series(context, query, bounds.is_time)
    if limit > limits.VALUES_PER_ANSWER:
        raise LimitError(
            f"limit ({limit:,}) must be at most {limits.VALUES_PER_ANSWER:,}: use pages, format=csv or format=arrow"
        )
    batches, next_token = raw.read_page(
        context, addresses, bounds, descending=query.order == "desc", limit=limit, token=query.page
    )
    return QueryResult(batches, addresses, is_time=bounds.is_time is not False, fields={"next": next_token})


def stream_raw_points(context: QueryContext, query: RawQuery) -> QueryResult:
    """Return all points of the range, without pages. They are read while the result's batches are iterated."""
    bounds = Bounds.parse(query.from_, query.until)
    addresses = _select_series(context, query, bounds.is_time)
    batches = raw.stream_points(context, addresses, bounds, descending=query.order == "desc", limit=query.limit)
    return QueryResult(batches, addresses, is_time=bounds.is_time is not False)


def read_snapshot(context: QueryContext, selection: SeriesSelection) -> QueryResult:
    """Return each selected series' latest point, and the `seq` at which they were the latest.

    Raises:
        ConcurrentDeletionError: the points may include some that a deletion before that `seq` removes.
    """
    domain_store, series = context.domain_store, resolve_selection(context, selection)
    charge_for_series(context, series)
    deletion_count = domain_store.deletion_count
    latest = domain_store.reader.read_latest(series)
    if domain_store.get_pending_deletions() or domain_store.deletion_count != deletion_count:
        raise ConcurrentDeletionError
    batch = raw.build_point_batch(latest.addresses, np.arange(len(latest.addresses) + 1), latest.x, latest.y)
    return QueryResult([batch], latest.addresses, fields={"seq": str(latest.seq)})


def _execute_at(context: QueryContext, query: AtQuery) -> QueryResult:
    xs = query.x if isinstance(query.x, list) else [query.x]
    is_time = isinstance(xs[0], str)
    addresses = _select_series(context, query, is_time)
    _reserve_values(context, len(xs), len(addresses), "give fewer x")
    context.charge(len(xs) * _PARSED_ITEM_COST)
    return _estimate(context, query, addresses, parse_xs(xs, "x")[0], is_time)


def _execute_resample(context: QueryContext, query: ResampleQuery) -> QueryResult:
    bounds = Bounds.parse(query.from_, query.until)
    addresses = _select_series(context, query, bounds.is_time)
    _reserve_values(context, query.points, len(addresses), "request fewer points")
    return _estimate(context, query, addresses, generate_spaced_xs(bounds, query.points - 1), bool(bounds.is_time))


def _estimate(context: QueryContext, query: CurveQuery, addresses: Ints, targets: Ints, is_time: bool) -> QueryResult:
    options = _resolve_interpolation(context, query, addresses, is_time)
    columns = {"y": estimate_values(context, addresses, targets, options).column}
    batch = ResultBatch.from_shared_x(addresses, targets, columns)
    return QueryResult([batch], addresses, is_time=is_time, is_estimate=True)


def _execute_aggregate(context: QueryContext, query: AggregateQuery) -> QueryResult:
    context.charge(len(query.functions) * _FUNCTION_COST)
    bounds, functions = Bounds.parse(query.from_, query.until), list(dict.fromkeys(query.functions))
    validate_functions(functions)
    is_time, hint = bool(bounds.is_time), "widen every, narrow the range, request fewer functions"
    addresses = _select_series(context, query, is_time)
    layout = BucketLayout(bounds, query.every, query.timezone)
    if (bucket_count := layout.estimate_count()) > limits.VALUES_PER_ANSWER:
        raise LimitError(
            f"every ({query.every}) makes over {limits.VALUES_PER_ANSWER:,} buckets: widen it, or narrow the range"
        )
    context.charge(bucket_count * _VALUE_COST * (1 if query.timezone == "UTC" else 8))
    edges = layout.build_edges()
    _reserve_values(context, (len(edges) - 1) * len(functions), len(addresses), hint)
    uses_settings = not set(functions).isdisjoint(CURVE_FUNCTIONS)
    options = _resolve_interpolation(context, query, addresses, is_time, uses_settings=uses_settings)
    columns = compute_aggregates(context, addresses, edges, functions, options)
    if _count_values(columns) > limits.VALUES_PER_ANSWER:
        raise _build_size_error(hint)
    return QueryResult([ResultBatch.from_shared_x(addresses, edges[:-1], columns)], addresses, functions, is_time)


def _execute_plot(context: QueryContext, query: PlotQuery) -> QueryResult:
    bounds = Bounds.parse(query.from_, query.until)
    addresses = _select_series(context, query, bounds.is_time)
    if query.width > limits.PLOT_WIDTH:
        raise LimitError(f"width ({query.width:,}) must be at most {limits.PLOT_WIDTH:,}")
    context.charge(query.width)
    try:
        offsets, x, y = read_plot_points(context, addresses, generate_spaced_xs(bounds, query.width, round_up=True))
    except CapacityExceededError:
        raise _build_size_error("lower width") from None
    return QueryResult([raw.build_point_batch(addresses, offsets, x, y)], addresses, is_time=bool(bounds.is_time))


def _select_series(context: QueryContext, query: Query, is_time: bool | None) -> Ints:
    if query.groups is None and query.addresses is None and query.select is None:
        raise BadRequestError("The query selects no series: give `groups`, `addresses` or `select`")
    context.charge((len(query.groups or ()) + len(query.tags or ())) * _PARSED_ITEM_COST + len(query.addresses or ()))
    selection = SeriesSelection.from_json(query.groups, query.tags, query.addresses, query.select)
    return select_addresses(context, selection, is_time)


def _resolve_interpolation(
    context: QueryContext, query: CurveQuery, addresses: Ints, is_time: bool, *, uses_settings: bool = True
) -> InterpolationOptions:
    """Return each series' `interpolation` and `max_gap`: the query's, else the Tag's, else the default."""
    is_discrete = get_y_kind(addresses) == DISCRETE
    if query.interpolation in ("linear", "spline") and is_discrete.any():
        raise BadRequestError(
            f'interpolation "{query.interpolation}" is invalid for the discrete Tag '
            f'{format_address(addresses.item(is_discrete.argmax()))}: use "previous", "next" or "nearest"'
        )

    def find_distinct(field: Literal["interpolation", "max_gap"]) -> tuple[list[Any], Ints]:
        """Return the distinct values, and each series' index among them."""
        if (value := getattr(query, field)) is None and uses_settings:
            if len(addresses) != 1:
                return context.domain.tags.get_distinct(field, addresses)
            value = getattr(context.domain.get_tag(addresses.item()), field)
        return [value], np.zeros(len(addresses), np.int64)

    names, indexes = find_distinct("interpolation")
    methods = [METHODS[name or default] for name in names for default in ("linear", "previous")]
    gaps, gap_indexes = find_distinct("max_gap")
    max_gaps = np.array([_encode_max_gap(gap, is_time) for gap in gaps], np.int64)
    return InterpolationOptions(np.array(methods, np.int64)[2 * indexes + is_discrete], max_gaps[gap_indexes], is_time)


def _encode_max_gap(value: X | None, is_time: bool) -> int:
    if value is None:
        return MAX
    distance = parse_distance(value, "max_gap", is_time)
    return int(distance) if is_time else encode_float_x([distance]).item(0)


def _reserve_values(context: QueryContext, values_per_series: int, series_count: int, hint: str) -> None:
    if (value_count := values_per_series * max(series_count, 1)) > limits.VALUES_PER_ANSWER:
        raise LimitError(
            f"The result would have {value_count:,} values ({values_per_series:,} for each of {series_count:,} "
            f"series), and the limit is {limits.VALUES_PER_ANSWER:,}: {hint}, or select fewer series"
        )
    context.charge(value_count * _VALUE_COST)


def _count_values(columns: Mapping[str, Column]) -> int:
    """Each state in `durations` is a value."""
    return sum(
        int(np.maximum(np.diff(column.offsets), 1).sum())
        if isinstance(column, DurationColumn)
        else len(column if isinstance(column, np.ndarray) else column.y)
        for column in columns.values()
    )


def _build_size_error(hint: str) -> LimitError:
    return LimitError(f"The result has over {limits.VALUES_PER_ANSWER:,} values: {hint}, or select fewer series")
