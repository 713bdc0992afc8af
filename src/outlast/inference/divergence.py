"""How close a maximum-likelihood fit is to having no maximum, and the penalties that keep its estimates finite.

A well determined fit gets no penalty. Two kinds of fit do, each by a share that rises continuously from 0 to 1:

- A few coefficients diverge, as for a level without events. They alone get the penalty c/2 log(1 + coef^2 / s^2), where
  s is an effect of 2.5 across the covariate's range, or the standard error at zero if that is larger.
- The covariates together separate the outcomes, because there are many for each event. The whole predictor then gets
  a quadratic penalty, whose shrinkage the correction measures and removes.
"""

from dataclasses import dataclass, replace

import numpy as np

from outlast.families.penalties import PenalisedLoss
from outlast.inference.design import Design, require_factor
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.solvers import Minimum, evaluate_state, minimize_newton
from outlast.numerics.sparse_matrix import SparseMatrix
from outlast.replica.order_parameters import estimate_order_parameters

PROBE_DISTANCE = 3.0  # in standard errors. A quadratic loss increases by 4.5 there, that of one event by 2.05
PROBE_INCREASE_RANGE = (1.6, 0.8)  # at which a coefficient's share of the penalty is 0 and 1
LOG_PENALTY = 2 / 3  # c. A level without events is then estimated as if it had about a sixth of one
LEVERAGE_RANGE = (0.5, 0.75)
INVERSE_CURVATURE_RANGE = (4.0, 12.0)  # covariates per unit of total curvature
COVARIATES_PER_EVENT_RANGE = (0.1, 0.3)  # with fewer, separation is due to strong effects and not to dimension
MAX_DETERMINED_SE = 50.0  # on the linear predictor, across the span of a covariate
MIN_PENALTY_SCALE = 2.5  # likewise
MAX_REWEIGHTINGS = 50
MIN_DIVERGENT_EFFECT = 8.0  # on the linear predictor, across the range of a covariate


