"""The full likelihood of proportional hazards with a nonparametric baseline, for interval-censored times."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.step_function import EventTimes
from outlast.errors import InputError
from outlast.inference.baseline import Baseline
from outlast.inference.censoring import apply_censoring, sample_event_times
from outlast.inference.divergence import find_divergent_coefficients
from outlast.inference.joint_likelihood import JointFit, JointLikelihood, MovedLosses, invert_regularised
from outlast.inference.parameters import Parameters, compute_risks
from outlast.models.nonparametric.intervals import InnermostIntervals, IntervalFit
from outlast.models.nonparametric.turnbull import TERMINAL_HAZARD_STEP
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

BLOCK_EVENTS = 10
MAX_START_SPREAD = 4.0  # of the predictor. Beyond it, the initial baseline suits it so badly that the solver stalls


@dataclass
class IntervalLikelihood(JointLikelihood):
    """The baseline steps at the right end of each innermost interval, or at the left end of an unbounded one.

    Attributes:
        start_phi: The previous imputed table's log cumulative hazard, which goes with `start`.
    """

    start_phi: Vector | None = field(default=None, init=False)

    @property
    def replica_obstacle(self) -> str:
        return "interval censoring"

    @cached_property
    def intervals(self) -> InnermostIntervals:
        intervals = InnermostIntervals(self.sample.outcome, self.weights, self.sample.strata)
        if not intervals.is_free.any():
            raise InputError("Every interval overlaps every other, so they say nothing about who had the event first.")
        return intervals

    @cached_property
    def _null_fit(self) -> IntervalFit:
        return IntervalFit(self.intervals, np.zeros((len(self.sample), 0)), np.zeros(0), self.offsets[0])

    @property
    def null_log_likelihood(self) -> float:
        return self._null_fit.log_likelihood

    @property
    def equivalent_nuisance_count(self) -> float:
        """Each step of the baseline that wide intervals share inflates the effects as up to two coefficients would."""
        intervals = self.intervals
        is_wide = self.sample.outcome.event & (intervals.high > intervals.first)
        changes = np.bincount(intervals.first, is_wide, len(intervals) + 1) - np.bincount(intervals.high + 1, is_wide)
        is_shared = (np.cumsum(changes)[:-1] > 0) & (intervals.left < intervals.right)
        return 2.0 * np.count_nonzero(is_shared & (intervals.compute_steps(self._null_fit.hazard) > 1e-9))

    @cached_property
    def _blocks(self) -> Index:
        """Runs of intervals with about `BLOCK_EVENTS` events. A stratum's last interval is a block of its own."""
        mass, is_free = self.intervals.initial_mass, self.intervals.is_free
        runs = (np.cumsum(mass) - mass) // (BLOCK_EVENTS * self.weights.mean())
        return np.cumsum(np.r_[False, (np.diff(runs) > 0) | ~is_free[1:] | ~is_free[:-1]])

    def with_imputed_design(self, centred: Matrix) -> Self:
        following = super().with_imputed_design(centred)
        following.intervals = self.intervals
        if "mle" in vars(self) and self.has_finite_mle:
            following.start_phi = self.intervals.compute_phi(self.mle.parameters.baselines[0].steps)
        return following

    def maximize(self, start: Parameters | None, penalty: float = 0.0, with_covariance: bool = True) -> JointFit:
        intervals, X, blocks, coef, phi = self.intervals, self.X, self._blocks, np.zeros(self.width), None
        if start is not None and start.compute_predictors(X).std() < MAX_START_SPREAD:
            coef, phi = start.coef[0], self.start_phi if start is self.start else None
        fit = IntervalFit(intervals, X, coef, self.offsets[0], penalty, with_covariance, phi)
        inverse_hessian = invert_regularised(
            fit.information, np.einsum("ij,ij,i->j", X, X, self.weights) * (1 + penalty)
        )
        covariance, variance = inverse_hessian, np.zeros(len(intervals))
        if with_covariance:
            variance = intervals.compute_steps(fit.compute_hazard_variance()) * intervals.is_free * self.event_weight
            if self.is_robust:
                covariance = self.compute_sandwich(fit.compute_scores() @ inverse_hessian)
        increments, is_bounded = np.maximum(intervals.compute_steps(fit.hazard), 0.0), np.isfinite(intervals.right)
        slopes = intervals.compute_steps(fit.hazard[:, None] * fit.slopes)
        means = sum_by_group(slopes, blocks, blocks[-1] + 1, 1.0 * intervals.is_free)
        means /= np.maximum(np.bincount(blocks, increments), 1e-12)[:, None]
        steps = np.where(intervals.is_free, increments, TERMINAL_HAZARD_STEP * is_bounded)
        baseline = Baseline(steps, variance, means, blocks, np.ones(len(intervals), np.intp))
        times = np.where(is_bounded, intervals.right, intervals.left)
        grid = EventTimes(times, intervals.starts, self.sample.outcome.tolerance)
        return JointFit(
            Parameters(fit.coef[None], np.zeros(0), covariance, (grid,), (baseline,)),
            fit.log_likelihood,
            find_divergent_coefficients(fit.coef[None], inverse_hessian, X),
            inverse_hessian * self.event_weight,
            lambda: fit.compute_scores() @ inverse_hessian,
        )

    def bind_moved_losses(self, parameters: Parameters) -> MovedLosses:
        intervals = self.intervals
        phi = intervals.compute_phi(parameters.baselines[0].steps)
        return lambda _, rows, eta: -np.nan_to_num(intervals.compute_terms(eta[0], phi, rows).log_likelihood, nan=-1e6)

    def simulate_outcome(self, truth: Parameters, eta: Matrix, rng: np.random.Generator) -> Outcome:
        y, risks = self.sample.outcome, compute_risks(eta + self.offsets)[0]
        times = sample_event_times(truth.grids[0], truth.baselines[0].steps, risks, y, rng, self.sample.strata)
        return apply_censoring(y, times, rng)

    def anonymize(self, parameters: Parameters) -> Parameters:
        """Keep each block's total, and divide it as the initial estimate does, which ignores the covariates."""
        intervals, blocks, baseline = self.intervals, self._blocks, parameters.baselines[0]
        initial_hazard = np.exp(np.where(intervals.is_free, intervals.compute_initial_phi()[:-1], 0.0))
        initial_steps = np.where(intervals.is_free, intervals.compute_steps(initial_hazard), 1.0)
        shares = initial_steps / np.bincount(blocks, initial_steps)[blocks]
        steps, variance = (
            shares * np.bincount(blocks, values)[blocks] if len(values) else values
            for values in (baseline.steps, baseline.variance)
        )
        return replace(parameters, baselines=(replace(baseline, steps=steps, variance=variance),))
