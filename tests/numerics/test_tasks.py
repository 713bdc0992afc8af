"""Tasks give the same results, warnings and errors in the caller and in a worker process."""

import os
import signal
import subprocess
import sys
import time
import warnings

import joblib
import numpy as np
import pytest

from outlast.errors import InputError
from outlast.numerics import linalg, parallel, tasks
from outlast.numerics.parallel import get_worker_count, limit_workers, map_in_parallel
from outlast.numerics.tasks import map_tasks

TIMEOUT_SECONDS = 120


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(parallel, "_count_cores", lambda: 4)


def list_process_ids(function, count):
    """Map `function` over `range(count)` with the worker taking part, and return the process of each task."""
    caller = os.getpid()

    def run_task(index):
        if os.getpid() == caller:
            time.sleep(0.1)
        function(index, os.getpid() != caller)
        return os.getpid()

    return map_tasks(run_task, range(count))


@pytest.fixture
def ready_worker(monkeypatch):
    monkeypatch.setattr(tasks, "MIN_START_SECONDS", 0.0)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with limit_workers(2):
        while len(set(list_process_ids(lambda *_: None, 3))) < 2:
            assert time.monotonic() < deadline
        yield


@pytest.mark.parametrize(("n_jobs", "expected"), [(-1, 4), (-2, 3), (-9, 1), (1, 1), (6, 6), (None, 1)])
def test_n_jobs_follows_scikit_learn(four_cores, n_jobs, expected):
    with limit_workers(n_jobs):
        assert get_worker_count() == expected
    assert get_worker_count() == 4


def test_none_follows_joblib_configuration():
    with joblib.parallel_config(n_jobs=3), limit_workers(None):
        assert get_worker_count() == 3


@pytest.mark.parametrize("n_jobs", [0, 1.5, "all", True])
def test_invalid_n_jobs_is_named(n_jobs):
    with pytest.raises(InputError, match="n_jobs must be"), limit_workers(n_jobs):
        pass


def test_nested_work_cannot_exceed_the_outer_limit(four_cores):
    def count_workers(n_jobs):
        with limit_workers(n_jobs):
            return get_worker_count()

    with limit_workers(2):
        assert [count_workers(n_jobs) for n_jobs in (-1, 8, 1)] == [2, 2, 1]
    assert map_in_parallel(count_workers, [-1, 8]) == [1, 1]
    assert map_tasks(count_workers, [-1, 8]) == [2, 2]


def test_block_sums_do_not_depend_on_the_workers(three_threads):
    X = np.random.default_rng(0).normal(size=(1001, 5))

    def compute_products(n_jobs):
        with limit_workers(n_jobs):
            return linalg.compute_gram(X), linalg.rmatvec(X, X[:, 0]), linalg.centre_columns(X, np.arange(1001))[1]

    np.testing.assert_equal(compute_products(1), compute_products(3))


def test_short_map_starts_no_process():
    tasks.stop_workers()
    with limit_workers(2):
        assert map_tasks(abs, [-1, -2, -3]) == [1, 2, 3]
    assert not any(worker.is_alive for worker in tasks._get_pool(os.getpid()).workers.values())


def test_worker_sums_a_strided_view_as_the_caller_does(ready_worker):
    view = np.random.default_rng(0).normal(size=(300, 400)).T[::-2, 1:]

    def sum_view(rng):
        time.sleep(0.02)
        return view.strides, view.sum() + rng.random(), os.getpid()

    results = map_tasks(sum_view, np.random.default_rng(1).spawn(20))
    expected = [sum_view(rng)[:2] for rng in np.random.default_rng(1).spawn(20)]
    assert [result[:2] for result in results] == expected
    assert len({result[2] for result in results}) == 2


def test_worker_warnings_reach_the_caller(ready_worker):
    with pytest.warns(UserWarning, match="task") as caught:
        process_ids = list_process_ids(lambda index, _: warnings.warn(f"task {index}", stacklevel=1), 6)
    assert sorted(str(warning.message) for warning in caught) == [f"task {index}" for index in range(6)]
    assert len(set(process_ids)) == 2


def test_error_is_that_of_the_first_failing_item(ready_worker):
    def raise_error(index, _):
        if index:
            raise InputError(f"task {index}")

    with pytest.raises(InputError, match="task 1"):
        list_process_ids(raise_error, 6)


def test_unpicklable_function_runs_serially(ready_worker):
    generator = (index for index in range(3))
    assert map_tasks(lambda index: generator and os.getpid(), range(3)) == [os.getpid()] * 3


def test_caller_repeats_the_tasks_of_a_worker_that_dies(ready_worker):
    assert set(list_process_ids(lambda _, is_worker: is_worker and os._exit(1), 4)) == {os.getpid()}


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT to a process group")
def test_unguarded_script_runs_once_and_stops_on_ctrl_c(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time\n"
        "from outlast.numerics.parallel import limit_workers\n"
        "from outlast.numerics.tasks import map_tasks\n"
        "print('started', flush=True)\n"
        "caller = os.getpid()\n"
        "def run_task(index):\n"
        "    if os.getpid() != caller:\n"
        "        print('worker', flush=True)\n"
        "    time.sleep(600)\n"
        "with limit_workers(2):\n"
        "    map_tasks(run_task, range(4))\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], process_group=0, **pipes) as process:
        assert [process.stdout.readline().strip() for _ in range(2)] == ["started", "worker"]
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)  # the worker also holds the pipes
    assert not output
    assert errors.count("KeyboardInterrupt") == 1
