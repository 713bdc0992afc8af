"""Default models from raw records, beside boosted trees on hand-made window features, over five splits.

The simulated hospital compares the default model with the truth, at two sizes.
"""

import resource
import time
import warnings
from functools import cache

import duckdb
import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import outlast as ol

from . import hospital
from .options import DATA_DIRECTORY
from .records_table import fit_null_curves, score_curves
from .reporting import print_header, print_row
from .timing import time_once

SPLIT_COUNT = 5
SPLITS = (0.6, 0.1, 0.3)
TREE_PARAMETERS = {
    "learning_rate": 0.02, "num_leaves": 8, "min_data_in_leaf": 30, "feature_fraction": 0.2, "bagging_fraction": 0.7,
    "bagging_freq": 1, "lambda_l2": 5, "verbose": -1,
}  # fmt: skip
MAX_TREES = 1500
STATISTICS = {
    "count": "count(*)", "since": "min(index_time - time)", "first": "arg_min(value, time)",
    "last": "arg_max(value, time)", "min": "min(value)", "max": "max(value)", "mean": "avg(value)",
    "slope": "regr_slope(value, time)",
}  # fmt: skip


def compute_window_features(rows, events, windows):
    """Return `STATISTICS` of each code over each window before a row's index time. `events` has plain columns."""
    database = duckdb.connect()
    database.register("rows", rows[["subject_id", "index_time"]].assign(row=range(len(rows))))
    database.register("events", events)
    columns = ", ".join(f'{expression} AS "{name}"' for name, expression in STATISTICS.items())
    query = (
        f"SELECT row, code, {columns} FROM rows JOIN events USING (subject_id) "
        "WHERE time <= index_time AND time > index_time - ? GROUP BY ALL"
    )
    tables = [database.execute(query, [window]).df().pivot(index="row", columns="code") for window in windows]
    table = pd.concat([part.astype(float).reindex(range(len(rows))) for part in tables], axis=1)
    return np.c_[rows[["age", "male"]].astype(float), table.dropna(axis=1, how="all")]


def predict_with_trees(X, rows, target, objective, offset=None):
    """Choose the number of trees by cross-validation over the fitted patients, and predict the held-out rows."""
    is_fitted = (rows["split"] != "held_out").to_numpy()
    table = lightgbm.Dataset(X[is_fitted], target[is_fitted], init_score=None if offset is None else offset[is_fitted])
    fold = pd.factorize(rows["subject_id"][is_fitted])[0] % 4
    folds = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(4)]
    parameters = TREE_PARAMETERS | {"objective": objective}
    losses = lightgbm.cv(parameters, table, MAX_TREES, folds, callbacks=[lightgbm.early_stopping(50, verbose=False)])
    booster = lightgbm.train(parameters, table, len(next(iter(losses.values()))))
    return booster.predict(X[~is_fitted], raw_score=True)


@cache
def read_nafld():
    directory = DATA_DIRECTORY / "nafld"
    options = {"followed_until": "futime", "died": "status", "covariates": ["bmi"]}
    records = ol.ehr.read_events(directory, subjects=directory / "nafld1.csv", **options)
    names = {"id": "subject_id", "days": "time", "test": "code", "event": "code"}
    tables = [pd.read_csv(directory / name).rename(columns=names) for name in ("nafld2.csv.gz", "nafld3.csv")]
    return records, pd.concat(tables).drop_duplicates(), pd.read_csv(directory / "nafld1.csv", index_col="id")["bmi"]


def score_nafld(seed):
    """Return the concordance for infarction or heart failure of each model, and Cox's hazard ratio of diabetes."""
    records, events, bmi = read_nafld()
    outcome = ["MI", "heart failure"]
    cohort = ol.ehr.patient_months(records, outcome, competing_death=True, splits=SPLITS, random_state=seed)
    rows, held_out = cohort.rows, cohort.for_scoring
    X = np.c_[compute_window_features(rows, events, (365, 1e9)), bmi[rows["subject_id"]]]
    is_case, exposure = (rows["event"] == 1).to_numpy(float), rows["time"].to_numpy() + 0.5
    offset = np.log(exposure * is_case.sum() / exposure.sum())
    trees = predict_with_trees(X, rows, is_case, "poisson", offset)
    seconds, model = time_once(lambda: ol.DeepSurvival().fit(cohort))
    scores = [ol.metrics.concordance(held_out.y, risk, cause="outcome") for risk in (model.predict(held_out), trees)]
    return *scores, seconds


