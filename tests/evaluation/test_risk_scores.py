"""The scores of absolute risk in `evaluate`, the report and the command line."""

import json

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import outlast as ol
from outlast.errors import InputError, OutlastWarning


@pytest.fixture(scope="module")
def table():
    study = ol.simulate.cox_study(600, 3)
    columns = {"time": study.y.time, "event": study.y.event.astype(int)}
    return pd.DataFrame(study.X, columns=list("abc")).assign(**columns, cause=study.y.event * (1 + np.arange(600) % 2))


@pytest.mark.parametrize("cause", [None, "2"])
def test_survival_rows_equal_the_metrics(table, cause):
    X = table[list("abc")]
    y = ol.Outcome.competing(table.time, table.cause) if cause else ol.Outcome(table.time, table.event)
    model = (ol.CauseSpecificCox() if cause else ol.Cox()).fit(X[:300], y[:300])
    X, y, weights = X[300:], y[300:], 1 + np.arange(300) % 3
    options = {"cause": cause, "sample_weight": weights}
    scores = ol.evaluate(model, X, y, [1, 0.5], thresholds=[0.2], **options)
    predicted = model.predict_cumulative_incidence(X, 0.5, cause) if cause else model.predict_survival_function(X, 0.5)
    expected = [
        ol.metrics.concordance(y, predicted[:, 0] * (1 if cause else -1), "uno", until=0.5, **options),
        *ol.metrics.scaled_brier(y, predicted, 0.5, **options),
        *ol.metrics.net_benefit(y, predicted, 0.5, thresholds=0.2, **options).iloc[0, :2],
    ]
    rows = scores.loc[
        [f"{name}_0.5" for name in ("uno_concordance", "scaled_brier", "net_benefit_0.2", "treat_all_0.2")]
    ]
    assert_close(rows["value"], expected)
    assert (rows["se"] > 0).all()
    indices = ol.metrics.smooth_calibration(y, predicted, 0.5, **options).indices
    assert_close(scores.loc[["ici_0.5", "e50_0.5", "e90_0.5"]], indices)


def test_binary_rows_equal_the_metrics_and_other_responses_have_none(table):
    X, y = table[list("abc")], np.where(table.event, "dead", "living")
    model = ol.Logistic(event_value="dead").fit(X[:300], y[:300])
    scores = ol.evaluate(model, X[300:], y[300:], thresholds=0.5)["value"]
    arguments = y[300:] == "dead", model.prediction_table(X[300:])["probability"]
    assert_close(scores["scaled_brier"], ol.metrics.scaled_brier(*arguments))
    assert_close(scores["ici"], ol.metrics.smooth_calibration(*arguments).indices.loc["ici", "value"])
    assert_close(scores["net_benefit_0.5"], ol.metrics.net_benefit(*arguments).loc[0.5, "net_benefit"])
    assert "ici" not in ol.evaluate(ol.Linear(), X, table.time).index
    with pytest.raises(InputError, match="leave out thresholds"):
        ol.evaluate(ol.Linear(), X, table.time, thresholds=0.5)


def test_a_horizon_with_too_few_events_has_a_note(table_a):
    scores = ol.evaluate(ol.Cox(), table_a[["x"]], ol.Outcome(table_a.time, table_a.event), [4])
    assert np.isnan(scores.loc["ici_4", "value"])
    assert any("needs 5 rows with the event" in note for note in scores.attrs["notes"])


def test_evaluation_on_the_recalibration_rows_warns(table):
    X, y = table[list("abc")], ol.Outcome(table.time, table.event)
    model = ol.Cox().fit(X[:300], y[:300]).recalibrate(X[300:], y[300:])
    with pytest.warns(OutlastWarning, match="recalibrated on these patients"):
        ol.evaluate(model, X[300:], y[300:], [1])


@pytest.mark.parametrize("outcome", ["--time time --event event", "--model logistic --outcome event"])
def test_commands_validate_recalibrate_and_export(table, run_cli, tmp_path, outcome):
    table[:300].to_csv("old.csv", index=False)
    table[300:].to_csv("new.csv", index=False)
    assert not run_cli(
        "fit", "old.csv", *outcome.split(), "--formula", "a + b", "--out", "m", "--report", "r.html"
    ).status
    page = (tmp_path / "r.html").read_text()
    assert all(text in page for text in ("integrated calibration index", "scaled Brier score", "Net benefit of"))

    plots = "--calibration-plot", "c.svg", "--decision-plot", "d.svg"
    assert "threshold 0.3" in run_cli("evaluate", "m", "new.csv", "--thresholds", "0.3", *plots).out
    assert all((tmp_path / name).stat().st_size for name in plots[1::2])

    result = json.loads(run_cli("recalibrate", "m", "new.csv", "--slope", "--out", "m2", "--json").out)
    assert_close(result["summary"][0]["slope"], ol.load("m2").recalibration_["slope"].item())
    assert "recalibrated on 300 rows" in run_cli("predict", "m2", "new.csv").err

    equation = ol.load("m2").export_equation()
    assert run_cli("export", "m2", "--out", "e.json").out == f"{equation}\n"
    assert (
        json.loads((tmp_path / "e.json").read_text()) == json.loads(run_cli("export", "m2", "--json").out) == equation
    )

    for arguments, message in {
        ("recalibrate", "m", "new.csv", "--out", "m"): "would overwrite",
        ("export", "m", "--out", "e.docx"): ".json or .txt",
        ("evaluate", "m", "new.csv", "--thresholds", "20"): "above 0 and below 1",
        ("evaluate", "m", "new.csv", "--thresholds", "20%"): "--thresholds takes",
    }.items():
        result = run_cli(*arguments)
        assert result.status == 2
        assert message in result.err
