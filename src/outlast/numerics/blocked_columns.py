"""A sparse matrix laid out for repeated products with subsets of its columns.

The rows are split into blocks, each stored by column. A block's part of a vector stays in the L2 cache, so the cost of
an entry does not grow with the number of rows. A row index takes two bytes, and a column of equal entries, such as an
indicator, reads no values. Sums over the blocks are taken in one order, for any number of threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.parallel import map_row_blocks

BLOCK_ROWS = 32_768
_ENTRIES_PER_CELL = 4  # a thread is worth starting for several times more entries than dense cells


class BlockedColumns:
    """A copy of the CSC array `entries`, whose indices must be sorted.

    Attributes:
        counts: The number of stored entries in each column.
        entry_sizes: The root mean square of each column's stored entries.
    """

    def __init__(self, entries: Any) -> None:
        self.row_count, width = entries.shape
        self.counts = np.diff(entries.indptr)
        self._block_count = -(-self.row_count // BLOCK_ROWS)
        constants, self.entry_sizes = np.empty((2, width))
        _summarize_entries(entries.indptr, entries.data, constants, self.entry_sizes)
        pointers = np.zeros(self._block_count * width + 1, np.uint32 if entries.nnz < 2**32 else np.uint64)
        rows, values = np.empty(entries.nnz, np.uint16), np.empty(entries.nnz if np.isnan(constants).any() else 0)
        _fill_blocks(entries.indptr, entries.indices, entries.data, entries.indptr[:-1].copy(), pointers, rows, values)
        self._layout = pointers, rows, values, constants

    def matvec(self, columns: Index, coef: Vector, is_squared: bool = False) -> Vector:
        """Return X[:, columns] @ coef, with the entries of X squared if `is_squared`."""
        product = np.zeros(self.row_count)
        self._map_blocks(lambda block: _add_columns(*self._layout, block, columns, coef, is_squared, product), columns)
        return product

    def rmatvec(self, columns: Index, values: Vector) -> Vector:
        """Return X[:, columns].T @ values."""
        return self.compute_power_sums(columns, values, 1)[0]

    def compute_power_sums(self, columns: Index, weights: Vector, max_power: int) -> Matrix:
        """Return the weighted sums of `columns` and, if `max_power` is 2, of their squares, as powers by columns."""
        sums, weights = np.empty((self._block_count, max_power, len(columns))), np.ascontiguousarray(weights)
        self._map_blocks(lambda block: _sum_columns(*self._layout, block, columns, weights, sums[block]), columns)
        return sums.sum(axis=0)

    def _map_blocks(self, function: Callable[[int], object], columns: Index) -> None:
        cells_per_block = int(self.counts[columns].sum()) // (_ENTRIES_PER_CELL * self._block_count)
        blocks = range(self._block_count)
        map_row_blocks(lambda part: [function(block) for block in blocks[part]], len(blocks), cells_per_block)


@compiled
def _summarize_entries(pointers: Index, data: Vector, constants: Vector, sizes: Vector) -> None:
    """Fill each column's common value, or NaN if its entries differ, and their root mean square."""
    for j in range(len(constants)):
        entries = data[pointers[j] : pointers[j + 1]]
        first = entries[0] if len(entries) else 0.0
        squares = differences = 0.0
        for k in range(len(entries)):
            squares += entries[k] * entries[k]
            differences += abs(entries[k] - first)
        constants[j] = np.nan if differences else first
        sizes[j] = np.sqrt(squares / max(len(entries), 1))


@compiled
def _fill_blocks(
    source_pointers: Index, indices: Index, data: Vector, cursors: Index, pointers: Index, rows: Index, values: Vector
) -> None:
    """Column j of block b gets the entries from pointers[b * width + j]. `cursors` are the columns' next entries."""
    width, count = len(cursors), 0
    for segment in range(len(pointers) - 1):
        block, j = divmod(segment, width)
        k, stop = cursors[j], source_pointers[j + 1]
        while k < stop and indices[k] < (block + 1) * BLOCK_ROWS:
            rows[count] = indices[k] - block * BLOCK_ROWS
            if len(values):
                values[count] = data[k]
            k += 1
            count += 1
        cursors[j], pointers[segment + 1] = k, count


@compiled
def _add_columns(
    pointers: Index, rows: Index, values: Vector, constants: Vector, block: int, columns: Index, coef: Vector,
    is_squared: bool, product: Vector,
) -> None:  # fmt: skip
    target, starts = product[block * BLOCK_ROWS :], pointers[block * len(constants) :]
    for position in range(len(columns)):
        j, factor = columns[position], coef[position]
        if factor == 0:
            continue
        if np.isnan(constants[j]):
            for k in range(starts[j], starts[j + 1]):
                target[rows[k]] += factor * (values[k] * values[k] if is_squared else values[k])
        else:
            factor *= constants[j] * constants[j] if is_squared else constants[j]
            for k in range(starts[j], starts[j + 1]):
                target[rows[k]] += factor


@compiled
def _sum_columns(
    pointers: Index, rows: Index, values: Vector, constants: Vector, block: int, columns: Index, weights: Vector,
    sums: Matrix,
) -> None:  # fmt: skip
    source, starts = weights[block * BLOCK_ROWS :], pointers[block * len(constants) :]
    for position in range(len(columns)):
        j = columns[position]
        total = squares = 0.0
        if np.isnan(constants[j]):
            for k in range(starts[j], starts[j + 1]):
                term = source[rows[k]] * values[k]
                total += term
                squares += term * values[k]
        else:
            for k in range(starts[j], starts[j + 1]):
                total += source[rows[k]]
            total *= constants[j]
            squares = total * constants[j]
        sums[0, position] = total
        if len(sums) > 1:
            sums[1, position] = squares
