"""The optimiser steps and the validation pass, for every network and head.

The members of an ensemble train together on the same batches, each ignoring its own fold of subjects. Their pooled
loss on those folds selects the epoch, so every row is used both to train and to validate. `baselines` has a leading
member axis.

Each call loops over stacked batches. On a CPU the count is an argument, so one compilation serves any number of rows.
On an accelerator it is a constant, since the host would otherwise read the loop's condition after every step; and a
resident data set takes one call for a whole epoch.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from outlast.models.deep import devices
from outlast.models.deep.architecture import Network
from outlast.models.deep.batches import Batch, Dataset, split_into_batches
from outlast.models.deep.config import MAX_EPOCH_ROWS
from outlast.models.deep.embedding_bag import PADDING, round_up_capacity
from outlast.models.deep.forest import Forest
from outlast.models.deep.heads import Baseline
from outlast.models.deep.layers import Noise
from outlast.models.deep.likelihood import compute_log_likelihood
from outlast.models.deep.resident import ResidentDataset
from outlast.models.deep.trees import as_leaf, index_tree, map_members
from outlast.numerics.arrays import Index, Vector

MIN_EPOCH_STEPS = 16  # an epoch repeats a small data set until it has this many steps
MAX_STEPS_PER_CALL = 16
MIN_STEPS_PER_CALL = 8
ROWS_PER_CALL = 8192  # large batches take fewer steps per call, so that the last call has less padding
VALIDATION_CHUNK_ROWS = 256  # divided among the members
ACCELERATOR_CHUNK_ROWS = 4096
CHUNKS_PER_CALL = 8
OPTIMIZERS = frozendict(
    adam=optax.scale_by_adam(b2=0.99),
    rmsprop=optax.chain(optax.scale_by_rms(), optax.trace(0.9, nesterov=True), optax.scale(0.1)),
)


class Hyperparameters(NamedTuple):
    """Traced arguments, which can change without recompilation. None disables a feature."""

    learning_rate: float
    weight_decay: float
    averaging_rate: float | None
    roughness: float  # the precision of the random-walk prior, per row
    dropout: float | None
    masking: Array | None
    ridge: float = 0.0  # the precision of the normal prior on the linear path, per row
    covariate_weight: float = 0.0


class TrainState(NamedTuple):
    network: Network
    average: Network | None  # the moving average of the weights
    optimizer_state: optax.OptState
    step_count: Array


def initialize_state(network: Network, hyperparameters: Hyperparameters, optimizer: str) -> TrainState:
    shapes = jax.eval_shape(OPTIMIZERS[optimizer].init, network)
    optimizer_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    average = None if hyperparameters.averaging_rate is None else network
    return TrainState(network, average, optimizer_state, as_leaf(np.zeros(())))


def run_epoch(
    state: TrainState, dataset: Dataset, baselines: Baseline, hyperparameters: Hyperparameters, optimizer: str,
    batch_size: int, rng: np.random.Generator, max_rows: int = MAX_EPOCH_ROWS,
) -> TrainState:  # fmt: skip
    member_count = len(baselines.edges)
    rows = np.flatnonzero(dataset.fold != 0) if member_count == 1 else np.arange(len(dataset))
    capacity = size = min(batch_size, len(rows))
    if size <= 512:  # small batches share a few shapes, whereas a large one justifies its own compilation
        capacity = max(1 << (size - 1).bit_length(), 32)
    elif size < batch_size:
        capacity = round_up_capacity(size)
    pass_count = -(-MIN_EPOCH_STEPS * size // len(rows))
    sample_size = max(max_rows, MIN_EPOCH_STEPS * size)
    passes = [
        rng.permutation(rows) if len(rows) <= sample_size else rng.choice(rows, sample_size, replace=False)
        for _ in range(pass_count)
    ]
    index = np.concatenate([split_into_batches(shuffled, size, capacity) for shuffled in passes])
    hyperparameters = jax.tree.map(np.float32, hyperparameters)
    is_accelerated = devices.has_accelerator()
    steps_per_call = min(max(ROWS_PER_CALL // capacity, MIN_STEPS_PER_CALL), MAX_STEPS_PER_CALL)
    steps_per_call = len(index) if isinstance(dataset, ResidentDataset) else steps_per_call
    for start in range(0, len(index), steps_per_call):
        chunk, step_count = index[start : start + steps_per_call], None
        if not is_accelerated:
            step_count = len(chunk)
            chunk = np.concatenate((chunk, np.full((steps_per_call - step_count, capacity), PADDING)))
        batches = dataset.build_batches(chunk, is_training=True)
        seeds = rng.integers(2**32, size=(len(chunk), member_count), dtype=np.uint32)
        # These batches were built while the previous call ran. A longer queue would only use memory.
        jax.block_until_ready(state.step_count)
        state = _run_steps(state, batches, seeds, step_count, np.float32(size), baselines, hyperparameters, optimizer)
    return state


@partial(jax.jit, static_argnames="optimizer", donate_argnames="state")
def _run_steps(
    state: TrainState, batches: Batch, seeds: Array, step_count: Array | None, batch_size: Array,
    baselines: Baseline, settings: Hyperparameters, optimizer: str,
) -> TrainState:  # fmt: skip
    def compute_loss(network: Network, member: Array, seed: Array, baseline: Baseline, batch: Batch) -> Array:
        assert not isinstance(network, Forest)
        noise = Noise(seed, settings.dropout, settings.masking)
        losses = network.compute_losses(batch, baseline, noise, settings.covariate_weight)
        prior = settings.roughness * network.head.compute_roughness() + settings.ridge * network.compute_ridge_penalty()
        return jnp.sum(losses * batch.weight * (batch.fold != member)) / batch_size + prior

    def update_weight(weight: Array, direction: Array) -> Array:
        decay = settings.weight_decay if weight.ndim > 2 else 0.0  # biases do not decay
        return weight - settings.learning_rate * (direction + decay * weight)

    def run_step(step: Array, state: TrainState) -> TrainState:
        compute_gradient = jax.grad(partial(compute_loss, batch=index_tree(batches, step)))
        gradient = map_members(compute_gradient, state.network, jnp.arange(seeds.shape[1]), seeds[step], baselines)
        direction, optimizer_state = OPTIMIZERS[optimizer].update(gradient, state.optimizer_state)
        network = jax.tree.map(update_weight, state.network, direction)
        count = state.step_count + 1
        average = None
        if settings.averaging_rate is not None:
            rate = jnp.maximum(settings.averaging_rate, 4 / (count + 3))
            average = optax.incremental_update(network, state.average, rate)
        return TrainState(network, average, optimizer_state, count)

    return jax.lax.fori_loop(0, len(seeds) if step_count is None else step_count, run_step, state)


def evaluate_held_out(network: Network, dataset: Dataset, fold: Index, baselines: Baseline) -> Vector:
    """Return each row's log-likelihood under member `fold[row]`, or zero where that is PADDING."""
    member_rows = [np.flatnonzero(fold == member) for member in range(len(baselines.edges))]
    is_accelerated = devices.has_accelerator()
    size = max((ACCELERATOR_CHUNK_ROWS if is_accelerated else VALIDATION_CHUNK_ROWS) // len(member_rows), 64)
    chunk_count = -(-max(map(len, member_rows)) // size)
    chunks_per_call = chunk_count if isinstance(dataset, ResidentDataset) else CHUNKS_PER_CALL
    index: Index = np.full((-(-chunk_count // chunks_per_call) * chunks_per_call * size, len(member_rows)), PADDING)
    for member, rows in enumerate(member_rows):
        index[: len(rows), member] = rows
    index = index.reshape(-1, chunks_per_call, size, len(member_rows)).transpose(0, 3, 1, 2)
    results: list[Array] = []
    for call, chunks in enumerate(index):
        batches = dataset.build_batches(chunks.reshape(-1, size))
        jax.block_until_ready(results[-1:])  # as in training, one call runs while the next is prepared
        count = None if is_accelerated else min(chunk_count - call * chunks_per_call, chunks_per_call)
        results.append(_evaluate_chunks(network, batches, count, baselines))
    log_likelihood = np.zeros(len(dataset) + 1)  # the last entry receives the padding
    log_likelihood[index] = np.array(results)
    return log_likelihood[:-1]


@devices.jit_in_float32
def _evaluate_chunks(network: Network, batches: Batch, chunk_count: int | None, baselines: Baseline) -> Array:
    """Return members by chunks by rows. `batches` is member-major, and each member's first `chunk_count` are used."""
    shape = len(baselines.edges), len(batches.weight) // len(baselines.edges)
    batches = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), batches)

    def evaluate_member(member: Network, batch: Batch, baseline: Baseline) -> Array:
        return compute_log_likelihood(member.head, member.compute_parameters(batch, baseline), batch.targets, baseline)

    def evaluate_chunk(chunk: Array, results: Array) -> Array:
        member_batches = index_tree(batches, (slice(None), chunk))
        return results.at[:, chunk].set(map_members(evaluate_member, network, member_batches, baselines))

    stop = shape[1] if chunk_count is None else chunk_count
    return jax.lax.fori_loop(0, stop, evaluate_chunk, jnp.zeros_like(batches.weight))
