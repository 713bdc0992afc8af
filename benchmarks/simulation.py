"""What the validity tables share: the runner, the metrics of estimated coefficients, and their bands."""

import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import ndtri

import outlast as ol

BANDS = {
    "slope": (0.97, 1.03),
    "false 5%": (0.04, 0.06),
    "false 0.1%": (0.0, 0.002),
    "coverage": (0.935, 0.965),
    "coverage, 3 largest": (0.935, 0.965),
    "calibration": (0.9, 1.1),
}


def run_studies(run_study, study_count, seed, *arguments):
    """Return `run_study(*arguments, index, seed)` for each index, computed in parallel without outlast's warnings."""

    def run_without_warnings(index):
        with warnings.catch_warnings(action="ignore", category=ol.OutlastWarning):
            return run_study(*arguments, index, seed)

    return Parallel(n_jobs=-1)(delayed(run_without_warnings)(index) for index in range(study_count))


def compute_log_limits(summary):
    """Return the confidence limits of a summary's ratios on the scale of its coefficients."""
    with np.errstate(divide="ignore"):
        return np.log(summary["ci_lower"]), np.log(summary["ci_upper"])


def compute_metrics(truth, estimate, p_values, lower, upper):
    """Return one study's metrics, by their names in `BANDS`. False positive rates need a zero in `truth`."""
    is_covered = ((lower <= truth) & (truth <= upper)).to_numpy()
    return {
        "slope": estimate @ truth / (truth @ truth),
        "coverage": is_covered.mean(),
        "false 5%": np.mean(p_values[truth == 0] < 0.05),
        "false 0.1%": np.mean(p_values[truth == 0] < 0.001),
        "coverage, 3 largest": is_covered[np.argsort(-np.abs(truth))[:3]].mean(),
    }


def compute_mle_metrics(truth, summary):
    """Return the metrics of the maximum-likelihood estimate and its Wald intervals, or None if it is infinite."""
    mle = summary["coef_uncorrected"]
    if not np.isfinite(mle).all():
        return None
    margin = ndtri(0.975) * summary["se_uncorrected"]
    return compute_metrics(truth, mle, summary["p_uncorrected"], mle - margin, mle + margin)


def summarize_metrics(studies):
    """Return each metric's mean and Monte Carlo error, over the `studies` that have it. A NaN propagates."""
    studies = [study for study in studies if study is not None]
    names = dict.fromkeys(name for study in studies for name in study)
    samples = {name: pd.Series([study[name] for study in studies if name in study], dtype=float) for name in names}
    return {name: (values.mean(skipna=False), values.sem(skipna=False)) for name, values in samples.items()}


def format_estimate(metric, mean, error):
    if np.isnan(mean):
        return ""
    if metric.startswith(("false", "coverage")):
        digits = 2 if "0.1" in metric else 1
        return f"{100 * mean:.{digits}f}% ±{100 * error:.{digits}f}"
    return f"{mean:.3f} ±{error:.3f}" if metric == "slope" else f"{mean:.2f} ±{error:.2f}"


def check_estimates(estimates, bands, checker):
    """Return a table cell for each metric in `bands`. `estimates` has their means and errors."""
    return [
        checker.check_band(format_estimate(metric, *estimates[metric]), *estimates[metric], band)
        for metric, band in bands.items()
    ]
