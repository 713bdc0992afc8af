"""Operations on JAX pytrees. An ensemble is one network whose arrays have a leading member axis."""

from collections.abc import Callable
from math import prod
from typing import cast

import jax
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from outlast.numerics.arrays import Vector

XLA_ALIGNMENT = 64  # bytes


def as_leaf(array: Vector, dtype: DTypeLike = np.float32) -> Array:
    """Cast an input of a compiled function. It stays a NumPy array, since JAX would compile a cast for each shape."""
    return cast(Array, array.astype(dtype, copy=False))


def allocate_leaf(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Vector:
    """Return an uninitialised array, aligned so that a compiled function on the CPU reads it without a copy."""
    byte_count = prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + XLA_ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % XLA_ALIGNMENT
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def index_tree[Tree](tree: Tree, index: object) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def map_members[Tree](function: Callable[..., Tree], *trees: object) -> Tree:
    """Apply `vmap` over the member axis. A single member is unstacked, which makes its matrix products faster."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    return index_tree(function(*index_tree(trees, 0)), np.newaxis)
