"""Expectation propagation for the rows: a normal site in place of each row's likelihood.

With many covariates a row's linear predictor stays uncertain, and the curvature at its mean would misstate both the
information and the scale of the effects. A site matches moments over that uncertainty instead, by quadrature of the
family's own row losses. The nuisance parameters take steps of EM, in one of two ways.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import logsumexp

from outlast.families import Family, OrdinalFamily, Point
from outlast.families.parametric import ParametricFamily
from outlast.numerics.arrays import Index, Matrix, Vector

type FamilyBuilder = Callable[[Index], Family]  # from indices of rows, which can repeat

NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(11)
COPY_NODES = np.sqrt(3.0) * np.array([-1.0, 0.0, 0.0, 0.0, 0.0, 1.0])  # equally weighted; four moments are normal
INNER_STEPS = 6  # between updates of the cavities; the nuisance parameters converge slowly
MIN_PRECISION = 1e-9
MAX_NUISANCE_STEP = 1.0


class RowLosses(Protocol):
    """Each row's loss as a function of its predictor, at the present nuisance parameters."""

    def evaluate(self, eta: Matrix) -> Matrix:
        """Return the losses at `eta`, which has a column for each row."""

    def update_nuisance(self, mean: Vector, sd: Vector, gradient: Vector) -> None:
        """Refit to predictors with this posterior `mean` and `sd`, under which the losses have this mean `gradient`."""


class MatchedLosses:
    """For an intercept or a baseline hazard, EM profiles at the predictor whose gradient is the mean gradient.

    A baseline absorbs more of a row's curvature than its stratum's intercept does: in a small stratum, much more. That
    part of each loss is replaced by its tangent.
    """

    def __init__(self, family: Family, counts: Vector, point: Point) -> None:
        self._family, self._counts = family, counts
        self._set_point(point)

    def evaluate(self, eta: Matrix) -> Matrix:
        losses = _evaluate_rows(self._family, self._point, eta)
        return self._curved_share * losses + (1 - self._curved_share) * self._point.gradient * eta

    def update_nuisance(self, mean: Vector, sd: Vector, gradient: Vector) -> None:
        point = self._point
        move = (gradient - point.gradient) / np.maximum(
            self._curved_share * point.curvature, 1e-6 * self._family.weight
        )
        self._set_point(self._family.evaluate(point.eta + np.clip(move, -MAX_NUISANCE_STEP, MAX_NUISANCE_STEP)))

    def _set_point(self, point: Point) -> None:
        # That of one patient, summed over the row's patients.
        absorbed = (point.curvature - self._family.compute_hessian_diagonal(point)) / self._counts
        diagonal, curvature = point.curvature - absorbed, point.curvature
        for _ in range(3):
            other_shares = np.maximum(1 - self._family.compute_centring_weights(curvature) / self._counts, 1e-3)
            curvature = np.minimum(diagonal / other_shares, point.curvature)
        self._point, self._curved_share = point, curvature / np.maximum(point.curvature, 1e-300)


class CopiedLosses:
    """Thresholds or a scale depend on the spread of each predictor too, so EM fits copies of each row across it."""

    def __init__(self, build_family: FamilyBuilder, point: Point) -> None:
        self._family = build_family(np.tile(np.arange(len(point.eta)), len(COPY_NODES)))
        self.update_nuisance(point.eta, np.zeros(len(point.eta)), point.gradient)

    def evaluate(self, eta: Matrix) -> Matrix:
        return _evaluate_rows(self._family, self._point, eta)

    def update_nuisance(self, mean: Vector, sd: Vector, gradient: Vector) -> None:
        self._point = self._family.evaluate((mean + COPY_NODES[:, None] * sd).ravel())


@dataclass
class RowSites:
    """Each row's likelihood as exp(shift * eta - precision * eta^2 / 2).

    Attributes:
        counts: The identical patients in each row. Each has an equal part of the site, and is left out alone.
        dispersion: The divisor of the losses.
    """

    losses: RowLosses
    counts: Vector
    dispersion: float
    precision: Vector
    shift: Vector

    @classmethod
    def build(
        cls, family: Family, build_family: FamilyBuilder | None, counts: Vector, dispersion: float, point: Point
    ) -> RowSites:
        """Return the sites that expand the loss at `point`. Ordinal and parametric families need `build_family`."""
        losses: RowLosses
        has_thresholds = isinstance(family, OrdinalFamily) and len(family.class_proportions) > 2
        if has_thresholds or isinstance(family, ParametricFamily):
            assert build_family is not None
            losses = CopiedLosses(build_family, point)
        else:
            losses = MatchedLosses(family, counts, point)
        precision = np.maximum(point.curvature / dispersion, MIN_PRECISION)
        return cls(losses, counts, dispersion, precision, precision * point.eta - point.gradient / dispersion)

    def update(self, mean: Vector, variance: Vector) -> None:
        """Fit the sites and the nuisance parameters to the cavities of a posterior with this `mean` and `variance`."""
        cavity_precision = np.maximum(1 / variance - self.precision / self.counts, 1e-3 / variance)
        cavity_shift = mean * (cavity_precision + self.precision / self.counts) - self.shift / self.counts
        for _ in range(INNER_STEPS):
            self._match_moments(cavity_precision, cavity_shift)

    def scale_dispersion(self, factor: float) -> None:
        """Multiply `dispersion` by `factor`, where the loss is quadratic and the sites are exact."""
        self.dispersion *= factor
        self.precision, self.shift = self.precision / factor, self.shift / factor

    def compute_site_error(self, mean: Vector, variance: Vector) -> float:
        """Return the log of the true likelihood over the sites', each averaged over this posterior of its row."""
        log_ratios = self._compute_log_ratios(mean + NODES[:, None] * np.sqrt(variance))
        return float(self.counts @ logsumexp(log_ratios, axis=0, b=NODE_WEIGHTS[:, None]))

    def _compute_log_ratios(self, eta: Matrix) -> Matrix:
        log_sites = eta * (self.shift - self.precision * eta / 2)
        return -(self.losses.evaluate(eta) / self.dispersion + log_sites) / self.counts

    def _match_moments(self, cavity_precision: Vector, cavity_shift: Vector) -> None:
        """The quadrature is centred on the product of the cavity and the present site."""
        variance = 1 / (cavity_precision + self.precision / self.counts)
        mean, sd = (cavity_shift + self.shift / self.counts) * variance, np.sqrt(variance)
        log_ratios = self._compute_log_ratios(mean + NODES[:, None] * sd)
        weights = NODE_WEIGHTS[:, None] * np.exp(log_ratios - log_ratios.max(axis=0))
        weights /= weights.sum(axis=0)
        move = NODES @ weights
        mean, variance = mean + sd * move, variance * np.maximum(NODES**2 @ weights - move**2, 0.1)
        score = mean * cavity_precision - cavity_shift  # its mean under the tilted distribution, by parts
        precision = np.maximum(1 / variance - cavity_precision, MIN_PRECISION)
        self.shift, self.precision = self.counts * (score + precision * mean), self.counts * precision
        self.losses.update_nuisance(mean, np.sqrt(variance), -self.dispersion * self.counts * score)


def _evaluate_rows(family: Family, point: Point, eta: Matrix) -> Matrix:
    return family.compute_row_losses(point, np.tile(np.arange(eta.shape[1]), len(eta)), eta.ravel()).reshape(eta.shape)
