"""The interface between a regression model and the pipeline.

A `Likelihood` is one model on one complete table. It computes each fit when first asked. Two subclasses supply the
optimisation: `ProfileLikelihood` for a `Family`, and `JointLikelihood` for anything else. The measurement of bias and
the assembly of estimates are here, once. Penalised fits are not part of this interface: the pipeline chooses their
solver by subclass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.sample import Sample
from outlast.errors import ConvergenceError
from outlast.inference.bias.inflation import Bias, Inflation, compute_log_hazards, remove_bias
from outlast.inference.bias.simulation import ParametricBootstrap, SimulationBudget
from outlast.inference.bias.subsampling import (
    Folds,
    Refit,
    SubsamplingMeasurement,
    choose_fold_count,
    encode_units,
    measure_inflation,
)
from outlast.inference.calibration import Calibration
from outlast.inference.config import RandomState
from outlast.inference.covariates import Covariates
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.inference.memory_estimates import require_densified_memory
from outlast.inference.notes import SURVIVAL_WORDING, Wording
from outlast.inference.parameters import Parameters
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.results import CorrectionMethod, Overfitting, SmoothTerms, SparsePosterior, TestedSubset
from outlast.numerics.arrays import Index, Mask, Matrix, RowSelection, Vector
from outlast.numerics.sparse_matrix import SparseMatrix

STRATUM_EVENTS = 100  # times the covariates per event: what a stratum needs for its baseline to count as known
MIN_STRATA_AS_UNITS = 30  # from this many small strata on, each is resampled whole


class CorrectionChoice(NamedTuple):
    """A correction, with its `assumptions` or the reason for none. Predictions can be calibrated without one."""

    method: CorrectionMethod
    assumptions: str
    is_calibrated: bool


@dataclass(frozen=True)
class Inference:
    """The estimates of one likelihood. `estimates`, `mle` and `overfitting` have an entry for each linear predictor."""

    estimates: tuple[Estimates, ...]
    mle: tuple[Estimates, ...]
    parameters: Parameters
    mle_parameters: Parameters
    overfitting: tuple[Overfitting, ...]
    log_likelihood: float
    auxiliary: Estimates = field(default_factory=lambda: build_wald_estimates(np.zeros(0)))
    tested: TestedSubset | None = None
    posterior: SparsePosterior | None = None
    smooth: SmoothTerms | None = None


class PosteriorDraw(NamedTuple):
    """Coefficients drawn for one round of imputation, as predictors by columns.

    `compute_losses(eta, rows, proposals)` returns the negative log-likelihood, up to a constant for each row, of the
    episodes `rows` under each proposal. `eta` is predictors by episodes, and `proposals` is candidates by predictors by
    `rows`. Neither includes the offset.
    """

    coef: Matrix
    compute_losses: Callable[[Matrix, Index, Matrix], Matrix]


@dataclass
class Likelihood(ABC):
    """A model on one complete table. Subclasses add their options as fields.

    Attributes:
        wording: The model's terms in notes.
        is_exact: Whether the replica theory holds for any design, as it does for least squares.
        supports_sparse: Whether `X` can be a `SparseMatrix`. Otherwise a sparse design is made dense.
        has_leave_one_out: Whether `calibrate` works without a measured bias.
        relative_table_cost: The time to fit one imputed table, per linear predictor, relative to Cox's model.
        negligible_bias: For each correction, the `expected_bias` below which the automatic choice skips it.
    """

    wording: ClassVar[Wording] = SURVIVAL_WORDING
    is_exact: ClassVar[bool] = False
    supports_sparse: ClassVar[bool] = False
    has_leave_one_out: ClassVar[bool]
    relative_table_cost: ClassVar[int] = 1
    negligible_bias: ClassVar[frozendict[str, float]]
    simulation_budget: ClassVar[SimulationBudget]
    max_subsampling_folds: ClassVar[int]

    sample: Sample
    covariates: Covariates

    # The data

    @cached_property
    def X(self) -> Matrix:
        """The fitted columns, with a row for each episode."""
        X = self.covariates.build_matrix(self.sample)
        if self.supports_sparse or not isinstance(X, SparseMatrix):
            return X
        require_densified_memory(*X.shape)
        return X.toarray()

    @property
    def width(self) -> int:
        """The number of fitted columns."""
        return len(self.covariates.indices)

    @property
    def effective_width(self) -> float:
        """`width`, with each penalised spline counted by its effective degrees of freedom."""
        return self.width

    @property
    def labels(self) -> tuple[str, ...]:
        """The label of each linear predictor."""
        return ("",)

    @property
    def event_rows(self) -> RowSelection:
        """The episodes that limit what can be estimated: the events, or the rarer classes."""
        return self.sample.episode_sample.outcome.event

    @cached_property
    def event_count(self) -> int:
        """The number of `event_rows`, with frequency weights counted, and a repeated patient counted once.

        A Poisson row counts once, whatever its number of events.
        """
        episodes = self.sample.episode_sample
        weights = episodes.row_weights[self.event_rows]
        if self.sample.frequencies is not None:
            return int(weights.sum())
        return int(episodes.limit_to_patients(len(weights), self.event_rows))

    @property
    def zeta(self) -> float:
        """The ratio p / N of fitted columns to patients. A row that pools patients, as in a rate table, counts once."""
        return self.effective_width / self.sample.patient_count

    @property
    def outcome_scale(self) -> float:
        """The factor by which a numeric outcome is divided for fitting."""
        return 1.0

    @property
    def is_robust(self) -> bool:
        """Whether covariances are sandwich estimates."""
        return self.sample.robust

    @cached_property
    def canonical_order(self) -> Index:
        """The order of the sample's rows in which random numbers are assigned."""
        return self.sample.compute_canonical_order(self.X if self.sample.periods is None else self.covariates.centred)

    @cached_property
    def knots(self) -> Vector:
        """The times at which the bias of a baseline hazard is measured."""
        y = self.sample.y
        if not isinstance(y, Outcome):
            return np.zeros(0)
        return np.quantile(
            self.sample.episode_sample.outcome.time[self.event_rows], np.linspace(0.1, 0.9, 9), method="lower"
        )

    def select_rows(self, rows: RowSelection) -> Self:
        return replace(self, sample=self.sample.select_rows(rows), covariates=self.covariates.select_rows(rows))

    def select_columns(self, mask: Mask) -> Self:
        return replace(self, covariates=self.covariates.select_columns(mask))

    def with_data(self, sample: Sample, X: Matrix) -> Self:
        """Return this model on a `sample` without periods, whose fitted columns are `X`."""
        return replace(self, sample=sample, covariates=self.covariates.replace_fitted_columns(X))

    def with_imputed_design(self, centred: Matrix) -> Self:
        """Return this model on the next imputed table."""
        return replace(self, covariates=replace(self.covariates, centred=centred))

    def has_small_strata(self, covariates_per_event: float) -> bool:
        """Return whether the strata are too many and too small for their baselines to count as known."""
        strata = self.sample.episode_sample.strata
        if strata is None:
            return False
        counts = np.bincount(strata[self.event_rows])
        return bool(len(counts) > 4 and counts @ counts / counts.sum() < max(STRATUM_EVENTS * covariates_per_event, 5))

    @property
    @abstractmethod
    def covariates_per_event(self) -> float:
        """The number of coefficients over the effective number of events."""

    @abstractmethod
    def needs_penalty(self, allows_penalty: bool) -> bool:
        """Return whether there are too many columns for maximum likelihood.

        Raise InputError if no fit exists, with or without the penalty that `allows_penalty` permits.
        """

    @abstractmethod
    def find_estimable_columns(self, is_penalised: bool) -> Mask: ...

    # Fits. The stabilised fit is the one that is corrected: maximum likelihood, penalised only if it nearly diverges.

    @property
    @abstractmethod
    def mle_estimates(self) -> tuple[Estimates, ...]: ...

    @property
    @abstractmethod
    def mle_parameters(self) -> Parameters:
        """The maximum-likelihood parameters. A subclass can omit those that `report` does not read."""

    @property
    @abstractmethod
    def log_likelihood(self) -> float: ...

    @property
    def null_log_likelihood(self) -> float:
        return np.nan

    @property
    def has_finite_mle(self) -> bool:
        return not any(estimates.is_infinite.any() for estimates in self.mle_estimates)

    @property
    @abstractmethod
    def stabilised_parameters(self) -> Parameters:
        """The stabilised fit's parameters. A subclass can omit those whose bias is not measured by refitting."""

    @property
    @abstractmethod
    def is_stabilised(self) -> bool:
        """Whether the stabilised fit has any penalty."""

    @property
    @abstractmethod
    def penalty_share(self) -> float:
        """The stabilised fit's penalty on the linear predictor, as a share of its maximum."""

    @abstractmethod
    def compute_information(self, predictor: int) -> Matrix:
        """Return the stabilised fit's information in the coefficients of one linear predictor."""

    @abstractmethod
    def compute_predictor_size(self, predictor: int) -> float:
        """Return the root mean square of a maximum-likelihood linear predictor."""

    # The choice of a correction

    @property
    @abstractmethod
    def expected_bias(self) -> float:
        """The order of magnitude of the coefficients' relative bias."""

    @property
    @abstractmethod
    def replica_obstacle(self) -> str | None:
        """What puts this fit outside the replica theory, if anything does."""

    @property
    def suits_replica(self) -> bool:
        """Whether the fitted predictor is near enough to normal, and weak enough, for the theory."""
        return False

    @property
    @abstractmethod
    def simulation_share(self) -> float:
        """The bootstrap's weight on simulated studies, from 0 to 1. The rest is on subsampling."""

    @property
    def automatic_choice(self) -> CorrectionChoice | None:
        """The model's own choice under `correction="auto"`, in place of the shared rules."""
        return None

    @property
    def bootstrap_skip_reason(self) -> str | None:
        """Why an automatic bootstrap is not worth running, if it is not."""
        return None

    # Bias

    def estimate_bias(self, method: CorrectionMethod, random_state: RandomState, only_to_predict: bool = False) -> Bias:
        """Measure the bias of the stabilised fit by `method`, "replica" or "bootstrap"."""
        if method == "replica":
            try:
                return self.estimate_replica_bias()
            except ConvergenceError:  # in a very small study, a maximum can exist where the theory has none
                if self.penalty_share == 1:
                    raise
        share = self.simulation_share
        if share == 0:
            return self._subsample()
        simulated = self._simulate(np.random.default_rng(random_state), only_to_predict)
        return simulated if share == 1 else self._subsample().interpolate(simulated, share)

    def estimate_replica_bias(self) -> Bias:
        """Return the bias by replica theory. A subclass must override this if its `replica_obstacle` can be None."""
        raise NotImplementedError

    def remove_bias(self, parameters: Parameters, bias: Bias) -> Parameters:
        return remove_bias(parameters, bias, self.knots)

    @property
    def active_rows(self) -> RowSelection:
        """The episodes on which the likelihood depends."""
        return slice(None)

    @property
    def regularity(self) -> Vector:
        """For each coefficient, 1 less its share of the stabilised fit's penalty for divergence."""
        return np.ones(self.width)

    @abstractmethod
    def refit_reweighted(self, factors: Vector) -> Refit:
        """Repeat the stabilised fit with each episode's weight multiplied by a factor."""

    @abstractmethod
    def convert_subsampled(self, predictor: int, measured: SubsamplingMeasurement) -> Inflation: ...

    @property
    def simulation_directions(self) -> Matrix:
        """Simulated studies have multiples of these as their true coefficients."""
        return self.stabilised_parameters.coef

    @abstractmethod
    def compute_gram(self) -> Matrix:
        """Return the covariance of the columns, under which a linear predictor's size is measured."""

    @abstractmethod
    def refit_simulated(self, study: Self, truth: Parameters, with_covariance: bool) -> Parameters:
        """Fit a simulated `study` with the stabilised fit's penalty on the linear predictor."""

    def choose_simulation_budget(self) -> SimulationBudget:
        return self.simulation_budget

    def simulate_study(self, truth: Parameters, rng: np.random.Generator) -> Self:
        """Return this model on a study simulated from `truth`."""
        template = self._simulation_template
        eta = truth.compute_predictors(template.X)
        y = template.simulate_outcome(truth, eta, rng)
        y.require_events()
        return replace(template, sample=replace(template.sample, y=y))

    def simulate_outcome(self, truth: Parameters, eta: Matrix, rng: np.random.Generator) -> Outcome:
        """Return new outcomes for the sample, given `eta` without the offset.

        A subclass whose `simulation_share` can be positive must override either this or `simulate_study`.
        """
        raise NotImplementedError

    @cached_property
    def _simulation_template(self) -> Self:
        """This model with one row for each episode of each patient, in canonical order."""
        ordered = self.select_rows(self.canonical_order)
        sample, rows = ordered.sample.expand_frequencies()
        return self.with_data(sample.episode_sample, ordered.covariates.select_rows(rows).build_matrix(sample))

    def _build_folds(self) -> Folds:
        sample, rows = self.sample, self.active_rows
        episodes = sample.episode_sample
        groups, frequencies = sample.groups, episodes.frequencies if sample.clusters is None else None
        has_many_strata = episodes.strata is not None and episodes.strata.max() >= MIN_STRATA_AS_UNITS
        if sample.clusters is None and has_many_strata and self.has_small_strata(self.covariates_per_event):
            groups, frequencies = episodes.strata, None
        positions = self.canonical_order.argsort()[sample.episode_rows]
        units = np.zeros(len(positions), np.intp)
        units[rows] = encode_units(positions[rows], None if groups is None else groups[rows])
        fold_count = min(choose_fold_count(self.width), self.max_subsampling_folds)
        return Folds(units, frequencies, fold_count, sample.robust and bool(np.ptp(sample.row_weights) > 0))

    def _subsample(self) -> Bias:
        folds, fitted = self._build_folds(), self.stabilised_parameters
        refits = folds.map_refits(self.refit_reweighted)
        measurements = [
            measure_inflation(
                folds,
                refits,
                fitted,
                index,
                self.compute_information(index),
                self.regularity,
                self.covariates_per_event,
            )
            for index in range(len(fitted.coef))
        ]
        inflations = tuple(self.convert_subsampled(index, measured) for index, measured in enumerate(measurements))
        kappa = float(np.mean([measured.kappa for measured in measurements]))
        nuisance = folds.extrapolate_bias([refit.parameters.nuisance for refit in refits], fitted.nuisance, kappa)
        if not refits[0].parameters.baselines:
            return Bias(inflations, nuisance)
        levels = [compute_log_hazards(refit.parameters, self.knots) for refit in refits]
        return Bias(
            inflations, nuisance, folds.extrapolate_bias(levels, compute_log_hazards(fitted, self.knots), kappa)
        )

    def _simulate(self, rng: np.random.Generator, only_to_predict: bool) -> Bias:
        fitted = self.stabilised_parameters

        def build_truth(coef: Matrix, bias: Bias | None) -> Parameters:
            corrected = fitted if bias is None else self.remove_bias(fitted, bias)
            return replace(self.anonymize(corrected) if corrected.baselines else corrected, coef=coef)  # and smoother

        def refit(truth: Parameters, rng: np.random.Generator, with_covariance: bool) -> Parameters:
            return self.refit_simulated(self.simulate_study(truth, rng), truth, with_covariance)

        bootstrap = ParametricBootstrap(
            coef=fitted.coef,
            directions=self.simulation_directions,
            gram=self.compute_gram(),
            knots=self.knots,
            build_truth=build_truth,
            refit=refit,
            budget=self.choose_simulation_budget(),
            prior_bias=None if self.penalty_share else self.expected_bias,
            zeta=self.zeta,
            df=max(self.sample.patient_count - fitted.coef.size, 1),
        )
        return bootstrap.estimate_bias(rng, only_pilots=only_to_predict and not self.has_leave_one_out)

    # Estimates

    def infer(self, bias: Bias | None, choice: CorrectionChoice, uses_wald: bool) -> Inference:
        """Return the estimates less `bias`. With `uses_wald`, uncorrected ones have R's standard errors and tests."""
        estimates = self.estimate_coefficients(bias, uses_wald)
        parameters = self.estimate_parameters(bias, estimates)
        return Inference(
            estimates=estimates,
            mle=self.mle_estimates,
            parameters=parameters,
            mle_parameters=self.mle_parameters,
            overfitting=tuple(self._describe_overfitting(index, bias, choice) for index in range(len(estimates))),
            log_likelihood=self.log_likelihood,
            auxiliary=self.estimate_auxiliary(parameters, bias),
        )

    @abstractmethod
    def estimate_coefficients(self, bias: Bias | None, uses_wald: bool) -> tuple[Estimates, ...]: ...

    @abstractmethod
    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        """Return all the parameters that go with `estimates`: corrected, or without `bias` by maximum likelihood."""

    def estimate_auxiliary(self, parameters: Parameters, bias: Bias | None) -> Estimates:
        """Return `RegressionResult.auxiliary`."""
        return build_wald_estimates(np.zeros(0))

    def report(self, inference: Inference, centre: Vector, offset_centre: float) -> Inference:
        """Return `inference` with `estimates`, `mle`, `tested` and `posterior` on the summary's scale.

        Any intercepts lead `estimates` and `mle`. `centre` is that of the fitted columns.
        """
        return inference

    def anonymize(self, parameters: Parameters) -> Parameters:
        """Smooth the baselines' steps, from which single patients' risks could be recovered."""
        return parameters

    def _describe_overfitting(self, predictor: int, bias: Bias | None, choice: CorrectionChoice) -> Overfitting:
        if bias is None:
            size = self.compute_predictor_size(predictor)
            return Overfitting("none", self.zeta, 1.0, 0.0, size, True, 1.0, choice.assumptions)
        inflation, ratio = bias.inflations[predictor], self._compute_mle_ratio(predictor)
        return Overfitting(
            method=choice.method,
            zeta=self.zeta,
            kappa=ratio * inflation.kappa,
            v=ratio * inflation.v if np.isfinite(ratio) else ratio,
            signal=inflation.signal,
            detectable=True,
            stabilised_kappa=inflation.kappa,
            assumptions=choice.assumptions,
            is_stabilised=self.is_stabilised,
            is_subsampled=choice.method == "bootstrap" and self.simulation_share == 0,
        )

    def _compute_mle_ratio(self, predictor: int) -> float:
        """Return the slope of the maximum-likelihood coefficients on the stabilised ones."""
        mle = self.mle_estimates[predictor]
        is_finite = ~mle.is_infinite
        if not is_finite.any() or (is_finite.mean() <= 0.5 and self.penalty_share > 0):
            return np.inf
        if self.penalty_share == 0:
            return 1.0
        coef = self.stabilised_parameters.coef[predictor] * is_finite
        direction = self.compute_information(predictor) @ coef
        return float((mle.coef * is_finite @ direction + 1e-300) / (coef @ direction + 1e-300))

    # Prediction

    @abstractmethod
    def calibrate(
        self, bias: Bias | None, mask: PenaltyMask, allows_prior: bool, rng: RandomState
    ) -> tuple[Calibration, ...]:
        """Scale each linear predictor for prediction. `bias` is given unless `has_leave_one_out`.

        With `allows_prior`, a model can predict by a posterior mean instead.
        """

    @abstractmethod
    def fit_predictor(self, coef: Matrix, scores: Sequence[Matrix], parameters: Parameters) -> Parameters:
        """Return parameters with `coef`, and the rest fitted to the left-out `scores` of each completed table.

        `parameters` are the corrected ones.
        """

    def fit_score_model(self, scores: Matrix) -> Parameters | None:
        """Return `RegressionResult.score_model`, if the model has one."""
        return None

    # Imputation

    def approximate_fit(self, previous: Self, is_corrected: bool) -> None:  # noqa: B027
        """Fit from the `previous` table, if that is quicker. Only `penalty_share` and `draw_posterior` may follow."""

    @abstractmethod
    def draw_posterior(self, bias: Bias | None, column_order: Index, rng: np.random.Generator) -> PosteriorDraw: ...

    @property
    def table_cost(self) -> int:
        """The time to fit one imputed table, as the cells of a design on which Cox's model takes as long."""
        return self.relative_table_cost * len(self.labels) * self.X.size

    def compute_attenuation(self) -> float:
        """Return a, such that an unobserved risk of small variance s attenuates effects by 1 + a s."""
        return 0.0

    @property
    def uncorrected_kappa(self) -> float:
        """A rough kappa for the draws of an uncorrected chain, whose inflation would otherwise compound."""
        return 1.0 if self.is_exact else 1 + min(self.covariates_per_event, 1.0)
