"""Cox's partial likelihood when each row's linear predictor is a spline in time.

`eta` has every row's predictor at every knot, flattened from rows by knots, and so has the gradient. A column's value
for row i at time t is z = x[i, source] * activity(t). The formulas are those of `families.cox`, with z for x.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.data.time_spline import TimeSpline
from outlast.families.base import MAX_ETA
from outlast.families.cox import CoxFamily, CoxPoint
from outlast.families.varying_risks import RowsBySet, VaryingRisks
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.curve_interpolation import CurveInterpolator
from outlast.numerics.grouping import sum_by_group

# A predictor so steep that a sweep would visit more pieces than both of these is an overshoot of the solver.
MAX_PIECES_PER_ROW = 300
MAX_TOTAL_PIECES = 10_000_000


class TimeSplineMatrix:
    """Maps the coefficients of the fitted columns `indices` to `eta`.

    Attributes:
        columns: The columns of the centred design that are used, once each.
        source: The index in `columns` of each fitted column.
        is_active: Knots by fitted columns, as 0 and 1.
    """

    def __init__(self, centred: Matrix, spline: TimeSpline, indices: Index) -> None:
        used, self.source = np.unique(spline.source[indices], return_inverse=True)
        self.columns = centred if len(used) == centred.shape[1] else centred.take(used, axis=1)
        self.is_active = 1.0 * spline.is_active[:, indices]
        self.shape = len(centred) * len(spline.knots), len(indices)

    def __len__(self) -> int:
        return self.shape[0]

    def matvec(self, coef: Vector) -> Vector:
        effects = sum_by_group(self.is_active.T * coef[:, None], self.source, self.columns.shape[1])
        return linalg.matmul(self.columns, effects).ravel()

    def rmatvec(self, values: Vector) -> Vector:
        products = linalg.matmul(self.columns.T, values.reshape(len(self.columns), -1))
        return np.sum(products[self.source] * self.is_active.T, axis=1)

    def build_rows(self, rows: Index | slice, basis: Matrix) -> Matrix:
        """Return the fitted columns of `rows`, each at the time with that row of `basis`."""
        return self.columns[rows].take(self.source, axis=1) * linalg.matmul(basis, self.is_active)


@dataclass(slots=True)
class TimeSplinePoint(CoxPoint):
    """`risk` has only the events, each at its own time. `expected` divides `curvature` among the knots."""

    expected: Matrix | None = None
    risks: VaryingRisks | None = None


class TimeSplineFamily(CoxFamily):
    """Gives maximum likelihood and its sandwich. `X` is always a `TimeSplineMatrix`.

    It has no Hessian in `eta`, so nothing that leaves out rows or penalises the predictor can use it.
    """

    def __init__(self, sets: RiskSets, spline: TimeSpline, efron: bool, offset: Vector | None) -> None:
        super().__init__(sets, efron, offset)
        self.basis = spline.compute_basis(sets.times)
        self._interpolator = interpolator = CurveInterpolator(sets.times, spline.knots, spline.compute_basis)
        self._orders = RowsBySet.from_indices(sets.first, sets), RowsBySet.from_indices(sets.last, sets)
        first, last = (interpolator.intervals.take(index, mode="clip") for index in (sets.first, sets.last - 1))
        self._intervals = first, np.where(sets.last > sets.first, last + 1, first)
        entering, leaving = (np.bincount(index, None, interpolator.interval_count + 1) for index in self._intervals)
        self._interval_row_counts = np.cumsum(entering - leaving)[:-1]
        self._interval_set_counts = np.bincount(interpolator.intervals, None, interpolator.interval_count)
        self._events = np.flatnonzero(sets.event)
        self._event_sets = sets.last[self._events] - 1
        self._event_basis = self.basis[self._event_sets]
        # Efron's method has a denominator for each event, from which a fraction of the tied events' risk is removed.
        counts = self._denominator_counts
        self._term_sets = np.repeat(np.arange(len(sets)), counts)
        ranks = np.arange(len(self._term_sets)) - (counts.cumsum() - counts)[self._term_sets]
        self._fractions = ranks / counts[self._term_sets]
        self._term_weights = (sets.event_weight / counts)[self._term_sets]

    def evaluate(self, eta: Vector) -> TimeSplinePoint:
        predictor, set_count = eta.reshape(len(self.weight), -1), len(self.sets)
        if self.offset is not None:
            predictor = predictor + self.offset[:, None]
        piece_counts = self._interpolator.count_pieces(predictor, *self._intervals)
        visits = np.minimum(piece_counts, self._interval_set_counts) @ self._interval_row_counts
        if visits > max(MAX_PIECES_PER_ROW * len(predictor), MAX_TOTAL_PIECES):
            return TimeSplinePoint(eta, np.inf, np.zeros(len(eta)), np.zeros(0), np.zeros(0), np.zeros((4, 0)))
        risks = VaryingRisks(predictor, self._interpolator.build_rule(piece_counts), self.sets, *self._orders)
        event_weights = self.weight[self._events]
        event_eta = np.clip(np.einsum("ik,ik->i", predictor[self._events], self._event_basis), -MAX_ETA, MAX_ETA)
        event_risks = event_weights * np.exp(event_eta)
        tied_risk = np.bincount(self._event_sets, event_risks, set_count)
        total_risk = np.maximum(risks.sum_at_risk(self.weight[:, None])[:, 0], tied_risk)
        denominators = total_risk[self._term_sets] - self._fractions * tied_risk[self._term_sets]
        loss = linalg.dot(self._term_weights, np.log(denominators)) - linalg.dot(event_weights, event_eta)
        terms = self._term_weights / denominators
        hazard, adjustment = (np.bincount(self._term_sets, values) for values in (terms, self._fractions * terms))
        set_values = np.array([total_risk, tied_risk, hazard, adjustment])
        point = TimeSplinePoint(eta, loss, eta, eta, event_risks, set_values, risks=risks)
        point.expected = self._sum_expected(point, self.basis)
        gradient = point.expected.copy()
        gradient[self._events] -= event_weights[:, None] * self._event_basis
        point.gradient, point.curvature = gradient.ravel(), np.einsum("ik->i", point.expected)
        return point

    def compute_information(self, X: Any, point: Any, extra: Vector | None = None) -> Matrix:
        assert extra is None
        knot_count, is_constant = len(X.is_active), X.is_active.all(axis=0)
        groups = [np.flatnonzero(~is_constant & (active > 0)) for active in X.is_active] + [np.flatnonzero(is_constant)]
        blocks = [X.columns.take(X.source[group], axis=1) for group in groups]
        left, right = np.triu_indices(knot_count)
        products = iter(self._sum_expected(point, self.basis[:, left] * self.basis[:, right]).T)
        information = np.empty((X.shape[1], X.shape[1]))
        for a, b in combinations_with_replacement(range(knot_count + 1), 2):
            weights = next(products) if b < knot_count else point.expected[:, a] if a < b else point.curvature
            block = linalg.matmul(blocks[b].T, blocks[a] * weights[:, None])
            information[np.ix_(groups[b], groups[a])], information[np.ix_(groups[a], groups[b])] = block, block.T
        means = self._compute_scaled_means(X, point)
        point.cached_means = X, means
        return information - linalg.compute_gram(means)

    def compute_score_residuals(self, X: Any, point: Any) -> Matrix:
        sums, (a, b, c) = self._sum_risk_sets(X, point), self._get_moments(point)[:, :, None]
        at_risk, tied = sums[: len(self.sets)], sums[self._tied_row] * (self._tied_row > 0)[:, None]
        residuals = self._sum_exposure(point, a * at_risk - b * tied, b * at_risk - c * tied)
        residuals -= X.build_rows(slice(None), point.gradient.reshape(len(self.weight), -1))
        means = self.compute_risk_set_means(X, point)[self._event_sets]
        residuals[self._events] -= self.weight[self._events, None] * means
        return residuals

    def build_event_rows(self, X: Any, events: Index) -> Matrix:
        """Return the fitted columns of the rows `events`, each at the time of its event."""
        return X.build_rows(events, self.basis[self.sets.last[events] - 1])

    def centre_columns(self, X: Any, weights: Vector) -> Any:
        return X

    def _sum_expected(self, point: TimeSplinePoint, factors: Matrix) -> Matrix:
        """Return each row's expected events, with those in each set multiplied by its row of `factors`."""
        return self._sum_exposure(point, point.hazard[:, None] * factors, point.tie_adjustment[:, None] * factors)

    def _sum_exposure(self, point: TimeSplinePoint, steps: Matrix, adjustments: Matrix) -> Matrix:
        """Return each row's sum of weighted risk * `steps`, less risk * `adjustments` at its own event."""
        assert point.risks is not None
        sums = point.risks.sum_while_at_risk(steps)
        sums *= self.weight[:, None]
        if self._tied_set_count:
            sums[self._events] -= point.risk[:, None] * adjustments[self._event_sets]
        return sums

    def _sum_risk_sets(self, X: Any, point: Any) -> Matrix:
        sums, basis = point.risks.sum_at_risk(X.columns * self.weight[:, None]), self.basis
        if self._tied_set_count:
            is_tied = self._tied_row > 0
            tied = sum_by_group(X.columns[self._events], self._event_sets, len(self.sets), point.risk)
            sums, basis = np.vstack([sums, tied[is_tied]]), np.vstack([basis, basis[is_tied]])
        return sums.take(X.source, axis=1) * linalg.matmul(basis, X.is_active)
