"""`metric-broker import`, from the command's start to its end."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from benchmarks.bench import Bench
from benchmarks.points import START, Points
from benchmarks.rows import Bound, Row, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import COMMAND, MetricBrokerServer
from benchmarks.servers.process import HOST, RunError
from metric_broker.model.addresses import parse_address
from metric_broker.model.times import SECOND

COLUMN_COUNT = 20
SENSOR_COUNT = 10_000
DUMP_SERIES_COUNT = 1000
WRITERS = {"CSV": pyarrow.csv.write_csv, "Parquet": pyarrow.parquet.write_table}


class ImportRun(NamedTuple):
    seconds: float
    peak_megabytes: float


def generate_walks(series_count: int, point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the times, and a row of values for each series."""
    y = np.random.default_rng(1).normal(0, 0.1, (series_count, point_count)).cumsum(axis=1).round(2) + 0.0
    return START + SECOND * np.arange(point_count), y


def to_timestamps(x: np.ndarray) -> pa.Array:
    return pa.array(x // SECOND, pa.timestamp("s", "UTC"))


@scenario("import", "a wide CSV and a Parquet file, each read, checked and stored by the command")
def measure_wide_import(bench: Bench) -> Iterator[Row]:
    x, y = generate_walks(COLUMN_COUNT, bench.scale_count(1_000_000))
    table = pa.table({"time": to_timestamps(x), **{f"sensor {number}": values for number, values in enumerate(y)}})
    for kind, write in WRITERS.items():
        write(table, path := bench.directory / f"readings.{kind.lower()}")
        run = run_import(bench, path, x, y)
        note = f"{len(x):,} rows of {COLUMN_COUNT} values; the times are not counted"
        yield Row(f"Import of a {kind} file, cells", Unit.PER_SECOND, y.size / run.seconds, must=Bound(3e6), note=note)


@scenario("import-long", "a CSV file with a row for each reading of 10,000 sensors")
def measure_long_import(bench: Bench) -> Iterator[Row]:
    x, y = generate_walks(SENSOR_COUNT, bench.scale_count(1000, 2))
    names = pa.array([f"sensor-{number}" for number in range(SENSOR_COUNT)])
    sensors = names.take(np.tile(np.arange(SENSOR_COUNT), len(x)))
    table = pa.table({"time": to_timestamps(np.repeat(x, SENSOR_COUNT)), "sensor": sensors, "value": y.T.ravel()})
    pyarrow.csv.write_csv(table, path := bench.directory / "long.csv")
    run = run_import(bench, path, x, y)
    note = f"{y.size:,} rows of {SENSOR_COUNT:,} sensors; only the values are counted"
    yield Row("Import of a long CSV table, cells", Unit.PER_SECOND, y.size / run.seconds, must=Bound(1.5e6), note=note)


@scenario("import-dump", "a gzipped line-protocol dump, at two sizes")
def measure_dump_import(bench: Bench) -> Iterator[Row]:
    runs = []
    for points_per_series in (bench.scale_count(4000), bench.scale_count(16_000)):
        x, y = generate_walks(DUMP_SERIES_COUNT, points_per_series)
        times = pa.array(x).cast(pa.string())
        with pa.output_stream(path := bench.directory / "dump.gz") as file:
            file.write(b"# DML\n# CONTEXT-DATABASE:plant\n# CONTEXT-RETENTION-POLICY:autogen\n")
            for number, values in enumerate(y):
                key = f"boiler,line={number % 10},sensor=s{number} temp="
                lines = pc.binary_join_element_wise(key, pa.array(values).cast(pa.string()), " ", times, "\n", "")
                file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
        runs.append(run_import(bench, path, x, y))
    small, large = runs
    yield Row(
        "Import of a dump, lines", Unit.PER_SECOND, y.size / large.seconds, must=Bound(1e6), note=f"{y.size:,} lines"
    )
    note = f"{small.peak_megabytes:.0f} MB for a quarter of the lines"
    bound = Bound(1.25 * small.peak_megabytes)
    yield Row("Import of a dump, peak memory", Unit.MEGABYTES, large.peak_megabytes, must=bound, note=note)


def run_import(bench: Bench, path: Path, x: np.ndarray, y: np.ndarray) -> ImportRun:
    """Import the file into a new server, and check that it then holds each row of `y` at `x`."""
    with bench.create_server(MetricBrokerServer) as broker, (bench.directory / "report.json").open("w+b") as report:
        command = [
            *COMMAND,
            "import",
            str(path),
            "--group",
            "0100-01FF",
            "--json",
            "--url",
            f"http://{HOST}:{broker.port}",
        ]
        key = {"METRIC_BROKER_KEY": (broker.data / "admin.key").read_text().strip()}
        started, peak_bytes = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=report, env=broker.environment | key) as process:
            while process.poll() is None:
                peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
                time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise RunError(f"import exited with {process.returncode}")
        report.seek(0)
        addresses = np.array(
            [parse_address(entry["address"]) for entry in orjson.loads(report.read())["series"]], np.uint32
        )
        broker.check(Points(np.repeat(addresses, len(x)), np.tile(x, len(y)), y.ravel()))
    path.unlink()
    return ImportRun(seconds, peak_bytes / 1e6)
