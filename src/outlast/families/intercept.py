"""Families with independent rows, whose only nuisance parameters are one or more intercepts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from outlast.families.base import MAX_ETA, Point, compute_effective_size, compute_profile_scores
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, RowSelection, Vector, compiled
from outlast.numerics.exponential import exp, log1p


@dataclass(slots=True)
class InterceptPoint(Point):
    """`intercepts` minimise the loss at `eta`."""

    intercepts: Vector


class InterceptFamily(ABC):
    """Implements `Family` by profiling out the intercepts. The defaults are for one intercept, added to `eta`."""

    is_collapsible = False  # whether coefficients keep their size when an independent covariate is left out
    intercept_sign = 1.0  # the change of the intercepts that is equivalent to adding 1 to `eta`

    def __init__(self, y: Vector, weight: Vector | None = None, offset: Vector | None = None) -> None:
        self.y = y
        self.weight = np.ones(len(y)) if weight is None else weight
        self.offset = offset

    @property
    def effective_size(self) -> float:
        return compute_effective_size(self.weight[self.informative_rows])

    @property
    def informative_rows(self) -> RowSelection:
        return slice(None)

    @abstractmethod
    def evaluate(self, eta: Vector) -> InterceptPoint: ...

    @abstractmethod
    def compute_row_losses(self, point: InterceptPoint, rows: RowSelection, eta: Vector) -> Vector: ...

    def compute_cross_derivatives(self, point: InterceptPoint) -> Matrix:
        """Return the mixed second derivatives of the loss in `eta` and the intercepts, as rows by intercepts."""
        return point.curvature[:, None]

    def compute_intercept_scores(self, point: InterceptPoint) -> Matrix:
        """Return each row's contribution to the score of the intercepts, as rows by intercepts."""
        return -point.gradient[:, None]

    def compute_intercept_covariance(self, point: InterceptPoint) -> Matrix:
        """Return the covariance of the intercepts, conditional on the coefficients."""
        return np.array([[1 / max(point.curvature.sum(), 1e-300)]])

    def compute_intercept_sensitivity(self, X: Matrix, point: InterceptPoint) -> Matrix:
        """Return minus the Jacobian of the profiled intercepts in the coefficients, as intercepts by columns."""
        return self.compute_intercept_covariance(point) @ self._compute_cross_information(X, point)

    def compute_information(self, X: Matrix, point: InterceptPoint, extra: Vector | None = None) -> Matrix:
        cross = self._compute_cross_information(X, point)
        absorbed = linalg.matmul(np.ascontiguousarray(cross.T), self.compute_intercept_covariance(point) @ cross)
        return linalg.compute_gram(X, point.curvature if extra is None else point.curvature + extra) - absorbed

    def compute_hessian_diagonal(self, point: InterceptPoint) -> Vector:
        cross = self.compute_cross_derivatives(point)
        absorbed = np.einsum("ij,ij->i", linalg.matmul(cross, self.compute_intercept_covariance(point)), cross)
        return np.clip(point.curvature - absorbed, 0, point.curvature)

    def centre_columns(self, X: Matrix, weights: Vector) -> Matrix:
        return X - linalg.rmatvec(X, self.compute_centring_weights(weights))

    def compute_centring_weights(self, weights: Vector) -> Vector:
        return weights / max(weights.sum(), 1e-300)

    def compute_score_residuals(self, X: Matrix, point: InterceptPoint) -> Matrix:
        scores, sensitivity = self.compute_intercept_scores(point), self.compute_intercept_sensitivity(X, point)
        return compute_profile_scores(X, point.gradient, scores, sensitivity)

    def add_offset(self, eta: Vector, rows: RowSelection = slice(None)) -> Vector:
        """Return `eta`, the predictor of `rows`, plus the offset of those rows."""
        return eta if self.offset is None else eta + self.offset[rows]

    def _compute_cross_information(self, X: Matrix, point: InterceptPoint) -> Matrix:
        return linalg.matmul(np.ascontiguousarray(self.compute_cross_derivatives(point).T), X)


