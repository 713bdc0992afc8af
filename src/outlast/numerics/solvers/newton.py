"""Minimise a convex loss of X @ coef by Newton's method, with several steps per Hessian.

A gradient costs O(N p) and a Hessian O(N p^2), so between Hessians the solver takes L-BFGS steps preconditioned by
the last one. Convergence is measured by the Newton decrement g' H^-1 g: the squared distance to the minimum in
standard errors, which does not depend on the units of the covariates.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector, compiled

type OpaquePoint = Any  # an objective's intermediate results, which the solver only passes back to it

_TOLERANCE = 1e-13
_DIVERGENCE_DECREMENT = 1e-8  # below this, a step that still changes the predictor indicates a minimum at infinity
_DAMPING = 1e-9  # the multiple of the initial Hessian that is added to a singular one
_MAX_HESSIANS = 100
_HISTORY_SIZE = 10


class Objective(Protocol):
    """A convex function of `coef`, through eta = X @ coef."""

    X: Matrix

    def evaluate(self, coef: Vector, eta: Vector) -> tuple[float, Vector, OpaquePoint]:
        """Return the loss, its gradient in `coef`, and the argument for `compute_hessian`."""

    def compute_hessian(self, point: OpaquePoint) -> Matrix:
        """Return the Hessian in `coef`."""


@dataclass(slots=True)
class SolverState:
    """An iterate. In a starting state `point` may be None; it is then computed only if no step is taken."""

    coef: Vector
    loss: float
    gradient: Vector
    point: OpaquePoint


@dataclass(slots=True)
class Minimum:
    """The final iterate. If the loss has no finite minimiser, it decreases along `divergent_direction`."""

    coef: Vector
    point: OpaquePoint
    cholesky_factor: Matrix
    divergent_direction: Vector | None = None


def evaluate_state(objective: Objective, coef: Vector) -> SolverState:
    """Return the iterate at `coef`."""
    return SolverState(coef, *objective.evaluate(coef, linalg.matvec(objective.X, coef)))


def minimize_newton(objective: Objective, state: SolverState, factor: Matrix) -> Minimum:
    """Minimise `objective` from `state`. `factor` is the Cholesky factor of an approximate Hessian."""
    if not len(state.coef):
        return Minimum(state.coef, evaluate_state(objective, state.coef).point, factor)
    initial_factor = factor
    step = state.coef
    for _ in range(_MAX_HESSIANS):
        previous_loss = state.loss
        state = take_lbfgs_steps(objective, state, factor, 10 + len(state.coef) // 8, _TOLERANCE / 10)
        hessian = objective.compute_hessian(state.point)
        new_factor = linalg.cholesky(hessian)
        if new_factor is None:  # the curvature has underflowed, after an overshoot or along a divergent direction
            initial_hessian = linalg.compute_gram(np.ascontiguousarray(initial_factor.T))
            if (new_factor := linalg.cholesky(hessian + _DAMPING * initial_hessian)) is None:
                return Minimum(state.coef, state.point, factor, state.coef)
            factor = new_factor
            decrement = linalg.dot(linalg.solve_cholesky(factor, state.gradient), state.gradient)
            if state.loss < previous_loss and decrement > _DIVERGENCE_DECREMENT:
                continue
            null_space_part = _DAMPING * linalg.solve_cholesky(factor, linalg.matvec(initial_hessian, state.coef))
            return Minimum(state.coef, state.point, factor, null_space_part)
        factor = new_factor
        step = linalg.solve_cholesky(factor, state.gradient)
        decrement = linalg.dot(step, state.gradient)
        has_stalled = state.loss >= previous_loss
        if decrement < _DIVERGENCE_DECREMENT or has_stalled:
            if np.abs(linalg.matvec(objective.X, step)).max() > 0.1:
                break
            if decrement < _TOLERANCE or has_stalled:
                return Minimum(state.coef, state.point, factor)
    return Minimum(state.coef, state.point, factor, -step)


def take_lbfgs_steps(
    objective: Objective, state: SolverState, factor: Matrix, max_steps: int, tolerance: float
) -> SolverState:
    """Take L-BFGS steps, preconditioned by the Cholesky `factor`, until the decrement is below `tolerance`."""
    coefs, gradients = np.empty((2, max_steps, len(state.coef)))
    workspace = np.empty((2, max_steps))
    direction = np.empty(len(state.coef))
    upper = np.ascontiguousarray(factor.T)
    for step in range(max_steps):
        decrement = _find_direction(state.coef, state.gradient, upper, coefs, gradients, workspace, step, direction)
        if decrement < tolerance or (next_state := _search_line(objective, state, direction, decrement)) is None:
            break
        state = next_state
    return evaluate_state(objective, state.coef) if state.point is None else state


@compiled
def _find_direction(
    coef: Vector, gradient: Vector, upper: Matrix, coefs: Matrix, gradients: Matrix, workspace: Matrix, step: int,
    direction: Vector,
) -> float:  # fmt: skip
    """Set `direction` to H^-1 g by the two-loop recursion, and return the decrement.

    The iterate is stored in row `step` of `coefs` and `gradients`. `upper` is the transposed Cholesky factor, and
    `workspace` holds each earlier step's inverse curvature and alpha.
    """
    size = len(coef)
    oldest = max(step - _HISTORY_SIZE, 0)
    for j in range(size):
        coefs[step, j] = coef[j]
        gradients[step, j] = direction[j] = gradient[j]
    for k in range(step - 1, oldest - 1, -1):
        curvature = projection = 0.0
        for j in range(size):
            curvature += (coefs[k + 1, j] - coefs[k, j]) * (gradients[k + 1, j] - gradients[k, j])
            projection += (coefs[k + 1, j] - coefs[k, j]) * direction[j]
        workspace[0, k] = 1 / curvature if curvature > 0 else 0.0
        alpha = workspace[1, k] = projection * workspace[0, k]
        for j in range(size):
            direction[j] -= alpha * (gradients[k + 1, j] - gradients[k, j])
    for j in range(size):
        value = direction[j] = direction[j] / upper[j, j]
        for i in range(np.uintp(j + 1), np.uintp(size)):  # unsigned indices need no wraparound check
            direction[i] -= value * upper[j, i]
    for j in range(size - 1, -1, -1):
        value = direction[j]
        for i in range(np.uintp(j + 1), np.uintp(size)):
            value -= direction[i] * upper[j, i]
        direction[j] = value / upper[j, j]
    for k in range(oldest, step):
        projection = 0.0
        for j in range(size):
            projection += (gradients[k + 1, j] - gradients[k, j]) * direction[j]
        correction = workspace[1, k] - projection * workspace[0, k]
        for j in range(size):
            direction[j] += correction * (coefs[k + 1, j] - coefs[k, j])
    decrement = 0.0
    for j in range(size):
        decrement += direction[j] * gradient[j]
    return decrement


def _search_line(objective: Objective, state: SolverState, direction: Vector, decrement: float) -> SolverState | None:
    """Backtrack along -`direction` to a state that meets the Armijo condition, or return None."""
    rounding_error = 1e-13 * abs(state.loss)
    length = min(1.0, 1e3 * (1 + abs(state.loss)) / max(decrement, 1e-300))  # limits a nearly singular Hessian's step
    for _ in range(30):
        trial = evaluate_state(objective, state.coef - (direction if length == 1 else length * direction))
        if trial.loss <= state.loss - 1e-4 * length * decrement + rounding_error:
            return trial
        length /= 3
    return None
