"""Leaves out the work of Numba's compiler that kernels don't need, which the first start would wait for."""

from functools import cache
from typing import Any

from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target

_PYTHON_WRAPPER_PREFIX = "_ZN7cpython"
_UNUSED_PASSES = (
    untyped_passes.InlineClosureLikes,
    typed_passes.NopythonRewrites,
    typed_passes.InlineOverloads,
    typed_passes.IRLegalization,
)
"""A kernel has no closure, comprehension, array expression or reference count, and LLVM does the inlining."""


class KernelCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]


class _LinkOnceLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Optimizes and assembles a kernel once, after all that it calls has been linked into it.

    By default every function that it calls, down to `min`, is first optimized three times and assembled alone.
    """

    _is_only_linked = False

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        functions = self.get_defined_functions()
        self._is_only_linked = not any(function.name.startswith(_PYTHON_WRAPPER_PREFIX) for function in functions)
        if not self._is_only_linked:
            pass_manager, pass_builder = self.codegen._module_pass_manager()
            pass_manager.run(self._final_module, pass_builder)

    def _finalize_final_module(self) -> None:
        if not self._is_only_linked:
            super()._finalize_final_module()
        self._finalized = True


def _cache_call_types(typing_context: Any) -> None:
    """Type inference tries every overload of every operator again, at each use and in each of its iterations."""
    resolve_uncached = typing_context.resolve_function_type

    @cache
    def resolve(function: Any, arguments: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> Any:
        return resolve_uncached(function, arguments, dict(keywords))

    typing_context.resolve_function_type = lambda function, arguments, keywords: resolve(
        function, tuple(arguments), tuple(dict(keywords).items())
    )


def configure_compiler() -> None:
    _cache_call_types(cpu_target.typing_context)
    codegen = cpu_target.target_context.codegen()
    codegen._library_class, set_env = _LinkOnceLibrary, codegen.set_env
    # A function that has not been assembled has no variable to set.
    codegen.set_env = lambda name, env: codegen._engine.is_symbol_defined(name) and set_env(name, env)
