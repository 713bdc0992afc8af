import html
import json
import re

import docx
import numpy as np
import pytest
from trial_data import build_outcome, simulate_trial

import outlast as ol

FIT = ["fit", "trial.csv", "--time", "time", "--event", "event"]


def test_command_writes_every_section_and_table(run_cli, tmp_path):
    table = simulate_trial()[["time", "event", "arm", "age", "sex"]].rename(columns={"sex": "<i>sex</i> $"})
    table["arm"] = table["arm"].map({"a": "placebo", "b": "drug <b>"})
    table.to_csv(tmp_path / "trial.csv", index=False)
    options = ["--treatment", "arm", "--randomized", "arm", "--subgroup", "age=0", "--subgroup", "<i>sex</i> $"]
    result = run_cli(*FIT, *options, "--times", "1", "--report", "page.html", "--tables", "t.docx", "--json")
    trial, page = json.loads(result.out)["trial"], (tmp_path / "page.html").read_text()
    assert list(map(html.unescape, re.findall("<h2>(.*)</h2>", page))) == [
        "Patients at baseline", "Outcome by arm", "Effect of drug <b> vs placebo", "Subgroups", "The model",
        "Checks of the assumptions", "Methods",
    ]  # fmt: skip
    assert not re.search("<[bi]>", page)
    assert trial["reference"] == "placebo"
    assert "{estimate:.2f} ({ci_lower:.2f} to {ci_upper:.2f})".format(**trial["effects"][1]) in page
    assert "300 patients, randomised to placebo and drug" in page
    assert "confounded" not in page
    assert len(docx.Document(tmp_path / "t.docx").tables) == 4


def test_each_cause_has_the_checks_of_its_cox_model(tmp_path):
    table = simulate_trial()
    y, options = build_outcome(table, competing=True), {"formula": "arm + age", "correction": None}
    model = ol.CauseSpecificCox(**options).fit(table, y, strata="site")
    ol.write_report(model, table, y, tmp_path / "page.html", treatment="arm", subgroups=[])
    sections = (tmp_path / "page.html").read_text().split("<h2>Checks of the assumptions, cause ")[1:]
    for cause, section in zip(model.causes_, sections, strict=True):
        cox = ol.Cox(**options).fit(table, y.for_cause(cause), strata="site")
        p = cox.test_proportional_hazards(table, y.for_cause(cause), strata="site")["p"].iloc[-1]
        assert f"Proportional hazards: over 2 terms, p = {p:.4f}" in section


def test_numbered_arms_are_categories(run_cli, tmp_path):
    simulate_trial()[["time", "event", "site", "age"]].to_csv(tmp_path / "trial.csv", index=False)
    result = run_cli(*FIT, "--treatment", "site", "--reference", "site=2", "--subgroup", "none")
    assert re.findall("Effect of .*", result.out) == ["Effect of site=0 vs site=2", "Effect of site=1 vs site=2"]
    assert "Subgroups" not in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--treatment", "arm", "--strata", "arm"], "'arm' is a stratum"),
        (["--treatment", "arm", "--formula", "age"], "'arm' is not in the model"),
        (["--treatment", "group"], "no column 'group' for --treatment"),
        (["--treatment", "age"], "'age' was fitted as a number"),
        (["--treatment", "arm", "--rmst-horizon", "9"], "rmst_horizon=9 is past the follow-up of arm = "),
        (["--treatment", "arm", "--subgroup", "age=old"], "cut points as numbers"),
        (["--treatment", "arm", "--tables", "t.csv"], "--tables takes"),
        (["--subgroup", "age"], "--subgroup needs --treatment"),
    ],
)
def test_an_invalid_option_is_named_and_nothing_is_written(run_cli, tmp_path, arguments, message):
    simulate_trial()[["time", "event", "arm", "age"]].to_csv(tmp_path / "trial.csv", index=False)
    result = run_cli(*FIT, *arguments, "--report", "page.html", "--out", "model.outlast")
    assert result.status == 2
    assert message in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["trial.csv"]


def test_a_misspelt_arm_is_not_a_third_arm(run_cli, tmp_path):
    table = simulate_trial()[["time", "event", "arm"]]
    table.assign(arm=table["arm"].mask(table.index == 6, "B")).to_csv(tmp_path / "trial.csv", index=False)
    assert "spell them alike" in run_cli(*FIT, "--treatment", "arm").err


def build_interval_outcome(table):
    lower = np.floor(4 * table["time"]) / 4
    return ol.Outcome.interval(lower, (lower + 0.25).where(table["event"] == 1))


@pytest.mark.parametrize(
    ("model_type", "build_y", "expected"),
    [
        (ol.FineGray, lambda table: build_outcome(table, competing=True), "Incidence of cause 1 at"),
        (ol.CauseSpecificCox, lambda table: build_outcome(table, competing=True), "Gray's test for cause 2"),
        (ol.Parametric, build_interval_outcome, "Time ratio (adjusted)"),
        (ol.Logistic, lambda table: table["event"], "Odds ratio (adjusted)"),
        (ol.Linear, lambda table: table["time"], "Difference (adjusted)"),
    ],
)
def test_other_outcomes_have_a_trial_report(tmp_path, model_type, build_y, expected):
    table = simulate_trial()
    model = model_type(formula="arm + age", correction=None).fit(table, build_y(table))
    ol.write_report(model, table, build_y(table), tmp_path / "page.html", treatment="arm", subgroups=["sex"])
    page = html.unescape((tmp_path / "page.html").read_text())
    assert expected in page
    assert "may be confounded" in page


def test_a_trial_report_needs_the_training_data_and_a_treatment(tmp_path):
    table = simulate_trial()
    model = ol.Cox(formula="arm").fit(table, build_outcome(table))
    with pytest.raises(ol.InputError, match="data that the model was fitted on"):
        ol.write_report(model, table[:99], build_outcome(table[:99]), tmp_path / "page.html", treatment="arm")
    with pytest.raises(ol.InputError, match="name the arms with treatment="):
        ol.write_report(model, table, build_outcome(table), tmp_path / "page.html", times=[1])
