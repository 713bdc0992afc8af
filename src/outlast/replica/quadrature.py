"""Quadrature rules for normal variables, and the special function of losses with an exponential term."""

from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from outlast.numerics.arrays import Matrix, Vector

HERMITE_NODES, HERMITE_WEIGHTS = hermegauss(12)
HERMITE_WEIGHTS /= HERMITE_WEIGHTS.sum()


@cache
def get_normal_grid(node_count: int) -> tuple[Vector, Vector]:
    """Return evenly spaced nodes and their weights. Gauss-Hermite nodes are too sparse for a strong signal."""
    nodes = np.linspace(-6.0, 6.0, node_count)
    density = np.exp(-(nodes**2) / 2)
    return nodes, density / density.sum()


def compute_log_wright_omega(x: Matrix) -> Matrix:
    """Return log W(e^x), where W is Lambert's function, by Halley's method. SciPy's is several times slower."""
    small, large = np.exp(np.minimum(x, 1.5)), np.maximum(x, 1.5)
    log_omega = np.where(x < 1.5, x - small / (1 + small), np.log(large - np.log(large)))
    for _ in range(2):
        omega = np.exp(log_omega)
        error = omega + log_omega - x
        log_omega -= error / (omega + 1 - error * omega / (2 * omega + 2))
    return log_omega
