"""Means of predicted curves over a population, with their derivatives in a model's parameters.

Everything here goes through `RegressionDistribution`, so it applies to every survival regression.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from outlast.inference.parameters import Parameters
from outlast.models.effect_table import Horizons
from outlast.models.regression.distribution import RegressionDistribution
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

type CurveFunction = Callable[[RegressionDistribution, Vector], Matrix]
"""From a distribution and times to rows by times: survival, or the cumulative incidence of one cause."""

DIFFERENCE_STEP = 1e-5  # in a linear predictor, or in standard errors of another parameter
MAX_EXACT_CELLS = 20_000_000  # rows times jumps up to which the area under a step function is exact
MIN_TIME_CELLS = 256
MAX_BLOCK_CELLS = 2_000_000  # of curves held at once
MAX_REPRESENTATIVE_ROWS = 1000  # for the derivatives in baselines and nuisance parameters
STEP_BLOCK_COUNT = 24  # a derivative in the steps of a baseline is taken as constant within a block


@dataclass(frozen=True)
class CurveSummary:
    """A curve's values at the horizons' times, followed by its area up to their `rmst`.

    Attributes:
        nodes, node_weights: The quadrature rule of the area; empty without one.
    """

    compute_curves: CurveFunction
    horizons: Horizons
    nodes: Vector
    node_weights: Vector

    @classmethod
    def from_distribution(cls, distribution: RegressionDistribution, curves: CurveFunction, horizons: Horizons) -> Self:
        if horizons.rmst is None:
            return cls(curves, horizons, np.zeros(0), np.zeros(0))
        return cls(curves, horizons, *_build_quadrature(distribution, horizons.rmst))

    def evaluate(self, distribution: RegressionDistribution) -> Matrix:
        """Return rows by outputs."""
        times, count = np.concatenate([self.horizons.times, self.nodes]), len(self.horizons.times)
        outputs = np.empty((len(distribution), len(self.horizons.output_times)))
        order = np.argsort(_get_strata(distribution), kind="stable")
        for rows in np.array_split(order, len(order) * len(times) // MAX_BLOCK_CELLS + 1):
            curves = self.compute_curves(distribution.select_rows(rows), times)
            outputs[rows, :count] = curves[:, :count]
            outputs[rows, count:] = np.einsum("it,t->i", curves[:, count:], self.node_weights)[:, None]
        return outputs


class PopulationMean(NamedTuple):
    """Attributes:
    row_values: Rows by outputs.
    gradient: `Parameters.values` by outputs. It includes the baselines' dependence on those values.
    step_gradients: For each baseline, its steps by outputs.
    """

    row_values: Matrix
    gradient: Matrix
    step_gradients: list[Matrix]


def compute_population_mean(
    distribution: RegressionDistribution, weights: Vector, summary: CurveSummary
) -> PopulationMean:
    """Differentiate the mean of `summary` under `weights`, which sum to 1."""
    parameters, eta = distribution.parameters, distribution.eta
    row_values = summary.evaluate(distribution)
    gradient = np.zeros((len(parameters.values), row_values.shape[1]))
    for period, predictor in np.ndindex(eta.shape[:2]):
        moved = eta.copy()
        moved[period, predictor] += DIFFERENCE_STEP
        slopes = (summary.evaluate(replace(distribution, eta=moved)) - row_values) / DIFFERENCE_STEP
        span = parameters.get_coefficient_slice(predictor)
        gradient[span] += np.einsum("ij,it->jt", distribution.designs[period], weights[:, None] * slopes, optimize=True)

    rows, row_weights = _select_representative_rows(distribution, weights, row_values[:, -1])
    sample = distribution.select_rows(rows)

    def differentiate(moved: Parameters) -> Matrix:
        """Return each stratum's term in the derivative along the move, as strata by outputs."""
        changes = summary.evaluate(replace(sample, parameters=moved)) - row_values[rows]
        strata = _get_strata(sample)
        return sum_by_group(changes, strata, strata.max() + 1, row_weights) / DIFFERENCE_STEP

    for index in range(parameters.coef.size, len(gradient)):
        if (se := np.sqrt(max(parameters.covariance[index, index], 0.0))) > 0:
            values, scale = parameters.values, min(se, 1.0)
            values[index] += DIFFERENCE_STEP * scale
            gradient[index] = differentiate(parameters.with_values(values)).sum(axis=0) / scale
    breakpoints = np.concatenate([summary.horizons.output_times, distribution.cuts])
    step_gradients = [
        _differentiate_steps(parameters, index, breakpoints, summary.horizons, differentiate)
        for index in range(len(parameters.baselines))
    ]
    for baseline, step_gradient in zip(parameters.baselines, step_gradients, strict=True):
        steps = baseline.steps * (baseline.variance != 0)  # a terminal step, which ends the curve, is not estimated
        gradient -= baseline.means.T @ sum_by_group(step_gradient, baseline.block_indices, len(baseline.means), steps)
    return PopulationMean(row_values, gradient, step_gradients)


