import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import assert_close

import outlast as ol
from outlast.models.deep import attribution
from outlast.simulate import cox_outcome

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")


def simulate_study(row_count):
    """Return covariates, an outcome, and the terms of its log hazard. Only the missingness of `test` has an effect."""
    rng = np.random.default_rng(0)
    age, lab, test, noise = rng.standard_normal((4, row_count))
    is_late, is_tested = rng.random((2, row_count)) < [[0.3], [0.6]]
    X = pd.DataFrame({
        "stage": np.where(is_late, "late", "early"), "age": 60 + 10 * age, "lab": lab,
        "test": np.where(is_tested, test, np.nan), "noise": noise, "constant": 1.0, "empty": np.nan,
    })  # fmt: skip
    terms = pd.DataFrame({"stage": is_late, "age": 0.6 * age, "lab": np.abs(lab), "test": is_tested}, dtype=float)
    return X, cox_outcome(terms.sum(axis=1).to_numpy(), 0.2, rng), terms


def assert_rows_sum_to(table, expected):
    np.testing.assert_allclose(table.to_numpy().sum(axis=1) + table.attrs["constant"], expected, rtol=0, atol=1e-7)


def assert_remainder_is_small(monkeypatch, model, X, **arguments):
    """The gradients alone must nearly give the sums, or spreading the remainder would hide an error in them."""
    expected = model.explain_prediction(X, **arguments).to_numpy()
    monkeypatch.setattr(attribution, "spread_remainder", lambda contributions, totals: contributions)
    errors = np.abs(model.explain_prediction(X, **arguments).to_numpy() - expected).sum(axis=1)
    assert errors.mean() < 0.03 * np.abs(expected).sum(axis=1).mean()


@pytest.fixture(scope="module", params=[ol.DeepSurvival, ol.LatentSurvival])
def model(request):
    return request.param(members=2, max_epochs=30).fit(*simulate_study(3000)[:2])


def test_contributions_follow_true_terms(model, monkeypatch):
    X, _, terms = simulate_study(300)
    table = model.explain_prediction(X)
    assert list(table) == list(X)
    assert_rows_sum_to(table, model.predict(X))
    assert (terms.corrwith(table[list(terms)]) > 0.9).all()
    assert table.noise.std() < 0.25 * table.age.std()
    assert (table[["constant", "empty"]] == 0).all(axis=None)
    assert_remainder_is_small(monkeypatch, model, X)


def test_reference_is_typical_patient(model):
    X = simulate_study(3000)[0]
    typical = X[:1].assign(stage="early", **X.median(numeric_only=True))
    table = model.explain_prediction(pd.concat([typical, typical.assign(stage="late")]))
    assert table.stage.iloc[0] == 0
    assert table.attrs["constant"] == pytest.approx(model.predict(typical)[0], abs=0.1 * table.stage.iloc[1])
    assert table.stage.iloc[1] == pytest.approx(np.diff(table.sum(axis=1))[0], rel=0.05)


def test_empty_table(model):
    assert model.explain_prediction(simulate_study(9)[0][:0]).shape == (0, 7)


def test_cause(monkeypatch):
    X, y, _ = simulate_study(600)
    y = ol.Outcome.competing(y.time, y.event * np.where(X.stage == "late", 2, 1))
    model = ol.DeepSurvival(members=2, max_epochs=10).fit(X, y)
    tables = [model.explain_prediction(X, cause) for cause in (1, 2)]
    assert_rows_sum_to(tables[1], model.predict(X, 2))
    assert tables[0].stage.mean() < 0 < tables[1].stage.mean()
    assert_remainder_is_small(monkeypatch, model, X, cause=2)


def test_codes_stay_sparse(monkeypatch):
    rng = np.random.default_rng(0)
    dense = (rng.random((1500, 60)) < 0.1).astype(float)
    dense[:, 30] = rng.standard_normal(1500)
    X = sparse.csr_array(dense)
    model = ol.DeepSurvival(members=2, max_epochs=10).fit(X, cox_outcome(2 * dense[:, 7] - dense[:, 30], 0.2, rng))
    table = model.explain_prediction(X)
    assert list(table) == [f"x{index}" for index in range(60)]
    assert table.sparse.to_coo().nnz <= X.nnz
    assert (table.to_numpy()[dense == 0] == 0).all()
    assert_rows_sum_to(table, model.predict(X))
    assert np.corrcoef(table.x7, dense[:, 7])[0, 1] > 0.9 > -0.9 > np.corrcoef(table.x30, dense[:, 30])[0, 1]
    assert_close(model.explain_prediction(X[700:701]).to_numpy(), table.to_numpy()[700:701])

    largest = model.explanation_table(X)
    assert_close(largest.filter(regex="^con").sum(axis=1), model.predict(X))
    assert list(largest.covariate_1) == [f"x{index}" for index in np.abs(table.to_numpy()).argmax(axis=1)]
    assert (largest.covariate_10.isna() == ((table.to_numpy() != 0).sum(axis=1) < 10)).all()
    assert_remainder_is_small(monkeypatch, model, X)
