"""Keys Numba's on-disk cache on every source file of this package that can affect a kernel.

Numba's own key is the kernel's file alone, although inline kernels and tables from other files are compiled into it.
A kernel can reach only what its module imports, so the key covers those imports, transitively.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^\s*(?:from (metric_broker[\w.]*) import (\([^)]*\)|.*)|import (metric_broker[\w.]*))", re.M)


def _iter_imported_modules(source: str) -> Iterator[str]:
    for package, names, module in _IMPORT.findall(source):
        yield package or module
        yield from (f"{package}.{name}" for name in re.findall(r"\w+", names))


@cache
def _read_source(module: str) -> str:
    """Return the module's source, or "" if `module` names an object in a module."""
    path = _SOURCE_ROOT.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


@cache
def _hash_import_closure(module: str) -> str:
    sources, pending = {}, [module]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name] = _read_source(name)
            pending += _iter_imported_modules(sources[name])
    return hashlib.sha256("\0".join(sources[name] for name in sorted(sources)).encode()).hexdigest()[:16]


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Has the key in its file names: Numba replaces an index before its data, which would briefly pair new with old."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._prefix = f"{function.__module__}.{function.__name__}-{'checked' if numba.config.BOUNDSCHECK else 'fast'}-"
        self._source_hash = _hash_import_closure(function.__module__)
        self._cache_file = IndexDataCacheFile(self.cache_path, self._prefix + self._source_hash, self._source_hash)

    def has_entry(self) -> bool:
        return Path(self.cache_path, f"{self._prefix}{self._source_hash}.nbi").exists()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Numba's own first imports its whole compiler and runs LLVM once, which machine code does not need."""
        if compiled := self._load_overload(signature, target_context):
            compiled.library._shared_module = None  # its bitcode, for callers to link: no kernel calls a `@kernel`
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs the next start a compilation
            for path in Path(self.cache_path).glob(f"{self._prefix}*"):
                if self._source_hash not in path.name:
                    path.unlink(missing_ok=True)
            super().save_overload(signature, compiled._replace(type_annotation=None))


def enable_cache(dispatcher: Any) -> bool:
    """Return whether the kernel has a cache and is missing from it.

    Where no cache directory is writable, the kernel is compiled at every start.
    """
    try:
        dispatcher._cache = kernel_cache = _KernelCache(dispatcher.py_func)
    except RuntimeError:
        return False
    return not kernel_cache.has_entry()
