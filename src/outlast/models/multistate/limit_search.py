"""The extremes of state probabilities over a confidence ellipsoid of the log hazards, on a coarse grid of time.

A subject makes at most one transition in each of the grid's steps. The hazards are a table of cells by transitions. If
the clock runs on, step m uses cell m. If it restarts, those who entered a state after step c - 1 form cohort c, and
use cell m - c; the first cohort can have cells of its own, from `first_cell` on.

The errors of the log hazards have the covariance  B J B' + diag(variance).  The first columns of B mark the cells of
each transition, the others are `loadings`, and J is the row's `covariance`.
"""

import math

import numpy as np

from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.exponential import exp

MAX_EVALUATIONS = 16
TOLERANCE = 2e-3  # on the logit of a limit
MAX_LOG_FACTOR = 50.0  # on a hazard


@compiled
def search_limits(
    hazards: Matrix, variance: Matrix, loadings: Matrix, sources: Index, targets: Index, step_count: int,
    first_cell: int, restarts: bool, critical_value: float, risks: Matrix, initial: Matrix, covariances: Matrix,
    result: Matrix,
) -> None:  # fmt: skip
    """Fill `result`, as rows by states by 3, with each probability's minimum, its estimate and its maximum.

    The search is that of Frank and Wolfe: it moves towards the point of the ellipsoid that is best for the gradient.
    `hazards` and `variance` are transitions by cells, and `loadings` has a row of their size for each factor.
    """
    state_count, size = initial.shape[1], hazards.size
    cohort_count = step_count + 1 if restarts else 1
    occupancy, values = np.zeros((step_count + 1, state_count, cohort_count)), np.zeros((2, state_count, cohort_count))
    work, factors = np.zeros((5, *hazards.shape)), np.zeros((2, covariances.shape[1]))
    vectors = np.zeros((6, size))
    error, trial, vertex, gradient, trial_gradient, start_gradient = (
        vectors[0], vectors[1], vectors[2], vectors[3], vectors[4], vectors[5],
    )  # fmt: skip
    layout = (sources, targets, step_count, first_cell, restarts)
    for i in range(len(risks)):
        for state in range(state_count):
            model = (hazards, risks[i], initial[i], state, occupancy, values, work)
            error[:] = 0.0
            estimate = result[i, state, 1] = _evaluate(error, start_gradient, layout, model)
            for side in (-1, 1):
                best, share, is_new = estimate, 1.0, True
                for j in range(size):
                    error[j], gradient[j] = 0.0, start_gradient[j]
                for _ in range(MAX_EVALUATIONS):
                    if is_new:
                        se = _multiply_covariance(gradient, variance, loadings, covariances[i], factors, vertex)
                        if not se > 1e-150:
                            break
                        gain = 0.0
                        for j in range(size):
                            vertex[j] *= side * critical_value / se
                            gain += side * gradient[j] * (vertex[j] - error[j])
                        if not gain > TOLERANCE * best * (1 - best):
                            break
                    for j in range(size):
                        trial[j] = error[j] + share * (vertex[j] - error[j])
                    value = _evaluate(trial, trial_gradient, layout, model)
                    is_new = side * (value - best) > 0
                    if not is_new:
                        share /= 2
                        continue
                    best, slope = value, 0.0
                    for j in range(size):
                        slope += side * trial_gradient[j] * (trial[j] - error[j])
                        error[j], gradient[j] = trial[j], trial_gradient[j]
                    share = share / 2 if slope < 0 else min(1.5 * share, 1.0)
                result[i, state, 1 + side] = best


@compiled
def _multiply_covariance(
    gradient: Vector, variance: Matrix, loadings: Matrix, covariance: Matrix, factors: Matrix, product: Vector
) -> float:
    """Set `product` to the errors' covariance times `gradient`, and return the standard error that they imply."""
    count, cell_count = variance.shape
    for k in range(len(covariance)):
        total = 0.0
        if k < count:
            for j in range(k * cell_count, (k + 1) * cell_count):
                total += gradient[j]
        else:
            for j in range(len(gradient)):
                total += loadings[k - count, j] * gradient[j]
        factors[0, k] = total
    for k in range(len(covariance)):
        factors[1, k] = 0.0
        for other in range(len(covariance)):
            factors[1, k] += covariance[k, other] * factors[0, other]
    for k in range(count):
        for cell in range(cell_count):
            product[k * cell_count + cell] = factors[1, k] + variance[k, cell] * gradient[k * cell_count + cell]
    for k in range(len(loadings)):
        factor = factors[1, count + k]
        for j in range(len(gradient)):
            product[j] += factor * loadings[k, j]
    total = 0.0
    for j in range(len(gradient)):
        total += gradient[j] * product[j]
    return math.sqrt(max(total, 0.0))


