"""Leave-one-out predictors of a large study, from a few passes over the design and no Hessian.

Without row i, each coefficient is minimised again by itself, and the row's predictor moves by the sum of the effects.
For a common column that is one Newton step, so the row moves by g q / (1 - c q), with g and c its gradient and
curvature, and q the sum of x^2 / H_jj over the selected columns. Like the exact leverages c x' H^-1 x, the c q sum to
the number of selected columns, however those are correlated. So the left-out loss is right to first order.

One row can decide whether a rare column is selected. Its step is therefore soft-thresholded, whether it is selected or
not, and its curvature changes exponentially along the step, as that of an indicator does in a Poisson fit.
That ignores the correlations of rare columns, so with many of them the best alpha is found only approximately.
"""

import numpy as np

from outlast.data.ordering import compute_ranks
from outlast.families import Point
from outlast.inference.lasso.path_solver import PathPoint
from outlast.inference.lasso.problem import LassoProblem
from outlast.inference.leave_out import MAX_LEFT_OUT_MOVE
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled

MIN_RARE_MOVE = 0.02  # of a row's predictor through one column; an indicator with 50 events reaches it
MIN_CODE_DEVIATION = 7.0  # in standard deviations; an indicator reaches it if 2% of the rows or fewer carry it
MAX_SHARED_LEVERAGE = 0.5  # in the factor 1 / (1 - c q), by which the other columns enlarge a column's step
DIFFERENCE_STEP = 0.25  # of the predictor, for the third derivative of a row's loss
MAX_COPIED_ENTRIES = 4_000_000
DUPLICATE_TOLERANCE = 1e-9


