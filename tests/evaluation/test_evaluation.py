from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import NEW_SUBJECT_SURVIVAL, NEW_SUBJECT_TIMES, assert_close

import outlast as ol
from outlast.simulate import cox_study
from outlast.simulate.extended import visited_study


def test_evaluate_gives_the_metrics_of_new_patients():
    study = cox_study(500, 5)
    model, X, y = ol.Cox().fit(study.X[:200], study.y[:200]), study.X[200:], study.y[200:]
    table, survival = ol.evaluate(model, X, y, [0.5]), model.predict_survival_function(X, 0.5)
    assert_close(
        table.loc[["concordance", "brier_0.5", "auc_0.5"], "value"],
        [model.score(X, y), *ol.metrics.brier(y, survival, 0.5), *ol.metrics.auc(y, -survival, 0.5)],
    )
    assert table.loc["concordance", "se"] == pytest.approx(
        ol.metrics.concordance_summary(y, model.predict(X)).se, rel=0.25
    )
    assert "cross_validated" not in table


def test_a_large_table_has_errors_of_the_right_size():
    study = cox_study(16_000, 2)
    model = ol.Cox().fit(study.X[:500], study.y[:500])
    se = ol.metrics.concordance_summary(study.y, model.predict(study.X)).se
    assert ol.evaluate(model, study.X, study.y, [0.5]).loc["concordance", "se"] == pytest.approx(se, rel=0.25)


def test_training_data_are_recognised_and_cross_validated():
    study = cox_study(200, 60, signal=1e-9)
    model = ol.Cox(correction=None).fit(study.X, study.y)
    with pytest.warns(ol.OutlastWarning, match="fitted on"):
        table = ol.evaluate(model, study.X[::-1], study.y[::-1])
    assert table.loc["concordance", "value"] > 0.65
    assert table.loc["concordance", "cross_validated"] == pytest.approx(0.5, abs=0.08)
    assert_close(ol.evaluate(clone(model), study.X[::-1], study.y[::-1])["value"], table["cross_validated"])


def test_compare_ranks_models_with_paired_intervals():
    study = cox_study(400, 100)
    table = ol.compare({"default": ol.Cox(), "textbook": ol.Cox(correction=None), "twin": ol.Cox()}, study.X, study.y)
    assert list(table.index) == ["default", "textbook", "twin", "Kaplan-Meier"]
    assert table.loc["Kaplan-Meier", "concordance"] == 0.5
    assert (table.loc[["textbook", "Kaplan-Meier"], "log_likelihood_difference_upper"] < 0).all()
    assert (table.loc["twin"].filter(like="difference") == 0).all()
    assert table.loc["textbook", "calibration_slope"] < 0.5 < 0.8 < table.loc["default", "calibration_slope"]


class RecordingEstimator(ol.KaplanMeier):
    """Records which rows each fold trains on."""

    training_rows: ClassVar[list] = []

    def fit(self, X, y):
        self.training_rows.append(X["row"].to_numpy())
        return super().fit(X, y)


@pytest.mark.parametrize("grouping", ["groups", "subject", "cluster"])
def test_a_patient_is_never_on_both_sides(grouping):
    patient, second = np.arange(120) // 2, np.arange(120) % 2
    X = pd.DataFrame({"row": np.arange(120)})
    RecordingEstimator.training_rows = []
    y = ol.Outcome(
        1 + second + patient / 99,
        second * (patient % 3 > 0),
        entry=second * (1 + patient / 99),
        subject=patient if grouping == "subject" else None,
    )
    ol.compare({"spy": RecordingEstimator()}, X, y, **({} if grouping == "subject" else {grouping: patient}))
    assert (np.bincount(np.concatenate(RecordingEstimator.training_rows)) == 4).all()
    assert all(set(np.bincount(patient[rows])) == {0, 2} for rows in RecordingEstimator.training_rows)


def test_nothing_leaks_through_imputation():
    """Half of pure noise is missing. Imputing it with the outcome before splitting would show a signal."""
    study = cox_study(300, 12, signal=1e-9)
    X = np.where(np.random.default_rng(0).random(study.X.shape) < 0.5, np.nan, study.X)
    assert ol.compare({"m": ol.Cox(correction=None)}, X, study.y, folds=3).loc["m", "concordance"] == pytest.approx(
        0.5, abs=0.06
    )


