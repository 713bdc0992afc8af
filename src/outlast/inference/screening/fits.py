"""Thousands of small maximum-likelihood fits in one compiled loop: one for each term, with the same few adjusters.

The families are optimised for one wide fit on fixed rows. Here every term has its own rows, those where it is not
missing, and a call from Python would cost more than the fit.
"""

from typing import NamedTuple

import numpy as np

from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.exponential import exp
from outlast.numerics.parallel import map_row_blocks

FAMILIES = ("cox", "logistic", "linear")
_COX, _LOGISTIC, _LINEAR = range(3)
NEWTON_TOLERANCE = 1e-11  # of the Newton decrement
MAX_NEWTON_STEPS = 100
MIN_PIVOT = 1e-10  # per row, below which a column is collinear with the earlier ones
MAX_ETA = 300.0


class OutcomeArrays(NamedTuple):
    """The response `y`, and for Cox the arrays of `RiskSets`, which other families ignore."""

    y: Vector
    first: Index
    last: Index
    is_stratum_start: Mask


class TermFits(NamedTuple):
    """One entry per term.

    Attributes:
        coef: The coefficient of the term's last column; infinite if the likelihood has no maximum.
        variance: That coefficient's variance, at a dispersion of 1.
        column_sd: That column's standard deviation.
        loss: The loss with the term. `null_loss` is without it, on the same rows.
        df: The number of estimable columns of the term. `adjuster_rank` is that of the adjusters.
        row_count: The number of rows in which the term is not missing.
    """

    coef: Vector
    variance: Vector
    column_sd: Vector
    loss: Vector
    null_loss: Vector
    df: Vector
    adjuster_rank: Vector
    row_count: Vector


class AdjusterFit(NamedTuple):
    """The fit of the adjusters alone: each row's gradient and curvature, and the rank, coefficients and loss."""

    gradient: Vector
    curvature: Vector
    rank: int
    coef: Vector
    loss: float


def fit_terms(
    family: str, outcome: OutcomeArrays, adjusters: Matrix, start: AdjusterFit, X: Matrix, spans: Index
) -> Matrix:
    """Return a column for each field of `TermFits`. Term t has the columns spans[t, 0] <= j < spans[t, 1] of `X`."""
    results = np.full((len(spans), len(TermFits._fields)), np.nan)
    arguments = FAMILIES.index(family), outcome, np.ascontiguousarray(adjusters.T), start.coef, start.loss, X
    map_row_blocks(lambda terms: _fit_terms(*arguments, spans[terms], results[terms]), len(spans), 50 * len(X))
    return results


def fit_adjusters(family: str, outcome: OutcomeArrays, adjusters: Matrix) -> AdjusterFit:
    Z = np.ascontiguousarray(adjusters.T)
    coef = np.zeros(len(Z))
    loss, pivots, _ = _minimize_loss(FAMILIES.index(family), outcome, Z, coef)
    mean, curvature = _evaluate_loss(FAMILIES.index(family), outcome, Z, coef)[3:]
    return AdjusterFit(mean - outcome.y, curvature, int(np.count_nonzero(pivots)), coef, loss)


