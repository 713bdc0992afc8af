"""The exact conditional likelihood of tied events, as in matched sets with several cases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from outlast.data.sample import Sample
from outlast.errors import InputError
from outlast.families.exact_cox import ExactCoxFamily
from outlast.inference.bias.inflation import Bias, Inflation
from outlast.inference.bias.subsampling import SubsamplingMeasurement
from outlast.inference.calibration import Calibration
from outlast.inference.config import FitConfig, RandomState
from outlast.inference.dataset import Dataset
from outlast.inference.estimates import Estimates
from outlast.inference.likelihood import MIN_STRATA_AS_UNITS, CorrectionChoice
from outlast.inference.parameters import Parameters
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.pipeline import fit_regression
from outlast.inference.results import RegressionResult
from outlast.io.notes import NoteTemplate
from outlast.models.cox.partial_likelihood import PartialLikelihood
from outlast.numerics import linalg
from outlast.replica.order_parameters import estimate_order_parameters

NOT_MATCHED_SETS = (
    f"With ties='exact', overfitting is corrected only in more than {MIN_STRATA_AS_UNITS} matched sets: strata whose "
    "events all share one time. ties='efron' corrects any study."
)
EXACT_TIES = NoteTemplate(
    "exact_ties",
    "Tied events have their exact conditional likelihood, so each ratio is an odds ratio within a risk set.",
)


@dataclass
class ExactLikelihood(PartialLikelihood[ExactCoxFamily]):
    """Its bootstrap resamples matched sets whole, or redraws the cases within each."""

    supports_sparse = False

    def build_family(self, episodes: Sample) -> ExactCoxFamily:
        return ExactCoxFamily(episodes.build_risk_sets(), episodes.offset)

    @property
    def has_matched_sets(self) -> bool:
        set_counts = np.diff(self.family.sets.starts)
        return bool(self.sample.periods is None and set_counts.max() == 1 and set_counts.sum() > MIN_STRATA_AS_UNITS)

    @property
    def automatic_choice(self) -> CorrectionChoice | None:
        return None if self.has_matched_sets else CorrectionChoice("none", NOT_MATCHED_SETS, is_calibrated=False)

    def has_small_strata(self, covariates_per_event: float) -> bool:
        return True

    def find_replica_obstacle(self, covariates_per_event: float) -> str:
        return "ties='exact'"

    def needs_penalty(self, allows_penalty: bool) -> bool:
        if self.width > self.max_width:
            raise InputError(
                f"ties='exact' takes no penalty, so these rows support at most {self.max_width:,} coefficients, not "
                f"{self.width:,}; use ties='efron'."
            )
        return False

    def convert_subsampled(self, predictor: int, measured: SubsamplingMeasurement) -> Inflation:
        """Conditioning estimates no intercepts, so the noise is measured with the exact Hessian's diagonal."""
        inflation, fit, rows = super().convert_subsampled(predictor, measured), self.stabilised, self.active_rows
        if fit.predictor_penalty:
            return inflation
        gradient = fit.minimum.point.gradient[rows]
        curvature = self.family.compute_hessian_diagonal(fit.minimum.point)[rows]
        order = estimate_order_parameters(fit.predictor_variance, gradient, curvature, self.width / len(gradient))
        return replace(inflation, dispersion=min(max(order.v2 / order.tau, 1.0), inflation.dispersion))

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        point = self.family.evaluate(linalg.matvec(self.X, estimates[0].coef)).breslow
        return self._build_parameters(estimates[0].coef, self._build_baseline(self.X, point), estimates[0].covariance)

    def calibrate(
        self, bias: Bias | None, mask: PenaltyMask, allows_prior: bool, rng: RandomState
    ) -> tuple[Calibration, ...]:
        return super().calibrate(bias, mask, False, rng)

    def simulate_study(self, truth: Parameters, rng: np.random.Generator) -> Self:
        template = self._simulation_template
        sets, y = template.family.sets, template.sample.outcome
        is_at_risk = sets.last > sets.first
        time = np.where(is_at_risk, sets.times[sets.last - 1], y.time)
        event = template.family.sample_events(linalg.matvec(template.X, truth.coef[0]), rng)
        return replace(template, sample=replace(template.sample, y=y.replace(time=time, event=event)))


def has_tied_events(sample: Sample) -> bool:
    """Return whether any risk set has several events. Otherwise all methods for ties agree."""
    sets = sample.episode_sample.build_risk_sets()
    return bool((sets.event_counts > 1).any() or (sample.frequencies is not None and sets.event_weight.max() > 1))


def fit_exact_ties(dataset: Dataset, config: FitConfig) -> RegressionResult:
    sample = dataset.sample
    if sample.weights is not None or sample.robust or sample.clusters is not None:
        raise InputError(
            "With tied events, ties='exact' takes no weights, clusters, recurrent events or robust errors; use "
            "ties='efron'."
        )
    if config.requests_penalty:
        raise InputError("With tied events, ties='exact' takes no penalty; use ties='efron'.")
    likelihood = ExactLikelihood(sample, dataset.covariates)
    if config.correction == "bootstrap" and not likelihood.has_matched_sets:
        raise InputError(NOT_MATCHED_SETS)
    result = fit_regression([likelihood], dataset, config)
    return replace(result, notes=(EXACT_TIES(), *result.notes))
