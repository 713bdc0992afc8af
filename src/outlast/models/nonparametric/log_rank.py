"""The log-rank test, with sampling weights and Fleming-Harrington weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from outlast.data.outcome import Outcome, as_outcome
from outlast.data.risk_sets import RiskSets
from outlast.data.risk_sets.hazard_steps import HazardSteps
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.nonparametric.kaplan_meier import resolve_robust
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_GROUPS = 1000
MAX_EXPONENT = 100.0


@dataclass(frozen=True)
class LogRank:
    """The result of `logrank`.

    Attributes
    ----------
    statistic, df, p
        The chi-square statistic, its degrees of freedom and its p-value.
    table
        Each group's number of `rows`, and its `observed` and `expected` events under all the weights.
    robust
        Whether the variance is a sandwich estimate.
    rho, gamma
        The exponents of the Fleming-Harrington weights.
    """

    statistic: float
    df: int
    p: float
    table: pd.DataFrame
    robust: bool = False
    rho: float = 0.0
    gamma: float = 0.0

    def __repr__(self) -> str:
        name = f"Fleming-Harrington G({self.rho:g}, {self.gamma:g})" if self.rho or self.gamma else "Log-rank"
        if self.robust:
            name = f"Robust {name.replace('Log', 'log')}"
        return f"{self.table}\n\n{name} chi-square {self.statistic:.4g} on {self.df} df, p = {self.p:.3g}"


def logrank(
    y: object,
    groups: ArrayLike,
    strata: ArrayLike | None = None,
    *,
    rho: float = 0,
    gamma: float = 0,
    sample_weight: ArrayLike = None,
    cluster: ArrayLike = None,
    robust: bool | None = None,
) -> LogRank:
    """Test whether groups have the same survival curve, as R's `survdiff` does.

    Parameters
    ----------
    y : Outcome
        Right-censored times, with or without delayed entry.
    groups : array-like
        The group of each row.
    strata : array-like or table, optional
        The stratum of each row, as one column or several. Groups are compared within strata.
    rho, gamma : float, default=0
        An event time has the weight S^rho (1 - S)^gamma, where S is its stratum's pooled Kaplan-Meier curve just
        before it. `rho` stresses early differences, and `gamma` late ones.
    sample_weight, cluster : array-like, optional
        Each row's weight, and a label that dependent rows share.
    robust : bool, optional
        If true, weights are sampling weights, and this is the robust score test of R's `coxph`. By default it is with
        clusters, weights that are not integers, or recurrent events.

    Returns
    -------
    LogRank
        The `statistic`, `df` and `p`, and a `table` of observed and expected events.

    Examples
    --------
    >>> import outlast as ol
    >>> round(ol.logrank(ol.Outcome([1, 2, 3, 4], [1, 1, 1, 1]), ["a", "a", "b", "b"]).statistic, 3)
    2.882
    """
    scores = compute_rank_scores(y, groups, strata, [(rho, gamma)], sample_weight, cluster, robust)
    statistic, df = compute_chi_square(scores.scores[0], scores.covariance[0, :, 0], str(scores.row_counts.index.name))
    table = scores.row_counts.to_frame("rows").assign(observed=scores.observed[0], expected=scores.expected[0])
    if sample_weight is None and not (rho or gamma):
        table = table.astype({"observed": int})
    return LogRank(statistic, df, float(chdtrc(df, statistic)), table, scores.is_robust, float(rho), float(gamma))


class RankScores(NamedTuple):
    """Attributes:
    row_counts: By group.
    observed, expected, scores: Weight functions by groups. `scores` are in units of a typical event's weight.
    covariance: Of `scores`, as weight functions by groups by weight functions by groups.
    """

    row_counts: pd.Series
    observed: Matrix
    expected: Matrix
    scores: Matrix
    covariance: np.ndarray
    is_robust: bool


def compute_rank_scores(
    y: object,
    groups: ArrayLike,
    strata: ArrayLike,
    exponents: Sequence[tuple[float, float]],
    sample_weight: ArrayLike,
    cluster: ArrayLike,
    robust: bool | None,
) -> RankScores:
    """Validate the arguments of `logrank`, and return the groups' scores for each (rho, gamma) in `exponents`."""
    outcome = as_outcome(y)
    name, codes, levels = read_groups(groups, len(outcome), MAX_GROUPS)
    outcome.require_events()
    weight, units, is_robust = read_sampling_design(outcome, sample_weight, cluster, robust)
    sets = RiskSets(
        outcome, None if strata is None else columns.read_group_codes(strata, "strata", len(outcome)), weight
    )
    if not len(sets):
        raise InputError("Every event has a weight of zero, so there is nothing to compare.")
    factors = _compute_time_weights(sets, exponents)
    if sample_weight is None:
        at_risk = sets.count_at_risk(codes, len(levels))
    else:
        at_risk = np.column_stack([sets.sum_at_risk(weight * (codes == code)) for code in range(len(levels))])
    total = at_risk @ np.ones(len(levels))
    fractions = at_risk / total[:, None]
    event_factors = factors[:, sets.last[sets.event] - 1] * weight[sets.event]
    observed = np.array([np.bincount(codes[sets.event], row, len(levels)) for row in event_factors])
    expected = factors * sets.event_weight @ fractions
    scales = np.maximum(np.sqrt(np.mean(factors**2, axis=1, keepdims=True)), 1e-300)
    factors = factors / scales
    if is_robust:
        residuals = np.hstack([_compute_unit_scores(sets, row, codes, len(levels), units) for row in factors])
        residuals /= weight[sets.event].mean()
        scores, covariance = residuals.sum(axis=0), residuals.T @ residuals
    else:
        variances = sets.event_weight * (total - sets.event_weight) / np.maximum(total - 1, 1)  # hypergeometric
        scores = (observed - expected) / scales
        covariance = np.block(
            [[_compute_multinomial_covariance(variances * a * b, fractions) for b in factors] for a in factors]
        )
    row_counts = pd.Series(np.bincount(codes), pd.Index(levels, name=name))
    shape = observed.shape
    return RankScores(row_counts, observed, expected, scores.reshape(shape), covariance.reshape(shape * 2), is_robust)


