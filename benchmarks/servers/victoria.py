"""VictoriaMetrics, with its result cache off. It acknowledges a write before the points are on disk."""

import time
from urllib.parse import urlencode

import numpy as np
import orjson

from benchmarks.points import MILLISECOND
from benchmarks.servers.process import HOST, measure_directory_bytes, wait_until
from benchmarks.servers.store import Columns, Store
from metric_broker.model.addresses import format_address
from metric_broker.model.times import SECOND

METRIC = "m_y"


def build_selector(address: int) -> str:
    return f'{METRIC}{{a="{format_address(address)}"}}'


def format_seconds(nanoseconds: int) -> str:
    return f"{nanoseconds / SECOND:.3f}"


class Victoria(Store):
    name = "VictoriaMetrics"
    keeps_replaced_points = True
    rounding = 1e-9

    def build_command(self) -> list[str]:
        return [
            "victoria-metrics",
            f"-storageDataPath={self.data}",
            f"-httpListenAddr={HOST}:{self.port}",
            "-retentionPeriod=100y",
            "-search.disableCache",
            "-search.maxSamplesPerSeries=2000000000",
            "-search.maxSamplesPerQuery=2000000000",
            "-search.maxQueryDuration=5m",
        ]

    def query_prometheus(self, route: str, parameters: dict[str, str]) -> bytes:
        return self.request("GET", f"/api/v1/{route}?{urlencode(parameters)}")

    def seal(self) -> None:
        """Merges that go on after this are not counted against it."""
        self.request("GET", "/internal/force_flush")

    def merge(self) -> None:
        """Merge its files fully, and wait until it is idle."""
        self.seal()
        # A forced merge passes over parts that are still in memory, which a clean stop writes out.
        self.stop()
        self.start()
        self.request("GET", "/internal/force_merge")
        time.sleep(1.1)  # Its metrics are up to a second old.
        wait_until(lambda: self.read_metric("vm_active_(?:force_)?merges") == 0, "the merges to end")

    def measure_merged_bytes(self) -> tuple[int, int]:
        """Return the size of the data directory, less the caches that it can do without, and of the samples alone."""
        self.merge()
        self.stop()
        sizes = (
            measure_directory_bytes(self.data) - measure_directory_bytes(self.data / "cache"),
            measure_directory_bytes(self.data / "data"),
        )
        self.start()
        return sizes

    def count(self) -> int:
        response = orjson.loads(self.query_prometheus("query", {"query": f"sum(count_over_time({METRIC}[30y]))"}))
        return sum(int(float(series["value"][1])) for series in response["data"]["result"])

    def export(self, match: str, first: int, last: int) -> bytes:
        return self.query_prometheus(
            "export", {"match[]": match, "start": format_seconds(first), "end": format_seconds(last)}
        )

    def read(self, address: int, first: int, last: int) -> Columns:
        # It reads a bound as a float, and may land a millisecond short.
        exported = self.export(build_selector(address), first - SECOND, last + SECOND)
        blocks = [orjson.loads(line) for line in exported.splitlines()]
        x = np.array([time for block in blocks for time in block["timestamps"]], dtype=np.int64) * MILLISECOND
        y = np.array([value for block in blocks for value in block["values"]], dtype=np.float64)
        inside = (first <= x) & (x <= last)
        return x[inside], y[inside]
