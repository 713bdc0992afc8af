"""The interface of a design matrix that is not a dense array in memory.

The functions of `linalg` that are annotated `Matrix | DesignMatrix` send a NumPy array straight to BLAS, with no
wrapper, and call the method of the same name on anything else. `DiskMatrix` and `SparseMatrix` implement it.
"""

from typing import Protocol

from outlast.numerics.arrays import Matrix, Vector


class DesignMatrix(Protocol):
    """A rows by columns matrix X, accessed only through products."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""

    def __len__(self) -> int:
        """Return the number of rows."""

    def matvec(self, coef: Vector) -> Vector:
        """Return X @ coef."""

    def rmatvec(self, values: Vector) -> Vector:
        """Return X.T @ values."""

    def compute_gram(self, weights: Vector | None = None) -> Matrix:
        """Return X.T @ diag(weights) @ X, for non-negative `weights`."""

    def compute_leverages(self, factor: Matrix) -> Vector:
        """Return x' M^-1 x for each row x, where M has the lower Cholesky factor `factor`."""
