"""Linear regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils import RegressorTags, Tags
lazy from sklearn.metrics import r2_score

from outlast.data.encoding import Frame
from outlast.data.sample import Sample
from outlast.data.target import Target, build_numeric_target
from outlast.families import LinearFamily
from outlast.families.no_intercept import NoInterceptLinearFamily
from outlast.inference.bias.inflation import Bias, Inflation, NoisyPredictor
from outlast.inference.config import (
    Alpha,
    Blocks,
    ColumnSelection,
    Correction,
    Imputations,
    Missing,
    Penalty,
    RandomState,
)
from outlast.inference.dataset import Dataset
from outlast.inference.estimates import Estimates
from outlast.inference.likelihood import Inference
from outlast.inference.mle import MleFit, fit_mle
from outlast.inference.notes import Wording
from outlast.inference.parameters import Parameters
from outlast.inference.stabilisation import StabilisedFit
from outlast.inference.summary import Ratio
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.likelihood import GlmLikelihood
from outlast.models.glm.scores import ScoredRows, compute_numeric_scores
from outlast.models.missing_outcomes import skip_missing_outcomes
from outlast.numerics.arrays import Vector
from outlast.numerics.parallel import Jobs
lazy from outlast.models.regression.equation.response import ResponseFormulas


@dataclass
class LinearLikelihood(GlmLikelihood[LinearFamily]):
    """Least squares has no bias and needs no stabilising. Its residuals are too small by the factor 1 - p/N."""

    is_exact = True
    wording = Wording(
        premise="a mean that is linear in the covariates",
        event_nouns=("patient", "patients"),
        corrected="The noise level, intervals and p-values allow for that.",
        null_prediction="the overall mean",
        fixed_terms="offset",
        no_inflation="least squares is unbiased, but fits its own patients too well",
    )

    @cached_property
    def outcome_scale(self) -> float:
        """The outcome's standard deviation. The solver's tolerances assume a predictor of order one."""
        sample = self.sample
        y = sample.response if sample.offset is None else sample.response - sample.offset
        return (
            float(np.sqrt(np.average((y - np.average(y, weights=sample.weights)) ** 2, weights=sample.weights))) or 1.0
        )

    def build_family(self, episodes: Sample) -> LinearFamily:
        family_type = LinearFamily if self.has_intercept else NoInterceptLinearFamily
        offset = None if episodes.offset is None else episodes.offset / self.outcome_scale
        return family_type(episodes.response / self.outcome_scale, episodes.weights, offset)

    @property
    def max_width(self) -> int:
        return super().max_width - 1  # for the residual variance

    @property
    def residual_df(self) -> float:
        return max(self.sample.patient_count - self.effective_width - self.has_intercept, 1)

    @property
    def dispersion(self) -> float:
        return max(2 * self._least_squares.minimum.point.loss / self.residual_df, 1e-32)

    @property
    def patients_per_row(self) -> Vector:
        weights = self.family.weight
        if self.sample.robust:
            return weights / self.design.weight_unit
        return np.ones(len(weights)) if self.sample.frequencies is None else weights  # other weights are precisions

    @cached_property
    def mle(self) -> MleFit:
        fit = self._least_squares
        sampling = fit.estimates.sampling_covariance * (1.0 if self.sample.robust else self.dispersion)
        return replace(
            fit,
            estimates=replace(fit.estimates, sampling_covariance=sampling, df=np.full(self.width, self.residual_df)),
        )

    @cached_property
    def stabilised(self) -> StabilisedFit:
        return StabilisedFit(self.design, self.family.weight, self.mle_objective, self._least_squares.minimum)

    @property
    def null_log_likelihood(self) -> float:
        return self._convert_loss(self.design.null_point.loss)

    def estimate_replica_bias(self) -> Bias:
        zeta, noise = self.zeta, self.dispersion / self.design.weight_unit
        dispersion = self._compute_residual_deflation() if self.sample.robust else self.dispersion
        signal = max(self.stabilised.predictor_variance - zeta * noise, 0.0) ** 0.5
        return Bias((Inflation(1.0, 1.0, dispersion, self.residual_df, signal, (noise * zeta / (1 - zeta)) ** 0.5),))

    def correct_parameters(self, inflation: Inflation, estimates: Estimates) -> Parameters:
        return self.build_mle_parameters(estimates, inflation.dispersion)

    def solve_true_intercepts(self, predictor: NoisyPredictor) -> Vector:
        return self.family.evaluate(np.zeros(len(self.X))).intercepts

    def estimate_penalised_parameters(self, coef: Vector, predictor: NoisyPredictor | None) -> Parameters:
        dispersion = np.nan
        if predictor is not None:
            explained = predictor.signal**2 + float(np.cov(predictor.exact, aweights=self.family.weight, ddof=0))
            dispersion = max(1 - explained, 0.0) * self.design.weight_unit
        return replace(super().estimate_penalised_parameters(coef, predictor), dispersion=dispersion)

    def report(self, inference: Inference, centre: Vector, offset_centre: float) -> Inference:
        scale, (overfitting,), tested = self.outcome_scale, inference.overfitting, inference.tested
        parameters = inference.parameters.rescale(scale)
        if self.sample.robust:
            parameters = replace(parameters, dispersion=parameters.dispersion / self.design.weight_unit)
        rescaled = replace(
            inference,
            estimates=(inference.estimates[0].divide_by(1 / scale),),
            mle=(inference.mle[0].divide_by(1 / scale),),
            parameters=parameters,
            mle_parameters=inference.mle_parameters.rescale(scale),
            overfitting=(replace(overfitting, v=scale * overfitting.v, signal=scale * overfitting.signal),),
            log_likelihood=self._convert_loss(-inference.log_likelihood),
            tested=tested and replace(tested, estimates=tested.estimates.divide_by(1 / scale)),
            posterior=inference.posterior and inference.posterior.divide_by(1 / scale),
        )
        return super().report(rescaled, centre, offset_centre)

    @cached_property
    def _least_squares(self) -> MleFit:
        return fit_mle(self.design)

    def _compute_residual_deflation(self) -> float:
        """Return by how much a sandwich's squared residuals are too small: 1 / (1 - leverage), as it averages them."""
        fit = self.stabilised
        residuals = fit.minimum.point.gradient
        left_out_residuals = residuals + self.family.weight * (fit.left_out - fit.fitted)
        ratio = float(residuals @ left_out_residuals) / max(float(residuals @ residuals), 1e-300)
        return max(ratio, self.sample.patient_count / self.residual_df)

    def _convert_loss(self, loss: float) -> float:
        """Return the log-likelihood at the residual variance that maximises it, as in R."""
        patient_count = self.sample.patient_count
        log_precision = np.log(self.family.weight).sum() if self.sample.frequencies is None else 0.0
        variance = max(2 * loss * self.outcome_scale**2 / patient_count, 1e-300)
        return float(log_precision - patient_count * (np.log(2 * np.pi * variance) + 1)) / 2