@compiled
def _fit_terms(
    family: int, outcome: OutcomeArrays, adjusters: Matrix, adjuster_coef: Vector, adjuster_loss: float, X: Matrix,
    spans: Index, out: Matrix,
) -> None:  # fmt: skip
    adjuster_count, row_count = adjusters.shape
    for term in range(len(spans)):
        width = spans[term, 1] - spans[term, 0]
        Z = np.empty((adjuster_count + width, row_count))
        is_observed = np.ones(row_count, np.bool_)
        for i in range(row_count):
            for a in range(adjuster_count):
                Z[a, i] = adjusters[a, i]
            for a in range(width):
                Z[adjuster_count + a, i] = X[i, spans[term, 0] + a]
                is_observed[i] &= not np.isnan(Z[adjuster_count + a, i])
        rows = np.flatnonzero(is_observed)
        out[term, 5], out[term, 7] = 0, len(rows)
        if len(rows) < 2 or width == 0:
            continue
        coef = np.append(adjuster_coef, np.zeros(width))
        observed, null_loss = outcome, adjuster_loss
        if len(rows) < row_count:
            observed = OutcomeArrays(outcome.y[rows], outcome.first[rows], outcome.last[rows], outcome.is_stratum_start)
            Z = np.ascontiguousarray(Z[:, rows])
            null_loss = _minimize_loss(family, observed, Z[:adjuster_count], coef[:adjuster_count])[0]
        sd = 1.0
        for a in range(adjuster_count, len(Z)):
            sd = _standardize_in_place(Z[a])
        loss, pivots, step = _minimize_loss(family, observed, Z, coef)
        if abs(step[-1]) * (Z[-1].max() - Z[-1].min()) > 0.1:  # the loss has converged, but the coefficient has not
            coef[-1] *= np.inf
        out[term, :5] = coef[-1] / sd, 1 / pivots[-1] / sd**2, sd, loss, null_loss
        out[term, 5] = np.count_nonzero(pivots[adjuster_count:])
        out[term, 6] = np.count_nonzero(pivots[:adjuster_count])


@compiled
def _standardize_in_place(values: Vector) -> float:
    """Return the standard deviation that `values` had. If they are constant up to rounding, they become zero."""
    mean, sd = values.mean(), values.std()
    factor = 1 / sd if sd > 1e-13 * abs(mean) else 0.0
    for i in range(len(values)):
        values[i] = (values[i] - mean) * factor
    return sd


@compiled
def _minimize_loss(family: int, outcome: OutcomeArrays, Z: Matrix, coef: Vector) -> tuple[float, Vector, Vector]:
    """Update `coef` by Newton's method. Return the loss, the pivots (0 for a collinear column) and the next step."""
    loss, gradient, hessian, _, _ = _evaluate_loss(family, outcome, Z, coef)
    min_pivots = np.full(len(coef), MIN_PIVOT * Z.shape[1])
    pivots, step = _solve_step(hessian, gradient, min_pivots)
    for a in range(len(coef)):  # collinearity is decided at the start, since separation can later shrink a pivot
        min_pivots[a] = 0.0 if pivots[a] else np.inf
    for _ in range(MAX_NEWTON_STEPS):
        decrement = np.sum(step * gradient)
        if not decrement > NEWTON_TOLERANCE:
            break
        step_size = 1.0
        while step_size > 1e-6:
            trial_loss, gradient, hessian, _, _ = _evaluate_loss(family, outcome, Z, coef - step_size * step)
            if trial_loss <= loss + 1e-13 * abs(loss) - 1e-4 * step_size * decrement:
                break
            step_size /= 3
        else:
            break
        coef -= step_size * step
        loss = trial_loss
        next_pivots, next_step = _solve_step(hessian, gradient, min_pivots)
        if np.count_nonzero(next_pivots) < np.count_nonzero(pivots):
            break
        pivots, step = next_pivots, next_step
    return loss, pivots, step


@compiled
def _solve_step(hessian: Matrix, gradient: Vector, min_pivots: Vector) -> tuple[Vector, Vector]:
    """Return the pivots and the step, by Gaussian elimination on the upper triangle. Small pivots are skipped."""
    size = len(gradient)
    pivots, step = np.zeros(size), gradient.copy()
    for a in range(size):
        if hessian[a, a] > min_pivots[a]:
            pivots[a] = hessian[a, a]
            for b in range(a + 1, size):
                ratio = hessian[a, b] / pivots[a]
                step[b] -= ratio * step[a]
                for c in range(b, size):
                    hessian[b, c] -= ratio * hessian[a, c]
    for a in range(size - 1, -1, -1):
        for b in range(a + 1, size):
            step[a] -= hessian[a, b] * step[b]
        step[a] = step[a] / pivots[a] if pivots[a] else 0.0
    return pivots, step


