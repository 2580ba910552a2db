"""The clients and the command line, as users call them. They run on the load's core."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pyarrow import parquet

import metric_broker
from benchmarks.bench import Bench
from benchmarks.points import FIRST_GROUP, START, Points, generate_random_walk
from benchmarks.rows import Bound, Row, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import COMMAND, MetricBrokerServer
from benchmarks.servers.process import HOST, RunError
from metric_broker.client import Client
from metric_broker.model.addresses import format_address, format_group
from metric_broker.model.times import SECOND

IMPORT = "import time; t = time.perf_counter(); import metric_broker.client; print(time.perf_counter() - t)"
NODE = """
const [, index, baseUrl, key, method, encoding, count, group, start] = process.argv;
const { DomainClient } = await import(index);
const socket = new DomainClient({ baseUrl, key }).metricBroker.connect({ encoding });
await socket.ready;
const times = BigInt64Array.from({ length: Number(count) }, (_, i) => BigInt(start) + BigInt(i) * 1000000000n);
const values = Float64Array.from({ length: Number(count) }, (_, i) => (i % 1000) / 4);
const started = performance.now();
if (method === 'pubArrays') {
  await socket.pubArrays({ address: { group: Number(group), tag: 0x4f00 }, x: times, y: values });
}
for (let first = 0; method === 'send' && first < Number(count); first += 1000) {
  const x = (i) => BigInt(start) + BigInt(first + i) * 1000000000n;
  const pub = (_, i) => ({ op: 'pub', group: Number(group), tag: 0x4f00, x: x(i), y: i / 4, ack: i === 999 });
  await socket.send(Array.from({ length: 1000 }, pub));
}
console.log((performance.now() - started) / 1000);
await socket.close();
"""


def read_url_and_key(broker: MetricBrokerServer) -> tuple[str, str]:
    return f"http://{HOST}:{broker.port}", (broker.data / "admin.key").read_text().strip()


def capture_output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@scenario("client-python", "arrays in and frames out, for one series and for 1000; one point; the import")
def measure_python_client(bench: Bench) -> Iterator[Row]:
    import pandas  # noqa: F401  # loading it is no part of reading

    for series in (1, 1000):
        points = generate_random_walk(series, bench.scale_count(10_000_000 // series))
        groups = f"{format_group(FIRST_GROUP)}-{format_group(int(points.address.max()) >> 16)}"
        with (
            bench.create_server(MetricBrokerServer) as broker,
            Client(read_url_and_key(broker)[0], key=read_url_and_key(broker)[1]) as client,
        ):
            with broker.measure_cost() as cost:
                client.publish_arrays(points.address, points.y, points.x)
            broker.check(points)
            name = f"Python client, {len(points):,} points of {series} series"
            yield Row(
                f"{name}: `publish_arrays`",
                Unit.PER_SECOND,
                len(points) / cost.seconds,
                must=Bound(3e6),
                note=str(cost),
            )
            client.raw(groups, limit=1).to_pandas()  # the server loads Arrow for its first such response
            with broker.measure_cost() as cost:
                frame = client.raw(groups).to_pandas()
            if not np.array_equal(frame["y"], points.deduplicate().y):
                raise RunError("the frame differs from what was published")
            yield Row(
                f"{name}: `raw` into pandas",
                Unit.PER_SECOND,
                len(points) / cost.seconds,
                must=Bound(20e6),
                note=str(cost),
            )
    with (
        bench.create_server(MetricBrokerServer) as broker,
        Client(read_url_and_key(broker)[0], key=read_url_and_key(broker)[1]) as client,
    ):
        delays = []
        for y in range(500):
            started = time.perf_counter()
            client.publish("000C:3E01", y)
            delays.append(time.perf_counter() - started)
        yield Row("Python client: one `publish`, acked", Unit.MILLISECONDS, statistics.median(delays) * 1000)
    seconds = statistics.median(float(capture_output(sys.executable, "-c", IMPORT)) for _ in range(5))
    yield Row("Python client: import", Unit.SECONDS, seconds, must=Bound(0.3))


@scenario("client-javascript", "from Node: `pubArrays`, and 1000-op messages that each await their ack")
def measure_javascript_client(bench: Bench) -> Iterator[Row]:
    if not shutil.which("node"):
        raise RunError("needs Node")
    index, count = Path(metric_broker.__file__).parent / "web/client/index.js", 1000 * bench.scale_count(1000)
    rows = np.arange(count)
    points = Points(np.full(count, FIRST_GROUP << 16 | 0x4F00, np.uint32), START + rows * SECOND, rows % 1000 / 4)
    for method, encoding, target in (
        ("pubArrays", "bytes", Bound(2e6)),
        ("send", "bytes", None),
        ("send", "json", None),
    ):
        with bench.create_server(MetricBrokerServer) as broker:
            node = ("node", "--input-type=module", "--eval", NODE, index.as_uri(), *read_url_and_key(broker))
            seconds = float(capture_output(*node, method, encoding, *map(str, (count, FIRST_GROUP, START))))
            broker.check(points)
        name = f"JavaScript client: {count:,} points over {encoding}, by `{method}`"
        yield Row(name, Unit.PER_SECOND, count / seconds, must=target)


@scenario("client-commands", "`pub`, `query` and `export`, from start to exit")
def measure_commands(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(1, bench.scale_count(3_000_000))
    address = format_address(int(points.address[0]))
    with bench.create_server(MetricBrokerServer) as broker:
        url, key = read_url_and_key(broker)
        with Client(url, key=key) as client:
            client.publish_arrays(address, points.y, points.x)

        def measure_command(*arguments: str) -> tuple[float, str]:
            started = time.perf_counter()
            output = capture_output(*COMMAND, *arguments, "--url", url, "--key", key)
            return time.perf_counter() - started, output

        yield Row("Command line: `pub`", Unit.SECONDS, measure_command("pub", "000C:3E01", "1")[0])
        seconds, output = measure_command("query", address, "--from", "2022-01-01", "--functions", "count", "--json")
        if json.loads(output)["series"][0]["count"] != [len(points)]:
            raise RunError(f"query returned {output}")
        yield Row(f"Command line: `query`, a count of {len(points):,} points", Unit.SECONDS, seconds)
        for suffix in ("csv", "parquet"):
            seconds, _ = measure_command(
                "export", address, "--output", str(file := broker.directory / f"points.{suffix}")
            )
            rows = file.read_bytes().count(b"\n") - 1 if suffix == "csv" else parquet.read_metadata(file).num_rows
            if rows != len(points):
                raise RunError(f"export wrote {rows} rows")
            yield Row(f"Command line: `export` as {suffix}", Unit.PER_SECOND, len(points) / seconds)
