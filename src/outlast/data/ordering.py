"""A canonical order for a table's rows and columns, which depends only on their contents.

Imputation, the bootstrap, folds and training assign random numbers by index. Assigned in the canonical order, they
give the same fit however the table was sorted, and whatever the units of its columns.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import eigh

from outlast.data.outcome import TIME_TOLERANCE, Outcome
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.sparse_matrix import SparseMatrix

_MISSING_SENTINEL = -0.37  # replaces NaN among values scaled to [0, 1]
_HASH_TOLERANCE = 1e-7  # hashes this close differ only by rounding
_MAX_REFINEMENTS = 3


def compute_row_order(values: Matrix, *keys: np.ndarray | None) -> Index:
    """Return the indices that sort rows by each key that is not None, and then by a hash of `values`.

    Rows that tie in all of these are interchangeable.
    """
    row_ranks = np.zeros(len(values), np.intp)
    for key in keys:
        if key is not None:
            row_ranks = _break_ties(row_ranks, compute_ranks(key))
    if _is_tie_free(row_ranks):
        return row_ranks.argsort()
    scaled = _scale_to_unit_interval(values)
    return _sort_by_hashes(partial(linalg.matvec, scaled), partial(linalg.rmatvec, scaled), row_ranks)


def compute_centred_row_order(centred: Matrix) -> Index:
    """Return `compute_row_order(centred)` without a copy, for a complete matrix whose columns are centred."""
    minima = centred.min(axis=0)
    ranges = centred.max(axis=0) - minima
    factors = np.divide(1.0, ranges, out=np.zeros(len(ranges)), where=ranges > 0)
    return _sort_by_hashes(
        lambda weights: linalg.matvec(centred, weights * factors) - linalg.dot(minima, weights * factors),
        lambda weights: (linalg.rmatvec(centred, weights) - minima * weights.sum()) * factors,
        np.zeros(len(centred), np.intp),
    )


def _sort_by_hashes(matvec: Callable[[Vector], Vector], rmatvec: Callable[[Vector], Vector], row_ranks: Index) -> Index:
    """Break the ties in `row_ranks` by products with the scaled matrix and with its transpose."""
    for _ in range(_MAX_REFINEMENTS):  # distinguishing rows distinguishes columns, and vice versa
        column_ranks = compute_ranks(rmatvec(_hash_ranks(row_ranks)), _HASH_TOLERANCE)
        row_ranks = _break_ties(row_ranks, compute_ranks(matvec(_hash_ranks(column_ranks)), _HASH_TOLERANCE))
        if _is_tie_free(column_ranks) or _is_tie_free(row_ranks):
            break
    return np.lexsort((matvec(_hash_ranks(np.arange(len(column_ranks)))), row_ranks))


def compute_column_order(values: Matrix) -> Index:
    """Return the canonical order of the columns of `values`, whose rows must be in canonical order."""
    if not values.size:
        return np.arange(values.shape[1])
    hashes = linalg.rmatvec(_scale_to_unit_interval(values), _hash_ranks(np.arange(len(values))))
    return compute_ranks(hashes, _HASH_TOLERANCE).argsort(kind="stable")


def get_outcome_keys(y: Outcome) -> tuple[np.ndarray | None, ...]:
    """Return the arrays of `y` as keys for `compute_row_order`."""
    return y.time, y.event if y.cause is None else y.cause, y.lower, y.entry, y.subject, y.from_state, y.to_state


def sample_normal(covariance: Matrix, order: Index, rng: np.random.Generator) -> Vector:
    """Draw from N(0, `covariance`), assigning random numbers to the columns in `order`.

    This uses the symmetric square root, the only one that commutes with a permutation of the columns.
    """
    se = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    standard = np.empty(len(order))
    standard[order] = rng.standard_normal(len(order))
    eigenvalues, eigenvectors = eigh(covariance / np.outer(se, se), driver="evd", check_finite=False)
    coordinates = np.sqrt(np.maximum(eigenvalues, 0.0)) * np.einsum("ij,i->j", eigenvectors, standard)
    return se * np.einsum("ij,j->i", eigenvectors, coordinates)


def compute_ranks(values: np.ndarray, tolerance: float | None = None) -> Index:
    """Return dense ranks from 0. Floats tie within the absolute `tolerance` or, by default, TIME_TOLERANCE."""
    distinct, ranks = np.unique(values, return_inverse=True)
    if distinct.dtype.kind != "f":
        return ranks
    max_difference = TIME_TOLERANCE * np.abs(distinct[1:]) if tolerance is None else tolerance
    return np.cumsum(np.r_[0, np.diff(distinct) > max_difference])[ranks]


def merge_near_ties(y: Outcome) -> Outcome:
    """Return `y` with each set of times that differ only by rounding replaced by its minimum."""
    if not y.tolerance:
        return y
    arrays = {name: times for name in ("time", "lower", "entry") if (times := getattr(y, name)) is not None}
    times = np.array(list(arrays.values()))
    ranks = compute_ranks(times.ravel())
    minima = np.full(times.size, np.inf)
    np.minimum.at(minima, ranks, times.ravel())
    return y.replace(**dict(zip(arrays, minima[ranks].reshape(times.shape), strict=True)))


def _break_ties(ranks: Index, secondary_ranks: Index) -> Index:
    return compute_ranks(ranks * (secondary_ranks.max() + 1) + secondary_ranks) if ranks.any() else secondary_ranks


def _is_tie_free(ranks: Index) -> bool:
    return bool(ranks.max() + 1 == len(ranks))


def _scale_to_unit_interval(values: Matrix) -> Matrix:
    if not values.shape[1]:
        return np.zeros((len(values), 1))
    if isinstance(values, SparseMatrix):
        ranges = values.max(axis=0) - values.min(axis=0)
        return (values - values.min(axis=0)).scale_columns(1 / np.where(ranges > 0, ranges, 1.0))
    scaled = np.subtract(values, np.fmin.reduce(values, axis=0), order="C")
    ranges = np.fmax.reduce(scaled, axis=0)
    scaled /= np.where(ranges > 0, ranges, 1.0)
    scaled[np.isnan(scaled)] = _MISSING_SENTINEL
    return scaled


def _hash_ranks(ranks: Index) -> Vector:
    """Map ranks to numbers that are linearly independent over the rationals, so that their sums do not collide."""
    return np.cos(1.0 + ranks)
