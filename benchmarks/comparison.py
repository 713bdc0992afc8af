"""One job, timed in outlast and in each of its peers.

A peer runs in a subprocess, which is killed once it can no longer be the fastest. Its data are in memory before the
timer starts. A peer's `time(table, timeout)` returns a `Timing`, or None if the peer is not installed.
"""

import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import isolated, timing
from .timing import Timing


@dataclass
class Comparison:
    """`run_outlast` and every peer return the same values, to within `tolerance` times the largest.

    A `tolerance` of None means that they estimate different things. `table` is the data frame for peers in R.
    """

    run_outlast: Callable
    peers: Mapping = field(default_factory=dict)
    table: object = None
    tolerance: float | None = 1e-4
    measure_peak_bytes: Callable = timing.measure_peak_bytes


class Job(NamedTuple):
    """`build_comparison` takes one of `sizes`. `targets` are speed-ups, or None if the peers do less work."""

    title: str
    build_comparison: Callable[..., Comparison]
    sizes: tuple
    targets: tuple | float | None = 2
    complexity: str = "linear"


def time_peer(function, report_first_run):
    first = timing.time_once(function)
    report_first_run()
    if first.seconds > timing.MAX_TOTAL_SECONDS:
        return first
    return min(first, timing.time_fastest(function), key=lambda run: run.seconds)


@dataclass
class PythonPeer:
    """The timed call is `function(prepare(module))`, of which `prepare` is not timed."""

    module_name: str
    function: Callable
    prepare: Callable = lambda module: module

    def time(self, table, timeout):
        try:
            module = import_module(self.module_name)
        except ImportError:
            return None
        receiver, sender = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=self._run_child, args=(module, sender))
        child.start()
        sender.close()
        try:
            receiver.recv()
            return receiver.recv() and receiver.recv() if receiver.poll(timeout) else Timing(timeout, None)
        except EOFError:
            raise RuntimeError(f"{self.module_name} failed") from None
        finally:
            child.kill()
            child.join()

    def _run_child(self, module, sender):
        warnings.simplefilter("ignore")
        prepared = self.prepare(module)
        sender.send("ready")
        seconds, result = time_peer(lambda: self.function(prepared), lambda: sender.send("done once"))
        sender.send(Timing(seconds, np.asarray(result, dtype=float)))


class ExternalPeer:
    """A program, started by a subclass's `build_command(directory, table)`, that reads the file `table` as raw doubles.

    It prints a line when it is ready and another after its first run. It then writes its seconds and its result to the
    file `result`, as raw doubles.
    """

    def time(self, table, timeout):
        with tempfile.TemporaryDirectory() as directory:
            np.asarray(table, dtype=float).T.tofile(Path(directory, "table"))
            command = self.build_command(directory, table)
            if not shutil.which(command[0]):
                return None
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "cwd": directory, "bufsize": 0}
            with subprocess.Popen(command, **options) as process:
                if not process.stdout.readline():
                    return None
                if not multiprocessing.connection.wait([process.stdout], timeout):
                    process.kill()
                    return Timing(timeout, None)
                if process.wait():
                    raise RuntimeError(f"{command[0]} failed")
            output = np.fromfile(Path(directory, "result"))
        return Timing(output[0], output[1:])


@dataclass
class RPeer(ExternalPeer):
    """The table is the data frame `d`, whose columns are attached; those named x... are also the matrix `X`."""

    call: str
    package: str = "survival"
    prepare: str = "NULL"

    def build_command(self, directory, table):
        script = f"""suppressMessages(library({self.package}))
        d <- as.data.frame(matrix(readBin("table", "double", {table.size}), {len(table)}))
        names(d) <- strsplit("{",".join(table.columns)}", ",")[[1]]; X <- as.matrix(d[grep("^x", names(d))])
        attach(d, warn.conflicts = FALSE); invisible({{{self.prepare}}}); run_job <- function() {{{self.call}}}
        time_once <- function() {{start <- Sys.time(); result <<- run_job(); as.numeric(Sys.time() - start, "secs")}}
        cat("ready\\n"); flush(stdout()); first <- time_once(); cat("done once\\n"); flush(stdout()); seconds <- NULL
        while (first < {timing.MAX_TOTAL_SECONDS} && length(seconds) < {timing.MAX_REPEATS} && sum(seconds) <
            (if (length(seconds) < {timing.MIN_REPEATS}) {timing.MAX_TOTAL_SECONDS} else {timing.MIN_TOTAL_SECONDS}))
          seconds <- c(seconds, time_once())
        writeBin(c(min(first, seconds), as.numeric(result)), "result")"""
        Path(directory, "peer.R").write_text(script)
        return ["Rscript", "peer.R"]


class IsolatedPeer(ExternalPeer):
    """A peer in PEER_PYTHON's environment. `prepare(*arguments)`, from `isolated`, returns the call to time."""

    def __init__(self, package, prepare, *arguments):
        self.package = package
        self.prepare = prepare
        self.arguments = arguments

    def build_command(self, directory, table):
        return isolated.build_command(directory, run_isolated_peer, self.prepare, self.arguments)

    def time(self, table, timeout):
        if not isolated.is_installed(self.package):
            return None
        if (peer_timing := super().time(table, timeout)) is None:
            raise RuntimeError(f"{self.prepare.__name__} failed in PEER_PYTHON's environment")
        return peer_timing


def run_isolated_peer(prepare, arguments):
    """Runs in the peers' environment, so this module too must use Python 3.14's syntax and not import outlast."""
    function = prepare(*arguments)
    print("ready", flush=True)
    seconds, result = time_peer(function, lambda: print("done once", flush=True))
    np.r_[seconds, np.ravel(result)].tofile("result")


@dataclass
class AdeliePeer(ExternalPeer):
    """adelie has no wheel for Python 3.14 either, so ADELIE_PYTHON names its Python. `d` holds the table's columns."""

    call: str

    def build_command(self, directory, table):
        script = f"""import os, time, adelie, numpy as np
d = np.fromfile("table").reshape(-1, {len(table)}); print("ready", flush=True); start = time.perf_counter()
{self.call}
seconds = time.perf_counter() - start; print("done once", flush=True); np.array([seconds]).tofile("result"); os._exit(0)
"""
        return [os.environ.get("ADELIE_PYTHON", sys.executable), "-c", script]


def find_fastest_peer(comparison, timeout):
    """Return its name and timing, or None. Listing the likely fastest peer first shortens the others' timeout."""
    timings = {}
    for name, peer in comparison.peers.items():
        if (peer_timing := peer.time(comparison.table, timeout)) is not None:
            timings[name] = peer_timing
            timeout = min(timeout, 1.3 * peer_timing.seconds + 0.5)
    return min(timings.items(), key=lambda item: item[1].seconds, default=None)
