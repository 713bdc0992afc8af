"""Limit BLAS to one thread during a long sequence of small products, and in parallel tasks.

Between such products, idle threads spin and contend, which can make a fit ten times slower.
"""

import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache

import scipy.linalg  # noqa: F401  # ThreadpoolController sees only the libraries that are already loaded
lazy from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

_MIN_THREADED_COLUMNS = 200


class _SingleBlasThread:
    """A reentrant context. The limit is global to the process, so only the last thread to exit may remove it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._limit = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._limit.close()


_SINGLE_BLAS_THREAD = _SingleBlasThread()


def limit_blas_threads(column_count: int = 0) -> AbstractContextManager[None]:
    """Return a context with one BLAS thread, unless products with `column_count` columns gain from more."""
    return _SINGLE_BLAS_THREAD if column_count < _MIN_THREADED_COLUMNS else nullcontext()


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()
