"""Starting, querying, measuring and stopping a server."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 300


class RunError(Exception):
    """The run is invalid: a server failed, stalled, or returned other points than it received."""


@dataclass
class Cost:
    seconds: float = 0
    cpu_seconds: float = 0
    load_cpu_seconds: float = 0

    def __add__(self, other: Self) -> Cost:
        return Cost(*(own + added for own, added in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        # A load near 100% is the bottleneck, and then only the server's CPU time says anything about the server.
        load = self.load_cpu_seconds / self.seconds
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} CPU s, load {load:.0%} busy"


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], bool], description: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(f"waited {TIMEOUT_SECONDS} s for {description}")
        time.sleep(0.01)


def measure_directory_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


class Server(ABC):
    name: str
    health_path = "/health"

    def __init__(self, directory: Path, core: int, options: tuple[str, ...]) -> None:
        self.directory = directory
        self.data = directory / "data"
        self.log = directory / "log"
        self.port = find_free_port()
        self.headers: dict[str, str] = {}
        # Servers take options from the environment too, and must run with their defaults.
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("METRIC_BROKER_", "INFLUXDB_"))
        }
        self._core = core
        self._options = options

    @abstractmethod
    def build_command(self) -> list[str]:
        """Write any configuration file, and return the command line."""

    def start(self) -> None:
        """Return once the server is healthy, and record in `start_seconds` how long that took."""
        command = ["taskset", "--cpu-list", str(self._core), *self.build_command(), *self._options]
        started = time.perf_counter()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.environment)
        wait_until(self._is_healthy, f"{self.name} to start")
        self.start_seconds = time.perf_counter() - started

    def _is_healthy(self) -> bool:
        if self.process.poll() is not None:
            raise RunError(f"{self.name} ended with {self.process.returncode}: {self.log.read_text()[-200:]}")
        try:
            self.request("GET", self.health_path)
        except ConnectionError, RunError:
            return False
        return True

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(TIMEOUT_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.kill()
        if error:
            error.add_note(f"The log of {self.name} ends:\n{self.log.read_text()[-3000:]}")
        shutil.rmtree(self.directory)

    @contextmanager
    def open_response(self, method: str, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        """The standard library's client adds the least time of its own, and asks for no compression."""
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, body, self.headers)
            response = connection.getresponse()
            if response.status >= 300:
                raise RunError(f"{self.name} responded to {path} with {response.status}: {response.read(500)!r}")
            yield response

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        with self.open_response(method, path, body) as response:
            return response.read()

    def read_metric(self, pattern: str) -> float:
        """Return the sum of the Prometheus metrics whose names match."""
        values = re.findall(rf"^{pattern}(?:{{.*}})? (\S+)$", self.request("GET", "/metrics").decode(), re.MULTILINE)
        if not values:
            raise RunError(f"{self.name} has no metric {pattern}")
        return sum(map(float, values))

    def read_cpu_seconds(self) -> float:
        """User and system time of all threads. This is clock_getcpuclockid(3); /proc counts only in 10 ms steps."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def read_peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    @contextmanager
    def measure_cost(self) -> Iterator[Cost]:
        """The cost is filled in when the block ends."""
        cost = Cost()
        wall, cpu, load = time.perf_counter(), self.read_cpu_seconds(), time.process_time()
        yield cost
        cost.seconds = time.perf_counter() - wall
        cost.cpu_seconds = self.read_cpu_seconds() - cpu
        cost.load_cpu_seconds = time.process_time() - load