def read_sampling_design(
    y: Outcome, sample_weight: ArrayLike, cluster: ArrayLike, robust: bool | None
) -> tuple[Vector, Index | None, bool]:
    """Return the rows' weights, the codes of their clusters or subjects, and whether variances are robust."""
    weight = np.ones(len(y)) if sample_weight is None else columns.read_weights(sample_weight, len(y))
    is_robust = resolve_robust(robust, y, weight)
    if cluster is None:
        return weight, y.subject, is_robust
    if robust is False:
        raise InputError("cluster= needs robust variances; leave out robust=False.")
    units = columns.read_group_codes(cluster, "cluster", len(y))
    if not units.any():
        raise InputError("cluster has one value; clustered errors need several clusters, and ideally dozens.")
    return weight, units, True


def read_groups(groups: ArrayLike, row_count: int, max_groups: int) -> tuple[str, Index, list[str]]:
    """Return the column's name, codes and levels."""
    name = columns.get_name(groups, "groups")
    codes, levels = columns.encode_groups(groups, name, row_count)
    if not 2 <= len(levels) <= max_groups:
        raise InputError(f"{name!r} must have from 2 to {max_groups:,} groups to compare, but has {len(levels):,}.")
    return name, codes, levels


def compute_chi_square(score: Vector, covariance: Matrix, name: str) -> tuple[float, int]:
    """Return the statistic and its degrees of freedom, from the groups' scores and their singular covariance."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_positive = eigenvalues > 1e-10 * max(eigenvalues[-1], 1.0)
    if not is_positive.any():
        raise InputError(f"The groups of {name!r} are never at risk together when an event tells them apart.")
    return float(np.sum((score @ eigenvectors[:, is_positive]) ** 2 / eigenvalues[is_positive])), int(is_positive.sum())


def _compute_time_weights(sets: RiskSets, exponents: Sequence[tuple[float, float]]) -> Matrix:
    """Return the Fleming-Harrington weights, as pairs of exponents by risk sets."""
    for pair in exponents:
        for name, exponent in zip(("rho", "gamma"), pair, strict=True):
            if isinstance(exponent, bool) or not isinstance(exponent, Real) or not 0 <= float(exponent) <= MAX_EXPONENT:
                raise InputError(f"{name} must be a number from 0 to {MAX_EXPONENT:g}, not {exponent!r}.")
    if not np.any(exponents):
        return np.ones((len(exponents), len(sets)))
    hazard = np.where(
        sets.is_stratum_start[:-1], 0.0, np.roll(sets.accumulate_steps(sets.compute_product_limit()[0]), 1)
    )
    return np.array([np.exp(-hazard) ** rho * (-np.expm1(-hazard)) ** gamma for rho, gamma in exponents])


def _compute_multinomial_covariance(set_weights: Vector, fractions: Matrix) -> Matrix:
    return np.diag(set_weights @ fractions) - (fractions.T * set_weights) @ fractions


def _compute_unit_scores(
    sets: RiskSets, factors: Vector, codes: Index, group_count: int, units: Index | None
) -> Matrix:
    """Return units by groups: Cox's score residuals for the group indicators at zero, with Efron's rule for ties.

    `factors` weight the risk sets. Without `units`, each row is one.
    """
    steps = HazardSteps(sets, efron=True)
    exposed, step_factors = steps.sum_exposed(sets.weight), factors[steps.set_indices]
    hazard = step_factors * steps.weight / exposed
    martingale_residuals = steps.average_at_event(step_factors) - steps.compute_exposure(hazard)
    scores = []
    for code in range(group_count):
        indicator = 1.0 * (codes == code)
        mean = steps.sum_exposed(sets.weight * indicator) / exposed
        residuals = indicator * martingale_residuals - steps.average_at_event(step_factors * mean)
        residuals = sets.weight * (residuals + steps.compute_exposure(mean * hazard))
        scores.append(residuals if units is None else np.bincount(units, residuals))
    return np.column_stack(scores)
