"""Univariable screening, against R and against simulated null covariates."""

import json

import numpy as np
import pandas as pd
import pytest
import typer
from support import assert_close, evaluate_in_r, get_data_file
from typer.testing import CliRunner

import outlast as ol
from outlast.cli.screen import screen as command
from outlast.simulate.studies import cox_outcome, cox_study


@pytest.fixture
def lung():
    return pd.read_csv(get_data_file("r_survival/lung.csv"))


def screen_in_r(file, fit, names, p, setup=""):
    """`fit` has TERM in its formula; `p` compares the fit `m` with `null`, which lacks the term but has its rows."""
    loop = f"""{setup}
        fit_term <- function(v) {{
          d <- d[!is.na(d[[v]]), ]; d$TERM <- d[[v]]; m <- {fit}; null <- update(m, . ~ . - TERM)
          c(tail(coef(m), 1), tail(sqrt(diag(vcov(m))), 1), {p}, nrow(d))
        }}"""
    return evaluate_in_r(file, loop, results=f"t(sapply(c{tuple(names)}, fit_term))")["results"].reshape(-1, 4)


LIKELIHOOD_RATIO_P = "pchisq(2 * (logLik(m) - logLik(null)), length(coef(m)) - length(coef(null)), lower.tail = FALSE)"
COLUMNS = ["coef", "se", "p", "rows"]
INCOMPLETE_NAMES = ["ph.ecog", "ph.karno", "meal.cal", "wt.loss"]  # each has missing values


def test_cox_with_ties_strata_an_adjuster_and_missing_values_matches_r(lung):
    y = ol.Outcome(lung["time"], lung["status"], event_value=2)
    table = ol.screen(lung[["age", "sex", *INCOMPLETE_NAMES]], y, adjust="age", strata="sex")
    fit = "coxph(Surv(time, status) ~ age + strata(sex) + TERM, d)"
    assert_close(
        table[COLUMNS], screen_in_r(get_data_file("r_survival/lung.csv"), fit, INCOMPLETE_NAMES, LIKELIHOOD_RATIO_P)
    )


def test_start_stop_rows_match_r():
    heart = pd.read_csv(get_data_file("r_survival/heart.csv"))
    names = ["age", "year", "surgery", "transplant"]
    y = ol.Outcome(heart["stop"], heart["event"], entry=heart["start"], subject=heart["id"])
    expected = screen_in_r(
        get_data_file("r_survival/heart.csv"), "coxph(Surv(start, stop, event) ~ TERM, d)", names, LIKELIHOOD_RATIO_P
    )
    assert_close(ol.screen(heart[names], y)[COLUMNS], expected)


def test_binary_outcome_matches_glm(lung):
    table = ol.screen(lung[["age", *INCOMPLETE_NAMES]], lung["status"].map({1: "alive", 2: "dead"}), adjust=["age"])
    fit = "glm(status == 2 ~ age + TERM, binomial, d, epsilon = 1e-14)"
    assert_close(
        table[COLUMNS],
        screen_in_r(get_data_file("r_survival/lung.csv"), fit, INCOMPLETE_NAMES, LIKELIHOOD_RATIO_P),
        1e-4,
    )
    assert "The odds are those of 'status' being 'dead'." in table.attrs["notes"]


def test_numeric_outcome_matches_lm(lung):
    table = ol.screen(lung[["sex", *INCOMPLETE_NAMES]], lung["age"], adjust="sex")
    file = get_data_file("r_survival/lung.csv")
    fit = "lm(age ~ sex + TERM, d)"
    assert_close(table[COLUMNS], screen_in_r(file, fit, INCOMPLETE_NAMES, "anova(null, m)[2, 6]"))
    assert_close(table["ci_upper"], screen_in_r(file, fit, INCOMPLETE_NAMES, "confint(m)[3, 2]")[:, 2])


def test_a_category_is_tested_over_all_its_levels():
    file = get_data_file("r_survival/veteran.csv")
    data = pd.read_csv(file)
    table = ol.screen(data[["celltype", "karno"]], ol.Outcome(data["time"], data["status"]))
    assert_close(
        table["p"],
        screen_in_r(file, "coxph(Surv(time, status) ~ TERM, d)", ["celltype", "karno"], LIKELIHOOD_RATIO_P)[:, 2],
    )
    assert list(table["df"]) == [3, 1]
    assert np.isnan(table.loc["celltype", "coef"])


def simulate_null_outcome(family, rng, row_count):
    if family == "cox":
        return cox_outcome(np.zeros(row_count), 0.7, rng)
    return rng.random(row_count) < 0.2 if family == "logistic" else rng.lognormal(size=row_count)


