"""Term tests, nested models and AIC, against R and against the algebra of equivalent formulas."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r, get_data_file
from veteran_models import RMS_FORMULA, VETERAN, fit_veteran, remove_values

import outlast as ol
from outlast.inference.estimates import build_wald_estimates, compute_missing_information, pool_estimates
from outlast.inference.joint_tests import compute_wald_test

# rms 8.1: anova(cph(Surv(time, status) ~ rcs(age, c(40, 55, 64, 72)) * trt + rcs(karno, c(30, 60, 90))
#                    + celltype * prior, veteran, eps = 1e-12))
RMS_ANOVA = {
    "age": (11.791014869, 6, 6.679673034e-02),
    "age (nonlinear)": (10.008190065, 4, 4.028994719e-02),
    "age (interactions)": (5.769620334, 3, 1.233727808e-01),
    "trt": (8.093582067, 4, 8.820969238e-02),
    "trt (interactions)": (5.769620334, 3, 1.233727808e-01),
    "karno": (38.705365280, 2, 3.937646431e-09),
    "karno (nonlinear)": (2.220452916, 1, 1.361931008e-01),
    "celltype": (21.397531705, 6, 1.555954316e-03),
    "celltype (interactions)": (1.383571815, 3, 7.093900671e-01),
    "prior": (2.958241027, 4, 5.648378118e-01),
    "prior (interactions)": (1.383571815, 3, 7.093900671e-01),
    "age:trt": (5.769620334, 3, 1.233727808e-01),
    "age:trt (nonlinear)": (5.769378730, 2, 5.587214269e-02),
    "celltype:prior": (1.383571815, 3, 7.093900671e-01),
    "(all nonlinear)": (11.318434704, 5, 4.541938817e-02),
    "(all interactions)": (7.030344942, 6, 3.180500358e-01),
    "(all terms)": (74.630843373, 16, 1.520797488e-09),
}


@pytest.fixture(scope="module")
def veteran():
    return pd.read_csv(get_data_file(VETERAN))


def test_term_tests_match_rms(veteran):
    table = fit_veteran(veteran, RMS_FORMULA).test_terms()
    assert list(table.index) == list(RMS_ANOVA)
    assert_close(table, list(RMS_ANOVA.values()))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("age + I(age^2) + I(age^3)", "poly(age, 3)"),
        ("bs(age, 3)", "poly(age, 3, raw=TRUE)"),
        ("celltype / age", "celltype * age"),
        ("0 + celltype + age", "celltype + age"),
        ("celltype * poly(age, 2)", "celltype * (age + I(age^2))"),
    ],
)
def test_equivalent_formulas_have_the_same_tests(veteran, first, second):
    tables = [fit_veteran(veteran, formula, ol.Parametric).test_terms() for formula in (first, second)]
    assert list(tables[0].index) == list(tables[1].index)
    assert_close(tables[0], tables[1], 1e-4)


def test_plain_covariates_have_the_p_values_of_the_corrected_summary(veteran):
    model = fit_veteran(remove_values(veteran, "karno"), "age + karno + celltype", correction="auto", imputations=10)
    table = model.test_terms()
    assert_close(table["p"][:2], model.summary()["p"][:2])
    assert_close(table.loc["celltype"], model.test("celltype"))
    assert "corrected for overfitting, pooled over 10 imputations" in table.attrs["notes"][0]


def test_time_varying_part_is_the_contrast_of_the_periods(veteran):
    model = fit_veteran(veteran, "karno + age", periods={"karno": [60]})
    contrast = model.contrast({"karno in (0, 60]": 1, "karno after 60": -1})
    assert_close(
        model.test_terms().loc["karno (time-varying)"], [(contrast["coef"] / contrast["se"]) ** 2, 1, contrast["p"]]
    )
    assert "age (time-varying)" not in model.test_terms().index


def test_terms_that_cannot_be_tested_are_shown_as_such(veteran):
    with pytest.warns(ol.OutlastWarning, match="Not estimable"):
        table = fit_veteran(veteran.assign(one=1.0), "age + one").test_terms()
    assert table.loc["one", "df"] == 0
    assert table["p"].isna().tolist() == [False, True, False]
    assert fit_veteran(veteran, "ns(age, 3) + karno", penalty="lasso").test_terms()["p"].isna().all()
    assert fit_veteran(veteran, "1").test_terms().empty


def test_missing_indicator_has_its_own_row(veteran):
    model = fit_veteran(remove_values(veteran, "age"), "ns(age, 2)", missing="indicator")
    assert model.test_terms()["df"].to_dict() == {"age": 2, "age (nonlinear)": 1, "age missing": 1, "(all terms)": 3}


@pytest.mark.parametrize(
    ("reduced", "full"),
    [
        ("1", "karno + celltype"),
        ("karno + age", "karno + ns(age, 4)"),
        ("log(diagtime)", "ns(log(diagtime), 3) * trt"),
        ("age + I(age^2)", "poly(age, 4)"),
        ("karno", "factor(pmax(karno, 0) > 50) + karno"),
        ("I(celltype == 'large') + age", "age * celltype"),
        ("relevel(factor(celltype), 'large') + age", "celltype / age"),
        ("I(karno + age)", "age + karno"),
        ("ns(age, knots=60)", "ns(age, knots=c(50, 60))"),
    ],
)
def test_likelihood_ratio_and_aic_match_r(veteran, reduced, full):
    expected = evaluate_in_r(
        get_data_file(VETERAN),
        f"a <- coxph(Surv(time, status) ~ {reduced}, d); b <- coxph(Surv(time, status) ~ {full}, d)",
        test="{ s <- 2 * (b$loglik[2] - tail(a$loglik, 1)); k <- length(coef(b)) - length(coef(a));"
        "c(s, k, pchisq(s, k, lower.tail = FALSE), AIC(a), AIC(b)) }",
    )
    result = ol.compare_nested_models(fit_veteran(veteran, reduced), fit_veteran(veteran, full))
    assert result.name == "likelihood ratio"
    assert_close(result, expected["test"])


@pytest.mark.parametrize(
    ("estimator", "response", "call", "test"),
    [
        (ol.Linear, "diagtime", "lm(diagtime ~ {}, d)", "F"),
        (ol.Logistic, "status", "glm(status ~ {}, binomial, d, epsilon = 1e-12)", "Chisq"),
        (ol.Poisson, "prior", "glm(prior ~ {}, poisson, d, epsilon = 1e-12)", "Chisq"),
        (
            partial(ol.Ordinal, link="logit"),
            "karno",
            "MASS::polr(factor(karno) ~ {}, d, control = list(reltol = 1e-14))",
            "Chisq",
        ),
    ],
)
@pytest.mark.parametrize("prefix", ["", "0 + "])
def test_other_families_match_r(veteran, estimator, response, call, test, prefix):
    formulas = [f"{prefix}age", f"{prefix}age + I(age^2 / 100) + trt"]
    r_formulas = [formula.removeprefix("0 + ") if "polr" in call else formula for formula in formulas]
    expected = evaluate_in_r(
        get_data_file(VETERAN),
        f"a <- {call.format(r_formulas[0])}; b <- {call.format(r_formulas[1])}; t <- anova(a, b, test = '{test}')",
        values="c(t[2, ncol(t)], AIC(a), AIC(b))",
    )
    models = [estimator(formula=formula, correction=None).fit(veteran, veteran[response]) for formula in formulas]
    assert_close(ol.compare_nested_models(*models)[["p", "aic_reduced", "aic_full"]], expected["values"])


@pytest.mark.parametrize("options", [{"correction": "auto"}, {"robust": True}, {"imputations": 10}])
def test_invalid_likelihood_ratio_is_replaced_by_the_full_model_wald_test(veteran, options):
    table = remove_values(veteran, "age") if "imputations" in options else veteran
    full = fit_veteran(table, "karno + ns(age, 3)", **options)
    for formula, row in (("karno", "age"), ("karno + age", "age (nonlinear)")):
        result = ol.compare_nested_models(fit_veteran(table, formula, **options), full)
        assert result.name == "Wald"
        assert_close(result[:3], full.test_terms().loc[row])


def test_trend_is_nested_in_a_category_and_one_effect_in_periods(veteran):
    table = veteran.assign(band=veteran["karno"] // 30)
    assert ol.compare_nested_models(fit_veteran(table, "band"), fit_veteran(table, "factor(band)"))["df"] == 2
    split = fit_veteran(table, "karno + age", periods={"karno": [30, 90]})
    assert ol.compare_nested_models(fit_veteran(table, "karno + age"), split)["df"] == 2
    assert ol.compare_nested_models(fit_veteran(table, "karno", periods={"karno": [30]}), split)["df"] == 2


def test_causes_are_tested_separately_and_compared_jointly(veteran):
    y = ol.Outcome.competing(veteran["time"], veteran["status"] * (1 + np.arange(len(veteran)) % 2))
    reduced, full = (ol.CauseSpecificCox(formula=f).fit(veteran, y) for f in ("karno", "karno + celltype"))
    rows = full.test_terms().loc[["cause 1: celltype", "cause 2: celltype"]]
    assert_close(rows.iloc[1], full.test_terms(part=2).loc["celltype"])
    assert_close(ol.compare_nested_models(reduced, full)[:2], rows[["statistic", "df"]].sum(), 0.02)


def test_mixture_is_compared_by_wald_test(veteran):
    fit = {"cluster": np.arange(len(veteran)) % 20}
    reduced, full = (fit_veteran(veteran, f, ol.FrailtyCox, fit) for f in ("karno", "karno + celltype"))
    assert_close(ol.compare_nested_models(reduced, full)[:3], full.test("celltype"))
    assert full.aic_ == pytest.approx(2 * (5 - full.log_likelihood_))


@pytest.mark.parametrize(
    ("reduced", "full", "message"),
    [
        ("age + karno", "age", "not nested.*'karno'"),
        ("age", "karno + trt", "not nested.*'age'"),
        ("ns(age, 2)", "ns(age, 3)", r"not nested.*'ns\(age, 2\)'"),
        ("log(age)", "ns(age, 4)", "not nested"),
        ("pmax(age - 75, 0)", "poly(age, 2)", "not nested"),
        ("age:trt", "age + trt + karno", "not nested"),
        ("age + karno", "karno + scale(age)", "the same"),
    ],
)
def test_models_that_are_not_nested_are_named(veteran, reduced, full, message):
    with pytest.raises(ol.InputError, match=message):
        ol.compare_nested_models(fit_veteran(veteran, reduced), fit_veteran(veteran, full))


def test_models_of_different_data_are_named(veteran):
    reduced = fit_veteran(veteran, "karno")
    cases = {
        "different rows: 137 for the reduced model and 99": fit_veteran(
            remove_values(veteran, "age"), "karno + age", missing="drop"
        ),
        "different rows or outcomes": fit_veteran(veteran.assign(time=veteran["time"] + 1), "karno + age"),
        "different values of 'karno'": fit_veteran(veteran.assign(karno=veteran["age"]), "karno + trt"),
        "fitted with 'strata'": fit_veteran(veteran, "karno + age", fit={"strata": "celltype"}),
        "ties is 'efron'": fit_veteran(veteran, "karno + age", ties="breslow"),
        "one is Cox, and one Parametric": fit_veteran(veteran, "karno + age", ol.Parametric),
        "must be a fitted regression": ol.KaplanMeier(),
    }
    for message, full in cases.items():
        with pytest.raises(ol.InputError, match=message):
            ol.compare_nested_models(reduced, full)
    stratified = [fit_veteran(veteran, f, fit={"strata": s}) for f, s in (("karno", "trt"), ("karno + age", "prior"))]
    with pytest.raises(ol.InputError, match="different strata"):
        ol.compare_nested_models(*stratified)


def test_loaded_model_has_the_same_tests_and_aic(veteran, tmp_path):
    model = fit_veteran(remove_values(veteran, "age"), "ns(age, 3) * trt", imputations=10)
    model.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    assert_close(loaded.test_terms(), model.test_terms())
    assert loaded.aic_ == model.aic_ > 2 * (7 - model.log_likelihood_)


@pytest.mark.parametrize(("count", "imputations"), [(4, 10), (30, 10)])
def test_pooled_test_keeps_its_level_with_few_imputations(count, imputations):
    """Complete-data estimates have variance 1, and the imputations add between 0.1 and 1 to it."""
    rng, between = np.random.default_rng(0), np.linspace(0.1, 1.0, count)
    rejections = []
    for _ in range(1000):
        draws = rng.normal(0, np.sqrt(1 + between)) + rng.normal(0, np.sqrt(between), (imputations, count))
        tables = [build_wald_estimates(coef, np.eye(count)) for coef in draws]
        test = compute_wald_test(pool_estimates(tables), compute_missing_information(tables), imputations)
        rejections.append(test.p < 0.05)
    assert 0.02 < np.mean(rejections) < 0.07


def test_infinite_coefficient_has_no_wald_test(veteran):
    table = veteran.assign(is_censored=1 - veteran["status"])
    with pytest.warns(ol.OutlastWarning):
        full = fit_veteran(table, "karno + age + (is_censored * I(age > 60))", robust=True)
    with pytest.raises(ol.InputError, match="no Wald test"):
        ol.compare_nested_models(fit_veteran(table, "karno", robust=True), full)
