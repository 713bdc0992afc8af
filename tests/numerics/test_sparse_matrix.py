"""`SparseMatrix` against the dense array that it represents."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from outlast.numerics import linalg
from outlast.numerics.sparse_matrix import centre_sparse_columns

ROW_COUNT = 240


def build_pair(rng):
    """Return a centred sparse matrix and its array, with a dense column whose mean is 1e8 standard deviations."""
    dense = rng.normal(size=(ROW_COUNT, 12)) * (rng.random((ROW_COUNT, 12)) < np.geomspace(0.02, 0.9, 12))
    dense[:, 4] = 1e8 + rng.normal(size=ROW_COUNT)
    order = rng.permutation(ROW_COUNT)
    matrix, mean, variance, max_deviation = centre_sparse_columns(sparse.csr_array(dense), order)
    assert_allclose(mean, dense.mean(axis=0))
    assert_allclose(variance, dense.var(axis=0))
    assert_allclose(max_deviation, np.abs(dense - mean).max(axis=0))
    return matrix, (dense - mean)[order]


def centre_within_groups(matrix, dense, group_count, rng):
    groups, weights = rng.permutation(ROW_COUNT) % group_count, rng.random(ROW_COUNT)
    shares = weights / np.bincount(groups, weights)[groups]
    means = (groups == np.arange(group_count)[:, None]) @ (shares[:, None] * dense)
    return matrix.centre_within_groups(groups, group_count, shares), dense - means[groups]


def transform_pair(name, matrix, dense, rng):
    rows, factors = rng.integers(ROW_COUNT, size=300), rng.normal(size=ROW_COUNT)
    loadings, offsets = rng.normal(size=(ROW_COUNT, 2)), rng.normal(size=(2, 12))
    match name:
        case "rows":
            return matrix[rows], dense[rows]
        case "columns":
            return matrix.take(np.array([7, 4, 0]), axis=1), dense[:, [7, 4, 0]]
        case "scaled":
            return (matrix + offsets[1]).scale_columns(offsets[0]), (dense + offsets[1]) * offsets[0]
        case "large groups":
            return centre_within_groups(matrix, dense, 3, rng)
        case "small groups":
            return centre_within_groups(*centre_within_groups(matrix, dense, 120, rng), 80, rng)
        case "low rank":
            matrix, dense = centre_within_groups(matrix, dense, 120, rng)
            matrix = matrix.subtract_product(loadings, offsets).scale_rows(factors) - offsets[0]
            return matrix, factors[:, None] * (dense - loadings @ offsets) - offsets[0]
    return matrix, dense


@pytest.mark.parametrize("name", ["plain", "rows", "columns", "scaled", "large groups", "small groups", "low rank"])
def test_products_match_the_dense_array(name):
    rng = np.random.default_rng(len(name))
    matrix, dense = transform_pair(name, *build_pair(rng), rng)
    weights, right = rng.random(len(dense)), rng.normal(size=(dense.shape[1], 3))
    left, gram = rng.normal(size=(3, len(dense))), dense.T * weights @ dense
    for actual, expected in (
        (matrix.toarray(), dense),
        (linalg.matvec(matrix, right[:, 0]), dense @ right[:, 0]),
        (linalg.rmatvec(matrix, weights), weights @ dense),
        (linalg.matmul(matrix, right), dense @ right),
        (linalg.matmul(left, matrix), left @ dense),
        (linalg.compute_gram(matrix, weights), gram),
        (linalg.sum_squares(matrix, weights), gram.diagonal()),
        (linalg.compute_leverages(matrix, linalg.cholesky(gram)), (dense @ np.linalg.inv(gram) * dense).sum(axis=1)),
    ):
        assert type(actual) is np.ndarray
        assert_allclose(actual, expected, atol=1e-9)
