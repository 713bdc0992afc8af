"""The Brier score and the time-dependent AUC at fixed horizons, with inverse probability of censoring weights.

At a time t a row is a case (it has had its event), a control (it is known to be event-free), or censored. Cases and
controls represent the population: a case gets its part of the Kaplan-Meier curve's decrement, and the controls share
the curve's remainder. Without left truncation these are the usual weights 1 / G(T-) and 1 / G(t), with events ordered
before tied censorings.

A row censored at exactly t is event-free through t. If no row of its stratum is followed beyond t, as at the end of
administrative follow-up, such rows are the controls, with the weight 1 / G(t-).
"""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from outlast.data import step_function
from outlast.data.outcome import Outcome
from outlast.data.risk_sets import RiskSets
from outlast.errors import InputError, OutlastWarning
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.metrics.inputs import (
    get_case_mask,
    read_binary_predictions,
    read_outcome,
    read_score_table,
    read_survival_table,
    reject_start_stop_rows,
)
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.parallel import map_row_blocks, run_concurrently

_NEEDS_BOTH_OUTCOMES = "it needs both rows with an event by then and rows without"


@dataclass(frozen=True)
class CensoringWeights:
    """Row i is a control at the sorted `times` with indices start[i] <= j < stop[i], and has exited at later ones.

    Attributes
    ----------
    order : ndarray
        The permutation that sorts the caller's times.
    case_mass : ndarray
        The fraction of the population that each row's event represents.
    control_mass : ndarray
        Strata by times: the fraction that a control of unit weight represents.
    is_estimable : ndarray
        Whether, at each time, every stratum with survivors has controls.
    """

    times: Vector
    order: Index
    sets: RiskSets
    start: Index
    stop: Index
    case_mass: Vector
    control_mass: Matrix
    is_estimable: Mask

    @classmethod
    def from_outcome(cls, y: Outcome, sets: RiskSets, times: Vector) -> Self:
        reject_start_stop_rows(y)
        order = times.argsort(kind="stable")
        times = times[order]
        limits = times * (1 + y.tolerance)
        start = np.zeros(len(y), np.intp) if y.entry is None else _count_below(limits, y.entry)
        stop = _count_below(limits, y.time)
        stratum_mass = sets.stratum_weight / sets.stratum_weight.sum()
        set_mass = np.append(sets.compute_mass_per_weight() * stratum_mass[sets.stratum_codes], 0.0)
        case_mass = sets.event * sets.weight * set_mass[sets.last - 1]

        def accumulate(time_indices: Index, mass: Vector) -> Matrix:
            """Return the `mass` of the rows whose index is at most j, as strata by times j."""
            width = len(times) + 1
            cells = np.bincount(sets.strata * width + time_indices, mass, len(stratum_mass) * width)
            return cells.reshape(-1, width).cumsum(axis=1)[:, :-1]

        entered_weight = accumulate(start, sets.weight)
        min_weight = 1e-9 * sets.stratum_weight[:, None]
        control_weight = entered_weight - accumulate(stop, sets.weight)
        if (control_weight <= min_weight).any():
            is_empty = np.pad(control_weight <= min_weight, ((0, 0), (0, 1)))[sets.strata, stop]
            inclusive_stop = np.searchsorted(times, y.time * (1 + y.tolerance), side="right")
            stop = np.where(is_empty & ~y.event, np.maximum(inclusive_stop, stop), stop)
            control_weight = entered_weight - accumulate(stop, sets.weight)
        survival = stratum_mass[:, None] - accumulate(stop, case_mass)
        has_controls = control_weight > min_weight
        control_mass = np.divide(survival, control_weight, out=np.zeros(survival.shape), where=has_controls)
        is_estimable = (has_controls | (survival < 1e-9)).all(axis=0) & (times <= y.time.max() * (1 + y.tolerance))
        return cls(times, order, sets, start, stop, case_mass, control_mass, is_estimable)

    def compute_row_masses(self, j: int) -> Vector:
        """Return the fraction of the population that each row represents at times[j]."""
        control_mass = (self.start <= j) * self.sets.weight * self.control_mass[self.sets.strata, j]
        return np.where(self.stop <= j, self.case_mass, control_mass)

    def sort_columns(self, table: Matrix) -> Matrix:
        return table if (np.diff(self.order) > 0).all() else table.take(self.order, axis=1)

    def finish_scores(self, values: Vector, metric_name: str, y: Outcome, nan_reason: str = "") -> Vector:
        """Return `values` in the caller's order of times, with NaN and a warning where they are not estimable."""
        scope = " in some stratum" if len(self.control_mass) > 1 else ""
        first_entry = 0 if y.entry is None else y.entry.min()
        no_controls = f"nobody is still followed then{scope}; follow-up runs from {first_entry:g} to {y.time.max():g}"
        for mask, reason in ((~self.is_estimable, no_controls), (self.is_estimable & np.isnan(values), nan_reason)):
            if mask.any():
                labels = ", ".join(f"{time:g}" for time in self.times[mask][:8]) + (", ..." if mask.sum() > 8 else "")
                warnings.warn(f"No {metric_name} at {labels}: {reason}.", OutlastWarning, stacklevel=3)
        return np.where(self.is_estimable, values, np.nan)[self.order.argsort()]


