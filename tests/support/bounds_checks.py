"""Runs tests with Numba's bounds checks on, so that a kernel's read or write outside a buffer fails."""

import os
import subprocess
import sys

from tests.support.requirements import PROJECT


def run_with_bounds_checks(*pytest_arguments):
    """Numba reads the option at import, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *pytest_arguments]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    result = subprocess.run(command, env=environment, cwd=PROJECT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
