"""The survival curves of a parametric model."""

from dataclasses import dataclass

import numpy as np

from outlast.families.distributions import EXTREME_VALUE
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.inference.parameters import compute_risks
from outlast.models.regression.distribution import RegressionDistribution
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.exponential import fill_survival


@dataclass(frozen=True)
class ParametricDistribution(RegressionDistribution):
    baseline: ParametricBaseline

    @property
    def gamma(self) -> Vector:
        return self.baseline.convert_to_gamma(self.parameters.nuisance)

    def add_offset(self, eta: Matrix) -> Matrix:
        return eta if self.offset is None else eta + self.baseline.convert_offset(self.gamma, self.offset)

    def compute_period_hazards(self, eta: Matrix, times: Matrix) -> Matrix:
        strata = None if self.strata is None else self.strata[:, None]
        return self.baseline.compute_cumulative_hazard(self.gamma, times, self.add_offset(eta)[0][:, None], strata)[
            None
        ]

    def compute_survival(self, times: Vector) -> Matrix:
        baseline = self.baseline
        if baseline.distribution.standard != EXTREME_VALUE or baseline.stratum_count or len(self.cuts):
            return super().compute_survival(times)
        hazard = baseline.compute_cumulative_hazard(self.gamma, times, np.zeros(1))
        table = np.empty((len(self), len(times)))
        fill_survival(table, np.arange(len(table)), compute_risks(self.add_offset(self.eta[0])).T, hazard[None])
        return table

    def compute_quantiles(self, hazard: float) -> Vector:
        def find_times(eta: Matrix, hazards: Vector) -> Vector:
            return self.baseline.invert_cumulative_hazard(self.gamma, hazards, self.add_offset(eta)[0], self.strata)

        quantiles = find_times(self.eta[0], np.array([hazard]))
        for eta, start in zip(self.eta[1:], self.cuts, strict=True):
            # Rows that have not reached `hazard` by the start of this period get the time at which it would.
            at_start = np.array([[start]])
            remaining = hazard - self.compute_cumulative_hazard(at_start)[:, 0]
            targets = np.maximum(remaining, 1e-300) + self.compute_period_hazards(eta, at_start)[0, :, 0]
            quantiles = np.where(remaining > 0, find_times(eta, targets), quantiles)
        return quantiles
