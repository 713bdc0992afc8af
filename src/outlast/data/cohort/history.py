"""The stored table `history`, streamed from Parquet into the arrays from which rows are summarised.

The first pass counts each subject's records, and the second fills the arrays, which are mapped from a scratch file.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from outlast import progress
from outlast.data.cohort.features import BATCH_ROWS, allocate_array
from outlast.data.cohort.summaries import LAST_POSITION, History
from outlast.data.cohort.vocabulary import Vocabulary
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.parallel import map_row_blocks

_NO_TIME = np.iinfo(np.int64).min


class RowHistories(NamedTuple):
    """`history`, and each row's index of its subject and position in time.

    `source_count` counts the numbers and codes. `value_counts` has each number's plausible and implausible values.
    """

    history: History
    subjects: Index
    positions: Index
    source_count: int
    value_counts: Index


class _Batch(NamedTuple):
    """Records. A subject of -1 is not among the rows, and `codes` index a `_CodeTable`."""

    subjects: Index
    times: Index
    codes: Index
    values: Vector
    end_times: Index


class _CodeTable(NamedTuple):
    """What each code that a record can have is in the vocabulary. The last entry stands for every other code."""

    number_indices: Index  # -1 if it is not a number
    member_offsets: Index  # with `members`, the vocabulary's codes that it counts as, in CSR form
    members: Index


def read_history(
    files: Sequence[Path], rows: pd.DataFrame, vocabulary: Vocabulary, parents: pd.DataFrame, unit: int
) -> RowHistories:
    """Read the records of the subjects in `rows`. `parents` has the cohort's pairs (code, parent)."""
    subjects, subject_ids = pd.factorize(rows["subject_id"])
    cutoffs = rows["cutoff"].to_numpy(np.int64)
    origins = np.full(len(subject_ids), _NO_TIME)
    np.maximum.at(origins, subjects, cutoffs - LAST_POSITION)
    stored_limits = {} if vocabulary.history is None else vocabulary.history.limits
    limits = np.reshape([stored_limits.get(code, (-np.inf, np.inf)) for code in vocabulary.numbers], (-1, 2))
    offsets = np.zeros(len(origins) + 1, np.int64)
    first_positions = np.full(len(origins), LAST_POSITION)
    counts = np.zeros((len(limits), 2), np.int64)
    names, table = _build_code_table(vocabulary, parents)

    def scan_files(cursors: Index, keys: Index, values: Vector) -> None:
        counts[:] = 0
        for batch in _iter_batches(files, subject_ids, names):
            _insert_records(batch, table, origins, limits, cursors, keys, values, first_positions, counts)

    scan_files(offsets[1:], np.zeros(0, np.int64), np.zeros(0, np.float32))
    np.cumsum(offsets, out=offsets)
    keys, values = allocate_array(offsets[-1], np.int64), allocate_array(offsets[-1], np.float32)
    scan_files(offsets[:-1].copy(), keys, values)
    record_count = len(keys) // max(len(origins), 1)
    map_row_blocks(
        lambda block: _sort_records(offsets[block.start : block.stop + 1], keys, values), len(origins), record_count
    )
    window = 1 if vocabulary.history is None else vocabulary.history.window_seconds
    history = History(offsets, keys, values, first_positions, len(limits), window, unit)
    positions = np.maximum(cutoffs - origins[subjects], 0)
    source_count = len(limits) + len(vocabulary.codes)
    return RowHistories(history, subjects, positions, source_count, counts)


def _build_code_table(vocabulary: Vocabulary, parents: pd.DataFrame) -> tuple[pa.Array, _CodeTable]:
    """Return the codes and their table. The parents are those of the cohort and those that the vocabulary knows."""
    numbers, codes = (pd.Index(names, dtype=object) for names in (vocabulary.numbers, vocabulary.codes))
    known = {} if vocabulary.history is None else vocabulary.history.parents
    pairs = [(code, parent) for code, items in known.items() for parent in items]
    pairs += [(code, code) for code in (*numbers, *codes)]
    pairs += zip(parents["code"].tolist(), parents["parent"].tolist(), strict=True)
    children, members = np.array(pairs, object).reshape(-1, 2).T
    rows, names = pd.factorize(children)
    columns = codes.get_indexer(members)
    entries = np.ones(np.count_nonzero(columns >= 0), bool), (rows[columns >= 0], len(numbers) + columns[columns >= 0])
    matrix = sparse.csr_array(entries, shape=(len(names) + 1, len(numbers) + len(codes) + 1))
    number_indices = np.append(numbers.get_indexer(names), -1)
    table = _CodeTable(number_indices, matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64))
    return pa.array(names, pa.string()), table


def _iter_batches(files: Sequence[Path], subject_ids: pd.Index, names: pa.Array) -> Iterator[_Batch]:
    for file in progress.track_items(files, "Reading the cohort"):
        with pq.ParquetFile(file, read_dictionary=["code"]) as stream:
            for batch in stream.iter_batches(BATCH_ROWS):
                ids, codes = batch["subject_id"].dictionary_encode(), batch["code"]
                subjects = subject_ids.get_indexer(ids.dictionary.to_pandas())[ids.indices.to_numpy()]
                entries = (
                    pc.index_in(codes.dictionary, names).fill_null(len(names)).to_numpy()[codes.indices.to_numpy()]
                )
                times, end_times = (
                    np.array(batch[name].fill_null(_NO_TIME), np.int64) for name in ("time", "end_time")
                )
                yield _Batch(subjects, times, entries, np.array(batch["value"], np.float32), end_times)


@compiled
def _insert_records(
    batch: _Batch, table: _CodeTable, origins: Index, limits: Matrix, cursors: Index, keys: Index, values: Vector,
    first_positions: Index, counts: Index,
) -> None:  # fmt: skip
    """Write each record at its subject's cursor, and advance the cursor. With empty output arrays, only advance it."""
    for record, subject in enumerate(batch.subjects):
        if subject < 0:
            continue
        code, time, value = batch.codes[record], batch.times[record], batch.values[record]
        position = 0
        if time != _NO_TIME:
            position = max(time - origins[subject], 1)
            if position > LAST_POSITION:
                continue
            first_positions[subject] = min(first_positions[subject], position)
        number = table.number_indices[code]
        if number >= 0 and not np.isnan(value):
            is_plausible = limits[number, 0] <= value <= limits[number, 1]
            counts[number, 1 - is_plausible] += 1
            if is_plausible and len(keys):
                keys[cursors[subject]], values[cursors[subject]] = (number << 32) + position, value
            cursors[subject] += is_plausible
            continue
        duration = 0 if batch.end_times[record] == _NO_TIME else batch.end_times[record] - time
        for index in range(table.member_offsets[code], table.member_offsets[code + 1]):
            if len(keys):
                keys[cursors[subject]], values[cursors[subject]] = (table.members[index] << 32) + position, duration
            cursors[subject] += 1


@compiled
def _sort_records(offsets: Index, keys: Index, values: Vector) -> None:
    """Sort each subject's records by key and then by value, so that the order of the files changes no sum."""
    for subject in range(len(offsets) - 1):
        start, stop = offsets[subject], offsets[subject + 1]
        order = start + np.argsort(keys[start:stop], kind="mergesort")
        keys[start:stop], values[start:stop] = keys[order], values[order]
        for tied in range(start + 1, stop):
            while tied > start and keys[tied - 1] == keys[tied] and values[tied - 1] > values[tied]:
                values[tied - 1], values[tied] = values[tied], values[tied - 1]
                tied -= 1
