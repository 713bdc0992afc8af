"""Products with a matrix of few columns, where compiled loops are faster than BLAS. `linalg` dispatches to them."""

from functools import reduce

import numpy as np

from outlast.numerics.arrays import Matrix, Vector, compiled
from outlast.numerics.parallel import map_row_blocks

MAX_COLUMNS = 32
_TILE_ROWS = 128
_NO_WEIGHTS = np.zeros(0)


def matvec(X: Matrix, coef: Vector) -> Vector:
    """Return X @ coef."""
    coef = np.ascontiguousarray(coef, float)
    result = np.empty(len(X))
    map_row_blocks(lambda rows: _fill_matvec(X[rows], coef, result[rows]), *X.shape)
    return result


def rmatvec(X: Matrix, values: Vector) -> Vector:
    """Return X.T @ values."""
    values = np.ascontiguousarray(values, float)
    return reduce(np.add, map_row_blocks(lambda rows: _compute_rmatvec(X[rows], values[rows]), *X.shape))


def compute_upper_gram(X: Matrix, weights: Vector | None) -> Matrix:
    """Return a matrix whose upper triangle is that of X.T @ diag(weights) @ X. The rest is unspecified."""
    column_count = X.shape[1]
    padded_count = column_count + 3  # the kernel reads four columns at a time

    def compute_block_gram(rows: slice) -> Matrix:
        gram = np.zeros((padded_count, padded_count))
        tile = np.zeros((padded_count, _TILE_ROWS))
        _add_gram(X[rows], _NO_WEIGHTS if weights is None else weights[rows], tile, gram)
        return gram

    return reduce(np.add, map_row_blocks(compute_block_gram, *X.shape))[:column_count, :column_count].copy()


@compiled
def _fill_matvec(X: Matrix, coef: Vector, result: Vector) -> None:
    """Unrolled over four rows, for independent accumulators. The last row pads the final group."""
    last = len(X) - 1
    for i in range(0, len(X), 4):
        rows = X[i], X[min(i + 1, last)], X[min(i + 2, last)], X[min(i + 3, last)]
        a = b = c = d = 0.0
        for j in range(len(coef)):
            a += rows[0][j] * coef[j]
            b += rows[1][j] * coef[j]
            c += rows[2][j] * coef[j]
            d += rows[3][j] * coef[j]
        result[i], result[min(i + 1, last)], result[min(i + 2, last)], result[min(i + 3, last)] = a, b, c, d


@compiled
def _compute_rmatvec(X: Matrix, values: Vector) -> Vector:
    total = np.zeros(X.shape[1])
    unrolled_count = len(X) // 4 * 4
    for i in range(0, unrolled_count, 4):
        rows = X[i : i + 4]
        a, b, c, d = values[i], values[i + 1], values[i + 2], values[i + 3]
        for j in range(len(total)):
            total[j] += a * rows[0, j] + b * rows[1, j] + c * rows[2, j] + d * rows[3, j]
    for i in range(unrolled_count, len(X)):
        for j in range(len(total)):
            total[j] += values[i] * X[i, j]
    return total


@compiled
def _add_gram(X: Matrix, weights: Vector, tile: Matrix, gram: Matrix) -> None:
    """Transpose blocks of rows into `tile`, so that each entry of `gram` is a dot product of contiguous vectors."""
    row_count, column_count = X.shape
    for start in range(0, row_count, _TILE_ROWS):
        size = min(_TILE_ROWS, row_count - start)
        for i in range(size):
            scale = np.sqrt(max(weights[start + i], 0.0)) if len(weights) else 1.0
            for j in range(column_count):
                tile[j, i] = scale * X[start + i, j]
        for j in range(column_count):
            for k in range(j, column_count, 4):
                a = b = c = d = 0.0
                for i in range(size):
                    a += tile[j, i] * tile[k, i]
                    b += tile[j, i] * tile[k + 1, i]
                    c += tile[j, i] * tile[k + 2, i]
                    d += tile[j, i] * tile[k + 3, i]
                gram[j, k] += a
                gram[j, k + 1] += b
                gram[j, k + 2] += c
                gram[j, k + 3] += d
