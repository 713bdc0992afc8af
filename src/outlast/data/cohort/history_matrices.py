"""The covariates of rows that know their history, as matrices that are computed only for the rows in use."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from outlast.data.cohort.history import RowHistories
from outlast.data.cohort.summaries import NEVER_MISSING, Summary, fill_dense_rows, fill_sparse_rows
from outlast.data.cohort.vocabulary import Columns, Vocabulary
from outlast.data.encoding.sparse_records import LazyMatrix, SparseRecords
from outlast.io.notes import NoteTemplate, emit_warnings
from outlast.numerics.arrays import Index, Matrix, RowSelection, Vector
from outlast.numerics.parallel import map_row_blocks

MAX_IMPLAUSIBLE_FRACTION = 0.1  # of a code's values; more are reported
SLOPE_WEIGHT = 0.25  # on its frequency, when a regression's covariates are selected
_CELLS_PER_ROW = 100  # the work of summarising a row, for the choice of threads
_IMPLAUSIBLE_VALUES = NoteTemplate(
    "implausible_values",
    "Ignored, being far outside the training values: {count:,} of the {total:,} values of {code!r}, whose plausible "
    "range is {low:g} to {high:g}. Check their unit.",
    is_warning=True,
)


@dataclass(frozen=True, eq=False)
class HistoryMatrix(LazyMatrix):
    """The `columns` of the `rows` of `histories`, each times its `scale`. `row_values` are the rows' own columns."""

    histories: RowHistories
    row_values: Matrix
    rows: Index
    columns: Columns
    row_columns: Index  # each column's index in `row_values`, if it has no source
    scale: Vector
    _entries_per_row: list[float] = field(default_factory=lambda: [0.0])  # in the last result, shared by all selections

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.scale)

    def __getitem__(self, rows: RowSelection) -> Self:
        matrix = replace(self, rows=self.rows[rows])
        vars(matrix)["_column_table"] = self._column_table
        return matrix

    def select_columns(self, indices: Index) -> Self:
        columns = Columns(self.columns.source[indices], self.columns.summary[indices])
        return replace(self, columns=columns, row_columns=self.row_columns[indices], scale=self.scale[indices])

    def scale_columns(self, factors: Vector) -> Self:
        return replace(self, scale=self.scale * factors)

    def toarray(self) -> Matrix:
        history, subjects, positions = self.histories[:3]
        result = np.empty(self.shape)
        result[:] = np.where(np.isin(self.columns.summary, NEVER_MISSING), 0.0, np.nan)
        is_own = self.columns.source < 0
        result[:, is_own] = self.row_values[self.rows][:, self.row_columns[is_own]]
        table = self._column_table[: self.columns.source.max(initial=-1) + 1]

        def fill_block(block: slice) -> None:
            fill_dense_rows(history, subjects[self.rows[block]], positions[self.rows[block]], table, result[block])

        if len(table):
            map_row_blocks(fill_block, len(result), _CELLS_PER_ROW)
        return result

    def tocsr(self) -> sparse.csr_array:
        history, subjects, positions = self.histories[:3]
        inputs = history, subjects[self.rows], positions[self.rows], self._column_table, self.scale
        indptr = np.zeros(len(self.rows) + 1, np.int64)
        count = int(1.1 * self._entries_per_row[0] * len(self.rows))
        while True:
            indices, data = np.empty(count, np.int32), np.empty(count, np.float32)
            fill_sparse_rows(*inputs, indptr, indices, data)
            if indptr[-1] <= count:
                break
            count = int(indptr[-1])
        self._entries_per_row[0] = indptr[-1] / max(len(self.rows), 1)
        indptr = indptr.astype(np.int32 if indptr[-1] < 2**31 else np.int64)
        return sparse.csr_array((data[: indptr[-1]], indices[: indptr[-1]], indptr), shape=self.shape)

    def list_arrays(self) -> list[Vector]:
        history, subjects, positions = self.histories[:3]
        return [
            history.keys,
            history.values,
            subjects,
            positions,
            self.row_values,
            self.rows,
            *self.columns,
            self.scale,
        ]

    @cached_property
    def _column_table(self) -> Index:
        """The column of each source and summary, or -1."""
        source, summary = self.columns
        table = np.full((self.histories.source_count, len(Summary)), -1, np.int32)
        table[source[source >= 0], summary[source >= 0]] = np.flatnonzero(source >= 0)
        return table


def build_covariates(histories: RowHistories, rows: pd.DataFrame, vocabulary: Vocabulary) -> SparseRecords:
    """Return the covariates of `rows`, whose records are `histories`. Warn of numbers with many implausible values."""
    assert vocabulary.history is not None
    history, columns = histories.history, vocabulary.columns
    lengths = np.maximum(histories.positions - history.first_positions[histories.subjects], 0) / history.unit
    row_values = np.c_[rows[list(vocabulary.row_columns)].to_numpy(np.float32), lengths.astype(np.float32)]
    row_columns = np.cumsum(columns.source < 0) - 1
    matrix = HistoryMatrix(histories, row_values, np.arange(len(rows)), columns, row_columns, np.ones(len(row_columns)))
    numbers, codes = map(matrix.select_columns, np.split(np.arange(len(row_columns)), [vocabulary.dense_count]))
    emit_warnings([
        _IMPLAUSIBLE_VALUES(count=count, total=kept + count, code=code, low=low, high=high)
        for code, (kept, count) in zip(vocabulary.numbers, histories.value_counts.tolist(), strict=True)
        if count > MAX_IMPLAUSIBLE_FRACTION * (kept + count)
        for low, high in [vocabulary.history.limits[code]]
    ])  # fmt: skip
    sources = pd.Index(vocabulary.sources)
    is_slope = (columns.summary == Summary.SLOPE) & ~sources.isin(vocabulary.history.binary_numbers)
    weights = np.isin(columns.summary, (Summary.LAST, Summary.EVER)) + SLOPE_WEIGHT * is_slope
    weights[sources.isin(vocabulary.history.groups)] = 0
    return SparseRecords(numbers, codes, vocabulary.names, weights, _rank_columns(vocabulary))


def tabulate_latest_values(records: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Return (subject_id, period, code, value) for every code that each of `rows` has had, with its last value."""
    records = records.assign(time=records["time"].fillna(-np.inf))
    means = records.astype({"value": float}).groupby(["subject_id", "code", "time"], as_index=False)["value"].mean()
    pairs = rows[["subject_id", "period", "cutoff"]].merge(means, on="subject_id").query("time <= cutoff")
    latest = pairs.sort_values("time").groupby(["subject_id", "period", "code"], as_index=False)["value"].last()
    return latest.astype({"value": np.float32})


def _rank_columns(vocabulary: Vocabulary) -> Index:
    """Order the dense columns by how often they are useful: the main summaries of the frequent codes come first."""
    source, summary = (values[: vocabulary.dense_count] for values in vocabulary.columns)
    costs = np.full(len(Summary), 16.0)
    costs[[Summary.MEAN, Summary.LAST, Summary.TIME_SINCE, Summary.RECENT_COUNT, Summary.SLOPE]] = 1, 2, 8, 8, 8
    ranks = np.where(source < len(vocabulary.numbers), source, source - len(vocabulary.numbers)) + 1
    return np.argsort(ranks * costs[summary], kind="stable")
