"""Confidence limits for state probabilities.

The errors of the log hazards are about normal. With many covariates they are too large for the delta method, since a
probability is far from linear in them, and that of a transient state is not even monotonic. So the limits are those of
the likelihood ratio under that normal approximation: the extremes of the probability over the log hazards within
1.96 standard errors of their estimates. For one transition, this is the log-log interval.

`limit_search` finds the extremes on a coarse grid. They are then moved by the grid's error at the estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit, logit, ndtri

from outlast.inference.baseline import Baseline
from outlast.inference.parameters import compute_risks
from outlast.models.multistate.hazard_cells import assign_cells
from outlast.models.multistate.limit_search import search_limits
from outlast.models.multistate.prediction import BEFORE_ZERO, Start, TransitionHazards
from outlast.models.multistate.result import MultiStateResult
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.parallel import map_row_blocks

MAX_FACTORS = 16  # of the covariance that the coefficients give the baselines. The rest counts as independent
CELL_HAZARD = 0.05  # of all transitions together, if the clock runs on
CELL_COUNT_RANGE = (32, 400)
CELLS_PER_STAY = 8  # in the shortest median stay, if the clock restarts
BATCH_SIZE = 1024
MIN_PROBABILITY = 1e-14


class _Predictor(NamedTuple):
    """One transition's linear predictor is `design` times the parameters in `span`.

    The columns of `baseline.means` are the parameters in `means_span`.
    """

    design: Matrix
    span: slice
    baseline: Baseline
    means_span: slice


class _Grid(NamedTuple):
    """Cell c is (starts[c], stops[c]] on the model's clock. `limit_search` describes the other two."""

    starts: Vector
    stops: Vector
    step_count: int
    first_cell: int


