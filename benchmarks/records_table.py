"""Table 1 of the paper again: its four models, Cox and the truth, on held-out patients' rows without history."""

import os
import resource
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
from sklearn.base import clone

import outlast as ol
from outlast.models.deep.devices import has_accelerator

from . import hospital
from .options import DATA_DIRECTORY
from .reporting import print_header, print_row
from .timing import time_once

MODELS = {
    "DSA": ol.LatentSurvival("weibull"),
    "Categorical": ol.LatentSurvival("categorical"),
    "Limiting categorical": ol.DeepSurvival("categorical"),
    "Limiting transformed Weibull": ol.DeepSurvival("flow"),
}
PRESETS = {"defaults": None, "paper": "paper"}
DEFAULT = "Limiting categorical, defaults"
MAX_COX_ROWS = 200_000


def build_nafld_cohort():
    directory = DATA_DIRECTORY / "nafld"
    # The tests "chol" and "dbp" are copies of "hdl" and "sbp" in this set, which does no harm here.
    records = ol.ehr.read_events(
        directory, subjects=directory / "nafld1.csv", followed_until="futime", died="status", covariates=["bmi"]
    )
    return ol.ehr.patient_months(records, ["MI", "ang/isc"], lookback="all", splits=(0.6, 0.1, 0.3))


def build_physionet_cohort():
    directory = DATA_DIRECTORY / "physionet2012"
    records = ol.ehr.read_events(
        directory, subjects=directory / "outcomes.csv", death="Survival", subjects_unit="days", missing=-1
    )
    options = {"landmark": "48 hours", "end": "30 days", "period": "12 hours", "lookback": "all", "time_unit": "days"}
    return ol.ehr.patient_months(records, "death", **options, splits=(0.6, 0.1, 0.3))


def get_event_intervals(y):
    """The ends of the unit of time that holds each event, or the time of censoring twice."""
    end = np.maximum(np.ceil(y.time - 1e-9), 1)
    return np.c_[np.where(y.event, end - 1, y.time), np.where(y.event, end, y.time)]


def score_curves(curves, held_out):
    """Each row's log-likelihood, and its risk, from a function of a cohort and times."""
    y = held_out.y
    horizon = np.quantile(y.time[y.event], 0.85)
    times = np.c_[get_event_intervals(y), np.broadcast_to(np.linspace(0, horizon, 6)[1:], (len(y), 5))]
    survival = curves(held_out, times)
    return np.log(np.where(y.event, survival[:, 0] - survival[:, 1], survival[:, 0])), -survival[:, 2:].sum(axis=1)


def interpolate_curves(baseline, y, ratio=lambda part: 1.0):
    """A step function gives probability 0 to an interval without a step, so interpolate it between quantiles."""
    knots = np.unique(np.r_[0, np.quantile(y.time[y.event], np.linspace(0, 1, 21)[1:]).round()])
    total = np.r_[0, baseline(knots[1:])]
    knots, total = np.r_[knots, 100 * knots[-1]], np.r_[total, 100 * total[-1]]
    return lambda part, times: np.exp(-np.interp(times, knots, total) * ratio(part))


def fit_null_curves(cohort):
    y = cohort.for_fitting.y
    estimate = ol.KaplanMeier().fit(y)
    return interpolate_curves(lambda times: -np.log(estimate.predict_survival_function(np.zeros((1, 1)), times)[0]), y)


