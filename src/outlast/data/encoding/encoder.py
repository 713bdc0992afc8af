"""The encoder: a table to values (one column per variable), and values to a design matrix (one per coefficient)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, starmap
from typing import Self, cast

import numpy as np

from outlast import progress
from outlast.data.encoding.formula import Formula
from outlast.data.encoding.frame import Frame
from outlast.data.encoding.on_disk import DiskFrame, DiskValues
from outlast.data.encoding.presence import encode_presence_columns, is_presence_column
from outlast.data.encoding.sparse_values import SparseValues
from outlast.data.encoding.terms import Factor, Term
from outlast.data.encoding.variables import (
    MAX_LEVELS,
    MAX_SPARSE_LEVELS,
    Variable,
    count_missing,
    infer_variables,
    read_sparse_variables,
    read_variables,
)
from outlast.errors import InputError, format_count
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask, Matrix
from outlast.numerics.memory import require_dense_memory


@dataclass(frozen=True)
class Encoder:
    """The encoding of a training table's columns, which applies to any later table.

    Attributes
    ----------
    variables
        The columns that the model uses.
    formula
        The terms, or None for one main effect per variable.
    table_names, has_names
        The columns of the training table, for reading an array in the same order, and whether the user named them.
    fill_values
        (variable index, fill value) pairs. Each such variable has a missing indicator at the end of the design.
    intercept
        False if the formula removed the model's intercept.
    presence
        The indices of the variables that held one value or none. An empty cell in them is 0, not missing.
    """

    variables: tuple[Variable, ...]
    formula: tuple[Term, ...] | None
    table_names: tuple[str, ...]
    has_names: bool
    fill_values: tuple[tuple[int, float], ...] = ()
    intercept: bool = True
    presence: tuple[int, ...] = ()

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        return self.formula or tuple(Term((Factor(v.name, (j,)),)) for j, v in enumerate(self.variables))

    @cached_property
    def terms_by_name(self) -> dict[str, Term]:
        return {term.name: term for term in self.terms}

    @cached_property
    def is_identity(self) -> bool:
        """Whether the design equals the values."""
        return self.formula is None and not self.fill_values and all(v.levels is None for v in self.variables)

    @cached_property
    def plain_variables(self) -> Index:
        """For each term, the index of the numeric variable that it copies to the design, or -1 if it is computed."""
        if self.formula is None:
            is_numeric = np.array([variable.levels is None for variable in self.variables], dtype=bool)
            return np.where(is_numeric, np.arange(len(is_numeric)), -1)
        return np.array([term.find_plain_variable(self.variables) for term in self.terms], np.intp)

    @cached_property
    def computed_terms(self) -> dict[int, Term]:
        """The terms that are not plain variables, by index. Unlike `terms`, this is small for a wide table."""
        indices = np.flatnonzero(self.plain_variables < 0).tolist()
        if self.formula is None:
            return {j: Term((Factor(self.variables[j].name, (j,)),)) for j in indices}
        return {index: self.terms[index] for index in indices}

    @cached_property
    def term_bounds(self) -> Index:
        """Term i has the design's columns from `term_bounds[i]` up to `term_bounds[i + 1]`. Indicators come last."""
        widths = np.ones(len(self.plain_variables) + len(self.fill_values), np.intp)
        for index, term in self.computed_terms.items():
            widths[index] = len(term.get_labels(self.variables))
        return np.r_[0, np.cumsum(widths)]

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """The names of the design's columns."""
        names = self._list_term_names()
        for index, term in reversed(self.computed_terms.items()):
            names[index : index + 1] = term.get_labels(self.variables)
        return tuple(names)

    @cached_property
    def term_columns(self) -> dict[str, range]:
        """The design's columns that belong to each term or missing indicator, by its name."""
        bounds = self.term_bounds.tolist()
        return dict(zip(self._list_term_names(), starmap(range, pairwise(bounds)), strict=True))

    def _list_term_names(self) -> list[str]:
        return [*(item.name for item in self.formula or self.variables), *self._indicator_names]

    @property
    def _indicator_names(self) -> list[str]:
        return [f"{self.variables[j].name} missing" for j, _ in self.fill_values]

    def find_column_indices(self, frame: Frame) -> list[int]:
        """Return each variable's column in `frame`: by name, or by index if either table has no names."""
        by_name = frame.has_names and self.has_names
        if self.variables and not by_name and len(frame.names) != len(self.table_names):
            raise InputError(
                f"X has {format_count(len(frame.names), 'column')}, but the model was fitted on "
                f"{len(self.table_names)}. Without names on both, columns are matched by position."
            )
        lookup = columns.NameIndex(frame.names if by_name else self.table_names)
        if frame.has_names and not self.has_names and {f"x{name}" for name in frame.names} == set(self.table_names):
            lookup = columns.NameIndex([f"x{name}" for name in frame.names])  # the labels 0, 1, ... in another order
        return [lookup.require(variable.name, ", which the model needs") for variable in self.variables]

    def read_values(self, frame: Frame, allow_sparse: bool = False) -> Matrix:
        """Return the values of a new table, or with `allow_sparse` any `SparseValues`. They may share its memory."""
        frame = frame.match_alleles(self.table_names)
        indices = self.find_column_indices(frame)
        if allow_sparse:
            values, is_complete = read_sparse_variables(frame, self.variables, indices, self.presence)
        else:
            values, is_complete = read_variables(frame, self.variables, indices)
        if self.presence and not is_complete:
            values = values.copy()
            values[:, self.presence] = np.nan_to_num(values[:, self.presence])
        return values

    def describe_unknown_levels(self, frame: Frame) -> list[str]:
        """Return a message for each variable in which `frame` has a level that was not seen at fitting."""
        frame = frame.match_alleles(self.table_names)
        messages = []
        for variable, index in zip(self.variables, self.find_column_indices(frame), strict=True):
            try:
                if variable.levels is not None:
                    columns.encode_known_levels(frame.get_column(index), variable.name, variable.levels)
            except InputError as error:
                messages.append(str(error))
        return messages

    def build_design(self, values: Matrix) -> Matrix:
        """Return the design matrix, which may be `values` itself. A missing value is NaN in each dependent column."""
        return self.build_columns(values, slice(0, len(self.column_names)))

    def build_columns(self, values: Matrix, block: slice) -> Matrix:
        """Return the design's columns from `block.start` up to `block.stop`, which may be a view of `values`."""
        if isinstance(values, SparseValues):
            values = values.toarray()
        if self.is_identity:
            return values if block.stop - block.start == values.shape[1] else values[:, block]
        require_dense_memory(len(values), block.stop - block.start, "use fewer rows, levels or interactions")
        filled = [j for j, _ in self.fill_values]
        indicators = np.isnan(values[:, filled])
        if filled:
            values = values.copy()
            values[:, filled] = np.where(indicators, [value for _, value in self.fill_values], values[:, filled])
        design = np.empty((len(values), block.stop - block.start))

        def write_columns(start: int, source: Matrix) -> None:
            """Copy the part of `source`, whose first column is the design's column `start`, that is in `block`."""
            first, last = max(start, block.start), min(start + source.shape[1], block.stop)
            if first < last:
                design[:, first - block.start : last - block.start] = source[:, first - start : last - start]

        for start, variables in self._plain_runs:
            write_columns(start, values[:, variables])
        for index, term in self.computed_terms.items():
            if self.term_bounds[index] < block.stop and self.term_bounds[index + 1] > block.start:
                term_columns = term.build_columns(values, self.variables)
                write_columns(int(self.term_bounds[index]), term_columns)
                if self.formula is not None:
                    term.reject_undefined_rows(term.find_undefined_rows(values, term_columns))
        write_columns(len(self.column_names) - len(filled), indicators)
        return design

    @cached_property
    def _plain_runs(self) -> list[tuple[int, slice]]:
        """The first design column of each run of consecutive plain variables, and the slice of those variables."""
        terms = np.flatnonzero(self.plain_variables >= 0)
        variables = self.plain_variables[terms]
        breaks = np.flatnonzero((np.diff(terms) != 1) | (np.diff(variables) != 1)) + 1
        runs = zip(np.split(terms, breaks), np.split(variables, breaks), strict=True)
        return [
            (int(self.term_bounds[run[0]]), slice(sources[0], sources[-1] + 1)) for run, sources in runs if len(run)
        ]

    def compute_shifts(self, values: Matrix, rows: Index, variable: int, candidates: Matrix, effects: Matrix) -> Matrix:
        """Return the change in design @ effects.T in `rows` when `variable` takes each row of `candidates`.

        The first row of `candidates` holds the current values. The result is candidates by rows by effects, with NaN
        where a term is undefined.
        """
        if self.formula is None and self.variables[variable].levels is None:
            column = variable if self.is_identity else self.term_columns[self.variables[variable].name].start
            return (candidates - candidates[0])[:, :, None] * effects[:, column]
        terms = [term for term in self.terms if variable in term.sources]
        proposed = np.empty((candidates.size, values.shape[1]), order="F")
        proposed[:, variable] = candidates.ravel()
        for source in {source for term in terms for source in term.sources} - {variable}:  # no other column is read
            proposed[:, source] = np.tile(values[rows, source], len(candidates))
        predictors = np.zeros((candidates.size, len(effects)))
        for term in terms:
            block = term.build_columns(proposed, self.variables)
            predictors += np.einsum("ij,kj->ik", block, effects[:, self.term_columns[term.name]])
        shifts = np.where(np.isfinite(predictors), predictors, np.nan).reshape(*candidates.shape, -1)
        return shifts - shifts[0]

    def restrict_to_rows(self, values: Matrix, row_mask: Mask) -> tuple[Self, Matrix]:
        """Return an encoder with only the levels that occur in the masked rows, and those rows' values in its codes."""
        variables = list(self.variables)
        values = values[row_mask]
        for j, variable in enumerate(self.variables):
            if variable.levels is not None and (observed := ~np.isnan(values[:, j])).any():
                codes, values[observed, j] = np.unique(values[observed, j].astype(np.intp), return_inverse=True)
                variables[j] = variable._replace(levels=tuple(variable.levels[code] for code in codes))
        return replace(self, variables=tuple(variables)), values

    def add_missing_indicators(self, values: Matrix) -> Self:
        """Return an encoder that adds missing indicators, and fills missing values with the mean or reference level."""
        missing_counts = count_missing(values).counts
        fill_values = tuple(
            (j, float(np.nanmean(values[:, j])) if variable.levels is None else 0.0)
            for j, variable in enumerate(self.variables)
            if 0 < missing_counts[j] < len(values)
        )
        return replace(self, fill_values=fill_values)


