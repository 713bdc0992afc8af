"""Each row's influence on one Aalen-Johansen estimate, by a backward pass over the steps.

Let b[j] be the derivative of the estimate in the probability of state j just after a step. Moving probability from j
to l at that step changes the estimate by c = b[l] - b[j] per unit. With the hazard a and m = p[j] / (weight at risk in
j), a row adds m c at its own transition, and subtracts m a c for each transition of which it is at risk.
"""

import numpy as np

from outlast.data.risk_sets.state_sets import StateSets
from outlast.numerics.arrays import Index, Matrix, Vector, compiled


def compute_state_influence(
    states: StateSets, state: int, time: float, start_time: float | None = None
) -> tuple[float, Vector]:
    """Return an estimate, and its derivative in each row's weight.

    The estimate is the probability of `state` at `time` or, with `start_time`, the mean time in it between the two.
    """
    sets = states.sets
    step_count = int(np.searchsorted(sets.times, time * (1 + states.y.tolerance), side="right"))
    if start_time is None:
        factors = np.zeros(step_count + 1)
        factors[-1] = 1.0
    else:
        factors = np.diff(sets.times[:step_count], prepend=start_time, append=time)
    slopes, influence = np.zeros(len(states.initial)), np.zeros(len(states.y))
    _fill_influence(
        factors, state, states.increments, states.sources, states.targets, states.source_indices, states.probabilities,
        states.at_risk, states.from_state, states.row_transitions, sets.first, sets.last, slopes, influence,
    )  # fmt: skip
    if (initial_influence := states.compute_initial_influence()) is not None:
        influence += initial_influence @ slopes
    return float(slopes @ states.initial), influence


@compiled
def _fill_influence(
    factors: Vector, state: int, increments: Matrix, sources: Index, targets: Index, source_indices: Index,
    probabilities: Matrix, at_risk: Matrix, from_state: Index, row_transitions: Index, first: Index, last: Index,
    slopes: Vector, influence: Vector,
) -> None:  # fmt: skip
    """The estimate is the sum over k of `factors[k]` times p[state] after k steps. `slopes` ends as the initial b."""
    step_count, transition_count = len(factors) - 1, len(sources)
    jumps, contrasts = np.zeros((step_count, transition_count)), np.zeros(transition_count)
    later_drift = np.zeros((step_count + 1, at_risk.shape[1]))
    slopes[state] = factors[step_count]
    for k in range(step_count - 1, -1, -1):
        for r in range(at_risk.shape[1]):
            later_drift[k, r] = later_drift[k + 1, r]
        for q in range(transition_count):
            contrasts[q] = slopes[targets[q]] - slopes[sources[q]]
        for q in range(transition_count):
            if increments[k, q] > 0:
                r = source_indices[sources[q]]
                jumps[k, q] = contrasts[q] * probabilities[k, sources[q]] / at_risk[k, r]
                later_drift[k, r] += increments[k, q] * jumps[k, q]
                slopes[sources[q]] += increments[k, q] * contrasts[q]
        slopes[state] += factors[k]
    for i in range(len(influence)):
        r = source_indices[from_state[i]]
        if r >= 0:
            influence[i] = later_drift[min(last[i], step_count), r] - later_drift[min(first[i], step_count), r]
            if row_transitions[i] >= 0 and last[i] <= step_count:
                influence[i] += jumps[last[i] - 1, row_transitions[i]]
