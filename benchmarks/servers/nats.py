"""NATS with its WebSocket listener. JetStream keeps the subjects `stored.*` in files, and acks before fsync."""

import base64
import socket
import struct
from typing import Any

import numpy as np
import orjson

from benchmarks.servers.process import HOST, TIMEOUT_SECONDS, RunError, find_free_port
from benchmarks.servers.store import Columns, Store

CONNECT = b'CONNECT {"verbose":false,"pedantic":false}\r\n'
PAYLOAD = struct.Struct("<qd")
CONFIGURATION = """
listen: "{host}:{client_port}"
http: "{host}:{port}"
jetstream {{ store_dir: "{data}" }}
websocket {{ listen: "{host}:{websocket_port}", no_tls: true, compression: false }}
"""


class Nats(Store):
    name = "NATS"
    health_path = "/healthz"

    def build_command(self) -> list[str]:
        self.client_port, self.websocket_port = find_free_port(), find_free_port()
        ports = {"port": self.port, "client_port": self.client_port, "websocket_port": self.websocket_port}
        path = self.directory / "nats.conf"
        path.write_text(CONFIGURATION.format(host=HOST, data=self.data, **ports))
        return ["nats-server", "--config", str(path)]

    def create_stream(self) -> None:
        self._call("STREAM.CREATE.points", {"name": "points", "subjects": ["stored.*"], "storage": "file"})

    def _call(self, subject: str, body: dict[str, Any]) -> Any:
        payload = orjson.dumps(body)
        request = b"SUB answer 1\r\nPUB $JS.API.%b answer %d\r\n%b\r\n" % (subject.encode(), len(payload), payload)
        with socket.create_connection((HOST, self.client_port), TIMEOUT_SECONDS) as connection:
            connection.sendall(CONNECT + request)
            with connection.makefile("rb") as lines:
                response = orjson.loads(next(line for line in lines if line.startswith(b"{")))
        if "error" in response:
            raise RunError(f"NATS replied to {subject} with {response['error']}")
        return response

    def count(self) -> int:
        return int(self._call("STREAM.INFO.points", {})["state"]["messages"])

    def read(self, address: int, first: int, last: int) -> Columns:
        subject = f"stored.{address:08X}"
        count = self._call("STREAM.INFO.points", {"subjects_filter": subject})["state"]["subjects"][subject]
        points, seq = [], 0
        for _ in range(count):
            message = self._call("STREAM.MSG.GET.points", {"seq": seq + 1, "next_by_subj": subject})["message"]
            points.append(PAYLOAD.unpack(base64.b64decode(message["data"])))
            seq = message["seq"]
        points = [(x, y) for x, y in points if first <= x <= last]
        return np.array([x for x, _ in points], dtype=np.int64), np.array([y for _, y in points], dtype=np.float64)
