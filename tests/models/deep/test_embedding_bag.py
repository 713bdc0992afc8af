"""The embedding bag against SciPy's sparse product."""

import jax
import numpy as np
import pytest
from scipy import sparse

from outlast.models.deep.embedding_bag import PADDING, BagBuilder
from outlast.models.deep.trees import index_tree


@pytest.mark.parametrize("width", [12, 600])
def test_product_and_gradient_match_dense_matrix(width):
    """Some codes are in most rows, and rows have from none to dozens. The second bag exceeds the initial capacity."""
    rng = np.random.default_rng(width)
    probability = np.outer(rng.random(90) ** 2 * 8, 1 / (1 + np.arange(width) / 3))
    codes = sparse.csr_array(
        ((rng.random(probability.shape) < probability) * rng.normal(size=probability.shape)).astype(np.float32)
    )
    table, cotangent = (rng.standard_normal((rows, 5)).astype(np.float32) for rows in (width, 64))
    builder = BagBuilder(codes)
    for row_count in (3, 60):
        index = np.full((2, 64), PADDING)
        index[:, :row_count] = rng.integers(90, size=(2, row_count))
        bag = index_tree(builder.build_bags(index, is_training=True), 1)
        matrix = codes.toarray()[index[1]] * (index[1] != PADDING)[:, None]

        @jax.jit
        def compute_product_and_gradient(bag, table):
            total, pullback = jax.vjp(lambda weights: bag.sum_embeddings(weights, 64), table)
            return total, pullback(cotangent)[0]

        total, gradient = compute_product_and_gradient(bag, table)
        np.testing.assert_allclose(total, matrix @ table, atol=1e-4)
        np.testing.assert_allclose(gradient, matrix.T @ cotangent, atol=1e-4)
