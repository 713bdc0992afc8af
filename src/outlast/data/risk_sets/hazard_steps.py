"""A baseline hazard as a vector of steps, for likelihoods from which it cannot be profiled out.

Under Breslow's rule a risk set has one step. Under Efron's, a set with d events has d steps, and those events are
exposed to the fraction 1 - j/d of step j. The likelihood sum(weight * log(step)) - sum(risk * exposure), maximised over
the steps, is then Cox's partial likelihood under that rule.
"""

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.risk_sets.sets import RiskSets
from outlast.numerics.arrays import Index, Mask, Vector, compiled


class HazardSteps:
    """The steps of the baseline hazard of `sets`, in their order: by stratum and then by time.

    Attributes
    ----------
    set_indices
        The risk set of each step.
    weight
        The event weight of each step.
    """

    def __init__(self, sets: RiskSets, efron: bool) -> None:
        self.sets = sets
        step_counts = sets.event_counts if efron else np.ones(len(sets), np.intp)
        self.set_indices = np.repeat(np.arange(len(sets)), step_counts)
        self.weight = (sets.event_weight / step_counts)[self.set_indices]
        offsets = np.r_[0, np.cumsum(step_counts)]
        self._tie_fraction = (np.arange(offsets[-1]) - offsets[self.set_indices]) / step_counts[self.set_indices]
        self._kernel_arguments = (sets.first, sets.last, sets.event, sets.is_stratum_start, offsets, self._tie_fraction)

    def __len__(self) -> int:
        return len(self.weight)

    def compute_exposure(self, steps: Vector) -> Vector:
        """For each row, sum the `steps` that it is exposed to."""
        return _compute_exposure(steps, *self._kernel_arguments)

    def sum_exposed(self, values: Vector) -> Vector:
        """For each step, sum `values` over the rows exposed to it. This is the transpose of `compute_exposure`."""
        return _sum_exposed(values, *self._kernel_arguments)

    def sum_by_set(self, steps: Vector) -> Vector:
        return np.bincount(self.set_indices, steps, len(self.sets))

    def average_at_event(self, values: Vector) -> Vector:
        """For each row, average the per-step `values` over the steps of its event; zero for a censored row."""
        means = self.sum_by_set(values * self.weight) / self.sets.event_weight
        return np.where(self.sets.event, means[self.sets.last - 1], 0.0)


def build_censoring_sets(y: Outcome, weight: Vector | None = None) -> RiskSets:
    """Return the risk sets with censoring as the event, which give the reverse Kaplan-Meier curve."""
    return RiskSets(y.replace(event=~y.event, entry=None), weight=weight)


def compute_censoring_survival(censoring: RiskSets, times: Vector, tolerance: float) -> Vector:
    """Return G(t-), the probability of being uncensored just before each of `times`."""
    hazard = np.concatenate(([0.0], censoring.compute_product_limit()[0].cumsum()))
    return np.exp(-hazard[np.searchsorted(censoring.times, times * (1 - tolerance))])


@compiled
def _compute_exposure(
    steps: Vector, first: Index, last: Index, event: Mask, is_stratum_start: Mask, offsets: Index, tie_fraction: Vector
) -> Vector:
    """The sums restart in each stratum, whose steps could otherwise vanish in the rounding of another's."""
    cumulative = np.zeros(len(offsets))
    tie_correction = np.zeros(len(offsets))
    for k in range(1, len(offsets)):
        cumulative[k] = 0.0 if is_stratum_start[k - 1] else cumulative[k - 1]
        for j in range(offsets[k - 1], offsets[k]):
            cumulative[k] += steps[j]
            tie_correction[k] += tie_fraction[j] * steps[j]
    exposure = np.zeros(len(first))
    for i in range(len(first)):
        if last[i] > first[i]:
            at_entry = 0.0 if is_stratum_start[first[i]] else cumulative[first[i]]
            exposure[i] = cumulative[last[i]] - at_entry - event[i] * tie_correction[last[i]]
    return exposure


@compiled
def _sum_exposed(
    values: Vector, first: Index, last: Index, event: Mask, is_stratum_start: Mask, offsets: Index, tie_fraction: Vector
) -> Vector:
    increments = np.zeros(len(offsets))
    event_sums = np.zeros(len(offsets))
    for i in range(len(first)):
        if last[i] > first[i]:
            increments[last[i]] += values[i]
            event_sums[last[i]] += event[i] * values[i]
            if not is_stratum_start[first[i]]:
                increments[first[i]] -= values[i]
    sums = np.empty(len(tie_fraction))
    total = 0.0
    for k in range(len(offsets) - 1, 0, -1):
        total = increments[k] + (0.0 if is_stratum_start[k] else total)
        for j in range(offsets[k - 1], offsets[k]):
            sums[j] = total - tie_fraction[j] * event_sums[k]
    return sums
