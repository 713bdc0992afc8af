"""The survival distribution that a deep model predicts for new rows."""

from dataclasses import dataclass

import numpy as np

from outlast.data import step_function
from outlast.models.deep.model import DeepModel
from outlast.models.deep.preprocessing import Covariates
from outlast.models.prediction import SurvivalDistribution
from outlast.numerics.arrays import Matrix, Vector


@dataclass(frozen=True)
class DeepDistribution(SurvivalDistribution):
    """Quantiles and restricted means do not extrapolate beyond the end of follow-up."""

    model: DeepModel
    covariates: Covariates

    def __len__(self) -> int:
        return self.covariates.row_count

    def compute_cumulative_hazard(self, times: Matrix) -> Matrix:
        if len(times) != 1:
            return -self.model.compute_log_survival(self.covariates, times)
        return -make_nonincreasing(self.model.compute_log_survival(self.covariates, times[0]), times[0])

    def compute_quantiles(self, hazard: float) -> Vector:
        quantiles = self.model.compute_quantile(self.covariates, -np.expm1(-hazard))
        return np.where(quantiles > self.model.roles.last_time, np.inf, quantiles)

    def predict_restricted_mean(self, until: float) -> Vector:
        last_time = self.model.roles.last_time
        if (excess := step_function.check_until(until) - last_time) <= 0:
            return super().predict_restricted_mean(until)
        return super().predict_restricted_mean(last_time) + excess * self.compute_survival(np.array([last_time]))[:, 0]


def make_nonincreasing(values: Matrix, times: Vector) -> Matrix:
    """Remove, in place, any increase over `times`, which single-precision rounding can cause."""
    order = times.argsort(kind="stable")
    values[:, order] = np.minimum.accumulate(values[:, order], axis=1)
    return values
