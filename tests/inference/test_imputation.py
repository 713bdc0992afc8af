"""Multiple imputation: unbiased coefficients, calibrated predictions, auxiliary columns and the number of tables."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.base import clone
from support import assert_close, build_table_b, get_data_file

import outlast as ol


def simulate_outcome(model, eta, rng):
    """Return an outcome for `model` whose true predictor is `eta`, and a mask of the worst outcomes."""
    row_count = len(eta)
    if isinstance(model, ol.Linear):
        y = eta + rng.standard_normal(row_count)
        return y, y > 0.5
    if isinstance(model, ol.Logistic):
        y = 1 * (rng.random(row_count) < expit(eta - 0.5))
        return y, y == 1
    if isinstance(model, ol.Ordinal):
        y = np.digitize(eta + rng.logistic(size=row_count), [-1, 1])
        return y, y == 2
    time = rng.exponential(size=row_count) / np.exp(eta)
    other_time = rng.exponential(2.5, row_count)
    event = time < other_time
    time = np.minimum(time, other_time)
    early = event & (time < np.median(time))
    if isinstance(model, ol.FineGray | ol.CauseSpecificCox):
        return ol.Outcome.competing(time, np.where(event, 1, rng.choice([0, 2], row_count))), early
    return ol.Outcome(time, event), early


def simulate_covariates(rng, row_count):
    return pd.DataFrame(rng.standard_normal((row_count, 2)), columns=["x", "z"])


def predict_mean_outcome(model, X):
    if isinstance(model, ol.Linear):
        return model.predict(X)
    if isinstance(model, ol.Logistic | ol.Ordinal):
        return model.predict_proba(X)[:, 0]
    return model.predict_survival_function(X, [0.5])[:, 0]


def get_imputation_count(model):
    return int(re.search(r"imputed (\d+) times", " ".join(model.notes_))[1])


@pytest.mark.parametrize("model", [ol.Cox(imputations=5), ol.Linear(imputations=5)], ids=repr)
def test_incomplete_covariate_is_not_attenuated(model):
    rng = np.random.default_rng(0)
    X = simulate_covariates(rng, 20_000)
    y, _ = simulate_outcome(model, X.to_numpy() @ [1, 0.3], rng)
    incomplete = X.assign(x=X.x.mask(rng.random(len(X)) < 0.4))
    assert clone(model).fit(incomplete, y).coef_[0] == pytest.approx(clone(model).fit(X, y).coef_[0], rel=0.02)


def test_binary_covariate_keeps_its_relation_to_a_confounder():
    rng = np.random.default_rng(0)
    z = 1.0 * (rng.random(6000) < 0.5)
    x = 1.0 * (rng.random(6000) < 0.15 + 0.7 * z)
    y = 2 * x + rng.standard_normal(6000)
    model = ol.Linear().fit(pd.DataFrame({"x": np.where(rng.random(6000) < 0.5, np.nan, x), "z": z}), y)
    assert model.coef_ == pytest.approx([2, 0], abs=0.12)


def test_case_cohort_sample_is_imputed_from_the_cohort_distribution():
    rng = np.random.default_rng(0)
    X = simulate_covariates(rng, 40_000)
    time = rng.exponential(size=len(X)) / np.exp(X.to_numpy() @ [0.6, 0.3])
    sampled = (time < 0.03) | (rng.random(len(X)) < 0.07)
    X, time = X[sampled], time[sampled]
    y, weight = ol.Outcome(np.minimum(time, 0.03), time < 0.03), np.where(time < 0.03, 1, 1 / 0.07)
    incomplete = X.assign(x=X.x.mask(rng.random(len(X)) < 0.4))
    full, imputed = (ol.Cox(correction=None).fit(table, y, sample_weight=weight).summary() for table in (X, incomplete))
    assert imputed.coef["x"] == pytest.approx(full.coef["x"], abs=0.07)
    assert imputed.se["x"] < 1.7 * full.se["x"]


@pytest.mark.parametrize(
    "model",
    [
        ol.Cox(),
        ol.Cox(penalty="ridge"),
        ol.Cox(penalty="lasso"),
        ol.Logistic(),
        ol.Linear(),
        ol.Linear(penalty="elasticnet"),
        ol.Ordinal(link="logit", penalty="ridge"),
        ol.Parametric(correction="replica"),
        ol.FineGray(),
        ol.CauseSpecificCox(),
        ol.CauseSpecificCox(penalty="ridge"),
    ],
    ids=repr,
)
def test_predictions_match_the_full_table_when_missingness_depends_on_the_outcome(model):
    """Filling x without the outcome gives predictions whose slope on the full table's is about 0.75."""
    rng = np.random.default_rng(1)
    X = simulate_covariates(rng, 1900)
    y, is_worst = simulate_outcome(model, X.to_numpy() @ [1, 0.3], rng)
    incomplete = X.assign(x=X.x.mask(rng.random(len(X)) < np.where(is_worst, 0.65, 0.15)))
    model = clone(model).set_params(imputations=5)
    expected, actual = (predict_mean_outcome(clone(model).fit(table, y), X) for table in (X, incomplete))
    assert np.polyfit(expected, actual, 1)[0] == pytest.approx(1, abs=0.08)
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.03)