def fit_cox_curves(cohort):
    """Ridge, with indicators for missing values, on evenly spaced rows if there are very many."""
    fitted = cohort.for_fitting
    rows = np.arange(0, len(fitted), -(-len(fitted) // MAX_COX_ROWS))
    X, y = fitted.covariates()[rows], fitted.y[rows]
    X = X.to_frame(X.select_frequent_names(*fitted.count_patients_and_cases()))
    model = ol.Cox(penalty="ridge", missing="indicator").fit(X, y, cluster=fitted.groups[rows])

    def predict_hazard_ratio(part):
        X = part.covariates(cohort.vocabulary)
        predictions = [model.predict(X[first : first + MAX_COX_ROWS]) for first in range(0, len(part), MAX_COX_ROWS)]
        return np.exp(np.concatenate(predictions) - model.predict(X_reference))[:, None]

    X_reference = X[:1]
    return interpolate_curves(
        lambda times: -np.log(model.predict_survival_function(X_reference, times)[0]), y, predict_hazard_ratio
    )


def build_estimators(options):
    """Return the selected models, under names such as "DSA, paper"."""
    estimators = {
        f"{name}, {label}": clone(estimator).set_params(preset=preset, random_state=options.seed)
        for label, preset in PRESETS.items()
        for name, estimator in MODELS.items()
    }
    return dict(options.select_items(estimators))


def format_difference(differences, groups):
    """The mean over rows, and its standard error by patient."""
    se = np.linalg.norm(np.bincount(groups, differences - differences.mean())) / len(differences)
    return f"{differences.mean():.4f} ({se:.4f})"


def print_orderings(log_likelihoods, groups):
    """List each preset's models from the best, with the paired difference between neighbours."""
    for label in PRESETS:
        names = [name for name in log_likelihoods if name.endswith(label)]
        for better, worse in pairwise(sorted(names, key=lambda name: -log_likelihoods[name].mean())):
            difference = format_difference(log_likelihoods[better] - log_likelihoods[worse], groups)
            print(f"- {better} leads {worse} by {difference}")


def print_table(title, cohort, options, oracles=None, checker=None):
    """The column "by patient" weights each row by one over its patient's row count, as the paper's training does."""
    held_out = cohort.for_scoring
    groups = held_out.groups
    patient_weight = 1 / np.bincount(groups)[groups]
    null_logs = score_curves(fit_null_curves(cohort), held_out)[0]
    gap = score_curves(oracles["True model"], held_out)[0].mean() - null_logs.mean() if oracles else None
    print(f"\n{title}: {cohort}; {len(held_out):,} rows held out\n")
    print_header(
        "model", "log-likelihood", "gain on Kaplan-Meier (se)", "by patient", "concordance", "gap closed", "fit"
    )

    def print_scores(name, logs, risk, duration=""):
        gain = logs - null_logs
        closed = f"{gain.mean() / gap:.0%}" if oracles else ""
        by_patient = f"{np.average(logs, weights=patient_weight):.4f}"
        concordance = f"{ol.metrics.concordance(held_out.y, risk):.4f}"
        print_row(
            name, f"{logs.mean():.4f}", format_difference(gain, groups), by_patient, concordance, closed, duration
        )

    print_scores("Kaplan-Meier", null_logs, 0 * null_logs)
    notes, log_likelihoods = [], {}
    for name, estimator in build_estimators(options).items():
        seconds, model = time_once(partial(estimator.fit, cohort))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        log_likelihoods[name] = model.log_likelihood(held_out)
        print_scores(name, log_likelihoods[name], model.predict(held_out), f"{seconds:.0f} s")
        if checker and name == DEFAULT:
            ratios = ol.metrics.calibration(held_out.y, model.predict_survival_function(held_out, [12, 60]), [12, 60])
            ratios = [checker.check(f"{ratio:.2f}", 0.9 <= ratio <= 1.1) for ratio in ratios["observed_expected"]]
            notes.append(f"Observed over expected at one and five years: {' and '.join(ratios)}.")
            if not has_accelerator():
                notes.append(f"The process had used {checker.check(f'{peak:.1f} GB', peak < 6)} after that fit.")
    if options.is_selected("Cox"):
        print_scores("Cox", *score_curves(fit_cox_curves(cohort), held_out))
    for name, curves in options.select_items(oracles or {}):
        print_scores(name, *score_curves(curves, held_out))
    print()
    print_orderings(log_likelihoods, groups)
    print("", *notes, sep="\n")


def run(options, checker):
    """OUTLAST_SETS chooses among full, tenth, nafld and physionet, and --only among the rows of each table."""
    warnings.simplefilter("ignore", ol.OutlastWarning)
    selected_sets = os.environ.get("OUTLAST_SETS", "full tenth nafld physionet").split()
    for name, patients in (("full", hospital.PATIENT_COUNT), ("tenth", hospital.PATIENT_COUNT // 10)):
        if name in selected_sets:
            cohort = hospital.build_cohort(patients, lookback="month")
            oracles = {
                "Best from one month": create_lazy_oracle_curves(patients, cohort),
                "True model": hospital.get_true_curves(patients),
            }
            title = f"Simulated hospital of {patients:,}"
            print_table(title, cohort, options, oracles, checker if name == "full" else None)
    for name, build_cohort in (("nafld", build_nafld_cohort), ("physionet", build_physionet_cohort)):
        if name in selected_sets and DATA_DIRECTORY.exists():
            print_table(name, build_cohort(), options)


def create_lazy_oracle_curves(patients, cohort):
    """Fitted only when asked, so that it does not count towards the deep model's memory."""
    return lambda part, times: hospital.fit_oracle_curves(patients, cohort)(part, times)
