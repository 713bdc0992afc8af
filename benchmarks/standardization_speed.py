"""The CPU time of `standardize_survival` with standard errors, beside riskRegression's `ate`. Fitting is not timed."""

import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import outlast as ol

from .reporting import format_duration, print_header, print_row

ROW_COUNTS, PEER_ROW_COUNTS = (1000, 3000, 25_000, 100_000), (1000, 3000)
COVARIATE_COUNT, TIMES = 10, (0.25, 0.5, 1.0)
MIN_SPEEDUP = 5
MAX_GROWTH = 1.5  # of the time per row, between the two largest tables
PEER_SCRIPT = f"""
suppressMessages({{library(survival); library(riskRegression); data.table::setDTthreads(1)}})
for (file in commandArgs(TRUE)) {{
    d <- read.csv(file); d$arm <- factor(d$arm)
    fit <- coxph(reformulate(setdiff(names(d), c("time", "event")), "Surv(time, event)"), d, x = TRUE)
    fit$call$formula <- formula(fit)
    standardize <- function()
        ate(fit, data = d, treatment = "arm", times = c{TIMES}, product.limit = FALSE, verbose = FALSE)
    if (file == commandArgs(TRUE)[1]) standardize()  # loads the code that it needs
    seconds <- sum(system.time(result <- standardize())[1:2])
    cat(seconds, format(-result$diffRisk$estimate[{len(TIMES)}], digits = 15), result$diffRisk$se[{len(TIMES)}], "\\n")
}}
"""


def simulate_table(row_count, seed):
    study = ol.simulate.cox_study(row_count, COVARIATE_COUNT, random_state=seed)
    X = pd.DataFrame(study.X).add_prefix("x").rename(columns={"x0": "arm"})
    return X.assign(arm=1 * (X["arm"] > 0)), study.y


def measure_cpu_time(function, repeat_count):
    """Return the fewest CPU seconds of `function`, over all its threads, and its result."""
    seconds = []
    for _ in range(repeat_count):
        start = time.process_time()
        result = function()
        seconds.append(time.process_time() - start)
    return min(seconds), result


def time_peer(seed):
    """Return the seconds, last difference and its standard error by row count; empty without riskRegression."""
    if not shutil.which("Rscript"):
        return {}
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, f"{count}.csv") for count in PEER_ROW_COUNTS]
        for file, count in zip(files, PEER_ROW_COUNTS, strict=True):
            X, y = simulate_table(count, seed)
            X.assign(time=y.time, event=1 * y.event).to_csv(file, index=False)
        (script := Path(directory, "peer.R")).write_text(PEER_SCRIPT)
        process = subprocess.run(["Rscript", script, *files], capture_output=True, text=True, check=False)
    if process.returncode:
        print(f"riskRegression did not run: {process.stderr.strip()}\n")
        return {}
    return dict(zip(PEER_ROW_COUNTS, np.loadtxt(process.stdout.splitlines()), strict=True))


def run(options, checker):
    peer, seconds_per_row = time_peer(options.seed), []
    print_header(
        "Rows",
        "Three times",
        "With the RMST",
        "`ate`, three times",
        "Speed-up",
        "Gap in the difference",
        "Ratio of its standard errors",
    )
    for count in ROW_COUNTS:
        X, y = simulate_table(count, options.seed)
        standardize = partial(ol.Cox(correction=None).fit(X, y).standardize_survival, X, "arm", TIMES)
        seconds, table = measure_cpu_time(standardize, 3)
        rmst_seconds = measure_cpu_time(partial(standardize, TIMES[-1]), 2)[0]
        seconds_per_row.append(np.array([seconds, rmst_seconds]) / count)
        cells = [""] * 4
        if count in peer:
            peer_seconds, estimate, se = peer[count]
            row, speedup = table[table["estimand"] == "survival_difference"].iloc[-1], peer_seconds / seconds
            cells = [
                format_duration(peer_seconds),
                checker.check(f"{speedup:.0f}x", speedup >= MIN_SPEEDUP),
                f"{abs(row['estimate'] - estimate):.0e}",
                f"{row['se'] / se:.3f}",
            ]
        print_row(f"{count:,}", format_duration(seconds), format_duration(rmst_seconds), *cells)
    growth = max(seconds_per_row[-1] / seconds_per_row[-2])
    print(f"\nTime per row, largest table over the one before: {checker.check(f'{growth:.2f}', growth <= MAX_GROWTH)}")
