"""Rescale the trained members' risks, so that the ensemble's predictions are neither too flat nor too extreme.

Early stopping, weight decay and averaging all flatten them, most in a small study. One slope, and the baseline's
level and tilt, are fitted to the held-out rows and then written into the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from outlast.io.notes import NoteTemplate
from outlast.models.deep.architecture import Network
from outlast.models.deep.batches import Batch, split_into_batches
from outlast.models.deep.embedding_bag import PADDING
from outlast.models.deep.fitting import Component, Trainer
from outlast.models.deep.forest import Forest
from outlast.models.deep.heads import BIAS_GAIN, CategoricalHead, Head
from outlast.models.deep.latent import LatentNetwork
from outlast.models.deep.limiting import LimitingNetwork
from outlast.models.deep.preprocessing import thin_rows
from outlast.models.deep.trees import index_tree, map_members
from outlast.numerics.arrays import Matrix, Vector

SAMPLE_ROWS = 1024  # with an event. Centred on their mean risk, the slope hardly interacts with the level
BATCH_ROWS = 256
# The prior standard deviation of the slope has a part that is absolute, and one in units of the risk's own spread,
# since a fit that stopped almost untrained can need a very large slope.
SLOPE_SD = 0.25
RISK_SD = 0.2
# With few held-out events, early stopping flatters the members by more than their noise flattens them.
NOISE_EVENT_RANGE = (20, 100)
TILT_SD = 0.2
SLOPE_RANGE = (0.3, 10.0)
STENCIL_STEP = 0.15  # in the risk's spread, and in the baseline's level and tilt
STENCIL = STENCIL_STEP * np.vstack([np.zeros(3), np.kron(np.eye(3), [[1], [-1]])])
TOLERANCE = 0.08
MAX_STEP = 0.6
MAX_ITERATIONS = 6

_NO_SIGNAL = NoteTemplate(
    "no_signal", "No fit predicted held-out patients better than their average, so all get nearly the same curve."
)


@dataclass(frozen=True)
class Rescaler:
    """Each member's inputs to its head and its risk score, as means over the events of each cause.

    `features` is members by causes by features, and `risks` members by sampled rows by causes.
    """

    component: Component
    features: Matrix
    shift: Matrix
    mean_risk: Matrix
    risks: Matrix
    tilt_bias: Vector

    def rescale(self, slope: float, level: float, tilt: float) -> Network:
        """Return the network with each log hazard moved `slope` times as far from its mean, and a new baseline.

        That is raised by `level`, and `tilt` steepens it, as a wider spread of risk requires.
        """
        network = jax.tree.map(np.array, self.component.network)
        head = network.head
        weight, bias = head.out.weight, head.out.bias
        if isinstance(network, LatentNetwork):  # scaling the weights would also widen the spread over one row's draws
            assert network.calibration is not None
            network.calibration[:, 0], network.calibration[:, 1] = slope - 1, self.mean_risk
        else:
            outputs = slice(None) if isinstance(head, CategoricalHead) else slice(1)  # a flow's first is its scale
            by_cause = weight[..., outputs].reshape(
                *weight.shape[:2], head.cause_count, bias[0, outputs].size // head.cause_count
            )
            centre = np.einsum("mcf,mfco->mco", self.features, by_cause).reshape(len(bias), -1)
            bias[:, outputs] += (1 - slope) * centre / (BIAS_GAIN if isinstance(head, CategoricalHead) else 1.0)
            for array in (weight[..., outputs], *_list_shift_weights(network)):
                array *= slope
        levels = level + (1 - slope) * self.shift
        if isinstance(head, CategoricalHead):
            bias[:, :: head.bin_count] += levels / BIAS_GAIN
            bias += tilt * self.tilt_bias
        else:
            bias[:, :1] -= levels
            np.asarray(head.log_shape)[:] += tilt / 6
        return network


def calibrate_components(trainer: Trainer, components: Sequence[Component]) -> list[Component]:
    """Return `components`, which have positive shares, with their risks rescaled."""
    rescalers = [_build_rescaler(trainer, component) for component in components]
    shares = np.array([component.share for component in components])
    # A held-out row has one member's risk, whose own noise flattens its slope. The ensemble averages that noise out.
    risks = np.einsum("e,emrc->mrc", shares, [rescaler.risks for rescaler in rescalers])
    spread = float(np.sqrt(risks.var(axis=1).mean()))
    if not spread > 1e-3:
        trainer.notes.append(_NO_SIGNAL())
        return list(components)
    noise_factor = min(spread**2 / max(float(risks.mean(axis=0).var(axis=0).mean()), 1e-12), 2.0)
    rows = trainer.validation_fold != PADDING
    noise_factor **= float(np.interp(trainer.data.y.event[rows].sum(), NOISE_EVENT_RANGE, (0.0, 1.0)))
    weight = trainer.data.weight[rows] * len(np.unique(trainer.data.subject[rows])) / trainer.data.weight[rows].sum()
    prior_variance = (SLOPE_SD * spread) ** 2 + RISK_SD**2

    def compute_loss(point: Vector) -> float:
        networks = (rescaler.rescale(point[0] / spread, *point[1:]) for rescaler in rescalers)
        log_likelihood = logsumexp([trainer.validate(network)[0][rows] for network in networks], 0, shares[:, None])
        return (
            -float(weight @ log_likelihood)
            + (point[0] - spread / noise_factor) ** 2 / (2 * prior_variance)
            + (point[2] / TILT_SD) ** 2 / 2
        )

    point = np.array([spread, 0.0, 0.0])
    for _ in range(MAX_ITERATIONS):
        step = _take_newton_step(np.array([compute_loss(point + offset) for offset in STENCIL]))
        point += step
        if np.abs(step).max() < TOLERANCE:
            break
    slope = float(np.clip(point[0] / spread * noise_factor, *SLOPE_RANGE))
    return [rescaler.component._replace(network=rescaler.rescale(slope, *point[1:])) for rescaler in rescalers]


def _take_newton_step(losses: Vector) -> Vector:
    """Return a bounded step from the `losses` at `STENCIL`, or zero if they are not finite."""
    if not np.isfinite(losses).all():
        return np.zeros(3)
    above, below = losses[1::2], losses[2::2]
    step = STENCIL_STEP * (below - above) / 2 / np.maximum(above + below - 2 * losses[0], 1e-9)
    return np.clip(step, -MAX_STEP, MAX_STEP)


def _build_rescaler(trainer: Trainer, component: Component) -> Rescaler:
    rows = thin_rows(np.flatnonzero(trainer.data.y.event & (trainer.data.weight > 0)), SAMPLE_ROWS)
    batches = trainer.dataset.build_batches(split_into_batches(rows, BATCH_ROWS, BATCH_ROWS))
    parts = [_compute_risks(component.network, index_tree(batches, index)) for index in range(len(batches.weight))]
    features, shift, risks = (np.concatenate(arrays, axis=1)[:, : len(rows)] for arrays in zip(*parts, strict=True))
    causes = np.ones(len(rows)) if trainer.data.y.cause is None else trainer.data.y.cause[rows]
    shares = trainer.data.weight[rows, None] * ((causes[:, None] == 1 + np.arange(risks.shape[2])) + 1e-6)
    shares /= shares.sum(axis=0)
    mean_shift, mean_risk = (np.einsum("mrc,rc->mc", values, shares) for values in (shift, risks))
    return Rescaler(
        component,
        np.einsum("mrf,rc->mcf", features, shares),
        mean_shift,
        mean_risk,
        risks,
        _encode_tilt(trainer, component.network.head),
    )


def _encode_tilt(trainer: Trainer, head: Head) -> Vector:
    """Return the bias that adds the population's cumulative hazard, standardised over the events, to each bin."""
    if not isinstance(head, CategoricalHead):
        return np.zeros(0)
    timeline = trainer.timeline
    increments = np.exp(timeline.log_hazard).reshape(head.cause_count, -1).sum(axis=0) * np.diff(timeline.edges)
    hazard = np.cumsum(increments) - increments / 2
    bins = np.searchsorted(timeline.edges[1:-1], timeline.scale_times(trainer.data.y.time[trainer.data.y.event]))
    return head.encode_bias(np.tile((hazard - hazard[bins].mean()) / (hazard[bins].std() + 0.1), head.cause_count))


@jax.jit
def _compute_risks(network: Network, batch: Batch) -> tuple[Array, Array, Array]:
    """Return the features and the shift that are rescaled in each member's weights, and its risk scores."""

    def compute_member(member: Network) -> tuple[Array, Array, Array]:
        if isinstance(member, LatentNetwork):
            risks = member.compute_risks(batch)
            return risks[:, :0], jnp.zeros_like(risks), risks
        features, shift = member.compute_head_inputs(batch)
        return features, shift, shift + member.head.compute_risks(features)

    return map_members(compute_member, network)


def _list_shift_weights(network: Network) -> list[Matrix]:
    """Return views of the NumPy arrays in which the head's shift is linear."""
    if isinstance(network, Forest):
        return [np.asarray(network.values)]
    if not isinstance(network, LimitingNetwork) or network.linear_weights is None:
        return []
    codes = None if network.codes is None else network.codes[..., -network.linear_weights.shape[-1] :]
    return [np.asarray(array) for array in (network.linear_weights, network.ramp_weights, codes) if array is not None]
