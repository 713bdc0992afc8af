import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r
from trial_data import build_outcome, get_rows, simulate_trial

import outlast as ol


@pytest.fixture
def table():
    return simulate_trial()


def analyze_table(table, estimator, subgroups=(), y=None, **arguments):
    return ol.analyze_trial(estimator, table, build_outcome(table) if y is None else y, "arm", subgroups, **arguments)


def get_effects(trial, measure):
    return trial.effects[trial.effects["measure"].str.startswith(measure)].set_index("analysis")


def test_a_stratified_trial_equals_r(table, tmp_path):
    table.to_csv(tmp_path / "trial.csv", index=False)
    expected = evaluate_in_r(
        tmp_path / "trial.csv",
        'd$y <- Surv(d$time, d$event); k <- survfit(y ~ arm, d, conf.type = "log-log")',
        ratios="""rbind(summary(coxph(y ~ arm + strata(site), d))$conf.int[1, -2],
            summary(coxph(y ~ arm + age + strata(site), d))$conf.int[1, -2])""",
        logrank="survdiff(y ~ arm + strata(site), d)$chisq",
        medians="summary(k)$table[, c('events', 'median', '0.95LCL', '0.95UCL')]",
        survival="summary(k, times = 0.5)$surv",
        rmst="summary(k, rmean = 2)$table[, 'rmean']",
    )
    model = ol.Cox(formula="arm + age", correction=None).fit(table, build_outcome(table), strata="site")
    trial = analyze_table(table, model, times=[0.5], rmst_horizon=2)
    assert_close(
        get_effects(trial, "Hazard")[["estimate", "ci_lower", "ci_upper"]].to_numpy().ravel(), expected["ratios"]
    )
    assert_close(trial.arms.attrs["tests"]["Log-rank test"][0], expected["logrank"])
    for (_, row), (events, *medians) in zip(trial.arms.iterrows(), expected["medians"].reshape(2, 4), strict=True):
        assert row["Events"].startswith(f"{events:.0f} (")
        assert row["Median survival (95% CI)"] == "{:.3g} ({:.3g} to {:.3g})".format(*medians)
    for measure, name in (("Survival", "survival"), ("Restricted", "rmst")):
        assert_close(get_effects(trial, measure).loc["Unadjusted", ["reference_value", "arm_value"]], expected[name])
    standardized = get_rows(model.standardize_survival(table, "arm", [0.5]), "survival_difference", "estimate")
    assert_close(get_effects(trial, "Survival").loc["Adjusted", "estimate"], standardized)
    assert trial.baseline.index.unique("covariate").tolist() == ["age", "site"]


def test_weights_clusters_and_several_strata_reach_the_test_and_the_tables(table):
    model = ol.Cox(formula="arm + age", correction=None)
    model.fit(table, build_outcome(table), strata=["site", "sex"], sample_weight="weight", cluster="family")
    trial = analyze_table(table, model, None)
    strata = table["sex"] + table["site"].astype(str)
    expected = ol.logrank(
        build_outcome(table), table["arm"], strata, sample_weight=table["weight"], cluster=table["family"]
    )
    assert_close(trial.arms.attrs["tests"]["Robust log-rank test"], [expected.statistic, 1, expected.p])
    assert trial.arms["Patients"].sum() == len(table)
    assert trial.subgroups[""].index.unique("subgroup").tolist() == ["All patients", "age", "site", "sex"]
    assert trial.subgroups[""]["p"].notna().all()


def test_defaults_are_stated(table):
    trial = analyze_table(table, ol.Cox(formula="arm + age + sex"), None)
    horizon = float(trial.effects["measure"].iloc[-1].split()[-1])
    assert (table["time"] >= horizon).groupby(table["arm"]).mean().min() >= 0.1
    assert trial.subgroups[""].index.unique("subgroup").tolist() == ["All patients", "age", "sex"]
    assert "chosen from the data" in trial.notes[0]
    assert "exploratory" in trial.notes[1]


