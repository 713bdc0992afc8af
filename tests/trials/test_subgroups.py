import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import assert_close, evaluate_in_r
from trial_data import build_outcome, simulate_trial

import outlast as ol

COVARIATES = ["arm", "age", "site", "sex"]
# Wald's test of the coefficients `k`, and their estimates and standard errors. By default they are the interactions.
R_HELPERS = """
wald <- function(f, k = grepl(":", names(coef(f)))) {
    pchisq(c(coef(f)[k] %*% solve(vcov(f)[k, k], coef(f)[k])), sum(k), lower.tail = FALSE) }
effects <- function(f, k = grepl(":", names(coef(f)))) cbind(coef(f)[k], sqrt(diag(vcov(f)))[k])
"""


@pytest.fixture
def table():
    return simulate_trial()


@pytest.fixture
def evaluate(tmp_path):
    def evaluate_on_table(table, **expressions):
        table.to_csv(tmp_path / "trial.csv", index=False)
        return evaluate_in_r(tmp_path / "trial.csv", f"{R_HELPERS}\nd$y <- Surv(d$time, d$event)", **expressions)

    return evaluate_on_table


def estimate(table, subgroups, estimator=None, **arguments):
    estimator = estimator or ol.Cox(correction=None)
    return ol.estimate_subgroup_effects(
        estimator, table[COVARIATES], build_outcome(table), "arm", subgroups, **arguments
    )


def get_effects(result, subgroup):
    return result.loc[[subgroup], ["coef", "se"]].to_numpy().ravel()


def test_categories_and_cut_numbers_equal_r(table, evaluate):
    result = estimate(table, {"sex": None, "site": None, "age": [-0.5, 0.5]})
    groups = "cut(age, c(-Inf, -0.5, 0.5, Inf), right = FALSE)"
    expected = evaluate(
        table,
        overall="effects(coxph(y ~ arm + age + site + sex, d), 1)",
        sex="effects(coxph(y ~ age + site + sex / arm, d))",
        site="effects(coxph(y ~ age + sex + factor(site) / arm, d))",
        age=f"effects(coxph(y ~ age + site + sex + {groups} / arm, d))",
        p=f"""c(wald(coxph(y ~ age + site + sex * arm, d)), wald(coxph(y ~ age + sex + factor(site) * arm, d)),
            wald(coxph(y ~ age + site + sex + {groups} * arm, d)))""",
        trend="wald(coxph(y ~ site + sex + age * arm, d))",
        counts="with(d, c(table(sex, arm), tapply(event, list(sex, arm), sum)))",
    )
    assert_close(get_effects(result, "All patients"), expected["overall"])
    for name in ("sex", "site", "age"):
        assert_close(get_effects(result, name), expected[name])
    assert_close(result["p_interaction"].dropna().unique(), expected["p"])
    assert_close(result["p_trend"].dropna().unique(), expected["trend"])
    counts = result.loc["sex", ["reference_patients", "patients", "reference_events", "events"]]
    assert_close(counts.to_numpy().T.ravel(), expected["counts"])
    assert_close(result["ci_upper"], np.exp(result["coef"] + 1.959964 * result["se"]))


def test_three_arms_with_a_reference_weights_and_a_stratum_as_subgroup_equal_r(table, evaluate):
    table["arm"] = table["arm"].mask(table.index % 3 == 0, "c")
    estimator = ol.Cox(correction=None, reference={"arm": "c"})
    result = estimate(table, ["sex"], estimator, strata="sex", sample_weight=table["weight"])
    fit = "coxph(y ~ age + site + strata(sex) + {}, d, weights = weight)"
    expected = evaluate(
        table.assign(a=1 * (table["arm"] == "a"), b=1 * (table["arm"] == "b"), male=1 * (table["sex"] == "m")),
        effects=f"effects({fit.format('a:I(1 - male) + b:I(1 - male) + a:male + b:male')})",
        p=f"wald({fit.format('a + b + a:male + b:male')})",
    )
    assert result.loc["sex", "arm"].tolist() == ["a", "b", "a", "b"]
    assert_close(get_effects(result, "sex"), expected["effects"])
    assert_close(result["p_interaction"].dropna().unique(), expected["p"])
    with pytest.raises(ol.InputError, match="arm must be one of 'a', 'b'"):
        ol.plots.subgroup_forest(result)


@pytest.mark.parametrize(("site", "arm"), [(0, "a"), (0, "b"), (2, "a"), (1, "b")])
def test_a_level_without_events_in_an_arm_is_named_and_the_rest_equal_the_limit_in_r(table, evaluate, site, arm):
    table.loc[(table["site"] == site) & (table["arm"] == arm), "event"] = 0
    result = estimate(table, ["site"])
    fit = (
        "suppressWarnings(coxph(y ~ age + sex + factor(site) / arm, d, eps = 1e-12, toler.chol = 1e-14, iter.max = 50))"
    )
    expected = evaluate(table, effects=f"effects({fit})")["effects"].reshape(3, 2)
    expected[site] = np.nan
    assert_close(get_effects(result, "site"), expected.ravel())
    assert f"Not estimable for site = {site}: arm = {arm} has no events." in result.attrs["notes"]
    corrected = estimate(table, ["site"], ol.Cox()).loc["site"]
    assert corrected["hazard_ratio"].isna().tolist() == [code == site for code in range(3)]
    assert corrected["p_interaction"].notna().all()
    ax = ol.plots.subgroup_forest(result, ax=Figure().subplots())
    assert "not estimable" in [text.get_text() for text in ax.texts]


