"""Reference values on table A, and inputs on which survival software is known to go wrong.

The numbers are from R 4.2.2 with survival 3.5-3.
"""

import numpy as np
import pandas as pd
import pytest
from support import (
    NEW_SUBJECT,
    NEW_SUBJECT_SURVIVAL,
    NEW_SUBJECT_TIMES,
    TABLE_A_COEF,
    TABLE_A_SE,
    assert_close,
    fit_table_a,
)

import outlast as ol


@pytest.mark.parametrize(
    ("options", "coef", "se", "log_likelihood"),
    [
        ({}, TABLE_A_COEF, TABLE_A_SE, -18.46722),
        ({"ties": "breslow"}, [0.8658490, 0.5740376, 0.4061486], [0.4491245, 0.8676921, 0.8310814], -18.79473),
        ({"robust": True}, TABLE_A_COEF, [0.3313282, 0.7566949, 0.7880570], -18.46722),
        ({"cluster": "id"}, TABLE_A_COEF, [0.2294443, 0.7299108, 0.8240116], -18.46722),
        ({"sample_weight": "weight"}, [0.7097862, 0.9367706, 0.4684110], [0.2923307, 0.8405332, 0.8266755], -31.18409),
        ({"strata": "stratum"}, [0.9976049, 0.8590207, 0.6433508], [0.5000427, 0.9077434, 0.8928962], -12.11384),
        ({"entry": "entry"}, [0.7750926, 0.7195599, 0.5543615], [0.4619197, 0.8687084, 0.8449153], -17.29477),
    ],
)
def test_reference_fits(table_a, options, coef, se, log_likelihood):
    roles = {role: table_a[name] for role, name in options.items() if role in ("cluster", "sample_weight", "strata")}
    estimator_options = {name: value for name, value in options.items() if name in ("ties", "robust")}
    model = fit_table_a(table_a, entry=table_a.get(options.get("entry")), fit=roles, **estimator_options)
    assert_close(model.coef_, coef)
    assert_close(model.summary()["se"], se)
    assert_close(model.log_likelihood_, log_likelihood)


def test_reference_curves_and_checks(table_a):
    model, y = fit_table_a(table_a), ol.Outcome(table_a.time, table_a.event)
    assert_close(model.null_log_likelihood_, -20.72963)
    assert_close(model.predict_survival_function(NEW_SUBJECT, NEW_SUBJECT_TIMES)[0], NEW_SUBJECT_SURVIVAL)
    breslow = fit_table_a(table_a, ties="breslow").predict_survival_function(NEW_SUBJECT, NEW_SUBJECT_TIMES)[0]
    assert_close(breslow, [1, 0.6843578, 0.5921271, 0.3514128, 0.02229061])
    assert_close(fit_table_a(table_a, ties="breslow").null_log_likelihood_, -20.94321)
    assert_close(model.score(table_a, y), 0.7160494)
    tests = model.test_proportional_hazards(table_a, y)
    assert_close(tests["statistic"], [0.5252954, 0.7485757, 0.9045133])
    assert tests["df"].to_dict() == {"x": 1, "group": 2, "GLOBAL": 3}


def test_efron_fit_uses_efron_baseline(table_a):
    model = fit_table_a(table_a)
    risk = np.exp(model.predict(table_a) - model.predict(NEW_SUBJECT))
    steps = table_a.event / [risk[table_a.time >= time].sum() for time in table_a.time]
    breslow = np.exp([-steps[table_a.time <= time].sum() for time in NEW_SUBJECT_TIMES])
    assert_close(breslow, [1, 0.6698669, 0.5736138, 0.3272290, 0.01554676])
    assert (model.predict_survival_function(NEW_SUBJECT, NEW_SUBJECT_TIMES)[0, 1:] < 0.99 * breslow[1:]).all()


def test_weights_with_model_based_errors(table_a):
    model = fit_table_a(table_a, robust=False, fit={"sample_weight": table_a.weight})
    assert_close(model.summary()["se"], [0.3546820, 0.7411744, 0.7149931])


@pytest.mark.parametrize(("ties", "ratio"), [("breslow", 2.0), ("efron", np.sqrt(6.0))])
def test_two_tied_events_equal_closed_form(ties, ratio):
    """With r = exp(coef), Breslow's likelihood is r / (r + 2)^2 and Efron's 2r / ((r + 2)(r + 3))."""
    model = ol.Cox(ties=ties, correction=None).fit([[0.0], [1.0], [0.0]], ol.Outcome([2, 1, 1], [0, 1, 1]))
    assert_close(model.coef_, [np.log(ratio)], 1e-6)


