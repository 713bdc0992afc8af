"""The architecture and the trained weights of an ensemble as plain data, and the network built from them."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from outlast.errors import InputError, check_option
from outlast.models.deep.forest import Forest
from outlast.models.deep.heads import CategoricalHead, FlowHead, Head
from outlast.models.deep.latent import LatentNetwork, count_outcome_inputs
from outlast.models.deep.limiting import LimitingNetwork
from outlast.models.deep.preprocessing import FeatureLayout
from outlast.models.deep.weight_keys import restore_weights
from outlast.numerics.arrays import Vector

MAX_WEIGHTS = 500_000_000

type Network = LimitingNetwork | LatentNetwork | Forest


@dataclass(frozen=True)
class Architecture:
    """The structure of an ensemble's networks. `bins`, `flow`, `hidden` and `members` are the resolved options.

    Attributes
    ----------
    distribution
        "hazards" or "softmax" for the categorical head; otherwise the base distribution of the flow.
    cosine_count
        The number of cosines of each numeric variable's rank that the first layer reads.
    latent_size
        Zero for the limiting model.
    has_ramps
        Whether the linear path also has a piecewise-linear function of each numeric variable's rank.
    is_screened
        Whether each variable's inputs are scaled by its relevance.
    is_calibrated
        Whether a latent model has a calibration slope. The other networks hold theirs in their weights.
    tree_count
        If positive, the members are boosted trees.
    """

    distribution: str
    bins: int
    flow: tuple[str, ...]
    hidden: tuple[int, ...]
    activation: str
    has_linear_path: bool
    members: int
    cosine_count: int = 0
    latent_size: int = 0
    latent_depth: int = 1
    outcome_sizes: tuple[int, ...] = ()
    cause_count: int = 1
    has_ramps: bool = False
    is_screened: bool = False
    is_calibrated: bool = False
    tree_count: int = 0

    @property
    def noun(self) -> str:
        """What one member is called."""
        if self.latent_size or self.tree_count:
            return "latent model" if self.latent_size else "boosted-tree model"
        return "network" if self.hidden else "additive model" if self.has_ramps else "linear model"

    def build_network(self, layout: FeatureLayout, rng: np.random.Generator) -> Network:
        """Return the members as one network, with a leading member axis on every array."""
        check_option("activation", self.activation, ("relu", "silu"))
        if self._estimate_weight_count(layout) > MAX_WEIGHTS:
            raise InputError(
                f"The networks would pass the limit of {MAX_WEIGHTS:,} weights; use fewer members or columns."
            )
        members = [self._build_member(layout, rng) for _ in range(self.members)]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *members)

    def _estimate_weight_count(self, layout: FeatureLayout) -> int:
        max_width = max((*self.hidden, *self.outcome_sizes, self.latent_size, 1))
        layer_count = len(self.hidden) + len(self.outcome_sizes) + 4 * self.latent_depth
        output_count = self.cause_count * self.bins + 3 * len(self.flow)
        size = max_width * (layout.width + layout.code_count + output_count + layer_count * max_width)
        return self.members * (size + 100 * self.cause_count * self.tree_count)

    def _build_member(self, layout: FeatureLayout, rng: np.random.Generator) -> Network:
        hidden, size = self.hidden, self.latent_size
        if self.tree_count:
            return Forest(layout, self.tree_count, CategoricalHead(0, self.bins, False, rng, self.cause_count))
        if not size:
            head = self._build_head(hidden[-1] if hidden else 0, rng)
            return LimitingNetwork(
                layout,
                hidden,
                self.activation,
                self.has_linear_path,
                self.cosine_count,
                self.has_ramps,
                self.is_screened,
                head,
                rng,
            )
        head = self._build_head((count_outcome_inputs(layout, size), *self.outcome_sizes)[-1], rng)
        return LatentNetwork(
            layout, size, self.latent_depth, hidden, self.outcome_sizes, self.activation, self.is_calibrated, head, rng
        )

    def _build_head(self, input_size: int, rng: np.random.Generator) -> Head:
        if self.distribution in ("hazards", "softmax"):
            return CategoricalHead(input_size, self.bins, self.distribution == "softmax", rng, self.cause_count)
        return FlowHead(input_size, self.distribution, self.flow, rng)


@dataclass(frozen=True)
class Ensemble:
    """Trained members, with their `share` of the model's mixture. `weights` are keyed by attribute path."""

    architecture: Architecture
    layout: FeatureLayout
    weights: dict[str, Vector]
    share: float
    epochs: int

    @cached_property
    def network(self) -> Network:
        template = self.architecture.build_network(self.layout, np.random.default_rng(0))
        return jax.device_put(restore_weights(template, self.weights))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "network"}
