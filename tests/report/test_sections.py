"""The counts and labels in a report are those of the data."""

import html
import re

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import outlast as ol
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.report import methods, overview, results
from outlast.simulate.extended import competing_study


def test_competing_events_are_not_counted_as_censored(table_a):
    cause = np.array([1, 1, 2, 0] * 4)
    X, y = table_a[["x"]], ol.Outcome.competing(table_a.time, cause)
    table = overview.build_survival_section(
        ol.FineGray(1, correction=None).fit(X, y), EvaluationSet.from_table(X, y), 16, []
    ).blocks[0]
    cells = dict(zip(table.header, table.rows[0], strict=True))
    assert [cells[name] for name in ("cause 1", "cause 2", "rows censored")] == ["8", "4", "4"]


def test_rows_of_a_cluster_are_not_called_patients(table_a):
    X, y, pairs = table_a[["x"]], ol.Outcome(table_a.time, table_a.event), np.arange(16) // 2
    model = ol.Cox(correction=None).fit(X, y, cluster=pairs)
    assert (
        methods.describe_study_size(model, EvaluationSet.from_table(X, y, cluster=pairs))
        == "16 observations with 10 events"
    )


def test_two_values_are_counted_and_give_two_curves(table_a, monkeypatch):
    X, y = table_a[[]].assign(sex=[1] * 6 + [2] * 10), ol.Outcome(table_a.time, table_a.event)
    model = ol.Cox(correction=None).fit(X, y)
    assert overview.build_covariates_section(model, X).blocks[1].rows[0][1] == "1: 6 (37.5%); 2: 10 (62.5%)"
    monkeypatch.setattr(results, "render_image", lambda draw, caption: draw(ax=Figure().subplots()))
    legend = results.render_survival_curves(model, EvaluationSet.from_table(X, y)).get_legend().get_texts()
    assert len(legend) == 2
    assert re.findall("low|middle|high", " ".join(text.get_text() for text in legend).lower()) == [
        "low",
        "middle",
        "high",
    ]


def test_the_time_axis_is_not_named_after_an_end_of_the_intervals(table_a):
    y = ol.Outcome.interval(table_a.time.rename("lower"), table_a.time + 2)
    model = ol.Parametric(correction=None).fit(table_a[["x"]], y)
    assert ol.plots.curves(model, table_a[:1], ax=Figure().subplots()).get_xlabel() == "time"


def read_report(model, X, y, directory):
    ol.write_report(model, X, y, directory / "report.html")
    return html.unescape((directory / "report.html").read_text())


def test_fine_gray_report_names_the_subdistribution_hazard_ratio_and_the_truncation_weights(tmp_path):
    X, simulated = competing_study(150, [[0.7, 0.0], [0.0, -0.5]])
    y = ol.Outcome.competing(simulated.time, simulated.cause, entry=simulated.time * (np.arange(150) % 2) / 2)
    model = ol.FineGray(correction=None).fit(X, y)
    page = read_report(model, X, y, tmp_path)
    assert ">subdistribution hazard ratio<" in page
    assert "Subdistribution hazard ratios with 95% intervals" in page
    assert "Geskus's (2011) weights" in page
    assert "median follow-up from entry" in page
    assert "calibration slope" not in page
    assert ol.plots.forest(model, ax=Figure().subplots()).get_xlabel() == "Subdistribution hazard ratio"
    assert "hazard_ratio" in model.summary()


def test_poisson_report_has_totals_and_does_not_call_rows_patients(tmp_path):
    X = pd.DataFrame({"dose": np.arange(12) % 3, "log_time": np.log(1000.0)})
    y = np.array([10, 21, 39, 12, 18, 41, 9, 22, 38, 9, 19, 42])
    model = ol.Poisson(formula="dose").fit(X, y, offset="log_time")
    table = overview.build_response_section(model, X, y, {}, 12, []).blocks[0]
    assert table.header[2:] == ["events", "person-time", "crude rate"]
    assert table.rows[0][2:] == ["280", "12,000", "0.02333"]
    page = read_report(model, X, y, tmp_path)
    assert "from 12 observations" in page
    assert not re.findall(r".{0,60}\bpatients?\b", page)


def test_clustered_rows_are_not_called_patients_in_the_correction_sentence():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 4))
    model = ol.Logistic().fit(X, X[:, 0] + rng.logistic(size=80) > 0, cluster=np.arange(80) // 2)
    assert "0.05 coefficients per observation" in methods.build_methods_paragraph(model, None, 80, 0)