def interpolate_share(value: float, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end`, and a straight line between them. `end` may be below `start`."""
    return float(np.clip((value - start) / (end - start), 0.0, 1.0))


@dataclass(frozen=True)
class Divergence:
    """Each share is 0 for a well determined fit, and 1 for one without a maximum.

    Attributes:
        joint: How nearly the covariates together separate the outcomes.
        predictor_share: The share of the full penalty on the predictor that the fit gets.
        coefficient_shares: The share of the logarithmic penalty that each coefficient gets.
        spans: `compute_span` of each column that has such a share, and 0 for the others.
    """

    joint: float
    predictor_share: float
    coefficient_shares: Vector
    spans: Vector

    @property
    def is_penalised(self) -> bool:
        return self.predictor_share > 0 or bool(self.coefficient_shares.any())

    def compute_added_covariance(self, inverse_hessian: Matrix, event_weight: float) -> Matrix:
        """Return what a sandwich covariance misses: the rows behind a divergent coefficient have no residuals."""
        root = np.sqrt(self.coefficient_shares)
        return event_weight * inverse_hessian * np.outer(root, root)


def compute_span(column: Vector) -> float:
    """Return the range of `column`, capped at ten times its median nonzero distance from the median."""
    span = float(np.ptp(column))
    deviations = np.abs(column - np.quantile(column, 0.5, method="lower"))
    return min(span, 10 * float(np.median(deviations[deviations > 1e-9 * span]))) if span else 0.0


def _compute_spans(design: Design, columns: Index) -> Vector:
    """Return `compute_span` of some `columns`, or their `max_deviation` for a matrix on disk."""
    if isinstance(design.X, np.ndarray | SparseMatrix):
        return np.array([compute_span(design.X[:, column]) for column in columns])
    return design.max_deviation[columns]


def find_divergent_coefficients(coef: Matrix, covariance: Matrix, X: Matrix) -> Mask:
    """Mark the coefficients that are large and have almost no information, as on a path to infinity.

    `coef` is one vector for the columns of `X`, or a row of them for each linear predictor.
    """
    se = np.sqrt(np.abs(covariance.diagonal()[: coef.size])).reshape(coef.shape)
    is_divergent = se > 10 * np.abs(coef)
    if is_divergent.any():
        is_divergent &= np.abs(coef) * (X.max(axis=0) - X.min(axis=0)) > MIN_DIVERGENT_EFFECT
    for index in zip(*np.nonzero(is_divergent), strict=True):
        is_divergent[index] = abs(coef[index]) * compute_span(X[:, index[-1]]) > MIN_DIVERGENT_EFFECT
    return is_divergent


def _compute_mean_leverage(curvature: Vector, width: float) -> float:
    """Return the number of covariates per informative row: the mean leverage, weighted by leverage.

    It is p/N when the rows' `curvature` is constant, and tends to 1 as the information falls to p rows.
    """
    curvature = curvature / max(float(curvature.max()), 1e-300)
    curvature = curvature[curvature > 1e-30]
    if len(curvature) <= width:
        return 1.0
    return estimate_order_parameters(0.0, curvature, curvature, width / len(curvature)).leverage


def measure_divergence(design: Design, minimum: Minimum, infinite: Mask) -> Divergence:
    """Measure the maximum-likelihood fit `minimum`, in which the coefficients marked `infinite` diverge."""
    curvature = design.family.compute_hessian_diagonal(minimum.point)
    inverse_curvature = design.effective_width * design.event_weight / max(float(curvature.sum()), 1e-100)
    joint = max(
        interpolate_share(_compute_mean_leverage(curvature, design.effective_width), *LEVERAGE_RANGE),
        interpolate_share(inverse_curvature, *INVERSE_CURVATURE_RANGE),
    )
    predictor_share = joint * interpolate_share(design.covariates_per_event, *COVARIATES_PER_EVENT_RANGE)
    shares = np.maximum(infinite, joint)
    if joint < 1:
        shares = np.maximum(shares, _probe_coefficients(design, minimum, infinite))
    # In the transition between the two penalties, the one on the predictor alone keeps the fit finite.
    shares *= interpolate_share(predictor_share, 0.25, 0.0)
    spans = np.zeros(design.width)
    spans[shares > 0] = _compute_spans(design, np.flatnonzero(shares))
    return Divergence(joint, predictor_share, shares, spans)


def _probe_coefficients(design: Design, minimum: Minimum, infinite: Mask) -> Vector:
    """Return each coefficient's share, from the increase in loss when it moves away from zero and the others follow."""
    coef, inverse = minimum.coef, linalg.invert_cholesky(minimum.cholesky_factor)
    se = np.sqrt(inverse.diagonal() * design.event_weight)
    predictor_se = se * design.max_deviation
    shares = np.zeros(design.width)
    candidates = np.flatnonzero(~infinite & (predictor_se > 1) & (np.abs(coef) < 2 * PROBE_DISTANCE * se))
    if not len(candidates):
        return shares
    objective = design.build_objective()
    min_loss = evaluate_state(objective, coef).loss
    for j in candidates:
        step = inverse[j] * np.copysign(PROBE_DISTANCE * se[j] / inverse[j, j], coef[j])
        increase = (evaluate_state(objective, coef + step).loss - min_loss) / design.event_weight
        shares[j] = interpolate_share(increase, *PROBE_INCREASE_RANGE)
    # A coefficient can be undetermined and yet small, as an interaction is when one of its main effects diverges.
    imprecise = candidates[predictor_se[candidates] > MAX_DETERMINED_SE]
    shares[imprecise[se[imprecise] * _compute_spans(design, imprecise) > MAX_DETERMINED_SE]] = 1.0
    return shares


def compute_coefficient_ridge(
    design: Design, objective: PenalisedLoss, minimum: Minimum, divergence: Divergence
) -> Vector:
    """Return the ridge weights at which a ridge fit of `objective` equals its fit with the logarithmic penalty.

    `minimum` is the maximum-likelihood fit. Coefficients that diverge along one direction, as when the reference level
    has no events, share one penalty.
    """
    shares, joint = divergence.coefficient_shares, divergence.joint
    covariance = linalg.invert_cholesky(minimum.cholesky_factor)
    se = np.sqrt(covariance.diagonal())
    coupling = (1 - joint) * (covariance / np.outer(se, se)) ** 2 * shares + joint / design.width
    np.fill_diagonal(coupling, 1 - joint + joint / design.width)
    prior_precision = design.event_weight * (divergence.spans / MIN_PENALTY_SCALE) ** 2
    precision = np.minimum(design.null.information.diagonal(), prior_precision)
    coef = np.zeros(design.width)  # the penalty is not convex, and this finds the minimum nearest to zero
    ridge = np.full(design.width, np.inf)
    factor = None
    for _ in range(MAX_REWEIGHTINGS):
        previous = ridge
        ridge = LOG_PENALTY * shares * precision / (coupling @ (1 + precision * coef**2 / design.event_weight))
        if np.allclose(ridge, previous, rtol=1e-3, atol=0):
            break
        objective = replace(objective, ridge=ridge)
        state = evaluate_state(objective, coef)
        if factor is None:
            factor = require_factor(linalg.cholesky(objective.compute_hessian(state.point)))
        coef = minimize_newton(objective, state, factor).coef
    return ridge
