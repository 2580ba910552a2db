"""A kernel is compiled again when anything that it depends on has changed, and needs no writable directory."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import metric_broker

IMPORTS = "from metric_broker.kernels import precompile; precompile.configure_imports()"
KERNEL = """
from metric_broker.kernels.decorators import kernel
from metric_broker.middle import read_table

@kernel
def compute(index: int) -> int:
    return read_table(index)

if compute.signatures:  # not in a worker
    print(compute(0), sum(compute.stats.cache_hits.values()))
"""
MIDDLE = """
from metric_broker import table
from metric_broker.kernels.decorators import inline_kernel

@inline_kernel
def read_table(index):
    return table.VALUES[index]
"""


@pytest.fixture
def package(tmp_path):
    package = tmp_path / "metric_broker"
    source = Path(metric_broker.__file__).with_name("kernels")
    shutil.copytree(source, package / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in {"__init__": "", "top": KERNEL, "middle": MIDDLE, "table": "VALUES = (1, 2)"}.items():
        (package / f"{name}.py").write_text(text)
    return package


def run_kernel(package, cache_directory, setup=""):
    """Return the kernel's result and its number of cache hits."""
    environment = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"), str(cache_directory))
    command = [sys.executable, "-B", "-c", f"{IMPORTS}\n{setup}\nimport metric_broker.top"]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


def test_a_change_in_an_indirectly_imported_table_replaces_the_cached_kernel(package, tmp_path):
    cache_directory = tmp_path / "cache"
    assert [run_kernel(package, cache_directory) for _ in range(2)] == [["1", "0"], ["1", "1"]]
    (package / "table.py").write_text("VALUES = (7, 2)")
    assert run_kernel(package, cache_directory) == ["7", "0"]
    assert len(list(cache_directory.rglob("*.nbc"))) == 1


def test_a_kernel_that_workers_compiled_is_loaded_from_the_cache(package, tmp_path):
    setup = "from metric_broker.kernels.decorators import *\ncache_miss_handlers.append(precompile.compile_in_workers)"
    assert run_kernel(package, tmp_path / "cache", setup) == ["1", "1"]


def test_a_kernel_runs_where_no_cache_directory_can_be_created(package):
    (package / "__pycache__").touch()  # a file: unlike permissions, this stops root too
    assert run_kernel(package, package / "__pycache__" / "cache") == ["1", "0"]


def qualify_name(path, name):
    return f"{path}:{name}" if name.startswith("_") else name


def test_no_compiled_function_calls_a_kernel():
    """A kernel from the cache has no bitcode to link."""
    kernels, calls = set(), set()
    for path in Path(metric_broker.__file__).parent.rglob("*.py"):
        source = path.read_text()
        for function in ast.parse(source).body if "kernels.decorators" in source else ():
            decorators = set(map(ast.unparse, getattr(function, "decorator_list", ())))
            if "kernel" in decorators:
                kernels.add(qualify_name(path, function.name))
            if decorators & {"kernel", "inline_kernel", "subroutine"}:
                called = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
                calls |= {qualify_name(path, ast.unparse(name).rpartition(".")[2]) for name in called}
    assert "pack_columns" in kernels and "pack_column" in calls
    assert not kernels & calls
