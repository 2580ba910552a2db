"""Imports files through the command line, and reads back what was stored."""

import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from metric_broker.client import Client, format_time
from tests.support.cli import run_cli

A, B = "2024-03-01T10:00:00Z", "2024-03-01T10:01:00Z"
_groups = itertools.count(0x100, 2)


def format_minute(number):
    return format_time((1_700_000_040 + 60 * number) * 10**9)


class FileHarness:
    """Each instance has its own Group, and the one after it."""

    def __init__(self, domain, directory):
        self.domain, self.directory, self.group = domain, directory, f"{next(_groups):04X}"
        self.server_options = ["--url", domain.url, "--domain", domain.name, "--key", domain.key]

    def connect(self):
        return Client(self.domain.url, self.domain.name, self.domain.key)

    def run(self, *arguments, **options):
        return run_cli(self.domain, *arguments, "--json", **options).json

    def write(self, content, name="probe.csv"):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, pa.Table):
            pyarrow.parquet.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def load(self, content, *options):
        path = content if isinstance(content, Path) else self.write(content)
        return self.run("import", path, "--group", self.group, *options)

    def expect_error(self, content, *options):
        """Return the one-line message of an import that must fail and change nothing."""
        path = content if isinstance(content, Path) else self.write(content)
        before = self.read_state()
        result = run_cli(self.domain, "import", path, "--group", self.group, *options, exit_code=1)
        assert (result.stdout, result.stderr.count("\n"), self.read_state()) == ("", 1, before)
        return result.stderr

    def read_state(self):
        first_tag = self.domain.call("GET", f"/metric/tags/{self.group}:4F00")
        return self.domain.call("GET", "/metric/info")["seq"], first_tag

    def list_series(self):
        entries = self.domain.call("GET", "/metric/series", groups=self.group)["series"]
        return {entry["name"]: entry for entry in entries}

    def read_points(self):
        """Return the (x, y) pairs of each series in the Group, by name."""
        results = self.domain.call("POST", "/metric/query/raw", {"groups": [self.group]})["series"]
        points = {series["name"]: list(zip(series["x"], series["y"], strict=True)) for series in results}
        assert len(points) == len(results)
        return points

    def read_values(self):
        return {name: [y for _, y in points] for name, points in self.read_points().items()}
