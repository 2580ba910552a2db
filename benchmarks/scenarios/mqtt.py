"""MQTT against Mosquitto. The broker records each message's three fields and fsyncs; the peer stores nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched

import numpy as np
import orjson

from benchmarks.bench import Bench
from benchmarks.load import mqtt
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import run_closed_loop
from benchmarks.rows import Row, Target, Times, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.mosquitto import Mosquitto, MqttServer, RecordingBroker
from benchmarks.servers.process import Cost, RunError

DEVICES = 1000
GATEWAYS, WINDOW = 20, 100
SUBSCRIBERS, BURST = 500, 100
FIELDS = ("temperature", "humidity", "power")
DELIVERY = b"/SENSOR"

type Readings = np.typing.NDArray[np.float64]
"""A row of `FIELDS` for each message. Message i comes from device `i % device_count`."""


def generate_readings(count: int) -> Readings:
    return np.random.default_rng(1).uniform((-10, 20, 0), (40, 90, 3000), (count, len(FIELDS))).round(2)


def encode_readings(readings: Readings, device_count: int, connection_count: int | None) -> list[bytes]:
    """With a `connection_count`, the messages have QoS 1, and take turns among that many connections."""
    return [
        mqtt.encode_message(
            f"tele/device-{index % device_count}/SENSOR",
            orjson.dumps(dict(zip(FIELDS, row, strict=True))),
            index // connection_count if connection_count else None,
        )
        for index, row in enumerate(readings.tolist())
    ]


def check_recorded(broker: RecordingBroker, readings: Readings, device_count: int) -> None:
    (series,) = orjson.loads(broker.query("raw", {"select": 'sensor_power{device="device-7"}'}))["series"]
    if broker.count() != readings.size or series["y"] != readings[7::device_count, -1].tolist():
        raise RunError("the broker recorded other points than were published")


@contextmanager
def start_servers(bench: Bench) -> Iterator[tuple[RecordingBroker, Mosquitto]]:
    with bench.create_server(RecordingBroker) as broker, bench.create_server(Mosquitto) as mosquitto:
        yield broker, mosquitto


def measure_rounds(
    bench: Bench,
    readings: Readings,
    connection_count: int,
    round_size: int,
    send: Callable[[ConnectionGroup, list[bytes]], None],
) -> list[Cost]:
    """The servers take turns, so that machine noise affects both. Each device's first message is not timed."""
    messages, costs = encode_readings(readings, DEVICES, connection_count), [Cost(), Cost()]
    with start_servers(bench) as servers, ExitStack() as stack:
        groups = [
            stack.enter_context(mqtt.open_connections(server, connection_count, mqtt.PUBACK)) for server in servers
        ]
        for group in groups:
            send(group, messages[:DEVICES])
        for part in map(list, batched(messages[DEVICES:], round_size, strict=False)):
            for index, server in enumerate(servers):
                with server.measure_cost() as cost:
                    send(groups[index], part)
                costs[index] += cost
        check_recorded(servers[0], readings, DEVICES)
    return costs


def build_rate_rows(work: str, count: int, costs: list[Cost], must: Target | None, aim: Target | None) -> list[Row]:
    cost, peer = costs
    note = f"ours: {cost}; peer: {peer}"
    return [
        Row(work, Unit.PER_SECOND, count / cost.seconds, count / peer.seconds, Mosquitto.name, must, aim, note),
        Row(f"{work}, by CPU", Unit.PER_CPU_SECOND, count / cost.cpu_seconds, count / peer.cpu_seconds, Mosquitto.name),
    ]


@scenario("mqtt-devices", "1000 MQTT devices, each awaiting the PUBACK of a JSON message, against Mosquitto")
def measure_devices(bench: Bench) -> Iterator[Row]:
    count = DEVICES * bench.scale_count(400)
    costs = measure_rounds(bench, generate_readings(DEVICES + count), DEVICES, 50 * DEVICES, run_closed_loop)
    yield from build_rate_rows(f"{DEVICES} MQTT devices, each awaiting one PUBACK", count, costs, Times(1), Times(1.5))


@scenario("mqtt-gateways", "20 MQTT gateways, each with 100 messages in flight")
def measure_gateways(bench: Bench) -> Iterator[Row]:
    def send_windows(connections: ConnectionGroup, messages: list[bytes]) -> None:
        mqtt.run_windows(connections, [messages[index::GATEWAYS] for index in range(GATEWAYS)], WINDOW)

    count = DEVICES * bench.scale_count(1500)
    costs = measure_rounds(bench, generate_readings(DEVICES + count), GATEWAYS, 250 * DEVICES, send_windows)
    work = f"{GATEWAYS} MQTT gateways, each with {WINDOW} messages in flight"
    yield from build_rate_rows(work, count, costs, Times(2), Times(4))


