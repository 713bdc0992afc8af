"""Quadratic models of a loss, minimised under the penalty sum(l1 |coef| + l2 coef^2 / 2).

`ActiveSetModel` stores the Hessian, and the upper Cholesky factor of its block for the k non-zero coefficients. Adding
or removing a coefficient costs O(k^2), and the minimum is exact even for collinear columns, where coordinate descent
converges slowly. `CoordinateDescentModel` stores no square matrix, for problems with too many columns for one.
"""

from typing import Protocol

import numpy as np

from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector, compiled

_DAMPING = 1e-9  # added to the Hessian diagonal, relative to its mean, so that duplicate columns leave it invertible
_ENTRY_MARGIN = 1 + 1e-9  # the factor by which a gradient must exceed l1, so that rounding activates no duplicate
_MAX_SWEEPS = 10_000


class QuadraticModel(Protocol):
    def find_minimum(self, coef: Vector, gradient: Vector, l1: Vector, l2: Vector) -> Vector:
        """Return the penalised minimiser of the model whose gradient at `coef` is `gradient`."""

    def update_hessian(self, length: float, change: Vector) -> None:
        """Record that the fraction `length` of the last step changed the true gradient by `change`."""


class ActiveSetModel:
    """Takes ownership of `hessian`, and starts its first search from `coef`."""

    def __init__(self, hessian: Matrix, coef: Vector) -> None:
        size = len(coef)
        self._damping = _DAMPING * max(float(hessian.trace()) / size, 1e-300)
        hessian.flat[:: size + 1] += self._damping
        self._hessian = hessian
        self._factor = np.empty((size, size))
        self._factor_l2: Vector | None = None  # the l2 that the factor includes, or None if the factor is invalid
        self._active = np.empty(size, np.intp)
        self._active_count = 0
        self._target = coef.copy()
        self._origin = self._origin_gradient = self._target_gradient = np.zeros(0)

    def find_minimum(self, coef: Vector, gradient: Vector, l1: Vector, l2: Vector) -> Vector:
        if self._factor_l2 is None or (l2 is not self._factor_l2 and (l2 != self._factor_l2).any()):
            self._factorize(l1, l2)
        if coef is not self._origin or gradient is not self._origin_gradient:
            self._origin, self._origin_gradient = coef, gradient
            self._target_gradient = gradient + _multiply_sparse_vector(self._hessian, self._target - coef)
        self._active_count = _search_active_set(
            self._hessian, self._factor, self._active, self._active_count, self._target, self._target_gradient, l1, l2,
            self._damping,
        )  # fmt: skip
        return self._target.copy()

    def update_hessian(self, length: float, change: Vector) -> None:
        step = self._target - self._origin
        expected = self._target_gradient - self._origin_gradient
        active = self._active[: self._active_count]
        if not _update_bfgs(self._hessian, self._factor, active, step, expected, change / length):
            self._factor_l2 = None

    def _factorize(self, l1: Vector, l2: Vector) -> None:
        active = np.flatnonzero((self._target != 0) | (l1 == 0))
        count = self._active_count = len(active)
        self._active[:count] = active
        self._factor_l2 = l2
        block = _extract_block(self._hessian, active, l2)
        damping = self._damping
        while (factor := linalg.cholesky(block)) is None:  # rounding has made the block indefinite
            damping *= 10
            block.flat[:: count + 1] += damping
        self._factor[:count, :count] = factor.T


class CoordinateDescentModel:
    """The Hessian is `rows @ rows.T`. Sweeps stop when no coefficient changes by `tolerance`."""

    def __init__(self, rows: Matrix, tolerance: float) -> None:
        self._rows = rows
        self._tolerance = tolerance
        self._diagonal = np.einsum("ij,ij->i", rows, rows)

    def find_minimum(self, coef: Vector, gradient: Vector, l1: Vector, l2: Vector) -> Vector:
        return _run_coordinate_descent(self._rows, self._diagonal, coef, gradient, l1, l2, self._tolerance)

    def update_hessian(self, length: float, change: Vector) -> None:
        """Do nothing: the Hessian is implicit."""


