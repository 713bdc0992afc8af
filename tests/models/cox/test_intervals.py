"""Cox regression on interval-censored times."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r

import outlast as ol
from outlast.models.nonparametric import intervals
from outlast.simulate import cox_study
from outlast.simulate.extended import visited_study


def test_common_visits_give_a_binomial_regression(tmp_path):
    """With common visits the model is a complementary log-log regression of each visit's result."""
    study, rows = cox_study(300, 2, censoring=0), np.arange(300)
    visit = np.clip(np.ceil(study.y.time * 3), 1, 5)
    y = ol.Outcome.interval(visit - 1, np.where(visit == 5, np.inf, visit))
    table = pd.DataFrame({"a": study.X[:, 0], "b": study.X[:, 1], "s": rows % 2, "w": 1 + rows % 3})
    table.assign(v=visit).to_csv(tmp_path / "d.csv")
    setup = """e <- merge(d, data.frame(k = 1:4)); e <- e[e$k <= e$v, ]
    f <- glm(k == v ~ 0 + a + b + factor(k + 4 * s), binomial("cloglog"), e, w, epsilon = 1e-14)
    p <- predict(f, data.frame(a = 1, b = 0, s = 1, k = 1:4), "response")
    h <- optimHess(coef(f), function(b) -sum(e$w * dbinom(f$y, 1, -expm1(-exp(model.matrix(f) %*% b)), log = TRUE)))"""
    expected = evaluate_in_r(
        tmp_path / "d.csv", setup, coef="coef(f)[1:2]", se="sqrt(diag(solve(h)))[1:2]", curve="cumprod(1 - p)"
    )
    model = ol.Cox(correction=None).fit(table, y, strata="s", sample_weight="w")
    assert_close(model.coef_, expected["coef"])
    assert_close(model.summary()["se"], expected["se"], 1e-4)
    new = pd.DataFrame({"a": [1], "b": [0], "s": [1]})
    assert_close(model.predict_survival_function(new, [1, 2, 3, 4])[0], expected["curve"])


def test_narrow_intervals_approach_the_partial_likelihood(tmp_path):
    study = cox_study(1500, 2)
    narrow = ol.Outcome.interval(study.y.time * (1 - 1e-6), np.where(study.y.event, study.y.time, np.inf))
    ol.Cox().fit(study.X, narrow).save(tmp_path / "model")
    model, cox, new = ol.load(tmp_path / "model"), ol.Cox(correction=None).fit(study.X, study.y), study.X[:3]
    assert "interval-censored" in model.describe_model()
    assert_close(model.summary()[["coef", "se"]], cox.summary()[["coef", "se"]], 0.01)
    assert_close(model.predict_survival_interval(new, [0.2, 0.6]), cox.predict_survival_interval(new, [0.2, 0.6]), 0.02)


def test_wide_intervals_are_fitted_scored_and_saved(tmp_path):
    study = cox_study(400, 2, censoring=0, effects=1)
    lower = np.minimum(np.floor(2 * study.y.time) / 2, 2)
    y = ol.Outcome.interval(lower, np.where(lower < 2, lower + 0.5, np.inf))
    model = ol.Cox().fit(study.X, y)
    np.testing.assert_allclose(model.coef_, ol.Cox().fit(study.X, study.y).coef_, atol=0.1)
    assert model.score(study.X, y) > 0.7
    model.save(tmp_path / "model")
    loaded = ol.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())
    assert_close(*(fitted.predict_survival_function(study.X[:3], [0.5, 1.2]) for fitted in (loaded, model)))
    with pytest.raises(ol.InputError, match="not intervals"):
        model.residuals(study.X, y)


def test_intervals_that_are_all_exact_or_open_give_the_partial_likelihood():
    study = cox_study(100, 2)
    y = ol.Outcome.interval(study.y.time, np.where(study.y.event, study.y.time, np.inf))
    assert_close(ol.Cox().fit(study.X, y).coef_, ol.Cox().fit(study.X, study.y).coef_)


def test_the_iterative_solver_agrees_with_the_direct_one(monkeypatch):
    X, y = visited_study(300, [0.5, -0.5])
    direct = ol.Cox(correction=None).fit(X, y).summary()
    monkeypatch.setattr(intervals, "MAX_BANDED_FLOPS", 0)
    assert_close(ol.Cox(correction=None).fit(X, y).summary()[["coef", "se"]], direct[["coef", "se"]])


def test_missing_values_are_imputed_with_the_intervals():
    X, y = visited_study(800, [0.6, -0.5])
    complete = ol.Cox(correction=None).fit(X, y)
    X[::3, 0] = np.nan
    imputed = ol.Cox(correction=None, imputations=5).fit(X, y)
    assert_close(imputed.coef_, complete.coef_, 0.15)
    assert imputed.summary()["se"].iloc[0] > complete.summary()["se"].iloc[0]


def test_invalid_input_is_rejected():
    with pytest.raises(ol.InputError, match="overlaps every other"):
        ol.Cox().fit([[0], [1], [2]], ol.Outcome.interval([0, 1, 2], [5, 6, 7]))
    with pytest.raises(ol.InputError, match="leave out periods"):
        ol.Cox(periods={"x0": [1.0]}).fit(*visited_study(50, [0.5]))
