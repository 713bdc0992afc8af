"""The maximum-likelihood fit of any family, with its model-based or sandwich covariance."""

from dataclasses import dataclass, replace

import numpy as np

from outlast.families import Family, Point
from outlast.families.base import MAX_ETA
from outlast.families.penalties import PenalisedLoss
from outlast.inference.design import Design, require_factor
from outlast.inference.divergence import find_divergent_coefficients
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.inference.skew import compute_loss_skew
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.numerics.implicit_matrix import multiply_lazily, subtract_scaled_rows
from outlast.numerics.solvers import Minimum, SolverState, evaluate_state, minimize_newton
from outlast.numerics.sparse_matrix import SparseMatrix

MAX_TYPICAL_SPREAD = 20.0  # the interquartile range of the linear predictor


@dataclass(frozen=True)
class MleFit:
    minimum: Minimum
    estimates: Estimates


def fit_mle(design: Design) -> MleFit:
    """Maximise the likelihood, which is penalised only for the roughness of any smooth terms."""
    objective, smoothing = design.build_objective(), design.smoothing
    if smoothing is None:
        minimum = minimize_newton(objective, build_null_state(design), require_factor(design.null.factor))
    else:
        minimum = minimize_newton(objective, evaluate_state(objective, smoothing.coef), smoothing.factor)
    inverse_hessian = covariance = linalg.invert_cholesky(minimum.cholesky_factor)
    infinite = find_infinite_coefficients(design, minimum, inverse_hessian, design.family, minimum.point.eta)
    if design.robust:
        covariance = linalg.compute_gram(compute_influence(objective, minimum.point, covariance, design))
    if smoothing is not None:
        covariance = covariance + smoothing.compute_added_covariance(inverse_hessian)
    return MleFit(minimum, build_wald_estimates(minimum.coef, covariance, infinite))


def find_infinite_coefficients(
    design: Design, minimum: Minimum, inverse_hessian: Matrix, row_family: Family, eta: Vector
) -> Mask:
    """Mark the coefficients that diverge. If every row's predictor diverges with them, mark all coefficients.

    `row_family` and `eta` are those of the table's rows, which a design that is streamed from disk does not have.
    """
    if _is_completely_separated(design, minimum, eta):
        magnitudes = np.abs(minimum.coef) * np.sqrt(design.variance)
        infinite = magnitudes > 0.02 * magnitudes.max()
    elif minimum.divergent_direction is not None:
        magnitudes = np.abs(minimum.divergent_direction) * design.max_deviation
        infinite = magnitudes > 0.001 * magnitudes.max()
    else:
        infinite = np.zeros(design.width, dtype=bool)
    if infinite.sum() > max(design.width / 2, 5) and (_has_extreme_spread(eta) or not _has_residuals(row_family, eta)):
        infinite[:] = True
    if isinstance(design.X, np.ndarray | SparseMatrix):  # a step can overshoot to where the gradient rounds to zero
        infinite |= find_divergent_coefficients(minimum.coef, inverse_hessian * design.weight_unit, design.X)
    return infinite


def _has_residuals(family: Family, eta: Vector) -> bool:
    residual_sum, null_sum = (np.abs(family.evaluate(values).gradient).sum() for values in (eta, np.zeros(len(eta))))
    return bool(residual_sum > 0.01 * null_sum)


def _has_extreme_spread(eta: Vector) -> bool:
    """Return whether the interquartile range of `eta` exceeds `MAX_TYPICAL_SPREAD`."""
    if linalg.dot(eta, eta) < MAX_TYPICAL_SPREAD**2 / 16 * len(eta):  # avoids computing quantiles
        return False
    return bool(np.subtract(*np.quantile(eta, [0.75, 0.25])) > MAX_TYPICAL_SPREAD)


def _is_completely_separated(design: Design, minimum: Minimum, eta: Vector) -> bool:
    """Return whether the solver stopped at an extreme predictor that is not a true maximum.

    A family bounds its predictor, so the solver can stop against those bounds as if it had converged. The loss is then
    about as low at half the predictor. Within the bounds, it is lower still further out.
    """
    if not _has_extreme_spread(eta):
        return False
    point, evaluate = minimum.point, design.family.evaluate
    if np.abs(eta).max() >= MAX_ETA and evaluate(point.eta / 2).loss < point.loss + design.weight_unit:
        return True
    return minimum.divergent_direction is None and evaluate(1.5 * point.eta).loss <= point.loss


def add_skew(design: Design, fit: MleFit) -> Estimates:
    """Return the estimates with skew. A study too large for the correction can have a covariate with five carriers."""
    inverse = linalg.invert_cholesky(fit.minimum.cholesky_factor)
    skew = compute_loss_skew(design, design.build_objective(), fit.minimum.coef, inverse)
    return replace(fit.estimates, skew=skew)


def build_null_state(design: Design) -> SolverState:
    """Return the solver state at zero coefficients, where every quadratic penalty is zero."""
    return SolverState(np.zeros(design.width), design.null.loss, design.null.gradient, None)


def compute_influence(objective: PenalisedLoss, point: Point, inverse_hessian: Matrix, design: Design) -> Matrix:
    """Return each group's first-order influence on the coefficients. Its Gram matrix is the sandwich covariance."""
    scores = objective.family.compute_score_residuals(objective.X, point)
    if objective.predictor_penalty is not None:
        scores = subtract_scaled_rows(scores, objective.compute_row_gradient(point) - point.gradient, objective.X)
    return multiply_lazily(design.sum_scores(scores), inverse_hessian)
