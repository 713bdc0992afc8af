"""Calibration: the agreement between predicted and observed risks."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from outlast.data import step_function
from outlast.data.outcome import Outcome
from outlast.data.risk_sets import RiskSets
from outlast.data.risk_sets.incidence import estimate_incidence
from outlast.errors import InputError, OutlastWarning
from outlast.families import CoxFamily, Family
from outlast.families.base import compute_effective_size
from outlast.families.fine_gray import FineGrayFamily
from outlast.families.penalties import PenalisedLoss
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.metrics.horizons import CensoringWeights
from outlast.metrics.inputs import (
    get_case_mask,
    read_outcome,
    read_survival_curves,
    read_survival_table,
    reject_start_stop_rows,
)
from outlast.metrics.likelihood import interpolate_survival
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import argsort_by_group
from outlast.numerics.solvers import Minimum, evaluate_state, minimize_newton

_MAX_JACKKNIFE_BLOCKS = 40
_MAX_HAZARD = 30.0  # above this cumulative hazard, the event-free fraction is zero up to rounding


class DCalibration(NamedTuple):
    """Pearson's chi-square statistic, its p-value, and the fraction of rows in each bin of increasing survival."""

    statistic: float
    p: float
    shares: Vector


def calibration(
    y: ArrayLike, survival: TableLike, times: ArrayLike, *, cause: Hashable = None, strata: ArrayLike = None,
    sample_weight: ArrayLike = None,
) -> pd.DataFrame:  # fmt: skip
    """Return calibration-in-the-large and the calibration slope at each time.

    Parameters
    ----------
    y, survival, times, cause, sample_weight
        As in `brier`.
    strata : array-like of shape (n_rows,), optional
        The strata of the Cox model that gives the slope.

    Returns
    -------
    DataFrame
        One row per time, with the `observed` (Kaplan-Meier) and `expected` risks, their ratio `observed_expected`, and
        the `slope`: the Cox coefficient of log(-log(survival)), with follow-up censored at that time. A slope below 1
        means that predictions are too extreme; it is NaN if they are constant. With `cause`, the observed risk is
        Aalen-Johansen's, and the slope is Fine and Gray's, which ignores `strata` and is NaN under left truncation.
    """
    table, times = read_survival_table(survival, times, cause)
    outcome, sets = read_outcome(y, len(table), strata, sample_weight, cause)
    # The observed risk pools the strata, since a small stratum often has no controls.
    pooled_sets = sets if strata is None else RiskSets(outcome, None, sets.weight)
    weights = CensoringWeights.from_outcome(outcome, pooled_sets, times)
    cases = get_case_mask(outcome, cause)
    observed, expected, slope = np.full((3, len(times)), np.nan)
    for j in np.flatnonzero(weights.is_estimable):
        column = weights.order[j]
        predicted = np.minimum(table[:, column], 1.0)
        population = sets.weight if outcome.entry is None else weights.compute_row_masses(int(j))
        event = cases & (weights.stop <= j)
        observed[j] = weights.case_mass[event].sum()
        expected[column] = np.average(1 - predicted, weights=population)
        if not sets.event[event].any() or (cause is not None and outcome.entry is not None):
            continue
        if cause is None:
            family: Family = CoxFamily(RiskSets(outcome.replace(event=event), sets.strata, sets.weight))
        else:
            family = cast(Family, FineGrayFamily(outcome, event, sets.weight, efron=True))
        fit = fit_calibration_slope(family, np.log(-np.log(np.clip(predicted, 1e-300, 1 - 1e-15))))
        if fit is not None and fit.divergent_direction is None:
            slope[column] = fit.coef[0]
    observed = weights.finish_scores(observed, "calibration", outcome)
    ratio = np.divide(observed, expected, out=np.full(len(times), np.nan), where=expected > 0)
    results = {"observed": observed, "expected": expected, "observed_expected": ratio, "slope": slope}
    return pd.DataFrame(results, index=pd.Index(times, name="time"))


