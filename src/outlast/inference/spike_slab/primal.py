"""The posterior in the space of the coefficients, for designs with more rows than columns.

The likelihood is replaced by its quadratic expansion, which is renewed when the posterior mean has moved away.
"""

import numpy as np

from outlast.families import LinearFamily, Point
from outlast.families.penalties import PenalisedLoss
from outlast.inference.design import Design, require_factor
from outlast.inference.leave_out import compute_leave_out_predictor
from outlast.inference.spike_slab.prior import FLAT_VARIANCE, Prior
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.implicit_matrix import multiply_lazily
from outlast.numerics.solvers import Minimum, evaluate_state, take_lbfgs_steps

MAX_EXPANSION_DISTANCE = 0.1  # the root mean square change in the linear predictor that calls for a new expansion
MAX_COLUMN_DISTANCE = 1.0  # the same for one column's largest contribution, which matters for a rare level
NOISE_TOLERANCE = 0.01  # of the relative change in a linear model's residual variance
MIN_DISPERSION = 1e-8  # of a standardised outcome; the sampler's updates would lose their precision
MIN_LIKELIHOOD_WEIGHT = 1e-8  # a column's information times its prior variance
MAX_EXPANSIONS = 8
MAX_NEWTON_STEPS = 20


class PrimalModel:
    """A `GaussianModel`, whose loss is the family's over `dispersion`. It is first expanded at `coef` and `point`."""

    _hessian: Matrix
    _shift: Vector

    def __init__(self, design: Design, unpenalised: Mask, dispersion: float, coef: Vector, point: Point) -> None:
        self.design, self.dispersion, self.unit = design, dispersion, 1.0
        self._penalised, self._unpenalised = np.flatnonzero(~unpenalised), np.flatnonzero(unpenalised)
        self._sd = np.sqrt(design.variance)
        self._expansion_count = 0
        self._expand(coef, point)

    def condition(self, variance: Vector, candidates: Index, is_exact: bool) -> None:
        self._variance = np.full(len(self._sd), FLAT_VARIANCE)
        self._variance[self._penalised] = variance
        precision = self._hessian.copy()
        precision.flat[:: len(precision) + 1] += 1 / self._variance
        factor = require_factor(linalg.cholesky(precision))
        self._mean = linalg.solve_cholesky(factor, self._shift)
        self._root = linalg.invert_factor(factor)  # the covariance is root' root, of which few columns are needed
        self._gram_cache: tuple[Index, Matrix] | None = None
        # The difference would be lost in rounding for a prior that leaves the likelihood no weight.
        diagonal, shrunk = self._hessian.diagonal(), 1 - linalg.sum_squares(self._root) / self._variance
        information = np.where(diagonal * self._variance < MIN_LIKELIHOOD_WEIGHT, diagonal, shrunk / self._variance)
        self.score, self.information = self._mean[self._penalised] / variance, information[self._penalised]

    def compute_gram(self, columns: Index, others: Index | slice) -> Matrix:
        gram = self._compute_gram_columns(self._penalised[columns])[self._penalised[others]]
        return (gram + gram.T) / 2 if others is columns else gram

    def add_effects(self, candidates: Index, mean: Vector, covariance: Matrix) -> float:
        columns = self._penalised[candidates]
        self._effects, self._effect_covariance = np.zeros(len(self._sd)), covariance
        self._effects[columns] = mean
        gram = self._compute_gram_columns(columns)
        self._response = -self._variance[:, None] * gram  # of every coefficient, to an effect
        self._response[columns, np.arange(len(columns))] += 1
        score = self._mean / self._variance - linalg.matvec(gram, mean)
        self._mean = self._effects + self._variance * score
        self.score = score[self._penalised]
        return 1.0

    def update_likelihood(self, prior: Prior) -> bool:
        if isinstance(self.design.family, LinearFamily):
            return self.design.robust or self._update_noise()
        move = self._mean - self._centre
        distance = np.sqrt(max(move @ linalg.matvec(self._hessian, move), 0.0) / self._total_curvature)
        column_distance = np.max(np.abs(move) / self._sd * self.design.max_deviation)
        is_near = distance < MAX_EXPANSION_DISTANCE and column_distance < MAX_COLUMN_DISTANCE
        if is_near or self._expansion_count >= MAX_EXPANSIONS:
            return True
        # Normal priors that give the present posterior mean let a line search guard the move.
        variance = self._variance + self._effects**2
        centre = self._mean - variance * (self._mean - self._effects) / self._variance
        ridge = self.dispersion * self.design.variance / variance
        objective = PenalisedLoss(self.design.family, self.design.X, ridge=ridge, ridge_centre=centre / self._sd)
        factor = require_factor(linalg.cholesky(self._unscale(self._hessian) + np.diag(ridge)))
        state = evaluate_state(objective, self._centre / self._sd)
        state = take_lbfgs_steps(objective, state, factor, MAX_NEWTON_STEPS, 1e-4 * self.dispersion)
        self._expand(state.coef, state.point)
        return False

    def estimate_unpenalised(self) -> tuple[Vector, Matrix]:
        return self._mean[self._unpenalised], self._compute_covariance()[np.ix_(self._unpenalised, self._unpenalised)]

    def compute_left_out_move(self, fitted: Vector) -> Vector:
        precision = linalg.invert_cholesky(require_factor(linalg.cholesky(self._compute_covariance())))
        design = self.design
        minimum = Minimum(
            self._mean / self._sd,
            design.family.evaluate(fitted),
            require_factor(linalg.cholesky(self._unscale(precision))),
        )
        objective = PenalisedLoss(design.family, design.X)
        return compute_leave_out_predictor(objective, minimum, design.groups, design.frequencies) - fitted

    def estimate_attenuation(self, left_out: Point) -> float:
        """The expansion is at a mode, which already has the scale of the population-averaged model."""
        return 1.0

    def compute_sandwich_ratios(self) -> Vector:
        design, point = self.design, self.design.family.evaluate(linalg.matvec(self.design.X, self._mean / self._sd))
        covariance = self._compute_covariance()
        scores = design.sum_scores(design.family.compute_score_residuals(design.X, point))
        response = linalg.matmul(covariance, self._hessian)
        fitted_share = min(float(np.trace(response)) / design.patient_count, 0.9)
        observed = linalg.sum_squares(multiply_lazily(scores, covariance / self._sd[:, None]))
        observed /= self.dispersion**2 * (1 - fitted_share)
        expected = np.einsum("ij,ij->i", response, covariance)
        # The rest of a cavity's variance comes from the other coefficients' priors.
        noise_share = np.minimum(expected / np.maximum(covariance.diagonal() * response.diagonal(), 1e-300), 1.0)
        return 1 + noise_share * (observed / expected - 1)

    def compute_score_terms(self, columns: Index) -> tuple[Matrix, Vector, Vector]:
        design = self.design
        point = design.family.evaluate(linalg.matvec(design.X, self._mean / self._sd))
        X = design.family.centre_columns(design.X[:, self._penalised[columns]], point.curvature)
        return X, -point.gradient, point.curvature

    def compute_expansion_errors(self, column: int, changes: Vector) -> Vector:
        design, index = self.design, self._penalised[column]
        eta, values = linalg.matvec(design.X, self._mean / self._sd), design.X[:, index] / self._sd[index]
        losses = np.array([design.family.evaluate(eta + change * values).loss for change in changes])
        gradient = self._hessian[index] @ self._mean - self._shift[index]
        return changes * (gradient + changes * self._hessian[index, index] / 2) - losses / self.dispersion

    def _update_noise(self) -> bool:
        """Set a linear model's dispersion from its residuals, and return whether that has settled."""
        design = self.design
        residual_df = design.row_count - 1 - np.sum(self._compute_covariance() * self._hessian)
        loss = design.family.evaluate(linalg.matvec(design.X, self._mean / self._sd)).loss
        ratio = max(2 * loss / max(residual_df, 1.0), MIN_DISPERSION) / self.dispersion
        if abs(np.log(ratio)) < NOISE_TOLERANCE:
            return True
        self.dispersion *= ratio
        self._hessian, self._shift = self._hessian / ratio, self._shift / ratio
        return False

    def _expand(self, coef: Vector, point: Point) -> None:
        design = self.design
        hessian = design.family.compute_information(design.X, point)
        self._hessian = hessian / (self.dispersion * np.outer(self._sd, self._sd))
        self._centre = coef * self._sd
        gradient = linalg.rmatvec(design.X, point.gradient) / (self.dispersion * self._sd)
        self._shift = linalg.matvec(self._hessian, self._centre) - gradient
        self._total_curvature = max(float(point.curvature.sum()), 1e-300) / self.dispersion
        self._expansion_count += 1

    def _compute_covariance(self) -> Matrix:
        """Return the posterior covariance, with the uncertainty of the slab effects."""
        response = np.ascontiguousarray(self._response)
        covariance = linalg.multiply_root(self._root)
        covariance += linalg.matmul(linalg.matmul(response, self._effect_covariance), response.T)
        return covariance

    def _compute_gram_columns(self, columns: Index) -> Matrix:
        """Return some columns of the information in the priors' means."""
        if self._gram_cache is None or not np.array_equal(self._gram_cache[0], columns):
            product = linalg.multiply_root(self._root, self._hessian[:, columns])
            self._gram_cache = columns, np.divide(product, self._variance[:, None], order="C")
        return self._gram_cache[1]

    def _unscale(self, precision: Matrix) -> Matrix:
        """Convert a standardised `precision` to a Hessian of the family's loss."""
        return self.dispersion * precision * np.outer(self._sd, self._sd)
