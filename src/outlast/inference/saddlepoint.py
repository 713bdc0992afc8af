"""The tail of a weighted sum of residuals, by a saddlepoint approximation.

The normal approximation fails there when both the residuals and the weights are skewed, as for a rare variant. The
residuals have either their own empirical distribution, or that of centred binomial or Poisson counts.
"""

import math

import numpy as np
from scipy.special import ndtr

from outlast.numerics.arrays import Matrix, Vector, compiled

_TILTS = np.sinh(np.linspace(-7.0, 7.0, 400))  # excludes zero
_MAX_EXPONENT = 300.0
_MAX_STEPS = 200
# At the end of a count's range, the tail is half the probability of that one value. This floor gives that.
_MIN_WALD_ROOT = math.sqrt(2 / math.pi)


def tabulate_cumulants(residuals: Vector) -> Matrix:
    """Return k / s^2, k' / s and k'', which vary slowly, for the cumulant generating function k at each tilt s."""
    table = np.empty((3, len(_TILTS)))
    for index, tilt in enumerate(_TILTS):
        shift = (tilt * residuals).max()
        mass = np.exp(tilt * residuals - shift)
        mean = mass @ residuals / mass.sum()
        variance = mass @ (residuals - mean) ** 2 / mass.sum()
        table[:, index] = (shift + np.log(mass.mean())) / tilt**2, mean / tilt, variance
    return table


def compute_saddlepoint_p(X: Matrix, score: Vector, cumulants: Matrix, counts: Matrix | float = 1.0) -> Vector:
    """Return twice the tail probability of x . residuals at `score`, for each unit-norm column x of `X`.

    `counts` has the number of rows for which each entry of `X` stands.
    """
    X, score = X * np.sign(score), np.abs(score)

    def sum_cumulant(order: int, tilt: Vector) -> Vector:
        return np.sum(counts * X**2 * np.interp(X * tilt, _TILTS, cumulants[order]), axis=0)

    tilt = np.full(len(score), 5.0)
    for factor in 10.0 ** (0.5 ** np.arange(14)):  # bisection on the logarithm
        tilt = np.where(tilt * sum_cumulant(1, tilt) < score, tilt * factor, tilt / factor)
    root = np.sqrt(np.maximum(2 * (tilt * score - tilt**2 * sum_cumulant(0, tilt)), 1e-12))
    ratio = np.maximum(tilt * np.sqrt(sum_cumulant(2, tilt)) / root, 0.1)  # it tends to zero at the score's maximum
    return np.minimum(2 * ndtr(-root - np.log(ratio) / root), 1.0)


@compiled
def compute_count_p(x: Vector, variance: Vector, probability: Vector, z: float) -> float:
    """Return the probability that x . (counts - their means), which has unit variance, is at least |z| in magnitude.

    The counts are independent and binomial, with the given `variance` and `probability`, or Poisson where that is 0.
    The two tails are added, since a rare variant's score has only one, and doubling it would halve the test's level.
    """
    upper = _compute_upper_tail(x, variance, probability, 1.0, abs(z))
    lower = _compute_upper_tail(x, variance, probability, -1.0, abs(z))
    return min(upper + lower, 1.0)


@compiled
def _compute_upper_tail(x: Vector, variance: Vector, probability: Vector, sign: float, z: float) -> float:
    """Apply Barndorff-Nielsen's formula to sign * x . counts. The tilt solves k' = z, by safeguarded Newton steps."""
    low, high, tilt = 0.0, np.inf, min(z, 1 / np.abs(x).max())
    for _ in range(_MAX_STEPS):
        value, slope, curvature = _evaluate_cumulants(x, variance, probability, sign, tilt)
        if abs(slope - z) < 1e-8 * z or tilt * z - value > 750:  # the second bounds the tail below the least float
            break
        low, high = (tilt, high) if slope < z else (low, tilt)
        # Near the root this is Newton's step. Above it, the logarithm suits a slope that grows exponentially.
        proposal = tilt - np.log(slope / z) * slope / curvature
        tilt = proposal if low < proposal < min(high, 4 * tilt) else min((low + high) / 2, 4 * tilt)
    root = np.sqrt(max(2 * (tilt * z - value), 1e-12))
    wald_root = max(tilt * np.sqrt(curvature), min(_MIN_WALD_ROOT, root))
    return math.erfc((root + np.log(wald_root / root) / root) / math.sqrt(2)) / 2


@compiled
def _evaluate_cumulants(
    x: Vector, variance: Vector, probability: Vector, sign: float, tilt: float
) -> tuple[float, float, float]:
    """Return the cumulant generating function k at `tilt`, k' and k''."""
    value, slope, curvature = 0.0, 0.0, 0.0
    for i in range(len(x)):
        exponent, p = sign * tilt * x[i], probability[i]
        growth = math.expm1(min(exponent, _MAX_EXPONENT))
        if p > 0:
            log_mean = math.log1p(p * growth) + max(exponent - _MAX_EXPONENT, 0.0)
            value += variance[i] * (log_mean / p - exponent) / (1 - p)
        else:
            value += variance[i] * (growth - exponent)
        slope += variance[i] * sign * x[i] * growth / (1 + p * growth)
        curvature += variance[i] * x[i] ** 2 * (1 + growth) / (1 + p * growth) ** 2
    return value, slope, curvature
