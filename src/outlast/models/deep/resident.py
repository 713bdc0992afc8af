"""A data set kept in an accelerator's memory, where its batches are assembled from row indices."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outlast import progress
from outlast.models.deep import devices
from outlast.models.deep.batches import Batch, Dataset
from outlast.models.deep.config import MAX_EPOCH_ROWS
from outlast.models.deep.embedding_bag import MIN_SEGMENT_CAPACITY, PADDING, EmbeddingBag, Segments, round_up_capacity
from outlast.models.deep.preprocessing import LazyFeatures
from outlast.models.deep.trees import as_leaf, index_tree
from outlast.numerics.arrays import Index

MAX_MEMORY_FRACTION = 0.6  # of the free memory; the rest is for weights and activations
MAX_ENTRIES = 1 << 29  # of the codes, which the host also holds, in 8 bytes each
UPLOAD_CHUNK_CELLS = 1 << 25
CAPACITY_MARGIN = 1.2  # a batch above the capacity costs a compilation, whereas padding is cheap


class CodeMatrix(NamedTuple):
    """The arrays of a CSR matrix."""

    indptr: Array
    indices: Array
    data: Array


@dataclass(frozen=True)
class ResidentDataset(Dataset):
    """The rows are uploaded on first use. A cohort's features are then computed once, instead of in every epoch."""

    _capacities: dict[tuple[int, bool], int] = field(default_factory=dict, init=False)

    def build_batches(self, index: Index, is_training: bool = False) -> Batch:
        capacity = 0
        if self.codes is not None:
            key = index.shape[1], is_training
            required = int(self._entry_counts[index].sum(axis=1).max())
            if required > (capacity := self._capacities.get(key, -1)):
                capacity = round_up_capacity(max(int(CAPACITY_MARGIN * required), MIN_SEGMENT_CAPACITY))
                self._capacities[key] = capacity
        return _gather_batches(*self._device_arrays, as_leaf(index, np.int32), capacity)

    @cached_property
    def _entry_counts(self) -> Index:
        """The number of codes in each row, and a final zero that PADDING indexes."""
        assert self.codes is not None
        return np.append(np.diff(self.codes.tocsr().indptr), 0)

    @cached_property
    def _device_arrays(self) -> tuple[Batch, CodeMatrix | None]:
        features = self.features
        matrix = _upload_features(features) if isinstance(features, LazyFeatures) else as_leaf(features)
        weight = np.ones(len(self)) if self.weight is None else self.weight
        fold = np.full(len(self), PADDING) if self.fold is None else self.fold
        rows = Batch(matrix, None, self.targets, as_leaf(weight), as_leaf(fold, np.int32))
        if self.codes is None:
            return jax.device_put(rows), None
        codes = self.codes.tocsr()
        # An extra entry keeps the gathers valid for a matrix with none.
        indices, data = as_leaf(np.append(codes.indices, 0), np.int32), as_leaf(np.append(codes.data, np.float32(0)))
        return jax.device_put((rows, CodeMatrix(as_leaf(codes.indptr, np.int32), indices, data)))


def move_to_device(dataset: Dataset) -> Dataset:
    """Return a `ResidentDataset` if the accelerator has room for the rows and an epoch's batches, or else `dataset`."""
    row_count, width = dataset.features.shape
    if not (free_bytes := devices.get_free_bytes()):
        return dataset
    entry_count = dataset.entry_count
    cell_count = row_count * (width + len(jax.tree.leaves(dataset.targets)) + 3) + 2 * entry_count
    byte_count = 4 * cell_count * (1 + min(MAX_EPOCH_ROWS / row_count, 1) * 2)
    if byte_count > MAX_MEMORY_FRACTION * free_bytes or entry_count > MAX_ENTRIES:
        return dataset
    codes = None if dataset.codes is None else dataset.codes.tocsr()
    return ResidentDataset(dataset.features, codes, dataset.targets, dataset.weight, dataset.fold)


def _upload_features(features: LazyFeatures) -> Array:
    """Compute the features in chunks, so that the host never holds them all."""
    row_count, width = features.shape
    size = min(max(UPLOAD_CHUNK_CELLS // max(width, 1), 1), row_count)
    matrix, chunk = jnp.zeros(features.shape, np.float32), np.empty((size, width), np.float32)

    # The last chunk overlaps the previous one, so that all have one shape.
    starts = np.minimum(np.arange(0, row_count, size), row_count - size)
    for start in progress.track_items(starts, "Copying the data to the device"):
        features.take(start + np.arange(size), out=chunk)
        matrix = jax.block_until_ready(_write_rows(matrix, chunk, np.int32(start)))  # before `chunk` is reused
    return matrix


@partial(jax.jit, donate_argnames="matrix")
def _write_rows(matrix: Array, chunk: Array, start: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(matrix, chunk, start, 0)


@partial(jax.jit, static_argnames="capacity")
def _gather_batches(rows: Batch, codes: CodeMatrix | None, index: Array, capacity: int) -> Batch:
    batches = index_tree(rows, jnp.maximum(index, 0))
    bags = None if codes is None else jax.vmap(partial(_gather_bag, codes, capacity=capacity))(index)
    return batches._replace(weight=batches.weight * (index != PADDING), bag=bags)


def _gather_bag(codes: CodeMatrix, index: Array, capacity: int) -> EmbeddingBag:
    """Return `capacity` segments of one entry each. An accelerator scatters them in parallel, with atomic additions."""
    starts = codes.indptr[index]
    counts = jnp.where(index == PADDING, 0, codes.indptr[index + 1] - starts)
    stops = jnp.cumsum(counts)
    slot = jnp.arange(capacity)
    is_real = slot < stops[-1]
    # Padding is spread over rows and codes, since additions to one address are serialised.
    row = jnp.where(is_real, jnp.searchsorted(stops, slot, side="right", method="scan_unrolled"), slot % len(index))
    entry = jnp.where(is_real, (starts + counts - stops)[row] + slot, slot % len(codes.indices))
    return EmbeddingBag(Segments(codes.indices[entry, None], jnp.where(is_real, codes.data[entry], 0)[:, None], row))