class CoordinateLeftOut:
    """`max_deviation` is each column's largest distance from its mean, on the original scale."""

    def __init__(self, problem: LassoProblem, max_deviation: Vector) -> None:
        self._problem = problem
        self._max_entries = max_deviation / problem.scale
        # Duplicate columns share one coefficient, and must count as one degree of freedom.
        hashes = problem.X.multiply_rows(np.cos(np.arange(problem.row_count))[None])[0]
        keys = 2 * compute_ranks(np.abs(hashes), DUPLICATE_TOLERANCE) + problem.penalised
        _, first_columns, groups = np.unique(keys, return_index=True, return_inverse=True)
        self._originals = first_columns[groups]
        self._signs = np.where(hashes * hashes[self._originals] < 0, -1.0, 1.0)
        self._copy_counts = np.bincount(self._originals, minlength=len(hashes))

    def compute_predictor(self, path_point: PathPoint) -> Vector:
        """Return each row's predictor at `path_point`, from a fit without that row."""
        problem, (alpha, columns, values) = self._problem, path_point
        point = problem.family.evaluate(problem.compute_predictor(columns, values))
        coef = np.bincount(self._originals[columns], self._signs[columns] * values, len(self._originals))
        strength = alpha * problem.total_weight * problem.penalised
        l1, l2 = problem.l1 * strength, problem.l2 * strength / np.maximum(self._copy_counts, 1)
        means, curvatures = problem.X.compute_moments(point.curvature)
        is_selected = (coef != 0) | ~problem.penalised
        precisions = is_selected / np.maximum(curvatures + l2, 1e-100)
        leverages = problem.X.compute_distances(means, precisions)
        moves = point.gradient * leverages / (1 - np.minimum(point.curvature * leverages, MAX_SHARED_LEVERAGE))

        is_rare = self._find_rare_columns(point, curvatures + l2)
        if is_rare.any():
            # The optimality conditions give the gradient more precisely than the solver's tolerance does.
            gradient = np.clip(problem.X.multiply_rows(point.gradient[None])[0], -l1, l1)
            gradient = np.where(is_selected, -l1 * np.sign(coef) - l2 * coef, gradient)
            can_enter = np.abs(gradient) + np.abs(point.gradient).max() * self._max_entries >= l1
            rare = np.flatnonzero(is_rare & (is_selected | can_enter) & (self._copy_counts > 0))
            column_values = np.column_stack([coef, gradient, curvatures, precisions, means, l1, l2])
            self._correct_moves(rare, column_values, point, leverages, moves)
        # A move towards zero is not bounded: without a code's only event, the code loses its whole coefficient.
        bound = MAX_LEFT_OUT_MOVE * problem.predictor_scale
        return np.clip(point.eta + moves, np.minimum(point.eta, 0) - bound, np.maximum(point.eta, 0) + bound)

    def count_rare_codes(self, path_point: PathPoint) -> int:
        """Return the number of selected columns that are rare because few rows carry them, and not for few events."""
        problem, (_, columns, coef) = self._problem, path_point
        point = problem.family.evaluate(problem.compute_predictor(columns, coef))
        is_rare = self._find_rare_columns(point, problem.X.compute_moments(point.curvature)[1])
        return int(np.count_nonzero((is_rare & (self._max_entries > MIN_CODE_DEVIATION))[columns]))

    def _find_rare_columns(self, point: Point, curvatures: Vector) -> Mask:
        squares = point.gradient**2
        residual_size = np.sqrt(linalg.dot(squares, squares) / max(squares.sum(), 1e-300))
        return self._max_entries**2 * residual_size > MIN_RARE_MOVE * self._problem.predictor_scale * curvatures

    def _correct_moves(
        self, rare: Index, column_values: Matrix, point: Point, leverages: Vector, moves: Vector
    ) -> None:
        X = self._problem.X
        row_values = np.column_stack([point.gradient, point.curvature, self._compute_skew(point), leverages])
        total_skew = float(row_values[:, 2].sum())
        for part in np.array_split(rare, 1 + X.entry_counts[rare].sum() // MAX_COPIED_ENTRIES):
            if len(part):
                entries = X.extract_entries(part)
                arrays = entries.indptr, entries.indices, entries.data
                _replace_newton_steps(*arrays, column_values[part], row_values, total_skew, moves)

    def _compute_skew(self, point: Point) -> Vector:
        """Return the third derivative of each row's loss, by a central difference."""
        family, scale = self._problem.family, self._problem.predictor_scale
        step = DIFFERENCE_STEP * scale
        upper, lower = (family.compute_row_losses(point, slice(None), point.eta + change) for change in (step, -step))
        bound = 2 * point.curvature / scale
        return np.clip(np.nan_to_num(3 * (upper - lower - 2 * step * point.gradient) / step**3), -bound, bound)


@compiled
def _replace_newton_steps(
    pointers: Index, rows: Index, data: Vector, column_values: Matrix, row_values: Matrix, total_skew: float,
    moves: Vector,
) -> None:  # fmt: skip
    """For each entry of some CSC columns, replace its share of the row's move with the effect of `_solve_step`."""
    for j in range(len(column_values)):
        coef, gradient, curvature, precision, mean, l1, l2 = column_values[j]
        skew = -total_skew * mean**3
        for k in range(pointers[j], pointers[j + 1]):
            skew += row_values[rows[k], 2] * ((data[k] - mean) ** 3 + mean**3)
        rate = skew / max(curvature + l2, 1e-100)
        secant = -coef if abs(rate * coef) < 1e-9 else np.expm1(min(-rate * coef, 50.0)) / rate
        for k in range(pointers[j], pointers[j + 1]):
            i, x = rows[k], data[k] - mean
            row_gradient, row_curvature, leverage = row_values[i, 0], row_values[i, 1], row_values[i, 3]
            share = precision * x * x
            moves[i] -= row_gradient * share / (1 - min(row_curvature * leverage, MAX_SHARED_LEVERAGE))
            remaining = max(curvature - row_curvature * x * x, 1e-9 * curvature)
            shared = min(row_curvature * (leverage - share), MAX_SHARED_LEVERAGE)
            row_gradient *= 1 + shared / (1 - shared) * remaining / max(curvature, 1e-100)
            moves[i] += x * _solve_step(coef, gradient - row_gradient * x, remaining, rate, secant, l1, l2)


@compiled
def _solve_step(
    coef: float, gradient: float, curvature: float, rate: float, secant: float, l1: float, l2: float
) -> float:
    """Return the step t to the penalised minimum of a loss of slope gradient + curvature (e^(rate t) - 1) / rate.

    `secant` is that last quotient at t = -coef.
    """
    slope_at_zero = gradient + curvature * secant
    if abs(slope_at_zero) <= l1:
        return -coef
    sign = -np.sign(slope_at_zero)
    step = -(gradient + sign * l1 + l2 * coef) / max(curvature + l2, 1e-100)
    if abs(rate * step) > 1e-6:
        step = np.log(max(1 + rate * step, 0.01)) / rate
    return step if sign * (coef + step) > 0 or l1 == 0 else -coef
