"""The infinitesimal-jackknife variances of Aalen-Johansen state probabilities and mean times, at every step.

Subject i has the influence U on the probabilities p. Its influence on the mean time in each state up to t is t U - Z,
where Z sums the changes in U, each times its own time. Write x = (U, Z). At a step at time t, the transition q from
state j to state l has the hazard a and moves the probability p[j] a. The influence on that flow is

    f = a U[j] + w m (event - a at_risk),    with w the row's scale and m = p[j] / (weight at risk in j),

and x changes by f d, where d = (e_l - e_j, t (e_l - e_j)). The variances are sums over subjects of products of x.
Updating every subject at every step would take subjects times steps. Instead the sweep keeps, for each source state j,

    gram[j]       the sum over subjects of U[j] x,
    at_risk[j]    the sum of w x over the rows at risk in j,
    drift[j]      the x of a row with w = 1 that has always been at risk in j.

They have closed updates, given the x of the rows that enter or exit. While a row is at risk, x - w drift[j] changes
only through the term a U[j], which is linear and the same for all subjects. So it is stored at entry, divided by the
product of the steps so far, and multiplied at exit by the product then. That product starts again, in a new epoch,
whenever it is nearly singular, as when a state empties. The products of past epochs are merged by path halving, in
amortised logarithmic time.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast.data.risk_sets.state_sets import StateSets
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.grouping import sum_by_group

_MAX_INVERSE = 1e3  # the factor by which dividing by a product may magnify rounding errors

type _Codes = NDArray[np.unsignedinteger[Any]]  # narrow, and exempt from numba's test for a negative index


class _Flows(NamedTuple):
    """The transitions with an event at each step: those of step k are `starts[k]` to `starts[k + 1]`."""

    starts: _Codes
    transitions: _Codes
    sources: _Codes
    targets: _Codes
    hazards: Vector
    times: Vector


def compute_state_moments(states: StateSets, start_time: float, weights_are_counts: bool) -> np.ndarray:
    """Return the sums of UU, UZ and ZZ after 0, 1, ... steps, as steps by 3 by states. Time runs from `start_time`."""
    sets, subject, state_count = states.sets, states.y.subject, len(states.initial)
    scale = np.sqrt(sets.weight) if weights_are_counts else sets.weight
    moments = np.zeros((len(states) + 1, 3, state_count))
    gram = np.zeros((len(states.source_states), 2 * state_count))
    # A subject's x is `vectors[subject]` times the product of the steps since the start of `epochs[subject]`, and is
    # zero if that is -1. Nothing is stored if each row is a subject that is at risk from the first step.
    vector_count = len(scale) * bool(sets.first.any()) if subject is None else subject.max() + 1
    vectors, epochs = np.zeros((vector_count, 2 * state_count)), np.full(vector_count, -1)
    subject = np.zeros(0, np.intp) if subject is None else subject
    if (influence := states.compute_initial_influence()) is not None:
        vectors[:, :state_count] = initial = sum_by_group(influence, subject, len(vectors), scale)
        epochs[initial.any(axis=1)] = 0
        products = initial.T @ initial
        gram[:, :state_count] = products[states.source_states]
        moments[0, 0] = products.diagonal()

    flows = _Flows(*_list_flows(states.increments, states.sources, states.targets), sets.times - start_time)
    row_sources = states.source_indices.astype(np.int8)[states.from_state]
    entries = _group_rows(sets.first, sets.first, sets.last, row_sources, len(states))
    exits = _group_rows(sets.last, sets.first, sets.last, row_sources, len(states))
    _sweep(
        flows, entries, exits, row_sources, states.row_transitions, scale, subject, states.source_states,
        states.source_indices, states.probabilities, states.at_risk, len(states.sources), vectors, epochs, gram,
        moments,
    )  # fmt: skip
    return moments


@compiled
def _list_flows(increments: Matrix, sources: Index, targets: Index) -> tuple[_Codes, _Codes, _Codes, _Codes, Vector]:
    """Return the fields of `_Flows` before `times`."""
    count = 0
    for k in range(len(increments)):
        for q in range(len(sources)):
            count += increments[k, q] > 0
    starts = np.zeros(len(increments) + 1, np.uint32)
    indices, hazards = np.zeros((3, count + 1), np.uint16), np.zeros(count + 1)
    flow = 0
    for k in range(len(increments)):
        for q in range(len(sources)):
            indices[0, flow], indices[1, flow], indices[2, flow] = q, sources[q], targets[q]
            hazards[flow] = increments[k, q]
            flow += increments[k, q] > 0
        starts[k + 1] = flow
    return starts, indices[0], indices[1], indices[2], hazards


@compiled
def _group_rows(keys: Index, first: Index, last: Index, row_sources: Index, step_count: int) -> tuple[_Codes, _Codes]:
    """Sort the rows that are ever at risk by `keys`. Those with key k are `rows[starts[k]:starts[k + 1]]`."""
    starts, rows = np.zeros(step_count + 3, np.uint32), np.empty(len(keys), np.uint32)
    for i in range(len(keys)):
        starts[keys[i] + 2] += row_sources[i] >= 0 and last[i] > first[i]
    for k in range(1, len(starts)):
        starts[k] += starts[k - 1]
    for i in range(len(keys)):
        if row_sources[i] >= 0 and last[i] > first[i]:
            rows[starts[keys[i] + 1]] = i
            starts[keys[i] + 1] += 1
    return starts, rows


@compiled
def _sweep(
    flows: _Flows, entries: tuple[_Codes, _Codes], exits: tuple[_Codes, _Codes], row_sources: Index,
    row_transitions: Index, scale: Vector, subject: Index, source_states: Index, source_indices: Index,
    probabilities: Matrix, weight_at_risk: Matrix, transition_count: int, vectors: Matrix, epochs: Index, gram: Matrix,
    moments: np.ndarray,
) -> None:  # fmt: skip
    """Fill `moments` from step 1 on. The parts are closures, which numba inlines without reference counting."""
    starts, transitions, sources, targets, hazards, times = flows
    (entry_starts, entry_rows), (exit_starts, exit_rows) = entries, exits
    source_count, width = gram.shape
    state_count = width // 2
    at_risk, drift = np.zeros((source_count, width)), np.zeros((source_count, width))
    squares_at_risk, squares_remaining = np.zeros(source_count), np.zeros(source_count)
    # For each flow of the current step: m, the sums of w^2 and of w x over its events, and the sum of f x.
    masses, event_squares = np.zeros(transition_count), np.zeros(transition_count)
    event_sums, cross = np.zeros((transition_count, width)), np.zeros((transition_count, width))
    slots = np.zeros(transition_count, np.intp)  # each transition's index among those flows
    amounts, exit_sums = np.zeros(max(transition_count, source_count)), np.zeros((source_count, width))
    # A product has a row for each source state. Product e takes x from the start of epoch e to that of `parents[e]`.
    has_vectors, has_histories = len(vectors) > 0, len(subject) > 0
    capacity = len(times) * has_vectors + 1
    products, parents = np.empty((capacity * source_count, width)), np.empty(capacity, np.intp)
    inverse = np.empty((source_count, width))

    def move(x: Matrix, row: int, flow: int, k: int, amount: float) -> None:
        """Add `amount` d to `x[row]`."""
        x[row, sources[flow]] -= amount
        x[row, targets[flow]] += amount
        x[row, state_count + sources[flow]] -= amount * times[k]
        x[row, state_count + targets[flow]] += amount * times[k]

    def apply_step(x: Matrix, row: int, k: int) -> None:
        """Advance `x[row]` by the term a U[j] alone."""
        for flow in range(starts[k], starts[k + 1]):
            amounts[flow - starts[k]] = hazards[flow] * x[row, sources[flow]]
        for flow in range(starts[k], starts[k + 1]):
            move(x, row, flow, k, amounts[flow - starts[k]])

    def apply_product(x: Matrix, row: int, matrices: Matrix, index: int) -> None:
        for r in range(source_count):
            amounts[r] = x[row, source_states[r]]
            x[row, source_states[r]] = 0.0
        for r in range(source_count):
            for c in range(width):
                x[row, c] += amounts[r] * matrices[index * source_count + r, c]

    def start_epoch(epoch: int) -> None:
        parents[epoch] = epoch + 1
        for r in range(source_count):
            for c in range(width):
                products[epoch * source_count + r, c] = inverse[r, c] = c == source_states[r]

    def extend_epoch(epoch: int, k: int) -> bool:
        """Multiply the epoch's product by step k. Return whether Gauss-Jordan elimination inverts it accurately."""
        for r in range(source_count):
            apply_step(products, epoch * source_count + r, k)
            for c in range(width):
                inverse[r, c] = products[epoch * source_count + r, c]
        is_accurate = True
        for r in range(source_count):
            pivot_column = source_states[r]
            factor = -1 / inverse[r, pivot_column]
            inverse[r, pivot_column] = -1.0
            for c in range(width):
                inverse[r, c] *= factor
            for other in range(source_count):
                if other != r:
                    factor = inverse[other, pivot_column]
                    inverse[other, pivot_column] = 0.0
                    for c in range(width):
                        inverse[other, c] += factor * inverse[r, c]
                for column in range(source_count):
                    is_accurate &= abs(inverse[other, source_states[column]]) < _MAX_INVERSE
        return is_accurate

    def load_vector(i: int, epoch: int) -> None:
        """Convert `vectors[i]` to its value at the current step."""
        past = epochs[i]
        while past < epoch:
            if parents[past] < epoch:
                for r in range(source_count):
                    apply_product(products, past * source_count + r, products, parents[past])
                parents[past] = parents[parents[past]]
            apply_product(vectors, i, products, past)
            past = parents[past]
        apply_product(vectors, i, products, epoch)

    def store_vector(i: int, epoch: int) -> None:
        apply_product(vectors, i, inverse, 0)
        epochs[i] = epoch

    def add_entries(k: int, epoch: int) -> None:
        for index in range(entry_starts[k], entry_starts[k + 1]):
            row = entry_rows[index]
            i, r, w = subject[row] if has_histories else row, row_sources[row], scale[row]
            squares_at_risk[r] += w * w
            if has_vectors and (k > 0 or epochs[i] >= 0):
                if epochs[i] >= 0:
                    load_vector(i, epoch)
                for c in range(width):
                    at_risk[r, c] += w * vectors[i, c]
                    vectors[i, c] -= w * drift[r, c]
                store_vector(i, epoch)

    def sum_exits(k: int, epoch: int) -> None:
        """Sum over the rows whose last step is k, with their x before it."""
        for r in range(source_count):
            squares_remaining[r] = squares_at_risk[r]
        for index in range(exit_starts[k + 1], exit_starts[k + 2]):
            row = exit_rows[index]
            i, r, w = subject[row] if has_histories else row, row_sources[row], scale[row]
            if is_stored := has_vectors and epochs[i] >= 0:
                load_vector(i, epoch)
            squares_remaining[r] -= w * w
            slot = slots[row_transitions[row]] if row_transitions[row] >= 0 else -1
            if slot >= 0:
                event_squares[slot] += w * w
            for c in range(width):
                value = w * (w * drift[r, c] + (vectors[i, c] if is_stored else 0.0))
                exit_sums[r, c] += value
                if slot >= 0:
                    event_sums[slot, c] += value

    def compute_cross_products(k: int) -> None:
        """Fill `cross` with the sum of f times the mean of x before and after the step."""
        for flow in range(starts[k], starts[k + 1]):
            slot, j, a = flow - starts[k], sources[flow], hazards[flow]
            r = source_indices[j]
            for c in range(width):
                cross[slot, c] = a * gram[r, c] + masses[slot] * (event_sums[slot, c] - a * at_risk[r, c])
            for other in range(starts[k], starts[k + 1]):
                other_slot, b = other - starts[k], hazards[other]
                residual = event_sums[other_slot, j] - b * at_risk[source_indices[sources[other]], j]
                product = b * cross[slot, sources[other]] + a * masses[other_slot] * residual
                if sources[other] == j:
                    squares = a * b * squares_at_risk[r] - a * event_squares[other_slot] - b * event_squares[slot]
                    product += masses[slot] ** 2 * (squares + (event_squares[slot] if other == flow else 0.0))
                amounts[other_slot] = product
            for other in range(starts[k], starts[k + 1]):
                move(cross, slot, other, k, amounts[other - starts[k]] / 2)

    def update_products(k: int) -> None:
        """Add the outer products of `cross` and d, in both orders, to `gram` and `moments`."""
        for moment in range(3):
            for state in range(state_count):
                moments[k + 1, moment, state] = moments[k, moment, state]
        for flow in range(starts[k], starts[k + 1]):
            slot = flow - starts[k]
            for r in range(source_count):
                move(gram, r, flow, k, cross[slot, source_states[r]])
            for state, sign in ((sources[flow], -1.0), (targets[flow], 1.0)):
                u, z = sign * cross[slot, state], sign * cross[slot, state_count + state]
                moments[k + 1, 0, state] += 2 * u
                moments[k + 1, 1, state] += z + times[k] * u
                moments[k + 1, 2, state] += 2 * times[k] * z
                if source_indices[state] >= 0:
                    for c in range(width):
                        gram[source_indices[state], c] += sign * cross[slot, c]

    def update_remaining_rows(k: int) -> None:
        for r in range(source_count):
            squares_at_risk[r] = squares_remaining[r]
            for c in range(width):
                at_risk[r, c] -= exit_sums[r, c]
                exit_sums[r, c] = 0.0
            apply_step(at_risk, r, k)
            apply_step(drift, r, k)
        for flow in range(starts[k], starts[k + 1]):
            r, amount = source_indices[sources[flow]], -masses[flow - starts[k]] * hazards[flow]
            move(drift, r, flow, k, amount)
            move(at_risk, r, flow, k, amount * squares_at_risk[r])

    def store_exits(k: int, epoch: int) -> None:
        """Store x after step k for the subjects' later rows."""
        for index in range(exit_starts[k + 1], exit_starts[k + 2]):
            row = exit_rows[index]
            i, w = subject[row], scale[row]
            apply_step(vectors, i, k)
            for c in range(width):
                vectors[i, c] += w * drift[row_sources[row], c]
            if row_transitions[row] >= 0:
                slot = slots[row_transitions[row]]
                move(vectors, i, starts[k] + slot, k, w * masses[slot])
            store_vector(i, epoch)

    epoch = 0
    start_epoch(epoch)
    for k in range(len(times)):
        for flow in range(starts[k], starts[k + 1]):
            slot = slots[transitions[flow]] = flow - starts[k]
            masses[slot] = probabilities[k, sources[flow]] / weight_at_risk[k, source_indices[sources[flow]]]
            event_squares[slot] = 0.0
            for c in range(width):
                event_sums[slot, c] = 0.0
        add_entries(k, epoch)
        sum_exits(k, epoch)
        compute_cross_products(k)
        update_products(k)
        update_remaining_rows(k)
        if has_vectors and not extend_epoch(epoch, k):
            epoch += 1
            start_epoch(epoch)
        if has_histories:
            store_exits(k, epoch)
