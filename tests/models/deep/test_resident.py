"""The accelerator's code paths, run on the default device, against the batches that the host builds."""

import jax
import numpy as np
import pytest
from scipy import sparse

import outlast as ol
from outlast.data.encoding.sparse_records import SparseRecords
from outlast.models.deep import devices, resident
from outlast.models.deep.batches import Dataset
from outlast.models.deep.embedding_bag import PADDING
from outlast.models.deep.likelihood import Targets
from outlast.models.deep.preprocessing import fit_cohort_preprocessor
from outlast.models.deep.resident import ResidentDataset, move_to_device
from outlast.models.deep.trees import index_tree
from outlast.simulate import cox_outcome


def simulate_records(row_count, code_density, rng):
    numbers = sparse.random_array((row_count, 3), density=0.6, format="csr", rng=rng)
    codes = sparse.random_array((row_count, 40), density=code_density, format="csr", dtype=np.float32, rng=rng)
    return SparseRecords(numbers, codes, tuple(f"x{index}" for index in range(43)))


@pytest.mark.parametrize("code_density", [0.0, 0.1])
def test_resident_batches_equal_host_batches(monkeypatch, code_density):
    """The features are uploaded in chunks of 7 rows, and the second call exceeds the first one's capacity."""
    monkeypatch.setattr(resident, "UPLOAD_CHUNK_CELLS", 63)
    rng = np.random.default_rng(0)
    X = simulate_records(50, code_density, rng)
    features = fit_cohort_preprocessor(X, np.arange(50), np.ones(50, bool)).build_features(X.numbers)
    parts = features, X.codes, Targets(rng.random(50, np.float32)), rng.random(50), rng.integers(-1, 3, 50)
    dataset = ResidentDataset(*parts)
    for padding_fraction in (0.9, 0.1):
        index = np.where(rng.random((2, 32)) < padding_fraction, PADDING, rng.integers(50, size=(2, 32)))
        actual, expected = dataset.build_batches(index, True), Dataset(*parts).build_batches(index, True)
        jax.tree.map(np.testing.assert_array_equal, actual._replace(bag=None), expected._replace(bag=None))
        matrix = index_tree(actual.bag, 1).sum_embeddings(np.eye(40, dtype=np.float32), 32)
        np.testing.assert_array_equal(matrix, X.codes.toarray()[index[1]] * (index[1, :, None] != PADDING))


@pytest.mark.parametrize(("free_bytes", "expected"), [(0, Dataset), (10**6, Dataset), (10**7, ResidentDataset)])
def test_data_are_resident_only_if_they_fit(monkeypatch, free_bytes, expected):
    monkeypatch.setattr(devices, "get_free_bytes", lambda: free_bytes)
    assert type(move_to_device(Dataset(np.zeros((1000, 250), np.float32)))) is expected


def test_resident_and_streamed_training_give_the_cpu_model(monkeypatch):
    """Without masking and dropout, whose seeds depend on how steps are grouped into calls. An epoch has 18 steps."""
    rng = np.random.default_rng(0)
    X = sparse.csr_array(np.c_[rng.standard_normal((680, 2)), simulate_records(680, 0.05, rng).codes.toarray()])
    y = cox_outcome(X[:, :12] @ np.r_[1, 0, np.full(10, 3)], 0.3, rng)
    estimator = ol.DeepSurvival(preset="paper", hidden=(8,), bins=6, batch_size=32, max_epochs=3, learning_rate=0.01)
    predictions = []
    for is_accelerated, free_bytes in (False, 0), (True, 0), (True, 10**9):
        monkeypatch.setattr(devices, "has_accelerator", lambda value=is_accelerated: value)
        monkeypatch.setattr(devices, "get_free_bytes", lambda value=free_bytes: value)
        predictions.append(estimator.fit(X, y).predict_survival_function(X, [0.5]))
    assert predictions[0].std() > 0.05
    np.testing.assert_allclose(predictions[1:], [predictions[0]] * 2, atol=1e-3)
