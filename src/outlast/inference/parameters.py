"""The parameters of a fitted model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from outlast.data.step_function import EventTimes
from outlast.families.base import MAX_ETA
from outlast.inference.baseline import Baseline, average_baselines
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector


@dataclass(frozen=True)
class Parameters:
    """Everything that determines the distribution of a row's outcome, given its centred covariates.

    Attributes:
        coef: A row of coefficients for each linear predictor.
        nuisance: The other finite-dimensional parameters: intercepts, a shape, the variance of a frailty.
        covariance: Of `values`. It is empty if it was not computed, as under a penalty.
        grids: The step times of each baseline hazard.
        baselines: Their `means` have a column for each of `values`.
        constants: Numbers taken from the data before fitting, such as knots or class proportions.
        dispersion: The residual variance of a linear model, and 1 for any other.
    """

    coef: Matrix
    nuisance: Vector = field(default_factory=lambda: np.zeros(0))
    covariance: Matrix = field(default_factory=lambda: np.zeros((0, 0)))
    grids: tuple[EventTimes, ...] = ()
    baselines: tuple[Baseline, ...] = ()
    constants: Vector = field(default_factory=lambda: np.zeros(0))
    dispersion: float = 1.0

    @property
    def values(self) -> Vector:
        return np.concatenate((self.coef.ravel(), self.nuisance))

    @property
    def has_covariance(self) -> bool:
        return len(self.covariance) == self.coef.size + len(self.nuisance)

    def with_values(self, values: Vector) -> Self:
        return replace(self, coef=values[: self.coef.size].reshape(self.coef.shape), nuisance=values[self.coef.size :])

    def with_steps(self, steps: Sequence[Vector]) -> Self:
        pairs = zip(self.baselines, steps, strict=True)
        return replace(self, baselines=tuple(replace(baseline, steps=new_steps) for baseline, new_steps in pairs))

    def rescale(self, factor: float) -> Self:
        """Return the parameters of a numeric outcome that is `factor` times as large."""
        if factor == 1:
            return self
        scaled = self.with_values(factor * self.values)
        return replace(scaled, covariance=factor**2 * self.covariance, dispersion=factor**2 * self.dispersion)

    def drop_uncertainty(self) -> Self:
        baselines = tuple(Baseline.from_steps(baseline.steps) for baseline in self.baselines)
        return replace(self, covariance=np.zeros((0, 0)), baselines=baselines)

    def compute_predictors(self, X: Matrix) -> Matrix:
        """Return the linear predictors, as predictors by rows."""
        return np.array([linalg.matvec(X, coef) for coef in self.coef])

    def get_coefficient_slice(self, predictor: int) -> slice:
        """Return the position in `values` of the coefficients of one linear predictor."""
        width = self.coef.shape[1]
        return slice(predictor * width, (predictor + 1) * width)

    def get_estimates(self, predictor: int) -> Estimates:
        span = self.get_coefficient_slice(predictor)
        return build_wald_estimates(self.coef[predictor], self.covariance[span, span])

    def estimate_function(self, function: Callable[[Self], Vector]) -> Estimates:
        """Return a function of the parameters, with its covariance by the delta method."""
        values = self.values
        steps = 1e-4 * np.clip(np.sqrt(np.abs(self.covariance.diagonal())), 1e-100, 100 * np.abs(values) + 1)
        differences = [
            function(self.with_values(values + step)) - function(self.with_values(values - step))
            for step in np.diag(steps)
        ]
        jacobian = np.transpose(differences) / (2 * steps)
        return build_wald_estimates(function(self), jacobian @ self.covariance @ jacobian.T)


def compute_risks(eta: Matrix) -> Matrix:
    return np.exp(np.clip(eta, -MAX_ETA, MAX_ETA))


def join_covariance(
    coef_covariance: Matrix, nuisance_covariance: Matrix, sensitivity: Matrix, cross_covariance: Matrix | None = None
) -> Matrix:
    """Return the joint covariance of the coefficients and the nuisance parameters that are profiled out.

    The latter's error is one with `nuisance_covariance`, less `sensitivity` times the coefficients' error. Under a
    sandwich, those two errors have a `cross_covariance`, as nuisance parameters by coefficients.
    """
    if cross_covariance is None:
        cross_covariance = np.zeros(sensitivity.shape)
    cross = cross_covariance - sensitivity @ coef_covariance
    nuisance = nuisance_covariance - sensitivity @ cross_covariance.T - cross @ sensitivity.T
    return np.vstack([np.hstack([coef_covariance, cross.T]), np.hstack([cross, nuisance])])


def pool_parameters(tables: Sequence[Parameters]) -> Parameters:
    """Average over imputed tables, with the covariance by Rubin's rules."""
    first = tables[0]
    if len(tables) == 1:
        return first
    values = np.array([table.values for table in tables])
    covariance = first.covariance
    if covariance.size:
        between = (1 + 1 / len(tables)) * np.atleast_2d(np.cov(values, rowvar=False))
        covariance = sum(table.covariance for table in tables) / len(tables) + between
    return replace(
        first.with_values(values.mean(axis=0)),
        covariance=covariance,
        baselines=tuple(map(average_baselines, zip(*(table.baselines for table in tables), strict=True))),
        dispersion=float(np.mean([table.dispersion for table in tables])),
    )


def stack_parameters(blocks: Sequence[Parameters], positions: Sequence[Index], width: int) -> Parameters:
    """Join the parameters of independent likelihoods, each of one linear predictor and no nuisance parameters.

    Block k has the columns `positions[k]` of `width`. Its other coefficients are zero.
    """
    if len(blocks) == 1:
        return blocks[0]
    has_covariance = all(block.has_covariance for block in blocks)
    size = len(blocks) * width if has_covariance else 0
    coef, covariance = np.zeros((len(blocks), width)), np.zeros((size, size))
    baselines: list[Baseline] = []
    for index, (block, block_positions) in enumerate(zip(blocks, positions, strict=True)):
        coef[index, block_positions] = block.coef[0]
        if not has_covariance:
            baselines += block.drop_uncertainty().baselines
            continue
        targets = index * width + block_positions
        covariance[np.ix_(targets, targets)] = block.covariance
        for baseline in block.baselines:
            means = np.zeros((len(baseline.means), size))
            means[:, targets] = baseline.means
            baselines.append(replace(baseline, means=means))
    grids = tuple(grid for block in blocks for grid in block.grids)
    return Parameters(coef, np.zeros(0), covariance, grids, tuple(baselines))
