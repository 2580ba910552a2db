"""Peak resident memory with very many slow series."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.load.adapters import BytesAdapter
from benchmarks.load.bulk import measure_ingest
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import measure_ack_delays
from benchmarks.rows import Bound, Row, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from metric_broker.model.times import SECOND

SERIES = 100_000
STEP_SECONDS = 10


def build_memory_row(megabytes: float, note: str) -> Row:
    work = f"Peak memory, {SERIES:,} series with a point every {STEP_SECONDS} s"
    return Row(work, Unit.MEGABYTES, megabytes, must=Bound(400), note=note)


@scenario("memory", "100,000 series with a point every 10 s: half an hour of it, compressed in time")
def measure_accelerated(bench: Bench) -> Iterator[Row]:
    rounds = bench.scale_count(180)
    with bench.create_server(MetricBrokerServer) as broker:
        result = measure_ingest(BytesAdapter(broker), generate_fleet(SERIES, rounds, STEP_SECONDS * SECOND))
    yield build_memory_row(result.peak_megabytes, f"{rounds * STEP_SECONDS} s of points, compressed into {result.cost}")


@scenario("memory-real-time", "the same half hour at its true pace", by_default=False)
def measure_in_real_time(bench: Bench) -> Iterator[Row]:
    points = generate_fleet(SERIES, bench.scale_count(180), STEP_SECONDS * SECOND)
    with bench.create_server(MetricBrokerServer) as broker:
        adapter = BytesAdapter(broker)
        messages = adapter.encode_messages(points, ack_every=adapter.bulk_size)
        with ConnectionGroup([adapter.connect_publisher()]) as connections, broker.measure_cost() as cost:
            measure_ack_delays(connections, messages, SERIES / STEP_SECONDS / adapter.bulk_size)
            broker.seal()
        peak = broker.read_peak_megabytes()
        broker.check(points)
    yield build_memory_row(peak, f"in real time: {cost}")
