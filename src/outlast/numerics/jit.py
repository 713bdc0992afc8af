"""Compilation with numba, and a disk cache that tracks each function's dependencies.

numba inlines the compiled functions that a function calls and freezes the global constants that it reads, but it
invalidates a cache entry only when the function's own source file changes. Here the cache key also has a digest of
those dependencies and of the compiler options. It is computed on the first call, when all globals are defined.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import is_jitted

FASTMATH_FLAGS = ("reassoc", "contract")
JIT_OPTIONS = {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}


class DependencyCache(FunctionCache):
    """numba's cache, with the digest of the function's dependencies added to each key."""

    def _index_key(self, sig: object, codegen: object) -> tuple[object, ...]:
        parts = (repr((FASTMATH_FLAGS, JIT_OPTIONS)), *_describe_function(self._py_func, set()))
        return *super()._index_key(sig, codegen), hashlib.sha256("\n".join(parts).encode()).hexdigest()


def compile_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return a lazy dispatcher for `function`, cached on disk if any cache directory is writable."""
    dispatcher = numba.njit(fastmath=set(FASTMATH_FLAGS), **JIT_OPTIONS)(function)
    with suppress(RuntimeError):  # neither the installation nor the home directory is writable
        dispatcher._cache = DependencyCache(function)
    return dispatcher


def _describe_function(function: FunctionType, visited: set[FunctionType]) -> Iterator[str]:
    """Yield the bytecode and defaults of `function`, then the description of each global that it names."""
    if function in visited:
        return
    visited.add(function)
    yield repr(function.__defaults__)
    names: list[str] = []
    for code in _walk_code(function.__code__):
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        yield repr((code.co_code, code.co_names, constants))
        names.extend(code.co_names)
    yield from _describe_namespace(function.__globals__, names, visited)


def _describe_namespace(namespace: dict[str, Any], names: list[str], visited: set[FunctionType]) -> Iterator[str]:
    """Yield descriptions of the compiled functions and constants among `names`, also as `module.name`."""
    for name in names:
        value: Any = namespace.get(name)
        if is_jitted(value):
            yield from _describe_function(value.py_func, visited)
        elif isinstance(value, ModuleType) and value.__name__.startswith("outlast."):
            yield from _describe_namespace(vars(value), [other for other in names if other != name], visited)
        elif isinstance(value, np.ndarray):
            yield repr((name, value.dtype.str, value.tolist()))
        elif isinstance(value, int | float | str | tuple | np.generic):
            yield repr((name, value))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
