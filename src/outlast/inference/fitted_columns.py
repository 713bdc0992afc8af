"""The columns of a fitted regression, and how to build them from a new table. The fields are in the model file."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap
from typing import cast

import numpy as np

from outlast.data.encoding import Encoder, Frame
from outlast.data.encoding.sparse_design import build_sparse_design, is_sparse_design
from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.data.periods import Periods
from outlast.data.privacy.small_groups import KEEP_PRIVATE_REMEDY, MIN_SUBJECTS, SmallGroups
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError
from outlast.inference.sparse_covariates import fill_missing_entries, impute_entries
from outlast.io.parsing.columns import reject_rows
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.sparse_matrix import SparseMatrix, split_long_rows


@dataclass(frozen=True)
class FittedColumns:
    """Maps a new table to the centred columns that were fitted. `indices` index `names`.

    `small_groups` is None in a model from a file of format 1 or 2. `has_intervals` is False if a default file had to
    leave out the uncertainty of every curve. `is_binary` marks the columns with two values that differ by 1.
    """

    encoder: Encoder
    centre: Vector
    imputer: ConditionalMeanImputer
    periods: Periods | TimeSpline | None
    indices: Index
    small_groups: SmallGroups | None
    is_binary: Mask
    has_intervals: bool = True

    @property
    def names(self) -> tuple[str, ...]:
        return self.encoder.column_names if self.periods is None else self.periods.names

    @cached_property
    def fitted_names(self) -> list[str]:
        names = self.names
        return [names[column] for column in self.indices.tolist()]

    @property
    def source(self) -> Index:
        """The column of the encoder's design behind each fitted column."""
        return self.indices if self.periods is None else self.periods.source[self.indices]

    @cached_property
    def terms(self) -> dict[str, Index]:
        """Each term's positions among the fitted columns."""
        bounds = np.searchsorted(self.source, self.encoder.term_bounds).tolist()
        return dict(zip(self.encoder.term_columns, starmap(np.arange, pairwise(bounds)), strict=True))

    def read_centred(self, frame: Frame) -> Matrix:
        """Return the centred design of `frame`, with missing values imputed. A large one can be a `SparseMatrix`."""
        values = self.encoder.read_values(frame, allow_sparse=True)
        self._reject_redacted_variables(values)
        if is_sparse_design(self.encoder, values):
            rows, shift = build_sparse_design(self.encoder, values)
            missing = fill_missing_entries(rows, self.centre - shift)
            matrix = SparseMatrix.from_entries(rows, self.centre - shift)
            return cast(Matrix, matrix if missing is None else impute_entries(matrix, missing, self.imputer))
        design = self.encoder.build_design(values)
        centred = np.empty(design.shape) if self.encoder.is_identity else design  # else `design` is a new array
        if np.isnan(_subtract_centre(design, self.centre, centred)):
            self.imputer.impute_in_place(centred)
        return centred

    def find_distant_values(self, values: Matrix, limits: Vector) -> tuple[Mask, Mask]:
        """Mark the rows and the fitted columns with a value beyond the column's entry of `limits` from its centre."""
        centre = self.centre[self.source]
        if not is_sparse_design(self.encoder, values):
            is_distant = np.abs(self.encoder.build_design(values)[:, self.source] - centre) > limits
            return is_distant.any(axis=1), is_distant.any(axis=0)
        rows, shift = build_sparse_design(self.encoder, values)
        indices = np.flatnonzero(np.isfinite(limits))
        entries = rows[:, self.source[indices]].tocoo()
        columns = indices[entries.col]
        is_distant = np.abs(entries.data + (shift[self.source] - centre)[columns]) > limits[columns]
        return np.isin(np.arange(len(values)), entries.row[is_distant]), np.isin(
            np.arange(len(limits)), columns[is_distant]
        )

    def require_intervals(self, frame: Frame) -> None:
        """Raise InputError if the uncertainty of any row's curve was left out of the model's file."""
        groups = self.small_groups
        if groups is None or not (groups.is_redacted and groups.has_levels):
            return
        reason = f"a level with fewer than {MIN_SUBJECTS} training subjects"
        if not self.has_intervals:
            raise InputError(f"This model has {reason}, so its file holds no curve intervals; {KEEP_PRIVATE_REMEDY}.")
        values = self.encoder.read_values(frame, allow_sparse=True)
        blocks = split_long_rows(max(len(values), 1), len(self.centre))
        designs = (self.encoder.build_design(values[rows]) for rows in blocks)
        is_private = np.concatenate([groups.find_private_rows(design) for design in designs])
        reject_rows(is_private, "X", f"has {reason}", f"for its curve's interval, {KEEP_PRIVATE_REMEDY}")

    def _reject_redacted_variables(self, values: Matrix) -> None:
        """Raise InputError for a value of a sparsely observed variable, whose mean a default file omits."""
        groups = self.small_groups
        if groups is None or not groups.is_redacted:
            return
        for variable in groups.sparse_variables:
            name = self.encoder.variables[variable].name
            if len(self.terms.get(name, ())):
                problem = f"was known for fewer than {MIN_SUBJECTS} training subjects, and has a value"
                reject_rows(~np.isnan(values[:, variable]), name, problem, f"empty the cell, or {KEEP_PRIVATE_REMEDY}")

    def expand_periods(self, centred: Matrix) -> list[Matrix]:
        """Return the fitted columns of `centred` in each period."""
        if self.periods is None:
            return [centred if len(self.indices) == len(self.names) else centred.take(self.indices, axis=1)]
        return [
            self.periods.expand_design(centred, period).take(self.indices, 1)
            for period in range(len(self.periods.is_active))
        ]


@compiled
def _subtract_centre(design: Matrix, centre: Vector, centred: Matrix) -> float:
    """Write `design - centre` to `centred` and return its sum, which is NaN if any value is missing."""
    total = 0.0
    for i in range(len(design)):
        for j in range(len(centre)):
            centred[i, j] = design[i, j] - centre[j]
            total += centred[i, j]
    return total
