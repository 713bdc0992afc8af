"""Batches padded to a few fixed shapes, so that a new row count or batch size seldom needs a new compilation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outlast.data.encoding.sparse_records import RecordMatrix, estimate_entry_count
from outlast.models.deep.embedding_bag import PADDING, BagBuilder, EmbeddingBag
from outlast.models.deep.layers import Noise
from outlast.models.deep.likelihood import Targets
from outlast.models.deep.preprocessing import FeatureLayout, LazyFeatures, thin_rows
from outlast.models.deep.trees import allocate_leaf, as_leaf, index_tree
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_MISSINGNESS_ROWS = 100_000


class Batch(NamedTuple):
    """`fold` is the ensemble member that holds each row out, or PADDING if none does. Padding has weight zero."""

    features: Array
    bag: EmbeddingBag | None
    targets: Targets | None
    weight: Array
    fold: Array

    def mask_features(self, layout: FeatureLayout, noise: Noise | None) -> Array:
        """Zero observed values at random, so that the network also learns unseen patterns of missingness."""
        if noise is None or noise.masking is None or not layout.variable_count:
            return self.features
        uniform = noise.draw_uniform((len(self.features), layout.variable_count), 1)
        is_zeroed, is_flagged = uniform < noise.masking[:, None]
        values, masks = jnp.split(self.features, [layout.mask_start], axis=1)
        values = jnp.where(is_zeroed[:, layout.variable_indices], 0.0, values)
        return jnp.concatenate((values, jnp.maximum(masks, is_flagged)), axis=1)


@dataclass(frozen=True)
class Dataset:
    """All rows, ready for batching. `weight` and `fold` are for training."""

    features: Matrix | LazyFeatures
    codes: RecordMatrix | None = None
    targets: Targets | None = None
    weight: Vector | None = None
    fold: Index | None = None

    def __len__(self) -> int:
        return self.features.shape[0]

    @cached_property
    def entry_count(self) -> int:
        """The number of codes in all rows together, which may be an estimate."""
        return 0 if self.codes is None else estimate_entry_count(self.codes)

    def estimate_missing_fractions(self, layout: FeatureLayout) -> Vector:
        sample = self.features.take(thin_rows(np.arange(len(self)), MAX_MISSINGNESS_ROWS), axis=0)
        return sample[:, layout.mask_start :].mean(axis=0)

    def compute_masking_rates(self, layout: FeatureLayout, rate: float) -> Matrix:
        """Return each variable's probability of being zeroed, and of also being flagged as missing.

        Real missingness is informative. False flags would dilute it, so they are limited to 5% of the real ones.
        """
        missing = self.estimate_missing_fractions(layout)
        flag_rates = np.where(missing < 0.02, rate, np.minimum(rate, 0.05 * missing / np.maximum(1 - missing, 1e-6)))
        return np.array([np.full(layout.variable_count, rate), flag_rates])

    def build_batches(self, index: Index, is_training: bool = False) -> Batch:
        """Return one batch for each row of `index`, stacked."""
        is_real = index != PADDING
        rows = np.maximum(index, 0)
        return Batch(
            as_leaf(self._take_features(rows)),
            None if self.codes is None else self._bag_builder.build_bags(index, is_training),
            index_tree(self.targets, rows),
            as_leaf(is_real if self.weight is None else is_real * self.weight[rows]),
            as_leaf(np.full(index.shape, PADDING) if self.fold is None else self.fold[rows], np.int32),
        )

    def _take_features(self, rows: Index) -> Matrix:
        result = allocate_leaf((*rows.shape, self.features.shape[1]))
        return self.features.take(rows, axis=0, out=result, mode="clip")  # the default mode writes through a buffer

    @cached_property
    def _bag_builder(self) -> BagBuilder:
        assert self.codes is not None
        return BagBuilder(self.codes)


def split_into_batches(rows: Index, size: int, capacity: int) -> Index:
    """Return batches of `size` rows, each padded to `capacity`."""
    index = np.full((-(-len(rows) // size), capacity), PADDING)
    index[:, :size] = np.concatenate((rows, np.full(-len(rows) % size, PADDING))).reshape(-1, size)
    return index
