"""A sparse design matrix whose centring is implicit.

The matrix is `stored - loadings @ offsets`. To centre the columns, `loadings` is a column of ones and `offsets` the
means. To centre them within strata, `loadings` has the strata's indicators. That form survives every linear operation
on the rows or the columns, so none of them fills in `stored`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
lazy from scipy import sparse

from outlast.numerics import linalg, sparse_kernels
from outlast.numerics.arrays import CompressedMatrix, Index, Matrix, RowSelection, Vector
from outlast.numerics.memory import require_dense_memory

_MIN_CENTRED_DENSITY = 0.5  # below it a column's mean is less than its standard deviation, so nothing cancels
_MIN_BLAS_DENSITY = 0.2  # from which BLAS on the zeros too is faster than a loop over pairs of entries
_BLOCK_CELLS = 4_000_000
_BLOCK_WIDTH = 32  # so that the rows of a block, which a sparse product reads in any order, stay in cache
_MAX_MATVEC_COUNT = 4  # up to which a product is not worth a second layout


class StoredEntries:
    """A CSR or CSC array `source` with sorted indices. Each other layout is built on first use."""

    def __init__(self, source: CompressedMatrix) -> None:
        self.source = source

    @cached_property
    def rows(self) -> CompressedMatrix:
        return self.source.tocsr()

    @cached_property
    def columns(self) -> CompressedMatrix:
        return self.source.tocsc()

    @cached_property
    def dense_columns(self) -> Index:
        return np.flatnonzero(np.diff(self.columns.indptr) > _MIN_BLAS_DENSITY * self.source.shape[0])

    @cached_property
    def dense_part(self) -> Matrix:
        return self.columns[:, self.dense_columns].toarray(order="C")

    @cached_property
    def sparse_part(self) -> CompressedMatrix:
        """The rows without the entries of `dense_columns`."""
        if not len(self.dense_columns):
            return self.rows
        is_sparse = np.ones(self.source.shape[1])
        is_sparse[self.dense_columns] = 0.0
        return (self.columns @ build_diagonal(is_sparse)).tocsr()

    def compute_gram(self, weights: Vector) -> Matrix:
        rows, dense_columns = self.sparse_part, self.dense_columns
        gram = np.zeros((rows.shape[1], rows.shape[1]))
        sparse_kernels.add_upper_gram(rows.indptr, rows.indices, rows.data, weights, gram)
        linalg.copy_upper_to_lower(gram)
        if len(dense_columns):
            cross = rows.T @ (self.dense_part * weights[:, None])
            cross[dense_columns] = linalg.compute_gram(self.dense_part, weights)
            gram[:, dense_columns], gram[dense_columns] = cross, cross.T
        return gram

    def compute_quadratic_forms(self, matrix: Matrix) -> Vector:
        """Return x' matrix x for each row x."""
        rows, dense_columns = self.sparse_part, self.dense_columns
        forms = sparse_kernels.compute_quadratic_forms(rows.indptr, rows.indices, rows.data, matrix)
        if len(dense_columns):
            cross = matrix[:, dense_columns]
            products = 2 * (rows @ cross) + linalg.matmul(self.dense_part, cross[dense_columns])
            forms += np.einsum("ij,ij->i", products, self.dense_part)
        return forms


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Implements `DesignMatrix`, and the part of an array's interface that selects rows and columns.

    Attributes:
        loadings: A CSR array of rows by terms.
        offsets: Terms by columns, as an array or a CSR array.
    """

    entries: StoredEntries
    loadings: CompressedMatrix
    offsets: Matrix | CompressedMatrix

    ndim = 2

    @classmethod
    def from_entries(cls, entries: CompressedMatrix, centre: Vector | None = None) -> Self:
        """Return `entries - centre`, for a CSR or CSC array with sorted indices."""
        entries = entries.astype(float, copy=False)
        row_count, width = entries.shape
        offsets = np.zeros((1, width)) if centre is None else centre[None]
        return cls(StoredEntries(entries), build_indicators(np.zeros(row_count, np.int32), 1), offsets)

    @property
    def stored(self) -> CompressedMatrix:
        """The CSC array from which the offsets are subtracted. It may be shared, so never write to it."""
        return self.entries.columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.entries.source.shape

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    # Selections and linear maps

    def __getitem__(self, key: RowSelection | tuple[slice, Any]) -> Any:
        """Return some rows as a `SparseMatrix` or, for `[:, columns]`, some columns as an array."""
        if isinstance(key, tuple):
            columns = np.arange(self.shape[1])[key[1]]
            block = self.take(np.atleast_1d(columns), axis=1).toarray()[key[0]]
            return block if columns.ndim else block[:, 0]
        if isinstance(key, slice) and key.indices(len(self)) == (0, len(self), 1):
            return self
        return replace(self, entries=StoredEntries(self.entries.rows[key]), loadings=self.loadings[key])

    def take(self, indices: Index, axis: int) -> Self:
        if axis == 0:
            return self[indices]
        return replace(self, entries=StoredEntries(self.stored[:, indices]), offsets=self.offsets[:, indices])

    def append_columns(self, block: Matrix) -> Self:
        """Return this matrix with the dense `block` after its last column."""
        padding = sparse.csr_array((self.offsets.shape[0], block.shape[1]))
        offsets = sparse.hstack([sparse.csr_array(self.offsets), padding], "csr")
        entries = sparse.hstack([self.stored, sparse.csc_array(block)], "csc")
        return replace(self, entries=StoredEntries(entries), offsets=offsets)

    def scale_by_group(self, groups: Index, factors: Matrix) -> Self:
        """Return this matrix times `factors[groups]`, entry by entry."""
        stored = self.stored.copy()
        stored.data *= factors[groups[stored.indices], np.repeat(np.arange(self.shape[1]), np.diff(stored.indptr))]
        stored.eliminate_zeros()
        loadings = [build_diagonal(1.0 * (groups == group)) @ self.loadings for group in range(len(factors))]
        offsets = np.vstack([_densify(self.offsets) * row for row in factors])
        return replace(self, entries=StoredEntries(stored), loadings=sparse.hstack(loadings, "csr"), offsets=offsets)

    def scale_columns(self, factors: Vector) -> Self:
        stored = self.stored
        data = stored.data * np.repeat(factors, np.diff(stored.indptr))
        entries = sparse.csc_array((data, stored.indices, stored.indptr), stored.shape)
        return replace(self, entries=StoredEntries(entries), offsets=self.offsets @ build_diagonal(factors))

    def combine_columns(self, operator: CompressedMatrix) -> Self:
        """Return `self @ operator`."""
        entries = (self.entries.source @ operator).sorted_indices()
        return replace(self, entries=StoredEntries(entries), offsets=self.offsets @ operator)

    def combine_rows(self, operator: CompressedMatrix) -> Self:
        """Return `operator @ self`."""
        entries = (operator.tocsc() @ self.stored).sorted_indices()
        return replace(self, entries=StoredEntries(entries), loadings=(operator @ self.loadings).tocsr())

    def scale_rows(self, factors: Vector) -> Self:
        return self.combine_rows(build_diagonal(factors))

    def subtract_product(self, loadings: Matrix | CompressedMatrix, offsets: Matrix | CompressedMatrix) -> Self:
        """Return `self - loadings @ offsets`."""
        if sparse.issparse(self.offsets) or sparse.issparse(offsets):
            stacked = sparse.vstack([sparse.csr_array(self.offsets), sparse.csr_array(offsets)], "csr")
        else:
            stacked = np.vstack([self.offsets, offsets])
        joined = sparse.hstack([self.loadings, sparse.csr_array(loadings)], "csr")
        return replace(self, loadings=joined, offsets=stacked)

    def __sub__(self, other: Vector | SparseMatrix) -> Self:
        """Subtract a row from every row, or another matrix of the same shape."""
        if isinstance(other, SparseMatrix):
            difference = replace(self, entries=StoredEntries(self.stored - other.stored))
            return difference.subtract_product(-other.loadings, other.offsets)
        if self.has_one_centre:
            return replace(self, offsets=self.offsets + other)
        return self.subtract_product(np.ones((len(self), 1)), other[None])

    def __add__(self, centre: Vector) -> Self:
        return self - -centre

    def centre_within_groups(self, groups: Index, group_count: int, shares: Vector) -> Self:
        """Subtract from each row the mean of its group, in which the rows have weights `shares` that sum to 1."""
        indicators, averaging = build_indicators(groups, group_count), build_indicators(groups, group_count, shares).T
        means = (averaging @ self.stored).tocsr()
        means = means.toarray() if 3 * means.nnz >= np.prod(means.shape) else means
        loadings = self.loadings - indicators @ (averaging @ self.loadings)
        if abs(loadings).max() < 1e-12:  # the offsets were constant within groups
            return replace(self, loadings=indicators, offsets=means)
        return replace(self, loadings=loadings.tocsr()).subtract_product(indicators, means)

    # Products

    def matvec(self, coef: Vector) -> Vector:
        return self.entries.source @ coef - self.loadings @ _multiply(self.offsets, coef)

    def rmatvec(self, values: Vector) -> Vector:
        return self.entries.source.T @ values - _multiply(self.offsets.T, self.loadings.T @ values)

    def matmul(self, right: Matrix) -> Matrix:
        """Return self @ right."""
        rows, right = self.entries.rows, np.ascontiguousarray(right, float)
        product = self.loadings @ -_multiply(self.offsets, right)
        sparse_kernels.add_product(rows.indptr, rows.indices, rows.data, right, product)
        return product

    def __matmul__(self, right: Matrix) -> Matrix:
        return self.matvec(right) if right.ndim == 1 else self.matmul(right)

    def rmatmul(self, left: Matrix | CompressedMatrix) -> Matrix:
        """Return left @ self."""
        removed = _densify(_multiply(left @ self.loadings, self.offsets))
        if sparse.issparse(left):
            return (left @ self.stored).toarray() - removed
        if len(left) <= _MAX_MATVEC_COUNT:
            return np.array([self.entries.source.T @ row for row in left]).reshape(removed.shape) - removed
        rows, product = self.entries.rows, np.negative(removed.T, order="C")
        sparse_kernels.add_transposed_product(
            rows.indptr, rows.indices, rows.data, np.ascontiguousarray(left.T), product
        )
        return np.ascontiguousarray(product.T)

    def mean(self, axis: Literal[0]) -> Vector:
        return self.rmatvec(np.ones(len(self))) / len(self)

    def min(self, axis: Literal[0]) -> Vector:
        return self._extremes[0]

    def max(self, axis: Literal[0]) -> Vector:
        return self._extremes[1]

    def sum_squares(self, weights: Vector | None = None) -> Vector:
        """Return the diagonal of `compute_gram(weights)`."""
        weights, stored = self._resolve_weights(weights), self.stored
        squares = sparse_kernels.sum_squares(stored.indptr, stored.indices, stored.data, weights)
        return np.maximum(squares - 2 * (self._compute_cross_terms(weights) * self.offsets).sum(axis=0), 0.0)

    def compute_gram(self, weights: Vector | None = None) -> Matrix:
        weights = self._resolve_weights(weights)
        gram, cross = self.entries.compute_gram(weights), self._compute_cross_terms(weights)
        if sparse.issparse(cross) or sparse.issparse(self.offsets):
            product = _densify(cross.T @ self.offsets)
            gram -= product
            gram -= product.T
            return gram
        return linalg.subtract_symmetric_product(gram, cross, self.offsets)

    def compute_leverages(self, factor: Matrix) -> Vector:
        return np.maximum(self.compute_quadratic_forms(linalg.invert_cholesky(factor)), 0.0)

    def compute_quadratic_forms(self, matrix: Matrix) -> Vector:
        """Return x' matrix x for each row x, for a symmetric `matrix`."""
        forms, rows = self.entries.compute_quadratic_forms(matrix), self.entries.rows
        loadings, offsets = self.loadings.tocsc(), sparse.csr_array(self.offsets)
        term_pairs = (abs(loadings).T @ abs(loadings)).tocsr()  # the pairs of terms that share a row
        for terms in split_long_rows(*offsets.shape):
            products = np.ascontiguousarray(_multiply(self.offsets[terms], matrix))
            block = loadings[:, terms]
            cross = (
                _sample_products(block.T, products, rows) * 2
                - _sample_products(term_pairs[terms], products, offsets) @ loadings.T
            )
            forms -= (block.T * cross).sum(axis=0)
        return forms

    def toarray(self) -> Matrix:
        require_dense_memory(*self.shape)
        dense = self.entries.source.toarray(order="C")
        dense -= self.offsets if self.has_one_centre else _densify(self.loadings @ self.offsets)
        return dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Matrix:
        return self.toarray()

    @cached_property
    def _extremes(self) -> Matrix:
        if self.has_one_centre:
            return np.array([self.stored.min(axis=0).toarray(), self.stored.max(axis=0).toarray()]) - self.offsets
        blocks = (self[:, columns] for columns in split_wide_columns(*self.shape))
        return np.hstack([[block.min(axis=0), block.max(axis=0)] for block in blocks])

    @cached_property
    def has_one_centre(self) -> bool:
        loadings = self.loadings
        is_constant = loadings.shape[1] == 1 and loadings.nnz == len(self) and bool((loadings.data == 1).all())
        return is_constant and not sparse.issparse(self.offsets)

    def _resolve_weights(self, weights: Vector | None) -> Vector:
        return np.ones(len(self)) if weights is None else np.maximum(weights, 0.0)

    def _compute_cross_terms(self, weights: Vector) -> Matrix | CompressedMatrix:
        """Return C such that the Gram matrix is that of `stored` less C' offsets and its transpose."""
        weighted = self.loadings.T @ build_diagonal(weights)
        if self.loadings.shape[1] == 1:  # a product of two sparse arrays would copy `stored`
            cross = (self.stored.T @ weighted.toarray()[0])[None]
        else:
            cross = weighted.tocsc() @ self.stored
        return cross - (weighted @ self.loadings) @ self.offsets / 2


