"""Bulk writes: 1000 series in messages of 1000 ops, counted until the points are sealed."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, LineProtocolAdapter
from benchmarks.load.bulk import Ingest, measure_ingest
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import measure_ack_delays
from benchmarks.points import Points, generate_random_walk, with_irregular_times, with_noise
from benchmarks.rows import Bound, Row, Times, Unit, build_latency_rows
from benchmarks.scenarios import scenario
from benchmarks.servers.influx import Influx
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.store import Store
from benchmarks.servers.victoria import Victoria

SERIES = 1000
WORK = f"{SERIES} series, 1000-op messages, sealing included"


def measure_broker_ingest(bench: Bench, points: Points) -> Ingest:
    with bench.create_server(MetricBrokerServer) as broker:
        return measure_ingest(BytesAdapter(broker), points)


def measure_peer_ingest(bench: Bench, server_type: type[Store], points: Points) -> Ingest:
    with bench.create_server(server_type) as peer:
        return measure_ingest(LineProtocolAdapter(peer), points)


@scenario(
    "ingest", "30M points of a rounded random walk, against VictoriaMetrics and InfluxDB, and the memory it takes"
)
def measure_bulk_ingest(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(SERIES, bench.scale_count(30_000))
    broker, peer = measure_broker_ingest(bench, points), measure_peer_ingest(bench, Victoria, points)
    yield broker.compare_with(peer, WORK, Times(2), Times(4))
    with bench.create_server(MetricBrokerServer) as server:
        acked = measure_ingest(BytesAdapter(server), points, ack_every=BytesAdapter.bulk_size)
    yield acked.compare_with(peer, f"{WORK}, an ack for each message", Times(3), Times(6))
    yield Row(f"{WORK}, by the clock", Unit.PER_SECOND, broker.points_per_second, peer.points_per_second, Victoria.name)
    peaks = broker.peak_megabytes, peer.peak_megabytes
    yield Row("Peak memory under that load", Unit.MEGABYTES, *peaks, Victoria.name, Bound(600), Bound(400))
    yield broker.compare_with(measure_peer_ingest(bench, Influx, points[: bench.scale_count(3000) * SERIES]), WORK)


@scenario("ingest-untidy", "10M points with noisy floats, and 10M with irregular times")
def measure_irregular_ingest(bench: Bench) -> Iterator[Row]:
    walk = generate_random_walk(SERIES, bench.scale_count(10_000))
    for shape, change in {"noisy floats": with_noise, "irregular times": with_irregular_times}.items():
        points = change(walk)
        yield measure_broker_ingest(bench, points).compare_with(
            measure_peer_ingest(bench, Victoria, points), f"{WORK}, {shape}"
        )


@scenario("ingest-latency", "the delay of acks at half of the bulk load, while sealing goes on")
def measure_latency(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(SERIES, bench.scale_count(20_000))
    half_load = measure_broker_ingest(bench, points).points_per_second / 2
    with bench.create_server(MetricBrokerServer) as broker:
        adapter = BytesAdapter(broker)
        messages = adapter.encode_messages(points, ack_every=adapter.bulk_size)
        with ConnectionGroup([adapter.connect_publisher()]) as connections:
            delays = measure_ack_delays(connections, messages, half_load / adapter.bulk_size)
        sealed = 1 - broker.count_unsealed_points() / len(points)
        broker.check(points)
    note = f"{half_load:,.0f} points/s; {sealed:.0%} of them were sealed meanwhile"
    yield from build_latency_rows("Ack of a 1000-op message at half load, while sealing", delays, note=note)
