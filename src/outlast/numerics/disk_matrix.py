"""A design matrix that is read from disk in blocks of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector


@dataclass(frozen=True)
class DiskMatrix:
    """Implements `DesignMatrix`. Each call of `blocks` yields every row once, as pairs of row indices and values.

    The consumer may overwrite the values.
    """

    shape: tuple[int, int]
    blocks: Callable[[], Iterator[tuple[Index, Matrix]]]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[tuple[Index, Matrix]]:
        return self.blocks()

    def matvec(self, coef: Vector) -> Vector:
        return self._map_rows(linalg.matvec, coef)

    def rmatvec(self, values: Vector) -> Vector:
        return sum((linalg.rmatvec(block, values[rows]) for rows, block in self), np.zeros(self.shape[1]))

    def compute_gram(self, weights: Vector | None = None) -> Matrix:
        grams = (linalg.compute_gram(block, None if weights is None else weights[rows]) for rows, block in self)
        return sum(grams, np.zeros((self.shape[1], self.shape[1])))

    def compute_leverages(self, factor: Matrix) -> Vector:
        return self._map_rows(linalg.compute_leverages, factor)

    def _map_rows(self, function: Callable[[Matrix, Matrix], Vector], operand: Matrix) -> Vector:
        result = np.empty(len(self))
        for rows, block in self:
            result[rows] = function(block, operand)
        return result
