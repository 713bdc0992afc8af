"""Ordinal regression in the replica equations. Logistic regression is the case of two classes and the logit link.

A row's fitted predictor xi depends only on its class and on h = w y + v z. The expectations therefore use an even grid
of h, with the class probabilities given h averaged over the true predictor. The nuisance parameters are the first
threshold and the logarithms of the differences between thresholds.
"""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from outlast.families import LogisticFamily, OrdinalFamily, links
from outlast.families.links import compute_class_terms
from outlast.numerics.arrays import Matrix, Vector, compiled
from outlast.replica.dispatch import build_distribution_factory
from outlast.replica.equations import DistributionFactory, Moments, Solution
from outlast.replica.existence import minimize_squared_distance
from outlast.replica.quadrature import get_normal_grid


class OrdinalDistribution:
    """`mass` is the joint probability of each class and each node of the grid `y`."""

    def __init__(self, link: str, thresholds: Vector, signal: float) -> None:
        self.link = link
        self.thresholds = thresholds
        self.signal = signal
        self.nuisance = np.r_[thresholds[0], np.log(np.diff(thresholds))]
        self.y, self._weight = get_normal_grid(97 if signal < 5 else 193)
        self.mass = (self._weight[:, None] * links.compute_class_probabilities(link, thresholds, signal * self.y)).T
        edges = links.pad_thresholds(thresholds)
        class_sums = _solve_proximal(links.LINKS.index(link), edges, signal * self.y, 0.0, self.mass)[2]
        self.curvature = float(np.sum(class_sums[3] + class_sums[4] + 2 * class_sums[5]))
        self._true_loss = float(class_sums[0].sum())

    @classmethod
    def from_proportions(cls, link: str, proportions: Vector, signal: float) -> Self:
        """Return the distribution whose marginal class probabilities are `proportions`."""
        y, weight = get_normal_grid(97)
        return cls(link, links.solve_thresholds(link, proportions, signal * y, weight), signal)

    @property
    def event_fraction(self) -> float:
        proportions = self.mass.sum(axis=1)
        return float(proportions[1] if len(proportions) == 2 else 1 - proportions.max())

    def compute_moments(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> Moments:
        moments, class_sums = self._integrate(w, v, tau, epsilon, nuisance)
        step = links.compute_threshold_step(class_sums)
        log_steps = np.clip(np.diff(step) / np.diff(_unpack_thresholds(nuisance)), -1, 1)
        return Moments(*moments, nuisance + np.r_[step[0], log_steps])

    def compute_excess_loss(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> float:
        return float(self._integrate(w, v, tau, epsilon, nuisance)[1][0].sum()) - self._true_loss

    def add_nuisance_fields(self, solution: Solution) -> Solution:
        thresholds = tuple(_unpack_thresholds(solution.nuisance).tolist())
        is_logistic = self.link == "logit" and len(thresholds) == 1
        return replace(solution, thresholds=thresholds, intercept=-thresholds[0] if is_logistic else None)

    def compute_critical_zeta(self) -> float:
        cutpoint_design = np.tri(len(self.thresholds))
        return minimize_squared_distance(self.y, (self.mass[1:], cutpoint_design), (self.mass[:-1], cutpoint_design))

    def compute_pair_masses(self) -> Matrix:
        return self.mass.T @ (np.cumsum(self.mass, axis=0) - self.mass)

    def _integrate(
        self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector
    ) -> tuple[tuple[float, float, float], Matrix]:
        """Return the three expectations of `Moments`, and the class sums."""
        h_scale = max(float(np.hypot(w, v)), 1e-100)
        h = h_scale * self.y
        orthogonal, orthogonal_weight = get_normal_grid(15 + 2 * int(6 * self.signal * v / h_scale))
        y = (w * self.y[:, None] + v * orthogonal) / h_scale  # given h, and a normal variable independent of h
        cdf = links.compute_cdf(self.link, self.thresholds[:, None, None] - self.signal * y)
        joint = np.diff(cdf, axis=0, prepend=0.0, append=1.0) * self._weight[:, None]
        mass, y_mass = joint @ orthogonal_weight, (joint * y) @ orthogonal_weight
        shrink = 1 / (1 + epsilon * tau)
        edges = links.pad_thresholds(_unpack_thresholds(nuisance))
        xi, slope, class_sums = _solve_proximal(links.LINKS.index(self.link), edges, shrink * h, shrink * tau, mass)
        shift = xi - h
        return (np.sum(mass * shift**2), np.sum(y_mass * shift), np.sum(mass * (1 - shrink * slope))), class_sums


@build_distribution_factory.register
def _build_ordinal_factory(family: LogisticFamily | OrdinalFamily) -> DistributionFactory:
    return partial(OrdinalDistribution.from_proportions, family.link, family.class_proportions)


def _unpack_thresholds(nuisance: Vector) -> Vector:
    return np.cumsum(np.r_[nuisance[0], np.exp(nuisance[1:])])


@compiled
def _solve_proximal(link: int, edges: Vector, h: Vector, tau: float, mass: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """Return xi and d(xi)/dh, as classes by the increasing `h`, and the class sums with xi profiled out."""
    xis, slopes = np.empty(mass.shape), np.empty(mass.shape)
    class_sums = np.zeros((6, len(mass)))
    for c in range(len(mass)):
        low, high = min(h[0], edges[1]) - 60, max(h[0], edges[-2]) + 60
        xi = h[0]
        for n in range(len(h)):
            if n > 0:  # 0 < d(xi)/dh <= 1
                low, high = xi - 1e-9, xi + h[n] - h[n - 1] + 1e-9
                xi += slopes[c, n - 1] * (h[n] - h[n - 1])
            for _ in range(200):
                terms = compute_class_terms(link, edges[c] - xi, edges[c + 1] - xi)
                loss, d_lower, d_upper, d2_lower, d2_upper, cross = terms
                error = xi - h[n] - tau * (d_lower + d_upper)
                slope = 1 / (1 + tau * max(d2_lower + d2_upper + 2 * cross, 0.0))
                if abs(error * slope) < 1e-11 or high - low < 1e-11:
                    break
                low, high = (low, xi) if error > 0 else (xi, high)
                xi -= error * slope
                if not low < xi < high or abs(error) > 1e3:
                    xi = (low + high) / 2
            xis[c, n], slopes[c, n] = xi, slope
            gain = tau * slope
            a, b = d2_lower + cross, d2_upper + cross
            terms = loss, d_lower, d_upper, d2_lower - gain * a * a, d2_upper - gain * b * b, cross - gain * a * b
            for m in range(6):
                class_sums[m, c] += mass[c, n] * terms[m]
    return xis, slopes, class_sums
