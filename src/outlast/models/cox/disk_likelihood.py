"""Cox's likelihood with its covariates on disk."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from outlast.families import CoxFamily, Family
from outlast.inference.baseline import Baseline
from outlast.inference.bias.inflation import Bias
from outlast.inference.design import Design
from outlast.inference.estimates import Estimates
from outlast.inference.mle import MleFit, find_infinite_coefficients, fit_mle
from outlast.inference.out_of_core.families import ColumnFamily, DiskCoxFamily
from outlast.inference.out_of_core.partitions import RiskSetPartitions
from outlast.inference.out_of_core.sweeps import Sweeper
from outlast.inference.parameters import Parameters
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix
from outlast.numerics.disk_matrix import DiskMatrix


@dataclass
class DiskCoxLikelihood(CoxLikelihood):
    """Vectors by row are in memory, so the replica correction works. There is no bootstrap."""

    partitions: RiskSetPartitions = field(kw_only=True)
    row_family: CoxFamily = field(kw_only=True)

    @cached_property
    def sweeper(self) -> Sweeper:
        return Sweeper(self.partitions, self.covariates.indices)

    @cached_property
    def X(self) -> Matrix:
        return cast(Matrix, DiskMatrix((len(self.sample), self.width), self.sweeper.iterate_blocks))

    @cached_property
    def family(self) -> CoxFamily:
        return DiskCoxFamily(self.row_family, self.sweeper)

    @property
    def suits_replica(self) -> bool:
        return True


@dataclass
class StreamingCoxLikelihood(DiskCoxLikelihood):
    """Maximum likelihood alone, which keeps no derivatives by row.

    Its baseline is left empty, to be computed once the sample has been freed.
    """

    mean_leverage = 0.0
    penalty_share = 0.0
    bootstrap_skip_reason = None

    @cached_property
    def family(self) -> CoxFamily:
        return self.row_family

    @cached_property
    def design(self) -> Design:
        sample, covariates, weights = self.sample, self.covariates, self.family.weight
        row_count, event_count = float(weights.sum()), float(self.event_count)
        if sample.frequencies is None:
            row_count, event_count = len(sample), sample.limit_to_patients(self.family.effective_size, self.event_rows)
        family = ColumnFamily(self.sweeper, weights, event_count, sample.groups, covariates.max_deviation)
        return Design(
            family=cast(Family, family),
            X=np.diag(covariates.max_deviation),
            variance=covariates.variance,
            max_deviation=covariates.max_deviation,
            groups=None,
            robust=sample.robust,
            patient_count=sample.patient_count,
            row_count=row_count,
        )

    @cached_property
    def _mle_with_size(self) -> tuple[MleFit, float]:
        fit = fit_mle(self.design)
        eta = linalg.matvec(self.X, fit.minimum.coef)
        if self.sample.strata is not None:
            eta = self.family.centre_columns(eta[:, None], self.family.weight)[:, 0]
        inverse_hessian = linalg.invert_cholesky(fit.minimum.cholesky_factor)
        infinite = find_infinite_coefficients(self.design, fit.minimum, inverse_hessian, self.family, eta)
        return replace(fit, estimates=replace(fit.estimates, is_infinite=infinite)), (
            linalg.dot(eta, eta) / len(eta)
        ) ** 0.5

    @cached_property
    def mle(self) -> MleFit:
        return self._mle_with_size[0]

    def compute_predictor_size(self, predictor: int) -> float:
        return float(self._mle_with_size[1])

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        return self._build_parameters(estimates[0].coef, Baseline.from_steps(np.zeros(0)), estimates[0].covariance)

    def anonymize(self, parameters: Parameters) -> Parameters:
        return parameters
