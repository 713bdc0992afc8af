"""`outlast fit` on a Parquet file of 20 million rows by 20 columns: its time, and the whole process's peak memory."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from .reporting import format_duration, print_header, print_row
from .timing import time_once

ROW_COUNT = 20_000_000
CHUNK_SIZE = 500_000
TRUTH = np.linspace(-0.3, 0.3, 20)
MAX_GIGABYTES = 2


def write_study(path, row_count):
    """Normal covariates, 30% censored, and no ties: a risk set for each event, which takes the most memory."""
    rng = np.random.default_rng(0)
    writer = None
    for start in range(0, row_count, CHUNK_SIZE):
        X = rng.standard_normal((len(TRUTH), min(CHUNK_SIZE, row_count - start)))
        event_time = rng.exponential(np.exp(-TRUTH @ X))
        censoring_time = rng.exponential(2.8, X.shape[1])
        outcome = {"time": np.minimum(event_time, censoring_time), "event": event_time < censoring_time}
        table = pa.table({f"x{j}": column for j, column in enumerate(X)} | outcome)
        writer = writer or pq.ParquetWriter(path, table.schema, compression="none", use_dictionary=False)
        writer.write_table(table)
    writer.close()


def run_fit(path, *options, is_chunked=None):
    """Return the command's summary, its duration as text, and its peak resident GB. `is_chunked` forces that mode."""
    override = "" if is_chunked is None else f"parquet.is_large = lambda _: {is_chunked}; "
    # Linux's high-water mark. That of `getrusage` would start from this process's own.
    report = "import atexit, sys; atexit.register(lambda: sys.stderr.write(open('/proc/self/status').read()))"
    code = f"{report}; from outlast.cli import main; from outlast.io.tables import parquet; {override}main()"
    command = [sys.executable, "-c", code, "fit", path, "--time", "time", "--event", "event", "--json", *options]
    seconds, process = time_once(lambda: subprocess.run(command, capture_output=True, text=True))
    assert process.returncode == 0, process.stderr
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", process.stderr)[1]) / 1e9
    return pd.DataFrame(json.loads(process.stdout)["summary"]), format_duration(seconds), peak


def run(options, checker):
    print_header("rows", "fitted", "time", "peak memory", "check")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "study.parquet")
        write_study(path, 50_000)
        for is_chunked in (True, False):  # so that compilation is not timed
            run_fit(path, is_chunked=is_chunked)
        write_study(path, ROW_COUNT // 10)
        expected, duration, peak = run_fit(path, is_chunked=False)
        print_row(f"{ROW_COUNT // 10:,}", "in memory", duration, f"{peak:.2f} GB", "")
        summary, duration, peak = run_fit(path, is_chunked=True)
        error = np.max([np.abs(summary[name] - expected[name]) / expected["se"] for name in ("coef", "se")])
        agreement = checker.check(f"within {error:.0e} standard errors of the fit in memory", error < 1e-5)
        print_row(f"{ROW_COUNT // 10:,}", "in chunks", duration, f"{peak:.2f} GB", agreement)
        write_study(path, ROW_COUNT)
        summary, duration, peak = run_fit(path, "--out", Path(directory, "model.outlast"))
        error = np.abs((summary["coef"] - TRUTH) / summary["se"]).max(skipna=False)
        agreement = checker.check(f"within {error:.1f} standard errors of the truth", error < 4)
        memory = checker.check(f"{peak:.2f} GB", peak < MAX_GIGABYTES)
        print_row(f"{ROW_COUNT:,}", "in chunks, and saved", duration, memory, agreement)
