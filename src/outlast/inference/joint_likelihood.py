"""Likelihoods that are maximised over their coefficients and nuisance parameters together, by a solver of their own.

They can have several linear predictors. Their bias is measured by full refits, and they are calibrated from that bias.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from outlast.data.ordering import merge_near_ties, sample_normal
from outlast.data.splitting import assign_folds
from outlast.errors import ConvergenceError, InputError, OutlastError, format_count
from outlast.inference.bias.inflation import Bias, Inflation
from outlast.inference.bias.simulation import SimulationBudget
from outlast.inference.bias.subsampling import Refit, SubsamplingMeasurement
from outlast.inference.calibration import Calibration, add_clear_effects
from outlast.inference.clear_effects import JOINT_SIGNAL_RANGE
from outlast.inference.config import RandomState
from outlast.inference.divergence import interpolate_share
from outlast.inference.estimates import Estimates
from outlast.inference.leave_out import clip_left_out
from outlast.inference.likelihood import Likelihood, PosteriorDraw
from outlast.inference.outliers import clip_outliers
from outlast.inference.parameters import Parameters, pool_parameters
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.results import Part
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.tasks import map_tasks

PENALTY_RANGE = (0.25, 0.6)  # coefficients per event, over which the penalty on the predictor sets in
MIN_REFIT_PENALTY_SHARE = 0.01  # keeps the fit of a simulated study finite
MAX_SIMULATED_SPREAD = 4.0  # of the predictor. Beyond it, an estimated baseline is too coarse to simulate from
MIN_REFITTED_NOISE = 0.02  # in a predictor's variance. Less leaves the baseline calibrated
FOLD_COUNT = 10
HESSIAN_SHARING = 0.4  # tables that share a Hessian, times coefficients per event
MAX_TABLES_PER_HESSIAN = 10
MIN_SIMULATED_HESSIANS = 15

# Takes (eta, rows, moved_eta). For each of `rows`, which may repeat, it returns the unweighted negative log-likelihood,
# up to a constant, if its predictors alone moved from `eta` to its column of `moved_eta`. Both include the offsets.
type MovedLosses = Callable[[Matrix, Index, Matrix], Vector]


@dataclass(frozen=True)
class JointFit:
    """A maximum of the likelihood.

    Attributes:
        parameters: Their covariance is a sandwich if the likelihood `is_robust`.
        infinite: Marks, like `parameters.coef`, the coefficients that have no finite estimate.
        inverse_hessian: In `parameters.values`. It is empty if the covariance was not requested.
        compute_influence: Returns each episode's first-order effect on `parameters.values`. It needs the covariance.
        log_prior: What any prior adds to `log_likelihood` in the objective.
    """

    parameters: Parameters
    log_likelihood: float
    is_infinite: Mask
    inverse_hessian: Matrix
    compute_influence: Callable[[], Matrix]
    log_prior: float = 0.0


@dataclass
class JointLikelihood(Likelihood):
    """A subclass gives `maximize`, `bind_moved_losses`, `simulate_outcome` and `replica_obstacle`.

    Attributes:
        start: Where the maximum-likelihood fit starts, so that latent classes keep their labels.
    """

    has_leave_one_out = False
    negligible_bias = frozendict(bootstrap=0.02)
    simulation_budget = SimulationBudget(12, 2000, (60, 100), 30, 6.0)
    max_subsampling_folds = 24
    relative_table_cost = 4

    start: Parameters | None = field(default=None, kw_only=True)

    @abstractmethod
    def maximize(self, start: Parameters | None, penalty: float = 0.0, with_covariance: bool = True) -> JointFit:
        """Maximise the log-likelihood less `penalty` / 2 times each predictor's weighted sum of squares."""

    @abstractmethod
    def bind_moved_losses(self, parameters: Parameters) -> MovedLosses:
        """Return each episode's loss as a function of its own predictors, with `parameters` otherwise fixed."""

    @property
    def offset_predictors(self) -> slice:
        """The linear predictors to which the sample's offset is added."""
        return slice(None)

    @cached_property
    def offsets(self) -> Matrix:
        """Predictors by episodes: what is added to the linear predictors."""
        episodes = self.sample.episode_sample
        offsets = np.zeros((len(self.labels), len(episodes)))
        if episodes.offset is not None:
            offsets[self.offset_predictors] += episodes.offset
        return offsets

    def fit_nuisance(self, eta: Matrix, start: Parameters | None, is_precise: bool = False) -> JointFit:
        """Fit the nuisance parameters and baselines with the predictors fixed at `eta`, which excludes the offsets."""
        template = self._template_without_columns
        template.offsets = self.offsets + eta
        fit = template.maximize(start and replace(start, coef=np.zeros((len(eta), 0))), with_covariance=is_precise)
        return replace(fit, parameters=fit.parameters.drop_uncertainty())

    @cached_property
    def _template_without_columns(self) -> Self:
        return self.with_data(self.sample.episode_sample, np.zeros((len(self.X), 0)))

    @property
    def equivalent_nuisance_count(self) -> float:
        """How many coefficients it would take to overfit as much as the nuisance parameters do."""
        return 0.0

    def compute_sandwich(self, influence: Matrix) -> Matrix:
        groups = self.sample.groups
        if groups is not None:
            influence = sum_by_group(influence, groups, groups.max() + 1)
        return linalg.compute_gram(np.ascontiguousarray(influence))

    # The data

    @cached_property
    def weights(self) -> Vector:
        """Of each episode."""
        return self.sample.episode_sample.row_weights

    @cached_property
    def event_weight(self) -> float:
        """The weight that stands for one event. Sampling weights can be on any scale, and smaller for cases."""
        weights = self.weights[self.event_rows]
        return float(weights @ weights / weights.sum()) if self.sample.robust else 1.0

    @cached_property
    def effective_event_count(self) -> float:
        count = self.weights[self.event_rows].sum() / self.event_weight
        return self.sample.episode_sample.limit_to_patients(count, self.event_rows)

    @property
    def covariates_per_event(self) -> float:
        return len(self.labels) * self.width / self.effective_event_count

    @property
    def tables_per_hessian(self) -> int:
        """The most imputed or simulated tables per Hessian. It varies less with more events per coefficient."""
        return int(np.clip(HESSIAN_SHARING / max(self.covariates_per_event, 1e-9), 1, MAX_TABLES_PER_HESSIAN))

    def with_imputed_design(self, centred: Matrix) -> Self:
        following = super().with_imputed_design(centred)
        if "mle" in vars(self):  # a template has not been fitted
            following.start = (self.mle if self.has_finite_mle else self.stabilised).parameters
        return following

    def needs_penalty(self, allows_penalty: bool) -> bool:
        return allows_penalty and not self._supports_width(self.width)

    def find_estimable_columns(self, is_penalised: bool) -> Mask:
        X, strata = self.X, self.sample.episode_sample.strata
        if strata is not None:
            sizes = np.maximum(np.bincount(strata), 1)
            X = X - (sum_by_group(X, strata, len(sizes)) / sizes[:, None])[strata]
        sums_of_squares = self.covariates.variance * len(X)
        if is_penalised:
            return np.einsum("ij,ij->j", X, X) > 1e-12 * sums_of_squares
        is_estimable = np.ones(self.width, dtype=bool)
        if self.width < len(X) - 1:
            gram = linalg.compute_gram(np.ascontiguousarray(X))
            is_estimable = linalg.find_independent_columns(gram, sums_of_squares, linalg.cholesky(gram))
        self.check_event_count(int(is_estimable.sum()))
        return is_estimable

    def check_event_count(self, width: int) -> None:
        if not self._supports_width(width):
            raise InputError(
                f"There are {format_count(len(self.labels) * width, 'coefficient')} and only "
                f"{format_count(self.effective_event_count, 'event')}; use fewer covariates, or a model with a penalty."
            )

    def _supports_width(self, width: int) -> bool:
        return len(self.labels) * width < 0.9 * min(self.effective_event_count, self.sample.patient_count) + 1

    # Fits

    @cached_property
    def mle(self) -> JointFit:
        return self.maximize(self.start)

    @cached_property
    def stabilised(self) -> JointFit:
        if not self.penalty_share:
            return self.mle
        return self.maximize(self.mle.parameters if self.has_finite_mle else self.start, self._penalty)

    @cached_property
    def mle_estimates(self) -> tuple[Estimates, ...]:
        pairs = enumerate(self.mle.is_infinite)
        return tuple(replace(self.mle_parameters.get_estimates(index), is_infinite=mask) for index, mask in pairs)

    @property
    def mle_parameters(self) -> Parameters:
        """With the covariance that R reports."""
        return self.mle.parameters

    @property
    def log_likelihood(self) -> float:
        return self.mle.log_likelihood

    @property
    def stabilised_parameters(self) -> Parameters:
        return self.stabilised.parameters

    @property
    def is_stabilised(self) -> bool:
        return self.penalty_share > 0

    @cached_property
    def penalty_share(self) -> float:
        return interpolate_share(self.covariates_per_event, *PENALTY_RANGE) if self.has_finite_mle else 1.0

    @property
    def _max_penalty(self) -> float:
        return self.zeta / 8  # enough for a fit to exist, and too little to shrink a strong signal

    @property
    def _penalty(self) -> float:
        return self.penalty_share * self._max_penalty

    def compute_information(self, predictor: int) -> Matrix:
        covariance = self._get_model_covariance(predictor)
        return invert_regularised(covariance, np.maximum(covariance.diagonal(), 1e-300))

    def compute_predictor_size(self, predictor: int) -> float:
        return float(linalg.matvec(self.X, self.mle.parameters.coef[predictor]).std())

    def _get_model_covariance(self, predictor: int) -> Matrix:
        span = self.stabilised_parameters.get_coefficient_slice(predictor)
        return self.stabilised.inverse_hessian[span, span]

    # Bias

    @property
    def expected_bias(self) -> float:
        return self.covariates_per_event + self.equivalent_nuisance_count / self.effective_event_count

    @cached_property
    def simulation_share(self) -> float:
        """Simulation draws independent rows and keeps their weights, which suits neither clusters nor a case-cohort."""
        if self.is_stabilised:
            return 1.0
        spread = clip_outliers(linalg.matvec(self.X, self.mle.parameters.coef[0])).std()
        return 0.0 if self.sample.robust or spread > MAX_SIMULATED_SPREAD else 1.0

    @cached_property
    def _influence(self) -> Matrix:
        return self.stabilised.compute_influence()[:, : self.stabilised_parameters.coef.size]

    def reweight(self, factors: Vector) -> Self:
        """Return this model with each episode's weight multiplied by a factor, which is constant within a group."""
        return self.with_data(self.sample.episode_sample.scale_weights(factors), self.X)

    def refit_reweighted(self, factors: Vector) -> Refit:
        fitted = self.stabilised_parameters
        parameters = self.reweight(factors).maximize(fitted, self._penalty).parameters
        linear_move = ((factors - 1) @ self._influence).reshape(fitted.coef.shape)
        return Refit(Parameters(parameters.coef, parameters.nuisance), linear_move)

    def convert_subsampled(self, predictor: int, measured: SubsamplingMeasurement) -> Inflation:
        estimates, gram = self.stabilised_parameters.get_estimates(predictor), self.compute_gram()
        noise = measured.dispersion * float(np.sum(estimates.sampling_covariance * gram))
        signal = max(float(estimates.coef @ gram @ estimates.coef) - noise, 0.0) ** 0.5 / measured.kappa
        return Inflation(measured.kappa, 1.0, measured.dispersion, np.inf, signal, noise**0.5)

    def compute_gram(self) -> Matrix:
        return linalg.compute_gram(self.X, self.weights / self.weights.sum())

    @cached_property
    def _simulation_template(self) -> Self:
        """With exact ties, so that rounding error in the times cannot change a simulated study."""
        template = super()._simulation_template
        return replace(template, sample=replace(template.sample, y=merge_near_ties(template.sample.outcome)))

    def choose_simulation_budget(self) -> SimulationBudget:
        count = self.simulation_budget.max_covariances // self.tables_per_hessian
        return self.simulation_budget._replace(max_covariances=max(count, MIN_SIMULATED_HESSIANS))

    def refit_simulated(self, study: Self, truth: Parameters, with_covariance: bool) -> Parameters:
        penalty = max(self.penalty_share, MIN_REFIT_PENALTY_SHARE) * self._max_penalty
        return study.maximize(truth, penalty, with_covariance).parameters

    # Estimates

    def estimate_coefficients(self, bias: Bias | None, uses_wald: bool) -> tuple[Estimates, ...]:
        if bias is None and uses_wald:
            return self.mle_estimates
        parameters = self.estimate_parameters(bias, ())
        infinite = self.mle.is_infinite & (bias is None)
        return tuple(replace(parameters.get_estimates(index), is_infinite=mask) for index, mask in enumerate(infinite))

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        return self.mle.parameters if bias is None else self.remove_bias(self.stabilised_parameters, bias)

    # Prediction

    def calibrate(
        self, bias: Bias | None, mask: PenaltyMask, allows_prior: bool, rng: RandomState
    ) -> tuple[Calibration, ...]:
        assert bias is not None
        fitted, estimates = self.stabilised_parameters, self.estimate_coefficients(bias, False)
        moves = None
        if max(inflation.v**2 for inflation in bias.inflations) >= MIN_REFITTED_NOISE:
            moves = self._cross_validate(np.random.default_rng(rng)) - fitted.compute_predictors(self.X)
        calibrations = []
        for index, inflation in enumerate(bias.inflations):
            signal_variance, noise_variance = (inflation.kappa * inflation.signal) ** 2, max(inflation.v**2, 1e-100)
            slope = signal_variance / (signal_variance + noise_variance) / inflation.kappa
            joint_signal = self.width * (signal_variance / noise_variance) ** 2
            move = None if moves is None else slope * moves[index]
            calibration = Calibration(slope * fitted.coef[index], move, slope, slope, joint_signal)
            if joint_signal < JOINT_SIGNAL_RANGE[0]:
                information, variances = self.compute_information(index), self._get_model_covariance(index).diagonal()
                calibration = add_clear_effects(
                    calibration, estimates[index], information, variances, self.covariates.terms
                )
            coef = np.where(mask.unpenalised, estimates[index].coef, calibration.coef)
            calibrations.append(replace(calibration, coef=coef))
        return tuple(calibrations)

    def fit_predictor(self, coef: Matrix, scores: Sequence[Matrix], parameters: Parameters) -> Parameters:
        refits = []
        for table_scores in scores:
            with suppress(ConvergenceError):  # with a handful of events, the scores can leave the times no spread
                refits.append(self.fit_nuisance(table_scores, parameters).parameters)
        return replace(self.anonymize(pool_parameters(refits) if refits else parameters), coef=coef)

    def fit_score_model(self, scores: Matrix) -> Parameters:
        is_varying = np.ptp(scores, axis=1) > 0
        on_scores = self.with_data(self.sample.episode_sample, np.ascontiguousarray(scores[is_varying].T))
        fitted = on_scores.anonymize(on_scores.maximize(None).parameters)
        # Each patient's score comes from the others' outcomes, so every pair enters a slope twice, not once.
        covariance, size = fitted.covariance.copy(), fitted.coef.size
        covariance[:size, :size] *= 2
        is_fitted = np.append(np.tile(is_varying, len(scores)), np.ones(len(fitted.nuisance), dtype=bool))
        embedding = np.eye(len(is_fitted))[is_fitted]  # a constant score has a coefficient of zero
        return replace(
            fitted,
            coef=fitted.coef @ np.eye(len(scores))[is_varying],
            covariance=embedding.T @ covariance @ embedding,
            baselines=tuple(replace(baseline, means=baseline.means @ embedding) for baseline in fitted.baselines),
        )

    def assign_folds(self, rng: np.random.Generator) -> Index:
        """Return each episode's fold for cross-validation."""
        sample = self.sample
        order = self.canonical_order.argsort()[sample.episode_rows].argsort(kind="stable")
        return assign_folds(1.0 * sample.episode_sample.outcome.event, order, sample.groups, FOLD_COUNT, rng)

    def _cross_validate(self, rng: np.random.Generator) -> Matrix:
        """Return each episode's predictors from a stabilised fit without its fold."""
        fitted, folds = self.stabilised_parameters, self.assign_folds(rng)
        episodes = self.with_data(self.sample.episode_sample, self.X)
        penalty = self._penalty

        def fit_without_fold(fold: int) -> Matrix:
            with suppress(OutlastError):
                training = episodes.select_rows(folds != fold)
                training.sample.outcome.require_events()
                return training.maximize(fitted, penalty, with_covariance=False).parameters.coef
            return np.zeros_like(fitted.coef)  # the other rows say nothing about these

        eta, fold_numbers = np.zeros((len(fitted.coef), len(self.X))), np.unique(folds)
        for fold, coef in zip(fold_numbers, map_tasks(fit_without_fold, fold_numbers), strict=True):
            eta[:, folds == fold] = replace(fitted, coef=coef).compute_predictors(self.X[folds == fold])
        return clip_left_out(eta, fitted.compute_predictors(self.X))

    # Imputation

    def draw_posterior(self, bias: Bias | None, column_order: Index, rng: np.random.Generator) -> PosteriorDraw:
        """Divergent coefficients, and the nuisance parameters, keep their estimates."""
        parameters = self.estimate_parameters(bias, ())
        coef = parameters.coef / (self.uncorrected_kappa if bias is None else 1.0)
        covariance = parameters.covariance[: coef.size, : coef.size]
        order = np.arange(coef.size).reshape(coef.shape)[:, column_order].ravel()
        is_finite = np.sqrt(np.maximum(covariance.diagonal(), 1e-300)) < 1e3 * np.abs(coef.ravel())
        coef = coef + np.where(is_finite, sample_normal(covariance, order, rng), 0.0).reshape(coef.shape)
        return self.build_draw(replace(parameters, coef=coef))

    def build_draw(self, parameters: Parameters) -> PosteriorDraw:
        compute_moved_losses = self.bind_moved_losses(parameters)

        def compute_losses(eta: Matrix, rows: Index, proposals: Matrix) -> Matrix:
            moved_eta = np.hstack(list(np.nan_to_num(proposals) + self.offsets[:, rows]))
            losses = compute_moved_losses(eta + self.offsets, np.tile(rows, len(proposals)), moved_eta)
            return losses.reshape(len(proposals), -1) - losses[: len(rows)]  # the first is the current value

        return PosteriorDraw(parameters.coef, compute_losses)


def invert_regularised(information: Matrix, scale: Vector) -> Matrix:
    """Return an inverse in which a singular direction has a huge variance. `scale` is the diagonal's size."""
    scales = np.outer(np.sqrt(scale), np.sqrt(scale))
    eigenvalues, eigenvectors = np.linalg.eigh(information / scales)
    return (eigenvectors / np.maximum(eigenvalues, 1e-12)) @ eigenvectors.T / scales


def remove_standard_errors(part: Part) -> Part:
    """Return `part` with NaN for its standard errors, intervals and p-values, where the model is not identified."""
    estimates, mle = (
        replace(fit, sampling_covariance=np.nan * fit.sampling_covariance) for fit in (part.estimates, part.mle)
    )
    return replace(part, estimates=estimates, mle=mle)
