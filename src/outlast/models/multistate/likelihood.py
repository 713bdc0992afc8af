"""Cox's likelihood for a group of transitions.

It has a row for each member transition and each row at risk of it, and a stratum for each member and each of the
user's strata. A coefficient's column is zero in the members that do not have that coefficient.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Self

import numpy as np

from outlast.data.sample import Sample
from outlast.data.transitions import extract_transition, get_state_codes
from outlast.errors import InputError
from outlast.families import CoxPoint
from outlast.inference.baseline import Baseline
from outlast.inference.covariates import Covariates
from outlast.inference.dataset import Dataset
from outlast.inference.roughness import select_roughness
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.models.multistate.structure import TransitionGroup, TransitionStructure
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, RowSelection, Vector
from outlast.numerics.grouping import argsort_by_group, factorize_integers, is_sorted_by_group
from outlast.replica.cox import FollowUpCells, InflowCoxDistribution
from outlast.replica.equations import OutcomeDistribution

MIN_VARIANCE_RATIO = 1e-16  # of a column among the rows at risk, to that in all rows. Less is rounding error


@dataclass(frozen=True, kw_only=True)
class StackedCovariates(Covariates):
    """`indices` can repeat. Fitted column c applies in the members m with `is_active[m, c]`.

    A row's member is its stratum code divided by `stratum_count`.
    """

    is_active: Mask
    stratum_count: int

    def select_columns(self, mask: Mask) -> Self:
        return replace(super().select_columns(mask), is_active=self.is_active[:, mask])

    def replace_fitted_columns(self, X: Matrix) -> Self:
        return replace(super().replace_fitted_columns(X), is_active=np.ones(self.is_active.shape, dtype=bool))

    def build_matrix(self, sample: Sample) -> Matrix:
        stored = self.stored_columns
        positions = self.indices if stored is None else np.searchsorted(stored, self.indices)
        is_whole = np.array_equal(positions, np.arange(self.centred.shape[1]))
        X = self.centred if is_whole else self.centred.take(positions, axis=1)
        return X if self.is_active.all() else X * self.is_active[self.compute_row_members(sample)]

    def compute_row_members(self, sample: Sample) -> Index:
        assert sample.strata is not None
        return sample.strata // self.stratum_count


@dataclass
class TransitionLikelihood(CoxLikelihood):
    """Attributes:
    members: The indices of the group's transitions.
    member_labels: The label of each one's part.
    table_rows: The row of the dataset's sample that each row comes from.
        has_inflow: Whether rows enter late because they come from another state, and not by left truncation.
        follows_r: Whether, under Efron's method, the baseline's tied steps are those of R's multi-state `survfit`.
    """

    covariates: StackedCovariates
    members: Index = field(kw_only=True)
    member_labels: tuple[str, ...] = field(kw_only=True)
    table_rows: Index = field(kw_only=True)
    has_inflow: bool = False
    follows_r: bool = False

    @cached_property
    def distribution_factory(self) -> Callable[[float], OutcomeDistribution]:
        if not self.has_inflow:
            return super().distribution_factory
        return partial(InflowCoxDistribution, FollowUpCells.from_family(self.family))

    @property
    def row_members(self) -> Index:
        """Each row's position in `members`."""
        return self.covariates.compute_row_members(self.sample)

    def select_rows(self, rows: RowSelection) -> Self:
        return replace(super().select_rows(rows), table_rows=self.table_rows[rows])

    def _build_baseline(self, X: Matrix, point: CoxPoint) -> Baseline:
        """For d tied events of total risk D0, R's denominator here is S0 - (d - 1) D0 / (2 d^2)."""
        baseline = super()._build_baseline(X, point)
        if not (self.follows_r and self.efron):
            return baseline
        sets, (total_risk, event_risk) = self.family.sets, point.set_values[:2]
        denominators = total_risk - event_risk * (sets.event_counts - 1) / (2.0 * sets.event_counts**2)
        return replace(baseline, steps=sets.event_weight / denominators)

    def select_member(self, position: int) -> Self:
        """Return the likelihood of one transition, with the columns that apply to it."""
        selected = self.select_rows(self.row_members == position).select_columns(self.covariates.is_active[position])
        covariates, span = selected.covariates, slice(position, position + 1)
        assert selected.sample.strata is not None
        return replace(
            selected,
            sample=replace(selected.sample, strata=selected.sample.strata % covariates.stratum_count),
            covariates=replace(covariates, is_active=covariates.is_active[span]),
            label=self.member_labels[position],
            members=self.members[span],
            member_labels=self.member_labels[span],
        )


