"""The elastic-net objective, and its minimisation over a working set by proximal quasi-Newton steps."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from outlast.errors import ConvergenceError
from outlast.families import Family, LinearFamily, Point
from outlast.families.penalties import PenalisedLoss
from outlast.inference.lasso.columns import DenseColumns, SparseColumns
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.solvers import SolverState, evaluate_state
from outlast.numerics.solvers.lasso import ActiveSetModel, CoordinateDescentModel, QuadraticModel
from outlast.numerics.solvers.limited_memory import LimitedMemoryModel

TOLERANCE = 1e-4  # on the last step of a standardised coefficient; that step is applied, so the error is smaller
MAX_DECREASE = 0.02  # of the log-likelihood in the last step of a limited-memory model, at `TOLERANCE`
MAX_STEPS = 5000
MAX_HESSIAN_COLUMNS_PER_ROW = 3  # only an elastic net that is nearly ridge selects more
MAX_SPARSE_HESSIAN_COLUMNS = 3000  # the Hessian and its factor then take 144 MB
MAX_ENTRY_STEP = 2.0  # of the predictor, from one sparse column in one step. A rare column's loss is far from quadratic
MAX_DIAGONAL_DRIFT = 0.5  # of any row's predictor, before the diagonal of a limited-memory model is recomputed
FREE_STEPS = 4  # per alpha, that a limited-memory model takes without counting towards the cost of a Hessian


@dataclass(frozen=True)
class LassoProblem:
    """loss(X coef) + alpha * total weight * sum over penalised columns of (l1 |b| + l2 b^2 / 2), b = scale * coef.

    `X` has the standardised columns, whose coefficients are b.
    """

    family: Family
    X: DenseColumns | SparseColumns
    scale: Vector
    penalised: Mask
    l1: float
    l2: float

    @property
    def row_count(self) -> int:
        return len(self.family.weight)

    @cached_property
    def total_weight(self) -> float:
        return float(self.family.weight.sum())

    @cached_property
    def null_point(self) -> Point:
        return self.family.evaluate(np.zeros(self.row_count))

    @cached_property
    def predictor_scale(self) -> float:
        """About 1 for a log hazard or log odds, and the outcome's standard deviation for a linear model."""
        noise = np.sum(self.null_point.gradient**2 / np.maximum(self.family.weight, 1e-300))
        return float(np.sqrt(noise / max(self.null_point.curvature.sum(), 1e-300))) or 1.0

    def select_rows(self, rows: Index, family: Family) -> Self:
        """Return the problem of a fold, whose `family` covers only `rows`. The design is not copied."""
        return replace(self, family=family, X=self.X.select_rows(rows))

    def compute_predictor(self, columns: Index, coef: Vector) -> Vector:
        """Return the linear predictor of the standardised `coef` of `columns`."""
        return self.X.multiply_columns(columns, coef) if len(columns) else self.null_point.eta

    def copy_columns(self, columns: Index) -> Matrix:
        """Return the standardised `columns` as a dense array."""
        selected = self.X.select_columns(columns)
        return selected.copy_matrix().toarray() if isinstance(selected, SparseColumns) else selected

    def compute_slopes(self, gradients: Matrix) -> Matrix:
        """Return each column's slope under each of `gradients`, scaled to the alpha at which the column enters."""
        return self.X.multiply_rows(gradients) * (self.penalised / (self.total_weight * self.l1))

    def compute_slopes_at(self, columns: Index, coef: Vector) -> Vector:
        return self.compute_slopes(self.family.evaluate(self.compute_predictor(columns, coef)).gradient[None])[0]


