"""Measure a fit's inflation and noise by resampling the study's own rows, with no model of the outcome.

A fit is inflated more when it has less data. Each replicate nearly removes one fold of the independent
units and refits. The first-order changes cancel over the folds. What remains, as in the jackknife, has a slope on the
fit of r = d log(kappa) / d log(p/N). Since 1 / kappa^2 is close to linear in p/N (exactly so for a normal scale),

    kappa = sqrt(1 + 2 r).

With unequal sampling weights, a few large weights cause much of the bias, which then grows more slowly with p/N. There
kappa = 1 + r.

Because the rows keep their outcomes, weights and clusters, this holds for case-cohort weights, dependent clusters,
skewed covariates and any strength of signal. It needs a fit that is well determined.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outlast.inference.parameters import Parameters
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.tasks import map_tasks

REMOVED_SHARE = 0.97  # of a fold's weight. Below 1, no refit loses the only event of a level, or changes a risk set
WEIGHTED_REMOVED_SHARE = 0.995  # a row of large weight keeps much of its influence on 3% of it
MIN_FOLDS = 16
MAX_FOLDS = 48
PRIOR_CHI_SQUARE = 4.0  # the weight of r's prior value, on the scale of the fit's Wald statistic
MAX_EXCESS_OVER_MEDIAN = 1.25
SLOPE_RANGE = (0.0, 2.0)  # of r


class Refit(NamedTuple):
    """A fit under perturbed weights, and the first-order approximation to its change in `parameters.coef`."""

    parameters: Parameters
    linear_move: Matrix


@dataclass(frozen=True)
class SubsamplingMeasurement:
    """The measurements of one linear predictor.

    Attributes:
        kappa: The slope of the fitted coefficients on the true ones.
        dispersion: Their true covariance over their sandwich covariance.
        design_effect: The sandwich covariance over the inverse Hessian.
    """

    kappa: float
    dispersion: float
    design_effect: float


def encode_units(positions: Index, groups: Index | None) -> Index:
    """Number the rows, or their `groups`, from 0 up by their first position in the rows' canonical order."""
    if groups is not None:
        first_positions = np.full(groups.max() + 1, positions.max())
        np.minimum.at(first_positions, groups, positions)
        positions = first_positions[groups]
    return np.unique(positions, return_inverse=True)[1]


