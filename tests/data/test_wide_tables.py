"""A wide table is centred a block of columns at a time, with the result of one pass and no further copy."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.extmath import randomized_svd

import outlast as ol
from outlast.data import column_blocks
from outlast.data.encoding import Frame, fit_encoder
from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.data.ordering import compute_row_order
from outlast.inference.covariates import centre_design


def build_table(row_count, width):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((row_count, width)) < 0.02, np.nan, rng.normal(size=(row_count, width)))
    table = pd.DataFrame(values).add_prefix("g")
    table.insert(5, "stage", rng.choice(["I", "II", "III", "IV", None], row_count))
    table["g9"] *= 0
    return table


@pytest.mark.parametrize("formula", [None, "ns(g1, 3) + stage * g2 + ."])
def test_blocks_give_the_result_of_one_pass(monkeypatch, formula):
    encoder, values, is_complete = fit_encoder(Frame(build_table(30, 70)), formula)
    arguments = encoder, values, is_complete, np.random.default_rng(1).permutation(30), np.linspace(1, 2, 30)
    expected = centre_design(*arguments)
    monkeypatch.setattr(column_blocks, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(column_blocks, "_MIN_BLOCK_WIDTH", 2)  # splits the columns of a term
    actual = centre_design(*arguments)
    for field in ("matrix", "centre", "variance", "max_deviation", "is_redundant", "is_binary"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-12)


def test_imputer_factor_matches_randomized_svd():
    rng = np.random.default_rng(0)
    centred = rng.normal(size=(80, 200)) * rng.lognormal(size=200)
    centred -= centred.mean(axis=0)
    scale = centred.std(axis=0)
    standardized = centred[compute_row_order(centred)] / scale
    _, singular_values, axes = randomized_svd(standardized, 8, n_iter=2, transpose=True, random_state=0)
    expected = axes.T * singular_values * scale[:, None] / np.sqrt(80)
    np.testing.assert_allclose(ConditionalMeanImputer.fit(centred).covariance_or_factor, expected, atol=1e-9)


def test_unusable_columns_of_a_wide_table_do_not_change_the_fit():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(20, 200))).add_prefix("g")
    strata = np.arange(20) % 2
    padded = table.assign(g3=1.0, g50=strata)  # constant, and constant within strata
    y = ol.Outcome(rng.exponential(size=20), np.ones(20))
    estimator = ol.Cox(penalty="ridge", alpha=1.0, correction=None)
    expected = estimator.fit(table.drop(columns=["g3", "g50"]), y, strata).coef_
    with pytest.warns(ol.OutlastWarning, match="'g3', 'g50'"):
        np.testing.assert_allclose(np.delete(estimator.fit(padded, y, strata).coef_, [3, 50]), expected, atol=1e-10)


def test_centring_allocates_one_copy():
    encoder, values, is_complete = fit_encoder(Frame(build_table(400, 8000)))
    centre_design(encoder, values[:20], is_complete, np.arange(20), None)  # loads the compiled kernels
    tracemalloc.start()
    try:
        centre_design(encoder, values, is_complete, np.arange(400), None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.8 * values.nbytes
