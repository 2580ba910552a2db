"""Many clients that come back at the same moment, each having missed the same points."""

import re
import struct
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, parse_doubles_after
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.framing import build_frame
from benchmarks.points import generate_random_walk
from benchmarks.rows import Row, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import RunError
from metric_broker.model.ops import ServerOp

CLIENTS = 1000
SUB_GROUP_SINCE = 0x0D


@scenario("resume", "1000 clients resuming at once, each 5000 points behind")
def measure_resume(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(1, 1 + bench.scale_count(5000))
    seen, missed = points[:1], points[1:]
    group, tag = divmod(int(points.address[0]), 1 << 16)
    marker = struct.pack("<BHH", ServerOp.MEAS_WITH_SEQ, group, tag)
    with bench.create_server(MetricBrokerServer) as broker:
        adapter = BytesAdapter(broker)
        adapter.write(seen)
        request = build_frame(struct.pack("<HBHQ", 1, SUB_GROUP_SINCE, group, int(broker.get("/info")["seq"])))
        # Each in a commit of its own, as a lone sensor's points are.
        with ConnectionGroup([adapter.connect_publisher()]) as sensor:
            for message in adapter.encode_messages(missed, size=1, ack_every=1):
                sensor.members[0].request(message, adapter.ack)
        with (
            ConnectionGroup(adapter.connect_publisher().expect(marker) for _ in range(CLIENTS)) as clients,
            broker.measure_cost() as cost,
        ):
            clients.members[-1].transcript = transcript = bytearray()
            for connection in clients.members:
                connection.send(request)
            clients.receive(CLIENTS * len(missed))
        peak = broker.read_peak_megabytes()
        broker.check(points)
    values = parse_doubles_after(re.escape(marker) + b".{8}", bytes(transcript))
    if values != missed.y.tolist() or any(connection.count != len(missed) for connection in clients.members):
        raise RunError("a replay differs from what was published")
    note = f"each missed {len(missed):,} points; {cost}; peak {peak:.0f} MB"
    yield Row(
        f"{CLIENTS} clients resuming at once, until the last has caught up", Unit.SECONDS, cost.seconds, note=note
    )
