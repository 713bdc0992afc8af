"""How a fit relates to the true parameters, and the removal of that bias."""

from dataclasses import astuple, dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from outlast.inference.outliers import clip_outliers
from outlast.inference.parameters import Parameters
from outlast.numerics.arrays import Matrix, Vector

LOG_HAZARD_RANGE = (-200.0, 6.0)  # outside it, a cumulative hazard stands for zero or infinity


@dataclass(frozen=True)
class Inflation:
    """The bias and noise of one fitted linear predictor.

    Attributes:
        kappa: Its slope on the true coefficients.
        elasticity: d log(kappa * signal) / d log(signal); below 1 where a penalty shrinks a strong signal.
        dispersion: Its true covariance over its nominal one, known to `df` degrees of freedom.
        signal: The standard deviation of the true predictor.
        v: The standard deviation of the noise in a new patient's fitted predictor.
    """

    kappa: float
    elasticity: float
    dispersion: float
    df: float
    signal: float
    v: float

    def interpolate(self, other: Inflation, share: float) -> Inflation:
        """Return the inflation that lies `share` of the way to `other`."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        interpolated = Inflation(*((1 - share) * first + share * second for first, second in pairs))
        return replace(interpolated, df=min(self.df, other.df))


@dataclass(frozen=True)
class Bias:
    """The bias of a fit. An empty array means that no bias was measured.

    Attributes:
        inflations: One for each linear predictor.
        nuisance: The bias of `Parameters.nuisance`.
        log_hazards: The bias of `compute_log_hazards`, with NaN where it is undefined.
    """

    inflations: tuple[Inflation, ...]
    nuisance: Vector = field(default_factory=lambda: np.zeros(0))
    log_hazards: Matrix = field(default_factory=lambda: np.zeros(0))

    @property
    def kappas(self) -> Vector:
        return np.array([inflation.kappa for inflation in self.inflations])

    def interpolate(self, other: Self, share: float) -> Self:
        """Return the bias that lies `share` of the way to `other`."""

        def interpolate_arrays(first: Vector, second: Vector) -> Vector:
            if first.size and second.size:
                return (1 - share) * first + share * second
            return first if first.size else second

        pairs = zip(self.inflations, other.inflations, strict=True)
        return replace(
            self,
            inflations=tuple(first.interpolate(second, share) for first, second in pairs),
            nuisance=interpolate_arrays(self.nuisance, other.nuisance),
            log_hazards=interpolate_arrays(self.log_hazards, other.log_hazards),
        )


class NoisyPredictor(NamedTuple):
    """Each row's true predictor is `exact` plus a part of which `noisy` is an unbiased estimate.

    That part has the standard deviation `signal`, and the estimate has the standard error `noise`.
    """

    exact: Vector
    noisy: Vector
    signal: float
    noise: float

    def compute_posterior(self) -> tuple[Vector, float]:
        """Return the posterior mean of each true predictor, and its posterior standard deviation."""
        share = self.signal**2 / max(self.signal**2 + self.noise**2, 1e-300)
        return self.exact + self.noisy - (1 - share) * clip_outliers(self.noisy), self.signal * np.sqrt(1 - share)


def compute_log_hazards(parameters: Parameters, knots: Vector) -> Matrix:
    """Return the log cumulative hazard of each baseline at `knots`, summed over strata."""
    totals = np.zeros((len(parameters.grids), len(knots)))
    for total, grid, baseline in zip(totals, parameters.grids, parameters.baselines, strict=True):
        for stratum in range(len(grid.stratum_slices)):
            total += grid.sum_steps(baseline.steps, knots, stratum)
    return np.clip(np.log(totals + 1e-300), *LOG_HAZARD_RANGE)


def remove_bias(parameters: Parameters, bias: Bias, knots: Vector) -> Parameters:
    """Return `parameters` less `bias`, whose `log_hazards` were measured at `knots`."""
    dispersions = np.array([inflation.dispersion for inflation in bias.inflations])
    covariance = parameters.covariance
    if covariance.size:
        scales = np.repeat(np.sqrt(dispersions) / bias.kappas, parameters.coef.shape[1])
        scales = np.append(scales, np.full(len(parameters.nuisance), np.sqrt(dispersions.mean())))
        covariance = covariance * np.outer(scales, scales)
    baselines = list(parameters.baselines)
    if bias.log_hazards.size:
        levels = compute_log_hazards(parameters, knots)
        for index, (grid, baseline) in enumerate(zip(parameters.grids, parameters.baselines, strict=True)):
            factors = np.exp(-_smooth_log_bias(grid.times, knots, levels[index], bias.log_hazards[index]))
            steps = [
                np.diff(np.maximum.accumulate(np.cumsum(baseline.steps[span]) * factors[span]), prepend=0.0)
                for span in grid.stratum_slices
            ]
            variance = baseline.variance * factors**2 if len(baseline.variance) else baseline.variance
            baselines[index] = replace(baseline, steps=np.concatenate(steps), variance=variance)
    return replace(
        parameters,
        coef=parameters.coef / bias.kappas[:, None],
        nuisance=parameters.nuisance - bias.nuisance if bias.nuisance.size else parameters.nuisance,
        covariance=covariance,
        baselines=tuple(baselines),
    )


def _smooth_log_bias(times: Vector, knots: Vector, levels: Vector, errors: Vector) -> Vector:
    """Return the bias at `times`, from a straight line in the log hazard. Any finer pattern is sampling noise."""
    is_usable = np.isfinite(errors) & (LOG_HAZARD_RANGE[0] < levels) & (levels < LOG_HAZARD_RANGE[1])
    if not is_usable.any():
        return np.zeros(len(times))
    levels, errors = levels[is_usable] - levels[is_usable].mean(), errors[is_usable]
    return np.interp(times, knots[is_usable], errors.mean() + levels * (levels @ errors) / max(levels @ levels, 1e-12))
