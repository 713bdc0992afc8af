"""Covariates from health records: each row has a few of many numbers, and a few of very many codes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
lazy from scipy import sparse

from outlast.io.parsing.missing_codes import mark_values_as_real
from outlast.numerics.arrays import Index, Matrix, RowSelection, Vector
from outlast.numerics.memory import require_dense_memory

if TYPE_CHECKING:  # a lazy import would not do, since `dataclass` evaluates the annotations
    from scipy.sparse import csr_array

MAX_TABLE_CELLS = 200_000_000
MAX_CHUNKED_COLUMNS = 200  # of a cohort whose entries exceed `_MAX_STORED_ENTRIES`, and which is fitted in chunks
MAX_DEFAULT_COLUMNS = 2000  # except for a lasso, a fit takes time in proportion to the cube of the columns
_MAX_STORED_ENTRIES = 40_000_000
_MAX_LASSO_ENTRIES = 400_000_000
_CASES_PER_COLUMN = 5
_MIN_FREQUENCY = 0.01
_MIN_ROW_COUNT = 10
_MAX_COUNTED_CELLS = 20_000_000  # of a lazy matrix, from which frequencies are estimated


class LazyMatrix(ABC):
    """A matrix too large to store. Selections stay lazy, and `toarray` or `tocsr` computes one."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def __getitem__(self, rows: RowSelection) -> Self: ...

    @abstractmethod
    def select_columns(self, indices: Index) -> Self: ...

    @abstractmethod
    def scale_columns(self, factors: Vector) -> Self:
        """Multiply columns of codes by `factors`."""

    @abstractmethod
    def toarray(self) -> Matrix:
        """Compute columns of numbers, with NaN where one is missing."""

    @abstractmethod
    def tocsr(self) -> csr_array:
        """Compute columns of codes."""

    @abstractmethod
    def list_arrays(self) -> list[Vector]:
        """Return the arrays that determine the matrix."""


type RecordMatrix = csr_array | LazyMatrix