def fit_encoder(
    frame: Frame, formula: str | None = None, categorical: Sequence[str] | None = None,
    reference: Mapping[str, object] | None = None, exclude: Collection[int] = (), *, allow_empty: bool = False,
    optional_intercept: bool = False, detect_presence: bool = False, allow_sparse: bool = False,
) -> tuple[Encoder, Matrix, bool]:  # fmt: skip
    """Fit an encoder to a training table.

    Parameters
    ----------
    formula, categorical, reference
        The estimator's options of those names.
    exclude
        The indices of the columns that are not covariates.
    allow_empty
        Whether a model may have no covariates.
    optional_intercept
        Whether the formula may remove the intercept.
    detect_presence
        Whether to encode a column that holds one value or none as present or absent.
    allow_sparse
        Whether the table's sparse columns stay sparse, in `SparseValues`.

    Returns
    -------
    encoder : Encoder
    values : ndarray
        The table's values. For a `DiskFrame` they are `DiskValues`.
    is_complete : bool
        Whether no value is missing.
    """
    indices = [index for index in range(len(frame.names)) if index not in exclude]
    names = [] if categorical is None else [categorical] if isinstance(categorical, str) else categorical
    declared = {frame.get_index(str(name), " to treat as a category") for name in names}
    references = {frame.get_index(k, " to take a reference from"): level for k, level in (reference or {}).items()}
    parsed = None if formula is None else Formula(formula, frame.names, indices, optional_intercept)
    if parsed is not None:
        indices = parsed.column_indices
        declared |= parsed.categorical
        references |= parsed.references
    if not (indices or allow_empty) or not frame.row_count:
        rows = format_count(frame.row_count, "row")
        raise InputError(f"There is nothing to fit: {rows} and {len(indices)} covariates.")
    if isinstance(frame, DiskFrame):
        frame.prefetch_columns(indices)
    variables = infer_variables(frame, indices, declared, references, MAX_SPARSE_LEVELS if allow_sparse else MAX_LEVELS)
    values, is_complete = _read_training_values(frame, variables, indices, allow_sparse)
    presence: tuple[int, ...] = ()
    if detect_presence and not is_complete:
        incomplete = np.flatnonzero(count_missing(values).counts).tolist()
        # A missing genotype is never an absent flag, even where all other samples have the same genotype.
        variant_names = set() if frame.variants is None else set(frame.variants.index.tolist())
        candidates = [j for j in incomplete if variables[j].name not in variant_names]
        if candidates and isinstance(values, np.ndarray):
            varies = np.fmin.reduce(values) < np.fmax.reduce(values)
            candidates = [j for j in candidates if not varies[j]]
        presence = tuple(j for j in candidates if is_presence_column(values[:, j], variables[j]))
        is_complete = len(presence) == len(incomplete)
        variables, values = encode_presence_columns(variables, values, presence)
    terms = None if parsed is None else parsed.fit_terms(variables, values, frame.get_column)
    intercept = parsed is None or parsed.intercept
    encoder = Encoder(variables, terms, frame.names, frame.has_names, intercept=intercept, presence=presence)
    return encoder, values, is_complete


def _read_training_values(
    frame: Frame, variables: Sequence[Variable], indices: Sequence[int], allow_sparse: bool
) -> tuple[Matrix, bool]:
    """Apply `read_variables`, a column at a time if `frame` is on disk, so that its values stay there too."""
    if not isinstance(frame, DiskFrame):
        return (read_sparse_variables if allow_sparse else read_variables)(frame, variables, indices)
    values = DiskValues(frame.row_count, len(variables), frame.scratch)
    is_complete = True
    for j, variable in enumerate(progress.track_items(variables, "Reading the columns")):
        column, is_column_complete = read_variables(frame, [variable], [indices[j]])
        is_complete &= is_column_complete
        values.write(0, j, column)
    return cast(Matrix, values), is_complete
