"""Fills the kernel cache in a worker process for each core, which keeps the compiler's memory out of the server.

Run as a module, it is one worker: it reads kernel indexes from standard input, and prints a line for each one done.
"""

import gc
import importlib
import logging
import os
import re
import struct
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_WORKERS = 4  # each takes about 200 MB
_PROGRESS_STEP = 10
_INDEX = struct.Struct("H")


def configure_imports() -> None:
    """Speed up the imports of a process that loads kernels. The caller enables garbage collection again."""
    gc.disable()  # imports create many objects and little garbage
    # Numba loads SciPy wherever it is installed, for linear algebra that no kernel does.
    sys.modules.setdefault("scipy.linalg", None)  # type: ignore[arg-type]


def _count_kernels_by_module() -> dict[str, int]:
    counts = {}
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        if count := len(re.findall(r"^@kernel$", path.read_text(encoding="utf-8"), re.MULTILINE)):
            counts[".".join(path.relative_to(_PACKAGE_DIRECTORY.parent).with_suffix("").parts)] = count
    return counts


def compile_in_workers() -> None:
    """Return once the workers have ended. Whatever they did not compile is then compiled on import."""
    kernel_count = sum(_count_kernels_by_module().values())
    worker_count = min(os.process_cpu_count() or 1, _MAX_WORKERS)
    log.info("Compiling %d kernels, once for each install or upgrade", kernel_count)
    (task_reader, task_writer), (progress_reader, progress_writer) = os.pipe(), os.pipe()
    # Last first: the largest kernels, in `wire`, then don't leave one worker running alone at the end.
    os.write(task_writer, b"".join(map(_INDEX.pack, reversed(range(kernel_count)))))
    os.close(task_writer)
    with ExitStack() as stack:
        command = [sys.executable, "-P", "-m", __spec__.name]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for _ in range(worker_count):
            stack.enter_context(subprocess.Popen(command, stdin=task_reader, stdout=progress_writer, env=environment))
        os.close(task_reader)
        os.close(progress_writer)
        for done_count, _line in enumerate(stack.enter_context(os.fdopen(progress_reader)), 1):
            if done_count % _PROGRESS_STEP == 0:
                log.info("Compiled %d of %d kernels", done_count, kernel_count)


def _run_worker() -> None:
    configure_imports()
    from metric_broker.kernels import decorators

    decorators.deferred_kernels = kernels = list[tuple[Any, Any]]()
    for module in _count_kernels_by_module():
        importlib.import_module(module)
    kernels.sort(key=lambda entry: entry[0].__module__)
    while task := os.read(sys.stdin.fileno(), _INDEX.size):
        dispatcher, signature = kernels[_INDEX.unpack(task)[0]]
        gc.freeze()  # so that each object is examined by one collection only
        dispatcher.compile(signature)
        print(flush=True)
        gc.collect()


if __name__ == "__main__":
    _run_worker()
