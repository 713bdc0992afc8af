"""Validation of the arguments that metrics share."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.outcome import Outcome, as_outcome, get_cause_number
from outlast.data.risk_sets import RiskSets
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Mask, Matrix, Vector, compiled
from outlast.numerics.parallel import map_row_blocks

_MAX_PROBABILITY = 1 + 1e-6  # single precision can round above 1


def read_outcome(
    y: ArrayLike, row_count: int, strata: ArrayLike, sample_weight: ArrayLike, cause: Hashable = None
) -> tuple[Outcome, RiskSets]:
    """Return the validated outcome and its risk sets. With a `cause`, those are for the first event of any cause."""
    outcome = as_outcome(y, row_count, competing=True)
    if outcome.cause is not None or cause is not None:
        get_cause_number(outcome.causes, cause)
    weight = None if sample_weight is None else columns.read_weights(sample_weight, row_count)
    if not row_count or (weight is not None and not weight.any()):
        raise InputError("There are no rows to score, or none with a weight above zero.")
    codes = None if strata is None else columns.read_group_codes(strata, "strata", row_count)
    return outcome, RiskSets(outcome, codes, weight)


def read_binary_predictions(y: ArrayLike, predicted: ArrayLike, cause: Hashable) -> tuple[Outcome, Vector, float]:
    """Return a 0/1 outcome and its predicted probabilities as a survival outcome, survival probabilities and a time."""
    if isinstance(y, Outcome) or getattr(getattr(y, "dtype", None), "names", None) or cause is not None:
        raise InputError("A survival outcome needs the time at which it is scored. Only a binary outcome has none.")
    probability = columns.read_finite_numbers(predicted, "predicted")
    is_outside = (probability < 0) | (probability > _MAX_PROBABILITY)
    columns.reject_rows(is_outside, "predicted", "is outside [0, 1]", "give the probability of the event")
    values = columns.to_1d_array(y, "y", len(probability))
    is_event, is_non_event = (pd.Series(values).eq(value).to_numpy(bool, na_value=False) for value in (1, 0))
    remedy = "mark the event with a comparison, as in y == 'yes'"
    columns.reject_rows(~(is_event | is_non_event), "y", "is not 0 or 1", remedy)
    return Outcome(2.0 - is_event, is_event), np.maximum(1 - probability, 0.0), 1.0


def get_case_mask(y: Outcome, cause: Hashable) -> Mask:
    """Return which rows have an event of `cause`, or any event if it is None."""
    return y.event if cause is None else y.for_cause(cause).event


def reject_start_stop_rows(y: Outcome) -> None:
    if y.n_subjects < len(y):
        raise InputError(
            "This score needs one row and one curve per subject, not start-stop rows; use outlast.evaluate, which "
            "scores the curve from each subject's first row."
        )


def read_survival_table(survival: TableLike, times: ArrayLike, cause: Hashable = None) -> tuple[Matrix, Vector]:
    """Return event-free probabilities, as rows by times, and the times. With a `cause`, `survival` is its incidence."""
    times = step_function.check_times(times)
    table = read_score_table(survival, len(times), "survival")
    if not all(map_row_blocks(lambda rows: _are_probabilities(table[rows]), *table.shape)):
        columns.reject_rows(np.isnan(table).any(axis=1), "survival", "is missing", "every row needs a prediction")
        is_outside = ((table < 0) | (table > _MAX_PROBABILITY)).any(axis=1)
        columns.reject_rows(is_outside, "survival", "is outside [0, 1]", "give probabilities of surviving")
    if cause is None:
        return table, times
    decreases = _find_increasing_rows(-table.take(times.argsort(), axis=1))
    columns.reject_rows(decreases, "survival", "falls over time", "with cause=, give that cause's cumulative incidence")
    return np.maximum(1 - table, 0.0), times


def read_survival_curves(survival: TableLike, times: ArrayLike) -> tuple[Matrix, Vector]:
    """Return non-increasing curves at sorted, distinct times, for metrics that interpolate."""
    table, times = read_survival_table(survival, times)
    if not np.isfinite(times).all():
        raise InputError("times must be finite.")
    times, order = np.unique(times, return_index=True)
    table = np.minimum(table if np.array_equal(order, np.arange(table.shape[1])) else table.take(order, axis=1), 1.0)
    increases = _find_increasing_rows(table)
    columns.reject_rows(increases, "survival", "rises over time", "give probabilities of surviving, not of the event")
    return table, times


def read_score_table(scores: TableLike, time_count: int, name: str) -> Matrix:
    """Return the argument `name` as a float matrix with `time_count` columns."""
    try:
        table = np.ascontiguousarray(scores, dtype=float)
    except TypeError, ValueError:
        raise InputError(f"{name!r} must be an array of numbers, rows by times.") from None
    table = table[:, None] if table.ndim == 1 and time_count == 1 else table
    if table.ndim != 2 or table.shape[1] != time_count or not time_count:
        raise InputError(f"{name!r} has shape {table.shape}, but needs a column for each of the {time_count} times.")
    return table


@compiled
def _find_increasing_rows(table: Matrix) -> Mask:
    increases = np.empty(len(table), np.bool_)
    for i in range(len(table)):
        count = 0
        for j in range(table.shape[1] - 1):
            count += table[i, j + 1] - table[i, j] > 1e-6
        increases[i] = count > 0
    return increases


@compiled
def _are_probabilities(table: Matrix) -> bool:
    values = table.ravel()
    valid_count = 0
    for i in range(len(values)):
        valid_count += (values[i] >= 0.0) & (values[i] <= _MAX_PROBABILITY)
    return valid_count == len(values)