def test_a_control_that_is_not_the_reference_is_named(table):
    table["arm"] = table["arm"].map({"a": "placebo", "b": "drug"})
    trial = analyze_table(table, ol.Cox(formula="arm"), times=[1])
    assert trial.notes == (
        "The reference arm is drug. To compare with placebo, fit with reference={'arm': 'placebo'}.",
    )
    assert list(trial.effect_tables) == ["Effect of placebo vs drug"]


@pytest.mark.parametrize(
    ("coding", "formula"), [([False, True], "arm"), ([1, 2], "arm"), ([3, 2], "relevel(factor(arm), ref = 3)")]
)
def test_effects_do_not_depend_on_the_coding_of_the_arms(table, coding, formula):
    expected = analyze_table(table, ol.Cox(formula="arm + age", correction=None), ["sex"])
    table["arm"] = table["arm"].map(dict(zip("ab", coding, strict=True)))
    trial = analyze_table(table, ol.Cox(formula=f"{formula} + age", correction=None), ["sex"])
    assert_close(trial.effects["estimate"], expected.effects["estimate"])
    assert_close(trial.subgroups[""]["coef"], expected.subgroups[""]["coef"])


@pytest.mark.filterwarnings("ignore::outlast.OutlastWarning")
def test_an_arm_without_events_has_differences_and_no_ratio(table):
    table.loc[table["arm"] == "b", "event"] = 0
    trial = analyze_table(table, ol.Cox(formula="arm"), times=[1])
    assert trial.effects["estimate"].notna().tolist() == [False, True, True]
    assert trial.effects.attrs["notes"] == ("Not estimable: arm = b has no events.",)


def test_periods_and_interactions_of_the_treatment(table):
    model = ol.Cox(formula="arm + age", periods={"arm": [0.5]}).fit(table, build_outcome(table))
    trial = analyze_table(table, model, ["sex"])
    assert_close(
        get_effects(trial, "Hazard").loc[["Adjusted, 0 to 0.5", "Adjusted, after 0.5"], "estimate"],
        np.exp(model.coef_[:2]),
    )
    assert trial.subgroups[""]["hazard_ratio"].notna().all()

    model = ol.Cox(formula="arm * sex").fit(table, build_outcome(table))
    ratio = np.exp(model.coef_[0] + model.coef_[2] * (table["sex"] == "m").mean())
    assert_close(get_effects(analyze_table(table, model), "Hazard").loc["Adjusted", "estimate"], ratio)


def test_start_stop_rows_and_frequency_weights_count_patients(table):
    estimator, arguments = ol.Cox(formula="arm + age", correction=None), {"subgroups": ["sex"], "times": [1]}
    repeated = table.loc[table.index.repeat(table["count"])].reset_index(drop=True)
    expected = analyze_table(repeated, estimator, **arguments)
    halves = pd.concat(
        [repeated.assign(entry=0.0, time=repeated["time"] / 2, event=0), repeated.assign(entry=repeated["time"] / 2)]
    )
    y = ol.Outcome(
        halves["time"].to_numpy(), halves["event"].to_numpy(), entry=halves["entry"].to_numpy(), subject=halves.index
    )
    split = analyze_table(halves.reset_index(drop=True), estimator, y=y, **arguments)
    pd.testing.assert_frame_equal(split.effects, expected.effects)
    for trial in (split, analyze_table(table, estimator, sample_weight="count", **arguments)):
        pd.testing.assert_frame_equal(trial.baseline, expected.baseline)
        pd.testing.assert_frame_equal(trial.arms, expected.arms)
        assert trial.arms.attrs["notes"] == expected.arms.attrs["notes"]
        pd.testing.assert_frame_equal(trial.subgroups[""].iloc[:, :5], expected.subgroups[""].iloc[:, :5])


