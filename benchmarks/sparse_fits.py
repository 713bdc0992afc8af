"""Time and peak memory of whole fits to sparse tables of codes.

Each fit runs in a process of its own, whose peak includes the interpreter and the table. SPARSE_SCALE multiplies the
numbers of rows: 0.1 gives a quick run.
"""

import os
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy import sparse

import outlast as ol

from .reporting import format_duration, print_header, print_row

SCALE = float(os.environ.get("SPARSE_SCALE", 1))
LASSO, UNCORRECTED = {"penalty": "lasso"}, {"correction": None}
# The options, rows, columns and codes per row, the exponent of their Zipf law, and any mean censoring time.
JOBS = {
    "lasso, 0.4%": (LASSO, 100_000, 5000, 20, 0.0),
    "lasso, 0.4%, ten times the rows": (LASSO, 1_000_000, 5000, 20, 0.0),
    "lasso, 0.2%": (LASSO, 1_000_000, 20_000, 40, 0.0),
    "maximum likelihood": (UNCORRECTED, 20_000, 500, 10, 0.0),
    "maximum likelihood, ten times the rows": (UNCORRECTED, 200_000, 500, 10, 0.0),
    "default, rare codes": ({}, 100_000, 5000, 20, 1.15, 0.11),
}
EFFECT_COUNT = 50
MAX_TIME_RATIO, MAX_MEMORY_RATIO = 13, 11


def simulate_codes(row_count, width, code_count, exponent, censoring_mean=0.5, *, rng):
    """Return indicators of codes, and days to an event that by default about a third of the rows have."""
    frequencies = np.cumsum(np.arange(1.0, width + 1) ** -exponent)
    indices = np.searchsorted(frequencies, rng.uniform(0, frequencies[-1], row_count * code_count)).astype(np.int32)
    pointers = np.arange(0, len(indices) + 1, code_count, dtype=np.int32)
    X = sparse.csr_array((np.ones(len(indices)), indices, pointers), (row_count, width))
    X.sum_duplicates()
    X.data[:] = 1.0
    coef = np.zeros(width)
    coef[rng.choice(width // 5, EFFECT_COUNT, replace=False)] = rng.normal(0, 0.8, EFFECT_COUNT)
    eta = X @ coef
    times, censoring = rng.exponential(np.exp(eta.mean() - eta)), rng.exponential(censoring_mean, row_count)
    return X, np.ceil(2000 * np.minimum(times, censoring)), times < censoring


def write_table(directory, seed, *design):
    X, days, event = simulate_codes(*design, rng=np.random.default_rng(seed))
    sparse.save_npz(directory / "X.npz", X, compressed=False)
    np.savez(directory / "y.npz", days, event)


def measure_fit(directory, options):
    """Return the CPU seconds of the fit, the bytes of its table, and the peak resident bytes of this process."""
    warnings.simplefilter("ignore")
    warm_X, *warm_y = simulate_codes(8000, 300, 4, 0.0, rng=np.random.default_rng(0))
    ol.Cox(**options).fit(warm_X, ol.Outcome(*warm_y))
    X, y = sparse.load_npz(directory / "X.npz"), ol.Outcome(*np.load(directory / "y.npz").values())
    start = time.process_time()
    ol.Cox(**options, n_jobs=1).fit(X, y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time() - start, X.data.nbytes + X.indices.nbytes + X.indptr.nbytes, peak


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(options, checker):
    print_header("Cox fit", "Rows x columns", "CPU time", "Table", "Peak memory", "Against a tenth of the rows")
    results = {}
    for name, (fit_options, row_count, width, *design) in options.select_items(JOBS):
        row_count = round(SCALE * row_count)
        with tempfile.TemporaryDirectory() as directory:
            run_in_new_process(write_table, Path(directory), options.seed, row_count, width, *design)
            seconds, table_bytes, peak = results[name] = run_in_new_process(measure_fit, Path(directory), fit_options)
        memory, ratios = f"{peak / 1e6:,.0f} MB", ""
        if fit_options is LASSO:
            limit = 4 * table_bytes + 500e6
            memory = checker.check(f"{memory} of {limit / 1e6:,.0f}", peak <= limit)
        if (base := results.get(name.removesuffix(", ten times the rows"))) is not results[name] and base:
            time_ratio, memory_ratio = seconds / base[0], peak / base[2]
            is_met = time_ratio <= MAX_TIME_RATIO and memory_ratio <= MAX_MEMORY_RATIO
            ratios = checker.check(f"{time_ratio:.1f}x the time, {memory_ratio:.1f}x the memory", is_met)
        shape = f"{row_count:,} x {width:,}"
        print_row(name, shape, format_duration(seconds), f"{table_bytes / 1e6:,.0f} MB", memory, ratios)
