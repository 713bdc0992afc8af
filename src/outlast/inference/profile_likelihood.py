"""Likelihoods of one linear predictor whose nuisance parameters a `Family` profiles out.

They are fitted by Newton's method, and get penalties, the replica correction and leave-one-out without refitting.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from outlast.data.ordering import sample_normal
from outlast.data.sample import Sample
from outlast.errors import ConvergenceError, InputError, format_count
from outlast.families import Family, Point
from outlast.families.penalties import PenalisedLoss
from outlast.inference.bias.correction import (
    convert_subsampled,
    correct_estimates,
    estimate_fit_order_parameters,
    solve_replica_equations,
)
from outlast.inference.bias.inflation import Bias, Inflation, NoisyPredictor
from outlast.inference.bias.simulation import SimulationBudget
from outlast.inference.bias.subsampling import MAX_FOLDS, Refit, SubsamplingMeasurement
from outlast.inference.calibration import Calibration, FixedFit, add_clear_effects, calibrate_fit
from outlast.inference.clear_effects import JOINT_SIGNAL_RANGE, MAX_CLEAR_P
from outlast.inference.config import RandomState
from outlast.inference.design import Design
from outlast.inference.divergence import interpolate_share
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.inference.likelihood import CorrectionChoice, Inference, Likelihood, PosteriorDraw
from outlast.inference.mle import MleFit, add_skew, fit_mle
from outlast.inference.nearby_fit import refit_nearby
from outlast.inference.outliers import is_far_from_normal
from outlast.inference.parameters import Parameters
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.smooth_terms import summarize_smooth_terms
from outlast.inference.spike_slab.predictor import fit_narrow_predictor
from outlast.inference.stabilisation import StabilisedFit, fit_with_predictor_penalty, stabilise_fit
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, RowSelection, Vector
from outlast.numerics.solvers import evaluate_state, take_lbfgs_steps
from outlast.replica.dispatch import build_distribution_factory
from outlast.replica.equations import OutcomeDistribution
from outlast.replica.order_parameters import MAX_SIGNAL

SIMULATION_RANGE = (0.25, 0.5)  # of `penalty_share`, over which the bootstrap passes from subsampling to simulation
MAX_REPLICA_SPREAD = 8.0  # the standard deviation of the fitted predictor
MAX_SKIPPED_CHANGE = 0.1  # in standard errors
MIN_SKIPPED_UNITS = 200  # with fewer patients or clusters, a sandwich needs its small-sample correction
SPARE_ROWS = 5  # beyond the covariates, for the noise level to be measurable


@dataclass
class ProfileLikelihood[F: Family](Likelihood):
    """A subclass gives `build_family`, `estimate_parameters`, `estimate_penalised_parameters`, `fit_predictor`, and
    `simulate_outcome` or `simulate_study`."""

    supports_sparse = True
    has_leave_one_out = True
    negligible_bias = frozendict(replica=0.001, bootstrap=0.01)  # the bootstrap is slow, and has noise of its own
    simulation_budget = SimulationBudget(20, 4000, (100, 600), 600, MAX_SIGNAL)
    max_subsampling_folds = MAX_FOLDS

    @abstractmethod
    def build_family(self, episodes: Sample) -> F:
        """Return the family of `episodes`, which can be reweighted, a subset, or repeated."""

    @abstractmethod
    def estimate_penalised_parameters(self, coef: Vector, predictor: NoisyPredictor | None) -> Parameters:
        """Return the parameters, without covariance, that go with `coef`. With `predictor`, they are corrected."""

    def extract_parameters(self, family: F, coef: Vector, point: Point) -> Parameters:
        """Return the parameters at `point` whose bias is measured by refitting: by default, only `coef`."""
        return Parameters(coef[None])

    @cached_property
    def family(self) -> F:
        return self.build_family(self.sample.episode_sample)

    @cached_property
    def design(self) -> Design:
        sample, family, X = self.sample, self.family, self.X
        if sample.strata is not None or sample.weights is not None or sample.periods is not None:
            X = family.centre_columns(X, family.weight)
        frequencies = None if sample.frequencies is None else family.weight
        return Design(
            family=family,
            X=X,
            variance=self.covariates.variance,
            max_deviation=self.covariates.max_deviation,
            groups=sample.groups,
            robust=self.is_robust,
            patient_count=sample.patient_count,
            row_count=len(family.weight) if frequencies is None else float(frequencies.sum()),
            frequencies=frequencies,
            max_event_count=sample.episode_sample.limit_to_patients(np.inf, self.event_rows),
            roughness=self.covariates.roughness,
        )

    @cached_property
    def mle(self) -> MleFit:
        return fit_mle(self.design)

    @property
    def mle_objective(self) -> PenalisedLoss:
        return self.design.build_objective()

    @cached_property
    def stabilised(self) -> StabilisedFit:
        return stabilise_fit(self.design, self.mle)

    @property
    def dispersion(self) -> float:
        """The residual variance, where the family's loss leaves it out."""
        return 1.0

    @cached_property
    def distribution_factory(self) -> Callable[[float], OutcomeDistribution]:
        """From a signal to the outcome's distribution, for the replica equations."""
        return build_distribution_factory(self.family)

    # The data

    @property
    def event_rows(self) -> RowSelection:
        return self.family.informative_rows

    @property
    def effective_width(self) -> float:
        return self.design.effective_width if self.covariates.roughness else self.width

    @property
    def covariates_per_event(self) -> float:
        return self.design.covariates_per_event

    @property
    def max_width(self) -> int:
        """The most columns that maximum likelihood can fit."""
        return int(self.sample.patient_count) - 1

    def needs_penalty(self, allows_penalty: bool) -> bool:
        max_width = self.max_width
        if not allows_penalty and self.width > max_width:
            sizes = f"{format_count(self.width, 'covariate')} and {format_count(len(self.sample), 'row')}"
            remedy = "use penalty='ridge', or the default penalty='auto'"
            if self.covariates.centre is not None:
                remedy = "a penalty needs an intercept, so remove '- 1' or '0 +' from the formula"
            raise InputError(f"There are {sizes}, which can support at most {max_width:,} without a penalty; {remedy}.")
        limit = max_width if self.is_exact else max(max_width - SPARE_ROWS, max_width // 2)
        return allows_penalty and self.width > limit

    def find_estimable_columns(self, is_penalised: bool) -> Mask:
        if not is_penalised:
            return self.design.find_estimable_columns()
        # The likelihood is constant if, for example, no event has another subject at risk.
        curvature = self.family.compute_hessian_diagonal(self.design.null_point).sum()
        return self.design.find_varying_columns() & (curvature > 1e-12 * self.family.weight.min())

    # Fits

    @property
    def mle_estimates(self) -> tuple[Estimates, ...]:
        return (self.mle.estimates,)

    @property
    def mle_parameters(self) -> Parameters:
        return Parameters(self.mle.minimum.coef[None])

    @property
    def log_likelihood(self) -> float:
        return -self.mle.minimum.point.loss

    @property
    def null_log_likelihood(self) -> float:
        return -self.design.null_point.loss

    @cached_property
    def stabilised_parameters(self) -> Parameters:
        return self.extract_parameters(self.family, self.stabilised.coef, self.stabilised.minimum.point)

    @property
    def is_stabilised(self) -> bool:
        return self.stabilised.is_penalised

    @property
    def penalty_share(self) -> float:
        return self.stabilised.predictor_penalty / self.design.max_predictor_penalty

    def compute_information(self, predictor: int) -> Matrix:
        return linalg.compute_gram(np.ascontiguousarray(self.stabilised.minimum.cholesky_factor.T))

    def compute_predictor_size(self, predictor: int) -> float:
        eta = self.mle.minimum.point.eta
        return float(linalg.dot(eta, eta) / len(eta)) ** 0.5

    # The choice of a correction

    @property
    def mean_leverage(self) -> float:
        """Covariates per informative row. A strong signal or a few large weights raise it above those per event."""
        curvature, counts = self.mle.minimum.point.curvature, self.design.frequencies
        squares = np.square(curvature).sum() if counts is None else np.sum(curvature**2 / counts)
        return min(self.effective_width * float(squares) / max(float(curvature.sum()) ** 2, 1e-300), 1.0)

    @property
    def expected_bias(self) -> float:
        return max(self.covariates_per_event, self.mean_leverage)

    @property
    def replica_obstacle(self) -> str | None:
        return None if self.is_exact else self.find_replica_obstacle(self.covariates_per_event)

    def find_replica_obstacle(self, covariates_per_event: float) -> str | None:
        sample = self.sample
        if sample.weights is not None:
            return "weights"
        if sample.clusters is not None or self.is_robust:
            return "clusters or robust errors"
        if sample.groups is not None:
            return "start-stop rows or effects by period"
        return "many small strata" if self.has_small_strata(covariates_per_event) else None

    @property
    def dominant_coefficients(self) -> Vector | None:
        """If a few strong covariates make the predictor too far from normal for the theory, their coefficients."""
        return None

    @property
    def suits_replica(self) -> bool:
        fit, active = self.stabilised, self.design.is_active
        if self.simulation_share > 0:
            return self.dominant_coefficients is None
        if fit.predictor_variance > MAX_REPLICA_SPREAD**2 or (fit.divergence and fit.divergence.joint > 0.5):
            return False
        weights = self.family.weight if active is None else 1.0 * active
        return self.dominant_coefficients is None and not is_far_from_normal(fit.fitted, weights)

    @property
    def simulation_share(self) -> float:
        return interpolate_share(self.penalty_share, *SIMULATION_RANGE)

    @property
    def bootstrap_skip_reason(self) -> str | None:
        design, estimates = self.design, self.mle.estimates
        unit_count = len(design.X) if design.groups is None else design.groups.max() + 1
        if self.is_stabilised or unit_count < MIN_SKIPPED_UNITS:
            return None
        variances, relative_bias = estimates.sampling_covariance.diagonal(), self.expected_bias
        if design.robust:
            design_effect = np.mean(variances / self.stabilised.inverse_hessian.diagonal()) / design.score_weight
            relative_bias *= max(design_effect, 1.0)
        max_z = np.max(np.abs(estimates.coef) / np.sqrt(np.maximum(variances, 1e-300)))
        if relative_bias * max(max_z, 3.0) > MAX_SKIPPED_CHANGE:
            return None
        return "A correction would change no estimate by more than about a tenth of its standard error."

    # Bias

    def estimate_replica_bias(self) -> Bias:
        return Bias((solve_replica_equations(self.stabilised, self.distribution_factory)[0],))

    @property
    def active_rows(self) -> RowSelection:
        return slice(None) if self.design.is_active is None else self.design.is_active

    @property
    def regularity(self) -> Vector:
        divergence = self.stabilised.divergence
        return 1 - divergence.coefficient_shares if divergence else np.ones(self.width)

    def refit_reweighted(self, factors: Vector) -> Refit:
        fit, family = self.stabilised, self.build_family(self.sample.episode_sample.scale_weights(factors))
        objective, cholesky_factor = replace(fit.objective, family=family), fit.minimum.cholesky_factor
        state = evaluate_state(objective, fit.coef)
        linear_move = -linalg.solve_cholesky(cholesky_factor, state.gradient)
        tolerance = max(-1e-7 * linalg.dot(linear_move, state.gradient), 1e-200)
        state = take_lbfgs_steps(objective, state, cholesky_factor, 30, tolerance)
        return Refit(self.extract_parameters(family, state.coef, state.point), linear_move[None])

    def convert_subsampled(self, predictor: int, measured: SubsamplingMeasurement) -> Inflation:
        return convert_subsampled(self.stabilised, measured)

    @property
    def simulation_directions(self) -> Matrix:
        dominant = self.dominant_coefficients
        return (self.stabilised.coef if dominant is None else dominant)[None]

    def compute_gram(self) -> Matrix:
        fit = self.stabilised
        return linalg.compute_gram(fit.objective.X, fit.weight / fit.weight.sum())

    def refit_simulated(self, study: Self, truth: Parameters, with_covariance: bool) -> Parameters:
        study.design.smoothing = smoothing = self.design.smoothing
        fit = fit_with_predictor_penalty(study.design, truth.coef[0], self.stabilised.predictor_penalty)
        parameters = study.extract_parameters(study.family, fit.coef, fit.minimum.point)
        if not with_covariance:
            return parameters
        covariance = fit.compute_raw_covariance()[0]
        if smoothing is not None:  # refits of one truth show only the sampling variance
            covariance -= smoothing.selection_covariance + smoothing.compute_bias_covariance(fit.inverse_hessian)
        return replace(parameters, covariance=covariance)

    # Estimates

    def infer(self, bias: Bias | None, choice: CorrectionChoice, uses_wald: bool) -> Inference:
        inference = super().infer(bias, choice, uses_wald)
        if not self.covariates.roughness:
            return inference
        dispersion = 1.0 if self.is_robust else self.dispersion
        if bias is not None:
            dispersion = bias.inflations[0].dispersion
        fit = self.select_reported_fit(is_corrected=bias is not None)
        smooth = summarize_smooth_terms(fit, inference.estimates[0], inference.mle[0], dispersion)
        return replace(inference, smooth=smooth)

    def select_reported_fit(self, is_corrected: bool) -> StabilisedFit:
        """Return the fit behind `estimate_coefficients`."""
        if is_corrected:
            return self.stabilised
        return StabilisedFit(self.design, self.family.weight, self.mle_objective, self.mle.minimum)

    def estimate_coefficients(self, bias: Bias | None, uses_wald: bool) -> tuple[Estimates, ...]:
        if bias is not None:
            return (correct_estimates(self.stabilised, bias.inflations[0]),)
        if uses_wald:
            return self.mle_estimates
        estimates, sample = add_skew(self.design, self.mle), self.sample
        if sample.clusters is not None and sample.robust and sample.groups is not None:
            estimates = replace(estimates, df=np.minimum(estimates.df, sample.groups.max()))  # clusters less one
        return (estimates,)

    def estimate_true_predictor(self, inflation: Inflation) -> NoisyPredictor:
        fit, kappa = self.stabilised, inflation.kappa
        removed_by_centring = (linalg.matvec(self.X, fit.coef) - fit.fitted) / kappa
        return NoisyPredictor(removed_by_centring, fit.left_out / kappa, inflation.signal, inflation.v / kappa)

    # Prediction

    def calibrate(
        self, bias: Bias | None, mask: PenaltyMask, allows_prior: bool, rng: RandomState
    ) -> tuple[Calibration, ...]:
        fit, base = self.stabilised, self.fit_unpenalised_columns(mask.unpenalised)
        calibration = calibrate_fit(self.design, fit, base=base)
        if mask.unpenalised.all():
            return (replace(calibration, slope=1.0, rescaling=1.0),)
        averaged = None
        allows_prior = allows_prior and not self.covariates.roughness  # it would replace the roughness penalties
        with suppress(ConvergenceError):  # an unpenalised column separates the outcomes, or others are nearly collinear
            averaged = fit_narrow_predictor(fit, mask, base, calibration) if allows_prior else None
        if averaged is not None and averaged.slope != 0:
            return (averaged,)
        if calibration.joint_signal >= JOINT_SIGNAL_RANGE[0]:
            return (calibration,)
        estimates = correct_estimates(fit, self._approximate_inflation())
        if averaged is not None and (estimates.p[~mask.unpenalised] < MAX_CLEAR_P).any():
            return (averaged,)
        information, variances = self.compute_information(0), fit.inverse_hessian.diagonal()
        restored = add_clear_effects(calibration, estimates, information, variances, self.covariates.terms)
        return (replace(restored, coef=np.where(mask.unpenalised, calibration.coef, restored.coef)),)

    def fit_unpenalised_columns(self, unpenalised: Mask) -> FixedFit | None:
        """Return the stabilised fit of the `unpenalised` columns alone, if there are any."""
        if not unpenalised.any():
            return None
        fit = self.stabilised if unpenalised.all() else self.select_columns(unpenalised).stabilised
        coef = np.zeros(len(unpenalised))
        coef[unpenalised] = fit.coef
        return FixedFit(coef, fit.fitted, fit.left_out)

    def _approximate_inflation(self) -> Inflation:
        """Predictions must not depend on the measured bias, which a fit only for prediction lacks."""
        if self.is_exact:
            return self.estimate_replica_bias().inflations[0]
        kappa = 1.0
        if self.penalty_share == 0 and not self.is_robust:
            kappa = estimate_fit_order_parameters(self.stabilised)[0].approximate_kappa ** 0.5
        return Inflation(kappa, 1.0, kappa**2, np.inf, 0.0, 0.0)

    # Imputation

    def with_imputed_design(self, centred: Matrix) -> Self:
        following = super().with_imputed_design(centred)
        if "family" in vars(self):  # it does not depend on the covariates, and can hold a starting point
            following.family = self.family
        return following

    def approximate_fit(self, previous: Self, is_corrected: bool) -> None:
        if self.is_exact or not (is_corrected or previous.has_finite_mle):
            return
        self.design.smoothing = previous.design.smoothing
        if (fit := refit_nearby(previous.select_reported_fit(is_corrected), self.design)) is None:
            return
        if is_corrected:
            self.stabilised = fit
        else:
            self.mle = MleFit(fit.minimum, build_wald_estimates(fit.coef, fit.compute_raw_covariance()[0]))

    def draw_posterior(self, bias: Bias | None, column_order: Index, rng: np.random.Generator) -> PosteriorDraw:
        if bias is None and self.has_finite_mle:
            coef, covariance = self.mle.estimates.coef / self.uncorrected_kappa, self.mle.estimates.sampling_covariance
        else:
            kappa = 1.0 if bias is None else bias.inflations[0].kappa
            dispersion = self.dispersion if bias is None else bias.inflations[0].dispersion
            coef = self.stabilised.coef / kappa
            covariance = self.stabilised.compute_raw_covariance()[0] * (dispersion / kappa**2)
        return self.build_draw(coef + sample_normal(covariance, column_order, rng), self.dispersion)

    def build_draw(self, coef: Vector, dispersion: float) -> PosteriorDraw:
        point = self.family.evaluate(linalg.matvec(self.X, coef))
        loss_units = dispersion * self.patients_per_row

        def compute_losses(eta: Matrix, rows: Index, proposals: Matrix) -> Matrix:
            losses = self.family.compute_row_losses(point, np.tile(rows, len(proposals)), proposals.ravel())
            return losses.reshape(len(proposals), -1) / loss_units[rows]

        return PosteriorDraw(coef[None], compute_losses)

    @property
    def patients_per_row(self) -> Vector:
        """Each episode's weighted loss over that of one patient."""
        return self.family.weight
