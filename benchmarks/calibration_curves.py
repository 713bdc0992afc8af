"""Coverage of the smooth calibration curve's band, and of the intervals of its indices."""

import numpy as np
from scipy.special import expit

import outlast as ol

from .reporting import print_header, print_row
from .simulation import run_studies

ROW_COUNT = 600
SCORE_SD = 0.8
# The kind of outcome, and the true risk's intercept and slope on the scale of the link.
SETTINGS = {
    "survival, calibrated": ("survival", 0.0, 1.0),
    "survival, overfitted": ("survival", 0.1, 0.6),
    "survival, higher risk": ("survival", 0.5, 1.0),
    "survival, sampling weights": ("weighted", 0.5, 1.0),
    "competing risks, calibrated": ("competing", 0.0, 1.0),
    "competing risks, higher risk": ("competing", 0.5, 1.0),
    "binary, calibrated": ("binary", 0.0, 1.0),
    "binary, overfitted": ("binary", 0.1, 0.6),
}


def compute_risk(kind, score):
    return expit(score - 1) if kind == "binary" else -np.expm1(-np.exp(score - 1))


def measure_study(kind, intercept, slope, index, seed):
    """Return whether the band covers the truth at three predictions, and whether each index's interval does."""
    rng = np.random.default_rng([index, seed])
    scores = SCORE_SD * rng.standard_normal(ROW_COUNT)
    predicted, risk = compute_risk(kind, scores), compute_risk(kind, intercept + slope * scores)
    if kind == "binary":
        arguments, options = (rng.random(ROW_COUNT) < risk, predicted), {}
    else:
        time, censoring = rng.exponential(size=ROW_COUNT) / -np.log1p(-risk), rng.uniform(0.2, 3, ROW_COUNT)
        cause = np.ones(ROW_COUNT, int)
        if kind == "competing":  # half of those who would not have the event by time 1 have the other cause
            cause += (time > 1) & (rng.random(ROW_COUNT) < 0.5)
            time = np.where(cause == 2, rng.uniform(0, 1.5, ROW_COUNT), time)
        observed, event = np.minimum(time, censoring), time < censoring
        if kind == "competing":
            arguments, options = (ol.Outcome.competing(observed, cause * event), predicted, 1), {"cause": 1}
        else:
            arguments, options = (ol.Outcome(observed, event), 1 - predicted, 1), {}
        if kind == "weighted":
            options["sample_weight"] = rng.uniform(0.2, 3, ROW_COUNT)
    indices, curve = ol.metrics.smooth_calibration(*arguments, **options)
    points = SCORE_SD * np.array([-1.28, 0, 1.28])
    lower, upper = (np.interp(compute_risk(kind, points), curve.predicted, curve[name]) for name in curve.columns[2:])
    truth, errors = compute_risk(kind, intercept + slope * points), np.abs(risk - predicted)
    true_indices = np.r_[errors.mean(), np.quantile(errors, [0.5, 0.9])]
    is_covered = (indices.ci_lower <= true_indices) & (true_indices <= indices.ci_upper)
    return [np.mean((lower <= truth) & (truth <= upper)), *is_covered, true_indices[0], indices.value.iloc[0]]


def run(options, checker):
    count = options.study_count or 400
    error = (0.05 * 0.95 / count) ** 0.5
    print_header("Setting", "Band", "ICI", "E50", "E90", "True ICI", "Mean ICI")
    for name, setting in options.select_items(SETTINGS):
        band, *indices, truth, mean = np.mean(run_studies(measure_study, count, options.seed, *setting), axis=0)
        cells = (checker.check_band(f"{share:.1%}", share, error, (0.935, 1)) for share in indices)
        print_row(
            name, checker.check_band(f"{band:.1%}", band, error, (0.935, 0.965)), *cells, f"{truth:.3f}", f"{mean:.3f}"
        )
