"""Penalised fits: the ridge correction at p > N, unpenalised covariates, a known covariance, and the lasso."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r

import outlast as ol
from outlast.simulate import cox_outcome, regression_outcome

ROW_COUNT = 150
WIDTH = 300
PAIRED_COVARIANCE = np.kron(np.eye(WIDTH // 2), [[1, 0.8], [0.8, 1]])


def simulate_paired_study(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((ROW_COUNT, WIDTH)) @ np.linalg.cholesky(PAIRED_COVARIANCE).T
    true_coef = rng.standard_normal(WIDTH) * (rng.random(WIDTH) < 0.5)
    return X, true_coef / np.sqrt(true_coef @ PAIRED_COVARIANCE @ true_coef), rng


@pytest.mark.parametrize("family", ["cox", "logistic", "linear"])
def test_with_the_covariance_known_every_coefficient_is_tested(family):
    measurements = []
    units = np.geomspace(0.1, 10, WIDTH)
    for seed in range(14):
        X, true_coef, rng = simulate_paired_study(seed)
        y = (
            cox_outcome(X @ true_coef, 0.2, rng)
            if family == "cox"
            else regression_outcome(family, X @ true_coef, random_state=rng)
        )
        model = getattr(ol, family.title())(covariance=PAIRED_COVARIANCE * np.outer(units, units)).fit(X * units, y)
        table = model.summary().iloc[-WIDTH:]
        slope = true_coef @ PAIRED_COVARIANCE @ (table["coef_uncorrected"] * units)
        measurements.append([model.overfitting_.kappa, slope, np.mean(table["p"][true_coef == 0] < 0.05)])
    kappa, slope, false_positive_rate = np.mean(measurements, axis=0)
    assert kappa == pytest.approx(slope, rel=0.2)
    assert 0.035 < false_positive_rate < 0.065


def test_the_unbiased_penalty_gives_a_slope_of_one():
    slopes = []
    for seed in range(12):
        study = ol.simulate.cox_study(200, 100, censoring=0, random_state=seed)
        model = ol.Cox(alpha="unbiased").fit(study.X, study.y)
        assert model.overfitting_.kappa == pytest.approx(1, abs=0.06)
        slopes.append(model.summary()["coef_uncorrected"] @ study.coef)
    assert np.mean(slopes) == pytest.approx(1, abs=0.1)


def collect_treatment_estimates(confounding, option, study_count):
    rows = []
    for seed in range(study_count):
        X, true_coef, rng = simulate_paired_study(seed)
        treated = confounding * X @ true_coef + rng.standard_normal(ROW_COUNT) > 0
        y = X @ true_coef + 0.5 * treated + rng.standard_normal(ROW_COUNT)
        rows.append(ol.Linear(**{option: [0]}).fit(np.column_stack([treated, X]), y).summary().loc["x0"])
    return pd.DataFrame(rows)


def test_a_randomised_treatment_is_covered_and_more_tightly_if_declared():
    declared, observational = (collect_treatment_estimates(0, option, 40) for option in ("randomized", "unpenalized"))
    for rows in (declared, observational):
        assert ((rows["ci_lower"] < 0.5) & (rows["ci_upper"] > 0.5)).mean() > 0.85
        assert ((rows["coef"] - 0.5) / rows["se"]).std() == pytest.approx(1, abs=0.25)
    assert declared["se"].mean() < 0.85 * observational["se"].mean()


def test_a_confounded_treatment_is_orthogonalised_or_left_untested():
    rows = collect_treatment_estimates(0.7, "unpenalized", 40)
    assert rows["coef_uncorrected"].mean() > 1  # the truth is 0.5
    assert 0.1 < rows["p"].isna().mean() < 0.9
    assert ((rows["ci_lower"] > 0.5) | (rows["ci_upper"] < 0.5)).mean() <= 0.15


def test_treatment_estimate_converges_as_the_penalty_grows():
    X, true_coef, rng = simulate_paired_study(1)
    treated = rng.random(ROW_COUNT) < 0.5
    table = np.column_stack([treated, X])
    y = cox_outcome(X @ true_coef + 0.5 * treated, 0.3, rng)
    strong, extreme = (ol.Cox(alpha=alpha, unpenalized=[0]).fit(table, y).summary().iloc[0] for alpha in (1e2, 1e5))
    assert_close(extreme[["coef", "se"]], strong[["coef", "se"]].to_numpy(), 0.05)


def test_only_testable_coefficients_have_p_values(tmp_path):
    X, true_coef, rng = simulate_paired_study(0)
    X[:, :100] += rng.standard_normal((ROW_COUNT, 1))
    table = (
        pd.DataFrame(X).add_prefix("g").assign(arm=rng.choice(["a", "b", "c"], ROW_COUNT), age=X[:, :100].mean(axis=1))
    )
    y = cox_outcome(X @ true_coef, 0.3, rng)
    ol.Cox(penalty="ridge", unpenalized=["age"], randomized="arm").fit(table, y).save(tmp_path / "m.outlast")
    model = ol.load(tmp_path / "m.outlast")
    assert list(model.summary()["p"].dropna().index) == ["arm=b", "arm=c"]
    assert "predict 'age' too well" in model.notes_[0]
    assert (model.penalty_, model.test("arm")["df"]) == ("ridge", 2)
    assert_close(model.contrast({"arm=b": 1})["p"], model.summary().loc["arm=b", "p"])
    for query in (lambda: model.test("age"), lambda: model.contrast({"g1": 1})):
        with pytest.raises(ol.InputError, match="standard error"):
            query()


def test_pure_noise_has_no_signal_and_flat_predictions():
    is_flat, p_values = [], []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((60, 200)) + rng.standard_normal((60, 1))
        model = ol.Cox(penalty="ridge").fit(X, cox_outcome(np.zeros(60), 0.3, rng))
        is_flat.append("no detectable signal" in " ".join(model.notes_) and np.ptp(model.predict(X)) == 0)
        p_values.append(model.overfitting_.p_any_signal)
    assert np.mean(is_flat) >= 0.8
    assert 0.35 < np.mean(p_values) < 0.65


def test_no_square_matrix_of_the_covariates_is_formed():
    study = ol.simulate.cox_study(40, 4000)
    ol.Cox(unpenalized=[0]).fit(study.X[:, :60], study.y)  # compiled code is loaded outside the count
    tracemalloc.start()
    ol.Cox(unpenalized=[0]).fit(study.X, study.y).summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * 8 * 4000**2


def test_penalised_fits_equal_glmnet(tmp_path):
    study = ol.simulate.cox_study(60, 80, signal=2, effects=4)
    response = 3 * regression_outcome("linear", study.X @ study.coef)
    binary = 1 * (response > 0)
    pd.DataFrame(np.column_stack([study.y.time, study.y.event, response, binary, study.X])).to_csv(
        tmp_path / "d.csv", index=False
    )
    fit = (
        "glmnet::glmnet(as.matrix(d[, -(1:4)]), {}, '{}', alpha = {}, lambda = 0.1, thresh = 1e-18, "
        "penalty.factor = c(0, rep(1, 79)))$beta[, 1]"
    )
    outcomes = {"cox": "Surv(d[, 1], d[, 2])", "gaussian": "d[, 3]", "binomial": "d[, 4]"}
    l1_ratios = {"ridge": 0, "elasticnet": 0.5, "lasso": 1}
    fits = {
        name + penalty: fit.format(y, name, l1_ratio)
        for name, y in outcomes.items()
        for penalty, l1_ratio in l1_ratios.items()
    }
    expected = evaluate_in_r(tmp_path / "d.csv", "", **fits)
    for name, estimator, y in (
        ("cox", ol.Cox, study.y),
        ("gaussian", ol.Linear, response),
        ("binomial", ol.Logistic, binary),
    ):
        for penalty in l1_ratios:
            model = estimator(correction=None, penalty=penalty, alpha=0.1, unpenalized=["x0"]).fit(study.X, y)
            np.testing.assert_allclose(model.coef_, expected[name + penalty], atol=1e-4)


def test_the_lasso_selects_and_gives_no_p_values(tmp_path):
    study = ol.simulate.cox_study(150, 200, signal=1.5, effects=2)
    ol.Cox(penalty="lasso").fit(study.X, study.y).save(tmp_path / "m.outlast")
    model = ol.load(tmp_path / "m.outlast")
    assert model.coef_[:2].all()
    assert np.count_nonzero(model.coef_) < 30
    assert model.summary()[["se", "p", "p_uncorrected"]].isna().all(axis=None)
    assert "no p-values" in model.notes_[0]
    assert_close(model.path_.loc[model.alpha_, "x0"], model.coef_[0])
    assert len(ol.plots.path(model).lines) == model.path_.shape[1] + 1


def test_a_labelled_covariance_is_matched_by_name_and_not_saved(tmp_path):
    study = ol.simulate.cox_study(50, 4)
    X = pd.DataFrame(study.X * [1, 2, 3, 4], columns=list("abcd"))
    covariance = pd.DataFrame(np.diag([1.0, 4, 9, 16]), list("abcd"), list("abcd"))
    unlabelled, labelled = (
        ol.Cox(penalty="ridge", covariance=matrix).fit(X, study.y)
        for matrix in (covariance.to_numpy(), covariance.iloc[::-1, ::-1])
    )
    labelled.save(tmp_path / "m.outlast")
    loaded = ol.load(tmp_path / "m.outlast")
    assert_close(loaded.summary()["p"], unlabelled.summary()["p"])
    assert loaded.covariance is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": None}, "penalty='ridge'"),
        ({"covariance": np.eye(3)}, r"shape \(3, 3\), but must be 30 x 30"),
        ({"covariance": np.ones((30, 30))}, "not positive definite, from 'x1'"),
        ({"covariance": np.tri(30)}, "not symmetric"),
        ({"covariance": np.full((30, 30), np.nan)}, "missing or infinite"),
        ({"covariance": 100 * np.eye(30)}, "own units"),
        ({"unpenalized": ["arm"]}, "no column 'arm' to leave unpenalised"),
        ({"unpenalized": range(25)}, "use fewer"),
        ({"penalty": "lasso", "alpha": "unbiased"}, "go with ridge"),
        ({"penalty": "elasticnet", "l1_ratio": 2}, "l1_ratio"),
    ],
)
def test_invalid_options_raise_input_errors(options, message):
    study = ol.simulate.cox_study(20, 30)
    for estimator, y in ((ol.Cox, study.y), (ol.Logistic, study.y.event)):
        with pytest.raises(ol.InputError, match=message):
            estimator(**options).fit(study.X, y)


@pytest.mark.parametrize("seed", [1, 4, 7])
def test_nearly_separated_outcomes_get_calibrated_predictions(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((2400, 120))
    risk = 8 * X[:, :60].sum(axis=1) / 60**0.5
    y = regression_outcome("ordinal", risk, thresholds=(-0.5, 0.5, 1.5), link="loglog", random_state=rng)
    predictor = ol.Ordinal("loglog").fit(X[:400], y[:400]).prediction_table(X[400:]).iloc[:, [0]]
    assert ol.Ordinal("loglog", correction=None).fit(predictor, y[400:]).coef_[0] == pytest.approx(1, abs=0.3)
