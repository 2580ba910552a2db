"""Runs the command in a fork of a process that has imported the server, which saves two CPU seconds each time."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _run_command(arguments, environment, stdout_path, stderr_path):
    for descriptor, path in ((1, stdout_path), (2, stderr_path)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["metric-broker", *arguments]
    import metric_broker.__main__  # noqa: F401


class ForkedCommand:
    """A `metric-broker` process, with the part of `subprocess.Popen`'s interface that the tests use."""

    def __init__(self, arguments, stdout_path, stderr_path):
        self.args = list(map(str, arguments))
        parameters = self.args, dict(os.environ), stdout_path, stderr_path
        self._process = _CONTEXT.Process(target=_run_command, args=parameters, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
