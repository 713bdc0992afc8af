"""Splines and joint tests in the report and on the command line."""

import html
import json

import pandas as pd
import pytest
from support import get_data_file
from veteran_models import VETERAN, fit_veteran

import outlast as ol
from outlast.cli import main
from outlast.report.term_tables import tabulate_term_tests


@pytest.fixture(scope="module")
def veteran():
    return pd.read_csv(get_data_file(VETERAN))


def render_report(model, X, y, directory):
    ol.write_report(model, X, y, directory / "report.html")
    return html.unescape((directory / "report.html").read_text())


def test_report_has_a_curve_for_each_subgroup_and_period(veteran, tmp_path):
    model = fit_veteran(veteran, "ns(age, 3) * factor(trt) + ns(karno, 2)", periods={"ns(karno, 2)": [60]})
    text = render_report(model, veteran, ol.Outcome(veteran["time"], veteran["status"]), tmp_path)
    for phrase in (
        "age, where trt is 1",
        "age, where trt is 2",
        "karno, at times from 0 to 60",
        "karno, after time 60",
    ):
        assert f"Hazard ratio by {phrase}." in text
    assert all(label in text for label in ("age 72 vs 60", "age (nonlinear)", "karno (time-varying)"))
    assert ")[1]" not in text


def test_a_large_chi_square_keeps_its_digits():
    tests = pd.DataFrame({"statistic": [1248.25], "df": [3], "p": [1e-269]}, ["age"])
    assert tabulate_term_tests(tests).rows == [["age", "1248.250", "3", "1.0e-269"]]


def test_report_without_event_times_has_its_curve(veteran, tmp_path):
    model = ol.Linear(formula="ns(log(diagtime), 2) * age").fit(veteran, veteran["karno"])
    assert "Difference by diagtime, averaged over age." in render_report(model, veteran, veteran["karno"], tmp_path)


def test_command_line_prints_contrasts_and_tests(veteran, capsys):
    arguments = ["fit", str(get_data_file(VETERAN)), "--time", "time", "--event", "status", "--model", "parametric"]
    arguments += ["--distribution", "gompertz", "--formula", "ns(age, 3) + celltype"]
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    text = capsys.readouterr().out
    assert all(label in text for label in ("age 72 vs 60", "age (nonlinear)", "(all terms)", "rate"))
    assert "[1]" not in text
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--json"])
    record = json.loads(capsys.readouterr().out)
    expected = fit_veteran(veteran, "ns(age, 3) + celltype", ol.Parametric, distribution="gompertz", correction="auto")
    assert record["aic"] == pytest.approx(expected.aic_)
    assert [row["p"] for row in record["term_tests"]] == pytest.approx(list(expected.test_terms()["p"]))