@pytest.mark.parametrize("model", [ol.Cox(), ol.Logistic(penalty="ridge")], ids=repr)
def test_fit_for_prediction_uses_the_same_imputations(model):
    rng = np.random.default_rng(2)
    X = simulate_covariates(rng, 300)
    y, is_worst = simulate_outcome(model, X.to_numpy() @ [1, 0.3], rng)
    incomplete = X.assign(x=X.x.mask(rng.random(len(X)) < np.where(is_worst, 0.65, 0.15)))
    expected = predict_mean_outcome(clone(model).fit(incomplete, y), X)
    assert_close(predict_mean_outcome(clone(model).fit_for_prediction(incomplete, y), X), expected, 1e-6)


def test_unpenalised_covariate_test_includes_imputation_variance():
    rng = np.random.default_rng(3)
    X = rng.standard_normal((400, 10))
    y = X @ np.full(10, 0.3) + rng.standard_normal(400)
    model = ol.Linear(penalty="ridge", unpenalized=["x0"], randomized=["x0"])
    full = clone(model).fit(X, y).summary().loc["x0"]
    X[:200, 0] = np.nan
    imputed = clone(model).fit(X, y).summary().loc["x0"]
    assert 1.15 < imputed.se / full.se < 1.7
    assert imputed.coef == pytest.approx(0.3, abs=2.5 * imputed.se)


@pytest.mark.parametrize("model", [ol.Cox(), ol.Linear(), ol.Parametric()], ids=repr)
def test_auxiliary_column_removes_the_bias_of_missingness_that_it_explains(model):
    rng = np.random.default_rng(4)
    X = simulate_covariates(rng, 4000)
    y, is_worst = simulate_outcome(model, X.to_numpy() @ [1, 0.3], rng)
    proxy = X.x + 0.4 * rng.standard_normal(len(X))
    incomplete = X.assign(x=X.x.mask(rng.random(len(X)) < np.where(is_worst & (proxy > 0.3), 0.85, 0.1)))
    # The linear model's bias is only 0.02, which is too near the Monte Carlo error of five imputations.
    model = clone(model).set_params(imputations=40 if isinstance(model, ol.Linear) else 5)
    full, without = (clone(model).fit(table, y).summary().coef["x"] for table in (X, incomplete))
    model.set_params(auxiliary=["proxy"]).fit(incomplete.assign(proxy=proxy.mask(rng.random(len(X)) < 0.05)), y)
    assert model.summary().coef["x"] == pytest.approx(full, rel=0.04)
    assert abs(model.summary().coef["x"] - full) < abs(without - full) / 2
    assert "proxy" not in model.summary().index
    assert len(model.predict(X)) == len(X)


def test_auxiliary_column_that_predicts_the_outcome_causes_no_bias():
    """The column is x + u, and y depends on both x and u, so conditioning on it and on y would use y twice."""
    rng = np.random.default_rng(5)
    x, u, noise = rng.standard_normal((3, 10_000))
    table = pd.DataFrame({"x": np.where(rng.random(len(x)) < 0.5, np.nan, x), "marker": x + u})
    model = ol.Linear(auxiliary=["marker"], imputations=10).fit(table, x + u + noise)
    assert model.coef_[0] == pytest.approx(1, abs=0.05)