def choose_fold_count(width: int) -> int:
    """Return the number of folds for `width` coefficients. Each of them helps to average out the folds' noise."""
    return int(np.clip(1000 // width, MIN_FOLDS, MAX_FOLDS))


class Folds:
    """At most `max_count` folds of the `units`, which come from `encode_units`.

    The seed is fixed, so the folds are a function of the data. With `frequencies`, the patients that they
    count are the units. `is_weighted` says whether the rows have unequal sampling weights.

    Attributes:
        scale: Turns a sum over folds of changes, or of their squares, into a derivative in log(p/N), or a variance.
    """

    def __init__(self, units: Index, frequencies: Vector | None, max_count: int, is_weighted: bool) -> None:
        self._is_weighted = is_weighted
        self._removed_share = WEIGHTED_REMOVED_SHARE if is_weighted else REMOVED_SHARE
        self._units = units
        self._unit_sizes = np.ones(int(units.max()) + 1, np.int64)
        if frequencies is not None:
            self._unit_sizes[units] = frequencies
        self.unit_count = int(self._unit_sizes.sum())
        self.count = min(max_count, self.unit_count)
        self._retained_share = 1 - self._removed_share / self.count
        self.scale = (self._retained_share / self._removed_share) ** 2 / max(1 - 1 / self.count, 0.5)

    def map_refits(self, refit: Callable[[Vector], Refit]) -> list[Refit]:
        """Call `refit` with each fold's factor on every row's weight. Over the folds, each row's factors average 1."""
        rng, sizes = np.random.default_rng(0), self._unit_sizes
        assigned = rng.permutation(len(sizes)) % self.count
        counts = None  # of the patients in each fold and unit
        if sizes.max() > 1:
            counts, remaining = np.empty((self.count, len(sizes)), np.min_scalar_type(sizes.max())), sizes.copy()
            for fold in range(self.count):
                counts[fold] = drawn = rng.binomial(remaining, 1 / (self.count - fold))
                remaining -= drawn

        def refit_fold(fold: int) -> Refit:
            drawn = assigned == fold if counts is None else counts[fold]
            return refit((1 - self._removed_share * (drawn / sizes)[self._units]) / self._retained_share)

        return map_tasks(refit_fold, range(self.count), "Bootstrapping")

    def estimate_kappa(self, coef: Vector, change: Vector, metric: Matrix, noise: float, prior_slope: float) -> float:
        """Return kappa from `change`, the derivative of `coef` in log(p/N).

        `noise` is the squared error of one coefficient under `metric`. A fit that is hardly larger than that has no
        direction to measure a slope along, so r is shrunk towards `prior_slope`.
        """
        direction = linalg.matvec(metric, coef)
        prior_size = PRIOR_CHI_SQUARE * noise
        slope = (change @ direction + prior_size * prior_slope) / (coef @ direction + prior_size)
        slope = float(np.clip(slope, *SLOPE_RANGE))
        return 1 + slope if self._is_weighted else (1 + 2 * slope) ** 0.5

    def extrapolate_bias(self, refitted: Sequence[Vector], fitted: Vector, kappa: float) -> Vector:
        """Return the bias of the statistics `fitted`, from their value in each fold, if it grows as kappa does."""
        change = self.scale * np.sum(np.subtract(refitted, fitted), axis=0)
        return change / (kappa if self._is_weighted else kappa * (1 + kappa) / 2)


def measure_inflation(
    folds: Folds,
    refits: Sequence[Refit],
    fitted: Parameters,
    predictor: int,
    information: Matrix,
    regularity: Vector,
    covariates_per_event: float,
) -> SubsamplingMeasurement:
    """Measure one linear predictor of `fitted` from the `refits`, one for each of `folds`.

    `regularity` is, for each coefficient, 1 less its share of the penalty for divergence.
    """
    coef = fitted.coef[predictor] * regularity
    moves = np.array([refit.parameters.coef[predictor] - fitted.coef[predictor] for refit in refits]) * regularity
    linear_moves = np.array([refit.linear_move[predictor] for refit in refits]) * regularity
    # A level with one or two events moves far when it loses one, which says nothing about the other coefficients.
    se = np.sqrt(folds.scale * np.sum(linear_moves**2, axis=0))
    moves = np.clip(moves, linear_moves - se, linear_moves + se)
    weighted_moves = linalg.matmul(linear_moves, information)
    linear_size = float(np.sum(weighted_moves * linear_moves))
    if not linear_size > 0:
        return SubsamplingMeasurement(1.0, 1.0, 1.0)
    design_effect = folds.scale * linear_size / float(regularity @ regularity)
    change = folds.scale * (moves - linear_moves).sum(axis=0)
    kappa = folds.estimate_kappa(coef, change, information, design_effect, min(covariates_per_event, 0.5))
    # The ratio of one coefficient with a few carriers must not widen the intervals of all the others.
    ratios = np.sum(moves * linear_moves, axis=0) / np.sum(linear_moves**2 + 1e-300, axis=0)
    max_dispersion = 1 + MAX_EXCESS_OVER_MEDIAN * (float(np.median(ratios[regularity > 0])) - 1)
    dispersion = min(float(np.sum(weighted_moves * moves)) / linear_size, max_dispersion)
    # With ten events and ten units or more per covariate, a factor above 1.25 on a sandwich comes from one outlier.
    covariates_per_unit = float(regularity.sum()) / folds.unit_count
    dispersion = float(np.clip(dispersion, 1.0, 1 + 25 * max(covariates_per_event, covariates_per_unit, 0.1) ** 2))
    return SubsamplingMeasurement(kappa, dispersion, design_effect)
