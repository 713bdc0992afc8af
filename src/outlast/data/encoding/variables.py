"""Decide whether each column is numeric or categorical, and read columns into one matrix of values.

In that matrix a number is itself, a category is its code with 0 for the reference level, and a missing value is NaN.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from outlast.data.column_blocks import split_columns
from outlast.data.encoding.frame import Frame
from outlast.data.encoding.on_disk import DiskValues
from outlast.data.encoding.sparse_values import SparseValues
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns, missing_codes
from outlast.io.parsing.missing_codes import CHECKED, DIRECTIVES, NO_CODES, MissingDeclaration
from outlast.io.tables.reading import apply_missing_values
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.memory import require_dense_memory

MAX_LEVELS = 5000
MAX_SPARSE_LEVELS = 100_000
MAX_VALUE = 1e50
_DETECTION_LIMIT = re.compile(
    r"[<>≤≥].+|(less|more|greater) than .+|(below|above|under|over|lt|gt) .+|l?l?o[dq]|uloq|b(dl|ql|l?l?oq|lq)"
    r"|n\.?d\.?|undetect(able|ed)|not detect(able|ed)|neg(ative)?|trace|tntc",
    re.IGNORECASE,
)
_NUMERIC_RANGE = re.compile(r"\d\s*(-|\N{EN DASH}|to)\s*<?\d")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)")


class Variable(NamedTuple):
    """A column of the user's table. `levels` is None if it is numeric.

    `missing_values` are the codes that were declared at fitting, which are missing in any later table too.
    """

    name: str
    levels: tuple[str, ...] | None = None
    missing_values: tuple[str, ...] = ()


class MissingCounts(NamedTuple):
    """The mask of rows that have a missing value, and the number of missing values in each column."""

    row_mask: Mask
    counts: Index


class _FilledValues:
    """A view of `values` whose `[:, j]` applies a fill value to one column, without copying the rest."""

    def __init__(self, values: Matrix | DiskValues | SparseValues, fill_values: dict[int, float]) -> None:
        self._values = values
        self._fill_values = fill_values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, key: tuple[slice, int]) -> Vector:
        _, j = key
        column = self._values[key]
        return np.where(np.isnan(column), self._fill_values[j], column) if j in self._fill_values else column


def fill_lazily(values: Matrix | DiskValues | SparseValues, fill_values: Sequence[tuple[int, float]]) -> Matrix:
    """Return a view with an encoder's `fill_values`, for terms, which use only `len` and `[:, j]`."""
    return cast(Matrix, _FilledValues(values, dict(fill_values)))


def count_missing(values: Matrix | DiskValues | SparseValues) -> MissingCounts:
    if isinstance(values, SparseValues):
        missing, counts = count_missing(values.dense), np.zeros(values.shape[1], np.intp)
        counts[values.dense_variables] = missing.counts
        return missing._replace(counts=counts)
    if isinstance(values, np.ndarray):
        is_missing = np.isnan(values)
        return MissingCounts(np.asarray(is_missing.any(axis=1)), is_missing.sum(axis=0))
    row_mask = np.zeros(len(values), dtype=bool)
    counts = np.zeros(values.shape[1], np.intp)
    for j in range(len(counts)):
        is_missing = np.isnan(values[:, j])
        row_mask |= is_missing
        counts[j] = np.count_nonzero(is_missing)
    return MissingCounts(row_mask, counts)


def infer_variables(
    frame: Frame,
    indices: Sequence[int],
    categorical: Collection[int],
    references: Mapping[int, object],
    max_levels: int = MAX_LEVELS,
) -> tuple[Variable, ...]:
    """Infer the types and levels of the columns at `indices`. `categorical` and `references` use column indices too."""
    is_numeric = frame.find_numeric_columns()
    declaration = frame.declaration or MissingDeclaration()
    variables = []
    for index in indices:
        name = frame.names[index]
        is_declared = index in categorical or index in references
        levels = []
        if is_declared or not is_numeric[index]:
            levels = _infer_levels(frame.get_column(index), name, is_declared, declaration)
        if len(levels) > max_levels:
            raise InputError(
                f"{name!r} has {len(levels):,} levels, and the limit is {max_levels:,}; group the rare ones."
            )
        if levels and index in references:
            code = columns.NameIndex(levels).find(columns.format_label(references[index]))
            if code is None and not columns.unseen_levels_allowed.get():
                raise InputError(f"{name!r} has no level {references[index]!r}; its levels are {format_list(levels)}.")
            levels.insert(0, levels.pop(code or 0))
        variables.append(Variable(name, tuple(levels) or None, declaration.get_codes(name)))
    return tuple(variables)


