"""Each model from the command line: the same result as from Python, a report, and predictions."""

import html
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import outlast as ol

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
SURVIVAL = ("--time", "t", "--event", "dead")
CAUSES = ("--time", "t", "--event", "cause", "--censored-value", "alive")
INTERVALS = ("--lower", "low", "--upper", "high")
METHODS_PHRASES = {
    "--time": "a lasso penalty on standardised covariates",
    "--lower": "with a nonparametric baseline hazard. We estimated 2 coefficients from 300 patients",
    "parametric": "with the log-normal distribution",
    "cause-specific": "for each cause-specific hazard",
    "fine-gray": "with Breslow's method",
    "latent-class": "with 1 latent class,",
    "frailty": "shared gamma frailty",
    "cure": "mixture cure model",
    "logistic": "a logistic regression model. The outcome was 'dead'",
    "linear": "a linear regression model. The outcome was 't'",
    "ordinal": "with the log-log link",
}


@pytest.fixture
def table(run_cli):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 300))
    times = np.c_[rng.uniform(0, 4, 300), rng.exponential(np.exp(-np.c_[a, -b]))]
    data = pd.DataFrame({"a": a, "b": b, "t": times.min(axis=1), "dead": times.argmin(axis=1) > 0})
    data["cause"] = np.array(["alive", "relapse", "death"])[times.argmin(axis=1)]
    data["low"] = np.floor(4 * data["t"])
    data["high"] = np.ceil(4 * data["t"]).where(data["dead"])
    data["grade"] = pd.cut(a + rng.normal(size=300), 3, labels=["low", "mid", "top"])
    data["site"] = np.arange(300) % 20
    data.to_csv("table.csv", index=False)
    return pd.read_csv("table.csv", engine="pyarrow")


def build_outcome(table, arguments):
    if arguments[0] == "--outcome":
        return table[arguments[1]]
    if arguments[0] == "--lower":
        return ol.Outcome.interval(table["low"], table["high"])
    if "cause" in arguments:
        return ol.Outcome.competing(table["t"], table["cause"], censored_value="alive")
    return ol.Outcome(table["t"], table["dead"])


@pytest.mark.parametrize(
    ("name", "arguments", "build_estimator", "column"),
    [
        ("cox", (*SURVIVAL, "--penalty", "lasso"), lambda: ol.Cox(penalty="lasso"), "survival_1"),
        ("cox", INTERVALS, lambda: ol.Cox(), "survival_1"),
        ("parametric", (*INTERVALS, "--distribution", "lognormal"), lambda: ol.Parametric("lognormal"), "survival_1"),
        ("cause-specific", CAUSES, lambda: ol.CauseSpecificCox(), "incidence_relapse_1"),
        ("fine-gray", (*CAUSES, "--cause", "relapse"), lambda: ol.FineGray("relapse"), "incidence_relapse_1"),
        ("latent-class", (*SURVIVAL, "--classes", "1"), lambda: ol.LatentClassCox(1), "survival_1"),
        ("frailty", (*SURVIVAL, "--cluster", "site"), lambda: ol.FrailtyCox(), "survival_1"),
        ("cure", SURVIVAL, lambda: ol.CureCox(), "survival_1"),
        ("logistic", ("--outcome", "dead"), lambda: ol.Logistic(), "probability"),
        ("linear", ("--outcome", "t"), lambda: ol.Linear(), "prediction"),
        (
            "ordinal",
            ("--outcome", "grade", "--levels", "low,mid,top"),
            lambda: ol.Ordinal(classes=["low", "mid", "top"]),
            "class",
        ),
    ],
)
def test_fit_report_and_predict(run_cli, table, name, arguments, build_estimator, column):
    options = ("--formula", "a + b", "--correction", "none")
    fitted = run_cli(
        "fit", "table.csv", "--model", name, *arguments, *options, "--out", "m", "--report", "m.html", "--json"
    )
    assert fitted.status == 0, fitted.err
    roles = {"cluster": "site"} if "--cluster" in arguments else {}
    model = (
        build_estimator()
        .set_params(formula="a + b", correction=None)
        .fit(table, build_outcome(table, arguments), **roles)
    )
    coef = pd.DataFrame(json.loads(fitted.out)["summary"])["coef"]
    np.testing.assert_allclose(coef, model.summary()["coef"], rtol=1e-9)
    page = html.unescape(Path("m.html").read_text())
    assert all(
        part in page for part in (model.title, "Results", METHODS_PHRASES[name if name != "cox" else arguments[0]])
    )
    assert "corrected for overfitting" not in page
    assert "term" in run_cli("fit", "table.csv", "--model", name, *arguments, *options).out

    times = () if arguments[0] == "--outcome" else ("--times", "1")
    predicted = pd.read_csv(io.StringIO(run_cli("predict", "m", "table.csv", *times).out))
    pd.testing.assert_series_equal(
        predicted[column], model.prediction_table(table, [1] if times else ())[column], check_dtype=False
    )


