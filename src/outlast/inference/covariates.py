"""The centred design of a regression, and the columns of it that are fitted."""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np

from outlast.data.column_blocks import split_columns
from outlast.data.encoding import Encoder
from outlast.data.encoding.sparse_design import build_sparse_design
from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.data.imputation.redundancy import find_constant_columns, find_redundant_columns, is_nearly_empty
from outlast.data.sample import Sample
from outlast.inference.roughness import Roughness, select_roughness
from outlast.inference.sparse_covariates import fill_missing_entries, find_duplicate_columns, impute_entries
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, RowSelection, Vector
from outlast.numerics.grouping import invert_permutation
from outlast.numerics.sparse_matrix import SparseMatrix, centre_sparse_columns

_MIN_COMPACTED_COLUMNS_PER_ROW = 8


@dataclass(frozen=True)
class CentredDesign:
    """The encoder's design less its `centre`, with conditional means for its missing values.

    Attributes:
        variance: Of each column. Without an intercept, it and `max_deviation` are measured from zero.
        is_redundant: Marks the columns that are nearly empty, or combinations of others where they are observed.
        is_binary: Marks the columns that have two values, one apart.
        stored_columns: The design's columns that `matrix` has, or None if it has them all.
    """

    matrix: Matrix
    centre: Vector
    variance: Vector
    max_deviation: Vector
    imputer: ConditionalMeanImputer
    is_redundant: Mask
    is_binary: Mask
    stored_columns: Index | None = None

    @property
    def is_usable(self) -> Mask:
        """Marks the columns that vary by more than rounding error and are not redundant."""
        return (self.variance > 1e-26 * self.centre**2) & ~self.is_redundant

    def compact_in_place(self) -> Self:
        """Return a design whose matrix has only the usable columns, if it is very wide. It reuses this one's memory.

        A fit would otherwise copy those columns. Multiple imputation needs every column, but never runs at this width.
        """
        if isinstance(self.matrix, SparseMatrix):
            return self
        indices, row_count = np.flatnonzero(self.is_usable), len(self.matrix)
        if not _MIN_COMPACTED_COLUMNS_PER_ROW * max(row_count, 1) <= len(indices) < self.matrix.shape[1]:
            return self
        compacted = self.matrix.reshape(-1)[: row_count * len(indices)].reshape(row_count, len(indices))
        for destination, source in zip(compacted, self.matrix, strict=True):  # no row is overwritten before it is read
            destination[:] = source.take(indices)
        return replace(self, matrix=compacted, stored_columns=indices)


def centre_design(
    encoder: Encoder, values: Matrix, is_complete: bool, positions: Index, weights: Vector | None
) -> CentredDesign:
    """Centre the design of `values`, and move row i to row `positions[i]`, to which `weights` refer."""
    shape = len(values), len(encoder.column_names)
    has_intercept = encoder.intercept
    # Relations among columns are sought only in a design with fewer columns than rows, which is therefore one block.
    # Missing indicators need a filled copy of all the values, which is made once.
    is_split = shape[1] >= (1 if has_intercept else 2) * shape[0] and not encoder.fill_values
    blocks = split_columns(*shape) if is_split else [slice(0, shape[1])]
    centred = np.empty(shape) if len(blocks) > 1 else np.empty(0)
    missing_mask = None if is_complete else np.empty(shape, dtype=bool)
    centre, variance, max_deviation = np.empty((3, shape[1]))
    is_redundant = np.zeros(shape[1], dtype=bool)
    for block in blocks:
        design = encoder.build_columns(values, block)
        if missing_mask is not None:
            is_missing = missing_mask[positions, block] = np.isnan(design)
            observed_counts = len(design) - is_missing.sum(axis=0)
            # With every row also negated, centring changes nothing, so only relations through the origin are found.
            find_redundant = find_constant_columns if is_split else find_redundant_columns
            is_redundant[block] = find_redundant(design if has_intercept else np.vstack([design, -design]))
            is_redundant[block] |= is_nearly_empty(observed_counts, len(design))
            design = np.where(is_missing, np.nansum(design, axis=0) / np.maximum(observed_counts, 1), design)
        if len(blocks) == 1:
            centred, centre, variance, max_deviation = linalg.centre_columns(design, positions)
        else:
            centred[:, block], centre[block], variance[block], max_deviation[block] = linalg.centre_columns(
                np.ascontiguousarray(design), positions
            )
    is_binary = _find_binary_columns(
        variance, max_deviation, 0.0 if missing_mask is None else missing_mask.mean(axis=0)
    )
    if weights is not None:
        shift = linalg.rmatvec(centred, weights) / weights.sum()
        centred -= shift
        centre = centre + shift
        variance = linalg.sum_squares(centred, weights) / weights.sum()
    imputer = ConditionalMeanImputer.fit(centred, missing_mask)
    if missing_mask is not None:
        centred[missing_mask] = np.nan
        imputer.impute_in_place(centred)
    result = CentredDesign(centred, centre, variance, max_deviation, imputer, is_redundant, is_binary)
    return result if has_intercept else _measure_from_zero(result)


