"""Unadjusted differences between groups in survival, cumulative incidence and restricted mean.

Each estimand is a sum of c_k dF_k over a group's event times, where dF_k = S(t_k-) g_k is the Aalen-Johansen step, g_k
the hazard of the cause and h_k that of any event. For a probability at t, c_k = 1 if t_k <= t. For the time lost up to
t, c_k = max(t - t_k, 0). The derivatives are a_k = c_k S(t_k-) in g_k, and -b_k in h_k, where
b_k = sum over j > k of c_j dF_j / (1 - h_k). Survival and the restricted mean are the complements for any cause.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from outlast.data.outcome import Outcome, as_outcome, get_cause_number
from outlast.data.risk_sets import RiskSets
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.noted_frame import attach_notes
from outlast.io.parsing import columns
from outlast.models.effect_table import MAX_LEVELS, Horizons, LevelEstimates, build_effect_table
from outlast.models.nonparametric.log_rank import read_groups, read_sampling_design
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import sum_by_group


def compare_groups(
    y: object,
    groups: ArrayLike,
    times: ArrayLike = (),
    rmst_horizon: float | None = None,
    *,
    level: float = 0.95,
    reference: object = None,
    cause: object = None,
    sample_weight: ArrayLike = None,
    cluster: ArrayLike = None,
    robust: bool | None = None,
) -> pd.DataFrame:
    """Compare groups' Kaplan-Meier or Aalen-Johansen curves, without adjustment for covariates.

    Parameters
    ----------
    y : Outcome
        Right-censored times, with or without delayed entry and competing risks.
    groups : array-like
        The group of each row.
    times : array-like, optional
        The times at which survival is compared.
    rmst_horizon : float, optional
        The upper limit of the restricted mean survival time (RMST).
    level : float, default=0.95
        The confidence level.
    reference : scalar, optional
        The group with which the others are compared. By default, the first.
    cause : scalar, optional
        With competing risks, the cause whose cumulative incidence is compared. By default, survival is event-free.
    sample_weight, cluster : array-like, optional
        Each row's weight, and a label that dependent rows share.
    robust : bool, optional
        Whether variances are the infinitesimal jackknife and weights are sampling weights. By default they are with
        clusters, weights that are not integers, or recurrent events.

    Returns
    -------
    DataFrame
        The columns are `estimand`, `level`, `time`, `estimate`, `se`, `ci_lower`, `ci_upper` and `p`. The estimands are
        "survival", "survival_difference", "risk_ratio", "rmst" and "rmst_difference". With `cause` they are
        "incidence", "incidence_difference", "risk_ratio", "time_lost" and "time_lost_difference".

    Examples
    --------
    >>> import outlast as ol
    >>> y = ol.Outcome([1, 3, 5, 7, 2, 6, 8, 9], [1, 1, 1, 0, 1, 0, 1, 0])
    >>> table = ol.compare_groups(y, list("aaaabbbb"), times=[5], rmst_horizon=6)
    >>> table["estimate"].round(2).tolist()
    [0.25, 0.75, 0.5, 0.33, 3.75, 5.0, 1.25]
    """
    outcome, horizons = as_outcome(y, competing=True), Horizons.from_arguments(times, rmst_horizon)
    name, codes, labels = read_groups(groups, len(outcome), MAX_LEVELS)
    weight, units, is_robust = read_sampling_design(outcome, sample_weight, cluster, robust)
    is_cause = _find_cause_rows(outcome, cause)
    order = order_levels(labels, reference, name)
    curves = []
    for code in order:
        rows = np.flatnonzero((codes == code) & (weight > 0))
        if not len(rows):
            raise InputError(f"Every row with {name} = {labels[code]} has a weight of zero.")
        curves.append(_GroupCurve.from_rows(outcome, rows, weight, is_cause, horizons))
        curves[-1].require_follow_up(outcome, horizons, f"{name} = {labels[code]}")
    values = np.column_stack([curve.values for curve in curves])
    if is_robust or cause is not None:
        covariance = _compute_jackknife_covariance(curves, units, is_robust)
    else:
        variances = np.column_stack([curve.compute_greenwood_variance() for curve in curves])
        covariance = variances[:, :, None] * np.eye(len(curves))
    if cause is None:
        totals = np.where(np.arange(len(values)) < len(horizons.times), 1.0, horizons.output_times)
        values = np.maximum(totals[:, None] - values, 0.0)
    estimates = LevelEstimates([labels[code] for code in order], values, covariance, cause is not None)
    notes = [f"Contrasts are with {name} = {labels[order[0]]}, and are not adjusted for covariates."]
    if outcome.causes and cause is None:
        notes.append("Survival is free of every cause. For the cumulative incidence of one, pass cause=.")
    return attach_notes(build_effect_table(horizons, estimates, level, "log"), notes, level)


@dataclass(frozen=True)
class _GroupCurve:
    """One group's estimands, with their derivatives a and b as risk sets by outputs. `rows` index the outcome."""

    rows: Index
    sets: RiskSets
    is_cause: Mask
    values: Vector
    cause_slopes: Matrix
    event_slopes: Matrix

    @classmethod
    def from_rows(cls, y: Outcome, rows: Index, weight: Vector, is_cause: Mask, horizons: Horizons) -> Self:
        sets, is_cause = RiskSets(y[rows], weight=weight[rows]), is_cause[rows]
        factors = 1.0 * (sets.times[:, None] <= horizons.times * (1 + y.tolerance))
        if horizons.rmst is not None:
            factors = np.column_stack([factors, np.maximum(horizons.rmst - sets.times, 0.0)])
        cause_slopes = factors * (sets.compute_mass_per_weight() * sets.weight_at_risk)[:, None]
        terms = cause_slopes * (sets.sum_events(sets.weight * is_cause) / sets.weight_at_risk)[:, None]
        later_terms = np.cumsum(terms[::-1], axis=0)[::-1] - terms
        surviving_share = np.maximum(1 - sets.event_weight / sets.weight_at_risk, 1e-12)
        return cls(rows, sets, is_cause, terms.sum(axis=0), cause_slopes, later_terms / surviving_share[:, None])

    def require_follow_up(self, y: Outcome, horizons: Horizons, group: str) -> None:
        """Raise InputError for a horizon at which the curve is unknown. One that has reached zero stays there."""
        last_time = float(y.time[self.rows].max())
        is_exhausted = (self.sets.event_weight >= (1 - 1e-12) * self.sets.weight_at_risk).any()
        if (excess := horizons.describe_excess(last_time)) and not is_exhausted:
            raise InputError(
                f"{excess} is past the follow-up of {group}, which ends at {last_time:g}; choose a time up to that."
            )

    def compute_greenwood_variance(self) -> Vector:
        """This applies where every event is of the cause."""
        hazard = self.sets.event_weight / self.sets.weight_at_risk
        return (hazard * (1 - hazard) / self.sets.weight_at_risk) @ (self.cause_slopes - self.event_slopes) ** 2

    def compute_influence(self) -> Matrix:
        """Return rows by outputs: the derivative of `values` in each row's weight."""
        sets = self.sets
        at_risk = sets.weight_at_risk[:, None]
        cause_jumps, event_jumps = self.cause_slopes / at_risk, self.event_slopes / at_risk
        cause_weight = sets.sum_events(sets.weight * self.is_cause)[:, None]
        drift = (event_jumps * sets.event_weight[:, None] - cause_jumps * cause_weight) / at_risk
        influence, exits = sets.sum_while_at_risk(drift), sets.last[sets.event] - 1
        influence[sets.event] += self.is_cause[sets.event, None] * cause_jumps[exits] - event_jumps[exits]
        return influence


