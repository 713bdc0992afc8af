"""The heads, the likelihood and the latent model's terms, against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import logsumexp

import outlast as ol
from outlast.models.deep.architecture import Architecture
from outlast.models.deep.batches import Dataset
from outlast.models.deep.heads import Baseline, CategoricalHead, FlowHead
from outlast.models.deep.latent import compute_code_log_probability, compute_student_log_density
from outlast.models.deep.layers import Noise
from outlast.models.deep.likelihood import Targets, compute_log_likelihood
from outlast.models.deep.preprocessing import FeatureLayout
from outlast.models.deep.timeline import Timeline
from outlast.models.deep.trees import index_tree

BASELINE = Baseline(jnp.float32([0, 0.3, 1, 1.5, 4]), jnp.float32([-0.5, 0.2, -1, 0]))
TIMELINE = Timeline(0.0, 1.0, *map(np.asarray, BASELINE), 4.0)
HEADS = {
    "hazards": lambda rng: CategoricalHead(3, 4, False, rng),
    "softmax": lambda rng: CategoricalHead(3, 4, True, rng),
    "weibull": lambda rng: FlowHead(3, "weibull", (), rng),
    "lognormal": lambda rng: FlowHead(3, "lognormal", (), rng),
    "exponential": lambda rng: FlowHead(3, "exponential", (), rng),
    "tanh flow": lambda rng: FlowHead(3, "weibull", ("tanh", "linear"), rng),
    "composed flow": lambda rng: FlowHead(3, "lognormal", ("linear", "planar", "radial", "tanh"), rng),
}


def perturb_weights(tree, rng, size):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf + size * rng.standard_normal(leaf.shape), jnp.float32), tree)


def build_distribution(name, rows, seed=0):
    rng = np.random.default_rng(seed)
    head = perturb_weights(HEADS[name](rng), rng, 0.2)
    parameters = head.compute_parameters(jnp.float32(rng.standard_normal((1, 3))), jnp.float32([0.3]), BASELINE)
    return head, jnp.repeat(parameters, rows, axis=0)[None]


def evaluate_targets(head, parameters, targets):
    return np.asarray(jax.jit(compute_log_likelihood)(head, parameters, targets, BASELINE), float)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("seed", range(2))
def test_survival_is_monotone_and_matches_integrated_density(name, seed):
    times = np.r_[0, np.geomspace(1e-9, 12, 20_000), 1e12].astype(np.float32)
    head, parameters = build_distribution(name, len(times), seed)
    survival = np.exp(evaluate_targets(head, parameters, Targets(times)))
    density = np.exp(evaluate_targets(head, parameters, Targets(times, np.ones_like(times))))[1:-1]
    assert survival[0] == 1
    assert survival[-1] < 1e-4
    assert (np.diff(survival) < 1e-6).all()
    integral = np.cumsum(np.diff(times[1:-1]) * (density[1:] + density[:-1]) / 2)
    np.testing.assert_allclose(survival[1] - survival[2:-1], integral, atol=1e-3)


@pytest.mark.parametrize("name", ["hazards", "composed flow"])
def test_every_censoring_type(name):
    head, parameters = build_distribution(name, 4)
    s = np.exp(evaluate_targets(head, parameters, Targets(np.float32([0.2, 0.5, 1, 2]))))
    y = ol.Outcome.interval([0, 0.5, 1, 0.5], [0.5, 2, np.inf, 1], entry=[0, 0, 0.2, 0.2])
    expected = [1 - s[1], s[1] - s[3], s[2] / s[0], (s[1] - s[2]) / s[0]]
    np.testing.assert_allclose(
        np.exp(evaluate_targets(head, parameters, TIMELINE.build_targets(y))), expected, rtol=1e-4
    )
    cells = TIMELINE.build_targets(ol.Outcome([0, 0.7, 1, 2], [1, 1, 1, 0]), resolution=0.5)
    np.testing.assert_allclose(
        np.exp(evaluate_targets(head, parameters, cells)), [1 - s[1], s[1] - s[2], s[1] - s[2], s[3]], rtol=1e-4
    )


def test_start_stop_rows_sum_to_the_unsplit_row():
    head, parameters = build_distribution("hazards", 3)
    unsplit, first, second = evaluate_targets(
        head, parameters, TIMELINE.build_targets(ol.Outcome([2, 0.7, 2], [1, 0, 1], entry=[0, 0, 0.7]), resolution=0.5)
    )
    assert unsplit == pytest.approx(first + second, abs=1e-5)


def test_the_sparse_bernoulli_equals_the_dense_formula():
    rng = np.random.default_rng(0)
    present, z = rng.random((6, 40)) < 0.1, rng.standard_normal((6, 3))
    weights, bias = 0.2 * rng.standard_normal((40, 3)), 0.2 * rng.standard_normal(40)
    bag = Dataset(np.zeros((6, 0)), sparse.csr_array(present.astype(np.float32))).build_batches(np.arange(6)[None]).bag
    dense = stats.bernoulli.logpmf(present, 1 - np.exp(-((z @ weights.T + bias) ** 2))).sum(axis=1)
    np.testing.assert_allclose(
        compute_code_log_probability(index_tree(bag, 0), *map(jnp.float32, (z, weights, bias))), dense, rtol=1e-4
    )


def test_student_log_density():
    np.testing.assert_allclose(
        compute_student_log_density(jnp.array([-2.0, 0.3]), 0.5, 1.5), stats.t.logpdf([-2, 0.3], 4, 0.5, 1.5), rtol=1e-5
    )


@pytest.mark.parametrize("depth", [1, 2])
def test_elbo_equals_log_evidence_minus_kl_divergence(depth):
    """One latent dimension per layer, integrated on a grid. The row has a number, a missing number and a category."""
    rng = np.random.default_rng(1)
    layout = FeatureLayout((False, False), (2,), 0)
    members = Architecture("weibull", 4, (), (5,), "silu", False, 1, 0, 1, depth, (4,)).build_network(layout, rng)
    model = perturb_weights(index_tree(members, 0), rng, 0.2)

    def build_repeated_batch(count):
        features = np.tile(np.float32([0.8, 0, -0.4, 0.4, 1, 0, 0, 1, 0]), (count, 1))
        dataset = Dataset(features, None, Targets(np.full(count, 0.7), np.ones(count)))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), dataset.build_batches(np.arange(count)[None]))

    bound = float(
        jax.jit(lambda m, batch: m.estimate_elbo(batch, BASELINE, Noise(jnp.uint32(7))))(
            model, build_repeated_batch(40_000)
        ).mean()
    )
    grid = np.linspace(-6, 6, 601)
    batch = build_repeated_batch(len(grid))
    z = jnp.float32(grid[:, None])
    log_step = np.log(grid[1] - grid[0])
    log_conditional = np.asarray(model.compute_covariate_log_density(batch, z)) + evaluate_targets(
        model.head, model.decode_outcome(z[None], BASELINE), batch.targets
    )

    def compute_log_mass(values, mean, log_sd):
        return stats.norm.logpdf(values, np.asarray(mean), np.exp(log_sd)) + log_step

    log_q = compute_log_mass(grid[:, None], *model.compute_posterior(batch))  # z by the layer above
    joint = log_conditional[:, None] + (stats.norm.logpdf(grid) + log_step)[:, None]
    if depth == 2:
        joint = (
            log_conditional[:, None]
            + compute_log_mass(grid, *model.downward[0](z)).T
            + stats.norm.logpdf(grid)
            + log_step
        )
        log_q = log_q + compute_log_mass(grid, *model.upward[0](z))
    exact = logsumexp(joint)
    assert bound < exact
    assert bound == pytest.approx(exact - np.sum(np.exp(log_q) * (log_q - joint + exact)), rel=0.02)
