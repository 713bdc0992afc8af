"""Fit a regularisation path, or one tuned lasso or elastic net.

The objective is loss / total weight + alpha * sum(l1_ratio |b| + (1 - l1_ratio) b^2 / 2), where b are the coefficients
of the columns standardised by `Design.variance`. So `alpha` is glmnet's lambda, and a linear model's outcome must be
standardised, as in glmnet. No square matrix wider than 3 N is formed.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from outlast.errors import ConvergenceError, InputError, format_count
from outlast.families.penalties import PenalisedLoss
from outlast.inference.config import AlphaGrid, RandomState
from outlast.inference.design import Design
from outlast.inference.lasso.columns import standardize_columns
from outlast.inference.lasso.folds import FamilyBuilder, Folds
from outlast.inference.lasso.path_solver import PathPoint, PathStart, find_start, iterate_path, restart_from
from outlast.inference.lasso.problem import TOLERANCE, LassoProblem
from outlast.inference.lasso.record import PenaltyPath
from outlast.inference.lasso.tuning import compute_last_left_out, tune_alpha
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Vector
from outlast.numerics.solvers import evaluate_state, minimize_newton
from outlast.numerics.solvers.threads import limit_blas_threads

DEFAULT_GRID = AlphaGrid()
FINAL_TOLERANCE = 1e-7
WARM_START_RATIO = 0.85  # between consecutive alphas on the path to a requested one


@dataclass(frozen=True)
class LassoFit:
    """A fit at one alpha. It has no standard errors, since the usual ones are invalid after selection.

    Attributes:
        coef: On the covariates' original scale.
        fitted: Each row's linear predictor.
        left_out: Each row's predictor from a fit without that row, or without its fold.
        path: The fits down to `alpha` and, if that was tuned, slightly beyond.
        note: A message for the user on the selection and the choice of `alpha`.
    """

    coef: Vector
    alpha: float
    fitted: Vector
    left_out: Vector
    path: PenaltyPath
    note: str


def compute_lasso_path(
    design: Design,
    l1_ratio: float = 1.0,
    grid: AlphaGrid = DEFAULT_GRID,
    unpenalised: Mask | None = None,
    tolerance: float = TOLERANCE,
) -> PenaltyPath:
    """Fit each alpha of `grid`, without tuning."""
    problem = _build_problem(design, l1_ratio, unpenalised)
    with _limit_threads(problem):
        start = find_start(problem)
        alphas = _list_alphas(problem, start, grid)
        points = list(iterate_path(problem, start, alphas, tolerance))
    return _build_path(problem, points, np.full(len(alphas), np.nan))


def fit_untuned_path(design: Design, l1_ratio: float, grid: AlphaGrid, unpenalised: Mask) -> LassoFit:
    """Return the first fit of the path over `grid`. Its `left_out` is only the fitted predictor."""
    path = compute_lasso_path(design, l1_ratio, grid, unpenalised)
    coef = np.zeros(design.width)
    coef[path.columns] = path.coefs[0]
    fitted = linalg.matvec(design.X, coef)
    return LassoFit(coef, float(path.alphas[0]), fitted, fitted, path, "The penalty was not tuned.")


def fit_lasso(
    design: Design,
    build_family: FamilyBuilder,
    l1_ratio: float = 1.0,
    alpha: float | None = None,
    unpenalised: Mask | None = None,
    random_state: RandomState = 0,
) -> LassoFit:
    """Fit at `alpha`, or tune it if it is None. `build_family` is called only for cross-validation."""
    problem = _build_problem(design, l1_ratio, unpenalised)
    folds = Folds(design, problem, build_family, random_state)
    with _limit_threads(problem):
        start = find_start(problem)
        if alpha is None:
            alphas = _list_alphas(problem, start, DEFAULT_GRID)
            points, gains, best, left_out, fold_count = tune_alpha(design, problem, start, alphas, folds)
            method = f"chosen by {f'{fold_count}-fold cross-validation' if fold_count else 'approximate leave-one-out'}"
        else:
            if not 0 < alpha < np.inf:
                raise InputError("alpha must be a positive number; for no penalty, use penalty=None.")
            step_count = np.log(max(start.point.alpha / alpha, 1.0)) / -np.log(WARM_START_RATIO)
            alphas = alpha / WARM_START_RATIO ** np.arange(min(int(step_count), DEFAULT_GRID.count), -1, -1)
            points = list(iterate_path(problem, start, alphas))
            gains = np.full(len(alphas), np.nan)
            best = len(alphas) - 1
            left_out = compute_last_left_out(design, problem, points, folds)
            method = "as given"
        points[best] = point = _refine_fit(problem, start, points[best])
    coef = np.zeros(design.width)
    coef[point.columns] = point.coef / problem.scale[point.columns]
    note = (
        f"The {'elastic net' if problem.l2 else 'lasso'} kept {problem.penalised[point.columns].sum():,} of "
        f"{format_count(problem.penalised.sum(), 'penalised covariate')}, with alpha {method}. There are "
        "no p-values or intervals: the usual ones are wrong for covariates that were selected on the same data."
    )
    if alpha is None and best == 0:
        note = "There is no detectable signal in the penalised covariates, so none was selected."
    fitted = problem.compute_predictor(point.columns, point.coef)
    left_out = left_out if len(point.columns) else fitted
    return LassoFit(coef, point.alpha, fitted, left_out, _build_path(problem, points, gains), note)


def _limit_threads(problem: LassoProblem) -> AbstractContextManager[object]:
    """Most products are matrix-vector, which benefit from threads only at ten times the usual width."""
    return limit_blas_threads(min(problem.X.shape) // 10)


def _build_problem(design: Design, l1_ratio: float, unpenalised: Mask | None) -> LassoProblem:
    if not (isinstance(l1_ratio, int | float | np.number) and 0 < l1_ratio <= 1):
        raise InputError(f"l1_ratio must be above 0 and at most 1, not {l1_ratio!r}; for 0, use penalty='ridge'.")
    penalised = np.ones(design.width, dtype=bool) if unpenalised is None else ~unpenalised
    if not penalised.any():
        raise InputError("Every covariate is unpenalised, so there is nothing to select; use penalty=None.")
    factor = design.width / int(penalised.sum())  # glmnet scales its penalty factors to sum to the width
    l1, l2 = factor * l1_ratio, factor * (1 - l1_ratio)
    scale = np.sqrt(design.variance)
    problem = LassoProblem(design.family, standardize_columns(design.X, scale), scale, penalised, l1, l2)
    if not penalised.all():
        _check_unpenalised(problem)
    return problem


def _check_unpenalised(problem: LassoProblem) -> None:
    columns = np.flatnonzero(~problem.penalised)
    objective = PenalisedLoss(problem.family, problem.copy_columns(columns))
    factor = (
        linalg.cholesky(objective.compute_hessian(problem.null_point)) if len(columns) < problem.row_count else None
    )
    start = evaluate_state(objective, np.zeros(len(columns)))
    if factor is None or minimize_newton(objective, start, factor).divergent_direction is not None:
        raise ConvergenceError(
            "The unpenalised covariates have no finite fit: they are collinear, or separate the outcomes. Leave fewer "
            "unpenalised, or merge their rare levels."
        )


def _list_alphas(problem: LassoProblem, start: PathStart, grid: AlphaGrid) -> Vector:
    """The default is glmnet's: from the alpha at which the first column enters to 1% of it, or 0.01% if N >= p."""
    if grid.values is not None:
        return np.unique(grid.values)[::-1]
    row_count, width = problem.X.shape
    return start.point.alpha * np.geomspace(1, grid.min_ratio or (0.01 if row_count < width else 1e-4), grid.count)


def _refine_fit(problem: LassoProblem, start: PathStart, point: PathPoint) -> PathPoint:
    """Solve the reported fit to a tighter tolerance than the path."""
    if point.alpha >= start.point.alpha:
        return point
    return next(iterate_path(problem, restart_from(problem, point), np.array([point.alpha]), FINAL_TOLERANCE))


def _build_path(problem: LassoProblem, points: Sequence[PathPoint], gains: Vector) -> PenaltyPath:
    columns = np.unique(np.concatenate([point.columns for point in points]))
    coefs = np.zeros((len(points), len(columns)))
    for row, point in zip(coefs, points, strict=True):
        row[np.searchsorted(columns, point.columns)] = point.coef
    return PenaltyPath(np.array([point.alpha for point in points]), columns, coefs / problem.scale[columns], gains)
