"""Several stratification columns, which must act as one column of their combinations."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close
from trial_data import build_outcome, simulate_trial

import outlast as ol
from outlast.cli import main

STRATA = ["site", "sex"]


@pytest.fixture(scope="module")
def table():
    table = simulate_trial()
    return table.assign(joined=table["site"].astype(str) + table["sex"])


@pytest.mark.parametrize("estimator", [ol.Cox, ol.Parametric, ol.CauseSpecificCox, ol.FineGray, ol.FrailtyCox])
def test_list_of_names_equals_one_joined_column(table, estimator, tmp_path):
    y = build_outcome(table, competing=estimator in (ol.CauseSpecificCox, ol.FineGray))
    roles = {"cluster": table["family"]} if estimator is ol.FrailtyCox else {}
    model = estimator(correction=None).fit(table[["arm", "age", *STRATA]], y, strata=STRATA, **roles)
    expected = estimator(correction=None).fit(table[["arm", "age", "joined"]], y, strata="joined", **roles)
    assert_close(model.coef_, expected.coef_)
    model.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    assert_close(loaded.predict_survival_function(table, [1]), expected.predict_survival_function(table, [1]))
    assert_close(loaded.score(table, y), expected.score(table, y))


def test_forms_of_the_argument_agree(table):
    X, y = table[["arm", "age", *STRATA]], build_outcome(table)
    model = ol.Cox(correction=None).fit(X, y, strata=STRATA)
    curves = model.predict_survival_function(X, [1])
    series = [table[name] for name in STRATA]
    for strata in (tuple(STRATA), table[STRATA], series, dict(zip(STRATA, series, strict=True))):
        assert_close(ol.Cox(correction=None).fit(X, y, strata=strata).coef_, model.coef_)
        assert_close(model.predict_survival_function(X, [1], strata=strata), curves)
    assert_close(model.predict_survival_function(X.assign(site=X["site"].map("{:.1f}".format)), [1]), curves)
    assert_close(model.predict_survival_function(X.iloc[:2], [1], strata=STRATA), curves[:2])
    assert model.baseline_cumulative_hazard([1], strata="0 & f").shape == (1,)
    assert ol.Cox(correction=None).fit(X, y, strata=["site"]).columns_used_ == ("arm", "age", "sex")


@pytest.mark.filterwarnings("ignore:These are the patients")
def test_evaluation_screening_and_tests_take_several(table):
    y, several, one = build_outcome(table), table[["age", "weight", *STRATA]], table[["age", "weight", "joined"]]
    scores = [
        ol.evaluate(ol.Cox(correction=None).fit(X, y, strata=strata), X, y, [1], strata=strata)
        for X, strata in ((several, STRATA), (one, "joined"))
    ]
    assert_close(scores[0].select_dtypes("number"), scores[1].select_dtypes("number").to_numpy())
    assert_close(ol.screen(several, y, strata=STRATA)["p"], ol.screen(one, y, strata="joined")["p"].to_numpy())
    competing = build_outcome(table, competing=True)
    pd.testing.assert_frame_equal(
        *(ol.gray_test(competing, table["arm"], strata=strata) for strata in (table[STRATA], table["joined"]))
    )


def run_command(command):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(command.split())


def test_command_line_takes_several(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table[["time", "event", "arm", "age", *STRATA]].to_csv("table.csv", index=False)
    expected = ol.Cox().fit(table[["arm", "age", "joined"]], build_outcome(table), strata="joined")
    for strata in ("--strata site --strata sex", "--strata site,sex"):
        run_command(f"fit table.csv --time time --event event {strata} --out model.outlast")
        assert_close(ol.load("model.outlast").coef_, expected.coef_)
    run_command("predict model.outlast table.csv --times 1 --out curves.csv")
    assert_close(pd.read_csv("curves.csv")["survival_1"], expected.predict_survival_function(table, [1])[:, 0], 1e-3)


def test_bad_strata_are_named(table):
    X, y = table[["arm", "age", *STRATA]], build_outcome(table)
    with pytest.raises(ol.InputError, match="'sexx'"):
        ol.Cox().fit(X, y, strata=["site", "sexx"])
    with pytest.raises(ol.InputError, match="'sex' is missing in row 4"):
        ol.Cox().fit(X.assign(sex=X["sex"].mask(np.arange(len(X)) == 3)), y, strata=STRATA)
    with pytest.raises(ol.InputError, match="cluster takes one column"):
        ol.Cox().fit(X, y, cluster=STRATA)
    model = ol.Cox(correction=None).fit(X, y, strata=STRATA)
    with pytest.raises(ol.InputError, match="site & sex"):
        model.predict_survival_function(X.drop(columns="sex"), [1])
    with pytest.raises(ol.InputError, match="7 & "):
        model.predict_survival_function(X.assign(site=7), [1])
