"""L-BFGS with a preconditioner, in the dtype of the starting point.

SciPy's takes no preconditioner, uses several times the memory, and spends longer on a step than a small objective does.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from scipy.linalg.blas import get_blas_funcs

from outlast import progress
from outlast.errors import ConvergenceError
from outlast.numerics.arrays import Matrix, Vector

_MAX_ITERATIONS = 5000
_MAX_TRIALS = 20  # in one line search
_MAX_SLOPE_SHARE = 0.9  # a step is lengthened while more of the initial slope remains

type Objective = Callable[[Vector], tuple[float, Vector]]
type Preconditioner = Callable[[Vector], Vector]


def minimize_lbfgs(objective: Objective, point: Vector, preconditioner: Vector, tolerance: float) -> Vector:
    """Return the last point of `iterate_lbfgs`. `preconditioner` approximates the inverse of the Hessian diagonal."""
    points = iterate_lbfgs(objective, point, preconditioner.__mul__, tolerance)
    point = deque(progress.track_items(islice(points, _MAX_ITERATIONS), "Fitting"), maxlen=1).pop()
    if next(points, None) is not None:
        raise ConvergenceError(f"The fit did not converge in {_MAX_ITERATIONS:,} steps; use a narrower prior.")
    return point


def iterate_lbfgs(
    objective: Objective,
    point: Vector,
    precondition: Preconditioner,
    tolerance: float,
    history_size: int = 5,
    limits: Matrix | None = None,
) -> Iterator[Vector]:
    """Yield `point` and each iterate towards a local minimum of `objective`, which returns its value and gradient.

    `precondition` returns a new vector: its argument times an approximate inverse Hessian. The search stops when the
    Newton decrement is below `tolerance` under both that and the L-BFGS Hessian, or when rounding prevents progress.
    `limits` has lower and upper bounds, of which few should be finite.
    """
    dot, axpy = get_blas_funcs(("dot", "axpy"), (point,))
    history: deque[tuple[Vector, Vector, float]] = deque(maxlen=history_size)  # step, gradient change, their product
    bounded = [] if limits is None else np.flatnonzero(np.isfinite(limits).any(axis=0)).tolist()
    lower, upper = np.zeros((2, 0)) if limits is None else limits
    loss, gradient = objective(point)
    initial_scale = 1.0
    while True:
        yield point
        fixed = [i for i in bounded if (point[i] <= lower[i] if gradient[i] > 0 else point[i] >= upper[i])]
        if fixed:
            gradient[fixed] = 0.0
        direction = -gradient
        alphas = []
        for step, change, curvature in reversed(history):
            alphas.append(dot(step, direction) / curvature)
            axpy(change, direction, a=-alphas[-1])
        direction = precondition(direction)
        direction *= initial_scale
        for (step, change, curvature), alpha in zip(history, reversed(alphas), strict=True):
            axpy(step, direction, a=alpha - dot(change, direction) / curvature)
        max_length = np.inf
        for i in bounded:
            distance = (upper[i] if direction[i] > 0 else lower[i]) - point[i]
            if i in fixed or distance * direction[i] <= 0:
                direction[i] = 0.0
            else:
                max_length = min(max_length, distance / direction[i])
        decrement = -dot(direction, gradient)
        if decrement < tolerance and dot(gradient, precondition(gradient)) < tolerance:
            return
        rounding_error = 100 * float(np.finfo(point.dtype).eps) * abs(loss)
        length, can_grow = min(1.0, max_length), True
        for _ in range(_MAX_TRIALS):
            trial = axpy(direction, point.copy(), a=length)
            for i in bounded:
                trial[i] = _snap_to_limits(trial[i], lower[i], upper[i])
            trial_loss, trial_gradient = objective(trial)
            slope = dot(trial_gradient, direction)
            # Where rounding hides a decrease in the loss, the slope still shows it.
            is_hidden = trial_loss <= loss + rounding_error and slope < _MAX_SLOPE_SHARE * decrement
            if not (trial_loss < loss - 1e-4 * length * decrement or is_hidden):
                contraction = 0.9 * decrement / (decrement + slope) if 0 < slope < np.inf else 0.1
                length, can_grow = length * min(max(contraction, 0.1), 0.5), False
            elif can_grow and slope < -_MAX_SLOPE_SHARE * decrement and length < max_length:
                length = min(3 * length, max_length)
            else:
                break
        else:
            return
        direction *= length
        change = np.subtract(trial_gradient, gradient, out=gradient)
        if fixed:
            change[fixed] = 0.0
        if (curvature := dot(direction, change)) > 0:
            history.append((direction, change, curvature))
            initial_scale = curvature / dot(change, precondition(change))
        elif trial_loss >= loss and length < max_length:
            return
        point, loss, gradient = trial, trial_loss, trial_gradient


def _snap_to_limits(value: float, lower: float, upper: float) -> float:
    """Return the limit that `value` is beyond or within rounding error of, or else `value`."""
    margin = 1e-13 * max(abs(value), 1.0)
    return lower if value <= lower + margin else upper if value >= upper - margin else value
