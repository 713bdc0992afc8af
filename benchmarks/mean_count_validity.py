"""The coverage of `MeanCumulativeCount` and the size of its test, and the default `Cox` on rows with late measurements.

A gamma frailty multiplies both a subject's event rate and its death rate, so that death is informative.
"""

import warnings

import numpy as np
import pandas as pd

import outlast as ol

from .reporting import print_header, print_row

FRAILTY_VARIANCE = 0.5
TIMES = np.array([0.5, 1.0, 1.5])
# Subjects, death rate, and the latest entry.
SETTINGS = {
    "100 subjects": (100, 0.0, 0.0),
    "100 subjects, deaths": (100, 0.5, 0.0),
    "400 subjects, deaths": (400, 0.5, 0.0),
    "400 subjects, deaths, delayed entry": (400, 0.5, 0.4),
}
EVENT_RATE = 2.0
MARKER_EFFECT = 0.6


def simulate_histories(subject_count, death_rate, max_entry, rng):
    """Return start-stop rows of two arms with one distribution. Half of the subjects enter late, if they are alive."""
    frailty = rng.gamma(1 / FRAILTY_VARIANCE, FRAILTY_VARIANCE, subject_count)
    death = rng.exponential(size=subject_count) / np.maximum(death_rate * frailty, 1e-9)
    end = np.minimum(death, rng.uniform(0.5, 3, subject_count))
    ids = np.repeat(np.arange(subject_count), rng.poisson(EVENT_RATE * frailty * end))
    events = pd.DataFrame({"id": ids, "time": end[ids] * rng.random(len(ids))})
    entry = np.maximum(rng.uniform(-max_entry, max_entry, subject_count), 0)
    subjects = pd.DataFrame({"entry": entry, "time": end, "death": end == death}).rename_axis("id")
    subjects = subjects.assign(arm=subjects.index % 2)[entry < end]
    return ol.build_start_stop_rows(subjects, events=events, outcomes="infection", tie_gap=1e-6)


def compute_true_counts(death_rate):
    if not death_rate:
        return EVENT_RATE * TIMES
    return EVENT_RATE / death_rate * (1 - (1 + FRAILTY_VARIANCE * death_rate * TIMES) ** (-1 / FRAILTY_VARIANCE))


def score_histories(rows, truth):
    X, y = rows.split_outcome()
    table = ol.MeanCumulativeCount().fit(y).summary(TIMES)
    is_covered = (table["ci_lower"] <= truth) & (truth <= table["ci_upper"])
    return (table["mean_count"] / truth).mean(), is_covered.mean(), ol.compare_mean_counts(y, X["arm"]).p < 0.05


def score_late_measurements(rng, subject_count=300):
    """Fit a marker that changes at times 0.5 and 1. For 40% of subjects, its value at time zero is not recorded."""
    age = rng.normal(size=subject_count)
    marker = 0.5 * age[:, None] + rng.normal(0, 0.6, (subject_count, 3)) + rng.normal(0, 0.6, (subject_count, 1))
    waits = rng.exponential(np.exp(-MARKER_EFFECT * marker - 0.3 * age[:, None]) / 0.6)
    end = np.where(waits < 0.5, waits + np.array([0, 0.5, 1]), 1.5).min(axis=1)
    subjects = pd.DataFrame({"time": end, "status": end < 1.5, "age": age}).rename_axis("id")
    marker[rng.random(subject_count) < 0.4, 0] = np.nan
    visits = pd.DataFrame({"id": subjects.index.repeat(3), "time": np.tile([0, 0.5, 1], subject_count)})
    rows = ol.build_start_stop_rows(subjects, visits.assign(marker=marker.ravel()))
    estimate = ol.Cox().fit(*rows.split_outcome()).summary().loc["marker"]
    return estimate["coef"] / MARKER_EFFECT, estimate["ci_lower"] <= np.exp(MARKER_EFFECT) <= estimate["ci_upper"]


def print_scores(name, scores, bands, checker):
    scores = pd.DataFrame(scores, dtype=float)
    cells = zip(scores.mean(), scores.sem(), bands, strict=False)
    print_row(name, *(checker.check_band(f"{mean:.3f} ±{error:.3f}", mean, error, band) for mean, error, band in cells))


def run(options, checker):
    warnings.simplefilter("ignore", ol.OutlastWarning)
    rng = np.random.default_rng(options.seed)
    bands = [(0.97, 1.03), (0.93, 0.97), (0.04, 0.06)]
    print_header("Setting", "Estimate over truth", "Coverage", "Size of the 5% test")
    for name, setting in options.select_items(SETTINGS):
        truth = compute_true_counts(setting[1])
        scores = [score_histories(simulate_histories(*setting, rng), truth) for _ in range(options.study_count or 1000)]
        print_scores(name, scores, bands, checker)
    if options.is_selected(name := "Cox, late first measurements"):
        print_scores(name, [score_late_measurements(rng) for _ in range(options.study_count or 200)], bands, checker)
