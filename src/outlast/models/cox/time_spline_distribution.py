"""The survival curves of a Cox model whose effects are splines in time."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from outlast.data.time_spline import TimeSpline
from outlast.inference.parameters import compute_risks
from outlast.models.regression.distribution import RegressionDistribution
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.curve_interpolation import CurveInterpolator


@dataclass(frozen=True)
class TimeSplineDistribution(RegressionDistribution):
    """`designs` and `eta` are at the knots of `spline`. Each step of the baseline has the risk at its own time."""

    spline: TimeSpline

    def compute_component_hazards(self, times: Matrix) -> Matrix:
        return self._sum_risks(self.parameters.baselines[0].steps, times)[None]

    def compute_survival(self, times: Vector) -> Matrix:
        return np.exp(-self.compute_cumulative_hazard(times[None]))

    def compute_hazard_variance(self, times: Vector, eta_covariance: Matrix | None) -> tuple[Matrix, Matrix]:
        """The steps' own variances are summed exactly, since no one risk multiplies them all."""
        (baseline,) = self.parameters.baselines
        known_steps = replace(self.parameters, baselines=(replace(baseline, variance=0 * baseline.variance),))
        without_steps = replace(self, parameters=known_steps)
        hazard, variance = RegressionDistribution.compute_hazard_variance(without_steps, times, eta_covariance)
        return hazard, variance + self._sum_risks(baseline.variance, times[None], power=2)

    @cached_property
    def _interpolators(self) -> dict[int, CurveInterpolator]:
        return {}

    def _sum_risks(self, steps: Vector, times: Matrix, power: int = 1) -> Matrix:
        """Return each row's sum of `steps` times its risk to `power`, up to `times`."""
        grid, eta = self.parameters.grids[0], power * self.add_offset(self.eta)[:, 0].T
        totals = np.zeros((len(self), times.shape[1]))
        for stratum, rows in self.iterate_strata():
            span = grid.stratum_slices[stratum]
            if span.stop == span.start:
                continue
            if stratum not in self._interpolators:
                interpolator = CurveInterpolator(grid.times[span], self.spline.knots, self.spline.compute_basis)
                self._interpolators[stratum] = interpolator
            row_times = times if len(times) == 1 else times[rows]
            counts = np.searchsorted(grid.times[span], row_times * (1 + grid.tolerance), side="right")
            totals[rows] = _sum_leading_steps(self._interpolators[stratum], eta[rows], steps[span], counts)
        return totals


def _sum_leading_steps(interpolator: CurveInterpolator, eta: Matrix, steps: Vector, counts: Index) -> Matrix:
    """Return the sums of risk times the first `counts` of `steps`. `counts` has one row, or one for each of `eta`."""
    first, last = np.zeros(len(eta), np.intp), np.full(len(eta), interpolator.interval_count)
    rule = interpolator.build_rule(interpolator.count_pieces(eta, first, last))
    bounds = np.searchsorted(rule.pieces, np.arange(len(rule.node_basis) + 1))
    totals, completed = np.zeros((len(eta), counts.shape[1])), np.zeros(len(eta))
    for node_basis, start, stop in zip(rule.node_basis, bounds[:-1], bounds[1:], strict=True):
        if start >= counts.max(initial=0):
            break
        risks = compute_risks(linalg.matmul(eta, node_basis))
        cumulative = np.cumsum(rule.weights[start:stop] * steps[start:stop, None], axis=0)
        rows, columns = np.nonzero((counts > start) & (counts <= stop))
        node_totals = cumulative[counts[rows, columns] - start - 1]
        if len(counts) == 1:
            totals[:, columns] = completed[:, None] + linalg.matmul(risks, node_totals.T)
        else:
            totals[rows, columns] = completed[rows] + np.einsum("im,im->i", risks[rows], node_totals)
        completed += linalg.matvec(risks, cumulative[-1])
    return np.maximum(totals, 0.0)
