"""The values of a table whose sparse columns stay sparse."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from outlast.numerics.arrays import CompressedMatrix, Index, Matrix, RowSelection, Vector
from outlast.numerics.memory import require_dense_memory


@dataclass(frozen=True, eq=False)
class SparseValues:
    """Stands for the matrix of values. `values[rows]` stays sparse, and `values[rows, variables]` is an array.

    Attributes
    ----------
    entries
        A CSR array of the variables `sparse_variables`, which are numeric and complete. It can be the user's own.
    dense
        The values of the other variables, `dense_variables`. Only these can be assigned to.
    """

    entries: CompressedMatrix
    sparse_variables: Index
    dense: Matrix
    dense_variables: Index

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.dense), len(self.sparse_variables) + len(self.dense_variables)

    def __len__(self) -> int:
        return len(self.dense)

    @cached_property
    def positions(self) -> Index:
        """Each variable's column in `entries` or, as a bitwise complement, in `dense`."""
        positions = np.empty(self.shape[1], np.intp)
        positions[self.sparse_variables] = np.arange(len(self.sparse_variables))
        positions[self.dense_variables] = ~np.arange(len(self.dense_variables))
        return positions

    def __getitem__(self, key: RowSelection | tuple[RowSelection, Any]) -> Any:
        if not isinstance(key, tuple):
            return replace(self, entries=self.entries[key], dense=self.dense[key])
        rows, positions = key[0], self.positions[key[1]]
        if not positions.ndim:
            return self.dense[rows, ~positions] if positions < 0 else self[rows, [key[1]]][:, 0]
        require_dense_memory(len(self), len(positions))
        block, is_dense = np.empty((len(self), len(positions))), positions < 0
        block[:, is_dense] = self.dense[:, ~positions[is_dense]]
        if not is_dense.all():
            block[:, ~is_dense] = self.entries[:, positions[~is_dense]].toarray()
        return block[rows]

    def __setitem__(self, key: tuple[RowSelection, Any], values: Vector) -> None:
        positions = self.positions[key[1]]
        assert np.all(positions < 0)
        self.dense[key[0], ~positions] = values

    def copy(self) -> Self:
        return replace(self, dense=self.dense.copy())

    def toarray(self) -> Matrix:
        return self[:, :]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Matrix:
        return self.toarray()
