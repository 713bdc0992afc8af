"""The network's inputs from a table or sparse matrix: scaled values, missingness masks and sparse codes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from outlast.data.encoding import Encoder, Frame, fit_encoder
from outlast.data.encoding.sparse_records import (
    LazyMatrix,
    RecordMatrix,
    SparseRecords,
    densify_numbers,
    select_columns,
)
from outlast.data.ordering import compute_column_order
from outlast.errors import InputError
from outlast.io.input_types import TableLike
from outlast.io.parsing import columns
from outlast.io.parsing.missing_codes import mark_values_as_real
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.parallel import map_row_blocks

KNOT_LEVELS = np.linspace(0.005, 0.995, 64)
MAX_Z_SCORE = 8.0
MIN_DENSE_FRACTION = 0.2  # of rows with a stored value, for a sparse matrix's column to be treated as dense
MAX_SCALING_ROWS = 100_000  # of a cohort, from which quantiles are estimated
MAX_COUNTED_ROWS = 1_000_000  # of a cohort with histories, in which the subjects with each code are counted
CHUNK_CELLS = 1 << 19  # of features that are computed at a time
MIN_CHUNK_ROWS = 512
COUNTED_CHUNK_ROWS = 50_000
HALF_SCALE_PREVALENCE = 0.04  # the fraction of subjects at which a cohort's code is scaled by one half


class Covariates(NamedTuple):
    """The encoder's values, with NaN where missing, and the sparse codes if there are any.

    A cohort's `values` are a lazy matrix, or a sparse one whose unstored entries are missing.
    """

    values: Matrix | RecordMatrix
    codes: RecordMatrix | None

    @property
    def row_count(self) -> int:
        return self.values.shape[0]

    @property
    def is_cohort(self) -> bool:
        return not isinstance(self.values, np.ndarray)

    @property
    def dense_values(self) -> Matrix:
        """`values` itself, unless it is a cohort's."""
        return densify_numbers(self.values)

    def to_dense(self) -> Covariates:
        """Return dense values, and codes in CSR form."""
        codes = None if self.codes is None else self.codes.tocsr()
        return Covariates(self.dense_values, codes)