def test_fit_for_prediction_predicts_as_fit():
    study = cox_study(150, 8, signal=1.5)
    X, roles = np.where(study.X > 1.5, np.nan, study.X), {"strata": np.arange(150) % 2}
    full, short = ol.Cox().fit(X, study.y, **roles), ol.Cox().fit_for_prediction(X, study.y, **roles)
    assert_close(
        short.predict_survival_function(X, 0.5, **roles), full.predict_survival_function(X, 0.5, **roles), 1e-12
    )


def test_rare_levels_and_strata_do_not_stop_a_run():
    study = cox_study(120, 2)
    X = pd.DataFrame(study.X, columns=["u", "v"]).assign(
        g=["rare"] + ["a", "b"] * 59 + ["a"], site=["s"] * 119 + ["alone"]
    )
    table = ol.compare({"m": ol.Cox(reference={"g": "rare"})}, X, study.y, strata="site")
    assert table.loc["m", "concordance"] > 0.6
    assert "not scored" in repr(table)


def test_invalid_data_names_its_row_in_the_whole_table():
    study = cox_study(60, 2)
    study.X[57, 1] = np.inf
    with pytest.raises(ol.InputError, match="'x1' is infinite in row 58"):
        ol.compare({"m": ol.Cox()}, study.X, study.y)


def test_a_pipeline_gives_the_same_model(table_a):
    X, y = (
        pd.get_dummies(table_a[["x", "group"]], drop_first=True, dtype=float),
        ol.Outcome(table_a.time, table_a.event),
    )
    pipeline = make_pipeline(StandardScaler(), ol.Cox(correction=None)).fit(X, y)
    subject = pd.DataFrame([[0.5, 1.0, 0.0]], columns=X.columns)
    assert_close(
        pipeline[-1].predict_survival_function(pipeline[:-1].transform(subject), NEW_SUBJECT_TIMES)[0],
        NEW_SUBJECT_SURVIVAL,
    )
    assert_close(pipeline.score(X, y), 0.7160494)
    with pytest.warns(ol.OutlastWarning, match="fitted on"):
        assert_close(ol.evaluate(pipeline, X, y, 8).loc["brier_8", "value"], 0.1773618)


