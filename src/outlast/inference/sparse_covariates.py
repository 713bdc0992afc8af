"""Centre a sparse design and impute its missing values, without filling in its zeros."""

from dataclasses import replace

import numpy as np
lazy from scipy import sparse

from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.data.ordering import compute_ranks
from outlast.numerics.arrays import CompressedMatrix, Mask, Vector
from outlast.numerics.sparse_matrix import SparseMatrix, StoredEntries, split_long_rows


def fill_missing_entries(rows: CompressedMatrix, fill: Vector | None = None) -> CompressedMatrix | None:
    """Overwrite each NaN in a CSR array with its column's `fill`, by default the mean. Return the mask, or None."""
    is_missing = np.isnan(rows.data)
    if not is_missing.any():
        return None
    missing = sparse.csr_array((is_missing, rows.indices, rows.indptr), rows.shape, copy=True)
    missing.eliminate_zeros()
    if fill is None:
        rows.data[is_missing] = 0.0
        fill = rows.sum(axis=0) / np.maximum(rows.shape[0] - missing.sum(axis=0), 1)
    rows.data[is_missing] = fill[missing.indices]
    return missing


def impute_entries(centred: SparseMatrix, missing: CompressedMatrix, imputer: ConditionalMeanImputer) -> SparseMatrix:
    """Return `centred` with conditional means where the CSR mask `missing` is true."""
    incomplete, changes = np.flatnonzero(np.diff(missing.indptr)), []
    for block in split_long_rows(len(incomplete), centred.shape[1]):
        values, is_missing = centred[incomplete[block]].toarray(), missing[incomplete[block]].toarray()
        previous, values[is_missing] = values[is_missing], np.nan
        imputer.impute_in_place(values)
        changes.append(values[is_missing] - previous)
    change = sparse.csr_array((np.concatenate(changes), missing.indices, missing.indptr), missing.shape)
    return replace(centred, entries=StoredEntries(centred.entries.rows + change))


def find_duplicate_columns(centred: SparseMatrix, variance: Vector) -> Mask:
    """Mark the columns that are multiples of an earlier one: those whose random projections are the same."""
    directions = np.random.default_rng(0).normal(size=(2, len(centred)))
    projections = np.abs(centred.rmatmul(directions)) / np.sqrt(len(centred) * np.maximum(variance, 1e-300))
    ranks = np.column_stack([compute_ranks(row, 1e-10) for row in projections])
    is_duplicate = np.ones(len(variance), dtype=bool)
    is_duplicate[np.unique(ranks, axis=0, return_index=True)[1]] = False
    return is_duplicate
