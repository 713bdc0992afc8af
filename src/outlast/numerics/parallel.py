"""The limit that `n_jobs` sets on workers, and thread pools for compiled kernels, which last for one call."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from numbers import Integral
from typing import Any, cast
lazy from concurrent.futures import ThreadPoolExecutor

lazy import joblib

from outlast.errors import InputError

type Jobs = int | None

_MIN_BLOCK_CELLS = 1_000_000  # a thread for fewer array cells costs more time than it saves
_MAX_BLOCKS = 32

_worker_limit: ContextVar[int | None] = ContextVar("worker_limit", default=None)


@contextmanager
def limit_workers(n_jobs: Jobs) -> Iterator[None]:
    """Limit the threads and processes of the enclosed block. An enclosing limit cannot be exceeded.

    As in scikit-learn, -1 is all cores, -2 all but one, and None is 1 unless `joblib.parallel_config` sets another.
    """
    requested: object = joblib.effective_n_jobs(None) if n_jobs is None else n_jobs
    if isinstance(requested, bool) or not isinstance(requested, Integral) or not (count := int(requested)):
        raise InputError(f"n_jobs must be a number of cores, or -1 for all of them, not {n_jobs!r}.")
    limit = _worker_limit.get()
    if count != -1:
        count = count if count > 0 else max(_count_cores() + 1 + count, 1)
        limit = min(count, limit or count)
    with _worker_limit.set(limit):
        yield


def apply_n_jobs[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Decorate a function whose keyword-only parameter `n_jobs` defaults to -1, so that it runs under that limit."""

    @wraps(function)
    def call_with_limit(*args: P.args, **kwargs: P.kwargs) -> Result:
        with limit_workers(cast(Jobs, kwargs.get("n_jobs", -1))):
            return function(*args, **kwargs)

    return call_with_limit


def get_worker_count() -> int:
    """Return the number of threads or processes that may run at once. No result may depend on it."""
    return _worker_limit.get() or _count_cores()


def map_in_parallel[Result](function: Callable[[Any], Result], items: Iterable[object]) -> list[Result]:
    """Apply `function` to `items` in threads. It should spend its time in compiled kernels, which release the GIL."""
    items = list(items)
    if len(items) < 2 or (thread_count := min(len(items), get_worker_count())) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(thread_count, initializer=_worker_limit.set, initargs=(1,))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the queued items


def map_row_blocks[Result](function: Callable[[slice], Result], row_count: int, cells_per_row: int) -> list[Result]:
    """Apply `function` to slices of rows. They depend only on the size, so sums do not change with the workers."""
    max_count = min(int(row_count * cells_per_row) // _MIN_BLOCK_CELLS, _MAX_BLOCKS)
    if max_count < 2 or row_count < 2:
        return [function(slice(0, row_count))]
    count = min(1 << (max_count.bit_length() - 1), row_count)  # a power of two divides evenly among most machines
    blocks = [slice(row_count * k // count, row_count * (k + 1) // count) for k in range(count)]
    return map_in_parallel(function, blocks)


def run_concurrently(row_count: int, *tasks: Callable[[], Any]) -> list[Any]:
    """Return the results of `tasks` that each sort or scan `row_count` rows, in threads if that count is large."""
    blocks = map_row_blocks(lambda block: [task() for task in tasks[block]], len(tasks), 20 * row_count)
    return [result for block in blocks for result in block]


def _count_cores() -> int:
    """Return the number of usable cores. joblib and job schedulers limit a worker through OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(_count_system_cores(), max(int(limit), 1)) if limit.isdecimal() else _count_system_cores()


@cache
def _count_system_cores() -> int:
    """joblib respects the CPU affinity and a container's quota."""
    return int(joblib.cpu_count())