@pytest.mark.parametrize("family", ["cox", "logistic", "linear"])
def test_noise_is_not_discovered_even_with_long_tails_and_rare_covariates(family):
    """Wald's test, or the t test, would give p < 0.001 several times too often here."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.lognormal(size=(200, 1000)), rng.random((200, 1000)) < 0.04])
    tables = [ol.screen(X, simulate_null_outcome(family, rng, 200)) for _ in range(12)]
    assert 0.0002 < np.mean([(table["p"] < 0.001).mean() for table in tables]) < 0.0018
    assert sum(table["discovery"].any() for table in tables) <= 2


def test_many_adjusters_do_not_inflate_the_tests():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(300, 230))
    rejection_rates = []
    for _ in range(10):
        y = X[:, :30].sum(axis=1) / 3 + rng.logistic(size=300) > 0
        rejection_rates.append((ol.screen(X, y, adjust=[f"x{j}" for j in range(30)])["p"] < 0.05).mean())
    assert 0.035 < np.mean(rejection_rates) < 0.065  # 0.08 without the correction


def test_discoveries_are_mostly_true_and_agree_with_their_intervals():
    study = cox_study(600, 1000, effects=10, signal=1.2)
    table = ol.screen(study.X, study.y)
    assert table["discovery"][np.abs(study.coef) > 0.4].all()
    assert table["discovery"][10:].sum() <= 2
    assert ((table["p"] < 0.05) == ((table["ci_lower"] > 1) | (table["ci_upper"] < 1))).all()
    assert (table["beyond_chance"] == (table["critical_size"] < 600)).all()
    censored = 1 - study.y.event.mean()
    assert_close(ol.replica.critical_sample_size(1000, table.attrs["threshold"], censoring=censored), 600)


def test_separating_constant_and_empty_columns_are_named():
    """Five carriers, all of them cases, among 50 cases and 50 controls: that happens about once in 2^5 times."""
    y = np.arange(100) < 50
    X = pd.DataFrame({"rare": np.arange(100) < 5, "flat": 0.1, "empty": np.nan})
    table = ol.screen(X, y)
    assert table.loc["rare", "coef"] == np.inf
    assert table.loc["rare", "p"] == pytest.approx(2**-5, rel=0.15)
    assert table["p"][1:].isna().all()
    assert "'flat', 'empty'" in repr(table)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ("ph.ecog", {}, "'ph.ecog' is missing in row 14"),
        ("age", {}, "'age' is the outcome itself"),
        ("status", {"adjust": "wt.loss"}, "'wt.loss' is missing in 14 rows"),
        ("status", {"adjust": "weight"}, "no column 'weight' to adjust for"),
        ("status", {"adjust": ["age"], "event_value": 3}, "among the values"),
        ("status", {"strata": "age"}, "Only a survival outcome"),
        ("status", {"q": 5}, "above 0 and below 1"),
        ("time", {"family": "logistic"}, "which mean yes"),
        ("time", {"family": "cox"}, "goes with"),
    ],
)
def test_bad_input_is_named(lung, y, options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.screen(lung[["age", "wt.loss"]], lung[y], **options)


def test_recurrent_events_are_refused():
    data = pd.read_csv(get_data_file("r_survival/cgd.csv"))
    with pytest.raises(ol.InputError, match="more than one event"):
        ol.screen(data[["age"]], ol.Outcome(data["tstop"], data["status"], entry=data["tstart"], subject=data["id"]))


def test_command_matches_the_function(lung, tmp_path):
    app = typer.Typer()
    file = str(get_data_file("r_survival/lung.csv"))
    app.command()(command)

    def run_screen(*arguments):
        return CliRunner().invoke(app, [file, *arguments], catch_exceptions=False).stdout

    output = run_screen(
        "--time", "time", "--event", "status", "--event-value", "2", "--top", "2", "--adjust", "age,sex"
    )
    assert output.splitlines()[3].startswith("ph.ecog")
    assert "the 2 smallest p-values" in output
    record = json.loads(
        run_screen("--outcome", "status", "--drop", "time", "--json", "--summary", str(tmp_path / "s.csv"))
    )
    expected = ol.screen(lung.drop(columns=["time", "status"]), lung["status"])
    assert_close([row["odds_ratio"] for row in record["summary"]], expected["odds_ratio"])
    assert_close(pd.read_csv(tmp_path / "s.csv")["p"], expected["p"])
    with pytest.raises(ol.InputError, match="Missing option '--event'"):
        run_screen("--time", "time")