def test_auxiliary_columns_narrow_an_interval_under_a_formula():
    pbc = pd.read_csv(get_data_file("r_survival/pbc.csv"))
    y = ol.Outcome(pbc.time, pbc.status == 2)
    baseline = ol.Cox(formula="age + log(chol)", imputations=100)
    with_auxiliary = clone(baseline).set_params(auxiliary=["bili", "albumin", "trig", "sex", "age"])
    assert with_auxiliary.fit(pbc, y).summary().se["log(chol)"] < baseline.fit(pbc, y).summary().se["log(chol)"]
    with pytest.raises(ol.InputError, match="no column 'albumen' for auxiliary"):
        ol.Cox(auxiliary=["albumen"]).fit(pbc[["age", "chol"]], y)


def test_borderline_p_value_is_stable_across_seeds():
    """With 20 imputations it ranges over a factor of six."""
    pbc = pd.read_csv(get_data_file("r_survival/pbc.csv"))
    X, y = pbc.drop(columns=["id", "time", "status"]), ol.Outcome(pbc.time, pbc.status == 2)
    p_values = [ol.Cox(random_state=seed).fit(X, y).summary().p["copper"] for seed in range(2)]
    assert max(p_values) < 1.4 * min(p_values)


def test_number_of_imputations_follows_the_missing_information():
    rng = np.random.default_rng(6)
    X = simulate_covariates(rng, 400)
    y = X.x + X.z + 2 * rng.standard_normal(400)
    few_missing, many_missing = (X.assign(x=X.x.mask(X.index < count)) for count in (8, 280))
    assert get_imputation_count(ol.Linear().fit(few_missing, y)) == 20
    assert get_imputation_count(ol.Linear().fit(many_missing, y)) > 40
    assert get_imputation_count(ol.Linear(imputations=7).fit(many_missing, y)) == 7
    with pytest.raises(ol.InputError, match="imputations"):
        ol.Linear(imputations="many").fit(many_missing, y)


def split_table_b():
    """Return Table B as start-stop rows split at 20 and 40, its outcome, and a mask of each subject's first row."""
    table = build_table_b().reset_index(names="id")
    episodes = [
        table[table.time > start].assign(start=start, stop=lambda rows, end=end: np.minimum(rows.time, end))
        for start, end in [(40, np.inf), (0, 20), (20, 40)]
    ]
    rows = pd.concat(episodes, ignore_index=True)
    y = ol.Outcome(rows.stop, rows.event * (rows.stop == rows.time), entry=rows.start, subject=rows.id)
    return rows, y, rows.start == 0


def test_first_row_value_is_carried_forward():
    rows, y, is_first = split_table_b()
    X = rows[["age"]].where(is_first)
    assert_close(ol.Cox(correction=None).fit(X, y).coef_, [0.06638355])
    assert_close(ol.Cox(correction=None, missing="indicator").fit(X.to_numpy(), y).coef_, [0.06638355])
    assert X.age.isna().sum() == (~is_first).sum()


@pytest.mark.parametrize("model", [ol.Cox(correction=None), ol.Parametric(correction=None)], ids=repr)
def test_first_row_levels_and_flags_are_carried_forward(model):
    rows, y, is_first = split_table_b()
    X = pd.DataFrame({"grade": np.where(rows.age > 60, "high", "low"), "flag": 1.0 * (rows.id % 3 == 0)})
    sparse = X.where(is_first).assign(flag=lambda table: table.flag.replace(0, np.nan))
    assert_close(clone(model).fit(sparse, y).coef_, clone(model).fit(X, y).coef_)
    assert_close(ol.screen(sparse, y).coef, ol.screen(X, y).coef)


def test_scores_residuals_and_paths_use_the_value_on_the_first_row():
    rows, y, is_first = split_table_b()
    X = rows[["age"]]
    model = ol.Cox(correction=None).fit(X.where(is_first), y)
    assert_close(model.score(X.where(is_first), y), model.score(X, y))
    assert_close(model.residuals(X.where(is_first), y), model.residuals(X, y))
    assert_close(
        model.predict_survival_path(pd.DataFrame({"age": [80, np.nan]}), [0, 20], [50]),
        model.predict_survival_function({"age": 80}, [50])[0],
    )