def calibration_curve(
    y: ArrayLike, survival: ArrayLike, time: float, *, cause: Hashable = None, bins: int = 10, level: float = 0.95,
    sample_weight: ArrayLike = None, groups: ArrayLike = None,
) -> pd.DataFrame:  # fmt: skip
    """Return the predicted and the observed risk by `time`, in quantile bins of predicted risk.

    Parameters
    ----------
    y : Outcome or structured array
        One row per subject.
    survival : array-like of shape (n_rows,)
        Predicted survival probabilities at `time` or, with `cause`, that cause's cumulative incidence.
    time : float
        The horizon.
    cause : hashable, optional
        With competing risks, the cause of interest. The observed risk is then Aalen-Johansen's, not Kaplan-Meier's.
    bins : int
        The number of bins; tied predictions can reduce it.
    level : float
        The confidence level.
    sample_weight : array-like of shape (n_rows,), optional
        Sampling weights.
    groups : array-like of shape (n_rows,), optional
        Clusters of dependent rows, such as one patient's, for which the confidence intervals are adjusted.

    Returns
    -------
    DataFrame
        One row per bin, with `rows`, `predicted`, `observed`, `ci_lower` and `ci_upper`. A bin whose observed risk is
        0 or 1 has no confidence interval.
    """
    table, times = read_survival_table(survival, time, cause)
    outcome, sets = read_outcome(y, len(table), None, sample_weight, cause)
    reject_start_stop_rows(outcome)
    if len(times) != 1 or bins < 1:
        raise InputError("A calibration curve takes one time, and one or more bins.")
    risk = 1 - table[:, 0]
    edges = np.unique(np.quantile(risk, np.arange(1, bins) / bins))
    bin_codes = np.unique(np.searchsorted(edges, risk), return_inverse=True)[1]
    bin_count = int(bin_codes.max()) + 1
    weight = sets.weight / sets.weight.max()

    def estimate_hazards(rows: Mask | slice) -> tuple[Vector, Vector]:
        return _estimate_bin_hazards(outcome[rows], bin_codes[rows], weight[rows], bin_count, times[0], cause)

    hazard, variance = estimate_hazards(slice(None))
    if groups is not None and (codes := columns.read_group_codes(groups, "groups", len(risk))).max() > 0:
        block_count = min(_MAX_JACKKNIFE_BLOCKS, int(codes.max()) + 1)
        replicates = [np.exp(-estimate_hazards(codes % block_count != block)[0]) for block in range(block_count)]
        jackknife_variance = (block_count - 1) * np.var(replicates, axis=0) * np.exp(2 * np.minimum(hazard, 50))
        variance = np.maximum(variance, jackknife_variance)  # the jackknife is noisy, so independence is the floor
    is_estimable = _find_estimable_bins(outcome, bin_codes, weight, times[0])
    if not is_estimable.all():
        message = f"No observed risk at {times[0]:g} in {np.sum(~is_estimable)} of {bin_count} bins"
        warnings.warn(f"{message}: nobody in them is followed that long.", OutlastWarning, stacklevel=2)
    limits = step_function.compute_survival_limits(hazard, variance, level, "log-log")
    lower, upper = np.where((hazard > 0) & (hazard < _MAX_HAZARD), limits, np.nan)
    observed = {"observed": -np.expm1(-hazard), "ci_lower": 1 - upper, "ci_upper": 1 - lower}
    predicted = np.bincount(bin_codes, weight * risk) / np.maximum(np.bincount(bin_codes, weight), 1e-300)
    return pd.DataFrame(
        {"rows": np.bincount(bin_codes), "predicted": predicted}
        | {name: np.where(is_estimable, values, np.nan) for name, values in observed.items()}
    )


