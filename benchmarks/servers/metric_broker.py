"""Metric Broker, with its defaults."""

import copy
import subprocess
import sys
import time
from contextlib import closing
from typing import Any, Self
from urllib.parse import quote, urlencode

import numpy as np
import orjson

from benchmarks.servers.process import RunError, measure_directory_bytes
from benchmarks.servers.store import Columns, Store
from metric_broker.broker.auth.credentials import Credentials
from metric_broker.cli.server_options import open_postgres
from metric_broker.model.addresses import format_address
from metric_broker.model.times import format_time
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.metadata.registry import Registry

COMMAND = [sys.executable, "-m", "metric_broker"]


def build_selection(address: int) -> dict[str, Any]:
    group, tag = format_address(address).split(":")
    return {"groups": [group], "tags": [tag]}


class MetricBrokerServer(Store):
    name = "Metric Broker"
    api = "/api/default/metric"

    def build_command(self) -> list[str]:
        return [*COMMAND, "serve", "--data", str(self.data), "--port", str(self.port)]

    def start(self) -> None:
        super().start()
        if (key_path := self.data / "admin.key").exists():  # of a cluster's nodes, only the first has it
            self._use_key(key_path.read_text())

    def _use_key(self, key: str) -> None:
        self.headers = {"Authorization": f"Bearer {key.strip()}", "Content-Type": "application/json"}

    def run(self, *arguments: str) -> str:
        """Run a command on the data directory, and return its output."""
        command = [*COMMAND, *arguments, "--data", str(self.data)]
        done = subprocess.run(command, capture_output=True, text=True, env=self.environment)
        if done.returncode:
            raise RunError(f"{arguments[0]} failed: {done.stderr[-1000:]}")
        return done.stdout

    def create_domain(self, name: str) -> Self:
        """Return a view of the same process through a new Domain."""
        view = copy.copy(self)
        view.api = f"/api/{name}/metric"
        # What `domain create` does, without a process for each Domain.
        url = self._options[self._options.index("--database") + 1] if "--database" in self._options else None
        with closing(open_postgres(url) if url else DataDirectory(self.data).open_database()) as database:
            view._use_key(Credentials(Registry(database, time.time_ns, is_lazy=True)).create_domain(name))
        return view

    def get(self, path: str) -> Any:
        return orjson.loads(self.request("GET", self.api + path))

    def query(self, kind: str, body: dict[str, Any]) -> bytes:
        return self.request("POST", f"{self.api}/query/{kind}", orjson.dumps(body))

    def query_prometheus(self, route: str, parameters: dict[str, str]) -> bytes:
        return self.request("GET", f"{self.api}/prometheus/api/v1/{route}?{urlencode(parameters)}")

    def seal(self) -> None:
        self.request("POST", f"{self.api}/retention/run")

    def count_unsealed_points(self) -> int:
        return int(self.read_metric(r"\w*unsealed_points"))

    def count(self) -> int:
        response = self.get("/series")
        counts = [series["count"] for series in response["series"]]
        while response["next"]:
            response = self.get(f"/series?page={quote(response['next'])}")
            counts += [series["count"] for series in response["series"]]
        return int(sum(counts))

    def read(self, address: int, first: int, last: int) -> Columns:
        body = build_selection(address) | {
            "from": format_time(first),
            "until": format_time(last + 1),
            "limit": 1_000_000,
        }
        (series,) = orjson.loads(self.query("raw", body))["series"]
        times = np.array([text.removesuffix("Z") for text in series["x"]], dtype="datetime64[ns]")
        return times.astype(np.int64), np.array(series["y"], dtype=np.float64)

    def measure_compacted_bytes(self) -> int:
        """Return the size of the data directory after `compact`. The server is then started again."""
        self.stop()
        self.run("compact", "--replay-mb", "0")
        size = measure_directory_bytes(self.data)
        self.start()
        return size
