"""Parametric survival regression under any censoring, with the baseline's parameters `gamma` profiled out.

`parametric_baseline` defines the model. The loss is convex in (`eta`, `gamma`), except with delayed entry, a shape,
or a scale for each stratum.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from outlast.data.outcome import Outcome
from outlast.families.base import Point, compute_effective_size, compute_profile_scores
from outlast.families.distributions import compute_cumulative_hazard, compute_interval_terms
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.families.parametric_terms import GUARD_WEIGHT, Evaluation, ParametricTerms, find_exact_rows
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, RowSelection, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.sparse_matrix import SparseMatrix

MAX_GAMMA = 1e6  # beyond it, the times have no spread left
MAX_NEWTON_STEPS = 100
MAX_BACKTRACKS = 25
MAX_FINAL_DECREMENT = 1e-9  # per event. A smaller Newton step is applied by Taylor expansion, without an evaluation
MAX_START_GRADIENT = 10.0  # per event. From further out, Newton's method is slow on an exponential loss


@dataclass(slots=True)
class ParametricPoint(Point):
    """`gamma` minimises the loss at `eta`. `curvature` is the positive part of `signed_curvature`.

    Attributes:
        covariance: That of `gamma`, conditional on `eta`.
        cross: The mixed derivatives in `eta` and `gamma`, as a stratum's parameters by rows.
        evaluation: The last one, which is within a negligible step of `gamma`.
    """

    gamma: Vector
    covariance: Matrix
    signed_curvature: Vector
    cross: Matrix
    evaluation: Evaluation


class ParametricFamily:
    """Implements `Family`. Each evaluation starts from the previous one.

    Args:
        has_intercept: If False, the intercept of log time is zero, and `eta` must not be centred.
        event_weight: The weight that stands for one event.
        template: A family of the same study, whose constraints and starting point this one shares. If it has the same
            `y`, only the weights may differ.
    """

    def __init__(
        self,
        baseline: ParametricBaseline,
        y: Outcome,
        weight: Vector,
        strata: Index | None = None,
        offset: Vector | None = None,
        has_intercept: bool = True,
        event_weight: float = 1.0,
        template: Self | None = None,
    ) -> None:
        self.baseline = baseline
        self.y = y
        self.weight = weight
        self.strata = strata
        self.offset = offset
        self.has_intercept = has_intercept
        if template is not None and template.y is y:
            self.terms: ParametricTerms = template.terms.with_weights(weight)
        else:
            self.terms = ParametricTerms(baseline, y, weight, strata, offset, GUARD_WEIGHT * event_weight)
        self._total_event_weight = float(np.einsum("i,i->", weight, y.event))
        is_linear = baseline.distribution.shape is None and not baseline.has_stratum_scales
        self._is_convex = is_linear and (y.entry is None or not (y.entry > 0).any())
        self._free_directions: Matrix | None = template._free_directions if template else self._find_free_directions()
        self._last_point: ParametricPoint | None = template._last_point if template else None

    @property
    def effective_size(self) -> float:
        return compute_effective_size(self.weight[self.y.event])

    @property
    def informative_rows(self) -> Mask:
        return self.y.event

    @property
    def free_parameter_count(self) -> int:
        return self.baseline.parameter_count if self._free_directions is None else self._free_directions.shape[1]

    @cached_property
    def log_times(self) -> Vector:
        """Each row's u at the end of its follow-up, or 0 if it has none."""
        u = np.log(np.where(self.y.time > 0, self.y.time, np.exp(self.baseline.constants[0])))
        u -= self.baseline.constants[0]
        return u if self.offset is None or self.baseline.distribution.is_hazard_scale else u - self.offset

    def evaluate(self, eta: Vector) -> ParametricPoint:
        evaluation = self._evaluate_start(eta)
        if evaluation.loss == np.inf:
            zeros, cross = np.zeros(len(eta)), np.zeros((len(evaluation.basis), len(eta)))
            covariance = np.zeros(evaluation.hessian.shape)
            return ParametricPoint(eta, np.inf, zeros, zeros, evaluation.gamma, covariance, zeros, cross, evaluation)
        evaluation, covariance, step = self._minimize_loss(evaluation, eta)
        gradient, signed_curvature, cross = self.terms.compute_row_derivatives(evaluation)
        gradient += self._multiply_by_row(cross, step)
        loss = evaluation.loss + float(step @ evaluation.gradient) / 2
        # A curvature of exactly zero would mark a row as one on which the loss does not depend.
        curvature = np.maximum(signed_curvature, -1e-12 * signed_curvature)
        self._last_point = ParametricPoint(
            eta, loss, gradient, curvature, evaluation.gamma + step, covariance, signed_curvature, cross, evaluation
        )
        return self._last_point

    def extrapolate_gamma(self, point: ParametricPoint, eta: Vector) -> Vector:
        """Return `gamma` at `eta` to first order, which is exact for a shift that the levels absorb."""
        return point.gamma - point.covariance @ self._sum_by_parameter(point.cross, eta - point.eta)

    def compute_sensitivity(self, X: Matrix, point: ParametricPoint) -> Matrix:
        """Return minus the Jacobian of the profiled `gamma` in the coefficients."""
        return point.covariance @ self._sum_by_parameter(point.cross, X)

    def compute_information(self, X: Matrix, point: ParametricPoint, extra: Vector | None = None) -> Matrix:
        curvature = point.signed_curvature if extra is None else point.signed_curvature + extra
        cross = self._sum_by_parameter(point.cross, X)
        information = linalg.compute_gram(X, np.maximum(curvature, 0.0))
        information -= linalg.matmul(np.ascontiguousarray(cross.T), point.covariance @ cross)
        if (is_concave := curvature < 0).any():
            information -= linalg.compute_gram(X[is_concave], -curvature[is_concave])
        if self._is_convex or linalg.cholesky(information) is not None:
            return information
        return _compute_absolute_power(information, 1)

    def compute_hessian_diagonal(self, point: ParametricPoint) -> Vector:
        if self.strata is None:
            absorbed = np.einsum("ki,ki->i", linalg.matmul(point.covariance, point.cross), point.cross)
        else:
            indices = self.baseline.parameter_indices
            blocks = point.covariance[indices[:, :, None], indices[:, None, :]]
            absorbed = np.einsum("ki,ikm,mi->i", point.cross, blocks[self.strata], point.cross)
        return np.clip(point.curvature - absorbed, 0, point.curvature)

    def centre_columns(self, X: Matrix, weights: Vector) -> Matrix:
        weights = self.compute_centring_weights(weights)
        if not self.baseline.has_stratum_levels:
            return X - linalg.rmatvec(X, weights)
        if isinstance(X, SparseMatrix):
            return X.centre_within_groups(self._level_codes, self.baseline.stratum_count, weights)
        return X - sum_by_group(X, self._level_codes, self.baseline.stratum_count, weights)[self._level_codes]

    def compute_centring_weights(self, weights: Vector) -> Vector:
        if not self.has_intercept:
            return np.zeros(len(weights))
        if not self.baseline.has_stratum_levels:
            return weights / max(weights.sum(), 1e-300)
        return weights / np.maximum(np.bincount(self._level_codes, weights), 1e-300)[self._level_codes]

    def compute_gamma_scores(self, point: ParametricPoint) -> Matrix:
        """Return each row's contribution to the score of `gamma`, as rows by parameters."""
        scores, indices = np.zeros((len(self.y), len(point.gamma))), self.baseline.parameter_indices
        row_indices = indices if self.strata is None else indices[self.strata]
        scores[np.arange(len(scores))[:, None], row_indices] = self.terms.compute_row_scores(point.evaluation).T
        return scores

    def compute_score_residuals(self, X: Matrix, point: ParametricPoint) -> Matrix:
        scores, sensitivity = self.compute_gamma_scores(point), self.compute_sensitivity(X, point)
        return compute_profile_scores(X, point.gradient, scores, sensitivity)

    def compute_row_losses(self, point: ParametricPoint, rows: RowSelection, eta: Vector) -> Vector:
        return self.weight[rows] * self.compute_unweighted_losses(point.gamma, rows, eta)

    def compute_unweighted_losses(self, gamma: Vector, rows: RowSelection, eta: Vector) -> Vector:
        """Return the losses of `rows` at their predictors `eta`, without the log rate of an exact time."""
        y, baseline, standard = self.y, self.baseline, self.baseline.distribution.standard
        strata = None if self.strata is None else self.strata[rows]
        shape = baseline.get_standard_shape(gamma)
        if self.offset is not None:
            eta = eta + baseline.convert_offset(gamma, self.offset[rows])
        upper = baseline.compute_z(gamma, y.time[rows], eta, strata)
        losses = compute_cumulative_hazard(standard, upper, shape)
        is_exact = find_exact_rows(y)[rows]
        z = upper[is_exact]
        losses[is_exact] = -compute_interval_terms(standard, z, z, len(z), shape).log_likelihood
        if y.lower is not None:
            is_interval = y.event[rows] & ~is_exact
            lower = baseline.compute_z(gamma, y.lower[rows], eta, strata)[is_interval]
            losses[is_interval] = -compute_interval_terms(standard, lower, upper[is_interval], 0, shape).log_likelihood
        if y.entry is not None:
            losses -= baseline.compute_cumulative_hazard(gamma, y.entry[rows], eta, strata)
        return losses

    # The minimisation in gamma

    def _minimize_loss(self, evaluation: Evaluation, eta: Vector) -> tuple[Evaluation, Matrix, Vector]:
        """Return the last evaluation, the inverse Hessian there, and the step that remains."""
        for _ in range(MAX_NEWTON_STEPS):
            covariance = self._invert_hessian(evaluation.hessian)
            step = -(covariance @ evaluation.gradient)
            decrement = -float(step @ evaluation.gradient)
            if decrement <= MAX_FINAL_DECREMENT * self._total_event_weight:
                return evaluation, covariance, step
            if (improved := self._search_line(evaluation, eta, step, decrement)) is None:
                break
            evaluation = improved
        return evaluation, self._invert_hessian(evaluation.hessian), np.zeros(len(evaluation.gamma))

    def _search_line(self, start: Evaluation, eta: Vector, step: Vector, decrement: float) -> Evaluation | None:
        if (size := math.hypot(*start.gamma.tolist())) > MAX_GAMMA:
            return None
        length = min((5 + size) / math.hypot(*step.tolist()), 1.0)
        for _ in range(MAX_BACKTRACKS):
            trial = self.terms.evaluate(start.gamma + length * step, eta)
            if trial.loss <= start.loss - 1e-4 * length * decrement:
                return trial
            length /= 3
        return None

    def _invert_hessian(self, hessian: Matrix) -> Matrix:
        free = self._free_directions
        reduced = hessian if free is None else free.T @ hessian @ free
        factor = linalg.cholesky(reduced)
        inverse = _compute_absolute_power(reduced, -1) if factor is None else linalg.invert_cholesky(factor)
        return inverse if free is None else free @ inverse @ free.T

    def _evaluate_start(self, eta: Vector) -> Evaluation:
        evaluations = []
        for gamma in self._iterate_starts(eta):
            evaluations.append(evaluation := self.terms.evaluate(gamma, eta))
            max_gradient = MAX_START_GRADIENT * self._total_event_weight
            if evaluation.loss < np.inf and math.hypot(*evaluation.gradient.tolist()) <= max_gradient:
                return evaluation
        return min(evaluations, key=lambda evaluation: evaluation.loss)

    def _iterate_starts(self, eta: Vector) -> Iterator[Vector]:
        """Yield the last `gamma`, moved with `eta`, and then rough estimates from the moments of log time."""
        if (point := self._last_point) is not None and math.hypot(*point.gamma.tolist()) <= MAX_GAMMA:
            yield self.extrapolate_gamma(point, eta) if len(point.eta) == len(eta) else point.gamma
        baseline, u = self.baseline, self.log_times
        if baseline.has_fixed_slope:
            slopes = [1.0]
        elif not self.has_intercept:
            slopes = [2 / max(float(np.abs(u + baseline.constants[0]).max()), 1e-3)]
        else:
            deviations, spread = u - u.mean(), max(float(u.std()), 1e-3)
            slope = 1 / spread + max(-linalg.dot(deviations, eta) / (len(u) * spread**2), 0.0)
            slopes = [slope, min(slope / 10, 1.0)]
        for slope in slopes:
            gamma, indices = np.zeros(baseline.parameter_count), baseline.parameter_indices
            gamma[indices[:, 0]] = self._estimate_levels(slope, eta)
            if not baseline.has_fixed_slope:
                gamma[indices[:, 1]] = slope
            yield gamma

    def _estimate_levels(self, slope: float, eta: Vector) -> Vector | float:
        """Return the levels at which a Weibull model with this shape expects the observed number of events."""
        if not self.has_intercept:
            return slope * float(self.baseline.constants[0])
        z = slope * self.log_times + eta
        if self.offset is not None and self.baseline.distribution.is_hazard_scale:
            z += self.offset
        codes, count = self._level_codes, self.baseline.stratum_count if self.baseline.has_stratum_levels else 1
        observed = np.bincount(codes, self.weight * self.y.event, count)
        expected = np.bincount(codes, self.weight * np.exp(z - z.max()), count)
        return np.log(np.maximum(observed, 1e-6 * self._total_event_weight) / np.maximum(expected, 1e-200)) - z.max()

    def _find_free_directions(self) -> Matrix | None:
        """Return a basis of the directions in which `gamma` can move, or None if it has no constraint."""
        baseline, constraints = self.baseline, []
        size = baseline.parameter_count
        if not self.has_intercept:  # level = slope * constants[0]
            constraints.append(np.r_[1.0, -baseline.constants[0], np.zeros(size)][:size])
        if baseline.has_stratum_levels:
            return np.eye(size)[:, 1:]
        if self.strata is not None:  # the geometric mean of r over the events is 1
            event_weights = np.bincount(self.strata, self.weight * self.y.event, baseline.stratum_count)
            constraints.append(np.append(np.zeros(baseline.block_size), event_weights / self._total_event_weight))
        if not constraints:
            return None
        return np.linalg.qr(np.transpose(constraints), mode="complete")[0][:, len(constraints) :]

    # Products with matrices that have a row for each of a stratum's parameters, and a column for each row

    @cached_property
    def _level_codes(self) -> Index:
        if self.strata is not None and self.baseline.has_stratum_levels:
            return self.strata
        return np.zeros(len(self.y), np.intp)

    def _sum_by_parameter(self, matrix: Matrix, X: Matrix) -> Matrix:
        """Return `matrix @ X`, with a row for each entry of `gamma`. `X` can be a vector."""
        if self.strata is None:
            return linalg.matvec(matrix, X) if X.ndim == 1 else linalg.matmul(matrix, X)
        count, total = self.baseline.stratum_count, np.zeros((self.baseline.parameter_count, *X.shape[1:]))
        for indices, values in zip(self.baseline.parameter_indices.T, matrix, strict=True):
            if X.ndim == 1:
                np.add.at(total, indices, np.bincount(self.strata, values * X, count))
            else:
                np.add.at(total, indices, np.asarray(sum_by_group(X, self.strata, count, values)))
        return total

    def _multiply_by_row(self, matrix: Matrix, gamma: Vector) -> Vector:
        if self.strata is None:
            return linalg.rmatvec(matrix, gamma)
        return np.einsum("ki,ik->i", matrix, gamma[self.baseline.parameter_indices][self.strata])


def _compute_absolute_power(matrix: Matrix, power: int) -> Matrix:
    """Return a symmetric `matrix`, or its inverse, with the signs of its eigenvalues removed."""
    scales = np.sqrt(np.maximum(np.abs(matrix.diagonal()), 1e-100))
    scales = np.outer(scales, scales)
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix / scales))
    return (eigenvectors * np.maximum(np.abs(eigenvalues), 1e-14) ** power) @ eigenvectors.T * scales**power
