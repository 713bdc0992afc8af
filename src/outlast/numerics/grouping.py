"""Factorise, sort and sum rows by integer group codes."""

from typing import SupportsIndex

import numpy as np
lazy from scipy.sparse import csc_array

from outlast.numerics.arrays import Index, Matrix, Vector


def factorize_integers(values: Index) -> tuple[Index, Index]:
    """Return codes from zero and the sorted distinct values. Small non-negative `values` take linear time."""
    if not len(values) or values.min() < 0 or values.max() > 4 * len(values):
        distinct, codes = np.unique(values, return_inverse=True)
        return codes, distinct
    values = values.astype(np.intp, copy=False)
    is_present = np.bincount(values) > 0
    return (is_present.cumsum() - 1)[values], is_present.nonzero()[0]


def is_sorted_by_group(times: Vector, codes: Index) -> bool:
    """Return whether the rows are sorted by `codes`, and then by `times`."""
    is_decreasing = times[1:] < times[:-1]
    if not np.count_nonzero(codes):
        return not np.count_nonzero(is_decreasing)
    return not ((codes[1:] < codes[:-1]) | (is_decreasing & (codes[1:] == codes[:-1]))).any()


def argsort_by_group(times: Vector, codes: Index | None) -> Index:
    """Return the permutation that sorts by `codes`, and then by `times`. `codes` is tiled if `times` is longer."""
    order = times.argsort()
    if codes is None or not codes.any():
        return order
    keys = codes.astype(np.uint16) if codes.max() < 2**16 else codes  # NumPy radix-sorts 16-bit keys
    return order[keys.take(order, mode="wrap").argsort(kind="stable")]


def invert_permutation(order: Index) -> Index:
    """Return the position of each index in `order`."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


def sum_by_group(values: Matrix, groups: Index, group_count: SupportsIndex, weights: Vector | None = None) -> Matrix:
    """Sum the rows of a vector or matrix within `groups`. `weights` applies only to a matrix.

    The sums of a `SparseMatrix` or an `ImplicitMatrix` have its type.
    """
    if values.ndim == 1:
        return np.bincount(groups, values, group_count).astype(float, copy=False)
    row_count = len(groups)
    weights = np.ones(row_count) if weights is None else weights
    operator = csc_array((weights, groups, np.arange(row_count + 1)), shape=(group_count, row_count))
    return operator @ values if isinstance(values, np.ndarray) else values.combine_rows(operator)
