"""Writes over HTTP into the broker and into VictoriaMetrics, counted until the points are sealed."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.load.adapters import LineProtocolAdapter, RestAdapter
from benchmarks.load.bulk import measure_ingest
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import run_closed_loop
from benchmarks.points import Points, generate_random_walk
from benchmarks.rows import Row, Times
from benchmarks.scenarios import scenario
from benchmarks.scenarios.ingest import SERIES, measure_peer_ingest
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.store import Store
from benchmarks.servers.victoria import Victoria
from metric_broker.model.addresses import Ranges, get_group

FLEET_SERIES = 100_000


class OrderedStartAdapter(LineProtocolAdapter):
    """Sends the first round over one connection.

    Tags are allocated in the order in which sources first arrive, so each series then gets the address that it names.
    """

    def __init__(self, server: Store, points: Points) -> None:
        addresses = points.list_addresses()
        super().__init__(server, Ranges(((get_group(addresses[0]), get_group(addresses[-1])),)).to_text())
        self._first_round_size = -(-len(addresses) // self.bulk_size)

    def send_all(self, messages: list[bytes]) -> None:
        with ConnectionGroup([self.connect_publisher()]) as connections:
            run_closed_loop(connections, messages[: self._first_round_size])
        super().send_all(messages[self._first_round_size :])


def compare_line_protocol(bench: Bench, points: Points, description: str) -> Row:
    with bench.create_server(MetricBrokerServer) as server:
        broker = measure_ingest(OrderedStartAdapter(server, points), points)
    work = f"Line protocol: {description}, {LineProtocolAdapter.bulk_size:,}-line bodies, sealing included"
    return broker.compare_with(measure_peer_ingest(bench, Victoria, points), work, Times(1), Times(2))


@scenario("line-protocol", "10M points of 1000 series as line protocol, against VictoriaMetrics")
def measure_line_protocol(bench: Bench) -> Iterator[Row]:
    yield compare_line_protocol(bench, generate_random_walk(SERIES, bench.scale_count(10_000)), f"{SERIES} series")


@scenario("line-protocol-fleet", "10M points of 100,000 new series as line protocol, against VictoriaMetrics")
def measure_fleet(bench: Bench) -> Iterator[Row]:
    series_count = bench.scale_count(FLEET_SERIES)
    points = generate_fleet(series_count, 100)
    yield compare_line_protocol(bench, points, f"{series_count:,} series and their creation")


@scenario("post-data", "5M points through POST /data, against line protocol into VictoriaMetrics")
def measure_post_data(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(SERIES, bench.scale_count(5000))
    with bench.create_server(MetricBrokerServer) as server:
        broker = measure_ingest(RestAdapter(server), points)
    work = f"POST /data: {SERIES} series, 1000 measurements a request, sealing included"
    yield broker.compare_with(measure_peer_ingest(bench, Victoria, points), work, Times(1), Times(1.5))
