"""Cox's exact partial likelihood, which for matched sets is that of conditional logistic regression.

A risk set with d events contributes the probability of those d, among all subsets of d of its rows, where a subset's
odds are the product of its rows' exp(eta). The denominator is the elementary symmetric polynomial e_d. A backward pass
tabulates e_j over the last rows of a set, which gives the probability of selecting each row with j selections left. A
forward pass then gives the moments of the subset. A set with one event is as in `CoxFamily`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outlast.data.risk_sets.sets import RiskSets
from outlast.errors import InputError
from outlast.families.base import MAX_ETA
from outlast.families.cox import CoxFamily, CoxPoint
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, RowSelection, Vector, compiled

MAX_CELLS = 100_000_000  # rows at risk times events, summed over the sets with ties


@dataclass(slots=True, kw_only=True)
class ExactPoint(CoxPoint):
    """`breslow` is the point under Breslow's rule. `tied_variance` sums the variance of each row's event indicator."""

    breslow: CoxPoint
    tied_variance: Vector


class ExactCoxFamily(CoxFamily):
    """Weights must be equal within a risk set. The baseline hazard is Breslow's, as in R."""

    def __init__(self, sets: RiskSets, offset: Vector | None = None) -> None:
        super().__init__(sets, False, offset)
        self._is_tied = sets.event_counts > 1
        self._tied_weights = (sets.event_weight / sets.event_counts)[self._is_tied]

    def evaluate(self, eta: Vector) -> ExactPoint:
        breslow, sets = super().evaluate(eta), self.sets
        log_denominators, row_moments, _, _ = self._compute_moments(np.zeros((len(eta), 0)), eta)
        breslow_terms = (sets.event_counts * np.log(breslow.set_values[0]))[self._is_tied]
        loss = breslow.loss + linalg.dot(self._tied_weights, log_denominators - breslow_terms)
        untied = self._compute_expected_events(breslow, 1.0 * ~self._is_tied)
        expected, variance, curvature = self.weight * row_moments
        gradient = untied + expected - self.weight * sets.event
        return ExactPoint(
            eta, loss, gradient, untied + curvature, breslow.risk, breslow.set_values,
            breslow=breslow, tied_variance=variance,
        )  # fmt: skip

    def compute_information(self, X: Matrix, point: CoxPoint, extra: Vector | None = None) -> Matrix:
        assert isinstance(point, ExactPoint)
        _, row_moments, earlier_sums, set_means = self._compute_moments(X, point.eta)
        diagonal = self.weight * row_moments[0] + (0.0 if extra is None else extra)
        cross = linalg.matmul(X.T, self.weight[:, None] * earlier_sums)
        tied = linalg.compute_gram(X, diagonal) + cross + cross.T - linalg.compute_gram(set_means, self._tied_weights)
        return tied + self.compute_time_weighted_information(X, point.breslow, [1.0 * ~self._is_tied])[0]

    def compute_hessian_diagonal(self, point: CoxPoint) -> Vector:
        assert isinstance(point, ExactPoint)
        breslow, is_untied = point.breslow, 1.0 * ~self._is_tied
        absorbed = breslow.risk**2 * self.sets.sum_while_at_risk(is_untied * self._get_moments(breslow)[0])
        return np.maximum(self._compute_expected_events(breslow, is_untied) - absorbed, 0.0) + point.tied_variance

    def compute_row_losses(self, point: CoxPoint, rows: RowSelection, eta: Vector) -> Vector:
        """A binomial loss with the row's gradient and Hessian. It is exact for a row that is in one risk set."""
        observed = self.weight * self.sets.event
        expected = np.maximum(point.gradient + observed, 1e-300)
        probability = np.clip(1 - self.compute_hessian_diagonal(point) / expected, 1e-8, 1.0)[rows]
        change = np.clip(eta - point.eta[rows], -30, MAX_ETA)
        return expected[rows] / probability * np.log1p(probability * np.expm1(change)) - observed[rows] * change

    def sample_events(self, eta: Vector, rng: np.random.Generator) -> Mask:
        """Draw which rows have the events of each risk set. No row may be in two sets."""
        is_event = np.zeros(len(eta), dtype=bool)
        _sample_subsets(self._add_offset(eta), *self._all_members, rng.random(len(eta)), is_event)
        return is_event

    @cached_property
    def _tied_members(self) -> tuple[Index, Index, Index]:
        return self._list_members(self._is_tied)

    @cached_property
    def _all_members(self) -> tuple[Index, Index, Index]:
        return self._list_members(np.ones(len(self.sets), dtype=bool))

    def _list_members(self, is_listed: Mask) -> tuple[Index, Index, Index]:
        """Return the rows at risk in the listed sets, the start of each set among those, and its number of events."""
        sets, ranks = self.sets, np.r_[0, np.cumsum(is_listed)]
        event_counts = sets.event_counts[is_listed]
        if (cell_count := sets.sum_at_risk(np.ones(len(self.weight)))[is_listed] @ event_counts) > MAX_CELLS:
            raise InputError(
                f"ties='exact' is limited to {MAX_CELLS:,} pairs of a tied event and a row at risk, and these data "
                f"have {cell_count:,.0f}; use ties='efron'."
            )
        lengths = np.maximum(ranks[sets.last] - ranks[sets.first], 0) * (self.weight > 0)
        rows = np.repeat(np.arange(len(lengths)), lengths)
        set_indices = np.arange(len(rows)) + np.repeat(ranks[sets.first] - (np.cumsum(lengths) - lengths), lengths)
        starts = np.r_[0, np.cumsum(np.bincount(set_indices, minlength=len(event_counts)))]
        return rows[np.argsort(set_indices, kind="stable")], starts, event_counts

    def _add_offset(self, eta: Vector) -> Vector:
        return np.clip(eta if self.offset is None else eta + self.offset, -MAX_ETA, MAX_ETA)

    def _compute_moments(self, X: Matrix, eta: Vector) -> tuple[Vector, Matrix, Matrix, Matrix]:
        set_count = int(self._is_tied.sum())
        outputs = np.zeros(set_count), np.zeros((3, len(eta))), np.zeros(X.shape), np.zeros((set_count, X.shape[1]))
        _fill_subset_moments(np.ascontiguousarray(X), self._add_offset(eta), *self._tied_members, *outputs)
        return outputs