def split_wide_columns(row_count: int, width: int) -> list[slice]:
    """Return slices of the columns, each narrow enough to make dense."""
    step = max(min(4 * _BLOCK_CELLS // max(row_count, 1), _BLOCK_WIDTH), 1)
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]


def split_long_rows(row_count: int, width: int) -> list[slice]:
    """Return slices of the rows, each short enough to make dense."""
    step = max(_BLOCK_CELLS // max(width, 1), 1)
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def build_diagonal(values: Vector) -> CompressedMatrix:
    return build_indicators(np.arange(len(values)), len(values), values)


def build_indicators(groups: Index, group_count: int, values: Vector | None = None) -> CompressedMatrix:
    """Return a CSR array of rows by groups, with each row's entry of `values`, or 1, in its group's column."""
    values = np.ones(len(groups)) if values is None else values
    pointers = np.arange(len(groups) + 1, dtype=np.int32)
    return sparse.csr_array((values, groups.astype(np.int32, copy=False), pointers), (len(groups), group_count))


def centre_sparse_columns(rows: CompressedMatrix, order: Index) -> tuple[SparseMatrix, Vector, Vector, Vector]:
    """Return `rows[order]` centred, and its columns' means, variances and maximum absolute deviations.

    `rows` is a CSR array without duplicates, and is copied once. A column that is mostly nonzero is stored centred.
    """
    row_count, width = rows.shape
    counts, sums = sparse_kernels.sum_columns(rows.indices, rows.data, width)
    mean, is_centred = sums / max(row_count, 1), counts > _MIN_CENTRED_DENSITY * row_count
    pointers = np.r_[0, np.cumsum(np.where(is_centred, row_count, counts))]
    pointers = pointers.astype(sparse.get_index_dtype(maxval=max(pointers[-1], row_count)))
    indices, data = np.empty(pointers[-1], pointers.dtype), np.zeros(pointers[-1])
    sparse_kernels.transpose_rows(rows.indptr, rows.indices, rows.data, order, is_centred, pointers, indices, data)
    squares, max_deviation = sparse_kernels.centre_entries(pointers, data, mean, is_centred, row_count)
    entries = sparse.csc_array((data, indices, pointers), rows.shape)
    matrix = SparseMatrix.from_entries(entries, np.where(is_centred, 0.0, mean))
    return matrix, mean, squares / max(row_count, 1), max_deviation


def _densify(matrix: CompressedMatrix) -> Matrix:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _multiply(left: Matrix | CompressedMatrix, right: Matrix | CompressedMatrix) -> Matrix | CompressedMatrix:
    """Return left @ right, without NumPy's BLAS."""
    if sparse.issparse(left) or sparse.issparse(right):
        return left @ right
    return np.einsum("ij,j->i", left, right) if right.ndim == 1 else linalg.matmul(left, right)


def _sample_products(pattern: CompressedMatrix, left: Matrix, right: CompressedMatrix) -> CompressedMatrix:
    """Return the entries of left @ right.T at which the CSR array `pattern` has one. `right` is a CSR array."""
    data = sparse_kernels.sample_products(
        pattern.indptr, pattern.indices, left, right.indptr, right.indices, right.data
    )
    return sparse.csr_array((data, pattern.indices, pattern.indptr), pattern.shape)
