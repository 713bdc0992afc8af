"""Run independent tasks, such as refits, on several cores, with the same results for any number of workers.

A refit spends most of its time in small NumPy and BLAS calls that hold the GIL, so the workers are processes. One takes
seconds to import the library. The caller therefore runs tasks itself from the start, and a worker takes tasks only once
it is ready. The caller also repeats any task that a worker is late with or fails on, so it never depends on a worker.
"""

import heapq
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from outlast import progress
from outlast.numerics.memory import get_available_memory
from outlast.numerics.parallel import get_worker_count, limit_workers
from outlast.numerics.solvers.threads import limit_blas_threads
from outlast.numerics.workers import IDLE_TIMEOUT_SECONDS, Message, TaskResult, Worker, encode_message

MIN_START_SECONDS = 5.0  # of tasks, past and projected, for which a worker is worth starting
MIN_PROJECTED_SECONDS = 0.3  # of a map, before it is projected; its first tasks can include imports
START_INTERVAL_SECONDS = 0.25  # of further tasks, for each further worker
TRANSFER_BYTES_PER_SECOND = 1e9  # a function is sent only to a map that outlasts the transfer
WORKER_BYTES = 300e6  # of a process that has imported the library
MEMORY_FACTOR = 10  # a task's peak memory over the size of its function
CHUNK_SECONDS = 0.1
_POLL_SECONDS = 0.02
_START_POLL_SECONDS = 0.1
_LATE_FACTOR = 2.0  # on a chunk's expected duration, after which the caller repeats its tasks
_NEARLY_DONE_SHARE = 0.75  # of a task's expected duration

_nested_process_count: ContextVar[int | None] = ContextVar("nested_process_count", default=None)  # set in a task


@dataclass
class _Pool:
    """The workers of one process, and its time on tasks since it was last idle for IDLE_TIMEOUT_SECONDS."""

    workers: defaultdict[int, Worker] = field(default_factory=lambda: defaultdict(Worker))
    task_seconds: float = 0.0
    last_finish_time: float = 0.0


