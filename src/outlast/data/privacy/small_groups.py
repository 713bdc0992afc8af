"""Find the levels and strata that have too few subjects for a default model file to describe them.

A small level makes some linear combination of the design's columns constant outside a few subjects: its own
indicator or, for a reference level, the sum of the other indicators. The covariance of that combination with another
column is those subjects' value of that column. These combinations are called private directions.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
lazy from scipy import sparse

from outlast.data.encoding.encoder import Encoder
from outlast.data.encoding.on_disk import DiskValues
from outlast.data.encoding.sparse_values import SparseValues
from outlast.data.encoding.terms import Factor, Term
from outlast.data.encoding.variables import fill_lazily
from outlast.errors import PrivacyWarning
from outlast.numerics import sparse_kernels
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.sparse_matrix import build_indicators

MIN_SUBJECTS = 5
KEEP_PRIVATE_REMEDY = "use a model saved with keep_private=True (outlast fit --keep-private)"
_MAX_ROWS_PER_SUBJECT = 20  # larger clusters, on average, may be sites
_MAX_SITES = 20  # more clusters than this may be subjects, however large
_SAMPLE_SIZES = (24, 160, 1200)  # rows that are screened, in turn, before a column is read in full
_MAX_ONE_HOT_WIDTH = 2000  # a wider table holds measurements, not encoded categories
_MAX_BLOCK_CELLS = 1 << 22
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class SmallGroups:
    """The groups of a training table that have fewer than MIN_SUBJECTS subjects.

    Attributes
    ----------
    columns
        The design columns that are private directions on their own.
    directions
        The other private directions, orthonormal, as design columns by directions.
    anchor
        A design row that equals every ordinary row in each private direction; empty if there is none.
    sparse_variables
        The numeric variables that fewer than MIN_SUBJECTS subjects have a value for.
    strata
        The codes of the small strata.
    last_time
        The longest follow-up outside the small strata; NaN if there is none.
    subject_count
        The number of subjects, counted no further than MIN_SUBJECTS.
    is_redacted
        Whether the model has already lost its summaries of these groups.
    """

    columns: Index
    directions: Matrix
    anchor: Vector
    sparse_variables: tuple[int, ...]
    strata: Index
    last_time: float
    subject_count: int
    is_redacted: bool = False

    @property
    def has_levels(self) -> bool:
        return bool(len(self.anchor))

    @property
    def involved_columns(self) -> Index:
        """The design columns in the support of any private direction."""
        return np.union1d(self.columns, np.flatnonzero(self.directions.any(axis=1)))

    def find_private_rows(self, design: Matrix) -> Mask:
        """Mark the rows that are in a small level. A missing value is in none."""
        difference = design - self.anchor
        tolerance = 1e-7 * (1 + np.abs(self.anchor))
        private = (np.abs(difference[:, self.columns]) > _TOLERANCE * np.abs(self.anchor[self.columns])).any(axis=1)
        for direction in self.directions.T:
            support = np.flatnonzero(direction)
            limit = (tolerance[support] + 1e-7 * np.abs(design[:, support])) @ np.abs(direction[support])
            private |= np.abs(difference[:, support] @ direction[support]) > limit
        return private


def find_small_groups(
    encoder: Encoder,
    values: Matrix | DiskValues,
    subject: Index | None,
    cluster: Index | None,
    strata: Index | None,
    time: Vector | None,
) -> SmallGroups:
    """Find the small levels and strata. `values` are the encoder's; the later arguments have one element per row.

    Without `subject`, small clusters count as subjects. So do many large ones, as a cohort's patients are, but only in
    levels: a stratum that is one large cluster is a site. Weights never add subjects.
    """
    level_subject = subject
    if subject is None and cluster is not None:
        cluster_count = len(pd.unique(cluster))
        if len(cluster) <= _MAX_ROWS_PER_SUBJECT * cluster_count:
            subject = cluster
        level_subject = cluster if cluster_count > _MAX_SITES else subject
    search = _PrivateDirectionSearch(encoder, values, level_subject)
    search.search_design()
    small_strata = np.zeros(0, np.intp)
    last_time = np.nan
    if strata is not None:
        is_small = is_small_group(count_subjects(strata, subject))
        small_strata = np.flatnonzero(is_small)
        if time is not None and is_small.any() and not is_small.all():
            last_time = float(time[~is_small[strata]].max())
    subject_count = min(len(values) if subject is None else len(pd.unique(subject)), MIN_SUBJECTS)
    basis = build_private_basis(len(encoder.column_names), search.column_values, search.combinations)
    return SmallGroups(*basis, tuple(search.sparse_variables), small_strata, last_time, subject_count)


def build_private_basis(
    width: int, column_values: dict[int, float], combinations: list[tuple[Index, Vector, float]]
) -> tuple[Index, Matrix, Vector]:
    """Return the `columns`, `directions` and `anchor` of `SmallGroups`, for a design with `width` columns.

    Parameters
    ----------
    column_values
        The value that ordinary rows have in each private column.
    combinations
        The columns, weights and ordinary value of each other private direction.
    """
    columns = np.array(sorted(column_values), np.intp)
    if not (column_values or combinations):
        return columns, np.zeros((0, 0)), np.zeros(0)
    anchor = np.zeros(width)
    anchor[columns] = [column_values[column] for column in columns.tolist()]
    vectors = np.zeros((width, len(combinations)))
    targets = np.zeros(len(combinations))
    for k, (support, weights, value) in enumerate(combinations):
        vectors[support, k] = weights
        targets[k] = value - weights @ anchor[support]
    vectors[columns] = 0.0
    directions = orthonormalize(vectors)
    if directions.size:
        anchor += directions @ np.linalg.lstsq(vectors.T @ directions, targets)[0]
    return columns, directions, anchor


def warn_of_omissions(omissions: Sequence[str], stacklevel: int) -> None:
    """Warn of what a default model file omits. `stacklevel` counts from the caller, as in `warnings.warn`."""
    remedy = "To keep everything, for private use, pass keep_private=True (--keep-private)."
    warnings.warn(" ".join([*omissions, remedy]), PrivacyWarning, stacklevel=stacklevel + 1)


def count_subjects(codes: Index, subject: Index | None, size: int = 0) -> Index:
    """Count the distinct subjects with each of at least `size` codes. Without `subject`, each row is a subject."""
    if subject is not None:
        stride = int(subject.max(initial=0)) + 1
        codes = pd.unique(codes.astype(np.int64) * stride + subject) // stride
    return np.bincount(codes, minlength=size)


def orthonormalize(vectors: Matrix) -> Matrix:
    """Return an orthonormal basis of the column space of `vectors`, with exact zeros outside its support."""
    rows = np.flatnonzero(np.abs(vectors).max(axis=1, initial=0.0) > _TOLERANCE)
    if not len(rows):
        return np.zeros((len(vectors), 0))
    left, singular_values, _ = np.linalg.svd(vectors[rows], full_matrices=False)
    basis = np.zeros((len(vectors), np.count_nonzero(singular_values > _TOLERANCE)))
    basis[rows] = left[:, : basis.shape[1]]
    return basis


def is_small_group(subject_counts: Index) -> Mask:
    return (subject_counts > 0) & (subject_counts < MIN_SUBJECTS)


def _find_majority_values(block: Matrix) -> Vector:
    """Return, for each column, the value that all but MIN_SUBJECTS - 1 rows have, if there is one, ignoring NaN.

    The median of 2 * MIN_SUBJECTS - 1 values is that value, so a complete table needs only its first rows.
    """
    first_rows = block[: 2 * MIN_SUBJECTS - 1]
    block = block if np.isnan(first_rows).any() else first_rows
    middle = np.count_nonzero(~np.isnan(block), axis=0) // 2
    return np.sort(block, axis=0)[middle, np.arange(block.shape[1])]


def _find_varying_columns(sample: Matrix) -> Mask:
    """Mark the columns that have MIN_SUBJECTS rows away from their mode, in a sample of distinct subjects."""
    observed = ~np.isnan(sample)
    minority_counts = np.count_nonzero(observed & (sample != _find_majority_values(sample)), axis=0)
    return (minority_counts >= MIN_SUBJECTS) & (np.count_nonzero(observed, axis=0) >= 2 * MIN_SUBJECTS)


def _find_one_hot_runs(sample: Matrix) -> Iterator[slice]:
    """Yield runs of adjacent 0/1 columns with a single 1 in nearly every row: a category that the user has encoded."""
    is_one = sample == 1
    is_binary = (is_one | (sample == 0) | np.isnan(sample)).all(axis=0)
    starts = np.flatnonzero(is_binary[:-1] & is_binary[1:] & ~(is_one[:, :-1] & is_one[:, 1:]).any(axis=0))
    # A run ends before the second 1 of any row, and must have enough ones by then.
    rows, columns = np.nonzero(is_one)
    limits, is_pair = np.full(len(is_binary), len(is_binary)), rows[1:] == rows[:-1]
    np.minimum.at(limits, columns[:-1][is_pair], columns[1:][is_pair])
    limits, totals = np.minimum.accumulate(limits[::-1])[::-1], np.r_[0, np.cumsum(is_one.sum(axis=0))]
    covered_counts = totals[limits[starts]] - totals[starts] + np.isnan(sample[:, starts]).sum(axis=0)
    for start in starts[len(sample) - covered_counts < MIN_SUBJECTS].tolist():
        covered = np.isnan(sample[:, start])
        stop = start
        while stop < len(is_binary) and is_binary[stop] and not (covered & is_one[:, stop]).any():
            covered |= is_one[:, stop]
            stop += 1
            if stop - start > 1 and np.count_nonzero(~covered) < MIN_SUBJECTS:
                yield slice(start, stop)


class _PrivateDirectionSearch:
    """Collects private directions, each with the value that ordinary rows have in it."""

    def __init__(self, encoder: Encoder, values: Matrix | DiskValues, subject: Index | None) -> None:
        self.encoder = encoder
        self.values = values
        self.subject = subject
        self.filled = fill_lazily(values, encoder.fill_values)
        self.column_values: dict[int, float] = {}
        self.combinations: list[tuple[Index, Vector, float]] = []
        self.sparse_variables: list[int] = []

    def search_design(self) -> None:
        encoder = self.encoder
        numbers = encoder.plain_variables.copy()
        for index, term in encoder.computed_terms.items():
            span = range(*encoder.term_bounds[index : index + 2])
            factor = term.factors[0]
            if len(term.factors) > 1 or factor.expression is not None or factor.basis is not None:
                self._search_term(term)
            elif (levels := encoder.variables[factor.sources[0]].levels) is None:
                numbers[index] = factor.sources[0]
            else:
                self._search_category(self.filled[:, factor.sources[0]], len(levels), span)
        if len(terms := np.flatnonzero(numbers >= 0)):
            self._search_numbers(numbers[terms], encoder.term_bounds[terms])
        for column, (variable, _) in enumerate(
            encoder.fill_values, len(encoder.column_names) - len(encoder.fill_values)
        ):
            self._search_category(np.isnan(self.values[:, variable]).astype(float), 2, range(column, column + 1))

    def _count_subjects(self, codes: Index, rows: Index | slice = slice(None), size: int = 0) -> Index:
        """Count the distinct subjects with each code. `codes` belong to the table's `rows`."""
        return count_subjects(codes, None if self.subject is None else self.subject[rows], size)

    @cached_property
    def _first_rows(self) -> Index | slice:
        return slice(None) if self.subject is None else np.flatnonzero(~pd.Series(self.subject).duplicated())

    def _draw_sample(self, size: int) -> Matrix:
        """Return the values of up to about `size` rows, each of a different subject."""
        if isinstance(self.values, np.ndarray | SparseValues):
            rows = np.arange(0, len(self.values), max(len(self.values) // size, 1))
            sample = self.values[rows]
        else:
            _, sample = next(self.values.iter_chunks(size))
            rows = np.arange(len(sample))
        return sample if self.subject is None else sample[np.unique(self.subject[rows], return_index=True)[1]]

    def _read_variables(self, variables: Index) -> Matrix:
        if isinstance(self.values, np.ndarray | SparseValues):
            return self.values[:, variables]  # `take` would first copy a column-major matrix whole
        return np.column_stack([self.values[:, j] for j in variables.tolist()])

    def _count_marked_subjects(self, marked: Mask) -> Index:
        """For each column of `marked`, count the distinct subjects with a marked row."""
        if self.subject is None:
            return np.count_nonzero(marked, axis=0)
        rows, columns = np.nonzero(marked)
        return self._count_subjects(columns, rows, marked.shape[1])

    def _find_nearly_constant(self, block: Matrix) -> tuple[Mask, Vector, Mask]:
        """Return which columns are constant outside a small group, their majority values, and which are sparse."""
        observed = ~np.isnan(block)
        majority = _find_majority_values(block[self._first_rows])
        is_sparse = is_small_group(self._count_marked_subjects(observed))
        is_private = is_sparse | is_small_group(self._count_marked_subjects(observed & (block != majority)))
        shared = np.flatnonzero(is_private & (majority != 0))
        majority[shared[self._count_marked_subjects(block[:, shared] == majority[shared]) < MIN_SUBJECTS]] = 0.0
        return is_private, majority, is_sparse

    def _search_numbers(self, variables: Index, columns: Index) -> None:
        """Search the numeric `variables`, which are the design's `columns` without transformation."""
        candidates = np.arange(len(variables))
        sizes: Sequence[int] = _SAMPLE_SIZES
        if isinstance(self.values, SparseValues):
            candidates, sizes = self._search_sparse_numbers(self.values, variables, columns), sizes[-1:]
        for size in sizes:
            sample = self._draw_sample(size)
            candidates = candidates[~_find_varying_columns(sample[:, variables[candidates]])]
            if not len(candidates) or len(self.values) < 4 * size:
                break
        step = max(_MAX_BLOCK_CELLS // len(self.values), 1)
        for start in range(0, len(candidates), step):
            part = candidates[start : start + step]
            is_private, majority, is_sparse = self._find_nearly_constant(self._read_variables(variables[part]))
            self.column_values |= zip(columns[part][is_private].tolist(), majority[is_private].tolist(), strict=True)
            self.sparse_variables += variables[part][is_sparse].tolist()
        for run in _find_one_hot_runs(sample[:, variables]) if len(variables) <= _MAX_ONE_HOT_WIDTH else ():
            total = sum((self.values[:, j] for j in variables[run].tolist()), np.zeros(len(self.values)))
            rows = np.flatnonzero(total == 0)
            if not (total > 1).any() and is_small_group(self._count_subjects(np.zeros_like(rows), rows, 1)[0]):
                self.combinations.append((columns[run], np.ones(len(columns[run])), 1.0))

    def _search_sparse_numbers(self, values: SparseValues, variables: Index, columns: Index) -> Index:
        """Search the sparse variables that are zero for an ordinary subject. Return the positions of the others."""
        entries, subject_count = values.entries, len(values)
        if self.subject is not None:
            pattern = sparse.csr_array((entries.data != 0, entries.indices, entries.indptr), entries.shape)
            codes = pd.factorize(self.subject)[0]
            subject_count = codes.max() + 1
            entries = build_indicators(codes, subject_count, np.ones(len(codes), bool)).T.tocsr() @ pattern
        positions = values.positions[variables]
        counts = sparse_kernels.sum_columns(entries.indices, entries.data, entries.shape[1])[0][
            np.maximum(positions, 0)
        ]
        is_decided = (positions >= 0) & (2 * counts < subject_count - 2 * MIN_SUBJECTS)
        self.column_values |= dict.fromkeys(columns[is_decided & is_small_group(counts)].tolist(), 0.0)
        return np.flatnonzero(~is_decided)

    def _search_category(self, codes: Vector, level_count: int, span: range) -> None:
        """Search a category's main effect, whose last `len(span)` levels have the columns in `span`."""
        rows = np.flatnonzero(~np.isnan(codes))
        is_small = is_small_group(self._count_subjects(codes[rows].astype(np.intp), rows, level_count))
        if not is_small.any():
            return
        columns = np.array(span)
        has_small_column = is_small[level_count - len(span) :]
        self.column_values |= dict.fromkeys(columns[has_small_column].tolist(), 0.0)
        ordinary = columns[~has_small_column]
        if len(ordinary) and (is_small[0] or len(span) == level_count):
            self.combinations.append((ordinary, np.ones(len(ordinary)), 1.0))

    def _search_term(self, term: Term) -> None:
        """Search an interaction, an expression or a basis expansion."""
        encoder = self.encoder
        sample = fill_lazily(self._draw_sample(_SAMPLE_SIZES[1]), encoder.fill_values)
        in_small_cell = self._mark_small_cells(term, sample)
        if in_small_cell.any():
            margins = [other for other in encoder.terms if set(other.sources) <= set(term.sources)]
            block = np.hstack([other.build_columns(self.filled, encoder.variables) for other in margins])
            columns = np.concatenate([encoder.term_columns[other.name] for other in margins])
            self._add_constant_combinations(block[~in_small_cell & ~np.isnan(block).any(axis=1)], columns)
        if not _find_varying_columns(term.build_columns(sample, encoder.variables)).all():
            is_private, majority, _ = self._find_nearly_constant(term.build_columns(self.filled, encoder.variables))
            columns = np.array(encoder.term_columns[term.name])
            self.column_values |= zip(columns[is_private].tolist(), majority[is_private].tolist(), strict=True)

    def _mark_small_cells(self, term: Term, sample: Matrix) -> Mask:
        """Mark the rows in a small cell of the table that crosses the term's discrete factors."""
        cells = np.zeros(len(self.values), np.intp)
        observed = np.ones(len(self.values), bool)
        for factor in term.factors:
            if (codes := self._encode_discrete(factor, sample)) is not None:
                observed &= codes >= 0
                cells = pd.factorize(cells * (codes.max() + 2) + codes + 1)[0]
        if not cells.any():
            return np.zeros(len(cells), bool)
        return observed & is_small_group(self._count_subjects(cells))[cells]

    def _encode_discrete(self, factor: Factor, sample: Matrix) -> Index | None:
        """Return codes of the values of `factor`, with -1 for missing, if it has no more values than a category."""
        for values in (sample, self.filled):
            block = factor.build_columns(values, self.encoder.variables)
            codes, distinct = pd.factorize(np.einsum("ij,j->i", block, np.sqrt(np.arange(block.shape[1]) + np.pi)))
            if len(distinct) > block.shape[1] + 1:
                return None
        return codes

    def _add_constant_combinations(self, block: Matrix, columns: Index) -> None:
        """Add every combination of the design's `columns` that is constant in `block`, their ordinary rows."""
        if not len(block):
            self.column_values |= dict.fromkeys(columns.tolist(), 0.0)
            return
        is_constant = (block == block[0]).all(axis=0)
        self.column_values |= zip(columns[is_constant].tolist(), block[0, is_constant].tolist(), strict=True)
        block, columns = block[:, ~is_constant], columns[~is_constant]
        mean, scale = block.mean(axis=0), block.std(axis=0)
        standardized = (block - mean) / scale
        variances, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(block))
        for eigenvector in eigenvectors.T[variances < 1e-11]:
            weights = np.where(np.abs(eigenvector) > 1e-7, eigenvector, 0.0) / scale
            weights /= np.linalg.norm(weights)
            self.combinations.append((columns, weights, float(weights @ mean)))