class Linear(GlmRegression):
    """Linear regression, with predictions that are corrected for overfitting.

    The mean is intercept + x @ coef + offset. The coefficients equal those of R's `lm`.

    Parameters
    ----------
    correction, penalty, alpha, l1_ratio, covariance, unpenalized, randomized, blocks
        The correction and the penalty, as in `Cox`.
    formula, categorical, reference, missing, imputations, auxiliary, robust, random_state
        The covariates, their imputation and the standard errors, as in `Cox`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The slopes.
    intercept_ : float
        The mean where every covariate is zero.
    noise_ : float
        The residual standard deviation.
    coef_covariance_, overfitting_, shrinkage_, penalty_, alpha_, path_, log_likelihood_, notes_
        As in `Cox`.
    credible_sets_, priors_ : DataFrame
        Of a spike-and-slab fit, as in `Cox`.

    Examples
    --------
    >>> import outlast as ol
    >>> model = ol.Linear().fit([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.5, 4.5, 7.0])
    >>> round(model.intercept_, 2), model.coef_.round(2).tolist()
    (1.15, [1.9])
    """

    title = "Linear regression"
    wording = LinearLikelihood.wording
    intercept_is_optional = True

    def __init__(
        self,
        correction: Correction = "auto",
        penalty: Penalty = "auto",
        alpha: Alpha = "auto",
        l1_ratio: float = 0.5,
        formula: str | None = None,
        missing: Missing = "impute",
        covariance: TableLike = None,
        unpenalized: ColumnSelection = None,
        random_state: RandomState = 0,
        *,
        randomized: ColumnSelection = None,
        blocks: Blocks = None,
        imputations: Imputations = "auto",
        auxiliary: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        reference: Mapping[str, object] | None = None,
        robust: bool | None = None,
        n_jobs: Jobs = -1,
    ) -> None:
        self._set_options(locals())

    @property
    def intercept_(self) -> float:
        """The mean where every covariate is zero, to go with `coef_`."""
        return float(self._intercepts[0])

    @property
    def noise_(self) -> float:
        """The outcome's standard deviation about the true line. It is NaN under a penalty that is not corrected."""
        return self.model_.parameters.dispersion**0.5

    def get_ratio(self, part: int = 0) -> Ratio:
        return Ratio(None)

    def get_theory_setting(self) -> dict[str, Any]:
        return {"family": "linear", "noise": self.noise_}

    def predict(self, X: TableLike, offset: ArrayLike = None) -> Vector:
        """Return the calibrated mean."""
        return self.compute_response(self.compute_predictor(X, offset))

    @skip_missing_outcomes
    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None) -> float:
        """Return R squared, as in scikit-learn. The last two arguments are each a column, or the name of one in `X`."""
        return r2_score(y, self.predict(X, offset), sample_weight=self._read_weights(Frame(X), sample_weight))

    def compute_response(self, eta: Vector) -> Vector:
        return eta + self.model_.predictor.nuisance[0]

    def compute_scores(self, rows: ScoredRows) -> dict[str, float]:
        return compute_numeric_scores(rows)

    def __sklearn_tags__(self) -> Tags:
        return replace(super().__sklearn_tags__(), estimator_type="regressor", regressor_tags=RegressorTags())

    def _tabulate(self, eta: Vector) -> dict[str, Vector]:
        return {"prediction": self.compute_response(eta)}

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        return ResponseFormulas({"prediction": "lp[0]"}, self.model_.predictor.nuisance)

    def _build_target(self, y: ArrayLike, row_count: int) -> Target:
        return build_numeric_target(y)

    def _count_parameters(self) -> float:
        return super()._count_parameters() + 1  # the residual variance

    def _build_likelihoods(self, dataset: Dataset) -> list[LinearLikelihood]:
        sample = replace(dataset.sample, has_precision_weights=self.correction is None)  # as in R's `lm`
        return [LinearLikelihood(sample, dataset.covariates)]
