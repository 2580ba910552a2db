"""InfluxDB 1, the peer that calls fsync before it responds, as we do."""

from typing import Any
from urllib.parse import urlencode

import numpy as np
import orjson

from benchmarks.servers.process import HOST, find_free_port
from benchmarks.servers.store import Columns, Store
from metric_broker.model.addresses import format_address

CONFIGURATION = """
reporting-enabled = false
bind-address = "{host}:{backup_port}"
[meta]
dir = "{data}/meta"
[data]
dir = "{data}/data"
wal-dir = "{data}/wal"
query-log-enabled = false
[coordinator]
write-timeout = "5m"
[monitor]
store-enabled = false
[subscriber]
enabled = false
[http]
bind-address = "{host}:{port}"
log-enabled = false
[ifql]
enabled = false
"""


class Influx(Store):
    name = "InfluxDB"
    health_path = "/ping"

    def build_command(self) -> list[str]:
        path = self.directory / "influxdb.conf"
        path.write_text(CONFIGURATION.format(host=HOST, port=self.port, backup_port=find_free_port(), data=self.data))
        return ["influxd", "run", "-config", str(path)]

    def start(self) -> None:
        super().start()
        self._run_statement("CREATE DATABASE bench")

    def _run_statement(self, statement: str) -> list[list[Any]]:
        parameters = urlencode({"db": "bench", "epoch": "ns", "q": statement})
        (result,) = orjson.loads(self.request("POST", f"/query?{parameters}"))["results"]
        return [row for series in result.get("series", []) for row in series["values"]]

    def count(self) -> int:
        return sum(count for _, count in self._run_statement("SELECT count(y) FROM m"))

    def read(self, address: int, first: int, last: int) -> Columns:
        rows = self._run_statement(
            f"SELECT y FROM m WHERE a = '{format_address(address)}' AND time >= {first} AND time <= {last}"
        )
        return np.array([x for x, _ in rows], dtype=np.int64), np.array([y for _, y in rows], dtype=np.float64)
