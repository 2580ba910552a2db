"""Live delivery, against plain NATS over WebSocket. The broker stores each point first; the peer stores nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, JsonAdapter, LiveAdapter, NatsAdapter
from benchmarks.load.connections import Connection, ConnectionGroup
from benchmarks.load.patterns import measure_delivery_delays
from benchmarks.points import Points, generate_random_walk
from benchmarks.rows import Row, Target, Times, Unit, build_latency_rows
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.nats import Nats
from benchmarks.servers.process import Cost, RunError

SUBSCRIBERS = 500
SERIES = 100
TRANSCRIBED_SUBSCRIBERS = 5


@contextmanager
def connect_subscribers(
    adapter: LiveAdapter, points: Points, group_subscriber_count: int | None
) -> Iterator[tuple[Connection, ConnectionGroup]]:
    """Yield a publisher, and the subscribers: so many to the points' Group, or else one to each address.

    Afterwards it checks every subscriber's count, and the values that some of them got, in order.
    """
    addresses = [int(points.address[0])] * group_subscriber_count if group_subscriber_count else points.list_addresses()
    with (
        ConnectionGroup([adapter.connect_publisher()]) as publishers,
        ConnectionGroup(
            adapter.connect_subscriber(address, is_group=bool(group_subscriber_count)) for address in addresses
        ) as subscribers,
    ):
        for connection in subscribers.members[:: max(1, len(addresses) // TRANSCRIBED_SUBSCRIBERS)]:
            connection.transcript = bytearray()
        yield publishers.members[0], subscribers
    for address, connection in zip(addresses, subscribers.members, strict=True):
        expected = points.y if group_subscriber_count else points.y[points.address == address]
        if connection.count != len(expected):
            raise RunError(f"a subscriber of {adapter.server.name} got {connection.count} points, not {len(expected)}")
        if (
            connection.transcript is not None
            and adapter.parse_delivered_values(bytes(connection.transcript)) != expected.tolist()
        ):
            raise RunError(f"a subscriber of {adapter.server.name} got other values than were published")
    if isinstance(adapter.server, MetricBrokerServer):
        adapter.server.check(points)


def publish_bursts(adapter: LiveAdapter, points: Points, burst: int, group_subscriber_count: int | None) -> Cost:
    """A burst is one write of one-point messages. The next follows when every subscriber has had it."""
    bursts = [(b"".join(adapter.encode_messages(batch, size=1)), len(batch)) for batch in points.split(burst)]
    with (
        connect_subscribers(adapter, points, group_subscriber_count) as (publisher, subscribers),
        adapter.server.measure_cost() as cost,
    ):
        for messages, count in bursts:
            publisher.send(messages)
            subscribers.receive(count * (group_subscriber_count or 1))
    return cost


def measure_burst_row(
    bench: Bench,
    work: str,
    adapter: type[BytesAdapter | JsonAdapter],
    points: Points,
    burst: int,
    group_subscriber_count: int | None,
    *targets: Target,
) -> Row:
    with bench.create_server(MetricBrokerServer) as broker:
        cost = publish_bursts(adapter(broker), points, burst, group_subscriber_count)
    with bench.create_server(Nats) as nats:
        peer = publish_bursts(NatsAdapter(nats), points, burst, group_subscriber_count)
    deliveries = len(points) * (group_subscriber_count or 1)
    rates = deliveries / cost.cpu_seconds, deliveries / peer.cpu_seconds
    must, aim = targets or (None, None)
    note = f"{deliveries:,} deliveries; ours: {cost}; peer: {peer}"
    return Row(f"{work}, bursts of {burst}", Unit.PER_CPU_SECOND, *rates, Nats.name, must, aim, note)


@scenario("fanout", "500 subscribers on one Group, fed bursts of one-point messages")
def measure_group_fanout(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(SERIES, bench.scale_count(200))
    work = f"Deliveries to {SUBSCRIBERS} subscribers on one Group"
    for burst in (50, 100):
        yield measure_burst_row(bench, work, BytesAdapter, points, burst, SUBSCRIBERS, Times(2), Times(4))


@scenario("fanout-json", "the same in JSON, while the peer keeps its 16-byte payload")
def measure_json_fanout(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(SERIES, bench.scale_count(100))
    yield measure_burst_row(
        bench, f"Deliveries to {SUBSCRIBERS} JSON subscribers", JsonAdapter, points, 100, SUBSCRIBERS
    )


@scenario("fanout-addresses", "5000 connections with one address each")
def measure_address_fanout(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(5000, bench.scale_count(40))
    yield measure_burst_row(
        bench, "Deliveries to 5000 connections with one address each", BytesAdapter, points, 1000, None
    )


def measure_delays_at_rate(
    adapter: LiveAdapter, points: Points, rate: int, group_subscriber_count: int
) -> NDArray[np.float64]:
    messages = adapter.encode_messages(points, size=1)
    with connect_subscribers(adapter, points, group_subscriber_count) as (publisher, subscribers):
        return measure_delivery_delays(publisher, messages, rate, subscribers)


@scenario("fanout-latency", "the delay from publish to delivery, with 1 and with 500 subscribers")
def measure_latency(bench: Bench) -> Iterator[Row]:
    for subscribers, rate in ((1, 1000), (SUBSCRIBERS, 50)):
        points = generate_random_walk(10, bench.scale_count(rate // 2))
        with bench.create_server(MetricBrokerServer) as broker:
            delays = measure_delays_at_rate(BytesAdapter(broker), points, rate, subscribers)
        with bench.create_server(Nats) as nats:
            peer_delays = measure_delays_at_rate(NatsAdapter(nats), points, rate, subscribers)
        work = f"Publish to delivery, {subscribers} subscribed, {rate} points/s"
        yield from build_latency_rows(work, delays, peer_delays, Nats.name, "ours includes an fsync")
