"""The integral over a shared frailty Z, for a cluster with D `events` and the total cumulative `hazard` A.

Weighted event counts need not be integers.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import digamma, gammaln

from outlast.numerics.arrays import Index, Matrix, Vector, compiled

MAX_STIRLING_VARIANCE = 0.02  # up to which Stirling's series is exact to rounding error
NODES, WEIGHTS = hermegauss(31)
LOG_WEIGHTS = np.log(WEIGHTS / WEIGHTS.sum()) + NODES**2 / 2


class FrailtyIntegral(NamedTuple):
    """log E[Z^D exp(-Z A)], the posterior mean of Z, and the derivative of the former in the frailty's variance."""

    log_likelihood: Vector
    posterior_mean: Vector
    variance_gradient: Vector


def integrate_gamma(variance: float, events: Index | Vector, hazard: Vector) -> FrailtyIntegral:
    """Z has mean 1. The formulas also hold at a variance of zero."""
    if events.dtype.kind == "i":
        log_moment, moment_gradient = _compute_log_moments(variance, np.arange(events.max(initial=0) + 1.0))[:, events]
    else:
        log_moment, moment_gradient = _compute_log_moments(variance, 1.0 * events)
    x = variance * hazard
    logarithm, ratio, curvature = _expand_log1p(x)
    return FrailtyIntegral(
        log_moment - hazard * ratio - events * logarithm,
        (1 + variance * events) / (1 + x),
        moment_gradient - events * hazard / (1 + x) + hazard * curvature * hazard,
    )


def integrate_lognormal(variance: float, events: Index | Vector, hazard: Vector) -> FrailtyIntegral:
    """log Z has mean 0. The rule is Gauss-Hermite quadrature about each cluster's mode."""
    return FrailtyIntegral(*_run_quadrature(np.sqrt(variance), 1.0 * events, hazard, NODES, LOG_WEIGHTS))


def maximize_lognormal(variance: float, events: Index | Vector, hazard: Vector) -> FrailtyIntegral:
    """Put log Z at its mode in place of integrating, which gives the penalised partial likelihood."""
    sd = np.sqrt(variance)
    modes = _find_modes(sd, 1.0 * events, hazard)
    frailty = np.exp(sd * modes)
    return FrailtyIntegral(events * sd * modes - hazard * frailty - modes**2 / 2, frailty, np.zeros(len(modes)))


INTEGRATORS = frozendict(gamma=integrate_gamma, lognormal=integrate_lognormal)


def _expand_log1p(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Return log(1 + x), its ratio to x, and minus the derivative of that ratio."""
    logarithm, is_small = np.log1p(x), x < 1e-5
    divisor = np.where(is_small, 1.0, x)
    curvature = np.where(is_small, 0.5 - 2 * x / 3, (logarithm - x / (1 + x)) / divisor / divisor)
    return logarithm, np.where(is_small, 1 - x / 2, logarithm / divisor), curvature


def _compute_log_moments(variance: float, orders: Vector) -> Matrix:
    """Return log E[Z^order] for a gamma frailty, and its derivative in `variance`."""
    if variance > MAX_STIRLING_VARIANCE:
        shape = 1 / variance
        value = gammaln(shape + orders) - gammaln(shape) + orders * np.log(variance)
        return np.array([value, shape * (orders - shape * (digamma(shape + orders) - digamma(shape)))])
    growth = 1 + variance * orders
    logarithm, ratio, curvature = _expand_log1p(variance * orders)
    inverses = np.append(variance / growth, variance)  # of the two arguments of the gamma function
    series = inverses / 12 - inverses**3 / 360 + inverses**5 / 1260
    slopes = 1 / 12 - inverses**2 / 120 + inverses**4 / 252
    value = orders * (ratio - 1) + (orders - 0.5) * logarithm + series[:-1] - series[-1]
    gradient = orders * ((orders - 0.5) / growth - orders * curvature) + slopes[:-1] / growth**2 - slopes[-1]
    return np.array([value, gradient])


@compiled
def _find_modes(sd: float, events: Vector, hazard: Vector) -> Vector:
    """Return the modes of log Z / `sd`. Newton's method starts above each, and so does not overshoot."""
    modes = np.zeros(len(events))
    for c in range(len(events)):
        z = min(events[c] * sd, np.log(events[c] / hazard[c]) / sd) if events[c] > hazard[c] else 0.0
        for _ in range(1000):
            expected = hazard[c] * np.exp(sd * z)
            step = (sd * (events[c] - expected) - z) / (1 + sd**2 * expected)
            z += step
            if abs(step) < 1e-7:
                break
        modes[c] = z
    return modes


@compiled
def _run_quadrature(sd: float, events: Vector, hazard: Vector, nodes: Vector, log_weights: Vector) -> Matrix:
    integrals, modes = np.empty((3, len(events))), _find_modes(sd, events, hazard)
    for c in range(len(events)):
        expected = hazard[c] * np.exp(sd * modes[c])
        peak = events[c] * sd * modes[c] - expected - modes[c] ** 2 / 2
        width = (1 + sd**2 * expected) ** -0.5
        total = mean = gradient = 0.0
        for k in range(len(nodes)):
            z = modes[c] + width * nodes[k]
            frailty = np.exp(sd * z)
            expected = hazard[c] * frailty
            mass = np.exp(events[c] * sd * z - expected - z * z / 2 - peak + log_weights[k])
            total += mass
            mean += mass * frailty
            gradient += mass * ((events[c] - expected) ** 2 - expected) / 2  # by the heat equation
        integrals[0, c] = peak + np.log(total * width)
        integrals[1, c] = mean / total
        integrals[2, c] = gradient / total
    return integrals
