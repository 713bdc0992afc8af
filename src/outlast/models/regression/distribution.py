"""The survival distribution that a regression predicts for new rows.

It is a mixture of components, each with a cumulative hazard. By default there is one component, whose hazard is a sum
over the baselines of steps times a relative risk. With effects by period, each period has its own linear predictors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from outlast.inference.parameters import Parameters, compute_risks
from outlast.models.prediction import SurvivalDistribution
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, RowSelection, Vector
from outlast.numerics.exponential import fill_survival
from outlast.numerics.sparse_matrix import SparseMatrix

DIFFERENCE_STEP = 1e-4  # in standard errors
MAX_HAZARD = 1e3  # in the delta method
CACHED_CELLS = 200_000  # of a table of curves, computed at a time


@dataclass(frozen=True)
class RegressionDistribution(SurvivalDistribution):
    """Attributes:
    designs: The rows' centred columns in each period.
    cuts: The times between periods.
    eta: Periods by linear predictors by rows, without `offset`.
    """

    parameters: Parameters
    designs: Sequence[Matrix]
    cuts: Vector
    strata: Index | None
    offset: Vector | None
    eta: Matrix

    def __len__(self) -> int:
        return self.eta.shape[2]

    # What a model can override

    def add_offset(self, eta: Matrix) -> Matrix:
        """Return the linear predictors that the hazards use, from `eta` of one period or of all."""
        return eta if self.offset is None else eta + self.offset

    def list_component_steps(self) -> list[list[Vector]]:
        """Return the steps of each baseline for each component. The linear predictors are in the same order."""
        return [[baseline.steps for baseline in self.parameters.baselines]]

    def compute_period_hazards(self, eta: Matrix, times: Matrix) -> Matrix:
        """Return components by rows by times, if the linear predictors `eta` held from time zero."""
        risks = iter(compute_risks(self.add_offset(eta)))
        return np.array(
            [
                sum(next(risks)[:, None] * self.sum_steps(index, steps, times) for index, steps in enumerate(baselines))
                for baselines in self.list_component_steps()
            ]
        )

    def mix_hazards(self, hazards: Matrix) -> Matrix:
        """Return each row's cumulative hazard, from those of its components."""
        return hazards[0]

    def compute_survival(self, times: Vector) -> Matrix:
        table, block_size = np.empty((len(self), len(times))), CACHED_CELLS // max(len(times), 1) + 1
        for start in range(0, len(table), block_size):
            rows = slice(start, start + block_size)
            table[rows] = np.exp(-self.select_rows(rows).compute_cumulative_hazard(times[None]))
        return table

    def compute_hazard_variance(self, times: Vector, eta_covariance: Matrix | None) -> tuple[Matrix, Matrix]:
        """Return the cumulative hazard and its variance, by the delta method with finite differences.

        `eta_covariance` is the further covariance of each row's predictors in all periods, from missing covariates.
        """
        hazard = np.minimum(self.compute_cumulative_hazard(times[None]), MAX_HAZARD)

        def compute_slopes(moved: Self) -> Matrix:
            return (np.minimum(moved.compute_cumulative_hazard(times[None]), MAX_HAZARD) - hazard) / DIFFERENCE_STEP

        variance = np.zeros(hazard.shape)
        for parameters in perturb_parameters(self.parameters):
            variance += compute_slopes(self.with_parameters(parameters)) ** 2
        if eta_covariance is not None:
            steps = DIFFERENCE_STEP * np.eye(eta_covariance.shape[1]).reshape(-1, *self.eta.shape[:2], 1)
            slopes = np.array([compute_slopes(replace(self, eta=self.eta + step)) for step in steps])
            variance += np.einsum("kit,ikm,mit->it", slopes, eta_covariance, slopes)
        return hazard, variance

    # What follows from those

    @cached_property
    def jump_times(self) -> Vector:
        return np.unique(np.concatenate([np.zeros(0), *(grid.times for grid in self.parameters.grids)]))

    def compute_component_hazards(self, times: Matrix) -> Matrix:
        ends = np.append(self.cuts, np.inf)
        hazards = self.compute_period_hazards(self.eta[0], np.minimum(times, ends[0]))
        for eta, start, end in zip(self.eta[1:], self.cuts, ends[1:], strict=True):
            at_start = self.compute_period_hazards(eta, np.array([[start]]))
            hazards = hazards + self.compute_period_hazards(eta, np.clip(times, start, end)) - at_start
        return hazards

    def compute_cumulative_hazard(self, times: Matrix) -> Matrix:
        return self.mix_hazards(self.compute_component_hazards(times))

    def mix_path_hazards(self, hazards: Matrix) -> Matrix:
        return self.select_rows(slice(1)).mix_hazards(hazards)

    def with_parameters(self, parameters: Parameters) -> Self:
        return replace(self, parameters=parameters, eta=compute_period_predictors(parameters, self.designs))

    def select_rows(self, rows: RowSelection) -> Self:
        return replace(
            self,
            designs=[design[rows] for design in self.designs],
            strata=None if self.strata is None else self.strata[rows],
            offset=None if self.offset is None else self.offset[rows],
            eta=self.eta[..., rows],
        )

    def iterate_strata(self) -> Iterator[tuple[int, Index]]:
        """Yield each stratum that occurs, with its rows."""
        if self.strata is None:
            yield 0, np.arange(len(self))
        elif len(self):
            order = np.argsort(self.strata, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(self.strata[order])) + 1):
                yield int(self.strata[rows[0]]), rows

    def sum_steps(self, baseline: int, steps: Vector, times: Matrix) -> Matrix:
        """Return the sums of `steps` up to `times`, in each row's stratum."""
        grid = self.parameters.grids[baseline]
        if self.strata is None:
            return grid.sum_steps(steps, times)
        totals = np.empty((len(self), times.shape[1]))
        for stratum, rows in self.iterate_strata():
            totals[rows] = grid.sum_steps(steps, times if len(times) == 1 else times[rows], stratum)
        return totals

    def sum_steps_by_period(self, baseline: int, steps: Matrix, times: Vector, stratum: int) -> Matrix:
        """Return the sums of `steps` up to `times` that fall in each period, as periods by times."""
        grid = self.parameters.grids[baseline]
        totals = [grid.sum_steps(steps, np.minimum(times, end), stratum) for end in (*self.cuts, np.inf)]
        return np.diff(totals, axis=0, prepend=0.0)

    def compute_component_risks(self, component: int) -> Matrix:
        """Return the relative risks of one component, as (baselines times periods) by rows."""
        count = len(self.parameters.grids)
        eta = self.add_offset(self.eta)[:, component * count : (component + 1) * count]
        return compute_risks(eta.swapaxes(0, 1).reshape(count * len(eta), len(self)))

    def compute_component_totals(self, steps: Sequence[Vector], times: Vector, stratum: int) -> Matrix:
        """Return the baseline hazards that multiply `compute_component_risks`, as its rows by `times`."""
        return np.concatenate([self.sum_steps_by_period(*baseline, times, stratum) for baseline in enumerate(steps)])

    def iterate_component_survivals(self, times: Vector, complement: bool = False) -> Iterator[Matrix]:
        """Yield each component's curves or, with `complement`, one less them."""
        for component, steps in enumerate(self.list_component_steps()):
            table, risks = np.empty((len(self), len(times))), self.compute_component_risks(component).T
            for stratum, rows in self.iterate_strata():
                fill_survival(table, rows, risks, self.compute_component_totals(steps, times, stratum), complement)
            yield table


