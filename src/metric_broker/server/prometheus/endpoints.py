"""The responses of the Prometheus API's query and metadata endpoints. They run in the executor's threads."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import orjson
from starlette.datastructures import QueryParams

from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.query.context import QueryContext
from metric_broker.query.promql import syntax
from metric_broker.query.promql.budget import SampleBudget
from metric_broker.query.promql.label_table import LabelTable
from metric_broker.query.promql.lexer import MAX_TIME_MS
from metric_broker.query.promql.parser import parse_expression, parse_selector
from metric_broker.query.promql.queries import SeriesResult, get_current_time_ms, run_instant_query, run_range_query
from metric_broker.query.promql.range_functions import MILLISECOND
from metric_broker.query.promql.source import SelectedSeries, SeriesSource
from metric_broker.server.prometheus.encoding import encode_series
from metric_broker.server.prometheus.parameters import parse_limit, parse_steps_ms, parse_time_ms
from metric_broker.store.metadata.label_view import GENERIC_METRIC, Matcher

type Parts = Iterable[bytes | memoryview]

_ESCAPED_CHARACTER = re.compile(r"__|_([0-9a-fA-F]{1,5}|10[0-9a-fA-F]{4})_")
_HAS_METRIC = Matcher(METRIC_LABEL, "", is_negated=True)


def encode_success(data: Any, *, is_truncated: bool = False) -> Parts:
    return _wrap_data([orjson.dumps(data)], is_truncated)


def _wrap_data(parts: Parts, is_truncated: bool) -> Iterator[bytes | memoryview]:
    yield b'{"status":"success","data":'
    yield from parts
    yield b',"warnings":["results truncated due to limit"]}' if is_truncated else b"}"


def query_instant(context: QueryContext, parameters: QueryParams) -> Parts:
    node, limit = parse_expression(parameters.get("query", "")), parse_limit(parameters)
    time_ms = parse_time_ms(parameters, "time", get_current_time_ms(context))
    if isinstance(node, syntax.String):
        return encode_success({"resultType": "string", "result": [time_ms / 1000, node.value]})
    return _encode_result(run_instant_query(context, node, time_ms), limit)


def query_range(context: QueryContext, parameters: QueryParams) -> Parts:
    node, limit = parse_expression(parameters.get("query", "")), parse_limit(parameters)
    result = run_range_query(context, node, parse_steps_ms(parameters), parse_time_ms(parameters, "end"))
    return _encode_result(result, limit)


def _encode_result(result: SeriesResult, limit: int) -> Parts:
    if is_truncated := result.labels.row_count > limit:
        result = result.take_series(np.arange(limit))
    opening, closing = (b"", b"}") if result.result_type == "scalar" else (b"[", b"]}")
    header = b'{"resultType":"%b","result":%b' % (result.result_type.encode(), opening)
    return _wrap_data(chain([header], encode_series(*result), [closing]), is_truncated)


def list_series(context: QueryContext, parameters: QueryParams) -> Parts:
    if not parameters.getlist("match[]"):
        raise BadRequestError("match[] is missing: give at least one selector, such as metric")
    limit, source = parse_limit(parameters), SeriesSource(context)
    tables, row_count = [], 0
    for matchers in _parse_selectors(parameters):
        tables.append(_select_labels(source, matchers, parameters))
        SampleBudget(context.check_cancelled).check_held(row_count := row_count + tables[-1].row_count)
    labels = LabelTable.concatenate(tables)
    rows = np.sort(labels.group_rows().first_rows) if len(tables) > 1 else np.arange(labels.row_count)
    labels = labels.take(rows[:limit])
    no_samples = np.zeros(labels.row_count + 1, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)
    return _wrap_data(chain([b"["], encode_series("labels", labels, *no_samples), [b"]"]), len(rows) > limit)


def list_label_names(context: QueryContext, parameters: QueryParams) -> Parts:
    tables = _select_views(context, parameters)
    return _encode_strings(
        {name for table in tables for name in table.names if table.get_column(name).any()}, parameters
    )


def list_label_values(context: QueryContext, parameters: QueryParams) -> Parts:
    name = _unescape_label_name(parameters["name"])
    values = {value for table in _select_views(context, parameters) for value in table.factorize_column(name)[0]}
    return _encode_strings(values - {""}, parameters)


def _encode_strings(strings: set[str], parameters: QueryParams) -> Parts:
    limit = parse_limit(parameters)
    return encode_success(sorted(strings)[:limit], is_truncated=len(strings) > limit)


def _unescape_label_name(name: str) -> str:
    """In a path, clients write a name such as `flow °C` as `U__flow_20__b0_C`."""
    if not name.startswith("U__"):
        return name
    return _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)) if match[1] else "_", name[3:])


def _parse_selectors(parameters: QueryParams) -> list[tuple[Matcher, ...]]:
    if len(texts := parameters.getlist("match[]")) > limits.PROMQL_SELECTORS:
        raise LimitError(f"match[] is given {len(texts)} times; the limit is {limits.PROMQL_SELECTORS}")
    return [tuple(parse_selector(text, "match[]")) for text in texts]


def _select_views(context: QueryContext, parameters: QueryParams) -> Iterator[LabelTable]:
    """A selector that names no metric lists its series both as `metric` and under their own metric names."""
    source = SeriesSource(context)
    for matchers in _parse_selectors(parameters) or [()]:
        if any(matcher.label == METRIC_LABEL for matcher in matchers):
            yield _select_labels(source, matchers, parameters)
        else:
            selected = source.select_series((*matchers, Matcher(METRIC_LABEL, GENERIC_METRIC)))
            rows = _find_rows_in_range(context, selected, parameters)
            yield selected.labels.take(rows)
            yield SelectedSeries(source.dictionary, selected.addresses, [_HAS_METRIC]).labels.take(rows)


def _select_labels(source: SeriesSource, matchers: tuple[Matcher, ...], parameters: QueryParams) -> LabelTable:
    selected = source.select_series(matchers)
    return selected.labels.take(_find_rows_in_range(source.context, selected, parameters))


def _find_rows_in_range(context: QueryContext, selected: SelectedSeries, parameters: QueryParams) -> Ints:
    """Return the series whose time from first point to last overlaps `start` to `end`."""
    start_ms, end_ms = parse_time_ms(parameters, "start", -MAX_TIME_MS), parse_time_ms(parameters, "end", MAX_TIME_MS)
    stats = context.domain_store.reader.list_series(selected.addresses)
    overlaps = (stats["last_x"] // MILLISECOND >= start_ms) & (stats["first_x"] // MILLISECOND <= end_ms)
    return np.isin(selected.addresses, stats["address"][overlaps]).nonzero()[0]
