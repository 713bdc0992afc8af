"""The product integral against explicit matrix products."""

import numpy as np
import pytest
from scipy.linalg import expm

from outlast.numerics.product_integral import BATCH_SIZE, compute_product_integral

SOURCES, TARGETS = np.array([0, 0, 1, 1, 0]), np.array([1, 2, 0, 2, 1])


@pytest.mark.parametrize(("exponential", "log_risk_sd"), [(False, 0.3), (True, 0.3), (True, 4.0)])
def test_probabilities_and_mean_times_equal_matrix_products(exponential, log_risk_sd):
    rng = np.random.default_rng(0)
    increments = rng.random((12, 5)) * 0.1 * (rng.random((12, 5)) < 0.4)
    risks = rng.lognormal(0, log_risk_sd, (BATCH_SIZE + 3, 5))
    initial, durations = rng.dirichlet(np.ones(3), len(risks)), rng.random(12)
    path = [initial]
    for step in increments:
        generators = np.zeros((len(risks), 3, 3))
        for term, (source, target) in enumerate(zip(SOURCES, TARGETS, strict=True)):
            generators[:, source, target] += step[term] * risks[:, term]
            generators[:, source, source] -= step[term] * risks[:, term]
        path.append(np.einsum("ij,ijk->ik", path[-1], expm(generators) if exponential else np.eye(3) + generators))
    expected = np.stack(path, axis=1)
    counts = np.array([0, 3, 3, 12])
    arguments = increments, SOURCES, TARGETS, initial, counts
    actual = compute_product_integral(*arguments, risks=risks, exponential=exponential)
    np.testing.assert_allclose(actual, expected[:, counts], atol=1e-10)
    areas = compute_product_integral(*arguments, risks=risks, exponential=exponential, durations=durations)
    expected_areas = np.stack([np.einsum("its,t->is", expected[:, :count], durations[:count]) for count in counts], 1)
    np.testing.assert_allclose(areas, expected_areas, atol=1e-10)


def test_an_extreme_risk_keeps_the_small_hazard_that_follows_it():
    """The subject moves from state 0 to 1 at once, and then has a hazard of 0.3 of moving to 2."""
    arguments = np.array([[1.0, 0.3]]), np.array([0, 1]), np.array([1, 2]), np.eye(3)[:1], np.array([1])
    actual = compute_product_integral(*arguments, risks=np.array([[1e40, 1.0]]), exponential=True)
    np.testing.assert_allclose(actual[0, 0], [0, np.exp(-0.3), 1 - np.exp(-0.3)], atol=1e-12)
