"""How much of a treatment's effect the default predictions keep, in a trial with eight null covariates."""

import numpy as np

import outlast as ol

from .reporting import print_header, print_row
from .simulation import run_studies
from .spike_slab import simulate_outcome

ROW_COUNT = 400
COEF = np.r_[np.log(0.65), np.zeros(8)]
MODELS = {"ML": {"correction": None}, "default": {}, "randomized=": {"randomized": [0]}}


def measure_study(index, seed):
    """Return each model's share of the log hazard ratio, and the squared error of its linear predictor."""
    rng = np.random.default_rng([index, seed])
    X = np.column_stack([np.arange(ROW_COUNT) % 2, rng.standard_normal((ROW_COUNT, len(COEF) - 1))])
    y = simulate_outcome(X @ COEF, rng)
    risks = [ol.Cox(**options).fit(X, y).predict(np.eye(len(COEF) + 1)[:, 1:]) for options in MODELS.values()]
    return [((coef := risk[1:] - risk[0])[0] / COEF[0], (X @ (coef - COEF)).var()) for risk in risks]


def run(options, checker):
    shares, errors = np.mean(run_studies(measure_study, options.study_count or 400, options.seed), axis=0).T
    print_header("Predictions", "Share of the log hazard ratio", "Squared error / ML's")
    print_row("ML", f"{shares[0]:.0%}", "100%")
    error = errors[1] / errors[0]
    print_row(
        "default", checker.check(f"{shares[1]:.0%}", shares[1] >= 0.7), checker.check(f"{error:.0%}", error <= 0.6)
    )
    print_row(
        "randomized=", checker.check(f"{shares[2]:.0%}", abs(shares[2] - 1) <= 0.03), f"{errors[2] / errors[0]:.0%}"
    )
