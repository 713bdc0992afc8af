"""Heads, which map a network's features to a distribution of the event time.

Times are in units of the median event time. `compute_parameters` takes the features and a `shift` that raises the risk
as a Cox linear predictor would. `compute_log_survival` takes one row's parameters and one time.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outlast.models.deep.layers import Dense, initialize_weights
from outlast.numerics.arrays import Matrix, Vector

BASE_DISTRIBUTIONS = ("weibull", "lognormal", "exponential")
FLOW_PARAMETER_COUNTS = frozendict(linear=2, tanh=1, planar=3, radial=3)
BIAS_GAIN = 5.0  # the baseline must learn as fast as the risk scores, or a short fit overstates every risk
MAX_LINEAR_SEARCH_BINS = 64
SOFTPLUS_UNIT = 100.0  # keeps the Weibull scale, a softplus, multiplicative at ordinary times

type Head = CategoricalHead | FlowHead


class Baseline(NamedTuple):
    """The edges of the time bins, starting at zero, and the population's log hazard in each bin, cause by cause."""

    edges: Array
    log_hazard: Array


class CategoricalHead(eqx.Module):
    """A probability for each time bin and one for surviving them all, with a constant hazard within a bin.

    The outputs are log hazards or, with `is_softmax`, logits of the probabilities. The weights of adjacent bins have
    a random-walk prior. For hazards they are stored in its eigenbasis, cosines, so smooth shapes are learnt first.
    With competing risks, each cause has its own hazards, and its own `shift` along a last axis.
    """

    out: Dense
    bin_count: int = eqx.field(static=True)
    is_softmax: bool = eqx.field(static=True)
    cause_count: int = eqx.field(static=True)

    def __init__(self, size: int, bins: int, is_softmax: bool, rng: np.random.Generator, cause_count: int = 1) -> None:
        self.out = Dense(size, cause_count * bins + is_softmax, rng, 0.05)
        self.bin_count = bins
        self.is_softmax = is_softmax
        self.cause_count = cause_count

    def compute_parameters(self, features: Array, shift: Array, baseline: Baseline) -> Array:
        if not self.is_softmax:
            output = features @ self._expand_cosines(self.out.weight) + self._expand_cosines(BIAS_GAIN * self.out.bias)
            shift = jnp.repeat(shift, self.bin_count, axis=-1) if shift.ndim == output.ndim else shift[..., None]
            return jnp.exp(jnp.clip(output + shift + baseline.log_hazard, -30, 15))
        increments = jnp.exp(baseline.log_hazard) * jnp.diff(baseline.edges)
        prior = jnp.log(jnp.append(-jnp.expm1(-increments), 1.0)) - jnp.append(0.0, jnp.cumsum(increments))
        offset = self.out.bias + prior - shift[..., None] * jnp.linspace(0, 1, self.bin_count + 1)
        logits = features @ self.out.weight + offset
        return jnp.exp(jnp.maximum(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)), -60))

    def compute_log_survival(self, parameters: Array, time: Array, baseline: Baseline) -> Array:
        starts = baseline.edges[:-1]
        widths = jnp.diff(baseline.edges)
        method = "compare_all" if self.bin_count <= MAX_LINEAR_SEARCH_BINS else "scan_unrolled"
        k = jnp.searchsorted(starts[1:], time, method=method)  # the last bin's hazard continues past the last edge
        elapsed = time - starts[k]
        if not self.is_softmax:
            hazards = parameters if self.cause_count == 1 else parameters.reshape(self.cause_count, -1).sum(axis=0)
            return -(hazards @ jnp.where(jnp.arange(self.bin_count) < k, widths, 0.0) + hazards[k] * elapsed)
        tail = parameters @ (jnp.arange(self.bin_count + 1) > k).astype(parameters.dtype)
        at_bin_start = jnp.where(k == 0, 0.0, jnp.log((tail + parameters[k]) / parameters.sum()))
        return jnp.minimum(at_bin_start, 0.0) - jnp.log1p(parameters[k] / tail) * elapsed / widths[k]

    def compute_cause_probability(
        self, parameters: Array, cause: Array, lower: Array, upper: Array, baseline: Baseline
    ) -> Array:
        """Return the probability of `cause` given an event in (lower, upper], or at `lower` if they are equal."""
        hazards = parameters.reshape(self.cause_count, -1)
        starts, stops = baseline.edges[:-1], baseline.edges.at[-1].set(jnp.inf)[1:]
        total = hazards.sum(axis=0)
        increments = total * (jnp.clip(upper, starts, stops) - jnp.clip(lower, starts, stops))
        # The bin of `upper` gets a tiny mass, which decides the result if the interval has zero width.
        epsilon = 1e-12 * (jnp.arange(self.bin_count) == jnp.sum(upper > starts[1:]))
        mass = -jnp.exp(increments - jnp.cumsum(increments)) * jnp.expm1(-increments) + epsilon
        return mass @ (hazards[cause] / total) / mass.sum()

    def compute_risks(self, features: Array) -> Array:
        """Return the part of each cause's log hazard that `features` add to all bins alike."""
        return features @ self.out.weight[:, :: self.bin_count]

    def encode_bias(self, log_hazards: Vector) -> Vector:
        """Return the bias that adds `log_hazards` to the baseline's."""
        return np.linalg.solve(self._build_cosines().T, log_hazards) / BIAS_GAIN

    def compute_roughness(self) -> Array:
        """Return the negative log density of the random-walk prior with unit step variance, up to a constant."""
        weight = self.out.weight if self.is_softmax else self._expand_cosines(self.out.weight)
        by_cause = weight.reshape(len(weight), self.cause_count, self.bin_count + self.is_softmax)
        return jnp.sum(jnp.diff(by_cause, axis=-1) ** 2) / 2

    def _expand_cosines(self, coefficients: Array) -> Array:
        return coefficients @ self._build_cosines()

    def _build_cosines(self) -> Matrix:
        order = np.arange(self.bin_count)
        cosines = np.cos(np.pi * np.outer(order, order + 0.5) / self.bin_count) / (1 + order[:, None] / 2)
        return np.kron(np.eye(self.cause_count), cosines).astype(np.float32)