def _compute_jackknife_covariance(curves: list[_GroupCurve], units: Index | None, is_robust: bool) -> np.ndarray:
    """Return outputs by groups by groups. A unit, which is a subject or a cluster, can have rows in several groups."""
    totals = []
    for curve in curves:
        scale = curve.sets.weight if is_robust else np.sqrt(curve.sets.weight)
        influence = scale[:, None] * curve.compute_influence()
        totals.append(influence if units is None else sum_by_group(influence, units[curve.rows], units.max() + 1))
    if units is None:
        return np.column_stack([np.sum(total**2, axis=0) for total in totals])[:, :, None] * np.eye(len(curves))
    return np.einsum("kit,mit->tkm", totals, totals)


def _find_cause_rows(y: Outcome, cause: object) -> Mask:
    if cause is None:
        return y.event
    if y.cause is None:
        raise InputError("cause= needs competing risks; build the outcome with Outcome.competing.")
    return np.asarray(y.cause == get_cause_number(y.causes, cause))


def order_levels(labels: list[str], reference: object, name: str) -> list[int]:
    """Return the codes of the levels, with that of `reference` first."""
    first = 0 if reference is None else columns.NameIndex(labels).find(columns.format_label(reference))
    if first is None:
        raise InputError(f"{name!r} has no level {reference!r}; its levels are {format_list(labels)}.")
    return [first, *(code for code in range(len(labels)) if code != first)]
