"""The long table of features, streamed from Parquet into CSR matrices.

The first pass counts each row's entries, and the second fills the arrays. Large arrays are memory-mapped from an
anonymous temporary file, so only the pages in use are resident and no file is left behind.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.typing import NDArray
from scipy import sparse

from outlast import progress
from outlast.data.cohort.vocabulary import Vocabulary
from outlast.data.encoding.sparse_records import SparseRecords
from outlast.numerics.arrays import Index, Vector, compiled

BATCH_ROWS = 1 << 19
MIN_MAPPED_ENTRIES = 1 << 24


class _Batch(NamedTuple):
    """Entries of the feature table, and the lookup arrays that locate them. An index of -1 means not found."""

    subjects: Index  # of each entry, as are the next three
    periods: Index
    codes: Index
    values: Vector
    subject_offsets: Index  # the first row of each subject
    row_periods: Index
    number_columns: Index  # of each distinct code, as is the next
    code_columns: Index


def read_features(files: Sequence[Path], rows: pd.DataFrame, vocabulary: Vocabulary) -> SparseRecords:
    """Return the covariates in `vocabulary` for `rows`, which are sorted by subject and period."""
    row_values = rows[list(vocabulary.row_columns)].to_numpy(np.float32)
    offsets = np.zeros((2, len(rows) + 1), np.int64)  # the CSR row pointers of the numbers and of the codes
    offsets[0, 1:] = row_values.shape[1]
    no_indices = np.zeros(0, np.int32)
    for batch in _iter_batches(files, rows, vocabulary):
        _insert_entries(batch, offsets[:, 1:], no_indices, np.zeros(0, np.float32), no_indices)
    np.cumsum(offsets, axis=1, out=offsets)
    number_indices, code_indices = (allocate_array(size, np.int32) for size in offsets[:, -1])
    values, ones = (allocate_array(size, np.float32) for size in offsets[:, -1])
    cursors = offsets[:, :-1].copy()
    for column in range(row_values.shape[1]):
        number_indices[cursors[0]] = column
        values[cursors[0]] = row_values[:, column]
        cursors[0] += 1
    if offsets.any():
        for batch in _iter_batches(files, rows, vocabulary):
            _insert_entries(batch, cursors, number_indices, values, code_indices)
    ones[:] = 1
    indptr = offsets.astype(np.int32 if offsets.max() < 2**31 else np.int64)
    number_count = row_values.shape[1] + len(vocabulary.numbers)
    numbers = sparse.csr_array((values, number_indices, indptr[0]), shape=(len(rows), number_count))
    codes = sparse.csr_array((ones, code_indices, indptr[1]), shape=(len(rows), len(vocabulary.codes)))
    return SparseRecords(numbers, codes, vocabulary.names)


def _iter_batches(files: Sequence[Path], rows: pd.DataFrame, vocabulary: Vocabulary) -> Iterator[_Batch]:
    row_subjects, subject_ids = pd.factorize(rows["subject_id"])
    subject_offsets = np.searchsorted(row_subjects, np.arange(len(subject_ids) + 1))
    row_periods = rows["period"].to_numpy(np.int64, copy=True)
    numbers, codes = (pd.Index(names, dtype=object) for names in (vocabulary.numbers, vocabulary.codes))
    for file in progress.track_items(files, "Reading the cohort"):
        with pq.ParquetFile(file, read_dictionary=["code"]) as stream:
            for batch in stream.iter_batches(BATCH_ROWS):
                names = batch["code"].dictionary.to_numpy(zero_copy_only=False)
                number_columns = numbers.get_indexer(names)
                number_columns[number_columns >= 0] += len(vocabulary.row_columns)
                yield _Batch(
                    subject_ids.get_indexer(batch["subject_id"].to_pandas()), np.array(batch["period"], np.int64),
                    np.array(batch["code"].indices, np.int32), np.array(batch["value"], np.float32),
                    subject_offsets, row_periods, number_columns, codes.get_indexer(names),
                )  # fmt: skip


def allocate_array[Scalar: np.generic](size: int, dtype: type[Scalar]) -> NDArray[Scalar]:
    if size < MIN_MAPPED_ENTRIES:
        return np.empty(size, dtype)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # otherwise a full disk would cause SIGBUS on a later write
            os.posix_fallocate(file.fileno(), 0, int(size) * np.dtype(dtype).itemsize)
        return np.asarray(np.memmap(file, dtype, "w+", shape=size))


@compiled
def _insert_entries(batch: _Batch, cursors: Index, number_indices: Index, values: Vector, code_indices: Index) -> None:
    """Write each entry at its row's cursor, and advance the cursor. With empty output arrays, only advance it."""
    subjects, periods, codes, entry_values, subject_offsets, row_periods, number_columns, code_columns = batch
    should_write = len(number_indices) + len(code_indices) > 0
    for entry, subject in enumerate(subjects):
        if subject < 0:
            continue
        start, stop = subject_offsets[subject], subject_offsets[subject + 1]
        row = start + np.searchsorted(row_periods[start:stop], periods[entry])
        code = codes[entry]
        if row == stop or row_periods[row] != periods[entry] or not 0 <= code < len(code_columns):
            raise ValueError("a feature entry has no matching row or no code")
        if number_columns[code] >= 0 and not np.isnan(entry_values[entry]):
            if should_write:
                number_indices[cursors[0, row]] = number_columns[code]
                values[cursors[0, row]] = entry_values[entry]
            cursors[0, row] += 1
        elif code_columns[code] >= 0:
            if should_write:
                code_indices[cursors[1, row]] = code_columns[code]
            cursors[1, row] += 1
