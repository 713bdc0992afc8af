"""Bias, test level, coverage and calibration of the default Cox fit and of maximum likelihood, in simulated studies."""

import zlib

import numpy as np

import outlast as ol

from . import simulation
from .reporting import print_header, print_row
from .settings import HARDER_SETTINGS, SETTINGS, draw_missing_at_random, draw_missing_by_outcome, draw_tied_times

BASELINE_QUANTILES = frozendict({"baseline 20%": 0.2, "baseline 50%": 0.5, "baseline 80%": 0.8})
BANDS = simulation.BANDS | dict.fromkeys(BASELINE_QUANTILES, (0.9, 1.1))
# Multiple imputation is allowed to be conservative.
IMPUTED_BANDS = BANDS | {"false 5%": (0.03, 0.06), "coverage": (0.935, 0.98), "coverage, 3 largest": (0.935, 0.98)}
JACKKNIFE_BATCH_COUNT = 20
MAX_IMPUTED_STUDIES = 80  # each takes seconds


def run_study(name, index, seed):
    """Return (metrics, test risk scores, test outcome) for the default fit and for ML. A failed fit gives None."""
    setting = (SETTINGS | HARDER_SETTINGS)[name]
    coef, study, test = setting.draw_study(np.random.default_rng([seed, zlib.crc32(name.encode()), index]))
    try:
        model = ol.Cox().fit(study.X, study.y, **study.roles)
    except ol.OutlastError:
        return None, None
    summary = model.summary()
    is_estimable = summary["coef"].notna().to_numpy()
    coef = coef[is_estimable]
    summary = summary[is_estimable]
    if not np.isfinite(summary[["coef", "se", "p"]]).all(axis=None):
        return None, None
    metrics = simulation.compute_metrics(coef, summary["coef"], summary["p"], *simulation.compute_log_limits(summary))
    if "strata" not in study.roles and setting.draw_sample is not draw_tied_times:
        # At the training set's event times, the estimate has just taken a step and is biased upwards.
        times = np.quantile(test.y.time[test.y.event], list(BASELINE_QUANTILES.values()))
        true_hazard = times * np.exp(np.nanmean(study.X[:, is_estimable], axis=0) @ coef)
        metrics |= zip(BASELINE_QUANTILES, model.baseline_cumulative_hazard(times) / true_hazard, strict=True)
    default = metrics, model.predict(test.X), test.y
    if (mle_metrics := simulation.compute_mle_metrics(coef, summary)) is None:
        return default, None
    return default, (mle_metrics, test.X[:, is_estimable] @ summary["coef_uncorrected"].to_numpy(), test.y)


def estimate_calibration(risks, outcomes):
    """Return the pooled calibration slope, with each study a stratum, and its jackknife error over batches."""
    risk = np.concatenate(risks)[:, None]
    time, event = (np.concatenate([getattr(y, field) for y in outcomes]) for field in ("time", "event"))
    entry = None if outcomes[0].entry is None else np.concatenate([y.entry for y in outcomes])
    y = ol.Outcome(time, event, entry=entry)
    study = np.repeat(np.arange(len(risks)), list(map(len, risks)))

    def fit_slope(rows):
        return ol.Cox(correction=None).fit(risk[rows], y[rows], strata=study[rows]).coef_[0]

    slopes = [fit_slope(study % JACKKNIFE_BATCH_COUNT != batch) for batch in range(JACKKNIFE_BATCH_COUNT)]
    return fit_slope(slice(None)), np.std(slopes) * np.sqrt(JACKKNIFE_BATCH_COUNT - 1)


def format_cells(results, bands, checker=None):
    """Return a cell for each metric, and the number of failed fits. Only a `checker` marks misses."""
    studies = [result for result in results if result]
    cells = dict.fromkeys(bands, "")
    if len(studies) >= JACKKNIFE_BATCH_COUNT:
        metrics, risks, outcomes = zip(*studies, strict=True)
        estimates = simulation.summarize_metrics(metrics) | {"calibration": estimate_calibration(risks, outcomes)}
        for metric, estimate in estimates.items():
            text = simulation.format_estimate(metric, *estimate)
            cells[metric] = checker.check_band(text, *estimate, bands[metric]) if checker else text
    return *cells.values(), len(results) - len(studies)


def print_table(settings, max_study_count, options, checker):
    print_header("setting", "fit", *BANDS, "failed")
    for name, setting in options.select_items(settings):
        if not setting.is_available:
            print_row(name, "skipped: set OUTLAST_DATA to the data directory")
            continue
        is_imputed = setting.draw_sample in (draw_missing_at_random, draw_missing_by_outcome)
        study_count = min(max_study_count, MAX_IMPUTED_STUDIES) if is_imputed else max_study_count
        default, mle = zip(*simulation.run_studies(run_study, study_count, options.seed, name), strict=True)
        checker.miss_count += default.count(None)
        print_row(name, "default", *format_cells(default, IMPUTED_BANDS if is_imputed else BANDS, checker))
        print_row("", "ML", *format_cells(mle, BANDS))


def run(options, checker):
    print_table(SETTINGS, options.study_count or 400, options, checker)
