"""A real server in a process of its own."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.cli.server_options import open_postgres
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.metadata.registry import Registry
from tests.support.processes import ForkedCommand

COMMAND = [sys.executable, "-m", "metric_broker"]
_PORT_RANGE = 10_000, 30_000  # below the ephemeral ports
_port_reservations = []


def _build_command(constants):
    if not constants:
        return COMMAND
    lines = []
    for name, value in constants.items():
        module, _, constant = f"metric_broker.{name}".rpartition(".")
        lines += [f"import {module}", f"{module}.{constant}", f"{module}.{constant} = {value!r}"]
    return [sys.executable, "-c", "\n".join([*lines, "import metric_broker.__main__"])]


def find_free_port():
    """Return a port that no other test process and no outgoing connection will take while this process runs."""
    while True:
        port, reservation = random.SystemRandom().randrange(*_PORT_RANGE), socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0metric-broker-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
        else:
            _port_reservations.append(reservation)
            return port


def wait_until(condition, timeout=20):
    """Return the first truthy result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} stayed false for {timeout} s"
        time.sleep(0.02)
    return result


class Server:
    """`metric-broker serve` on a free port. It can be stopped or killed, and started again on the same port."""

    def __init__(self, data, *options, env=None, prefix=(), database=None, constants=None):
        """`constants` overrides some, such as `{"model.limits.CONNECTIONS": 3}`, to reach a limit or a timer soon.

        With `env` (an empty one too), `prefix` or `constants` the process is executed; otherwise it is forked.
        """
        self.data = Path(data)
        self.log = self.data.with_name(self.data.name + ".log")
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.database = database
        self.location = ["--data", str(self.data), *(["--database", database] if database else [])]
        self._arguments = ["serve", *self.location, "--port", str(self.port), *options]
        self._command = [*prefix, *_build_command(constants), *self._arguments]
        self._env = {**os.environ, **(env or {})}
        self._can_fork = env is None and not prefix and not constants
        self.process = None

    def start(self):
        with self.log.open("a") as log:
            if self._can_fork:
                self.process = ForkedCommand(self._arguments, self.log, self.log)
            else:
                self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env)
        wait_until(self._is_listening, timeout=240)
        return self

    def _is_listening(self):
        assert self.process.poll() is None, self.log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def open_default_domain(self):
        return Domain(self, "default", (self.data / "admin.key").read_text().strip())

    def create_domain(self, name):
        """Do what `domain create` does, without the cost of a process."""
        with closing(
            open_postgres(self.database) if self.database else DataDirectory(self.data).open_database()
        ) as database:
            return Domain(self, name, Credentials(Registry(database, time.time_ns)).create_domain(name))

    def run_command(self, *arguments):
        """Run a command on this server's data."""
        with tempfile.TemporaryDirectory() as directory:
            outputs = Path(directory, "stdout"), Path(directory, "stderr")
            process = ForkedCommand([*arguments, *self.location], *outputs)
            return subprocess.CompletedProcess(process.args, process.wait(), *(path.read_text() for path in outputs))


class Domain:
    """One Domain of a server, seen through one credential."""

    def __init__(self, server, name, key):
        self.server, self.url, self.name, self.key = server, server.url, name, key
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=f"{self.url}/api/{name}", headers=headers, timeout=60, verify=False)

    def call(self, method, path, body=None, **params):
        """Send a request under `/api/{domain}` that must succeed, and return its JSON."""
        response = self.http.request(method, path, json=body, params=params)
        assert response.is_success, f"{response.status_code} {response.text}"
        return response.json() if response.content else None

    def with_claims(self, *claims, **fields):
        key = self.call("POST", "/keys", {"name": "limited", "claims": list(claims), **fields})["key"]
        return Domain(self.server, self.name, key)

    def build_socket_url(self, encoding):
        return f"ws://127.0.0.1:{self.server.port}/api/{self.name}/metric/connect/{encoding}?token={self.key}"

    def publish(self, address, xs, ys):
        """Publish over REST; times are text."""
        measurements = [{"address": address, "x": x, "y": y} for x, y in zip(xs, ys, strict=True)]
        for start in range(0, len(measurements), 1000):
            self.call("POST", "/metric/data", {"measurements": measurements[start : start + 1000]})

    def read_points(self, address, **fields):
        """Return all stored points of one series as (x, y) pairs, in their JSON forms."""
        body = {"groups": [address[:4]], "tags": [address[5:]], **fields}
        points = []
        while True:
            response = self.call("POST", "/metric/query/raw", body)
            points += [point for series in response["series"] for point in zip(series["x"], series["y"], strict=True)]
            if response["next"] is None:
                return points
            body["page"] = response["next"]
