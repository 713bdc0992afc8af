"""Tables too large for memory, which the encoder reads a column at a time, and their values in a scratch file."""

from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np

from outlast.data.encoding.frame import Frame
from outlast.data.encoding.sparse_records import SparseRecords
from outlast.io.input_types import ArrayLike
from outlast.io.scratch import ScratchSpace
from outlast.io.tables.parquet import ParquetTable
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

_MAX_DENSE_CELLS = 1 << 23  # of a cohort in memory at a time

type _ColumnKey = tuple[Index | Mask | slice, int]


class DiskValues:
    """A column-major matrix in a scratch file. `[rows, j]` reads or writes a column, and `[mask]` copies rows."""

    def __init__(self, row_count: int, width: int, scratch: ScratchSpace) -> None:
        scratch.require_space(8 * row_count * width)
        self.shape = (row_count, width)
        self._scratch = scratch
        self._file = scratch.create_file()

    def __len__(self) -> int:
        return self.shape[0]

    @overload
    def __getitem__(self, key: _ColumnKey) -> Vector: ...
    @overload
    def __getitem__(self, key: Mask) -> DiskValues: ...
    def __getitem__(self, key: _ColumnKey | Mask) -> Vector | DiskValues:
        if isinstance(key, tuple):
            column = np.empty(len(self))
            self._file.read_into(self._get_offset(0, key[1]), column)
            return column[key[0]]
        subset = DiskValues(int(np.count_nonzero(key)), self.shape[1], self._scratch)
        for j in range(self.shape[1]):
            subset.write(0, j, self[key, j])
        return subset

    def __setitem__(self, key: _ColumnKey, values: Vector) -> None:
        column = self[:, key[1]]
        column[key[0]] = values
        self.write(0, key[1], column)

    def write(self, start_row: int, column_index: int, values: Vector) -> None:
        self._file.write(self._get_offset(start_row, column_index), values)

    def iter_chunks(self, chunk_size: int) -> Iterator[tuple[slice, Matrix]]:
        """Yield each slice of up to `chunk_size` rows, with its values."""
        for start in range(0, len(self), chunk_size):
            chunk = np.empty((self.shape[1], min(chunk_size, len(self) - start)))
            for j, column in enumerate(chunk):
                self._file.read_into(self._get_offset(start, j), column)
            yield slice(start, start + chunk.shape[1]), chunk.T

    def close(self) -> None:
        self._file.close()

    def _get_offset(self, row: int, column_index: int) -> int:
        return 8 * (int(column_index) * len(self) + row)


class DiskFrame(Frame):
    """A `Frame` over a `ParquetTable`."""

    has_names = True

    def __init__(self, table: ParquetTable, scratch: ScratchSpace) -> None:
        self._data = table
        self.scratch = scratch
        self.row_count = len(table)
        self.names = tuple(table.columns)

    def get_column(self, index: int) -> ArrayLike:
        return self._data[self.names[index]]

    def find_numeric_columns(self) -> list[bool]:
        return self._data.find_numeric_columns()

    def to_matrix(self, indices: Sequence[int]) -> Matrix:
        if len(indices) == 1:
            return self.get_column(indices[0]).to_numpy(float, na_value=np.nan)[:, None]
        return self._data[[self.names[index] for index in indices]].to_pandas().to_numpy(float, na_value=np.nan)

    def prefetch_columns(self, indices: Sequence[int]) -> None:
        """Prepare to read the columns at `indices` one by one. Parquet is columnar, and needs no preparation."""


class DiskRecordsFrame(DiskFrame):
    """A `Frame` over the columns `names` of a cohort. Those are stored by rows, so one pass transposes them to disk."""

    def __init__(self, records: SparseRecords, names: Sequence[str], scratch: ScratchSpace) -> None:
        self._data = records
        self.scratch = scratch
        self.row_count = len(records)
        self.names = tuple(names)
        self._cache: dict[int, tuple[DiskValues, int]] = {}

    def get_column(self, index: int) -> Vector:
        if index not in self._cache:
            self.prefetch_columns([index])
        values, j = self._cache[index]
        return values[:, j]

    def find_numeric_columns(self) -> list[bool]:
        return [True] * len(self.names)

    def to_matrix(self, indices: Sequence[int]) -> Matrix:
        return np.array([self.get_column(index) for index in indices]).reshape(-1, self.row_count).T

    def prefetch_columns(self, indices: Sequence[int]) -> None:
        sources = self._data.get_indices([self.names[index] for index in indices])
        values = DiskValues(self.row_count, len(indices), self.scratch)
        chunk_size = max(_MAX_DENSE_CELLS // len(indices), 1)
        for start in range(0, self.row_count, chunk_size):
            for j, column in enumerate(self._data[start : start + chunk_size].to_matrix(sources).T):
                values.write(start, j, column)
        self._cache |= {index: (values, j) for j, index in enumerate(indices)}