@compiled
def _evaluate(
    error: Vector,
    gradient: Vector,
    layout: tuple[Index, Index, int, int, bool],
    model: tuple[Matrix, Vector, Vector, int, Matrix, Matrix, Matrix],
) -> float:
    """Return the final probability of one state when `error` is added to the log hazards, and fill its `gradient`.

    The gradient comes from one backward pass, which computes the probability of that state from each earlier one.
    """
    sources, targets, step_count, first_cell, restarts = layout
    baseline, risks, initial, state, occupancy, values, work = model
    count, cell_count = baseline.shape
    hazards, exits, slopes, totals, shares = work[0], work[1], work[2], work[3], work[4]
    for k in range(count):
        for cell in range(cell_count):
            factor = exp(min(max(error[k * cell_count + cell], -MAX_LOG_FACTOR), MAX_LOG_FACTOR))
            hazards[k, cell] = baseline[k, cell] * risks[k] * factor
    for k in range(count):
        for cell in range(cell_count):
            totals[k, cell] = slopes[k, cell] = 0.0
        for other in range(count):
            if sources[other] == sources[k]:
                for cell in range(cell_count):
                    totals[k, cell] += hazards[other, cell]
        for cell in range(cell_count):
            total = totals[k, cell]
            shares[k, cell] = (1 - exp(-total)) / total if total > 1e-5 else 1 - total / 2
            exits[k, cell] = hazards[k, cell] * shares[k, cell]
    for s in range(len(initial)):
        occupancy[0, s, 0] = initial[s]
    for m in range(step_count):
        active, arrival = (m + 1, m + 1) if restarts else (1, 0)
        for s in range(len(initial)):
            occupancy[m + 1, s, arrival] = 0.0
            for cohort in range(active):
                occupancy[m + 1, s, cohort] = occupancy[m, s, cohort]
        for k in range(count):
            source, total = sources[k], 0.0
            for cohort in range(active):
                flow = occupancy[m, source, cohort] * exits[k, m - cohort + (first_cell if cohort == 0 else 0)]
                occupancy[m + 1, source, cohort] -= flow
                total += flow
            occupancy[m + 1, targets[k], arrival] += total
    probability = 0.0
    for cohort in range(values.shape[2]):
        probability += occupancy[step_count, state, cohort]
        for s in range(len(initial)):
            values[0, s, cohort] = 1.0 if s == state else 0.0
    for m in range(step_count - 1, -1, -1):
        active, arrival = (m + 1, m + 1) if restarts else (1, 0)
        now = (step_count - m) % 2
        for s in range(len(initial)):
            for cohort in range(active):
                values[now, s, cohort] = values[1 - now, s, cohort]
        for k in range(count):
            source, after = sources[k], values[1 - now, targets[k], arrival]
            for cohort in range(active):
                cell = m - cohort + (first_cell if cohort == 0 else 0)
                change = after - values[1 - now, source, cohort]
                slopes[k, cell] += occupancy[m, source, cohort] * change
                values[now, source, cohort] += exits[k, cell] * change
    for k in range(count):
        for cell in range(cell_count):
            gradient[k * cell_count + cell] = 0.0
        for other in range(count):
            if sources[other] == sources[k]:
                for cell in range(cell_count):
                    gradient[k * cell_count + cell] += hazards[other, cell] * slopes[other, cell]
        for cell in range(cell_count):
            total, share, j = totals[k, cell], shares[k, cell], k * cell_count + cell
            share_slope = (1 - total * share - share) / total if total > 1e-5 else -0.5
            gradient[j] = hazards[k, cell] * (share * slopes[k, cell] + share_slope * gradient[j])
    return min(max(probability, 0.0), 1.0)