@compiled
def _evaluate_loss(
    family: int, outcome: OutcomeArrays, Z: Matrix, coef: Vector
) -> tuple[float, Vector, Matrix, Vector, Vector]:
    """Return the loss, gradient, upper Hessian, and each row's mean and curvature. `Z` has a row per coefficient."""
    size, row_count = Z.shape
    y, eta = outcome.y, np.zeros(row_count)
    for a in range(size):
        for i in range(row_count):
            eta[i] += coef[a] * Z[a, i]
    mean, curvature = eta, np.ones(row_count)
    loss, gradient, hessian = 0.0, np.zeros(size), np.zeros((size, size))
    if family == _COX:
        loss, mean = _evaluate_cox(outcome, Z, eta, hessian)
        curvature = mean
    elif family == _LOGISTIC:
        product = 1.0  # of the rows' terms, which then need few logarithms
        for i in range(row_count):
            odds = exp(-abs(eta[i]))
            loss += max(eta[i], 0.0) - y[i] * eta[i]
            mean[i], curvature[i] = (1.0 if eta[i] > 0 else odds) / (1 + odds), odds / (1 + odds) ** 2
            product *= 1 + odds
            if product > 1e300 or i == row_count - 1:
                loss += np.log(product)
                product = 1.0
    else:
        loss = np.sum((eta - y) ** 2) / 2
    for a in range(size):
        total = 0.0
        for i in range(row_count):
            total += Z[a, i] * (mean[i] - y[i])
        gradient[a] = total
        for b in range(a, size):
            total = 0.0
            for i in range(row_count):
                total += curvature[i] * Z[a, i] * Z[b, i]
            hessian[a, b] += total
    return loss, gradient, hessian, mean, curvature


@compiled
def _evaluate_cox(outcome: OutcomeArrays, Z: Matrix, eta: Vector, hessian: Matrix) -> tuple[float, Vector]:
    """Return Efron's loss and each row's expected events, and subtract the risk sets' mean products from `hessian`."""
    event, first, last, is_stratum_start = outcome
    size, set_count = len(Z), len(is_stratum_start) - 1
    loss = 0.0
    risk, event_counts = np.empty(len(eta)), np.zeros(set_count + 1)
    for i in range(len(eta)):
        clipped = min(max(eta[i], -MAX_ETA), MAX_ETA)
        risk[i] = exp(clipped) * (last[i] > first[i])
        loss -= event[i] * clipped
    for i in range(len(eta)):
        event_counts[last[i]] += event[i]
    # Set k is stored at k + 1. The last row of each holds the sums of risk itself.
    total, tied = np.zeros((size + 1, set_count + 1)), np.zeros((size + 1, set_count + 1))
    for a in range(size + 1):
        for i in range(len(eta)):
            value = risk[i] * Z[a, i] if a < size else risk[i]
            total[a, last[i]] += value
            tied[a, last[i]] += event[i] * value
            if not is_stratum_start[first[i]]:
                total[a, first[i]] -= value
        for k in range(set_count - 1, 0, -1):
            if not is_stratum_start[k]:
                total[a, k] += total[a, k + 1]
    hazard, tie_adjustment, mean = np.zeros(set_count + 1), np.zeros(set_count + 1), np.empty(size)
    for k in range(1, set_count + 1):
        hazard[k] = 0.0 if is_stratum_start[k - 1] else hazard[k - 1]
        for rank in range(int(event_counts[k])):
            fraction = rank / event_counts[k]
            increment = 1 / (max(total[size, k], tied[size, k]) - fraction * tied[size, k])
            loss -= np.log(increment)
            hazard[k] += increment
            tie_adjustment[k] += fraction * increment
            for a in range(size):
                mean[a] = (total[a, k] - fraction * tied[a, k]) * increment
                for b in range(a + 1):
                    hessian[b, a] -= mean[a] * mean[b]
    for i in range(len(eta)):
        entry_hazard = 0.0 if is_stratum_start[first[i]] else hazard[first[i]]
        risk[i] *= hazard[last[i]] - event[i] * tie_adjustment[last[i]] - entry_hazard
    return loss, risk
