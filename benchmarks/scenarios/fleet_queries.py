"""Queries on many series of few points each, against VictoriaMetrics after it has merged its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.labelled_fleet import LabelSets, assign_labels
from benchmarks.load import payloads
from benchmarks.load.adapters import BytesAdapter, LineProtocolAdapter
from benchmarks.load.framing import build_http_request
from benchmarks.points import START, Points
from benchmarks.query_cases import QueryFixture, measure_query_row
from benchmarks.rows import Row, Times
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.victoria import METRIC, Victoria
from metric_broker.model.addresses import format_address
from metric_broker.model.times import SECOND

STEP = 5 * SECOND
ROUNDS_PER_HOUR = 720
SELECTOR = f'{METRIC}{{site="A"}}'


class SiteAdapter(LineProtocolAdapter):
    """Adds the label `site`: "A" to the series of `selected_addresses`, and "B" to the others."""

    def __init__(self, server: Victoria, selected_addresses: list[int]) -> None:
        super().__init__(server)
        self._selected_addresses = selected_addresses

    def _encode(self, points: Points, size: int, ack_every: int) -> list[bytes]:
        is_selected = np.isin(points.address, self._selected_addresses)
        return [
            build_http_request("POST", self._path, self.server.headers, body.replace(b" y=", b",site=%b y=" % site))
            for site, rows in ((b"A", is_selected), (b"B", ~is_selected))
            if rows.any()
            for body in payloads.as_lines(points[rows], size)
        ]


def build_site_label_sets(addresses: list[int], selected_addresses: set[int]) -> LabelSets:
    """Return the metric and labels that each series has in the peer."""
    return [
        {"__name__": METRIC, "a": format_address(address), "site": "A" if address in selected_addresses else "B"}
        for address in addresses
    ]


@contextmanager
def load_fleet(
    bench: Bench,
    series_count: int,
    round_count: int,
    *,
    queried_rounds: slice = slice(0, None),
    selected_share: int = 1,
    rounds_per_seal: int | None = None,
) -> Iterator[tuple[MetricBrokerServer, Points, QueryFixture]]:
    """Fill both servers, and yield a fixture for one in `selected_share` of the series."""
    points = generate_fleet(series_count, round_count, STEP)
    addresses = points.address[:series_count].tolist()
    selected = np.sort(np.random.default_rng(4).choice(series_count, series_count // selected_share, replace=False))
    selected_addresses = [addresses[index] for index in selected]
    x, y = (column.reshape(-1, series_count)[queried_rounds, selected].T for column in (points.x, points.y))
    with bench.create_server(Victoria) as victoria:
        SiteAdapter(victoria, selected_addresses).write(points)
        victoria.merge()
        victoria.check_count(len(points))
        with bench.create_server(MetricBrokerServer) as broker:
            assign_labels(broker, addresses, build_site_label_sets(addresses, set(selected_addresses)))
            for batch in points.split(series_count * (rounds_per_seal or round_count)):
                BytesAdapter(broker).write(batch)
                if rounds_per_seal:
                    broker.seal()
            start = START + queried_rounds.start * STEP
            yield broker, points, QueryFixture(broker, victoria, x, y, start, STEP, {"select": SELECTOR}, SELECTOR)


def measure_fleet_queries(name: str, fixture: QueryFixture, targets: list[tuple[float, float]]) -> list[Row]:
    cases = {
        "means of 12 buckets": fixture.build_mean_cases(12),
        "the same as PromQL": fixture.build_promql_mean_cases(12),
        "one `at`": fixture.build_point_cases(),
        "a plot 60 pixels wide": fixture.build_chart_cases(60),
    }
    return [
        measure_query_row(f"{name}: {work}", pair, *map(Times, must_and_aim))
        for (work, pair), must_and_aim in zip(cases.items(), targets, strict=True)
    ]


@scenario("queries-fleet", "means, an estimate and a plot of 3000 series of 720 points, as written and then sealed")
def measure_all_series(bench: Bench) -> Iterator[Row]:
    series_count = bench.scale_count(3000, minimum=10)
    name, targets = f"{series_count:,} series of 720 points", [(2, 4), (2, 4), (2, 5), (1, 3)]
    with load_fleet(bench, series_count, ROUNDS_PER_HOUR) as (broker, points, fixture):
        rows = measure_fleet_queries(f"{name}, as written", fixture, targets)
        # The server seals on its own schedule, so the table says how much was in the head.
        note = f"{broker.count_unsealed_points():,} of {len(points):,} points unsealed"
        broker.check(points)
        yield from (replace(row, note=note) for row in rows)
        yield from measure_fleet_queries(f"{name}, sealed", fixture, targets)


@scenario("queries-scattered", "the same on 1000 scattered series of 100,000, of 120 points each")
def measure_scattered_series(bench: Bench) -> Iterator[Row]:
    series_count = bench.scale_count(100_000, minimum=1000)
    with load_fleet(bench, series_count, 120, selected_share=100) as (broker, points, fixture):
        broker.check(points, compared_series=2)
        name = f"{series_count // 100:,} scattered series of {series_count:,}, of 120 points"
        yield from measure_fleet_queries(name, fixture, [(1, 2)] * 4)


@scenario("queries-aged", "the same on the second of 7 hours of 3000 series, sealed every 5 minutes and compacted")
def measure_aged_store(bench: Bench) -> Iterator[Row]:
    series_count, second_hour = bench.scale_count(3000, minimum=10), slice(ROUNDS_PER_HOUR, 2 * ROUNDS_PER_HOUR)
    loaded = load_fleet(bench, series_count, 7 * ROUNDS_PER_HOUR, queried_rounds=second_hour, rounds_per_seal=60)
    with loaded as (broker, points, fixture):
        broker.check(points, compared_series=2)
        yield from measure_fleet_queries(
            f"An old hour of {series_count:,} series, after 84 seals", fixture, [(1, 2)] * 4
        )
