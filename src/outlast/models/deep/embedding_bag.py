"""The product of a batch's sparse code matrix with an embedding table.

Scattering one entry at a time is slow, on a GPU too. Entries are therefore grouped into short segments with a common
target row. A segment is summed by gathers that fuse into one loop, and only the segment sums are scattered. The
gradient is the transposed product, so a training batch stores its entries twice: by row and by code.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outlast.data.encoding.sparse_records import LazyMatrix, RecordMatrix, estimate_entry_count
from outlast.models.deep.trees import allocate_leaf, as_leaf
from outlast.numerics.arrays import Index, Vector, compiled

PADDING = -1
ROW_SEGMENT_LENGTH = 8
CODE_SEGMENT_LENGTH = 4
MAX_DIRECT_ENTRIES = 3
MIN_SEGMENT_CAPACITY = 32


class Segments(NamedTuple):
    """Segment n adds value[n, k] * table[source[n, k]] to row target[n] of the result, for every k.

    Padding has the value zero. If `target` is None, segment n goes to row n.
    """

    source: Array
    value: Array
    target: Array | None

    def accumulate(self, table: Array, total: Array) -> Array:
        table = jnp.asarray(table)
        sums = sum(
            table.at[source].get(mode="promise_in_bounds", wrap_negative_indices=False) * value[:, None]
            for source, value in zip(self.source.T, self.value.T, strict=True)
        )
        return total + sums if self.target is None else total.at[self.target].add(sums, mode="promise_in_bounds")


class EmbeddingBag(NamedTuple):
    """`by_code` is for training only: each code's first few entries, which need no scatter, and the remainder."""

    by_row: Segments
    by_code: tuple[Segments, Segments] | None = None

    def sum_embeddings(self, table: Array, row_count: int) -> Array:
        """Return each row's sum of value * table[code]."""
        zeros = jnp.zeros((row_count, table.shape[1]), table.dtype)
        return self.by_row.accumulate(table, zeros) if self.by_code is None else _accumulate(self, table, zeros)


@jax.custom_vjp
def _accumulate(bag: EmbeddingBag, table: Array, total: Array) -> Array:
    return bag.by_row.accumulate(table, total)


def _accumulate_gradient(by_code: tuple[Segments, Segments], gradient: Array) -> tuple[None, Array, Array]:
    direct, remainder = by_code
    zeros = jnp.zeros((len(direct.source), gradient.shape[1]), gradient.dtype)
    return None, remainder.accumulate(gradient, direct.accumulate(gradient, zeros)), gradient


_accumulate.defvjp(lambda bag, table, total: (bag.by_row.accumulate(table, total), bag.by_code), _accumulate_gradient)


@dataclass
class BagBuilder:
    """Builds bags from rows of `codes`. The segment capacity only grows, since each new shape is compiled."""

    codes: RecordMatrix
    _capacities: dict[tuple[int, int], int] = field(default_factory=dict)

    def build_bags(self, index: Index, is_training: bool) -> EmbeddingBag:
        """Return one bag for each row of `index`, stacked."""
        codes = self.codes
        if isinstance(codes, LazyMatrix):
            is_real = index != PADDING
            codes = codes[index[is_real]].tocsr()
            index = np.where(is_real, is_real.cumsum().reshape(index.shape) - 1, PADDING)
        by_row = self._pack(index, ROW_SEGMENT_LENGTH, _fill_by_row, index, codes.indptr, codes.indices, codes.data)
        if not is_training:
            return EmbeddingBag(by_row)
        code_count = codes.shape[1]
        entries_per_code = self._entries_per_row * index.shape[1] / max(code_count, 1)
        direct = _allocate_segments(len(index), code_count, min(int(2 * entries_per_code), MAX_DIRECT_ENTRIES))
        remainder = self._pack(index, CODE_SEGMENT_LENGTH, _fill_by_code, *by_row, direct.source, direct.value)
        return EmbeddingBag(by_row, (direct._replace(target=None), remainder))

    @cached_property
    def _entries_per_row(self) -> float:
        return estimate_entry_count(self.codes) / self.codes.shape[0]

    def _pack(self, index: Index, length: int, fill: Callable[..., int], *inputs: object) -> Segments:
        key = index.shape[1], length
        while True:
            capacity = self._capacities.get(key, MIN_SEGMENT_CAPACITY)
            segments = _allocate_segments(len(index), capacity, length)
            if (required := fill(*inputs, *segments)) <= capacity:
                return segments
            self._capacities[key] = round_up_capacity(required + required // 50)


def _allocate_segments(*shape: int) -> Segments:
    source, value, target = allocate_leaf(shape, np.int32), allocate_leaf(shape), allocate_leaf(shape[:2], np.int32)
    source[...] = value[...] = target[...] = 0
    return Segments(as_leaf(source, np.int32), as_leaf(value), as_leaf(target, np.int32))


def round_up_capacity(size: int) -> int:
    """Round `size` up to 1, 1.25, 1.5 or 1.75 times a power of two, to limit recompilation."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


@compiled
def _fill_by_row(
    index: Index, indptr: Index, codes: Index, values: Vector, source: Index, value: Vector, target: Index
) -> int:
    """Fill segments up to the capacity of `target`, and return the largest count that any batch requires."""
    max_count = 0
    for batch in range(len(index)):
        count = 0
        for row in range(index.shape[1]):
            if index[batch, row] == PADDING:
                continue
            stop = indptr[index[batch, row] + 1]
            for start in range(indptr[index[batch, row]], stop, ROW_SEGMENT_LENGTH):
                if count < target.shape[1]:
                    target[batch, count] = row
                    for k in range(min(ROW_SEGMENT_LENGTH, stop - start)):
                        source[batch, count, k] = codes[start + k]
                        value[batch, count, k] = values[start + k]
                count += 1
        max_count = max(max_count, count)
    return max_count


@compiled
def _fill_by_code(
    codes: Index, values: Vector, rows: Index, direct_source: Index, direct_value: Vector, source: Index,
    value: Vector, target: Index,
) -> int:  # fmt: skip
    """Transpose the row segments (`codes`, `values`, `rows`). Fills and returns as `_fill_by_row` does."""
    _, code_count, direct_length = direct_source.shape
    max_count = 0
    for batch in range(len(rows)):
        entry_counts = np.zeros(code_count, np.uint32)
        last_segments = np.zeros(code_count, np.uint32)
        count = 0
        for n in range(rows.shape[1]):
            for k in range(ROW_SEGMENT_LENGTH):
                row, code, entry = rows[batch, n], np.uint32(codes[batch, n, k]), values[batch, n, k]
                if entry == 0:
                    continue
                position = entry_counts[code]
                entry_counts[code] += 1
                if position < direct_length:
                    direct_source[batch, code, position] = row
                    direct_value[batch, code, position] = entry
                    continue
                slot = (position - direct_length) % CODE_SEGMENT_LENGTH
                if slot == 0:
                    last_segments[code] = count
                    count += 1
                segment = last_segments[code]
                if segment < target.shape[1]:
                    source[batch, segment, slot] = row
                    value[batch, segment, slot] = entry
                    target[batch, segment] = code
        max_count = max(max_count, count)
    return max_count