def brier(
    y: ArrayLike, survival: TableLike, times: ArrayLike, *, cause: Hashable = None, strata: ArrayLike = None,
    sample_weight: ArrayLike = None,
) -> Vector:  # fmt: skip
    """Return the Brier score at each time: the mean squared error of the predicted survival, weighted for censoring.

    Parameters
    ----------
    y : Outcome or structured array
        One row per subject.
    survival : array-like of shape (n_rows, n_times)
        Predicted survival probabilities or, with `cause`, that cause's cumulative incidence.
    times : array-like of shape (n_times,)
        The horizons. The score is NaN, with a warning, at one beyond follow-up.
    cause : hashable, optional
        With competing risks, the cause of interest.
    strata : array-like of shape (n_rows,), optional
        Groups within which censoring is estimated.
    sample_weight : array-like of shape (n_rows,), optional
        Row weights.
    """
    table, times = read_survival_table(survival, times, cause)
    outcome, sets = read_outcome(y, len(table), strata, sample_weight, cause)
    weights = CensoringWeights.from_outcome(outcome, sets, times)
    errors = _compute_brier_scores(weights, table, get_case_mask(outcome, cause))
    return weights.finish_scores(errors, "Brier score", outcome)


def scaled_brier(
    y: ArrayLike, predicted: TableLike, times: ArrayLike = None, *, cause: Hashable = None, strata: ArrayLike = None,
    sample_weight: ArrayLike = None,
) -> Vector | float:  # fmt: skip
    """Return the scaled Brier score, or index of prediction accuracy (IPA): 1 - Brier score / null Brier score.

    The null model gives every row the risk observed in these rows, by Kaplan-Meier or Aalen-Johansen. So 1 is perfect,
    0 is no better than that average, and a negative score is worse.

    Parameters
    ----------
    y : Outcome, structured array, or array-like of 0 and 1
        One row per subject.
    predicted : array-like of shape (n_rows, n_times) or (n_rows,)
        Predicted survival probabilities or, with `cause`, that cause's cumulative incidence. For a binary outcome, the
        probability of a 1.
    times : array-like of shape (n_times,), optional
        The horizons. Leave it out for a binary outcome, whose score is one number.
    cause, strata, sample_weight
        As in `brier`.

    Examples
    --------
    >>> import outlast as ol
    >>> round(ol.metrics.scaled_brier([0, 0, 1, 1], [0.25, 0.25, 0.75, 0.75]), 4)
    0.75
    """
    if is_binary := times is None:
        y, predicted, times = read_binary_predictions(y, predicted, cause)
    table, times = read_survival_table(predicted, times, cause)
    outcome, sets = read_outcome(y, len(table), strata, sample_weight, cause)
    weights = CensoringWeights.from_outcome(outcome, sets, times)
    is_case = get_case_mask(outcome, cause)
    observed = np.bincount(weights.stop, weights.case_mass * is_case, len(times) + 1).cumsum()[:-1]
    null_scores = observed * (1 - observed)
    ratios = _compute_brier_scores(weights, table, is_case) / np.where(null_scores > 1e-12, null_scores, np.nan)
    if is_binary and np.isnan(ratios[0]):
        raise InputError("The scaled Brier score needs both rows with the event and rows without.")
    scores = weights.finish_scores(1 - ratios, "scaled Brier score", outcome, _NEEDS_BOTH_OUTCOMES)
    return float(scores[0]) if is_binary else scores


def _compute_brier_scores(weights: CensoringWeights, survival: Matrix, is_case: Mask) -> Vector:
    """Return the Brier score at the sorted times. `survival` has its columns in the caller's order."""
    table, case_mass = weights.sort_columns(survival), weights.case_mass * is_case
    layout: tuple[Vector, Vector, Vector, Vector] = (
        weights.start, weights.stop, weights.sets.weight, weights.sets.strata
    )  # fmt: skip

    def sum_block(rows: slice) -> Vector:
        start, stop, weight, codes = (values[rows] for values in layout)
        return _sum_squared_errors(table[rows], start, stop, weight, codes, case_mass[rows], weights.control_mass)

    errors: Vector = np.sum(map_row_blocks(sum_block, *table.shape), axis=0)
    if (competing_mass := weights.case_mass - case_mass).any():  # such a row never has the event of interest
        errors += _sum_squared_errors(1 - table, *layout, competing_mass, 0 * weights.control_mass)
    return errors


