"""A `QuadraticModel` whose Hessian is a diagonal with the BFGS updates of the last few steps.

That Hessian is diag(d) + U diag(1, -1, 1, -1, ...) U', with two columns of U for each step. A sweep of coordinate
descent on it costs O(p), whatever the number of rows. The steps are kept from one penalty to the next, so the first
step at a new penalty continues along the path.
"""

import numpy as np

from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector, compiled

_HISTORY_SIZE = 6
_RANK = 2 * _HISTORY_SIZE  # a constant, so that the kernel's inner loops are unrolled
_MAX_SWEEPS = 200
_SWEEP_TOLERANCE = 0.05  # relative to the first sweep; the model is itself inexact
_DIAGONAL_FACTOR_RANGE = (0.5, 2.0)


class LimitedMemoryModel:
    """No coefficient moves by more than its `max_steps`.

    Args:
        diagonal: The Hessian's, which must be positive.
        probe: A direction and the Hessian's product with it, as two rows. It stays in the history, so it should be
            near the leading eigenvector, along which the diagonal alone would overshoot.
    """

    def __init__(self, diagonal: Vector, probe: Matrix, max_steps: Vector) -> None:
        self.diagonal = diagonal
        self._max_steps = max_steps
        self._diagonal_factor = 1.0
        self._history = np.zeros((_HISTORY_SIZE, 2, len(diagonal)))  # each step, and the gradient's change over it
        self._history[0] = probe
        self._step = np.zeros(len(diagonal))

    def find_minimum(self, coef: Vector, gradient: Vector, l1: Vector, l2: Vector) -> Vector:
        updates = np.empty((_RANK, len(coef)))
        diagonal = self._diagonal_factor * self.diagonal
        _fill_updates(diagonal, self._history, updates)
        target = coef.copy()
        bounds = coef - self._max_steps, coef + self._max_steps
        _run_sweeps(diagonal, np.ascontiguousarray(updates.T), gradient, l1, l2, *bounds, target)
        self._step = target - coef
        return target

    def update_hessian(self, length: float, change: Vector) -> None:
        self._history[1:-1] = self._history[2:]
        self._history[-1] = length * self._step, change
        if (curvature := length * linalg.dot(self._step, change)) > 0:  # the usual scaling of L-BFGS
            factor = linalg.dot(change, change / self.diagonal) / curvature
            self._diagonal_factor = float(np.clip(factor, *_DIAGONAL_FACTOR_RANGE))

    def replace_diagonal(self, diagonal: Vector) -> None:
        """Rescale the history too, so that it implies the same correlations."""
        ratio = np.sqrt(diagonal / self.diagonal)
        self._history *= np.array([1 / ratio, ratio])
        self.diagonal = diagonal


@compiled
def _fill_updates(diagonal: Vector, history: Matrix, updates: Matrix) -> None:
    """Fill `updates` with U'. A step that is zero, or whose curvature is lost in rounding error, gets zeros."""
    for k in range(len(history)):
        step, change, expected = history[k, 0], history[k, 1], updates[2 * k + 1]
        for j in range(len(step)):
            expected[j] = diagonal[j] * step[j]
        for m in range(2 * k):
            earlier, loading = updates[m], 0.0
            for j in range(len(step)):
                loading += earlier[j] * step[j]
            loading *= 1 - 2 * (m % 2)
            for j in range(len(step)):
                expected[j] += loading * earlier[j]
        actual_curvature = expected_curvature = 0.0
        for j in range(len(step)):
            actual_curvature += step[j] * change[j]
            expected_curvature += step[j] * expected[j]
        is_valid = actual_curvature > 1e-6 * expected_curvature > 0
        actual_scale = actual_curvature**-0.5 if is_valid else 0.0
        expected_scale = expected_curvature**-0.5 if is_valid else 0.0
        for j in range(len(step)):
            updates[2 * k, j] = actual_scale * change[j]
            expected[j] *= expected_scale


@compiled
def _run_sweeps(
    diagonal: Vector, updates: Matrix, gradient: Vector, l1: Vector, l2: Vector, lower: Vector, upper: Vector,
    target: Vector,
) -> None:  # fmt: skip
    """Move `target`, at which the model's gradient is `gradient`, to the minimum between `lower` and `upper`."""
    origin, inverses = target.copy(), np.empty(len(target))
    signs, loadings, curvature = np.ones(_RANK), np.zeros(_RANK), diagonal.copy()
    for m in range(1, _RANK, 2):
        signs[m] = -1.0
    for j in range(len(target)):
        for m in range(_RANK):
            curvature[j] += signs[m] * updates[j, m] ** 2
        curvature[j] = max(curvature[j], 1e-9 * diagonal[j])
        inverses[j] = 1 / (curvature[j] + l2[j])
    tolerance = 0.0
    for sweep in range(_MAX_SWEEPS):
        max_change = 0.0
        for j in range(len(target)):
            slope = gradient[j] + diagonal[j] * (target[j] - origin[j])
            for m in range(_RANK):
                slope += updates[j, m] * loadings[m]
            numerator = curvature[j] * target[j] - slope
            value = (numerator - min(max(numerator, -l1[j]), l1[j])) * inverses[j]
            value = min(max(value, lower[j]), upper[j])
            change = value - target[j]
            if change != 0:
                target[j] = value
                for m in range(_RANK):
                    loadings[m] += change * signs[m] * updates[j, m]
                max_change = max(max_change, abs(change))
        if sweep == 0:
            tolerance = _SWEEP_TOLERANCE * max_change
        if max_change <= tolerance:
            break
