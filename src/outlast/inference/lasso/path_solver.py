"""Solve a decreasing sequence of alphas on working sets of the columns that are likely to enter.

A batch of alphas shares one working set. One pass over X then checks the optimality conditions of every column at all
of them. Fits are accepted up to the first at which a column outside the set violates those conditions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from outlast.inference.lasso.problem import TOLERANCE, LassoProblem, WorkingSetSolver
from outlast.numerics.arrays import Index, Mask, Vector

BATCH_SIZE = 6
EXTRA_COLUMNS = 30
EXTRA_FRACTION = 0.2


class PathPoint(NamedTuple):
    """The fit at one alpha: the indices of its nonzero columns, and their standardised coefficients."""

    alpha: float
    columns: Index
    coef: Vector


class PathStart(NamedTuple):
    """The fit of the unpenalised columns alone, at the smallest alpha that excludes the others, and its slopes."""

    point: PathPoint
    slopes: Vector


def find_start(problem: LassoProblem) -> PathStart:
    columns = np.flatnonzero(~problem.penalised)
    coef = np.zeros(len(columns))
    if len(columns):
        coef = WorkingSetSolver(problem, columns, coef).solve(0.0, 1e-8)
    slopes = problem.compute_slopes_at(columns, coef)
    return PathStart(PathPoint(max(float(np.abs(slopes).max()), 1e-300), columns, coef), slopes)


def restart_from(problem: LassoProblem, point: PathPoint) -> PathStart:
    """Return a start for `point.alpha` and smaller alphas, from a `point` that need only be near the minimum."""
    slopes = problem.compute_slopes_at(point.columns, point.coef)
    return PathStart(point._replace(alpha=point.alpha * (1 + 1e-9)), slopes)


def iterate_path(
    problem: LassoProblem, start: PathStart, alphas: Vector, tolerance: float = TOLERANCE
) -> Iterator[PathPoint]:
    """Lazily yield the fit at each of the decreasing `alphas`."""
    last, slopes = start
    width = len(slopes)
    solved_count = int(np.count_nonzero(alphas >= last.alpha))
    yield from (last._replace(alpha=alpha) for alpha in alphas[:solved_count])
    drift = np.zeros(width)  # the derivative of each slope in alpha
    is_required = np.zeros(width, dtype=bool)
    while solved_count < len(alphas):
        batch = alphas[solved_count : solved_count + BATCH_SIZE]
        is_required[last.columns] = True
        extrapolated = (slopes + drift * (batch[-1] - last.alpha)) / batch[-1]
        columns = _select_working_set(problem, slopes / last.alpha, extrapolated, is_required)
        coef = np.zeros(len(columns))
        coef[np.searchsorted(columns, last.columns)] = last.coef
        solver = WorkingSetSolver(problem, columns, coef)
        if len(columns) == width:
            yield from (_drop_zeros(alpha, columns, solver.solve(alpha, tolerance)) for alpha in alphas[solved_count:])
            return
        points = []
        gradients = np.empty((len(batch), problem.row_count))
        for k, alpha in enumerate(batch):
            coef = solver.solve(alpha, tolerance)
            points.append(_drop_zeros(alpha, columns, coef))
            gradients[k] = solver.compute_row_gradient(coef)
        checked = problem.compute_slopes(gradients)
        violations = np.abs(checked) > batch[:, None] * (1 + 1e-9)
        violations[:, columns] = False
        valid_count = int(np.append(violations.any(axis=1), True).argmax())
        yield from points[:valid_count]
        solved_count += valid_count
        is_required = _keep_largest(violations.any(axis=0), np.abs(checked[-1 if valid_count else 0]), len(columns))
        if valid_count:
            if batch[valid_count - 1] < (1 - 1e-6) * last.alpha:  # a restart does not begin at a minimum
                drift = (checked[valid_count - 1] - slopes) / (batch[valid_count - 1] - last.alpha)
            last, slopes = points[valid_count - 1], checked[valid_count - 1]
        else:  # the set must grow, or the same batch could fail indefinitely
            is_required[columns] = True


def _drop_zeros(alpha: float, columns: Index, coef: Vector) -> PathPoint:
    nonzero = coef.nonzero()[0]
    return PathPoint(float(alpha), columns[nonzero], coef[nonzero])


def _select_working_set(problem: LassoProblem, current: Vector, extrapolated: Vector, is_required: Mask) -> Index:
    """`current` and `extrapolated` are each column's slope over alpha, before and after the next batch."""
    is_required = is_required | ~problem.penalised
    priority = np.where(is_required, np.inf, np.maximum(np.abs(current), np.abs(extrapolated)))
    required_count = int(np.count_nonzero(is_required))
    candidate_count = min(
        int(np.count_nonzero(priority > 1)), required_count + max(required_count, problem.row_count // 4)
    )
    size = int(candidate_count * (1 + EXTRA_FRACTION)) + EXTRA_COLUMNS
    if size >= len(priority) or (size > 0.35 * len(priority) and len(priority) <= problem.row_count):
        return np.arange(len(priority))
    return np.sort(np.argpartition(priority, -size)[-size:])


def _keep_largest(mask: Mask, values: Vector, max_count: int) -> Mask:
    indices = np.flatnonzero(mask)
    mask[indices[np.argsort(-values[indices])[max_count:]]] = False
    return mask
