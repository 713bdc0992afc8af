"""Each covariate's contribution to a deep model's risk score, by integrated gradients over gates.

A gate moves one variable or code of one row from the reference patient's value (0) to the row's own (1). All gates open
together, and a contribution is the integral of the score's derivative in its gate (Sundararajan, Taly and Yan, 2017).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from outlast.models.contributions import build_quadrature, spread_remainder
from outlast.models.deep.architecture import Ensemble, Network
from outlast.models.deep.batches import Batch
from outlast.models.deep.devices import jit_in_float32
from outlast.models.deep.forest import Forest
from outlast.models.deep.heads import Baseline
from outlast.models.deep.model import DeepModel, compute_member_log_survival
from outlast.models.deep.preprocessing import KNOT_LEVELS, Covariates, Preprocessor
from outlast.models.deep.trees import as_leaf, map_members
from outlast.numerics.arrays import Matrix, Vector

TIME_NODES = 5
MIN_PATH_NODES = 4
MAX_PATH_NODES = 16
PATH_BUDGET = 5_000_000  # of nodes times weights

type Quadrature = tuple[Array, Array]  # nodes and weights


class Gates(NamedTuple):
    """`variables` is rows by variables, in the order of the masks. `codes` has the shape of `bag.by_row.value`."""

    variables: Array
    codes: Array | None


def compute_gated_parameters(
    network: Network, batch: Batch, reference: Array, gates: Gates, baseline: Baseline
) -> Array:
    """Return one member's `compute_parameters`, between the `reference` features with no codes and the rows of `batch`.

    This is the only function that depends on the kind of network.
    """
    layout, bag = network.layout, batch.bag
    if isinstance(network, Forest):  # it has no gradient, so its score is split along each tree's path instead
        roots, contributions = network.compute_contributions(batch.features)
        initial = network.compute_contributions(reference)[1]
        scores = roots + (initial + gates.variables[..., None] * (contributions - initial)).sum(axis=1)
        return network.apply_head(scores, baseline)
    feature_gates = jnp.concatenate((gates.variables[:, layout.variable_indices], gates.variables), axis=1)
    if bag is not None and gates.codes is not None:
        bag = bag._replace(by_row=bag.by_row._replace(value=bag.by_row.value * gates.codes))
    features = reference + feature_gates * (batch.features - reference)
    return network.compute_parameters(batch._replace(features=features, bag=bag), baseline)


def build_reference_row(preprocessor: Preprocessor, missing_variables: Sequence[int]) -> Covariates:
    """Return a patient with each number's median, each category's commonest level, and no codes."""
    layout, row = preprocessor.layout, preprocessor.build_missing_row()
    modes = [preprocessor.centre[levels].argmax() for levels in layout.level_slices]
    row.dense_values[0, preprocessor.feature_order] = np.r_[preprocessor.knots[:, len(KNOT_LEVELS) // 2], modes]
    row.dense_values[0, [*missing_variables, *preprocessor.sparse_variables]] = np.nan
    return row


def compute_contributions(
    model: DeepModel, X: Covariates, reference: Covariates, totals: Vector, cause: int | None
) -> Matrix | sparse.csr_array:
    """Return rows by the encoder's variables and then the codes, with row sums of `totals`.

    The result is sparse if `X` is. `totals` are the rows' risk scores, less that of `reference`.
    """
    timeline, preprocessor = model.timeline, model.preprocessor
    nodes, weights = build_quadrature(TIME_NODES)
    duration = timeline.horizon - timeline.origin  # time is duration * node^2, since curves fall fastest at first
    time_grid = as_leaf(duration / timeline.unit * nodes**2), as_leaf(2 * duration * nodes * weights)
    paths = [(ensemble.network, _build_path(ensemble)) for ensemble in model.ensembles if ensemble.share]
    features = as_leaf(preprocessor.compute_features(reference.dense_values))
    is_sparse = X.codes is not None or X.is_cohort
    width = preprocessor.layout.variable_count + preprocessor.layout.code_count
    blocks = [sparse.csr_array((0, width)) if is_sparse else np.zeros((0, width))]
    for rows, batch in model.iterate_batches(X):
        parts = [
            _integrate_gradient(network, batch, features, timeline.baseline, path, time_grid, cause)
            for network, path in paths
        ]
        gradients = jax.tree.map(lambda *arrays: np.sum(arrays, axis=0, dtype=float), *parts)
        block = gradients.variables[:, np.argsort(preprocessor.feature_order)]
        if is_sparse:
            codes = _collect_codes(batch, gradients, preprocessor.layout.code_count)
            block = sparse.hstack([sparse.csr_array(block), codes], "csr")
        blocks.append(spread_remainder(block[: rows.stop - rows.start], totals[rows]))
    return sparse.vstack(blocks, "csr") if is_sparse else np.vstack(blocks)


def _build_path(ensemble: Ensemble) -> Quadrature:
    """Return the gates' values, and weights that sum to the ensemble's share.

    Smooth networks need few nodes. More help with ReLU and piecewise-linear terms, and are used where they cost little,
    which excludes a latent model with its many draws. Trees are linear in their gates.
    """
    node_count = PATH_BUDGET // sum(array.size for array in ensemble.weights.values())
    architecture = ensemble.architecture
    max_count = MIN_PATH_NODES if architecture.latent_size or architecture.tree_count else MAX_PATH_NODES
    nodes, weights = build_quadrature(min(max(node_count, MIN_PATH_NODES), max_count))
    return as_leaf(nodes), as_leaf(ensemble.share * weights)


def _collect_codes(batch: Batch, gradients: Gates, code_count: int) -> sparse.csr_array:
    """Return the entries of `gradients.codes` as rows by codes."""
    shape = len(batch.weight), code_count
    if batch.bag is None or gradients.codes is None:
        return sparse.csr_array(shape)
    codes, _, rows = map(np.asarray, batch.bag.by_row)
    segment, slot = np.nonzero(gradients.codes)
    return sparse.csr_array((gradients.codes[segment, slot], (rows[segment], codes[segment, slot])), shape)


@jit_in_float32
def _integrate_gradient(
    network: Network, batch: Batch, reference: Array, baseline: Baseline, path: Quadrature, time_grid: Quadrature,
    cause: Array | None,
) -> Gates:  # fmt: skip
    """Integrate the gradient of the members' mean risk score, which is minus their survival over `time_grid`."""
    times, time_weights = time_grid

    def sum_risks(gates: Gates) -> Array:
        draws = map_members(lambda member: compute_gated_parameters(member, batch, reference, gates, baseline), network)
        survival = jnp.exp(compute_member_log_survival(network.head, draws, times, baseline, cause))
        return -jnp.sum(survival.mean(axis=0) @ time_weights)

    def add_node(total: Gates, quadrature: Quadrature) -> tuple[Gates, None]:
        node, weight = quadrature
        gradient = jax.grad(sum_risks)(jax.tree.map(lambda leaf: jnp.full_like(leaf, node), total))
        return jax.tree.map(lambda leaf, term: leaf + weight * term, total, gradient), None

    zeros = Gates(
        jnp.zeros((len(batch.weight), network.layout.variable_count), jnp.float32),
        None if batch.bag is None else jnp.zeros_like(batch.bag.by_row.value),
    )
    return jax.lax.scan(add_node, zeros, path)[0]
