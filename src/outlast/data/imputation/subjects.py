"""Missing values in start-stop rows, where another row of the same subject may hold the value."""

import numpy as np
import pandas as pd

from outlast.data.encoding.encoder import Encoder
from outlast.data.encoding.frame import Frame
from outlast.data.encoding.on_disk import DiskFrame
from outlast.data.outcome import Outcome
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.tables.genotypes import GenotypeTable
from outlast.numerics.arrays import Index, Vector


def find_subject_values(column: Vector, subject: Index) -> Vector | None:
    """Return each row's subject-level value (NaN if never observed), or None if `column` varies within a subject."""
    observed = ~np.isnan(column)
    by_subject = np.full(subject.max() + 1, np.nan)
    by_subject[subject[observed]] = column[observed]
    return by_subject[subject] if (by_subject[subject[observed]] == column[observed]).all() else None


def find_previous_values(column: Vector, subject: Index) -> Vector:
    """Return the last value observed in an earlier row of the same subject, or NaN. Rows are in order of time."""
    return pd.Series(column).groupby(subject).ffill().groupby(subject).shift().to_numpy()


def carry_values_forward(X: TableLike, encoder: Encoder) -> TableLike:
    """Fill each empty cell in one subject's rows from the row before, except where an empty cell means absent."""
    frame = Frame(X)
    table = frame.drop_columns([])
    if not isinstance(table, pd.DataFrame | np.ndarray) or not np.asarray(pd.isna(table)).any():
        return X
    table = pd.DataFrame(table)
    filled = table.ffill()
    indices = encoder.find_column_indices(frame)
    for j in encoder.presence:
        filled.isetitem(indices[j], table.iloc[:, indices[j]])
    return filled


def fill_subject_constants(frame: Frame, y: ArrayLike) -> tuple[Frame, list[str]]:
    """Copy each column that never varies within a subject of `y` to that subject's empty cells.

    Returns the table and the names of the columns that were filled. A column with one distinct value is a flag, which
    is constant only if it is never set after a subject's first row.
    """
    if not isinstance(y, Outcome) or y.subject is None or len(y) != frame.row_count or isinstance(frame, DiskFrame):
        return frame, []
    table = frame.drop_columns([])
    if isinstance(table, GenotypeTable):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame | np.ndarray):  # a cohort or a sparse matrix has no empty cells to fill
        return frame, []
    incomplete = np.flatnonzero(np.asarray(pd.isna(table)).any(axis=0))
    if not len(incomplete):
        return frame, []
    first_time = np.full(y.subject.max() + 1, np.inf)
    np.minimum.at(first_time, y.subject, y.time)
    is_later_row = y.time > first_time[y.subject]
    table = pd.DataFrame(table).copy(deep=False)
    names = []
    for index in incomplete.tolist():
        codes, distinct = pd.factorize(table.iloc[:, index])
        if len(distinct) == 1 and (codes[is_later_row] == 0).any():
            continue
        filled = find_subject_values(np.where(codes < 0, np.nan, codes), y.subject)
        if filled is not None and np.isnan(filled).sum() < np.count_nonzero(codes < 0):
            filled_codes = np.nan_to_num(filled, nan=-1).astype(np.intp)
            table.isetitem(index, distinct.array.take(filled_codes, allow_fill=True))
            names.append(frame.names[index])
    return (Frame(table), names) if names else (frame, [])
