"""Coefficients for prediction, which are smaller than those for estimation.

Unbiased coefficients include all their sampling error, so their predictions are too extreme. The left-out predictor
shows by how much.

The left-out slope is itself noisy. For a fit in p dimensions whose squared length is Q in standard errors, that slope
is 1 - p/Q, with a chi-square of its own of (Q - p)^2 / Q. By Stein's lemma, predictions scaled by it have a slope on
new subjects that averages 1 - 2/z^2, where z^2 = (Q - p)^2 / p. So they are shrunk by that factor too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from outlast.families import LinearFamily, Point
from outlast.families.intercept import can_be_overdispersed
from outlast.families.penalties import PenalisedLoss
from outlast.inference.clear_effects import MAX_CLEAR_P, compute_clear_effects
from outlast.inference.design import Design, require_factor
from outlast.inference.estimates import Estimates
from outlast.inference.outliers import clip_outliers
from outlast.inference.results import PredictorKind
from outlast.metrics.calibration_scores import fit_calibration_slope
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.solvers import evaluate_state, minimize_newton

SLOPE_RIDGE = 0.1  # a ridge that keeps the slope finite when a few patients happen to be ranked perfectly

MIN_SLOPE = 0.05  # keeps the ranking of a fit that is nearly flat
FIXED_SLOPE_RIDGE = 1e6  # per unit of weight; it holds a slope at 1
MIN_JOINT_SIGNAL = 4.0  # of z^2; pure noise exceeds it about one time in ten


@dataclass(frozen=True)
class Calibration:
    """One linear predictor, scaled for prediction.

    Attributes:
        coef: The coefficients to predict with.
        left_out_move: How each row's prediction would change without that row. None if that is negligible.
        slope: The factor applied to the fit; zero if the covariates together have no detectable signal. `coef` can
            then still hold a clear effect.
        rescaling: The factor that would calibrate the fit behind the summary, before its correction.
        joint_signal: The squared z statistic of the covariates together.
        gain: The left-out log-likelihood, less that of the null model.
        alpha: The penalty, if the fit had one.
        kind: The source of `coef`.
    """

    coef: Vector
    left_out_move: Vector | None
    slope: float
    rescaling: float
    joint_signal: float
    gain: float = np.nan
    alpha: float | None = None
    kind: PredictorKind = "fit"


class LeaveOutFit(Protocol):
    @property
    def coef(self) -> Vector: ...

    @property
    def fitted(self) -> Vector: ...

    @property
    def left_out(self) -> Vector: ...


class SlopePrior(NamedTuple):
    """A normal prior on a calibration slope."""

    mean: float
    sd: float


class FixedFit(NamedTuple):
    """A `LeaveOutFit` given by its values."""

    coef: Vector
    fitted: Vector
    left_out: Vector


def compute_left_out_scores(calibrations: Sequence[Calibration], X: Matrix) -> Matrix | None:
    """Return each row's predictors from a fit without it, as predictors by rows, if `calibrations` have them."""
    scores = [
        linalg.matvec(X, calibration.coef) + calibration.left_out_move
        for calibration in calibrations
        if calibration.left_out_move is not None
    ]
    return np.array(scores) if scores else None


def compute_joint_signal(gain: float, dimensions: float) -> float:
    """Return z^2 for a fit of `dimensions` coefficients, whose left-out log-likelihood exceeds the null's by `gain`."""
    return (gain + (2 * dimensions * gain + gain**2) ** 0.5) ** 2 / dimensions


def shrink_slope(slope: float, joint_signal: float) -> float:
    """Return the left-out `slope` less the effect of its own noise, or 0 if there is no detectable signal."""
    return slope * (1 - 2 / joint_signal) if joint_signal > MIN_JOINT_SIGNAL else 0.0


