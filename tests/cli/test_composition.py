"""The commands and the report follow the registry and the estimators' signatures, with no code for one model."""

import html
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_close

import outlast as ol
from outlast.cli import estimators
from outlast.io.tables import parquet
from outlast.models.registry import ModelSpec

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")


@pytest.fixture
def table(run_cli):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((300, 3)), columns=list("abc")).assign(site=np.arange(300) % 2)
    data["log_years"] = np.log(rng.uniform(0.5, 4, 300))
    data["falls"] = rng.poisson(np.exp(0.5 * data["a"] + data["log_years"]))
    times = np.c_[rng.uniform(0, 4, 300), rng.exponential(np.exp(-data[["a", "b"]]))]
    data.assign(t=times.min(axis=1), cause=times.argmin(axis=1)).to_csv("table.csv", index=False)
    return ol.read_table("table.csv")


def run_json(run_cli, *arguments):
    result = run_cli(*arguments, "--json")
    assert result.status == 0, result.err
    return pd.DataFrame(json.loads(result.out)["summary"])


def read_report():
    return html.unescape(Path("page.html").read_text(encoding="utf-8"))


def test_poisson_regression_in_every_command(run_cli, table):
    options = ["table.csv", "--model", "poisson", "--outcome", "falls", "--offset", "log_years", "--formula", "a + b"]
    model = ol.Poisson(formula="a + b").fit(table, table["falls"], offset="log_years")
    summary = run_json(run_cli, "fit", *options, "--out", "m", "--report", "page.html")
    assert_close(summary["coef"], model.summary()["coef"], 1e-9)
    phrases = [f"We fitted {model.describe_model()}.", "Poisson", "log_years as an offset", "'falls'", "rate ratio"]
    assert [phrase for phrase in phrases if phrase not in read_report()] == []
    assert_close(
        pd.read_csv(io.StringIO(run_cli("predict", "m", "table.csv").out)), model.prediction_table(table), 1e-9
    )
    scores = run_json(run_cli, "evaluate", "m", "table.csv")
    assert_close(scores["value"], model.scores(table, table["falls"]), 1e-9)
    comparison = run_json(run_cli, "compare", *options, "--model", "lasso").set_index("model")
    assert list(comparison.index) == ["poisson", "lasso", "intercept only"]
    assert np.isnan(comparison.loc["intercept only", "calibration_slope"])
    assert_close(comparison.loc["poisson", scores["metric"]], scores["cross_validated"], 1e-9)
    assert "difference from poisson" in run_cli("compare", *options).out
    assert "--ties does not go with --model poisson" in run_cli("fit", *options, "--ties", "efron").err


def test_no_interface_code_names_poisson_regression():
    packages = (ROOT / "src" / "outlast" / name for name in ("cli", "report", "plots", "evaluation"))
    files = [file for package in packages for file in package.glob("*.py")]
    assert len(files) > 30
    assert [file.name for file in files if "poisson" in file.read_text(encoding="utf-8").lower()] == []


class ScaledLinear(ol.Linear):
    """A model that the command line has never seen, with one new parameter and few of the usual ones."""

    title = "Scaled regression"

    def __init__(self, scale=1.0, formula=None, correction=None, missing="impute", random_state=0):
        self._set_options(locals())

    def compute_scores(self, rows):
        return {"scaled_error": self.scale * float(np.mean(np.abs(rows.y - rows.predicted)))}


def test_a_new_model_needs_only_a_registry_entry(run_cli, table, monkeypatch):
    monkeypatch.setattr(ol, "ScaledLinear", ScaledLinear, raising=False)
    monkeypatch.setattr(estimators, "MODELS_BY_NAME", {"scaled": ModelSpec("ScaledLinear", "scaled")})
    options = ["table.csv", "--model", "scaled", "--outcome", "t", "--formula", "a + b"]
    run_json(run_cli, "fit", *options, "--param", "scale=0", "--report", "page.html")
    assert "We fitted a scaled regression model." in read_report()
    assert "scaled error" in read_report()
    assert (run_json(run_cli, "compare", *options)["scaled_error"] > 0).all()
    assert "--penalty does not go with --model scaled" in run_cli("fit", *options, "--penalty", "lasso").err


@pytest.mark.parametrize(
    ("name", "estimator_name"), [("fine-gray", "FineGray"), ("cause-specific", "CauseSpecificCox")]
)
def test_competing_risks_with_strata_and_a_lasso(run_cli, table, name, estimator_name):
    options = ["--time", "t", "--event", "cause", "--strata", "site", "--formula", "a + b + c", "--penalty", "lasso"]
    summary = run_json(run_cli, "fit", "table.csv", "--model", name, *options, "--out", "m", "--report", "page.html")
    y = ol.Outcome.competing(table["t"], table["cause"])
    model = getattr(ol, estimator_name)(formula="a + b + c", penalty="lasso").fit(table, y, strata="site")
    assert_close(summary["coef"], model.summary()["coef"], 1e-9)
    page = read_report()
    assert [text for text in ("a lasso penalty", "stratified by site", "5-fold", "The path") if text not in page] == []
    assert "could not be cross-validated" not in page
    scores = run_json(run_cli, "evaluate", "m", "table.csv", "--times", "1").set_index("metric")
    brier = ol.metrics.brier(y, model.predict_cumulative_incidence(table, [1], 1), [1], cause=1)
    assert_close(scores.loc["brier_1", "value"], brier[0], 1e-9)


@pytest.mark.parametrize("name", ["parametric", "cure", "frailty", "latent-class"])
def test_survival_regressions_take_every_role(run_cli, table, name):
    table.assign(weight=1 + np.arange(300) % 2, family=np.arange(300) // 10, dead=table["cause"] == 1).to_csv(
        "roles.csv", index=False
    )
    roles = ["--strata", "site", "--weights", "weight", "--cluster", "family", "--offset", "log_years"]
    options = ["--time", "t", "--event", "dead", "--formula", "a", "--correction", "none", "--report", "page.html"]
    classes = ["--classes", "2", "--param", "n_starts=2"] if name == "latent-class" else []
    run_json(run_cli, "fit", "roles.csv", "--model", name, *roles, *options, *classes)
    page = read_report()
    assert [text for text in ("stratified by site", "clustered by family", "as an offset") if text not in page] == []
    assert "could not be cross-validated" not in page


def test_a_large_parquet_table_reaches_a_model_that_fits_in_memory(run_cli, table, monkeypatch):
    table.to_parquet("table.parquet")
    options = ["--model", "linear", "--outcome", "t", "--drop", "cause,falls", "--weights", "site"]
    expected = run_json(run_cli, "fit", "table.csv", *options)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_CELLS", 10)
    assert_close(run_json(run_cli, "fit", "table.parquet", *options)["coef"], expected["coef"], 1e-9)
