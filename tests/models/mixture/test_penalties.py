"""Ridge, lasso and elastic-net fits of joint likelihoods."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_close, evaluate_in_r

import outlast as ol
from outlast.simulate import cox_study
from outlast.simulate.extended import cure_study, frailty_study, visited_study

COEF = np.r_[0.8, -0.6, 0.5, np.zeros(17)]


def test_ridge_with_a_frailty_equals_coxph(tmp_path):
    X, y, ward = frailty_study(40, 5, [0.6, -0.4, 0.2], variance=0.8)
    table = pd.DataFrame(stats.zscore(X), columns=["a", "b", "c"])
    table.assign(time=y.time, event=1 * y.event, ward=ward).to_csv(tmp_path / "d.csv")
    model = ol.FrailtyCox(penalty="ridge", alpha=0.2, unpenalized="a").fit(3 * table, y, cluster=ward)
    # glmnet's lambda is per row, and its penalty factors add up to the number of columns.
    ridge = f"ridge(b, c, theta = {0.2 * 200 * 3 / 2}, scale = FALSE)"
    call = f"coxph(Surv(time, event) ~ a + {ridge} + frailty(ward, theta = {model.frailty_variance_}), d)"
    assert_close(3 * model.coef_, evaluate_in_r(tmp_path / "d.csv", "", coef=f"coef({call})")["coef"], 1e-3)
    assert model.summary()["se"].isna().all()
    assert model.penalty_ == "ridge"


@pytest.mark.parametrize(("penalty", "l1_ratio"), [("ridge", 0), ("lasso", 1), ("elasticnet", 0.5)])
def test_cure_without_early_censoring_equals_glmnet(tmp_path, penalty, l1_ratio):
    X, y = cure_study(300, [0.5, 0, -0.3, 0], [0, 1, 0.5, 0], follow_up=1e9)
    X = stats.zscore(X)
    pd.DataFrame(X).assign(t=y.time, e=1 * y.event).to_csv(tmp_path / "d.csv", index=False)
    options = f"alpha = {l1_ratio}, standardize = FALSE, thresh = 1e-14"
    setup = f"""x <- as.matrix(d[1:4]); e <- d$e == 1
    f <- glmnet::glmnet(x[e, ], Surv(d$t, d$e)[e], "cox", lambda = 0.04 / mean(e), {options})
    g <- glmnet::glmnet(x, 1 - d$e, "binomial", lambda = 0.04, {options})"""
    expected = evaluate_in_r(tmp_path / "d.csv", setup, coef="c(as.vector(coef(f)), as.vector(coef(g)))")["coef"]
    model = ol.CureCox(correction=None, penalty=penalty, alpha=0.04).fit(X, y)
    np.testing.assert_allclose(model.summary()["coef"], expected, atol=1e-4)
    np.testing.assert_array_equal(model.summary()["coef"] == 0, expected == 0)


@pytest.mark.parametrize("penalty", ["ridge", "lasso"])
def test_narrow_intervals_approach_the_penalised_partial_likelihood(penalty):
    study = cox_study(400, 6)
    narrow = ol.Outcome.interval(study.y.time * (1 - 1e-6), np.where(study.y.event, study.y.time, np.inf))
    models = (ol.Cox(correction=None, penalty=penalty, alpha=0.05).fit(study.X, y) for y in (narrow, study.y))
    np.testing.assert_allclose(*(model.coef_ for model in models), atol=0.005)


def test_a_tuned_lasso_selects_the_true_effects_despite_missing_values(tmp_path):
    X, y, ward = frailty_study(80, 4, COEF)
    X[::6, 1] = np.nan
    model = ol.FrailtyCox(penalty="lasso", imputations=5).fit(X, y, cluster=ward)
    np.testing.assert_array_equal(np.sign(model.coef_[:3]), np.sign(COEF[:3]))
    assert np.count_nonzero(model.coef_) < 15
    assert_close(model.path_.loc[model.alpha_].sum(), model.coef_.sum())
    new = np.random.default_rng(0).standard_normal((2000, len(COEF)))
    assert_close(np.polyfit(model.predict(new), new @ COEF, 1)[0], 1.0, 0.25)
    model.save(tmp_path / "model")
    assert_close(*(fitted.predict_survival_interval(new[:3], [1.0]) for fitted in (ol.load(tmp_path / "model"), model)))


def test_too_many_covariates_get_a_ridge_unless_the_penalty_is_none():
    X, y = visited_study(60, np.r_[COEF, np.zeros(60)])
    assert ol.Cox().fit(X, y).penalty_ == "ridge"
    with pytest.raises(ol.InputError, match="80 coefficients and only"):
        ol.Cox(penalty=None).fit(X, y)


def test_without_signal_predictions_keep_only_the_unpenalised_column():
    X, y = cure_study(300, np.r_[1.0, np.zeros(9)], np.zeros(10), follow_up=60)
    model = ol.CureCox(penalty="lasso", unpenalized=[0]).fit(X, y)
    assert model.coef_[0] > 0.7
    assert not model.coef_[1:].any()
    assert not model.cure_coef_[1:].any()
    assert np.ptp(model.predict_cure_probability(X)) == 0
    lower, upper = model.predict_survival_interval(X[:3], [1.0])
    assert (lower < upper).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"correction": "bootstrap"}, "cannot be corrected with a frailty"),
        ({"alpha": "unbiased"}, "cannot be corrected with a frailty"),
        ({"unpenalized": [0, 1]}, "Every covariate is unpenalised"),
        ({"distribution": "lognormal", "method": "reml"}, "needs method='ml'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    X, y, ward = frailty_study(20, 3, [0.5, 0.5])
    with pytest.raises(ol.InputError, match=message):
        ol.FrailtyCox(penalty="ridge", **options).fit(X, y, cluster=ward)
