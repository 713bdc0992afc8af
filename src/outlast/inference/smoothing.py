"""Choose the strength of each roughness penalty by restricted maximum likelihood (REML).

A penalty of strength s is a normal prior on a term's components. With the loss replaced by its quadratic approximation
at the current fit, and the other coefficients integrated out, the components are independent along the eigenvectors of
their covariance. Each has an information d and a score u, and minus twice the log marginal likelihood is

    sum of log(1 + d / s) - u^2 / (dispersion (d + s)).

Each term in turn gets the global minimum, and the model is refitted until none changes. Those are the fixed points of
the Fellner-Schall update, which takes more refits and can stop at a local minimum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from outlast.errors import ConvergenceError
from outlast.families.penalties import PenalisedLoss
from outlast.inference.roughness import Roughness
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.solvers import Minimum, evaluate_state, minimize_newton

type DispersionEstimator = Callable[[Minimum, Matrix], Vector]
"""From a fit and its penalty matrix to each term's ratio of the score's variance to the information."""

MAX_REFITS = 25
DF_TOLERANCE = 2e-3  # on the change in a term's effective degrees of freedom
FIXED_DF_TOLERANCE = 1e-7
INITIAL_STRENGTH = 0.01  # this and the range are relative to the information on the smoothest component
LOG_STRENGTHS = np.log(10) * np.linspace(-11, 4, 151)
GRID_REFINEMENTS = 5  # each by a factor of 50


@dataclass(frozen=True)
class Smoothing:
    """The chosen penalties.

    Attributes:
        penalty: The sum of each term's strength times `root.T @ root`.
        coef, factor: An approximation of the fit under `penalty`, and the Cholesky factor of its Hessian.
        removed_df: For each term, its number of columns less its effective degrees of freedom.
        selection_covariance: What the uncertainty of `strengths` adds, for a dispersion of 1 unless `is_robust`.
    """

    terms: Sequence[Roughness]
    strengths: Vector
    dispersions: Vector
    penalty: Matrix
    coef: Vector
    factor: Matrix
    removed_df: Vector
    selection_covariance: Matrix
    is_robust: bool

    def compute_bias_covariance(self, inverse_hessian: Matrix) -> Matrix:
        """Return the mean square, under the prior, of the bias that the penalty causes."""
        strengths = self.strengths * self.dispersions if self.is_robust else self.strengths
        return inverse_hessian @ sum_penalties(self.terms, strengths) @ inverse_hessian

    def compute_added_covariance(self, inverse_hessian: Matrix) -> Matrix:
        """Return what intervals need beyond the inverse Hessian, which includes the bias, or beyond a sandwich."""
        if self.is_robust:
            return self.selection_covariance + self.compute_bias_covariance(inverse_hessian)
        return self.selection_covariance

    def release_tested_components(self) -> Self:
        """Return the penalties of tests, which must not depend on how far the data let the tested components move."""
        terms = [term._replace(root=term.root[~term.is_tested]) for term in self.terms]
        penalty = sum_penalties(terms, self.strengths)
        return replace(self, terms=terms, penalty=penalty, selection_covariance=np.zeros(penalty.shape))


class _Components(NamedTuple):
    """One term's independent components. The coefficients' regression on them is `slopes`."""

    information: Vector
    scores: Vector
    slopes: Matrix
    dispersion: float

    @classmethod
    def from_fit(cls, term: Roughness, strength: float, coef: Vector, inverse: Matrix, dispersion: float) -> Self:
        cross = inverse @ term.root.T
        variances, axes = np.linalg.eigh(term.root @ cross)
        is_used = variances > 1e-14 * variances[-1]
        variances, axes = variances[is_used], axes[:, is_used]
        information = np.maximum(1 / variances - strength, 1e-12 * strength)
        return cls(information, (term.root @ coef) @ axes / variances, cross @ axes / variances, dispersion)

    @property
    def log_grid(self) -> Vector:
        return LOG_STRENGTHS + np.log(self.information.max())

    def compute_df(self, strengths: Vector | float) -> Vector:
        return np.sum(self.information / np.add.outer(strengths, self.information), axis=-1)

    def compute_deviances(self, strengths: Vector) -> Vector:
        precisions = strengths[:, None] + self.information
        return np.sum(np.log(precisions / strengths[:, None]) - self.scores**2 / (self.dispersion * precisions), axis=1)

    def choose_strength(self, fixed_df: float) -> float:
        grid = self.log_grid
        for _ in range(GRID_REFINEMENTS + 1):
            strengths = np.exp(grid)
            values = np.abs(self.compute_df(strengths) - fixed_df) if fixed_df else self.compute_deviances(strengths)
            best = int(values.argmin())
            grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 101)
        return float(strengths[best])

    def compute_selection_covariance(self, strength: float) -> Matrix:
        """Return the excess of the mean squared error over the covariance at `strength`, if that is not known.

        The mean is over the posterior of the strength, under a flat prior on the components' standard deviation. REML
        often chooses a straight line for a slight curve, and intervals that took this as certain would be too narrow.
        """
        strengths = np.exp(self.log_grid)
        weights = softmax(-(self.compute_deviances(strengths) + self.log_grid) / 2)
        changes = 1 / (strengths[:, None] + self.information) - 1 / (strength + self.information)
        moves = changes * self.scores
        excess, axes = np.linalg.eigh(moves.T * weights @ moves + np.diag(self.dispersion * weights @ changes))
        root = self.slopes @ axes * np.sqrt(np.maximum(excess, 0.0))
        return root @ root.T


def sum_penalties(terms: Sequence[Roughness], strengths: Vector) -> Matrix:
    root = np.vstack([np.sqrt(strength) * term.root for term, strength in zip(terms, strengths, strict=True)])
    return root.T @ root


def compute_initial_strengths(terms: Sequence[Roughness], information: Matrix) -> Vector:
    """Return strengths that leave each curve a few degrees of freedom, given the unpenalised `information`."""
    sizes = [np.sum(term.root @ information * term.root, axis=1) / np.sum(term.root**2, axis=1) ** 2 for term in terms]
    return INITIAL_STRENGTH * np.array([max(size.max(), 1e-200) for size in sizes])


def choose_smoothing(
    objective: PenalisedLoss,
    terms: Sequence[Roughness],
    null_information: Matrix,
    estimate_dispersions: DispersionEstimator,
    fallback_ridge: Vector,
    is_robust: bool,
) -> Smoothing:
    """Choose the penalties of `objective`. `fallback_ridge` is added during the search if a coefficient diverges."""
    strengths = compute_initial_strengths(terms, null_information)
    penalty = sum_penalties(terms, strengths)
    coef, factor = np.zeros(len(penalty)), _factorise(null_information + penalty)
    tolerances = np.array([FIXED_DF_TOLERANCE if term.fixed_df else DF_TOLERANCE for term in terms])
    for _ in range(MAX_REFITS):
        penalised = replace(objective, quadratic=penalty)
        minimum = minimize_newton(penalised, evaluate_state(penalised, coef), factor)
        if minimum.divergent_direction is not None and objective.ridge is None:
            stabilised, information = (
                replace(objective, ridge=fallback_ridge),
                null_information + np.diag(fallback_ridge),
            )
            return choose_smoothing(stabilised, terms, information, estimate_dispersions, fallback_ridge, is_robust)
        coef, factor = minimum.coef, minimum.cholesky_factor
        dispersions = estimate_dispersions(minimum, penalty)
        information = objective.compute_hessian(minimum.point)
        score = (information + penalty) @ coef
        changes, components = np.zeros(len(terms)), []
        for index, term in enumerate(terms):
            inverse, previous = linalg.invert_cholesky(factor), strengths[index]
            components.append(_Components.from_fit(term, previous, coef, inverse, dispersions[index]))
            strengths[index] = components[-1].choose_strength(term.fixed_df)
            changes[index] = components[-1].compute_df(strengths[index]) - components[-1].compute_df(previous)
            penalty = sum_penalties(terms, strengths)
            factor = _factorise(information + penalty)
            coef = linalg.solve_cholesky(factor, score)
        if (np.abs(changes) < tolerances).all():
            break
    removed_df, covariance = np.zeros(len(terms)), np.zeros(penalty.shape)
    for index, (term, fitted, strength) in enumerate(zip(terms, components, strengths, strict=True)):
        removed_df[index] = len(fitted.scores) - fitted.compute_df(strength)
        if not term.fixed_df:
            covariance += fitted.compute_selection_covariance(strength) / (1.0 if is_robust else fitted.dispersion)
    return Smoothing(terms, strengths, dispersions, penalty, coef, factor, removed_df, covariance, is_robust)


def _factorise(hessian: Matrix) -> Matrix:
    if (factor := linalg.cholesky(hessian)) is None:
        raise ConvergenceError(
            "The smoothness of a spline cannot be estimated, since its columns are nearly collinear in these rows. Use "
            "fewer knots, or ns()."
        )
    return factor
