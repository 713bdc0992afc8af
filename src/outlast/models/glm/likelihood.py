"""Likelihoods of independent rows, whose nuisance parameters are an intercept or thresholds."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from outlast.families import InterceptFamily, InterceptPoint
from outlast.inference.bias.inflation import Bias, Inflation, NoisyPredictor
from outlast.inference.estimates import Estimates
from outlast.inference.likelihood import Inference
from outlast.inference.mle import compute_influence
from outlast.inference.parameters import Parameters, join_covariance
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector


@dataclass
class GlmLikelihood[F: InterceptFamily](ProfileLikelihood[F]):
    """`Parameters.nuisance` has the intercepts at the covariates' means.

    A subclass gives `build_family`, `solve_true_intercepts` and `simulate_study`.
    """

    @abstractmethod
    def solve_true_intercepts(self, predictor: NoisyPredictor) -> Vector:
        """Return the intercepts that fit the outcome's mean, averaged over what is unknown of each row's predictor."""

    @property
    def has_intercept(self) -> bool:
        return self.covariates.centre is None

    @property
    def max_width(self) -> int:
        return int(self.sample.patient_count) - self.has_intercept

    @property
    def residual_df(self) -> float:
        """The degrees of freedom of the intercept's test in a model without covariates."""
        return np.inf

    @property
    def constants(self) -> Vector:
        return np.zeros(0)

    @property
    def mle_parameters(self) -> Parameters:
        return self.build_mle_parameters(self.mle.estimates, 1.0)

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        if bias is None:
            return self.build_mle_parameters(estimates[0], 1.0)
        return self.correct_parameters(bias.inflations[0], estimates[0])

    def build_mle_parameters(self, estimates: Estimates, sandwich_factor: float) -> Parameters:
        """Return the maximum-likelihood intercepts beside `estimates`. Their sandwich terms are scaled by a factor."""
        minimum, design = self.mle.minimum, self.design
        covariance, cross_covariance = self._compute_intercept_covariance(minimum.point), None
        if design.robust:
            inverse_hessian = linalg.invert_cholesky(minimum.cholesky_factor)
            influence = compute_influence(self.mle_objective, minimum.point, inverse_hessian, design)
            cross_covariance = sandwich_factor * self._compute_intercept_influence(minimum.point).T @ influence
            covariance = sandwich_factor * covariance
        return self._join_intercepts(estimates, minimum.point.intercepts, minimum.point, covariance, cross_covariance)

    def correct_parameters(self, inflation: Inflation, estimates: Estimates) -> Parameters:
        """The intercepts' covariance is taken at a predictor as large as the true one."""
        fit = self.stabilised
        point = self.family.evaluate(fit.fitted * inflation.signal / max(fit.predictor_variance, 1e-300) ** 0.5)
        intercepts = self.solve_true_intercepts(self.estimate_true_predictor(inflation))
        return self._join_intercepts(estimates, intercepts, point, self._compute_intercept_covariance(point), None)

    def estimate_penalised_parameters(self, coef: Vector, predictor: NoisyPredictor | None) -> Parameters:
        if predictor is None:
            return Parameters(
                coef[None], self.family.evaluate(linalg.matvec(self.X, coef)).intercepts, constants=self.constants
            )
        return Parameters(coef[None], self.solve_true_intercepts(predictor), constants=self.constants)

    def fit_predictor(self, coef: Matrix, scores: Sequence[Matrix], parameters: Parameters) -> Parameters:
        intercepts = np.mean([self.family.evaluate(table[0]).intercepts for table in scores], axis=0)
        return replace(parameters, coef=coef, nuisance=intercepts)

    def report(self, inference: Inference, centre: Vector, offset_centre: float) -> Inference:
        """The summary's intercepts are where every covariate and the offset are zero."""
        parameters = replace(inference.parameters, covariance=np.zeros((0, 0)))
        if not self.has_intercept:
            return replace(inference, parameters=parameters)
        sign, count = self.family.intercept_sign, len(parameters.nuisance)
        jacobian = np.hstack([np.tile(-sign * centre, (count, 1)), np.eye(count)])

        def prepend_intercepts(estimates: Estimates, source: Parameters) -> tuple[Estimates]:
            values = jacobian @ source.values - sign * offset_centre
            return (estimates.prepend_intercepts(values, jacobian, source.covariance, self.residual_df),)

        return replace(
            inference,
            estimates=prepend_intercepts(inference.estimates[0], inference.parameters),
            mle=prepend_intercepts(inference.mle[0], inference.mle_parameters),
            parameters=parameters,
        )

    def _compute_intercept_influence(self, point: InterceptPoint) -> Matrix:
        return self.design.sum_scores(
            self.family.compute_intercept_scores(point) @ self.family.compute_intercept_covariance(point)
        )

    def _compute_intercept_covariance(self, point: InterceptPoint) -> Matrix:
        """Return it as if the coefficients were known."""
        if self.design.robust:
            return linalg.compute_gram(self._compute_intercept_influence(point))
        return self.dispersion * self.family.compute_intercept_covariance(point)

    def _join_intercepts(
        self,
        estimates: Estimates,
        intercepts: Vector,
        point: InterceptPoint,
        covariance: Matrix,
        cross_covariance: Matrix | None,
    ) -> Parameters:
        """The intercepts' error is one with `covariance`, less their sensitivity at `point` times the coefficients'."""
        sensitivity = self.family.compute_intercept_sensitivity(self.design.X, point)
        joint = join_covariance(estimates.covariance, covariance, sensitivity, cross_covariance)
        if self.covariates.centre is not None:  # predictions are made from centred columns
            intercepts = np.array([self.covariates.centre[self.covariates.indices] @ estimates.coef])
        return Parameters(estimates.coef[None], intercepts, joint, constants=self.constants, dispersion=self.dispersion)
