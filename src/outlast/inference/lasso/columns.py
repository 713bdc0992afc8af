"""The standardised columns of a dense or a sparse design. The lasso reads the design only through these classes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from scipy import sparse

from outlast.numerics import linalg
from outlast.numerics.arrays import CompressedMatrix, Index, Matrix, Vector, compiled
from outlast.numerics.blocked_columns import BlockedColumns
from outlast.numerics.sparse_matrix import SparseMatrix

BLOCK_WIDTH = 2048  # columns whose running sums stay in cache


@dataclass(frozen=True)
class DenseColumns:
    """X[rows] * factors, without a copy of X."""

    X: Matrix
    factors: Vector
    rows: Index

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.factors)

    @property
    def entry_counts(self) -> Index:
        return np.full(len(self.factors), len(self.rows))

    def select_rows(self, rows: Index) -> Self:
        return replace(self, rows=self.rows[rows])

    def select_columns(self, columns: Index) -> Matrix:
        return _gather_scaled_columns(self.X, self.rows, columns, self.factors[columns])

    def multiply_columns(self, columns: Index, coef: Vector) -> Vector:
        """Return the product of `columns` with `coef`."""
        if 8 * len(columns) < len(self.factors):  # a cache line holds 8 values
            return linalg.matvec(self.select_columns(columns), coef)
        return linalg.matvec(self.X, _expand(coef, columns, len(self.factors)) * self.factors)[self.rows]

    def multiply_rows(self, weights: Matrix) -> Matrix:
        """Return the product of each row of `weights` with the matrix."""
        return _multiply_rows(weights, self.X, self.rows) * self.factors

    def compute_moments(self, weights: Vector) -> tuple[Vector, Vector]:
        """Return each column's weighted mean, and its weighted sum of squares about that mean."""
        return _centre_power_sums(_compute_power_sums(self.X, self.rows, weights), weights, self.factors)

    def compute_distances(self, means: Vector, precisions: Vector) -> Vector:
        """Return each row's sum of precisions * (x - means)^2."""
        return _compute_distances(self.X, self.rows, means / self.factors, precisions * self.factors**2)

    def extract_entries(self, columns: Index) -> CompressedMatrix:
        """Return `columns` as a CSC array, on the origin of `compute_moments`."""
        return sparse.csc_array(self.select_columns(columns))


@dataclass(frozen=True)
class SparseColumns:
    """X[rows][:, columns] * factors, as a view with the methods of `DenseColumns`. None stands for all rows.

    Moments and entries are those of `X.stored`, so they are not centred within strata. `centre` is the vector that X
    subtracts from every row, if there is one.
    """

    X: SparseMatrix
    blocked: BlockedColumns
    centre: Vector | None
    columns: Index
    factors: Vector
    rows: Index | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.X if self.rows is None else self.rows), len(self.columns)

    @property
    def entry_counts(self) -> Index:
        return self.blocked.counts[self.columns]

    @property
    def entry_sizes(self) -> Vector:
        return self.blocked.entry_sizes[self.columns] * self.factors

    def select_rows(self, rows: Index) -> Self:
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def select_columns(self, columns: Index) -> Self:
        return replace(self, columns=self.columns[columns], factors=self.factors[columns])

    def matvec(self, coef: Vector) -> Vector:
        X, coef = self.X, coef * self.factors
        product = self.blocked.matvec(self.columns, coef)
        if self.centre is None:
            product -= X.loadings @ (X.offsets @ _expand(coef, self.columns, X.shape[1]))
        else:
            product -= linalg.dot(self.centre[self.columns], coef)
        return self._restrict_rows(product)

    def rmatvec(self, values: Vector) -> Vector:
        X, values = self.X, self._expand_rows(values)
        centring = X.offsets.T @ (X.loadings.T @ values) if self.centre is None else self.centre * values.sum()
        return (self.blocked.rmatvec(self.columns, values) - centring[self.columns]) * self.factors

    def multiply_columns(self, columns: Index, coef: Vector) -> Vector:
        return self.select_columns(columns).matvec(coef)

    def multiply_rows(self, weights: Matrix) -> Matrix:
        return np.array([self.rmatvec(row) for row in weights])

    def compute_moments(self, weights: Vector) -> tuple[Vector, Vector]:
        sums = self.blocked.compute_power_sums(self.columns, self._expand_rows(weights), 2)
        return _centre_power_sums(sums, weights, self.factors)

    def compute_distances(self, means: Vector, precisions: Vector) -> Vector:
        distances = self.blocked.matvec(self.columns, precisions * self.factors**2, is_squared=True)
        distances -= self.blocked.matvec(self.columns, 2 * precisions * means * self.factors)
        return self._restrict_rows(np.maximum(distances + linalg.dot(precisions, means**2), 0.0))

    def extract_entries(self, columns: Index) -> CompressedMatrix:
        return self.select_columns(columns).copy_matrix().stored

    def copy_matrix(self) -> SparseMatrix:
        matrix = self.X.take(self.columns, axis=1).scale_columns(self.factors)
        return matrix if self.rows is None else matrix[self.rows]

    def _restrict_rows(self, values: Vector) -> Vector:
        return values if self.rows is None else values[self.rows]

    def _expand_rows(self, values: Vector) -> Vector:
        return values if self.rows is None else _expand(values, self.rows, len(self.X))


