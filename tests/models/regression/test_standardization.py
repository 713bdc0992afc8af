"""Standardised survival: against R, against resampling, and in simulations with known truth."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r
from trial_data import build_outcome, get_rows, simulate_trial

import outlast as ol
from benchmarks import treatment_effects
from outlast.models.regression import population_means

COVARIATES = ["arm", "age"]


@pytest.fixture(scope="module")
def table():
    return simulate_trial()


@pytest.fixture(scope="module")
def cox(table):
    return ol.Cox().fit(table[COVARIATES], build_outcome(table))


def test_stratified_cox_matches_survfit_and_ate(table, tmp_path):
    table.to_csv(file := tmp_path / "table.csv")
    setup = """f <- coxph(Surv(time, event) ~ arm + age + strata(site), d)
    curves <- lapply(c("a", "b"), function(level) { d$arm <- level; survfit(f, d, se.fit = FALSE) })"""
    expected = evaluate_in_r(
        file, setup, survival="sapply(curves, function(s) mean(summary(s, times = 1, extend = TRUE)$surv))",
        rmst="sapply(curves, function(s) mean(summary(s, rmean = 1)$table[, 'rmean']))",
    )  # fmt: skip
    model = ol.Cox(correction=None).fit(table[[*COVARIATES, "site"]], build_outcome(table), strata="site")
    result = model.standardize_survival(table, "arm", [1], 1)
    assert_close(get_rows(result, "survival", "estimate"), expected["survival"])
    assert_close(get_rows(result, "rmst", "estimate"), expected["rmst"])
    # riskRegression: ate(f, data = d, treatment = "arm", times = 1, product.limit = FALSE). Its errors are sandwiches.
    for estimand, estimate, se in (
        ("survival_difference", 0.1521350144, 0.0410010),
        ("risk_ratio", 0.7696755659, 0.0569495),
    ):
        assert_close(get_rows(result, estimand, "estimate"), [estimate])
        assert_close(get_rows(result, estimand, "se"), [se], 0.02)


@pytest.mark.parametrize(
    ("distribution", "estimates", "errors"),
    [
        (
            "weibull",
            [0.3006636605, 0.4689594301, 0.1682957696, 0.5494061517, 0.6849448363, 0.1355386846],
            [0.02690206705, 0.03051917255, 0.04051992006, 0.02517200305, 0.0223622722, 0.03333153276],
        ),
        (
            "lognormal",
            [0.3497774979, 0.4659200228, 0.1161425249, 0.5524003314, 0.6565572751, 0.1041569437],
            [0.03019968552, 0.03347798083, 0.04437275697, 0.02838608674, 0.02605304222, 0.03991056388],
        ),
    ],
)
def test_parametric_matches_standsurv(table, distribution, estimates, errors):
    """flexsurv: standsurv(flexsurvreg(Surv(time, event) ~ arm + age, data = d, dist = dist), type = type, t = 1,
    at = list(list(arm = "a"), list(arm = "b")), contrast = "difference", se = TRUE), for "survival" and "rmst"."""
    model = ol.Parametric(distribution, correction=None).fit(table[COVARIATES], build_outcome(table))
    result = model.standardize_survival(table, "arm", [1], 1, fixed_covariates=True).query("estimand != 'risk_ratio'")
    assert_close(result["estimate"], estimates)
    assert_close(result["se"], errors, 1e-4)


def test_incidence_matches_multistate_survfit_and_ate(table, tmp_path):
    table.to_csv(file := tmp_path / "table.csv")
    setup = """f <- coxph(Surv(time, factor(cause)) ~ arm + age, d, id = X)
    curves <- lapply(c("a", "b"), function(level) { d$arm <- level; survfit(f, d[1:20, ]) })"""
    expected = evaluate_in_r(file, setup, mean="sapply(curves, function(s) mean(s$pstate[sum(s$time <= 1), , 2]))")
    model = ol.CauseSpecificCox(correction=None).fit(table[COVARIATES], build_outcome(table, competing=True))
    assert_close(
        get_rows(model.standardize_survival(table[:20], "arm", [1], cause=1), "incidence", "estimate"), expected["mean"]
    )
    # riskRegression: ate(CSC(Hist(time, cause) ~ arm + age, d), data = d, treatment = "arm", times = 1, cause = 1),
    # which approximates exp(-hazard) by 1 - hazard.
    result = model.standardize_survival(table, "arm", [1], cause=1)
    estimates, errors = get_rows(result, "incidence", "estimate", "se")
    np.testing.assert_allclose(estimates, [0.4278824890, 0.3007539555], atol=1e-3)
    assert_close(errors, [0.04238854839, 0.03458422777], 0.03)


def build_interval_outcome(table):
    visits = np.floor(table["time"] * 8) / 8
    return ol.Outcome.interval(visits, np.where(table["event"], visits + 1 / 8, np.inf))


@pytest.mark.filterwarnings("ignore::outlast.OutlastWarning")
@pytest.mark.parametrize(
    ("model", "outcome", "roles"),
    [
        (ol.Cox(periods={"arm": [0.5]}), "entry", {"strata": "site", "offset": "weight", "sample_weight": "count"}),
        (ol.Cox(), "interval", {}),
        (ol.Parametric("spline"), "plain", {"strata": "sex"}),
        (ol.FrailtyCox(), "plain", {"cluster": "family"}),
        (ol.CureCox(), "plain", {}),
        (ol.LatentClassCox(2, n_starts=1), "plain", {}),
        (ol.CauseSpecificCox(), "competing", {"strata": "sex"}),
        (ol.FineGray(), "competing", {}),
    ],
    ids=repr,
)
def test_every_model_averages_its_own_curves(table, model, outcome, roles):
    y = (
        build_interval_outcome(table)
        if outcome == "interval"
        else build_outcome(table, outcome == "entry", outcome == "competing")
    )
    model.set_params(correction=None, formula="arm + age").fit(table, y, **roles)
    result = model.standardize_survival(table, "arm", [0.4, 1], 1)
    weights = table["count"] if "sample_weight" in roles else None
    for level in "ab":
        rows, X = result[result["level"] == level], table.assign(arm=level)
        assert_close(
            get_rows(rows, "survival", "estimate"), np.average(model.predict_survival_function(X, [0.4, 1]), 0, weights)
        )
        assert_close(
            get_rows(rows, "rmst", "estimate"), [np.average(model.predict_restricted_mean(X, 1), 0, weights)], 1e-4
        )
    # Where the summary withholds its standard errors, so does the table.
    assert (result["se"] > 0).all() if model.summary()["se"].notna().all() else result["se"].isna().all()


def test_error_for_one_row_is_that_of_its_curve(table):
    model = ol.Cox(correction=None, periods={"arm": [0.5]}).fit(table[COVARIATES], build_outcome(table))
    row = table[:1].assign(arm="b")
    limits = model.predict_survival_interval(row, [0.4, 1], scale="log-log")
    result = model.standardize_survival(row, "arm", [0.4, 1]).query("level == 'b'")
    assert_close(get_rows(result, "survival", "ci_lower", "ci_upper"), np.vstack(limits), 1e-4)


@pytest.mark.parametrize("estimator", [ol.Cox, ol.CauseSpecificCox, ol.FineGray])
def test_errors_with_sampling_weights_match_a_bootstrap(table, estimator):
    is_competing, rng = estimator is not ol.Cox, np.random.default_rng(0)

    def standardize(rows, **options):
        X = rows.assign(weight=100 * rows["weight"])
        model = estimator(correction=None, formula="arm + age")
        model.fit(X, build_outcome(rows, competing=is_competing), sample_weight="weight")
        return model.standardize_survival(X, "arm", [1], cause=1 if is_competing else None, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(population_means, "STEP_BLOCK_COUNT", 1)  # only the estimates are used
        draws = [standardize(table.iloc[rng.integers(len(table), size=len(table))])["estimate"] for _ in range(60)]
    assert_close(standardize(table)["se"], np.std(draws, axis=0), 0.25)


@pytest.mark.filterwarnings("ignore::outlast.OutlastWarning")
@pytest.mark.parametrize("model", [ol.Cox(), ol.Parametric(), ol.CureCox(), ol.FrailtyCox(), "interval"], ids=repr)
def test_scale_of_sampling_weights_does_not_matter(table, model):
    model, y = (ol.Cox(), build_interval_outcome(table)) if model == "interval" else (model, build_outcome(table))
    model.set_params(correction=None, formula="arm + age")
    errors = [
        model.fit(X, y, sample_weight="weight", cluster="family").standardize_survival(X, "arm", [1])["se"]
        for X in (table, table.assign(weight=50 * table["weight"]))
    ]
    assert_close(*errors, 0.05)


def test_large_table_approximations_are_accurate(monkeypatch):
    table = simulate_trial(3000)
    model = ol.Cox(correction=None).fit(table[[*COVARIATES, "site"]], build_outcome(table), strata="site")
    monkeypatch.setattr(population_means, "MAX_REPRESENTATIVE_ROWS", 3000)
    exact = model.standardize_survival(table, "arm", [1], 1.5)
    monkeypatch.undo()
    monkeypatch.setattr(population_means, "MAX_EXACT_CELLS", 1)
    result = model.standardize_survival(table, "arm", [1], 1.5)
    assert_close(result["estimate"], exact["estimate"], 3e-4)
    assert_close(result["se"], exact["se"], 2e-3)


def test_default_removes_the_attenuation_by_noisy_coefficients():
    setting, differences, coefficients = treatment_effects.SETTINGS["confounded"], [], []
    for seed in range(60):
        X, y = treatment_effects.simulate_study(setting, np.random.default_rng(seed))
        model = ol.Cox(penalty=None).fit(X, y)
        differences += list(get_rows(model.standardize_survival(X, "arm", [1]), "survival_difference", "estimate"))
        coefficients.append(model.coef_[-1])
    # The treatment's coefficient is a control variate. A plain mean of the corrected curves gives 0.89.
    at_true_coefficient = np.polyval(np.polyfit(coefficients, differences, 1), treatment_effects.LOG_HAZARD_RATIO)
    assert at_true_coefficient / treatment_effects.compute_truth(setting)["survival_difference"] == pytest.approx(
        1, abs=0.05
    )


def test_imputed_confounder_with_an_interaction():
    """The incomplete rows are copies of complete ones, so the missing ages have the same distribution."""
    table = pd.concat([simulate_trial(500)] * 2, ignore_index=True)
    y, incomplete = build_outcome(table), table.assign(age=table["age"].mask(table.index >= 500))
    model = ol.Cox(formula="arm * age", imputations=5).fit(incomplete, y)
    result, complete = (model.standardize_survival(X, "arm", [1], 1) for X in (incomplete, table))
    np.testing.assert_allclose(result["estimate"], complete["estimate"], atol=0.004)
    assert "imputed covariates in 500 rows" in repr(result)
    assert_close(model.standardize_survival(incomplete[::-1], "arm", [1], 1)["estimate"], result["estimate"])
    dropping = ol.Cox(formula="arm * age", missing="drop").fit(incomplete, y)
    tables = [dropping.standardize_survival(X, "arm", [1])["estimate"] for X in (incomplete, incomplete.dropna())]
    assert_close(*tables)


def test_loaded_model_gives_the_same_table(table, cox, tmp_path):
    cox.save(tmp_path / "model.outlast")
    result = ol.load(tmp_path / "model.outlast").standardize_survival(table, "arm", [1], 1)
    assert_close(result.iloc[:, 3:], cox.standardize_survival(table, "arm", [1], 1).iloc[:, 3:].to_numpy())


def test_values_and_numeric_treatments(table, cox):
    forward, backward = (cox.standardize_survival(table, "arm", [1], values=list(order)) for order in ("ab", "ba"))
    assert_close(
        get_rows(forward, "survival_difference", "estimate"), -get_rows(backward, "survival_difference", "estimate")
    )
    assert get_rows(cox.standardize_survival(table, "age", [1], values=[0, 1.5]), "risk_ratio", "level") == ["1.5"]
    X = np.column_stack([1 + (table["arm"] == "b"), table["age"]])
    treated = ol.Cox().fit(X, build_outcome(table)).standardize_survival(X[X[:, 0] == 2], 0, [1])
    assert treated["level"].tolist() == ["1", "2", "2", "2"]
    assert_close(treated["estimate"], cox.standardize_survival(table.query("arm == 'b'"), "arm", [1])["estimate"])


def test_horizon_past_follow_up_is_named(table):
    is_cut = (table["arm"] == "b") & (table["time"] > 1)
    y = ol.Outcome(table["time"].mask(is_cut, 1.0), table["event"].mask(is_cut, 0))
    model = ol.Cox().fit(table[COVARIATES], y)
    with pytest.warns(ol.OutlastWarning, match="rmst_horizon=1.5 is past the follow-up of arm = b, which ends at 1"):
        model.standardize_survival(table, "arm", rmst_horizon=1.5)
    with pytest.raises(ol.InputError, match="The time 9 in times is past the follow-up of every level of 'arm'"):
        model.standardize_survival(table, "arm", [9])
    with pytest.warns(ol.OutlastWarning, match="the model extrapolates"):
        ol.Parametric().fit(table[COVARIATES], y).standardize_survival(table, "arm", [9])


def test_bad_treatment_is_named(table, cox):
    y = build_outcome(table)
    stratified = ol.Cox().fit(table[[*COVARIATES, "sex"]], y, strata=["sex", "arm"])
    for model, treatment, options, message in [
        (stratified, "arm", {}, "'arm' is a stratum"),
        (cox, "sex", {}, "'sex' is not in the model, whose covariates are 'arm', 'age'"),
        (cox, "age", {}, "values="),
        (cox, "arm", {"values": ["a", "z"]}, "'z'"),
        (cox, "arm", {"cause": 1}, "has no causes"),
        (ol.Cox(penalty="ridge").fit(table[COVARIATES], y), "arm", {}, "ridge penalty"),
    ]:
        with pytest.raises(ol.InputError, match=message):
            model.standardize_survival(table, treatment, [1], **options)
