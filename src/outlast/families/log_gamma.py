"""The log-gamma distribution in Prentice's form, which is that of log time under the generalised gamma.

With the shape Q and k = 1 / Q^2, k exp(Q z) has a gamma distribution of shape k. Q = 1 is the extreme value
distribution, and the limit Q = 0 the normal. Everything here is smooth through Q = 0 to about 1e-12, since derivatives
in Q are taken by finite differences, and is computed in logarithms, so that the tails do not underflow.
"""

import math

import numpy as np

from outlast.numerics.arrays import compiled

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_MAX_EXPONENT = 300.0  # of Q z
_MAX_SERIES_EXPONENT = 0.1  # of |Q z|, for the power series in it
_MAX_ASYMPTOTIC_SHAPE = 0.05  # of |Q|, for the expansion of the tail about the normal one
_MAX_STIRLING_SHAPE = 0.2
_MAX_ITERATIONS = 1000


@compiled
def evaluate_normal(z: float) -> tuple[float, float]:
    """Return the cumulative hazard and the hazard of the standard normal distribution."""
    log_density = -z * z / 2 - _LOG_ROOT_TWO_PI
    if z > 30:  # the asymptotic series of the tail, since erfc is close to underflow
        cumulative = np.log(z / (1 - z**-2.0 + 3 * z**-4.0 - 15 * z**-6.0)) - log_density
    else:
        tail = math.erfc(abs(z) / np.sqrt(2.0)) / 2
        cumulative = -np.log(tail) if z > 0 else -np.log1p(-tail)
    return cumulative, np.exp(log_density + cumulative)


@compiled
def evaluate_density(z: float, shape: float) -> tuple[float, float, float]:
    """Return the log density, its slope, and minus its second derivative."""
    if shape * z > _MAX_EXPONENT:
        z = _MAX_EXPONENT / shape
    x, variance = shape * z, shape * shape
    if abs(shape) < _MAX_STIRLING_SHAPE:  # the error of Stirling's formula for log Gamma(k)
        square = variance * variance
        remainder = variance * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))
    else:
        k = 1 / variance
        remainder = math.lgamma(k) - (k - 0.5) * np.log(k) + k - _LOG_ROOT_TWO_PI
    ratio = _compute_exponential_remainder(x)
    return -z * z * ratio - remainder - _LOG_ROOT_TWO_PI, -z * (1 + x * ratio), np.exp(x)


@compiled
def evaluate_hazard(z: float, shape: float, log_density: float) -> tuple[float, float]:
    """Return the cumulative hazard and the hazard."""
    x = min(shape * z, _MAX_EXPONENT)
    if abs(shape) < _MAX_ASYMPTOTIC_SHAPE and abs(x) < _MAX_SERIES_EXPONENT:
        root = z * np.sqrt(2 * _compute_exponential_remainder(x))
        cumulative, hazard = evaluate_normal(root)
        cumulative -= np.log1p(hazard * shape * _sum_temme_series(shape * root, shape * shape))
        return cumulative, np.exp(log_density + cumulative)
    k = 1 / (shape * shape)
    y = k * np.exp(x)
    is_upper = y >= k + 1
    ratio = (_sum_upper_fraction(k, y) if is_upper else _sum_lower_series(k, y)) / abs(shape)  # tail over density
    if is_upper == (shape > 0):
        return -log_density - np.log(ratio), 1 / ratio
    cumulative = -np.log1p(-np.exp(log_density) * ratio)
    return cumulative, np.exp(log_density + cumulative)


@compiled
def _compute_exponential_remainder(x: float) -> float:
    """Return (exp(x) - 1 - x) / x^2."""
    if abs(x) >= _MAX_SERIES_EXPONENT:
        return (np.expm1(x) - x) / (x * x)
    total = 1.0
    for order in range(11, 2, -1):
        total = 1 + total * x / order
    return total / 2


@compiled
def _sum_temme_series(eta: float, variance: float) -> float:
    """Return c0 + c1 / k + c2 / k^2 of Temme's uniform expansion of the incomplete gamma function, for a small eta."""
    c0 = 1 / 2835 + eta * (-139 / 777600 + eta * (1 / 25515 - eta * 571 / 261273600))
    c0 = -1 / 3 + eta * (1 / 12 + eta * (-2 / 135 + eta * (1 / 864 + eta * c0)))
    c1 = -1 / 540 + eta * (-1 / 288 + eta * (1 / 378 + eta * (-77 / 77760 + eta / 4860)))
    c2 = 25 / 6048 + eta * (-139 / 51840 + eta / 1296)
    return c0 + variance * (c1 + variance * c2)


@compiled
def _sum_lower_series(k: float, y: float) -> float:
    """Return the lower incomplete gamma function over y^k exp(-y)."""
    total = term = 1 / k
    for order in range(1, _MAX_ITERATIONS):
        term *= y / (k + order)
        total += term
        if term < 1e-17 * total:
            break
    return total


@compiled
def _sum_upper_fraction(k: float, y: float) -> float:
    """Return the upper incomplete gamma function over y^k exp(-y), from Legendre's continued fraction."""
    denominator = y + 1 - k
    total = difference = ratio = 1 / denominator
    for order in range(1, _MAX_ITERATIONS):  # each convergent is the last plus `difference`
        denominator += 2
        product = order * (k - order) * ratio
        ratio = 1 / (denominator + product)
        difference *= -product * ratio
        total += difference
        if abs(difference) < 1e-17 * total:
            break
    return total