def _find_estimable_bins(y: Outcome, bins: Index, weight: Vector, time: float) -> Mask:
    """Return whether each bin has a row followed up to `time`, or an event-free fraction that has reached zero."""
    sets = RiskSets(y, bins, weight)
    steps = sets.compute_product_limit()[0] * (sets.times <= time * (1 + y.tolerance))
    is_exhausted = np.bincount(sets.stratum_codes, steps, bins.max() + 1) > _MAX_HAZARD
    is_followed = np.bincount(bins, weight * (y.time >= time * (1 - y.tolerance))) > 0
    return is_followed | (is_exhausted & (time <= y.time.max() * (1 + y.tolerance)))


def _estimate_bin_hazards(
    y: Outcome, bins: Index, weight: Vector, bin_count: int, time: float, cause: Hashable
) -> tuple[Vector, Vector]:
    """Return minus the log of each bin's event-free fraction at `time`, and its variance."""
    if cause is None and np.isin(weight, (0, 1)).all():  # Greenwood's variance applies
        sets = RiskSets(y, bins, weight)
        is_included = sets.times <= time * (1 + y.tolerance)
        steps = sets.compute_product_limit()
        hazard, variance = (np.bincount(sets.stratum_codes, step * is_included, bin_count) for step in steps)
        return hazard, variance
    is_case = get_case_mask(y, cause)
    bin_rows = np.split(argsort_by_group(y.time, bins), np.cumsum(np.bincount(bins, minlength=bin_count))[:-1])
    incidence, variance = np.transpose(
        [estimate_incidence(y[rows], is_case[rows], weight[rows], time) for rows in bin_rows]
    )
    event_free = np.maximum(1 - incidence, 1e-100)
    return -np.log(event_free), variance / event_free**2


def d_calibration(
    y: ArrayLike, survival: TableLike, times: ArrayLike, *, bins: int = 10, sample_weight: ArrayLike = None
) -> DCalibration:
    """Test whether each row's predicted survival at its event time is uniform on [0, 1] (Haider's D-calibration).

    A censored row is spread uniformly below its survival at censoring, which makes the test conservative.

    Parameters
    ----------
    y, survival, times, sample_weight
        As in `brier`.
    bins : int
        The number of equal bins of [0, 1].

    Returns
    -------
    DCalibration
        The chi-square `statistic`, its `p`-value, and the `shares` of the rows in the bins.
    """
    table, times = read_survival_curves(survival, times)
    outcome, sets = read_outcome(y, len(table), None, sample_weight)
    reject_start_stop_rows(outcome)
    if bins < 2:
        raise InputError("D-calibration needs two or more bins.")
    at_exit = interpolate_survival(table, times, outcome.time)
    if outcome.entry is not None:
        at_exit = at_exit / np.maximum(interpolate_survival(table, times, outcome.entry), 1e-300)
    is_exact = outcome.event & (outcome.time <= times[-1] * (1 + outcome.tolerance))
    cdf = [
        np.average(np.where(is_exact, at_exit < edge, edge / np.maximum(at_exit, edge)), weights=sets.weight)
        for edge in np.arange(1, bins) / bins
    ]
    fractions = np.diff([0.0, *cdf, 1.0])
    statistic = float(compute_effective_size(sets.weight) * bins * np.sum((fractions - 1 / bins) ** 2))
    return DCalibration(statistic, float(chdtrc(bins - 1, statistic)), fractions)


def fit_calibration_slope(family: Family, predictor: Matrix, ridge: float = 0.0) -> Minimum | None:
    """Regress the outcome of `family` on the centred `predictor`, which can have several columns.

    Return None if it is constant.
    """
    X = family.centre_columns(predictor.reshape(len(predictor), -1), family.weight)
    objective = PenalisedLoss(family, X, ridge=np.full(X.shape[1], ridge))
    start = evaluate_state(objective, np.zeros(X.shape[1]))
    hessian = objective.compute_hessian(start.point)
    factor = linalg.cholesky(hessian)
    if factor is None or hessian[0, 0] < 1e-18 * start.point.curvature.sum():
        return None
    return minimize_newton(objective, start, factor)
