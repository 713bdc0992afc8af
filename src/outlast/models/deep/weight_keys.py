"""The keys under which a network's arrays are saved, such as ".hidden.layers[0].weight".

A key is the array's path in the pytree, with each attribute of a module spelt as its file key (see `FileKey`).
"""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from outlast.io.model_files.records import check_keys, list_fields
from outlast.numerics.arrays import Vector


def flatten_weights(tree: object) -> dict[str, Vector]:
    """Return the leaves of `tree` by key, in pytree order."""
    return {_format_key(tree, path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def restore_weights[Tree](template: Tree, weights: Mapping[str, Vector]) -> Tree:
    """Return `template` with its leaves replaced by `weights`, which must have the same keys and sizes."""
    leaves = flatten_weights(template)
    check_keys(weights, leaves, "weights")
    restored = [weights[key].reshape(leaf.shape).astype(leaf.dtype) for key, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(template), restored)


def _format_key(node: Any, path: Iterable[DictKey | GetAttrKey | SequenceKey]) -> str:
    parts = []
    for entry in path:
        if isinstance(entry, GetAttrKey):
            fields = list_fields(type(node)) if isinstance(node, eqx.Module) else ()
            parts.append("." + next((field.key for field in fields if field.attribute == entry.name), entry.name))
            node = getattr(node, entry.name)
        else:
            parts.append(str(entry))
            node = node[entry.key if isinstance(entry, DictKey) else entry.idx]
    return "".join(parts)
