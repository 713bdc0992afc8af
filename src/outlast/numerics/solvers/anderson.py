"""Fixed-point iteration with Anderson acceleration."""

from collections import deque
from collections.abc import Callable

import numpy as np

from outlast.errors import ConvergenceError
from outlast.numerics.arrays import Vector

_HISTORY_SIZE = 9
_MAX_STEP = 1.0  # in the maximum norm; the entries of a state are logarithms, or of order one


def find_fixed_point(
    update: Callable[[Vector], Vector], state: Vector, tolerance: float, max_iterations: int = 2000
) -> Vector:
    """Iterate from `state` until `update` changes no entry by `tolerance`, or raise `ConvergenceError`."""
    history: deque[tuple[Vector, Vector]] = deque(maxlen=_HISTORY_SIZE)  # states with their residuals
    best = state, np.zeros_like(state)
    best_norm = np.inf
    mixing = 1.0
    for _ in range(max_iterations):
        residual = update(state) - state
        norm = np.abs(residual).max()
        if norm < tolerance:
            return state
        if not norm < 10 * best_norm:  # diverging or NaN: restart from the best state, with more damping
            state, residual = best
            history.clear()
            mixing = max(mixing / 2, 0.05)
            best_norm *= 2
        elif norm < best_norm:
            best = state, residual
            best_norm = norm
        history.append((state, residual))
        step = mixing * residual
        if len(history) > 1:
            state_changes, residual_changes = np.diff(list(zip(*history, strict=True)), axis=1)
            gram = residual_changes @ residual_changes.T
            np.fill_diagonal(gram, gram.diagonal() * (1 + 1e-8) + 1e-300)
            step -= np.linalg.solve(gram, residual_changes @ residual) @ (state_changes + mixing * residual_changes)
        state = state + step * min(1.0, _MAX_STEP / max(np.abs(step).max(), 1e-300))
    raise ConvergenceError(f"The fixed-point iteration did not converge in {max_iterations} steps.")