def test_complete_cases_are_the_same_in_every_table(table):
    table.loc[::4, "age"] = table.loc[::9, "time"] = np.nan
    y = ol.Outcome(table["time"], table["event"])
    trial = analyze_table(table, ol.Cox(formula="arm + age", missing="drop"), ["sex"], y)
    expected = analyze_table(table.dropna(), ol.Cox(formula="arm + age"), ["sex"])
    incomplete_row_count = (table["age"].isna() & table["time"].notna()).sum()
    note = f"Every table leaves out {incomplete_row_count} rows with a missing covariate."
    assert trial.arms.attrs["notes"] == (*expected.arms.attrs["notes"], note)
    assert " ".join(repr(trial).split()).replace(f" {note}", "") == " ".join(repr(expected).split())


def test_exported_tables_have_the_default_choices(table):
    trial = analyze_table(table, ol.Cox(formula="arm + age"), subgroups=None)
    assert "exploratory" in " ".join(list(trial.tables.values())[-1].attrs["notes"])


def test_effect_tables_name_the_covariates(table):
    adjusted, unadjusted = (analyze_table(table, ol.Cox(formula=formula)) for formula in ("arm + age + sex", "arm"))
    assert "Adjusted for age, sex." in adjusted.tables["Effect of b vs a"].attrs["notes"]
    assert not unadjusted.effects.attrs["notes"]


def test_a_number_with_few_values_has_counts_at_baseline(table):
    baseline = analyze_table(table, ol.Cox(formula="arm + age + site")).baseline
    assert baseline.loc["age"].index.tolist() == ["mean (SD)", "median (quartiles)"]
    counts = baseline.loc["site", "All (n = 300)"].str.split().str[0].astype(int)
    assert counts.to_dict() == table["site"].astype(str).value_counts().to_dict()


def test_subgroup_warnings_are_those_of_the_tabulated_cause(table):
    table.loc[(table["cause"] == 2) & (table["sex"] == "m"), "cause"] = 0
    y = build_outcome(table, competing=True)
    trial = analyze_table(table, ol.CauseSpecificCox(formula="arm + age"), ["sex"], y)
    assert trial.subgroups["cause 1"].attrs["notes"] == ("Each arm is compared with arm = a.",)
    assert "Not estimable for sex = m" in " ".join(trial.subgroups["cause 2"].attrs["notes"])


@pytest.mark.parametrize("row_count", [97, 200, 299])
def test_there_is_no_risk_ratio_before_the_first_event(table, row_count):
    model = ol.Cox(formula="arm + age", correction=None).fit(table, build_outcome(table))
    effects = model.standardize_survival(table[:row_count], "arm", [1e-9])
    assert np.isnan(get_rows(effects, "risk_ratio", "estimate", "ci_lower", "ci_upper")).all()


def test_a_wide_fit_has_a_tested_treatment_and_says_what_it_lacks():
    study = ol.simulate.cox_study(120, 150)
    X = pd.DataFrame(study.X).add_prefix("g").assign(arm=np.tile(["a", "b"], 60), sex=np.tile(list("ffmm"), 30))
    trial = ol.analyze_trial(ol.Cox(randomized=["arm"]), X, study.y, "arm", ["sex"])
    assert get_effects(trial, "Hazard")["p"].notna().tolist() == [True, True]
    assert trial.subgroups[""]["p"].notna().all()
    assert "no adjusted absolute effects" in trial.effects.attrs["notes"][-1]


@pytest.mark.parametrize(
    ("estimator", "arguments", "message"),
    [
        (ol.Cox(formula="arm"), {"times": [5]}, "past the follow-up of arm = "),
        (ol.Cox(formula="age"), {"strata": "arm"}, "'arm' is a stratum"),
        (ol.Cox(formula="age"), {}, "'arm' is not in the model"),
        (ol.LatentClassCox(), {}, "Latent classes"),
    ],
)
def test_invalid_arguments_are_named(table, estimator, arguments, message):
    with pytest.raises(ol.InputError, match=message):
        analyze_table(table, estimator, **arguments)
