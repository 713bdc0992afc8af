"""Ridge regression for any family, tuned by approximate leave-one-out.

The penalty is (alpha / 2) |coef|^2 per unit of weight, on standardised covariates, as in glmnet. With more covariates
than rows, the fit uses their principal components, so no p x p matrix is formed. Z denotes the standardised, penalised
columns.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy.linalg import eigh, eigvalsh

from outlast.errors import ConvergenceError
from outlast.families import Point
from outlast.families.penalties import PenalisedLoss
from outlast.inference.design import Design, require_factor
from outlast.inference.leave_out import RowDerivatives, compute_leave_out_predictor, compute_left_out
from outlast.inference.mle import build_null_state
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.numerics.solvers import Minimum, evaluate_state, minimize_newton, take_lbfgs_steps
from outlast.numerics.sparse_matrix import SparseMatrix
from outlast.replica.order_parameters import solve_tau

GRID_RATIO = 2.5  # between adjacent penalties
MAX_GRID_STEPS = 10  # in either direction from the initial penalty
MAX_DF_PER_EVENT = 1.0
MIN_CURVATURE_SHARE = 0.5  # of the null model's; below it a few rows hold the fit, and the mean leverage flatters it
BLOCK_WIDTH = 2048  # columns standardised at a time, to avoid a copy of X


@dataclass(frozen=True)
class RidgeFit:
    """A fit with the penalty (strength / 2) |standardised coef|^2 on the summed loss.

    `minimum` is in the coordinates of `Ridge.reduced`.
    """

    coef: Vector
    alpha: float
    strength: float
    left_out: Vector
    minimum: Minimum

    @property
    def fitted(self) -> Vector:
        return self.minimum.point.eta


class Ridge:
    """A design prepared for ridge fits, in which the mask `unpenalised` exempts columns from the penalty.

    Attributes:
        reduced: The design that is solved: `design`, or the principal components of Z and then the unpenalised columns.
        penalty_factors: The multiplier of the strength for each column of `reduced`.
    """

    def __init__(self, design: Design, unpenalised: Mask | None = None) -> None:
        self.design = self.reduced = design
        self.unpenalised = np.zeros(design.width, dtype=bool) if unpenalised is None else unpenalised
        self.penalty_factors = design.variance * ~self.unpenalised
        self.penalised_count = int(np.count_nonzero(~self.unpenalised))
        # glmnet scales its penalty factors to sum to the number of columns.
        self.strength_per_alpha = float(design.family.weight.sum()) * design.width / self.penalised_count
        self._inverse_variance = ~self.unpenalised / design.variance
        if self.penalised_count >= len(design.X):
            values, vectors = eigh(self._compute_kernel(), driver="evd", lower=True, check_finite=False)
            is_positive = values > 1e-10 * values[-1]
            self._kernel_eigenvalues = values = values[is_positive]
            X = np.column_stack([vectors[:, is_positive] * np.sqrt(values), design.X[:, self.unpenalised]])
            self.reduced = replace(design, X=np.ascontiguousarray(X))
            self.penalty_factors = np.r_[np.ones(len(values)), np.zeros(design.width - self.penalised_count)]

    @cached_property
    def eigenvalues(self) -> Vector:
        """The eigenvalues of Z'Z, with rows repeated by their frequency weights. Zeros may be omitted."""
        if self.reduced is not self.design and self.design.frequencies is None:
            return self._kernel_eigenvalues
        return self._compute_penalised_eigenvalues(linalg.compute_gram(self.reduced.X, self.design.frequencies))

    def standardize_columns(self, X: Matrix) -> Matrix:
        """Return the penalised columns of `X`, which has those of `reduced`, on the scale of Z."""
        is_penalised = self.penalty_factors > 0
        if isinstance(X, SparseMatrix):
            return X.take(np.flatnonzero(is_penalised), 1).scale_columns(self.penalty_factors[is_penalised] ** -0.5)
        return X.compress(is_penalised, axis=-1) / np.sqrt(self.penalty_factors[is_penalised])

    def fit(self, alpha: float | None = None) -> RidgeFit:
        """Fit at `alpha`, or tune it if it is None."""
        design = self.reduced
        if alpha is None:
            strength, start = self._tune_strength()
        else:
            strength, start = alpha * self.strength_per_alpha, np.zeros(design.width)
        objective = PenalisedLoss(design.family, design.X, ridge=strength * self.penalty_factors)
        minimum = minimize_newton(objective, evaluate_state(objective, start), self._factorize_null_hessian(strength))
        alpha = strength / self.strength_per_alpha
        if minimum.divergent_direction is not None:
            remedy = "an unpenalised covariate may separate the outcomes" if self.unpenalised.any() else "raise alpha"
            raise ConvergenceError(f"The ridge fit with alpha={alpha:.3g} does not converge; {remedy}.")
        left_out = compute_leave_out_predictor(objective, minimum, design.groups, design.frequencies)
        return RidgeFit(self._expand_coef(minimum.coef), alpha, strength, left_out, minimum)

    def compute_unpenalised_inverse(self, fit: RidgeFit) -> Matrix:
        """Return the rows of the inverse Hessian that belong to the unpenalised columns."""
        width = self.reduced.width
        units = 1.0 * (np.flatnonzero(self.penalty_factors == 0)[:, None] == np.arange(width))
        return np.reshape([linalg.solve_cholesky(fit.minimum.cholesky_factor, unit) for unit in units], (-1, width))

    def _compute_kernel(self) -> Matrix:
        """Return the lower triangle of Z Z'."""
        X, scale = self.design.X, np.sqrt(self._inverse_variance)
        kernel = np.zeros((len(X), len(X)), order="F")
        for start in range(0, X.shape[1], BLOCK_WIDTH):
            linalg.add_row_gram(X[:, start : start + BLOCK_WIDTH] * scale[start : start + BLOCK_WIDTH], kernel)
        return kernel

    def _expand_coef(self, coef: Vector) -> Vector:
        """Convert coefficients of `reduced` to those of `design`."""
        if self.reduced is self.design:
            return coef
        penalised, unpenalised = np.split(coef, [len(self._kernel_eigenvalues)])
        dual = linalg.matvec(self.reduced.X, np.r_[penalised / self._kernel_eigenvalues, np.zeros_like(unpenalised)])
        expanded = linalg.rmatvec(self.design.X, dual) * self._inverse_variance
        expanded[self.unpenalised] = unpenalised
        return expanded

    def _compute_penalised_eigenvalues(self, gram: Matrix) -> Vector:
        return np.maximum(eigvalsh(self.standardize_columns(self.standardize_columns(gram).T), check_finite=False), 0)

    def _tune_strength(self) -> tuple[float, Vector]:
        """Return the strength that minimises the left-out loss, and coefficients near its fit.

        With more independent rows than columns, the search gives every row the mean leverage, which costs O(N). It ends
        with a parabolic interpolation.
        """
        design, family = self.reduced, self.design.family
        eigenvalues = self._compute_penalised_eigenvalues(design.null.information)
        initial_strength = max(float(eigenvalues.mean()), 1e-12)
        row_share = 1.0 if design.frequencies is None else 1 / design.frequencies
        coefs: dict[int, Vector] = {}

        @cache
        def compute_loss(step: int) -> float:
            strength = initial_strength * GRID_RATIO**step
            objective = PenalisedLoss(family, design.X, ridge=strength * self.penalty_factors)
            nearest = min(coefs, key=lambda other: abs(other - step), default=None)
            state = build_null_state(design) if nearest is None else evaluate_state(objective, coefs[nearest])
            state = take_lbfgs_steps(objective, state, self._factorize_null_hessian(strength), 50, 1e-3)
            coefs[step] = state.coef
            is_separating = state.point.curvature.sum() < MIN_CURVATURE_SHARE * design.null_point.curvature.sum()
            if self.reduced is not self.design or design.groups is not None or is_separating:
                return family.evaluate(self._compute_left_out(state.point, strength)).loss
            tau = self._solve_tau(eigenvalues, strength, row_share * state.point.curvature)
            return family.evaluate(state.point.eta + tau * row_share * state.point.gradient).loss

        # One Newton step cannot undo a fit that separates the events, which would then seem to predict them.
        steps = np.arange(-MAX_GRID_STEPS, MAX_GRID_STEPS)
        df = np.sum(eigenvalues / (eigenvalues + initial_strength * GRID_RATIO ** steps[:, None]), axis=1)
        min_step = int(steps[np.count_nonzero(df[:-1] > MAX_DF_PER_EVENT * design.event_count)])
        best = max(min_step, 0)
        direction = 1 if compute_loss(best) > compute_loss(best + 1) else -1
        while min_step <= best + direction <= MAX_GRID_STEPS and compute_loss(best + direction) < compute_loss(best):
            best += direction
        shift = 0.0
        if min_step < best < MAX_GRID_STEPS:
            left, middle, right = map(compute_loss, (best - 1, best, best + 1))
            shift = (left - right) / max(2 * (left - 2 * middle + right), 1e-12)
        return initial_strength * GRID_RATIO ** (best + shift), coefs[best]

    def _compute_left_out(self, point: Point, strength: float) -> Vector:
        """Return the left-out predictor from each unit's own leverage, with the loss's Hessian taken as diagonal.

        A wide fit is mostly each row's response to its own outcome, so a small error in removing that would dominate.
        """
        design = self.reduced
        centred = design.family.centre_columns(design.X, point.curvature)
        hessian = linalg.compute_gram(centred, point.curvature) + np.diag(strength * self.penalty_factors)
        shares = design.family.compute_centring_weights(point.curvature)
        rows = RowDerivatives(point.eta, point.gradient, point.curvature, shares)
        return compute_left_out(
            centred, require_factor(linalg.cholesky(hessian)), rows, design.groups, design.frequencies
        )

    def _solve_tau(self, eigenvalues: Vector, strength: float, curvature: Vector) -> float:
        """Return a row's leverage over its curvature, in a fit without it. `eigenvalues` are the null information's.

        The degrees of freedom and the curvatures must refer to the same information, or a wide fit appears to predict
        its own rows. So both are those of the null model, rescaled to carry as much information as `curvature` does.
        """
        design = self.reduced
        counts = np.ones(len(curvature)) if design.frequencies is None else design.frequencies
        null_curvature = design.null_point.curvature / counts
        scale, tau = 1.0, 0.0
        for _ in range(3):
            fitted, null = (counts @ (values / (1 + tau * values)) for values in (curvature, scale * null_curvature))
            scale *= float(fitted / null)
            df = float(np.sum(eigenvalues / (eigenvalues + strength / scale))) + (design.width - len(eigenvalues))
            leverage = min(df, design.row_count - 1) / design.row_count
            tau = solve_tau(scale * null_curvature, leverage, design.frequencies)
        return tau

    def _factorize_null_hessian(self, strength: float) -> Matrix:
        factor = linalg.cholesky(self.reduced.null.information + np.diag(strength * self.penalty_factors))
        if factor is None:
            raise ConvergenceError("The ridge penalty is too weak for these covariates; raise alpha.")
        return factor
