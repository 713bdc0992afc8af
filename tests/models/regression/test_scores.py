"""Scores, class order, ratios and units of the regressions, and how they recognise their training set."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, get_scorer, r2_score, roc_auc_score
from support import assert_close, build_table_b, evaluate_in_r

import outlast as ol

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
GRADES = ["none", "mild", "severe"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(2)
    row_count = 200
    table = pd.DataFrame({
        "a": rng.normal(size=row_count),
        "b": rng.normal(size=row_count),
        "site": rng.choice(["north", "south"], row_count),
        "w": rng.integers(1, 5, row_count),
        "o": rng.normal(size=row_count),
    })  # fmt: skip
    time = rng.exponential(np.exp(-table.a - 2 * (table.site == "north")))
    grade = np.digitize(2 * table.a + rng.logistic(size=row_count), [-1, 1])
    return table.assign(time=time, cause=rng.integers(0, 3, row_count), grade=grade, case=(grade == 2).astype(int))


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"event_value": "case"}, pd.Series(["control", "case"])),
        ({}, pd.Series(pd.Categorical(["control", "case"], ["control", "case"]))),
        ({"event_value": 0}, pd.Series([1, 0])),
        ({"event_value": False}, pd.Series([True, False])),
    ],
)
def test_scikit_learn_scores_do_not_depend_on_which_class_is_the_event(table, options, labels):
    X, y = table[["a", "b"]], labels[table.case].reset_index(drop=True)
    model = ol.Logistic(**options).fit(X, y)
    reference = ol.Logistic().fit(X, table.case)
    assert list(model.classes_) == sorted(labels)
    assert list(model.ordered_classes_) == list(labels)
    assert_close(model.coef_, reference.coef_)
    assert_close(model.prediction_table(X), reference.prediction_table(X))
    assert_close(get_scorer("roc_auc")(model, X, y), roc_auc_score(table.case, reference.predict_proba(X)[:, 1]))
    for name in ("neg_log_loss", "accuracy"):
        assert_close(get_scorer(name)(model, X, y), get_scorer(name)(reference, X, table.case))
    assert (model.classes_[(model.decision_function(X) > 0).astype(int)] == model.predict(X)).all()


def test_scikit_learn_scores_do_not_depend_on_the_names_of_ordered_classes(table):
    X, y = table[["a", "b"]], np.array(GRADES)[table.grade]
    model = ol.Ordinal(classes=GRADES).fit(X, y)
    reference = ol.Ordinal().fit(X, table.grade)
    for name in ("neg_log_loss", "roc_auc_ovr", "accuracy"):
        assert_close(get_scorer(name)(model, X, y), get_scorer(name)(reference, X, table.grade))
    predictions = model.prediction_table(X)
    assert_close(predictions[[f"probability_{grade}" for grade in GRADES]], reference.predict_proba(X))
    assert (predictions["class"] == model.predict(X)).all()


def test_cloglog_hazard_ratio_is_the_ratio_of_cumulative_hazards(table):
    model = ol.Ordinal("cloglog", None).fit(table[["a"]], table.grade)
    hazards = -np.log1p(-model.predict_proba(pd.DataFrame({"a": [0, 1]}))[:, 0])
    row = model.summary().loc["a"]
    assert_close(row["hazard_ratio"], hazards[1] / hazards[0])
    assert_close(row[["ci_lower", "ci_upper"]], row["hazard_ratio"] * np.exp(np.array([-1, 1]) * 1.959964 * row["se"]))
    assert_close(model.contrast({"a": 1}), row[["coef", "se", "hazard_ratio", "ci_lower", "ci_upper", "p"]])
    dots = [line.get_xdata() for line in ol.plots.forest(model).lines if line.get_marker() == "o"]
    assert_close(dots[0], [row["hazard_ratio"]])


def test_cause_specific_score_is_within_strata(table, tmp_path):
    y = ol.Outcome.competing(table.time, table.cause)
    model = ol.CauseSpecificCox(formula="a + b", correction=None).fit(table, y, strata="site")
    table.assign(risk=model.predict(table)).to_csv(tmp_path / "table.csv", index=False)
    call = "concordance(Surv(time, cause > 0) ~ risk + strata(site), d, weights = w, reverse = TRUE)$concordance"
    expected = evaluate_in_r(tmp_path / "table.csv", "", concordance=call)["concordance"]
    assert_close(model.score(table, y, sample_weight="w"), expected)
    assert_close(model.score(table[["a", "b"]], y, strata=table.site, sample_weight=table.w), expected)
    for_cause = ol.metrics.concordance(y, model.predict(table, cause=2), cause=2, strata=table.site)
    assert_close(model.score(table, y, cause=2), for_cause)


@pytest.mark.parametrize("estimator", [ol.Parametric, ol.FineGray, ol.CureCox])
def test_survival_scores_take_weights_by_name(table, estimator):
    y = ol.Outcome(table.time, table.cause > 0)
    y = ol.Outcome.competing(table.time, table.cause) if estimator is ol.FineGray else y
    model = estimator(formula="a", correction=None).fit(table, y)
    repeated = np.repeat(np.arange(len(table)), table.w)
    assert_close(model.score(table, y, sample_weight="w"), model.score(table.iloc[repeated], y[repeated]))


@pytest.mark.parametrize(
    ("estimator", "column", "metric"),
    [(ol.Logistic, "case", accuracy_score), (ol.Ordinal, "grade", accuracy_score), (ol.Linear, "time", r2_score)],
)
def test_glm_scores_accept_offset_and_weights(table, estimator, column, metric):
    y = table[column]
    model = estimator(formula="a").fit(table, y, offset=table.o.to_numpy())
    expected = metric(y, model.predict(table, offset=table.o), sample_weight=table.w)
    assert_close(model.score(table, y, sample_weight="w", offset="o"), expected)
    assert_close(model.score(table[["a"]], y, sample_weight=table.w, offset=table.o), expected)


@pytest.mark.parametrize(
    ("estimator", "build_outcome"),
    [
        (ol.Logistic, lambda table: table.case),
        (ol.Ordinal, lambda table: table.grade),
        (ol.Linear, lambda table: table.grade),
        (ol.Cox, lambda table: ol.Outcome(np.ceil(table.time), table.cause > 0)),
        (ol.Parametric, lambda table: ol.Outcome.interval(np.floor(table.time), np.ceil(table.time))),
        (ol.FineGray, lambda table: ol.Outcome.competing(table.time, table.cause)),
    ],
)
def test_training_set_is_identified_by_fingerprint(table, estimator, build_outcome, tmp_path):
    estimator(formula="a + site", correction=None).fit(table, build_outcome(table)).save(tmp_path / "model.outlast")
    model = ol.load(tmp_path / "model.outlast")
    shuffled = table.sample(frac=1, random_state=0).assign(a=lambda rows: rows.a.round(5))
    assert "cross_validated" in ol.evaluate(model, shuffled, build_outcome(shuffled))
    test_set = table.assign(a=table.b)
    assert "cross_validated" not in ol.evaluate(model, test_set, build_outcome(test_set))
    with pytest.raises(ol.InputError, match="data that the model was fitted on"):
        ol.write_report(model, test_set, build_outcome(test_set), tmp_path / "page.html")


def test_training_set_is_recognised_when_rows_were_left_out(table):
    X = table.assign(site=table.site.where(table.index > 0, "east"), a=table.a.where(table.index > 0))
    model = ol.Logistic(formula="site + a", missing="drop").fit(X, X.case)
    assert model.was_fitted_on(X.case, X)


@pytest.mark.parametrize("estimator", [ol.Logistic, ol.Cox, ol.Parametric])
def test_training_set_is_recognised_when_outcomes_are_missing(table, estimator):
    case = table.case.where(table.index % 10 > 0)
    y = case if estimator is ol.Logistic else ol.Outcome(table.time, case)
    model = estimator(formula="a", missing="drop", correction=None).fit(table, y)
    assert "cross_validated" in ol.evaluate(model, table, y)
    assert "cross_validated" not in ol.evaluate(model, table.assign(a=table.b), y)


def test_training_set_is_recognised_in_a_wide_table_with_missing_values(table):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(len(table), 9))).add_prefix("x")
    X = X.assign(x0=X.x0.where(X.index > 3), ventilated=np.where(table.b > 0, 1.0, np.nan))
    assert ol.Logistic(correction=None, imputations=5).fit(X, table.case).was_fitted_on(table.case, X)


@pytest.mark.parametrize("noise", [1.0, 0.001])
def test_outcome_that_only_inherits_a_covariates_name_is_fitted(table, noise):
    X = table[["a"]][:20]
    y = 5 + X.a + noise * table.b[:20].to_numpy()
    assert_close(ol.Linear().fit(X, y).coef_, np.polyfit(X.a, y, 1)[:1])


def test_event_that_only_inherits_a_covariates_name_is_fitted(table):
    event = table.a + table.b.to_numpy() > 0
    models = [ol.Cox().fit(table[["a"]], ol.Outcome(table.time, column)) for column in (event, event.to_numpy())]
    assert_close(models[0].coef_, models[1].coef_)


@pytest.mark.parametrize("transform", [np.positive, np.log, np.sqrt, lambda time: time / 365])
def test_transformed_outcome_is_rejected_as_covariate(table, transform):
    with pytest.raises(ol.InputError, match="outcome itself"):
        ol.Linear().fit(table[["a", "time"]], transform(table.time))


@pytest.mark.parametrize("estimator", [ol.Cox, ol.Parametric, ol.Linear])
def test_units_are_one_only_for_columns_with_two_values(estimator, tmp_path):
    table = build_table_b()
    X = pd.DataFrame({
        "continuous": 1.5 + 0.5 * (table.age - table.age.mean()) / table.age.std(ddof=0),
        "sex": [1, 2] * 7,
        "treated": [np.nan, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0, 1, 0, 0],
    })  # fmt: skip
    y = table.time if estimator is ol.Linear else ol.Outcome(table.time, table.event)
    estimator(correction=None, imputations=5).fit(X, y).save(tmp_path / "model.outlast")
    assert_close(ol.load(tmp_path / "model.outlast").units_, [0.5, 1, 1])
