"""Default fits and reports on a table of 15 columns, with text and missing values, and on ten times its rows."""

import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import outlast as ol
from outlast.report import write_report

from .reporting import format_duration, print_header, print_row
from .timing import time_once

ROW_COUNT = 2000
MAX_FIT_SECONDS, MAX_REPORT_SECONDS = 2.0, 5.0
MAX_TIME_GROWTH = 13
LEVELS = {"sex": 2, "smoking": 3, "stage": 4, "treatment": 2}
MISSING_SHARES = {"x0": 0.05, "x3": 0.1, "x6": 0.2, "x9": 0.1, "smoking": 0.05}


class Study(NamedTuple):
    estimator: object
    X: pd.DataFrame
    y: object
    roles: dict

    def fit_model(self):
        return self.estimator.fit(self.X, self.y, **self.roles)


def simulate_covariates(row_count, rng):
    """Return the table, and two linear predictors of its complete values."""
    values = 0.5 * rng.standard_normal((row_count, 1)) + 0.87 * rng.standard_normal((row_count, 15))
    table = pd.DataFrame(values[:, :11]).add_prefix("x")
    for index, (name, count) in enumerate(LEVELS.items(), start=11):
        codes = np.digitize(values[:, index], np.linspace(-1.5, 1.5, count + 1)[1:-1])
        table[name], values[:, index] = np.array(list("abcd"))[codes], codes - codes.mean()
    for name, share in MISSING_SHARES.items():
        table[name] = table[name].mask(rng.random(row_count) < share)
    effects = rng.normal(0.0, 0.3, (2, 15)) * (rng.random((2, 15)) < 0.6)
    return table, effects @ values.T


def simulate_study(name, row_count, seed):
    """Return data that suit the model `name`."""
    rng = np.random.default_rng(seed)
    X, (eta, other_eta) = simulate_covariates(row_count, rng)
    time, other_time = rng.exponential(np.exp([-eta, -other_eta]))
    end, roles = rng.uniform(0.2, 2.5, row_count), {}

    def censor_times(time):
        return ol.Outcome(np.minimum(time, end), time <= end)

    match name:
        case "Cox" | "Parametric" | "LatentClassCox, one class":
            y = censor_times(time)
        case "LatentClassCox":
            y = censor_times(
                np.where(rng.random(row_count) < 0.6, time * np.exp(-eta), rng.exponential(np.exp(2 * eta)))
            )
        case "CureCox":
            end *= 10
            y = censor_times(np.where(rng.random(row_count) < expit(other_eta - 0.5), np.inf, time**0.5))
        case "FrailtyCox":
            roles["cluster"] = cluster = rng.integers(row_count // 10, size=row_count)
            y = censor_times(time / rng.gamma(2.0, 0.5, row_count)[cluster])
        case "Cox, intervals":
            visits = np.cumsum(rng.uniform(0.1, 0.4, (row_count, 6)), axis=1)
            lower = np.where(visits < time[:, None], visits, 0.0).max(axis=1)
            y = ol.Outcome.interval(lower, np.where(visits >= time[:, None], visits, np.inf).min(axis=1))
        case "CauseSpecificCox" | "FineGray":
            times = np.array([end, time, 2 * other_time])
            y = ol.Outcome.competing(times.min(axis=0), times.argmin(axis=0))
        case "Logistic":
            y = eta + rng.logistic(size=row_count) > 1
        case "Ordinal":
            y = np.digitize(eta + rng.logistic(size=row_count), [-1.0, 0.3, 1.5])
        case "Linear":
            y = eta + rng.standard_normal(row_count)
        case "Poisson":
            y = rng.poisson(np.exp(eta / 2))
    return Study(getattr(ol, name.partition(",")[0])(), X, y, roles)


MODELS = (
    *("Cox", "CauseSpecificCox", "FineGray", "Parametric", "Logistic", "Ordinal", "Linear", "Poisson"),
    *("Cox, intervals", "FrailtyCox", "CureCox", "LatentClassCox", "LatentClassCox, one class"),
)


def time_study(study):
    """Return the seconds of the fit and of its report."""
    seconds, model = time_once(study.fit_model)
    with tempfile.TemporaryDirectory() as directory:
        report = partial(write_report, model, study.X, study.y, Path(directory, "page.html"), **study.roles)
        return seconds, time_once(report).seconds


def run(options, checker):
    """--only is matched against the model. Each is run once beforehand, so compilation and imports are not timed."""
    warnings.simplefilter("ignore")
    print_header("Model", "Fit", "Report", "Fit, 10x rows", "Report, 10x rows")
    for name in filter(options.is_selected, MODELS):
        time_study(simulate_study(name, ROW_COUNT // 4, options.seed))
        small, large = (time_study(simulate_study(name, count, options.seed)) for count in (ROW_COUNT, 10 * ROW_COUNT))
        limits = MAX_FIT_SECONDS, MAX_REPORT_SECONDS, *(MAX_TIME_GROWTH * seconds for seconds in small)
        pairs = zip((*small, *large), limits, strict=True)
        print_row(name, *(checker.check(format_duration(seconds), seconds <= limit) for seconds, limit in pairs))
