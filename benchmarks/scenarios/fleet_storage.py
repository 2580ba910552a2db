"""Writing and storing a fleet: many independent series of few points each."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.load.adapters import BytesAdapter, LineProtocolAdapter
from benchmarks.load.bulk import Ingest, measure_ingest
from benchmarks.points import Points
from benchmarks.rows import Bound, Row, Times, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import measure_directory_bytes, wait_until
from benchmarks.servers.victoria import Victoria


def finish_maintenance(broker: MetricBrokerServer) -> None:
    """Seal everything, and wait until compaction has ended."""
    broker.seal()
    wait_until(lambda: broker.read_metric(r"\w*maintenance_jobs") == 0, "compaction to end")


def measure_compacted_ingest(broker: MetricBrokerServer, points: Points) -> Ingest:
    adapter = BytesAdapter(broker)
    messages = adapter.encode_messages(points)
    with broker.measure_cost() as cost:
        adapter.send_all(messages)
        finish_maintenance(broker)
    return Ingest(broker.name, len(points), cost, broker.read_peak_megabytes())


@scenario("ingest-fleet", "100,000 series of 240 points over bytes, compaction included, and the memory it takes")
def measure_fleet_ingest(bench: Bench) -> Iterator[Row]:
    series_count = bench.scale_count(100_000, minimum=1000)
    points = generate_fleet(series_count, 240)
    with bench.create_server(MetricBrokerServer) as broker:
        result = measure_compacted_ingest(broker, points)
        broker.check(points, compared_series=2)
    with bench.create_server(Victoria) as victoria:
        peer = measure_ingest(LineProtocolAdapter(victoria), points)
    work = f"{series_count:,} series over bytes, sealing and compaction included"
    yield result.compare_with(peer, work, Times(2), Times(4))
    peaks = result.peak_megabytes, peer.peak_megabytes
    yield Row(f"Peak memory, {series_count:,} series", Unit.MEGABYTES, *peaks, Victoria.name, must=Bound(400))


def measure_size_row(bench: Bench, series_count: int, round_count: int) -> Row:
    """Neither server is told to merge anything. Each is stopped cleanly, and then has all its points on disk."""
    points = generate_fleet(series_count, round_count)
    with bench.create_server(MetricBrokerServer, "--replay-mb", "0") as broker:
        measure_compacted_ingest(broker, points)
        broker.check(points, compared_series=2)
        broker.stop()
        # The ballast is a fixed reserve of disk space, not data.
        (broker.data / "ballast").unlink(missing_ok=True)
        size = measure_directory_bytes(broker.data)
    with bench.create_server(Victoria) as victoria:
        LineProtocolAdapter(victoria).write(points)
        victoria.check(points, compared_series=2)
        victoria.stop()
        peer_size = measure_directory_bytes(victoria.data) - measure_directory_bytes(victoria.data / "cache")
        peer_samples = measure_directory_bytes(victoria.data / "data")
    work = f"Bytes per point, {series_count:,} series of {round_count} points, with no `compact` and no replay window"
    note = f"the peer's samples alone take {peer_samples / len(points):.2f} B; its index has one label a series"
    return Row(work, Unit.BYTES, size / len(points), peer_size / len(points), Victoria.name, Times(1), note=note)


@scenario("size-fleet", "bytes per point of a fleet as the server leaves it, against VictoriaMetrics")
def measure_fleet_size(bench: Bench) -> Iterator[Row]:
    yield measure_size_row(bench, bench.scale_count(100_000, minimum=1000), 100)
    yield measure_size_row(bench, bench.scale_count(3000, minimum=30), 2880)
