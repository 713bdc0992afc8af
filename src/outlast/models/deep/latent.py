"""The latent model: z generates the covariates and the event time, and has a deep exponential family as its prior.

    z_L ~ N(0, I),   z_l ~ N(network(z_(l+1))),   z = z_1
    numeric ~ Student-t(network(z)),   categorical or binary ~ Categorical(network(z))
    code ~ Bernoulli(1 - exp(-(z.w + b)^2)),   time ~ head(network(z))

The amortised posterior q(z | x) does not depend on the outcome, and is fitted by black-box variational inference with
reparameterised gradients. A missing covariate drops out of the likelihood.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

from outlast.models.deep.batches import Batch
from outlast.models.deep.embedding_bag import EmbeddingBag
from outlast.models.deep.heads import Baseline, Head
from outlast.models.deep.layers import MLP, Dense, Noise, initialize_weights
from outlast.models.deep.likelihood import compute_log_likelihood
from outlast.models.deep.preprocessing import FeatureLayout
from outlast.models.deep.trees import as_leaf

STUDENT_DF = 4.0
TRAINING_DRAWS = 8  # with fewer, training shrinks every risk towards the mean
PREDICTION_DRAWS = 32


class GaussianMLP(eqx.Module):
    """A network that outputs the mean and log standard deviation of a diagonal normal distribution."""

    hidden: MLP
    out: Dense

    def __init__(self, sizes: Sequence[int], output_size: int, activation: str, rng: np.random.Generator) -> None:
        self.hidden = MLP(sizes, activation, rng)
        self.out = Dense(sizes[-1], 2 * output_size, rng, 0.5)

    def __call__(self, x: Array, noise: Noise | None = None, embedding: Array | float = 0.0) -> tuple[Array, Array]:
        mean, log_sd = jnp.split(self.out(self.hidden(x, noise, embedding)), 2, axis=-1)
        return mean, jnp.clip(log_sd - 1, -6, 2)


class LatentNetwork(eqx.Module):
    encoder: GaussianMLP
    code_inputs: Array | None
    upward: tuple[GaussianMLP, ...]  # q(z_(l+1) | z_l)
    downward: tuple[GaussianMLP, ...]  # p(z_l | z_(l+1))
    decoder: MLP
    covariates: Dense
    log_scale: Array
    code_weights: Array | None
    code_bias: Array | None
    outcome: MLP
    calibration: Array | None  # for each cause, an extra slope on the mean risk score, and that score's centre
    head: Head
    layout: FeatureLayout = eqx.field(static=True)

    def __init__(
        self, layout: FeatureLayout, size: int, depth: int, sizes: Sequence[int], outcome_sizes: Sequence[int],
        activation: str, is_calibrated: bool, head: Head, rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self.encoder = GaussianMLP([layout.width, *sizes], size, activation, rng)
        self.upward = tuple(GaussianMLP([size, sizes[0]], size, activation, rng) for _ in range(depth - 1))
        self.downward = tuple(GaussianMLP([size, sizes[0]], size, activation, rng) for _ in range(depth - 1))
        self.decoder = MLP([size, *sizes], activation, rng)
        self.covariates = Dense(sizes[-1], layout.rank_start, rng, 0.3)
        self.log_scale = initialize_weights(rng, (layout.numeric_count,), 0.0)
        self.code_inputs = self.code_weights = self.code_bias = None
        if layout.code_count:
            self.code_inputs = initialize_weights(rng, (layout.code_count, sizes[0]), 0.01)
            self.code_weights = initialize_weights(rng, (layout.code_count, size), 0.002)
            self.code_bias = initialize_weights(rng, (layout.code_count,), 0.0) + np.float32(0.05)
        # Most of z is initially noise, so the outcome network starts with small input weights.
        self.outcome = MLP([count_outcome_inputs(layout, size), *outcome_sizes], activation, rng, gain=0.1)
        self.calibration = as_leaf(np.zeros((2, head.cause_count))) if is_calibrated else None
        self.head = head
        self.layout = layout

    def compute_posterior(self, batch: Batch, noise: Noise | None = None) -> tuple[Array, Array]:
        """Return the mean and log standard deviation of q(z | x)."""
        x = batch.mask_features(self.layout, noise)
        if self.code_inputs is None or batch.bag is None:
            return self.encoder(x, noise)
        return self.encoder(x, noise, batch.bag.sum_embeddings(self.code_inputs, len(x)))

    def sample_posterior(self, batch: Batch) -> Array:
        """Return draws by rows by latent size. Common random numbers make a row's result independent of its batch."""
        mean, log_sd = self.compute_posterior(batch)
        normals = np.random.default_rng(0).standard_normal((PREDICTION_DRAWS // 2, 1, mean.shape[-1]))
        normals /= np.sqrt(np.mean(normals**2, axis=0))
        return mean + jnp.exp(log_sd) * np.concatenate((normals, -normals)).astype(np.float32)

    def decode_outcome(self, z: Array, baseline: Baseline, noise: Noise | None = None) -> Array:
        """Return the head's parameters given `z`."""
        # With draws and rows on one axis, the weights' gradients need no transposed copies.
        inputs = z.reshape(-1, z.shape[-1])[:, : count_outcome_inputs(self.layout, z.shape[-1])]
        parameters = self.head.compute_parameters(self.outcome(inputs, noise), jnp.zeros(len(inputs)), baseline)
        return parameters.reshape(*z.shape[:-1], -1)

    def compute_risks(self, batch: Batch) -> Array:
        """Return the posterior mean of the head's risk scores, as rows by causes."""
        z = self.sample_posterior(batch)
        return self.head.compute_risks(
            self.outcome(z[..., : count_outcome_inputs(self.layout, z.shape[-1])]).mean(axis=0)
        )

    def compute_parameters(self, batch: Batch, baseline: Baseline) -> Array:
        z = self.sample_posterior(batch)
        if self.calibration is None:
            return self.decode_outcome(z, baseline)
        features = self.outcome(z[..., : count_outcome_inputs(self.layout, z.shape[-1])])
        shift = self.calibration[0] * (self.head.compute_risks(features.mean(axis=0)) - self.calibration[1])
        shift = jnp.broadcast_to(shift, (len(z), *shift.shape))
        return self.head.compute_parameters(features, shift if shift.shape[-1] > 1 else shift[..., 0], baseline)

    def compute_losses(self, batch: Batch, baseline: Baseline, noise: Noise, covariate_weight: float) -> Array:
        """Return minus the outcome's predictive log-likelihood, less `covariate_weight` times the covariates' ELBO."""
        mean, log_sd = self.compute_posterior(batch, noise)
        deviations = jnp.exp(log_sd) * noise.draw_normal((TRAINING_DRAWS // 2, *mean.shape), 2)
        signs = jnp.array([1.0, -1.0]).reshape(2, 1, 1, 1)  # antithetic pairs
        z = (mean + signs * deviations).reshape(-1, *mean.shape)
        outcome = compute_log_likelihood(self.head, self.decode_outcome(z, baseline, noise), batch.targets, baseline)
        return -outcome - covariate_weight * self._estimate_covariate_elbo(batch, z[0], mean, log_sd, noise)

    def compute_ridge_penalty(self) -> Array:
        return jnp.zeros(())

    def estimate_elbo(self, batch: Batch, baseline: Baseline, noise: Noise) -> Array:
        """Return a single-draw estimate of each row's lower bound on log p(covariates, outcome)."""
        mean, log_sd = self.compute_posterior(batch)
        z = mean + jnp.exp(log_sd) * noise.draw_normal(mean.shape, 2)
        outcome = compute_log_likelihood(self.head, self.decode_outcome(z[None], baseline), batch.targets, baseline)
        return outcome + self._estimate_covariate_elbo(batch, z, mean, log_sd, noise)

    def predict_covariates(self, batch: Batch) -> Array:
        """Return the posterior means of the z-scores, and the probabilities of binary values and of levels."""
        decoded = self.covariates(self.decoder(self.sample_posterior(batch)))
        numeric = decoded[..., : self.layout.numeric_count]
        numeric = jnp.where(np.array(self.layout.is_binary, bool), jax.nn.sigmoid(numeric), numeric)
        probabilities = [jax.nn.softmax(decoded[..., levels]) for levels in self.layout.level_slices]
        return jnp.concatenate([numeric, *probabilities], axis=-1).mean(axis=0)

    def compute_covariate_log_density(self, batch: Batch, z: Array) -> Array:
        """Return log p(x | z) of the observed covariates, with numeric ones as z-scores."""
        layout, count = self.layout, self.layout.numeric_count
        decoded = self.covariates(self.decoder(z))
        is_observed = 1 - batch.features[:, layout.mask_start :]
        x, location = batch.features[:, :count], decoded[:, :count]
        binary = jax.nn.log_sigmoid(jnp.where(x > 0, location, -location))
        continuous = compute_student_log_density(x, location, 0.1 + 0.7 * jnp.exp(self.log_scale))
        total = jnp.sum(jnp.where(np.array(layout.is_binary, bool), binary, continuous) * is_observed[:, :count], -1)
        for variable, levels in enumerate(layout.level_slices, count):
            one_hot = batch.features[:, levels] > 0  # indicators are centred, so only the observed level is positive
            total += is_observed[:, variable] * jnp.sum(one_hot * jax.nn.log_softmax(decoded[:, levels]), axis=-1)
        if self.code_weights is not None and self.code_bias is not None and batch.bag is not None:
            total += compute_code_log_probability(batch.bag, z, self.code_weights, self.code_bias)
        return total

    def _estimate_covariate_elbo(self, batch: Batch, z: Array, mean: Array, log_sd: Array, noise: Noise) -> Array:
        elbo = self.compute_covariate_log_density(batch, z)
        for depth, (upward, downward) in enumerate(zip(self.upward, self.downward, strict=True)):
            upper_mean, upper_log_sd = upward(z)
            upper_z = upper_mean + jnp.exp(upper_log_sd) * noise.draw_normal(z.shape, 3 + depth)
            prior_mean, prior_log_sd = downward(upper_z)
            # q(z_l) contributes only its entropy, since the layer above was drawn given z_l.
            residual = (z - prior_mean) * jnp.exp(-prior_log_sd)
            elbo += jnp.sum(log_sd - prior_log_sd + (1 - residual**2) / 2, axis=-1)
            z, mean, log_sd = upper_z, upper_mean, upper_log_sd
        return elbo - jnp.sum((mean**2 + jnp.exp(2 * log_sd) - 1) / 2 - log_sd, axis=-1)


def count_outcome_inputs(layout: FeatureLayout, latent_size: int) -> int:
    """Count the dimensions of z that the outcome depends on. More than the covariates have would only add noise."""
    return min(latent_size, max(layout.rank_start + layout.code_count, 1))


def compute_student_log_density(x: Array, location: Array, scale: Array) -> Array:
    constant = float(gammaln((STUDENT_DF + 1) / 2) - gammaln(STUDENT_DF / 2) - np.log(STUDENT_DF * np.pi) / 2)
    return constant - jnp.log(scale) - (STUDENT_DF + 1) / 2 * jnp.log1p(((x - location) / scale) ** 2 / STUDENT_DF)


def compute_code_log_probability(bag: EmbeddingBag, z: Array, weights: Array, bias: Array) -> Array:
    """Evaluate the sparse Bernoulli likelihood, at a cost per row proportional to its nonzeros.

    With rate r = (z.w + b)^2, an absent code has log probability -r. The sum of that over all codes is a quadratic form
    in z, and each present code then adds log(1 - exp(-r)) + r.
    """
    all_absent = -(jnp.sum(z @ _compute_gram_matrix(weights) * z, axis=-1) + 2 * z @ (bias @ weights) + bias @ bias)
    code, value, row = bag.by_row
    assert row is not None
    rate = (jnp.sum(z[row, None] * weights[code], axis=-1) + bias[code]) ** 2 + 1e-9
    present = jnp.where(value != 0, jnp.log(-jnp.expm1(-rate)) + rate, 0.0)
    return all_absent + jax.ops.segment_sum(present.sum(axis=-1), row, len(z))


@jax.custom_vjp
def _compute_gram_matrix(weights: Array) -> Array:
    """Its gradient takes one matrix product, where automatic differentiation would take two."""
    return weights.T @ weights


_compute_gram_matrix.defvjp(
    lambda weights: (weights.T @ weights, weights), lambda weights, gradient: (weights @ (gradient + gradient.T),)
)