class LazyFeatures(NamedTuple):
    """A cohort's feature matrix, computed by batch because it would not fit in memory."""

    preprocessor: Preprocessor
    values: RecordMatrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.preprocessor.layout.width

    def take(self, rows: Index, axis: int = 0, out: Matrix | None = None, mode: str = "") -> Matrix:
        """As for an array. The rows are computed in chunks whose intermediate results fit in the processor's cache."""
        width, indices = self.shape[1], rows.ravel()
        out = np.empty((*rows.shape, width), np.float32) if out is None else out
        flat, size = out.reshape(len(indices), width), max(CHUNK_CELLS // max(width, 1), MIN_CHUNK_ROWS)

        def fill_block(block: slice) -> None:
            for start in range(block.start, block.stop, size):
                chunk = slice(start, min(start + size, block.stop))
                flat[chunk] = self.preprocessor.compute_features(densify_numbers(self.values[indices[chunk]]))

        map_row_blocks(fill_block, len(indices), width)
        return out


class FeatureLayout(NamedTuple):
    """The feature columns are, in order: numeric z-scores, level indicators, numeric ranks, and missingness masks.

    In the masks, numeric variables precede categorical ones. `is_binary` has an entry for each numeric variable.
    """

    is_binary: tuple[bool, ...]
    level_counts: tuple[int, ...]
    code_count: int

    @property
    def numeric_count(self) -> int:
        return len(self.is_binary)

    @property
    def variable_count(self) -> int:
        return self.numeric_count + len(self.level_counts)

    @property
    def rank_start(self) -> int:
        """The number of z-scores and indicators, which are the columns of a linear model."""
        return self.numeric_count + sum(self.level_counts)

    @property
    def mask_start(self) -> int:
        return self.rank_start + self.numeric_count

    @property
    def width(self) -> int:
        return self.mask_start + self.variable_count

    @property
    def level_slices(self) -> list[slice]:
        """The indicator columns of each categorical variable."""
        return [slice(*ends) for ends in pairwise(np.cumsum([self.numeric_count, *self.level_counts]).tolist())]

    @property
    def variable_indices(self) -> Index:
        """The variable of each feature column before the masks."""
        numeric, categorical = np.split(np.arange(self.variable_count), [self.numeric_count])
        return np.concatenate((numeric, np.repeat(categorical, self.level_counts), numeric))


@dataclass(frozen=True)
class Preprocessor:
    """The fitted transformation of the columns.

    Attributes
    ----------
    knots
        The quantiles of each numeric variable.
    centre
        The mean of each numeric variable and of each level's indicator, so that a missing value is encoded as zero.
    dense_columns
        The columns of a sparse matrix that the encoder reads; the others are codes. For a cohort, the columns of its
        numbers that the encoder reads, or empty for all.
    code_scale
        For each column of a sparse matrix, the factor that scales it into [-1, 1]; zero if it is not a code.
    binary_values
        Each numeric variable's two values, or NaN if it has more. Empty in files that predate it.
    sparse_variables
        The numeric variables observed for fewer than five subjects. If `is_redacted`, they count as missing.
    usually_missing
        The variables that most training rows lack. None in files that predate it.
    """

    encoder: Encoder
    knots: Matrix
    centre: Vector
    scale: Vector
    dense_columns: Index
    code_scale: Vector
    binary_values: Matrix = field(default_factory=lambda: np.zeros((0, 2)))
    sparse_variables: tuple[int, ...] = ()
    is_redacted: bool = False
    usually_missing: tuple[int, ...] | None = None

    @cached_property
    def feature_order(self) -> Index:
        """The variable indices, with numeric variables first."""
        return np.argsort([variable.levels is not None for variable in self.encoder.variables], kind="stable")

    @cached_property
    def table_order(self) -> Index:
        """The variable indices, in the column order of the user's table."""
        positions = {name: position for position, name in enumerate(self.encoder.table_names)}
        return np.argsort([positions[variable.name] for variable in self.encoder.variables])

    @cached_property
    def layout(self) -> FeatureLayout:
        counts = tuple(len(variable.levels) for variable in self.encoder.variables if variable.levels is not None)
        return FeatureLayout(tuple(np.isfinite(self._binary_pairs[:, 0]).tolist()), counts, len(self.code_scale))

    def sort_variables(self, values: Matrix) -> tuple[Preprocessor, Matrix]:
        """Order the variables by content, so that their initial weights do not depend on the table's column order."""
        level_counts = np.array([len(variable.levels or ()) for variable in self.encoder.variables])
        # Grouping by type gives every fold of a table the same layout, which then compiles once.
        is_continuous = np.isnan(_find_binary_values(values)[:, 0])
        order = np.lexsort((compute_column_order(values).argsort(), is_continuous, level_counts))
        encoder = replace(self.encoder, variables=tuple(self.encoder.variables[index] for index in order))
        return replace(self, encoder=encoder), values.take(order, axis=1)

    def fit_scaling(self, values: Matrix) -> Preprocessor:
        summaries, frequencies = [], []
        for column, variable in zip(values.T, self.encoder.variables, strict=True):
            observed = column[~np.isnan(column)]
            if variable.levels is None:
                summaries.append(_summarize_values(observed))
            else:
                frequencies.append(np.bincount(observed.astype(int), None, len(variable.levels)) / (len(observed) or 1))
        return replace(
            self,
            knots=np.reshape([knots for knots, _, _ in summaries], (-1, len(KNOT_LEVELS))),
            centre=np.concatenate([[mean for _, mean, _ in summaries], *frequencies]),
            scale=np.array([scale for _, _, scale in summaries]),
            binary_values=_find_binary_values(values)[self.feature_order[: len(summaries)]],
            usually_missing=tuple(np.flatnonzero(2 * np.isnan(values).sum(axis=0) > len(values)).tolist()),
        )

    def read_covariates(self, X: TableLike) -> Covariates:
        """Encode `X`. A level that was absent from training counts as missing."""
        code_count = len(self.code_scale)
        if isinstance(X, SparseRecords):
            return self._read_records(X)
        if not code_count:
            with columns.allow_unseen_levels():
                return Covariates(self.encoder.read_values(Frame(X)), None)
        matrix = _validate_sparse(X if sparse.issparse(X) else Frame(X).to_matrix(range(len(Frame(X).names))))
        if matrix.shape[1] != code_count:
            raise InputError(f"X has {matrix.shape[1]:,} columns, but the model was fitted on {code_count:,}.")
        values = np.zeros((matrix.shape[0], 0))
        if len(self.dense_columns):
            values = self.encoder.read_values(Frame(_extract_columns(matrix, self.dense_columns)))
        return Covariates(values, _scale_codes(matrix, self.code_scale))

    def build_features(self, values: Matrix | RecordMatrix) -> Matrix | LazyFeatures:
        return self.compute_features(values) if isinstance(values, np.ndarray) else LazyFeatures(self, values)

    def compute_features(self, values: Matrix) -> Matrix:
        if self.is_redacted:
            values = values.copy()
            values[:, self.sparse_variables] = np.nan
        layout, order = self.layout, self.feature_order
        features = np.zeros((len(values), layout.width), dtype=np.float32)
        features[:, layout.mask_start :] = np.isnan(values)[:, order]
        numeric = np.ascontiguousarray(values.take(order[: layout.numeric_count], axis=1))
        _fill_numeric(numeric, self.centre, self.scale, self.knots, self._knot_ranks, layout.rank_start, features)
        for index, levels in zip(order[layout.numeric_count :], layout.level_slices, strict=True):
            column = values[:, index, None]
            indicators = column == np.arange(levels.stop - levels.start)
            features[:, levels] = (indicators - self.centre[levels]) * ~np.isnan(column)
        return features

    def fill_missing(self, values: Matrix, expected: Matrix) -> dict[str, Vector]:
        """Return the user's columns, with missing values decoded from `expected` z-scores and probabilities."""
        layout, filled = self.layout, {}
        for position, index in enumerate(self.feature_order):
            variable, column = self.encoder.variables[index], values[:, index]
            if variable.levels is not None:
                estimate = expected[:, layout.level_slices[position - layout.numeric_count]].argmax(axis=1)
            elif layout.is_binary[position] and self.scale[position] > 0:
                low, high = self._binary_pairs[position]
                estimate = low + (high - low) * expected[:, position]
            else:
                estimate = self.centre[position] + self.scale[position] * expected[:, position]
            column = np.where(np.isnan(column), estimate, column)
            if variable.levels is not None:
                column = np.array(variable.levels, dtype=object)[column.astype(int)]
            filled[variable.name] = column
        return {name: filled[name] for name in self.encoder.table_names if name in filled}

    def build_missing_row(self) -> Covariates:
        codes = sparse.csr_array((1, len(self.code_scale)), dtype=np.float32) if len(self.code_scale) else None
        return Covariates(np.full((1, len(self.encoder.variables)), np.nan), codes)

    def _read_records(self, X: SparseRecords) -> Covariates:
        indices = self.dense_columns if len(self.dense_columns) else np.arange(X.numbers.shape[1])
        names = tuple(X.names[index] for index in indices if index < X.numbers.shape[1])
        if names != self.encoder.table_names or X.codes.shape[1] != len(self.code_scale):
            raise InputError("These covariates are not in the model's vocabulary; give it the cohort itself.")
        values = select_columns(X.numbers, indices) if len(self.dense_columns) else X.numbers
        if not len(self.code_scale):
            return Covariates(values, None)
        if isinstance(X.codes, LazyMatrix):
            return Covariates(values, X.codes.scale_columns(self.code_scale))
        arrays = self.code_scale.astype(np.float32)[X.codes.indices], X.codes.indices, X.codes.indptr
        return Covariates(values, sparse.csr_array(arrays, shape=X.codes.shape))

    @cached_property
    def _binary_pairs(self) -> Matrix:
        """`binary_values`. Files that predate it treated only 0 and 1 as binary."""
        if len(self.binary_values):
            return self.binary_values
        return np.where(np.isin(self.knots, (0, 1)).all(axis=1, keepdims=True), [0.0, 1.0], np.nan)

    @cached_property
    def _knot_ranks(self) -> Matrix:
        """The rank of each knot, standardised to mean zero and variance one. Tied knots get their mean rank."""
        tie_groups = (np.unique(knots, return_inverse=True)[1] for knots in self.knots)
        ranks = [(np.bincount(group, KNOT_LEVELS - 0.5) / np.bincount(group))[group] for group in tie_groups]
        return np.reshape(ranks, self.knots.shape) * np.sqrt(12)


EMPTY_PREPROCESSOR = Preprocessor(
    Encoder((), None, (), True), np.zeros((0, len(KNOT_LEVELS))), np.zeros(0), np.zeros(0), np.zeros(0, np.intp),
    np.zeros(0),
)  # fmt: skip


def infer_columns(
    X: TableLike, categorical: Sequence[str] | None = None, exclude: Collection[int] = ()
) -> tuple[Preprocessor, Covariates]:
    """Infer the type of each column. `fit_scaling` completes the preprocessor."""
    if not sparse.issparse(X):
        encoder, values, _ = fit_encoder(Frame(X), None, categorical, None, exclude)
        return replace(EMPTY_PREPROCESSOR, encoder=encoder), Covariates(values, None)
    matrix = _validate_sparse(X)
    row_count, column_count = matrix.shape
    is_dense = np.bincount(matrix.indices, minlength=column_count) >= MIN_DENSE_FRACTION * row_count
    is_dense[matrix.indices[np.isnan(matrix.data)]] = True
    maxima = np.zeros(column_count)
    np.fmax.at(maxima, matrix.indices, np.abs(matrix.data))
    code_scale = np.divide(1, maxima, out=np.zeros(column_count), where=~is_dense & (maxima > 0))
    preprocessor, values = EMPTY_PREPROCESSOR, np.zeros((row_count, 0))
    if is_dense.any():
        preprocessor, covariates = infer_columns(_extract_columns(matrix, np.flatnonzero(is_dense)), categorical)
        values = covariates.dense_values
    preprocessor = replace(preprocessor, dense_columns=np.flatnonzero(is_dense), code_scale=code_scale)
    return preprocessor, Covariates(values, _scale_codes(matrix, code_scale))


def fit_cohort_preprocessor(
    X: SparseRecords, subject: Index, is_training: Mask, number_indices: Index | None = None
) -> Preprocessor:
    """Scale rare codes down, since each nearly identifies a few subjects whose many rows share one outcome.

    With `number_indices`, the network reads only those columns of `X.numbers`.
    """
    rows = np.flatnonzero(is_training)
    preprocessor = EMPTY_PREPROCESSOR
    if len(indices := np.arange(X.numbers.shape[1]) if number_indices is None else number_indices):
        sample = densify_numbers(select_columns(X.numbers[thin_rows(rows, MAX_SCALING_ROWS)], indices))
        preprocessor = infer_columns(_build_table([X.names[j] for j in indices], sample))[0].fit_scaling(sample)
    if number_indices is not None:
        preprocessor = replace(preprocessor, dense_columns=number_indices)
    rows = rows[subject[rows].argsort(kind="stable")]
    if isinstance(X.codes, LazyMatrix):
        rows = thin_rows(rows, MAX_COUNTED_ROWS)
    counts, last_subjects = np.zeros(X.codes.shape[1]), np.full(X.codes.shape[1], -1)
    for chunk in np.array_split(rows, 1 + len(rows) // COUNTED_CHUNK_ROWS):
        codes = X.codes[chunk].tocsr()
        _count_code_subjects(subject[chunk], codes.indptr, codes.indices, last_subjects, counts)
    half_scale_count = max(HALF_SCALE_PREVALENCE * len(np.unique(subject[rows])), 20)
    return replace(preprocessor, code_scale=counts / (counts + half_scale_count))


def thin_rows(rows: Index, max_count: int) -> Index:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    return rows[:: -(-len(rows) // max_count)]


@compiled
def _fill_numeric(
    values: Matrix, centre: Vector, scale: Vector, knots: Matrix, ranks: Matrix, rank_start: int, features: Matrix
) -> None:
    """Write the z-score and the interpolated rank of each observed value into `features`."""
    for row in range(len(values)):
        for j in range(values.shape[1]):
            value = values[row, j]
            if scale[j] > 0 and not np.isnan(value):
                features[row, j] = min(max((value - centre[j]) / scale[j], -MAX_Z_SCORE), MAX_Z_SCORE)
                position, width = 0, knots.shape[1]  # a binary search without branches, which would be mispredicted
                while width > 1:
                    position += (knots[j, position + width // 2 - 1] <= value) * (width // 2)
                    width -= width // 2
                position += knots[j, position] <= value
                low, high = max(position - 1, 0), min(position, knots.shape[1] - 1)
                fraction = 0.0 if low == high else (value - knots[j, low]) / (knots[j, high] - knots[j, low])
                features[row, rank_start + j] = ranks[j, low] + fraction * (ranks[j, high] - ranks[j, low])


@compiled
def _count_code_subjects(subjects: Index, indptr: Index, codes: Index, last_subjects: Index, counts: Vector) -> None:
    """Add to `counts` the subjects that have each code. The rows must be sorted by subject, across calls too."""
    for row, subject in enumerate(subjects):
        for code in codes[indptr[row] : indptr[row + 1]]:
            counts[code] += last_subjects[code] != subject
            last_subjects[code] = subject


def _summarize_values(values: Vector) -> tuple[Vector, float, float]:
    """Return the quantiles, and the winsorised mean and standard deviation. The last is zero for a constant."""
    if not len(values):
        return np.zeros(len(KNOT_LEVELS)), 0.0, 0.0
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    clipped = np.clip(values, low - 3 * (high - low), high + 3 * (high - low)) if high > low else values
    scale = float(clipped.std())
    is_constant = scale <= 1e-12 * np.abs(clipped).max()
    return np.quantile(values, KNOT_LEVELS, method="nearest"), float(clipped.mean()), 0.0 if is_constant else scale


def _find_binary_values(values: Matrix) -> Matrix:
    low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    is_binary = (low < high) & ~((low < values) & (values < high)).any(axis=0)
    return np.where(is_binary[:, None], np.c_[low, high], np.nan)


def _validate_sparse(X: TableLike) -> sparse.csr_array:
    matrix = sparse.csr_array(X, dtype=float)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    if len(infinite := np.flatnonzero(np.isinf(matrix.data))):
        row = np.searchsorted(matrix.indptr, infinite[0], side="right")
        raise InputError(f"'x{matrix.indices[infinite[0]]}' is infinite in row {row}; correct it.")
    return matrix


def _scale_codes(matrix: sparse.csr_array, code_scale: Vector) -> sparse.csr_array:
    data = np.clip(np.nan_to_num(matrix.data) * code_scale[matrix.indices], -MAX_Z_SCORE, MAX_Z_SCORE)
    codes = sparse.csr_array((data.astype(np.float32), matrix.indices.copy(), matrix.indptr.copy()), matrix.shape)
    codes.eliminate_zeros()
    return codes


def _extract_columns(matrix: sparse.csr_array, indices: Index) -> pd.DataFrame:
    return _build_table([f"x{index}" for index in indices], matrix[:, indices].toarray())


def _build_table(names: Sequence[str], values: Matrix) -> pd.DataFrame:
    return mark_values_as_real(pd.DataFrame(values, columns=list(names)))
