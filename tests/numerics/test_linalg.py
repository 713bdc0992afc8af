import numpy as np
import pytest

from outlast.numerics import linalg
from outlast.numerics.disk_matrix import DiskMatrix


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 2), (203, 7), (130, 32), (64, 40)])
def test_multithreaded_products_equal_numpy(row_count, column_count):
    rng = np.random.default_rng(row_count)
    X = rng.normal(size=(row_count, column_count))
    coef = rng.normal(size=column_count)
    weight = rng.random(row_count)
    destinations = rng.permutation(row_count)
    assert linalg.matvec(X, coef) == pytest.approx(X @ coef)
    if column_count <= 32:  # equal rows must give exactly equal predictors
        assert np.ptp(linalg.matvec(np.tile(X[0], (row_count, 1)), coef)) == 0
    assert linalg.rmatvec(X, weight) == pytest.approx(weight @ X)
    assert linalg.compute_gram(X, weight) == pytest.approx(X.T * weight @ X)
    assert linalg.compute_gram(X) == pytest.approx(X.T @ X)
    centred, *statistics = linalg.centre_columns(X, destinations)
    assert centred[destinations] == pytest.approx(X - X.mean(axis=0))
    assert np.array(statistics) == pytest.approx(np.array([X.mean(0), X.var(0), np.abs(X - X.mean(0)).max(0)]))


@pytest.mark.parametrize("column_count", [3, 40])
def test_disk_matrix_products_equal_numpy(column_count):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(90, column_count))
    coefs = rng.normal(size=(2, column_count))
    weight = rng.random(90)
    blocks = np.array_split(rng.permutation(90), 4)
    X = DiskMatrix(dense.shape, lambda: ((rows, dense[rows]) for rows in blocks))
    assert linalg.matvec(X, coefs[0]) == pytest.approx(dense @ coefs[0])
    assert np.array(list(linalg.iterate_matvecs(X, coefs))) == pytest.approx(coefs @ dense.T)
    assert linalg.rmatvec(X, weight) == pytest.approx(weight @ dense)
    assert linalg.compute_gram(X, weight) == pytest.approx(dense.T * weight @ dense)
    leverages = linalg.compute_leverages(X, linalg.cholesky(linalg.compute_gram(X)))
    assert leverages == pytest.approx(np.diag(dense @ np.linalg.pinv(dense)))