class ProportionalHazardsDistribution(RegressionDistribution):
    """One baseline hazard times one relative risk, whose quantiles and variance have closed forms."""

    def compute_survival(self, times: Vector) -> Matrix:
        return next(self.iterate_component_survivals(times))

    def compute_quantiles(self, hazard: float) -> Vector:
        steps, risks, quantiles = (
            self.parameters.baselines[0].steps,
            self.compute_component_risks(0),
            np.zeros(len(self)),
        )
        for stratum, rows in self.iterate_strata():
            # The baseline hazard that each row accrues, period by period, before its own reaches `hazard`.
            remaining, accrued = np.full(len(rows), hazard), np.zeros(len(rows))
            period_totals = self.sum_steps_by_period(0, steps, np.array([np.inf]), stratum)[:, 0]
            for period_risks, available in zip(risks[:, rows], [*period_totals[:-1], np.inf], strict=True):
                increment = np.minimum(remaining / period_risks, available)
                accrued += increment
                remaining = np.maximum(remaining - increment * period_risks, 0)
            quantiles[rows] = self.parameters.grids[0].find_crossing_times(steps, accrued, stratum)
        return quantiles

    def compute_hazard_variance(self, times: Vector, eta_covariance: Matrix | None) -> tuple[Matrix, Matrix]:
        covariance, baseline = self.parameters.covariance, self.parameters.baselines[0]
        risks = self.compute_component_risks(0).T
        hazard, variance = np.zeros((2, len(self), len(times)))
        step_slopes = baseline.steps[:, None] * baseline.means[baseline.block_indices]
        for stratum, rows in self.iterate_strata():
            totals = self.sum_steps_by_period(0, baseline.steps, times, stratum)
            slopes = self.sum_steps_by_period(0, step_slopes, times, stratum)
            hazard[rows] = risks[rows] @ totals
            total = risks[rows] ** 2 @ self.sum_steps_by_period(0, baseline.variance, times, stratum)
            for k, design in enumerate(self.designs):
                left, left_slopes = design[rows], slopes[k] @ covariance
                for m, other in enumerate(self.designs):
                    # (x_k total_k - slope_k)' covariance (x_m total_m - slope_m), without a rows x times x p array
                    eta_variance = _compute_bilinear_forms(left, covariance, other[rows] if m != k else left)
                    if eta_covariance is not None:
                        eta_variance += eta_covariance[rows, k, m]
                    terms = np.outer(eta_variance, totals[k] * totals[m]) + np.sum(left_slopes * slopes[m], axis=1)
                    terms -= 2 * totals[k] * linalg.matmul(left, covariance @ slopes[m].T)
                    total += (risks[rows, k] * risks[rows, m])[:, None] * terms
            variance[rows] = total
        return hazard, variance


