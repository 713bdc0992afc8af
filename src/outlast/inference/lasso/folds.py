"""Cross-validate a path. A fold's loss is that of all rows less that of its training rows, so risk sets stay whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outlast import progress
from outlast.data.ordering import compute_row_order
from outlast.data.splitting import assign_folds
from outlast.errors import InputError
from outlast.families import Family
from outlast.inference.config import RandomState
from outlast.inference.design import Design
from outlast.inference.lasso.path_solver import PathPoint, find_start, iterate_path, restart_from
from outlast.inference.lasso.problem import LassoProblem
from outlast.numerics.arrays import Index, Vector

type FamilyBuilder = Callable[[Index], Family]  # takes sorted row indices
type Score = tuple[float, Vector]  # the left-out loss and predictor

FOLD_COUNT = 10
RESTART_TOLERANCE = 3e-4  # the last step gains under 0.2 in log-likelihood, far below the noise of a score


@dataclass(frozen=True)
class Folds:
    """The folds of `problem`, which are assigned on first use."""

    design: Design
    problem: LassoProblem
    build_family: FamilyBuilder
    random_state: RandomState

    @property
    def count(self) -> int:
        return int(self._codes.max()) + 1

    def iterate_scores(self, alphas: Vector) -> Iterator[Score]:
        """Lazily yield the score at each of the decreasing `alphas`. Every fold's solver stays in memory."""
        paths = [self._iterate_fold(fold, alphas, None) for fold in range(self.count)]
        return map(self._join_folds, zip(*paths, strict=True))

    def score_points(self, points: Sequence[PathPoint]) -> list[Score]:
        """Return the scores at consecutive `points` of the path. One fold at a time starts from the first of them."""
        alphas = np.array([point.alpha for point in points])
        folds = progress.track_items(range(self.count), "Cross-validating the penalty")
        paths = [list(self._iterate_fold(fold, alphas, points[0])) for fold in folds]
        return list(map(self._join_folds, zip(*paths, strict=True)))

    @cached_property
    def _codes(self) -> Index:
        """Each row's fold. Groups stay whole, and are stratified by their null residuals."""
        residuals = self.problem.null_point.gradient
        order = compute_row_order(self.design.X, residuals)
        return assign_folds(residuals, order, self.design.groups, FOLD_COUNT, np.random.default_rng(self.random_state))

    @cached_property
    def _rows_by_fold(self) -> Index:
        return self._codes.argsort(kind="stable")

    def _iterate_fold(self, fold: int, alphas: Vector, first: PathPoint | None) -> Iterator[Score]:
        """Yield the loss and the predictor of the rows of `fold`."""
        problem, rows, held_out = self.problem, np.flatnonzero(self._codes != fold), np.flatnonzero(self._codes == fold)
        training = problem.select_rows(rows, self.build_family(rows))
        with np.errstate(invalid="ignore"):
            if not training.family.effective_size > 0:
                raise InputError(
                    "A penalised fit is scored on left-out patients, but one patient or cluster has every event, or "
                    "every row of the rarer class. More are needed."
                )
        if first is None:
            path = iterate_path(training, find_start(training), alphas)
        else:
            path = iterate_path(training, restart_from(training, first), alphas, RESTART_TOLERANCE)
        for _, columns, coef in path:
            eta = problem.compute_predictor(columns, coef)
            yield problem.family.evaluate(eta).loss - training.family.evaluate(eta[rows]).loss, eta[held_out]

    def _join_folds(self, scores: Iterable[Score]) -> Score:
        losses, predictors = zip(*scores, strict=True)
        left_out = np.empty(len(self._codes))
        left_out[self._rows_by_fold] = np.concatenate(predictors)
        return sum(losses), left_out
