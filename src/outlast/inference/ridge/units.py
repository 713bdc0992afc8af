"""The statistics of a ridge fit that depend on how its rows were sampled.

`ModelBasedUnits` is for independent patients, of whom a row can count several. `SandwichUnits` is for sampling weights,
robust errors and groups of dependent rows. There, a unit is a group or else a row, and sums over rows become sums over
units. Z denotes the standardised, penalised columns.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag, eigvalsh
from scipy.special import ndtr, stdtr
lazy from scipy.optimize import brentq

from outlast.families import Point
from outlast.inference.leave_out import RowDerivatives, compute_left_out, iterate_group_rows
from outlast.inference.ridge.fitting import Ridge, RidgeFit
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.sparse_matrix import SparseMatrix
from outlast.replica.spectrum import Spectrum, estimate_population_spectrum

MIN_UNITS = 20  # the effective number below which a sandwich is too noisy for a test
MAX_SPECTRUM_DF = 1_000_000  # frequency weights can sum to more than an array holds
MAX_SPECTRUM_DRAWS = 8
MAX_TEST_UNITS = 500  # more units are merged, to bound the cost of an eigendecomposition


@dataclass
class ModelBasedUnits:
    """The rows of `ridge` as independent patients. `strata` has a code for each row."""

    ridge: Ridge
    strata: Index

    def __post_init__(self) -> None:
        self.design = self.ridge.design
        self.counts = np.ones(len(self.strata)) if self.design.frequencies is None else self.design.frequencies
        self.weights = self.design.family.weight / self.design.weight_unit
        self.row_df = round(self.design.row_count) - int(self.strata.max()) - 1

    @property
    def df(self) -> int:
        """The number of units, less the means that centring subtracts."""
        return self.row_df

    @cached_property
    def spectrum(self) -> Spectrum:
        df = min(self.df, MAX_SPECTRUM_DF)
        return estimate_population_spectrum(self.ridge.eigenvalues * (df / self.df), df, self.ridge.penalised_count)

    def sum_squared_scores(self, gradient: Vector) -> float:
        """Return the variance of the score of a standardised covariate."""
        return float(gradient @ (gradient / self.counts))

    def compute_curvature(self, point: Point) -> Vector:
        """Return each row's sum, over its patients, of the diagonal of the profile Hessian."""
        return point.curvature - (point.curvature - self.design.family.compute_hessian_diagonal(point)) / self.counts

    def compute_curvature_modes(self, point: Point) -> tuple[Vector, Vector]:
        """Return the curvatures of the units' independent directions, and the multiplicity of each."""
        return self.compute_curvature(point) / self.counts, self.counts

    def compute_penalised_left_out(self, fit: RidgeFit) -> Vector:
        """Return the penalised columns' part of the predictor that each row has when its unit is left out.

        Under a strong penalty that part is tiny, so the moves of the unpenalised coefficients are removed exactly.
        """
        ridge, family, point = self.ridge, self.design.family, fit.minimum.point
        if not ridge.unpenalised.any():
            return fit.left_out
        curvature = family.compute_hessian_diagonal(point)
        X = family.centre_columns(ridge.reduced.X, curvature)
        complement = np.maximum(1 - family.compute_centring_weights(curvature) / self.counts, 1e-3)
        responses = linalg.matmul(X, ridge.compute_unpenalised_inverse(fit).T)
        leverage = np.sum(X[:, ridge.penalty_factors == 0] * responses, axis=1)
        gradient = (point.gradient + (fit.left_out - fit.fitted) * curvature / complement) / (complement * self.counts)
        return fit.left_out - self.design.X[:, ridge.unpenalised] @ fit.coef[ridge.unpenalised] - leverage * gradient

    def compute_projection(self) -> Matrix:
        """Return the map from a column to its weighted least-squares slopes on the unpenalised columns."""
        root = np.sqrt(self.weights)
        return np.linalg.pinv(self.design.X[:, self.ridge.unpenalised] * root[:, None]) * root

    def compute_test_df(self, indices: Index) -> Vector:
        """Return the degrees of freedom of the t test of each column in `indices`."""
        return np.full(len(indices), float(self.df - self.ridge.unpenalised.sum()))

    def compute_joint_p(self, residual: Vector) -> float:
        """Test whether Z predicts the weighted `residual` r, by the statistic |Z' r|^2 / |r|^2."""
        scores = self.ridge.standardize_columns(linalg.rmatvec(self.ridge.reduced.X, residual))
        statistic = float(scores @ scores) / max(self.sum_squared_scores(residual), 1e-300)
        eigenvalues = np.sort(self.ridge.eigenvalues)[::-1][: self.df]
        return compute_quadratic_form_p(eigenvalues, self.df - len(eigenvalues), statistic)

    def compute_confounding_p(self, risk: Vector) -> Vector:
        """Test each unpenalised column, adjusted for the others, against Z and against `risk`. Return the smaller p."""
        projection = self.compute_projection()  # its rows are the weighted residuals of each column, rescaled
        slopes = projection @ risk
        variances = self._estimate_slope_variances(projection, risk - self.design.X[:, self.ridge.unpenalised] @ slopes)
        df = np.maximum(self.compute_test_df(np.flatnonzero(self.ridge.unpenalised)), 1)
        slope_p = 2 * stdtr(df, -np.abs(slopes) / np.sqrt(np.maximum(variances, 1e-300)))
        return np.minimum([self.compute_joint_p(residual) for residual in projection], slope_p)

    def _estimate_slope_variances(self, projection: Matrix, residual: Vector) -> Vector:
        return projection**2 @ (1 / self.counts) * (self.counts @ residual**2) / max(self.df - len(projection), 1)


