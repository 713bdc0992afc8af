"""The options `unpenalized`, `randomized`, `blocks` and `covariance`, checked against the columns being fitted."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from outlast.data.encoding.term_names import TermNameIndex
from outlast.errors import InputError, format_list
from outlast.inference.config import Blocks, ColumnSelection, FitConfig
from outlast.inference.fitted_columns import FittedColumns
from outlast.io.input_types import TableLike
from outlast.io.parsing.columns import NameIndex
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix

SINGLE_BLOCK = "all"
REMAINDER_BLOCK = "other"
PATTERN_CHARACTERS = frozenset("*?[")


class KnownCovariance(NamedTuple):
    """The Cholesky factor of the population covariance of the fitted columns at `indices`."""

    indices: Index
    factor: Matrix


class PenaltyMask(NamedTuple):
    """What the options say of each fitted column.

    Attributes:
        unpenalised: The columns that no penalty shrinks.
        randomised: Those among them that were assigned at random.
        known: Any known covariance.
        blocks: Each column's index in `block_names`.
        block_names: The blocks that have a fitted column, which can be an unpenalised one.
        is_binary: The indicators.
    """

    unpenalised: Mask
    randomised: Mask
    known: KnownCovariance | None
    blocks: Index
    block_names: tuple[str, ...]
    is_binary: Mask

    @classmethod
    def from_config(cls, config: FitConfig, columns: FittedColumns) -> Self:
        selector = _ColumnSelector(columns)
        randomised = selector.select_unpenalised(config.randomized)
        unpenalised = randomised | selector.select_unpenalised(config.unpenalized)
        known = None if config.only_to_predict else _parse_covariance(config.covariance, columns, unpenalised)
        is_binary = columns.is_binary[columns.source]
        return cls(unpenalised, randomised, known, *_assign_blocks(config.blocks, selector), is_binary)


@dataclass(frozen=True)
class _ColumnSelector:
    """Resolves selections by term, by coefficient or by table position."""

    columns: FittedColumns

    def select_unpenalised(self, selection: ColumnSelection) -> Mask:
        """Return a mask of the fitted columns."""
        names = self._list_names(selection, "unpenalized and randomized take")
        keys = [self._lookup.names[self._lookup.require(name, " to leave unpenalised")] for name in names]
        return self._build_mask(keys)[self.columns.indices]

    def select_block(self, block_name: str, selection: ColumnSelection) -> Mask:
        """Return a mask of `columns.names`. Text that is no column's name can be a shell-style pattern of terms."""
        names = self._list_names(selection, f"Block {block_name!r} takes")
        if not names:
            raise InputError(f"Block {block_name!r} names no column; give it columns, or remove it from blocks.")
        keys: list[str] = []
        unknown_names: list[str] = []
        for name in names:
            if name in self._spans:
                keys.append(name)
            elif unknown_names:  # a search of other spellings takes time in proportion to the number of columns
                if NameIndex.find(self._lookup, name) is None and not PATTERN_CHARACTERS.intersection(name):
                    unknown_names.append(name)
            elif matches := self._find_matches(name):
                keys += matches
            else:
                unknown_names.append(name)
        if unknown_names:
            raise InputError(
                f"In block {block_name!r}, no covariate matches {format_list(unknown_names)}; the covariates are "
                f"{format_list(self.columns.encoder.term_columns, 12)}."
            )
        return self._build_mask(keys)

    @cached_property
    def _spans(self) -> dict[str, range]:
        """The indices into `columns.names` of each coefficient and term."""
        periods, term_spans = self.columns.periods, self.columns.encoder.term_columns
        if periods is not None:
            limits = np.searchsorted(periods.source, [(span.start, span.stop) for span in term_spans.values()])
            term_spans = {term: range(*pair) for term, pair in zip(term_spans, limits.tolist(), strict=True)}
        return {name: range(index, index + 1) for index, name in enumerate(self.columns.names)} | term_spans

    @cached_property
    def _lookup(self) -> TermNameIndex:
        return TermNameIndex(list(self._spans))

    def _list_names(self, selection: ColumnSelection, error_prefix: str) -> list[str]:
        if selection is None:
            return []
        table_names, names = self.columns.encoder.table_names, []
        for name in [selection] if isinstance(selection, str) or not isinstance(selection, Iterable) else selection:
            if isinstance(name, bool | np.bool_):
                raise InputError(f"{error_prefix} the names or positions of columns, not a mask.")
            is_position = isinstance(name, int | np.integer) and -len(table_names) <= name < len(table_names)
            names.append(table_names[int(name)] if is_position else str(name))
        return names

    def _find_matches(self, name: str) -> list[str]:
        if PATTERN_CHARACTERS.intersection(name):
            pattern = re.compile(fnmatch.translate(name))
            if matches := list(filter(pattern.match, self.columns.encoder.term_columns)):
                return matches
        return [] if (index := self._lookup.find(name)) is None else [self._lookup.names[index]]

    def _build_mask(self, keys: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.columns.names), dtype=bool)
        mask[[index for key in keys for index in self._spans[key]]] = True
        return mask


