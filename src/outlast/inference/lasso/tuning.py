"""Choose alpha by the left-out log-likelihood.

While the selected columns do not change, one Newton step approximates each row's leave-one-out predictor. That needs
every row to have little influence, which fails for grouped rows, small studies, rare covariates, and fits with nearly
as many columns as rows. Those are cross-validated. A large study has a cheaper approximation, which is evaluated at
few alphas. If many rare codes are selected, only the alphas around its best are cross-validated.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import gaussian_filter1d

from outlast import progress
from outlast.families.penalties import PenalisedLoss
from outlast.inference.design import Design
from outlast.inference.lasso.columns import SparseColumns
from outlast.inference.lasso.coordinate_left_out import CoordinateLeftOut
from outlast.inference.lasso.folds import Folds, Score
from outlast.inference.lasso.path_solver import PathPoint, PathStart, iterate_path
from outlast.inference.lasso.problem import LassoProblem
from outlast.inference.leave_out import compute_leave_out_predictor
from outlast.numerics import linalg
from outlast.numerics.arrays import Vector
from outlast.numerics.solvers import Minimum

MIN_EFFECTIVE_ROWS = 80  # that contribute to a column's variance: a third of all rows for a normal column
MAX_LEVERAGE = 0.9
MAX_COLUMNS_PER_ROW = 0.6
MIN_ALPHAS_PAST_BEST = 10  # before the search can stop
STOPPING_MARGIN = 4.0  # in left-out log-likelihood
MIN_GAIN = 3.0  # to select any column; pure noise exceeds it in slightly under 10% of studies
SMOOTHING_WIDTH = 2.0  # in alphas; the one-step score jumps by about 1 whenever a column enters
MAX_LEFT_OUT_CELLS = 50_000_000  # of sparse columns that are made dense for the one-step approximation
MIN_LARGE_ROWS = 10_000
MAX_MEAN_CENTRE_SHARE = 0.02  # a row's share in the mean of its stratum; the strata then have about 50 rows or more
MAX_COLUMNS_PER_EVENT = 0.3
MAX_RARE_CODES_PER_GAIN = 0.02  # a selected code changes the left-out log-likelihood by about 1
WINDOW_SIZE = 6  # alphas that are cross-validated together
SEARCH_STRIDE = 4  # in alphas, between the scores of a large study; a power of two


class TuningResult(NamedTuple):
    """The fits that the search visited, their left-out gains, and the index and left-out predictor of the best."""

    points: list[PathPoint]
    gains: Vector
    best_index: int
    left_out: Vector
    fold_count: int  # 0 for approximate leave-one-out


def tune_alpha(design: Design, problem: LassoProblem, start: PathStart, alphas: Vector, folds: Folds) -> TuningResult:
    """Search `alphas` by approximate leave-one-out or, where that is unreliable, by cross-validation."""
    loss_unit = design.score_weight * problem.predictor_scale**2
    if _is_large_study(design):
        path, approximation = iterate_path(problem, start, alphas), CoordinateLeftOut(problem, design.max_deviation)
        result = _search_by_bisection(problem, approximation, path, loss_unit)
        best, gain = result.points[result.best_index], result.gains[result.best_index]
        if _has_few_columns(problem, best) and approximation.count_rare_codes(best) <= MAX_RARE_CODES_PER_GAIN * gain:
            return result
        return _refine_by_cross_validation(result, path, folds) if result.best_index else result
    if design.groups is None:
        scored = ((point, approximate_left_out(problem, point)) for point in iterate_path(problem, start, alphas))
        if (one_step := _find_best_alpha(scored, loss_unit, SMOOTHING_WIDTH, 0)) is not None:
            return one_step
    scores = progress.track_items(folds.iterate_scores(alphas), "Cross-validating the penalty")
    pairs = zip(iterate_path(problem, start, alphas), scores, strict=True)
    cross_validated = _find_best_alpha(pairs, loss_unit, 0.0, folds.count)
    assert cross_validated is not None
    return cross_validated


def compute_last_left_out(design: Design, problem: LassoProblem, points: list[PathPoint], folds: Folds) -> Vector:
    """Return the left-out predictor at the last of `points`."""
    if _is_large_study(design):
        if _has_few_columns(problem, points[-1]):
            return CoordinateLeftOut(problem, design.max_deviation).compute_predictor(points[-1])
        return folds.score_points(points[-1:])[0][1]
    score = approximate_left_out(problem, points[-1]) if design.groups is None else None
    if score is None:
        alphas = np.array([point.alpha for point in points])
        *_, score = folds.iterate_scores(alphas)
    return score[1]


def approximate_left_out(problem: LassoProblem, path_point: PathPoint) -> Score | None:
    """Return the one-step approximation, or None where it is unreliable."""
    alpha, columns, coef = path_point
    if not len(columns):
        return problem.null_point.loss, problem.null_point.eta
    if len(columns) > MAX_COLUMNS_PER_ROW * problem.row_count:
        return None
    if isinstance(problem.X, SparseColumns) and len(columns) * problem.row_count > MAX_LEFT_OUT_CELLS:
        return None
    ridge = alpha * problem.l2 * problem.total_weight * problem.penalised[columns]
    objective = PenalisedLoss(problem.family, problem.copy_columns(columns), ridge=ridge)
    squares = objective.X**2
    effective_rows = squares.sum(axis=0) ** 2 / np.einsum("ij,ij->j", squares, squares)
    if min(effective_rows.min(), problem.family.effective_size) < MIN_EFFECTIVE_ROWS:
        return None
    point = problem.family.evaluate(linalg.matvec(objective.X, coef))
    factor = linalg.cholesky(objective.compute_hessian(point))
    if factor is None:
        return None
    left_out = compute_leave_out_predictor(objective, Minimum(coef, point, factor), None)
    # A row of leverage h moves by (gradient / curvature) h / (1 - h).
    moves = np.abs(left_out - point.eta) * objective.compute_row_curvature(point)
    if (moves > np.abs(point.gradient) * MAX_LEVERAGE / (1 - MAX_LEVERAGE) + 1e-12 * moves.max()).any():
        return None
    return problem.family.evaluate(left_out).loss, left_out


def _is_large_study(design: Design) -> bool:
    """Return whether `CoordinateLeftOut` applies: there are many independent rows, in strata that are not small."""
    family = design.family
    if design.groups is not None or len(design.X) < MIN_LARGE_ROWS or family.effective_size < MIN_EFFECTIVE_ROWS:
        return False
    curvature = design.null_point.curvature
    return linalg.dot(family.compute_centring_weights(curvature), curvature) < MAX_MEAN_CENTRE_SHARE * curvature.sum()


def _has_few_columns(problem: LassoProblem, point: PathPoint) -> bool:
    return len(point.columns) <= MAX_COLUMNS_PER_EVENT * problem.family.effective_size


def _search_by_bisection(
    problem: LassoProblem, approximation: CoordinateLeftOut, path: Iterator[PathPoint], loss_unit: float
) -> TuningResult:
    """Score every `SEARCH_STRIDE`-th point until the loss is clearly past its minimum, then those next to the best."""
    points = [next(path)]
    first_left_out = best_left_out = approximation.compute_predictor(points[0])
    losses = {0: problem.family.evaluate(first_left_out).loss / loss_unit}
    best = 0

    def score_point(index: int) -> None:
        nonlocal best, best_left_out
        left_out = approximation.compute_predictor(points[index])
        losses[index] = problem.family.evaluate(left_out).loss / loss_unit
        if losses[index] < losses[best]:
            best, best_left_out = index, left_out

    for index, point in enumerate(path, 1):
        points.append(point)
        if index % SEARCH_STRIDE == 0:
            score_point(index)
            if index - best > SEARCH_STRIDE and losses[index] > losses[best] + STOPPING_MARGIN:
                break
    distance = SEARCH_STRIDE
    while distance := distance // 2:
        for index in (best - distance, best + distance):
            if 0 < index < len(points):
                score_point(index)
    gains = np.array([losses[0] - losses.get(index, np.nan) for index in range(len(points))])
    if not gains[best] > MIN_GAIN:
        best, best_left_out = 0, first_left_out
    return TuningResult(points, gains, best, best_left_out, 0)


def _refine_by_cross_validation(result: TuningResult, path: Iterator[PathPoint], folds: Folds) -> TuningResult:
    """Cross-validate the alphas around the best of `result`, and more while the minimum is at either end of those.

    `path` continues `result.points`. The gains remain those of `result`.
    """
    points, scores = list(result.points), dict[int, Score]()
    first = result.best_index - WINDOW_SIZE // 2
    while True:
        points += islice(path, max(first + WINDOW_SIZE - len(points), 0))
        indices = range(max(first, 0), min(first + WINDOW_SIZE, len(points)))
        if indices:
            scores.update(zip(indices, folds.score_points([points[index] for index in indices]), strict=True))
        best = min(scores, key=lambda index: scores[index][0])
        if not indices or min(scores) < best < max(scores):
            break
        first = best - WINDOW_SIZE if best == min(scores) else best + 1
    gains = np.append(result.gains, np.full(len(points) - len(result.gains), np.nan))
    return TuningResult(points, gains, best, scores[best][1], folds.count)


def _find_best_alpha(
    scored: Iterator[tuple[PathPoint, Score | None]], loss_unit: float, smoothing: float, fold_count: int
) -> TuningResult | None:
    """Stop once the loss is clearly past its minimum. Return None if a score is unavailable before that."""
    points: list[PathPoint] = []
    losses, left_out = [], []
    best = 0
    is_past_minimum = False
    for point, score in scored:
        if score is None:
            if len(points) - best <= (MIN_ALPHAS_PAST_BEST // 2 if is_past_minimum else MIN_ALPHAS_PAST_BEST):
                return None
            break
        points.append(point)
        losses.append(score[0] / loss_unit)
        left_out.append(score[1])
        smoothed = gaussian_filter1d(losses, smoothing, mode="nearest") if smoothing else np.array(losses)
        best = int(smoothed.argmin())
        is_past_minimum = smoothed[-1] > smoothed[best] + STOPPING_MARGIN
        if is_past_minimum and len(points) - best > MIN_ALPHAS_PAST_BEST:
            break
    best = best if losses[0] - losses[best] > MIN_GAIN else 0
    return TuningResult(points, losses[0] - np.array(losses), best, left_out[best], fold_count)
