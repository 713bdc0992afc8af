"""The product integral, which turns increments of transition hazards into state probabilities.

With dA(t) the matrix of increments at step t, whose rows sum to zero, the probabilities p advance as
p(t) = p(t-) (I + dA(t)) or, in the exponential form, as p(t) = p(t-) expm(dA(t)). The first is the Aalen-Johansen
estimator. The second stays within [0, 1] however large a row's relative risk is.

The kernels hold p as states by rows, so that their inner loops over rows are vectorised.
"""

import numpy as np

from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.exponential import exp
from outlast.numerics.parallel import map_row_blocks

BATCH_SIZE = 256  # rows that are advanced through time together
_MAX_SERIES_HAZARD = 0.5  # a larger hazard in one step is scaled down, and its exponential is then squared
_SERIES_TOLERANCE = 1e-14


def compute_product_integral(
    increments: Matrix, sources: Index, targets: Index, initial: Matrix, step_counts: Index, *,
    risks: Matrix | None = None, exponential: bool = False, durations: Vector | None = None,
) -> Matrix:  # fmt: skip
    """Return the state probabilities, as rows by `step_counts` by states.

    Args:
        increments: Steps by terms. Term q is a hazard from state `sources[q]` to another, `targets[q]`.
        initial: Rows by states: the probabilities before the first step.
        step_counts: The number of steps taken at each output, in ascending order.
        risks: Rows by terms: each row's multiplier of `increments`.
        exponential: Whether to use the exponential form.
        durations: The time that elapses before each step. If given, the result is the mean time in each state.
    """
    row_count, state_count = initial.shape
    increments = np.ascontiguousarray(increments, dtype=float)
    sources, targets, counts = (np.ascontiguousarray(array, np.intp) for array in (sources, targets, step_counts))
    multipliers = np.broadcast_to(1.0 if risks is None else risks, (row_count, len(sources)))
    elapsed = np.zeros(0) if durations is None else np.ascontiguousarray(durations, dtype=float)
    result = np.empty((row_count, len(step_counts), state_count))

    def fill_block(rows: slice) -> None:
        for start in range(rows.start, rows.stop, BATCH_SIZE):
            batch = slice(start, min(start + BATCH_SIZE, rows.stop))
            p, batch_risks = (np.array(array[batch].T, dtype=float, order="C") for array in (initial, multipliers))
            _integrate(
                increments, sources, targets, counts, p, batch_risks, exponential, durations is not None, elapsed,
                result[batch],
            )  # fmt: skip

    map_row_blocks(fill_block, row_count, increments.size)
    return result


@compiled
def _integrate(
    increments: Matrix, sources: Index, targets: Index, step_counts: Index, p: Matrix, risks: Matrix,
    exponential: bool, returns_areas: bool, durations: Vector, result: Matrix,
) -> None:  # fmt: skip
    state_count, row_count = p.shape
    areas, outflow = np.zeros((state_count, row_count)), np.zeros((state_count, row_count))
    buffers = np.zeros((2, state_count, row_count))
    is_source = np.zeros(state_count, dtype=np.bool_)
    output = areas if returns_areas else p
    step = 0
    for j in range(len(step_counts)):
        while step < step_counts[j]:
            if returns_areas:
                for state in range(state_count):
                    for i in range(row_count):
                        areas[state, i] += durations[step] * p[state, i]
            for state in range(state_count):
                is_source[state] = False
            for q in range(len(sources)):
                if increments[step, q] != 0:
                    source, increment = sources[q], increments[step, q]
                    if not is_source[source]:
                        is_source[source] = True
                        for i in range(row_count):
                            outflow[source, i] = 1e-300
                    for i in range(row_count):
                        outflow[source, i] += increment * risks[q, i]
            is_chained = False  # whether a subject could make two transitions within this step
            for q in range(len(sources)):
                is_chained |= increments[step, q] != 0 and is_source[targets[q]]
            if exponential and is_chained:
                _apply_exponential(increments[step], sources, targets, risks, is_source, outflow, buffers, p)
            else:
                # Convert each source's total hazard to the probability that leaves it per unit of hazard.
                for state in range(state_count):
                    if is_source[state] and exponential:
                        for i in range(row_count):
                            decrease = p[state, i] * (1 - exp(-outflow[state, i]))
                            p[state, i] -= decrease
                            outflow[state, i] = decrease / outflow[state, i]
                    elif is_source[state]:
                        for i in range(row_count):
                            previous = p[state, i]
                            p[state, i] = previous * (1 - outflow[state, i])
                            outflow[state, i] = previous
                for q in range(len(sources)):
                    if increments[step, q] != 0:
                        source, target, increment = sources[q], targets[q], increments[step, q]
                        for i in range(row_count):
                            p[target, i] += outflow[source, i] * (increment * risks[q, i])
            step += 1
        for i in range(row_count):
            for state in range(state_count):
                result[i, j, state] = output[state, i]


