"""Bytes on disk: the whole data directory over the points."""

import io
from collections.abc import Callable, Iterator

import pyarrow as pa
from pyarrow import parquet

from benchmarks import samples
from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, LineProtocolAdapter
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import run_closed_loop
from benchmarks.points import Points, generate_random_walk, with_irregular_times
from benchmarks.rows import Bound, Row, Times, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import RunError
from benchmarks.servers.victoria import Victoria


def measure_parquet_bytes(points: Points) -> int:
    """One file sorted by series and time, written with PyArrow's defaults and zstd."""
    table = pa.table({"address": points.address, "x": points.x.astype("datetime64[ns]"), "y": points.y})
    file = io.BytesIO()
    parquet.write_table(table, file, compression="zstd")
    return len(file.getvalue())


def measure_size_rows(bench: Bench, name: str, points: Points) -> Iterator[Row]:
    count, series = len(points), len(points.list_addresses())
    with bench.create_server(MetricBrokerServer) as broker:
        BytesAdapter(broker).write(points)
        size = broker.measure_compacted_bytes() / count
        broker.check(points, series)
    with bench.create_server(Victoria) as victoria:
        LineProtocolAdapter(victoria).write(points)
        directory, samples_alone = victoria.measure_merged_bytes()
        victoria.check(points, series)
    work = f"Bytes per point, {name}"
    note = f"{count:,} points, ours exact; the peer rounds, and its samples alone take {samples_alone / count:.2f} B"
    yield Row(work, Unit.BYTES, size, directory / count, Victoria.name, must=Times(1), note=note)
    yield Row(work, Unit.BYTES, size, measure_parquet_bytes(points) / count, "Parquet with zstd", aim=Times(2))


@scenario("size", "bytes per point on the real data in ../shared/data, against VictoriaMetrics and Parquet")
def measure_sample_data(bench: Bench) -> Iterator[Row]:
    yield from measure_size_rows(bench, "NAB and weather", samples.load_nab_and_weather())
    yield from measure_size_rows(bench, "NAB, weather and solar loggers", samples.load_all_with_times())


def ack_in_bulk(adapter: BytesAdapter, points: Points) -> None:
    adapter.send_all(adapter.encode_messages(points, ack_every=1))


def ack_one_by_one(adapter: BytesAdapter, points: Points) -> None:
    with ConnectionGroup(adapter.connect_publisher() for _ in points.list_addresses()) as devices:
        run_closed_loop(devices, adapter.encode_messages(points, size=1, ack_every=1))


def measure_audit_row(
    bench: Bench, name: str, points: Points, send_acked: Callable[[BytesAdapter, Points], None]
) -> Row:
    """Compare two directories with the same points, of which only one had acks."""
    with bench.create_server(MetricBrokerServer) as broker:
        BytesAdapter(broker).write(points)
        unacked = broker.measure_compacted_bytes()
        broker.check(points)
    with bench.create_server(MetricBrokerServer) as broker:
        send_acked(BytesAdapter(broker), points)
        added = broker.measure_compacted_bytes() - unacked
        broker.check(points)
        if not any(entry["op"] == "pub:ok" for entry in broker.get("/audit?limit=10")["entries"]):
            raise RunError("the audit log holds no acks")
    note = f"{len(points):,} acks added {added:,} B; the directory grows by whole pages"
    return Row(f"Bytes per audited ack, {name}", Unit.BYTES, added / len(points), must=Bound(2), note=note)


@scenario("size-audit", "what an audited ack adds to the data directory once sealed")
def measure_audit(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(1000, bench.scale_count(300, minimum=100))
    yield measure_audit_row(bench, "1000-op messages, regular times", points, ack_in_bulk)
    yield measure_audit_row(bench, "1000 connections, irregular times", with_irregular_times(points), ack_one_by_one)