def measure_deliveries(server: MqttServer, filters: list[str], bursts: list[list[bytes]], copy_count: int) -> Cost:
    """A burst is one write. The next follows when all its deliveries have come. The first is not timed."""
    with (
        mqtt.open_connections(server, 1, mqtt.PUBACK) as publishers,
        mqtt.open_connections(server, len(filters), DELIVERY, filters) as subscribers,
    ):

        def send_burst(burst: list[bytes]) -> None:
            publishers.members[0].send(b"".join(burst))
            subscribers.receive(len(burst) * copy_count)

        send_burst(bursts[0])
        with server.measure_cost() as cost:
            for burst in bursts[1:]:
                send_burst(burst)
    if {member.count for member in subscribers.members} != {sum(map(len, bursts)) * copy_count // len(filters)}:
        raise RunError(f"the subscribers of {server.name} got unequal numbers of messages")
    return cost


def measure_delivery_row(
    bench: Bench, work: str, filters: list[str], device_count: int, burst_count: int, *targets: Target
) -> Row:
    """In each burst, every device publishes once."""
    readings, copy_count = generate_readings(device_count * (burst_count + 1)), filters.count(filters[0])
    bursts = list(map(list, batched(encode_readings(readings, device_count, None), device_count, strict=True)))
    with start_servers(bench) as servers:
        cost, peer = (measure_deliveries(server, filters, bursts, copy_count) for server in servers)
        check_recorded(servers[0], readings, device_count)
    count = device_count * burst_count * copy_count
    must, aim = targets or (None, None)
    rates, note = (count / cost.cpu_seconds, count / peer.cpu_seconds), f"ours: {cost}; peer: {peer}"
    return Row(work, Unit.PER_CPU_SECOND, *rates, Mosquitto.name, must, aim, note)


@scenario("mqtt-fanout", "500 MQTT subscribers at QoS 0, fed bursts of 100")
def measure_fanout(bench: Bench) -> Iterator[Row]:
    work = f"MQTT deliveries to {SUBSCRIBERS} subscribers, bursts of {BURST}"
    yield measure_delivery_row(bench, work, ["tele/#"] * SUBSCRIBERS, BURST, bench.scale_count(60), Times(2), Times(4))


@scenario("mqtt-filters", "10,000 MQTT connections with a filter each")
def measure_filters(bench: Bench) -> Iterator[Row]:
    filters = [f"tele/device-{index}/#" for index in range(bench.scale_count(10_000, minimum=10))]
    work = f"MQTT deliveries to {len(filters):,} connections with a filter each"
    yield measure_delivery_row(bench, work, filters, len(filters), 20)


def measure_retained_costs(server: MqttServer, count: int, lookups: list[str]) -> tuple[Cost, Cost]:
    """Return the cost of subscribing to each of `lookups`, which match 10 topics each, and of subscribing to all."""
    messages = [
        mqtt.encode_message(f"site/{index // 10}/{index % 10}/state", b"retained", index, retain=True)
        for index in range(count)
    ]
    with mqtt.open_connections(server, 1, mqtt.PUBACK) as connections:
        (connection,) = connections.members
        mqtt.run_windows(connections, [messages], WINDOW)
        connection.expect(b"retained")
        with server.measure_cost() as lookup_cost:
            connection.send(b"".join(map(mqtt.encode_subscribe, lookups)))
            connections.receive(10 * len(lookups))
        with server.measure_cost() as full_cost:
            connection.send(mqtt.encode_subscribe("#"))
            connections.receive(count)
    return lookup_cost, full_cost


@scenario("mqtt-retained", "subscriptions among 100,000 retained MQTT messages")
def measure_retained(bench: Bench) -> Iterator[Row]:
    count = 10 * bench.scale_count(10_000, minimum=10)
    lookups = [f"+/{index}/+/state" for index in range(0, count // 10, 10)]
    with start_servers(bench) as servers:
        (lookup, full), (peer_lookup, peer_full) = (
            measure_retained_costs(server, count, lookups) for server in servers
        )
    times = (1000 * cost.seconds / len(lookups) for cost in (lookup, peer_lookup))
    yield Row(f"A filter that matches 10 of {count:,} retained messages", Unit.MILLISECONDS, *times, Mosquitto.name)
    yield Row(f"All {count:,} retained messages", Unit.SECONDS, full.seconds, peer_full.seconds, Mosquitto.name)
