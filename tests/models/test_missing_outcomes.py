"""Rows without an outcome: left out under missing="drop", and an error otherwise."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_close, build_table_b

import outlast as ol

COMPLETE_ROWS_COEF = 0.1239804  # of age, from R, in table B without rows 2 and 5
OUTCOMES = {
    "right": lambda table: ol.Outcome(table["time"], table["event"]),
    "competing": lambda table: ol.Outcome.competing(table["time"], table["cause"]),
    "interval": lambda table: ol.Outcome.interval(table["time"], table["upper"]),
    "class": lambda table: table["event"],
    "number": lambda table: table["time"],
}


def build_clinical_table(marker):
    table = build_table_b()
    table["status"] = table.pop("event").map({1: "1:DECEASED", 0: "0:LIVING"}).astype(object)
    table.loc[[1, 4], "status"] = marker
    return table


def build_study():
    """The outcome is missing in rows 2 and 5."""
    study = ol.simulate.cox_study(60, 1)
    table = pd.DataFrame({"x": study.X[:, 0], "time": study.y.time, "event": study.y.event * 1.0})
    table["cause"] = table["event"] * np.resize([1, 2], 60)
    table["upper"] = 1.5 * table["time"].where(study.y.event)
    table.loc[[1, 4], ["time", "event", "cause", "upper"]] = np.nan
    return table


@pytest.mark.parametrize("marker", ["[Not Available]", "", None])
def test_missing_status(marker):
    table = build_clinical_table(marker)
    X, y = table[["age"]], ol.Outcome(table["time"], table["status"], event_value="1:DECEASED")
    model = ol.Cox(correction=None, missing="drop").fit(X, y)
    assert model.n_rows_ == 12
    assert_close(model.coef_, [COMPLETE_ROWS_COEF])
    assert "Left out for a missing outcome: 2 rows (first: row 2)." in model.notes_
    assert np.isnan(model.residuals(X, y)).nonzero()[0].tolist() == [1, 4]
    with pytest.raises(ol.InputError, match="'status' is missing in 2 rows.*row 2.*missing='drop'"):
        ol.Cox().fit(X, y)
    for action in (ol.KaplanMeier().fit, ol.DeepSurvival().fit, ol.screen):
        with pytest.raises(ol.InputError, match="'status' is missing in 2 rows.*remove the row"):
            action(X, y)


@pytest.mark.parametrize(
    ("estimator", "outcome"),
    [
        (ol.Cox, "right"),
        (ol.Cox, "interval"),
        (ol.Parametric, "right"),
        (ol.FineGray, "competing"),
        (ol.CauseSpecificCox, "competing"),
        (ol.Logistic, "class"),
        (ol.Ordinal, "class"),
        (ol.Linear, "number"),
    ],
)
def test_drop_equals_the_fit_without_those_rows(estimator, outcome):
    table = build_study()
    get_outcome = OUTCOMES[outcome]
    X, y = table[["x"]], get_outcome(table)
    complete = table.drop([1, 4])
    model = estimator(correction=None, missing="drop").fit(X, y)
    expected = estimator(correction=None).fit(complete[["x"]], get_outcome(complete))
    assert_close(model.coef_, expected.coef_)
    assert_close(model.score(X, y), expected.score(complete[["x"]], get_outcome(complete)))
    with pytest.raises(ol.InputError, match="is missing in 2 rows.*missing='drop'"):
        estimator().fit(X, y)


def test_missing_date_is_dropped():
    table = build_table_b()
    end = pd.Timestamp("2020-01-01") + pd.to_timedelta(table["time"].mask(table.index.isin([1, 4])), unit="D")
    y = ol.Outcome.from_dates(["2020-01-01"] * 14, end, table["event"])
    assert_close(ol.Cox(correction=None, missing="drop").fit(table[["age"]], y).coef_, [COMPLETE_ROWS_COEF])


def test_time_that_only_events_have_is_rejected():
    table = build_table_b()
    y = ol.Outcome(table["time"].where(table["event"] == 1), table["event"])
    with pytest.raises(ol.InputError, match="'time' is missing in every censored row"):
        ol.Cox(missing="drop").fit(table[["age"]], y)


def test_commands_drop_missing_outcomes(run_cli):
    build_clinical_table("[Not Available]").to_csv("b.csv", index=False)
    options = ["b.csv", "--time", "time", "--event", "status", "--event-value", "1:DECEASED", "--json"]
    assert "--missing drop" in run_cli("fit", *options).err
    options += ["--missing", "drop"]
    result = json.loads(
        run_cli("fit", *options, "--correction", "none", "--out", "m.outlast", "--report", "r.html").out
    )
    assert result["rows"] == 12
    assert_close(result["summary"][0]["coef"], COMPLETE_ROWS_COEF)
    assert "missing outcome" in Path("r.html").read_text()
    for arguments in (["evaluate", "m.outlast", "b.csv"], ["compare", *options, "--model", "textbook", "--folds", "2"]):
        assert "Left out for a missing outcome: 2 rows" in run_cli(*arguments).out


def test_refit_for_cross_validation_uses_the_saved_codes():
    raw = build_study().dropna(subset="time")
    raw.loc[10, "x"] = 999
    table = ol.read_table(raw, missing_values=[999])
    y = OUTCOMES["right"](raw)
    model = ol.Cox(correction=None, missing="drop").fit(table[["x"]], y)
    with pytest.warns(ol.OutlastWarning, match="flatter"):
        pd.testing.assert_frame_equal(ol.evaluate(model, raw, y), ol.evaluate(model, table, y))