@compiled
def _search_active_set(
    hessian: Matrix, factor: Matrix, active: Index, count: int, target: Vector, gradient: Vector, l1: Vector,
    l2: Vector, min_pivot: float,
) -> int:  # fmt: skip
    """Update `target`, its `gradient`, `active` and `factor` to the minimum, and return the new `count` of `active`.

    With the signs fixed, one solve gives the minimiser. A coefficient that reaches zero along that step is removed.
    After a full step, the coefficients whose gradient exceeds their l1 are added.
    """
    size = len(target)
    sign = np.sign(target)
    is_active = np.zeros(size, np.bool_)
    is_active[active[:count]] = True
    for iteration in range(10 * size + 100):
        previous_count = count
        previous_target = target.copy()
        for j in range(size if iteration else 0):
            if not is_active[j] and abs(gradient[j]) > _ENTRY_MARGIN * l1[j]:
                _append_column(hessian[j], hessian[j, j] + l2[j], factor, active[:count], min_pivot)
                active[count] = j
                is_active[j] = True
                sign[j] = -np.sign(gradient[j])
                count += 1
        if iteration and count == previous_count:
            break
        residual = np.empty(count)
        for a in range(count):
            j = active[a]
            residual[a] = -(gradient[j] + l1[j] * sign[j] + l2[j] * target[j])
        while count:
            step = residual[:count].copy()
            _solve_forward(factor, step)
            _solve_backward(factor, step)
            length = 1.0
            blocking = -1  # the position in `active` of the first coefficient to reach zero
            for a in range(count):
                j = active[a]
                if l1[j] > 0 and sign[j] * (target[j] + length * step[a]) < 0:
                    length = max(-target[j] / step[a], 0.0)
                    blocking = a
            for a in range(count):
                target[active[a]] += length * step[a]
                residual[a] *= 1 - length
            if blocking < 0:
                break
            target[active[blocking]] = 0.0
            is_active[active[blocking]] = False
            _remove_column(factor, active, count, blocking)
            count -= 1
            for a in range(blocking, count):
                residual[a] = residual[a + 1]
        change = target - previous_target
        for j in range(size):
            if is_active[j]:
                gradient[j] = -(l1[j] * sign[j] + l2[j] * target[j])
            else:
                gradient[j] += _compute_dot(hessian[j], change)
    for a in range(count - 1, -1, -1):  # a coefficient that ended at zero has no sign for the next search
        if target[active[a]] == 0 and l1[active[a]] > 0:
            _remove_column(factor, active, count, a)
            count -= 1
    return count


@compiled
def _append_column(column: Vector, diagonal: float, factor: Matrix, active: Index, min_pivot: float) -> None:
    """Extend `factor` by the Hessian's `column`, whose penalised diagonal entry is `diagonal`."""
    count = len(active)
    entries = column[active]
    _solve_forward(factor, entries)
    for a in range(count):
        factor[a, count] = entries[a]
    factor[count, count] = np.sqrt(max(diagonal - _compute_dot(entries, entries), min_pivot))


@compiled
def _remove_column(factor: Matrix, active: Index, count: int, position: int) -> None:
    """Remove `position` from the first `count` entries of `active`, and its row and column from `factor`."""
    removed_row = np.zeros(count - 1)
    for b in range(position, count - 1):
        removed_row[b] = factor[position, b + 1]
        active[b] = active[b + 1]
    for a in range(count - 1):
        start = max(a, position)
        destination, source = factor[a, start : count - 1], factor[a + (a >= position), start + 1 : count]
        for b in range(len(destination)):
            destination[b] = source[b]
    _update_rank_one(factor, removed_row, 1.0)


