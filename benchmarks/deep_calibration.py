"""The calibration slope of the deep models on new patients, by the number of training rows.

The slope is Cox's, on the predicted log cumulative hazard at the median event time.
"""

import warnings
from itertools import product

import numpy as np

import outlast as ol
from outlast.simulate import cox_study, informative_gaps

from .deep_accuracy import load_data_set
from .options import DATA_DIRECTORY
from .reporting import print_header, print_row

STUDY_COUNTS = {300: 8, 3000: 2, 30_000: 1}  # by training rows, for each source
NEW_ROW_COUNT = 5000
SOURCES = ("linear", "informative missingness", "support2", "nhanes1")


def draw_study(source, row_count, seed):
    """Return `row_count` training rows followed by new ones, or None if the source has too few."""
    if source == "linear":
        study = cox_study(row_count + NEW_ROW_COUNT, 10, random_state=seed)
        return study.X, study.y
    if source == "informative missingness":
        return informative_gaps(row_count + NEW_ROW_COUNT, seed)
    if not DATA_DIRECTORY.exists():
        return None
    X, y = load_data_set(source)
    rows = np.random.default_rng(seed).permutation(len(X))[: row_count + NEW_ROW_COUNT]
    return (X.iloc[rows], y[rows]) if len(rows) == row_count + NEW_ROW_COUNT else None


def measure_slope(model, X, y, row_count):
    model.fit(X[:row_count], y[:row_count])
    survival = model.predict_survival_function(X[row_count:], [np.median(y.time[y.event])])
    return ol.Cox(correction=None).fit(np.log(-np.log(survival.clip(1e-30))), y[row_count:]).coef_[0]


def run(options, checker):
    """--only is matched against "model rows"."""
    warnings.simplefilter("ignore", ol.OutlastWarning)
    print_header("Model", "Rows", *SOURCES, "mean")
    for model_type, (row_count, study_count) in product((ol.DeepSurvival, ol.LatentSurvival), STUDY_COUNTS.items()):
        if not options.is_selected(f"{model_type.__name__} {row_count}"):
            continue
        means = []
        for source in SOURCES:
            studies = (
                draw_study(source, row_count, options.seed + i) for i in range(options.study_count or study_count)
            )
            slopes = [measure_slope(model_type(), *study, row_count) for study in studies if study]
            means.append(np.mean(slopes) if slopes else np.nan)
        mean = np.nanmean(means)
        cells = ("" if np.isnan(value) else f"{value:.2f}" for value in means)
        print_row(model_type.__name__, f"{row_count:,}", *cells, checker.check(f"{mean:.2f}", abs(mean - 1) <= 0.15))