def test_separation(table_a):
    table_a["z"] = 1 - table_a.event
    with pytest.warns(ol.OutlastWarning, match="'z' separates"):
        default = fit_table_a(table_a, ["x", "group", "z"], correction="auto")
    assert np.isfinite(default.summary().iloc[:, :7]).all(axis=None)
    assert "'z' separates" in repr(default.summary())
    with pytest.warns(ol.OutlastWarning, match="'z'.*infinite"):
        mle = fit_table_a(table_a, ["x", "group", "z"])
    assert_close(mle.coef_[:3], [0.3289136, 0.03869730, -1.638047])
    assert_close(mle.log_likelihood_, -12.84469)
    assert mle.summary()["p"].isna().tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "build_column",
    [
        lambda table_a: 2 * table_a.x + 1,
        lambda table_a: 3,
        lambda table_a: 0.1,
        lambda table_a: "same",
        lambda table_a: np.nan,
    ],
)
def test_constant_or_collinear_column_is_reported_and_dropped(table_a, build_column):
    with pytest.warns(ol.OutlastWarning, match="Not estimable.*'x2"):
        model = fit_table_a(table_a.assign(x2=build_column(table_a)), ["x", "group", "x2"])
    assert_close(model.coef_, [*TABLE_A_COEF, 0])
    assert_close(model.summary()["se"][:3], TABLE_A_SE)
    assert model.summary().iloc[3].isna().all()


def test_missing_covariate(table_a):
    table_a.loc[3, "x"] = np.nan
    imputed = fit_table_a(table_a, correction="auto")
    assert imputed.n_rows_ == 16
    assert "times using the outcome, and the fits pooled" in repr(imputed.summary())
    assert "x (1)" in repr(imputed.summary())
    dropped = fit_table_a(table_a, missing="drop")
    assert dropped.n_rows_ == 15
    assert "row 4. That leaves 15 rows" in repr(dropped.summary())
    assert_close(dropped.coef_, [1.036621, 1.154147, 0.9259929])


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("x", np.inf, "infinite"),
        ("time", np.nan, "missing"),
        ("event", np.nan, "missing"),
        ("time", -2, "negative"),
        ("time", np.inf, "infinite"),
    ],
)
def test_invalid_cell_error_names_column_and_row(table_a, column, value, problem):
    table_a[column] = table_a[column].astype(float).where(table_a.index != 3, value)
    with pytest.raises(ol.InputError, match=f"'{column}' is {problem} in row 4"):
        fit_table_a(table_a)


@pytest.mark.parametrize("coding", [(1, 2), ("alive", "dead"), ("0", "1")])
def test_other_event_codings_require_event_value(table_a, coding):
    event = table_a.event.map(dict(enumerate(coding)))
    with pytest.raises(ol.InputError, match=f"'event'.*'{coding[0]}', '{coding[1]}'.*event_value"):
        ol.Outcome(table_a.time, event)
    model = ol.Cox(correction=None).fit(table_a[["x", "group"]], ol.Outcome(table_a.time, event, event_value=coding[1]))
    assert_close(model.coef_, TABLE_A_COEF)
    assert f"Treated as censored: event = {coding[0]}." in model.notes_


@pytest.mark.parametrize("dtype", [bool, float, "boolean", "Int64", object])
def test_events_as_booleans_or_floats(table_a, dtype):
    assert_close(fit_table_a(table_a.assign(event=table_a.event.astype(dtype))).coef_, TABLE_A_COEF)


def test_event_at_time_zero_is_included(table_a):
    table_a.loc[2, "time"] = 0
    model = fit_table_a(table_a)
    assert_close(model.coef_, TABLE_A_COEF)
    assert_close(model.predict_survival_function(NEW_SUBJECT, 0), [[0.9145057]])
    assert_close(model.predict_survival_path(NEW_SUBJECT, [0], [0]), [0.9145057])
    assert_close(ol.KaplanMeier().fit(ol.Outcome(table_a.time, table_a.event)).survival(0), [0.9375])


@pytest.mark.parametrize("entry", [8, 9])
def test_entry_must_come_before_exit(table_a, entry):
    table_a.loc[3, "entry"] = entry
    with pytest.raises(ol.InputError, match="'entry' is at or after 'time' in row 4"):
        fit_table_a(table_a, entry=table_a.entry)


@pytest.mark.parametrize(
    ("ties", "coef"), [("efron", [0.8158256, 1.190328, 1.054534]), ("breslow", [0.6586094, 0.9174952, 0.8134982])]
)
@pytest.mark.parametrize("seed", range(3))
def test_heavy_ties_in_any_order(table_a, ties, coef, seed):
    assert_close(
        fit_table_a(table_a.assign(time=np.ceil(table_a.time / 5)).sample(frac=1, random_state=seed), ties=ties).coef_,
        coef,
    )