@dataclass
class SandwichUnits(ModelBasedUnits):
    """Weighted or dependent rows. `ranks` orders them by their values, so that no result depends on the input order."""

    ranks: Index

    @cached_property
    def codes(self) -> Index:
        """The unit of each row, numbered in the order of `ranks`."""
        groups = self.ranks if self.design.groups is None else self.design.groups
        first_ranks = np.full(groups.max() + 1, self.ranks.max())
        np.minimum.at(first_ranks, groups, self.ranks)
        return np.unique(first_ranks[groups], return_inverse=True)[1]

    @cached_property
    def unit_counts(self) -> Vector:
        return np.bincount(self.codes, self.counts) / np.bincount(self.codes)

    @cached_property
    def effective_count(self) -> float:
        """Kish's effective number of units."""
        totals = np.bincount(self.codes, self.weights)
        return float(totals.sum() ** 2 / np.sum(totals**2 / self.unit_counts))

    @property
    def df(self) -> int:
        return min(round(self.effective_count) - 1, self.row_df)

    @cached_property
    def Z(self) -> Matrix:
        return self.ridge.standardize_columns(self.ridge.reduced.X)

    @cached_property
    def spectrum(self) -> Spectrum:
        """The Marchenko-Pastur law needs independent rows, so eigenvalues are averaged over draws of a row per unit."""
        rng, sizes = np.random.default_rng(0), np.bincount(self.codes)
        order, starts = np.lexsort((self.ranks, self.codes)), np.cumsum(sizes) - sizes
        offsets, counts = rng.integers(sizes), self.unit_counts
        draws = []
        for draw in range(min(int(sizes.max()), MAX_SPECTRUM_DRAWS)):
            Z = self.Z[order[starts + (offsets + draw) % sizes]]
            Z = linalg.scale_rows(Z - linalg.rmatvec(Z, counts) / counts.sum(), np.sqrt(counts))
            draws.append(eigvalsh(linalg.compute_gram(Z if len(Z) > Z.shape[1] else np.asarray(Z).T.copy())))
        df = min(round(counts.sum()) - 1, MAX_SPECTRUM_DF)
        return estimate_population_spectrum(np.mean(draws, 0) * df / (counts.sum() - 1), df, self.ridge.penalised_count)

    def sum_squared_scores(self, gradient: Vector) -> float:
        if self.design.groups is None:
            return super().sum_squared_scores(gradient)
        scores = self.design.sum_scores(linalg.scale_rows(self.Z, gradient))
        return float(linalg.sum_squares(scores).sum()) / self._total_variance

    def compute_curvature_modes(self, point: Point) -> tuple[Vector, Vector]:
        """The modes of a group are the eigenvalues of C^1/2 R C^1/2, for its rows' curvatures C and correlations R."""
        curvature, counts = super().compute_curvature_modes(point)
        if self.design.groups is None:
            return curvature, counts
        modes, multiplicities = [], []
        for rows in iterate_group_rows(self.codes, self.Z.shape[1]):
            size, blocks = rows.shape[1], np.asarray(self.Z[rows.ravel()]).reshape(*rows.shape, -1)
            blocks *= np.sqrt(curvature[rows] / self._total_variance)[:, :, None]
            values = np.linalg.eigvalsh(blocks @ blocks.mT if size < blocks.shape[2] else blocks.mT @ blocks)
            modes.append(np.maximum(values, 0).ravel())
            multiplicities.append(counts[rows[:, 0]].repeat(values.shape[1]))
        return np.concatenate(modes), np.concatenate(multiplicities)

    def compute_penalised_left_out(self, fit: RidgeFit) -> Vector:
        """For groups, the intercept enters the Newton step as one more unpenalised column."""
        if self.design.groups is None:
            return super().compute_penalised_left_out(fit)
        ridge, family, point = self.ridge, self.design.family, fit.minimum.point
        X = family.centre_columns(ridge.reduced.X, point.curvature)
        intercept = np.maximum(np.bincount(self.strata, point.curvature), 1e-300)[self.strata, None] ** -0.5
        columns = np.hstack([X[:, ridge.penalty_factors == 0], intercept])
        responses = np.hstack([X @ ridge.compute_unpenalised_inverse(fit).T, intercept])
        rows = RowDerivatives(
            np.zeros(len(X)), point.gradient / self.counts, point.curvature / self.counts, self.counts
        )
        factor = np.asfortranarray(block_diag(fit.minimum.cholesky_factor, 1.0))
        extended = X.append_columns(intercept) if isinstance(X, SparseMatrix) else np.hstack([X, intercept])
        move = compute_left_out(extended, factor, rows, self.codes, None)
        steps = sum_by_group(responses, self.codes, len(self.unit_counts), rows.gradient + rows.curvature * move)
        penalised_part = fit.fitted - self.design.X[:, ridge.unpenalised] @ fit.coef[ridge.unpenalised]
        return penalised_part + move - np.sum(columns * steps[self.codes], axis=1)

    def compute_sandwich(self, influence: Matrix) -> Matrix:
        """Return the covariance of the column sums of `influence`, with a small-sample factor."""
        return linalg.compute_gram(self.design.sum_scores(influence)) * self.small_sample_factor

    @property
    def small_sample_factor(self) -> float:
        return (self.df + 1) / max(self.df - int(self.ridge.unpenalised.sum()), 1)

    def compute_test_df(self, indices: Index) -> Vector:
        """A sandwich has no more degrees of freedom than the effective number of units in which the column varies."""
        squares = (self.design.X[:, indices] * (self.weights / self.counts)[:, None]) ** 2
        totals = sum_by_group(squares, self.codes, len(self.unit_counts))
        effective_counts = (self.unit_counts @ totals) ** 2 / (self.unit_counts @ totals**2)
        return np.maximum(np.minimum(super().compute_test_df(indices), effective_counts), 1)

    def compute_joint_p(self, residual: Vector) -> float:
        """Sum the inner products of the scores of distinct units, and compare that with random changes of their signs.

        Centring Z gives those products a positive mean, which is estimated within each stratum and subtracted.
        """
        codes, count = self.codes % MAX_TEST_UNITS, min(len(self.unit_counts), MAX_TEST_UNITS)
        scores = np.asarray(sum_by_group(self.Z, codes, count, residual))
        products = scores @ scores.T
        shares = self.design.family.compute_centring_weights(self.weights)
        for stratum in np.unique(self.strata):
            rows = self.strata == stratum
            means = np.asarray(sum_by_group(self.Z[rows], codes[rows], count, shares[rows]))
            totals = sum_by_group(residual[rows], codes[rows], count)
            unbiased = means / np.maximum(1 - sum_by_group(shares[rows], codes[rows], count), 0.5)[:, None]
            bias = np.outer(np.sum(scores * unbiased, axis=1) - np.sum(means * unbiased) / 2 * totals, totals)
            products += bias + bias.T
        np.fill_diagonal(products, 0.0)
        statistic = float(products.sum()) / (count * (count + 2)) ** 0.5  # matches the variance under a unit vector
        return compute_quadratic_form_p(eigvalsh(products), 0, statistic)

    @cached_property
    def _total_variance(self) -> float:
        return float(linalg.sum_squares(self.Z, self.weights).sum() / self.weights.sum())

    def _estimate_slope_variances(self, projection: Matrix, residual: Vector) -> Vector:
        return self.compute_sandwich((projection * residual).T).diagonal()


def compute_quadratic_form_p(eigenvalues: Vector, zero_count: int, statistic: float) -> float:
    """Return P(u' K u > `statistic`) for a random unit vector u, where K has `eigenvalues` and `zero_count` zeros.

    That is the probability that a weighted sum of chi-square variables is positive, by a saddlepoint approximation.
    """
    values = np.append(eigenvalues, [0.0] if zero_count else [])
    counts = np.append(np.ones(len(eigenvalues)), [zero_count] if zero_count else [])
    weights = (values - statistic) / max(values.max(), 1e-300)
    if weights.max() <= 1e-12 or weights.min() >= -1e-12:
        return float(weights.min() >= -1e-12)
    bounds = (0.5 - 1e-12) / np.array([weights.min(), weights.max()])
    saddlepoint = brentq(lambda t: counts @ (weights / (1 - 2 * t * weights)), *bounds)
    root = np.sign(saddlepoint) * np.sqrt(max(counts @ np.log1p(-2 * saddlepoint * weights), 0.0))
    if abs(root) < 1e-4:
        return 0.5
    score = saddlepoint * np.sqrt(2 * counts @ (weights / (1 - 2 * saddlepoint * weights)) ** 2)
    return float(ndtr(-root - np.log(score / root) / root))
