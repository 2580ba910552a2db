"""Writes in shapes that nothing was tuned to, through each protocol, against VictoriaMetrics' line protocol.

`--scale 10` shows whether a cost grows faster than its work.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, JsonAdapter, LineProtocolAdapter, ProtocolAdapter, RestAdapter
from benchmarks.load.bulk import Ingest, measure_ingest
from benchmarks.points import (
    Points,
    concatenate_points,
    generate_random_walk,
    shuffle_points,
    with_irregular_times,
    with_mixed_dtypes,
    with_noise,
)
from benchmarks.rows import Row, Target, Times
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.victoria import Victoria

POINTS = 3_000_000
ADAPTERS: dict[str, tuple[Callable[[MetricBrokerServer], ProtocolAdapter], Target | None, Target | None]] = {
    "bytes": (BytesAdapter, None, None),
    "JSON": (JsonAdapter, Times(1.5), Times(2)),
    "REST": (RestAdapter, None, None),
}


@dataclass(frozen=True)
class Shape:
    description: str
    series: int = 1000
    change: Callable[[Points], Points] | None = None
    ack_every: int = 0
    overwrites: bool = False

    def measure_adapter(self, adapter: ProtocolAdapter, points: Points) -> Ingest:
        if not self.overwrites:
            return measure_ingest(adapter, points, self.ack_every)
        old = replace(points, y=(points.y + 1).round(2))
        adapter.write(old)
        adapter.server.seal()
        return measure_ingest(
            adapter,
            points,
            afterwards=concatenate_points([old, points]) if adapter.server.keeps_replaced_points else points,
        )

    def measure(self, bench: Bench) -> Iterator[Row]:
        points = generate_random_walk(self.series, bench.scale_count(POINTS // self.series))
        if self.change:
            points = self.change(points)
        with bench.create_server(Victoria) as victoria:
            peer = self.measure_adapter(LineProtocolAdapter(victoria), points)
        for name, (adapter, must, aim) in ADAPTERS.items():
            with bench.create_server(MetricBrokerServer) as broker:
                result = self.measure_adapter(adapter(broker), points)
            yield result.compare_with(peer, f"Ingest over {name}: {self.description}", must, aim)


SHAPES = {
    "usual": Shape("1000 series"),
    "mixed": Shape("mixed dtypes in one message", change=with_mixed_dtypes),
    "acked": Shape("every op acked", ack_every=1),
    "single": Shape("a single series", series=1),
    "wide": Shape("100,000 series", series=100_000),
    "shuffled": Shape("shuffled backfill", change=shuffle_points),
    "overwrites": Shape("overwrites of sealed points, where the peer keeps both", overwrites=True),
    "irregular": Shape("irregular times", change=with_irregular_times),
    "noisy": Shape("noisy floats", change=with_noise),
}
for key, shape in SHAPES.items():
    scenario(f"shape-{key}", f"bytes, JSON and REST: {shape.description}", by_default=key == "usual")(shape.measure)