def _compute_bilinear_forms(left: Matrix, matrix: Matrix, right: Matrix) -> Vector:
    """Return x' matrix z for each row x of `left` and z of `right`."""
    if not isinstance(left, SparseMatrix):
        return np.sum(left @ matrix * right, axis=1)
    forms = left.compute_quadratic_forms(matrix)
    if right is left:
        return forms
    return (forms + right.compute_quadratic_forms(matrix) - (left - right).compute_quadratic_forms(matrix)) / 2


def compute_period_predictors(parameters: Parameters, designs: Sequence[Matrix]) -> Matrix:
    return np.array([parameters.compute_predictors(design) for design in designs])


def perturb_parameters(parameters: Parameters) -> Iterator[Parameters]:
    """Yield `parameters` moved by `DIFFERENCE_STEP` along each independent direction of their error."""
    se = np.sqrt(np.maximum(parameters.covariance.diagonal(), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(parameters.covariance / np.outer(se, se))
    for move in (DIFFERENCE_STEP * se[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))).T:
        steps = [
            baseline.steps * compute_risks(-baseline.means @ move)[baseline.block_indices]
            for baseline in parameters.baselines
        ]
        yield parameters.with_values(parameters.values + move).with_steps(steps)
    for index, (grid, baseline) in enumerate(zip(parameters.grids, parameters.baselines, strict=True)):
        errors = [
            np.diff(np.sqrt(np.abs(np.cumsum(baseline.variance[span]))), prepend=0.0) for span in grid.stratum_slices
        ]
        steps = [other.steps for other in parameters.baselines]
        steps[index] = baseline.steps + DIFFERENCE_STEP * np.concatenate(errors)
        yield parameters.with_steps(steps)
