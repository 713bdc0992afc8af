"""Ordinal regression. The intercepts are the thresholds of P(class <= c) = F(threshold[c] - predictor)."""

from dataclasses import dataclass

import numpy as np

from outlast.families.intercept import InterceptFamily, InterceptPoint
from outlast.families.links import (
    LINKS,
    compute_class_terms,
    compute_quantiles,
    compute_threshold_hessian,
    compute_threshold_step,
    pad_thresholds,
)
from outlast.numerics.arrays import Index, Matrix, RowSelection, Vector, compiled

_MAX_NEWTON_STEPS = 100
_LINK_VARIANCE = 2.5  # approximately, for each of the links
_DOMINANT_VARIANCE_RATIO = 10.0  # of the predictor to the link, from which the predictor alone determines the class


@dataclass(slots=True)
class OrdinalPoint(InterceptPoint):
    """`terms` has the weighted class terms (see `links`), as terms by rows. `hessian` is in the thresholds."""

    terms: Matrix
    hessian: Matrix


class OrdinalFamily(InterceptFamily):
    """`y` holds class codes from 0, and each class must occur."""

    intercept_sign = -1.0

    def __init__(
        self, y: Index, weight: Vector | None = None, offset: Vector | None = None, link: str = "loglog"
    ) -> None:
        super().__init__(np.asarray(y, dtype=np.intp), weight, offset)
        self.link = link
        self.class_proportions = np.bincount(self.y, self.weight) / self.weight.sum()
        self._null_thresholds = compute_quantiles(link, np.cumsum(self.class_proportions)[:-1])

    @property
    def informative_rows(self) -> RowSelection:
        return self.y != self.class_proportions.argmax()

    def evaluate(self, eta: Vector) -> OrdinalPoint:
        predictor = self.add_offset(eta)
        start = self._initialize_thresholds(predictor)
        thresholds, terms, class_sums = _fit_thresholds(LINKS.index(self.link), self.y, predictor, self.weight, start)
        hessian = compute_threshold_hessian(class_sums)
        curvature = np.maximum(terms[3] + terms[4] + 2 * terms[5], 0.0)
        return OrdinalPoint(eta, float(terms[0].sum()), -terms[1] - terms[2], curvature, thresholds, terms, hessian)

    def compute_row_losses(self, point: InterceptPoint, rows: RowSelection, eta: Vector) -> Vector:
        link = LINKS.index(self.link)
        predictor = self.add_offset(eta, rows)
        return _compute_row_terms(link, point.intercepts, self.y[rows], predictor, self.weight[rows])[0][0]

    def compute_cross_derivatives(self, point: InterceptPoint) -> Matrix:
        assert isinstance(point, OrdinalPoint)
        return self._assign_to_thresholds(-point.terms[3] - point.terms[5], -point.terms[4] - point.terms[5])

    def compute_intercept_scores(self, point: InterceptPoint) -> Matrix:
        assert isinstance(point, OrdinalPoint)
        return self._assign_to_thresholds(-point.terms[1], -point.terms[2])

    def compute_intercept_covariance(self, point: InterceptPoint) -> Matrix:
        assert isinstance(point, OrdinalPoint)
        return np.linalg.inv(point.hessian)

    def _initialize_thresholds(self, predictor: Vector) -> Vector:
        """Return the null thresholds rescaled to `predictor` or, if its variance dominates, its quantiles."""
        variance_ratio = predictor.var() / _LINK_VARIANCE
        if variance_ratio < _DOMINANT_VARIANCE_RATIO:
            return predictor.mean() + self._null_thresholds * np.sqrt(1 + variance_ratio)
        order = predictor.argsort()
        cdf = (np.cumsum(self.weight[order]) - self.weight[order] / 2) / self.weight.sum()
        return np.interp(np.cumsum(self.class_proportions)[:-1], cdf, predictor[order]) + 0.1 * self._null_thresholds

    def _assign_to_thresholds(self, at_lower: Vector, at_upper: Vector) -> Matrix:
        """Return a rows by thresholds matrix with each row's values at the two thresholds of its class."""
        rows = np.arange(len(self.y))
        table = np.zeros((len(rows), len(self.class_proportions) + 1))
        table[rows, self.y], table[rows, self.y + 1] = at_lower, at_upper
        return np.ascontiguousarray(table[:, 1:-1])


@compiled
def _compute_row_terms(
    link: int, thresholds: Vector, y: Index, predictor: Vector, weight: Vector
) -> tuple[Matrix, Matrix]:
    """Return each row's weighted class terms, and their sums within each class."""
    edges = pad_thresholds(thresholds)
    terms, class_sums = np.empty((6, len(y))), np.zeros((6, len(thresholds) + 1))
    for i in range(len(y)):
        row_terms = compute_class_terms(link, edges[y[i]] - predictor[i], edges[y[i] + 1] - predictor[i])
        for m in range(6):
            terms[m, i] = weight[i] * row_terms[m]
            class_sums[m, y[i]] += terms[m, i]
    return terms, class_sums


@compiled
def _fit_thresholds(
    link: int, y: Index, predictor: Vector, weight: Vector, thresholds: Vector
) -> tuple[Vector, Matrix, Matrix]:
    """Return the thresholds that minimise the loss, with the row terms and class sums there, by Newton's method.

    The line search shortens a step until the thresholds stay ordered and the loss does not rise. It doubles a long
    step while the loss falls.
    """
    terms, class_sums = _compute_row_terms(link, thresholds, y, predictor, weight)
    for _ in range(_MAX_NEWTON_STEPS):
        start, start_loss = thresholds, class_sums[0].sum()
        step = compute_threshold_step(class_sums)
        step_norm = np.abs(step).max()
        length = min(5 / step_norm, 1.0)
        has_moved = False
        while 1e-11 < length * step_norm < 1e4:
            trial = start + length * step
            is_accepted = False
            if (trial[1:] > trial[:-1]).all():
                trial_terms, trial_sums = _compute_row_terms(link, trial, y, predictor, weight)
                is_accepted = trial_sums[0].sum() < class_sums[0].sum() * (1.0 if has_moved else 1 + 1e-13)
            if is_accepted:
                thresholds, terms, class_sums = trial, trial_terms, trial_sums
                has_moved = True
            if has_moved and not (is_accepted and length >= 1 and step_norm > 0.7):
                break
            length *= 2.0 if has_moved else 0.25
        if not has_moved or start_loss - class_sums[0].sum() < 1e-14 * (1 + start_loss):
            break
    return thresholds, terms, class_sums
