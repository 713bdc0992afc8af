"""The fit that both corrections start from: maximum likelihood, penalised only as far as it is near to diverging.

`divergence` describes the penalties. That on the predictor, epsilon sum(xi^2) / 2 with epsilon up to zeta / 2, gives a
fit that exists under any separation and does not depend on how the covariates are scaled or mixed.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from outlast.errors import ConvergenceError
from outlast.families.penalties import PenalisedLoss
from outlast.inference.design import COLLINEARITY_MESSAGE, Design, require_factor
from outlast.inference.divergence import Divergence, compute_coefficient_ridge, measure_divergence
from outlast.inference.estimates import compute_sandwich
from outlast.inference.leave_out import compute_leave_out_predictor
from outlast.inference.mle import MleFit, build_null_state, compute_influence
from outlast.inference.outliers import compute_outlier_weights
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.solvers import Minimum, evaluate_state, minimize_newton


@dataclass
class StabilisedFit:
    """`weight` is each row's share of the penalty on the predictor, and of the predictor's variance.

    `predictor_penalty` is the epsilon of that penalty. `divergence` is None if the data did not choose the penalties.
    """

    design: Design
    weight: Vector
    objective: PenalisedLoss
    minimum: Minimum
    predictor_penalty: float = 0.0
    divergence: Divergence | None = None

    @property
    def coef(self) -> Vector:
        return self.minimum.coef

    @property
    def is_penalised(self) -> bool:
        return self.objective.predictor_penalty is not None or self.objective.ridge is not None

    @property
    def fitted(self) -> Vector:
        return self.minimum.point.eta

    @cached_property
    def predictor_variance(self) -> float:
        return float(np.average(self.minimum.point.eta**2, weights=self.weight))

    @cached_property
    def inverse_hessian(self) -> Matrix:
        return linalg.invert_cholesky(self.minimum.cholesky_factor)

    @cached_property
    def left_out(self) -> Vector:
        return compute_leave_out_predictor(self.objective, self.minimum, self.design.groups, self.design.frequencies)

    @cached_property
    def _sandwich(self) -> tuple[Matrix, Vector]:
        return compute_sandwich(
            compute_influence(self.objective, self.minimum.point, self.inverse_hessian, self.design)
        )

    def compute_raw_covariance(self) -> tuple[Matrix, Vector]:
        """Return the covariance before any correction, and Satterthwaite's degrees of freedom for its diagonal."""
        design, covariance, df = self.design, self.inverse_hessian, np.full(self.design.width, np.inf)
        if design.robust:
            covariance, df = (array.copy() for array in self._sandwich)
            if self.objective.ridge is not None and self.divergence is not None:
                covariance += self.divergence.compute_added_covariance(self.inverse_hessian, design.event_weight)
        if design.smoothing is not None:
            covariance = covariance + design.smoothing.compute_added_covariance(self.inverse_hessian)
        return covariance, df


def fit_with_predictor_penalty(
    design: Design, pilot_coef: Vector | None = None, strength: float | None = None
) -> StabilisedFit:
    """Fit with a penalty of `strength` on the predictor, by default the maximum. `pilot_coef` identifies outliers."""
    weight, X = _centre_for_predictor(design, pilot_coef)
    strength = design.max_predictor_penalty if strength is None else strength
    objective = design.build_objective(X, strength * weight)
    return StabilisedFit(design, weight, objective, _minimize_from_null(design, objective), strength)


def stabilise_fit(design: Design, mle: MleFit) -> StabilisedFit:
    """Return the maximum-likelihood fit `mle` itself if it is well determined, and otherwise a penalised fit."""
    minimum, infinite = mle.minimum, mle.estimates.is_infinite
    divergence = measure_divergence(design, minimum, infinite)
    weight, X = _centre_for_predictor(design, minimum.coef * ~infinite if infinite.mean() < 0.5 else None)
    strength = divergence.predictor_share * design.max_predictor_penalty
    objective = design.build_objective(X, strength * weight if strength else None)
    if divergence.coefficient_shares.any():
        objective.ridge = compute_coefficient_ridge(design, objective, minimum, divergence)
    if divergence.is_penalised:
        minimum = _minimize_from_null(design, objective)
    elif X is not design.X:
        minimum = replace(minimum, point=evaluate_state(objective, minimum.coef).point)
    return StabilisedFit(design, weight, objective, minimum, strength, divergence)


def _centre_for_predictor(design: Design, pilot_coef: Vector | None) -> tuple[Vector, Matrix]:
    """Return each row's weight in sums of the squared predictor, and the design centred with those weights."""
    weight = design.family.weight if design.is_active is None else design.family.weight * design.is_active
    if pilot_coef is not None:
        outlier_weights = compute_outlier_weights(linalg.matvec(design.X, pilot_coef), design.is_active)
        weight = weight if outlier_weights is None else weight * outlier_weights
    return weight, design.X if weight is design.family.weight else design.family.centre_columns(design.X, weight)


def _minimize_from_null(design: Design, objective: PenalisedLoss) -> Minimum:
    added_curvature = 0.0 if objective.predictor_penalty is None else objective.predictor_penalty.sum()
    quadratic = objective.quadratic
    null_factor = design.null.factor if quadratic is None else linalg.cholesky(design.null.information + quadratic)
    factor = require_factor(null_factor) * (1 + added_curvature / design.null.curvature) ** 0.5
    minimum = minimize_newton(objective, build_null_state(design), factor)
    # Under the logarithmic penalty, a minimum can be flat enough for the solver to report it as divergent.
    if minimum.divergent_direction is not None and objective.ridge is None:
        raise ConvergenceError(COLLINEARITY_MESSAGE)
    return minimum
