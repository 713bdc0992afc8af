"""Standard distributions of a variable z that increases with time, and the likelihood of an exact or censored z.

With z linear in log time they give the Weibull, log-normal, log-logistic and generalised gamma models. Each density is
log-concave, so the log-likelihood of an interval is concave in its two endpoints. `shape` is given for LOG_GAMMA, and
is None for the others, whose kernels are then compiled without it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, log_ndtr, logit, ndtri
lazy from scipy.optimize.elementwise import find_root

from outlast.families.log_gamma import evaluate_density, evaluate_hazard, evaluate_normal
from outlast.numerics.arrays import Matrix, Vector, compiled
from outlast.numerics.exponential import exp

EXTREME_VALUE, NORMAL, LOGISTIC, LOG_GAMMA = range(4)  # under EXTREME_VALUE, z is the log cumulative hazard
_MAX_Z = 300.0  # a finite z is clipped to this


class IntervalTerms(NamedTuple):
    """Each row's log-likelihood, its derivatives in the two endpoints, and minus its second derivatives."""

    log_likelihood: Vector
    lower_score: Vector
    upper_score: Vector
    lower_curvature: Vector
    cross_curvature: Vector
    upper_curvature: Vector


def compute_cumulative_hazard(distribution: int, z: Matrix, shape: float | None = None) -> Matrix:
    """Return -log P(Z > z)."""
    z = np.minimum(z, _MAX_Z)
    if shape is not None:
        hazards = np.zeros(z.size)
        _fill_cumulative_hazards(z.ravel(), shape, hazards)
        return hazards.reshape(z.shape)
    return np.exp(z) if distribution == EXTREME_VALUE else -(log_ndtr if distribution == NORMAL else log_expit)(-z)


def invert_cumulative_hazard(distribution: int, hazard: Vector, shape: float | None = None) -> Vector:
    """Return the z whose cumulative hazard is `hazard`."""
    if shape is not None:

        def compute_error(z: Vector, target: Vector) -> Vector:
            return np.log(compute_cumulative_hazard(distribution, z, shape) + 1e-300) - target

        highest = compute_cumulative_hazard(distribution, np.array([_MAX_Z]), shape)
        return find_root(compute_error, (-_MAX_Z, _MAX_Z), args=(np.log(np.clip(hazard, 1e-300, highest)),)).x
    if distribution == EXTREME_VALUE:
        return np.log(hazard)
    return (ndtri if distribution == NORMAL else logit)(-np.expm1(-hazard))


def compute_interval_terms(
    distribution: int, lower: Vector, upper: Vector, exact_count: int = 0, shape: float | None = None
) -> IntervalTerms:
    """Return the terms of lower < z <= upper, or of z = upper in the first `exact_count` rows.

    Either endpoint may be infinite. Where `lower` is not below `upper`, the log-likelihood is minus infinity or NaN.
    """
    terms = np.zeros((6, len(upper)))
    _fill_terms(distribution, lower, upper, exact_count, shape, terms)
    return IntervalTerms(*terms)


@compiled
def _fill_cumulative_hazards(z: Vector, shape: float, hazards: Vector) -> None:
    for i in range(len(z)):
        if not z[i] <= -_MAX_Z:
            hazards[i] = evaluate_hazard(z[i], shape, evaluate_density(z[i], shape)[0])[0]


@compiled
def _evaluate_distribution(distribution: int, z: float, shape: float | None) -> tuple[float, float, float, float]:
    """Return the cumulative hazard, the hazard, the slope of the log density, and minus its second derivative."""
    if shape is not None:
        log_density, slope, curvature = evaluate_density(z, shape)
        cumulative, hazard = evaluate_hazard(z, shape, log_density)
        return cumulative, hazard, slope, curvature
    if distribution == EXTREME_VALUE:
        hazard = exp(z)
        return hazard, hazard, 1 - hazard, hazard
    if distribution == LOGISTIC:
        cdf = 1 / (1 + np.exp(-z))
        return max(z, 0.0) + np.log1p(np.exp(-abs(z))), cdf, 1 - 2 * cdf, 2 * cdf * (1 - cdf)
    cumulative, hazard = evaluate_normal(z)
    return cumulative, hazard, -z, 1.0


@compiled
def _fill_terms(
    distribution: int, lower: Vector, upper: Vector, exact_count: int, shape: float | None, terms: Matrix
) -> None:
    log_likelihood, lower_score, upper_score = terms[0], terms[1], terms[2]
    lower_curvature, cross_curvature, upper_curvature = terms[3], terms[4], terms[5]
    for i in range(exact_count):
        z = min(upper[i], _MAX_Z)
        if shape is not None:
            log_likelihood[i], upper_score[i], upper_curvature[i] = evaluate_density(z, shape)
            continue
        if distribution == NORMAL:  # its log density needs no tail probability
            log_likelihood[i], upper_score[i], upper_curvature[i] = -(z * z + np.log(2 * np.pi)) / 2, -z, 1.0
            continue
        cumulative, hazard, upper_score[i], upper_curvature[i] = _evaluate_distribution(distribution, z, shape)
        log_likelihood[i] = (z if distribution == EXTREME_VALUE else np.log(hazard)) - cumulative
    for i in range(exact_count, len(upper)):
        cumulative = hazard = slope = 0.0
        if lower[i] > -_MAX_Z:
            cumulative, hazard, slope, _ = _evaluate_distribution(distribution, min(lower[i], _MAX_Z), shape)
        log_likelihood[i], lower_score[i] = -cumulative, -hazard
        if upper[i] < np.inf:
            end_cumulative, end_hazard, end_slope, _ = _evaluate_distribution(
                distribution, min(upper[i], _MAX_Z + 1), shape
            )
            probability = -np.expm1(cumulative - end_cumulative)  # of the interval, conditional on z > lower
            log_likelihood[i], lower_score[i] = np.log(probability) - cumulative, -hazard / probability
            upper_score[i] = end_hazard * (1 / probability - 1)
            cross_curvature[i] = lower_score[i] * upper_score[i]
            upper_curvature[i] = upper_score[i] * (upper_score[i] - end_slope)
        lower_curvature[i] = lower_score[i] * (lower_score[i] - slope)
