"""Runs client commands in the test's own process."""

import contextlib
import functools
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

import typer.main

from metric_broker.cli.main import main

# Typer builds its command tree on each call, which costs more than most commands do.
_get_cached_command = functools.cache(typer.main.get_command)


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def rows(self):
        """The words of each line of a printed table."""
        return [line.split() for line in self.stdout.splitlines()[1:]]


def run_cli(domain, *arguments, stdin=b"", exit_code=0):
    """Run a command against `domain`, and assert its exit code."""
    variables = {"METRIC_BROKER_URL": domain.url, "METRIC_BROKER_DOMAIN": domain.name, "METRIC_BROKER_KEY": domain.key}
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    stdin = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin), "utf-8")
    with (
        mock.patch.dict("os.environ", variables),
        mock.patch.multiple(sys, argv=["metric-broker", *map(str, arguments)], stdin=stdin),
        mock.patch.object(typer.main, "get_command", _get_cached_command),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as system_exit:
            actual_code = system_exit.code or 0
    stdout.flush()
    result = CommandResult(actual_code, stdout.buffer.getvalue().decode(), stderr.getvalue())
    assert result.exit_code == exit_code, result
    return result