@compiled
def _apply_exponential(
    increments: Vector, sources: Index, targets: Index, risks: Matrix, is_source: Vector, hazards: Matrix,
    buffers: Matrix, p: Matrix,
) -> None:  # fmt: skip
    """Multiply `p` by expm(dA) in place, by its Taylor series. `hazards` has the total out of each source state."""
    state_count, row_count = p.shape
    term, next_term = buffers[0], buffers[1]
    max_hazard = 0.0
    for i in range(row_count):
        hazard = 0.0
        for state in range(state_count):
            hazard = max(hazard, hazards[state, i] if is_source[state] else 0.0)
        is_large = hazard > _MAX_SERIES_HAZARD
        if is_large:
            _apply_squared_exponential(increments, sources, targets, risks, hazard, i, p)
        else:
            max_hazard = max(max_hazard, hazard)
        for state in range(state_count):
            term[state, i] = 0.0 if is_large else p[state, i]
    order, bound = 1, 2 * max_hazard
    while bound > _SERIES_TOLERANCE:
        for state in range(state_count):
            for i in range(row_count):
                next_term[state, i] = 0.0
        for q in range(len(sources)):
            if increments[q] != 0:
                source, target, increment = sources[q], targets[q], increments[q] / order
                for i in range(row_count):
                    next_term[target, i] += term[source, i] * risks[q, i] * increment
                for i in range(row_count):
                    next_term[source, i] -= term[source, i] * risks[q, i] * increment
        for state in range(state_count):
            for i in range(row_count):
                p[state, i] += next_term[state, i]
        term, next_term = next_term, term
        order += 1
        bound *= 2 * max_hazard / order


@compiled
def _apply_squared_exponential(
    increments: Vector, sources: Index, targets: Index, risks: Matrix, hazard: float, row: int, p: Matrix
) -> None:
    """Multiply `p[:, row]` by expm(dA) in place, by scaling and squaring. `hazard` is the largest out of any state.

    It squares D = expm(dA) - I, as 2 D + D D, which keeps a small hazard that adding 1 would round away.
    """
    state_count = len(p)
    squaring_count = int(np.log2(min(hazard, 1e300))) + 4
    matrices = np.zeros((3, state_count, state_count))
    generator, excess, product = matrices[0], matrices[1], matrices[2]
    for q in range(len(sources)):
        increment = increments[q] * risks[q, row] * 0.5**squaring_count
        generator[sources[q], targets[q]] += increment
        generator[sources[q], sources[q]] -= increment
    series_order = 11
    for iteration in range(series_order + squaring_count):
        is_series = iteration < series_order
        left = generator if is_series else excess
        for a in range(state_count):
            for b in range(state_count):
                total = left[a, b] if is_series else 2 * left[a, b]
                for c in range(state_count):
                    total += left[a, c] * excess[c, b]
                product[a, b] = total / (series_order - iteration) if is_series else total
        for a in range(state_count):
            product[a, a] = 0.0  # each row must sum to zero, or rounding errors double at each squaring
            off_diagonal = 0.0
            for b in range(state_count):
                off_diagonal += product[a, b]
            product[a, a] = -off_diagonal
        excess, product = product, excess
    for b in range(state_count):
        product[0, b] = p[b, row]
        for a in range(state_count):
            product[0, b] += p[a, row] * excess[a, b]
    for b in range(state_count):
        p[b, row] = max(product[0, b], 0.0)