@compiled
def _update_rank_one(factor: Matrix, vector: Vector, sign: float) -> bool:
    """Update the `factor` of M to that of M + sign * vector vector'. Return False if that is nearly singular."""
    count = len(vector)
    for a in range(count):
        if vector[a] != 0:
            sine = vector[a] / factor[a, a]
            if 1 + sign * sine**2 < 1e-6:
                return False
            cosine = np.sqrt(1 + sign * sine**2)
            factor[a, a] *= cosine
            row, tail = factor[a, a + 1 : count], vector[a + 1 :]
            secant, tangent = 1 / cosine, sign * sine / cosine
            for b in range(len(row)):
                row[b], tail[b] = secant * row[b] + tangent * tail[b], secant * (tail[b] - sine * row[b])
    return True


@compiled
def _update_bfgs(
    hessian: Matrix, factor: Matrix, active: Index, step: Vector, expected: Vector, actual: Vector
) -> bool:
    """Update `hessian` and `factor` from the `expected` and `actual` changes of the gradient over `step`.

    Return False if `factor` must be recomputed.
    """
    actual_curvature, expected_curvature = _compute_dot(step, actual), _compute_dot(step, expected)
    if not (actual_curvature > 1e-4 * expected_curvature > 0):
        return True  # rounding error dominates the step
    if _compute_dot(actual - expected, actual - expected) < 3e-4 * _compute_dot(actual, actual):
        return True  # the model is already accurate
    update, downdate = actual / np.sqrt(actual_curvature), expected / np.sqrt(expected_curvature)
    for j in range(len(step)):
        row = hessian[j]
        update_j, downdate_j = update[j], downdate[j]
        for k in range(len(step)):
            row[k] += update_j * update[k] - downdate_j * downdate[k]
    return _update_rank_one(factor, update[active], 1.0) and _update_rank_one(factor, downdate[active], -1.0)


@compiled
def _solve_forward(factor: Matrix, vector: Vector) -> None:
    for a in range(len(vector)):
        vector[a] /= factor[a, a]
        _add_scaled(vector[a + 1 :], factor[a, a + 1 :], -vector[a])


@compiled
def _solve_backward(factor: Matrix, vector: Vector) -> None:
    for a in range(len(vector) - 1, -1, -1):
        vector[a] = (vector[a] - _compute_dot(vector[a + 1 :], factor[a, a + 1 :])) / factor[a, a]


@compiled
def _extract_block(hessian: Matrix, active: Index, l2: Vector) -> Matrix:
    block = np.empty((len(active), len(active)))
    for a in range(len(active)):
        for b in range(len(active)):
            block[a, b] = hessian[active[a], active[b]]
        block[a, a] += l2[active[a]]
    return block


@compiled
def _run_coordinate_descent(
    rows: Matrix, diagonal: Vector, coef: Vector, gradient: Vector, l1: Vector, l2: Vector, tolerance: float
) -> Vector:
    target = coef.copy()
    predictor_change = np.zeros(rows.shape[1])
    for sweep in range(_MAX_SWEEPS):
        max_change = 0.0
        for j in range(len(coef)):
            numerator = diagonal[j] * target[j] - gradient[j] - _compute_dot(rows[j], predictor_change)
            excess = abs(numerator) - l1[j]
            change = (np.sign(numerator) * excess / (diagonal[j] + l2[j]) if excess > 0 else 0.0) - target[j]
            if change != 0:
                target[j] += change
                _add_scaled(predictor_change, rows[j], change)
                max_change = max(max_change, abs(change))
        if sweep == 0:  # far from the minimum of the loss, an inexact solution is sufficient
            tolerance = max(tolerance, max_change / 100)
        if max_change < tolerance:
            break
    return target


@compiled
def _multiply_sparse_vector(symmetric: Matrix, vector: Vector) -> Vector:
    total = np.zeros(len(vector))
    for j in vector.nonzero()[0]:
        _add_scaled(total, symmetric[j], vector[j])
    return total


@compiled
def _add_scaled(total: Vector, vector: Vector, scale: float) -> None:
    for i in range(len(total)):
        total[i] += scale * vector[i]


@compiled
def _compute_dot(a: Vector, b: Vector) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total
