"""Queries on one series, against VictoriaMetrics after it has merged its files. One server is queried at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import orjson

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, LineProtocolAdapter
from benchmarks.points import START, Points, generate_random_walk
from benchmarks.query_cases import QueryFixture, measure_query_row
from benchmarks.rows import Row, Times
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer, build_selection
from benchmarks.servers.victoria import METRIC, Victoria, build_selector
from metric_broker.model.addresses import format_address
from metric_broker.model.times import SECOND

ONE_POINT_TARGETS = Times(0.5), Times(0.8)


@contextmanager
def load_series(bench: Bench, points: Points) -> Iterator[tuple[MetricBrokerServer, QueryFixture]]:
    """Fill both servers. The broker is filled last, and left unsealed."""
    address = int(points.address[0])
    with bench.create_server(Victoria) as victoria:
        LineProtocolAdapter(victoria).write(points)
        victoria.merge()
        victoria.check(points)
        with bench.create_server(MetricBrokerServer) as broker:
            settings = {"metric": METRIC, "labels": {"a": format_address(address)}}
            broker.request("PUT", f"{broker.api}/tags/{format_address(address)}", orjson.dumps(settings))
            BytesAdapter(broker).write(points)
            selection = build_selection(address), build_selector(address)
            yield broker, QueryFixture(broker, victoria, points.x[None], points.y[None], START, SECOND, *selection)


def measure_long_series(bench: Bench, length: int, has_targets: bool) -> Iterator[Row]:
    points = generate_random_walk(1, bench.scale_count(length, minimum=10_000))
    raw_count = min(400_000, len(points) - 2)
    name = f"Series of {len(points):,} points"
    with load_series(bench, points) as (broker, fixture):
        broker.check(points)
        for work, cases, targets in (
            ("means of 100 buckets", fixture.build_mean_cases(100), (Times(8), Times(10))),
            ("a chart 1000 pixels wide", fixture.build_chart_cases(1000), (Times(3.8), Times(10))),
            ("1000 resampled values", fixture.build_resample_cases(1000), (Times(3), Times(5))),
            (f"{raw_count:,} raw points as JSON", fixture.build_raw_cases(raw_count), (Times(2.7), Times(4))),
            ("one point", fixture.build_point_cases(), ONE_POINT_TARGETS),
            ("a chart 100 pixels wide", fixture.build_chart_cases(100), ()),
            ("a chart 4000 pixels wide", fixture.build_chart_cases(4000), ()),
            ("PromQL means at 1000 steps", fixture.build_promql_mean_cases(1000), ()),
        ):
            yield measure_query_row(f"{name}: {work}", cases, *(targets if has_targets else ()))


@scenario("queries", "means, a chart, a resample, raw points and one point, on one sealed series of 10M points")
def measure_10m_points(bench: Bench) -> Iterator[Row]:
    return measure_long_series(bench, 10_000_000, has_targets=True)


@scenario("queries-100m", "the same on 100M points, which needs about 8 GB of memory", by_default=False)
def measure_100m_points(bench: Bench) -> Iterator[Row]:
    return measure_long_series(bench, 100_000_000, has_targets=False)


@scenario("queries-head", "one series of 250,000 points, as written and then sealed")
def measure_short_series(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(1, bench.scale_count(250_000, minimum=10_000))
    with load_series(bench, points) as (broker, fixture):

        def measure_queries(state: str) -> list[Row]:
            name = f"Series of {len(points):,} points, {state}"
            return [
                measure_query_row(f"{name}: one point", fixture.build_point_cases(), *ONE_POINT_TARGETS),
                measure_query_row(f"{name}: means of 100 buckets", fixture.build_mean_cases(100)),
                measure_query_row(f"{name}: a chart 1000 pixels wide", fixture.build_chart_cases(1000)),
                measure_query_row(f"{name}: PromQL means at 1000 steps", fixture.build_promql_mean_cases(1000)),
            ]

        rows = measure_queries("as written")
        # The server seals on its own schedule, so the table says how much was in the head.
        note = f"{broker.count_unsealed_points():,} of {len(points):,} points unsealed"
        broker.check(points)
        yield from (replace(row, note=note) for row in rows)
        yield from measure_queries("sealed")
