"""Storing many points as fast as a server takes them."""

from dataclasses import dataclass

from benchmarks.load.adapters import ProtocolAdapter
from benchmarks.points import Points
from benchmarks.rows import Row, Target, Unit
from benchmarks.servers.process import Cost


@dataclass(frozen=True)
class Ingest:
    server_name: str
    points: int
    cost: Cost
    peak_megabytes: float

    @property
    def points_per_cpu_second(self) -> float:
        return self.points / self.cost.cpu_seconds

    @property
    def points_per_second(self) -> float:
        return self.points / self.cost.seconds

    def compare_with(self, peer: Ingest, work: str, must: Target | None = None, aim: Target | None = None) -> Row:
        note = f"ours: {self.points:,} points, {self.cost}; peer: {peer.points:,} points, {peer.cost}"
        return Row(
            work,
            Unit.PER_CPU_SECOND,
            self.points_per_cpu_second,
            peer.points_per_cpu_second,
            peer.server_name,
            must,
            aim,
            note,
        )


def measure_ingest(
    adapter: ProtocolAdapter, points: Points, ack_every: int = 0, afterwards: Points | None = None
) -> Ingest:
    """Time sending and sealing, and check that the server then holds `afterwards`: by default, just `points`."""
    server = adapter.server
    messages = adapter.encode_messages(points, ack_every=ack_every)
    with server.measure_cost() as cost:
        adapter.send_all(messages)
        server.seal()
    result = Ingest(server.name, len(points), cost, server.read_peak_megabytes())
    server.check(afterwards or points)
    return result