def _assign_blocks(blocks: Blocks, selector: _ColumnSelector) -> tuple[Index, tuple[str, ...]]:
    """Return the block code of each fitted column, and the names of the blocks that have one."""
    columns = selector.columns
    if blocks is None:
        return np.zeros(len(columns.indices), np.intp), (SINGLE_BLOCK,)
    block_names = list(blocks)
    codes = np.full(len(columns.names), len(blocks))
    for code, (name, selection) in enumerate(blocks.items()):
        mask = selector.select_block(name, selection)
        if (earlier_code := codes[mask].min(initial=len(blocks))) < code:
            shared_names = (columns.names[index] for index in np.flatnonzero(mask & (codes == earlier_code)))
            raise InputError(
                f"Blocks {block_names[earlier_code]!r} and {name!r} overlap in {format_list(shared_names)}; put each "
                "column in one block."
            )
        codes[mask] = code
    candidates = chain([REMAINDER_BLOCK], (f"{REMAINDER_BLOCK} {number}" for number in count(2)))
    block_names.append(next(name for name in candidates if name not in blocks))
    used_codes, fitted_codes = np.unique(codes[columns.indices], return_inverse=True)
    return fitted_codes, tuple(block_names[code] for code in used_codes)


def _parse_covariance(covariance: TableLike, columns: FittedColumns, unpenalised: Mask) -> KnownCovariance | None:
    """Validate `covariance`, which covers all coefficients or the penalised ones. A data frame is matched by name."""
    if covariance is None:
        return None
    if columns.periods is not None:
        raise InputError("covariance cannot go with periods, whose columns are not the same for every row.")
    width = len(columns.names)
    covered = np.delete(np.arange(width), columns.indices[unpenalised])
    has_labels = isinstance(covariance, pd.DataFrame) and not covariance.columns.equals(
        pd.RangeIndex(covariance.shape[1])
    )
    try:
        matrix = np.asarray(covariance, dtype=float)
    except TypeError, ValueError:
        raise InputError("covariance must be a square table of numbers.") from None
    if matrix.shape == (width, width):
        covered = np.arange(width)
    elif matrix.shape != (len(covered), len(covered)):
        alternative = (
            f", or {len(covered):,} x {len(covered):,} without the unpenalised ones" if unpenalised.any() else ""
        )
        raise InputError(
            f"covariance has the shape {matrix.shape}, but must be {width:,} x {width:,}, with a row and a column for "
            f"each coefficient{alternative}."
        )
    indices = np.flatnonzero(np.isin(columns.indices, covered))
    names = [columns.fitted_names[index] for index in indices]
    order = np.searchsorted(covered, columns.indices[indices])
    if has_labels and columns.encoder.has_names:
        lookup = NameIndex(list(map(str, covariance.columns)))
        order = np.array([lookup.require(name, " in covariance") for name in names])
    matrix = matrix[np.ix_(order, order)]
    if not np.isfinite(matrix).all():
        invalid = [names[index] for index in np.flatnonzero(~np.isfinite(matrix).all(axis=0))]
        raise InputError(f"covariance has missing or infinite values for {format_list(invalid)}; correct them.")
    scale = np.sqrt(np.abs(matrix.diagonal()))
    if (np.abs(matrix - matrix.T) > 1e-5 * np.outer(scale, scale)).any():
        raise InputError("covariance is not symmetric; its rows and columns must be in the same order.")
    factor = linalg.cholesky(matrix)
    is_independent = linalg.find_independent_columns(matrix, scale**2, factor)
    if factor is None or not is_independent.all():
        raise InputError(
            f"covariance is not positive definite, from {names[int(is_independent.argmin())]!r} on. It must be the "
            "population's: one estimated from fewer patients than covariates cannot be used."
        )
    # A correlation matrix passed for covariates in other units would silently give wrong tests.
    ratio = np.median(columns.imputer.variance[columns.source[indices]] / scale**2)
    if not 2 / 3 < ratio < 3 / 2:
        raise InputError(
            f"The covariates' variances are typically {ratio:.2g} times those on the diagonal of covariance. Give it "
            "in the covariates' own units."
        )
    return KnownCovariance(indices, factor)
