"""Worker processes, and the messages that they exchange with the caller.

loky starts them, so they do not import `__main__` and a script needs no guard. Its executor is not used, because it
cannot tell whether a worker has finished its imports, and it waits for the workers when the interpreter exits.
"""

import io
import pickle
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from joblib.externals.loky.backend import get_context
from numpy.lib.array_utils import byte_bounds

IDLE_TIMEOUT_SECONDS = 300.0
MAX_COPIED_CELLS = 10_000_000  # of a view or a memory map, which is copied even if no worker receives it
_ENVIRONMENT = frozendict(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


class Message(NamedTuple):
    """A pickle, and the memory of its contiguous arrays, which is not copied until the message is sent."""

    header: bytes
    buffers: list[memoryview]

    @property
    def byte_count(self) -> int:
        return len(self.header) + sum(buffer.nbytes for buffer in self.buffers)


class TaskResult(NamedTuple):
    """The `value` of a task, and the message, category, file name and line number of each warning that it raised."""

    value: Any
    warnings: tuple[tuple[str, type[Warning], str, int], ...] = ()


class _StridePickler(cloudpickle.Pickler):
    """Keeps the strides of a view, which determine the order of a sum and so its rounding."""

    def reducer_override(self, value: object) -> object:
        if not isinstance(value, np.ndarray) or (type(value) is np.ndarray and value.flags.forc):
            return super().reducer_override(value)
        if value.size > MAX_COPIED_CELLS:
            raise pickle.PicklingError(f"An array of {value.size:,} cells is too large to copy for a worker.")
        if type(value) is np.ndarray and value.dtype.kind == "f":
            lower, upper = byte_bounds(value)
            return _restore_view, (value.copy(), value.strides, value.ctypes.data - lower, upper - lower)
        return super().reducer_override(value)


def _restore_view(values: np.ndarray, strides: tuple[int, ...], offset: int, byte_count: int) -> np.ndarray:
    view = np.ndarray(values.shape, values.dtype, np.empty(byte_count, np.uint8), offset, strides)
    view[...] = values
    return view


def encode_message(value: object) -> Message:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _StridePickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    return Message(stream.getvalue(), [buffer.raw() for buffer in buffers])


def _send_message(connection: Connection, message: Message) -> None:
    connection.send((message.header, [buffer.nbytes for buffer in message.buffers]))
    connection.send_bytes(b"".join(message.buffers))


def _receive_value(connection: Connection) -> Any:
    header, sizes = connection.recv()
    content = np.frombuffer(connection.recv_bytes(), np.uint8)
    ends = np.cumsum(sizes, dtype=np.int64)
    return pickle.loads(
        header, buffers=[content[end - size : end].copy() for size, end in zip(sizes, ends, strict=True)]
    )


class Worker:
    """A process that is started on first use, and again after it has exited. Hold `lock` while using it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: Any = None
        self._connection: Connection

    @property
    def is_alive(self) -> bool:
        return self._process is not None and bool(self._process.is_alive())

    def load_function(self, function: Message) -> None:
        """Send the function for `run_tasks`, and wait until the process has imported all that it needs."""
        if not self.is_alive:
            context = get_context("loky")
            self._connection, remote = context.Pipe()
            with remote:
                process = context.Process(target=_serve_tasks, args=(remote,), env=dict(_ENVIRONMENT), daemon=True)
                process.start()
            self._process = process
        _send_message(self._connection, function)
        self._connection.recv()

    def run_tasks(self, items: list[Any]) -> list[TaskResult]:
        """Return the results of `items`, up to the first that raises an exception."""
        _send_message(self._connection, encode_message(items))
        results: list[TaskResult] = _receive_value(self._connection)
        return results

    def unload_function(self) -> None:
        _send_message(self._connection, encode_message(None))

    def terminate(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.join()


def _serve_tasks(connection: Connection) -> None:
    """The main function of a worker. It returns when the worker is idle for too long, or when the caller has exited."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller handles Ctrl-C
    # The caller repeats any task that a worker does not complete, and so reports the exception itself.
    with suppress(Exception):
        while connection.poll(IDLE_TIMEOUT_SECONDS):
            _serve_function(connection, _receive_value(connection))


def _serve_function(connection: Connection, function: Callable[[Any], Any]) -> None:
    connection.send(None)
    while (items := _receive_value(connection)) is not None:
        results = []
        with suppress(Exception), redirect_stderr(io.StringIO()):  # without a terminal, there is no progress line
            for item in items:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    value = function(item)
                raised = tuple((str(each.message), each.category, each.filename, each.lineno) for each in caught)
                results.append(TaskResult(value, raised))
        _send_message(connection, encode_message(results))
