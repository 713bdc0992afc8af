"""Linear algebra on row-major matrices, through SciPy's BLAS or the kernels of `narrow_products`.

NumPy and SciPy each ship an OpenBLAS whose idle threads spin. Alternating between the two is several times slower
than using one, so every large product in a fit goes through this module.

A parameter named `factor` is the lower Cholesky factor of a matrix M, as `cholesky` returns it.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from outlast.numerics import narrow_products
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.design_matrix import DesignMatrix
from outlast.numerics.parallel import map_row_blocks

_GRAM_BLOCK_ROWS = 1024  # rows weighted at a time, to avoid a copy of X
_MAX_SERIAL_LENGTH = 10_000  # OpenBLAS uses one thread for vectors up to this length
_MAX_SERIAL_CELLS = 400_000  # and for matrices up to this size
_COLLINEARITY_TOLERANCE = 1e-10  # the residual fraction of a column's variance below which it is redundant


def dot(a: Vector, b: Vector) -> float:
    """Return a @ b on one thread. Waking BLAS threads gains little, and costs milliseconds on a busy machine."""
    return blas.ddot(a, b) if len(a) <= _MAX_SERIAL_LENGTH else float(np.einsum("i,i->", a, b))


def matvec(X: Matrix | DesignMatrix, coef: Vector) -> Vector:
    """Return X @ coef."""
    if not isinstance(X, np.ndarray):
        return X.matvec(coef)
    if not X.size:
        return np.zeros(len(X))
    if _is_tall_and_narrow(X):
        return narrow_products.matvec(X, coef)
    return blas.dgemv(1.0, X.T, coef, 0.0, None, 0, 1, 0, 1, 1)  # trans=1; a keyword costs more than a small product


def matvec_keeping_ties(X: Matrix | DesignMatrix, coef: Vector) -> Vector:
    """Return X @ coef without BLAS, which can round equal rows differently."""
    return np.einsum("ij,j->i", X, coef) if isinstance(X, np.ndarray) else X.matvec(coef)


def iterate_matvecs(X: Matrix | DesignMatrix, coefs: Matrix) -> Iterator[Vector]:
    """Yield X @ coef for each row of `coefs`, with at most 64 results in memory."""
    if not isinstance(X, np.ndarray):
        if not hasattr(X, "matmul"):
            return map(X.matvec, coefs)
        batches = (X.matmul(coefs[start : start + 16].T) for start in range(0, len(coefs), 16))
        return (result for batch in batches for result in np.ascontiguousarray(batch.T))
    return (result for start in range(0, len(coefs), 64) for result in matmul(coefs[start : start + 64], X.T))


def rmatvec(X: Matrix | DesignMatrix, values: Vector) -> Vector:
    """Return X.T @ values."""
    if not isinstance(X, np.ndarray):
        return X.rmatvec(values)
    if not X.size:
        return np.zeros(X.shape[1])
    if _is_tall_and_narrow(X):
        return narrow_products.rmatvec(X, values)
    return blas.dgemv(1.0, X.T, values)


def matmul(A: Any, B: Any) -> Matrix:
    """Return A @ B. One of the two can be a `SparseMatrix`."""
    if not isinstance(A, np.ndarray):
        return A.matmul(B)
    if not isinstance(B, np.ndarray):
        return B.rmatmul(A)
    if not (A.size and B.size):
        return np.zeros((len(A), B.shape[1]))
    if B.flags.f_contiguous:
        return blas.dgemm(1.0, B, A.T, trans_a=1).T
    return blas.dgemm(1.0, B.T, A.T).T


def compute_gram(X: Matrix | DesignMatrix, weights: Vector | None = None) -> Matrix:
    """Return X.T @ diag(weights) @ X, for non-negative `weights`."""
    if not isinstance(X, np.ndarray):
        return X.compute_gram(weights)
    row_count, column_count = X.shape
    if column_count <= narrow_products.MAX_COLUMNS:
        return copy_upper_to_lower(narrow_products.compute_upper_gram(X, weights))
    gram = np.zeros((column_count, column_count), order="F")
    block_size = max(row_count, 1) if weights is None else _GRAM_BLOCK_ROWS
    for start in range(0, row_count, block_size):
        block = X[start : start + block_size]
        if weights is not None:
            block = block * np.sqrt(np.maximum(weights[start : start + block_size], 0))[:, None]
        blas.dsyrk(1.0, block.T, 1.0, gram, 0, 1, 1)
    return copy_upper_to_lower(gram.T)


def sum_squares(X: Any, weights: Vector | None = None) -> Vector:
    """Return the weighted sum of squares of each column of an array or a `SparseMatrix`."""
    if not isinstance(X, np.ndarray):
        return X.sum_squares(weights)
    return np.einsum("ij,ij->j", X, X) if weights is None else np.einsum("ij,ij,i->j", X, X, weights)


def scale_rows(X: Any, factors: Vector) -> Matrix:
    """Return diag(factors) @ X, which is sparse or implicit if X is."""
    return X * factors[:, None] if isinstance(X, np.ndarray) else X.scale_rows(factors)


def subtract_symmetric_product(matrix: Matrix, A: Matrix, B: Matrix) -> Matrix:
    """Return the symmetric `matrix` less A' B and B' A. `matrix` is overwritten."""
    return copy_upper_to_lower(blas.dsyr2k(-1.0, A.T, B.T, 1.0, matrix.T, 0, 1, 1).T) if matrix.size else matrix


def add_row_gram(X: Matrix, total: Matrix) -> None:
    """Add X @ X.T to the lower triangle of the column-major matrix `total`."""
    blas.dsyrk(1.0, X.T, 1.0, total, 1, 1, 1)


def cholesky(matrix: Matrix) -> Matrix | None:
    """Return the lower Cholesky factor of a symmetric `matrix`, or None if it is not positive definite."""
    if not len(matrix):
        return matrix
    factor, error_code = lapack.dpotrf(matrix.T, 1, 1)
    return None if error_code or not factor[-1, -1] > 0 else factor


def solve_cholesky(factor: Matrix, vector: Vector) -> Vector:
    """Return M^-1 vector."""
    if not len(vector):
        return vector
    return blas.dtrsv(factor, blas.dtrsv(factor, vector, lower=1), lower=1, trans=1, overwrite_x=1)


def invert_cholesky(factor: Matrix) -> Matrix:
    """Return M^-1."""
    return copy_upper_to_lower(lapack.dpotri(factor, 1)[0].T) if len(factor) else factor


def invert_factor(factor: Matrix) -> Matrix:
    """Return the lower triangular R for which M^-1 = R' R."""
    return lapack.dtrtri(factor, 1)[0] if len(factor) else factor