def read_variables(frame: Frame, variables: Sequence[Variable], indices: Sequence[int]) -> tuple[Matrix, bool]:
    """Return the checked values of `variables`, from the columns at `indices`, and whether none is missing."""
    declaration = frame.declaration
    is_numeric = frame.find_numeric_columns()
    codes = _resolve_codes(declaration or MissingDeclaration(), variables)
    is_copied = [is_numeric[index] and v.levels is None for index, v in zip(indices, variables, strict=True)]
    real_codes = {group for group in set(codes) if not DIRECTIVES.issuperset(group)}
    if all(is_copied) and not real_codes:
        values = frame.to_matrix(indices)
    else:
        require_dense_memory(frame.row_count, len(variables))
        values = np.empty((frame.row_count, len(variables)), order="F" if len(variables) > frame.row_count else "C")
        groups: dict[tuple[str, ...], list[int]] = {}
        for j, variable in enumerate(variables):
            if is_copied[j]:
                groups.setdefault(codes[j], []).append(j)
            else:
                values[:, j] = _parse_column(frame.get_column(indices[j]), variable, codes[j])
        for group_codes, members in groups.items():
            for block in split_columns(frame.row_count, len(members)):
                numbers = frame.to_matrix([indices[j] for j in members[block]])
                if group_codes in real_codes:
                    numbers = np.where(missing_codes.match_codes(numbers, group_codes), np.nan, numbers)
                values[:, members[block]] = numbers
    if declaration is not None:
        exempt = [j for j, v in enumerate(variables) if v.levels is not None or not DIRECTIVES.isdisjoint(codes[j])]
        missing_codes.reject_undeclared_codes(values, [frame.names[index] for index in indices], exempt, declaration)
    return values, _check_values(values, variables)


def read_sparse_variables(
    frame: Frame, variables: Sequence[Variable], indices: Sequence[int], dense_variables: Collection[int] = ()
) -> tuple[Matrix, bool]:
    """Apply `read_variables`, but return `SparseValues` if `frame` has sparse columns besides `dense_variables`."""
    is_sparse = frame.find_sparse_columns()[list(indices)]
    if is_sparse.any():
        codes = _resolve_codes(frame.declaration or MissingDeclaration(), variables)
        is_sparse &= [v.levels is None and DIRECTIVES.issuperset(c) for v, c in zip(variables, codes, strict=True)]
        is_sparse[list(dense_variables)] = False
    if not is_sparse.any():
        return read_variables(frame, variables, indices)
    sparse_variables, others = np.flatnonzero(is_sparse), np.flatnonzero(~is_sparse)
    entries = frame.to_csr(np.asarray(indices)[sparse_variables].tolist())
    if entries.nnz and max(float(entries.data.max()), -float(entries.data.min())) > MAX_VALUE:
        column = entries.indices[np.abs(entries.data).argmax()]
        _check_values(entries[:, [column]].toarray(), [variables[sparse_variables[column]]])
    dense, is_complete = np.zeros((frame.row_count, 0)), True
    if len(others):
        dense, is_complete = read_variables(
            frame, [variables[j] for j in others.tolist()], [indices[j] for j in others.tolist()]
        )
    return cast(Matrix, SparseValues(entries, sparse_variables, dense, others)), is_complete


def apply_saved_codes(table: TableLike, variables: Sequence[Variable]) -> TableLike:
    """Return `table` as if it had been read with the codes of an earlier fit, so that a refit treats it alike."""
    declaration = MissingDeclaration.from_attrs(table)
    names = columns.NameIndex(list(map(str, table.columns)))
    saved = {
        variable.name: codes
        for variable, codes in zip(variables, _resolve_codes(declaration, variables), strict=True)
        if set(codes) - set(declaration.get_codes(variable.name)) and names.find(variable.name) is not None
    }
    return apply_missing_values(table, saved) if saved else table


def _resolve_codes(declaration: MissingDeclaration, variables: Sequence[Variable]) -> list[tuple[str, ...]]:
    """Return each variable's codes from fitting, unless `declaration` says that its values are real."""
    resolved = [variable.missing_values for variable in variables]
    for j, variable in enumerate(variables if declaration.entries else ()):
        codes = declaration.get_codes(variable.name)
        if NO_CODES in codes:
            resolved[j] = codes
        elif CHECKED in codes and CHECKED not in resolved[j]:
            resolved[j] += (CHECKED,)
    return resolved


