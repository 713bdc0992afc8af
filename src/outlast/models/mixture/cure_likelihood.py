"""The likelihood of the mixture cure model, and the check that follow-up identifies a cure.

A nonparametric baseline could mimic any cure, so the survival of the uncured is set to zero after the last event of any
stratum: the zero-tail constraint. The one nuisance parameter is the log odds of cure at the covariates' means.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, gammaincinv, logit

from outlast.data.ordering import merge_near_ties
from outlast.data.outcome import Outcome
from outlast.data.sample import Sample
from outlast.data.step_function import EventTimes
from outlast.errors import format_count
from outlast.inference.bias.inflation import Bias
from outlast.inference.censoring import apply_censoring, sample_event_times
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.inference.joint_likelihood import MovedLosses
from outlast.inference.likelihood import Inference
from outlast.inference.parameters import Parameters, compute_risks
from outlast.io.notes import Note, NoteTemplate
from outlast.models.mixture.likelihood import (
    WEAK_PRIOR_PRECISION,
    MixtureLikelihood,
    MixtureTerms,
    NuisanceSpecification,
)
from outlast.models.mixture.row_terms import compute_cure_terms
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

MIN_TAIL_ROWS = 5  # followed beyond the last event
LATE_EVENT_COUNT = 30
MAX_LATE_RATE = 0.1  # as a share of the early event rate
MAX_LATE_LOSS = 0.2  # as a share of the survivors

UNIDENTIFIED_CURE = NoteTemplate(
    "unidentified_cure",
    "Follow-up is too short to identify a cure: {reason}. The cured fraction has only an upper limit, and the "
    "coefficients describe having the event by {horizon}. Use Cox, or follow for longer.",
    is_warning=True,
)


def is_after_last_event(grid: EventTimes, times: Matrix) -> Mask:
    return times > grid.times.max(initial=0.0) * (1 + grid.tolerance)


def check_follow_up(sample: Sample) -> Note | None:
    """Return a warning unless the events have nearly stopped while patients are still being followed.

    From one of the last events on, the upper 90% limit of the event rate must be below `MAX_LATE_RATE` times the rate
    up to the median event, and must lose less than `MAX_LATE_LOSS` of the survivors in as long again.
    """
    y = merge_near_ties(sample.outcome)
    counts = np.ones(len(y)) if sample.frequencies is None else sample.frequencies
    times, inverse = np.unique(y.time[y.event], return_inverse=True)
    totals = np.cumsum(np.bincount(inverse, counts[y.event]))
    event_count = totals[-1]
    median = np.searchsorted(totals, event_count // 2, side="right")
    late = np.searchsorted(totals, event_count - np.arange(min(LATE_EVENT_COUNT, event_count // 2 + 1)))
    early_rate = totals[median] / max(linalg.dot(counts, np.minimum(y.time, times[median])), 1e-100)
    person_times = np.array([linalg.dot(counts, np.maximum(y.time - time, 0)) for time in times[late]])
    rates = gammaincinv(event_count - totals[late] + 1, 0.9) / np.maximum(person_times, 1e-100)
    tail_count = counts[y.time > times[-1] * (1 + y.tolerance)].sum()
    if tail_count < MIN_TAIL_ROWS:
        reason = f"it goes beyond the last event in {format_count(tail_count, 'row')}, and {MIN_TAIL_ROWS} are needed"
    elif not ((rates < MAX_LATE_RATE * early_rate) & (rates * times[late] < MAX_LATE_LOSS)).any():
        ratio = rates.min() / early_rate
        reason = f"events have not died out, and at its end may still come at {ratio:.0%} of their early rate"
    else:
        return None
    # The last event could be in a small stratum, whose times a model file omits.
    return UNIDENTIFIED_CURE(reason=reason, horizon=f"{times[-1]:g}" if sample.strata is None else "the last event")


@dataclass
class CureLikelihood(MixtureLikelihood):
    """Unless the cure `is_identified`, a weak prior keeps the fit finite. The offset is on the latency's log hazard."""

    is_identified: bool

    @property
    def labels(self) -> tuple[str, ...]:
        return ("latency", "cure")

    @property
    def offset_predictors(self) -> slice:
        return slice(1)

    @property
    def replica_obstacle(self) -> str:
        return "a cure model"

    @property
    def coef_prior_precision(self) -> float:
        return 0.0 if self.is_identified else WEAK_PRIOR_PRECISION

    @cached_property
    def _is_in_tail(self) -> Mask:
        return is_after_last_event(self.grids[0], self.sample.outcome.time)

    @cached_property
    def _effective_patient_count(self) -> float:
        """Kish's, under sampling weights."""
        count, weights = self.sample.patient_count, self.weights
        return min(count, weights.sum() ** 2 / linalg.dot(weights, weights)) if self.sample.robust else count

    @cached_property
    def _plateau(self) -> float:
        """The Kaplan-Meier curves' mean final level, as a rough cured fraction."""
        sets = self.hazard_steps[0].sets
        hazards = np.bincount(sets.stratum_codes, sets.compute_product_limit()[0], len(sets.stratum_weight))
        return min(max(float(np.exp(-hazards) @ sets.stratum_weight / sets.stratum_weight.sum()), 0.02), 0.98)

    def describe_nuisance(self, start: Parameters | None) -> NuisanceSpecification:
        plateau = self._plateau
        return NuisanceSpecification(
            np.array([logit(plateau)]) if start is None else start.nuisance,
            np.array([self._effective_patient_count * plateau * (1 - plateau)]),
            prior_precision=self.coef_prior_precision,
        )

    def compute_terms(self, eta: Matrix, nuisance: Vector, steps: list[Vector]) -> MixtureTerms:
        layout = self.hazard_steps[0]
        exposure, event = layout.compute_exposure(steps[0]), self.sample.outcome.event
        terms = compute_cure_terms(eta, nuisance[0], exposure, event, self._is_in_tail, self.weights)
        return MixtureTerms(terms[0], terms[1:3], terms[2].sum(keepdims=True), [layout.sum_exposed(terms[3])])

    def bind_moved_losses(self, parameters: Parameters) -> MovedLosses:
        exposure = self.hazard_steps[0].compute_exposure(self.expand_steps(parameters)[0])
        event, is_in_tail, intercept = self.sample.outcome.event, self._is_in_tail, parameters.nuisance[0]

        def compute_losses(_: Matrix, rows: Index, eta: Matrix) -> Vector:
            eta, weights = np.ascontiguousarray(eta), np.ones(len(rows))
            return -compute_cure_terms(eta, intercept, exposure[rows], event[rows], is_in_tail[rows], weights)[0]

        return compute_losses

    def simulate_outcome(self, truth: Parameters, eta: Matrix, rng: np.random.Generator) -> Outcome:
        y, grid, eta = self.sample.outcome, truth.grids[0], eta + self.offsets
        times = sample_event_times(grid, truth.baselines[0].steps, compute_risks(eta[0]), y, rng, self.sample.strata)
        is_cured = rng.random(len(y)) < expit(truth.nuisance[0] + eta[1])
        return apply_censoring(y, np.where(is_cured, np.inf, np.minimum(times, grid.times.max())), rng)

    def estimate_auxiliary(self, parameters: Parameters, bias: Bias | None) -> Estimates:
        """Return the log odds of the cured fraction: the mean fitted probability, which overfitting leaves unbiased."""
        fitted, shares = parameters if bias is None else self.stabilised_parameters, self.weights / self.weights.sum()

        def compute_probabilities(at: Parameters) -> Vector:
            return np.clip(expit(at.nuisance[0] + linalg.matvec(self.X, at.coef[1])), 1e-12, 1 - 1e-12)

        probabilities = compute_probabilities(fitted)
        fraction = linalg.dot(shares, probabilities)
        if not fitted.has_covariance:
            return build_wald_estimates(logit([fraction]))
        estimates = fitted.estimate_function(lambda at: logit([linalg.dot(shares, compute_probabilities(at))]))
        covariate_variance = linalg.dot(shares, (probabilities - fraction) ** 2) / self._effective_patient_count
        return replace(
            estimates,
            sampling_covariance=estimates.sampling_covariance + covariate_variance / (fraction * (1 - fraction)) ** 2,
        )

    def report(self, inference: Inference, centre: Vector, offset_centre: float) -> Inference:
        def add_intercept(estimates: tuple[Estimates, ...], parameters: Parameters) -> tuple[Estimates, ...]:
            latency, cure = estimates
            covariance = parameters.covariance[self.width :, self.width :]
            jacobian = np.append(-centre, 1.0)[None]
            return latency, cure.prepend_intercepts(parameters.nuisance - centre @ cure.coef, jacobian, covariance)

        return replace(
            inference,
            estimates=add_intercept(inference.estimates, inference.parameters),
            mle=add_intercept(inference.mle, inference.mle_parameters),
        )
