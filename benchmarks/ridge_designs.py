"""Ridge with weights or clusters: its slope, a randomised treatment's interval, and the level of `p_any_signal`."""

import warnings
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_ndtr, logit, ndtr

import outlast as ol
from outlast.numerics.arrays import Matrix, Vector

from .reporting import print_header, print_row
from .simulation import BANDS, run_studies

DESIGNS = ("independent", "counts", "sampling weights", "case-cohort", "clusters", "cluster trial", "start-stop")
ROW_COUNT = 200
CLUSTER_SIZE = 4
CLUSTER_CORRELATION = 0.5  # of each covariate, and of the outcome's latent noise
TREATMENT_EFFECT = 0.5
SUBCOHORT_FRACTION = 0.2
PATTERN_COUNT = 120
CUT_TIMES = np.array([0, 0.15, 0.4, 0.8, np.inf])
TIME_STEP = 0.1  # to which the times of counted rows are rounded up


class Study(NamedTuple):
    """Column 0 of `X` is the treatment. `coef` has the true coefficients of the other columns."""

    X: Matrix
    y: ol.Outcome | Vector
    coef: Vector
    fit_options: dict[str, Vector]


def simulate_study(model_name, design, width, signal, rng, row_count=ROW_COUNT):
    """Simulate about `row_count` rows. A Gaussian copula links a cluster's outcomes, so the marginal model holds."""
    is_clustered = design in ("clusters", "cluster trial")
    patient_count = 3 * row_count if design == "case-cohort" else row_count
    clusters = np.arange(patient_count) // CLUSTER_SIZE
    correlation = CLUSTER_CORRELATION if is_clustered else 0.0

    def draw_normal(*shape):
        shared = rng.standard_normal((clusters[-1] + 1, *shape))[clusters]
        return correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.standard_normal((patient_count, *shape))

    treated = rng.random(patient_count) < 0.5
    X = np.column_stack([treated[clusters] if design == "cluster trial" else treated, draw_normal(width)])
    if design == "counts":  # patients share covariate patterns
        X[:, 1:] = X[rng.integers(PATTERN_COUNT, size=row_count), 1:]
    coef = rng.standard_normal(width)
    coef *= signal / np.linalg.norm(coef)
    risk, noise = X @ np.r_[TREATMENT_EFFECT, coef], draw_normal()
    is_rare = design == "case-cohort"
    if model_name == "Cox":
        time = -log_ndtr(noise) * np.exp(-risk)
        end = rng.uniform(0, 0.16 if is_rare else 2.0, patient_count)
        if design == "counts":
            time, end = np.ceil([time / TIME_STEP, end / TIME_STEP])
        is_case = time <= end
        y = ol.Outcome(np.minimum(time, end), is_case)
    else:
        y = is_case = risk + logit(ndtr(noise)) > (2.4 if is_rare else 0.5)
    if design == "counts":
        keys = np.column_stack([X[:, :2], *((y.time, y.event) if model_name == "Cox" else (y,))])
        _, rows, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
        return Study(X[rows], y[rows], coef, {"sample_weight": counts})
    if design == "start-stop":
        rows, periods = np.nonzero(y.time[:, None] > CUT_TIMES[:-1])
        stop = np.minimum(y.time[rows], CUT_TIMES[periods + 1])
        y = ol.Outcome(stop, y.event[rows] & (stop == y.time[rows]), entry=CUT_TIMES[periods], subject=rows)
        return Study(X[rows], y, coef, {})
    if is_clustered:
        return Study(X, y, coef, {"cluster": clusters})
    if design == "case-cohort":
        rows = is_case | (rng.random(patient_count) < SUBCOHORT_FRACTION)
        weights = np.where(is_case, 1.0, 1 / SUBCOHORT_FRACTION)
        return Study(X[rows], y[rows], coef, {"sample_weight": weights[rows] / weights[rows].mean()})
    return Study(X, y, coef, {} if design == "independent" else {"sample_weight": rng.lognormal(0, 0.6, row_count)})


def fit_study(model_name, study, **options):
    with warnings.catch_warnings(action="ignore", category=ol.OutlastWarning):
        estimator = getattr(ol, model_name)(penalty="ridge", randomized=[0], **options)
        return estimator.fit(study.X, study.y, **study.fit_options)


def measure_study(model_name, design, width, index, seed=0):
    """Return the slope on the truth, the treatment's estimate and coverage, and a rejection without any signal."""
    rng = np.random.default_rng([index, width, DESIGNS.index(design), seed])
    study = simulate_study(model_name, design, width, 1.0, rng)
    model = fit_study(model_name, study)
    treatment = model.summary().loc["x0"]
    null_model = fit_study(model_name, simulate_study(model_name, design, width, 0.0, rng))
    direction = study.coef
    if design == "counts":  # the population is the patterns, whose covariance is not the identity
        direction = np.cov(study.X[:, 1:].T, fweights=study.fit_options["sample_weight"]) @ study.coef
    return {
        "uncorrected": model.overfitting_.method == "none",
        "slope": model.coef_[1:] @ direction / (study.coef @ direction),
        "treatment": treatment["coef"] / TREATMENT_EFFECT,
        "coverage": treatment["ci_lower"] <= np.exp(TREATMENT_EFFECT) <= treatment["ci_upper"],
        "false signal": null_model.overfitting_.p_any_signal < 0.05,
    }


def print_table(options, checker):
    """--only is matched against "design: model"."""
    study_count = options.study_count or 150
    titles = "Uncorrected", "Slope: median", "mean", "Treatment / truth", "Coverage", "False signal"
    print_header("Model", "Design", "p/N", *titles)

    def check_rate(values, band):
        return checker.check_band(f"{values.mean():.1%}", values.mean(), np.sqrt(0.05 * 0.95 / len(values)), band)

    for model_name, design, width in product(("Cox", "Logistic"), DESIGNS, (ROW_COUNT // 2, 2 * ROW_COUNT)):
        is_uncorrected = design == "start-stop" and (model_name == "Logistic" or width > ROW_COUNT)
        if is_uncorrected or not options.is_selected(f"{design}: {model_name}"):
            continue
        studies = pd.DataFrame(run_studies(measure_study, study_count, options.seed, model_name, design, width))
        corrected = studies[~studies["uncorrected"]]
        median = corrected["slope"].median()
        cells = [f"{studies['uncorrected'].mean():.0%}", checker.check(f"{median:.2f}", abs(median - 1) < 0.1)]
        cells += [f"{corrected[name].mean():.2f}" for name in ("slope", "treatment")]
        cells.append(check_rate(corrected["coverage"], BANDS["coverage"]))
        cells.append(check_rate(corrected["false signal"], (0, 0.05)))
        print_row(model_name, design, f"{width / ROW_COUNT:g}", *cells)