class FlowHead(eqx.Module):
    """S(t) = S_base(g(t)), where g composes increasing maps of log time. With no layers it is the base distribution.

    Every layer is linear, or the identity plus a bounded function, so g maps (0, inf) onto itself.
    """

    out: Dense
    log_shape: Array
    base: str = eqx.field(static=True)
    layers: tuple[str, ...] = eqx.field(static=True)
    cause_count: ClassVar[int] = 1

    def __init__(self, size: int, base: str, layers: tuple[str, ...], rng: np.random.Generator) -> None:
        self.out = Dense(size, 1 + sum(FLOW_PARAMETER_COUNTS[layer] for layer in layers), rng, 0.05)
        self.log_shape = initialize_weights(rng, (1,), 0.0)
        self.base = base
        self.layers = layers

    def compute_parameters(self, features: Array, shift: Array, baseline: Baseline) -> Array:
        offset = jnp.log(jnp.sum(jnp.exp(baseline.log_hazard) * jnp.diff(jnp.minimum(baseline.edges, 1.0))) + 1e-6)
        return jnp.clip(self.out(features).at[..., 0].add(-shift - offset), -25, 25)

    def compute_log_survival(self, parameters: Array, time: Array, baseline: Baseline) -> Array:
        log_scale = parameters[0]
        if self.base == "weibull":
            log_scale = jnp.log(SOFTPLUS_UNIT * jax.nn.softplus(log_scale - np.log(SOFTPLUS_UNIT)))
        u = jnp.log(jnp.maximum(time, 1e-30)) - log_scale
        start = 1
        # Each layer is initially centred at a different log time.
        for layer, centre in zip(self.layers, np.linspace(-2, 1, len(self.layers) + 2)[1:-1], strict=True):
            u = _apply_flow_layer(layer, u, parameters[start : start + FLOW_PARAMETER_COUNTS[layer]], centre)
            start += FLOW_PARAMETER_COUNTS[layer]
        if self.base != "exponential":
            u = u * jnp.exp(3 * self.log_shape[0])
        u = jnp.clip(u, -80, 25)
        return jnp.where(time > 0, jax.scipy.special.log_ndtr(-u) if self.base == "lognormal" else -jnp.exp(u), 0.0)

    def compute_risks(self, features: Array) -> Array:
        """Return minus what `features` add to the log time scale, as one column."""
        return -features @ self.out.weight[:, :1]

    def compute_roughness(self) -> Array:
        return jnp.zeros(())


def _apply_flow_layer(layer: str, u: Array, parameters: Array, centre: float) -> Array:
    """The slope is exp(parameters[0]) at the layer's centre, and nowhere below the minimum of that and 1."""
    slope = jnp.exp(jnp.clip(parameters[0], -5, 5))
    if layer == "linear":
        return slope * u + parameters[1]
    if layer == "tanh":
        return u + (slope - 1) * jnp.tanh(u)
    width = jnp.exp(jnp.clip(parameters[2], -4, 4))
    distance = (u - centre - parameters[1]) / width
    return u + (slope - 1) * width * (jnp.tanh(distance) if layer == "planar" else distance / (1 + jnp.abs(distance)))
