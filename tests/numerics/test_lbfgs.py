"""L-BFGS against SciPy's, on losses that are not convex and on bounded ones."""

from itertools import islice

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der
from support import assert_close

from outlast.numerics.solvers.lbfgs import iterate_lbfgs


def build_quadratic(seed, size=8):
    rng = np.random.default_rng(seed)
    root, slope = rng.standard_normal((2 * size, size)), 10 * rng.standard_normal(size)
    hessian = root.T @ root
    return hessian, lambda point: (point @ hessian @ point / 2 - slope @ point, hessian @ point - slope)


def test_it_follows_a_curved_valley():
    points = iterate_lbfgs(lambda point: (rosen(point), rosen_der(point)), np.array([-1.2, 1.0]), np.copy, 1e-16)
    assert_close(list(islice(points, 200))[-1], [1.0, 1.0])


def test_the_exact_inverse_hessian_takes_one_step():
    hessian, objective = build_quadratic(0)
    points = list(iterate_lbfgs(objective, np.zeros(8), lambda gradient: np.linalg.solve(hessian, gradient), 1e-16))
    assert len(points) == 2


@pytest.mark.parametrize("seed", range(20))
def test_a_bounded_minimum_equals_scipys(seed):
    objective = build_quadratic(seed)[1]
    limits = np.full((2, 8), np.inf) * [[-1], [1]]
    limits[:, 0] = 0.0, 0.5
    options = {"ftol": 0.0, "gtol": 1e-10}
    expected = minimize(objective, np.zeros(8), jac=True, method="L-BFGS-B", bounds=limits.T, options=options).x
    points = np.array(list(islice(iterate_lbfgs(objective, np.zeros(8), np.copy, 1e-16, limits=limits), 500)))
    assert ((points >= limits[0]) & (points <= limits[1])).all()
    np.testing.assert_allclose(points[-1], expected, atol=1e-6)
