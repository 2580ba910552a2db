"""Queries for the broker and for VictoriaMetrics, each with its expected result from NumPy."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from benchmarks.points import MILLISECOND
from benchmarks.rows import Row, Target, Unit
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import RunError
from benchmarks.servers.victoria import Victoria, format_seconds
from metric_broker.model.times import SECOND, format_time

MIN_REPEATS = 9
MIN_SECONDS = 0.3
BOUNDARY_MARGIN = 10 * MILLISECOND
"""How far before an interval's end the queries evaluate, so that no point is within the peer's rounding of it."""

Values = NDArray[np.float64]


@dataclass(frozen=True)
class QueryCase:
    send: Callable[[], bytes]
    extract_values: Callable[[bytes], Any]
    """Extracts from a response what is compared with `expected`."""
    expected: Values

    def verify(self) -> None:
        values = np.array(self.extract_values(self.send()), dtype=np.float64)
        if values.shape != self.expected.shape or not np.allclose(values, self.expected, rtol=1e-8, atol=1e-8):
            raise RunError(f"a query returned {values.shape} {values}, not {self.expected.shape} {self.expected}")

    def measure_seconds(self) -> float:
        """Return the time until the last byte of the response."""
        started = time.perf_counter()
        self.send()
        return time.perf_counter() - started


def measure_query_row(
    work: str, cases: tuple[QueryCase, QueryCase], must: Target | None = None, aim: Target | None = None
) -> Row:
    """Return medians, after a verified warm-up call. The cases are interleaved, so that machine noise affects both."""
    for case in cases:
        case.verify()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + MIN_SECONDS
    while len(rounds) < MIN_REPEATS or time.perf_counter() < deadline:
        rounds.append([case.measure_seconds() for case in cases])
    broker, peer = (statistics.median(seconds) * 1000 for seconds in zip(*rounds, strict=True))
    return Row(work, Unit.MILLISECONDS, broker, peer, Victoria.name, must, aim)


@dataclass(frozen=True)
class QueryFixture:
    """Series that both servers hold. Methods return the broker's case, then the peer's."""

    broker: MetricBrokerServer
    victoria: Victoria
    x: NDArray[np.int64]
    y: Values
    """One row for each series. Point i lies at `start + i * interval`, or later by up to `interval` less 20 ms."""
    start: int
    interval: int
    selection: dict[str, Any]
    selector: str
    """Select the series in the broker's REST queries, and in PromQL on both servers."""

    def build_mean_cases(self, bucket_count: int) -> tuple[QueryCase, QueryCase]:
        step, by_bucket = self._split_into_buckets(bucket_count)
        body = self._build_range(step * bucket_count) | {"every": f"{step // SECOND}s", "functions": ["mean"]}
        broker = self._build_rest_case("aggregate", body, lambda series: series["mean"], by_bucket.mean(axis=2))
        return broker, self.build_promql_mean_cases(bucket_count)[1]

    def build_promql_mean_cases(self, bucket_count: int) -> tuple[QueryCase, QueryCase]:
        """Query the broker through its Prometheus API too."""
        step, by_bucket = self._split_into_buckets(bucket_count)
        query, means = f"avg_over_time({self.selector}[{step // SECOND}s])", by_bucket.mean(axis=2)
        broker, peer = (self._build_window_case(server, query, step, means) for server in (self.broker, self.victoria))
        return broker, peer

    def build_chart_cases(self, width: int) -> tuple[QueryCase, QueryCase]:
        """The peer returns only each column's extremes; the broker adds its first and last point, and every x."""
        step, by_column = self._split_into_buckets(width)

        def extract_extremes(series: dict[str, Any]) -> Values:
            x = np.array([text.removesuffix("Z") for text in series["x"]], dtype="datetime64[ns]").astype(np.int64)
            starts = np.searchsorted(x, self.start + np.arange(width + 1) * step)
            y = np.array(series["y"])[: starts[-1]]
            return np.stack([np.maximum.reduceat(y, starts[:-1]), np.minimum.reduceat(y, starts[:-1])])

        maxima, minima = by_column.max(axis=2), by_column.min(axis=2)
        body = self._build_range(step * width) | {"width": width}
        broker = self._build_rest_case("plot", body, extract_extremes, np.stack([maxima, minima], axis=1))
        query = f'aggr_over_time(("max_over_time", "min_over_time"), {self.selector}[{step // SECOND}s])'
        return broker, self._build_window_case(
            self.victoria, query, step, np.hstack([maxima, minima]).reshape(-1, width)
        )

    def build_resample_cases(self, count: int) -> tuple[QueryCase, QueryCase]:
        """Between two points, where the broker interpolates and the peer takes the one before."""
        stride = (self.y.shape[1] - 2) // (count - 1)
        columns = np.arange(count) * stride
        targets = self.start + (columns + 1) * self.interval - BOUNDARY_MARGIN
        body = {"from": format_time(int(targets[0])), "until": format_time(int(targets[-1])), "points": count}
        broker = self._build_rest_case(
            "resample", body, lambda series: series["y"], self._interpolate(columns, targets)
        )
        step = stride * self.interval
        return broker, _build_range_case(self.victoria, self.selector, int(targets[0]), step, self.y[:, columns])

    def build_raw_cases(self, count: int) -> tuple[QueryCase, QueryCase]:
        """Read `count` points of each series, from its middle."""
        column = (self.y.shape[1] - count) // 2
        expected, first = self.y[:, column : column + count], self.start + column * self.interval - BOUNDARY_MARGIN
        last = first + count * self.interval
        body = {"from": format_time(first), "until": format_time(last), "limit": expected.size}

        def parse_export(response: bytes) -> list[list[float]]:
            lines = sorted(map(orjson.loads, response.splitlines()), key=lambda line: line["metric"]["a"])
            return [line["values"] for line in lines]

        peer = QueryCase(lambda: self.victoria.export(self.selector, first, last), parse_export, expected)
        return self._build_rest_case("raw", body, lambda series: series["y"], expected), peer

    def build_point_cases(self) -> tuple[QueryCase, QueryCase]:
        """Estimate each series at one time in its middle. The peer answers an instant query."""
        columns = np.array([self.y.shape[1] // 2])
        targets = self.start + (columns + 1) * self.interval - BOUNDARY_MARGIN
        body = {"x": format_time(int(targets[0]))}
        broker = self._build_rest_case("at", body, lambda series: series["y"], self._interpolate(columns, targets))
        parameters = {"query": self.selector, "time": format_seconds(int(targets[0]))}
        peer = QueryCase(
            lambda: self.victoria.query_prometheus("query", parameters),
            lambda response: [result["value"][1:] for result in _parse_results(response)],
            self.y[:, columns],
        )
        return broker, peer

    def _interpolate(self, columns: NDArray[np.int64], targets: NDArray[np.int64]) -> Values:
        """Return the values at `targets`, each of which lies between its column and the next."""
        fractions = (targets - self.x[:, columns]) / (self.x[:, columns + 1] - self.x[:, columns])
        return self.y[:, columns] + (self.y[:, columns + 1] - self.y[:, columns]) * fractions

    def _split_into_buckets(self, count: int) -> tuple[int, Values]:
        """Return the duration of a bucket, and y by series, bucket and point."""
        size = self.y.shape[1] // count
        return size * self.interval, self.y[:, : size * count].reshape(-1, count, size)

    def _build_range(self, duration: int) -> dict[str, Any]:
        return {"from": format_time(self.start), "until": format_time(self.start + duration)}

    def _build_rest_case(
        self, kind: str, body: dict[str, Any], extract_series: Callable[[dict[str, Any]], Any], expected: Values
    ) -> QueryCase:
        return QueryCase(
            lambda: self.broker.query(kind, self.selection | body),
            lambda response: [extract_series(series) for series in orjson.loads(response)["series"]],
            expected,
        )

    def _build_window_case(
        self, server: MetricBrokerServer | Victoria, query: str, step: int, expected: Values
    ) -> QueryCase:
        # PromQL's windows include their end rather than their start, so they must end just before a bucket does.
        return _build_range_case(server, query, self.start + step - BOUNDARY_MARGIN, step, expected)


def _build_range_case(
    server: MetricBrokerServer | Victoria, query: str, first: int, step: int, expected: Values
) -> QueryCase:
    times = {"start": first, "end": first + (expected.shape[1] - 1) * step, "step": step}
    parameters = {"query": query} | {name: format_seconds(value) for name, value in times.items()}
    return QueryCase(
        lambda: server.query_prometheus("query_range", parameters),
        lambda response: [[value for _, value in result["values"]] for result in _parse_results(response)],
        expected,
    )


def _parse_results(response: bytes) -> list[dict[str, Any]]:
    return sorted(orjson.loads(response)["data"]["result"], key=lambda result: sorted(result["metric"].items()))
