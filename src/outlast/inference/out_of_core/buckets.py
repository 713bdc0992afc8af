"""A one-pass bucket sort of rows into scratch files."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike, NDArray

from outlast.io.scratch import ScratchSpace
from outlast.numerics.arrays import Index, Matrix


class DiskBuckets[Record: np.generic]:
    """Each row is `width` floats and a record of `dtype`. Unused `capacities` take no space on disk."""

    def __init__(self, capacities: Index, width: int, dtype: DTypeLike, scratch: ScratchSpace) -> None:
        self.counts = np.zeros(len(capacities), np.int64)
        self._starts = np.cumsum(capacities) - capacities
        self._width = width
        self._dtype = np.dtype(dtype)
        self._value_file, self._record_file = scratch.create_file(), scratch.create_file()

    def append_rows(self, buckets: Index, X: Matrix, records: NDArray[Record]) -> None:
        """Append row i of `X` and `records` to bucket `buckets[i]`."""
        order = buckets.argsort(kind="stable")
        X, records = X.take(order, axis=0), records.take(order)
        counts = np.bincount(buckets)
        stops = np.cumsum(counts)
        for bucket in np.flatnonzero(counts):
            rows = slice(stops[bucket] - counts[bucket], stops[bucket])
            position = int(self._starts[bucket] + self.counts[bucket])
            self._value_file.write(position * self._width * 8, X[rows])
            self._record_file.write(position * self._dtype.itemsize, records[rows])
            self.counts[bucket] += counts[bucket]

    def read_chunks(self, bucket: int, chunk_rows: int, padding: int = 0) -> Iterator[tuple[Matrix, NDArray[Record]]]:
        """Yield at most `chunk_rows` rows at a time. Each matrix ends in `padding` uninitialised rows."""
        for offset in range(0, self.counts[bucket], chunk_rows):
            row_count = min(chunk_rows, self.counts[bucket] - offset)
            position = int(self._starts[bucket]) + offset
            X, records = np.empty((row_count + padding, self._width)), np.empty(row_count, self._dtype)
            self._value_file.read_into(position * self._width * 8, X[:row_count])
            self._record_file.read_into(position * self._dtype.itemsize, records)
            yield X, records
