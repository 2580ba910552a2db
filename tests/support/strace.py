"""Traces a server's system calls, and makes them fail."""

import subprocess
from contextlib import contextmanager

from tests.support.requirements import require, require_program


@contextmanager
def trace_server(server, *expressions):
    """Yield the path of the trace, which is complete after the block."""
    path = server.data.with_name("trace")
    options = [part for expression in expressions for part in ("-e", expression)]
    command = [require_program("strace"), "-f", "-y", "-s", "10000", "-o", path, *options]
    with subprocess.Popen([*command, "-p", str(server.process.pid)], stderr=subprocess.PIPE, text=True) as tracer:
        try:
            require("attached" in tracer.stderr.readline(), "permission to attach strace to a process")
            yield path
        finally:
            tracer.terminate()
            tracer.communicate()