@cache
def read_physionet():
    directory = DATA_DIRECTORY / "physionet2012"
    outcomes = pd.read_csv(directory / "outcomes.csv")
    # The outcome is death in hospital, so those who left alive never have it.
    outcomes["days"] = outcomes["Survival"].where(outcomes["In-hospital_death"] == 1)
    events = pd.read_csv(directory / "set_a_long.csv.gz")
    records = ol.ehr.read_events(
        events, subjects=outcomes[["RecordID", "days"]], death="days", subjects_unit="days", missing=-1
    )
    events = events.set_axis(["subject_id", "time", "code", "value"], axis=1).query("value != -1")
    return records, events


def score_physionet(seed):
    """Return each model's AUROC for death in hospital, from the first 48 hours."""
    records, events = read_physionet()
    options = {"landmark": "48 hours", "end": "365 days", "time_unit": "days", "splits": SPLITS, "random_state": seed}
    cohort = ol.ehr.patient_months(records, "death", **options)
    rows, held_out = cohort.rows, cohort.for_scoring
    X = compute_window_features(rows, events, (12 * 60, 1e9))
    trees = predict_with_trees(X, rows, rows["event"].to_numpy(), "binary")
    seconds, model = time_once(lambda: ol.DeepSurvival().fit(cohort))
    return *(roc_auc_score(held_out.y.event, risk) for risk in (model.predict(held_out), trees)), seconds


def print_diabetes_ratio(checker):
    cohort = ol.ehr.patient_months(read_nafld()[0], ["MI", "heart failure"])
    row = ol.Cox().fit(cohort).summary().loc["diabetes"]
    ratio = checker.check(f"{row['hazard_ratio']:.2f}", row["ci_lower"] > 1)
    interval = f"{row['ci_lower']:.2f} to {row['ci_upper']:.2f}"
    print(f"\nIn the default Cox model, diabetes has the hazard ratio {ratio} ({interval}).")


def print_hospital_row(patients, checker):
    """The peak memory is the process's so far, so the smaller hospital comes first."""
    cohort = hospital.build_cohort(patients)
    start = time.process_time()
    model = ol.DeepSurvival().fit(cohort)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    held_out = cohort.for_scoring
    curves = fit_null_curves(cohort), hospital.get_true_curves(patients)
    null, truth = (score_curves(item, held_out)[0].mean() for item in curves)
    closed = (model.log_likelihood(held_out).mean() - null) / (truth - null)
    cell = checker.check(f"{closed:.0%}", closed >= 0.85 or patients < hospital.PATIENT_COUNT)
    print_row(f"{patients:,}", cell, f"{seconds:.0f} s", checker.check(f"{peak:.1f} GB", peak < 6))


def run(options, checker):
    warnings.simplefilter("ignore", ol.OutlastWarning)
    if options.is_selected("hospital"):
        print_header("patients", "gap closed", "CPU time of the fit", "peak memory")
        for patients in (hospital.PATIENT_COUNT // 10, hospital.PATIENT_COUNT):
            print_hospital_row(patients, checker)
        print()
    print_header("data", "split", "DeepSurvival", "boosted trees", "fit")
    for name, score_split in options.select_items({"NAFLD": score_nafld, "PhysioNet": score_physionet}):
        results = []
        for seed in range(options.seed, options.seed + SPLIT_COUNT):
            results.append(score_split(seed))
            print_row(name, str(seed), *(f"{score:.4f}" for score in results[-1][:2]), f"{results[-1][2]:.0f} s")
        deep, trees, seconds = np.mean(results, axis=0)
        print_row(name, "mean", checker.check(f"{deep:.4f}", deep >= trees), f"{trees:.4f}", f"{seconds:.0f} s")
    if options.is_selected("diabetes"):
        print_diabetes_ratio(checker)
