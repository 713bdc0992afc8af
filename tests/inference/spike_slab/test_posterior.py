"""The sampler and the two Gaussian models, against enumeration and closed forms."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from outlast.families import LinearFamily
from outlast.inference.design import Design
from outlast.inference.spike_slab.dual import DualModel
from outlast.inference.spike_slab.posterior import compute_cavities
from outlast.inference.spike_slab.primal import PrimalModel
from outlast.inference.spike_slab.sampling import sample_effects
from tests.support import assert_close

NO_CANDIDATES = np.zeros(0, np.intp)


@pytest.mark.parametrize("seed", range(3))
def test_sampler_matches_enumeration_with_duplicate_columns(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((30, 4))
    X[:, 1], X[:, 2] = X[:, 0], X[:, 0] + 0.5 * X[:, 2]
    y = 0.8 * X[:, 0] + rng.standard_normal(30)
    variances, log_odds = np.array([0.0, 0.1, 1.0]), np.log([1.0, 0.1, 0.05])
    states = np.array(list(product(range(3), repeat=4)))
    covariances = [X * variances[state] @ X.T + np.eye(30) for state in states]
    weights = np.exp(log_odds[states].sum(axis=1)) * [multivariate_normal.pdf(y, cov=cov) for cov in covariances]
    weights /= weights.sum()
    gains = [variances[state, None] * np.linalg.solve(cov, X).T for state, cov in zip(states, covariances, strict=True)]
    means = np.array([gain @ y for gain in gains])
    conditional = [(np.eye(4) - gain @ X) * variances[state] for gain, state in zip(gains, states, strict=True)]
    covariance = np.average(conditional, 0, weights) + np.cov(means.T, aweights=weights, ddof=0)

    samples = sample_effects(X.T @ X, X.T @ y, variances, np.tile(log_odds, (4, 1)), np.zeros(4, np.intp), 20_000)
    np.testing.assert_allclose(samples.swaps.sum(axis=0), weights @ (states > 0), atol=0.015)
    np.testing.assert_allclose(1 - samples.memberships[:, 0], weights @ (states > 0), atol=0.015)
    np.testing.assert_allclose(samples.mean, weights @ means, atol=0.015)
    np.testing.assert_allclose(samples.covariance, covariance, atol=0.015)


def build_linear_design(row_count=40, width=25):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, width)) + rng.standard_normal((row_count, 1))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    family = LinearFamily(0.5 * X[:, 0] + rng.standard_normal(row_count))
    return Design(family, X, np.ones(width), np.abs(X).max(axis=0), None, False, row_count, row_count)


def build_model(name, design):
    """Both have a residual variance of 1/2."""
    unpenalised = np.zeros(design.width, dtype=bool)
    if name == "primal":
        return PrimalModel(design, unpenalised, 0.5, np.zeros(design.width), design.null_point)
    return DualModel(design, unpenalised, np.zeros(design.width, np.intp), np.zeros(len(design.X), np.intp), None, None)


@pytest.mark.parametrize("name", ["primal", "dual"])
def test_cavity_is_the_mixed_model_estimate_without_the_column(name):
    design = build_linear_design()
    model, variance = build_model(name, design), np.full(design.width, 0.03)
    model.condition(variance, NO_CANDIDATES, is_exact=True)
    mean, cavity_variance = compute_cavities(model.score, model.information, variance)
    others = design.X[:, 1:]
    weighted = np.linalg.solve(0.03 * others @ others.T + 0.5 * np.eye(len(others)), design.X[:, 0])
    assert_close(cavity_variance[0], 1 / (weighted @ design.X[:, 0]), 1e-4)
    assert_close(mean[0], cavity_variance[0] * weighted @ design.family.y, 1e-4)


@pytest.mark.parametrize("name", ["primal", "dual"])
def test_left_out_predictor_equals_refitting(name):
    design = build_linear_design()
    model, X, y = build_model(name, design), design.X, design.family.y
    model.condition(np.full(design.width, 0.03), NO_CANDIDATES, is_exact=True)
    model.add_effects(NO_CANDIDATES, np.zeros(0), np.zeros((0, 0)))
    fitted = X @ (0.03 * model.score)
    expected = []
    for row in range(len(X)):
        rest = np.delete(X, row, axis=0)
        rest -= rest.mean(axis=0)
        expected.append(X[row] @ np.linalg.solve(rest.T @ rest + np.eye(25) * 0.5 / 0.03, rest.T @ np.delete(y, row)))
    assert_close(fitted + model.compute_left_out_move(fitted), expected, 1e-3)