@dataclass(frozen=True, eq=False)
class SparseRecords:
    """A table of covariates as two sparse or lazy matrices with the same rows.

    Attributes
    ----------
    numbers, codes
        An entry that is not stored is missing in `numbers`, and zero in `codes`.
    names
        The names of the columns of `numbers`, and then of `codes`.
    table_weights
        A factor on each column's frequency in `select_frequent_names`, or None for 1.
    number_order
        The columns of `numbers` from the most to the least useful, or None if a model should read them all.
    """

    numbers: RecordMatrix
    codes: RecordMatrix
    names: tuple[str, ...]
    table_weights: Vector | None = None
    number_order: Index | None = None

    @classmethod
    def from_codes(cls, codes: csr_array, names: Sequence[str]) -> Self:
        """Return a sparse matrix as a table with column names."""
        return cls(sparse.csr_array((codes.shape[0], 0)), sparse.csr_array(codes), tuple(names))

    @property
    def shape(self) -> tuple[int, int]:
        return self.numbers.shape[0], len(self.names)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: RowSelection) -> Self:
        return replace(self, numbers=self.numbers[rows], codes=self.codes[rows])

    def to_matrix(self, column_indices: Sequence[int]) -> Matrix:
        """Return some columns as a dense matrix, with NaN for missing numbers and zero for absent codes."""
        indices = np.asarray(column_indices, np.intp)
        require_dense_memory(len(self), len(indices), "use a deep model, or one landmark row for each patient")
        is_number = indices < self.numbers.shape[1]
        matrix = np.empty((len(self), len(indices)))
        matrix[:, is_number] = densify_numbers(select_columns(self.numbers, indices[is_number]))
        if not is_number.all():
            matrix[:, ~is_number] = self.select_codes(indices[~is_number].tolist()).tocsr().toarray()
        return matrix

    def select_codes(self, column_indices: Sequence[int]) -> RecordMatrix:
        """Return the codes at `column_indices`, which index `names`."""
        indices = np.asarray(column_indices, np.intp) - self.numbers.shape[1]
        is_whole = np.array_equal(indices, np.arange(self.codes.shape[1]))
        return self.codes if is_whole else select_columns(self.codes, indices)

    def select_names(self, names: Sequence[str]) -> Self:
        """Return a table with only the columns `names`, in this table's order."""
        indices = np.sort(np.array(self.get_indices(names), np.intp))
        is_number = indices < self.numbers.shape[1]
        return replace(
            self,
            numbers=select_columns(self.numbers, indices[is_number]),
            codes=self.select_codes(indices[~is_number].tolist()),
            names=tuple(self.names[index] for index in indices.tolist()),
            table_weights=None if self.table_weights is None else self.table_weights[indices],
            number_order=None,
        )

    def to_frame(self, names: Sequence[str]) -> pd.DataFrame:
        """Return the columns `names` of `to_matrix` as a data frame."""
        return mark_values_as_real(pd.DataFrame(self.to_matrix(self.get_indices(names)), None, list(names), copy=False))

    def get_indices(self, names: Sequence[str]) -> list[int]:
        index_by_name = {name: index for index, name in enumerate(self.names)}
        return [index_by_name[name] for name in names]

    def select_frequent_names(self, subject_count: int, case_count: int, is_lasso: bool = False) -> list[str]:
        """Select a regression's covariates: the numbers in 1% of the rows, and the codes of about ten subjects.

        Except for a lasso, only the most frequent are kept: up to 2,000, and one per four subjects. Where subjects have
        several rows, a wide fit with rare codes takes minutes. So codes must then be in 1% of the rows too, and
        beyond 200 covariates each needs five of the `case_count` subjects who have an event.
        """
        weights = np.ones(self.shape[1]) if self.table_weights is None else self.table_weights
        counts = self._count_observed(weights) * (weights > 0)
        is_number = np.arange(self.shape[1]) < self.numbers.shape[1]
        max_count = self.shape[1] if is_lasso else min(MAX_DEFAULT_COLUMNS, max(subject_count // 4, 2))
        min_count = max(_MIN_FREQUENCY * len(self), min(_MIN_ROW_COUNT, len(self)))
        min_code_count = min(min_count, _MIN_ROW_COUNT * len(self) / max(subject_count, 1))
        if len(self) > subject_count and not is_lasso:
            max_count = min(max_count, max(MAX_CHUNKED_COLUMNS, case_count // _CASES_PER_COLUMN))
            min_code_count = min_count
        min_counts = np.where(is_number, min_count, min_code_count)
        order = np.argsort(-counts * weights, kind="stable")[:max_count]
        indices = order[counts[order] >= min_counts[order]]
        max_entry_count = _MAX_LASSO_ENTRIES if is_lasso else _MAX_STORED_ENTRIES
        if np.where(is_number, len(self), counts)[indices].sum() > max_entry_count:
            indices = order[:MAX_CHUNKED_COLUMNS][counts[order[:MAX_CHUNKED_COLUMNS]] >= min_count]
        return [self.names[j] for j in np.sort(indices)]

    def _count_observed(self, weights: Vector) -> Vector:
        """Count the rows that have each column. A slope, which has a weight below 1, counts where it is not zero."""
        if not isinstance(self.numbers, LazyMatrix):
            return np.concatenate([_count_entries(matrix.tocsr()) for matrix in (self.numbers, self.codes)])
        indices = np.flatnonzero(weights[: self.numbers.shape[1]])
        sample = self[:: 1 + len(self) * (len(indices) + 100) // _MAX_COUNTED_CELLS]
        values = sample.to_matrix(indices.tolist())
        counts = np.r_[np.zeros(self.numbers.shape[1]), _count_entries(sample.codes.tocsr())]
        counts[indices] = np.count_nonzero(~np.isnan(values) & ((values != 0) | (weights[indices] == 1)), axis=0)
        return counts * len(self) / max(len(sample), 1)


def select_columns(matrix: RecordMatrix | Matrix, indices: Index) -> RecordMatrix:
    return matrix.select_columns(indices) if isinstance(matrix, LazyMatrix) else matrix[:, indices]


def densify_numbers(numbers: RecordMatrix | Matrix) -> Matrix:
    """Return `numbers` as a dense matrix, with NaN where no entry is stored."""
    if isinstance(numbers, LazyMatrix):
        return numbers.toarray()
    if isinstance(numbers, np.ndarray):
        return numbers
    matrix = np.full(numbers.shape, np.nan)
    matrix[np.repeat(np.arange(len(matrix)), np.diff(numbers.indptr)), numbers.indices] = numbers.data
    return matrix


def estimate_entry_count(codes: RecordMatrix) -> int:
    """Return the number of stored entries. For a lazy matrix it is estimated from a sample of the rows."""
    if not isinstance(codes, LazyMatrix):
        return codes.nnz
    sample = codes[:: 1 + codes.shape[0] // 10_000].tocsr()
    return round(sample.nnz * codes.shape[0] / max(sample.shape[0], 1))


def list_arrays(matrix: RecordMatrix | Matrix) -> list[Vector]:
    """Return the arrays that determine `matrix`."""
    if isinstance(matrix, LazyMatrix):
        return matrix.list_arrays()
    return [matrix] if isinstance(matrix, np.ndarray) else [matrix.data, matrix.indices, matrix.indptr]


def _count_entries(matrix: csr_array) -> Index:
    return np.bincount(matrix.indices[~np.isnan(matrix.data)], minlength=matrix.shape[1])
