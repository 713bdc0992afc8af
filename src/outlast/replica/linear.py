"""Linear regression in the replica equations, where every expectation has a closed form.

The loss of an outcome s is (s - xi)^2 / (2 sigma^2) + log(sigma). The nuisance parameter is log(sigma).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from outlast.families import LinearFamily
from outlast.numerics.arrays import Matrix, Vector
from outlast.replica.dispatch import build_distribution_factory
from outlast.replica.equations import DistributionFactory, Moments, Solution
from outlast.replica.quadrature import get_normal_grid


@dataclass(frozen=True)
class LinearDistribution:
    """`noise` is the true sigma. With `assumed_noise`, sigma is fixed at that value, as in least squares."""

    signal: float
    noise: float = 1.0
    assumed_noise: float | None = None
    event_fraction = 1.0

    @property
    def nuisance(self) -> Vector:
        return np.log([self.assumed_noise or self.noise])

    @property
    def curvature(self) -> float:
        return (self.assumed_noise or self.noise) ** -2

    @property
    def y(self) -> Vector:
        return get_normal_grid(97)[0]

    def compute_moments(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> Moments:
        gain, leverage, squared_error = self._solve_proximal(w, v, tau, epsilon, nuisance)
        aligned_shift = gain * self.signal - leverage * w
        squared_shift = aligned_shift**2 + (leverage * v) ** 2 + (gain * self.noise) ** 2
        nuisance = self.nuisance if self.assumed_noise else np.log([squared_error]) / 2
        return Moments(squared_shift, aligned_shift, leverage, nuisance)

    def compute_excess_loss(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> float:
        squared_error = self._solve_proximal(w, v, tau, epsilon, nuisance)[2]
        true_loss = self.noise**2 * self.curvature / 2 + self.nuisance[0]
        return float(squared_error * np.exp(-2 * nuisance[0]) / 2 + nuisance[0] - true_loss)

    def add_nuisance_fields(self, solution: Solution) -> Solution:
        return replace(solution, noise=float(np.exp(solution.nuisance[0])))

    def compute_critical_zeta(self) -> float:
        return 1.0

    def compute_pair_masses(self) -> Matrix:
        y, weight = get_normal_grid(97)
        return np.outer(weight, weight) * ndtr(self.signal * (y[:, None] - y) / (np.sqrt(2) * self.noise))

    def _solve_proximal(
        self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector
    ) -> tuple[float, float, float]:
        """Return `gain` and `leverage` of xi = (1 - leverage) h + gain s, and E (s - xi)^2."""
        step = tau * np.exp(-2 * nuisance[0])
        total = 1 + step + epsilon * tau
        gain, shrinkage, h_weight = step / total, epsilon * tau / total, 1 / total
        bias = (h_weight + shrinkage) * self.signal - h_weight * w
        return gain, gain + shrinkage, bias**2 + (h_weight * v) ** 2 + ((h_weight + shrinkage) * self.noise) ** 2


@build_distribution_factory.register
def _build_linear_factory(family: LinearFamily) -> DistributionFactory:
    """The outcome must be standardised: the noise variance is then one minus the signal variance."""
    return lambda signal: LinearDistribution(signal, float(np.sqrt(max(1 - signal**2, 1e-4))), 1.0)
