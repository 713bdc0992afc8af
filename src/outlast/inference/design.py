"""A complete, centred design matrix paired with a family, and the checks that decide which columns can be fitted."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outlast.errors import ConvergenceError
from outlast.families import Family, LinearFamily, Point
from outlast.families.penalties import PenalisedLoss
from outlast.inference.roughness import Roughness
from outlast.inference.smoothing import Smoothing, choose_smoothing, compute_initial_strengths, sum_penalties
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.solvers import Minimum

COLLINEARITY_MESSAGE = "The covariates are too nearly collinear to fit; remove some, or use penalty='ridge'."


def require_factor(cholesky_factor: Matrix | None) -> Matrix:
    """Return `cholesky_factor`, or raise ConvergenceError if the factorisation failed."""
    if cholesky_factor is None:
        raise ConvergenceError(COLLINEARITY_MESSAGE)
    return cholesky_factor


class NullModel(NamedTuple):
    """The loss where every coefficient is zero, with its derivatives.

    `factor` is the Cholesky factor of `information`, plus a moderate penalty on any smooth terms. It is None if that is
    singular.
    """

    loss: float
    gradient: Vector
    information: Matrix
    factor: Matrix | None
    curvature: float


@dataclass
class Design:
    """The input of every solver.

    Attributes:
        X: Centred by the family; for Cox, within each stratum. It can be a `SparseMatrix`.
        variance: Each column's variance in the whole table, the scale for rounding error.
        max_deviation: Each column's largest distance from its mean.
        groups: Rows that are not independent share a code; None if all are independent.
        robust: Whether covariances are sandwich estimates over the groups.
        patient_count: The N of zeta = p / N.
        row_count: The number of rows, each counted as often as its frequency weight.
        frequencies: The weights, if they are frequency weights.
        max_event_count: The number of patients with an event, where several rows repeat one patient's event.
        roughness: The penalties of any smooth terms. They are part of every objective that is built here.
    """

    family: Family
    X: Matrix
    variance: Vector
    max_deviation: Vector
    groups: Index | None
    robust: bool
    patient_count: float
    row_count: float
    frequencies: Vector | None = None
    max_event_count: float = np.inf
    roughness: tuple[Roughness, ...] = ()

    @property
    def width(self) -> int:
        return self.X.shape[1]

    @property
    def effective_width(self) -> float:
        """The number of columns, with each smooth term counted by its effective degrees of freedom."""
        return self.width if self.smoothing is None else self.width - float(self.smoothing.removed_df.sum())

    @property
    def zeta(self) -> float:
        return self.effective_width / self.patient_count

    @property
    def max_predictor_penalty(self) -> float:
        """The full strength of the penalty on the predictor: up to zeta / 2, spread over the rows.

        With few covariates per event, separation comes from a strong signal, whose size a heavy penalty would hide.
        """
        return min(max(self.covariates_per_event**2 / 2, 0.1), 1.0) * self.effective_width / (2 * self.row_count)

    @property
    def covariates_per_event(self) -> float:
        """The order of magnitude of the relative bias of maximum likelihood."""
        return self.effective_width / min(self.event_count, self.max_event_count)

    @cached_property
    def event_count(self) -> float:
        """The total frequency weight of the events, or else their effective number."""
        if self.frequencies is None:
            return self.family.effective_size
        return float(self.frequencies[self.family.informative_rows].sum())

    @property
    def weight_unit(self) -> float:
        """The weight that stands for one patient: sampling weights may come on any scale."""
        return float(self.family.weight.sum()) / self.row_count

    @cached_property
    def event_weight(self) -> float:
        """The weight that stands for one event. In a case-cohort study it is far below `weight_unit`."""
        return 1.0 if self.frequencies is not None else float(self.family.weight[self.family.informative_rows].mean())

    @cached_property
    def score_weight(self) -> float:
        """The variance of the score over the information, as far as sampling weights cause them to differ."""
        if self.frequencies is not None:
            return 1.0
        squares = self.null_point.gradient**2
        return float(squares.sum() / max(np.sum(squares / self.family.weight), 1e-300))

    @cached_property
    def is_active(self) -> Mask | None:
        """The rows on which the loss depends, or None if it depends on all. The others are in no risk set."""
        is_active = self.null_point.curvature > 0
        return None if is_active.all() else is_active

    @cached_property
    def null_point(self) -> Point:
        return self.family.evaluate(np.zeros(len(self.X)))

    @cached_property
    def null(self) -> NullModel:
        """Holds a p x p matrix, so it is not for a design with more columns than rows."""
        point = self.null_point
        gradient = linalg.rmatvec(self.X, point.gradient)
        information = self.family.compute_information(self.X, point)
        factor = linalg.cholesky(self._add_initial_penalty(information))
        return NullModel(point.loss, gradient, information, factor, float(point.curvature.sum()))

    @cached_property
    def smoothing(self) -> Smoothing | None:
        """The penalties that the data choose for the smooth terms, if there are any."""
        if not self.roughness:
            return None
        objective, ridge = PenalisedLoss(self.family, self.X), self.event_weight * self.variance
        return choose_smoothing(
            objective, self.roughness, self.null.information, self._estimate_term_dispersions, ridge, self.robust
        )

    def build_objective(self, X: Matrix | None = None, predictor_penalty: Vector | None = None) -> PenalisedLoss:
        """Return the loss with any smoothing penalties. `X` is this design under another centring."""
        quadratic = None if self.smoothing is None else self.smoothing.penalty
        return PenalisedLoss(self.family, self.X if X is None else X, predictor_penalty, quadratic=quadratic)

    def _add_initial_penalty(self, information: Matrix) -> Matrix:
        if not self.roughness:
            return information
        return information + sum_penalties(self.roughness, compute_initial_strengths(self.roughness, information))

    def _estimate_term_dispersions(self, minimum: Minimum, penalty: Matrix) -> Vector:
        """Return the variance of each smooth term's score over its information, at a fit under `penalty`."""
        if not (self.robust or isinstance(self.family, LinearFamily)):
            return np.ones(len(self.roughness))
        inverse = linalg.invert_cholesky(minimum.cholesky_factor)
        if not self.robust:
            residual_df = max(self.row_count - self.width + np.sum(inverse * penalty) - 1, 1.0)
            return np.full(len(self.roughness), max(2 * minimum.point.loss / residual_df, 1e-24))
        scores = self.sum_scores(self.family.compute_score_residuals(self.X, minimum.point))
        variance, information = linalg.compute_gram(scores), self.family.compute_information(self.X, minimum.point)
        directions = [term.root @ inverse for term in self.roughness]
        return np.maximum([np.sum(d @ variance * d) / np.sum(d @ information * d) for d in directions], 1e-24)

    def estimate_dispersion(self, left_out: Vector) -> float:
        """Return the divisor that puts the loss on the scale of a log-likelihood, given a `left_out` predictor."""
        if not (self.robust or isinstance(self.family, LinearFamily)):
            return self.score_weight
        point = self.family.evaluate(left_out)
        if not self.robust:
            return max(2 * point.loss / self.row_count, 1e-8)
        scores = self.sum_scores(self.family.compute_score_residuals(self.X, point))
        centred = self.family.centre_columns(self.X, point.curvature)
        expected = linalg.sum_squares(centred, point.curvature)
        return max(float(np.mean(linalg.sum_squares(scores) / np.maximum(expected, 1e-300))), 1e-8)

    def sum_scores(self, scores: Matrix) -> Matrix:
        """Return rows whose Gram matrix is the middle of the sandwich, from each row's weighted `scores`."""
        if self.frequencies is not None:  # the patients of one row are independent
            scores = linalg.scale_rows(scores, self.frequencies**-0.5)
        return scores if self.groups is None else sum_by_group(scores, self.groups, self.groups.max() + 1)

    def find_estimable_columns(self) -> Mask:
        """Mark the columns that are linearly independent of the earlier ones, under the null information."""
        scale = self.variance * self.null.curvature
        return linalg.find_independent_columns(
            self._add_initial_penalty(self.null.information), scale, self.null.factor
        )

    def find_varying_columns(self) -> Mask:
        """Mark the columns that vary within some stratum, which is all that a penalised fit requires."""
        return linalg.sum_squares(self.X) > 1e-10 * len(self.X) * self.variance
