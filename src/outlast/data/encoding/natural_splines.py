"""Natural cubic splines, parametrised by their values at the knots."""

from functools import lru_cache

import numpy as np
lazy from scipy.interpolate import CubicSpline

from outlast.numerics.arrays import Matrix, Vector


def interpolate_knot_values(x: Vector, knots: Vector, values: Matrix) -> Matrix:
    """Evaluate at `x` the spline through each column of `values`. It is linear beyond the outer `knots`."""
    spline, clipped = CubicSpline(knots, values, bc_type="natural"), np.clip(x, knots[0], knots[-1])
    result, outside = spline(clipped), np.flatnonzero(clipped != x)
    result[outside] += (x - clipped)[outside, None] * spline(clipped[outside], 1)
    return result


@lru_cache(maxsize=256)
def decompose_roughness(knots: tuple[float, ...]) -> tuple[Matrix, Vector]:
    """Return the Demmler-Reinsch basis of the integrated squared second derivative. Never modify the cached arrays.

    Returns
    -------
    components : ndarray of shape (knot_count, knot_count - 2)
        The knot values of orthonormal splines, smoothest first. They are orthogonal to every straight line.
    roots : ndarray of shape (knot_count - 2,)
        The square root of each component's roughness, relative to that of the first.
    """
    widths = np.diff(knots) / (knots[-1] - knots[0])
    slope_changes = np.diff(np.diff(np.eye(len(knots)), axis=0) / widths[:, None], axis=0)
    off_diagonal = np.diag(widths[1:-1] / 6, 1)
    hat_products = np.diag((widths[:-1] + widths[1:]) / 3) + off_diagonal + off_diagonal.T
    _, roots, rows = np.linalg.svd(np.linalg.solve(np.linalg.cholesky(hat_products), slope_changes), False)
    # A model file holds only the knots, so the signs must not depend on the LAPACK build. No component is
    # orthogonal to this irregular vector.
    signs = np.sign(rows @ np.cos(np.arange(len(knots)) ** 2))
    return (rows * signs[:, None])[::-1].T, roots[::-1] / roots[-1]