def calibrate_fit(
    design: Design,
    fit: LeaveOutFit,
    alpha: float | None = None,
    base: LeaveOutFit | None = None,
    slope_prior: SlopePrior | None = None,
) -> Calibration:
    """Scale `fit` by the slope of the outcome on its left-out predictor.

    Args:
        base: The fit of the unpenalised columns alone. Only the difference from it is scaled.
        slope_prior: For a fit that is already shrunk. Its coefficients are then never set to zero.
    """
    left_out = clip_outliers(fit.left_out, design.is_active)
    minimum = fit_calibration_slope(design.family, left_out, SLOPE_RIDGE * design.score_weight)
    assert minimum is not None  # the ridge gives it curvature
    gain = max(_compute_gain(design, minimum.point), 0.0) if minimum.coef[0] > 0 else 0.0
    joint_signal = compute_joint_signal(gain, min(design.effective_width, len(design.X)))
    slope = factor = shrink_slope(float(minimum.coef[0]), joint_signal)
    base = base or FixedFit(np.zeros(len(fit.coef)), *np.zeros((2, len(left_out))))
    if slope_prior is not None or base.coef.any():
        base_left_out = clip_outliers(base.left_out, design.is_active)
        factor, point = _fit_added_slope(design, left_out - base_left_out, base_left_out, slope_prior)
        gain = _compute_gain(design, point)
        slope = max(factor, MIN_SLOPE) if slope else 0.0
    move = (1 - factor) * (base.left_out - base.fitted) + factor * (fit.left_out - fit.fitted)
    return Calibration(base.coef + factor * (fit.coef - base.coef), move, slope, slope, joint_signal, gain, alpha)


def _fit_added_slope(
    design: Design, added: Vector, offset: Vector, slope_prior: SlopePrior | None
) -> tuple[float, Point]:
    """Return the shrunk slope on `added`, in a predictor that also has `offset`, and the family's point there."""
    family, dispersion = design.family, _estimate_dispersion(design, design.family.evaluate(offset + added))
    columns = family.centre_columns(np.column_stack([added, offset]), family.weight)
    mean, precision = (0.0, SLOPE_RIDGE) if slope_prior is None else (slope_prior.mean, slope_prior.sd**-2)
    centre = np.array([mean, 1.0])
    ridge = np.array([precision * dispersion, FIXED_SLOPE_RIDGE * family.weight.sum()])
    objective = PenalisedLoss(family, columns, ridge=ridge, ridge_centre=centre)
    start = evaluate_state(objective, centre)
    minimum = minimize_newton(objective, start, require_factor(linalg.cholesky(objective.compute_hessian(start.point))))
    if slope_prior is not None:
        slope = max(float(minimum.coef[0]), MIN_SLOPE)
    else:
        gain = max(start.loss - minimum.point.loss, 0.0) / dispersion if minimum.coef[0] > 0 else 0.0
        slope = shrink_slope(
            float(minimum.coef[0]), compute_joint_signal(gain, min(design.effective_width, len(added)))
        )
    return slope, family.evaluate(offset + slope * added)


def _compute_gain(design: Design, point: Point) -> float:
    """Return the log-likelihood at `point`, less that of the null model."""
    if isinstance(design.family, LinearFamily):  # with the residual variance profiled out
        return design.row_count / 2 * float(np.log(design.null_point.loss / max(point.loss, 1e-200)))
    return (design.null_point.loss - point.loss) / _estimate_dispersion(design, point)


def _estimate_dispersion(design: Design, point: Point) -> float:
    """Return the divisor of the loss at a left-out `point`. Counts can vary more than their model allows."""
    family = design.family
    if isinstance(family, LinearFamily):
        return max(2 * point.loss / design.row_count, 1e-24)
    if not can_be_overdispersed(family):
        return design.score_weight
    return design.score_weight * max(float(np.sum(point.gradient**2 / family.weight) / point.curvature.sum()), 1.0)


def add_clear_effects(
    calibration: Calibration, estimates: Estimates, information: Matrix, model_variances: Vector, terms: Index
) -> Calibration:
    """Restore a clear effect among `estimates` that uniform shrinkage removed.

    `information` is the model-based precision, and `model_variances` the diagonal of its inverse. The inverse of a
    sandwich would be too noisy.
    """
    if calibration.slope == 0 and not (estimates.p < MAX_CLEAR_P).any():
        return calibration
    precision = information / np.median(estimates.sampling_covariance.diagonal() / model_variances)
    effects = compute_clear_effects(estimates.coef - calibration.coef, precision, terms, calibration.joint_signal)
    return replace(calibration, coef=calibration.coef + effects)
