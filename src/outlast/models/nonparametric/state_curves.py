"""The fitted Aalen-Johansen curves of a multi-state outcome."""

from dataclasses import dataclass

import numpy as np

from outlast.data.risk_sets.state_sets import StateSets
from outlast.data.risk_sets.state_variance import compute_state_moments
from outlast.data.step_function import EventTimes
from outlast.errors import InputError
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.product_integral import compute_product_integral


@dataclass(frozen=True)
class StateCurves:
    """The hazards at each time of a transition, and the state probabilities from `start_time`.

    Attributes
    ----------
    sources, targets, increments
        The states that each transition connects, and its hazards, as steps by transitions.
    probabilities, variances
        Their values after 0, 1, ... steps, by state.
    area_moments
        The sums UZ and ZZ of `risk_sets.state_variance`, as steps by 2 by states. None before format 7.
    """

    grid: EventTimes
    start_time: float
    sources: Index
    targets: Index
    increments: Matrix
    probabilities: Matrix
    variances: Matrix
    area_moments: np.ndarray | None

    def count_steps(self, times: Vector) -> Index:
        """Return the number of steps up to and including each of `times`."""
        return np.searchsorted(self.grid.times, times * (1 + self.grid.tolerance), side="right")

    def compute_path(self, start_time: float, state: int | None) -> tuple[int, Matrix]:
        """Return the number of steps up to `start_time`, and the probabilities from then on, given `state` then."""
        first = int(self.count_steps(np.array(start_time)))
        if state is None:
            return first, self.probabilities[first:]
        initial, counts = np.eye(self.probabilities.shape[1])[[state]], np.arange(len(self.increments) - first + 1)
        path = compute_product_integral(self.increments[first:], self.sources, self.targets, initial, counts)[0]
        return first, np.clip(path, 0.0, 1.0)

    def compute_probabilities(self, times: Vector, start_time: float, state: int | None) -> Matrix:
        """Return `times` by states."""
        first, path = self.compute_path(start_time, state)
        return path[np.maximum(self.count_steps(times) - first, 0)]

    def compute_mean_times(self, until: float, start_time: float, state: int | None) -> Vector:
        """Return the mean time in each state between `start_time` and `until`."""
        first, path = self.compute_path(start_time, state)
        return np.diff(np.minimum(self.grid.times[first:], until), prepend=start_time, append=until) @ path

    def compute_mean_time_variances(self, until: float) -> Vector:
        """Return the variances of the mean times from `start_time`."""
        if self.area_moments is None:
            raise InputError("This model file has no variances for the mean time in each state; refit to get them.")
        step, duration = self.count_steps(np.array(until)), until - self.start_time
        uz, zz = self.area_moments[step]
        return np.maximum(duration * (duration * self.variances[step] - 2 * uz) + zz, 0.0)


def estimate_curves(states: StateSets, start_time: float, weights_are_counts: bool) -> StateCurves:
    moments = compute_state_moments(states, start_time, weights_are_counts)
    grid = EventTimes(states.sets.times, states.sets.starts, states.y.tolerance)
    return StateCurves(
        grid, start_time, states.sources, states.targets, states.increments, states.probabilities, moments[:, 0],
        moments[:, 1:],
    )  # fmt: skip