def test_times_that_differ_by_rounding_are_tied(table_a):
    table_a["time"] = table_a.time / 10
    table_a.loc[[0, 4], "time"] = [1.1 - 0.6, 0.7 - 0.2]
    assert_close(fit_table_a(table_a).coef_, TABLE_A_COEF)
    exact = ol.Cox(correction=None).fit(
        table_a[["x", "group"]], ol.Outcome(table_a.time, table_a.event, exact_times=True)
    )
    assert_close(exact.coef_, [0.8586207, 0.6262100, 0.4471617])


def test_integer_weights_are_frequencies(table_a):
    weighted = fit_table_a(table_a, ties="breslow", fit={"sample_weight": 2 * table_a.weight})
    repeated = fit_table_a(table_a.loc[table_a.index.repeat(2 * table_a.weight)], ties="breslow")
    for model in (weighted, repeated):
        assert_close(model.coef_, [0.6936037, 0.8279186, 0.4584405])
        assert_close(model.summary()["se"], [0.2502195, 0.5204555, 0.5058139])
    assert_close(
        fit_table_a(table_a, fit={"sample_weight": 2 * table_a.weight}).coef_, [0.7097862, 0.9367706, 0.4684110]
    )
    assert_close(
        fit_table_a(table_a.loc[table_a.index.repeat(2 * table_a.weight)]).coef_, [0.7543295, 0.9676706, 0.5633712]
    )
    assert "model-based" in repr(weighted.summary())
    assert "robust" in repr(fit_table_a(table_a, fit={"sample_weight": table_a.weight}).summary())


def test_zero_and_negative_weights(table_a):
    table_a.loc[3, "weight"] = 0
    model = fit_table_a(table_a, fit={"sample_weight": table_a.weight})
    assert_close(model.coef_, [0.7536585, 1.176961, 0.7756412])
    assert "Left out for a weight of zero: row 4." in model.notes_
    table_a.loc[3, "weight"] = -1
    with pytest.raises(ol.InputError, match="'weight' is negative in row 4"):
        fit_table_a(table_a, fit={"sample_weight": table_a.weight})


def test_large_values(table_a):
    shifted = fit_table_a(table_a.assign(x=table_a.x + 1e6))
    assert_close(shifted.coef_, TABLE_A_COEF)
    assert_close(
        shifted.predict_survival_function(NEW_SUBJECT.assign(x=1000000.5), NEW_SUBJECT_TIMES)[0], NEW_SUBJECT_SURVIVAL
    )
    scaled = fit_table_a(table_a.assign(x=table_a.x * 1e8)).summary()
    assert_close(scaled["coef"] * [1e8, 1, 1], TABLE_A_COEF)
    assert_close(scaled["se"] * [1e8, 1, 1], TABLE_A_SE)


def test_outlier_with_first_event_does_not_overflow(table_a):
    table_a.loc[2, "x"] = 400
    assert_close(fit_table_a(table_a).coef_, fit_table_a(table_a.drop(index=2)).coef_)


def test_prediction_matches_columns_by_name(table_a):
    model = fit_table_a(table_a)
    for table in (
        NEW_SUBJECT[["group", "x"]],
        NEW_SUBJECT.assign(other="z"),
        NEW_SUBJECT.rename(columns=str.upper),
        {"x": 0.5, "group": "B"},
    ):
        assert_close(model.predict_survival_function(table, NEW_SUBJECT_TIMES)[0], NEW_SUBJECT_SURVIVAL)
    with pytest.raises(ol.InputError, match="no column 'x'"):
        model.predict(NEW_SUBJECT[["group"]])
    with pytest.raises(ol.InputError, match="'group' has the unknown level 'd' in row 1.*'a', 'b', 'c'"):
        model.predict(NEW_SUBJECT.assign(group="d"))


def test_strata_at_prediction(table_a):
    model = fit_table_a(table_a, fit={"strata": table_a.stratum})
    new_rows = pd.DataFrame(
        {"x": [0.5, -1, 0.5], "group": list("bab"), "stratum": ["s2", "s1", "s1"]}, index=[30, 10, 20]
    )
    expected = [0.4260442, 0.8559172, 0.1939334]
    assert_close(model.predict_survival_function(new_rows, 8)[:, 0], expected)
    assert_close(model.predict_survival_function(new_rows[["x", "group"]], 8, strata=new_rows.stratum)[:, 0], expected)
    with pytest.raises(ol.InputError, match="'stratum' has the unknown level 's3'"):
        model.predict_survival_function(NEW_SUBJECT.assign(stratum="s3"), 8)
    with pytest.raises(ol.InputError, match="needs 'stratum'"):
        model.predict_survival_function(NEW_SUBJECT, 8)
    assert model.predict(NEW_SUBJECT).shape == (1,)


