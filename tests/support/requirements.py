"""Programs and data that some tests require."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
QUIET_CHROMIUM = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def require(value, what):
    """Return `value`. Without it the test skips, with the reason; in CI nothing skips, so there it fails."""
    if value:
        return value
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def require_program(name):
    return require(shutil.which(name), f"{name} on the PATH")


def require_chromium():
    """Chromium's headless shell has the same engine, and takes a third less CPU."""
    return shutil.which("chromium-headless-shell") or require_program("chromium")


def require_node():
    node = require_program("node")
    major = subprocess.check_output([node, "--print", "parseInt(process.versions.node).toString()"])
    return require(int(major) >= 26 and node, "Node.js 26 or later")


def require_sample_data():
    directory = PROJECT.parent / "shared" / "data"
    return require(directory.is_dir() and directory, "the sample data in ../shared/data")