class LinearFamily(InterceptFamily):
    """Half the squared error. The noise variance only scales the loss, so the caller estimates it."""

    is_collapsible = True

    def evaluate(self, eta: Vector) -> InterceptPoint:
        error = self.add_offset(eta) - self.y
        intercept = self._solve_intercept(error)
        error += intercept
        gradient = self.weight * error
        return InterceptPoint(eta, linalg.dot(gradient, error) / 2, gradient, self.weight, np.array([intercept]))

    def compute_row_losses(self, point: InterceptPoint, rows: RowSelection, eta: Vector) -> Vector:
        return self.weight[rows] * (self.add_offset(eta, rows) + point.intercepts[0] - self.y[rows]) ** 2 / 2

    def _solve_intercept(self, error: Vector) -> float:
        return -linalg.dot(self.weight, error) / self.weight.sum()


def can_be_overdispersed(family: object) -> bool:
    """Return whether `family` is one of counts, whose variance can exceed the model's without any change of mean."""
    return isinstance(family, InterceptFamily) and family.is_collapsible and not isinstance(family, LinearFamily)


class LogisticFamily(InterceptFamily):
    """The log odds of y = 1 are `eta` plus an intercept. `y` must contain both 0 and 1."""

    link = "logit"

    def __init__(self, y: Vector, weight: Vector | None = None, offset: Vector | None = None) -> None:
        super().__init__(np.asarray(y, dtype=float), weight, offset)
        self.class_proportions = np.bincount(self.y > 0, self.weight, 2) / self.weight.sum()

    @property
    def informative_rows(self) -> RowSelection:
        return self.y != self.class_proportions.argmax()

    def evaluate(self, eta: Vector) -> InterceptPoint:
        gradient, curvature = np.empty((2, len(eta)))
        start = float(np.log(self.class_proportions[1] / self.class_proportions[0]))
        loss, intercept = _evaluate_logistic(self.add_offset(eta), self.y, self.weight, start, gradient, curvature)
        return InterceptPoint(eta, loss, gradient, curvature, np.array([intercept]))

    def compute_row_losses(self, point: InterceptPoint, rows: RowSelection, eta: Vector) -> Vector:
        log_odds = self.add_offset(eta, rows) + point.intercepts[0]
        return self.weight[rows] * np.logaddexp(0.0, (1 - 2 * self.y[rows]) * log_odds)


@compiled
def _evaluate_logistic(
    eta: Vector, y: Vector, weight: Vector, intercept: float, gradient: Vector, curvature: Vector
) -> tuple[float, float]:
    """Fill `gradient` and `curvature`, and return the loss and the intercept, found by bracketed Newton steps."""
    odds = np.empty(len(y))
    for i in range(len(y)):
        odds[i] = exp(min(max(eta[i], -MAX_ETA), MAX_ETA))
    low, high = -MAX_ETA - 40, MAX_ETA + 40
    for _ in range(200):
        baseline_odds = np.exp(intercept)
        total_gradient = total_curvature = 0.0
        for i in range(len(y)):
            p0 = 1 / (1 + baseline_odds * odds[i])
            p1 = baseline_odds * odds[i] * p0
            gradient[i] = weight[i] * ((1 - y[i]) * p1 - y[i] * p0)  # p1 - y would round a small residual to zero
            curvature[i] = weight[i] * p1 * p0
            total_gradient += gradient[i]
            total_curvature += curvature[i]
        if abs(total_gradient) <= 1e-12 * total_curvature or high - low < 1e-12:
            break
        low, high = (low, intercept) if total_gradient > 0 else (intercept, high)
        intercept -= min(max(total_gradient / total_curvature, -5.0), 5.0)
        if not low < intercept < high:
            intercept = (low + high) / 2
    loss = 0.0
    for i in range(len(y)):
        loss += weight[i] * log1p(1 / (baseline_odds * odds[i]) if y[i] else baseline_odds * odds[i])
    return loss, intercept