def test_an_arm_without_patients_in_a_level_leaves_no_interaction_to_test(table):
    table["sex"] = table["sex"].mask(table["arm"] == "b", "f")
    result = estimate(table, ["sex"])
    assert result.loc["sex", "coef"].notna().tolist() == [True, False]
    assert result["p_interaction"].isna().all()
    assert "Not estimable for sex = m: arm = b has no patients." in result.attrs["notes"]


def test_correction_and_imputation_are_those_of_the_model_with_the_interaction(table):
    table.loc[::5, "sex"] = table.loc[::6, "age"] = np.nan
    result = estimate(table, ["sex"], ol.Cox(imputations=5))
    model = ol.Cox(formula=". + arm:sex", imputations=5, unpenalized=["arm", "sex", "arm:sex"])
    model.fit(table[COVARIATES], build_outcome(table))
    expected = model.contrast({"arm=b": 1, "arm=b:sex=m": 1})
    assert_close(result.loc[("sex", "m"), list(expected.index)], expected)
    assert_close(result.loc[("sex", "m"), "p_interaction"], model.test("arm:sex")["p"])
    assert result.loc["sex", ["patients", "reference_patients"]].to_numpy().sum() == 240
    assert any("sex is missing for 60 patients, who are imputed" in note for note in result.attrs["notes"])


@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_without_imputation_a_missing_subgroup_is_left_out(table, missing):
    table.loc[::5, "sex"] = np.nan
    result = estimate(table, ["sex"], ol.Cox(correction=None, missing=missing))
    assert_close(get_effects(result, "sex"), get_effects(estimate(table.dropna(), ["sex"]), "sex"))


def test_other_outcomes_equal_r(table, evaluate):
    X, causes = table[COVARIATES], build_outcome(table, competing=True)
    logistic = ol.estimate_subgroup_effects(ol.Logistic(correction=None), X, table["event"], "arm", ["sex"])
    second = ol.estimate_subgroup_effects(ol.CauseSpecificCox(correction=None), X, causes, "arm", "sex", part=2)
    expected = evaluate(
        table,
        logistic="effects(glm(event ~ age + site + sex / arm, binomial, d, epsilon = 1e-13))",
        second="effects(coxph(Surv(time, cause == 2) ~ age + site + sex / arm, d))",
    )
    assert_close(get_effects(logistic, "sex"), expected["logistic"])
    assert_close(get_effects(second, "sex"), expected["second"])
    assert second.iloc[0][["events", "reference_events"]].sum() == (table["cause"] == 2).sum()


def test_a_fitted_model_keeps_its_roles_and_takes_a_subgroup_that_it_never_saw(table):
    model = ol.Cox(correction=None).fit(table[["arm", "age", "site"]], build_outcome(table), strata="site")
    result = ol.estimate_subgroup_effects(model, table, build_outcome(table), "arm", ["sex"])
    expected = estimate(table, ["sex"], ol.Cox(correction=None, formula="arm + age"), strata="site")
    pd.testing.assert_frame_equal(result, expected)


def test_a_penalty_spares_the_treatment_and_its_interactions(table):
    confounded = estimate(table, ["sex"], ol.Cox(penalty="ridge", alpha=1e4))
    assert confounded["p"].isna().all()
    assert any("predict 'arm=b' too well" in note for note in confounded.attrs["notes"])
    table["arm"] = np.where(table.index % 2, "a", "b")
    result = estimate(table, ["sex", "age"], ol.Cox(penalty="spike-slab"))
    assert result["p"].notna().all()
    assert result["p_interaction"].iloc[1:].notna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strata": "arm"}, "'arm' is a stratum"),
        ({"estimator": ol.Cox(formula="age")}, "'arm' is not in the model"),
        ({"estimator": ol.KaplanMeier()}, "needs a regression"),
        ({"subgroups": ["stage"]}, "no column 'stage' for subgroups"),
        ({"subgroups": ["arm"]}, "cannot also be a subgroup"),
        ({"subgroups": {"sex": [1]}}, "'sex' is a category"),
        ({"subgroups": {"age": [65]}}, "cut points of 'age' must leave patients in every interval"),
        ({"level": 95}, "level must be"),
    ],
)
def test_invalid_arguments_are_named(table, arguments, message):
    with pytest.raises(ol.InputError, match=message):
        estimate(table, **{"subgroups": ["sex"]} | arguments)


def test_a_missing_or_numeric_treatment_is_named(table):
    with pytest.raises(ol.InputError, match=r"'arm' was fitted as a number.*categorical"):
        estimate(table.assign(arm=table.index % 3), ["sex"])
    with pytest.raises(ol.InputError, match="'arm' is missing in row 5"):
        estimate(table.assign(arm=table["arm"].mask(table.index == 4)), ["sex"])
