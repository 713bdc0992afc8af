"""Bootstraps, imputation and cross-validation on one core and on all, and the default Cox fit of PhysioNet's stays."""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

import outlast as ol
from outlast.numerics.parallel import get_worker_count, limit_workers
from outlast.numerics.tasks import map_tasks, stop_workers

from .options import DATA_DIRECTORY
from .reporting import format_duration, print_header, print_row
from .timing import time_once
from .waiting import simulate_study

MIN_SPEEDUP = 1.7
WARM_UP_SECONDS = 10.0  # for compilation, and for the workers to start
FOLLOW_UP_DAYS = 30


def read_last_values():
    """Return the last value of each of 41 parameters in 4,000 stays, uncleaned, and death by day 30."""
    directory = DATA_DIRECTORY / "physionet2012"
    stays = pd.read_csv(directory / "outcomes.csv", index_col="RecordID")
    records = pd.read_csv(directory / "set_a_long.csv.gz").query("Value != -1")
    X = records.groupby(["RecordID", "Parameter"])["Value"].last().unstack().reindex(stays.index)
    days = stays["Survival"].where(stays["Survival"] >= 0, np.inf).to_numpy()
    return X.reset_index(drop=True), ol.Outcome(np.clip(days, 0.5, FOLLOW_UP_DAYS), days <= FOLLOW_UP_DAYS)


def summarize_cox(X, y, n_jobs, **options):
    return ol.Cox(n_jobs=n_jobs, **options).fit(X, y).summary()


def build_simulated_bootstrap(seed):
    study = ol.simulate.cox_study(600, 400, random_state=seed)
    return partial(summarize_cox, study.X, study.y, correction="bootstrap")


def build_imputation(seed):
    study = simulate_study("Cox", 10_000, seed)
    return partial(summarize_cox, study.X, study.y, imputations=100)


def build_cross_validation(seed):
    study = simulate_study("Cox", 10_000, seed)
    return lambda n_jobs: pd.DataFrame(ol.evaluate(ol.Cox(), study.X, study.y, n_jobs=n_jobs))


def build_independent_fits(seed):
    """No part of this job is serial, so its speedup is the most that the machine allows."""
    study = simulate_study("Cox", 10_000, seed)
    X = study.X.select_dtypes("number").fillna(0.0)

    def fit_models(n_jobs):
        with limit_workers(n_jobs):
            return pd.concat(map_tasks(lambda _: summarize_cox(X, study.y, -1), range(60)))

    return fit_models


JOBS = {
    "60 separate Cox fits, for reference": build_independent_fits,
    "Bootstrap, Cox, 600 x 400": build_simulated_bootstrap,
    "100 imputations, Cox, 10,000 x 15": build_imputation,
    "Cross-validation with imputation, Cox, 10,000 x 15": build_cross_validation,
    "PhysioNet, default Cox, 4,000 x 41": lambda _: partial(summarize_cox, *read_last_values()),
}


def run(options, checker):
    """--only is matched against the job."""
    warnings.simplefilter("ignore")
    cores = f"{get_worker_count()} cores"
    print_header("Job", "1 core", f"{cores}, workers starting", f"{cores}, workers running", "Speedup", "Identical")
    for name, build_job in options.select_items(JOBS):
        if name.startswith("PhysioNet") and not (DATA_DIRECTORY / "physionet2012").exists():
            print_row(name, "skipped: set OUTLAST_DATA to the data directory")
            continue
        job = build_job(options.seed)
        deadline = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < deadline:
            job(n_jobs=-1)
        running = time_once(partial(job, n_jobs=-1))
        stop_workers()
        serial, starting = (time_once(partial(job, n_jobs=n_jobs)) for n_jobs in (1, -1))
        speedup = serial.seconds / running.seconds
        is_identical = serial.result.equals(starting.result) and serial.result.equals(running.result)
        print_row(
            name,
            *(format_duration(timing.seconds) for timing in (serial, starting, running)),
            checker.check(f"{speedup:.2f}x", speedup >= MIN_SPEEDUP or build_job is build_independent_fits),
            checker.check("yes" if is_identical else "no", is_identical),
        )