@compiled
def _tabulate_selection(eta: Vector, rows: Index, event_count: int) -> tuple[Matrix, float]:
    """Return the probability of selecting `rows[i]` when j selections are left, as i by j, and log(e_d)."""
    probabilities = np.zeros((len(rows), event_count + 1))
    log_totals = np.zeros(event_count + 1)  # e_j over the rows after i
    for i in range(len(rows) - 1, -1, -1):
        later_count = len(rows) - 1 - i
        for j in range(min(event_count, later_count + 1), 0, -1):
            selected = eta[rows[i]] + log_totals[j - 1]
            if j > later_count:
                log_totals[j] = selected
            else:
                log_totals[j] = max(selected, log_totals[j]) + np.log1p(np.exp(-abs(selected - log_totals[j])))
            probabilities[i, j] = np.exp(selected - log_totals[j])
    return probabilities, log_totals[event_count]


@compiled
def _fill_subset_moments(
    X: Matrix, eta: Vector, members: Index, starts: Index, event_counts: Index,
    log_denominators: Vector, row_moments: Matrix, earlier_sums: Matrix, set_means: Matrix,
) -> None:  # fmt: skip
    """With z_i a row's selection, add E z_i, var z_i and the curvature to `row_moments`.

    `earlier_sums` gets E z_i (sum of z_m x_m over m < i), and `set_means` gets E sum of z_i x_i.
    """
    for k in range(len(event_counts)):
        rows, count = members[starts[k] : starts[k + 1]], event_counts[k]
        probabilities, log_denominators[k] = _tabulate_selection(eta, rows, count)
        mass, sums = np.zeros(count + 1), np.zeros((count + 1, X.shape[1]))  # by the number of selections left
        mass[count] = 1.0
        for i in range(len(rows)):
            row, expected = rows[i], 0.0
            for j in range(1, count + 1):
                moved_mass = probabilities[i, j] * mass[j]
                expected += moved_mass
                mass[j] -= moved_mass
                mass[j - 1] += moved_mass
                for column in range(X.shape[1]):
                    moved_sum = probabilities[i, j] * sums[j, column]
                    earlier_sums[row, column] += moved_sum
                    sums[j, column] -= moved_sum
                    sums[j - 1, column] += moved_sum + moved_mass * X[row, column]
            variance = max(expected * (1 - expected), 0.0)
            row_moments[0, row] += expected
            row_moments[1, row] += variance
            row_moments[2, row] += variance * len(rows) / (len(rows) - 1)  # before the set's intercept is profiled out
        for column in range(X.shape[1]):
            set_means[k, column] = sums[0, column]


@compiled
def _sample_subsets(
    eta: Vector, members: Index, starts: Index, event_counts: Index, uniforms: Vector, is_event: Mask
) -> None:
    for k in range(len(event_counts)):
        rows, remaining = members[starts[k] : starts[k + 1]], event_counts[k]
        probabilities = _tabulate_selection(eta, rows, remaining)[0]
        for i in range(len(rows)):
            if uniforms[rows[i]] < probabilities[i, remaining]:
                is_event[rows[i]] = True
                remaining -= 1