def _parse_column(column: ArrayLike, variable: Variable, missing_values: tuple[str, ...]) -> Vector:
    if missing_values and (mask := missing_codes.match_codes(column, missing_values)).any():
        column = pd.Series(column).mask(mask)
    if variable.levels is None:
        return columns.read_numbers(column, variable.name)
    codes = columns.encode_known_levels(column, variable.name, variable.levels)
    return np.where(codes < 0, np.nan, codes)


def _check_values(values: Matrix, variables: Sequence[Variable]) -> bool:
    """Reject infinite values and those above MAX_VALUE, and return whether none is missing."""
    flat = values.ravel(order="K")
    if not flat.size or (flat.size < 2**31 and linalg.dot(flat, flat) < MAX_VALUE**2):
        return True
    if max(np.fmax.reduce(flat), -np.fmin.reduce(flat)) <= MAX_VALUE:
        return not np.isnan(flat.max())
    for is_invalid, problem, remedy in (
        (np.isinf(values), "is infinite", "correct it or empty the cell"),
        (np.abs(values) > MAX_VALUE, f"is past the limit of {MAX_VALUE:g}", "rescale the column"),
    ):
        j = int(is_invalid.any(axis=0).argmax())
        columns.reject_rows(is_invalid[:, j], variables[j].name, problem, remedy)
    return not np.isnan(values).any()


def _is_value_placeholder(text: str) -> bool:
    """Whether `text` stands where a measurement would, as "<5" does."""
    is_unknown = missing_codes.is_unknown_word(text)
    return bool(is_unknown or _DETECTION_LIMIT.fullmatch(text) or _SPREADSHEET_ERROR.fullmatch(text))


def _is_mostly_numeric(column: ArrayLike) -> bool:
    """Whether a column of mixed values is more plausibly numbers with some invalid cells than a category."""
    numbers, is_text = columns.parse_numbers(column)
    numbers = numbers[np.isfinite(numbers)]
    text_counts = pd.Series(np.asarray(column, dtype=object)[is_text]).value_counts()
    numberlike_count = sum(n for text, n in text_counts.items() if columns.FORMATTED_NUMBER.fullmatch(str(text)))
    if len(numbers) and not any(_NUMERIC_RANGE.search(str(text)) for text in text_counts.index):
        numberlike_count += sum(n for text, n in text_counts.items() if _is_value_placeholder(str(text).strip()))
    has_majority = is_text.sum() - numberlike_count <= len(numbers) + numberlike_count
    return bool(has_majority or len(np.unique(numbers)) > max(len(text_counts), 5))


def _infer_levels(column: ArrayLike, name: str, is_declared: bool, declaration: MissingDeclaration) -> list[str]:
    """Return the levels of a column that is declared categorical or has no numeric type; none if it holds numbers."""
    is_declared = is_declared or columns.is_categorical(column)
    remedy = f"declare it with categorical=[{name!r}] (--categorical {name})"
    if not is_declared:
        if column.dtype.kind in "mM" or pd.api.types.infer_dtype(column) in ("date", "datetime", "time", "timedelta"):
            raise InputError(f"{name!r} holds dates; turn it into a number, or leave it out (--drop {name}).")
        if _is_mostly_numeric(column):
            remedy = f"{columns.DECLARE_MISSING_REMEDY}; if these are categories, {remedy}"
            columns.read_numbers(column, name, remedy=remedy)
            return []
    codes, levels = columns.encode_levels(column, name)
    for code, level in enumerate(levels):
        if _SPREADSHEET_ERROR.fullmatch(level):
            columns.reject_rows(codes == code, name, f"has the formula error {level!r}", columns.DECLARE_MISSING_REMEDY)
    if not is_declared:
        if NO_CODES not in declaration.get_codes(name):
            missing_codes.reject_placeholder_levels(name, codes, levels)
        columns.reject_spelling_variants(codes, levels, name, f"spell them alike or, if they differ, {remedy}")
        observed_count = np.count_nonzero(codes >= 0)
        if len(levels) > max(5, observed_count / 2):
            raise InputError(
                f"{name!r} has {len(levels):,} different texts in {observed_count:,} rows, like an identifier, a date "
                f"or free text; leave it out (--drop {name}), turn it into numbers, or {remedy}."
            )
    return levels
