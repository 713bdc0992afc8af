"""Fine and Gray's partial likelihood for the subdistribution hazard of one cause.

It is Cox's, whose notation this follows, with the rows that had a competing event added to each S0 and S1.
"""

import numpy as np
lazy from scipy import sparse

from outlast.data.outcome import Outcome
from outlast.data.risk_sets.subdistribution import SubdistributionSets
from outlast.families.base import MAX_ETA
from outlast.families.cox import CoxFamily, CoxPoint, evaluate_partial_likelihood
from outlast.numerics.arrays import CompressedMatrix, Index, Mask, Matrix, Vector
from outlast.numerics.sparse_matrix import SparseMatrix


class FineGrayFamily(CoxFamily):
    """`SubdistributionSets` describes the arguments. The inherited time-weighted score tests do not apply."""

    sets: SubdistributionSets

    def __init__(
        self, y: Outcome, event: Mask, weight: Vector | None = None, efron: bool = False, offset: Vector | None = None,
        *, strata: Index | None = None, periods: Index | None = None, pools_strata: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(SubdistributionSets(y, event, weight, strata, periods, pools_strata), efron, offset)
        sets, set_indices = self.sets, np.arange(len(self.sets))
        self._padded_layout = (
            np.concatenate((sets.event, np.zeros(len(sets), dtype=bool))),
            np.concatenate((sets.first, set_indices)),
            np.concatenate((sets.last, set_indices + 1)),
            sets.is_stratum_start,
            sets.event_weight,
            self._denominator_counts,
        )

    def evaluate(self, eta: Vector) -> CoxPoint:
        """Cox's kernel gets one more row in each set alone, whose weight is the risk of the competing rows."""
        sets, rows = self.sets, self.sets.competing_rows
        predictor = np.zeros(len(eta) + len(sets))
        predictor[: len(eta)] = eta if self.offset is None else eta + self.offset
        competing_risk = self.weight[rows] * np.exp(np.minimum(predictor[rows], MAX_ETA))
        weight = np.concatenate((self.weight, sets.sum_competing(competing_risk)))
        row_values, set_values = np.empty((3, len(weight))), np.empty((5, len(sets)))
        loss = evaluate_partial_likelihood(predictor, weight, *self._padded_layout, row_values, set_values)
        later_expected = competing_risk * sets.sum_after_competing(set_values[2])
        gradient, expected, risk = row_values[:, : len(eta)]
        gradient[rows] += later_expected
        expected[rows] += later_expected
        return CoxPoint(eta, loss, gradient, expected, risk, set_values)

    def compute_hessian_diagonal(self, point: CoxPoint) -> Vector:
        diagonal, rows = super().compute_hessian_diagonal(point), self.sets.competing_rows
        absorbed = self.sets.sum_after_competing(self._get_moments(point)[0], squared=True)
        diagonal[rows] = np.maximum(diagonal[rows] - point.risk[rows] ** 2 * absorbed, 0.0)
        return diagonal

    def compute_score_residuals(self, X: Matrix, point: CoxPoint) -> Matrix:
        """Return each row's contribution to the score, including its influence through the estimated weights."""
        sets, rows = self.sets, self.sets.competing_rows
        residuals = super().compute_score_residuals(X, point)
        if not len(rows) or isinstance(X, SparseMatrix):
            return residuals
        a, b, _ = self._get_moments(point)[:, :, None]
        sums, hazard, risk = self._sum_risk_sets(X, point), point.hazard[:, None], point.risk[rows, None]
        hazard_means = a * sums[: len(sets)] - b * sums[self._tied_row]
        expected_means = risk * sets.sum_after_competing(hazard_means)
        residuals[rows] += expected_means
        # The derivatives of the score in log w(T) of each competing row, and in log w(t) of each set.
        row_slopes = risk * sets.sum_after_competing(hazard) * X[rows] - expected_means
        set_slopes = sets.sum_competing(risk) * hazard_means - sets.sum_competing(risk * X[rows]) * hazard
        slopes = np.concatenate((row_slopes, set_slopes))
        return residuals + sets.observation.compute_influence(np.append(rows, sets.event_rows), slopes)

    def _apply_transposed_residuals(self, values: Matrix, point: CoxPoint) -> Matrix:
        """The inherited map covers `expected_means`, through the sums over risk sets. This adds the slopes' part."""
        sets, rows = self.sets, self.sets.competing_rows
        result = super()._apply_transposed_residuals(values, point)
        if not len(rows):
            return result
        slopes = sets.observation.apply_transposed_influence(np.append(rows, sets.event_rows), values)
        row_slopes, set_slopes = slopes[: len(rows)], slopes[len(rows) :]
        hazard, risk = point.hazard[:, None], point.risk[rows, None]
        later_slopes = sets.sum_after_competing(hazard * set_slopes)
        result[rows] += risk * (sets.sum_after_competing(hazard) * row_slopes - later_slopes)
        sums = np.zeros((len(sets) + self._tied_set_count, values.shape[1]))
        sums[: len(sets)] = sets.sum_competing(risk) * set_slopes - sets.sum_competing(risk * row_slopes)
        return result + self._spread_sums(self._weight_sums(sums, point), point)

    def _build_scatter(self, point: CoxPoint) -> CompressedMatrix:
        return sparse.vstack([super()._build_scatter(point), self.sets.build_competing_scatter(point.risk)], "csc")

    def _accumulate(self, increments: Matrix) -> Matrix:
        sums = super()._accumulate(increments[: -len(self.sets)])
        sums[: len(self.sets)] += self.sets.accumulate_competing(increments[-len(self.sets) :])
        return sums

    def _accumulate_transposed(self, sums: Matrix) -> Matrix:
        competing = self.sets.accumulate_competing(sums[: len(self.sets)], is_transposed=True)
        return np.concatenate((super()._accumulate_transposed(sums), competing))

    def _sum_dense_risk_sets(self, X: Matrix, point: CoxPoint) -> Matrix:
        sums = super()._sum_dense_risk_sets(X, point)
        rows = self.sets.competing_rows
        sums[: len(self.sets)] += self.sets.sum_competing(point.risk[rows, None] * X[rows])
        return sums
