"""The time from the command to a healthy server."""

import statistics
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter
from benchmarks.points import generate_random_walk
from benchmarks.rows import Bound, Row, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer

RESTARTS = 3


@scenario("startup", "the first start, which compiles the kernels; later starts; and recovery after a kill")
def measure_startup(bench: Bench) -> Iterator[Row]:
    broker = bench.create_cold_server(MetricBrokerServer)
    broker.environment["NUMBA_CACHE_DIR"] = str(broker.directory / "kernels")
    with broker:
        yield Row(
            "First start, with no compiled kernels, on one core",
            Unit.SECONDS,
            broker.start_seconds,
            must=Bound(20),
            aim=Bound(10),
        )
        seconds = []
        for _ in range(RESTARTS):
            broker.stop()
            broker.start()
            seconds.append(broker.start_seconds)
        yield Row("Start-up", Unit.SECONDS, statistics.median(seconds), must=Bound(2), aim=Bound(1.5))
        yield Row("Memory when idle", Unit.MEGABYTES, broker.read_peak_megabytes(), must=Bound(190))

        points = generate_random_walk(1000, bench.scale_count(10_000))
        BytesAdapter(broker).write(points)
        broker.kill()
        broker.start()
        note = f"{len(points):,} points, {broker.count_unsealed_points():,} of them unsealed"
        broker.check(points)
        yield Row("Start-up after kill -9 under load", Unit.SECONDS, broker.start_seconds, must=Bound(3), note=note)
