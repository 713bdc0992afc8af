"""The number of covariates per row above which the maximum-likelihood estimate does not exist.

The likelihood has no maximum when a predictor puts every row on the correct side of every cutpoint: between the
thresholds of its class or, for Cox, no lower at its event than any row at risk. By Gordon's theorem the noise in
zeta N covariates can cover a squared distance of zeta per row, so the critical zeta is the minimum of

    E distance^2(t y + z, [lower cutpoint, upper cutpoint])

over the cutpoints and the slope t on the true predictor y, where z is standard normal.
"""

import numpy as np
from scipy.special import ndtr
lazy from scipy.optimize import minimize

from outlast.numerics.arrays import Matrix, Vector


def minimize_squared_distance(y: Vector, lower: tuple[Matrix, Matrix], upper: tuple[Matrix, Matrix]) -> float:
    """Return the critical zeta.

    `lower` and `upper` describe the cells that are bounded on that side: their masses, as cells by `y`, and the
    matrix that maps the parameters to their cutpoints. The first parameter is a level; the others are non-negative
    increments.
    """
    mass, cutpoint_design = np.vstack([lower[0], upper[0]]), np.vstack([lower[1], upper[1]])
    sign = np.r_[-np.ones(len(lower[0])), np.ones(len(upper[0]))][:, None]

    def evaluate_distance(parameters: Vector) -> tuple[float, Vector]:
        violation = sign * (parameters[0] * y - (cutpoint_design @ parameters[1:])[:, None])
        cdf, density = ndtr(violation), np.exp(-(violation**2) / 2) / np.sqrt(2 * np.pi)
        mean = violation * cdf + density  # of max(violation + z, 0)
        slopes = 2 * mass * sign * mean
        gradient = np.r_[slopes.sum(axis=0) @ y, -slopes.sum(axis=1) @ cutpoint_design]
        return float(np.sum(mass * (violation * mean + cdf))), gradient

    bounds = [(None, None)] * 2 + [(0, None)] * (cutpoint_design.shape[1] - 1)
    result = minimize(evaluate_distance, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-7)
    return float(result.fun)
