"""A dense matrix that is derived from a sparse one, and so is computed a block of columns at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from outlast.numerics import linalg
from outlast.numerics.arrays import CompressedMatrix, Matrix, Vector
from outlast.numerics.memory import require_dense_memory
from outlast.numerics.sparse_matrix import SparseMatrix, build_diagonal, split_wide_columns

type LinearMap = Callable[[Matrix], Matrix]


@dataclass(frozen=True)
class ImplicitMatrix:
    """The product A @ X @ right, such as the score residuals of X. `apply` multiplies by A, and `right` can be None."""

    X: SparseMatrix
    apply: LinearMap
    apply_transposed: LinearMap
    right: Matrix | None = None

    ndim = 2
    __array_ufunc__ = None  # so that `array @ self` calls `rmatmul`

    @property
    def width(self) -> int:
        return self.X.shape[1] if self.right is None else self.right.shape[1]

    def combine_rows(self, operator: CompressedMatrix) -> Self:
        """Return `operator @ self`."""
        return replace(
            self,
            apply=lambda block: operator @ self.apply(block),
            apply_transposed=lambda block: self.apply_transposed(operator.T @ block),
        )

    def scale_rows(self, factors: Vector) -> Self:
        return self.combine_rows(build_diagonal(factors))

    def matmul(self, right: Matrix) -> Self:
        """Return `self @ right`, which is implicit too."""
        return replace(self, right=right if self.right is None else linalg.matmul(self.right, right))

    def rmatmul(self, left: Matrix) -> Matrix:
        """Return `left @ self`."""
        product = self.X.rmatmul(self.apply_transposed(np.ascontiguousarray(left.T)).T)
        return product if self.right is None else linalg.matmul(product, self.right)

    __rmatmul__ = rmatmul

    def rmatvec(self, values: Vector) -> Vector:
        return self.rmatmul(values[None])[0]

    def iterate_blocks(self) -> Iterator[tuple[slice, Matrix]]:
        """Yield slices of the columns, with their values."""
        for columns in split_wide_columns(len(self.X), self.width):
            block = self.X[:, columns] if self.right is None else self.X.matmul(self.right[:, columns])
            yield columns, self.apply(block)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Matrix:
        require_dense_memory(len(self.X), self.width)
        return np.hstack([block for _, block in self.iterate_blocks()])

    def sum_squares(self, weights: None = None) -> Vector:
        return np.concatenate([linalg.sum_squares(block) for _, block in self.iterate_blocks()])

    def compute_gram(self, weights: None = None, visit_block: Callable[[Matrix], None] | None = None) -> Matrix:
        """Return `self.T @ self`, and pass each block of columns to `visit_block` on the way."""
        gram, left = np.empty((self.width, self.X.shape[1])), replace(self, right=None)
        for columns, block in self.iterate_blocks():
            gram[columns] = left.rmatmul(block.T)
            if visit_block is not None:
                visit_block(block)
        return linalg.copy_upper_to_lower(gram if self.right is None else linalg.matmul(gram, self.right))


def multiply_lazily(matrix: Any, right: Matrix) -> Matrix:
    """Return `matrix @ right`, as an `ImplicitMatrix` unless `matrix` is an array."""
    if isinstance(matrix, SparseMatrix):
        matrix = ImplicitMatrix(matrix, np.asarray, np.asarray)
    return linalg.matmul(matrix, right)


def subtract_scaled_rows(product: Any, factors: Vector, X: Any) -> Matrix:
    """Return `product - factors[:, None] * X`, where `product` is a linear map of the columns of `X`, of any type."""
    if isinstance(product, ImplicitMatrix):
        return cast(
            Matrix,
            replace(
                product,
                apply=lambda block: product.apply(block) - factors[:, None] * block,
                apply_transposed=lambda block: product.apply_transposed(block) - factors[:, None] * block,
            ),
        )
    return product - linalg.scale_rows(X, factors)
