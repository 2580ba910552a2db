"""Many WebSocket and MQTT connections at once, each of which subscribes, publishes and receives a broadcast."""

import asyncio
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from websockets.asyncio.client import connect

from metric_broker.client.codec import Measurement, Reply, Request, decode_message, encode_message
from metric_broker.model.ops import OpType
from tests.durability.resource_usage import ResourceUsage, read_metrics
from tests.support.mqtt import FOREVER, MqttServer, MqttTestClient, create_mapping, read_values
from tests.support.server import wait_until

_MAX_CONCURRENT_HANDSHAKES = 100
_MQTT_THREAD_COUNT = 20
_BROADCAST_GROUP, _FIRST_GROUP, _TAG = 0x0001, 0x0200, 0x4B00


def _build_pub(number, round_number):
    return Request(OpType.PUB, _FIRST_GROUP + number // 256, _TAG + number % 256, round_number, number, ack=True)


async def _connect_client(domain, number, round_number, semaphore):
    pub = _build_pub(number, round_number)
    subs = [Request(OpType.SUB_GROUP, _BROADCAST_GROUP), Request(OpType.SUB, pub.group, pub.tag)]
    async with semaphore:
        socket = await connect(domain.build_socket_url("bytes"), proxy=None, open_timeout=120, ping_interval=None)
        await socket.send(encode_message([*subs, pub]))
        assert decode_message(await socket.recv()) == [Reply(*pub[:5])]
        assert decode_message(await socket.recv()) == [Measurement(*pub[1:5])]
    return socket


def _connect_device(domain, round_number, number):
    """Devices with an odd `number` have a persistent session, whose subscriptions date from the first round."""
    is_persistent, topic = bool(number % 2), f"devices/{number}"
    device = MqttTestClient(domain, f"device-{number}", expiry=FOREVER if is_persistent else None)
    assert (device.connect_code, device.session_present) == (0, is_persistent and round_number > 0)
    if not device.session_present:
        assert device.subscribe("broadcast", topic) == [1, 1]
    assert device.publish(topic, str(round_number)) == 0
    assert device.receive_message()[:2] == (topic, b"%d" % round_number)
    return device


def _run_round(domain, connections, mqtt_connections, round_number):
    """Return the resource usage with all clients connected."""
    with ThreadPoolExecutor(_MQTT_THREAD_COUNT) as executor, ExitStack() as stack:
        connected = executor.map(partial(_connect_device, domain, round_number), range(mqtt_connections))
        devices = list(map(stack.enter_context, connected))
        usage = asyncio.run(_run_websockets(domain, connections, mqtt_connections, round_number))
        assert devices[0].publish("broadcast", str(round_number)) == 0
        for payloads in executor.map(MqttTestClient.drain_payloads, devices):
            assert payloads == [str(round_number)], f"a device received {payloads} in round {round_number}"
    return usage


async def _run_websockets(domain, connections, mqtt_connections, round_number):
    """Return the resource usage with all clients connected."""
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_HANDSHAKES)
    sockets = await asyncio.gather(
        *(_connect_client(domain, number, round_number, semaphore) for number in range(connections))
    )
    await sockets[0].send(encode_message([Request(OpType.PUB, _BROADCAST_GROUP, _TAG, round_number, 7)]))
    for socket in sockets:
        assert decode_message(await socket.recv()) == [Measurement(_BROADCAST_GROUP, _TAG, round_number, 7)]
    assert read_metrics(domain.server)["connections"] == connections + mqtt_connections
    usage = ResourceUsage.measure(domain.server)
    for start in range(0, connections, _MAX_CONCURRENT_HANDSHAKES):
        await asyncio.gather(*(socket.close() for socket in sockets[start : start + _MAX_CONCURRENT_HANDSHAKES]))
    return usage


def run(directory, connections, mqtt_connections, round_count=4, report=print):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with MqttServer(directory / "data") as server:
        domain, idle, peaks = server.open_default_domain(), ResourceUsage.measure(server), []
        create_mapping(domain, "device", "devices/{number}")
        report(f"  idle: {idle}")
        for round_number in range(round_count):
            peaks.append(_run_round(domain, connections, mqtt_connections, round_number))
            wait_until(lambda: ResourceUsage.measure(server).open_files <= idle.open_files + 30)
            report(f"  with {connections:,} WebSocket and {mqtt_connections:,} MQTT connections: {peaks[-1]}")
            report(f"  after them: {ResourceUsage.measure(server)}")
        assert peaks[-1].memory_mib <= 1.1 * peaks[1].memory_mib, "closed connections leave memory behind"
        series = domain.call("GET", "/metric/series", groups=f"{_FIRST_GROUP:04X}-FFFF", limit=connections)["series"]
        assert [entry["count"] for entry in series] == [round_count] * connections
        expected = {f'device{{number="{number}"}}': list(range(round_count)) for number in range(mqtt_connections)}
        assert read_values(domain) == expected, "the recorded MQTT messages differ from the acked ones"
