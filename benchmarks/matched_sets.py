"""The default correction of the exact conditional likelihood, in 40 matched sets of 6 with several cases each."""

import numpy as np

import outlast as ol

from .reporting import print_header, print_row
from .simulation import (
    BANDS,
    check_estimates,
    compute_log_limits,
    compute_metrics,
    compute_mle_metrics,
    format_estimate,
    run_studies,
    summarize_metrics,
)

COEF = np.r_[np.full(10, 0.3), np.zeros(10)]
METRICS = ("slope", "coverage", "false 5%")


def simulate_matched_sets(coef, set_count, rng, size=6):
    """Return X, y and the set of each row, from a logistic model with an intercept for each set."""
    X, sets = rng.standard_normal((set_count * size, len(coef))), np.repeat(np.arange(set_count), size)
    is_case = rng.logistic(size=len(X)) < X @ coef + rng.normal(-0.3, 0.5, set_count)[sets]
    return X, ol.Outcome(np.ones(len(X)), is_case), sets


def run_study(index, seed):
    X, y, sets = simulate_matched_sets(COEF, 40, np.random.default_rng([index, seed]))
    summary = ol.Cox("exact").fit(X, y, strata=sets).summary()
    default = compute_metrics(COEF, summary["coef"], summary["p"], *compute_log_limits(summary))
    return default, compute_mle_metrics(COEF, summary)


def run(options, checker):
    default, mle = map(
        summarize_metrics, zip(*run_studies(run_study, options.study_count or 200, options.seed), strict=True)
    )
    print_header("Fit", *METRICS)
    print_row("Default", *check_estimates(default, {metric: BANDS[metric] for metric in METRICS}, checker))
    print_row("ML", *(format_estimate(metric, *mle[metric]) for metric in METRICS))
