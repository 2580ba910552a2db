"""Everyday PromQL on a fleet. Both servers get the same text, and each result is checked against NumPy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import orjson

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.labelled_fleet import build_label_sets, write_to_broker, write_to_victoria
from benchmarks.points import START, Points, make_series_addresses
from benchmarks.query_cases import BOUNDARY_MARGIN, QueryCase, Values, measure_query_row
from benchmarks.rows import Row, Times
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.victoria import Victoria, format_seconds
from metric_broker.model.times import MINUTE, SECOND

SITE_COUNT = 10
SECOND_METRIC_GROUP = 0x1000


def generate_meters(series_count: int, round_count: int, interval: int) -> Points:
    """Return counters, which rise by the steps of the fleet's random walks."""
    points = generate_fleet(series_count, round_count, interval)
    y = points.y.reshape(round_count, series_count)
    rises = np.abs(np.diff(y, axis=0, prepend=y[:1]))
    return replace(points, y=(y[0] + 1000 + rises.cumsum(axis=0)).round(3).ravel())


def extract_matrix(response: bytes) -> list[list[str]]:
    results = sorted(orjson.loads(response)["data"]["result"], key=lambda result: sorted(result["metric"].items()))
    return [[value for _, value in result.get("values") or [result["value"]]] for result in results]


def extract_top_values(response: bytes) -> Values:
    """Return each step's values in ascending order, whichever series they belong to."""
    values_by_time: dict[float, list[float]] = {}
    for result in orjson.loads(response)["data"]["result"]:
        for time, value in result.get("values") or [result["value"]]:
            values_by_time.setdefault(time, []).append(float(value))
    return np.array([sorted(values) for _, values in sorted(values_by_time.items())]).T


def build_case(
    server: MetricBrokerServer | Victoria, query: str, times: range, expected: Values, extract: Callable[[bytes], Any]
) -> QueryCase:
    bounds = {"start": times[0], "end": times[-1], "step": times.step} if len(times) > 1 else {"time": times[0]}
    parameters = {"query": query} | {name: format_seconds(value) for name, value in bounds.items()}
    route = "query_range" if len(times) > 1 else "query"
    return QueryCase(partial(server.query_prometheus, route, parameters), extract, expected)


def measure_queries(bench: Bench, series_count: int, interval: int, window_count: int) -> Iterator[Row]:
    """The queries cover `window_count` windows of 5 minutes. One round before them gives the peer's `rate` a start."""
    window_rounds = 5 * MINUTE // interval
    round_count = window_count * window_rounds + 1
    energy, target = (
        generate_meters(series_count, round_count, interval),
        generate_fleet(series_count, round_count, interval),
    )
    target = replace(target, address=np.tile(make_series_addresses(series_count, SECOND_METRIC_GROUP), round_count))
    x, y, target_y = (column.reshape(round_count, series_count).T for column in (energy.x, energy.y, target.y))
    lasts = np.arange(1, window_count + 1) * window_rounds
    end = START + round_count * interval - BOUNDARY_MARGIN
    times = range(end - (window_count - 1) * 5 * MINUTE, end + 1, 5 * MINUTE)

    def compute_summed_rates(firsts: Any) -> Values:
        rates = (y[:, lasts] - y[:, firsts]) / (x[:, lasts] - x[:, firsts]) * SECOND
        return np.array([rates[site::SITE_COUNT].sum(axis=0) for site in range(SITE_COUNT)])

    quantiles = np.quantile(y[:, 1:].reshape(series_count, window_count, -1), 0.9, axis=2)
    mean_step = (round_count - 1) // 12 * interval
    means = y[:, 1:].reshape(series_count, 12, -1).mean(axis=2)
    # The peer's `rate` starts at the point before the window, and Prometheus's at the first in it.
    queries: list[tuple[str, range, Values, Values | None]] = [
        (
            "sum by (site) (rate(energy[5m]))",
            times,
            compute_summed_rates(lasts - window_rounds + 1),
            compute_summed_rates(lasts - window_rounds),
        ),
        ("quantile_over_time(0.9, energy[5m])", times, quantiles, None),
        ("energy - target", times, y[:, lasts] - target_y[:, lasts], None),
        ("topk(10, energy)", times, np.sort(y[:, lasts], axis=0)[-10:], None),
        (
            f"avg_over_time(energy[{mean_step // SECOND}s])",
            range(end - 11 * mean_step, end + 1, mean_step),
            means,
            None,
        ),
    ]
    with bench.create_server(Victoria) as victoria, bench.create_server(MetricBrokerServer) as broker:
        for metric, points in {"energy": energy, "target": target}.items():
            label_sets = build_label_sets(metric, series_count, SITE_COUNT)
            write_to_victoria(victoria, points, label_sets)
            write_to_broker(broker, points, label_sets)
        victoria.merge()
        broker.seal()
        for query, query_times, expected, peer_expected in queries:
            extract = extract_top_values if query.startswith("topk") else extract_matrix
            cases = (
                build_case(broker, query, query_times, expected, extract),
                build_case(victoria, query, query_times, expected if peer_expected is None else peer_expected, extract),
            )
            steps = f"{len(query_times)} steps" if len(query_times) > 1 else "instant"
            yield measure_query_row(f"{series_count:,} series: `{query}`, {steps}", cases, Times(2), Times(4))


@scenario("promql", "rate, quantile, a difference, topk and means over an hour of two metrics of 3000 series")
def measure_small_fleet(bench: Bench) -> Iterator[Row]:
    yield from measure_queries(bench, bench.scale_count(3000, minimum=20), 5 * SECOND, window_count=12)


@scenario("promql-large", "the same over five minutes of two metrics of 100,000 series")
def measure_large_fleet(bench: Bench) -> Iterator[Row]:
    yield from measure_queries(bench, bench.scale_count(100_000, minimum=20), 5 * SECOND, window_count=1)
