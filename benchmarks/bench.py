"""The context of a scenario: sizes at the run's scale, and servers in fresh directories on their own core."""

import os
import resource
import tempfile
from pathlib import Path

from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import Server


class Bench:
    def __init__(self, scale: float, directory: Path) -> None:
        """Pin this process, which generates the load, to one core, and reserve another for the servers."""
        self.scale = scale
        self.directory = directory
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            raise SystemExit("The benchmarks need two cores: one for the server and one for the load.")
        self._server_core = cores[-1]
        self._kernels_are_cached = False
        os.sched_setaffinity(0, {cores[0]})
        _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))

    def scale_count(self, count: int, minimum: int = 1) -> int:
        return max(minimum, round(count * self.scale))

    def create_server[AnyServer: Server](self, server_type: type[AnyServer], *options: str) -> AnyServer:
        """Return a server that `with` starts, and then removes with its data. `options` are command-line options."""
        if server_type is MetricBrokerServer and not self._kernels_are_cached:
            # A start that compiles keeps the compiler's memory, which only the first start ever does.
            with self.create_cold_server(MetricBrokerServer):
                self._kernels_are_cached = True
        return self.create_cold_server(server_type, *options)

    def create_cold_server[AnyServer: Server](self, server_type: type[AnyServer], *options: str) -> AnyServer:
        return server_type(Path(tempfile.mkdtemp(dir=self.directory)), self._server_core, options)
