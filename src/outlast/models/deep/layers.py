"""Network layers. All act on a whole batch."""

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outlast.models.deep.trees import as_leaf


class Dense(eqx.Module):
    weight: Array
    bias: Array

    def __init__(self, input_size: int, output_size: int, rng: np.random.Generator, gain: float = 1.0) -> None:
        self.weight = initialize_weights(rng, (input_size, output_size), gain / np.sqrt(max(input_size, 1)))
        self.bias = initialize_weights(rng, (output_size,), 0.0)

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


class MLP(eqx.Module):
    """Dense layers, each followed by the activation and dropout. `embedding` is added to the first pre-activation."""

    layers: tuple[Dense, ...]
    activation: str = eqx.field(static=True)

    def __init__(self, sizes: Sequence[int], activation: str, rng: np.random.Generator, gain: float = 1.2) -> None:
        """`gain` scales the initial weights of the first layer only."""
        self.layers = tuple(Dense(*shape, rng, 1.2 if depth else gain) for depth, shape in enumerate(pairwise(sizes)))
        self.activation = activation

    def __call__(self, x: Array, noise: Noise | None = None, embedding: Array | float = 0.0) -> Array:
        for depth, layer in enumerate(self.layers):
            x = getattr(jax.nn, self.activation)(layer(x) + (embedding if depth == 0 else 0.0))
            if noise is not None and noise.dropout is not None:
                x = x * (noise.draw_uniform(x.shape, 10 + depth) >= noise.dropout) / (1 - noise.dropout)
        return x


class Noise(eqx.Module):
    """The seed of one training step, with its dropout and masking rates. None disables either."""

    seed: Array
    dropout: Array | float | None = None
    masking: Array | None = None

    def draw_uniform(self, shape: tuple[int, ...], stream: int) -> Array:
        """Hash a counter. This fuses with its consumer, whereas `jax.random` would cost as much as the network."""
        bits = jnp.arange(int(np.prod(shape)), dtype=jnp.uint32).reshape(shape) + self.seed * jnp.uint32(2 * stream + 1)
        for multiplier in (0x7FEB352D, 0x846CA68B):
            bits = (bits ^ (bits >> 16)) * jnp.uint32(multiplier)
        return ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23

    def draw_normal(self, shape: tuple[int, ...], stream: int) -> Array:
        return 2**0.5 * jax.lax.erf_inv(2 * self.draw_uniform(shape, stream) - 1)


def initialize_weights(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> Array:
    return as_leaf(scale * rng.standard_normal(shape))
