"""`outlast fit --model multi-state`, its report, and `outlast predict` with its model."""

import numpy as np
import pandas as pd
import pytest
from histories import build_state_outcome, simulate_histories
from support import assert_close

import outlast as ol

FIT = "fit rows.csv --model multi-state --subject id --entry start --time stop --event to --from-state state"


@pytest.fixture
def rows(run_cli):
    table = simulate_histories(120, delayed_entry=False).drop(columns="weight")
    table[["a", "b"]] = np.random.default_rng(0).normal(size=(120, 2))[table["id"]]
    table.to_csv("rows.csv", index=False)
    return table


def test_fit_report_and_predict_equal_the_library(rows, run_cli, tmp_path):
    options = ["--shared", "a=* -> dead", "--restricted", "b=well -> ill,well -> dead", "--clock", "reset"]
    output = run_cli(*FIT.split(), *options, "--out", "model", "--report", "page.html").out
    assert "Transition ill -> well" in output
    assert "not estimable" not in output
    page = (tmp_path / "page.html").read_text()
    assert "semi-Markov multi-state model" in page
    assert "Checks of the assumptions, ill -&gt; dead" in page
    assert "At entry, in all 120 subjects" in page
    start = "--times 6 --start-time 2 --start-state ill --state-entry-time 1 --intervals --explain"
    assert not run_cli(*f"predict model rows.csv {start} --out new.csv --plot row.png --row 1".split()).status
    model = ol.MultiStateCox(clock="reset", shared={"a": "* -> dead"}, restricted={"b": "well -> *"})
    model.fit(rows[["a", "b"]], build_state_outcome(rows))
    expected = model.predict_state_probabilities(rows, [6], 2, "ill", state_entry_time=1)[:, 0]
    table = pd.read_csv("new.csv")
    assert_close(table[[f"probability_{state}_6" for state in model.states_]], expected)
    assert (table["ci_lower_ill_6"] < table["probability_ill_6"]).all()
    assert_close(table.filter(regex="^con.*_well_to_ill$").sum(axis=1), table["risk_well_to_ill"])


def test_dates_give_the_fit_of_their_durations(rows, run_cli):
    origin = pd.Timestamp("2020-01-01")
    dates = {name: origin + pd.to_timedelta(2 * rows[name], "D") for name in ("start", "stop")}
    rows.assign(origin=origin, **dates).to_csv("dates.csv", index=False)
    assert not run_cli(*f"{FIT} --out days".split()).status
    assert not run_cli(
        *f"{FIT.replace('rows', 'dates').replace('--time', '--start origin --end')} --out dates".split()
    ).status
    assert_close(ol.load("dates").coef_, ol.load("days").coef_)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FIT.replace("--subject id", ""), "Missing option '--subject'"),
        (FIT.replace("multi-state", "cox"), "--from-state goes with --model multi-state"),
        (f"{FIT} --restricted well->ill", "--restricted takes TERM=TRANSITIONS"),
        (f"{FIT} --absorbing-state ill", "absorbing"),
    ],
)
def test_invalid_commands(rows, run_cli, command, message):
    assert message in run_cli(*command.split()).err
