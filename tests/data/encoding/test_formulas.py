"""Formulas give the design of R's `model.matrix`, and the fits of `lm`, `glm` and `survreg`."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, build_table_b, evaluate_in_r

import outlast as ol

DOSE = [0, 0, 5, 20, 0, 12, 0, 8, 0, 0, 30, 0, 3, 0]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    row_count = 150
    table = pd.DataFrame({
        "x": rng.normal(size=row_count),
        "z": rng.uniform(0.5, 9, row_count),
        "g": rng.choice(["a", "b", "c"], row_count),
        "h": rng.choice(["u", "v"], row_count),
        "k": rng.integers(1, 4, row_count),
        "flag": rng.random(row_count) < 0.4,
        "o": rng.normal(0.5, 0.3, row_count),
        "w": rng.integers(1, 4, row_count),
    })  # fmt: skip
    signal = 0.5 * table.x + 0.1 * table.z + 0.4 * (table.g == "b")
    return table.assign(
        y=2 + signal + rng.normal(size=row_count),
        b=(signal + rng.logistic(size=row_count) > 0.5).astype(int),
        time=np.exp(3 + signal) * rng.weibull(1.5, row_count),
        event=(rng.random(row_count) < 0.75).astype(int),
    )


@pytest.fixture(scope="module")
def table_file(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("formulas") / "table.csv"
    table.assign(flag=table.flag.map({True: "TRUE", False: "FALSE"})).to_csv(path, index=False)
    return path


@pytest.mark.filterwarnings("ignore:Not estimable")
@pytest.mark.parametrize(
    "formula",
    [
        "z - 1", "0 + z + x", "-1 + g + h + z", "0 + z + k + z:g", "0 + g:h", "0 + x + flag + g", "0 + I(x > 0) + z",
        "0 + z + 1", "0 + g * z", "g:h", "g:z", "I(x > 0):z", "flag:z", "flag * z", "z + I(x > 0):z", "g / z",
        "I((z + 1)^2)", "I((z / 10)^2) + I(-z^2 + x) + I(2^-x)", "log((z - 10)^2)", "I(z^(1 / 2))",
        "as.factor(k)", 'relevel(factor(g), ref = "b")', 'relevel(factor(k), "3")', "factor(z > 4):x",
        'I(g == "b") + I(h != "u"):z', 'I(g %in% c("a", "c"))', "I(k %in% c(1, 3))", "I(x > 0 & z < 5 | k == 2)",
        "I(!flag)", "as.numeric(z > 4):x", "ifelse(x > 0, z, 1)", "pmin(z, 5) + pmax(x, 0)", "log(z, base = 2)",
        "ns(z, knots = c(2, 5))", "splines::ns(z, df = 3L)", "ns(z, 3, Boundary.knots = c(2, 8))",
        "ns(z, knots = c(3, 5), Boundary.knots = c(0, 10))", "bs(z, df = 4, degree = 2)",
        "bs(z, knots = 4, degree = 1)", "bs(z, knots = c(4, 4))", "bs(z, 5, Boundary.knots = c(0, 10))",
        "poly(z, 3, raw = TRUE)", "scale(z, scale = FALSE) + scale(x, center = F)",
    ],
)  # fmt: skip
def test_linear_fit_equals_lm(table, table_file, formula):
    expected = evaluate_in_r(
        table_file, f"f <- lm(y ~ {formula}, d)", coef="coef(f)", se="sqrt(diag(vcov(f)))", fitted="fitted(f)",
        p="coef(summary(f))[, 4]", log_likelihood="logLik(f)",
    )  # fmt: skip
    model = ol.Linear(formula=formula, correction=None).fit(table, table.y)
    summary = model.summary()
    assert_close(summary["coef"], expected["coef"])
    assert_close(summary["se"], expected["se"])
    assert_close(summary["p"].dropna(), expected["p"])
    assert_close(model.predict(table), expected["fitted"])
    assert_close(model.log_likelihood_, expected["log_likelihood"])


@pytest.mark.parametrize("correction", ["auto", None])
@pytest.mark.parametrize("formula", ["z - 1", "0 + g + x"])
def test_logistic_without_intercept_equals_glm(table, table_file, formula, correction, tmp_path):
    expected = evaluate_in_r(
        table_file, f"f <- glm(b ~ {formula}, binomial, d, weights = w, offset = o, epsilon = 1e-14)",
        coef="coef(f)", se="sqrt(diag(vcov(f)))", fitted="fitted(f)",
    )  # fmt: skip
    model = ol.Logistic(formula=formula, correction=correction).fit(table, table.b, sample_weight="w", offset="o")
    model.save(tmp_path / "model.outlast")
    model = ol.load(tmp_path / "model.outlast")
    assert model.intercept_ == 0
    assert_close(model.summary()["coef"], expected["coef"])
    assert_close(model.summary()["se"], expected["se"])
    assert_close(model.predict_proba(table)[:, 1], expected["fitted"])
    assert "removes the intercept" in " ".join(model.notes_)


def test_linear_without_intercept_takes_weights_an_offset_and_a_constant_column(table, table_file):
    expected = evaluate_in_r(
        table_file, "f <- lm(y ~ z, d, weights = w, offset = o)", coef="coef(f)", fitted="fitted(f)"
    )
    X = table.assign(one=1.0)
    model = ol.Linear(formula="0 + one + z").fit(X, table.y, sample_weight="w", offset="o")
    assert_close(model.coef_, expected["coef"])
    assert_close(model.predict(X), expected["fitted"])


@pytest.mark.parametrize("distribution", ["weibull", "exponential", "lognormal", "loglogistic"])
@pytest.mark.parametrize("formula", ["z - 1", "0 + g + x"])
def test_parametric_without_intercept_equals_survreg(table, table_file, formula, distribution):
    expected = evaluate_in_r(
        table_file, f'f <- survreg(Surv(time, event) ~ {formula}, d, dist = "{distribution}")', coef="coef(f)",
        se="sqrt(diag(vcov(f)))[seq_along(coef(f))]", scale="f$scale", aic="AIC(f)",
        median='predict(f, type = "quantile", p = 0.5)',
    )  # fmt: skip
    model = ol.Parametric(distribution, formula=formula).fit(table, ol.Outcome(table.time, table.event))
    assert model.intercept_ == 0
    assert_close(model.summary()["coef"], expected["coef"])
    assert_close(model.summary()["se"], expected["se"])
    assert_close([model.scale_, model.aic_], [*expected["scale"], *expected["aic"]])
    assert_close(model.predict_quantile(table), expected["median"])


@pytest.mark.parametrize("estimator", [ol.Linear, ol.Logistic, ol.Parametric])
def test_missing_values_are_imputed_without_an_intercept(table, estimator):
    y = {ol.Linear: table.y, ol.Logistic: table.b, ol.Parametric: ol.Outcome(table.time, table.event)}[estimator]
    row_numbers = np.arange(len(table))
    incomplete = table.assign(x=table.x.where(row_numbers % 15 > 0), h=table.h.where(row_numbers % 15 != 1))
    expected = estimator(formula="0 + h + x").fit(table, y).summary()
    summary = estimator(formula="0 + h + x", imputations=5).fit(incomplete, y).summary()
    assert list(summary.index) == ["h=u", "h=v", "x"]
    assert ((summary["coef"] - expected["coef"]).abs() < expected["se"]).all()


@pytest.mark.parametrize("options", [{"penalty": "lasso"}, {"alpha": 0.1}, {"correction": "bootstrap"}])
def test_options_that_need_an_intercept_are_rejected_without_one(table, options):
    with pytest.raises(ol.InputError, match="needs a model with an intercept"):
        ol.Logistic(formula="x + z - 1", **options).fit(table, table.b)


def test_separation_without_an_intercept_names_the_remedy(table):
    with pytest.warns(ol.OutlastWarning, match="'g=c' separates.*a model with an intercept"):
        model = ol.Logistic(formula="0 + g + x").fit(table, table.b.where(table.g != "c", 0))
    assert model.summary().loc["g=c", "coef"] == -np.inf


def test_a_baseline_or_thresholds_keep_the_reference_level(table):
    for estimator, y in ((ol.Cox, ol.Outcome(table.time, table.event)), (ol.Ordinal, table.k)):
        summaries = [estimator(formula=formula).fit(table, y).summary() for formula in ("0 + g + x", "g + x")]
        pd.testing.assert_frame_equal(*summaries)


@pytest.mark.filterwarnings("ignore:Not estimable")
@pytest.mark.parametrize("formula", ["ns(dose, 2)", "ns(dose, 3)", "bs(dose, 4)", "bs(-dose, 4)"])
def test_spline_with_a_knot_on_its_boundary_equals_coxph(formula, tmp_path):
    table = build_table_b().assign(dose=DOSE)
    table.to_csv(tmp_path / "table.csv", index=False)
    expected = evaluate_in_r(
        tmp_path / "table.csv", f"f <- coxph(Surv(time, event) ~ {formula}, d)", coef="coef(f)", loglik="f$loglik[2]"
    )
    model = ol.Cox(formula=formula, correction=None).fit(table, ol.Outcome(table.time, table.event))
    assert_close(model.summary()["coef"], expected["coef"])
    assert_close(model.log_likelihood_, expected["loglik"])


@pytest.mark.parametrize("estimator", [ol.Cox, ol.Parametric])
def test_terms_are_found_by_any_spelling(table, estimator):
    formula = "ns(z, 3) + as.factor(k) + x * h + I(x^2)"
    model = estimator(formula=formula, correction=None).fit(table, ol.Outcome(table.time, table.event))
    spellings = {"ns(z,3)": "ns(z, 3)", "as.factor(k)": "k", "h:x": "x:h", "I(x**2)": "I(x ^ 2)"}
    for spelling, name in spellings.items():
        assert_close(model.test(spelling), model.test(name))
    assert_close(model.contrast({"ns(z,3)[1]": 1})["coef"], model.summary().loc["ns(z, 3)[1]", "coef"])
    with pytest.raises(ol.InputError, match="among the terms"):
        model.test("ns(z,4)")


def test_options_name_terms_by_any_spelling(table):
    y = ol.Outcome(table.time, table.event)
    by_period = ol.Cox(formula="log(z + 1)", periods={"log(z+1)": [20]}, correction=None).fit(table, y)
    assert len(by_period.coef_) == 2
    lasso = ol.Cox(formula="ns(z, 2) + x + o", penalty="lasso", alpha=10.0, unpenalized="ns(z,2)").fit(table, y)
    assert list(lasso.coef_ != 0) == [True, True, False, False]


def test_a_level_comparison_survives_dropped_levels_and_saving(table, tmp_path):
    X = table.assign(x=table.x.where(table.g != "a"))
    model = ol.Linear(formula='x + I(g == "c")', missing="drop", correction=None).fit(X, X.y)
    model.save(tmp_path / "model.outlast")
    complete = X.dropna()
    expected = ol.Linear(formula="x + g", correction=None).fit(complete, complete.y).predict(complete)
    assert_close(ol.load(tmp_path / "model.outlast").predict(complete), expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ('I(g == "d")', "no level 'd'"),
        ('I(k == "1")', "numeric column 'k' with text"),
        ("ns(z, knots = c(2, 50))", "must lie from"),
        ("ns(z, 3, Boundary.knots = 2)", "two different numbers"),
        ("ns(z, 3, intercept = TRUE)", "intercept=TRUE"),
        ("x + strata(g)", "arguments of the fit"),
        ("log(z", "not closed"),
        ("0", "no covariates and no intercept"),
    ],
)
def test_invalid_formula_is_rejected(table, formula, message):
    with pytest.raises(ol.InputError, match=message):
        ol.Linear(formula=formula).fit(table, table.y)