def test_explain_adds_contributions_and_plots_one_row(run_cli, table):
    run_cli("fit", "table.csv", *SURVIVAL, "--formula", "a * b + grade", "--correction", "none", "--out", "m")
    result = run_cli("predict", "m", "table.csv", "--id", "site", "--explain", "--plot", "row.svg", "--row", "3")
    predicted, expected = pd.read_csv(io.StringIO(result.out)), ol.load("m").explain_prediction(table)
    assert list(predicted) == ["site", "risk", "median", "constant", *expected.add_prefix("contribution_")]
    np.testing.assert_allclose(predicted.iloc[:, 4:], expected)
    np.testing.assert_allclose(predicted.iloc[:, 3:].sum(axis=1), predicted["risk"])
    assert f"a = {table.a[2]:.4g}" in Path("row.svg").read_text()
    for options in (("--plot", "row.png"), ("--plot", "row.png", "--row", "301"), ("--row", "3")):
        assert "--row" in run_cli("predict", "m", "table.csv", *options).err
    assert not Path("row.png").exists()


def test_scores_of_a_logistic_model(run_cli, table):
    run_cli("fit", "table.csv", "--model", "logistic", "--outcome", "dead", "--formula", "a + b", "--out", "m")
    output = run_cli("evaluate", "m", "table.csv", "--cluster", "site").out
    assert all(text in output for text in ("Brier score", "95% interval", "cross-validated", "flatter"))


def test_a_formula_is_not_ignored_in_a_comparison(run_cli, table):
    result = run_cli("compare", "table.csv", *SURVIVAL, "--formula", "a", "--model", "cox", "--model", "deep")
    assert "--model deep takes no --formula" in result.err


def test_scores_by_cause(run_cli, table):
    run_cli("fit", "table.csv", "--model", "cause-specific", *CAUSES, "--formula", "a + b", "--out", "m")
    table[:200].to_csv("new.csv", index=False)
    scores = json.loads(run_cli("evaluate", "m", "new.csv", "--cause", "relapse", "--times", "1", "--json").out)[
        "summary"
    ]
    incidence = ol.load("m").predict_cumulative_incidence(table[:200], [1], "relapse")
    brier = ol.metrics.brier(build_outcome(table[:200], CAUSES), incidence, [1], cause="relapse")
    assert next(row["value"] for row in scores if row["metric"] == "brier_1") == pytest.approx(brier[0])
    compared = run_cli("compare", "table.csv", *CAUSES, "--cause", "relapse", "--formula", "a + b").out
    assert all(name in compared for name in ("cause-specific", "fine-gray", "Aalen-Johansen"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*SURVIVAL, "--model", "logistic"), "--model logistic takes --outcome"),
        ((*SURVIVAL, "--link", "logit"), "--link does not go with --model cox"),
        (("--outcome", "t", "--model", "linear", "--strata", "site"), "--strata does not go with --model linear"),
        (("--outcome", "t", "--model", "linear", "--event-value", "1"), "--event-value does not go with"),
        ((*CAUSES, "--formula", "a"), "takes one kind of event"),
        ((*CAUSES, "--formula", "a"), "--model cause-specific"),
        ((*SURVIVAL, "--param", "depth=3"), "--model cox has no parameter 'depth'"),
        ((*SURVIVAL, "--model", "deep", "--param", "checkpoint=table.csv"), "Use --checkpoint"),
        (("--lower", "low"), "Missing option '--upper'"),
        ((*INTERVALS, "--time", "t"), "--time does not go with --lower"),
    ],
)
def test_incompatible_options_are_rejected(run_cli, table, arguments, message):
    result = run_cli("fit", "table.csv", *arguments)
    assert (result.status, message in result.err) == (2, True), result.err


def test_param_sets_any_constructor_parameter(run_cli, table):
    options = ("--formula", "a", "--correction", "none", "--out", "m")
    run_cli("fit", "table.csv", *SURVIVAL, *options, "--param", "ties=breslow", "--param", 'periods={"a": [0.5]}')
    model = ol.load("m")
    assert (model.ties, model.periods) == ("breslow", {"a": [0.5]})


def test_models_without_covariates(run_cli, table):
    ol.KaplanMeier().fit(build_outcome(table, SURVIVAL)).save("flat")
    assert run_cli("predict", "flat", "table.csv", "--times", "1").out.startswith("risk,median,survival_1")
    ol.Ising().fit(np.random.default_rng(0).choice([-1, 1], (50, 3))).save("spins")
    assert "has no covariates" in run_cli("predict", "spins", "table.csv").err