def build_transition_likelihoods(
    dataset: Dataset, structure: TransitionStructure, origins: Vector | None, efron: bool, follows_r: bool
) -> list[TransitionLikelihood]:
    """Return a likelihood for each group. With `origins`, each row's times are counted from its own."""
    stratum_count = max(len(dataset.roles.strata_levels), 1)
    sources, targets = structure.pairs
    likelihoods = []
    for group in structure.list_groups():
        sample, rows = _stack_sample(dataset.sample, structure, group.members, stratum_count, origins)
        names = [structure.names[member] for member in group.members]
        likelihood = TransitionLikelihood(
            sample,
            _stack_covariates(dataset.covariates, group, sample, rows, stratum_count),
            efron,
            f"transition {names[0]}" if len(names) == 1 else f"transitions {', '.join(names)}",
            members=group.members,
            member_labels=tuple(f"transition {name}" for name in names),
            table_rows=rows,
            has_inflow=origins is None and bool(np.isin(sources[group.members], targets).any()),
            follows_r=follows_r,
        )
        likelihoods.append(likelihood)
    return likelihoods


def _stack_sample(
    table: Sample, structure: TransitionStructure, members: Index, stratum_count: int, origins: Vector | None
) -> tuple[Sample, Index]:
    """Return the rows of a group's likelihood, sorted by stratum and time, and their indices in `table`."""
    y, (sources, targets) = table.outcome, structure.pairs
    from_state, to_state = get_state_codes(y)
    member_rows = [np.flatnonzero(from_state == sources[member]) for member in members]
    rows = np.concatenate(member_rows)
    positions = np.repeat(np.arange(len(members)), [len(indices) for indices in member_rows])
    strata = positions * stratum_count + (0 if table.strata is None else table.strata[rows])
    time = y.time[rows] if origins is None else (y.time - origins)[rows]
    if not is_sorted_by_group(time, strata):
        order = argsort_by_group(time, strata)
        rows, positions, strata, time = rows[order], positions[order], strata[order], time[order]
    entry = None if y.entry is None else (y.entry if origins is None else np.maximum(y.entry - origins, 0.0))[rows]
    # A subject's rows in different members have the same covariates, so the correction must take them as one unit.
    subjects = rows if y.subject is None else y.subject[rows]
    units, clusters = subjects, None if table.clusters is None else table.clusters[rows]
    if origins is not None and _has_repeated_stays(subjects * len(members) + positions, origins[rows]):
        # On a restarting clock these stays overlap, which one subject's rows must not.
        units = factorize_integers(subjects * len(rows) + np.unique(origins[rows], return_inverse=True)[1])[0]
        clusters = subjects if clusters is None and table.robust else clusters
    outcome = extract_transition(y[:0], sources[members[0]], targets[members[0]])[1].replace(
        time=time,
        entry=entry if entry is not None and entry.any() else None,
        event=to_state[rows] == targets[members][positions],
        subject=units,
    )
    weights, offset = (None if column is None else column[rows] for column in (table.weights, table.offset))
    return Sample(outcome, weights, strata, clusters, offset, robust=table.robust), rows


def _has_repeated_stays(codes: Index, origins: Vector) -> bool:
    """Return whether any two rows have the same code and different origins."""
    last_origins = np.zeros(codes.max() + 1)
    last_origins[codes] = origins
    return bool((last_origins[codes] != origins).any())


def _stack_covariates(
    table: Covariates, group: TransitionGroup, sample: Sample, rows: Index, stratum_count: int
) -> StackedCovariates:
    """Return the group's columns that vary among its rows, with their spread within its members."""
    is_usable = np.isin(group.columns, table.indices)
    positions = np.searchsorted(table.indices, group.columns[is_usable])
    stacked = StackedCovariates(
        centred=table.centred.take(rows, axis=0),
        indices=table.indices[positions],
        variance=table.variance[positions],
        max_deviation=table.max_deviation[positions],
        terms=table.terms[positions],
        stored_columns=table.stored_columns,
        roughness=select_roughness(table.roughness, positions),
        is_active=group.is_active[:, is_usable],
        stratum_count=stratum_count,
    )
    if stacked.roughness and len(group.members) > 1:
        name = stacked.roughness[0].name
        raise InputError(f"The penalised spline {name!r} cannot go with shared coefficients; use ns() in place of s().")
    if not len(positions):
        return stacked
    X, weights = stacked.build_matrix(sample), sample.row_weights
    ends = np.bincount(stacked.compute_row_members(sample)).cumsum().tolist()
    squares, max_deviation = np.zeros((2, len(positions)))
    for span in starmap(slice, pairwise([0, *ends])):
        centred, _, variance, deviation = linalg.centre_columns(X[span], np.arange(span.stop - span.start))
        if sample.weights is not None:
            centred -= np.average(centred, 0, weights[span])
            variance = np.average(centred**2, 0, weights[span])
        squares += variance * weights[span].sum()
        max_deviation = np.maximum(max_deviation, deviation)
    variance = squares / weights.sum()
    is_varying = variance > MIN_VARIANCE_RATIO * stacked.variance
    return replace(stacked, variance=variance, max_deviation=max_deviation).select_columns(is_varying)