def test_scikit_learns_model_selection():
    study = cox_study(200, 6, signal=1.5, effects=2)
    structured = np.rec.fromarrays([study.y.event, study.y.time], names="event,time")
    scores = cross_val_score(ol.Cox(), study.X, study.y, cv=GroupKFold(3), groups=np.arange(200) // 2)
    assert_close(cross_val_score(ol.Cox(), study.X, structured, cv=GroupKFold(3), groups=np.arange(200) // 2), scores)
    assert (cross_val_score(ol.KaplanMeier(), study.X, study.y) == 0.5).all()
    grid = {"cox__formula": ["x4 + x5", "x0 + x1"], "cox__alpha": [0.01, 1.0]}
    search = GridSearchCV(make_pipeline(StandardScaler(), ol.Cox()), grid, cv=2, n_jobs=2, error_score="raise")
    assert search.fit(study.X, study.y).best_params_["cox__formula"] == "x0 + x1"
    nested = ol.compare(
        {"search": search.set_params(n_jobs=1)}, study.X, study.y, folds=2, sample_weight=np.full(200, 1.0)
    )
    assert nested.loc["search", "concordance"] > 0.7


def test_a_refit_uses_only_the_models_own_columns():
    study = cox_study(100, 3)
    X = pd.DataFrame(study.X, columns=list("abc"))
    model = ol.Cox().fit(X, study.y)
    with pytest.warns(ol.OutlastWarning, match="fitted on"):
        plain, wider = (ol.evaluate(model, table, study.y) for table in (X, X.assign(leak=study.y.time)))
    assert_close(wider["cross_validated"], plain["cross_validated"])


def build_duplicated_noise():
    """Pure noise, with every patient entered twice."""
    study = cox_study(100, 30, signal=1e-9)
    rows = np.arange(200) // 2
    return pd.DataFrame(study.X[rows]).add_prefix("x").assign(id=rows), study.y[rows]


def test_a_models_clusters_and_dropped_rows_are_remembered():
    X, y = build_duplicated_noise()
    X.loc[:9, "x0"] = np.nan
    model = ol.Cox(correction=None, missing="drop").fit(X, y, cluster="id")
    with pytest.warns(ol.OutlastWarning, match="fitted on"):
        assert ol.evaluate(model, X, y).loc["concordance", "cross_validated"] < 0.57


def test_a_search_and_a_formula_can_see_the_strata():
    study = cox_study(200, 3, effects=1)
    X = pd.DataFrame(study.X, columns=list("abc")).assign(site=np.arange(200) % 2)
    search = GridSearchCV(ol.Cox(correction=None), {"formula": ["b", "a + a:site"]}, cv=2)
    assert ol.compare({"s": search}, X, study.y, strata="site", folds=2).loc["s", "concordance"] > 0.65


def test_matched_sets_are_scored_by_their_ranks():
    study = cox_study(300, 2, signal=1.5)
    table = ol.compare({"m": ol.Cox(correction=None)}, study.X, study.y, strata=np.arange(300) // 3)
    assert table.loc["m", "concordance"] > 0.7
    assert table["integrated_brier"].isna().all()
    assert "matched sets" in repr(table)


@pytest.mark.parametrize(
    ("estimator_type", "metric"), [(ol.Logistic, "brier"), (ol.Linear, "rmse"), (ol.Ordinal, "accuracy")]
)
def test_a_model_without_times_is_scored_with_standard_errors(estimator_type, metric):
    study = ol.simulate.regression_study(estimator_type.__name__.lower(), 1000, 3)
    model, X, y = estimator_type().fit(study.X[:200], study.y[:200]), study.X[200:], study.y[200:]
    table = ol.evaluate(model, X, y)
    assert_close(table["value"][model.scores(X, y).index], model.scores(X, y))
    row_scores = (y - model.predict_proba(X)[:, 1]) ** 2 if metric == "brier" else y == model.predict(X)
    se = table.at["rmse", "value"] / np.sqrt(2 * 800) if metric == "rmse" else row_scores.std() / np.sqrt(800)
    assert table.at[metric, "se"] == pytest.approx(se, rel=0.25)
    duplicated = np.repeat(np.arange(800), 2)
    assert_close(ol.evaluate(model, X[duplicated], y[duplicated], groups=duplicated).loc[metric], table.loc[metric])
    with pytest.warns(ol.OutlastWarning, match="flatter"):
        training_table = ol.evaluate(model, study.X[:200], study.y[:200])
    expected = model.cross_validated_scores(study.X[:200], study.y[:200])
    assert_close(training_table["cross_validated"][expected.index], expected)
    with pytest.raises(ol.InputError, match="leave out times"):
        ol.evaluate(model, X, y, [1])


def test_the_order_of_rows_and_columns_does_not_change_a_comparison():
    study = cox_study(90, 2)
    X = pd.DataFrame(study.X, columns=["u", "v"]).assign(g=np.resize(list("abc"), 90))
    y, rows = ol.Outcome(np.ceil(4 * study.y.time), study.y.event), np.random.default_rng(0).permutation(90)
    original, shuffled = (
        ol.compare({"m": ol.Cox()}, *data, folds=3) for data in ((X, y), (X.iloc[rows, ::-1], y[rows]))
    )
    assert_close(shuffled.iloc[:, :5], original.iloc[:, :5])


def test_the_log_likelihood_of_intervals_by_hand():
    """The curve runs straight through 1, 0.8 and 0.4. The rows are interval-, left- and right-censored, and exact."""
    y, survival = ol.Outcome.interval([1, 0, 3, 3], [3, 1, np.inf, 3]), np.tile([0.8, 0.4], (4, 1))
    assert_close(ol.metrics.log_likelihood(y, survival, [2, 4]), np.log([0.9 - 0.6, 0.1, 0.6, 0.4]).mean())
    late = ol.Outcome.interval([1], [3], entry=[1])
    assert_close(ol.metrics.log_likelihood(late, survival[:1], [2, 4]), np.log(0.3 / 0.9))
    with pytest.raises(ol.InputError, match="end of follow-up, 3"):
        ol.metrics.log_likelihood(y, survival, [1, 2])


def test_interval_outcomes_are_scored():
    (X, y), (new_X, new_y) = (visited_study(rows, [1.0, 0.0], random_state=rows) for rows in (300, 3000))
    model = ol.Parametric(correction=None)
    table = ol.evaluate(model.fit(X, y), new_X, new_y)
    assert list(table.index) == ["concordance", "log_likelihood"]
    lower, upper = np.exp(-np.exp(new_X[:, 0]) * [new_y.lower, new_y.time])
    assert table.loc["log_likelihood", "value"] == pytest.approx(np.log(lower - upper * new_y.event).mean(), abs=0.02)
    table = ol.compare({"weibull": model, "noise": ol.Cox(formula="x1", correction=None)}, X, y, folds=3)
    assert (table.loc[["noise", "Turnbull"], "log_likelihood_difference_upper"] < 0).all()
