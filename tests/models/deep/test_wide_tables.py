"""Screening, boosted trees and calibration."""

import numpy as np
import pandas as pd
import pytest

import outlast as ol
from outlast.models.deep import boosting, estimator
from outlast.models.deep.deep_survival import _screen_and_boost
from outlast.models.deep.preprocessing import infer_columns
from outlast.models.deep.relevance import estimate_relevance
from outlast.models.deep.trees import index_tree
from tests.support import assert_close

WIDTH = 60
OPTIONS = {"members": 2, "max_epochs": 3, "hidden": (8,), "bins": 8}


def simulate_study(row_count, seed):
    """The risk has a threshold, a U shape, a level and informative missingness. Most columns are noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.standard_normal((row_count, WIDTH))).add_prefix("x")
    X["group"] = rng.choice(["a", "b", "c"], row_count)
    is_missing = rng.random(row_count) < 0.3
    terms = pd.DataFrame(
        {"x0": 1.5 * (X.x0 > 0.5), "x1": np.abs(X.x1), "x2": 1.0 * is_missing, "group": 1.0 * (X.group == "b")}
    )
    X.loc[is_missing, "x2"] = np.nan
    time, end = rng.exponential(np.exp(2 - terms.sum(axis=1))), rng.exponential(3, row_count)
    return X, ol.Outcome(np.minimum(time, end), time <= end), terms


class BoostedOnly(ol.DeepSurvival):
    def _train_components(self, trainer):
        return [_screen_and_boost(trainer)[1]]


@pytest.fixture(scope="module")
def model():
    return ol.DeepSurvival(**OPTIONS).fit(*simulate_study(2000, 0)[:2])


def test_wide_table_gets_trees_and_nears_the_true_concordance(model):
    X, y, terms = simulate_study(3000, 1)
    assert model.summary().loc["2 boosted-tree models", "share"] > 0.3
    assert model.score(X, y) > ol.metrics.concordance(y, terms.sum(axis=1)) - 0.02
    observed = ol.KaplanMeier().fit(y).survival([0.3, 1.5])
    np.testing.assert_allclose(model.predict_survival_function(X, [0.3, 1.5]).mean(axis=0), observed, atol=0.03)


def test_trees_are_saved_as_arrays_and_explained(model, tmp_path):
    X, _, terms = simulate_study(200, 2)
    model.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    assert_close(loaded.predict(X), model.predict(X))
    contributions = loaded.explain_prediction(X)
    assert np.ptp(contributions.sum(axis=1) - model.predict(X)) < 1e-9
    assert set(contributions.std().nlargest(4).index) == set(terms)
    assert contributions.corrwith(terms).min() > 0.85


@pytest.mark.parametrize("is_competing", [False, True])
def test_stored_trees_reproduce_lightgbm(monkeypatch, is_competing):
    X, y, _ = simulate_study(600, 3)
    y = ol.Outcome.competing(y.time, y.event * (1 + (X.x3 > 0))) if is_competing else y
    boosters, inputs = [], []
    add_trees, select_inputs = boosting._add_trees, boosting.select_inputs
    monkeypatch.setattr(boosting, "_add_trees", lambda *items: (boosters.append(items[1]), add_trees(*items)))
    monkeypatch.setattr(boosting, "select_inputs", lambda *items: (inputs.append(items), select_inputs(*items))[1])
    monkeypatch.setattr(estimator, "calibrate_components", lambda _, components: components)
    forest = BoostedOnly(**OPTIONS | {"members": 1}).fit(X, y).model_.ensembles[0].network
    ((layout, features),) = inputs
    member = index_tree(forest, 0)
    roots, contributions = member.compute_contributions(features)
    tree_count = np.count_nonzero(np.asarray(member.values[-1]).any(axis=1))
    expected = boosters[-1].predict(np.asarray(select_inputs(layout, features)), num_iteration=tree_count)
    assert tree_count >= 20
    np.testing.assert_allclose((roots + contributions.sum(axis=1))[:, -1], expected, atol=1e-4)


def test_effect_without_marginal_association_survives_screening():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2400, WIDTH))
    risk = X[:, 1].copy()
    X[:, 1] = X[:, 0] + 0.6 * risk  # only the difference of the first two columns matters
    y = ol.Outcome(rng.exponential(np.exp(-risk)), np.ones(len(X), bool))
    model = ol.DeepSurvival(**OPTIONS | {"max_epochs": 30}).fit(X[:1200], y[:1200])
    assert model.score(X[1200:], y[1200:]) > ol.metrics.concordance(y[1200:], risk[1200:]) - 0.05


def test_panel_of_rare_flags_gives_finite_curves():
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((500, WIDTH)) < 0.015)
    y = ol.Outcome(rng.exponential(size=len(X)), np.ones(len(X), bool))
    survival = ol.DeepSurvival(**OPTIONS).fit(X, y).predict_survival_function(X, [np.log(2)])
    assert np.mean(survival) == pytest.approx(0.5, abs=0.07)


def test_relevance_keeps_each_kind_of_effect_and_removes_noise():
    X, _, terms = simulate_study(2000, 4)
    preprocessor, covariates = infer_columns(X)
    preprocessor = preprocessor.fit_scaling(covariates.values)
    residuals = terms.sum(axis=1).to_numpy() + np.random.default_rng(0).standard_normal(len(X))
    features = preprocessor.compute_features(covariates.values)
    (relevance,) = estimate_relevance(preprocessor.layout, features, (residuals - residuals.mean())[None, None])
    relevance = pd.Series(relevance, X.columns[preprocessor.feature_order])
    assert relevance[terms.columns].min() > 0.99
    assert relevance.drop(terms.columns).median() < 0.05


@pytest.mark.parametrize(
    ("model_type", "likelihood"),
    [(ol.DeepSurvival, "categorical"), (ol.DeepSurvival, "weibull"), (ol.LatentSurvival, "categorical")],
)
def test_undertrained_model_is_calibrated(model_type, likelihood):
    study = ol.simulate.cox_study(4500, 4, random_state=0)
    options = OPTIONS | {"max_epochs": 1, "learning_rate": 0.002 if model_type is ol.DeepSurvival else 0.025}
    model = model_type(likelihood, **options | {"members": 6}).fit(study.X[:1500], study.y[:1500])
    risk = np.log(-np.log(model.predict_survival_function(study.X[1500:], [np.median(study.y.time)])))
    assert ol.Cox(correction=None).fit(risk, study.y[1500:]).coef_[0] == pytest.approx(1, abs=0.2)