def remove_predictor_noise[D: RegressionDistribution](distribution: D, weights: Vector) -> D:
    """Return `distribution` with linear predictors whose spread over the rows is that of the true predictors.

    Unbiased coefficients with covariance V add tr(V G) to the variance of a predictor, where G is the covariance of the
    columns. A curve is not linear in its predictor, so that excess would flatten the mean curve and attenuate every
    difference. The deviations from each stratum's mean are mapped linearly, from their covariance C to C less that
    noise. The means, which hold the treatment's effect, do not change. Nor does an offset, which has no noise.
    """
    parameters, eta, strata = distribution.parameters, distribution.eta, _get_strata(distribution)
    stratum_shares = weights / np.bincount(strata, weights)[strata]

    def centre_within_strata(matrix: Matrix) -> Matrix:
        return matrix - sum_by_group(matrix, strata, strata.max() + 1, stratum_shares)[strata]

    period_count, predictor_count = eta.shape[:2]
    size, width = period_count * predictor_count, parameters.coef.shape[1]
    offset = np.zeros(len(weights)) if distribution.offset is None else distribution.offset
    deviations = centre_within_strata(np.column_stack([*eta.reshape(size, -1), offset]))
    gram = linalg.compute_gram(centre_within_strata(np.hstack(distribution.designs)), weights)
    covariance = parameters.covariance[: parameters.coef.size, : parameters.coef.size]
    noise = np.zeros((size + 1, size + 1))
    noise[:size, :size] = np.einsum(
        "piqj,kimj->pkqm", gram.reshape((period_count, width) * 2), covariance.reshape((predictor_count, width) * 2)
    ).reshape(size, size)
    variances, axes = np.linalg.eigh(linalg.compute_gram(deviations, weights))
    is_varying = variances > 1e-10
    root, axes = np.sqrt(variances[is_varying]), axes[:, is_varying]
    noise_shares, directions = np.linalg.eigh((axes / root).T @ noise @ (axes / root))
    factors = np.sqrt(np.clip(1 - noise_shares, 0.0, 1.0))
    change = (axes / root) @ (directions * (factors - 1)) @ directions.T @ (axes * root).T
    return replace(distribution, eta=eta + (deviations @ change[:, :size]).T.reshape(eta.shape))


def _get_strata(distribution: RegressionDistribution) -> Index:
    return np.zeros(len(distribution), np.intp) if distribution.strata is None else distribution.strata


def _build_quadrature(distribution: RegressionDistribution, until: float) -> tuple[Vector, Vector]:
    """Return the nodes and weights of an integral from zero to `until`.

    A step function gets the midpoints between its jumps. For many rows only some of the jumps are used, which keeps
    the cost linear in the rows. A smooth curve gets Gauss-Legendre rules, on pieces that are shorter near zero.
    """
    jumps, order = distribution.jump_times, 1
    if len(jumps):
        edges = jumps[jumps < until]
        if len(edges) > (max_cells := max(MAX_EXACT_CELLS // len(distribution), MIN_TIME_CELLS)):
            edges = np.r_[edges[:: 2 * len(edges) // max_cells], np.linspace(0, until, max_cells // 2)]
    else:
        edges, order = np.r_[until * np.geomspace(1e-5, 0.1, 9), np.linspace(0, until, 11), distribution.cuts], 4
    edges = np.unique(np.r_[0.0, edges[edges < until], until])
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half_widths = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half_widths * (1 + nodes)).ravel(), (half_widths * weights).ravel()


def _select_representative_rows(
    distribution: RegressionDistribution, weights: Vector, key: Vector
) -> tuple[Index, Vector]:
    """Return a systematic sample of each stratum's rows in the order of `key`, and the weight that each stands for."""
    if len(weights) <= MAX_REPRESENTATIVE_ROWS:
        return np.arange(len(weights)), weights
    strata = _get_strata(distribution)
    order = np.lexsort((key, strata))
    cumulative = np.cumsum(weights[order])
    cells = np.floor((cumulative - weights[order] / 2) * MAX_REPRESENTATIVE_ROWS)
    starts = np.flatnonzero(np.diff(cells + strata[order], prepend=-1))
    totals = np.add.reduceat(weights[order], starts)
    return order[np.maximum(np.searchsorted(cumulative, np.cumsum(totals) - totals / 2), starts)], totals


def _differentiate_steps(
    parameters: Parameters,
    index: int,
    breakpoints: Vector,
    horizons: Horizons,
    differentiate: Callable[[Parameters], Matrix],
) -> Matrix:
    """Return the derivatives in the steps of baseline `index`, as steps by outputs.

    The steps of one block of time move together in all strata, since a row depends only on its own stratum's. Blocks
    end at `breakpoints`, so that the derivative of a survival probability is exact under proportional hazards.
    """
    grid, baseline = parameters.grids[index], parameters.baselines[index]
    is_used = grid.times <= horizons.output_times.max() * (1 + grid.tolerance)
    gradient = np.zeros((len(grid.times), len(horizons.output_times)))
    if not is_used.any():
        return gradient
    quantiles = np.quantile(grid.times[is_used], np.linspace(0, 1, STEP_BLOCK_COUNT + 1)[1:])
    blocks = np.searchsorted(np.unique(np.r_[quantiles, breakpoints]) * (1 + grid.tolerance), grid.times)
    strata = np.repeat(np.arange(len(grid.starts) - 1), np.diff(grid.starts))
    se = np.sqrt(np.abs(baseline.variance))
    steps = [other.steps for other in parameters.baselines]
    for block in np.unique(blocks[is_used]):
        members = np.flatnonzero(blocks == block)
        totals = np.maximum(np.bincount(strata[members], se[members]), 1e-300)
        steps[index] = baseline.steps + DIFFERENCE_STEP * se * (blocks == block)
        slopes = differentiate(parameters.with_steps(steps))
        members = members[strata[members] < len(slopes)]
        gradient[members] = slopes[strata[members]] / totals[strata[members], None]
    return gradient
