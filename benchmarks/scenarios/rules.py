"""What alerts and rollups cost, and how soon a webhook hears of a point."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import SimpleQueue
from typing import Any

import numpy as np
import orjson

from benchmarks.bench import Bench
from benchmarks.fleet import generate_fleet
from benchmarks.labelled_fleet import assign_labels, build_label_sets, write_to_broker, write_to_victoria
from benchmarks.load.adapters import BytesAdapter
from benchmarks.points import START, Points
from benchmarks.rows import Bound, Row, Times, Unit, build_latency_rows
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import HOST, TIMEOUT_SECONDS, RunError, wait_until
from benchmarks.servers.victoria import Victoria
from metric_broker.model.addresses import format_address
from metric_broker.model.times import DAY, HOUR, MINUTE, SECOND, format_time

NEVER_REACHED = 10**7


def put_rule(broker: MetricBrokerServer, name: str, **fields: Any) -> None:
    broker.request("PUT", f"{broker.api}/rules/{name}", orjson.dumps(fields))


def wait_for_rules(broker: MetricBrokerServer) -> None:
    """Return once every rule has been evaluated without an error."""
    while (healths := {rule["health"] for rule in broker.get("/rules")["rules"]}) != {"ok"}:
        if "error" in healths:
            raise RunError(f"a rule failed: {broker.get('/rules')['rules'][0]}")
        time.sleep(0.2)


def shift_to_present(points: Points) -> Points:
    """Return points that end now, so that rules do not take them for backfill."""
    return replace(points, x=points.x + (time.time_ns() - int(points.x.max())) // SECOND * SECOND)


@contextmanager
def run_receiver() -> Iterator[tuple[str, SimpleQueue[tuple[float, str]]]]:
    """Yield a loopback URL, and the arrival time and status of each notification that it gets."""
    arrivals: SimpleQueue[tuple[float, str]] = SimpleQueue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            arrivals.put((time.perf_counter(), orjson.loads(body)["status"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}/", arrivals
        finally:
            server.shutdown()


@scenario("alert-latency", "from a point's ack to the webhook's request, with 1000 rules over 100,000 series")
def measure_alert_latency(bench: Bench) -> Iterator[Row]:
    series_count, rule_count = bench.scale_count(100_000, minimum=100), bench.scale_count(1000)
    points, delays, random = shift_to_present(generate_fleet(series_count, 1)), [], np.random.default_rng(1)
    with bench.create_server(MetricBrokerServer) as broker, run_receiver() as (url, arrivals):
        write_to_broker(broker, points, build_label_sets("temp", series_count, rule_count))
        broker.run("channel", "add", "ops", url)
        for site in range(rule_count):
            put_rule(broker, f"hot-{site}", expr=f'temp{{site="{site:04}"}} > {NEVER_REACHED}', notify=["ops"])
        wait_for_rules(broker)
        for address in random.choice(points.address, bench.scale_count(150, minimum=10)).tolist():
            for value, expected_status in ((2 * NEVER_REACHED, "firing"), (0, "resolved")):
                measurement = {"address": format_address(address), "x": format_time(time.time_ns()), "y": value}
                broker.request("POST", f"{broker.api}/data", orjson.dumps({"measurements": [measurement]}))
                acked_at = time.perf_counter()
                arrived_at, status = arrivals.get(timeout=TIMEOUT_SECONDS)
                if status != expected_status:
                    raise RunError(f"the webhook got {status}, not {expected_status}")
                delays.append(arrived_at - acked_at)
                time.sleep(random.uniform(0, 0.1))
    median, tail = build_latency_rows(
        f"Ack to webhook, {rule_count} rules over {series_count:,} series", np.array(delays)
    )
    yield from (median, replace(tail, must=Bound(200)))


def measure_ingest_rate(bench: Bench, points: Points, series_count: int, rule_count: int, fields: Any) -> float:
    """Return points per CPU second, with a rule for each site unless `fields` is None."""
    with bench.create_server(MetricBrokerServer) as broker:
        points = shift_to_present(points)
        write_to_broker(broker, points[:series_count], build_label_sets("temp", series_count, rule_count))
        if fields is not None:
            for site in range(rule_count):
                put_rule(broker, f"hot-{site}", expr=f'temp{{site="{site:04}"}} > {NEVER_REACHED}', **fields)
            wait_for_rules(broker)
        adapter = BytesAdapter(broker)
        messages = adapter.encode_messages(points[series_count:])
        with broker.measure_cost() as cost:
            adapter.send_all(messages)
            broker.seal()
        broker.check_count(len(points))
        return (len(points) - series_count) / cost.cpu_seconds


@scenario("alert-ingest", "15M points of 100,000 series, with 1000 alert rules and without")
def measure_ingest_with_alerts(bench: Bench) -> Iterator[Row]:
    series_count, rule_count = bench.scale_count(100_000, minimum=100), bench.scale_count(1000)
    points = generate_fleet(series_count, 150, SECOND)
    baseline = measure_ingest_rate(bench, points, series_count, rule_count, None)
    for kind, fields in {"checked on every point": {}, "with `for`, every 10 s": {"for": "5m"}}.items():
        rate = measure_ingest_rate(bench, points, series_count, rule_count, fields)
        work = f"Ingest of {series_count:,} series with {rule_count} alerts {kind}"
        yield Row(work, Unit.PER_CPU_SECOND, rate, baseline, "no rules", Times(0.8))


@scenario("alert-evaluation", "the CPU time of one rule over 10,000 series, and of the same query in VictoriaMetrics")
def measure_rule_evaluation(bench: Bench) -> Iterator[Row]:
    series_count, rule_count, seconds = bench.scale_count(10_000, minimum=100), 5, 5
    label_sets = build_label_sets("temp", series_count, 10)
    with bench.create_server(Victoria) as victoria, bench.create_server(MetricBrokerServer) as broker:
        # Five minutes more lie ahead, so that the windows are full however long the run takes.
        points = shift_to_present(generate_fleet(series_count, 120))
        points = replace(points, x=points.x + 5 * MINUTE)
        write_to_victoria(victoria, points, label_sets)
        write_to_broker(broker, points, label_sets)
        victoria.merge()
        broker.seal()
        limit = np.sort(points.y[-series_count:])[-10]
        for expr in (f"temp > {limit}", f"avg_over_time(temp[5m]) > {limit}"):
            for index in range(rule_count):
                put_rule(broker, f"rule-{index}", expr=expr, every="1s", **{"for": "1h"})
            wait_until(lambda: bool(broker.get("/alerts")["alerts"]), "pending alerts")
            time.sleep(1)
            with broker.measure_cost() as cost:
                time.sleep(seconds)
            wait_for_rules(broker)
            parameters = {"query": expr, "time": str(time.time_ns() // SECOND - 60)}
            if not orjson.loads(victoria.query_prometheus("query", parameters))["data"]["result"]:
                raise RunError(f"{victoria.name} found no series for {expr}")
            with victoria.measure_cost() as peer_cost:
                for _ in range(rule_count * seconds):
                    victoria.query_prometheus("query", parameters)
            costs = (measured.cpu_seconds / (rule_count * seconds) * 1000 for measured in (cost, peer_cost))
            work = f"CPU time to evaluate `{expr.replace(str(limit), 'limit')}` over {series_count:,} series"
            yield Row(work, Unit.MILLISECONDS, *costs, Victoria.name, Times(2))


@scenario("rollup-backfill", "hourly means of a year of 10 series with a point every 10 s")
def measure_rollup_backfill(bench: Bench) -> Iterator[Row]:
    series_count, hour_count = 10, bench.scale_count(365) * DAY // HOUR
    points = generate_fleet(series_count, hour_count * 360, 10 * SECOND)
    end = time.time_ns() // HOUR * HOUR
    points = replace(points, x=points.x + (end - hour_count * HOUR - START))
    expected = points.y.reshape(hour_count, 360, series_count).mean(axis=1).T
    with bench.create_server(MetricBrokerServer) as broker:
        assign_labels(broker, points.address[:series_count].tolist(), build_label_sets("temp", series_count, 1))
        BytesAdapter(broker).write(points)
        broker.seal()
        put_rule(broker, "running", expr="temp > 1e99")  # so that the time excludes the start of the Domain's rules
        wait_for_rules(broker)
        query = {"query": "count(temp:1h)", "time": str(end // SECOND)}
        with broker.measure_cost() as cost:
            fields = {"every": "1h", "metric": "temp:1h", "groups": ["0F00"], "from": format_time(int(points.x[0]))}
            put_rule(broker, "rollup", kind="record", expr="avg_over_time(temp[1h])", **fields)
            while f'"{series_count}"'.encode() not in broker.query_prometheus("query", query):
                wait_for_rules(broker)
                time.sleep(0.05)
        stored = orjson.loads(broker.query("raw", {"groups": ["0F00"], "limit": 1_000_000}))
        actual = [series["y"] for series in stored["series"]]
        if not np.allclose(np.array(actual)[:, :hour_count], expected):
            raise RunError("the rollup differs from the means of the points")
    work = f"Source points of a rollup's backfill, {len(points):,} in {series_count} series"
    yield Row(work, Unit.PER_SECOND, len(points) / cost.seconds, must=Bound(20e6), note=str(cost))
