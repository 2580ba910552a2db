"""A site that catches its centre up, and then forwards live. Both servers share the one server core."""

import gzip
import select
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.load import payloads
from benchmarks.load.adapters import BytesAdapter, RestAdapter
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import run_closed_loop
from benchmarks.points import Points
from benchmarks.rows import Bound, Row, Times, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import HOST, RunError, wait_until

SERIES = 1000
LIVE_ROUNDS = 30
LINES_PER_BODY = 10_000


class CountingProxy(socketserver.ThreadingTCPServer):
    """Counts the bytes of both directions, HTTP headers included."""

    daemon_threads = True

    def __init__(self, target_port: int) -> None:
        super().__init__((HOST, 0), _ProxyConnection)
        self.target_port, self.byte_count, self.started_at = target_port, 0, 0.0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _ProxyConnection(socketserver.BaseRequestHandler):
    server: CountingProxy

    def handle(self) -> None:
        self.server.started_at = self.server.started_at or time.perf_counter()
        with suppress(OSError), socket.create_connection((HOST, self.server.target_port)) as target:
            for connection in (self.request, target):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([self.request, target], [], [])[0][0]).recv(1 << 20):
                self.server.byte_count += len(data)
                (self.request if source is target else target).sendall(data)


def count_stored_points(server: MetricBrokerServer) -> float:
    return server.read_metric("metric_broker_stored_points_total")


def measure_gzipped_bytes_per_point(points: Points) -> float:
    sample = points[: 20 * LINES_PER_BODY]
    return sum(len(gzip.compress(body, 6)) for body in payloads.as_lines(sample, LINES_PER_BODY)) / len(sample)


def measure_live_lag(site: MetricBrokerServer, centre: MetricBrokerServer, points: Points) -> float:
    """Return the longest time from the start of a publish at the site until the centre has stored it."""
    adapter, lags = RestAdapter(site), []
    with ConnectionGroup([adapter.connect_publisher()]) as connections:
        for message in adapter.encode_messages(points, SERIES):
            expected, start = count_stored_points(centre) + SERIES, time.perf_counter()
            run_closed_loop(connections, [message])
            wait_until(lambda expected=expected: count_stored_points(centre) >= expected, "a live batch")
            lags.append(time.perf_counter() - start)
    return float(np.max(lags))


@scenario("forwarding", "catching a centre up with 10M points, the bytes on the link, and the live lag")
def measure_forwarding(bench: Bench) -> Iterator[Row]:
    round_count = bench.scale_count(10_000)
    points = generate_fleet(SERIES, round_count + LIVE_ROUNDS)
    history = points[: round_count * SERIES]
    with (
        bench.create_server(MetricBrokerServer) as site,
        bench.create_server(MetricBrokerServer) as centre,
        CountingProxy(centre.port) as proxy,
    ):
        BytesAdapter(site).write(history)
        site.seal()
        site.environment["METRIC_BROKER_FORWARD_KEY"] = (centre.data / "admin.key").read_text()
        with site.measure_cost() as site_cost, centre.measure_cost() as centre_cost:
            site.run("forward", "add", "centre", f"http://{HOST}:{proxy.server_address[1]}", "--groups", "0100-01FF")
            while count_stored_points(centre) < len(history):
                time.sleep(0.1)
                if error := site.get("/forwards")["forwards"][0]["last_error"]:
                    raise RunError(error)
        seconds, byte_count = time.perf_counter() - proxy.started_at, proxy.byte_count
        lag = measure_live_lag(site, centre, points[len(history) :])
        centre.check(points)
        proxy.shutdown()
    work = f"Forwarding a fleet of {SERIES} series"
    note = f"site: {site_cost.cpu_seconds:.2f} CPU s; centre: {centre_cost.cpu_seconds:.2f} CPU s, on the same core"
    yield Row(f"{work}: catching up", Unit.PER_SECOND, len(history) / seconds, must=Bound(2e6), note=note)
    sizes = byte_count / len(history), measure_gzipped_bytes_per_point(history)
    yield Row(f"{work}: bytes a point on the link", Unit.BYTES, *sizes, "gzipped line protocol", Bound(3), Times(10))
    yield Row(
        f"{work}: the longest lag of {LIVE_ROUNDS} live messages", Unit.MILLISECONDS, lag * 1000, must=Bound(1000)
    )
