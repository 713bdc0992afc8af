"""Find design columns that are collinear with others in the rows where they are observed.

This must precede imputation. Imputed values would break the collinearity, and the fit would then estimate a coefficient
from those values alone.
"""

import numpy as np

from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix

_MIN_OBSERVED_VALUES = 10
_MIN_RESIDUAL_DF = 5  # with fewer rows beyond the number of columns, an exact relation may be chance


def is_nearly_empty(observed_count: Index | np.integer, row_count: int) -> Mask | np.bool_:
    """Whether a column has too few observed values to impute the rest from."""
    return np.less(observed_count, min(_MIN_OBSERVED_VALUES, row_count / 2))


def find_constant_columns(design: Matrix) -> Mask:
    """Mark the columns that have fewer than two distinct observed values."""
    return ~(np.fmax.reduce(design, axis=0) > np.fmin.reduce(design, axis=0))


def find_redundant_columns(design: Matrix) -> Mask:
    """Mark the columns that are nearly empty, constant, or a combination of columns that are at least as complete."""
    observed = ~np.isnan(design)
    counts = observed.sum(axis=0)
    order = np.argsort(-counts, kind="stable")
    is_redundant = find_constant_columns(design) | is_nearly_empty(counts, len(design))
    if design.shape[1] >= len(design):
        return is_redundant
    is_checked = is_redundant | (counts == len(design))
    for column in order:
        if is_checked[column]:
            continue
        rows = observed[:, column]
        complete = order[observed[rows][:, order].all(axis=0) & ~is_redundant[order]]
        has_same_pattern = counts[complete] == counts[column]
        is_checked[complete[has_same_pattern]] = True
        if counts[column] >= len(complete) + _MIN_RESIDUAL_DF:
            block = design[np.ix_(rows, complete)]
            gram = linalg.compute_gram(block - block.mean(axis=0))
            is_independent = linalg.find_independent_columns(gram, gram.diagonal().copy())
            is_redundant[complete[has_same_pattern & ~is_independent]] = True
    candidates = order[~is_redundant[order]]
    if len(candidates):
        is_redundant[candidates] = _find_duplicate_columns(design[:, candidates])
    return is_redundant


def _find_duplicate_columns(design: Matrix) -> Mask:
    """Mark the columns that are perfectly correlated with an earlier one, in at least half of their observed rows."""
    observed = (~np.isnan(design)).astype(float)
    x = np.nan_to_num(design - np.nanmean(design, axis=0))
    pair_counts = np.maximum(observed.T @ observed, 1)
    sums = x.T @ observed
    squares = (x**2).T @ observed - sums**2 / pair_counts
    is_collinear = (x.T @ x - sums * sums.T / pair_counts) ** 2 > (1 - 1e-10) * squares * squares.T
    is_varying = squares > 1e-8 * squares.diagonal()[:, None]
    has_overlap = pair_counts >= np.maximum(2 * _MIN_RESIDUAL_DF, pair_counts.diagonal() / 2)
    return np.triu(is_collinear & is_varying & is_varying.T & has_overlap, 1).any(axis=0)