def test_deep_model_reads_the_value_on_the_first_row():
    rows, y, is_first = split_table_b()
    X, model = rows[["age"]], ol.DeepSurvival(max_epochs=2, members=2)
    assert_close(clone(model).fit(X.where(is_first), y).predict(X), clone(model).fit(X, y).predict(X))


def test_flag_that_is_set_later_is_not_copied_to_earlier_rows():
    rows, y, is_first = split_table_b()
    treated = pd.DataFrame({"treated": 1.0 * (~is_first & (rows.id % 2 == 0))})
    model = ol.Cox(correction=None)
    assert_close(clone(model).fit(treated.replace(0, np.nan), y).coef_, clone(model).fit(treated, y).coef_)


def test_time_varying_covariate_is_imputed_from_its_previous_value():
    rng = np.random.default_rng(7)
    x = rng.standard_normal((1500, 1)) + 0.2 * rng.standard_normal((1500, 3))
    duration = rng.exponential(3, x.shape) / np.exp(x)
    at_risk = np.cumsum(duration < 1, axis=1) - (duration < 1) == 0
    subject, start = np.nonzero(at_risk)
    y = ol.Outcome(start + np.minimum(duration[at_risk], 1), duration[at_risk] < 1, entry=start, subject=subject)
    X = x[at_risk][:, None]
    incomplete = np.where(((start > 0) & (rng.random(len(X)) < 0.6))[:, None], np.nan, X)
    full, imputed = (ol.Cox(correction=None).fit(table, y).summary().iloc[0] for table in (X, incomplete))
    assert imputed.coef == pytest.approx(full.coef, rel=0.04)
    assert imputed.se < 1.1 * full.se


@pytest.mark.parametrize("value", [1, True, "Yes"])
@pytest.mark.parametrize("model", [ol.Cox(), ol.Cox(missing="drop"), ol.Logistic(), ol.Parametric()], ids=repr)
def test_presence_only_column_is_an_indicator(model, value, tmp_path):
    rng = np.random.default_rng(8)
    X = simulate_covariates(rng, 200).assign(x=lambda table: 1.0 * (table.x > -0.3))
    y, _ = simulate_outcome(model, X.to_numpy() @ [1, 0.3], rng)
    flagged = X.assign(x=[value if present else None for present in X.x])
    expected = clone(model).fit(X, y)
    clone(model).fit(flagged, y).save(tmp_path / "model")
    actual = ol.load(tmp_path / "model")
    assert_close(actual.coef_, expected.coef_)
    assert_close(predict_mean_outcome(actual, flagged), predict_mean_outcome(expected, X))


def test_screen_tests_the_presence_of_a_column():
    rng = np.random.default_rng(9)
    X = simulate_covariates(rng, 200).assign(x=lambda table: 1.0 * (table.x > 0))
    y, _ = simulate_outcome(ol.Cox(), X.x.to_numpy(), rng)
    assert_close(ol.screen(X.replace(0, np.nan), y).coef, ol.screen(X, y).coef)


def test_column_of_zeros_with_missing_values_is_constant():
    table = build_table_b()
    X = table[["age"]].assign(rare=[0, np.nan] * 7)
    with pytest.warns(ol.OutlastWarning, match="constant.*'rare'"):
        assert_close(ol.Cox(correction=None).fit(X, ol.Outcome(table.time, table.event)).coef_, [0.06638355, 0])


def test_command_line_accepts_auxiliary_columns(run_cli):
    table = build_table_b().assign(proxy=lambda rows: rows.age + np.arange(14) % 3)
    table.loc[3, "age"] = np.nan
    table.to_csv("table.csv", index=False)
    result = run_cli("fit", "table.csv", "--time", "time", "--event", "event", "--auxiliary", "proxy", "--json")
    model = ol.Cox(auxiliary=["proxy"]).fit(table[["age", "proxy"]], ol.Outcome(table.time, table.event))
    assert_close([row["coef"] for row in json.loads(result.out)["summary"]], model.coef_)