@dataclass(frozen=True)
class HazardEstimates:
    """The unbiased estimates of some rows' `hazards`, with the `covariance` of the parameters behind them.

    `imputation_covariance` is what missing covariates add to that of each row's linear predictors.
    """

    hazards: TransitionHazards
    predictors: Sequence[_Predictor]
    covariance: Matrix
    imputation_covariance: Matrix | None

    @classmethod
    def from_result(
        cls, result: MultiStateResult, X: Matrix, offset: Vector | None, strata: Index, imputed: Matrix | None
    ) -> HazardEstimates:
        """`X` is the fitted columns. A penalised transition has the rows' risk scores as its only covariate."""
        uses_scores = result.transitions.uses_scores
        sources = [] if uses_scores.all() else [(result.parameters, X, np.arange(len(uses_scores)))]
        if result.score_model is not None:
            scores = np.ascontiguousarray(result.predictor.compute_predictors(X)[uses_scores].T)
            sources.append((result.score_model, scores, np.flatnonzero(uses_scores)))
        predictors, grids, eta, start = {}, {}, np.zeros((len(X), len(uses_scores))), 0
        for parameters, design, transitions in sources:
            means_span = slice(start, start + parameters.coef.size)
            eta[:, transitions] = parameters.compute_predictors(design).T
            for index, transition in enumerate(transitions.tolist()):
                span = slice(start, start := start + design.shape[1])
                predictors[transition] = _Predictor(design, span, parameters.baselines[index], means_span)
                grids[transition] = parameters.grids[index]
        ordered = [predictors[index] for index in range(len(uses_scores))]
        hazards = TransitionHazards(
            result.transitions,
            [grids[index] for index in range(len(uses_scores))],
            [predictor.baseline.steps for predictor in ordered],
            compute_risks(eta if offset is None else eta + offset[:, None]),
            strata,
        )
        covariance = block_diag(*(parameters.covariance for parameters, _, _ in sources))
        if imputed is not None:
            imputed = imputed * np.outer(~uses_scores, ~uses_scores)
        return cls(hazards, ordered, np.nan_to_num(covariance, posinf=0.0, neginf=0.0), imputed)

    def compute_limits(self, start: Start, times: Vector, level: float) -> tuple[Matrix, Matrix]:
        """Return the lower and the upper limits, each as rows by `times` by states."""
        estimates = self.hazards.compute_occupancy(start, times)
        coarse = np.repeat(estimates[..., None], 3, axis=3)
        for stratum, duration, rows in self.hazards.iterate_groups(start):
            for index, time in enumerate(times.tolist()):
                if (grid := self._choose_grid(stratum, start, duration, time)) is not None:
                    coarse[rows, index] = self._search(stratum, rows, start, grid, float(ndtri((1 + level) / 2)))
        lower, centre, upper = np.moveaxis(logit(np.clip(coarse, MIN_PROBABILITY, 1 - MIN_PROBABILITY)), 3, 0)
        error = logit(np.clip(estimates, MIN_PROBABILITY, 1 - MIN_PROBABILITY)) - centre
        # On the logit scale, the error at an extreme estimate would be far too large for a moderate limit.
        lower, upper = (
            np.where(
                limit == centre, estimates, expit(limit + error * np.minimum((1 + abs(limit)) / (1 + abs(centre)), 1))
            )
            for limit in (lower, upper)
        )
        return np.minimum(lower, estimates), np.maximum(upper, estimates)

    @cached_property
    def _root(self) -> Matrix:
        """A matrix whose product with its own transpose is `covariance`."""
        se = np.sqrt(np.maximum(self.covariance.diagonal(), 1e-300))
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariance / np.outer(se, se))
        return se[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))

    @cached_property
    def _predictor_covariances(self) -> Matrix:
        """Rows by transitions by transitions."""
        count = len(self.predictors)
        result = np.zeros((len(self.hazards.risks), count, count))
        for k, m in combinations_with_replacement(range(count), 2):
            first, second = self.predictors[k], self.predictors[m]
            if (block := self.covariance[first.span, second.span]).any():
                products = linalg.matmul(first.design, np.ascontiguousarray(block))
                result[:, k, m] = result[:, m, k] = np.einsum("ij,ij->i", products, second.design)
        return result if self.imputation_covariance is None else result + self.imputation_covariance

    def _choose_grid(self, stratum: int, start: Start, duration: float, time: float) -> _Grid | None:
        """Return None if no transition can occur by `time`."""
        if self.hazards.transitions.clock == "forward":
            cells = self.hazards.tabulate(stratum, start.time, np.array([time]))
            if not len(cells.times):
                return None
            sizes = np.minimum(cells.increments.sum(axis=1), 1.0) + 1e-300
            count = np.clip(sizes.sum() / CELL_HAZARD, *CELL_COUNT_RANGE)
            codes = assign_cells(sizes * (count / sizes.sum()))
            stops = np.append(cells.times[:-1][np.diff(codes) > 0], time)
            return _Grid(np.append(start.time, stops[:-1]), stops, len(stops), 0)
        if (horizon := time - start.origin) <= 0 and start.time != BEFORE_ZERO:
            return None
        cells, sources = (
            self.hazards.tabulate(stratum, BEFORE_ZERO, np.array([horizon])),
            self.hazards.transitions.sources,
        )
        is_past_median = (cells.increments @ (sources[:, None] == sources)).cumsum(axis=0).max(axis=1) > np.log(2)
        median_stay = max(cells.times[is_past_median].min(initial=horizon), 1e-300)
        step_count = int(np.clip(CELLS_PER_STAY * horizon / median_stay, *CELL_COUNT_RANGE))
        edges = np.linspace(0.0, horizon, step_count + 1)
        starts, stops = np.append(BEFORE_ZERO, edges[1:-1]), edges[1:]
        if not duration:
            return _Grid(starts, stops, step_count, 0)
        shifted = edges + duration
        return _Grid(np.append(starts, shifted[:-1]), np.append(stops, shifted[1:]), step_count, step_count)

    def _sum_cells(self, stratum: int, grid: _Grid) -> tuple[Matrix, Matrix, Matrix]:
        """Return each cell's baseline hazard, the variance of its logarithm, and its mean of the covariates."""
        shape = len(self.predictors), len(grid.stops)
        hazards, variance, means = np.zeros(shape), np.zeros(shape), np.zeros((*shape, len(self.covariance)))
        for k, (times, (_, _, baseline, means_span)) in enumerate(
            zip(self.hazards.grids, self.predictors, strict=True)
        ):
            span = times.stratum_slices[stratum]
            first, last = (
                span.start + np.searchsorted(times.times[span], bounds * (1 + times.tolerance), side="right")
                for bounds in (grid.starts, grid.stops)
            )
            counts = last - first
            cells = np.repeat(np.arange(len(counts)), counts)
            indices = np.arange(len(cells)) + (first - counts.cumsum() + counts)[cells]
            steps = baseline.steps[indices]
            hazards[k] = np.bincount(cells, steps, len(counts))
            totals = np.maximum(hazards[k], 1e-150)
            variance[k] = np.maximum(np.bincount(cells, baseline.variance[indices], len(counts)), 0.0) / totals**2
            step_means = baseline.means[baseline.block_indices[indices]]
            means[k, :, means_span] = sum_by_group(step_means, cells, len(counts), steps / totals[cells])
        return hazards, variance, means.reshape(hazards.size, -1)

    def _search(self, stratum: int, rows: Index, start: Start, grid: _Grid, critical_value: float) -> Matrix:
        """Return `rows` by states by (lower limit, estimate, upper limit), on the coarse `grid`."""
        hazards, variance, means = self._sum_cells(stratum, grid)
        whitened = -means @ self._root
        importance = np.sqrt(hazards / np.maximum(hazards.sum(axis=1, keepdims=True), 1e-300)).reshape(-1, 1)
        directions = np.linalg.svd(importance * whitened, full_matrices=False)[2][:MAX_FACTORS]
        loadings = np.ascontiguousarray(directions @ whitened.T)
        variance += np.maximum(np.sum(whitened**2, axis=1) - np.sum(loadings**2, axis=0), 0.0).reshape(hazards.shape)
        cross = np.stack(
            [design[rows] @ (self._root[span] @ directions.T) for design, span, _, _ in self.predictors], 1
        )
        row_covariances, transitions = self._predictor_covariances[rows], self.hazards.transitions
        layout = (
            transitions.sources,
            transitions.targets,
            grid.step_count,
            grid.first_cell,
            transitions.clock == "reset",
        )
        result = np.empty((len(rows), start.probabilities.shape[1], 3))

        def fill_block(block: slice) -> None:
            for first in range(block.start, block.stop, BATCH_SIZE):
                batch = slice(first, min(first + BATCH_SIZE, block.stop))
                identity = np.tile(np.eye(len(directions)), (len(row_covariances[batch]), 1, 1))
                covariances = np.block(
                    [[row_covariances[batch], cross[batch]], [cross[batch].transpose(0, 2, 1), identity]]
                )
                risks, initial, covariances = map(
                    np.ascontiguousarray,
                    (self.hazards.risks[rows[batch]], start.probabilities[rows[batch]], covariances),
                )
                arrays = risks, initial, covariances, result[batch]
                search_limits(hazards, variance, loadings, *layout, critical_value, *arrays)

        map_row_blocks(fill_block, len(rows), 500 * hazards.size)
        return result