def integrated_brier(
    y: ArrayLike, survival: TableLike, times: ArrayLike, *, cause: Hashable = None, strata: ArrayLike = None,
    sample_weight: ArrayLike = None,
) -> float:  # fmt: skip
    """Return the mean Brier score between the first and the last estimable time, by the trapezoid rule.

    Parameters
    ----------
    y, survival, times, cause, strata, sample_weight
        As in `brier`, with at least two distinct times.
    """
    grid, indices = np.unique(step_function.check_times(times), return_index=True)
    if len(grid) < 2:
        raise InputError("The integrated Brier score needs at least two different times.")
    scores = brier(y, survival, times, cause=cause, strata=strata, sample_weight=sample_weight)[indices]
    grid, scores = grid[~np.isnan(scores)], scores[~np.isnan(scores)]
    return float(np.trapezoid(scores, grid) / (grid[-1] - grid[0])) if len(grid) > 1 else np.nan


def auc(
    y: ArrayLike, risk: ArrayLike, times: ArrayLike, *, cause: Hashable = None, strata: ArrayLike = None,
    sample_weight: ArrayLike = None,
) -> Vector:  # fmt: skip
    """Return the cumulative/dynamic AUC at each time: the probability that a case has a higher risk than a control.

    Parameters
    ----------
    risk : array-like of shape (n_rows,) or (n_rows, n_times)
        Risk scores. A tie counts one half.
    y, times, cause, strata, sample_weight
        As in `brier`. With `cause`, a row with a competing event is a control.
    """
    times = step_function.check_times(times)
    if np.ndim(risk) == 1:
        table = columns.read_finite_numbers(risk, "risk")[:, None]
    else:
        table = read_score_table(risk, len(times), "risk")
    columns.reject_rows(np.isnan(table).any(axis=1), "risk", "is missing", "every row needs a score")
    outcome, sets = read_outcome(y, len(table), strata, sample_weight, cause)
    weights = CensoringWeights.from_outcome(outcome, sets, times)
    mass = weights.case_mass
    signed_mass = mass if cause is None else np.where(get_case_mask(outcome, cause), mass, -mass)
    # One contiguous record per row, so that a visit in order of risk costs one cache miss per row.
    records = np.column_stack((weights.start, weights.stop, signed_mass, sets.weight, sets.strata))

    def compute_column_auc(column: int, low: int, high: int) -> Vector:
        scores = np.ascontiguousarray(table[:, column])
        return _compute_auc(scores.argsort(), scores, records, weights.control_mass, low, high)

    if table.shape[1] == 1:
        areas = compute_column_auc(0, 0, len(times))
    else:
        tasks = (partial(compute_column_auc, column, j, j + 1) for j, column in enumerate(weights.order))
        areas = np.concatenate(run_concurrently(len(records), *tasks))
    return weights.finish_scores(areas, "AUC", outcome, _NEEDS_BOTH_OUTCOMES)


@compiled
def _count_below(sorted_values: Vector, values: Vector) -> Index:
    """A branchless np.searchsorted. The searches advance together, so that their memory accesses overlap."""
    counts = np.zeros(len(values), np.intp)
    size = len(sorted_values)
    while size > 0:
        half = max(size // 2, 1)
        for i in range(len(values)):
            counts[i] += half * (sorted_values[np.uintp(counts[i] + half - 1)] < values[i])
        size -= half
    return counts


@compiled
def _sum_squared_errors(
    survival: Matrix, start: Index, stop: Index, weight: Vector, strata: Index, case_mass: Vector, control_mass: Matrix
) -> Vector:
    total = np.zeros(survival.shape[1])
    for i in range(len(survival)):
        low, high, row_weight, as_case, stratum = start[i], stop[i], weight[i], case_mass[i], strata[i]
        for j in range(len(total)):
            s = survival[i, j]
            as_control = row_weight * control_mass[stratum, j] * (j >= low)
            total[j] += as_case * s * s if j >= high else as_control * (1 - s) * (1 - s)
    return total


@compiled
def _compute_auc(order: Index, risk: Vector, records: Matrix, control_mass: Matrix, low: int, high: int) -> Vector:
    """Return the AUC at the times low <= j < high, in one pass over the rows in `order` of increasing `risk`."""
    size = high - low
    area, cases, controls = np.zeros(size), np.zeros(size), np.zeros(size)
    tied_cases, tied_controls = np.zeros(size), np.zeros(size)
    for position, i in enumerate(order):
        start, stop = int(records[i, 0]) - low, int(records[i, 1]) - low
        case_mass, weight, stratum = max(records[i, 2], 0.0), records[i, 3], int(records[i, 4])
        for j in range(size):
            tied_cases[j] += case_mass * (j >= stop)
            tied_controls[j] += weight * control_mass[stratum, low + j] * ((j >= start) & (j < stop))
        if records[i, 2] < 0:  # a competing event
            for j in range(max(stop, 0), size):
                tied_controls[j] -= records[i, 2]
        if position + 1 == len(order) or risk[order[position + 1]] != risk[i]:
            for j in range(size):
                area[j] += tied_cases[j] * (controls[j] + tied_controls[j] / 2)
                controls[j] += tied_controls[j]
                cases[j] += tied_cases[j]
                tied_cases[j] = tied_controls[j] = 0.0
    return area / (cases * controls)
