"""Boosted trees as a member of an ensemble: plain arrays, whose score multiplies the hazards of a categorical head.

Every tree is stored complete to `DEPTH`, in heap order: node i has the children 2i + 1 and 2i + 2. A leaf above that
depth is repeated down to it.
"""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outlast.models.deep.batches import Batch
from outlast.models.deep.heads import Baseline, CategoricalHead
from outlast.models.deep.preprocessing import FeatureLayout
from outlast.models.deep.trees import as_leaf
from outlast.numerics.arrays import Index

DEPTH = 4
SPLIT_COUNT = 2**DEPTH - 1


class Forest(eqx.Module):
    """The arrays are causes by trees by nodes. A row goes right if its input exceeds the threshold.

    Attributes
    ----------
    columns
        Each split's column of `select_inputs`.
    values
        Each node's mean contribution to the log hazard, leaves included.
    """

    columns: Array
    thresholds: Array
    sends_missing_right: Array
    values: Array
    head: CategoricalHead
    layout: FeatureLayout = eqx.field(static=True)

    def __init__(self, layout: FeatureLayout, tree_count: int, head: CategoricalHead) -> None:
        shape = (head.cause_count, tree_count)
        self.columns = as_leaf(np.zeros((*shape, SPLIT_COUNT)), np.int32)
        self.thresholds = as_leaf(np.zeros((*shape, SPLIT_COUNT)))
        self.sends_missing_right = as_leaf(np.zeros((*shape, SPLIT_COUNT)), np.bool_)
        self.values = as_leaf(np.zeros((*shape, 2 * SPLIT_COUNT + 1)))
        self.head = head
        self.layout = layout

    def compute_head_inputs(self, batch: Batch) -> tuple[Array, Array]:
        """Return the head's features, of which there are none, and the scores as rows by causes."""
        *_, (_, leaves) = self._iterate_levels(batch.features)
        return batch.features[:, :0], _take_nodes(self.values, leaves).sum(axis=1).T

    def compute_parameters(self, batch: Batch, baseline: Baseline) -> Array:
        return self.apply_head(self.compute_head_inputs(batch)[1], baseline)

    def apply_head(self, scores: Array, baseline: Baseline) -> Array:
        """Return the head's parameters as draws by rows, for `scores` as rows by causes."""
        shift = scores if self.head.cause_count > 1 else scores[:, 0]
        return self.head.compute_parameters(scores[:, :0], shift, baseline)[None]

    def compute_contributions(self, features: Array) -> tuple[Array, Array]:
        """Return each cause's score at the roots, and what each variable adds to it, as rows by variables by causes.

        A split's variable gets the change in the node's value, and the variables are in the order of the masks.
        """
        variables = jnp.asarray(list_input_variables(self.layout))
        cause_count, row_count = self.head.cause_count, len(features)
        contributions = jnp.zeros((row_count, self.layout.variable_count, cause_count))
        rows, causes = jnp.arange(row_count), jnp.arange(cause_count)[:, None, None]
        for parents, children in self._iterate_levels(features):
            changes = _take_nodes(self.values, children) - _take_nodes(self.values, parents)
            contributions = contributions.at[rows, variables[_take_nodes(self.columns, parents)], causes].add(changes)
        return self.values[..., 0].sum(axis=1), contributions

    def _iterate_levels(self, features: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the nodes before and after each level's split, as causes by trees by rows."""
        inputs = select_inputs(self.layout, features).T
        rows = jnp.arange(inputs.shape[1])
        nodes = jnp.zeros((*self.values.shape[:2], len(rows)), jnp.int32)
        for _ in range(DEPTH):
            x = inputs[_take_nodes(self.columns, nodes), rows]
            is_right = x > _take_nodes(self.thresholds, nodes)
            children = 2 * nodes + 1 + jnp.where(jnp.isnan(x), _take_nodes(self.sends_missing_right, nodes), is_right)
            yield nodes, children
            nodes = children


def list_input_variables(layout: FeatureLayout) -> Index:
    """Return the variable of each column of `select_inputs`."""
    return layout.variable_indices[layout.numeric_count :]


@jax.jit(static_argnames="layout")
def select_inputs(layout: FeatureLayout, features: Array) -> Array:
    """Return the level indicators and the ranks, with NaN where their variable is missing."""
    is_missing = features[:, layout.mask_start + list_input_variables(layout)] > 0
    return jnp.where(is_missing, jnp.nan, features[:, layout.numeric_count : layout.mask_start])


def _take_nodes(table: Array, nodes: Array) -> Array:
    return jnp.take_along_axis(table, nodes, axis=-1, mode="promise_in_bounds")
