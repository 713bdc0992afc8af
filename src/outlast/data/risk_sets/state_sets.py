"""The risk sets of a multi-state outcome, and the Aalen-Johansen estimate that they give.

There is a step for each distinct time of a transition. At a step, the hazard of a transition is the weight of the rows
that make it over the weight at risk in its source state.
"""

from functools import cached_property

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.risk_sets.sets import RiskSets
from outlast.data.transitions import get_state_codes, list_transitions
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.product_integral import compute_product_integral


class StateSets:
    """The rows at risk in each state at each step.

    Attributes
    ----------
    sets
        The risk sets of any transition.
    sources, targets
        The states that each observed transition connects.
    row_transitions
        The index of the transition that ends each row, or -1.
    at_risk, increments
        The weight at risk, as steps by `source_states`, and the hazards, as steps by transitions.
    source_states, source_indices
        The states that a transition leaves, and each state's index among them or -1.
    initial, initial_rows
        The probabilities before the first step, and the mask of the rows that estimate them, or None if known.
    """

    def __init__(
        self, y: Outcome, weight: Vector | None = None, initial_state: int | None = None,
        initial_rows: Mask | None = None,
    ) -> None:  # fmt: skip
        """By default, as in R's `survfit`, `initial` is the distribution of the rows at risk at the first step."""
        self.y = y
        self.sets = sets = RiskSets(y, weight=weight)
        self.from_state, to_state = get_state_codes(y)
        state_count = len(y.states)
        self.sources, self.targets = list_transitions(y.replace(event=sets.event))
        self.source_states = np.unique(self.sources)
        self.source_indices = np.full(state_count, -1)
        self.source_indices[self.source_states] = np.arange(len(self.source_states))
        transition_indices = np.full((state_count, state_count), -1)
        transition_indices[self.sources, self.targets] = np.arange(len(self.sources))
        self.row_transitions = np.full(len(y), -1, np.int16)
        self.at_risk = np.zeros((len(sets), len(self.source_states)))
        self.increments = np.zeros((len(sets), len(self.sources)))
        _count_transitions(
            self.from_state, to_state, sets.event, sets.weight, sets.first, sets.last, self.sources,
            self.source_indices, transition_indices, self.row_transitions, self.at_risk, self.increments,
        )  # fmt: skip
        if initial_state is None and not self.from_state.any():
            initial_state = 0
        if initial_state is not None:
            self.initial, self.initial_rows = np.eye(state_count)[initial_state], None
        else:
            self.initial_rows = rows = _find_initial_rows(y, sets) if initial_rows is None else initial_rows
            totals = np.bincount(self.from_state[rows], sets.weight[rows], state_count)
            self.initial = totals / totals.sum()

    def __len__(self) -> int:
        return len(self.sets)

    @cached_property
    def probabilities(self) -> Matrix:
        """The probability of each state after 0, 1, ... steps."""
        arguments = self.increments, self.sources, self.targets, self.initial[None], np.arange(len(self) + 1)
        probabilities = compute_product_integral(*arguments)[0]
        return np.clip(probabilities, 0.0, 1.0, out=probabilities)

    def compute_initial_influence(self) -> Matrix | None:
        """Return rows by states: the derivative of `initial` in each row's weight. None stands for zero."""
        if self.initial_rows is None or self.initial.max() == 1:
            return None
        deviations = (np.eye(len(self.initial)) - self.initial) / self.sets.weight[self.initial_rows].sum()
        return deviations[self.from_state] * self.initial_rows[:, None]


def _find_initial_rows(y: Outcome, sets: RiskSets) -> Mask:
    """Return the rows at risk at the first step or, if there is none, those that enter first."""
    if len(sets):
        return (sets.first == 0) & (sets.last > 0)
    assert y.entry is not None
    return y.entry <= y.entry[sets.weight > 0].min()


@compiled
def _count_transitions(
    from_state: Index, to_state: Index, event: Mask, weight: Vector, first: Index, last: Index, sources: Index,
    source_indices: Index, transition_indices: Index, row_transitions: Index, at_risk: Matrix, increments: Matrix,
) -> None:  # fmt: skip
    """Fill the last three arguments. Sums run from the last step back, so that a small late risk set is exact."""
    for i in range(len(event)):
        r = source_indices[from_state[i]]
        if r >= 0 and last[i] > first[i]:
            at_risk[last[i] - 1, r] += weight[i]
            if first[i] > 0:
                at_risk[first[i] - 1, r] -= weight[i]
            if event[i]:
                row_transitions[i] = transition_indices[from_state[i], to_state[i]]
                increments[last[i] - 1, row_transitions[i]] += weight[i]
    running, leaving = np.zeros(at_risk.shape[1]), np.zeros(at_risk.shape[1])
    for k in range(len(at_risk) - 1, -1, -1):
        for q in range(len(sources)):
            leaving[source_indices[sources[q]]] += increments[k, q]
        for r in range(len(running)):
            running[r] += at_risk[k, r]
            at_risk[k, r] = leaving[r] if running[r] <= leaving[r] * (1 + 1e-10) else running[r]
            leaving[r] = 0.0
        for q in range(len(sources)):
            increments[k, q] /= max(at_risk[k, source_indices[sources[q]]], 1e-300)
