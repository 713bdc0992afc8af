"""The paper's limiting model: values and masks reach the head through an MLP and a parallel additive path."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outlast.models.deep.batches import Batch
from outlast.models.deep.heads import Baseline, Head
from outlast.models.deep.layers import MLP, Noise, initialize_weights
from outlast.models.deep.likelihood import compute_log_likelihood
from outlast.models.deep.preprocessing import FeatureLayout
from outlast.models.deep.trees import as_leaf
from outlast.numerics.arrays import Index

RAMP_EDGES = np.array([0.0, 0.05, 0.2, 0.5, 0.8, 0.95, 1.0])  # quantiles; abnormal values lie in the tails
RAMP_SCALE = 0.35  # beside a z-score's 1, so that the ridge penalty favours a straight line


class LimitingNetwork(eqx.Module):
    """With no hidden layers and the categorical head, this is a proportional-hazards model."""

    hidden: MLP
    linear_weights: Array | None  # a column for each cause
    ramp_weights: Array | None  # likewise, for each numeric variable's ramps
    relevance: Array | None  # a fixed factor on each variable's inputs
    codes: Array | None  # each code's embedding in the first layer, followed by its linear weights
    head: Head
    layout: FeatureLayout = eqx.field(static=True)
    cosine_count: int = eqx.field(static=True)

    def __init__(
        self, layout: FeatureLayout, sizes: tuple[int, ...], activation: str, has_linear_path: bool, cosine_count: int,
        has_ramps: bool, is_screened: bool, head: Head, rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self.hidden = MLP([layout.width + cosine_count * layout.numeric_count, *sizes], activation, rng)
        self.linear_weights = self.ramp_weights = self.codes = None
        self.relevance = as_leaf(np.ones(layout.variable_count)) if is_screened else None
        path_count = 0
        if has_linear_path:
            path_count = head.cause_count
            self.linear_weights = initialize_weights(rng, (layout.rank_start + layout.variable_count, path_count), 0.0)
        if has_ramps:
            self.ramp_weights = initialize_weights(rng, ((len(RAMP_EDGES) - 1) * layout.numeric_count, path_count), 0.0)
        if layout.code_count:
            self.codes = initialize_weights(rng, (layout.code_count, sum(sizes[:1]) + path_count), 0.01 if sizes else 0)
        self.head = head
        self.layout = layout
        self.cosine_count = cosine_count

    def compute_parameters(self, batch: Batch, baseline: Baseline, noise: Noise | None = None) -> Array:
        """Return the head's parameters as draws by rows. This network has one draw."""
        features, shift = self.compute_head_inputs(batch, noise)
        return self.head.compute_parameters(features, shift if shift.shape[1] > 1 else shift[:, 0], baseline)[None]

    def compute_head_inputs(self, batch: Batch, noise: Noise | None = None) -> tuple[Array, Array]:
        """Return the last hidden layer, and the additive path's output as rows by causes."""
        layout, weights = self.layout, self.linear_weights
        x = batch.mask_features(layout, noise)
        path_count = 1 if weights is None else weights.shape[1]
        shift = jnp.zeros((len(x), path_count))
        embedding = jnp.zeros(())
        if self.codes is not None and batch.bag is not None:
            embedding = batch.bag.sum_embeddings(self.codes, len(x))
            if weights is not None:
                embedding, shift = embedding[:, :-path_count], embedding[:, -path_count:]
        variables = np.append(layout.variable_indices, np.arange(layout.variable_count))
        numeric = np.arange(layout.numeric_count)
        if weights is not None:
            rank_weights = jnp.zeros((layout.numeric_count, path_count))
            padded = jnp.concatenate((weights[: layout.rank_start], rank_weights, weights[layout.rank_start :]))
            shift += x @ self._scale_rows(padded, variables)
        if self.ramp_weights is not None:
            shift += self._compute_ramps(x) @ self._scale_rows(self.ramp_weights, np.tile(numeric, len(RAMP_EDGES) - 1))
        if not self.hidden.layers:
            return x[:, :0], shift
        if self.cosine_count:
            x = jnp.concatenate((x, *self._compute_cosines(x)), axis=1)
        x = self._scale_rows(x.T, np.append(variables, np.tile(numeric, self.cosine_count))).T
        return self.hidden(x, noise, embedding), shift

    def compute_losses(self, batch: Batch, baseline: Baseline, noise: Noise, covariate_weight: float) -> Array:
        draws = self.compute_parameters(batch, baseline, noise)
        return -compute_log_likelihood(self.head, draws, batch.targets, baseline)

    def compute_ridge_penalty(self) -> Array:
        """Return half the squared norm of the linear path's weights."""
        if (weights := self.linear_weights) is None:
            return jnp.zeros(())
        ramp_penalty = 0.0 if self.ramp_weights is None else jnp.sum(self.ramp_weights**2)
        code_penalty = 0.0 if self.codes is None else jnp.sum(self.codes[:, -weights.shape[1] :] ** 2)
        return (jnp.sum(weights**2) + ramp_penalty + code_penalty) / 2

    def _scale_rows(self, matrix: Array, variables: Index) -> Array:
        """Multiply each row of `matrix` by the relevance of its entry in `variables`."""
        return matrix if self.relevance is None else matrix * jax.lax.stop_gradient(self.relevance)[variables, None]

    def _compute_ramps(self, x: Array) -> Array:
        """Return piecewise-linear steps of the ranks, less their values at the median, so that missing is zero."""
        ranks = x[:, None, self.layout.rank_start : self.layout.mask_start] / np.sqrt(12) + 0.5
        low, high = RAMP_EDGES[:-1, None].astype(np.float32), RAMP_EDGES[1:, None].astype(np.float32)
        ramps = (jnp.clip(ranks, low, high) - np.clip(0.5, low, high)) * (RAMP_SCALE / (high - low))
        return ramps.reshape(len(x), -1)

    def _compute_cosines(self, x: Array) -> list[Array]:
        """Return cosines of the ranks, from which a single layer can form a U shape or a threshold."""
        ranks = x[:, self.layout.rank_start : self.layout.mask_start] / np.sqrt(12) + 0.5
        is_observed = 1 - x[:, self.layout.mask_start :][:, : self.layout.numeric_count]
        return [0.6 / order * is_observed * jnp.cos(order * np.pi * ranks) for order in range(2, 2 + self.cosine_count)]
