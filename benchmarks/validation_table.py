"""The false alarms and detections of shifted values on real records, and the coverage of subgroups' intervals."""

import warnings

import numpy as np
import pandas as pd

import outlast as ol
from outlast.data.cohort.distributions import get_covariate_names, has_shifted, summarize_values
from outlast.evaluation.cross_validation import Validation
from outlast.evaluation.estimators import Predictions
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.evaluation.scores import EvaluationTimes
from outlast.evaluation.subgroups import OVERALL, score_survival_subgroups

from .records_history import read_nafld, read_physionet
from .reporting import print_header, print_row

SPLIT_COUNT = 100
BATCH_SIZES = (1, 10, 1000)
SINGLE_PATIENTS = 20  # from each split
HORIZON = 0.2
METRICS = ("concordance", f"observed_expected_{HORIZON}", f"calibration_slope_{HORIZON}")


def read_values(cohort):
    """Return each patient's last values, implausible ones included, as patients by codes."""
    vocabulary = cohort.vocabulary
    names = get_covariate_names(vocabulary)
    table = cohort.covariates(vocabulary.without_limits()).to_frame([names[code] for code in vocabulary.numbers])
    return table.set_axis(vocabulary.numbers, axis=1)


def list_settings():
    """Yield each data set's name, its values, and a conversion to another unit for some codes."""
    cohort = ol.ehr.patient_months(read_nafld()[0], ["MI", "heart failure"], landmark=0)
    yield "NAFLD", read_values(cohort), {"hdl": lambda values: values / 38.67}
    cohort = ol.ehr.patient_months(read_physionet()[0], "death", landmark="48 hours", end="365 days")
    conversions = {
        "Glucose": lambda values: values / 18,
        "Creatinine": lambda values: values * 88.4,
        "Temp": lambda values: 1.8 * values + 32,
        "Weight": lambda values: values * 2.205,
    }
    yield "PhysioNet", read_values(cohort), conversions


def print_shift_rates(name, table, conversions, rng):
    """Split the patients in half at random, and test batches of one half against the summaries of the other."""
    matrix, codes = table.to_numpy(), list(table)
    outcomes = []

    def select_values(rows):
        return {code: column[np.isfinite(column)] for code, column in zip(codes, matrix[rows].T, strict=True)}

    for _ in range(SPLIT_COUNT):
        training, others = np.array_split(rng.permutation(len(matrix)), 2)
        summaries = summarize_values(select_values(training))
        for size in BATCH_SIZES:
            for rows in others[:SINGLE_PATIENTS, None] if size == 1 else [others[:size]]:
                values = {code: column for code, column in select_values(rows).items() if code in summaries}
                alarms = [has_shifted(summaries[code], column, len(values)) for code, column in values.items()]
                outcomes.append(("no change", size, any(alarms)))
                outcomes += [
                    (f"{code} converted", size, has_shifted(summaries[code], convert(values[code]), len(values)))
                    for code, convert in conversions.items()
                    if len(values[code])
                ]
    rates = pd.DataFrame(outcomes).groupby([0, 1], sort=False)[2].mean().unstack(sort=False)
    for change, row in rates.iterrows():
        print_row(name, change, *(f"{row[size]:.1%}" for size in BATCH_SIZES))


def simulate_subgroup(rng, patient_count):
    """Return the outcome and true predictions of patients with an exponential event time and uniform censoring."""
    risk = rng.normal(size=patient_count)
    time, censoring = rng.exponential(np.exp(-risk)), rng.uniform(0, 0.6, patient_count)
    y = ol.Outcome(np.minimum(time, censoring), time <= censoring)
    return y, Predictions(risk, np.exp(-np.exp(risk)[:, None] * [HORIZON, HORIZON]))


def print_coverage(patient_count, study_count, rng, checker):
    y, predictions = simulate_subgroup(rng, 500_000)
    truth = pd.Series([ol.metrics.concordance(y, predictions.risk), 1, 1], METRICS)
    times = EvaluationTimes(np.array([HORIZON]), np.array([HORIZON]))
    is_covered, event_counts = [], []
    for _ in range(study_count):
        y, predictions = simulate_subgroup(rng, patient_count)
        data = EvaluationSet.from_table(predictions.risk[:, None], y)
        validation = Validation(data, times, np.zeros(patient_count, np.intp), {"true": predictions}, [])
        scores = score_survival_subgroups(validation, {}, 0.95).loc[OVERALL, OVERALL].loc[list(METRICS)]
        is_inside = (scores["ci_lower"] <= truth) & (truth <= scores["ci_upper"])
        is_covered.append(is_inside.astype(float).where(scores["se"].notna()))
        event_counts.append(y.event.sum())
    table = pd.DataFrame(is_covered)
    cells = [
        checker.check_band(f"{mean:.1%} of {count}", mean, np.sqrt(0.95 * 0.05 / count), (0.93, 0.97))
        for mean, count in zip(table.mean(), table.count(), strict=True)
    ]
    print_row(patient_count, f"{np.mean(event_counts):.0f}", *cells)


def run(options, checker):
    warnings.simplefilter("ignore", ol.OutlastWarning)
    if options.is_selected("shifts"):
        print_header("data", "change", *(f"alarms, {size:,} new" for size in BATCH_SIZES))
        for name, table, conversions in list_settings():
            print_shift_rates(name, table, conversions, np.random.default_rng(options.seed))
        print()
    if options.is_selected("coverage"):
        print_header("patients", "events", "concordance", "O/E", "slope")
        for patient_count in (50, 200):
            print_coverage(patient_count, options.study_count or 300, np.random.default_rng(options.seed), checker)