def test_residuals_keep_the_order_of_rows(table_a):
    assert_close(
        fit_table_a(table_a).residuals(table_a, ol.Outcome(table_a.time, table_a.event))[:3],
        [0.3373377, -0.4339210, 0.9026315],
    )


def test_medians(table_a):
    model, low = fit_table_a(table_a), pd.DataFrame({"x": [-2], "group": ["a"]})
    assert model.predict_quantile(pd.concat([NEW_SUBJECT, low])).tolist() == [8, np.inf]
    assert_close(model.predict_survival_function(low, 15), [[0.7915879]])


def test_no_events(table_a):
    with pytest.raises(ol.InputError, match="'event' holds no events"):
        fit_table_a(table_a.assign(event=0))


def test_more_covariates_than_rows(table_a):
    X, y = np.sin(np.outer(np.arange(1, 17), np.arange(1, 41))), ol.Outcome(table_a.time, table_a.event)
    with pytest.raises(ol.InputError, match="40 covariates and 16 rows.*penalty='ridge'"):
        ol.Cox(penalty=None).fit(X, y)
    model = ol.Cox().fit(X, y)
    assert np.isfinite(model.coef_).all()
    assert np.isfinite(model.predict_survival_function(X, [5, 10])).all()
    assert model.summary()["p"].isna().all()
    with pytest.raises(ol.InputError, match="fewer than 15 events"):
        model.test("x0")
    path = ol.Cox(penalty="lasso", alpha=1e-9, correction=None).fit(X, y).path_
    assert len(path) > 10
    assert np.isfinite(path).all(axis=None)


def test_competing_risks(table_a):
    """Fine-Gray is as in `crr`. R's other route, `finegray` with `coxph`, gives 1.394224."""
    table_a.loc[[6, 8, 10, 15], "event"] = 2
    y = ol.Outcome.competing(table_a.time, table_a.event)
    curves = ol.AalenJohansen().fit(y)
    assert_close(curves.cumulative_incidence([5, 8, 13], 1), [0.1298077, 0.2871394, 0.5266076])
    assert_close(curves.cumulative_incidence([5, 8, 13], 2), [0.1298077, 0.2131010, 0.3172175])
    specific = ol.CauseSpecificCox(correction=None).fit(table_a[["x"]], y).summary(part=1)
    assert_close(specific.loc["x", ["coef", "se"]], [1.587044, 0.7265904])
    assert_close(
        ol.FineGray(correction=None).fit(table_a[["x"]], y).summary().loc["x", ["coef", "se"]], [1.391918, 0.3177980]
    )
    with pytest.raises(ol.InputError, match="'event'.*row 7.*'2'"):
        fit_table_a(table_a)
    for estimator in (ol.Cox(), ol.KaplanMeier(), ol.Parametric(), ol.CureCox(), ol.FrailtyCox(), ol.Turnbull()):
        with pytest.raises(ol.InputError, match="competing causes '1', '2'"):
            estimator.fit(table_a[["x"]], y)


def test_time_column_is_rejected_as_covariate(table_a):
    with pytest.raises(ol.InputError, match="'time' is the follow-up time"):
        fit_table_a(table_a, ["x", "time"])


def test_role_columns_are_not_covariates(table_a):
    assert_close(fit_table_a(table_a, ["x", "group", "id"], fit={"cluster": table_a.id}).coef_, TABLE_A_COEF)
    with pytest.raises(ol.InputError, match="'event' is the event itself"):
        fit_table_a(table_a, ["x", "event"])


def test_dropped_rows_are_excluded_from_diagnostics_and_levels(table_a):
    incomplete, y = table_a.assign(x=table_a.x.mask(table_a.group == "a")), ol.Outcome(table_a.time, table_a.event)
    is_complete = (table_a.group != "a").to_numpy()
    model, complete_case = fit_table_a(incomplete, missing="drop"), fit_table_a(table_a[is_complete])
    pd.testing.assert_frame_equal(
        model.test_proportional_hazards(incomplete, y),
        complete_case.test_proportional_hazards(table_a[is_complete], y[is_complete]),
    )
    assert_close(
        model.residuals(incomplete, y)[is_complete], complete_case.residuals(table_a[is_complete], y[is_complete])
    )
    assert np.isnan(model.residuals(incomplete, y)[~is_complete]).all()
    with pytest.raises(ol.InputError, match="unknown level 'a'"):
        model.predict(NEW_SUBJECT.assign(group="a"))
