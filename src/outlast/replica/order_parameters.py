"""Estimate the order parameters from one fit, and solve for the true signal that explains them."""

from dataclasses import dataclass

import numpy as np

from outlast.numerics.arrays import Vector
from outlast.replica.equations import DistributionFactory, Solution, solve_by_continuation

MIN_SIGNAL = 0.05  # below this, kappa does not depend on the signal
MAX_SIGNAL = 10.0  # a hazard ratio of 22,000 per standard deviation


@dataclass(frozen=True)
class OrderParameters:
    """The variance of the fitted predictor is w2 + (1 - zeta) v2: signal plus noise. `w2` can be negative.

    `leverage` is the leverage-weighted mean leverage of the rows: the number of covariates per informative row.
    """

    tau: float
    v2: float
    w2: float
    leverage: float

    @property
    def approximate_kappa(self) -> float:
        """Without a penalty, the signal is inflated by about the same factor as the noise variance."""
        return float(np.clip(self.v2 / self.tau, 1.0, 3.0))


def estimate_order_parameters(
    variance: float, gradient: Vector, curvature: Vector, zeta: float, counts: Vector | None = None
) -> OrderParameters:
    """Estimate from the `variance` of the fitted predictor and each row's derivatives of the penalised loss.

    `counts` are the rows' frequency weights, which `gradient` and `curvature` include.
    """
    if counts is not None:
        curvature = curvature / counts
    tau = solve_tau(curvature, zeta, counts)
    squared_gradient = np.mean(gradient**2) if counts is None else np.sum(gradient**2 / counts) / counts.sum()
    v2 = tau**2 * float(squared_gradient) / zeta
    odds = tau * curvature
    leverage = float(np.average((odds / (1 + odds)) ** 2, weights=counts)) / zeta
    return OrderParameters(tau, v2, variance - (1 - zeta) * v2, leverage)


def solve_tau(curvature: Vector, zeta: float, counts: Vector | None = None) -> float:
    """Solve mean(tau c / (1 + tau c)) = zeta over the `curvature` c. It is concave, so Newton steps rise from 0."""
    weight = 1 / len(curvature) if counts is None else counts / counts.sum()
    tau = 0.0
    for _ in range(100):
        shrinkage = 1 / (1 + tau * curvature)
        weighted = weight * shrinkage
        step = float((zeta - 1 + weighted.sum()) / (weighted * curvature * shrinkage).sum())
        tau += step
        if step < 1e-7 * tau:
            break
    return tau


def solve_signal(
    build_distribution: DistributionFactory,
    w2: float,
    zeta: float,
    epsilon: float,
    *,
    max_signal: float = MAX_SIGNAL,
    initial_kappa: float = 1.0,
) -> tuple[Solution, float]:
    """Return the solution with w^2 = `w2`, and its elasticity d log(w) / d log(signal), by the secant method.

    The search starts from the signal w / `initial_kappa`. Without a penalty, a signal of w may have no solution.
    """
    log_w = np.log(max(w2, 1e-12)) / 2
    bounds = np.log(MIN_SIGNAL), np.log(max_signal)

    def solve_at(log_signal: float, start: Solution | None) -> Solution:
        distribution = build_distribution(float(np.exp(log_signal)))
        return solve_by_continuation(distribution, zeta, epsilon=epsilon, start=start, tolerance=2e-5)

    log_signal = float(np.clip(log_w - np.log(initial_kappa), *bounds))
    solution = solve_at(log_signal, None)
    elasticity = 1.0
    for iteration in range(30):
        secant_step = np.clip((log_w - np.log(solution.w)) / elasticity, -1, 1)
        step = float(np.clip(log_signal + secant_step, *bounds)) - log_signal
        if iteration > 0 and abs(step) < 2e-3:
            break
        if iteration == 0 and abs(step) < 0.02:  # too short to measure the elasticity
            step = -0.02
        log_signal += step
        previous, solution = solution, solve_at(log_signal, solution)
        elasticity = float(np.clip(np.log(solution.w / previous.w) / step, 0.1, 2.0))
    return solution, elasticity