def map_tasks[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], description: str | None = None
) -> list[Result]:
    """Return `function` of each of `items`, computed on up to `get_worker_count()` cores.

    `function` is pickled, and can run twice on an item, so it must be pure: random numbers come from its item. It has
    one BLAS thread. Tasks nested in it run serially, except in the last item, which has the idle workers. The exception
    that is raised is that of the first failing item.

    Args:
        description: For the progress line.
    """
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    max_count = (_nested_process_count.get() or get_worker_count()) if _can_start_workers() else 1
    process_count = min(max_count, len(items))
    run_task = partial(_run_task, function, max(get_worker_count() // process_count, 1), np.geterr())
    worker_count = 0
    if process_count > 1:
        with suppress(Exception):  # whatever cannot be pickled runs serially
            message = encode_message(run_task)
            affordable_count = get_available_memory() // (WORKER_BYTES + MEMORY_FACTOR * message.byte_count) - 1
            worker_count = min(process_count - 1, int(affordable_count))
    with progress.track_task(description or "Fitting", len(items) if description else None) as task:
        if worker_count > 0:
            return _Scheduler(run_task, items, worker_count, task).run_tasks(message, max_count)
        results = []
        for item in items:
            results.append(_run_task(function, get_worker_count(), np.geterr(), item))
            task.completed += 1
        return results


def stop_workers() -> None:
    """Terminate the worker processes, and forget the tasks that justified them."""
    pool = _get_pool(os.getpid())
    pool.task_seconds = 0.0
    for worker in list(pool.workers.values()):
        worker.terminate()


def _can_start_workers() -> bool:
    """A child process belongs to another pool, and the executable of a frozen application is not Python."""
    return not (multiprocessing.parent_process() or getattr(sys, "frozen", False))


@cache
def _get_pool(process_id: int) -> _Pool:
    """A forked process must not use its parent's workers."""
    return _Pool()


def _run_task[Result](
    function: Callable[[Any], Result], thread_count: int, errors: Any, item: object, process_count: int = 1
) -> Result:
    with (
        _nested_process_count.set(process_count),
        limit_workers(thread_count),
        limit_blas_threads(),
        np.errstate(**errors),
    ):
        return function(item)


class _Scheduler:
    """Shares `items` between the calling thread and `worker_count` workers, each of which has a feeding thread."""

    def __init__(self, run_task: Callable[..., Any], items: list[Any], worker_count: int, task: progress.Task) -> None:
        self._run_task = run_task
        self._items = items
        self._worker_count = worker_count
        self._task = task
        self._pool = _get_pool(os.getpid())
        self._condition = threading.Condition()
        self._finished = threading.Event()
        self._pending = list(range(len(items)))  # a heap
        self._results: dict[int, TaskResult] = {}
        self._chunks: dict[int, tuple[float, list[int]]] = {}  # the start time and indices, by worker
        self._start = self._local_start = time.perf_counter()
        self._local_seconds = 0.0
        self._max_local_seconds = 0.0
        self._local_count = 0

    def run_tasks(self, message: Message, max_process_count: int) -> list[Any]:
        pool = self._pool
        if self._start - pool.last_finish_time > IDLE_TIMEOUT_SECONDS:
            pool.task_seconds = 0.0
        index = self._claim_local_index()
        try:
            for number in range(self._worker_count):
                threading.Thread(target=self._feed_worker, args=(number, message), daemon=True).start()
            while index is not None:
                self._run_locally(index, 1 if self._pending else max_process_count)
                index = self._claim_local_index()
        except KeyboardInterrupt:
            self._finished.set()
            stop_workers()
            raise
        finally:
            self._finished.set()
        pool.last_finish_time = time.perf_counter()
        pool.task_seconds += pool.last_finish_time - self._start
        results = [self._results[index] for index in range(len(self._items))]
        registry: dict[Any, Any] = {}
        for result in results:
            for warning in result.warnings:
                warnings.warn_explicit(*warning, registry=registry)
        return [result.value for result in results]

    @property
    def _mean_seconds(self) -> float:
        return self._local_seconds / self._local_count if self._local_count else np.inf

    def _run_locally(self, index: int, process_count: int) -> None:
        try:
            value = self._run_task(self._items[index], process_count)
        except Exception:
            self._finished.set()
            for earlier in range(index):
                if earlier not in self._results:
                    self._run_task(self._items[earlier])
            raise
        with self._condition:
            self._results[index] = TaskResult(value)
            self._task.completed = len(self._results)
            seconds = time.perf_counter() - self._local_start
            self._local_seconds += seconds
            self._max_local_seconds = max(self._max_local_seconds, seconds)
            self._local_count += 1

    def _claim_local_index(self) -> int | None:
        """Return a pending index, or else one that a worker is late with. Return None once every task has a result."""
        with self._condition:
            while len(self._results) < len(self._items):
                self._local_start = time.perf_counter()
                if self._pending:
                    return heapq.heappop(self._pending)
                for start, indices in self._chunks.values():
                    expected_seconds = max(len(indices) * self._mean_seconds, self._max_local_seconds)
                    if self._local_start > start + _LATE_FACTOR * expected_seconds:
                        for index in indices:
                            if index not in self._results:
                                return index
                self._condition.wait(_POLL_SECONDS)
        return None

    def _project_seconds(self) -> float:
        """Return the time on tasks so far, with an estimate for those that are pending."""
        now = time.perf_counter()
        task_seconds = self._mean_seconds if self._local_count else now - self._start
        if now - self._start < MIN_PROJECTED_SECONDS:
            task_seconds = 0.0
        return self._pool.task_seconds + now - self._start + len(self._pending) * task_seconds

    def _feed_worker(self, number: int, message: Message) -> None:
        worker = self._pool.workers[number]
        if self._finished.wait(message.byte_count / TRANSFER_BYTES_PER_SECOND):
            return
        min_seconds = 0.0 if worker.is_alive else MIN_START_SECONDS + number * START_INTERVAL_SECONDS
        while self._project_seconds() < min_seconds:
            if self._finished.wait(_START_POLL_SECONDS):
                return
        while not worker.lock.acquire(timeout=_POLL_SECONDS):  # it is starting, or busy with another map
            if self._finished.is_set():
                return
        try:
            worker.load_function(message)
            max_size = 1  # a new worker is slow until it has loaded the compiled kernels
            while self._run_chunk(number, worker, max_size):
                max_size *= 2
            worker.unload_function()
        except Exception:  # it could not start, was killed, or could not unpickle the function
            worker.terminate()
            self._pool.task_seconds = 0.0
        finally:
            worker.lock.release()

    def _run_chunk(self, number: int, worker: Worker, max_size: int) -> bool:
        """Run up to `max_size` pending tasks on `worker`. Return whether there were any, and all of them succeeded."""
        with self._condition:
            if self._finished.is_set() or not self._pending:
                return False
            is_caller_nearly_done = time.perf_counter() - self._local_start > _NEARLY_DONE_SHARE * self._mean_seconds
            if len(self._pending) == 1 and is_caller_nearly_done:  # only the caller can share nested tasks
                return False
            fair_size = len(self._pending) // (2 * self._worker_count + 2)
            size = max(int(min(max_size, fair_size, CHUNK_SECONDS / max(self._mean_seconds, 1e-9))), 1)
            indices = [heapq.heappop(self._pending) for _ in range(size)]
            self._chunks[number] = time.perf_counter(), indices
        results = []
        try:
            results = worker.run_tasks([self._items[index] for index in indices])
        finally:
            with self._condition:
                for index, result in zip(indices, results, strict=False):
                    self._results.setdefault(index, result)
                self._task.completed = len(self._results)
                self._chunks[number] = -np.inf, indices  # any that failed are late at once
                self._condition.notify()
        return len(results) == len(indices)
