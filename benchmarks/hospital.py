"""A simulated hospital and its cohort, built once for the benchmarks that share it."""

import os
import tempfile
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
lazy from sklearn.ensemble import HistGradientBoostingRegressor

import outlast as ol
from outlast.simulate.records import CODES, FIRST_DIAGNOSIS_INDEX, FIRST_DRUG_INDEX

PATIENT_COUNT = int(os.environ.get("OUTLAST_PATIENTS", 300_000))
_TEMPORARY = tempfile.TemporaryDirectory(prefix="outlast-")
DIRECTORY = Path(os.environ.get("OUTLAST_SCRATCH", _TEMPORARY.name))


def write_records(patients):
    if not (DIRECTORY / f"records{patients}").exists():
        ol.simulate.hospital(DIRECTORY / f"records{patients}", patients)
    return DIRECTORY / f"records{patients}"


@cache
def sample_patients(patients):
    return ol.simulate.Patients.draw(patients, np.random.default_rng(0))


def build_cohort(patients, **options):
    directory = DIRECTORY / "-".join([f"cohort{patients}", *options.values()])
    if not directory.exists():
        ol.ehr.patient_months(ol.ehr.read_meds(write_records(patients)), out=directory, **options)
    return ol.ehr.open_cohort(directory)


def get_true_curves(patients):
    """Return the true survival curves, as a function of a cohort and times."""
    return lambda part, times: sample_patients(patients).survival(
        part.rows["subject_id"], part.rows["index_time"], times
    )


def fit_oracle_curves(patients, cohort):
    """Estimate the best survival curves that one row's covariates allow.

    Boosted trees learn the mean true hazard of similar rows. Their target is the hazard itself, not noisy
    outcomes, and their features are the sufficient summaries of the simulator's covariates.
    """
    causal_codes = ("25000", "3051", "4019", "78650", "metformin", "lisinopril", "atorvastatin")
    code_indices = {code: j for j, code in enumerate(CODES)}
    first_indices = {"DIAG": FIRST_DIAGNOSIS_INDEX, "MEDI": FIRST_DRUG_INDEX}
    codes = cohort.vocabulary.codes
    is_severe = np.array([(code_indices[code] - first_indices.get(code[:4], 0)) % 2 for code in codes])
    sums = np.array(
        [is_severe, 1 - is_severe, *([code.endswith(f"//{name}") for code in codes] for name in causal_codes)], float
    ).T
    numbers = cohort.vocabulary.names[: 2 + len(cohort.vocabulary.numbers)]
    tests = [(j, int(name[9:])) for j, name in enumerate(numbers) if name.startswith("LAB//test")]
    others = [j for j, name in enumerate(numbers) if not name.startswith("LAB//test")]

    def build_features(part, rows):
        X = part.covariates(cohort.vocabulary)[rows]
        k = np.array([number - 1 for _, number in tests])
        z = np.log(X.to_matrix([j for j, _ in tests]) / (3 + 2 * k)) / 0.2
        evidence = np.nansum(z * np.cos(k), axis=1), ~np.isnan(z) @ np.cos(k) ** 2
        return np.column_stack([X.to_matrix(others), *evidence, X.codes @ sums])

    rng = np.random.default_rng(0)
    train = cohort.for_fitting
    rows = np.sort(rng.choice(len(train), 600_000, p=train.y.time / train.y.time.sum()))
    sampled_times = rng.random(len(rows)) * train.y.time[rows]
    sampled_rows = train.rows.iloc[rows]
    log_survival = np.log(
        sample_patients(patients).survival(
            sampled_rows["subject_id"], sampled_rows["index_time"], np.c_[sampled_times, sampled_times + 0.1]
        )
    )
    trees = HistGradientBoostingRegressor(loss="poisson", max_iter=400, learning_rate=0.08, early_stopping=False)
    trees.fit(np.c_[build_features(train, rows), sampled_times], (log_survival[:, 0] - log_survival[:, 1]) / 0.1)
    edges = np.r_[0, 1, 2, 4, 7, 12, 24:217:24]

    def predict_curves(part, times):
        X = build_features(part, np.arange(len(part)))
        hazards = (
            trees.predict(np.c_[X, np.full(len(X), (low + high) / 2)])[:, None] * np.clip(times - low, 0, high - low)
            for low, high in pairwise(edges)
        )
        return np.exp(-sum(hazards))

    return predict_curves
