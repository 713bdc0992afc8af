import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from support import assert_close

import outlast as ol
from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.inference.estimates import build_wald_estimates, pool_estimates
from outlast.simulate import cox_outcome


def simulate_table(rng, row_count):
    z = rng.standard_normal(row_count)
    x = 0.6 * z + 0.8 * rng.standard_normal(row_count)
    return pd.DataFrame(
        {"x": x, "z": z, "g": np.array(list("abc"))[np.digitize(z + rng.standard_normal(row_count), [-0.6, 0.6])]}
    )


def test_imputation_removes_complete_case_bias():
    """Values are missing mostly in rows with events, in a model with an interaction and a category."""
    rng = np.random.default_rng(0)
    X = simulate_table(rng, 4000)
    y = cox_outcome((0.7 * X.x + 0.3 * X.z + 0.8 * (X.g == "c") + 0.4 * X.x * X.z).to_numpy(), 0.5, rng)
    missing_probability = np.where(y.event & (X.z > 0), 0.55, 0.1)
    incomplete = X.assign(
        x=X.x.mask(rng.random(4000) < missing_probability), g=X.g.mask(rng.random(4000) < missing_probability)
    )
    full, imputed = (ol.Cox(formula="x * z + g").fit(data, y).summary() for data in (X, incomplete))
    dropped = ol.Cox(formula="x * z + g", missing="drop").fit(incomplete, y).summary()
    assert (abs(imputed.coef - full.coef) < 2 * imputed.se).all()
    assert (abs(dropped.coef - full.coef) > 4 * imputed.se).any()
    assert (full.se < imputed.se).all()
    assert (imputed.se < dropped.se).all()


def test_pooling_follows_rubins_rules():
    """Estimates 1, 2, 3 with variance 2 each: total 2 + (4/3) 1, missing information 0.4, and 2 / 0.4^2 df."""
    pooled = pool_estimates(
        [build_wald_estimates(np.array([coef]), np.array([[2.0]]), np.array([False])) for coef in (1.0, 2.0, 3.0)]
    )
    assert_close([pooled.coef[0], pooled.se[0] ** 2, pooled.df[0]], [2, 10 / 3, 12.5], 1e-12)


def test_prediction_imputes_from_other_covariates():
    rng = np.random.default_rng(1)
    X = simulate_table(rng, 5000)[["x", "z"]]
    model = ol.Cox().fit(X, cox_outcome(X.x.to_numpy(), 0.3, rng))
    new_rows = pd.DataFrame({"x": [np.nan, 1.2, np.nan], "z": [2.0, 2.0, None]})
    risk = model.predict(new_rows)
    assert risk[0] == pytest.approx(risk[1], abs=0.08)
    assert risk[2] == 0
    assert_close([model.predict(new_rows[i : i + 1])[0] for i in range(3)], risk, 1e-12)


def test_wide_table_is_imputed_from_principal_components():
    rng = np.random.default_rng(2)
    factor = rng.standard_normal(120)
    X = factor[:, None] + rng.standard_normal((120, 300))
    model = ol.Cox().fit(np.where(rng.random(X.shape) < 0.05, np.nan, X), cox_outcome(factor, 0.2, rng))
    half = model.predict(np.where(np.arange(300) % 2, np.nan, X))
    assert np.polyfit(model.predict(X), half, 1)[0] == pytest.approx(1, abs=0.1)


def test_column_collinear_on_observed_rows_is_dropped():
    rng = np.random.default_rng(3)
    X = simulate_table(rng, 200)[["x", "z"]]
    y = cox_outcome(X.x.to_numpy(), 0.3, rng)
    X["duplicate"] = (2 * X.z).mask(rng.random(200) < 0.3)
    X["x"], X["z"] = X.x.mask(rng.random(200) < 0.1), X.z.mask(rng.random(200) < 0.1)
    X["difference"] = X.x - X.z
    with pytest.warns(ol.OutlastWarning, match="'duplicate', 'difference'"):
        model = ol.Cox().fit(X, y)
    assert model.coef_[0] == pytest.approx(1, abs=0.3)


def test_time_constant_covariate_is_imputed_once_per_subject():
    rng = np.random.default_rng(4)
    x = rng.standard_normal(1500)
    y = cox_outcome(x, 0.3, rng)
    X, fifth = np.where(rng.random(1500) < 0.4, np.nan, x)[:, None], np.tile(np.arange(5), 1500)
    long = y[np.repeat(np.arange(1500), 5)]
    split = ol.Outcome(
        long.time * (fifth + 1) / 5,
        long.event & (fifth == 4),
        entry=long.time * fifth / 5,
        subject=np.repeat(np.arange(1500), 5),
    )
    unsplit, episodes = ol.Cox(correction=None).fit(X, y), ol.Cox(correction=None).fit(np.repeat(X, 5, axis=0), split)
    assert episodes.coef_[0] == pytest.approx(unsplit.coef_[0], abs=0.05)


def test_indicator_option_equals_explicit_indicator(table_a):
    X, y = table_a[["x"]].mask(table_a.id == 4), ol.Outcome(table_a.time, table_a.event)
    model = ol.Cox(correction=None, missing="indicator").fit(X, y)
    filled = X.fillna(X.mean()).assign(marker=X.x.isna())
    assert list(model.summary().index) == ["x", "x missing"]
    assert_close(model.predict(X), ol.Cox(correction=None).fit(filled, y).predict(filled), 1e-9)


def test_nearly_empty_column_is_dropped():
    study = ol.simulate.cox_study(200, 3)
    study.X[4:, 2] = np.nan
    with pytest.warns(ol.OutlastWarning, match="nearly empty.*'x2'"):
        assert ol.Cox().fit(study.X, study.y).summary()["p"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    "model", [ol.Cox(), ol.Cox(correction=None), ol.Cox(periods={"x0": [0.2]}), ol.Parametric()], ids=repr
)
def test_survival_interval_includes_imputation_variance(model):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((6000, 3)) + rng.standard_normal((6000, 1))) * [3, 1, 1]
    eta = X @ [0.2, -0.5, 0.3]
    model = clone(model).fit(X[:4000], ol.simulate.cox_outcome(eta[:4000], 0.3, rng))
    new_rows, truth = X[4000:].copy(), np.exp(-0.5 * np.exp(eta[4000:, None]))
    complete_limits = np.array(model.predict_survival_interval(new_rows, 0.5))
    new_rows[1:1000, 0], new_rows[1000:, :2] = np.nan, np.nan
    lower, upper = limits = np.array(model.predict_survival_interval(new_rows, 0.5))
    np.testing.assert_allclose(limits[:, 0], complete_limits[:, 0])
    is_covered = (lower < truth) & (truth < upper)
    assert [is_covered[1:1000].mean(), is_covered[1000:].mean()] == pytest.approx([0.95, 0.95], abs=0.03)


def test_factor_imputation_error_is_conditional_variance():
    """Three standard columns share a factor with loading 0.6, so any two have the covariance 0.36.

    Given the third, each of the first two has the variance 1 - 0.36^2, and they have the covariance 0.36 - 0.36^2.
    """
    imputer, missing_mask = (
        ConditionalMeanImputer(np.full((3, 1), 0.6), np.ones(3), 100),
        np.array([[True, True, False], [False] * 3]),
    )
    expected = [np.array([[1, 0.36], [0.36, 1]]) - 0.36**2, np.zeros((2, 2))]
    np.testing.assert_allclose(imputer.compute_error_covariance(missing_mask, np.eye(3)[:, :2]), expected)
