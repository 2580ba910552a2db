"""What large operations cost, and how long they delay the acks of another Domain."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import orjson

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.load.adapters import BytesAdapter
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import run_closed_loop
from benchmarks.points import START, generate_random_walk, shuffle_points
from benchmarks.rows import Bound, Row, Unit
from benchmarks.scenarios import scenario
from benchmarks.scenarios.fleet_storage import finish_maintenance, measure_compacted_ingest
from benchmarks.servers.metric_broker import MetricBrokerServer, build_selection
from benchmarks.servers.process import RunError
from metric_broker.model.addresses import format_group, get_group
from metric_broker.model.times import SECOND, format_time

PROBE_INTERVAL_SECONDS = 0.01
MAX_ACK_DELAY = Bound(250)


class AckProbe:
    """Publishes single points to a Domain of its own."""

    def __init__(self, broker: MetricBrokerServer) -> None:
        self._broker, self._adapter = broker, BytesAdapter(broker.create_domain("probe"))
        self._messages = self._adapter.encode_messages(generate_random_walk(1, 1), size=1, ack_every=1)
        time.sleep(1.1)  # The server looks for new Domains once a second.

    def _find_max_delay(self, stop: threading.Event, has_started: threading.Event) -> float:
        max_delay = 0.0
        with ConnectionGroup([self._adapter.connect_publisher()]) as connections:
            has_started.set()
            while not (max_delay and stop.wait(PROBE_INTERVAL_SECONDS)):
                start = time.perf_counter()
                run_closed_loop(connections, self._messages)
                max_delay = max(max_delay, time.perf_counter() - start)
        return max_delay

    def measure(self, work: str, operation: Callable[[], object]) -> Row:
        stop, has_started = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            max_delay = pool.submit(self._find_max_delay, stop, has_started)
            has_started.wait(10)
            try:
                with self._broker.measure_cost() as cost:
                    operation()
            finally:
                stop.set()
        note = f"the operation took {cost.cpu_seconds * 1000:,.0f} ms of CPU, the acks included"
        work = f"Slowest ack of another Domain during {work}"
        return Row(work, Unit.MILLISECONDS, max_delay.result() * 1000, must=MAX_ACK_DELAY, note=note)


def delete_points(broker: MetricBrokerServer, path: str, body: dict[str, Any], expected_count: int) -> None:
    response = orjson.loads(broker.request("POST", broker.api + path, orjson.dumps(body) if body else None))
    if response["deleted"] != expected_count:
        raise RunError(f"{path} deleted {response['deleted']:,} points, not {expected_count:,}")


@scenario("isolation-million", "a million series: their memory, and other Domains' acks while they are written")
def measure_million_series(bench: Bench) -> Iterator[Row]:
    series_count, round_count = bench.scale_count(1_000_000, minimum=1000), 20
    points = generate_fleet(series_count, round_count)
    with bench.create_server(MetricBrokerServer) as broker:
        adapter, probe = BytesAdapter(broker), AckProbe(broker)
        messages, name = adapter.encode_messages(points), f"{series_count:,} series"
        yield probe.measure(f"writing {round_count} points to each of {name}", lambda: adapter.send_all(messages))
        yield probe.measure(f"`/series?limit=1` on {name}", lambda: broker.get("/series?limit=1"))
        empty, group = {"target": "0001:4F00"}, {"target": format_group(get_group(int(points.address[0])))}
        yield probe.measure(
            f"a purge of an empty address among {name}", lambda: delete_points(broker, "/purge", empty, 0)
        )
        yield probe.measure(
            f"a purge of one Group among {name}", lambda: delete_points(broker, "/purge", group, 256 * round_count)
        )
        yield probe.measure(f"sealing and compacting {name}", lambda: finish_maintenance(broker))
        peak = broker.read_peak_megabytes()
        broker.check_series(points[series_count - 1 :: series_count])
    yield Row(f"Peak memory, {name}", Unit.MEGABYTES, peak, must=Bound(1500))


@scenario("isolation-backfill", "shuffled points: a query on them while unsealed, their cost by size, and a sweep")
def measure_shuffled_backfill(bench: Bench) -> Iterator[Row]:
    point_count = bench.scale_count(3_000_000)
    backfill = shuffle_points(generate_random_walk(1, point_count))
    selection = build_selection(int(backfill.address[0]))
    with bench.create_server(MetricBrokerServer) as broker:
        probe = AckProbe(broker)
        # A head of few series would be sealed early.
        BytesAdapter(broker).write(generate_random_walk(1000, 1, first_group=1))
        BytesAdapter(broker).write(backfill)
        body = selection | {"x": format_time(START + point_count // 2 * SECOND)}
        work = f"one `at` on {broker.count_unsealed_points():,} shuffled, unsealed points"
        yield probe.measure(work, lambda: broker.query("at", body))

    costs = []
    for count in (point_count, 10 * point_count):
        points = shuffle_points(generate_random_walk(1, count))
        with bench.create_server(MetricBrokerServer) as broker:
            costs.append(measure_compacted_ingest(broker, points).points_per_cpu_second)
            broker.check_count(count)
            settings = orjson.dumps({"retention_days": 1000, "max_points": count // 2})
            broker.request("PUT", f"{broker.api}/groups/{selection['groups'][0]}", settings)
            work, excess = f"a `max_points` sweep of half of {count:,} points", count - count // 2
            yield AckProbe(broker).measure(work, partial(delete_points, broker, "/retention/run", {}, excess))
    note = f"{costs[0] / costs[1]:.1f} times the cost a point of a tenth of the size"
    yield Row(f"Shuffled backfill of {10 * point_count:,} points", Unit.PER_CPU_SECOND, costs[1], note=note)
