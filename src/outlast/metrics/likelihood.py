"""The predictive log-likelihood of survival curves that are known on a grid of times."""

import numpy as np

from outlast.data.outcome import as_outcome
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.metrics.inputs import read_outcome, read_survival_curves, reject_start_stop_rows
from outlast.numerics.arrays import Matrix, Vector

_MIN_PROBABILITY = 1e-6  # a step function gives zero to an event between its steps, which would make the mean infinite


def log_likelihood(y: ArrayLike, survival: TableLike, times: ArrayLike, *, sample_weight: ArrayLike = None) -> float:
    """Return the mean log probability of each row's outcome, conditional on its entry.

    An event counts as the interval (times[k - 1], times[k]] that contains it, and a censoring as survival to its time.
    A row followed beyond the last time counts as surviving to that time. Compare models only on the same `times`.

    Parameters
    ----------
    y : Outcome or structured array
        One row per subject. An interval-censored event counts as its own interval, with linear interpolation of the
        curve; `times` must then reach the end of follow-up.
    survival : array-like of shape (n_rows, n_times)
        Predicted survival probabilities.
    times : array-like of shape (n_times,)
        The times of the columns of `survival`.
    sample_weight : array-like of shape (n_rows,), optional
        Row weights.
    """
    table, times = read_survival_curves(survival, times)
    y = as_outcome(y, len(table), intervals=True, competing=True)
    outcome, sets = read_outcome(y.replace(lower=None), len(table), None, sample_weight)
    reject_start_stop_rows(outcome)
    is_linear = y.lower is not None
    rows = np.arange(len(table))
    column = np.searchsorted(times * (1 + outcome.tolerance), outcome.time)
    at_entry = 1.0 if outcome.entry is None else interpolate_survival(table, times, outcome.entry, is_linear)
    at_start = np.minimum(np.where(column > 0, table[rows, column - 1], 1.0), at_entry)
    event_probability = at_start - table[rows, np.minimum(column, len(times) - 1)]
    if y.lower is None:
        at_exit = interpolate_survival(table, times, outcome.time)
        probability = np.where(outcome.event & (column < len(times)), event_probability, at_exit)
    else:
        if y.time.max() > times[-1] * (1 + y.tolerance):
            raise InputError(f"With intervals, times must reach the end of follow-up, {y.time.max():g}.")
        at_lower, at_upper = (interpolate_survival(table, times, bound, is_linear) for bound in (y.lower, y.time))
        probability = np.where(y.event & (y.lower == y.time), event_probability, at_lower - at_upper * y.event)
    conditional = np.maximum(probability / np.maximum(at_entry, 1e-300), _MIN_PROBABILITY)
    return float(np.average(np.log(conditional), weights=sets.weight))


def interpolate_survival(table: Matrix, times: Vector, row_times: Vector, is_linear: bool = False) -> Vector:
    """Return each row's curve at its entry of `row_times`: linear or log-linear between `times`, and then constant."""
    rows = np.arange(len(table))
    column = np.minimum(np.searchsorted(times, row_times), len(times) - 1)
    start = np.where(column > 0, times[column - 1], 0.0)
    at_start, at_end = np.where(column > 0, table[rows, column - 1], 1.0), table[rows, column]
    width = times[column] - start
    fraction = np.clip(np.divide(row_times - start, width, out=np.ones(len(rows)), where=width > 0), 0, 1)
    return at_start + fraction * (at_end - at_start) if is_linear else at_start ** (1 - fraction) * at_end**fraction
