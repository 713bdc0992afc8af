"""The run time and the peak memory of a function call."""

import time
import tracemalloc
from typing import NamedTuple

import numpy as np

MIN_TOTAL_SECONDS = 0.3  # a call is repeated until its runs take this long
MAX_TOTAL_SECONDS = 2.0  # after this, not even MIN_REPEATS is required
MIN_REPEATS = 3
MAX_REPEATS = 500


class Timing(NamedTuple):
    """For a peer that timed out, `result` is None and `seconds` is a lower bound."""

    seconds: float
    result: object


def time_once(function):
    start = time.perf_counter()
    result = function()
    return Timing(time.perf_counter() - start, result)


def time_median(function, repeat_count):
    seconds, results = zip(*(time_once(function) for _ in range(repeat_count)), strict=True)
    return Timing(float(np.median(seconds)), results[-1])


def time_fastest(function):
    seconds = []
    while len(seconds) < MAX_REPEATS and sum(seconds) < (
        MAX_TOTAL_SECONDS if len(seconds) < MIN_REPEATS else MIN_TOTAL_SECONDS
    ):
        timing = time_once(function)
        seconds.append(timing.seconds)
    return Timing(min(seconds), timing.result)


def measure_peak_bytes(function):
    """Return the peak allocation of `function` beyond its inputs, NumPy's and numba's arrays included."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