class WorkingSetSolver:
    """Minimises `problem` over the standardised coefficients of `columns`, with all others fixed at zero.

    A Hessian is expensive, so it is reused across steps and alphas, with a BFGS update after each step. Sparse columns
    start with a limited-memory model, and get a Hessian only once slow convergence has cost as much as one would.
    """

    def __init__(self, problem: LassoProblem, columns: Index, coef: Vector) -> None:
        self.problem = problem
        self._X = X = problem.X.select_columns(columns)
        self._objective = PenalisedLoss(problem.family, X)  # type: ignore[arg-type]  # it needs only the two products
        self._strength = problem.penalised[columns] * problem.total_weight
        self._is_wide = len(columns) > MAX_HESSIAN_COLUMNS_PER_ROW * problem.row_count
        self._state = evaluate_state(self._objective, coef)
        self._model: QuadraticModel | None = None
        self._diagonal_eta = self._state.point.eta
        self._steps_until_refresh = 0.0
        self._hessian_cost = self._steps_until_hessian = self._estimate_hessian_cost()

    def solve(self, alpha: float, tolerance: float = TOLERANCE) -> Vector:
        """Return the minimum at `alpha`, warm-started from the previous one."""
        l1, l2 = alpha * self.problem.l1 * self._strength, alpha * self.problem.l2 * self._strength
        # The steps of the wide, diagonal model are too short.
        tolerance *= self.problem.predictor_scale / (30 if self._is_wide else 1)
        for step in range(MAX_STEPS):
            is_fresh = self._model is None or self._steps_until_refresh < 0
            if self._model is None or is_fresh:
                self._model = self._build_model(tolerance)
            state = self._state
            target = self._model.find_minimum(state.coef, state.gradient, l1, l2)
            if self._is_exact:
                return target
            max_change, decrease = _measure_step(state.coef, state.gradient, target, l1, l2)
            if self._is_converged(target - state.coef, max_change, decrease, tolerance):
                return target
            length, next_state = self._search_line(target, decrease, l1, l2)
            if next_state is None and is_fresh:  # the remaining decrease is below the loss's rounding error
                return target if max_change < 100 * tolerance else state.coef
            if next_state is None:
                self._model = None
                continue
            self._state = next_state
            self._update_model(self._model, step, length, next_state.gradient - state.gradient)
        raise ConvergenceError(f"The penalised fit with alpha={alpha:.3g} does not converge; raise alpha.")

    def compute_row_gradient(self, minimum: Vector) -> Vector:
        """Return the gradient in the predictor at the latest `minimum`, or within the tolerance of it."""
        if self._is_exact:
            return self.problem.family.evaluate(linalg.matvec(self._objective.X, minimum)).gradient
        return self._state.point.gradient

    @property
    def _is_exact(self) -> bool:
        """Whether the model is the loss itself."""
        return isinstance(self.problem.family, LinearFamily) and isinstance(self._model, ActiveSetModel)

    def _estimate_hessian_cost(self) -> float:
        """Return the cost of a Hessian of sparse columns and of its active set, in steps. Costs are in nanoseconds."""
        if not isinstance(self._X, SparseColumns):
            return 0.0
        row_count, width = self._X.shape
        if self._is_wide or width > MAX_SPARSE_HESSIAN_COLUMNS:
            return np.inf
        entry_count = float(self._X.entry_counts.sum())
        hessian_cost = width**3 / 5 + (entry_count + 5 * row_count) * (width + 50)
        return hessian_cost / (2 * entry_count + 20 * row_count + 200_000)

    def _build_model(self, tolerance: float) -> QuadraticModel:
        """The model is refreshed once the steps beyond two per alpha have cost as much as a new Hessian."""
        family, point, X = self.problem.family, self._state.point, self._X
        if isinstance(X, SparseColumns):
            if self._steps_until_hessian > 0:
                self._steps_until_refresh = self._steps_until_hessian
                max_steps = MAX_ENTRY_STEP * self.problem.predictor_scale / np.maximum(X.entry_sizes, 1e-300)
                return LimitedMemoryModel(self._compute_diagonal(X), self._probe_hessian(X), max_steps)
            self._steps_until_refresh = 3 + self._hessian_cost
            return ActiveSetModel(family.compute_information(cast(Matrix, X.copy_matrix()), point), self._state.coef)
        if self._is_wide:
            self._steps_until_refresh = 3
            centred = family.centre_columns(X, point.curvature)
            return CoordinateDescentModel(np.multiply(centred.T, np.sqrt(point.curvature), order="C"), tolerance / 10)
        self._steps_until_refresh = 3 + len(self._strength) // 16
        return ActiveSetModel(self._objective.compute_hessian(point), self._state.coef)

    def _update_model(self, model: QuadraticModel, step: int, length: float, change: Vector) -> None:
        """Record the `step`-th step at this alpha, whose fraction `length` changed the gradient by `change`."""
        model.update_hessian(length, change)
        if not (isinstance(model, LimitedMemoryModel) and isinstance(self._X, SparseColumns)):
            if step >= 2:
                self._steps_until_refresh -= 1
            return
        if step >= FREE_STEPS:
            self._steps_until_hessian = self._steps_until_refresh = self._steps_until_hessian - 1
        drift = np.abs(self._state.point.eta - self._diagonal_eta).max()
        if drift > MAX_DIAGONAL_DRIFT * self.problem.predictor_scale:
            model.replace_diagonal(self._compute_diagonal(self._X))

    def _probe_hessian(self, X: SparseColumns) -> Matrix:
        """Return the direction that counts each row's entries, and about the Hessian's product with it.

        Patients with many codes correlate all the columns, so in health records that is the leading eigenvector.
        """
        curvature = self._state.point.curvature
        direction = np.divide(1.0, X.entry_sizes, out=np.zeros(X.shape[1]), where=X.entry_sizes > 0)
        centred = self.problem.family.centre_columns(X.matvec(direction)[:, None], curvature)[:, 0]
        return np.array([direction, X.rmatvec(curvature * centred)])

    def _is_converged(self, step: Vector, max_change: float, decrease: float, tolerance: float) -> bool:
        """A limited-memory step is inexact, so its `decrease` must be negligible too.

        It is weighted by the curvature, which vanishes for a code whose carriers have no event.
        """
        model, problem = self._model, self.problem
        if not isinstance(model, LimitedMemoryModel):
            return max_change < tolerance
        if decrease > MAX_DECREASE * (tolerance / TOLERANCE) ** 2 * problem.total_weight / problem.row_count:
            return False
        relative_curvature = np.minimum(model.diagonal / problem.null_point.curvature.sum(), 1.0)
        return bool((step**2 * relative_curvature).max() < tolerance**2)

    def _compute_diagonal(self, X: SparseColumns) -> Vector:
        point = self._state.point
        self._diagonal_eta = point.eta
        squares = X.compute_moments(self.problem.family.compute_hessian_diagonal(point))[1]
        return np.maximum(squares, 1e-9 * squares.mean() + 1e-300)

    def _search_line(self, target: Vector, decrease: float, l1: Vector, l2: Vector) -> tuple[float, SolverState | None]:
        state = self._state
        length = 1.0
        initial_value = state.loss + _compute_penalty(state.coef, l1, l2)
        for _ in range(20):
            coef = target if length == 1 else state.coef + length * (target - state.coef)
            trial = evaluate_state(self._objective, coef)
            if trial.loss + _compute_penalty(trial.coef, l1, l2) < initial_value - 1e-4 * length * decrease:
                return length, trial
            length /= 3
        return length, None


@compiled
def _compute_penalty(coef: Vector, l1: Vector, l2: Vector) -> float:
    total = 0.0
    for j in range(len(coef)):
        total += l1[j] * abs(coef[j]) + l2[j] * coef[j] ** 2 / 2
    return total


@compiled
def _measure_step(coef: Vector, gradient: Vector, target: Vector, l1: Vector, l2: Vector) -> tuple[float, float]:
    """Return the largest change from `coef` to `target`, and the objective's decrease under a linearised loss."""
    max_change = 0.0
    decrease = _compute_penalty(coef, l1, l2) - _compute_penalty(target, l1, l2)
    for j in range(len(coef)):
        max_change = max(max_change, abs(target[j] - coef[j]))
        decrease -= gradient[j] * (target[j] - coef[j])
    return max_change, decrease
