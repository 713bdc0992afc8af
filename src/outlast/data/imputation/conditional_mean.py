"""Impute missing design columns without the outcome, as prediction must: by their mean given the other columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import eigvalsh, inv, qr, svd

from outlast.data.ordering import compute_centred_row_order
from outlast.numerics import linalg
from outlast.numerics.arrays import CompressedMatrix, Index, Mask, Matrix, Vector
from outlast.numerics.sparse_matrix import SparseMatrix

_MIN_NOISE = 0.01  # keeps an exact relation between columns from making the system singular
_MAX_COMPONENTS = 20
_MAX_FULL_RANK_WIDTH = 2000
_OVERSAMPLING = 10
_POWER_ITERATIONS = 2


@dataclass(frozen=True)
class ConditionalMeanImputer:
    """A multivariate normal model of the centred design columns. It stores only averages over many rows.

    Attributes
    ----------
    covariance_or_factor
        The covariance matrix or, for a wide design, a factor F such that F F' is its leading part.
    variance
        The variance of each column.
    row_count
        The number of rows that these were estimated from.
    """

    covariance_or_factor: Matrix
    variance: Vector
    row_count: int

    @classmethod
    def fit(cls, centred: Matrix, missing_mask: Mask | None = None) -> Self:
        """Fit to a centred design that holds zeros where `missing_mask` is true."""
        row_count, width = centred.shape
        if width < min(row_count, _MAX_FULL_RANK_WIDTH):
            sample = centred[:: cls.get_row_stride(row_count, width)]
            if missing_mask is None:
                covariance = linalg.compute_gram(np.ascontiguousarray(sample)) / len(sample)
            else:
                covariance = _compute_pairwise_covariance(centred, 1.0 - missing_mask)
            return cls(covariance, covariance.diagonal(), len(sample))
        variance = np.einsum("ij,ij->j", centred, centred) / row_count
        scale = _compute_scale(variance)
        rank = min(_MAX_COMPONENTS, row_count // 10)
        if rank == 0:
            return cls(np.zeros((width, 0)), variance, row_count)
        factor = _compute_principal_axes(centred, scale, rank) * (scale[:, None] / np.sqrt(row_count))
        return cls(np.ascontiguousarray(factor), variance, row_count)

    @classmethod
    def fit_sparse(cls, centred: SparseMatrix, missing_mask: CompressedMatrix | None) -> Self:
        """Fit as `fit` does, except that the factors of a wide design cover only its dense columns."""
        row_count, width = centred.shape
        if width < min(row_count, _MAX_FULL_RANK_WIDTH):
            sample = centred[:: cls.get_row_stride(row_count, width)]
            if missing_mask is None:
                covariance = sample.compute_gram() / len(sample)
            else:
                negated_observed = SparseMatrix.from_entries(missing_mask, np.ones(width))
                covariance = _compute_pairwise_covariance(centred, negated_observed)
            return cls(covariance, covariance.diagonal(), len(sample))
        variance, columns = centred.sum_squares() / row_count, centred.entries.dense_columns
        factor = np.zeros((width, min(_MAX_COMPONENTS, row_count // 10, len(columns) // 2)))
        if factor.size:
            sample = centred[:: cls.get_row_stride(row_count, len(columns)), columns]
            scale = _compute_scale(variance[columns])
            factor[columns] = (
                _compute_principal_axes(sample, scale, factor.shape[1]) * scale[:, None] / len(sample) ** 0.5
            )
        return cls(factor, variance, row_count)

    @staticmethod
    def get_row_stride(row_count: int, width: int) -> int:
        """Return the step between the rows from which the covariance of a long design is estimated."""
        return max(1, row_count // max(20_000, 20 * width))

    @property
    def is_full_rank(self) -> bool:
        return self.covariance_or_factor.shape[1] == len(self.variance)

    def impute_in_place(self, centred: Matrix) -> None:
        """Replace each NaN in `centred` by its conditional mean."""
        missing_mask = np.isnan(centred, order="C")
        incomplete = np.flatnonzero(missing_mask.any(axis=1))
        if not len(incomplete):
            return
        scale = _compute_scale(self.variance)
        if self.is_full_rank:
            observed = np.where(missing_mask[incomplete], 0.0, centred[incomplete] / scale)
            precision = self._compute_precision(scale)
        else:
            loadings, _, gram = self._build_factor_model(scale)
            centred[missing_mask] = 0.0
            projections = linalg.matmul(centred, loadings / scale[:, None])[incomplete]
        for rows, missing in _group_by_pattern(missing_mask[incomplete]):
            if self.is_full_rank:
                means = -np.linalg.solve(precision[np.ix_(missing, missing)], precision[missing] @ observed[rows].T)
            else:
                missing_loadings = loadings[missing]
                observed_gram = gram - missing_loadings.T @ missing_loadings
                means = missing_loadings @ np.linalg.solve(observed_gram, projections[rows].T)
            centred[incomplete[rows, None], missing] = means.T * scale[missing]

    def compute_error_covariance(self, missing_mask: Mask, effects: Matrix) -> np.ndarray:
        """Return each row's covariance matrix of the imputation error in the linear predictors `design @ effects`."""
        covariances = np.zeros((len(missing_mask), effects.shape[1], effects.shape[1]))
        scale = _compute_scale(self.variance)
        precision = self._compute_precision(scale)
        for rows, missing in _group_by_pattern(missing_mask):
            scaled = effects[missing] * scale[missing, None]
            covariances[rows] = scaled.T @ np.linalg.solve(precision[np.ix_(missing, missing)], scaled)
        return covariances

    def sample_errors(self, missing_mask: Mask, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` tables of draws of each missing value less its conditional mean, with zero elsewhere."""
        errors, scale = np.zeros((count, *missing_mask.shape)), _compute_scale(self.variance)
        precision = self._compute_precision(scale)
        for rows, missing in _group_by_pattern(missing_mask):
            factor = np.linalg.inv(np.linalg.cholesky(precision[np.ix_(missing, missing)])) * scale[missing]
            errors[:, rows[:, None], missing] = rng.standard_normal((count, len(rows), len(missing))) @ factor
        return errors

    def compute_covariance(self) -> Matrix:
        """Return the shrunk covariance matrix from which values are imputed."""
        scale = _compute_scale(self.variance)
        return inv(self._compute_precision(scale)) * np.outer(scale, scale)

    def compute_factor_model(self) -> tuple[Matrix, Vector]:
        """Return F and d, where that covariance is F F' + diag(d). The imputer must not be of full rank."""
        scale = _compute_scale(self.variance)
        return self.covariance_or_factor, self._build_factor_model(scale)[1] * scale**2

    def _compute_precision(self, scale: Vector) -> Matrix:
        """Return the precision matrix of the standardized columns."""
        if self.is_full_rank:
            return compute_shrunk_precision(self.covariance_or_factor / np.outer(scale, scale), self.row_count)
        loadings, noise, gram = self._build_factor_model(scale)
        return (np.eye(len(scale)) - loadings @ np.linalg.solve(gram, loadings.T)) / noise

    def _build_factor_model(self, scale: Vector) -> tuple[Matrix, float, Matrix]:
        """Return the loadings L and noise variance s of the standardized columns, and L'L + sI."""
        loadings = self.covariance_or_factor / scale[:, None]
        noise = max(1 - float(np.sum(loadings**2)) / len(scale), _MIN_NOISE)
        return loadings, noise, loadings.T @ loadings + noise * np.eye(loadings.shape[1])


def compute_shrunk_precision(correlation: Matrix, row_count: int) -> Matrix:
    """Invert `correlation` after shrinking it by the fraction of its off-diagonal norm that is sampling noise."""
    width = len(correlation)
    squared_norm = float(np.sum(correlation**2) - np.sum(correlation.diagonal() ** 2))
    noise = float(np.clip(width * (width - 1) / row_count / max(squared_norm, 1e-12), _MIN_NOISE, 0.99))
    return inv((1 - noise) * correlation + noise * np.eye(width))


def _compute_principal_axes(centred: Matrix, scale: Vector, rank: int) -> Matrix:
    """Return the leading right singular vectors of `centred / scale`, times their singular values.

    This is the randomized SVD of Halko, Martinsson and Tropp (2011), with the scaling applied to the thin factors so
    that `centred` is not copied. The random start has a row for each row of `centred`, in canonical order, so the
    order of neither the rows nor the columns matters.
    """
    sketch = np.empty((len(centred), rank + _OVERSAMPLING))
    sketch[compute_centred_row_order(centred)] = np.random.RandomState(0).normal(size=sketch.shape)
    for _ in range(_POWER_ITERATIONS):
        sketch = linalg.matmul(centred, (linalg.matmul(sketch.T, centred) / scale**2).T)
    basis = qr((linalg.matmul(sketch.T, centred) / scale).T, mode="economic", check_finite=False)[0]
    left, singular_values, right = svd(linalg.matmul(centred, basis / scale[:, None]), full_matrices=False)
    signs = np.sign(left[np.abs(left).argmax(axis=0), np.arange(len(singular_values))])
    return linalg.matmul(basis, (right.T * singular_values * signs)[:, :rank])


def _compute_scale(variance: Vector) -> Vector:
    return np.sqrt(np.where(variance > 0, variance, 1.0))


def _group_by_pattern(missing_mask: Mask) -> Iterator[tuple[Index, Index]]:
    """Yield the row indices and the missing columns of each missingness pattern."""
    packed = np.ascontiguousarray(np.packbits(missing_mask, axis=1))
    pattern = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
    order = np.argsort(pattern, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(pattern[order])) + 1):
        yield rows, np.flatnonzero(missing_mask[rows[0]])


def _compute_pairwise_covariance(centred: Matrix | SparseMatrix, observed: Matrix | SparseMatrix) -> Matrix:
    """Return the pairwise-complete covariance, shrunk towards its diagonal until it is positive semi-definite."""
    covariance = linalg.compute_gram(centred) / np.maximum(linalg.compute_gram(observed), 1)
    scale = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    min_eigenvalue = eigvalsh(np.clip(covariance / np.maximum(scale, 1e-300), -1, 1))[0]
    ridge = 2 * max(-min_eigenvalue, 0.0)
    return (np.clip(covariance, -scale, scale) + ridge * np.diag(covariance.diagonal())) / (1 + ridge)