def centre_sparse_design(
    encoder: Encoder, values: Matrix, is_complete: bool, positions: Index, weights: Vector | None
) -> CentredDesign:
    """Return `centre_design`, with a `SparseMatrix`."""
    (rows, shift), order = build_sparse_design(encoder, values), invert_permutation(positions)
    missing = None if is_complete else fill_missing_entries(rows)
    centred, centre, variance, max_deviation = centre_sparse_columns(rows, order)
    del rows
    missing_counts = np.zeros(len(centre), np.intp) if missing is None else missing.sum(axis=0)
    is_binary = _find_binary_columns(variance, max_deviation, missing_counts / len(values))
    is_redundant = np.zeros(len(centre), dtype=bool)
    if not is_complete:
        is_redundant |= is_nearly_empty(len(values) - missing_counts, len(values))
        if encoder.intercept and (len(centre) < len(values) or encoder.fill_values):
            is_redundant |= find_duplicate_columns(centred, variance)
    if weights is not None:
        weighted_mean = centred.rmatvec(weights) / weights.sum()
        centred, centre = centred - weighted_mean, centre + weighted_mean
        variance = np.where(max_deviation > 0, centred.sum_squares(weights) / weights.sum(), 0.0)
    missing = None if missing is None else missing[order]
    imputer = ConditionalMeanImputer.fit_sparse(centred, missing)
    matrix = cast(Matrix, centred if missing is None else impute_entries(centred, missing, imputer))
    design = CentredDesign(matrix, centre + shift, variance, max_deviation, imputer, is_redundant, is_binary)
    return design if encoder.intercept else _measure_from_zero(design)


def _find_binary_columns(variance: Vector, max_deviation: Vector, missing_share: Vector | float) -> Mask:
    """Two values, one apart, lie at distances d and 1 - d from their mean."""
    return np.abs((1 - missing_share) * max_deviation * (1 - max_deviation) - variance) <= 1e-7 * variance


def _measure_from_zero(design: CentredDesign) -> CentredDesign:
    centre = design.centre
    return replace(design, variance=design.variance + centre**2, max_deviation=design.max_deviation + np.abs(centre))


@dataclass(frozen=True)
class Covariates:
    """One complete table of covariates, and the columns to fit.

    Attributes:
        centred: The sample's rows of the encoder's centred design.
        indices: The fitted columns, among those of `centred` or of its expansion by period.
        variance: Of each fitted column, as are `max_deviation` from the mean and the index of its term, `terms`.
        centre: Set only without an intercept, where it is added back to `centred`.
        stored_columns: The design's columns that `centred` has, or None if it has them all.
        roughness: The penalties of any smooth terms, over the fitted columns.
    """

    centred: Matrix
    indices: Index
    variance: Vector
    max_deviation: Vector
    terms: Index
    centre: Vector | None = None
    stored_columns: Index | None = None
    roughness: tuple[Roughness, ...] = ()

    def select_columns(self, mask: Mask) -> Self:
        return replace(
            self,
            indices=self.indices[mask],
            variance=self.variance[mask],
            max_deviation=self.max_deviation[mask],
            terms=self.terms[mask],
            roughness=select_roughness(self.roughness, mask),
        )

    def select_rows(self, rows: RowSelection) -> Self:
        return replace(self, centred=self.centred[rows])

    def replace_fitted_columns(self, X: Matrix) -> Self:
        """Return covariates whose fitted columns are `X` itself, with this object's column statistics."""
        return replace(self, centred=X, indices=np.arange(X.shape[1]), centre=None, stored_columns=None)

    def build_matrix(self, sample: Sample) -> Matrix:
        """Return the fitted columns, with a row for each episode of `sample`."""
        X = self.centred if self.centre is None else self.centred + self.centre
        if sample.periods is not None and sample.episodes is not None:
            X = sample.periods.expand_design(X[sample.episodes.rows], sample.episodes.periods)
        if len(self.indices) == X.shape[1]:
            return X
        stored = self.stored_columns
        return X.take(self.indices if stored is None else np.searchsorted(stored, self.indices), axis=1)
