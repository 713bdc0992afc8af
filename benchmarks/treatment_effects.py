"""The bias and coverage of standardised differences at p/N = 0.25, by default and by maximum likelihood.

Each study has 200 patients, a treatment with a hazard ratio of 0.5, and 49 normal covariates whose true predictor has a
standard deviation of 1. About 40% are censored. In a confounded study, patients at higher risk are treated more often.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import outlast as ol

from .reporting import print_header, print_row
from .simulation import format_estimate, run_studies, summarize_metrics

ROW_COUNT, COVARIATE_COUNT, EFFECT_COUNT = 200, 49, 24
LOG_HAZARD_RATIO = np.log(0.5)
HORIZON, MAX_CENSORING_TIME = 1.0, 3.6
MISSING_SHARE = 0.2  # of the cells of every third covariate
COMPETING_HAZARD = 0.25
SLOPE_BAND, COVERAGE_BAND = (0.95, 1.05), (0.935, 0.965)


@dataclass(frozen=True)
class Setting:
    """Attributes:
    mle_count: The number of the studies that are also fitted by maximum likelihood.
    confounding: The log odds ratio of treatment per unit of a score that correlates 0.7 with the predictor.
    missing: What the probability of a missing value depends on: "treatment" or "outcome".
    """

    study_count: int
    mle_count: int
    confounding: float = 0.0
    missing: str | None = None
    build_model: Callable = ol.Cox
    competing_hazard: float = 0.0


# The default number of imputations, about 300 here, differs only in its smaller Monte Carlo error.
build_imputing_cox = partial(ol.Cox, imputations=10)
SETTINGS = {
    "trial": Setting(1000, 1000),
    "confounded": Setting(1000, 1000, 1.0),
    "trial, missing": Setting(296, 50, 0.0, "treatment", build_imputing_cox),
    "confounded, missing": Setting(295, 50, 1.0, "treatment", build_imputing_cox),
    "confounded, Weibull": Setting(236, 200, 1.0, build_model=partial(ol.Parametric, "weibull")),
    "confounded, cause-specific": Setting(118, 100, 1.0, None, ol.CauseSpecificCox, COMPETING_HAZARD),
    "confounded, missing by outcome": Setting(59, 20, 1.0, "outcome", build_imputing_cox),
}


def simulate_study(setting, rng):
    covariates = rng.standard_normal((ROW_COUNT, COVARIATE_COUNT))
    coef = np.r_[rng.standard_normal(EFFECT_COUNT), np.zeros(COVARIATE_COUNT - EFFECT_COUNT)]
    eta = covariates @ coef / np.linalg.norm(coef)
    arm = 1.0 * (rng.random(ROW_COUNT) < expit(setting.confounding * (eta + covariates[:, -1]) / np.sqrt(2)))
    hazard = np.exp(eta + LOG_HAZARD_RATIO * arm)
    time = rng.exponential(1 / (hazard + setting.competing_hazard))
    censoring_time = rng.uniform(0, MAX_CENSORING_TIME, ROW_COUNT)
    event, time = time <= censoring_time, np.minimum(time, censoring_time)
    y = ol.Outcome(time, event)
    if setting.competing_hazard:
        is_competing = rng.random(ROW_COUNT) * (hazard + setting.competing_hazard) > hazard
        y = ol.Outcome.competing(time, event * (1 + is_competing))
    if setting.missing:
        driver = event - event.mean() if setting.missing == "outcome" else arm - arm.mean()
        incomplete = covariates[:, ::3]
        incomplete[rng.random(incomplete.shape) < MISSING_SHARE * (1 + driver[:, None])] = np.nan
    return pd.DataFrame(covariates).add_prefix("x").assign(arm=arm), y


def compute_truth(setting):
    """Return the population's values of the estimands, by Gauss-Hermite quadrature over the predictor."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    hazard = np.exp(nodes + LOG_HAZARD_RATIO * np.array([[0], [1]]))
    total = hazard + setting.competing_hazard
    risk = -np.expm1(-total * HORIZON)
    incidence, time_lost = np.array([risk, HORIZON - risk / total]) * (hazard / total) @ weights / weights.sum()
    ratio = incidence[1] / incidence[0]
    if setting.competing_hazard:
        return {
            "incidence_difference": -np.ptp(incidence),
            "time_lost_difference": -np.ptp(time_lost),
            "risk_ratio": ratio,
            "incidence": incidence[1],
        }
    return {
        "survival_difference": np.ptp(incidence),
        "rmst_difference": np.ptp(time_lost),
        "risk_ratio": ratio,
        "survival": 1 - incidence[1],
    }


def measure_model(setting, model, X):
    cause = 1 if setting.competing_hazard else None
    table = model.standardize_survival(X, "arm", [HORIZON], HORIZON, cause=cause)
    rows, metrics = table[table["level"] == "1"].set_index("estimand"), {}
    for estimand, truth in compute_truth(setting).items():
        estimate, lower, upper = rows.loc[estimand, ["estimate", "ci_lower", "ci_upper"]]
        metrics[estimand, "slope"] = estimate / truth
        metrics[estimand, "coverage"] = lower <= truth <= upper
    return metrics


def measure_complete_study(setting, index, seed):
    """Return the default's metrics on the same study before any value was deleted, for a paired comparison."""
    X, y = simulate_study(replace(setting, missing=None), np.random.default_rng([index, seed]))
    return measure_model(setting, setting.build_model().fit(X, y), X)


def run_study(setting, index, seed):
    """Return the metrics of the default fit and of maximum likelihood."""
    X, y = simulate_study(setting, np.random.default_rng([index, seed]))
    default = measure_model(setting, setting.build_model().fit(X, y), X)
    if setting.missing:
        complete = measure_complete_study(setting, index, seed)
        default |= {
            (name, "change"): default[name, "slope"] - complete[name, "slope"] for name in compute_truth(setting)
        }
    if index >= setting.mle_count:
        return default, None
    return default, measure_model(setting, setting.build_model(correction=None).fit(X, y), X)


def run(options, checker):
    print_header(
        "Setting",
        "Studies / by ML",
        "Estimand",
        "Mean / truth",
        "Coverage",
        "ML: mean / truth",
        "ML: coverage",
        "Change by missing values",
    )
    for name, setting in options.select_items(SETTINGS):
        count = options.study_count or setting.study_count
        default, mle = map(summarize_metrics, zip(*run_studies(run_study, count, options.seed, setting), strict=True))
        for estimand in compute_truth(setting):
            cells = []
            for metric, band in (("slope", SLOPE_BAND), ("coverage", COVERAGE_BAND)):
                estimate = default[estimand, metric]
                text = format_estimate(metric, *estimate)
                cells.append(checker.check_band(text, *estimate, band) if estimand.endswith("difference") else text)
            cells += [format_estimate(metric, *mle[estimand, metric]) for metric in ("slope", "coverage")]
            cells.append(format_estimate("slope", *default[estimand, "change"]) if setting.missing else "")
            print_row(name, f"{count} / {min(count, setting.mle_count)}", estimand, *cells)
