"""Many devices, each with its own connection, each awaiting the ack of one point before it sends the next."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, LineProtocolAdapter, NatsAdapter, ProtocolAdapter
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import measure_ack_delays, run_closed_loop
from benchmarks.points import Points, generate_random_walk
from benchmarks.rows import Row, Times, Unit, build_latency_rows
from benchmarks.scenarios import scenario
from benchmarks.servers.influx import Influx
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.nats import Nats
from benchmarks.servers.process import Cost

DEVICES = 1000
POINTS_PER_ROUND = 50 * DEVICES
WORK = f"{DEVICES} connections, each awaiting the ack of one point"


def connect_devices(adapter: ProtocolAdapter, points: Points) -> ConnectionGroup:
    return ConnectionGroup(adapter.connect_publisher(address) for address in points.list_addresses())


def run_interleaved(adapters: list[ProtocolAdapter], points: Points) -> list[Cost]:
    """Send the points to each server at full load, a batch at a time, so that machine noise affects all."""
    costs = [Cost() for _ in adapters]
    with ExitStack() as stack:
        connection_groups = [stack.enter_context(connect_devices(adapter, points)) for adapter in adapters]
        for part in points.split(POINTS_PER_ROUND):
            for index, adapter in enumerate(adapters):
                messages = adapter.encode_messages(part, size=1, ack_every=1)
                with adapter.server.measure_cost() as cost:
                    run_closed_loop(connection_groups[index], messages)
                costs[index] += cost
    for adapter in adapters:
        adapter.server.check(points)
    return costs


def measure_at_full_load(adapter: ProtocolAdapter, points: Points) -> Cost:
    return run_interleaved([adapter], points)[0]


def measure_delays_at_rate(adapter: ProtocolAdapter, points: Points, rate: float) -> NDArray[np.float64]:
    messages = adapter.encode_messages(points, size=1, ack_every=1)
    with connect_devices(adapter, points) as devices:
        delays = measure_ack_delays(devices, messages, rate)
    adapter.server.check(points)
    return delays


@scenario("acks", "1000 connections with one acked point in flight each, against JetStream and InfluxDB")
def measure_acks(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(DEVICES, bench.scale_count(400))
    with bench.create_server(MetricBrokerServer) as broker, bench.create_server(Nats) as nats:
        nats.create_stream()
        cost, peer = run_interleaved([BytesAdapter(broker), NatsAdapter(nats)], points)
    count, name = len(points), "NATS JetStream, no fsync"
    rate = count / cost.seconds
    yield Row(
        WORK, Unit.PER_SECOND, rate, count / peer.seconds, name, Times(2), Times(4), f"ours: {cost}; peer: {peer}"
    )
    yield Row(f"{WORK}, by CPU", Unit.PER_CPU_SECOND, count / cost.cpu_seconds, count / peer.cpu_seconds, name)

    fewer = generate_random_walk(DEVICES, bench.scale_count(60))
    with bench.create_server(Influx) as influx:
        peer = measure_at_full_load(LineProtocolAdapter(influx), fewer)
    yield Row(WORK, Unit.PER_SECOND, rate, len(fewer) / peer.seconds, "InfluxDB over HTTP", note=f"peer: {peer}")


@scenario("acks-latency", "the delay of those acks at half of our full load, and beside JetStream at half of its own")
def measure_ack_latency(bench: Bench) -> Iterator[Row]:
    probe = generate_random_walk(DEVICES, bench.scale_count(100))
    with bench.create_server(MetricBrokerServer) as broker:
        broker_half = len(probe) / measure_at_full_load(BytesAdapter(broker), probe).seconds / 2
    with bench.create_server(Nats) as nats:
        nats.create_stream()
        peer_half = len(probe) / measure_at_full_load(NatsAdapter(nats), probe).seconds / 2

    points = generate_random_walk(DEVICES, bench.scale_count(300))
    with bench.create_server(MetricBrokerServer) as broker:
        delays = measure_delays_at_rate(BytesAdapter(broker), points, broker_half)
    yield from build_latency_rows(
        f"Ack to {DEVICES} connections at half of our load", delays, note=f"{broker_half:,.0f}/s"
    )

    with bench.create_server(MetricBrokerServer) as broker:
        delays = measure_delays_at_rate(BytesAdapter(broker), probe, peer_half)
    with bench.create_server(Nats) as nats:
        nats.create_stream()
        peer_delays = measure_delays_at_rate(NatsAdapter(nats), probe, peer_half)
    work = f"Ack to {DEVICES} connections at half of the peer's load"
    yield from build_latency_rows(work, delays, peer_delays, "NATS JetStream, no fsync", f"{peer_half:,.0f}/s")
