"""The false-positive rates of term tests and nested-model tests at p/N = 0.25, beside maximum likelihood."""

import numpy as np
import pandas as pd
from scipy.special import expit

import outlast as ol

from . import simulation
from .reporting import print_header, print_row

ROW_COUNT = 200
EFFECTS = [f"x{index}" for index in range(26)]
BLOCK = [f"z{index}" for index in range(10)]
REDUCED = " + ".join(["ns(age, 3) * arm", "ns(dose, 3)", "stage", *EFFECTS])
FULL = " + ".join([REDUCED, *BLOCK])  # 50 coefficients
INCOMPLETE = ["age", "stage", "x0", *BLOCK[:3]]
# The hypotheses that are true: age and dose have linear effects, and stage has none.
TERM_ROWS = {
    "nonlinear, 2 df": "dose (nonlinear)",
    "interaction, 3 df": "age:arm",
    "category, 4 df": "stage",
    "all nonlinear, 6 df": "(all nonlinear)",
}
# The estimator, the share of each of INCOMPLETE that is missing, and the default number of studies.
SETTINGS = {
    "Cox": (ol.Cox, 0.0, 400),
    "Weibull": (ol.Parametric, 0.0, 150),
    "logistic": (ol.Logistic, 0.0, 150),
    "Cox, 30% missing": (ol.Cox, 0.3, 80),
}


def simulate_study(rng, estimator, missing_share):
    X = pd.DataFrame(rng.standard_normal((ROW_COUNT, 38)), columns=["age", "dose", *EFFECTS, *BLOCK])
    X = X.assign(arm=rng.integers(2, size=ROW_COUNT), stage=rng.choice(list("abcde"), ROW_COUNT))
    eta = (0.4 * (X["age"] + X["dose"]) - 0.5 * (X["arm"] - 0.5) + 0.15 * X[EFFECTS].sum(axis=1)).to_numpy()
    time, censoring = rng.exponential(np.exp(-eta)), rng.exponential(2.5, ROW_COUNT)
    y = ol.Outcome(np.minimum(time, censoring), time < censoring)
    for name in INCOMPLETE:
        X[name] = X[name].mask(rng.random(ROW_COUNT) < missing_share)
    return X, rng.random(ROW_COUNT) < expit(eta) if estimator is ol.Logistic else y


def run_study(name, index, seed):
    """Return whether each test rejects, for the default fit and for maximum likelihood."""
    estimator, missing_share, _ = SETTINGS[name]
    X, y = simulate_study(np.random.default_rng([seed, index]), estimator, missing_share)
    # Only the likelihood-ratio test reads the reduced model's estimates, and it is not used with imputations.
    reduced = estimator(formula=REDUCED, correction=None, imputations=5).fit(X, y)
    rejections = []
    for correction in ("auto", None):
        full = estimator(formula=FULL, correction=correction, imputations=20).fit(X, y)
        p = [*full.test_terms().loc[list(TERM_ROWS.values()), "p"], ol.compare_nested_models(reduced, full)["p"]]
        rejections.append(np.array(p) < 0.05)
    return rejections


def run(options, checker):
    print_header("setting", "fit", *TERM_ROWS, "nested, 10 df")
    for name, (_, missing_share, default_count) in options.select_items(SETTINGS):
        count = options.study_count or default_count
        default, mle = np.mean(list(simulation.run_studies(run_study, count, options.seed, name)), axis=0)
        error, band = (0.05 * 0.95 / count) ** 0.5, (0.03 if missing_share else 0.04, 0.06)
        cells = (checker.check_band(f"{rate:.1%}", rate, error, band) for rate in default)
        print_row(f"{name}, {count} studies", "default", *cells)
        print_row("", "ML", *(f"{rate:.1%}" for rate in mle))
