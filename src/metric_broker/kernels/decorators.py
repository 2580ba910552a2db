"""Compiles functions to machine code: `@kernel` for what Python calls, and the other two for what kernels call.

A kernel's signature is read from its annotations, so it compiles (or loads from the cache) on import and never on a
first request. Kernels allocate nothing: the caller passes the output arrays.
"""

from collections.abc import Callable
from typing import Annotated, Any, cast, get_type_hints

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

from metric_broker.kernels.cache import enable_cache
from metric_broker.kernels.compiler import KernelCompiler, configure_compiler

configure_compiler()


def make_array_type(dtype: DTypeLike, *, readonly: bool = False, dimensions: int = 1) -> Any:
    """Return the Numba type of a contiguous array, with which to annotate an alias."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=readonly)


Bytes = Annotated[NDArray[np.uint8], make_array_type(np.uint8, readonly=True)]
BytesOut = Annotated[NDArray[np.uint8], make_array_type(np.uint8)]
Ints = Annotated[NDArray[np.int64], make_array_type(np.int64)]
Floats = Annotated[NDArray[np.float64], make_array_type(np.float64)]
Bools = Annotated[NDArray[np.bool_], make_array_type(np.bool_)]
Record = Any
"""One element of a structured array."""

_SCALAR_TYPES = {int: numba.int64, float: numba.float64, bool: numba.boolean}
# Without Numba's runtime there is no reference counting, which otherwise costs more than a small function's work.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": KernelCompiler}

cache_miss_handlers: list[Callable[[], None]] = []
"""Each is called once, before a kernel that is missing from the cache is compiled."""
deferred_kernels: list[tuple[Any, Any]] | None = None
"""While this is a list, `@kernel` compiles nothing, and appends its dispatcher and signature."""


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    signature = tuple(_SCALAR_TYPES.get(hint) or hint.__metadata__[0] for hint in hints.values())
    if enable_cache(dispatcher) and cache_miss_handlers:
        cache_miss_handlers.pop()()
    if deferred_kernels is None:
        dispatcher.compile(signature)
        dispatcher.disable_compile()
    else:
        deferred_kernels.append((dispatcher, signature))
    return cast(Function, dispatcher)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inline_kernel`, for a function that is too large to copy into each call site."""
    return cast(Function, register_jitable(**_OPTIONS)(function))
