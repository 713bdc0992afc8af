"""The Poisson case of the replica theory, against simulation, direct summation and its large-count limit."""

import numpy as np
import pytest
from scipy.special import wrightomega
from scipy.stats import poisson

from outlast.families.penalties import PenalisedLoss
from outlast.models.glm.poisson import PoissonDistribution, PoissonFamily, build_offset_quadrature
from outlast.numerics import linalg
from outlast.numerics.solvers import evaluate_state, minimize_newton
from outlast.replica.dispatch import build_distribution_factory
from outlast.replica.equations import solve_by_continuation
from outlast.replica.order_parameters import estimate_order_parameters, solve_signal
from outlast.replica.quadrature import get_normal_grid


def fit_poisson(family, X, epsilon):
    objective = PenalisedLoss(family, X, np.full(len(X), epsilon))
    start = evaluate_state(objective, np.zeros(X.shape[1]))
    minimum = minimize_newton(objective, start, linalg.cholesky(objective.compute_hessian(start.point)))
    assert minimum.divergent_direction is None
    return objective, minimum


@pytest.mark.parametrize(
    ("intercept", "signal", "zeta", "epsilon", "has_offset"),
    [
        (-4.6, 1.0, 0.01, 0.005, True),
        (-1.5, 1.0, 0.2, 0.0, False),
        (-1.0, 1.0, 0.2, 0.0, True),
        (-1.0, 1.5, 0.3, 0.15, True),
        (0.0, 3.0, 0.2, 0.0, False),
        (8.0, 0.5, 0.3, 0.0, True),
    ],
)
def test_theory_and_its_inversion_match_simulation(intercept, signal, zeta, epsilon, has_offset):
    """Compare kappa, v, the intercept, and the signal that `solve_signal` recovers from each single fit."""
    rng = np.random.default_rng(0)
    column_count = 100 if zeta > 0.1 else 60
    row_count = round(column_count / zeta)
    offset = np.log(rng.exponential(size=row_count)) * has_offset
    results = []
    for _ in range(20):
        X = rng.standard_normal((row_count, column_count))
        X -= X.mean(axis=0)
        family = PoissonFamily(rng.poisson(np.exp(intercept + offset + signal * X[:, 0])), offset=offset)
        objective, minimum = fit_poisson(family, X, epsilon)
        point = minimum.point
        derivatives = objective.compute_row_gradient(point), objective.compute_row_curvature(point)
        w2 = estimate_order_parameters(point.eta.var(), *derivatives, zeta).w2
        solution, _ = solve_signal(build_distribution_factory(family), w2, zeta, epsilon)
        v = np.linalg.norm(minimum.coef[1:]) * np.sqrt(column_count / (column_count - 1))
        results.append([minimum.coef[0] / signal, v, point.intercepts[0], solution.signal])
    distribution = PoissonDistribution(intercept, signal, build_offset_quadrature(offset, np.ones(row_count)))
    theory = solve_by_continuation(distribution, zeta, epsilon=epsilon)
    expected = np.array([theory.kappa, theory.v, theory.nuisance[0], signal])
    standard_error = np.std(results, axis=0, ddof=1) / np.sqrt(len(results))
    assert (np.abs(np.mean(results, axis=0) - expected) < 3 * standard_error + 0.01 * np.abs(expected)).all()


@pytest.mark.parametrize("mean_count", [0.01, 1, 25, 1000])
def test_moments_equal_direct_summation_over_every_count(mean_count):
    intercept = np.log(mean_count)
    signal, w, v, tau, epsilon = 0.3, 0.35, 0.8 / np.sqrt(1 + mean_count), 0.7 / (0.2 + mean_count), 0.1
    nodes, weights = get_normal_grid(21)
    y, z, count = np.meshgrid(nodes, nodes, np.arange(7 * mean_count + 30), sparse=True, indexing="ij")
    mass = np.outer(weights, weights)[..., None] * poisson.pmf(count, mean_count * np.exp(signal * y))
    h = w * y + v * z
    step = tau / (1 + epsilon * tau)
    omega = wrightomega(np.log(step) + intercept + step * (h / tau + count))
    xi = step * (h / tau + count) - omega
    leverage = 1 - step / tau / (1 + omega)
    distribution = PoissonDistribution(intercept, signal)
    arguments = w, v, tau, epsilon, np.array([intercept])
    expected = [np.sum(mass * values) for values in ((xi - h) ** 2, y * (xi - h), leverage)]
    assert distribution.compute_moments(*arguments)[:3] == pytest.approx(expected, rel=1e-4)
    excess_loss = np.sum(mass * (mean_count * (np.exp(xi) - np.exp(signal * y)) - count * (xi - signal * y)))
    assert distribution.compute_excess_loss(*arguments) == pytest.approx(excess_loss, rel=1e-4)


def test_large_counts_give_least_squares_with_noise_variance_one_over_the_mean():
    solution = solve_by_continuation(PoissonDistribution(np.log(1e6), 0.01), 0.2)
    assert (solution.kappa, solution.v**2, solution.overfitting) == pytest.approx((1, 0.25e-6, -0.1), rel=1e-3)


@pytest.mark.parametrize("mean_count", [0.01, 5000])
@pytest.mark.parametrize("signal", [0.05, 10])
def test_penalised_equations_are_solved_at_extreme_settings(mean_count, signal):
    rng = np.random.default_rng(0)
    offset = np.log(rng.exponential(size=2000))
    family = PoissonFamily(rng.poisson(mean_count * np.exp(offset)), offset=offset)
    assert 0 < solve_by_continuation(build_distribution_factory(family)(signal), 0.3, epsilon=0.15).kappa < 1.001


def test_offset_quadrature_matches_weighted_moments():
    rng = np.random.default_rng(0)
    offset, weight = 5 + np.log(rng.exponential(size=1000)), rng.random(1000)
    nodes, masses = build_offset_quadrature(offset, weight)
    expected = [np.average(offset**order, weights=weight) for order in range(16)]
    assert [masses @ nodes**order for order in range(16)] == pytest.approx(expected)
    nodes, masses = build_offset_quadrature(np.array([1.0, 3, 1, 99]), np.array([1.0, 1, 2, 0]))
    assert [*nodes, *masses] == pytest.approx([1, 3, 0.75, 0.25])
