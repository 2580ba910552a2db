"""The delay of acks while the heaviest queries run."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter
from benchmarks.load.connections import READ_BYTES, ConnectionGroup
from benchmarks.load.patterns import measure_ack_delays
from benchmarks.points import FIRST_GROUP, START, concatenate_points, generate_random_walk
from benchmarks.rows import Row, build_latency_rows
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer, build_selection
from metric_broker.model.limits import VALUES_PER_ANSWER
from metric_broker.model.times import SECOND, format_time

ACKS_PER_SECOND = 1000
FUNCTIONS = ("count", "sum", "mean", "min", "max", "first", "last", "increase", "delta", "time_weighted_mean")


def build_heavy_queries(length: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each is as large as a response may be."""
    full_range = {"from": format_time(START), "until": format_time(START + length * SECOND)}
    every = -(-length * len(FUNCTIONS) // VALUES_PER_ANSWER)
    return {
        "ten functions of small buckets": ("aggregate", full_range | {"every": f"{every}s", "functions": FUNCTIONS}),
        "a spline resample": ("resample", full_range | {"points": VALUES_PER_ANSWER, "interpolation": "spline"}),
        "a full page of raw JSON": ("raw", {"limit": VALUES_PER_ANSWER}),
        "a CSV of the whole series": ("raw?format=csv", {}),
    }


def repeat_query(broker: MetricBrokerServer, kind: str, body: dict[str, Any], stop: threading.Event) -> None:
    while not stop.is_set():
        with broker.open_response("POST", f"{broker.api}/query/{kind}", orjson.dumps(body)) as response:
            while response.read(READ_BYTES) and not stop.is_set():
                pass


@scenario("query-interference", "the delay of acks while the heaviest queries run on a series of 10M points")
def measure_interference(bench: Bench) -> Iterator[Row]:
    history = generate_random_walk(1, bench.scale_count(10_000_000))
    queries = build_heavy_queries(len(history))
    acks = bench.scale_count(4 * ACKS_PER_SECOND, minimum=100)
    live = generate_random_walk(1, acks * (1 + len(queries)), first_group=FIRST_GROUP + 1)
    with bench.create_server(MetricBrokerServer) as broker, ThreadPoolExecutor(1) as pool:
        adapter = BytesAdapter(broker)
        adapter.write(history)
        broker.seal()
        quiet, *busy = (adapter.encode_messages(batch, size=1, ack_every=1) for batch in live.split(acks))
        with ConnectionGroup([adapter.connect_publisher()]) as sensor:
            rows = build_latency_rows("Ack with no query running", measure_ack_delays(sensor, quiet, ACKS_PER_SECOND))
            for (name, (kind, body)), messages in zip(queries.items(), busy, strict=True):
                stop = threading.Event()
                query_loop = pool.submit(
                    repeat_query, broker, kind, build_selection(int(history.address[0])) | body, stop
                )
                try:
                    delays = measure_ack_delays(sensor, messages, ACKS_PER_SECOND)
                finally:
                    stop.set()
                query_loop.result()
                rows += build_latency_rows(f"Ack during {name}", delays, note=f"worst {delays.max() * 1000:.1f} ms")
        broker.check(concatenate_points([history, live]))
    yield from rows