def multiply_root(root: Matrix, right: Matrix | None = None) -> Matrix:
    """Return R' R, or R' R @ right, for the result `root` of `invert_factor`."""
    if right is None:
        return copy_upper_to_lower(lapack.dlauum(root, 1)[0].T)
    if not right.size:
        return right
    return blas.dtrmm(1.0, root, blas.dtrmm(1.0, root, right, lower=1), lower=1, trans_a=1, overwrite_b=1)


def whiten_rows(X: Matrix, factor: Matrix) -> Matrix:
    """Return the rows z for which z_i' z_j = x_i' M^-1 x_j. `X` is overwritten."""
    return blas.dtrmm(1.0, invert_factor(factor), X.T, lower=1, overwrite_b=1).T


def compute_leverages(X: Matrix | DesignMatrix, factor: Matrix) -> Vector:
    """Return x' M^-1 x for each row x. A dense `X` is overwritten."""
    if not isinstance(X, np.ndarray):
        return X.compute_leverages(factor)
    whitened = whiten_rows(X, factor)
    return np.einsum("ij,ij->i", whitened, whitened)


def find_independent_columns(gram: Matrix, scale: Vector, factor: Matrix | None = None) -> Mask:
    """Return which columns behind `gram` are not linear combinations of earlier columns.

    `scale` is the reference size of each diagonal entry. With the `factor` of `gram`, full rank needs no elimination.
    """
    min_pivots = _COLLINEARITY_TOLERANCE * scale
    if factor is not None:
        is_independent = factor.diagonal() ** 2 > min_pivots
        if np.count_nonzero(is_independent) == len(scale):
            return is_independent
    return _find_pivots(gram, min_pivots)


def centre_columns(X: Matrix, destinations: Index) -> tuple[Matrix, Vector, Vector, Vector]:
    """Return a centred copy of `X`, and its columns' means, variances and maximum absolute deviations.

    Row i of `X` becomes row destinations[i] of the copy.
    """
    centred = np.empty(X.shape)

    def sum_block(rows: slice) -> Vector:
        sums = np.zeros(X.shape[1])
        _add_rows(X, rows.start, rows.stop, sums)
        return sums

    def centre_block(rows: slice) -> Matrix:
        statistics = np.zeros((2, X.shape[1]))
        _centre_rows(X, rows.start, rows.stop, destinations, mean, centred, statistics[0], statistics[1])
        return statistics

    mean = reduce(np.add, map_row_blocks(sum_block, *X.shape)) / max(len(X), 1)
    statistics = map_row_blocks(centre_block, *X.shape)
    return centred, mean, reduce(np.add, statistics)[0] / max(len(X), 1), reduce(np.maximum, statistics)[1]


@compiled
def _add_rows(X: Matrix, start: int, stop: int, sums: Vector) -> None:
    for i in range(start, stop):
        for j in range(len(sums)):
            sums[j] += X[i, j]


@compiled
def _centre_rows(
    X: Matrix, start: int, stop: int, destinations: Index, mean: Vector, centred: Matrix, squares: Vector,
    max_abs: Vector,
) -> None:  # fmt: skip
    for i in range(start, stop):
        destination = destinations[i]
        for j in range(len(mean)):
            value = centred[destination, j] = X[i, j] - mean[j]
            squares[j] += value * value
            max_abs[j] = abs(value) if abs(value) > max_abs[j] else max_abs[j]


@compiled
def _find_pivots(gram: Matrix, min_pivots: Vector) -> Mask:
    """Factorise `gram` in order, skipping small pivots. LAPACK's pivoting could keep the later of two duplicates."""
    size = len(gram)
    factor = np.zeros((size, size))
    is_pivot = np.zeros(size, dtype=np.bool_)
    for i in range(size):
        for j in range(i + 1):
            residual = gram[i, j]
            for k in range(j):
                residual -= factor[i, k] * factor[j, k]
            if j < i and is_pivot[j]:
                factor[i, j] = residual / factor[j, j]
            elif j == i and residual > min_pivots[i]:
                factor[i, i] = np.sqrt(residual)
                is_pivot[i] = True
    return is_pivot


def _is_tall_and_narrow(X: Matrix) -> bool:
    """For such a matrix BLAS threads gain little, and then spin against the threads of `map_row_blocks`."""
    if X.size <= _MAX_SERIAL_CELLS:
        return False
    return 1 < X.shape[1] <= narrow_products.MAX_COLUMNS and X.flags.c_contiguous and X.dtype == float


@compiled
def copy_upper_to_lower(matrix: Matrix) -> Matrix:
    """Make `matrix` symmetric in place, in strips of columns whose rows stay in cache."""
    for start in range(0, len(matrix), 32):
        for i in range(start, len(matrix)):
            for j in range(start, min(start + 32, i)):
                matrix[i, j] = matrix[j, i]
    return matrix
