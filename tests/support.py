"""Shared test helpers: table A, the public data sets, and R as a reference."""

import atexit
import io
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import outlast as ol

ROOT = Path(__file__).parents[1]
TABLE_A = ROOT / "tests" / "fixtures" / "table_a.csv"
DATA_DIRECTORY = Path(os.environ.get("OUTLAST_DATA", ROOT.parent / "shared" / "data"))
SUPPORT_LEAKY_COLUMNS = "sno,hospdead,slos,charges,totcst,totmcst,avtisst,dnr,dnrday,sfdm2,surv2m,surv6m,prg2m,prg6m"

# The maximum-likelihood fit of x + group on table A, and the curve of a new subject, from R 4.2.2 with survival 3.5-3.
TABLE_A_COEF = [0.8920478, 0.6689807, 0.3978611]
TABLE_A_SE = [0.4520727, 0.8749986, 0.8326804]
NEW_SUBJECT = pd.DataFrame({"x": [0.5], "group": ["b"]})
NEW_SUBJECT_TIMES = [1, 5, 7.5, 8, 13]
NEW_SUBJECT_SURVIVAL = [1, 0.6601640, 0.5653051, 0.3021201, 0.01435383]


def build_table_b():
    """Table B: 14 synthetic rows. In R, age has the coefficient 0.06638355 and the standard error 0.03664109."""
    return pd.DataFrame(
        {
            "time": [4.2, 7.9, 11.5, 13.0, 18.4, 22.1, 25.7, 30.3, 34.8, 41.0, 47.6, 52.9, 60.2, 66.5],
            "event": [1, 1, 0, 1, 1, 1, 0, 1, 1, 0, 1, 0, 1, 0],
            "age": [71, 58, 66, 80, 49, 74, 52, 63, 69, 55, 60, 45, 72, 50],
        }
    )


def skip_unavailable(reason):
    """Skip the test for a missing dependency, or fail it if OUTLAST_REQUIRE_ALL is set, as in CI."""
    (pytest.fail if os.environ.get("OUTLAST_REQUIRE_ALL") else pytest.skip)(reason)


def get_data_file(name):
    if name == "table_a":
        return TABLE_A
    if not (DATA_DIRECTORY / name).exists():
        skip_unavailable(f"{name} is not in the data directory")
    return DATA_DIRECTORY / name


def fit_table_a(table, columns=("x", "group"), entry=None, fit=None, **options):
    """Fit `Cox` on table A or a modified copy, by default uncorrected. `fit` has the arguments of `Cox.fit`."""
    y = ol.Outcome(table["time"], table["event"], entry=entry)
    return ol.Cox(**{"correction": None} | options).fit(table[list(columns)], y, **(fit or {}))


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=tolerance, atol=1e-12)


# Starting R takes longer than most tests, so one process reads directory names and runs the script in each.
# It forks for each, so that scripts share no state.
_R_LOOP = """
library(survival); library(splines); invisible(loadNamespace("glmnet"))
run_script <- function(directory) {
    sink(file.path(directory, "out"))
    on.exit(sink())
    source(file.path(directory, "script.R"))
    "done"
}
requests <- file("stdin", "r")
cat("ready\\n")
while (length(directory <- readLines(requests, 1))) {
    cat(gsub("\\n", " ", parallel::mccollect(parallel::mcparallel(run_script(directory)))[[1]]), "\\n")
}
"""


@cache
def _start_r():
    if not shutil.which("Rscript"):
        return None
    process = subprocess.Popen(["Rscript", "-e", _R_LOOP], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process if process.stdout.readline() == "ready\n" else None


def evaluate_in_r(file, setup, **expressions):
    """Evaluate expressions in R with the file read as `d`. Each result is flattened in row-major order."""
    r = _start_r() or skip_unavailable("R with survival and glmnet is not installed")
    lines = [f'cat(format(c(t({code})), digits = 17), "\\n")' for code in expressions.values()]
    with tempfile.TemporaryDirectory() as directory:
        start = f'setwd(r"({Path.cwd()})"); d <- read.csv(r"({file})")'
        Path(directory, "script.R").write_text("\n".join([start, setup, *lines]))
        print(directory, file=r.stdin, flush=True)
        assert (status := r.stdout.readline().strip()) == "done", status
        output_lines = Path(directory, "out").read_text().splitlines()
    rows = [np.loadtxt(io.StringIO(line.replace("NA", "nan")), ndmin=1) for line in output_lines]
    return dict(zip(expressions, rows, strict=True))