def standardize_columns(X: Matrix | SparseMatrix, scale: Vector) -> DenseColumns | SparseColumns:
    """Return X / scale."""
    if isinstance(X, SparseMatrix):
        centre = X.offsets[0] if X.has_one_centre else None
        return SparseColumns(X, BlockedColumns(X.stored), centre, np.arange(len(scale)), 1 / scale)
    return DenseColumns(X, 1 / scale, np.arange(len(X)))


def _expand(values: Vector, indices: Index, size: int) -> Vector:
    expanded = np.zeros(size)
    expanded[indices] = values
    return expanded


def _centre_power_sums(sums: Matrix, weights: Vector, factors: Vector) -> tuple[Vector, Vector]:
    means = sums[0] / max(weights.sum(), 1e-300)
    return means * factors, np.maximum(sums[1] - means * sums[0], 0.0) * factors**2


@compiled
def _compute_power_sums(X: Matrix, rows: Index, weights: Vector) -> Matrix:
    sums = np.zeros((2, X.shape[1]))
    totals, squares = sums[0], sums[1]
    for i in range(len(rows)):
        row, weight = X[rows[i]], weights[i]
        for j in range(len(row)):
            totals[j] += weight * row[j]
            squares[j] += weight * row[j] * row[j]
    return sums


@compiled
def _compute_distances(X: Matrix, rows: Index, means: Vector, precisions: Vector) -> Vector:
    distances = np.empty(len(rows))
    for i in range(len(rows)):
        row, total = X[rows[i]], 0.0
        for j in range(len(row)):
            total += precisions[j] * (row[j] - means[j]) ** 2
        distances[i] = total
    return distances


@compiled
def _multiply_rows(gradients: Matrix, X: Matrix, rows: Index) -> Matrix:
    """Return gradients @ X[rows] in one pass over X. For so few gradients, BLAS spends most of its time repacking X."""
    slopes = np.zeros((len(gradients), X.shape[1]))
    unrolled_count = len(rows) // 4 * 4
    for start in range(0, X.shape[1], BLOCK_WIDTH):
        for i in range(0, unrolled_count, 4):
            a, b, c, d = X[rows[i], start:], X[rows[i + 1], start:], X[rows[i + 2], start:], X[rows[i + 3], start:]
            for k in range(len(gradients)):
                total = slopes[k, start : start + BLOCK_WIDTH]
                ga, gb, gc, gd = gradients[k, i : i + 4]
                for j in range(len(total)):
                    total[j] += ga * a[j] + gb * b[j] + gc * c[j] + gd * d[j]
    for i in range(unrolled_count, len(rows)):
        for k in range(len(gradients)):
            for j in range(X.shape[1]):
                slopes[k, j] += gradients[k, i] * X[rows[i], j]
    return slopes


@compiled
def _gather_scaled_columns(X: Matrix, rows: Index, columns: Index, factor: Vector) -> Matrix:
    selected = np.empty((len(rows), len(columns)))
    for i in range(len(rows)):
        row = X[rows[i]]
        for k in range(len(columns)):
            selected[i, k] = row[columns[k]] * factor[k]
    return selected
